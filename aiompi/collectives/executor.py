# cython: boundscheck=False, wraparound=False
"""`Executor`: runs the schedule of one collective call.

A short message needs no `Send` or `Receive`. It is sent at once if it can be. Its receive is
*deferred*: it is not posted, and the executor copies or reduces the payload straight from the frame
in which it arrives. Only a posted receive notices a dead peer or a sender without credit. So the
call has the deferred ones posted before its task yields, and from then on defers none.

An executor does not refer to its call, so a finished call is freed without the garbage collector.
Methods that may start a send or a receive are given the call, to make it the parent.
"""

from collections.abc import Iterator

from aiompi.collectives import fingerprint
from aiompi.collectives.data import NO_DATA, Data
from aiompi.collectives.fingerprint import SHAPE_MASK, SHAPE_SHIFT
from aiompi.collectives.identity import CallIdentity
from aiompi.collectives.schedule import JOIN, NOTHING_TO_DO, RECEIVE, SEND, Schedule, Step
from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.operation import Operation
from aiompi.core.peer import Peer
from aiompi.core.receive import InlineReceiver, Receive, ReceiveQueues
from aiompi.core.send import blank_send
from aiompi.core.wire import COLLECTIVE, EAGER, RawHeader
from aiompi.datatypes.buffers import Buffer, NoncontiguousBuffer
from aiompi.errors import MPIError
from aiompi.leaf.memory import Span

STEPS_PER_RUN = 256
MOST_DEFERRED = 62
"""The bits of ``deferred``."""
UNASKED, ALLOWED, SPENT = range(3)


