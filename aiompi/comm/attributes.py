"""What a communicator has beside its members: a name, hints, attributes and a topology."""

from collections.abc import Callable
from typing import Any, Protocol

from aiompi._util.attributes import AttributeMethods, Attributes, KeyvalTable, copy_all, delete_all
from aiompi.comm.base import ORDINARY, CommBase
from aiompi.comm.errhandlers import Action, ErrhandlerMethods
from aiompi.comm.info import InfoMethods
from aiompi.core.constants import ANY_SOURCE, MAX_TAG
from aiompi.core.context import Context
from aiompi.core.rank import Rank
from aiompi.errors import last_used_code

TAG_UB, IO, WTIME_IS_GLOBAL, UNIVERSE_SIZE, APPNUM, LASTUSEDCODE = range(1, 7)

PREDEFINED: dict[int, Callable[[CommBase], int]] = {
    TAG_UB: lambda comm: MAX_TAG,
    IO: lambda comm: ANY_SOURCE,
    WTIME_IS_GLOBAL: lambda comm: int(len(set(Rank.of(comm._known()).world.rank_map.hosts())) == 1),
    UNIVERSE_SIZE: lambda comm: Rank.of(comm._known()).size,
    APPNUM: lambda comm: Rank.of(comm._known()).find_appnum(),
    LASTUSEDCODE: lambda comm: last_used_code(),
}


class Topology(Protocol):
    """What every topology has. ``kind`` is ``CART``, ``GRAPH`` or ``DIST_GRAPH``."""

    kind: int
    cartesian: bool
    sources: list[int]
    destinations: list[int]


class Properties:
    """The state that every handle on one communicator shares."""

    __slots__ = (
        *("name", "topology", "errhandler", "session"),
        *("hints", "attributes", "subgroups", "evicted"),
    )

    def __init__(self, hints: dict[str, str], topology: Topology | None, session: Any) -> None:
        self.name: str | None = None
        self.topology = topology
        self.errhandler: Action | None = None
        self.session = session
        """The state of the `Session` whose process set the members come from, if any."""
        self.hints = hints
        self.attributes: Attributes = {}
        self.subgroups: dict[int, Context] = {}
        """By id, the contexts of calls that only some members make. Least recently used first."""
        self.evicted: dict[int, bytes] = {}
        """By id, the call counters of evicted subgroups. See `aiompi.comm.subgroups`."""


def properties_of(context: Context) -> Properties:
    """The properties of ``context``. Most communicators never need any."""
    if context.properties is None:
        context.properties = Properties({}, None, None)
    properties: Properties = context.properties
    return properties


def topology_of(context: Context) -> Topology | None:
    """The topology of ``context``, if it has one."""
    return None if context.properties is None else properties_of(context).topology


def attributes_of(context: Context) -> Attributes:
    """The attributes of a communicator. Its handles hold them, if it can be dropped."""
    holder: Any = (context.handles and context.handles()) or properties_of(context)
    attributes: Attributes = holder.attributes
    return attributes


def copy_attributes(comm: CommBase, original: Context, duplicate: Context) -> None:
    """Give ``duplicate`` what the copy callbacks make of the attributes of ``comm``."""
    if attributes := attributes_of(original):
        copy_all(comm, attributes, attributes_of(duplicate))


def delete_attributes(comm: CommBase, context: Context) -> None:
    """Remove all attributes, the newest first."""
    if attributes := attributes_of(context):
        delete_all(comm, attributes)


class CommAttributes(CommBase, AttributeMethods, InfoMethods, ErrhandlerMethods):
    """Tells the name, attribute and info methods where a communicator keeps its data."""

    _keyvals = KeyvalTable("Comm", PREDEFINED)
    _shared: object = None
    """Lives as long as any handle on the communicator."""

    def _read_name(self) -> str:
        context = self._find()
        if context is None:
            return ("MPI_COMM_NULL", "MPI_COMM_WORLD", "MPI_COMM_SELF")[self._role]
        name = properties_of(context).name
        return ("", "MPI_COMM_WORLD", "MPI_COMM_SELF")[self._role] if name is None else name

    def _write_name(self, name: str) -> None:
        properties_of(self._known()).name = name

    def _hints(self, call: str) -> dict[str, str]:
        return properties_of(self._known()).hints

    def _errhandler_holder(self, call: str) -> Properties:
        return properties_of(self._known())

    def _attributes(self, call: str) -> Attributes:
        return attributes_of(self._known())

    def _predefined_attribute(self, keyval: int) -> int:
        if self._role == ORDINARY:  # COMM_WORLD has TAG_UB even before the rank joins
            self._known()
        return PREDEFINED[keyval](self)
