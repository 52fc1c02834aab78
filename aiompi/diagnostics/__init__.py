"""Stall reports, deadlock detection, traces, and the check for a forgotten ``await``."""

DEADLOCK_CHECK_INTERVAL = 8.0
"""Seconds between two checks of the pending operations. One that both find has waited long."""
