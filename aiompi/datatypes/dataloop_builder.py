"""Builds dataloops: merges adjacent runs, keeps regular parts as loops, and checks the range.

A vector loop at least doubles the size of its body. A deep struct loop is inlined into its parent
if it is more than half of that parent. So a dataloop's depth grows only with the logarithm of its
size, however its type is nested.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

from aiompi.datatypes.dataloop import (
    EMPTY,
    ContiguousLoop,
    Dataloop,
    StructLoop,
    VectorLoop,
    check_range,
    check_repeats,
    repeated,
)

SHALLOW = 8
DEEPEST = SHALLOW + 2 * 62


def run(low: int, size: int, reverse: bool = False) -> Dataloop:
    """``size`` consecutive bytes."""
    check_range(low, size, low + size)
    return ContiguousLoop(low, size, reverse and size > 1) if size else EMPTY


def loop(low: int, count: int, stride: int, body: Dataloop) -> Dataloop:
    """A `VectorLoop`, checked but not merged."""
    extent = abs((count - 1) * stride) + body.high - body.low
    check_range(low, extent, low + extent, count * body.size)
    return VectorLoop(low, count, stride, body)


def sequence(lows: list[int], rows: list[Dataloop]) -> Dataloop:
    """A `StructLoop` of rows that begin at ``lows``, checked but not merged."""
    spans = [(low, low + row.high - row.low, row) for low, row in zip(lows, rows, strict=True)]
    low, high = min(lows), max(span[1] for span in spans)
    check_range(low, high, high - low, sum(row.size for row in rows))
    made = StructLoop(low, high - low, [each - low for each in lows], rows)
    gapless = sorted((start, stop) for start, stop, row in spans if row.size == stop - start)
    made.overlapping |= any(row.overlapping for row in rows) or any(
        following[0] < span[1] for span, following in pairwise(gapless)
    )
    bounds = sorted(span[:2] for span in spans)
    made.interleaved = any(row.interleaved for row in rows) or any(
        following[0] < span[1] for span, following in pairwise(bounds)
    )
    return made


def moved(dataloop: Dataloop, low: int) -> Dataloop:
    """The same bytes, with the lowest at ``low``."""
    if low == dataloop.low or not dataloop.size:
        return dataloop
    if isinstance(dataloop, VectorLoop):
        return loop(low, dataloop.count, dataloop.stride, dataloop.body)
    if isinstance(dataloop, StructLoop):
        extent = dataloop.high - dataloop.low
        check_range(low, low + extent)
        made = StructLoop(low, extent, dataloop.offsets, dataloop.rows)
        made.overlapping, made.interleaved = dataloop.overlapping, dataloop.interleaved
        return made
    return run(low, dataloop.size, not dataloop.contiguous)


def repeat(body: Dataloop, count: int, stride: int) -> Dataloop:
    """As `repeated`, for numbers of any size."""
    if count == 1 or not body.size:
        return body
    if count == 0:
        return EMPTY
    check_repeats(body, count, stride)
    return repeated(body, count, stride)


@lru_cache(maxsize=256)
def array_dataloop(item: Dataloop, shape: tuple[int, ...], strides: tuple[int, ...]) -> Dataloop:
    """The items of an array, in index order."""
    for count, stride in zip(shape[::-1], strides[::-1], strict=True):
        item = repeat(item, count, stride)
    return item


def join(parts: Iterable[tuple[int, Dataloop]]) -> Dataloop:
    """Each dataloop in turn, shifted by its displacement."""
    placed = [(shift + dataloop.low, dataloop) for shift, dataloop in parts if dataloop.size]
    size = sum(dataloop.size for _, dataloop in placed)
    lows: list[int] = []
    rows: list[Dataloop] = []
    for low, row in placed:
        if isinstance(row, StructLoop) and row.depth >= SHALLOW and 2 * row.size > size:
            lows += [low + offset for offset in row.offsets]
            rows += row.rows
        elif row.contiguous and rows and rows[-1].contiguous and lows[-1] + rows[-1].size == low:
            rows[-1] = run(0, rows[-1].size + row.size)
        else:
            lows.append(low)
            rows.append(row)
    if len(rows) < 2:
        return moved(rows[0], lows[0]) if rows else EMPTY
    first, stride = rows[0], lows[1] - lows[0]
    alike = all(
        row is first or (row.contiguous and first.contiguous and row.size == first.size)
        for row in rows
    )
    if alike and all(after - before == stride for before, after in pairwise(lows)):
        return repeat(moved(first, lows[0]), len(rows), stride)
    return sequence(lows, rows)


def swapped(dataloop: Dataloop, word: int) -> Dataloop:
    """The same memory with the bytes of each ``word`` reversed. A partial last word is not."""
    known: dict[Dataloop, Dataloop] = {}

    def swap(node: Dataloop) -> Dataloop:
        if node in known:
            return known[node]
        if isinstance(node, VectorLoop):
            made = moved(repeat(swap(node.body), node.count, node.stride), node.low)
        elif isinstance(node, StructLoop):
            made = sequence([node.low + each for each in node.offsets], list(map(swap, node.rows)))
        else:
            count, rest = divmod(node.size, word)
            words = repeat(run(node.low, word, node.contiguous), count, word)
            made = join([(0, words), (0, run(node.high - rest, rest))])
        known[node] = made
        return made

    return swap(dataloop) if word > 1 else dataloop
