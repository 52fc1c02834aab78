"""Stall reports and traces."""
