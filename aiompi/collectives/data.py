"""The memory that a schedule's regions stand for in one call: `Data`, and `BufferData` for buffers.

A method that may take long returns an iterator, which does one slice for each ``next``.
"""

from collections.abc import Iterator
from typing import Any

from aiompi._util.free_list import FreeList
from aiompi.collectives.block_layout import BY_INDEX
from aiompi.collectives.schedule import (
    ALWAYS,
    COPY,
    IF_IN_PLACE,
    INPUT,
    OUTPUT,
    SCRATCH,
    Schedule,
    Step,
)
from aiompi.datatypes.arrays import arranged, as_fortran, native
from aiompi.datatypes.buffers import NOTHING, Buffer, BufferChain, NoncontiguousBuffer
from aiompi.datatypes.elements import FORTRAN, UNTYPED
from aiompi.errors import ErrorClass, MismatchError
from aiompi.leaf.memory import Span
from aiompi.ops.reducer import Reducer

Slices = Iterator[None] | None
NONE, ONE, LIST = 0, 1, 2
"""What a call on objects returns of its OUTPUT."""
FREE_DATA = FreeList()


class Data:
    """No data at all, as in a barrier. ``layout`` and ``shape`` travel with each message."""

    def clear(self) -> None:
        """This takes the place of ``__init__``."""
        self.element = UNTYPED
        self.layout = self.shape = 0
        self.has_value = False
        self.unit = 1
        """The bytes in an item."""
        self.work = 0
        """The bytes that local steps have dealt with, since the executor last set it to 0."""
        self.offset = self.nbytes = self.sent_element = 0
        """Of the block that `locate` has found last."""

    def begin(self, schedule: Schedule) -> Slices:
        """Get ready to run ``schedule``."""
        return None

    def locate(self, step: Step) -> Buffer:
        """The memory that holds the payload of a send step."""
        return NOTHING

    def payload(self, memory: Buffer) -> Buffer:
        """The block that `locate` has just found in ``memory``, as a buffer of its own."""
        return memory

    def incoming(self, step: Step) -> Buffer | None:
        """Where a receive step writes; None for private memory of any length."""
        return NOTHING

    def place(self, step: Step, layout: int, shape: int) -> Buffer | None:
        """Where a message with this layout is written, unless that is what `incoming` gives.

        It must not raise: `end` reports a layout that does not fit.
        """
        return None

    def received(self, step: Step, payload: Span) -> None:
        """A receive step has filled private memory."""

    def take(
        self, step: Step, frame: Span, at: int, nbytes: int, element: int, layout: int, shape: int
    ) -> bool:
        """Do a receive step, whose payload is in ``frame``. False if that does not fit."""
        return nbytes == 0

    def reduce_from(self, step: Step, frame: Span, at: int, nbytes: int, layout: int) -> bool:
        """Do a receive step and its ``reduction`` in one pass, if that is possible."""
        return False

    def reducing(self, step: Step) -> Buffer | None:
        """As `reduce_from`, a buffer that reduces each piece of a long message as it arrives."""
        return None

    def local(self, step: Step) -> Slices:
        """Do a copy or reduce step."""
        return None

    def end(self) -> Slices:
        """Deliver the result."""
        return None

    def value(self) -> Any:
        """What the call returns."""
        return None

    def calls_user(self) -> bool:
        """Whether a local step may run the program's code."""
        return False

    def recycle(self) -> None:
        """The call has succeeded, and nothing else refers to it. See `aiompi._util.free_list`."""

    def is_repeatable(self) -> bool:
        """Whether the same call can run over it again after a success. Ask before the first run."""
        return True


def _no_data() -> Data:
    data = Data.__new__(Data)
    data.clear()
    return data


NO_DATA = _no_data()


