"""Runs the schedule of a collective call, whichever way the call was spelled.

A short message needs no operation. It leaves at once if it can, and while its call polls inline the
receive stays ``unposted``: the call takes the message as it arrives. In every other case, and
before the task yields, the receive is posted as usual.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

from aiompi.collectives import fingerprint
from aiompi.collectives.call_table import CallTable, CollectiveCall
from aiompi.collectives.data import NO_DATA, BufferData, Data
from aiompi.collectives.fingerprint import (
    ALGORITHM_SHIFT,
    KINDS,
    NO_ROOT,
    OP_SHIFT,
    ROOT_SHIFT,
    SHAPE_MASK,
    SHAPE_SHIFT,
)
from aiompi.collectives.schedule import JOIN, RECEIVE, SEND, Schedule, Step
from aiompi.collectives.schedule_cache import ScheduleCache, ScheduleKey
from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, WORKED
from aiompi.core.rank import Rank
from aiompi.core.receive import Receive
from aiompi.core.send import Send
from aiompi.core.wire import COLLECTIVE, EAGER
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.errors import MessageError, MPIError
from aiompi.leaf.memory import Span

STEPS_PER_ADVANCE = 256
NO_STEPS: list[Step] = []


class Executor(CallTable):
    """The collective calls of one context, with the schedule that each kind ran last."""

    def __init__(self, context: Context) -> None:
        CallTable.__init__(self, context)
        self.schedules = ScheduleCache(context)
        self.recent: list[Schedule | None] = [None] * len(KINDS)
        self.spare: Call | None = None
        self.spare_data: BufferData | None = None
        self.inline_call: Call | None = None
        self.one_job: bool | None = None

    def is_one_job(self) -> bool:
        """Whether all members belong to one job."""
        if self.one_job is None:
            self.one_job = len({process >> 32 for process in self.context.rank_map.members}) == 1
        return self.one_job

    def admit(self, message: IncomingMessage) -> bool:
        if not CallTable.admit(self, message):
            return False
        call = self.inline_call
        return call is None or call.tag != message.tag or not call.take(message)

    def new_call(self, name: str, tag: Any, as_request: bool) -> "Call":
        """The next call of ``tag``, numbered and not yet begun."""
        call, self.spare = self.spare, None
        if call is None:
            call = Call.__new__(Call)
            call.executor = self
            call.children = []
            call.landing = None
        call.enrol(self, name, tag)
        call.reset(as_request)
        return call

    def new_data(self, source: Buffer, target: Buffer, unit: int) -> BufferData:
        """The data of a call from ``source`` to ``target``."""
        data, self.spare_data = self.spare_data, None
        if data is None:
            data = BufferData.__new__(BufferData)
            data.scratch = NOTHING
        data.setup(source, target, unit, self.context.slice_size)
        return data


class Call(CollectiveCall):
    """One collective call. ``children`` are its sends and receives since the last wait."""

    executor: Executor
    children: list[Operation]
    landing: Buffer | None
    """Where the ``unposted`` step receives."""

    def reset(self, as_request: bool) -> None:
        """Have nothing to run yet."""
        self.as_request = as_request
        self.data = NO_DATA
        self.steps = NO_STEPS
        self.next_step = 0
        self.outstanding = 0
        self.unposted: Step | None = None
        self.slices: Iterator[None] | None = None
        self.begun = self.advancing = self.ending = self.consumed = self.had_job = False
        self.streams = False
        self.prepared: Operation | None = None
        """Done when the inputs have been copied, if that takes more than a slice."""
        self.sequel: Callable[[], None] | None = None
        """Called when the steps run out; it may `load` more."""
        self.conclusion: Callable[[Any], Any] | None = None
        """Turns the data's value into the call's."""
        self.outcome: Any = None
        self.function: Any = None
        """The user's operation, if it is a reduction with one."""

    def awaited(self) -> set[int]:
        receives = [child for child in self.children if isinstance(child, Receive)]
        posted = {receive.peer_rank for receive in receives if receive.waiting}
        return posted if self.unposted is None else posted | {self.unposted.peer}

    def partners(self) -> set[int]:
        later = {step.peer for step in self.steps[self.next_step :] if step.peer >= 0}
        return (
            later | self.awaited() | {child.peer_rank for child in self.children if not child.done}
        )

    def describe_wait(self) -> str:
        if self.held:
            return f"{self.describe()}, waiting for all ranks to agree on which tags are in use"
        awaited = sorted({child.peer_rank for child in self.children if not child.done})
        return f"{self.describe()}, waiting for rank {', '.join(map(str, awaited))}"

    def plan(self, plan: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """Check the arguments and `begin`, or fail on every rank."""
        try:
            # Spelled out, the commonest calls need no second tuple.
            if len(arguments) == 0:
                plan(self)
            elif len(arguments) == 3:
                plan(self, arguments[0], arguments[1], arguments[2])
            else:
                plan(self, *arguments)
        except BaseException as error:
            self.abort(error)

    def defers(self, plan: Callable[..., None], arguments: tuple[Any, ...]) -> bool:
        """For a plan that needs the call's id. True means that it runs again once that is final."""
        if self.held:
            self.running = True
            self.sequel = partial(self.plan, plan, arguments)
            self.prepared = Operation(self.engine, self.name, self.rank, -1, self.tag)
            self.inspect_waiting()
        return self.held

    def resume(self) -> None:
        plan, prepared = self.sequel, self.prepared
        if plan is not None and prepared is not None and not self.begun:
            self.sequel = None
            self.running = self.held = False
            plan()
            if not prepared.done:
                prepared.finish(None)
        else:
            CollectiveCall.resume(self)
            if self.begun and self.slices is None:
                self.advance()

    def run_inline(self, plan: Callable[..., None], arguments: tuple[Any, ...]) -> bool:
        """`plan`, then `ready`."""
        executor = self.executor
        if self.engine.tracer is None:
            executor.inline_call = self
        try:
            self.plan(plan, arguments)
            return self.engine.finish_inline(self)
        finally:
            executor.inline_call = None
            if self.unposted is not None:
                self._post()

    def run(
        self,
        kind: int,
        collective: str,
        data: Data,
        root: int,
        op: int,
        length: int,
        unit: int,
        commutative: bool,
    ) -> None:
        """`begin` with the table's choice for ``length`` items of ``unit`` bytes, or 0 if any."""
        schedule = self.executor.recent[kind]
        if (
            schedule is None
            or schedule.length != length
            or schedule.root != root
            or schedule.unit != unit
            or schedule.commutative != commutative
        ):
            order = ScheduleKey(collective, root, length, unit, commutative, (), unit == 0)
            schedule = self.executor.recent[kind] = self.executor.schedules.find(order)
            schedule.length, schedule.root = length, root
            schedule.unit, schedule.commutative = unit, commutative
        self.begin(kind, schedule, data, root, op, length * unit)

    def begin(
        self, kind: int, schedule: Schedule, data: Data, root: int, op: int, count: int
    ) -> None:
        """Run ``schedule`` over ``data``. The rest is the fingerprint; a ``root`` of -1 is none."""
        place = root & NO_ROOT
        self.detail |= (
            kind | op << OP_SHIFT | schedule.algorithm << ALGORITHM_SHIFT | place << ROOT_SHIFT
        )
        if self.function is not None:
            self._add_function()
        self.count = count
        self.element = data.element
        self.load(schedule, data)
        self.running = self.begun = self.advancing = True
        self.inspect_waiting()
        self.advancing = False
        if self.slices is not None:
            self.prepared = Operation(self.engine, self.name, self.rank, -1, self.tag)
        self.advance()
        if not self.done and not self.ledger.watching:
            self.ledger.watch()

    def _add_function(self) -> None:
        function, self.function = self.function, None
        # Jobs may be different programs, each with its own way to write the operation.
        if type(function) is FunctionType and self.executor.is_one_job():
            self.detail = fingerprint.with_function(
                self.detail, function.__code__, self.context.size
            )

    def load(self, schedule: Schedule, data: Data) -> None:
        """Make ``schedule`` the steps that are still to run."""
        self.steps = schedule.steps
        self.streams = schedule.streams
        if schedule.spreads and (move := Rank.of(self.context).move_to_core):
            move(self.rank, self.context.size)
        self.next_step = 0
        self.data = data
        self.slices = data.begin(schedule)

    def child_matched(self, child: Operation) -> None:
        assert isinstance(child, Receive)
        receive: Receive = child
        assert receive.message is not None
        receive.buffer = self._place(receive.site, receive.buffer, receive.message)

    def _place(self, step: Step, buffer: Buffer | None, message: IncomingMessage) -> Buffer | None:
        """Where ``message`` belongs, now that its layout is known."""
        layout, message.layout = message.layout, 0
        if buffer is None or buffer.size != message.size:
            return buffer
        shape = 0 if self.count >> SHAPE_SHIFT else message.count >> SHAPE_SHIFT
        return self.data.place(step, buffer, layout, shape)

    def advance(self) -> None:
        """Run steps until one must wait."""
        if self.advancing or self.done:
            return
        self.advancing = True
        started = self.engine.started
        try:
            more = self._run_steps()
        except BaseException as error:  # a user's operation may raise anything
            more = False
            self.abort(error)
        self.engine.started = started  # its own messages don't tell of another task
        self.advancing = False
        if self.failure is not None or self.cancelled:
            self._finish_if_released()
        elif more:
            self.had_job = True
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
            except BaseException as error:
                self.abort(error)
            self.slices = None
        if self.prepared is not None and not self.prepared.done:
            self.prepared.finish(None)
        self.advance()
        return FINISHED_JOB

    def _run_steps(self) -> bool:
        """True means that a job must go on, now that this has had its share of time."""
        data = self.data
        data.work = 0
        for _ in range(STEPS_PER_ADVANCE):
            if self.failure is not None or self.cancelled or self.ending:
                return self.slices is not None
            if self.slices is not None or data.work >= self.context.slice_size:
                return True
            if self.held:
                return False
            step = self.steps[self.next_step] if self.next_step < len(self.steps) else None
            if step is None or step.action == JOIN:
                if self.outstanding:
                    return False
                if self.children:
                    self._dismiss_children()
            self.next_step += 1
            if step is None:
                self._end()
                data = self.data
            elif step.action == SEND:
                self._send(step)
            elif step.action == RECEIVE:
                self._receive(step)
            elif step.action != JOIN:
                self.slices = data.local(step)
        return True

    def _end(self) -> None:
        if self.sequel is not None:
            sequel, self.sequel = self.sequel, None
            sequel()
        elif self.ledger.strays is not None and self.ledger.strays.calls:
            # No other rank waits for this call any more, so none is told.
            self.failure = self.ledger.strays.take_error()
            self.wind_up()
        else:
            self.ending = True
            self.slices = self.data.end()

    def _dismiss_children(self) -> None:
        while self.children:
            child = self.children.pop()
            if isinstance(child, Receive):
                receive: Receive = child
                receive.recycle()

    def _send(self, step: Step) -> None:
        context, data = self.context, self.data
        payload = data.outgoing(step)
        if data.layout:
            payload.layout = data.layout
        if self.refusals:
            self.tell([step.peer])
        queue = context.targets.peer(step.peer).send_queue
        flags, count = COLLECTIVE | context.send_flags, self.count
        if data.shape and count >> SHAPE_SHIFT == 0:
            count |= (data.shape & SHAPE_MASK) << SHAPE_SHIFT
        if queue.send_now(context.id + 1, self.tag, self.rank, flags, payload, self.detail, count):
            return
        send = Send.__new__(Send)
        send.setup(self.engine, self.name, self.rank, step.peer, self.tag)
        send.prepare(context.id + 1, payload, flags)
        send.detail, send.count = self.detail, count
        send.prefers_frames = self.streams
        send.parent = self
        self.outstanding += 1
        queue.submit(send)
        if not send.done:
            self.children.append(send)

    def _receive(self, step: Step) -> None:
        if self.unposted is not None:
            self._post()
            if self.failure is not None:  # its source was gone, and the call has been wound up
                return
        self.landing = self.data.incoming(step)
        self.unposted = step
        self.outstanding += 1
        alone = self.outstanding == 1 and self.ledger.queues.unexpected.count == 0
        if not (alone and self.executor.inline_call is self):
            self._post()

    def _post(self) -> None:
        step, queues = self.unposted, self.ledger.queues
        assert step is not None
        receive = queues.new_receive()
        receive.setup(self.engine, self.name, self.rank, step.peer, self.tag)
        receive.expect(self.landing, None)
        receive.site = step
        receive.parent = self
        self.unposted = self.landing = None
        self.children.append(receive)
        self.context.post(queues, receive)

    def take(self, message: IncomingMessage) -> bool:
        """Receive a message that agrees with the call, if it is the ``unposted`` one and whole."""
        step, buffer = self.unposted, self.landing
        if step is None or step.peer != message.source:
            return False
        fits = buffer is None or (
            buffer.size == message.size and buffer.element == message.element and not buffer.layout
        )
        if message.kind != EAGER or not fits:
            self._post()
            return False
        self.unposted = self.landing = None
        self.outstanding -= 1
        message.pull(self._place(step, buffer, message))
        message.refund()
        message.count_received()
        payload, message.target = message.target, None
        message.inbound.spare_message = message
        if buffer is None:
            assert payload is not None
            self._take_whole(step, payload)
        self._go_on()
        return True

    def child_finished(self, child: Operation) -> None:
        self.outstanding -= 1
        child.parent = None
        if self.failure is not None or self.cancelled:
            self._finish_if_released()
            return
        if child.error is not None and not isinstance(child.error, MessageError):
            self.abort(child.error)
            return
        if child.site is not None:
            assert isinstance(child, Receive)
            self._on_received(child)
        self._go_on()

    def _go_on(self) -> None:
        if not (self.advancing or self.outstanding) and self.slices is None and self._is_joining():
            self.advance()

    def _is_joining(self) -> bool:
        if self.next_step >= len(self.steps):
            return True
        step = self.steps[self.next_step]
        return step.action == JOIN

    def _on_received(self, receive: Receive) -> None:
        message, buffer = receive.message, receive.buffer
        assert message is not None
        if buffer is None:
            self._take_whole(receive.site, receive.payload())
        elif receive.error is not None or buffer.size != message.size:
            self.abort(
                fingerprint.pair_mismatch(self.name, message.source, message, self.rank, buffer)
            )
        receive.consume()

    def _take_whole(self, step: Step, payload: Span) -> None:
        try:
            self.data.received(step, payload)
        except MPIError as error:
            self.abort(error)

    def wind_up(self) -> None:
        self.slices = self.sequel = self.conclusion = None
        self.running = True  # so that `inspect` drops whatever still comes
        advancing, self.advancing = self.advancing, True
        if self.unposted is not None:
            self.unposted = self.landing = None
            self.outstanding -= 1
        for child in list(self.children):
            if not child.done:
                child.cancel()
        self.inspect_waiting()
        self.advancing = advancing
        self._finish_if_released()

    def _finish_if_released(self) -> None:
        if not (self.outstanding or self.advancing or self.done):
            self.data = NO_DATA
            self.children.clear()
            self._finish(self.failure)

    def _finish(self, error: BaseException | None) -> None:
        self.retire()
        if self.prepared is not None and not self.prepared.done:
            self.prepared.finish(None)
        self.finish(error)

    def failed(self) -> bool:
        if self.done:
            self.consume()
        return self.done and self.error is not None

    def consume(self) -> None:
        if not self.consumed:
            self.consumed = True
            data, self.data = self.data, NO_DATA
            if data.has_value or self.conclusion is not None:
                self._conclude(data)
            elif type(data) is BufferData:  # a call that failed has none by now
                used: BufferData = data
                used.let_go()
                self.executor.spare_data = used

    def _conclude(self, data: Data) -> None:
        conclusion, self.conclusion = self.conclusion, None
        try:
            self.outcome = data.value() if conclusion is None else conclusion(data.value())
        except Exception as error:
            self.error = error

    def value(self) -> Any:
        return self.outcome

    def collect(self) -> Any:
        """As `result`, for the call's only holder. After this it may be used again."""
        self.check(None)
        outcome, self.outcome = self.outcome, None
        if not self.had_job:
            self.executor.spare = self
        return outcome
