"""Says who waits for whom, and on which line: a cycle first, then alike ranks together."""

import asyncio
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from aiompi.core.operation import Operation
from aiompi.core.recovery.desk import Decision
from aiompi.core.reports import describe_operation, site_of, summarise
from aiompi.core.sites import PACKAGE, format_site
from aiompi.core.wire import NOTICE
from aiompi.testing.simulation.member import Member

SHOWN = 8
"""The most steps of a cycle, groups of ranks, waits of one rank or runs of numbers."""
MACHINERY = (PACKAGE + os.sep, "aiompi/", os.path.dirname(asyncio.__file__) + os.sep)


class Wait(NamedTuple):
    """One thing that holds a rank up. Waits with one ``kind`` differ only in their numbers."""

    kind: str
    text: str
    ranks: tuple[int, ...] = ()
    """Those that could end it, as ranks of the world."""


def describe_waits(
    members: Sequence[Member], present: Mapping[int, Member], blocked: Mapping[int, str]
) -> list[str]:
    """The lines of a report. ``blocked`` has the line of each rank that would not yield."""
    waits = {rank: _waits_of(member, blocked.get(rank)) for rank, member in present.items()}
    lines = []
    if cycle := _find_cycle(waits):
        names = [str(rank) for rank, _ in cycle]
        path = " -> ".join([*_shorten(names, "..."), names[0]])
        lines.append(f"a cycle of {len(cycle)} rank{'s' * (len(cycle) > 1)}: {path}")
        steps = [
            f"  rank {rank} waits for rank {cycle[(step + 1) % len(cycle)][0]}: {wait.text}"
            for step, (rank, wait) in enumerate(cycle)
        ]
        lines += _shorten(steps, f"  ... and {len(steps) - SHOWN} more")
    told = {rank for rank, _ in cycle if len(waits[rank]) == 1 and len(cycle) <= SHOWN}
    groups: dict[tuple[str, ...], list[int]] = {}
    for rank, own in waits.items():
        if rank not in told:
            groups.setdefault(tuple(dict.fromkeys(wait.kind for wait in own)), []).append(rank)
    # The odd one out is the likeliest cause, so the smallest groups come first.
    ordered = sorted(groups.values(), key=len)
    for ranks in ordered[: 2 * SHOWN]:
        lines += _describe_group(ranks, waits[ranks[0]])
    if rest := [rank for ranks in ordered[2 * SHOWN :] for rank in ranks]:
        lines.append(f"{name_ranks(rest)}: in other places")
    unmatched = [
        f"rank {rank} has not received {summarise(messages)}"
        for rank, member in present.items()
        if (messages := member.unmatched())
    ]
    lines += _shorten(unmatched, f"... and {len(unmatched) - SHOWN} more ranks")
    for killed, fate in ((False, "already left"), (True, "killed")):
        if gone := [m.number for m in members if m.number not in present and m.halted == killed]:
            lines.append(f"{name_ranks(gone)}: {fate}")
    return lines


def _describe_group(ranks: list[int], waits: list[Wait]) -> list[str]:
    texts = Counter(
        wait.text + (f"; needs {name_ranks(wait.ranks)} of the world" if wait.ranks else "")
        for wait in waits
    )
    lines = [f"  {text}" + f" ({count} times)" * (count > 1) for text, count in texts.items()]
    title = f"{name_ranks(ranks)}{f', each like rank {ranks[0]}' * (len(ranks) > 1)}:"
    return [title, *_shorten(lines, f"  ... and {len(lines) - SHOWN} more")]


def _shorten(lines: list[str], gap: str) -> list[str]:
    return lines if len(lines) <= SHOWN else [*lines[: SHOWN - 1], gap, lines[-1]]


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 3``, or ``ranks 0-2, 5``."""
    numbers = sorted(ranks)
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    names = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    count = f" ({len(numbers)} in all)" if len(names) > SHOWN else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(_shorten(names, '...'))}{count}"


def _waits_of(member: Member, blocked_at: str | None) -> list[Wait]:
    needs: dict[Operation, set[int]] = {}
    for operation, rank in _needs(member):
        while operation.parent is not None:
            operation = operation.parent
        needs.setdefault(operation, set()).add(rank)
    waits = []
    for operation in member.pending():
        ranks = tuple(sorted(needs.get(operation, ())))
        if operation.name == "leave":
            waits.append(Wait("leave", "has returned, and waits for its sends to be taken"))
        else:
            kind = f"{operation.name} {format_site(site_of(operation))}"
            waits.append(Wait(kind, describe_operation(operation), ranks))
    if blocked_at is not None:
        doing = [f"blocks its event loop at {blocked_at}"]
    elif member.lane.gate is not None:
        frame = sys._current_frames().get(member.engine.thread)
        doing = [f"polls in a loop at {running_site(frame)}"]
    elif not member.lane.tasks:
        doing = ["has not started"]
    elif member.lane.ready or not waits:
        verb = "keeps yielding" if member.lane.ready else "waits outside aiompi"
        sites = [_suspended_site(task) for task in member.lane.tasks if not task.done()]
        doing = [f"{verb} at {site}" for site in sites if site] or ([] if waits else [verb])
    else:
        doing = []
    return [*(Wait(text, text) for text in doing), *waits]


def _needs(member: Member) -> Iterator[tuple[Operation, int]]:
    """Each receive and send that waits for one particular rank, with that rank."""
    for identifier, mailbox in member.office.mailboxes.items():
        for posting in mailbox.postings():
            if posting.source >= 0:
                yield posting, member.contexts[identifier & ~1].targets.members[posting.source]
    for decision in member.waits:
        if isinstance(decision, Decision):
            members = decision.round.context.roster.members
            yield from ((decision, members[rank]) for rank in decision.round.waits_for())
    for rank, peer in member.peers.items():
        yield from ((send, rank) for send in peer.live_sends() if not send.flags & NOTICE)


def _find_cycle(waits: Mapping[int, list[Wait]]) -> list[tuple[int, Wait]]:
    """Ranks that each wait for the next, with the wait in question; empty if there are none."""

    def edges(rank: int) -> Iterator[tuple[Wait, int]]:
        return ((wait, other) for wait in waits[rank] for other in wait.ranks if other in waits)

    seen: set[int] = set()
    taken: dict[int, Wait] = {}
    for start in waits:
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


def running_site(frame: FrameType | None) -> str:
    """The innermost line of the user's in a thread's stack."""
    while frame is not None and frame.f_code.co_filename.startswith(MACHINERY):
        frame = frame.f_back
    return format_site(None if frame is None else (frame.f_code, frame.f_lasti))


def _suspended_site(task: asyncio.Task[Any]) -> str | None:
    site = None
    coroutine: object = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        if not frame.f_code.co_filename.startswith(MACHINERY):
            site = format_site((frame.f_code, frame.f_lasti))
        coroutine = getattr(coroutine, "cr_await", None)
    return site
