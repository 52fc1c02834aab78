"""Numbers collective calls, and ends one on every rank when the ranks disagree or one gives up.

A call has a number within its tag, and its messages carry its id as their tag. Each is compared
with the call's fingerprint when it arrives, matched or not, since ranks that disagree may run
different algorithms. A rank that can't go on sends every member a FAILED notice. One that has
waited long sends a bare notice to those it awaits, so that they compare; one that had already
finished answers FINISHED.

A call that is refused for its tag has no number, so the calls after it pair up only if all ranks
have had as many refused. A bare notice carries that count, and unless it is 0 one precedes each
message.
"""

import copy
from collections.abc import Iterable
from typing import Any

from aiompi._util.arguments import as_int
from aiompi.collectives import fingerprint
from aiompi.collectives.fingerprint import (
    COUNT_MASK,
    KIND_MASK,
    NUMBER_MASK,
    NUMBER_SHIFT,
    REFUSED_A_TAG,
    Fingerprint,
)
from aiompi.collectives.tags import DEFAULT_KEY, TagCounter, TagTable
from aiompi.collectives.unmatched import Strays
from aiompi.core.constants import ANY_SOURCE
from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.operation import Operation
from aiompi.core.receive import MessageHandler
from aiompi.core.send import Send
from aiompi.core.wire import COLLECTIVE, FAILED, FINISHED, NOTICE, PEER_FAILED
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import UNTYPED, compatible
from aiompi.errors import ArgumentTypeError, ErrorClass, MismatchError, MPIError, ProcFailedError

PATIENCE = 0.05
"""A call that two looks this far apart both find waiting is overdue."""


def checked_tag(tag: Any) -> int | str:
    """A collective's tag as a plain int or str, or an argument error."""
    checked = str.__str__(tag) if isinstance(tag, str) else as_int(tag)
    if checked is None:
        raise ArgumentTypeError(
            f"a collective's tag is an int or a str, not {tag!r}", ErrorClass.TAG
        )
    return checked


def refusals_in(notice: IncomingMessage) -> int:
    """How many calls the sender of a bare notice had had refused when it made this one."""
    if notice.target is None:
        notice.pull(None)
    assert notice.target is not None
    return int.from_bytes(notice.target.read(0, notice.size))


