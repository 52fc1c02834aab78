"""Makes the workers' counts of collective calls equal again after a `run_all` has failed.

Each worker aborts the run's scope and sends a last `CallReport`. The manager tells each worker
which calls it has missed. The worker makes these calls and cancels them. That drops their messages,
and makes them fail on the ranks that still wait.

A run that uses many tags or communicators sends reports as it goes, so its memory does not grow.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import aiompi as MPI
from aiompi.comm.subgroups import subgroup_context_with_id
from aiompi.core.context import Context
from aiompi.core.rank import Rank
from aiompi.core.scopes import CallKey, Scope
from aiompi.errors import ArgumentTypeError


@dataclass
class CallReport:
    """Some collective calls of one `run_all`: those that a worker has made, or has missed."""

    number: int
    calls: Counter[CallKey] = field(default_factory=Counter)
    subgroups: dict[int, tuple[int, list[int]]] = field(default_factory=dict)
    """For each subgroup context in ``calls``: its parent's id, and its members."""
    is_last: bool = False


class CallCounts:
    """On the manager: each worker's calls in one run, minus those that all members made."""

    def __init__(self, number: int, workers: int) -> None:
        self.number = number
        self.workers = workers
        self.counts: dict[CallKey, Counter[int]] = {}
        self.subgroups: dict[int, tuple[int, list[int]]] = {}
        self.finished: set[int] = set()
        """The workers whose last report has arrived."""

    def add(self, rank: int, report: CallReport) -> None:
        """Add a worker's report to the counts."""
        self.subgroups |= report.subgroups
        if report.is_last:
            self.finished.add(rank)
        for key, calls in report.calls.items():
            counts = self.counts.setdefault(key, Counter())
            counts[rank] += calls
            if len(counts) == min(key[2], self.workers):
                counts -= Counter(dict.fromkeys(counts, min(counts.values())))
                if not counts:
                    del self.counts[key]

    def missed(self, ranks: Iterable[int]) -> dict[int, CallReport]:
        """For each worker, the calls that another has made and it has not."""
        missed = {rank: CallReport(self.number, subgroups=self.subgroups) for rank in ranks}
        for key, counts in self.counts.items():
            most = max(counts.values())
            for rank, report in missed.items():
                if counts[rank] < most:
                    report.calls[key] = most - counts[rank]
        return missed


def take_report(scope: Scope) -> CallReport:
    """The calls that this worker has made in ``scope`` since its last report."""
    calls, scope.calls = scope.calls, Counter()
    subgroups, scope.subgroups = scope.subgroups, {}
    return CallReport(scope.number, calls, subgroups, scope.aborted)


def catch_up(owner: Rank, missed: CallReport) -> None:
    """Make and cancel the calls that this worker has missed."""
    for identifier, (parent_id, members) in missed.subgroups.items():
        if owner.process in members and (parent := _live_context(owner, parent_id)):
            subgroup_context_with_id(parent, identifier, members)
    for (identifier, first, _, tag, is_agreement), missing in missed.calls.items():
        context = _live_context(owner, identifier)
        if context is not None and context.rank_map.members[0] == first:
            comm = MPI.Comm()
            comm._context = context  # not counted as a handle, so dropping it frees nothing
            call = partial(comm.Agree, 0) if is_agreement else comm.Barrier
            for _ in range(missing):
                with suppress(ArgumentTypeError):  # a tag of None records an invalid tag
                    call(tag=tag).close()


def _live_context(owner: Rank, identifier: int) -> Context | None:
    context = owner.contexts.get(identifier)
    return None if context is None or context.freed else context
