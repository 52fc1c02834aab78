"""MPI's names for joining and leaving."""

from aiompi.comm.base import current_rank
from aiompi.comm.environment import THREAD_MULTIPLE, Query_thread
from aiompi.errors import ArgumentValueError
from aiompi.runtime.entry import join, leave
from aiompi.runtime.session import Session


async def Init() -> None:
    """As `join`."""
    await join()


async def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    """As `join`, and return `Query_thread`, whatever is ``required``."""
    if required not in range(THREAD_MULTIPLE + 1):
        raise ArgumentValueError(f"Init_thread: required is {required!r}; give a THREAD_ constant")
    await join()
    return Query_thread()


async def Finalize() -> None:
    """As `leave`."""
    await leave()


def Is_initialized() -> bool:
    """Whether this rank has joined its job. As in MPI, it stays true once the rank has left."""
    return current_rank() is not None or Session.has_left


def Is_finalized() -> bool:
    """Whether this rank has left its job, and not joined again."""
    return current_rank() is None and Session.has_left
