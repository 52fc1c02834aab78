# cython: boundscheck=False, wraparound=False
"""`Call`, one collective call from start to result, and `CallTable`, the calls of a communicator.

A call has two parts. Its `CallIdentity` holds its number and fingerprint, and its `Executor` runs
its schedule. The call itself decides when it has succeeded or failed.

Each message is compared with the call's fingerprint when it arrives, matched or not, since ranks
that disagree may run different algorithms. A rank that can't go on sends every member a FAILED
notice. One that has waited long sends a bare notice to those it waits for, so that they compare.
"""

import copy
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from aiompi.collectives import fingerprint
from aiompi.collectives.data import NO_DATA, Data
from aiompi.collectives.executor import Executor, new_executor
from aiompi.collectives.fingerprint import KIND_MASK, NUMBER_MASK, NUMBER_SHIFT
from aiompi.collectives.identity import (
    CallIdentity,
    TagCounter,
    checked_tag,
    read_notice,
    send_notice,
)
from aiompi.collectives.schedule import Schedule
from aiompi.collectives.schedule_cache import (
    COLLECTIVES,
    RECENT_SCHEDULES,
    ScheduleKey,
    schedules_for,
)
from aiompi.collectives.tags import DEFAULT_KEY, TagTable
from aiompi.collectives.unmatched import LateMessages
from aiompi.core.constants import ANY_SOURCE
from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.operation import DECODING, Operation, wait_for_decoding
from aiompi.core.progress import FINISHED_JOB, POSTPONED, WORKED
from aiompi.core.receive import MessageHandler, Receive
from aiompi.core.status import Status
from aiompi.core.wire import FAILED, FINISHED, NOTICE, PEER_FAILED
from aiompi.errors import ErrorClass, MessageError, MismatchError, MPIError, ProcFailedError
from aiompi.leaf import objects
from aiompi.leaf.blocking import as_awaited

OVERDUE_CHECK_INTERVAL = 0.05
"""A call is overdue if two checks, this many seconds apart, both find it waiting."""


