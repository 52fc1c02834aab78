"""The type map of an indexed type with many blocks, as an unstructured mesh gives.

It equals what `struct_of` makes, but numpy does the work for each block, and blocks of one length
share a dataloop.
"""

import numpy as np
from numpy.typing import NDArray

from aiompi.datatypes.dataloop import Dataloop, StructLoop, check_range
from aiompi.datatypes.dataloop_builder import SHALLOW, moved, repeat, run
from aiompi.datatypes.typemap import TypeMap

MANY_BLOCKS = 100
Numbers = NDArray[np.int64]


def has_many_blocks(old: TypeMap, lengths: list[int]) -> bool:
    """Whether `indexed_map` applies. A deep dataloop may have to be inlined, which `join` does."""
    is_plain = old.size > 0 and old.dataloop.depth < SHALLOW
    return len(lengths) >= MANY_BLOCKS and is_plain and any(lengths)


def indexed_map(old: TypeMap, lengths: list[int], displacements: list[int]) -> TypeMap:
    """Blocks of ``lengths`` items of ``old``, at ``displacements`` in bytes."""
    check_range(min(displacements), max(displacements), old.size * sum(lengths))
    counts = np.array(lengths)
    shifts = np.array(displacements)[counts > 0]
    distinct, kinds = np.unique(counts[counts > 0], return_inverse=True)
    blocks = [old.repeated(count, old.extent) for count in distinct.tolist()]
    lb = int((shifts + np.array([each.lb for each in blocks])[kinds]).min())
    ub = int((shifts + np.array([each.ub for each in blocks])[kinds]).max())
    check_range(lb, ub, ub - lb)
    loops = [each.dataloop for each in blocks]
    lows = shifts + np.array([each.low for each in loops])[kinds]
    check_range(int(lows.min()), int(lows.max()))
    return old._replace(dataloop=_sequence(*_merge_runs(lows, kinds, loops)), lb=lb, ub=ub)


def _merge_runs(
    lows: Numbers, kinds: Numbers, loops: list[Dataloop]
) -> tuple[Numbers, Numbers, list[Dataloop]]:
    """Make one row of contiguous rows that touch. A row is ``loops[kind]``, placed at its low."""
    sizes = np.array([each.size for each in loops])[kinds]
    contiguous = np.array([each.contiguous for each in loops])[kinds]
    touching = contiguous[:-1] & contiguous[1:] & (lows[:-1] + sizes[:-1] == lows[1:])
    firsts = np.flatnonzero(np.append(True, ~touching))
    # A contiguous row is known by its size, and any other by its kind.
    keys = np.where(contiguous[firsts], np.add.reduceat(sizes, firsts), ~kinds[firsts])
    distinct, kinds = np.unique(keys, return_inverse=True)
    merged = [run(0, key) if key > 0 else loops[~key] for key in distinct.tolist()]
    return lows[firsts], kinds, merged


def _sequence(lows: Numbers, kinds: Numbers, loops: list[Dataloop]) -> Dataloop:
    steps = np.diff(lows)
    if len(loops) == 1 and (steps == steps[:1]).all():
        return repeat(moved(loops[0], int(lows[0])), len(lows), int(steps[:1].sum()))
    highs = lows + np.array([each.high - each.low for each in loops])[kinds]
    low, high = int(lows.min()), int(highs.max())
    check_range(high, high - low)
    rows = list(map(loops.__getitem__, kinds.tolist()))
    made = StructLoop(low, high - low, (lows - low).tolist(), rows)
    gapless = np.array([each.size == each.high - each.low for each in loops])[kinds]
    made.overlapping |= any(each.overlapping for each in loops)
    made.overlapping |= _intersect(lows[gapless], highs[gapless])
    made.interleaved = any(each.interleaved for each in loops) or _intersect(lows, highs)
    return made


def _intersect(lows: Numbers, highs: Numbers) -> bool:
    """Whether any two of the ranges have a byte in common."""
    return bool((np.sort(lows)[1:] < np.sort(highs)[:-1]).any())
