"""Revoking a communicator, and agreement among the ranks that survive."""
