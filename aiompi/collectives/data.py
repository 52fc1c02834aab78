"""What the regions of a schedule hold in one call, and the case where that is flat memory.

A method that may take long returns an iterator, which does one slice for each ``next``.
"""

from collections.abc import Iterator
from typing import Any

from aiompi.collectives.schedule import COPY, INPUT, OUTPUT, Schedule, Step
from aiompi.collectives.staging import stage, unstage
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.elements import UNTYPED
from aiompi.datatypes.reducers import Reducer
from aiompi.leaf.memory import Span

Slices = Iterator[None] | None


class Data:
    """No data at all, as in a barrier. ``layout`` and ``shape`` travel with each message."""

    def __init__(self) -> None:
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
        """Where a receive step lands; None for private memory of any length."""
        return NOTHING

    def received(self, step: Step, payload: Span) -> None:
        """A receive step has filled private memory."""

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
    """Items are ``unit`` bytes of ``input`` and ``output``, which `stage` may replace by copies."""

    def setup(self, source: Buffer, target: Buffer, unit: int, slice_size: int) -> None:
        """This takes the place of ``__init__``."""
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
        self.input: Span = source
        self.output: Span = target
        self.scratch: Span = NOTHING

    def region(self, region: int) -> Span:
        """The memory of a region."""
        return self.input if region == INPUT else self.output if region == OUTPUT else self.scratch

    def begin(self, schedule: Schedule) -> Slices:
        if schedule.scratch:
            self.scratch = Span.__new__(Span)
            self.scratch.allocate(schedule.scratch * self.unit)
        if self.source.layout or self.target.layout or self.snapshot or self.input_start:
            return stage(self)
        return None

    def outgoing(self, step: Step) -> Buffer:
        buffer = Buffer.__new__(Buffer)
        buffer.clear()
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
        between = step.left_region == INPUT and step.region == OUTPUT
        if step.action == COPY and between and self.in_place:
            return None
        nbytes = step.length * self.unit
        if nbytes > self.slice_size:
            return self._local_slices(step, nbytes)
        self.work += nbytes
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
        elif nbytes:
            assert self.reducer is not None
            right, right_at = self.region(step.right_region), step.right_start * self.unit + offset
            self.reducer.apply(into, at, left, left_at, right, right_at, nbytes)

    def end(self) -> Slices:
        if self.output is self.target and (self.layout | self.target.layout) == 0:
            return None
        return unstage(self)
