"""Finds the mismatches that no call notices, because each rank involved only sends.

A call that succeeds has received all of its messages. So a message that comes for it later is from
a rank that made a different call. The receiver raises the error at the end of its next call in that
context, or else when it leaves. A FAILED notice withdraws the error, since the sender then has one
of its own.
"""

from typing import Any

from aiompi.collectives import fingerprint
from aiompi.collectives.fingerprint import (
    COUNT_MASK,
    KIND,
    KIND_MASK,
    KINDS,
    NUMBER_MASK,
    NUMBER_SHIFT,
    Fingerprint,
)
from aiompi.collectives.identity import TagCounter
from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.rank import Rank
from aiompi.core.wire import FAILED, NOTICE
from aiompi.errors import ErrorClass, MismatchError

ONE_WAY = {
    kind
    for name, kind in KIND.items()
    if name.lower().startswith(("bcast", "scan", "exscan", "gather", "scatter", "neighbor"))
    or name.lower() == "reduce"
}
"""The calls that some ranks finish without hearing from those they send to."""


def _fingerprint_of(message: IncomingMessage, size: int) -> Fingerprint:
    return Fingerprint(message.detail, message.element, message.count & COUNT_MASK, size)


class LateMessages:
    """What is known of the messages that came too late for their calls, in one context."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.errors: dict[tuple[TagCounter, int], MismatchError] = {}
        """By tag counter and serial, the errors that have yet to be raised."""

    def note_failure(self, counter: TagCounter, serial: int) -> None:
        """This call failed or was cancelled on some rank, so its messages mean nothing."""
        self.context.peer_table.queue_table.unmatched[self.context.id + 1] = None
        counter.note_failure(serial)
        self.errors.pop((counter, serial), None)

    def check(self, counter: TagCounter, message: IncomingMessage) -> None:
        """Look at a message for a call that has finished."""
        last = counter.calls - 1
        serial = last - (last - (message.detail >> NUMBER_SHIFT) & NUMBER_MASK)
        if message.flags & FAILED:
            self.note_failure(counter, serial)
        elif not (message.flags & NOTICE or counter.has_failed(serial)):
            error = self.errors.setdefault(
                (counter, serial), self._mismatch(counter, serial, message)
            )
            error.source = message.source
            self.context.peer_table.queue_table.unmatched.setdefault(
                message.context, error
            )  # in case it is freed

    def _mismatch(
        self, counter: TagCounter, serial: int, message: IncomingMessage
    ) -> MismatchError:
        rank, size = self.context.rank, self.context.size
        where = f"collective call {serial + 1} of its tag, which rank {rank} had finished"
        theirs = _fingerprint_of(message, size)
        if counter.last_detail >> NUMBER_SHIFT != serial & NUMBER_MASK:
            return MismatchError(
                f"{where}: rank {message.source} called {theirs.describe()}, but rank {rank} "
                "made a different call",
                ErrorClass.NOT_SAME,
            )
        ours = Fingerprint(counter.last_detail, counter.last_element, counter.last_count, size)
        return fingerprint.mismatch(where, {rank: ours, message.source: theirs})

    def take_error(self) -> MismatchError:
        """The error of the first late message. These calls will cause no second error."""
        error = next(iter(self.errors.values()))
        for call in list(self.errors):
            self.note_failure(*call)
        return error


def is_late_mismatch(error: BaseException) -> bool:
    """Whether a call raised this for an earlier one, and so may have succeeded on other ranks."""
    return isinstance(error, MismatchError) and error.source >= 0


def unnoticed_mismatch(rank: Rank) -> MismatchError | None:
    """The error with which a rank's leave fails, for a message that no call of its own took."""
    for identifier, late in rank.peer_table.queue_table.unmatched.items():
        if identifier - 1 not in rank.contexts and not rank.failures.dead:
            if isinstance(late, MismatchError):
                return late
            if late is not None and late.detail & KIND_MASK in ONE_WAY:
                return _untaken(late, "this rank has freed that communicator, and")
    return next(filter(None, map(_mismatch_in, rank.contexts.values())), None)


def _untaken(message: IncomingMessage, receiver: str) -> MismatchError:
    name = KINDS[message.detail & KIND_MASK]
    return MismatchError(
        f"rank {message.source} called {name}, but {receiver} made no such call in its place",
        ErrorClass.NOT_SAME,
    )


def _mismatch_in(context: Context) -> MismatchError | None:
    table: Any = context.collectives
    late: LateMessages | None = None if table is None else table.late
    if context.revoked:
        return None
    if late is not None and late.errors:
        return late.take_error()
    queues = context.peer_table.queue_table.by_context.get(context.id + 1)
    messages = [] if queues is None else queues.unexpected.entries()
    sent = next(filter(_is_unnoticed, messages), None)
    # After a failure, ranks may well stop at different calls.
    if (
        sent is None
        or context.id + 1 in context.peer_table.queue_table.unmatched
        or (table is not None and table.calls())  # cancelled, or cut short by the leave
        or any(message.flags & FAILED for message in messages)
        or context.rank_map.dead_ranks()
    ):
        return None
    return _untaken(sent, f"rank {context.rank}")


def _is_unnoticed(message: IncomingMessage) -> bool:
    """Whether the sender's call may have succeeded, although nobody took this message."""
    pulled = message.target is not None
    return pulled and not message.flags & NOTICE and message.detail & KIND_MASK in ONE_WAY
