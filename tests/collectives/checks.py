"""One check against numpy for each collective, in a few variants that every algorithm must pass."""

from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

import aiompi as MPI

PRIME = 1_000_003
AFFINE = np.dtype([("scale", "i8"), ("shift", "i8")])


def assert_array_equal(actual, expected):
    """numpy's own assertion is slower than most of these calls, so it only words a failure."""
    if not np.array_equal(actual, expected):
        np.testing.assert_array_equal(actual, expected, strict=True)


def then(first, second):
    """Affine maps one after the other: associative, and not commutative."""
    both = np.empty_like(first)
    both["scale"] = first["scale"] * second["scale"] % PRIME
    both["shift"] = (first["shift"] * second["scale"] + second["shift"]) % PRIME
    return both


def compose(inbuf, inoutbuf, datatype):
    total = np.frombuffer(inoutbuf, AFFINE)
    total[:] = then(np.frombuffer(inbuf, AFFINE), total)


COMPOSE = MPI.Op.Create(compose)


class Variant(NamedTuple):
    length: int
    in_place: bool = False
    ordered: bool = False
    objects: bool = False

    def share(self, rank, length=None):
        length = self.length if length is None else length
        numbers = (np.arange(2 * length) * 7919 + rank * 104_729 + 1) % PRIME
        return numbers.view(AFFINE) if self.ordered else numbers[:length].copy()

    def blank(self, length):
        return self.share(-1, length)

    def total(self, ranks, length=None):
        return reduce(then if self.ordered else np.add, [self.share(r, length) for r in ranks])

    def counts(self, size, salt=0):
        return [(rank * 5 + salt + size) % 4 * self.length for rank in range(size)]

    def object(self, rank):
        return [rank, self.share(rank).tolist()]

    @property
    def op(self):
        return COMPOSE if self.ordered else MPI.SUM


VARIANTS = [
    Variant(19),
    Variant(9, ordered=True),
    Variant(2, objects=True),
    Variant(17, in_place=True),
    Variant(0),
    Variant(1, in_place=True, ordered=True),
]


def spread(counts):
    """Displacements in falling order, with a gap after each block, and the room they need."""
    ends = list(accumulate(count + 1 for count in reversed(counts)))[::-1]
    return [end - count - 1 for end, count in zip(ends, counts, strict=True)], ends[0]


def filled(variant, blocks, starts, room):
    array = variant.blank(room)
    for block, start in zip(blocks, starts, strict=True):
        if block is not None:
            array[start : start + len(block)] = block
    return array


async def bcast(comm, variant, root):
    if variant.objects:
        assert await comm.bcast(variant.object(comm.rank), root) == variant.object(root)
        return
    data = variant.share(comm.rank)
    await comm.Bcast(data, root)
    assert_array_equal(data, variant.share(root))


async def gather(comm, variant, root):
    rank, length = comm.rank, variant.length
    blocks = [variant.share(each) for each in range(comm.size)]
    result = variant.blank(length * comm.size) if rank == root else None
    in_place = variant.in_place and rank == root
    if in_place:
        result[root * length : (root + 1) * length] = blocks[root]
    await comm.Gather(MPI.IN_PLACE if in_place else blocks[rank], result, root)
    if rank == root:
        assert_array_equal(result, np.concatenate(blocks))


async def scatter(comm, variant, root):
    blocks = [variant.share(each) for each in range(comm.size)]
    at_root, result = comm.rank == root, variant.blank(variant.length)
    in_place = variant.in_place and at_root
    source = np.concatenate(blocks) if at_root else None
    await comm.Scatter(source, MPI.IN_PLACE if in_place else result, root)
    assert_array_equal(
        *((source, np.concatenate(blocks)) if in_place else (result, blocks[comm.rank]))
    )


def varying(comm, variant):
    counts = variant.counts(comm.size)
    blocks = [variant.share(rank, count) for rank, count in enumerate(counts)]
    starts, room = spread(counts)
    own = [block if variant.in_place and r == comm.rank else None for r, block in enumerate(blocks)]
    result = filled(variant, own, starts, room)
    return blocks, [result, counts, starts, None], filled(variant, blocks, starts, room)


async def gatherv(comm, variant, root):
    rank = comm.rank
    if variant.objects:
        everyone = [variant.object(each) for each in range(comm.size)]
        assert await comm.gather(everyone[rank], root) == (everyone if rank == root else None)
        return
    blocks, spec, expected = varying(comm, variant)
    source = MPI.IN_PLACE if variant.in_place and rank == root else blocks[rank]
    await comm.Gatherv(source, spec if rank == root else None, root)
    if rank == root:
        assert_array_equal(spec[0], expected)


async def scatterv(comm, variant, root):
    rank = comm.rank
    if variant.objects:
        everyone = [variant.object(each) for each in range(comm.size)]
        assert await comm.scatter(everyone if rank == root else None, root) == everyone[rank]
        return
    blocks, spec, source = varying(comm, variant)
    in_place = variant.in_place and rank == root
    result = blocks[rank].copy() if in_place else variant.blank(len(blocks[rank]))
    sending = [source, *spec[1:]] if rank == root else None
    await comm.Scatterv(sending, MPI.IN_PLACE if in_place else result, root)
    assert_array_equal(result, blocks[rank])


