"""Communicators: thin, stateless facets, a file a family, over one context."""
