"""The calls on a whole array: `zeros`, `from_local`, `distribute`, `collect` and `redistribute`.

The elements that two ranks share are a product of index sets, one for each axis. Each rank computes
these sets itself, so only values are sent.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import numpy as np

import aiompi as MPI
from aiompi._util.arguments import below
from aiompi._util.coroutine import call_coroutine
from aiompi.darray.calls import COLLECTIVES_PER_CALL, ArgumentCheck, Pending, Tag
from aiompi.darray.distribution import (
    Array,
    AxisMap,
    Block,
    Distribution,
    Indices,
    Whole,
    as_tuple,
    assign_grid_axes,
    checked_axes,
    checked_grid,
)
from aiompi.darray.errors import BadTypeError, BadValueError, integers
from aiompi.darray.local_part import LocalPart
from aiompi.darray.steps import compute

P = TypeVar("P", bound=LocalPart)


def zeros(
    cls: type[P], comm: MPI.Intracomm, shape: Any, axes: Any, dtype: Any, grid: Any, tag: Tag
) -> Pending[P]:
    """Implements `DistArray.zeros`."""
    check = ArgumentCheck(comm, "zeros", tag)
    final_barrier = comm.barrier(tag=tag)
    made: list[P] = []

    async def prepare() -> tuple[str, None]:
        distribution = Distribution(shape, axes, comm.size, grid)
        made.append(cls(comm, distribution, np.zeros(distribution.local_shape(comm.rank), dtype)))
        return f"for {made[0]._describe()}", None

    async def body() -> P:
        await check.run(prepare)
        await final_barrier
        return made.pop()

    return call_coroutine("zeros", body, check.close, final_barrier.close)


def checksum(local: Array) -> int:
    """A checksum for comparing replicas. It is 0 if equal values may have different bytes."""
    plain = local.dtype.kind in "biufcmMSU" and local.dtype.char not in "gG"
    return zlib.crc32(local.reshape(-1).view(np.uint8).data) if plain and local.nbytes else 0


def distribution_of_parts(
    shapes: list[tuple[int, ...]], axes: Any, grid: tuple[int, ...]
) -> Distribution:
    """The distribution in which each rank's part has the shape ``shapes[rank]``."""
    lengths, sized = [], []
    for number, (axis, placed) in enumerate(zip(axes, assign_grid_axes(grid, axes), strict=True)):
        ranks: Any = [0]
        if not isinstance(placed, Whole) and placed.grid_axis is not None:
            stride = int(np.prod(grid[placed.grid_axis + 1 :]))
            ranks = range(0, grid[placed.grid_axis] * stride, stride)
        extents = [shapes[rank][number] for rank in ranks]
        lengths.append(sum(extents))
        is_open = isinstance(axis, Block) and axis.sizes is None
        sized.append(replace(axis, sizes=extents) if is_open else axis)
    distribution = Distribution(lengths, sized, len(shapes), grid)
    for rank, shape in enumerate(shapes):
        if shape != distribution.local_shape(rank):
            raise BadValueError(
                f"from_local on rank {rank}: its part has shape {shape}, but the parts together "
                f"make {distribution._text}, of which it holds {distribution.local_shape(rank)}"
            )
    return distribution


def from_local(
    cls: type[P], comm: MPI.Intracomm, local: Any, axes: Any, grid: Any, tag: Tag
) -> Pending[P]:
    """Implements `DistArray.from_local`."""
    check = ArgumentCheck(comm, "from_local", tag)
    own_checksum: list[int] = []
    comparing = comm.allgather(own_checksum, tag=tag)

    async def prepare() -> tuple[str, list[Any]]:
        nonlocal local, axes, grid
        local = np.asarray(local)
        if not local.flags.carray:
            local = await compute(local.size, np.require, local, None, ["C", "A", "W"])
        axes = checked_axes(axes, local.ndim)
        grid = checked_grid(grid, axes, comm.size)
        signature = (
            f"for {local.dtype} with axes {list(assign_grid_axes(grid, axes))} and grid {grid}"
        )
        return signature, [list(local.shape)] * comm.size

    async def body() -> P:
        shapes = await check.run(prepare)
        distribution = distribution_of_parts([tuple(each) for each in shapes], axes, grid)
        if distribution.replicas > 1:
            own_checksum.append(await compute(local.size, checksum, local))
        checksums = await comparing
        for rank, each in enumerate(checksums):
            first = rank - distribution._replica_of(rank)
            if each != checksums[first]:
                raise BadValueError(
                    f"from_local on rank {rank}: its part differs from that of rank {first}, "
                    "of which it is a replica"
                )
        return cls(comm, distribution, local)

    return call_coroutine("from_local", body, check.close, comparing.close)


def as_slice(indices: Indices) -> slice | Indices:
    """A slice in place of ascending ``indices``, if they are evenly spaced."""
    if len(indices) == 0:
        return slice(0, 0)
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if (np.diff(indices) != step).any():
        return indices
    return slice(int(indices[0]), int(indices[-1]) + 1, step)


def product(sets: Sequence[slice | Indices]) -> tuple[Any, ...]:
    """The index that selects every combination of ``sets``. It gives a view where possible."""
    if sum(not isinstance(each, slice) for each in sets) <= 1:
        return *sets, ...
    return np.ix_(*(np.r_[each] for each in sets))


def regions(distribution: Distribution) -> Callable[[int], tuple[Any, ...]]:
    """Return a function from a rank to the index of its part in the whole array."""

    @cache
    def held(each: AxisMap, part: int) -> slice | Indices:
        return slice(0, each.length) if each.parts == 1 else as_slice(each.global_indices(part))

    return lambda rank: product([held(each, each.part_of(rank)) for each in distribution._maps])