class CallTable(MessageHandler):
    """The collective calls of one context. It numbers them, and gives each its messages."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.queues = self.context.peer_table.queue_table.get(context.id + 1)
        if not context.revoked:
            self.queues.handler = self
        self.default = TagCounter(DEFAULT_KEY, DEFAULT_KEY)
        self.by_key = {DEFAULT_KEY: self.default}
        self.tags: TagTable | None = None
        self.late: LateMessages | None = None
        self.refusals = 0
        """How many calls have been refused for a bad tag."""
        self.broken: MPIError | None = None
        """The error of every call, once this rank can't know how the others number theirs."""
        self.latest: Call | None = None
        """The unfinished calls are this one, which is found without hashing, and ``earlier``."""
        self.earlier: dict[int, Call] = {}
        self.posting_due = self.check_due = False
        self.schedules = schedules_for(context)
        self.short_schedules, self.short_limit = self.schedules.short, self.schedules.short_limit
        self.recent_schedules = self.schedules.recent
        self.partners: Any = None
        """Whom it exchanges blocks with directly: its neighbours, or the other group."""
        self.root_and_others: list[int] | None = None
        """This rank and the other group, once it has been the root between two groups."""
        self.spare_call: Call | None = None
        self.older_call: Call | None = None
        self.spare_coroutine: Any = None
        """These have finished. Each is used again if nothing else refers to it by then."""
        self.one_job: bool | None = None

    def new_call(self, name: str, tag: Any, counter: TagCounter | None) -> "Call":
        """The next call of ``tag``, numbered and not yet begun. A persistent one has a counter."""
        if counter is None and not (type(tag) is int and not tag):
            return self._tagged_call(name, tag)
        if self.latest is not None:
            self._set_aside()
        call = self.spare_call
        if call is not None and objects.references(call) == 2:
            self.spare_call, call.name, call.done = None, name, False
        else:
            call = self._other_call(name)
        call.identity.take_number(self.default if counter is None else counter, tag, self.refusals)
        call.tag = call.identity.id
        call.executor.reset()
        call.running = call.begun = call.advancing = call.consumed = False
        call.found_waiting = call.as_request = call.polls = call.checks_only = False
        self.latest = call
        self.context.engine.started += 1
        if self.context.engine.tracer is not None:
            call.setup(self.context.engine, name, call.rank, -1, call.tag)
        return call

    def _tagged_call(self, name: str, tag: Any) -> "Call":
        tags = self.tags
        if tags is not None and not tags.awaited and (type(tag) is str or type(tag) is int):
            counter = tags.by_tag.get(tag)
            if counter is not None:  # no tags are being retired, so the call is not held
                return self.new_call(name, tag, counter)
        counter = self.counter(tag)
        call = self.new_call(name, tag, counter)
        if counter is not self.default:
            call.identity.held = self.tag_table().hold(call)
        return call

    def _set_aside(self) -> None:
        """Move the latest call among the ``earlier`` ones."""
        self._stop_deferring()
        if self.latest is not None:
            self.earlier[self.latest.tag] = self.latest

    def _other_call(self, name: str) -> "Call":
        # A loop's variable often holds the last request while the next is made.
        call, self.older_call, self.spare_call = self.older_call, self.spare_call, None
        if call is None or objects.references(call) != 1:
            call = Call.__new__(Call)
            call.make_parts(self)
        call.name, call.done = name, False
        return call

    def renumber(self, call: "Call", counter: TagCounter, serial: int) -> None:
        """Give a held call the id that it has now that its tag was retired."""
        call.identity.renumber(counter, serial)
        if self.earlier.pop(call.tag, None) is not None:
            self.earlier[call.identity.id] = call
        call.tag = call.identity.id

    def remove(self, call: "Call") -> None:
        """Forget a finished call. A held one stays until it can tell the others of its failure."""
        if call.identity.held:
            return
        if self.latest is call:
            self.latest = None
        else:
            del self.earlier[call.tag]
        if call.failure is not None or call.cancelled:
            self.late_messages().note_failure(call.identity.counter, call.identity.serial)
        call.identity.save_fingerprint()
        call.running = False

    def counter(self, tag: Any) -> TagCounter:
        """The counter of a tag. A bad tag raises, and is counted in ``refusals``."""
        try:
            tag = checked_tag(tag)
        except MPIError:
            self.refusals += 1
            self.fail_unmatchable()
            raise
        return self.default if tag == 0 else self.tag_table().counter(tag)

    def tag_table(self) -> TagTable:
        """The tags other than 0."""
        if self.tags is None:
            self.tags = TagTable(self)
        return self.tags

    def late_messages(self) -> LateMessages:
        """``late``, which most contexts never need."""
        if self.late is None:
            self.late = LateMessages(self.context)
        return self.late

    def is_one_job(self) -> bool:
        """Whether all members belong to one job."""
        if self.one_job is None:
            self.one_job = len({process >> 32 for process in self.context.rank_map.members}) == 1
        return self.one_job

    def admit(self, message: IncomingMessage) -> bool:
        call = self.latest
        if call is None or call.tag != message.tag:
            call = self.earlier.get(message.tag) if self.earlier else None
        if call is None:
            return self._admit_without_call(message)
        if call.running and not call.identity.held and not call.inspect(message):
            return False
        return not (call.executor.deferred and call.take(message))

    def _admit_without_call(self, message: IncomingMessage) -> bool:
        number = message.detail >> NUMBER_SHIFT
        key = message.tag - number
        counter = self.default if key == self.default.key else self.by_key.get(key)
        if counter is None or (counter.calls - 1 - number) & NUMBER_MASK > NUMBER_MASK // 2:
            if self.refusals or self.broken is not None:
                self._fail_if_unmatchable(message)
            return True  # for a call that this rank has yet to make
        if message.flags & (NOTICE | FAILED) != NOTICE:
            self.late_messages().check(counter, message)
        if not message.flags & (FAILED | FINISHED) and message.source < self.context.targets.size:
            known = counter.last_detail >> NUMBER_SHIFT == number
            detail = counter.last_detail if known else number << NUMBER_SHIFT
            self._answer(message, FINISHED, b"", detail, counter.last_element, counter.last_count)
        message.drop()
        return False

    def fail_unmatchable(self) -> None:
        """Fail the other ranks' calls that wait for this rank, and that it can no longer match."""
        made = {call.tag for call in self.calls()}
        for message in self.queues.unexpected.entries():
            if message.tag not in made:
                self._fail_if_unmatchable(message)

    def _fail_if_unmatchable(self, message: IncomingMessage) -> None:
        if message.flags & (NOTICE | FAILED | FINISHED) != NOTICE:
            return
        error = self.broken
        if int.from_bytes(read_notice(message)) < self.refusals:
            error = fingerprint.refusals_mismatch(self.context.rank, message.source)
        if error is not None and message.source < self.context.targets.size:
            cause = fingerprint.pack_cause(error)
            self._answer(message, FAILED, cause, message.detail, message.element, 0)

    def _answer(
        self, to: IncomingMessage, flags: int, cause: bytes, detail: int, element: int, count: int
    ) -> None:
        send_notice(self.context, to.source, to.tag, flags, cause, detail, element, count)

    def post_soon(self) -> None:
        """Have the latest call post its receives, if it still waits when the event loop runs."""
        if not self.posting_due:
            self.posting_due = True
            self.context.engine.call_when_woken(self._post_now)
        if not self.context.engine.awake:
            self.context.engine.wake()

    def _post_now(self) -> None:
        self.posting_due = False
        if self.latest is not None and self.latest.begun:
            self._stop_deferring()

    def _stop_deferring(self) -> None:
        call = self.latest  # compiled code keeps a local alive, but not a field
        assert call is not None
        call.stop_deferring()

    def schedule_overdue_check(self) -> None:
        """Check for overdue calls soon."""
        if not self.check_due:
            self.check_due = True
            self.context.engine.call_later(OVERDUE_CHECK_INTERVAL, self._check_overdue)

    def _check_overdue(self) -> None:
        self.check_due = False
        for call in self.pending():
            if call.check_overdue():
                self.schedule_overdue_check()

    def calls_made(self) -> list[tuple[int, int]]:
        return [(counter.key, counter.calls) for counter in self.by_key.values()]

    def is_idle(self) -> bool:
        return self.latest is None and not self.earlier and not (self.tags and self.tags.awaited)

    def calls(self) -> list[Any]:
        """The calls that have a number and have not finished."""
        return [call for call in (*self.earlier.values(), self.latest) if call is not None]

    def pending(self) -> list[Any]:
        return [call for call in self.calls() if call.running and not call.done]