class CallTable(MessageHandler):
    """The collective calls of one context. The ``latest`` of them is found without hashing."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.queues = self.context.peer_table.queue_table.get(context.id + 1)
        self.default = TagCounter(DEFAULT_KEY)
        self.by_key = {DEFAULT_KEY: self.default}
        self.tags: TagTable | None = None
        self.strays: Strays | None = None
        if not context.revoked:
            self.queues.handler = self
        self.refusals = 0
        self.broken: MPIError | None = None
        """The error of every call, once this rank can't know how the others number theirs."""
        self.latest: CollectiveCall | None = None
        self.earlier: dict[int, CollectiveCall] = {}
        self.watching = False

    def series(self, tag: Any) -> TagCounter:
        """The series of a tag, which is an int or a str."""
        try:
            tag = checked_tag(tag)
        except MPIError:
            self.refusals += 1
            self.answer_hopeless()
            raise
        return self.default if tag == 0 else self.tag_table().series(tag)

    def tag_table(self) -> TagTable:
        """The tags other than 0."""
        if self.tags is None:
            self.tags = TagTable(self)
        return self.tags

    def late_messages(self) -> Strays:
        """``strays``, which most contexts never need."""
        if self.strays is None:
            self.strays = Strays(self.context)
        return self.strays

    def answer_hopeless(self) -> None:
        """Fail the calls that wait for this rank, and that it can no longer take part in."""
        made = {call.tag for call in self.calls()}
        for message in self.queues.unexpected.entries():
            if message.tag not in made:
                self._answer_if_hopeless(message)

    def _answer_if_hopeless(self, message: IncomingMessage) -> None:
        if message.flags & (NOTICE | FAILED | FINISHED) != NOTICE:
            return
        error = self.broken
        if refusals_in(message) < self.refusals:
            error = fingerprint.refusals_mismatch(self.context.rank, message.source)
        if error is not None and message.source < self.context.targets.size:
            cause = fingerprint.pack_cause(error)
            notice = self.notice(message.source, message.tag, FAILED, cause, message.element)
            notice.detail = message.detail
            self.context.start_send(notice)

    def admit(self, message: IncomingMessage) -> bool:
        call = self.latest
        if call is None or call.tag != message.tag:
            call = self.earlier.get(message.tag) if self.earlier else None
        if call is not None:
            return not call.running or call.held or call.inspect(message)
        number = message.detail >> NUMBER_SHIFT
        key = message.tag - number
        series = self.default if key == self.default.key else self.by_key.get(key)
        if series is None or (series.calls - 1 - number) & NUMBER_MASK > NUMBER_MASK // 2:
            if self.refusals or self.broken is not None:
                self._answer_if_hopeless(message)
            return True  # for a call that this rank has yet to make
        if message.flags & (NOTICE | FAILED) != NOTICE:
            self.late_messages().check(series, message)
        if not message.flags & (FAILED | FINISHED) and message.source < self.context.targets.size:
            self._answer_finished(series, number, message)
        message.drop()
        return False

    def _answer_finished(self, series: TagCounter, number: int, message: IncomingMessage) -> None:
        notice = self.notice(message.source, message.tag, FINISHED, b"", series.last_element)
        known = series.last_detail >> NUMBER_SHIFT == number
        notice.detail = series.last_detail if known else number << NUMBER_SHIFT
        notice.count = series.last_count
        self.context.start_send(notice)

    def notice(self, rank: int, call_id: int, flags: int, cause: bytes, element: int) -> Send:
        """A notice for ``rank``, not yet started."""
        context = self.context
        payload = Buffer()
        payload.hold(cause)
        payload.cover(payload, 0, len(cause), element)
        notice = Send(context.engine, "notice", context.rank, rank, call_id)
        notice.prepare(context.id + 1, payload, COLLECTIVE | NOTICE | flags)
        return notice

    def watch(self) -> None:
        """Start looking for overdue calls."""
        self.watching = True
        self.context.engine.call_later(PATIENCE, self._look)

    def _look(self) -> None:
        self.watching = False
        for call in self.pending():
            if call.told is None:
                if call.seen:
                    call.told = set()
                    call.tell_awaited()
                elif not self.watching:
                    self.watch()
                call.seen = True

    def calls_made(self) -> list[tuple[int, int]]:
        return [(series.key, series.calls) for series in self.by_key.values()]

    def is_idle(self) -> bool:
        return self.latest is None and not self.earlier and not (self.tags and self.tags.awaited)

    def calls(self) -> list[Any]:
        """The calls that have a number and have not finished."""
        return [call for call in (*self.earlier.values(), self.latest) if call is not None]

    def pending(self) -> list[Any]:
        return [call for call in self.calls() if call.running and not call.done]


