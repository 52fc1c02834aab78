"""Explains a stall from the ranks' reports: the likely causes first, then each rank.

The launcher, the pytest plugin and the simulator all use `explain`. This module works on plain
data, and every rank in it is a rank of the world.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from aiompi._util.wording import SHOWN, name_ranks, shorten, summarise
from aiompi.core.constants import ANY_SOURCE, ANY_TAG


class EnvelopeReport(NamedTuple):
    """The envelope of a message, or those that a receive accepts."""

    context: int
    source: int
    tag: int


class CollectiveReport(NamedTuple):
    """A collective call: the ``serial``-th, from 0, of one tag's ``series``."""

    context: int
    series: int
    serial: int
    members: Sequence[int]


class WaitReport(NamedTuple):
    """One thing that a rank waits for. Waits of one ``kind`` differ only in their numbers."""

    kind: str
    text: str
    ranks: Sequence[int] = ()
    """The ranks that could complete it."""
    envelope_wanted: EnvelopeReport | None = None
    collective: CollectiveReport | None = None
    times: int = 1


class UnexpectedReport(NamedTuple):
    """Messages that have arrived and that no receive has taken."""

    envelope: EnvelopeReport
    times: int


class RankReport(NamedTuple):
    """What is known of one rank. It can be sent as nested lists; see `decode`."""

    waits: Sequence[WaitReport] = ()
    unexpected: Sequence[UnexpectedReport] = ()
    calls: Sequence[tuple[int, int, int]] | None = None
    """Context, series and the number of collective calls made. None if the rank can't say."""
    status: str = ""
    """In place of waits: a few words, such as that it has left."""
    details: Sequence[str] = ()
    """Lines to show as they are, such as a stack."""

    @classmethod
    def decode(cls, fields: Sequence[Any]) -> Self:
        """The report that was sent as nested lists."""
        state: Any = cls(*fields)
        waits = [
            WaitReport(
                kind,
                text,
                ranks,
                envelope_wanted and EnvelopeReport(*envelope_wanted),
                call and CollectiveReport(*call),
                times,
            )
            for kind, text, ranks, envelope_wanted, call, times in state.waits
        ]
        unexpected = [
            UnexpectedReport(EnvelopeReport(*envelope), times)
            for envelope, times in state.unexpected
        ]
        return cls(waits, unexpected, *state[2:])


class Need(NamedTuple):
    """A call that a task has awaited for a long time. ``key`` identifies it on its rank."""

    key: int
    ranks: Sequence[int]
    """Those that it waits for. Empty stands for the whole world."""
    any_of: bool
    """Whether any one of them could end it, as for ``ANY_SOURCE``. Otherwise it needs them all."""
    receives: bool
    """Whether it only waits for messages, as an idle service does."""


class Blocked(NamedTuple):
    """A rank's long waits. They can be sent as nested lists; see `decode`."""

    needs: Sequence[Need]
    alone: bool
    """Whether the program has no other task or thread that could make a call."""

    @classmethod
    def decode(cls, fields: Sequence[Any]) -> Self:
        """The value that was sent as nested lists."""
        return cls([Need(*each) for each in fields[0]], fields[1])


def find_deadlock(blocked: Mapping[int, Blocked], gone: set[int], size: int) -> set[int]:
    """The ranks that wait only for one another, or for ranks that are ``gone``.

    An idle service is a cycle of receives too, so a receive counts only between ranks that have
    nothing else to do. Any other call counts even if its rank has other tasks.
    """
    stuck = set(blocked)

    def cannot_complete(rank: int, need: Need) -> bool:
        alone = blocked[rank].alone
        if not need.any_of:
            holders = (idle if alone else set()) if need.receives else stuck
            return not holders.isdisjoint(need.ranks)
        others = len(need.ranks) or size
        silent = idle_or_gone if alone else gone
        count = len(silent.intersection(need.ranks) if need.ranks else silent)
        return count == others if alone else count == others - 1 > 0

    while True:
        idle = {rank for rank in stuck if blocked[rank].alone}
        idle_or_gone = idle | gone
        free = {
            rank
            for rank in stuck
            if not (all if rank in idle else any)(
                cannot_complete(rank, n) for n in blocked[rank].needs
            )
        }
        if not free:
            return stuck
        stuck -= free


def explain(states: Mapping[int, RankReport]) -> list[str]:
    """The lines of a stall report."""
    cycle = _find_cycle(states)
    reported = {
        rank
        for rank, _ in cycle
        if len(states[rank].waits) == 1 and not states[rank].details and len(cycle) <= SHOWN
    }
    unmatched = [
        f"rank {rank} has not received {summarise(_by_description(state.unexpected))}"
        for rank, state in states.items()
        if state.unexpected
    ]
    return [
        *_describe_cycle(cycle),
        *_at_most(list(_missing_from_collectives(states))),
        *_at_most(list(_near_misses(states))),
        *_describe_groups({rank: state for rank, state in states.items() if rank not in reported}),
        *_at_most(unmatched),
    ]


