"""`Scope`: the communication of one task and its children, so that it can be aborted as a whole.

A scope has the same number on every rank. Its point-to-point messages carry that number in their
``count`` field, which otherwise only collectives and windows use. It remembers the receives that it
has posted. It also counts its collective calls, so that after an abort each rank can make up the
calls that it missed.

Only a rank whose ``peer_table.scoped`` is set looks for a scope.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from aiompi.errors import MPIError

if TYPE_CHECKING:
    from aiompi.core.peer import PeerTable
    from aiompi.core.receive import PostedReceive

REMEMBERED_ABORTS = 4096
MOST_KEYS = 1024

CallKey = tuple[int, int, int, int | str, bool]
"""Calls that match in order: their context's id, first member and size, their tag, and whether
they are agreements. Every rank's ``COMM_SELF`` has one id, so the id alone is not enough."""

current_scope: ContextVar["Scope | None"] = ContextVar("current_scope", default=None)


class AbortedError(MPIError):
    """A call's scope was aborted. The cause is reported elsewhere, so this is never logged."""

    def __reduce__(self) -> tuple[Any, ...]:
        return MPIError, *super().__reduce__()[1:]  # this class is not public


class _Members(Protocol):
    members: Sequence[int]


class CallContext(Protocol):
    """The fields of a `Context` that identify its calls. That module imports this one."""

    id: int
    rank: int
    size: int

    @property
    def rank_map(self) -> _Members: ...


class Scope:
    """``name`` is how errors refer to it. After `end`, its ``number`` is 0.

    ``take_calls`` is called to empty ``calls`` when that has grown large.
    """

    def __init__(
        self, peer_table: "PeerTable", number: int, name: str, take_calls: Callable[["Scope"], None]
    ) -> None:
        peer_table.scoped = True
        self.peer_table = peer_table
        self.number = number
        self.name = name
        self.take_calls = take_calls
        self.aborted = False
        self.calls: Counter[CallKey] = Counter()
        self.subgroups: dict[int, tuple[int, list[int]]] = {}
        """For each subgroup context in ``calls``: its parent's id, and its members."""
        self.receives: dict[PostedReceive, int] = {}
        """With the ``order`` of each, since a finished receive is reused."""
        self.prune_at = 0

    def count_call(self, context: CallContext, name: str, tag: int | str, agreement: bool) -> None:
        """A collective call is about to be numbered. Raises `MPIError` after `abort`."""
        if self.aborted:
            raise self.refusal(f"{name} on rank {context.rank}")
        if self.number:
            self.calls[context.id, context.rank_map.members[0], context.size, tag, agreement] += 1
            if len(self.calls) >= MOST_KEYS:
                self.take_calls(self)

    def add(self, receive: "PostedReceive") -> None:
        """A receive or a probe has to wait."""
        if len(self.receives) >= self.prune_at:
            self.receives = self._waiting()
            self.prune_at = 2 * len(self.receives)
        if self.number:
            self.receives[receive] = receive.order

    def _waiting(self) -> dict["PostedReceive", int]:
        return {
            each: order
            for each, order in self.receives.items()
            if each.waiting and each.order == order
        }

    def refusal(self, call: str) -> MPIError:
        """The error for a call of an aborted scope."""
        return AbortedError(f"{call} belongs to {self.name} that has failed or was cancelled")

    def end(self) -> None:
        """Let the tasks that outlive it communicate like any other."""
        self.number = 0
        self.calls.clear()
        self.subgroups.clear()
        self.receives.clear()

    def abort(self) -> None:
        """Drop the scope's messages, and fail its receives and its later collective calls."""
        self.aborted = True
        drop_messages(self.peer_table, self.number)
        for receive in self._waiting():
            receive.abandon(self.refusal(receive.describe()))
        self.receives.clear()


def drop_messages(peer_table: "PeerTable", number: int) -> None:
    """Drop the messages of a scope that wait on this rank, and those that are still to come."""
    aborted = peer_table.queue_table.aborted_scopes
    aborted[number] = None
    if len(aborted) > REMEMBERED_ABORTS:
        del aborted[next(iter(aborted))]
    messages: list[Any] = []
    for queues in peer_table.queue_table.by_context.values():
        for backlog in queues.backlogs.values():
            messages += backlog.take_unmatched(lambda message: message.count == number)
        for message in queues.unexpected.entries():
            if message.count == number:
                queues.unexpected.remove(message)
                messages.append(message)
    for message in messages:  # only now, or the budget that one frees would fetch the next
        message.drop()
