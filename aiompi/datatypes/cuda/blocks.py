"""Turns a range of a dataloop into the driver's copies of rows, which touch no byte in a gap.

A copy of rows needs a positive pitch of at least the width. So a `Block` lies in its chunk in the
device's order, and the host converts between that and the packed order. That is how reversed,
broadcast and transposed views move with few calls.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from aiompi.datatypes.dataloop import ContiguousLoop, Dataloop, StructLoop, VectorLoop
from aiompi.datatypes.elements import Array


class Axis(NamedTuple):
    """``length`` repeats, which are ``stride`` apart on the device, and ``step`` on the host."""

    length: int
    stride: int
    step: int


class Block:
    """Repeats of ``width`` bytes, the first at ``address`` on the device and ``at`` when packed.

    In a chunk it takes ``size`` bytes, which is no more than when it is packed.
    """

    def __init__(self, address: int, at: int, width: int, reverse: bool, axes: list[Axis]) -> None:
        self.width, self.reverse = width, reverse
        self.axes: list[Axis] = []
        for length, stride, step in sorted(axes, key=lambda axis: abs(axis.stride)):
            if stride < 0:
                address, at = address + (length - 1) * stride, at + (length - 1) * step
                stride, step = -stride, -step
            self.axes.append(Axis(length, stride, step))
        self.address, self.at = address, at
        self.row = self.size = width
        """Repeats that leave no gap on the device are one row."""
        self.outer: list[Axis] = []
        """The other repeats, with their steps in the chunk."""
        self.chunk_steps = []
        for length, stride, _ in self.axes:
            if stride <= self.row and not self.outer:
                self.chunk_steps.append(stride)
                self.row = self.size = self.row + (length - 1) * stride
            else:
                self.chunk_steps.append(self.size)
                self.outer.append(Axis(length, stride, self.size))
                self.size *= length

    def copies(self, max_pitch: int) -> Iterator[tuple[int, int, Axis]]:
        """For each copy: its address on the device, its offset in the chunk, and its rows."""
        usable = [axis for axis in self.outer if axis.stride <= max_pitch]
        rows = max(usable, default=Axis(1, self.row, self.row))
        others = [axis for axis in self.outer if axis is not rows]
        for index in product(*[range(axis.length) for axis in others]):
            address, offset = self.address, 0
            for number, axis in zip(index, others, strict=True):
                address, offset = address + number * axis.stride, offset + number * axis.step
            yield address, offset, rows

    def views(self, packed: Array, chunk: Array, offset: int) -> tuple[Array, Array]:
        """Its bytes in ``packed``, and in ``chunk`` from ``offset`` on, as arrays of one shape."""
        shape = [*[axis.length for axis in self.axes], self.width if self.reverse else 1]
        dtype, steps = f"V{self.width // shape[-1]}", [axis.step for axis in self.axes]
        staged = np.ndarray(shape, dtype, chunk, offset, [*self.chunk_steps, 1])
        return np.ndarray(shape, dtype, packed, self.at, [*steps, 1]), staged[..., ::-1]


class BlockFinder:
    """Finds the blocks of ``dataloop``, whose lowest byte is at ``address``."""

    def __init__(self, dataloop: Dataloop, address: int) -> None:
        self.dataloop, self.address = dataloop, address
        self.row_starts: dict[StructLoop, list[int]] = {}

    def between(self, start: int, stop: int) -> list[Block]:
        """The blocks of these packed bytes. Their ``at`` counts from ``start``."""
        return list(self._walk(self.dataloop, self.address, 0, start, stop, []))

    def _walk(
        self, loop: Dataloop, origin: int, at: int, start: int, stop: int, axes: list[Axis]
    ) -> Iterator[Block]:
        if isinstance(loop, ContiguousLoop):
            skipped = loop.size - stop if loop.reverse else start
            yield Block(origin + skipped, at, stop - start, loop.reverse, axes)
            return
        at -= start
        while start < stop:
            around = axes
            if isinstance(loop, VectorLoop):
                part, index = loop.body, start // loop.body.size
                begin, offset = index * part.size, loop.first + index * loop.stride
                repeats = max(1, (stop - start) // part.size) if begin == start else 1
                if repeats > 1:
                    around = [*axes, Axis(repeats, loop.stride, part.size)]
            else:
                assert isinstance(loop, StructLoop)
                if loop not in self.row_starts:
                    self.row_starts[loop] = [0, *accumulate(row.size for row in loop.rows)]
                index = bisect_right(self.row_starts[loop], start) - 1
                part, offset = loop.rows[index], loop.offsets[index]
                begin, repeats = self.row_starts[loop][index], 1
            end = min(stop - begin, part.size)
            yield from self._walk(part, origin + offset, at + start, start - begin, end, around)
            start = min(stop, begin + repeats * part.size)
