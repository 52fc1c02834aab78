"""Finds transports by name: the built-in ones, and those in the entry-point group."""

import pkgutil
from collections.abc import Iterable
from typing import TYPE_CHECKING

from aiompi.errors import ArgumentValueError

if TYPE_CHECKING:
    from aiompi.transports.table import Transport

ENTRY_POINT_GROUP = "aiompi.transports"
BUILT_IN = {
    "self": "aiompi.transports.loopback:SelfTransport",
    "shm": "aiompi.transports.shm.transport:ShmTransport",
    "tcp": "aiompi.transports.tcp:TcpTransport",
    "ofi": "aiompi.transports.ofi.transport:OfiTransport",
}


class DemandError(OSError):
    """A transport lacks something that a setting names, so no other may take its place."""


def default_preference(size: int, local_size: int) -> tuple[str, ...]:
    """What a job starts when none is named. libfabric is slow to load, and is for other hosts."""
    if size == 1:
        return ()
    return ("shm", "tcp") if local_size == size else ("shm", "ofi", "tcp")


def locate(name: str) -> str:
    """Where the class of transport ``name`` is, as ``module:class``."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    from importlib.metadata import entry_points  # slow to import, and most jobs never need it

    plugins = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in plugins:
        known = ", ".join([*BUILT_IN, *plugins])
        raise ArgumentValueError(f"unknown transport {name!r}; choose from {known}")
    return plugins[name]


def check_names(names: Iterable[str]) -> None:
    """Raise `ArgumentValueError` for the first name that no transport has."""
    for name in names:
        locate(name)


def create(name: str) -> "Transport":
    """A new instance of transport ``name``. Raises `ImportError` if it can't be loaded here."""
    transport: Transport = pkgutil.resolve_name(locate(name))(name)
    return transport
