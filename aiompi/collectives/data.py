"""The memory that a schedule's regions stand for in one call: `Data`, and `BufferData` for buffers.

A method that may take long returns an iterator, which does one slice for each ``next``.
"""

from collections.abc import Iterator
from typing import Any

from aiompi.collectives.schedule import COPY, INPUT, OUTPUT, Schedule, Step
from aiompi.datatypes.arrays import arranged, as_fortran, native
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.elements import FORTRAN, UNTYPED
from aiompi.errors import ErrorClass, MismatchError
from aiompi.leaf.memory import Span
from aiompi.ops.reducer import Reducer

Slices = Iterator[None] | None
NONE, ONE, LIST = 0, 1, 2
"""What a call on objects returns of its OUTPUT."""
KEPT_SCRATCH = 256
"""The most bytes of scratch memory that are kept for the next call."""
BY_INDEX = 2
"""In a reduction, some rank has read a Fortran array by index. FORTRAN: some rank in its order."""


class Data:
    """No data at all, as in a barrier. ``layout`` and ``shape`` travel with each message."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """What ``__init__`` does, callable without its overhead."""
        self.element = UNTYPED
        self.layout = self.shape = 0
        self.has_value = False
        self.work = 0
        """The bytes that local steps have dealt with, since the executor last set it to 0."""

    def begin(self, schedule: Schedule) -> Slices:
        """Get ready to run ``schedule``."""
        return None

    def outgoing(self, step: Step) -> Buffer:
        """The payload of a send step."""
        return NOTHING

    def incoming(self, step: Step) -> Buffer | None:
        """Where a receive step writes; None for private memory of any length."""
        return NOTHING

    def received(self, step: Step, payload: Span) -> None:
        """A receive step has filled private memory."""

    def place(self, step: Step, buffer: Buffer, layout: int, shape: int) -> Buffer:
        """Where a message with this layout is written. ``buffer`` is what `incoming` gave.

        It must not raise: `end` reports a layout that does not fit.
        """
        return buffer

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
    """Items are ``unit`` bytes of ``input`` and ``output``. See also `arrange_buffers`."""

    def __init__(self) -> None:
        Data.__init__(self)
        self.scratch = NOTHING

    def setup(self, source: Buffer, target: Buffer, unit: int, slice_size: int) -> None:
        """Stand for the buffers of a new call."""
        self.source, self.target = source, target
        self.unit = unit
        self.slice_size = slice_size
        self.element = target.element if source is NOTHING else source.element
        self.layout = self.shape = self.work = 0
        self.has_value = False
        self.reducer: Reducer | None = None
        self.relays_layout = False
        """Whether the bytes travel as the root has them, and each rank rearranges its own."""
        self.in_place = source is target
        """Whether a copy from INPUT to OUTPUT would change nothing."""
        self.snapshot = False
        """Whether INPUT must be a copy, because OUTPUT overwrites it."""
        self.input_start = 0
        self.input = source
        self.output = target
        self.scattered = source.nbytes != source.size or target.nbytes != target.size

    def release_buffers(self) -> None:
        """Drop the buffers of the call that has ended. A little scratch memory is kept."""
        self.source = self.target = self.input = self.output = NOTHING
        self.reducer = None
        if self.scratch.size > KEPT_SCRATCH:
            self.scratch = NOTHING

    def region(self, region: int) -> Buffer:
        """The memory of a region."""
        return self.input if region == INPUT else self.output if region == OUTPUT else self.scratch

    def begin(self, schedule: Schedule) -> Slices:
        nbytes = schedule.scratch * self.unit
        if nbytes and (nbytes != self.scratch.size or self.element != self.scratch.element):
            scratch = self.scratch = Buffer.__new__(Buffer)
            scratch.clear()
            scratch.allocate(nbytes)
            scratch.size, scratch.element, scratch.borrowed = nbytes, self.element, True
        unusual = self.source.layout or self.target.layout or self.layout or self.scattered
        if unusual or self.snapshot or self.input_start:
            return arrange_buffers(self)
        return None

    def outgoing(self, step: Step) -> Buffer:
        region, nbytes = self.region(step.region), step.length * self.unit
        whole = nbytes == region.nbytes == region.size and region.element == self.element
        if whole and region.borrowed and not (region.layout or self.layout):
            return region
        return region.window(step.start * self.unit, nbytes, self.element)

    def incoming(self, step: Step) -> Buffer | None:
        return self.outgoing(step)

    def place(self, step: Step, buffer: Buffer, layout: int, shape: int) -> Buffer:
        if not self.relays_layout:
            self.layout |= layout
            return buffer
        if layout != self.layout or shape != self.shape:
            self.layout, self.shape = layout, shape
            if layout or self.target.layout:
                arrange_buffers(self)
        return self.outgoing(step) if layout or self.target.layout else buffer

    def local(self, step: Step) -> Slices:
        between = step.left_region == INPUT and step.region == OUTPUT
        if step.action == COPY and between and self.in_place:
            return None
        nbytes = step.length * self.unit
        if nbytes > self.slice_size:
            return self._local_slices(step, nbytes)
        self.work += nbytes
        self._apply(step, 0, nbytes)
        return None

    def end(self) -> Slices:
        if self.layout and self.layout == FORTRAN | BY_INDEX and self.reducer is not None:
            raise MismatchError(
                "the ranks of a reduction read their arrays in different orders: one by index, and "
                "another in Fortran order; give bare arrays of one shape on every rank, or a "
                "datatype on every rank",
                ErrorClass.NOT_SAME,
            )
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
            left.read_into(left_at, into, at, nbytes)
        elif nbytes:
            assert self.reducer is not None
            right, right_at = self.region(step.right_region), step.right_start * self.unit + offset
            if self.scattered:
                self.reducer.apply_scattered(into, at, left, left_at, right, right_at, nbytes)
            else:
                self.reducer.apply(into, at, left, left_at, right, right_at, nbytes)


def arrange_buffers(data: BufferData) -> Iterator[None] | None:
    """Set ``input`` and ``output`` now, and return the copying that is to fill them, if any."""
    source, target = data.source, data.target
    if data.relays_layout:
        data.input = data.output = arranged(target, target.element, data.layout, data.shape)
    else:
        same_shape = target is NOTHING or source.shape == target.shape
        by_index = data.reducer is not None and same_shape
        if data.reducer is not None and not same_shape and _takes_order(target, source):
            # Other ranks may combine by index, so only the result is put in memory order.
            data.output, by_index = as_fortran(target, source), True
        else:
            data.output = native(target, by_index)
        data.input = data.output if source is target else native(source, by_index)
        if data.reducer is not None and source.layout & FORTRAN:
            data.layout |= BY_INDEX if by_index else FORTRAN
    copying = None
    if data.snapshot or (source is not target and source.overlaps(target)):
        data.input, copying = private_copy(data.input, data.slice_size)
    elif data.input_start:
        data.input = data.input.window(data.input_start, target.size - data.input_start, 0)
    data.scattered = data.input.nbytes != data.input.size or data.output.nbytes != data.output.size
    return copying


def is_fortran(buffer: Buffer) -> bool:
    """Whether the spec's array, bare or not, is in Fortran order."""
    return buffer.array is not None and buffer.array.flags.fnc


def _takes_order(target: Buffer, source: Buffer) -> bool:
    return bool(source.layout & FORTRAN) and target.nbytes == source.nbytes == source.size


def copy_slices(into: Span, source: Buffer, slice_size: int) -> Iterator[None]:
    """Copy a whole message, pausing between slices."""
    position = 0
    while position < source.size:
        if position:
            yield
        piece = source.piece(position, slice_size)
        into.write(position, piece, 0, piece.nbytes)
        position += piece.nbytes


def private_copy(source: Buffer, slice_size: int) -> tuple[Buffer, Iterator[None]]:
    """A buffer of private memory, and the copying that is to make it equal ``source``."""
    memory, private = Span(), Buffer()
    memory.allocate(source.size)
    private.cover(memory, 0, source.size, source.element)
    private.layout, private.shape = source.layout, source.shape
    return private, copy_slices(private, source, slice_size)
