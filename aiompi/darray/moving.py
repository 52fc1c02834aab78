"""Moving whole arrays: out from a root, back, and from one distribution to another.

What two ranks share is a product of index sets, one an axis. Each works them out by itself, so
only values travel.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

import aiompi as MPI
from aiompi.darray.axes import Array, AxisMap, Indices
from aiompi.darray.calls import PLACES, Call, Opening, Pending, Tag
from aiompi.darray.distributions import Distribution, listed_axes
from aiompi.darray.errors import BadTypeError, integers, rank_in
from aiompi.darray.parts import Part
from aiompi.darray.slicing import compute

P = TypeVar("P", bound=Part)


def as_slice(indices: Indices) -> slice | Indices:
    """A slice in place of ascending ``indices``, if they are evenly spaced."""
    if len(indices) == 0:
        return slice(0, 0)
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    if (np.diff(indices) != step).any():
        return indices
    return slice(int(indices[0]), int(indices[-1]) + 1, step)


def product(sets: Sequence[slice | Indices]) -> tuple[Any, ...]:
    """The index of every combination of ``sets``, which gives a view if it can."""
    if sum(not isinstance(each, slice) for each in sets) <= 1:
        return *sets, ...
    return np.ix_(*(np.r_[each] for each in sets))


def regions(distribution: Distribution) -> Callable[[int], tuple[Any, ...]]:
    """Gives the index of a rank's part in the whole array."""

    @cache
    def held(each: AxisMap, part: int) -> slice | Indices:
        return slice(0, each.length) if each.parts == 1 else as_slice(each.held(part))

    return lambda rank: product([held(each, each.part_of(rank)) for each in distribution._maps])


def overlaps(own: Distribution, other: Distribution, rank: int) -> Callable[[int], Any]:
    """Gives the index, in the part of ``rank``, of what a rank of ``other`` has too; or None."""
    by_axis = []
    for ours, theirs in zip(own._maps, other._maps, strict=True):
        parts = theirs.locate(ours.held(ours.part_of(rank)))[0]
        order = np.argsort(parts.astype(np.min_scalar_type(theirs.parts)), kind="stable")
        groups = np.split(order, np.cumsum(np.bincount(parts, minlength=theirs.parts))[:-1])
        by_axis.append([as_slice(each) if len(each) else None for each in groups])

    def shared_with(peer: int) -> Any:
        pairs = zip(by_axis, other._maps, strict=True)
        sets: list[Any] = [groups[theirs.part_of(peer)] for groups, theirs in pairs]
        return None if any(each is None for each in sets) else product(sets)

    return shared_with


def distribute(
    kind: type[P], comm: MPI.Intracomm, full: Any, axes: Any, grid: Any, root: Any, tag: Tag
) -> Pending[P]:
    """`DistArray.distribute`."""
    opening = Opening(comm, "distribute", tag)
    pieces: list[Any] = []
    dealing = comm.scatter(pieces, root, tag=tag)

    async def prepare() -> tuple[str, list[Any] | None]:
        nonlocal full, root
        root = rank_in(root, "root", comm.size)
        listed = None if axes is None else list(listed_axes(axes))
        lengths = None if grid is None else integers(grid, "grid", 1)
        words = f"with axes {listed}, grid {lengths} and root {root}"
        if comm.rank != root:
            return words, None
        if full is None:
            raise BadTypeError("the root gave None; give it the array")
        full = np.asarray(full)
        Distribution(full.shape, axes, comm.size, grid)
        return words, [[list(full.shape), np.empty(0, full.dtype)]] * comm.size

    def cut(distribution: Distribution) -> list[Array]:
        region = regions(distribution)
        firsts = [rank - distribution._replica_of(rank) for rank in range(comm.size)]
        cuts = {rank: full[region(rank)] for rank in set(firsts)}
        return [cuts[rank] for rank in firsts]

    async def body() -> P:
        shape, sample = (await opening.run(prepare))[root]
        distribution = Distribution(shape, axes, comm.size, grid)
        if comm.rank == root:
            pieces.extend(await compute(full.size, cut, distribution))
        piece = await dealing
        local = await compute(piece.size, np.require, piece, sample.dtype, "CAW")
        return kind(comm, distribution, local)

    return Call("distribute", body, opening.close, dealing.close)


def collect(array: Part, root: Any, tag: Tag) -> Pending[Any]:
    """`DistArray.collect`."""
    comm, distribution = array.comm, array.distribution
    opening = Opening(comm, "collect", tag)
    piece = array.local if distribution._replica_of(comm.rank) == 0 else None
    fetching = comm.allgather(piece, tag=tag) if root is None else comm.gather(piece, root, tag=tag)

    async def prepare() -> tuple[str, None]:
        target = None if root is None else rank_in(root, "root", comm.size)
        return f"on {array._words()} with root {target}", None

    def assemble(pieces: list[Any]) -> Array:
        full, region = np.empty(array.shape, array.dtype), regions(distribution)
        for rank, each in enumerate(pieces):
            if each is not None and each.size:
                full[region(rank)] = each
        return full

    async def body() -> Array | None:
        await opening.run(prepare)
        pieces = await fetching
        return None if pieces is None else await compute(array.size, assemble, pieces)

    return Call("collect", body, opening.close, fetching.close)


def redistribute(
    array: P,
    comm: MPI.Intracomm,
    describe: Callable[[], Distribution],
    tag: Tag,
    places: Callable[[], int] = lambda: PLACES,
) -> Pending[P]:
    """`DistArray.redistribute`, over ``comm``, to the distribution that ``describe`` gives."""
    source = array.distribution
    opening = Opening(comm, "redistribute", tag, places)
    pieces: list[Any] = []
    trading = comm.alltoall(pieces, tag=tag)
    rank, size = comm.rank, comm.size

    async def prepare() -> tuple[str, None]:
        return f"on {array._words()} to {describe()._text}", None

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
        await opening.run(prepare)
        target = describe()
        pieces.extend(await compute(array.local.size, cut, target))
        own, pieces[rank] = pieces[rank], None
        received = await trading
        received[rank] = own
        elements = int(np.prod(target.local_shape(rank)))
        return type(array)(array.comm, target, await compute(elements, assemble, target, received))

    return Call("redistribute", body, opening.close, trading.close)
