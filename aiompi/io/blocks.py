"""Block tables: which bytes of a file a part of a view covers, and copies to and from those bytes.

A table has a row ``start, length, count, stride`` for ``count`` runs of ``length`` bytes that are
``stride`` apart. The rows are in the order of the data. A regular view needs a few rows, and an
irregular one a row for each run. Tables are numpy arrays, so they can be sent as they are, and
copying with them releases the GIL.
"""

from bisect import bisect_right
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiompi.datatypes.dataloop import Dataloop, StructLoop, VectorLoop

Table = NDArray[np.int64]
Bytes = NDArray[np.uint8]

ROW_BYTES = 32
LONG_ROW = 1024
"""A row with this many bytes is worth a numpy call of its own."""
FEW_ROWS = 16
LONG_RUN = 4096
"""A run with this many bytes is worth an entry of its own in a system call."""
IOV_MAX = 1024
NO_ROWS: Table = np.empty((0, 4), np.int64)


class Pattern:
    """A dataloop in the form that makes tables. This base class is one run of ``size`` bytes.

    An offset counts the file's bytes from the pattern's first. A position counts only data bytes.
    """

    runs = rows = 1
    ascending = True
    """No run starts before the one ahead of it."""
    disjoint = True
    """No run starts before the end of the one ahead of it."""

    def __init__(self, dataloop: Dataloop) -> None:
        self.size, self.span = dataloop.size, dataloop.high - dataloop.low

    def offset_of(self, position: int) -> int:
        """Where the data byte at ``position`` lies."""
        return position

    def position_of(self, offset: int) -> int:
        """How many data bytes lie before ``offset``, which is not negative."""
        return min(offset, self.size)

    def table(self, start: int, stop: int, origin: int) -> Table:
        """The table for a range of positions, not empty, if the pattern begins at ``origin``."""
        return np.array([[origin + start, stop - start, 1, 0]], np.int64)

    @cached_property
    def whole(self) -> Table:
        """The table of all the data."""
        return self.table(0, self.size, 0)


