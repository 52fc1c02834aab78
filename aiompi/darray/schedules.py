"""`Schedule`: what one rank sends and receives for an index, and the local steps on either side.

A rank's *pool* has each row that it selects once, sorted by owner and then by place at the owner.
Its *counter* has the rows that other ranks select of its own, by rank. A gather moves counters to
pools, and a scatter pools to counters. Sorted rows let an owner read and write front to back. A
rank's own rows go straight between its pool and its part of the array.

Sorting gains nothing where a long plan selects less than an element in each cache line. There, each
owner's rows are in the order of their first selection, which spares a random pass over the pool.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from aiompi.darray import stages
from aiompi.darray.axes import Array, Indices
from aiompi.darray.combining import Combiner, fold, merge
from aiompi.darray.indexing import Selection
from aiompi.darray.slicing import Steps, spans, take

Segments = dict[int, slice]
"""For some ranks, their elements of a pool or a counter."""
NO_ROWS = np.empty(0, np.intp)
ELEMENTS_PER_LINE = 8


class Order(NamedTuple):
    """The ``rows`` of ``width`` elements that a rank selects of this one's.

    It writes to every replica, and ``reads`` from one.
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


class Schedule:
    """Inspects ``selection`` for ``rank``. It is complete once it has the others' orders."""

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
        self.pool_size = len(keys) * self.width
        slots = np.cumsum(is_first, dtype=np.intp)
        slots -= 1
        is_long = gathers and scatters and self.width == 1 and len(keys) >= stages.SHORTEST_POOL
        is_sparse = is_long and ELEMENTS_PER_LINE * len(keys) < capacity
        arranged: slice | Indices = slice(None)
        if is_sparse:
            turns = keys // capacity * len(order) + order[starts]
            arranged = sorted_with_order(turns, self.ranks * len(order))[1]
            keys, slots = keys[arranged], inverse(arranged)[slots]
        self.orders: dict[int, Order] = {}
        self.pool_reads: Segments = {}
        self.pool_writes: Segments = {}
        self._divide(keys, capacity, distribution._all_replicas, distribution._replica_of(rank))
        self.is_local = self.pool_reads.keys() <= {rank}
        if gathers:
            self.picks = np.empty(len(order), np.intp)
            """Each selected row's row of the pool and stage, or if all are local of the array."""
            self.picks[order] = keys[slots] if self.is_local else slots
        self.stage: stages.RepeatStage | stages.WindowStage | None = None
        if is_long and not self.is_local:
            self.stage = (
                stages.RepeatStage(self.picks, len(keys), order[~is_first])
                if is_sparse
                else stages.WindowStage(self.picks, len(keys))
            )
        if scatters:
            order = order if self.places is None else self.places[order]
            repeats = np.flatnonzero(~is_first)
            self.firsts, self.repeats = order[starts[arranged]], order[repeats]
            self.repeat_slots = slots[repeats]
            self.lasts = self.firsts
            if len(repeats):
                self.lasts = order[np.append(starts[1:], len(order))[arranged] - 1]

    def _divide(self, keys: Indices, capacity: int, replicas: list[int], own_replica: int) -> None:
        """Cut the pool by owner, and turn each of ``keys`` into a row of its owner's."""
        bounds = np.searchsorted(keys, np.arange(self.ranks + 1) * capacity)
        for owner in np.flatnonzero(np.diff(bounds)).tolist():
            start, stop = bounds[owner : owner + 2].tolist()
            keys[start:stop] -= owner * capacity
            segment = slice(start * self.width, stop * self.width)
            self.pool_reads[owner + own_replica] = segment
            for replica in replicas:
                self.pool_writes[owner + replica] = segment
                order = Order(keys[start:stop], self.width, replica == own_replica)
                self.orders[owner + replica] = order

    def letters(self, only_reads: bool) -> list[Any]:
        """What to send to each rank, for its `accept`."""
        letters: list[Any] = [None] * self.ranks
        for rank, order in self.orders.items():
            if rank != self.rank and (order.reads or not only_reads):
                letters[rank] = list(order)
        return letters

    def accept(self, letters: list[Any], writers: list[bool]) -> None:
        """Take what the other ranks select of this one's rows. Only ``writers`` scatter."""
        own = self.orders.get(self.rank)
        self.orders = {rank: Order(*each) for rank, each in enumerate(letters) if each is not None}
        self.counter_reads: Segments = {}
        self.counter_writes: Segments = {}
        self.counter_size = 0
        for rank, order in self.orders.items():
            start = self.counter_size
            self.counter_size += len(order.rows) * order.width
            if writers[rank]:
                self.counter_writes[rank] = slice(start, self.counter_size)
            if order.reads:
                self.counter_reads[rank] = slice(start, self.counter_size)
        self.pool_reads.pop(self.rank, None)
        self.own_segment = self.pool_writes.pop(self.rank, slice(0, 0))
        self.writes = writers[self.rank]
        if not self.writes:
            self.pool_writes.clear()
        self.orders[self.rank] = own or Order(NO_ROWS, self.width, True)

    def serve(self, local: Array, counter: Array) -> Steps[None]:
        """Fill the counter with what the other ranks read."""
        for rank, segment in self.counter_reads.items():
            rows, width, _ = self.orders[rank]
            yield from take(local.reshape(-1, width), rows, counter[segment].reshape(-1, width))

    def serve_self(self, local: Array, pool: Array) -> Steps[None]:
        """Fill this rank's own segment of the pool."""
        own = pool[self.own_segment].reshape(-1, self.width)
        yield from take(local.reshape(-1, self.width), self.orders[self.rank].rows, own)

    def deliver(self, room: Array, out: Array) -> Steps[None]:
        """Fill ``out`` from ``room``, which is the pool and then the stage."""
        if self.stage is not None:
            yield from self.stage.fill(room[: self.pool_size], room[self.pool_size :])
        yield from self.pick(room, out)

    def pick(self, source: Array, out: Array) -> Steps[None]:
        """Fill ``out`` from the array whose rows ``picks`` names."""
        source, out = source.reshape(-1, self.width), out.reshape(-1, self.width)
        if self.places is None:
            yield from take(source, self.picks, out)
        else:
            for span in spans(len(self.places), self.width):
                out[self.places[span]] = source.take(self.picks[span], 0)
                yield

    def pack(self, values: Array, combiner: Combiner, pool: Array) -> Steps[None]:
        """Fill the pool with ``values``, those for one element combined in their order."""
        values, pool = values.reshape(-1, self.width), pool.reshape(-1, self.width)
        yield from take(values, self.firsts if combiner.function else self.lasts, pool)
        if combiner.function is not None:
            for span in spans(len(self.repeats), self.width):
                repeated = values.take(self.repeats[span], 0)
                fold(combiner.function, pool, self.repeat_slots[span], repeated)
                yield

    def apply(self, local: Array, combiner: Combiner, pool: Array, counter: Array) -> Steps[None]:
        """Combine each rank's values into the array, in rank order: all of them, or none."""
        received = {rank: counter[segment] for rank, segment in self.counter_writes.items()}
        if self.writes:
            received[self.rank] = pool[self.own_segment]
        merged: list[tuple[Array, Indices, Array]] = []
        try:
            for rank, values in sorted(received.items()):
                rows, width, _ = self.orders[rank]
                target = local.reshape(-1, width)
                if local.dtype.hasobject:  # combining them may raise
                    merged.append((target, rows, target[rows]))
                yield from merge(combiner, target, rows, values.reshape(-1, width))
        except Exception:
            for target, rows, before in reversed(merged):
                target[rows] = before
            raise
