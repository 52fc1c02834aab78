"""Brings the workers' collective calls back in step after a `run_all` that failed.

Each worker aborts the run's `Scope` and sends a last `Tally` of its calls. The manager tells each
which calls it has missed. The worker makes those and cancels them, which drops their messages and
fails them on the ranks that still wait.

A run that uses many tags or communicators sends tallies as it goes, so that its memory stays flat.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import aiompi as MPI
from aiompi.comm.constructors import meeting_with_id
from aiompi.core.context import Context
from aiompi.core.rank import Rank
from aiompi.core.scopes import CallKey, Scope
from aiompi.errors import ArgumentTypeError


@dataclass
class Tally:
    """Some collective calls of one `run_all`: those that a worker has made, or has missed."""

    number: int
    calls: Counter[CallKey] = field(default_factory=Counter)
    meetings: dict[int, tuple[int, list[int]]] = field(default_factory=dict)
    """The parent's id and the members of each context that a member's first call makes."""
    is_last: bool = False


class CallCounts:
    """On the manager: each worker's calls in one run, less those that all members have made."""

    def __init__(self, number: int, workers: int) -> None:
        self.number = number
        self.workers = workers
        self.counts: dict[CallKey, Counter[int]] = {}
        self.meetings: dict[int, tuple[int, list[int]]] = {}
        self.finished: set[int] = set()
        """The workers whose last tally has come."""

    def add(self, rank: int, tally: Tally) -> None:
        """Take a worker's tally."""
        self.meetings |= tally.meetings
        if tally.is_last:
            self.finished.add(rank)
        for key, calls in tally.calls.items():
            counts = self.counts.setdefault(key, Counter())
            counts[rank] += calls
            if len(counts) == min(key[2], self.workers):
                counts -= Counter(dict.fromkeys(counts, min(counts.values())))
                if not counts:
                    del self.counts[key]

    def missed(self, ranks: Iterable[int]) -> dict[int, Tally]:
        """For each worker, the calls that another has made and it has not."""
        missed = {rank: Tally(self.number, meetings=self.meetings) for rank in ranks}
        for key, counts in self.counts.items():
            most = max(counts.values())
            for rank, tally in missed.items():
                if counts[rank] < most:
                    tally.calls[key] = most - counts[rank]
        return missed


def take_tally(scope: Scope) -> Tally:
    """The calls that this worker has made in ``scope`` since its last tally."""
    calls, scope.calls = scope.calls, Counter()
    meetings, scope.meetings = scope.meetings, {}
    return Tally(scope.number, calls, meetings, scope.aborted)


def catch_up(owner: Rank, missed: Tally) -> None:
    """Make and cancel the calls that this worker has missed."""
    for identifier, (parent_id, members) in missed.meetings.items():
        if owner.process in members and (parent := _live_context(owner, parent_id)):
            meeting_with_id(parent, identifier, members)
    for (identifier, first, _, tag, is_agreement), missing in missed.calls.items():
        context = _live_context(owner, identifier)
        if context is not None and context.rank_map.members[0] == first:
            comm = MPI.Comm()
            comm._context = context  # not by `refer`: dropping that handle would free a meeting
            call = partial(comm.Agree, 0) if is_agreement else comm.Barrier
            for _ in range(missing):
                with suppress(ArgumentTypeError):  # a tag of None stands for a refused one
                    call(tag=tag).close()


def _live_context(owner: Rank, identifier: int) -> Context | None:
    context = owner.contexts.get(identifier)
    return None if context is None or context.freed else context
