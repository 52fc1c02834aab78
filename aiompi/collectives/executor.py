# cython: wraparound=False
"""Runs the schedule of one collective call: `Executor` takes the steps, `Transfers` the messages.

A short message needs no `Send` or `Receive`. It is sent at once if it can be. While the call polls
inline, its one receive is *deferred*: it is not posted, and the call takes the message as it
arrives. In every other case, and before the task yields, the receive is posted as usual.

Neither class refers to its call, so a finished call is freed without the garbage collector. Methods
that start a send or a receive are given the call, to make it the parent.
"""

from collections.abc import Iterator

from aiompi.collectives import fingerprint
from aiompi.collectives.data import NO_DATA, Data
from aiompi.collectives.fingerprint import SHAPE_MASK, SHAPE_SHIFT
from aiompi.collectives.identity import CallIdentity
from aiompi.collectives.schedule import JOIN, RECEIVE, SEND, Schedule, Step
from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.operation import Operation
from aiompi.core.receive import Receive, ReceiveQueues
from aiompi.core.send import Send
from aiompi.core.wire import COLLECTIVE, EAGER
from aiompi.datatypes.buffers import Buffer
from aiompi.errors import MPIError
from aiompi.leaf.memory import Span

STEPS_PER_RUN = 256
NO_STEPS: list[Step] = []


class Transfers:
    """The sends and receives of one call. ``children`` are those since its last wait."""

    context: Context
    queues: ReceiveQueues
    identity: CallIdentity
    children: list[Operation]
    deferred: Step | None
    deferred_buffer: Buffer | None
    outstanding: int
    found_waiting: bool
    """Whether the last check for overdue calls found this one waiting."""
    told: set[int] | None
    """Once the call is overdue, the ranks that have been sent its fingerprint."""

    def send(self, call: Operation, step: Step, data: Data, prefers_frames: bool) -> None:
        """Start a send step."""
        context, identity = self.context, self.identity
        payload = data.outgoing(step)
        if data.layout:
            payload.layout = data.layout
        if identity.refusals:
            identity.send_fingerprint([step.peer])
        queue = context.targets.peer(step.peer).send_queue
        flags, detail, count = COLLECTIVE | context.send_flags, identity.detail, identity.count
        if data.shape and count >> SHAPE_SHIFT == 0:
            count |= (data.shape & SHAPE_MASK) << SHAPE_SHIFT
        if queue.send_now(context.id + 1, identity.id, call.rank, flags, payload, detail, count):
            return
        send = Send.__new__(Send)
        send.setup(call.engine, call.name, call.rank, step.peer, identity.id)
        send.prepare(context.id + 1, payload, flags)
        send.detail, send.count = detail, count
        send.prefers_frames = prefers_frames
        send.parent = call
        self.outstanding += 1
        queue.submit(send)
        if not send.done:
            self.children.append(send)

    def receive(self, call: Operation, step: Step, data: Data, polling: bool) -> None:
        """Start a receive step. No other receive may be deferred."""
        self.deferred_buffer = data.incoming(step)
        self.deferred = step
        self.outstanding += 1
        if not (polling and self.outstanding == 1 and self.queues.unexpected.count == 0):
            self.post_deferred(call)

    def post_deferred(self, call: Operation) -> None:
        """Post the deferred receive."""
        step = self.deferred
        assert step is not None
        receive = self.queues.new_receive()
        receive.setup(call.engine, call.name, call.rank, step.peer, self.identity.id)
        receive.expect(self.deferred_buffer, None)
        receive.site = step
        receive.parent = call
        self.deferred = self.deferred_buffer = None
        self.children.append(receive)
        self.context.post(self.queues, receive)

    def can_take(self, call: Operation, message: IncomingMessage) -> bool:
        """Whether `take` can receive ``message``. If it needs a posted receive, this posts it."""
        step, buffer = self.deferred, self.deferred_buffer
        if step is None or step.peer != message.source:
            return False
        fits = buffer is None or (
            buffer.size == message.size and buffer.element == message.element and not buffer.layout
        )
        if message.kind == EAGER and fits:
            return True
        self.post_deferred(call)
        return False

    def take(self, message: IncomingMessage, data: Data) -> MPIError | None:
        """Complete the deferred receive from an eager message. Returns its error, if any."""
        step, buffer = self.deferred, self.deferred_buffer
        assert step is not None
        self.deferred = self.deferred_buffer = None
        self.outstanding -= 1
        message.pull(self.place(step, buffer, message, data))
        message.refund()
        message.count_received()
        payload, message.target = message.target, None
        message.inbound.spare_message = message
        if buffer is not None:
            return None
        assert payload is not None
        return _store(step, payload, data)

    def place(
        self, step: Step, buffer: Buffer | None, message: IncomingMessage, data: Data
    ) -> Buffer | None:
        """Where ``message`` belongs, now that its layout is known."""
        layout, message.layout = message.layout, 0
        if buffer is None or buffer.size != message.size:
            return buffer
        shape = 0 if self.identity.count >> SHAPE_SHIFT else message.count >> SHAPE_SHIFT
        return data.place(step, buffer, layout, shape)

    def on_received(self, receive: Receive, data: Data) -> MPIError | None:
        """Take the result of a posted receive. Returns its error, if any."""
        message, buffer, error = receive.message, receive.buffer, None
        assert message is not None
        if buffer is None:
            error = _store(receive.site, receive.payload(), data)
        elif receive.error is not None or buffer.size != message.size:
            error = fingerprint.pair_mismatch(
                receive.name, message.source, message, receive.rank, buffer
            )
        receive.consume()
        return error

    def recycle(self) -> None:
        """Forget the children, which are all done."""
        while self.children:
            child = self.children.pop()
            if isinstance(child, Receive):
                receive: Receive = child
                receive.recycle()

    def cancel(self) -> None:
        """Cancel all of them. ``outstanding`` reaches 0 when none uses its buffer any more."""
        if self.deferred is not None:
            self.deferred = self.deferred_buffer = None
            self.outstanding -= 1
        for child in list(self.children):
            if not child.done:
                child.cancel()

    def awaited(self) -> set[int]:
        """The ranks from which a message is due, and has not begun to arrive."""
        receives = [child for child in self.children if isinstance(child, Receive)]
        posted = {receive.peer_rank for receive in receives if receive.waiting}
        return posted if self.deferred is None else posted | {self.deferred.peer}

    def unfinished(self) -> set[int]:
        """The ranks with which a posted send or receive is not done."""
        return {child.peer_rank for child in self.children if not child.done}

    def check_overdue(self) -> bool:
        """The second check finds the call overdue. True means that it needs another check."""
        if not self.found_waiting:
            self.found_waiting = True
            return True
        if self.told is None:
            self.told = set()
            self.tell_awaited()
        return False

    def tell_awaited(self) -> None:
        """Send the fingerprint of an overdue call to the ranks that it waits for, once each."""
        assert self.told is not None
        awaited = self.awaited() - self.told
        self.told |= awaited
        self.identity.send_fingerprint(sorted(awaited))