async def allgather(comm, variant, root):
    rank, length = comm.rank, variant.length
    blocks = [variant.share(each) for each in range(comm.size)]
    result = variant.blank(length * comm.size)
    if variant.in_place:
        result[rank * length : (rank + 1) * length] = blocks[rank]
    await comm.Allgather(MPI.IN_PLACE if variant.in_place else blocks[rank], result)
    assert_array_equal(result, np.concatenate(blocks))


async def allgatherv(comm, variant, root):
    if variant.objects:
        everyone = [variant.object(each) for each in range(comm.size)]
        assert await comm.allgather(everyone[comm.rank]) == everyone
        return
    blocks, spec, expected = varying(comm, variant)
    await comm.Allgatherv(MPI.IN_PLACE if variant.in_place else blocks[comm.rank], spec)
    assert_array_equal(spec[0], expected)


async def alltoall(comm, variant, root):
    rank, ranks = comm.rank, range(comm.size)
    source = np.concatenate([variant.share(rank * 100 + each) for each in ranks])
    result = source if variant.in_place else variant.blank(len(source))
    await comm.Alltoall(MPI.IN_PLACE if variant.in_place else source, result)
    assert_array_equal(result, np.concatenate([variant.share(each * 100 + rank) for each in ranks]))


async def alltoallv(comm, variant, root):
    rank, ranks = comm.rank, range(comm.size)
    if variant.objects:
        assert await comm.alltoall([(rank, each) for each in ranks]) == [(e, rank) for e in ranks]
        return

    def block(source, destination):
        weight = 1 if variant.in_place else 2  # in place, a pair swaps equal amounts
        length = (weight * source + destination) % 3 * variant.length
        return variant.share(source * 100 + destination, length)

    def spec_of(blocks):
        counts = [len(each) for each in blocks]
        starts, room = spread(counts)
        return [filled(variant, blocks, starts, room), counts, starts, None]

    source = spec_of([block(rank, each) for each in ranks])
    expected = spec_of([block(each, rank) for each in ranks])
    result = source if variant.in_place else [variant.blank(len(expected[0])), *expected[1:]]
    await comm.Alltoallv(MPI.IN_PLACE if variant.in_place else source, result)
    assert_array_equal(result[0], expected[0])


async def reduction(comm, variant, method, ranks, *root):
    """Check a reduction whose result here is that of ``ranks``, or nothing if there are none."""
    if variant.objects:
        expected = [item for each in ranks for item in variant.object(each)] if ranks else None
        assert (
            await getattr(comm, method.lower())(variant.object(comm.rank), MPI.SUM, *root)
            == expected
        )
        return
    source = variant.share(comm.rank)
    result = source if variant.in_place else variant.blank(variant.length)
    expected = variant.total(ranks) if ranks else result.copy()
    await getattr(comm, method)(
        MPI.IN_PLACE if variant.in_place else source, result, variant.op, *root
    )
    assert_array_equal(result, expected)
    if not variant.in_place:
        assert_array_equal(source, variant.share(comm.rank))


async def reduce_(comm, variant, root):
    await reduction(comm, variant, "Reduce", range(comm.size if comm.rank == root else 0), root)


async def allreduce(comm, variant, root):
    await reduction(comm, variant, "Allreduce", range(comm.size))


async def scan(comm, variant, root):
    await reduction(comm, variant, "Scan", range(comm.rank + 1))


async def exscan(comm, variant, root):
    await reduction(comm, variant, "Exscan", range(comm.rank))


async def reduce_scatter(comm, variant, root):
    """The variant for objects stands for the block form, and a length of 19 for no counts."""
    counts = [variant.length] * comm.size if variant.objects else variant.counts(comm.size)
    start, length = sum(counts[: comm.rank]), counts[comm.rank]
    source = variant.share(comm.rank, sum(counts))
    result = source if variant.in_place else variant.blank(length)
    buffers = MPI.IN_PLACE if variant.in_place else source, result
    if variant.objects:
        await comm.Reduce_scatter_block(*buffers, variant.op)
    else:
        await comm.Reduce_scatter(*buffers, None if variant.length == 19 else counts, variant.op)
    expected = variant.total(range(comm.size), sum(counts))
    assert_array_equal(result[:length], expected[start : start + length])


ROOTED = {
    "bcast": bcast,
    "gather": gather,
    "gatherv": gatherv,
    "scatter": scatter,
    "scatterv": scatterv,
    "reduce": reduce_,
}
CHECKS = ROOTED | {
    check.__name__: check
    for check in (
        allgather,
        allgatherv,
        alltoall,
        alltoallv,
        allreduce,
        reduce_scatter,
        scan,
        exscan,
    )
}
