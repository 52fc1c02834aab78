"""Schedules: the steps that one rank takes in a collective, and the functions that write them.

An algorithm is a generator of one rank's steps over three regions of items. It does no I/O. Sends
and receives only start; `WAIT` waits for all that have started. `reduce` and `copy` are done before
the next step. Between two ranks, the n-th send matches the n-th receive, and may wait for it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

INPUT, OUTPUT, SCRATCH = 0, 1, 2
"""The regions. With ``IN_PLACE``, INPUT is OUTPUT or a part of it."""
SEND, RECEIVE, REDUCE, COPY, JOIN = 0, 1, 2, 3, 4

Extent = tuple[int, int, int]
"""A region, and the start and length of some items in it."""
LOOKAHEAD = 64
NEVER, IF_IN_PLACE, ALWAYS = range(3)


class Step:
    """One step. A message uses ``block``; a copy fills it from ``left``; a reduction from both."""

    def __init__(self, action: int, peer: int, block: Extent, left: Extent, right: Extent) -> None:
        self.action = action
        self.peer = peer
        self.region, self.start, self.length = block
        self.left_region, self.left_start, _ = left
        self.right_region, self.right_start, _ = right
        self.reduction: Step | None = None
        """For a receive: the step after the wait, if only that reads what was received."""
        self.conflicts = NEVER
        """When another step of the round reads what ``reduction`` writes."""

    def reads(self, other: "Step") -> int:
        """How many of its operands share an item with the block of ``other``."""
        if self.action == RECEIVE or self.action == JOIN:
            return 0
        count = self._shares(self.left_region, self.left_start, other)
        if self.action == REDUCE:
            return count + self._shares(self.right_region, self.right_start, other)
        return count

    def _shares(self, region: int, start: int, other: "Step") -> bool:
        return (
            region == other.region
            and other.start - self.length < start < other.start + other.length
        )

    def blocks(self) -> tuple[Extent, Extent, Extent]:
        """``block``, ``left`` and ``right``."""
        return (
            (self.region, self.start, self.length),
            (self.left_region, self.left_start, self.length),
            (self.right_region, self.right_start, self.length),
        )


class Schedule:
    """Steps as a flat list that ends in a wait. ``bundled`` messages hold several items."""

    def __init__(self, steps: Iterable[Step], algorithm: int, bundled: bool) -> None:
        self.steps: list[Step] = []
        self.scratch = self.output = 0
        """How many items of these regions it uses."""
        for step in chain(steps, [WAIT]):
            self._add(step)
        self.algorithm = algorithm
        self.bundled = bundled
        self.heavy = False
        """Whether the ranks are oversubscribed, and each has much work to do."""
        self.prefers_frames = False
        """Whether its long messages go in frames, and not by a direct copy."""
        self.number = -1
        """For a short message, what `ScheduleCache.find_short` has kept it under."""
        self.any_counts = False
        """See `aiompi.collectives.selection.Rule`."""

    def _add(self, step: Step) -> None:
        if step.action != JOIN:
            self.steps.append(step)
        elif not self.steps or self.steps[-1] is not WAIT:
            self.steps.append(WAIT)
        if step.region == SCRATCH:
            self.scratch = max(self.scratch, step.start + step.length)
        elif step.region == OUTPUT:
            self.output = max(self.output, step.start + step.length)

    def find_reductions(self) -> None:
        """Set ``reduction`` where it is the only use of the only receive before a wait."""
        received, receives, first = WAIT, 0, 0
        for index in range(len(self.steps) - 1):
            step = self.steps[index]
            if step.action == RECEIVE:
                received, receives = step, receives + 1
            elif step.action == JOIN:
                if receives == 1 and _is_only_reduced(received, self.steps, index + 1):
                    received.reduction = self.steps[index + 1]
                    received.conflicts = _conflicts(self.steps[index + 1], self.steps[first:index])
                receives, first = 0, index + 1


def _conflicts(reduction: Step, steps: list[Step]) -> int:
    worst, received = NEVER, False
    for step in steps:
        if step.action == RECEIVE:
            received = True
        elif step.reads(reduction) if step.action == SEND else received:
            return ALWAYS
        elif step.action == SEND and step.region == INPUT:
            worst = IF_IN_PLACE if step._shares(OUTPUT, step.start, reduction) else worst
    return worst


def _is_only_reduced(received: Step, steps: list[Step], after: int) -> bool:
    first = steps[after]
    if received.region != SCRATCH or first.action != REDUCE or first.reads(received) != 1:
        return False
    if received.blocks()[0] not in first.blocks()[1:]:
        return False
    for index in range(after, min(len(steps), after + LOOKAHEAD)):
        step = steps[index]
        if index > after and step.reads(received):
            return False
        written = step.action != SEND and step.region == SCRATCH and step.start == received.start
        if written and step.length >= received.length:
            return True
    return len(steps) <= after + LOOKAHEAD


Steps = Iterator[Step]
SEGMENTS_PER_STRETCH = 16


class Segment(NamedTuple):
    """``length`` items of a region."""

    region: int
    start: int
    length: int

    def part(self, start: int, length: int) -> "Segment":
        """Some of the segment's items."""
        return Segment(self.region, self.start + start, length)


