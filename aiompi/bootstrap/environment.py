"""The variables by which a launcher offers a process its place in a job. Reading is harmless."""

import os
import stat
from collections.abc import Mapping
from typing import NamedTuple

from aiompi.errors import ArgumentValueError

PMI_FD = "PMI_FD"
PMI_RANK = "PMI_RANK"
PMI_SIZE = "PMI_SIZE"
LOCAL_SIZE = "MPI_LOCALNRANKS"
CONTROL_FD = "_AIOMPI_CONTROL_FD"
VARIABLES = (PMI_FD, PMI_RANK, PMI_SIZE, LOCAL_SIZE, CONTROL_FD)


class Offer(NamedTuple):
    """A place in a job. Only our own launcher gives a ``control_fd``."""

    rank: int
    size: int
    local_size: int
    pmi_fd: int
    control_fd: int | None


def find_offer(environ: Mapping[str, str]) -> Offer | None:
    """The place that ``environ`` describes, if it is meant for this process."""
    # One look at each variable, since another thread may be removing them.
    found = {name: environ.get(name) for name in VARIABLES}

    def number(name: str, default: int | None = None) -> int:
        text = found[name]
        if text is None and default is not None:
            return default
        if text is None or not text.isdecimal():
            raise ArgumentValueError(f"{name}={text!r}: expected a number from the launcher")
        return int(text)

    # A rank's subprocess may have the variables, but it lacks the descriptor.
    if found[PMI_FD] is None or not _is_socket(number(PMI_FD)):
        return None
    rank, size = number(PMI_RANK), number(PMI_SIZE)
    if rank >= size:
        raise ArgumentValueError(f"{PMI_RANK}={rank}: expected less than {PMI_SIZE}={size}")
    control_fd = None if found[CONTROL_FD] is None else number(CONTROL_FD)
    return Offer(rank, size, number(LOCAL_SIZE, size), number(PMI_FD), control_fd)


def _is_socket(fd: int) -> bool:
    try:
        return stat.S_ISSOCK(os.fstat(fd).st_mode)
    except OSError:
        return False
