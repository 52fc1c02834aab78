"""Whether dataloops that are interleaved share a byte, which a receive would write twice."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from aiompi.datatypes.dataloop import Dataloop, ItemLayout, StructLoop, VectorLoop
from aiompi.datatypes.dataloop_builder import repeat
from aiompi.datatypes.elements import Array

MOST_RUNS = 1 << 22
"""No more runs than this are listed, so that a check takes bounded time and memory."""


def _unnest(dataloop: Dataloop) -> tuple[Dataloop, int, list[tuple[int, int]]]:
    """What nested loops repeat, its width, and their strides and counts from the shortest stride.

    Loops that leave no gap are made part of the width.
    """
    loops = []
    while isinstance(dataloop, VectorLoop):
        loops.append((abs(dataloop.stride), dataloop.count))
        dataloop = dataloop.body
    loops.sort()
    width = dataloop.high - dataloop.low
    while loops and not isinstance(dataloop, StructLoop) and loops[0][0] == width:
        width *= loops.pop(0)[1]
    return dataloop, width, loops


def _runs(placed: Iterable[tuple[int, Dataloop]], limit: int) -> Array | None:
    """A row with the start and end of each run of dataloops at these places. None if too many."""
    found = []
    for low, dataloop in placed:
        body, width, loops = _unnest(dataloop)
        runs: Array | None = np.array([[0, width]])
        if isinstance(body, StructLoop):
            runs = _runs(zip(body.offsets, body.rows, strict=True), limit)
        for stride, count in loops:
            if runs is None or len(runs) * count > limit:
                return None
            runs = (np.arange(count)[:, None, None] * stride + runs).reshape(-1, 2)
        if runs is None or (limit := limit - len(runs)) < 0:
            return None
        found.append(runs + low)
    return np.concatenate(found)


def _share_a_byte(placed: Iterable[tuple[int, Dataloop]]) -> bool:
    runs = _runs(placed, MOST_RUNS)
    return runs is not None and bool((np.sort(runs[:, 0])[1:] < np.sort(runs[:, 1])[:-1]).any())


def overlaps_itself(dataloop: Dataloop) -> bool:
    """Whether two of the dataloop's bytes have the same address."""
    if isinstance(dataloop, VectorLoop):  # each call makes a new one, around the same body
        return _repeats_overlap(dataloop.body, dataloop.count, dataloop.stride)
    return _repeats_overlap(dataloop, 1, 0)


@lru_cache(maxsize=256)
def _repeats_overlap(item: Dataloop, repeats: int, distance: int) -> bool:
    dataloop = repeat(item, repeats, distance)
    body, reach, loops = _unnest(dataloop)
    apart = not body.interleaved
    for stride, count in loops:
        apart, reach = apart and stride >= reach, reach + stride * (count - 1)
    return dataloop.overlapping or (not apart and _share_a_byte([(0, dataloop)]))


@lru_cache(maxsize=64)
def blocks_overlap(blocks: tuple[tuple[int, int, ItemLayout], ...]) -> bool:
    """Whether any blocks share a byte. Each is a start in bytes, a count and a layout."""
    dataloops = [
        (start, repeat(item_layout.dataloop, count, item_layout.extent))
        for start, count, item_layout in blocks
    ]
    return _share_a_byte((start + dataloop.low, dataloop) for start, dataloop in dataloops)
