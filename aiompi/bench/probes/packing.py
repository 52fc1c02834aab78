"""The pack engine against numpy's own copy of a strided view."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np

import aiompi as MPI
from aiompi.bench.probes import Reading
from aiompi.bench.probes.scaling import median_ratio
from aiompi.bench.workloads.payload import ITEM_SIZE, Array, blank, check_equal, ramp

VIEWS: dict[str, Callable[[Array], Array]] = {
    "alternate columns": lambda matrix: matrix[:, ::2],
    "a narrow band": lambda matrix: matrix[:, 1 : len(matrix) // 8 + 1],
    "a transpose": lambda matrix: matrix[1:].T[1:],
}
REPEATS = 8


async def against_numpy(comm: MPI.Intracomm, view: str, side: int, turns: int) -> Reading:
    """The time of ``Pack`` over that of ``np.ascontiguousarray``, for a view of a square matrix."""
    strided = VIEWS[view](ramp(side * side * ITEM_SIZE, first=1).reshape(side, side))
    packed = blank(strided.nbytes)
    ours = partial(_timed, partial(MPI.DOUBLE.Pack, strided, packed, 0))
    theirs = partial(_timed, partial(np.ascontiguousarray, strided))
    reading = await median_ratio(comm, ours, theirs, turns)
    check_equal(np.array_equal(packed, strided.ravel()), True)
    return reading


async def _timed(copy: Callable[[], object]) -> float:
    start = perf_counter()
    for _ in range(REPEATS):
        copy()
    return perf_counter() - start
