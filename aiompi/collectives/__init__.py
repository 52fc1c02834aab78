"""Collectives: algorithms that yield steps, a table that picks one, an executor that runs it."""
