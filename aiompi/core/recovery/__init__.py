"""Revocation and agreement. A rank loads this when it first needs it, or is first written to."""
