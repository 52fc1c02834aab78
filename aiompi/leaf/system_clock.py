"""The monotonic clock. Compiled code reads it directly, through ``system_clock.pxd``."""

from time import monotonic

__all__ = ["monotonic"]
