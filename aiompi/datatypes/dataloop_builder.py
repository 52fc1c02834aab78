"""Builds dataloops: merges adjacent runs, keeps regular parts as loops, and checks the range.

A vector loop at least doubles the size of its body. A deep struct loop is inlined into its parent
if it is more than half of that parent. So a dataloop's depth grows only with the logarithm of its
size, however its type is nested.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

from aiompi.datatypes.dataloop import ContiguousLoop, Dataloop, StructLoop, VectorLoop
from aiompi.errors import ArgumentValueError, ErrorClass

LIMIT = 1 << 62
SHALLOW = 8
DEEPEST = SHALLOW + 2 * 62
EMPTY = Dataloop(0, 0, 0, 0)


def check_range(*numbers: int) -> None:
    """Refuse sizes and displacements whose sums could overflow."""
    for number in numbers:
        if not -LIMIT < number < LIMIT:
            raise ArgumentValueError(
                f"the datatype would reach {number} bytes; the limit is 2**62", ErrorClass.COUNT
            )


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


def moved(pattern: Dataloop, low: int) -> Dataloop:
    """The same bytes, with the lowest at ``low``."""
    if low == pattern.low or not pattern.size:
        return pattern
    if isinstance(pattern, VectorLoop):
        return loop(low, pattern.count, pattern.stride, pattern.body)
    if isinstance(pattern, StructLoop):
        return sequence([low + offset for offset in pattern.offsets], pattern.rows)
    return run(low, pattern.size, not pattern.solid)


def repeat(body: Dataloop, count: int, stride: int) -> Dataloop:
    """``count`` copies of ``body``, each ``stride`` bytes after the last."""
    if count == 1 or not body.size:
        return body
    if count == 0:
        return EMPTY
    if body.solid and stride == body.size:
        return run(body.low, count * stride)
    low = body.low + min(0, (count - 1) * stride)
    if isinstance(body, VectorLoop) and stride == body.count * body.stride:
        return loop(low, count * body.count, body.stride, body.body)
    return loop(low, count, stride, body)


@lru_cache(maxsize=256)
def array_pattern(item: Dataloop, shape: tuple[int, ...], strides: tuple[int, ...]) -> Dataloop:
    """The items of an array, in index order."""
    for count, stride in zip(shape[::-1], strides[::-1], strict=True):
        item = repeat(item, count, stride)
    return item


def join(parts: Iterable[tuple[int, Dataloop]]) -> Dataloop:
    """Each pattern in turn, shifted by its displacement."""
    placed = [(shift + pattern.low, pattern) for shift, pattern in parts if pattern.size]
    size = sum(pattern.size for _, pattern in placed)
    lows: list[int] = []
    rows: list[Dataloop] = []
    for low, row in placed:
        if isinstance(row, StructLoop) and row.depth >= SHALLOW and 2 * row.size > size:
            lows += [low + offset for offset in row.offsets]
            rows += row.rows
        elif row.solid and rows and rows[-1].solid and lows[-1] + rows[-1].size == low:
            rows[-1] = run(0, rows[-1].size + row.size)
        else:
            lows.append(low)
            rows.append(row)
    if len(rows) < 2:
        return moved(rows[0], lows[0]) if rows else EMPTY
    first, stride = rows[0], lows[1] - lows[0]
    alike = all(
        row is first or (row.solid and first.solid and row.size == first.size) for row in rows
    )
    if alike and all(after - before == stride for before, after in pairwise(lows)):
        return repeat(moved(first, lows[0]), len(rows), stride)
    return sequence(lows, rows)


def swapped(pattern: Dataloop, word: int) -> Dataloop:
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
            words = repeat(run(node.low, word, node.solid), count, word)
            made = join([(0, words), (0, run(node.high - rest, rest))])
        known[node] = made
        return made

    return swap(pattern) if word > 1 else pattern
