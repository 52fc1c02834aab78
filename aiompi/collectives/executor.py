"""Runs the schedule of a collective call, and ends it on every rank when one rank can't go on.

A call has a number within its tag, and its messages carry its id as their tag. Each is compared
with the call's fingerprint when it arrives, matched or not, since ranks that disagree may run
different algorithms. A rank that can't go on sends every member a FAILED notice. One that has
waited long sends a bare notice to those it awaits, so that they compare; one that had already
finished answers FINISHED.
"""

import hashlib
import operator
from collections.abc import Iterator
from typing import Any

from aiompi.collectives import fingerprint
from aiompi.collectives.data import NO_DATA, Data
from aiompi.collectives.fingerprint import (
    COUNT_MASK,
    NUMBER_MASK,
    NUMBER_SHIFT,
    SHAPE_MASK,
    SHAPE_SHIFT,
)
from aiompi.collectives.steps import JOIN, RECEIVE, SEND, Schedule, Step
from aiompi.core.context import Context
from aiompi.core.engine import FINISHED_JOB, WORKED
from aiompi.core.message import Message
from aiompi.core.operation import Operation
from aiompi.core.receiving import Gatekeeper, Receive
from aiompi.core.sending import Send
from aiompi.core.wire import COLLECTIVE, FAILED, FINISHED, NOTICE, PEER_FAILED
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.elements import UNTYPED, compatible
from aiompi.errors import (
    ArgumentTypeError,
    ErrorClass,
    MessageError,
    MismatchError,
    MPIError,
    ProcFailedError,
)

PATIENCE = 0.05
"""A call that two looks this far apart both find waiting is overdue."""
STEPS_PER_ADVANCE = 256


class Series:
    """The calls with one tag: how many there were, and the fingerprint of the last to finish."""

    def __init__(self, key: int) -> None:
        self.key = key
        self.next_number = 0
        self.last_detail = self.last_element = self.last_count = 0