class CollectiveCall(Operation):
    """A numbered call. It is ``running`` once it has a fingerprint, or has failed."""

    def enrol(self, ledger: CallTable, name: str, tag: Any) -> None:
        """Become the next call of ``tag``. This takes the place of ``__init__``."""
        context = ledger.context
        series = ledger.default if type(tag) is int and not tag else ledger.series(tag)
        self.serial = series.calls
        series.calls += 1
        number = self.serial & NUMBER_MASK
        self.setup(context.engine, name, context.rank, -1, series.key + number)
        self.ledger = ledger
        self.context = context
        self.series = series
        self.user_tag = tag
        self.detail = number << NUMBER_SHIFT
        self.count = 0
        self.element = UNTYPED
        self.exact_element = self.running = self.seen = False
        self.told: set[int] | None = None
        self.failure: BaseException | None = None
        self.refusals = ledger.refusals
        if self.refusals:
            self.detail |= REFUSED_A_TAG
        self.held = series is not ledger.default and ledger.tag_table().hold(self)
        if ledger.latest is not None:
            ledger.earlier[ledger.latest.tag] = ledger.latest
        ledger.latest = self

    def renumber(self, series: TagCounter, serial: int) -> None:
        """Give a ``held`` call the id that it has now that its tag was retired."""
        ledger, number = self.ledger, serial & NUMBER_MASK
        if ledger.earlier.pop(self.tag, None) is not None:
            ledger.earlier[series.key + number] = self
        self.series, self.serial, self.tag = series, serial, series.key + number
        self.detail = self.detail & ~(NUMBER_MASK << NUMBER_SHIFT) | number << NUMBER_SHIFT

    def resume(self) -> None:
        """Go on, now that the id of a ``held`` call is final."""
        self.held, ended = False, self.done
        if self.failure is not None or self.cancelled:
            self._tell_all(self._cancellation() if self.failure is None else self.failure)
        if self.running:
            self.inspect_waiting()
        if ended:
            self.retire()

    def retire(self) -> None:
        """Leave the ledger. A ``held`` call stays until it can tell the others of its failure."""
        if self.held:
            return
        if self.ledger.latest is self:
            self.ledger.latest = None
        else:
            del self.ledger.earlier[self.tag]
        series = self.series
        if self.failure is not None or self.cancelled:
            self.ledger.late_messages().note_failure(series, self.serial)
        series.last_detail, series.last_element = self.detail, self.element
        series.last_count = self.count
        self.running = False

    def origin(self) -> tuple[int, int, int]:
        """What tells this call from every other, and is the same on all of its ranks."""
        return self.context.id, self.series.key, self.serial

    def arguments(self) -> str:
        return f"tag={self.user_tag!r}, call {self.serial + 1}"

    def awaited(self) -> set[int]:
        """The ranks from which a message is due, and has not begun to arrive."""
        return set()

    def partners(self) -> set[int]:
        """The ranks that this one has yet to deal with."""
        return set()

    def wind_up(self) -> None:
        """Stop, and finish once the caller's buffers are free."""

    def inspect_waiting(self) -> None:
        """`inspect` the messages of this call that have arrived already."""
        if self.context.restricted or self.ledger.broken is not None:
            self._check_obstacle()
        if self.held:
            return
        unexpected = self.ledger.queues.unexpected
        if unexpected.count == 1:
            message = unexpected.find(ANY_SOURCE, self.tag)
            if message is not None:
                assert isinstance(message, IncomingMessage)
                self.inspect(message)
        elif unexpected.count:
            for each in unexpected.with_tag(self.tag):
                if each.waiting:
                    self.inspect(each)

    def _check_obstacle(self) -> None:
        if self.failure is None:
            error = self.context.obstacle(self) if self.context.restricted else None
            if (error := error or copy.copy(self.ledger.broken)) is not None:
                self.abort(error)

    def inspect(self, message: IncomingMessage) -> bool:
        """Check a message of this call. False means that it has been dropped."""
        flags = message.flags
        if self.failure is None and not self.cancelled:
            if flags & FAILED:
                self._on_failure_notice(message)
            elif message.detail & KIND_MASK and not self._agrees(message):
                self._on_mismatch(message)
            elif flags & FINISHED:
                self._on_finished_notice(message.source)
            elif flags & NOTICE:
                self._on_bare_notice(message)
            else:
                return True
        if message.waiting:
            self.ledger.queues.unexpected.remove(message)
        message.drop()
        return False

    def _agrees(self, message: IncomingMessage) -> bool:
        count = message.count if self.count > COUNT_MASK else message.count & COUNT_MASK
        if count != self.count:
            return False
        if message.detail != self.detail and not fingerprint.agree_but_for_function(
            message.detail, self.detail, self.context.size
        ):
            return False
        if message.element == self.element or self.count & COUNT_MASK == 0:
            return True
        return not self.exact_element and compatible(message.element, self.element)

    def _on_bare_notice(self, message: IncomingMessage) -> None:
        if (refusals := refusals_in(message)) != self.refusals:
            self._on_other_refusals(message.source, refusals)

    def _on_other_refusals(self, source: int, refusals: int) -> None:
        ranks = (source, self.rank) if refusals > self.refusals else (self.rank, source)
        self.abort(fingerprint.refusals_mismatch(*ranks))

    def _on_mismatch(self, message: IncomingMessage) -> None:
        if (message.detail ^ self.detail) & REFUSED_A_TAG:
            self._on_other_refusals(message.source, 0 if self.refusals else 1)
            return
        count = message.count if self.count > COUNT_MASK else message.count & COUNT_MASK
        calls = {
            self.rank: Fingerprint(self.detail, self.element, self.count, self.context.size),
            message.source: Fingerprint(message.detail, message.element, count, self.context.size),
        }
        where = f"collective call {self.serial + 1} with tag {self.user_tag!r}"
        self.abort(fingerprint.mismatch(where, calls))

    def _on_failure_notice(self, message: IncomingMessage) -> None:
        if message.target is None:
            message.pull(None)
        assert message.target is not None
        cause = message.target.read(0, message.size)
        # The sender may die before it has told everyone, so those who wait for us hear it from us.
        partners = sorted(self.partners() - {message.source})
        self._notify(partners, message.flags & (FAILED | PEER_FAILED), cause)
        self.failure = error = fingerprint.unpack_cause(self.describe(), cause)
        if message.flags & PEER_FAILED and isinstance(error, ProcFailedError):
            self.context.rank_map.note_deaths(error.ranks, message.source)
        self.wind_up()

    def _on_finished_notice(self, source: int) -> None:
        if source in self.awaited():
            error = MismatchError(
                f"{self.describe()} waits for rank {source}, which made a different call "
                "in its place and has finished it, or has freed the communicator",
                ErrorClass.NOT_SAME,
            )
            self.abort(self.context.rank_map.blame(error))

    def _notify(self, ranks: Iterable[int], flags: int, cause: bytes) -> None:
        if self.context.peer_table.leaving or self.context.revoked:
            return  # the farewell tells them, or the revocation
        if self.held:
            return  # `resume` tells them
        for rank in ranks:
            if rank != self.rank:
                notice = self.ledger.notice(rank, self.tag, flags, cause, self.element)
                notice.detail, notice.count = self.detail, self.count
                self.context.start_send(notice)

    def tell_awaited(self) -> None:
        """Send our fingerprint to the ranks that we wait for, once each."""
        assert self.told is not None
        awaited = self.awaited() - self.told
        self.told |= awaited
        self.tell(sorted(awaited))

    def tell(self, ranks: list[int]) -> None:
        """Send a bare notice."""
        self._notify(ranks, 0, self.refusals.to_bytes(8) if self.refusals else b"")

    def abort(self, error: BaseException) -> None:
        """Fail this call here and on every other rank."""
        if self.failure is None and not (self.cancelled or self.done):
            if isinstance(error, StopIteration):  # raised as it is, it would mean "return"
                cause, error = error, RuntimeError(f"{self.describe()} raised StopIteration")
                error.__cause__ = cause
            self._tell_all(error)
            self.failure = error
            self.wind_up()

    def _tell_all(self, error: BaseException) -> None:
        # The others believe the bit, and a user's operation may raise an error from anywhere.
        dead = set(self.context.rank_map.dead_ranks())
        died = isinstance(error, ProcFailedError) and dead.issuperset(error.ranks)
        flags = FAILED | (PEER_FAILED if died else 0)
        if not isinstance(error, MPIError):
            error = MPIError(f"{self.name} on rank {self.rank} raised {error!r}")
        self._notify(range(self.context.size), flags, fingerprint.pack_cause(error))

    def release(self) -> None:
        if self.failure is None:
            self._tell_all(self._cancellation())
        self.wind_up()

    def _cancellation(self) -> MPIError:
        return self.context.rank_map.blame(MPIError(f"rank {self.rank} cancelled its call"))

    def withdraw(self) -> None:
        """MPI lets no collective be cancelled."""

    def abandon(self, error: BaseException) -> None:
        self.abort(error)

    def must_be_observed(self) -> bool:
        return True
