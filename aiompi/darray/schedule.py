"""`IndexSchedule`: what one rank sends and receives for an index, and how it packs and unpacks.

A rank's *imports* are the distinct rows that it selects, sorted by owner and then by position at
the owner. Its *exports* are the rows of its own part that other ranks select, by rank. A gather
sends exports to imports, and a scatter sends imports to exports. Sorted rows let an owner read and
write front to back. A rank's own rows are copied between its imports and its part of the array.

Sorting gains nothing if a long plan selects less than one element in each cache line. Then each
owner's rows are kept in order of first use, which saves a random pass over the imports.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from aiompi.darray.distribution import Array, Indices
from aiompi.darray.indexing import Selection
from aiompi.darray.ops import ScatterOp, fold, merge
from aiompi.darray.steps import Steps, spans, take

# Random reads of a large import buffer miss the cache. So a long planned gather first copies
# elements to a staging area behind that buffer, and then reads the result in a few ascending
# streams. Each stage class rewrites ``picks`` to match its staging area.

WINDOW = 1 << 16
"""This many elements fit in the processor's cache, and can be indexed with 16 bits."""
STAGING_THRESHOLD = 4 * WINDOW


class RepeatStage:
    """For imports that are in order of first use: stages only the ``repeats``."""

    def __init__(self, picks: Indices, import_size: int, repeats: Indices) -> None:
        repeats = np.sort(repeats)
        self.size, self.slots = len(repeats), picks[repeats]
        picks[repeats] = np.arange(import_size, import_size + self.size)

    def fill(self, imports: Array, stage: Array) -> Steps[None]:
        return take(imports, self.slots, stage)


