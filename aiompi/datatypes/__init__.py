"""Predefined and derived datatypes, buffer specs, and packing."""