class BufferData(Data):
    """Items are ``unit`` bytes of ``input`` and ``output``. See also `arrange_buffers`."""

    def __init__(self) -> None:
        self.sending, self.receiving = Buffer(), Buffer()
        """For the plan to decode the call's specs into."""
        self._release()

    def _release(self) -> None:
        self.source = self.target = self.input = self.output = NOTHING
        self.scratch: Buffer | None = None
        self.reducer: Reducer | None = None
        self.edges: list[int] | None = None
        """Where each item of INPUT starts and the last ends, if they differ in size."""
        Span.release(self.sending)
        Span.release(self.receiving)
        self.sending.array = self.receiving.array = None

    def recycle(self) -> None:
        self._release()
        FREE_DATA.put(self)

    def calls_user(self) -> bool:
        return self.reducer is not None and self.reducer.function is not None

    def setup(self, source: Buffer, target: Buffer, slice_size: int) -> None:
        """Stand for the buffers of a new call."""
        Data.clear(self)
        self.source = self.input = source
        self.target = self.output = target
        self.scratch_size = 0
        self.slice_size = slice_size
        self.element = target.element if source is NOTHING else source.element
        self.relays_layout = False
        """Whether the bytes travel as the root has them, and each rank rearranges its own."""
        self.in_place = source is target
        """Whether a copy from INPUT to OUTPUT would change nothing."""
        self.snapshot = False
        """Whether INPUT must be a copy, because OUTPUT overwrites it."""
        self.input_start = 0
        self.scattered = source.nbytes != source.size or target.nbytes != target.size

    def region(self, region: int) -> Buffer:
        """The memory of a region. SCRATCH is made on first use, since many calls do without."""
        if region != SCRATCH:
            return self.input if region == INPUT else self.output
        return self._new_scratch() if self.scratch is None else self.scratch

    def _new_scratch(self) -> Buffer:
        self.scratch = private_buffer(self.scratch_size, self.element)
        return self.scratch

    def start_of(self, region: int, item: int) -> int:
        """Where an item starts in its region."""
        if self.edges is None or region != INPUT:
            return item * self.unit
        return self.edges[item]

    def begin(self, schedule: Schedule) -> Slices:
        self.scratch_size = schedule.scratch * self.unit
        unusual = self.source.layout or self.target.layout or self.layout or self.scattered
        if unusual or self.snapshot or self.input_start:
            return arrange_buffers(self)
        return None

    def locate(self, step: Step) -> Buffer:
        self.offset, self.nbytes = step.start * self.unit, step.length * self.unit
        if self.edges is not None:
            self.offset = self.start_of(step.region, step.start)
            self.nbytes = self.start_of(step.region, step.start + step.length) - self.offset
        self.sent_element = self.element
        return self.region(step.region)

    def payload(self, memory: Buffer) -> Buffer:
        block = memory.window(self.offset, self.nbytes, self.element)
        block.layout = self.layout
        return block

    def incoming(self, step: Step) -> Buffer:
        unit = self.unit
        return self.region(step.region).window(step.start * unit, step.length * unit, self.element)

    def place(self, step: Step, layout: int, shape: int) -> Buffer | None:
        if not self.relays_layout:
            self.layout |= layout
            return None
        if layout != self.layout or shape != self.shape:
            self.layout, self.shape = layout, shape
            if layout or self.target.layout:
                arrange_buffers(self)
        return self.incoming(step) if layout or self.target.layout else None

    def take(
        self, step: Step, frame: Span, at: int, nbytes: int, element: int, layout: int, shape: int
    ) -> bool:
        if nbytes != step.length * self.unit:
            return False
        place = self.place(step, layout, shape)
        if place is None:
            self.region(step.region).write(step.start * self.unit, frame, at, nbytes)
        else:
            place.write(0, frame, at, nbytes)
        return True

    def reduce_from(self, step: Step, frame: Span, at: int, nbytes: int, layout: int) -> bool:
        if not self._reduces_on_arrival() or nbytes != step.length * self.unit:
            return False
        self.layout |= layout
        self.reduce_piece(step, 0, frame, at, nbytes)
        return True

    def _reduces_on_arrival(self) -> bool:
        assert self.reducer is not None
        # A user's function could keep a reference to the frame.
        return not self.scattered and self.reducer.function is None

    def reduce_piece(self, step: Step, offset: int, frame: Span, at: int, nbytes: int) -> None:
        """Do the ``reduction`` of a receive step, for the bytes of its block from ``offset`` on."""
        fold = step.reduction
        assert self.reducer is not None
        assert fold is not None
        into, to = self.region(fold.region), fold.start * self.unit + offset
        if fold.left_region == step.region and fold.left_start == step.start:
            ours_at = self.start_of(fold.right_region, fold.right_start) + offset
            self.reducer.apply(into, to, frame, at, self.region(fold.right_region), ours_at, nbytes)
        else:
            ours_at = self.start_of(fold.left_region, fold.left_start) + offset
            self.reducer.apply(into, to, self.region(fold.left_region), ours_at, frame, at, nbytes)

    def reducing(self, step: Step) -> Buffer | None:
        conflicts = step.conflicts == ALWAYS or (step.conflicts == IF_IN_PLACE and self.in_place)
        if conflicts or not self._reduces_on_arrival():
            return None
        buffer = ReducingBuffer.__new__(ReducingBuffer)
        buffer.release()
        buffer.clear()
        buffer.owner_data, buffer.step, buffer.reduced = self, step, 0
        buffer.size, buffer.element = step.length * self.unit, self.element
        return buffer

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
        if self.layout == FORTRAN | BY_INDEX and self.reducer is not None:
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
            if offset:
                yield
            self._apply(step, offset, min(size, nbytes - offset))

    def _apply(self, step: Step, offset: int, nbytes: int) -> None:
        if nbytes == 0:
            return
        into, at = self.region(step.region), step.start * self.unit + offset
        left = self.region(step.left_region)
        left_at = self.start_of(step.left_region, step.left_start) + offset
        if step.action == COPY:
            left.read_into(left_at, into, at, nbytes)
            return
        assert self.reducer is not None
        right = self.region(step.right_region)
        right_at = self.start_of(step.right_region, step.right_start) + offset
        if self.scattered:
            self.reducer.apply_scattered(into, at, left, left_at, right, right_at, nbytes)
        else:
            self.reducer.apply(into, at, left, left_at, right, right_at, nbytes)


