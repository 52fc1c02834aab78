"""Calls about the running thread. Compiled code makes them directly, through ``threads.pxd``."""

from os import sched_yield
from threading import get_ident

__all__ = ["get_ident", "sched_yield"]
