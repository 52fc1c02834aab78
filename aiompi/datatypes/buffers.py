"""`Buffer`: a message's memory with its type, made from any of mpi4py's buffer specs."""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

from numpy import frombuffer, ndarray

from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.layout import STRIDED
from aiompi.datatypes.predefined import BYTE, NUMBER_TYPES
from aiompi.datatypes.specs import describe_spec
from aiompi.leaf.memory import Span

DATATYPES = [NUMBER_TYPES.get(number, BYTE) for number in range(max(NUMBER_TYPES) + 1)]
ELEMENTS = [datatype._element for datatype in DATATYPES]


class Buffer(Span):
    """The bytes to send, or the room to receive in.

    ``layout`` and ``shape`` say how a bare array differs from a flat, native one; then ``array``
    is that array. A strided array that is to receive covers no memory: it is filled through
    ``array``. So ``size``, not ``nbytes``, is the length of the message.
    """

    datatype: Datatype
    array: Any
    size: int
    element: int
    layout: int
    shape: int
    borrowed: bool
    """Whether the caller could still change these bytes."""

    def __init__(self) -> None:
        self.release()
        self.clear()

    def clear(self) -> None:
        """Have no type. With `release`, or any method that finds memory, it does for __init__."""
        self.datatype = BYTE
        self.array = None
        self.size = self.element = self.layout = self.shape = 0
        self.borrowed = False

    def parse_plain(self, spec: Any, writable: bool) -> bool:
        """Stand for ``spec`` if it is a flat array of native numbers, the common case."""
        number = self.hold_numbers(spec) if type(spec) is ndarray else -1
        if number < 0 or (writable and self.readonly):
            return False
        self.datatype, self.element = DATATYPES[number], ELEMENTS[number]
        self.array = None
        self.size = self.nbytes
        self.layout = self.shape = 0
        self.borrowed = True
        return True

    def parse(self, spec: Any, writable: bool) -> None:
        """Stand for any buffer spec, or raise an argument error."""
        memory, self.datatype, self.array, self.layout, self.shape = describe_spec(spec, writable)
        self.hold(memory)
        self.size = self.array.nbytes if self.layout & STRIDED else self.nbytes
        self.element = self.datatype._element
        self.borrowed = True

    def cover(self, span: Span, offset: int, nbytes: int, element: int) -> None:
        """Stand for a part of ``span``."""
        self.narrow(span, offset, nbytes)
        self.size = nbytes
        self.element = element

    def as_array(self) -> Any:
        """The memory as a flat array of the datatype."""
        return frombuffer(self.view(0, self.nbytes), self.datatype._dtype)

    def piece(self, position: int, limit: int) -> Span:
        """Some bytes of the message from ``position`` on: at least one, at most ``limit``."""
        piece = Span.__new__(Span)
        piece.narrow(self, position, min(limit, self.size - position))
        return piece


class Chain(Buffer):
    """A message to send that lies in several spans, none of them empty."""

    def __init__(self, parts: list[Span], element: int, borrowed: bool) -> None:
        Buffer.__init__(self)
        self.parts = parts
        self.starts = list(accumulate([part.nbytes for part in parts], initial=0))
        self.size = self.starts[-1]
        self.element = element
        self.borrowed = borrowed

    def piece(self, position: int, limit: int) -> Span:
        index = bisect_right(self.starts, position) - 1
        nbytes = min(limit, self.starts[index + 1] - position)
        piece = Span.__new__(Span)
        piece.narrow(self.parts[index], position - self.starts[index], nbytes)
        return piece


NOTHING = Buffer()