def _store(step: Step, payload: Span, data: Data) -> MPIError | None:
    try:
        data.received(step, payload)
    except MPIError as error:
        return error
    return None


class Executor:
    """One call's position in its schedule, and the data that the steps work on."""

    transfers: Transfers
    slices: Iterator[None] | None
    """A long copy or reduction in progress. Each ``next`` does one slice of it."""

    def reset(self) -> None:
        """Get ready for a new call."""
        self.transfers.found_waiting, self.transfers.told = False, None
        self.data = NO_DATA
        self.steps = NO_STEPS
        self.next_step = 0
        self.prefers_frames = self.stopped = False

    def load(self, schedule: Schedule, data: Data) -> None:
        """Make ``schedule`` the steps that are still to run."""
        if schedule.heavy:
            context = self.transfers.context
            context.engine.expect_heavy_work(context.rank, context.size)
        self.steps = schedule.steps
        self.prefers_frames = schedule.prefers_frames
        self.next_step = 0
        self.data = data
        self.slices = data.begin(schedule)

    def run(self, call: Operation, polling: bool) -> bool:
        """Run steps until one must wait or none is left. True means a pause for other tasks."""
        data, transfers = self.data, self.transfers
        for _ in range(STEPS_PER_RUN):
            if self.slices is not None:
                return True
            if self.stopped:
                return False
            if data.work >= transfers.context.slice_size:
                return True
            step = self.steps[self.next_step] if self.next_step < len(self.steps) else None
            if step is None or step.action == JOIN:
                if transfers.outstanding:
                    return False
                if transfers.children:
                    transfers.recycle()
                if step is None:
                    return False
            self.next_step += 1
            if step.action == SEND:
                transfers.send(call, step, data, self.prefers_frames)
            elif step.action == RECEIVE:
                if transfers.deferred is not None:
                    transfers.post_deferred(call)  # which stops the call if that rank is gone
                if not self.stopped:
                    transfers.receive(call, step, data, polling)
            elif step.action != JOIN:
                self.slices = data.local(step)
        return True

    def wait_is_over(self) -> bool:
        """Whether `run` returned to wait for transfers, and these are all done now."""
        if self.transfers.outstanding or self.slices is not None:
            return False
        if self.next_step >= len(self.steps):
            return True
        step = self.steps[self.next_step]
        return step.action == JOIN

    def run_slice(self) -> bool:
        """Do one of the ``slices``. False means that none was left."""
        if self.slices is not None and next(self.slices, False) is None:
            return True
        self.slices = None
        return False

    def end(self) -> None:
        """Begin to deliver the result, after the last step."""
        self.stopped = True
        self.slices = self.data.end()

    def stop(self) -> None:
        """Run no more steps, and cancel the transfers."""
        self.stopped = True
        self.slices = None
        self.transfers.cancel()

    def partners(self) -> set[int]:
        """The ranks with which the call has yet to exchange a message."""
        later = {step.peer for step in self.steps[self.next_step :] if step.peer >= 0}
        return later | self.transfers.awaited() | self.transfers.unfinished()


def new_executor(identity: CallIdentity, queues: ReceiveQueues) -> Executor:
    """An executor, which needs a `reset`. Constructors would cost several times as much."""
    transfers = Transfers.__new__(Transfers)
    transfers.context, transfers.queues, transfers.identity = identity.context, queues, identity
    transfers.children, transfers.outstanding = [], 0
    transfers.deferred = transfers.deferred_buffer = None
    executor = Executor.__new__(Executor)
    executor.transfers, executor.slices = transfers, None
    return executor
