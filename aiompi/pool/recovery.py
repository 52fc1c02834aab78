"""Brings the workers' collective calls back in step after a `run_all` that failed.

Each worker aborts the run's `Scope` and sends its `Tally`. The manager sends back the largest
counts. A worker that made fewer calls then makes the missing ones and cancels them, which drops
their messages and fails them on the ranks that still wait.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import aiompi as MPI
from aiompi.comm.making import meeting_with_id
from aiompi.comm.properties import properties_of
from aiompi.core.context import Context
from aiompi.core.rank import Rank
from aiompi.core.scopes import CallKey, Scope
from aiompi.errors import ArgumentTypeError


@dataclass
class Tally:
    """The collective calls that were made in one `run_all`."""

    number: int
    calls: Counter[CallKey] = field(default_factory=Counter)
    meetings: dict[int, tuple[int, list[int]]] = field(default_factory=dict)
    """The parent's id and the members of each context that a member's first call makes."""

    def merge(self, other: "Tally") -> None:
        """Keep the larger of each count."""
        self.calls |= other.calls
        self.meetings |= other.meetings


def tally_of(owner: Rank, scope: Scope) -> Tally:
    """The calls that this worker made in ``scope``."""
    used = {identifier for identifier, *_ in scope.calls}
    meetings = {
        identifier: (parent.id, list(meeting.roster.members))
        for parent in owner.contexts.values()
        if parent.properties is not None
        for identifier, meeting in properties_of(parent).meetings.items()
        if identifier in used
    }
    return Tally(scope.number, scope.calls, meetings)


def catch_up(owner: Rank, scope: Scope, total: Tally) -> None:
    """Make and cancel the calls that another worker made in ``scope``, and this one did not."""
    for identifier, (parent_id, members) in total.meetings.items():
        if owner.process in members and (parent := _live_context(owner, parent_id)):
            meeting_with_id(parent, identifier, members)
    for (identifier, first, tag, is_agreement), missing in (total.calls - scope.calls).items():
        context = _live_context(owner, identifier)
        if context is not None and context.roster.members[0] == first:
            comm = MPI.Comm()
            comm._context = context  # not by `refer`: dropping that handle would free a meeting
            call = partial(comm.Agree, 0) if is_agreement else comm.Barrier
            for _ in range(missing):
                with suppress(ArgumentTypeError):  # a tag of None stands for a refused one
                    call(tag=tag).close()


def _live_context(owner: Rank, identifier: int) -> Context | None:
    context = owner.contexts.get(identifier)
    return None if context is None or context.freed else context
