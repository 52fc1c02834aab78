"""What the regions of a schedule hold in one call: the elements of buffers, or Python objects.

A method that may take long returns an iterator, which does one slice for each ``next``.
"""

from collections.abc import Iterator
from typing import Any

from aiompi.collectives.steps import COPY, INPUT, OUTPUT, Step
from aiompi.core.receiving import Receive
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.elements import UNTYPED
from aiompi.datatypes.layout import (
    FORTRAN,
    STRIDED,
    SWAPPED,
    gather_native,
    needs_rearranging,
    rearrange,
)
from aiompi.datatypes.ops import Reducer
from aiompi.leaf.memory import Span

Slices = Iterator[None] | None


class Data:
    """No data at all, as in a barrier. ``layout`` and ``shape`` travel with each message."""

    element: int
    layout: int
    shape: int

    def __init__(self) -> None:
        self.element = UNTYPED
        self.layout = self.shape = 0

    def begin(self, scratch: int) -> Slices:
        """Get ready, with this many items of scratch."""
        return None

    def outgoing(self, step: Step) -> Buffer:
        """The payload of a send step."""
        return NOTHING

    def incoming(self, step: Step) -> Buffer | None:
        """Where a receive step lands; None for private memory of any length."""
        return NOTHING

    def received(self, step: Step, receive: Receive) -> None:
        """A receive step is complete."""

    def adopt(self, layout: int, shape: int) -> None:
        """A message of the call has this layout."""

    def local(self, step: Step) -> Slices:
        """Do a copy or reduce step."""
        return None

    def end(self) -> Slices:
        """Deliver the result."""
        return None

    def value(self) -> Any:
        """What the call returns."""
        return None


NO_DATA = Data()


class BufferData(Data):
    """Items are ``unit`` bytes. Arrays that are not flat and native are staged at either end."""

    def __init__(self, source: Buffer, target: Buffer, unit: int, slice_size: int) -> None:
        self.source, self.target = source, target
        self.unit = unit
        self.slice_size = slice_size
        self.element = target.element if source is NOTHING else source.element
        self.layout = self.shape = 0
        self.reducer: Reducer | None = None
        self.relays_layout = False
        self.input: Span = source
        self.output: Span = target
        self.scratch: Span = NOTHING

    def region(self, region: int) -> Span:
        """The memory of a region."""
        return self.input if region == INPUT else self.output if region == OUTPUT else self.scratch

    def begin(self, scratch: int) -> Slices:
        if scratch:
            self.scratch = Span()
            self.scratch.allocate(scratch * self.unit)
        if (self.source.layout | self.target.layout) == 0:
            return None
        return self._stage()

    def _stage(self) -> Iterator[None]:
        source, target = self.source, self.target
        if self.reducer is not None and source.shape == target.shape:
            self.shape = source.shape  # so both are taken in index order
        in_place = source is target
        if self._differs(target) and (not self.relays_layout or target.layout & STRIDED):
            self.output = Span()
            self.output.allocate(target.size)
        if in_place:
            self.input = self.output
        if self._differs(source) and not self.relays_layout:
            if not in_place:
                self.input = Span()
                self.input.allocate(source.size)
            staged = self.input.view(0, source.size)
            yield from gather_native(source.array, staged, self.shape != 0, self.slice_size)

    def _differs(self, buffer: Buffer) -> bool:
        return buffer.layout & (STRIDED | SWAPPED | (FORTRAN if self.shape else 0)) != 0

    def outgoing(self, step: Step) -> Buffer:
        buffer = Buffer()
        unit = self.unit
        buffer.cover(self.region(step.region), step.start * unit, step.length * unit, self.element)
        buffer.borrowed = True
        return buffer

    def incoming(self, step: Step) -> Buffer | None:
        return self.outgoing(step)

    def adopt(self, layout: int, shape: int) -> None:
        if self.relays_layout:
            self.layout, self.shape = layout, shape

    def local(self, step: Step) -> Slices:
        nbytes = step.length * self.unit
        if nbytes > self.slice_size:
            return self._local_slices(step, nbytes)
        self._apply(step, 0, nbytes)
        return None

    def _local_slices(self, step: Step, nbytes: int) -> Iterator[None]:
        size = max(1, self.slice_size // self.unit) * self.unit
        for offset in range(0, nbytes, size):
            self._apply(step, offset, min(size, nbytes - offset))
            yield

    def _apply(self, step: Step, offset: int, nbytes: int) -> None:
        into, at = self.region(step.region), step.start * self.unit + offset
        left, left_at = self.region(step.left_region), step.left_start * self.unit + offset
        if step.action == COPY:
            into.write(at, left, left_at, nbytes)
        else:
            assert self.reducer is not None
            right, right_at = self.region(step.right_region), step.right_start * self.unit + offset
            self.reducer.apply(into, at, left, left_at, right, right_at, nbytes)

    def end(self) -> Slices:
        if self.output is self.target and (self.layout | self.target.layout) == 0:
            return None
        return self._unstage()

    def _unstage(self) -> Iterator[None]:
        target, staged = self.target, self.output
        sent = (self.element, self.layout, self.shape)
        if staged is target:
            if not needs_rearranging(sent, (target.element, target.layout, target.shape)):
                return
            staged = Span()
            staged.allocate(target.size)
            yield from copy_slices(staged, target, self.slice_size)
        array = target.as_array() if target.array is None else target.array
        yield from rearrange(
            staged.view(0, target.size), sent, array, target.shape, self.slice_size
        )


def copy_slices(into: Span, source: Buffer, slice_size: int) -> Iterator[None]:
    """Copy a whole message, pausing between slices."""
    position = 0
    while position < source.size:
        if position:
            yield
        piece = source.piece(position, slice_size)
        into.write(position, piece, 0, piece.nbytes)
        position += piece.nbytes