def overlaps(own: Distribution, other: Distribution, rank: int) -> Callable[[int], Any]:
    """Return a function from a rank of ``other`` to the elements that it shares with ``rank``.

    The function returns an index into the part that ``rank`` has in ``own``, or None.
    """
    by_axis = []
    for ours, theirs in zip(own._maps, other._maps, strict=True):
        parts = theirs.locate(ours.global_indices(ours.part_of(rank)))[0]
        order = np.argsort(parts.astype(np.min_scalar_type(theirs.parts)), kind="stable")
        groups = np.split(order, np.cumsum(np.bincount(parts, minlength=theirs.parts))[:-1])
        by_axis.append([as_slice(each) if len(each) else None for each in groups])

    def shared_with(peer: int) -> Any:
        pairs = zip(by_axis, other._maps, strict=True)
        sets: list[Any] = [groups[theirs.part_of(peer)] for groups, theirs in pairs]
        return None if any(each is None for each in sets) else product(sets)

    return shared_with


def distribute(
    cls: type[P], comm: MPI.Intracomm, full: Any, axes: Any, grid: Any, root: Any, tag: Tag
) -> Pending[P]:
    """Implements `DistArray.distribute`."""
    check = ArgumentCheck(comm, "distribute", tag)
    pieces: list[Any] = []
    scattering = comm.scatter(pieces, root, tag=tag)

    async def prepare() -> tuple[str, list[Any] | None]:
        nonlocal full, root
        root = below(comm.size, root, "root")
        listed = None if axes is None else list(as_tuple(axes))
        lengths = None if grid is None else integers(grid, "grid", 1)
        signature = f"with axes {listed}, grid {lengths} and root {root}"
        if comm.rank != root:
            return signature, None
        if full is None:
            raise BadTypeError("the root gave None; give it the array")
        full = np.asarray(full)
        Distribution(full.shape, axes, comm.size, grid)
        return signature, [[list(full.shape), np.empty(0, full.dtype)]] * comm.size

    def cut(distribution: Distribution) -> list[Array]:
        region = regions(distribution)
        firsts = [rank - distribution._replica_of(rank) for rank in range(comm.size)]
        cuts = {rank: full[region(rank)] for rank in set(firsts)}
        return [cuts[rank] for rank in firsts]

    async def body() -> P:
        shape, sample = (await check.run(prepare))[root]
        distribution = Distribution(shape, axes, comm.size, grid)
        if comm.rank == root:
            pieces.extend(await compute(full.size, cut, distribution))
        piece = await scattering
        local = await compute(piece.size, np.require, piece, sample.dtype, ["C", "A", "W"])
        return cls(comm, distribution, local)

    return call_coroutine("distribute", body, check.close, scattering.close)


def collect(array: LocalPart, root: Any, tag: Tag) -> Pending[Any]:
    """Implements `DistArray.collect`."""
    comm, distribution = array.comm, array.distribution
    check = ArgumentCheck(comm, "collect", tag)
    piece = array.local if distribution._replica_of(comm.rank) == 0 else None
    gathering = (
        comm.allgather(piece, tag=tag) if root is None else comm.gather(piece, root, tag=tag)
    )

    async def prepare() -> tuple[str, None]:
        target = None if root is None else below(comm.size, root, "root")
        return f"on {array._describe()} with root {target}", None

    def assemble(pieces: list[Any]) -> Array:
        full, region = np.empty(array.shape, array.dtype), regions(distribution)
        for rank, each in enumerate(pieces):
            if each is not None and each.size:
                full[region(rank)] = each
        return full

    async def body() -> Array | None:
        await check.run(prepare)
        pieces = await gathering
        return None if pieces is None else await compute(array.size, assemble, pieces)

    return call_coroutine("collect", body, check.close, gathering.close)


def redistribute(
    array: P,
    comm: MPI.Intracomm,
    describe: Callable[[], Distribution],
    tag: Tag,
    count: Callable[[], int] = lambda: COLLECTIVES_PER_CALL,
) -> Pending[P]:
    """Implements `DistArray.redistribute` over ``comm``. ``describe`` returns the target."""
    source = array.distribution
    check = ArgumentCheck(comm, "redistribute", tag, count)
    pieces: list[Any] = []
    exchanging = comm.alltoall(pieces, tag=tag)
    rank, size = comm.rank, comm.size

    async def prepare() -> tuple[str, None]:
        return f"on {array._describe()} to {describe()._text}", None

    def cut(target: Distribution) -> list[Any]:
        """Each rank takes its elements from the copy of the array that it is part of."""
        shared_with, replica = overlaps(source, target, rank), source._replica_of(rank)
        indices = (
            shared_with(peer) if source._replica_of(peer) == replica else None
            for peer in range(size)
        )
        return [None if index is None else array.local[index] for index in indices]

    def assemble(target: Distribution, received: list[Any]) -> Array:
        local = np.empty(target.local_shape(rank), array.dtype)
        shared_with = overlaps(target, source, rank)
        for peer, each in enumerate(received):
            if each is not None:
                local[shared_with(peer)] = each
        return local

    async def body() -> P:
        await check.run(prepare)
        target = describe()
        pieces.extend(await compute(array.local.size, cut, target))
        own, pieces[rank] = pieces[rank], None
        received = await exchanging
        received[rank] = own
        elements = int(np.prod(target.local_shape(rank)))
        return type(array)(array.comm, target, await compute(elements, assemble, target, received))

    return call_coroutine("redistribute", body, check.close, exchanging.close)
