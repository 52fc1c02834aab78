"""A task pool, built on the public API: rank 0 hands out calls, and the other ranks run them."""

from aiompi.pool.pool import Pool

__all__ = ["Pool"]
