"""Plans: they turn a collective's arguments into its data, schedule and fingerprint.

A plan runs when its call starts. What it raises fails the call on every rank. Each module is loaded
when a call first needs it, and its plans then enter themselves in `base.PLANS`.
"""

# The plans load on first use, maybe when the rank can open no more files. They need this one.
import aiompi.leaf.tables  # noqa: F401
