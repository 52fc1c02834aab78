# cython: binding=True
"""`Status`: where a message came from, and how long it was."""

from typing import Any

from aiompi._util.arguments import at_least, counted, integer, integers
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, UNDEFINED
from aiompi.datatypes.dataloop import DatatypeHandle
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.predefined import BYTE
from aiompi.errors import ArgumentTypeError, ErrorClass

F_SOURCE, F_TAG, F_ERROR, F_STATUS_SIZE = 0, 1, 2, 5


class Status:
    """Where a message came from, and how long it was.

    ``Status()`` is empty, and ``Status(status)`` is a copy. Pass one as ``status=`` to have a
    receive, a probe or a wait fill it.

    Attributes:
        source: The rank that sent the message.
        tag: The message's tag.
        error: ``SUCCESS``, or the class of the error that the operation raised.
        count: The message's length in bytes.
        cancelled: True if the operation was cancelled.
    """

    source: int
    tag: int
    error: int
    count: int
    cancelled: bool

    def __init__(self, status: "Status | None" = None) -> None:
        self._reset(False)
        if status is not None:
            self.source, self.tag, self.error = status.source, status.tag, status.error
            self.count, self.cancelled = status.count, status.cancelled

    def _reset(self, cancelled: bool) -> None:
        """Become MPI's empty status."""
        self.source = ANY_SOURCE
        self.tag = ANY_TAG
        self.error = 0
        self.count = 0
        self.cancelled = cancelled

    def __getstate__(self) -> tuple[Any, ...]:
        return self.source, self.tag, self.error, self.count, self.cancelled

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.source, self.tag, self.error, self.count, self.cancelled = state

    def __reduce__(self) -> tuple[Any, ...]:
        from aiompi._util.pickles import PublicClass

        # The `__module__` of a compiled class can't be set.
        kind = PublicClass("Status") if type(self) is Status else type(self)
        return kind, (), self.__getstate__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Status) and self.__getstate__() == other.__getstate__()

    def __repr__(self) -> str:
        state = ", cancelled" if self.cancelled else ""
        return f"<aiompi.Status source={self.source}, tag={self.tag}, {self.count} bytes{state}>"

    def py2f(self) -> list[int]:
        """Return ``F_STATUS_SIZE`` ints. ``F_SOURCE``, ``F_TAG`` and ``F_ERROR`` are indices."""
        return [int(field) for field in self.__getstate__()]

    @classmethod
    def f2py(cls, arg: Any) -> "Status":
        """Return the status for which `py2f` gave the list ``arg``."""
        fields = integers(counted(arg, F_STATUS_SIZE, "f2py: arg", "field"), "f2py: arg")
        status = cls()
        status.__setstate__((*fields[:-1], bool(fields[-1])))
        return status

    def Get_source(self) -> int:
        """Return the rank that sent the message."""
        return self.source

    def Set_source(self, source: int) -> None:
        """Set the source to the int `source`."""
        self.source = integer(source, "Set_source: source")

    def Get_tag(self) -> int:
        """Return the message's tag."""
        return self.tag

    def Set_tag(self, tag: int) -> None:
        """Set the tag to the int `tag`."""
        self.tag = integer(tag, "Set_tag: tag")

    def Get_error(self) -> int:
        """Return ``SUCCESS``, or the class of the error that the operation raised."""
        return self.error

    def Set_error(self, error: int) -> None:
        """Set the error code to the int `error`."""
        self.error = integer(error, "Set_error: error")

    def Get_count(self, datatype: Datatype = BYTE) -> int:
        """Return how many items of `datatype` the message holds, or ``UNDEFINED`` if not whole."""
        size = _size_of(datatype)
        if size == 0:
            return UNDEFINED if self.count else 0
        count: int = UNDEFINED if self.count % size else self.count // size
        return count

    def Get_elements(self, datatype: Datatype) -> int:
        """Return how many basic elements of `datatype` the message holds.

        The elements of a partial item count too. If the message ends inside an element, the result
        is ``UNDEFINED``.
        """
        parts = _map_of(datatype).signature.prefix(self.count)
        return UNDEFINED if parts is None else sum([part.elements * n for part, n in parts])

    def Set_elements(self, datatype: Datatype, count: int) -> None:
        """Set the length to `count` basic elements of `datatype`."""
        elements = at_least(0, count, "the count", ErrorClass.COUNT)
        self.count = _map_of(datatype).signature.bytes_in(elements)

    def Is_cancelled(self) -> bool:
        """Return True if the operation was cancelled."""
        return self.cancelled

    def Set_cancelled(self, flag: bool) -> None:
        """Set what `Is_cancelled` returns to `flag`."""
        self.cancelled = flag


def check_status(status: Any) -> Status | None:
    """Return a ``status=`` argument, or refuse one that could not be filled."""
    if status is not None and not isinstance(status, Status):
        raise ArgumentTypeError(f"status={status!r}; give an aiompi.Status() or None")
    return status


def _size_of(datatype: Any) -> int:
    if isinstance(datatype, DatatypeHandle):
        handle: Any = datatype
        if handle._item_layout is not None and handle._size:  # so it is not null or unavailable
            return int(handle._size)
    return int(_map_of(datatype).size)


def _map_of(datatype: Any) -> Any:
    if not isinstance(datatype, Datatype):
        raise ArgumentTypeError(
            f"the datatype is {datatype!r}; give one such as aiompi.DOUBLE", ErrorClass.TYPE
        )
    return datatype._map()