class ReducingBuffer(NoncontiguousBuffer):
    """Where a receive step writes if its pieces are reduced as they arrive, which is in order.

    So a long operand goes from shared memory into the result without a copy in between.
    """

    owner_data: BufferData
    step: Step
    reduced: int

    def write(self, offset: int, source: Span, source_offset: int, nbytes: int) -> None:
        data, end = self.owner_data, offset + nbytes
        assert data.reducer is not None
        whole = end - end % data.reducer.unit
        if offset != self.reduced or end != whole:  # an item is split between two pieces
            block = data.incoming(self.step)
            block.write(offset, source, source_offset, nbytes)
            source, source_offset = block, self.reduced
        data.reduce_piece(self.step, self.reduced, source, source_offset, whole - self.reduced)
        self.reduced = whole

    def piece(self, position: int, limit: int) -> Span:
        """For a cancelled receive, which moves its message elsewhere only to drop it."""
        return self.owner_data.incoming(self.step).piece(position, limit)


def buffer_data() -> BufferData:
    """Data that needs a `BufferData.setup`."""
    data: BufferData | None = FREE_DATA.take()
    return BufferData() if data is None else data


class HalfData(BufferData):
    """A reduction of half-precision numbers. Its steps work on float32, so it rounds only once."""

    half: Reducer
    result: Buffer
    apart: bool
    """Whether the algorithm needs INPUT and OUTPUT to be apart."""

    def recycle(self) -> None:
        """It is too rare to keep."""

    def is_repeatable(self) -> bool:
        return False

    def begin(self, schedule: Schedule) -> Slices:
        copying = BufferData.begin(self, schedule)
        assert self.reducer is not None
        given, self.result = self.input, self.output
        self.half, self.reducer = self.reducer, self.reducer.wide
        self.unit, self.scratch_size = 2 * self.unit, 2 * self.scratch_size
        if self.edges is not None:
            self.edges = list(map((2).__mul__, self.edges))
        self.input = self.output = private_buffer(2 * given.size, self.element)
        self.in_place = not self.apart and schedule.output * self.unit == self.input.size
        if not self.in_place:
            self.output = private_buffer(schedule.output * self.unit, self.element)
        self.scattered = False
        return self._widen(copying, given)

    def _widen(self, copying: Slices, given: Buffer) -> Iterator[None]:
        yield from copying or ()
        for start in range(0, given.size, self.slice_size & ~1):
            if start:
                yield
            piece = given.piece(start, self.slice_size & ~1)
            self.half.widen(self.input, 2 * start, piece, 0, piece.nbytes)

    def end(self) -> Slices:
        BufferData.end(self)
        return self._narrow(self.output.size // 2)

    def _narrow(self, nbytes: int) -> Iterator[None]:
        piece = private_buffer(min(nbytes, self.slice_size & ~1), self.element)
        for start in range(0, nbytes, self.slice_size & ~1):
            if start:
                yield
            length = min(piece.size, nbytes - start)
            self.half.narrow(piece, 0, self.output, 2 * start, length)
            self.result.write(start, piece, 0, length)


def arrange_buffers(data: BufferData) -> Iterator[None] | None:
    """Set ``input`` and ``output`` now, and return the copying that is to fill them, if any."""
    source, target = data.source, data.target
    if not (source.layout or target.layout or data.layout):
        data.input, data.output = source, target
    elif data.relays_layout:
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
        original = data.input
        data.input = private_buffer(original.size, original.element)
        copying = copy_in_slices(data.input, original, data.slice_size)
    elif data.input_start:
        data.input = data.input.window(data.input_start, target.size - data.input_start, 0)
    data.scattered = data.input.nbytes != data.input.size or data.output.nbytes != data.output.size
    return copying


def is_fortran(buffer: Buffer) -> bool:
    """Whether the spec's array, bare or not, is in Fortran order."""
    return buffer.array is not None and buffer.array.flags.fnc


def _takes_order(target: Buffer, source: Buffer) -> bool:
    return bool(source.layout & FORTRAN) and target.nbytes == source.nbytes == source.size


def private_buffer(nbytes: int, element: int) -> Buffer:
    """A buffer of new memory."""
    buffer = Buffer.__new__(Buffer)
    buffer.clear()
    buffer.allocate(nbytes)
    buffer.size, buffer.element = nbytes, element
    return buffer


def copy_in_slices(into: Span, source: Buffer, slice_size: int) -> Slices:
    """Copy a whole message: a short one now, and a long one by the iterator."""
    if source.size > slice_size or type(source) is BufferChain:
        return _copy_slices(into, source, slice_size)
    source.read_into(0, into, 0, source.size)
    return None


def _copy_slices(into: Span, source: Buffer, slice_size: int) -> Iterator[None]:
    position = 0
    while position < source.size:
        if position:
            yield
        piece = source.piece(position, slice_size)
        into.write(position, piece, 0, piece.nbytes)
        position += piece.nbytes
