"""How a long planned gather avoids reading its pool at random, which waits for memory each time.

It first copies elements to a *stage* behind the pool, such that the result can be read from the two
in a few ascending streams. Each kind of stage rewrites ``picks`` to match.
"""

from itertools import pairwise

import numpy as np

from aiompi.darray.axes import Array, Indices
from aiompi.darray.slicing import Steps, take

WINDOW = 1 << 16
"""The processor's cache holds this many elements, and 16 bits number them."""
SHORTEST_POOL = 4 * WINDOW


class RepeatStage:
    """For a pool that is in the order of its first picks: holds only the ``repeats``."""

    def __init__(self, picks: Indices, pool_size: int, repeats: Indices) -> None:
        repeats = np.sort(repeats)
        self.size, self.slots = len(repeats), picks[repeats]
        picks[repeats] = np.arange(pool_size, pool_size + self.size)

    def fill(self, pool: Array, stage: Array) -> Steps[None]:
        return take(pool, self.slots, stage)


class WindowStage:
    """For a pool in any order: holds every pick, by the window of the pool that it is in."""

    def __init__(self, picks: Indices, pool_size: int) -> None:
        windows = (picks // WINDOW).astype(np.min_scalar_type(pool_size // WINDOW))
        order = np.argsort(windows, kind="stable")
        self.size, self.offsets = len(picks), (picks & (WINDOW - 1)).astype(np.uint16)[order]
        self.bounds = [0, *np.cumsum(np.bincount(windows)).tolist()]
        picks[order] = np.arange(pool_size, pool_size + self.size)

    def fill(self, pool: Array, stage: Array) -> Steps[None]:
        for number, (start, stop) in enumerate(pairwise(self.bounds)):
            # A copy reads front to back, which is the quickest way into the cache.
            window = pool[number * WINDOW : (number + 1) * WINDOW].copy()
            yield from take(window, self.offsets[start:stop], stage[start:stop])