def _by_description(unexpected: Iterable[UnexpectedReport]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for envelope, times in unexpected:
        counts[f"from {_name_sender(envelope)} with tag {envelope.tag}"] += times
    return counts


def _name_sender(envelope: EnvelopeReport) -> str:
    return f"rank {envelope.source}" if envelope.source >= 0 else "another job"


def _at_most(lines: list[str], indent: str = "") -> list[str]:
    return shorten(lines, f"{indent}... and {len(lines) - SHOWN} more")


def _find_cycle(states: Mapping[int, RankReport]) -> list[tuple[int, WaitReport]]:
    """Ranks that each wait for the next, with the wait in question; empty if there are none."""

    def edges(rank: int) -> Iterator[tuple[WaitReport, int]]:
        waits = states[rank].waits
        return ((wait, other) for wait in waits for other in wait.ranks if other in states)

    seen: set[int] = set()
    taken: dict[int, WaitReport] = {}
    for start in states:
        path = {} if start in seen else {start: edges(start)}
        while path:
            rank = next(reversed(path))
            seen.add(rank)
            edge = next(path[rank], None)
            if edge is None:
                del path[rank]
                continue
            taken[rank], other = edge
            if other in path:
                ranks = list(path)
                return [(each, taken[each]) for each in ranks[ranks.index(other) :]]
            if other not in seen:
                path[other] = edges(other)
    return []


def _describe_cycle(cycle: list[tuple[int, WaitReport]]) -> list[str]:
    if not cycle:
        return []
    names = [str(rank) for rank, _ in cycle]
    path = " -> ".join([*shorten(names, "..."), names[0]])
    steps = [
        f"  rank {rank} waits for rank {cycle[(step + 1) % len(cycle)][0]}: {wait.text}"
        for step, (rank, wait) in enumerate(cycle)
    ]
    return [f"a cycle of {len(cycle)} rank{'s' * (len(cycle) > 1)}: {path}", *_at_most(steps, "  ")]


def _missing_from_collectives(states: Mapping[int, RankReport]) -> Iterator[str]:
    """A line for each collective call that some of its ranks are in, and others have not made."""
    collectives: dict[tuple[int, ...], tuple[CollectiveReport, str, set[int]]] = {}
    for rank, state in states.items():
        for wait in state.waits:
            if (collective := wait.collective) is not None:
                key = (*collective[:3], collective.members[0])
                collectives.setdefault(key, (collective, wait.kind, set()))[2].add(rank)
    made = {
        rank: {(context, series): count for context, series, count in state.calls}
        for rank, state in states.items()
        if state.calls is not None
    }
    for (context, series, serial, members), kind, inside in collectives.values():
        others = [rank for rank in members if rank in states and rank not in inside]
        # One that is not inside may just as well have finished its part.
        absent = [r for r in others if r in made and made[r].get((context, series), 0) <= serial]
        unheard = [rank for rank in others if rank not in made]
        surely = "have not" if len(absent) > 1 else "has not"
        for ranks, verb in ((absent, surely), (unheard, "may not have")):
            if ranks:
                yield (
                    f"missing from a collective: {name_ranks(ranks)} {verb} called {kind} "
                    f"(call {serial + 1} with its tag), which holds up {name_ranks(inside)}"
                )


def _near_misses(states: Mapping[int, RankReport]) -> Iterator[str]:
    """A line for each waiting receive that a message fails to match in only one field."""
    holders = {
        message.envelope: rank for rank, state in states.items() for message in state.unexpected
    }
    for rank, state in states.items():
        for wait in state.waits:
            if wait.envelope_wanted is None:
                continue
            miss = _closest(wait.envelope_wanted, state.unexpected)
            if miss is None and (holder := holders.get(wait.envelope_wanted, rank)) != rank:
                miss = wait.envelope_wanted, f"went to rank {holder}, the wrong destination"
            if miss is not None:
                envelope, mismatch = miss
                yield (
                    f"nearly fits: a message from {_name_sender(envelope)} with tag "
                    f"{envelope.tag} {mismatch} for {wait.text}"
                )


def _closest(
    wanted: EnvelopeReport, unexpected: Iterable[UnexpectedReport]
) -> tuple[EnvelopeReport, str] | None:
    for envelope, _ in unexpected:
        mismatches = [
            mismatch
            for mismatch, fits in (
                ("has the wrong tag", wanted.tag in (ANY_TAG, envelope.tag)),
                ("has the wrong source", wanted.source in (ANY_SOURCE, envelope.source)),
                ("is on the wrong communicator", wanted.context == envelope.context),
            )
            if not fits
        ]
        if len(mismatches) == 1:
            return envelope, mismatches[0]
    return None


def _describe_groups(states: Mapping[int, RankReport]) -> list[str]:
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank, state in states.items():
        kinds = dict.fromkeys(wait.kind for wait in state.waits)
        groups.setdefault((state.status, *kinds, *state.details), []).append(rank)

    def place(ranks: list[int]) -> tuple[bool, int]:
        # The smallest group is the likeliest cause, unless its ranks are simply gone.
        state = states[ranks[0]]
        return not (state.waits or state.details), len(ranks)

    ordered = sorted(groups.values(), key=place)
    lines = []
    for ranks in ordered[: 2 * SHOWN]:
        lines += _describe_group(ranks, states[ranks[0]])
    if rest := [rank for ranks in ordered[2 * SHOWN :] for rank in ranks]:
        lines.append(f"{name_ranks(rest)}: in other places")
    return lines


def _describe_group(ranks: list[int], state: RankReport) -> list[str]:
    texts: Counter[str] = Counter()
    for wait in state.waits:
        needs = f"; needs {name_ranks(wait.ranks)} of the world" if wait.ranks else ""
        texts[wait.text + needs] += wait.times
    lines = [f"  {text}" + f" ({count} times)" * (count > 1) for text, count in texts.items()]
    sample = f", each like rank {ranks[0]}" if len(ranks) > 1 and lines else ""
    title = f"{name_ranks(ranks)}{sample}: {state.status}".rstrip()
    return [title, *_at_most(lines, "  "), *(f"  {line}" for line in state.details)]
