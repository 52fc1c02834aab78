"""The running thread's id. Compiled code gets it through ``threads.pxd``, and makes no int."""

from threading import get_ident

__all__ = ["get_ident"]
