"""Run tests and functions on several ranks."""