class Executor(Gatekeeper):
    """The collective calls of one context."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.mailbox = self.context.office.mailbox(context.id + 1)
        self.mailbox.gatekeeper = self
        self.by_tag: dict[int | str, Series] = {}
        self.by_key: dict[int, Series] = {}
        self.default = self.series(0)
        self.active: dict[int, Call] = {}
        self.schedules: dict[Any, Schedule] = {}
        self.watching = False

    def series(self, tag: Any) -> Series:
        """The series of a tag, which is an int or a str."""
        if not isinstance(tag, str):
            try:
                tag = operator.index(tag)
            except TypeError:
                raise ArgumentTypeError(
                    f"a collective's tag is an int or a str, not {tag!r}", ErrorClass.TAG
                ) from None
        series = self.by_tag.get(tag)
        if series is None:
            text = ascii(str.__str__(tag) if isinstance(tag, str) else tag)
            key = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 2
            series = self.by_tag[tag] = self.by_key[key] = Series(key)
        return series

    def admit(self, message: Message) -> bool:
        call = self.active.get(message.tag)
        if call is not None:
            return not call.running or call.inspect(message)
        number = message.detail >> NUMBER_SHIFT
        series = self.by_key.get(message.tag - number)
        if series is None or (series.next_number - 1 - number) & NUMBER_MASK > NUMBER_MASK // 2:
            return True  # for a call that this rank has yet to make
        if not message.flags & (FAILED | FINISHED):
            self._answer_finished(series, number, message)
        message.drop()
        return False

    def _answer_finished(self, series: Series, number: int, message: Message) -> None:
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
        for call in list(self.active.values()):
            if call.running and call.told is None:
                if call.seen:
                    call.told = set()
                    call.tell_awaited()
                elif not self.watching:
                    self.watch()
                call.seen = True

    def is_idle(self) -> bool:
        return not self.active

    def pending(self) -> list[Any]:
        return [call for call in self.active.values() if call.running]


class Call(Operation):
    """One collective call. It takes its number in `enrol`; `begin` runs it."""

    def enrol(self, executor: Executor, name: str, tag: Any) -> None:
        """Become the next call of ``tag``. This takes the place of ``__init__``."""
        context = executor.context
        series = executor.default if type(tag) is int and not tag else executor.series(tag)
        self.number = series.next_number
        series.next_number = (self.number + 1) & NUMBER_MASK
        self.setup(context.engine, name, context.rank, -1, series.key + self.number)
        self.executor = executor
        self.context = context
        self.series = series
        self.user_tag = tag
        self.detail = self.number << NUMBER_SHIFT
        self.count = 0
        self.element = UNTYPED
        self.exact_element = False
        self.data = NO_DATA
        self.steps: list[Step] = []
        self.next_step = 0
        self.children: list[Operation] = []
        self.outstanding = 0
        self.slices: Iterator[None] | None = None
        self.running = self.advancing = self.ending = self.seen = False
        self.prepared: Operation | None = None
        self.told: set[int] | None = None
        self.failure: BaseException | None = None
        self.outcome: Any = None
        self.consumed = False
        executor.active[self.tag] = self

    def arguments(self) -> str:
        return f"tag={self.user_tag!r}, call {self.number + 1}"

    def describe_wait(self) -> str:
        awaited = sorted({child.source for child in self.children if not child.done})
        return f"{self.describe()}, waiting for rank {', '.join(map(str, awaited))}"

    def begin(self, schedule: Schedule, data: Data, detail: int, count: int) -> None:
        """Run ``schedule`` over ``data``. ``detail`` and ``count`` are the fingerprint."""
        self.steps = schedule.steps
        self.data = data
        self.detail |= detail
        self.count = count
        self.element = data.element
        self.slices = data.begin(schedule.scratch)
        self.running = self.advancing = True
        unexpected = self.executor.mailbox.unexpected
        if unexpected.count:
            for message in unexpected.with_tag(self.tag):
                if message.waiting:
                    self.inspect(message)
        self.advancing = False
        if self.slices is not None:
            self.prepared = Operation(self.engine, self.name, self.rank, -1, self.tag)
        self.advance()
        if not self.done and not self.executor.watching:
            self.executor.watch()

    def inspect(self, message: Message) -> bool:
        """Check a message of this call. False means that it has been dropped."""
        flags = message.flags
        if self.failure is None and not self.cancelled:
            if flags & FAILED:
                self._on_failure_notice(message)
            elif message.detail & 63 and not self._agrees(message):
                self.abort(self._mismatch(message))
            elif flags & FINISHED:
                self._on_finished_notice(message.source)
            elif not flags & NOTICE:
                self.data.adopt(message.layout, message.count >> SHAPE_SHIFT)
                message.layout = 0
                return True
        if message.waiting:
            self.executor.mailbox.unexpected.remove(message)
        message.drop()
        return False

    def _agrees(self, message: Message) -> bool:
        if message.detail != self.detail or message.count & COUNT_MASK != self.count:
            return False
        if message.element == self.element:
            return True
        return not self.exact_element and compatible(message.element, self.element)

    def _mismatch(self, message: Message) -> MismatchError:
        return fingerprint.mismatch(
            f"collective call {self.number + 1} with tag {self.user_tag!r}",
            {
                self.rank: (self.detail, self.element, self.count),
                message.source: (message.detail, message.element, message.count),
            },
        )

    def _on_failure_notice(self, message: Message) -> None:
        if message.target is None:
            message.pull(None)
        assert message.target is not None
        cause = message.target.read(0, message.size)
        # The sender may die before it has told everyone, so those who wait for us hear it from us.
        partners = {step.peer for step in self.steps[self.next_step :] if step.peer >= 0}
        partners.update([child.source for child in self.children if not child.done])
        partners.discard(message.source)
        self._notify(sorted(partners), message.flags & (FAILED | PEER_FAILED), cause)
        self._wind_up(fingerprint.unpack_cause(self.describe(), cause))

    def _on_finished_notice(self, source: int) -> None:
        for child in self.children:
            if child.waiting and child.source == source:
                self.abort(
                    MismatchError(
                        f"{self.describe()} waits for rank {source}, which made a different call "
                        "in its place and has finished it",
                        ErrorClass.NOT_SAME,
                    )
                )
                return

    def _notify(self, ranks: Any, flags: int, cause: bytes) -> None:
        if self.context.office.leaving:
            return  # the farewell tells them
        for rank in ranks:
            if rank != self.rank:
                notice = self.executor.notice(rank, self.tag, flags, cause, self.element)
                notice.detail, notice.count = self.detail, self.count
                self.context.start_send(notice)

    def tell_awaited(self) -> None:
        """Send our fingerprint to the ranks that we wait for, once each."""
        assert self.told is not None
        awaited = {child.source for child in self.children if child.waiting} - self.told
        self.told |= awaited
        self._notify(sorted(awaited), 0, b"")

    def advance(self) -> None:
        """Run steps until one must wait."""
        if self.advancing or self.done:
            return
        self.advancing = True
        try:
            more = self._run_steps()
        except Exception as error:
            more = False
            self.abort(error)
        self.advancing = False
        if self.failure is not None or self.cancelled:
            self._finish_if_released()
        elif more:
            self.engine.add_job(self._resume)
        elif self.ending:
            self._finish(None)
        elif self.told is not None:
            self.tell_awaited()

    def _resume(self) -> int:
        if self.slices is not None:
            try:
                if next(self.slices, False) is None:
                    return WORKED
            except Exception as error:
                self.abort(error)
            self.slices = None
        if self.prepared is not None and not self.prepared.done:
            self.prepared.finish(None)
        self.advance()
        return FINISHED_JOB

    def _run_steps(self) -> bool:
        """True means that a job must go on, now that this has had its share of time."""
        for _ in range(STEPS_PER_ADVANCE):
            if self.failure is not None or self.cancelled or self.ending:
                return self.slices is not None
            if self.slices is not None:
                return True
            step = self.steps[self.next_step] if self.next_step < len(self.steps) else None
            if step is None or step.action == JOIN:
                if self.outstanding:
                    return False
                self.children.clear()
            self.next_step += 1
            if step is None:
                self.ending = True
                self.slices = self.data.end()
            elif step.action == SEND:
                self._send(step)
            elif step.action == RECEIVE:
                self._receive(step)
            elif step.action != JOIN:
                self.slices = self.data.local(step)
        return True

    def _adopt(self, child: Operation) -> None:
        child.parent = self
        self.outstanding += 1
        self.children.append(child)

    def _send(self, step: Step) -> None:
        payload = self.data.outgoing(step)
        if self.data.layout:
            payload.layout = self.data.layout
        send = Send.__new__(Send)
        send.setup(self.engine, self.name, self.rank, step.peer, self.tag)
        send.prepare(self.context.id + 1, payload, COLLECTIVE)
        send.detail = self.detail
        send.count = self.count | (self.data.shape & SHAPE_MASK) << SHAPE_SHIFT
        self._adopt(send)
        self.context.start_send(send)

    def _receive(self, step: Step) -> None:
        receive = Receive.__new__(Receive)
        receive.setup(self.engine, self.name, self.rank, step.peer, self.tag)
        receive.expect(self.data.incoming(step), None)
        receive.site = step
        self._adopt(receive)
        self.context.post(self.executor.mailbox, receive)

    def child_finished(self, child: Operation) -> None:
        self.outstanding -= 1
        child.parent = None
        if self.failure is not None or self.cancelled:
            self._finish_if_released()
            return
        if child.error is not None and not isinstance(child.error, MessageError):
            self.abort(child.error)
            return
        if isinstance(child, Receive):
            self._on_received(child)
        if not self.outstanding and self.slices is None and self._is_joining():
            self.advance()

    def _is_joining(self) -> bool:
        if self.next_step >= len(self.steps):
            return True
        step = self.steps[self.next_step]
        return step.action == JOIN

    def _on_received(self, receive: Receive) -> None:
        message, buffer = receive.message, receive.buffer
        assert message is not None
        if receive.error is not None or (buffer is not None and buffer.size != message.size):
            self.abort(
                fingerprint.pair_mismatch(self.describe(), self.rank, message, buffer or NOTHING)
            )
        else:
            self.data.received(receive.site, receive)
        receive.consume()

    def abort(self, error: BaseException) -> None:
        """Fail this call here and on every other rank."""
        if self.failure is None and not (self.cancelled or self.done):
            self._tell_all(error)
            self._wind_up(error)

    def _tell_all(self, error: BaseException) -> None:
        flags = FAILED | (PEER_FAILED if isinstance(error, ProcFailedError) else 0)
        if not isinstance(error, MPIError):
            error = MPIError(f"{self.name} on rank {self.rank} raised {error!r}")
        self._notify(range(self.context.targets.size), flags, fingerprint.pack_cause(error))

    def release(self) -> None:
        if self.failure is None:
            self._tell_all(MPIError(f"rank {self.rank} cancelled its call"))
        self._wind_up(None)

    def withdraw(self) -> None:
        """MPI lets no collective be cancelled."""

    def abandon(self, error: BaseException) -> None:
        self.abort(error)

    def _wind_up(self, error: BaseException | None) -> None:
        self.failure = self.failure or error
        self.slices = None
        self.running = True  # so that `inspect` drops whatever still comes
        advancing, self.advancing = self.advancing, True
        for child in list(self.children):
            if not child.done:
                child.cancel()
        for message in self.executor.mailbox.unexpected.with_tag(self.tag):
            self.inspect(message)
        self.advancing = advancing
        self._finish_if_released()

    def _finish_if_released(self) -> None:
        if not (self.outstanding or self.advancing or self.done):
            self.data = NO_DATA
            self._finish(self.failure)

    def _finish(self, error: BaseException | None) -> None:
        del self.executor.active[self.tag]
        series = self.series
        series.last_detail, series.last_element = self.detail, self.element
        series.last_count = self.count
        self.running = False
        self.children.clear()
        if self.prepared is not None and not self.prepared.done:
            self.prepared.finish(None)
        self.finish(error)

    def must_be_observed(self) -> bool:
        return True

    def failed(self) -> bool:
        if self.done:
            self.consume()
        return self.done and self.error is not None

    def consume(self) -> None:
        if not self.consumed:
            self.consumed = True
            data, self.data = self.data, NO_DATA
            try:
                self.outcome = data.value()
            except MPIError as error:
                self.error = error

    def value(self) -> Any:
        return self.outcome