class WindowStage:
    """For imports in any order: stages every pick, grouped by its `WINDOW` of the imports."""

    def __init__(self, picks: Indices, import_size: int) -> None:
        windows = (picks // WINDOW).astype(np.min_scalar_type(import_size // WINDOW))
        order = np.argsort(windows, kind="stable")
        self.size, self.offsets = len(picks), (picks & (WINDOW - 1)).astype(np.uint16)[order]
        self.bounds = [0, *np.cumsum(np.bincount(windows)).tolist()]
        picks[order] = np.arange(import_size, import_size + self.size)

    def fill(self, imports: Array, stage: Array) -> Steps[None]:
        for number, (start, stop) in enumerate(pairwise(self.bounds)):
            # A copy reads front to back, which is the quickest way into the cache.
            window = imports[number * WINDOW : (number + 1) * WINDOW].copy()
            yield from take(window, self.offsets[start:stop], stage[start:stop])


Segments = dict[int, slice]
"""For some ranks, their range of the import or export buffer."""
NO_ROWS = np.empty(0, np.intp)
ELEMENTS_PER_LINE = 8


class RowSelection(NamedTuple):
    """The ``rows``, each of ``width`` elements, that one rank selects from another's part.

    A rank writes to every replica, and reads from the one for which ``reads`` is true.
    """

    rows: Indices
    width: int
    reads: bool


def sorted_with_order(keys: Indices, limit: int) -> tuple[Indices, Indices]:
    """``keys``, which are below ``limit``, sorted in place; and the stable order that does it."""
    bits = len(keys).bit_length()
    if limit.bit_length() + bits > 63:
        order = np.argsort(keys, kind="stable")
        return keys[order], order
    # With each key's position in its low bits, numpy's vectorised sort is stable, and gives the
    # order several times as fast as argsort.
    keys <<= bits
    keys |= np.arange(len(keys))
    keys.sort()
    order = keys & ((1 << bits) - 1)
    keys >>= bits
    return keys, order


def inverse(order: Indices) -> Indices:
    """The permutation that undoes ``order``."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


class IndexSchedule:
    """Inspects ``selection`` for ``rank``. It is complete after `accept`.

    ``picks`` gives each selected row's position in the imports or the staging area. If all rows are
    local, it gives their positions in the array.
    """

    def __init__(self, selection: Selection, rank: int, gathers: bool, scatters: bool) -> None:
        distribution = selection.distribution
        self.rank, self.ranks = rank, distribution.ranks
        self.shape, self.width = selection.shape, selection.width
        owners, rows, self.places = selection.locate()
        capacity = math.prod(int(each.extents().max()) for each in distribution._maps)
        capacity = max(capacity // self.width, 1)
        keys = owners * capacity
        keys += rows
        del owners, rows
        keys, order = sorted_with_order(keys, capacity * self.ranks)
        is_first = np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
        starts = np.flatnonzero(is_first)
        keys = keys[starts]
        self.import_size = len(keys) * self.width
        slots = np.cumsum(is_first, dtype=np.intp)
        slots -= 1
        is_long = gathers and scatters and self.width == 1 and len(keys) >= STAGING_THRESHOLD
        is_sparse = is_long and ELEMENTS_PER_LINE * len(keys) < capacity
        arranged: slice | Indices = slice(None)
        if is_sparse:
            first_use = keys // capacity * len(order) + order[starts]
            arranged = sorted_with_order(first_use, self.ranks * len(order))[1]
            keys, slots = keys[arranged], inverse(arranged)[slots]
        self.selections: dict[int, RowSelection] = {}
        self.import_reads: Segments = {}
        self.import_writes: Segments = {}
        self._split_by_owner(
            keys, capacity, distribution._all_replicas, distribution._replica_of(rank)
        )
        self.is_local = self.import_reads.keys() <= {rank}
        if gathers:
            self.picks = np.empty(len(order), np.intp)
            self.picks[order] = keys[slots] if self.is_local else slots
        self.stage: RepeatStage | WindowStage | None = None
        if is_long and not self.is_local:
            self.stage = (
                RepeatStage(self.picks, len(keys), order[~is_first])
                if is_sparse
                else WindowStage(self.picks, len(keys))
            )
        if scatters:
            order = order if self.places is None else self.places[order]
            repeats = np.flatnonzero(~is_first)
            self.firsts, self.repeats = order[starts[arranged]], order[repeats]
            self.repeat_slots = slots[repeats]
            self.lasts = self.firsts
            if len(repeats):
                self.lasts = order[np.append(starts[1:], len(order))[arranged] - 1]

    def _split_by_owner(
        self, keys: Indices, capacity: int, replicas: list[int], own_replica: int
    ) -> None:
        """Split the imports by owner, and turn each of ``keys`` into a row number at its owner."""
        bounds = np.searchsorted(keys, np.arange(self.ranks + 1) * capacity)
        for owner in np.flatnonzero(np.diff(bounds)).tolist():
            start, stop = bounds[owner : owner + 2].tolist()
            keys[start:stop] -= owner * capacity
            segment = slice(start * self.width, stop * self.width)
            self.import_reads[owner + own_replica] = segment
            for replica in replicas:
                self.import_writes[owner + replica] = segment
                selection = RowSelection(keys[start:stop], self.width, replica == own_replica)
                self.selections[owner + replica] = selection

    def messages(self, only_reads: bool) -> list[Any]:
        """What to send to each rank, for its `accept`."""
        messages: list[Any] = [None] * self.ranks
        for rank, selection in self.selections.items():
            if rank != self.rank and (selection.reads or not only_reads):
                messages[rank] = list(selection)
        return messages

    def accept(self, messages: list[Any], writers: list[bool]) -> None:
        """Record what the other ranks select from this one. Only ``writers`` scatter."""
        own = self.selections.get(self.rank)
        self.selections = {
            rank: RowSelection(*each) for rank, each in enumerate(messages) if each is not None
        }
        self.export_reads: Segments = {}
        self.export_writes: Segments = {}
        self.export_size = 0
        for rank, selection in self.selections.items():
            start = self.export_size
            self.export_size += len(selection.rows) * selection.width
            if writers[rank]:
                self.export_writes[rank] = slice(start, self.export_size)
            if selection.reads:
                self.export_reads[rank] = slice(start, self.export_size)
        self.import_reads.pop(self.rank, None)
        self.own_segment = self.import_writes.pop(self.rank, slice(0, 0))
        self.writes = writers[self.rank]
        if not self.writes:
            self.import_writes.clear()
        self.selections[self.rank] = own or RowSelection(NO_ROWS, self.width, True)

    def fill_exports(self, local: Array, exports: Array) -> Steps[None]:
        """Copy the rows that other ranks read to the export buffer."""
        for rank, segment in self.export_reads.items():
            rows, width, _ = self.selections[rank]
            yield from take(local.reshape(-1, width), rows, exports[segment].reshape(-1, width))

    def fill_own_imports(self, local: Array, imports: Array) -> Steps[None]:
        """Copy the rows that this rank selects from itself to the import buffer."""
        own = imports[self.own_segment].reshape(-1, self.width)
        yield from take(local.reshape(-1, self.width), self.selections[self.rank].rows, own)

    def deliver(self, buffer: Array, out: Array) -> Steps[None]:
        """Fill ``out`` from ``buffer``, which holds the imports and then the staging area."""
        if self.stage is not None:
            yield from self.stage.fill(buffer[: self.import_size], buffer[self.import_size :])
        yield from self.pick(buffer, out)

    def pick(self, source: Array, out: Array) -> Steps[None]:
        """Fill ``out`` with the rows of ``source`` that ``picks`` names."""
        source, out = source.reshape(-1, self.width), out.reshape(-1, self.width)
        if self.places is None:
            yield from take(source, self.picks, out)
        else:
            for span in spans(len(self.places), self.width):
                out[self.places[span]] = source.take(self.picks[span], 0)
                yield

    def pack(self, values: Array, scatter_op: ScatterOp, imports: Array) -> Steps[None]:
        """Fill the import buffer with ``values``. Those for one element are combined in order."""
        values, imports = values.reshape(-1, self.width), imports.reshape(-1, self.width)
        yield from take(values, self.firsts if scatter_op.function else self.lasts, imports)
        if scatter_op.function is not None:
            for span in spans(len(self.repeats), self.width):
                repeated = values.take(self.repeats[span], 0)
                fold(scatter_op.function, imports, self.repeat_slots[span], repeated)
                yield

    def apply(
        self, local: Array, scatter_op: ScatterOp, imports: Array, exports: Array
    ) -> Steps[None]:
        """Combine each rank's values into the array, in rank order: all of them, or none."""
        received = {rank: exports[segment] for rank, segment in self.export_writes.items()}
        if self.writes:
            received[self.rank] = imports[self.own_segment]
        merged: list[tuple[Array, Indices, Array]] = []
        try:
            for rank, values in sorted(received.items()):
                rows, width, _ = self.selections[rank]
                target = local.reshape(-1, width)
                if local.dtype.hasobject:  # combining them may raise
                    merged.append((target, rows, target[rows]))
                yield from merge(scatter_op, target, rows, values.reshape(-1, width))
        except Exception:
            for target, rows, before in reversed(merged):
                target[rows] = before
            raise