class VectorPattern(Pattern):
    """Evenly spaced repeats of one pattern."""

    def __init__(self, dataloop: VectorLoop, body: Pattern) -> None:
        super().__init__(dataloop)
        self.body, self.count, self.stride = body, dataloop.count, dataloop.stride
        self.runs = self.count * body.runs
        self.rows = 1 if body.runs == 1 else self.count * body.rows
        self.ascending = body.ascending and self.stride >= 0
        self.disjoint = body.disjoint and self.stride >= body.span

    def offset_of(self, position: int) -> int:
        index, rest = divmod(position, self.body.size)
        return index * self.stride + self.body.offset_of(rest)

    def position_of(self, offset: int) -> int:
        index = min(offset // max(self.stride, 1), self.count - 1)
        return index * self.body.size + self.body.position_of(offset - index * self.stride)

    def table(self, start: int, stop: int, origin: int) -> Table:
        body, stride = self.body, self.stride
        (first, head), (last, tail) = divmod(start, body.size), divmod(stop, body.size)
        if first == last:
            return body.table(head, tail, origin + first * stride)
        parts = []
        if head:
            parts.append(body.table(head, body.size, origin + first * stride))
            first += 1
        if first < last and body.runs == 1:
            row = [origin + first * stride, body.size, last - first, stride]
            parts.append(np.array([row], np.int64))
        elif first < last:
            repeats = np.tile(body.whole, (last - first, 1, 1))
            repeats[:, :, 0] += origin + stride * np.arange(first, last)[:, None]
            parts.append(repeats.reshape(-1, 4))
        if tail:
            parts.append(body.table(0, tail, origin + last * stride))
        return np.concatenate(parts)


class StructPattern(Pattern):
    """Several patterns in turn, each at its own offset."""

    def __init__(self, dataloop: StructLoop, patterns: dict[Dataloop, Pattern]) -> None:
        """``patterns`` has each distinct row. There may be millions of rows, but few of those."""
        super().__init__(dataloop)
        self.parts = list(map(patterns.__getitem__, dataloop.rows))
        self.offsets = dataloop.offsets
        numbers = {part: number for number, part in enumerate(patterns.values())}
        kinds = np.fromiter(map(numbers.__getitem__, self.parts), np.intp)
        facts = np.array([(part.size, part.span, part.runs, part.rows) for part in numbers])
        sizes, spans, runs, rows = facts[kinds].T
        self.starts: list[int] = [0, *sizes.cumsum().tolist()]
        self.runs, self.rows = int(runs.sum()), int(rows.sum())
        offsets = np.array(self.offsets)
        steps = np.diff(offsets)
        self.ascending = bool((steps >= 0).all()) and all(part.ascending for part in numbers)
        self.disjoint = bool((steps >= spans[:-1]).all()) and all(part.disjoint for part in numbers)
        self.flat: Table | None = None
        """The table of all parts, if they are so small that a call for each would be slow."""
        if self.ascending and self.rows <= FEW_ROWS * len(kinds):
            tables = [part.whole for part in numbers]
            lengths = np.array([len(each) for each in tables])
            rows, sources = lengths[kinds], (lengths.cumsum() - lengths)[kinds]
            self.first_rows = np.append(0, rows.cumsum())
            shifts = (sources - self.first_rows[:-1]).repeat(rows)
            self.flat = np.concatenate(tables)[np.arange(len(shifts)) + shifts]
            self.flat[:, 0] += offsets.repeat(rows)

    def offset_of(self, position: int) -> int:
        index = min(bisect_right(self.starts, position), len(self.parts)) - 1
        return self.offsets[index] + self.parts[index].offset_of(position - self.starts[index])

    def position_of(self, offset: int) -> int:
        index = bisect_right(self.offsets, offset) - 1
        return self.starts[index] + self.parts[index].position_of(offset - self.offsets[index])

    def table(self, start: int, stop: int, origin: int) -> Table:
        def of_part(index: int) -> Table:
            part, skipped = self.parts[index], self.starts[index]
            begin, end = max(start - skipped, 0), min(stop - skipped, part.size)
            return part.table(begin, end, origin + self.offsets[index])

        first, last = (bisect_right(self.starts, each) - 1 for each in (start, stop - 1))
        if self.flat is None or first == last:
            return np.concatenate([of_part(index) for index in range(first, last + 1)])
        middle = self.flat[self.first_rows[first + 1] : self.first_rows[last]].copy()
        middle[:, 0] += origin
        return np.concatenate([of_part(first), middle, of_part(last)])


def pattern_of(node: Dataloop, known: dict[Dataloop, Pattern]) -> Pattern:
    """The pattern of a dataloop, valid only if it is ``ascending``. ``known`` keeps its parts."""
    if node not in known:
        if isinstance(node, VectorLoop):
            known[node] = VectorPattern(node, pattern_of(node.body, known))
        elif isinstance(node, StructLoop):
            rows = {row: pattern_of(row, known) for row in set(node.rows)}
            known[node] = StructPattern(node, rows)
        else:
            known[node] = Pattern(node)
    return known[node]


def runs_of(table: Table) -> tuple[Table, Table]:
    """The start and the length of each run."""
    starts, lengths, counts, strides = table.T
    total = int(counts.sum())
    if total == len(table):
        return starts, lengths
    index_in_row = np.arange(total) - (counts.cumsum() - counts).repeat(counts)
    return starts.repeat(counts) + index_in_row * strides.repeat(counts), lengths.repeat(counts)


def bounds_of(table: Table) -> tuple[int, int]:
    """The first offset of a table that is not empty, and the offset after its last byte."""
    starts, lengths, counts, strides = table.T
    return int(starts.min()), int((starts + lengths + (counts - 1) * strides).max())


def _items(memory: Bytes, start: int, length: int, count: int, stride: int) -> NDArray[Any]:
    return np.ndarray(count, (np.void, length), memory, start, stride)


def copy(table: Table, extent: Bytes, packed: Bytes, to_extent: bool) -> None:
    """Copy between ``packed`` and the table's bytes of ``extent``, which mirrors the file."""
    if len(table) <= FEW_ROWS or len(table) * LONG_ROW <= len(packed):
        position = 0
        for start, length, count, stride in table.tolist():
            spread = _items(extent, start, length, count, stride)
            together = _items(packed, position, length, count, length)
            np.copyto(*((spread, together) if to_extent else (together, spread)))
            position += length * count
        return
    starts, lengths = runs_of(table)
    positions, order = lengths.cumsum() - lengths, lengths.argsort(kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        length = int(lengths[group[0]])
        # These have an item at every byte, so an offset is an index.
        spread = _items(extent, 0, length, len(extent) - length + 1, 1)
        together = _items(packed, 0, length, len(packed) - length + 1, 1)
        if to_extent:
            spread[starts[group]] = together[positions[group]]
        else:
            together[positions[group]] = spread[starts[group]]


def union_of(table: Table) -> tuple[Table, Table]:
    """The starts and lengths of the longest runs that the rows cover together, in any order."""
    unit = int(np.gcd.reduce(table[:, [0, 1, 3]], axis=None))
    scaled = table // np.array([unit, unit, 1, unit])
    covered = np.zeros(bounds_of(scaled)[1] + 2, np.uint8)
    copy(scaled, covered[1:], np.ones(int(scaled[:, 1] @ scaled[:, 2]), np.uint8), True)
    edges = np.flatnonzero(covered[1:] != covered[:-1]) * unit
    return edges[::2], edges[1::2] - edges[::2]


def adjacent_pieces(parts: list[tuple[Table, Bytes]]) -> list[tuple[int, list[memoryview]]] | None:
    """The runs of tables with their packed data, as offsets with lists for ``pwritev``.

    None if the runs overlap, or are so short that copying them together is quicker.
    """
    runs = sum(int(table[:, 2].sum()) for table, _ in parts)
    if runs * LONG_RUN > sum(len(packed) for _, packed in parts):
        return None
    pieces = []
    for table, packed in parts:
        memory, done = packed.data, 0
        for start, length, count, stride in table.tolist():
            for index in range(count):
                pieces.append((start + index * stride, memory[done : done + length]))
                done += length
    groups: list[tuple[int, list[memoryview]]] = []
    end = -1
    for start, piece in sorted(pieces, key=itemgetter(0)):
        if start < end:
            return None
        if start > end or len(groups[-1][1]) == IOV_MAX:
            groups.append((start, []))
        groups[-1][1].append(piece)
        end = start + len(piece)
    return groups
