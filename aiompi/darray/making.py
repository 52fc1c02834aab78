"""Arrays that are made where they lie: of zeros, and of the parts that the ranks have."""

import zlib
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

import aiompi as MPI
from aiompi.darray.axes import Array, Block, Whole
from aiompi.darray.calls import Call, Opening, Pending, Tag
from aiompi.darray.distributions import Distribution, checked_axes, checked_grid, placed_on
from aiompi.darray.errors import BadValueError
from aiompi.darray.parts import Part
from aiompi.darray.slicing import compute

P = TypeVar("P", bound=Part)


def zeros(
    kind: type[P], comm: MPI.Intracomm, shape: Any, axes: Any, dtype: Any, grid: Any, tag: Tag
) -> Pending[P]:
    """`DistArray.zeros`."""
    opening = Opening(comm, "zeros", tag)
    closing = comm.barrier(tag=tag)
    made: list[P] = []

    async def prepare() -> tuple[str, None]:
        distribution = Distribution(shape, axes, comm.size, grid)
        made.append(kind(comm, distribution, np.zeros(distribution.local_shape(comm.rank), dtype)))
        return f"for {made[0]._words()}", None

    async def body() -> P:
        await opening.run(prepare)
        await closing
        return made.pop()

    return Call("zeros", body, opening.close, closing.close)


def checksum(local: Array) -> int:
    """What replicas compare. It is 0 for types whose equal values may differ in their bytes."""
    plain = local.dtype.kind in "biufcmMSU" and local.dtype.char not in "gG"
    return zlib.crc32(local.reshape(-1).view(np.uint8).data) if plain and local.nbytes else 0


def fitted(shapes: list[tuple[int, ...]], axes: Any, grid: tuple[int, ...]) -> Distribution:
    """The distribution in which each rank has its one of ``shapes``."""
    lengths, sized = [], []
    for number, (axis, placed) in enumerate(zip(axes, placed_on(grid, axes), strict=True)):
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
    kind: type[P], comm: MPI.Intracomm, local: Any, axes: Any, grid: Any, tag: Tag
) -> Pending[P]:
    """`DistArray.from_local`."""
    opening = Opening(comm, "from_local", tag)
    own_checksum: list[int] = []
    comparing = comm.allgather(own_checksum, tag=tag)

    async def prepare() -> tuple[str, list[Any]]:
        nonlocal local, axes, grid
        local = np.asarray(local)
        if not local.flags.carray:
            local = await compute(local.size, np.require, local, None, "CAW")
        axes = checked_axes(axes, local.ndim)
        grid = checked_grid(grid, axes, comm.size)
        words = f"for {local.dtype} with axes {list(placed_on(grid, axes))} and grid {grid}"
        return words, [list(local.shape)] * comm.size

    async def body() -> P:
        shapes = await opening.run(prepare)
        distribution = fitted([tuple(each) for each in shapes], axes, grid)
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
        return kind(comm, distribution, local)

    return Call("from_local", body, opening.close, comparing.close)
