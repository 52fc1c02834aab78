"""What a rank needs before it deals with other jobs, and the arguments that all such calls take."""

import functools
import logging
import os
from typing import Any

from aiompi import config
from aiompi.comm.base import simulated_rank
from aiompi.core.rank import Rank
from aiompi.dynamic.remote_processes import JobResource, RemoteProcesses
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, UnsupportedError
from aiompi.transports import selection

log = logging.getLogger("aiompi")

_ties: dict[object, JobResource] = {}
"""Those of the one real rank that a process has at a time."""


def guests_of(owner: Rank, call: str) -> RemoteProcesses:
    """The rank's `RemoteProcesses`, made on first use."""
    if simulated_rank.get() is not None:
        raise UnsupportedError(f"{call}: a simulation has only one job; use real ranks")
    if owner.guests is None:
        owner.guests = RemoteProcesses(owner)
        owner.guests.ties = _ties
        _disown_in_forks()
    return owner.guests


def be_reachable(owner: Rank) -> None:
    """Start the transports that a job of one rank has done without."""
    if owner.settings.transports or len(owner.transports) > 1:
        return
    for name in ("shm", "tcp"):
        try:
            transport = selection.create(name)
            owner.add_transport(transport)
        except (ImportError, OSError) as error:
            log.warning("transport %r is not available: %s", name, error)
        else:
            owner.engine.watch(transport.fileno())


@functools.cache
def _disown_in_forks() -> None:
    """A forked child must not keep a port open, a name published or a spawned job alive."""

    def disown() -> None:
        while _ties:
            _ties.popitem()[1].disown()

    os.register_at_fork(after_in_child=disown)


def text(value: Any, what: str, error_class: int) -> str:
    """``value``, which must be a str."""
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{what} is {value!r}; give a str", error_class)
    return value


def time_limit(hints: dict[str, str], call: str) -> float | None:
    """The seconds that the hint ``timeout`` gives."""
    try:
        return config.seconds(hints["timeout"].strip()) if "timeout" in hints else None
    except ValueError as wanted:
        raise ArgumentValueError(
            f"{call}: info has timeout={hints['timeout']!r}; give {wanted}", ErrorClass.INFO_VALUE
        ) from None