class Problem(NamedTuple):
    """What an algorithm is given. Each family of algorithms says what ``length`` measures."""

    rank: int
    size: int
    root: int
    length: int
    segment: int
    """The most items that should be in one message, where the algorithm can choose."""
    unit: int
    """The bytes in an item, or 0 if they vary."""
    commutative: bool
    solve: Callable[[str, "Problem"], Steps]
    """Gives the steps of the best algorithm for a part of the work, by its collective's name."""
    exclusive: bool = False
    counts: Sequence[int] = ()
    hosts: Sequence[int] = ()
    """Each rank's host, or nothing if that is to be ignored."""
    oversubscribed: bool = False
    """Whether the ranks share one host and are oversubscribed. Fewer messages then win."""

    def among(self, members: Sequence[int], root: int) -> "Problem":
        """The same problem for some of the ranks, this one and ``root`` among them."""
        rank, top = members.index(self.rank), members.index(root)
        return self._replace(rank=rank, size=len(members), root=top, hosts=())

    def stretches(self) -> list[tuple[int, int]]:
        """``length`` in parts that give each rank up to a segment, and bound the scratch memory."""
        return segments(self.length, self.segment * min(self.size, SEGMENTS_PER_STRETCH))


Algorithm = Callable[[Problem], Steps]
EMPTY = Segment(INPUT, 0, 0)
OWN_OUTPUT = Segment(OUTPUT, 0, 0)
WAIT = Step(JOIN, -1, EMPTY, EMPTY, EMPTY)
NOTHING_TO_DO = Schedule([], 0, False)


def send(peer: int, block: Segment) -> Step:
    """Start to send ``block``."""
    return Step(SEND, peer, block, block, block)


def receive(peer: int, block: Segment) -> Step:
    """Start to receive exactly ``block``."""
    return Step(RECEIVE, peer, block, block, block)


def reduce(into: Segment, left: Segment, right: Segment) -> Step:
    """``into = left op right``, item by item. ``into`` may be either operand."""
    return Step(REDUCE, -1, into, left, right)


def fold(into: Segment, ours: Segment, theirs: Segment, theirs_first: bool) -> Step:
    """`reduce`, with the lower ranks' operand on the left."""
    return reduce(into, theirs, ours) if theirs_first else reduce(into, ours, theirs)


def copy(into: Segment, source: Segment) -> Step:
    """``into = source``. The two are the same memory, or do not overlap."""
    return Step(COPY, -1, into, source, source)


def segments(length: int, segment: int) -> list[tuple[int, int]]:
    """(start, length) pairs of at most ``segment`` items that cover ``length``; at least one."""
    return [(start, min(segment, length - start)) for start in range(0, max(length, 1), segment)]


def shares(block: Segment, parts: int) -> list[Segment]:
    """``block`` in nearly equal parts."""
    edges = [block.length * index // parts for index in range(parts + 1)]
    return [block.part(edges[index], edges[index + 1] - edges[index]) for index in range(parts)]


def placed(
    steps: Steps,
    members: Sequence[int],
    source: Segment = EMPTY,
    result: Segment = OWN_OUTPUT,
    scratch: int = 0,
) -> Steps:
    """The steps of a part of the work, and a wait for them.

    Their ranks are indices into ``members``. Their INPUT starts at ``source``, their OUTPUT at
    ``result``, and their SCRATCH after this many items.
    """
    origins = {INPUT: source, OUTPUT: result, SCRATCH: Segment(SCRATCH, scratch, 0)}
    for step in steps:
        into, left, right = (origins[at].part(*extent) for at, *extent in step.blocks())
        if step.action != COPY or into != left:
            yield Step(step.action, members[step.peer] if step.peer >= 0 else -1, into, left, right)
    yield WAIT
