"""Transport selection: which transports a rank starts, and which one it uses for each peer.

A rank starts the transports that ``AIOMPI_TRANSPORTS`` names, or else `default_preference`. A name
stands for a built-in transport or for an entry point. For each peer, `choose_transport` takes the
first one that both ranks have started and that reaches the peer.
"""

import importlib
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING

from aiompi.errors import ArgumentValueError

if TYPE_CHECKING:
    from aiompi.transports.table import Card, Transport

ENTRY_POINT_GROUP = "aiompi.transports"
BUILT_IN = {
    "self": "aiompi.transports.self_transport:SelfTransport",
    "shm": "aiompi.transports.shm.transport:ShmTransport",
    "tcp": "aiompi.transports.tcp.transport:TcpTransport",
    "ofi": "aiompi.transports.ofi.transport:OfiTransport",
}


class RequiredTransportError(OSError):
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
    module, _, path = locate(name).partition(":")
    transport: Transport = attrgetter(path)(importlib.import_module(module))(name)
    return transport


def choose_transport(
    ours: Mapping[str, "Transport"], theirs: Mapping[str, "Card"], we_are_lower: bool
) -> "Transport | None":
    """The transport for a peer whose cards are ``theirs``, or None if none reaches it.

    Both mappings are in order of preference. The two ranks must choose alike, so both follow the
    order of the lower rank. A malformed card raises `ValueError`, or what the transport raises.
    """
    for name in ours if we_are_lower else theirs:
        if name in ours and name in theirs:
            _check_card(ours[name], theirs[name])
            if ours[name].reaches(theirs[name]):
                return ours[name]
    return None


def _check_card(transport: "Transport", card: "Card") -> None:
    for key, value in transport.get_business_card().items():
        if isinstance(value, int | str | bytes) and type(card.get(key)) is not type(value):
            raise ValueError(f"{transport.name} needs a {type(value).__name__} as {key!r}")