class Executor(InlineReceiver):
    """One call's position in its schedule, the data that the steps work on, and its messages.

    A *round* is the steps up to a wait. As a receiver it is ``done`` while nothing is deferred.
    """

    context: Context
    queues: ReceiveQueues
    identity: CallIdentity
    data: Data
    schedule: Schedule
    next_step: int
    slices: Iterator[None] | None
    """A long copy or reduction in progress. Each ``next`` does one slice of it."""
    stopped: bool
    waiting: bool
    """True while `run` has stopped at a wait."""
    defers: bool
    budget: int
    """Whether the loop's time budget lets it poll: UNASKED, ALLOWED or SPENT."""
    posting: bool
    """True once a receive of this round has been posted. Later ones must not overtake it."""
    deferred: int
    """A bit for each deferred receive. The lowest is for ``first``, the step at ``first_index``."""
    first: Step
    first_index: int
    reduced: bool
    """True if the reduction that follows this round was done as its operand arrived."""
    peer: Peer
    peer_rank: int
    """Of the last message. The next is often with the same rank."""
    children: list[Operation] | None
    """The sends and the posted receives of this round."""
    outstanding: int
    error: BaseException | None
    """What a deferred receive has raised."""

    def reset(self) -> None:
        """Get ready for a new call."""
        self.deferred = self.outstanding = 0
        self.budget = UNASKED
        self.stopped = self.waiting = self.posting = self.reduced = False
        self.done = True
        self.defers = self.context.engine.tracer is None

    def load(self, schedule: Schedule, data: Data) -> None:
        """Make ``schedule`` the steps that are still to run."""
        if schedule.heavy:
            self.context.engine.expect_heavy_work(self.context.rank, self.context.size)
        self.schedule = schedule
        self.next_step = 0
        self.data = data
        self.slices = data.begin(schedule)
        if self.slices is not None:
            self.run_slice()

    def run(self, call: Operation, polls: bool) -> bool:
        """Run steps until one must wait or none is left. True means a pause for other tasks.

        ``polls`` says that the call's own task is running it, so a wait may poll for a short time.
        """
        count = 0
        self.waiting = False
        if self.slices is not None:
            return True
        steps = self.schedule.steps
        while self.next_step < len(steps) and not self.stopped:
            step = steps[self.next_step]
            count += 1
            if step.action == JOIN:
                if self.deferred:
                    self._take_deferred(call, polls)
                if self.error is not None:
                    raise self.error
                if self.deferred or self.outstanding:
                    self.waiting = not self.stopped
                    return False
                self.next_step += 2 if self.reduced else 1
                self.waiting = self.posting = self.reduced = False
                if self.children is not None:
                    self._drop_children()
                continue
            if count > STEPS_PER_RUN:
                return self._pause(call)
            self.next_step += 1
            if step.action == SEND:
                self._send(call, step)
            elif step.action == RECEIVE:
                self._receive(call, step)
            else:
                self.slices = self.data.local(step)
                if self.slices is not None or self.data.work >= self.context.slice_size:
                    return self._pause(call)
        return False

    def _pause(self, call: Operation) -> bool:
        self.post_deferred(call)
        return True

    def _take_deferred(self, call: Operation, polls: bool) -> None:
        """Take the messages that are here already, and with ``polls`` those that come soon."""
        self.waiting = True
        if self.queues.unexpected.count:
            self._take_unexpected(call)
        if polls and self.deferred and self.may_poll():
            self._turn_to(self.first.peer)
            if not self.queues.poll_for(self, self.context.engine, self.peer.writer):
                self.budget = SPENT

    def _turn_to(self, rank: int) -> None:
        if rank != self.peer_rank:
            self.peer, self.peer_rank = self.context.targets.peer(rank), rank

    def may_poll(self) -> bool:
        """Whether the loop's time budget lets the call's task go on. The engine is asked once."""
        if self.budget == UNASKED:
            self.budget = SPENT if self.context.engine.must_yield() else ALLOWED
        return self.budget == ALLOWED

    def ask_again(self) -> None:
        """Forget the answer of `may_poll`, which was for an earlier await."""
        self.budget = UNASKED

    def _drop_children(self) -> None:
        children, self.children = self.children, None
        while children:
            child: Operation = children.pop()
            child.recycle()

    def can_go_on(self) -> bool:
        """Whether `run` returned to wait for messages, and need not wait any more."""
        return self.waiting and (self.error is not None or not (self.deferred or self.outstanding))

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
        if self.slices is not None:
            self.run_slice()

    def stop(self) -> None:
        """Run no more steps. ``outstanding`` reaches 0 when nothing uses the buffers any more."""
        self.stopped = self.done = True
        self.waiting = False
        self.slices = self.error = None
        self.deferred = 0
        for child in list(self.children or ()):
            if not child.done:
                child.cancel()

    def _add_child(self, call: Operation, child: Operation) -> None:
        child.parent = call
        self.outstanding += 1
        if self.children is None:
            self.children = []
        self.children.append(child)

    # Sending

    def _send(self, call: Operation, step: Step) -> None:
        memory, count = self.data.locate(step), self.identity.count
        if self.identity.refusals:
            self.identity.send_fingerprint([step.peer])
        if self.data.shape and count >> SHAPE_SHIFT == 0:
            count |= (self.data.shape & SHAPE_MASK) << SHAPE_SHIFT
        self._turn_to(step.peer)
        if memory.nbytes != memory.size or not self._send_now(memory, self.data.offset, count):
            self._send_later(call, step, memory, count)

    def _send_now(self, memory: Span, offset: int, count: int) -> bool:
        return self.peer.send_queue.send_eager(
            self.context.id + 1,
            self.identity.id,
            self.context.rank,
            COLLECTIVE | self.context.send_flags,
            self.data.layout,
            self.data.sent_element,
            self.identity.detail,
            count,
            memory,
            offset,
            self.data.nbytes,
        )

    def _send_later(self, call: Operation, step: Step, memory: Buffer, count: int) -> None:
        """Make a `Send`, unless the block has gaps and can leave at once when it is packed."""
        queue, data, flags = self.peer.send_queue, self.data, COLLECTIVE | self.context.send_flags
        packs = type(memory) is NoncontiguousBuffer and queue.can_send_now(data.nbytes, flags)
        if packs and self._send_now(memory.piece(data.offset, data.nbytes), 0, count):
            return
        send = blank_send()
        send.setup(call.engine, call.name, call.rank, step.peer, self.identity.id)
        send.prepare(self.context.id + 1, data.payload(memory), flags)
        send.detail, send.count = self.identity.detail, count
        send.prefers_frames = self.schedule.prefers_frames
        self._add_child(call, send)
        queue.submit(send)

    # Receiving

    def _receive(self, call: Operation, step: Step) -> None:
        if self.defers and not (self.posting or self.queues.backlogs):
            if self.deferred == 0:
                self.first, self.first_index = step, self.next_step - 1
            position = self.next_step - 1 - self.first_index
            if position < MOST_DEFERRED:
                self.deferred |= _bit(position)
                self.done = False
                return
        self._post_all(call, step)

    def _post_all(self, call: Operation, step: Step) -> None:
        self.post_deferred(call)  # which stops the call if one of those ranks is gone
        if not self.stopped:
            self._post(call, step)

    def _deferred_step(self, position: int) -> Step:
        if position == 0:
            return self.first
        step: Step = self.schedule.steps[self.first_index + position]
        return step

    def _deferred_from(self, source: int) -> int:
        """The position of the first deferred receive from ``source``, or -1."""
        if self.deferred and self.first.peer == source:
            return 0
        position = 1
        while self.deferred >> position:
            if self.deferred >> position & 1 and self._deferred_step(position).peer == source:
                return position
            position += 1
        return -1

    def _undefer(self, position: int) -> None:
        self.deferred &= ~_bit(position)
        self.done = self.deferred == 0
        if position == 0 and self.deferred:
            while self.deferred & 1 == 0:
                self.deferred >>= 1
                self.first_index += 1
            self.first = self.schedule.steps[self.first_index]

    def take(self, header: RawHeader, frame: Span, offset: int, nbytes: int) -> bool:
        element = header.w4 >> 32 & 0x7FFFFFFF
        if header.w2 != self.identity.id or header.w0 >> 8 & 255 != COLLECTIVE:
            return False
        if not (self.waiting and self.identity.is_same(header.w5, header.w6, element)):
            return False
        position, layout = self._deferred_from(header.w0 >> 32 & 0x7FFFFFFF), header.w0 >> 4 & 15
        return position >= 0 and self._take(
            position, frame, offset, nbytes, element, layout, header.w6
        )

    def on_message(self, message: IncomingMessage) -> None:
        """`take_message` has seen to the order."""

    def take_message(self, call: Operation, message: IncomingMessage) -> bool:
        """Give a checked message to its deferred receive. After False it is to be matched."""
        position = self._deferred_from(message.source)
        if position < 0:
            return False
        if self.waiting and self._take_message(position, message):
            _consume(message)
            return True
        self.post_deferred(call)
        return False

    def _take_unexpected(self, call: Operation) -> None:
        unexpected = self.queues.unexpected
        for index in range(self.first_index, self.next_step):
            position = index - self.first_index
            if not (0 <= position < MOST_DEFERRED and self.deferred >> position & 1):
                continue
            found = unexpected.find(self._deferred_step(position).peer, self.identity.id)
            if found is not None:
                assert isinstance(found, IncomingMessage)
                message: IncomingMessage = found
                if not self._take_message(position, message):
                    self.post_deferred(call)
                    return
                unexpected.remove(message)
                _consume(message)

    def _take_message(self, position: int, message: IncomingMessage) -> bool:
        if message.kind != EAGER:
            return False
        frame, offset = message.frame, message.frame_offset
        if message.target is not None:
            frame, offset = message.target, 0
        return self._take(
            position, frame, offset, message.size, message.element, message.layout, message.count
        )

    def _take(
        self,
        position: int,
        frame: Span,
        at: int,
        nbytes: int,
        element: int,
        layout: int,
        count: int,
    ) -> bool:
        step = self._deferred_step(position)
        try:
            # The result may be what a send that is not done has yet to read.
            if (
                step.reduction is not None
                and self.outstanding == 0
                and self.data.reduce_from(step, frame, at, nbytes, layout)
            ):
                self.reduced = True
            elif not self.data.take(
                step, frame, at, nbytes, element, layout, self._shape_in(count)
            ):
                return False
        except Exception as error:  # it must not reach the transport
            self.error, self.deferred = error, 0
        self._undefer(position)
        return True

    def _shape_in(self, count: int) -> int:
        return 0 if self.identity.count >> SHAPE_SHIFT else count >> SHAPE_SHIFT

    def post_deferred(self, call: Operation) -> None:
        """Post the deferred receives."""
        while self.deferred:
            step = self.first
            self._undefer(0)
            self._post(call, step)

    def _post(self, call: Operation, step: Step) -> None:
        self.posting = True
        receive = self.queues.new_receive()
        receive.setup(call.engine, call.name, call.rank, step.peer, self.identity.id)
        receive.expect(self._room_for(step), None)
        receive.site = step
        self._add_child(call, receive)
        self.context.post(self.queues, receive)

    def _room_for(self, step: Step) -> Buffer | None:
        # Through a ring that takes one pass. But oversubscribed ranks would take turns at it.
        if step.reduction is not None and not self.context.engine.oversubscribed:
            self._turn_to(step.peer)
            shared = self.peer.routed and self.peer.transport.shares_memory
            if shared and (room := self.data.reducing(step)) is not None:
                self.reduced = True
                return room
        return self.data.incoming(step)

    def on_matched(self, receive: Receive) -> None:
        """Say where the message of a posted receive belongs, now that its layout is known."""
        message, buffer = receive.message, receive.buffer
        assert message is not None
        layout, message.layout = message.layout, 0
        if buffer is not None and buffer.size == message.size:
            place: Buffer | None = self.data.place(
                receive.site, layout, self._shape_in(message.count)
            )
            if place is not None:
                receive.buffer = place

    def on_received(self, receive: Receive) -> MPIError | None:
        """Take the result of a posted receive. Returns its error, if any."""
        message, buffer, problem = receive.message, receive.buffer, None
        assert message is not None
        if buffer is None:
            try:
                self.data.received(receive.site, receive.payload())
            except MPIError as error:
                problem = error
        elif receive.error is not None or buffer.size != message.size:
            problem = fingerprint.pair_mismatch(
                receive.name, message.source, message, receive.rank, buffer
            )
        receive.consume()
        return problem

    # For reports and notices

    def awaited(self) -> set[int]:
        """The ranks from which a message is due, and has not begun to arrive."""
        ranks = {
            child.peer_rank
            for child in self.children or ()
            if isinstance(child, Receive) and child.waiting
        }
        for position in range(MOST_DEFERRED):
            if self.deferred >> position & 1:
                ranks.add(self._deferred_step(position).peer)
        return ranks

    def unfinished(self) -> set[int]:
        """The ranks with which a send or a receive of this round is not done."""
        return self.awaited() | {each.peer_rank for each in self.children or () if not each.done}

    def partners(self) -> set[int]:
        """The ranks with which the call has yet to exchange a message."""
        later = {step.peer for step in self.schedule.steps[self.next_step :] if step.peer >= 0}
        return later | self.unfinished()


def _consume(message: IncomingMessage) -> None:
    message.count_received()
    message.drop()


def _bit(position: int) -> int:
    bit = 1
    return bit << position


def new_executor(identity: CallIdentity, queues: ReceiveQueues) -> Executor:
    """An executor, which needs a `reset`. A constructor would cost several times as much."""
    executor = Executor.__new__(Executor)
    executor.context, executor.queues, executor.identity = identity.context, queues, identity
    executor.data, executor.schedule = NO_DATA, NOTHING_TO_DO
    executor.next_step, executor.peer_rank = 0, -1
    executor.slices = executor.children = executor.error = None
    return executor