class Call(Operation):
    """One collective call. Its ``tag`` is the id that its messages carry."""

    executor: Executor
    as_request: bool
    checks_only: bool
    """Whether `begin` only sets ``prepared``, for a persistent request."""
    polls: bool
    """True while the task of a blocking call plans it, so that its first steps may poll."""
    running: bool
    """Whether messages are checked: it has a fingerprint, or has failed."""
    begun: bool
    advancing: bool
    consumed: bool
    found_waiting: bool
    """Whether the last check for overdue calls found this one waiting."""

    def make_parts(self, table: CallTable) -> None:
        """This and `CallTable.new_call` take the place of ``__init__``."""
        self.table = table
        self.context = table.context
        self.engine, self.rank, self.peer_rank = table.context.engine, table.context.rank, -1
        self.cancelled = False
        self.error = self.parent = self.watcher = self.later_watchers = self.site = None
        self.prepared: tuple[Any, ...] | None = None
        """With ``checks_only``: the arguments of `begin`, the function, and ``next_round``."""
        self.identity = CallIdentity.__new__(CallIdentity)
        self.identity.context = table.context
        self.executor = new_executor(self.identity, table.queues)
        self.failure: BaseException | None = None
        self.next_round: Callable[[Call], None] | None = None
        """Called with the call when the steps run out; its executor may ``load`` more."""
        self.make_result: Callable[[Any], Any] | None = None
        """Turns the data's value into the call's."""
        self.outcome: Any = None
        self.inputs_copied: Operation | None = None
        """Done when the inputs have been copied, if that does not happen at once."""
        self.told: set[int] | None = None
        """Once the call is overdue, the ranks that have been sent its fingerprint."""

    def origin(self) -> tuple[int, int, int]:
        """What tells this call from every other, and is the same on all of its ranks."""
        return self.context.id, self.identity.counter.key, self.identity.serial

    def arguments(self) -> str:
        return f"tag={self.identity.user_tag!r}, call {self.identity.serial + 1}"

    def describe_wait(self) -> str:
        if self.identity.held:
            return f"{self.describe()}, waiting for all ranks to agree on which tags are in use"
        ranks = sorted(self.executor.unfinished())
        return f"{self.describe()}, waiting for rank {', '.join(map(str, ranks))}"

    # Starting

    def _plan_again(self, plan: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        try:
            as_awaited(plan, self, *arguments)
        except BaseException as error:
            self.abort(error)

    def ready(self) -> bool:
        self.executor.ask_again()
        if self.executor.deferred and self.executor.waiting:
            self._advance(True)
        return self.complete_inline()

    def complete_inline(self) -> bool:
        """`ready`, just after the steps have run with polling."""
        while self.executor.may_poll():
            if self.done or self.engine.poll_for(self):
                return True
            if not self.engine.run_postponed():
                break
            self.executor.ask_again()
        self.stop_deferring()
        return False

    def stop_deferring(self) -> None:
        """From now on, post each receive, and check whether the call is overdue."""
        self.executor.defers = False
        if self.begun and not self.done:
            self.executor.post_deferred(self)
            self.table.schedule_overdue_check()

    def defers(self, plan: Callable[..., None], arguments: tuple[Any, ...]) -> bool:
        """For a plan that needs the call's id. True means that it runs again once that is final."""
        if self.identity.held:
            self.running = True
            self.next_round = partial(Call._plan_again, plan=plan, arguments=arguments)
            self.inputs_copied = Operation(self.engine, self.name, self.rank, -1, self.tag)
            self._inspect_unexpected()
        return self.identity.held

    def resume(self) -> None:
        """Go on, now that the id of a held call is final."""
        if self.next_round is not None and self.engine.postpone(self._resume_job):
            return  # the plan may encode the program's objects
        self.identity.held = self.executor.defers = False
        plan, copied, ended = self.next_round, self.inputs_copied, self.done
        if plan is not None and copied is not None and not self.begun:
            self.next_round = None
            self.running = False
            plan(self)
            if not copied.done:
                copied.finish(None)
            return
        if self.failure is not None or self.cancelled:
            self._send_failure()
        if self.running:
            self._inspect_unexpected()
        if ended:
            self.table.remove(self)
        if self.begun and self.executor.slices is None:
            self._advance(False)

    def _resume_job(self) -> int:
        self.resume()
        return POSTPONED if self.identity.held else FINISHED_JOB

    def run(
        self,
        kind: int,
        collective: int,
        data: Data,
        root: int,
        op: int,
        nbytes: int,
        unit: int,
        commutative: bool,
    ) -> None:
        """`begin` with the algorithm that `aiompi.collectives.selection` gives.

        ``collective`` is an index into `COLLECTIVES`. A long message is split between ``unit``s.
        """
        if nbytes <= self.table.short_limit:
            data.unit = nbytes
            schedule = self.short_schedule(collective, root, nbytes, commutative, False)
        else:
            data.unit = unit
            key = ScheduleKey(COLLECTIVES[collective], root, nbytes // unit, unit, commutative)
            schedule = self.table.schedules.find(key)
        self.begin(kind, schedule, data, root, op, nbytes)

    def short_schedule(
        self, collective: int, root: int, nbytes: int, commutative: bool, varying: bool
    ) -> Schedule:
        """The schedule for one item of ``nbytes``. ``varying`` items have that as a mean."""
        bits = 0
        while nbytes - 1 >> bits > 0:
            bits += 1
        number = ((root + 1) * 64 + bits) * 64 + collective * 4 + commutative * 2 + varying
        place = number * 40503 >> 7 & RECENT_SCHEDULES - 1
        schedule: Schedule = self.table.recent_schedules[place]
        if schedule.number != number:
            schedule = self.table.short_schedules.get(number) or self.table.schedules.find_short(
                number, COLLECTIVES[collective], root, 1 << int(bits), commutative, varying
            )
            self.table.recent_schedules[place] = schedule
        return schedule

    def begin(
        self, kind: int, schedule: Schedule, data: Data, root: int, op: int, count: int
    ) -> None:
        """Run ``schedule`` over ``data``. The rest is the fingerprint; a ``root`` of -1 is none."""
        if self.checks_only:
            self._prepare(kind, schedule, data, root, op, count)
            return
        self.identity.set_fingerprint(kind, op, schedule.algorithm, root, count, data.element)
        self.executor.load(schedule, data)
        if self.identity.function is not None:
            self._add_function()
        self.running = self.begun = True
        early = self.executor.queues.unexpected.count
        if early or self.context.restricted or self.table.broken is not None:
            self.advancing = True
            self._inspect_unexpected()
            self.advancing = False
        if self.executor.slices is not None:
            self.inputs_copied = Operation(self.engine, self.name, self.rank, -1, self.tag)
        self._advance(self.polls)
        if not self.done:
            if not self.executor.defers:
                self.table.schedule_overdue_check()
            elif self.as_request:
                self.table.post_soon()

    def _prepare(
        self, kind: int, schedule: Schedule, data: Data, root: int, op: int, count: int
    ) -> None:
        function = self.identity.function
        self.prepared = kind, schedule, data, root, op, count, function, self.next_round

    def _add_function(self) -> None:
        """Add the code of the user's operation to the fingerprint."""
        identity = self.identity
        function, identity.function = identity.function, None
        # Jobs may be different programs, each with its own way to write the operation.
        if type(function) is FunctionType and (self.table.one_job or self.table.is_one_job()):
            identity.add_function(function.__code__)

    # Running

    def _advance(self, polls: bool) -> None:
        """Run steps until one must wait. With ``polls``, a wait may poll for a short time."""
        if self.advancing or self.done or (not polls and self._postponed()):
            return
        started, paused = self.engine.started, False
        self.advancing = True
        try:
            paused = self._run_rounds(polls)
        except BaseException as error:  # a user's operation may raise anything
            self.abort(error)
        # Its own messages must not count as another task's operations.
        self.engine.started = started
        self.advancing = False
        if self.failure is not None or self.cancelled:
            self._finish_if_released()
        elif paused:
            self.engine.add_job(self._run_job)
        elif self.executor.stopped:
            self._finish(None)
        elif self.told is not None:
            self._tell_awaited()

    def _run_rounds(self, polls: bool) -> bool:
        """True means that there is more to do, which an engine job must continue."""
        self.executor.data.work = 0
        while not (self.executor.stopped or self.identity.held):
            if self.executor.run(self, polls):
                return True
            if self.executor.stopped or self.executor.waiting:
                break
            if self.next_round is None and self.table.late is None:
                self.executor.end()
            else:
                self._after_round()
        return self.executor.slices is not None

    def _after_round(self) -> None:
        if self.next_round is not None:
            next_round, self.next_round = self.next_round, None
            next_round(self)
        elif self.table.late is not None and self.table.late.errors:
            # No other rank waits for this call any more, so none is told.
            self.failure = self.table.late.take_error()
            self._stop()
        else:
            self.executor.end()

    def _postponed(self) -> bool:
        """True if the steps may call the program's reduction function, and can't do so here."""
        return self.executor.data.calls_user() and self.engine.postpone(self._run_job)

    def _run_job(self) -> int:
        if self.advancing:  # in another thread, or in a caller, which then goes on
            return FINISHED_JOB
        if self._postponed():
            return POSTPONED
        self.advancing = True
        try:
            if self.executor.run_slice() and self.failure is None:
                return WORKED
        except BaseException as error:
            self.executor.slices = None
            self.abort(error)
        finally:
            self.advancing = False
        self._release_inputs()
        self._advance(False)
        return FINISHED_JOB

    def _release_inputs(self) -> None:
        if self.inputs_copied is not None and not self.inputs_copied.done:
            self.inputs_copied.finish(None)

    def take(self, message: IncomingMessage) -> bool:
        """Receive a checked message without a posted receive, if that is possible."""
        if not self.executor.take_message(self, message):
            return False
        self._after_transfer(None)
        return True

    def child_matched(self, child: Operation) -> None:
        assert isinstance(child, Receive)
        self.executor.on_matched(child)

    def child_finished(self, child: Operation) -> None:
        executor = self.executor
        executor.outstanding -= 1
        child.parent = None
        if self.failure is not None or self.cancelled:
            self._finish_if_released()
        elif child.error is not None and not isinstance(child.error, MessageError):
            self.abort(child.error)
        elif child.site is not None:
            assert isinstance(child, Receive)
            self._after_transfer(executor.on_received(child))
        else:
            self._after_transfer(None)

    def _after_transfer(self, error: MPIError | None) -> None:
        if error is not None:
            self.abort(error)
        elif not self.advancing and self.executor.can_go_on():
            if self.engine.polling or not self.executor.data.calls_user():
                self._advance(False)
            else:  # this is the middle of another call, which can't give up the lock
                self.engine.add_job(self._run_job)

    def check_overdue(self) -> bool:
        """The second check finds the call overdue. True means that it needs another check."""
        if not self.found_waiting:
            self.found_waiting = True
            return True
        if self.told is None:
            self.told = set()
            self._tell_awaited()
        return False

    def _tell_awaited(self) -> None:
        """Send the fingerprint of an overdue call to the ranks that it waits for, once each."""
        assert self.told is not None
        awaited = self.executor.awaited() - self.told
        self.told |= awaited
        self.identity.send_fingerprint(sorted(awaited))

    # Checking the other ranks' messages

    def _inspect_unexpected(self) -> None:
        """`inspect` the messages of this call that have arrived already."""
        if self.failure is None and (self.context.restricted or self.table.broken is not None):
            error = self.context.start_error(self) if self.context.restricted else None
            if (error := error or copy.copy(self.table.broken)) is not None:
                self.abort(error)
        if self.identity.held:
            return
        unexpected = self.table.queues.unexpected
        if unexpected.count == 1:
            message = unexpected.find(ANY_SOURCE, self.tag)
            if message is not None:
                assert isinstance(message, IncomingMessage)
                self.inspect(message)
        elif unexpected.count:
            for each in unexpected.with_tag(self.tag):
                if each.waiting:
                    self.inspect(each)

    def inspect(self, message: IncomingMessage) -> bool:
        """Check a message of this call. False means that it has been dropped."""
        if self.failure is None and not self.cancelled:
            if message.flags & FAILED:
                self._on_failure_notice(message)
            elif message.detail & KIND_MASK and not self.identity.agrees(message):
                self.abort(self.identity.mismatch(message))
            elif message.flags & (FINISHED | NOTICE):
                self._on_notice(message)
            else:
                return True
        if message.waiting:
            self.table.queues.unexpected.remove(message)
        message.drop()
        return False

    def _on_notice(self, notice: IncomingMessage) -> None:
        if not notice.flags & FINISHED:
            refusals = int.from_bytes(read_notice(notice))
            if refusals != self.identity.refusals:
                self.abort(self.identity.refusals_mismatch(notice.source, refusals))
        elif notice.source in self.executor.awaited():
            error = MismatchError(
                f"{self.describe()} waits for rank {notice.source}, which made a different call "
                "in its place and has finished it, or has freed the communicator",
                ErrorClass.NOT_SAME,
            )
            self.abort(self.context.rank_map.with_deaths(error))

    def _on_failure_notice(self, notice: IncomingMessage) -> None:
        cause = read_notice(notice)
        # The sender may die before it has told everyone, so we tell the ranks that wait for us.
        partners = sorted(self.executor.partners() - {notice.source})
        self.identity.notify(partners, notice.flags & (FAILED | PEER_FAILED), cause)
        self.failure = error = fingerprint.unpack_cause(self.describe(), cause)
        if notice.flags & PEER_FAILED and isinstance(error, ProcFailedError):
            self.context.rank_map.note_deaths(error.ranks, notice.source)
        self._stop()

    # Ending

    def abort(self, error: BaseException) -> None:
        """Fail this call here and on every other rank."""
        if self.failure is None and not (self.cancelled or self.done):
            # Unwrapped, it would end the coroutine as a return does.
            if isinstance(error, StopIteration):
                cause, error = error, RuntimeError(f"{self.describe()} raised StopIteration")
                error.__cause__ = cause
            self.identity.send_failure(self.name, error)
            self.failure = error
            self._stop()

    def abandon(self, error: BaseException) -> None:
        self.abort(error)

    def release(self) -> None:
        if self.failure is None:
            self._send_failure()
        self._stop()

    def withdraw(self) -> None:
        """MPI lets no collective be cancelled."""

    def _send_failure(self) -> None:
        error = self.failure
        if error is None:
            error = self.context.rank_map.with_deaths(
                MPIError(f"rank {self.rank} cancelled its call")
            )
        self.identity.send_failure(self.name, error)

    def _stop(self) -> None:
        """Run no more steps, and finish once the caller's buffers are free."""
        self.next_round = self.make_result = None
        self.running = True  # so that `inspect` drops whatever still comes
        advancing, self.advancing = self.advancing, True
        self.executor.stop()
        self._inspect_unexpected()
        self.advancing = advancing
        self._finish_if_released()

    def _finish_if_released(self) -> None:
        if not (self.executor.outstanding or self.advancing or self.done):
            if self.executor.data.calls_user() and self.engine.polling:
                self.engine.drop_outside_poll([self.executor.data])
            self.executor.data = NO_DATA
            self.executor.children = None
            self._finish(self.failure)

    def _finish(self, error: BaseException | None) -> None:
        self.table.remove(self)
        if self.inputs_copied is not None:
            self._release_inputs()
        Operation.finish(self, error)

    # The result

    def must_be_observed(self) -> bool:
        return True

    def failed(self) -> bool:
        if self.done:
            self.consume()
        return self.done and self.error is not None

    def consume(self) -> None:
        if not self.consumed:
            self._consume()
        while self.outcome is DECODING:
            wait_for_decoding()

    def _consume(self) -> None:
        self.consumed = True
        data, self.executor.data = self.executor.data, NO_DATA
        if data.has_value or self.make_result is not None:
            self._make_outcome(data)
        if self.error is None and not self.cancelled:
            if objects.references(data) == 1:
                data.recycle()
            if self.outcome is None:
                self._keep()

    def _make_outcome(self, data: Data) -> None:
        convert, self.make_result = self.make_result, None
        outcome, self.outcome = None, DECODING
        try:
            outcome = data.value() if convert is None else convert(data.value())
        except Exception as error:
            self.error = error
        finally:
            self.outcome = outcome

    def _keep(self) -> None:
        """Let the next call use this object, which holds nothing of the program's any more."""
        if self.inputs_copied is None and self.told is None:
            self.site = None
            self.table.spare_call = self

    def value(self) -> Any:
        return self.outcome

    def object_result(self, status: Status | None) -> Any:
        if not self.consumed:
            self._consume()
        unusual = self.cancelled or self.error is not None or self.outcome is DECODING
        if unusual or status is not None:
            self.check(status)
        return self.outcome

    def collect(self) -> Any:
        """As `result`, for the call's only holder."""
        if not self.consumed:
            self._consume()
        if self.cancelled or self.error is not None:
            self.check(None)
        if self.outcome is None:
            return None
        outcome, self.outcome = self.outcome, None
        self._keep()
        return outcome
