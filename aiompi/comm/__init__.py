"""Communicators. `Comm` is a handle on a context, with a mixin for each family of methods."""
