"""Joining and leaving a job: the only place that wires the layers together."""

from aiompi.runtime.entry import join, leave, run, stats, world
from aiompi.runtime.session import describe_waits, is_compiled
from aiompi.runtime.threads import from_thread

__all__ = [
    "describe_waits",
    "from_thread",
    "is_compiled",
    "join",
    "leave",
    "run",
    "stats",
    "world",
]
