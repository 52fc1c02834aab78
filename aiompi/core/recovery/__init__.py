"""Revocation and agreement."""
