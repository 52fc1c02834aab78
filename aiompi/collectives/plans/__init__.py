"""From a collective's arguments to its data, schedule and fingerprint, a file a family.

A plan runs when its call starts. What it raises fails the call on every rank.
"""
