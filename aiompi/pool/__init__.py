"""A task pool: one process hands out calls, and its workers run them."""

from aiompi.pool.pool import Pool, PoolWorker
from aiompi.pool.tasks import QueueFullError

__all__ = ["Pool", "PoolWorker", "QueueFullError"]
