"""Receives, and `ReceiveQueues`: the posted and unexpected queues of one context.

A receive keeps its message until someone has taken its result. Cancelling it before that puts the
message back at the place where it had arrived.

An eager message that simply fits a waiting receive is copied straight from its frame, and gets no
`IncomingMessage`: see `ReceiveQueues.offer`. A task that polls for its message can't be cancelled
meanwhile, so its receive needs no operation either, only an `InlineReceiver`.
"""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from aiompi._util.free_list import FreeList
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from aiompi.core.credits import MESSAGE_OVERHEAD
from aiompi.core.matching import Entry, MatchQueue, matches
from aiompi.core.message import Inbound, IncomingMessage, Receiver, new_message, private_span
from aiompi.core.operation import DECODING, Operation, wait_for_decoding
from aiompi.core.progress import FINISHED_JOB, WORKED, Completable, ProgressEngine
from aiompi.core.status import Status
from aiompi.core.wire import EAGER, FIN, NOT_NEEDED, NOTICE, SYNCHRONOUS, FrameWriter, RawHeader
from aiompi.datatypes.arrays import arranged, begins_with
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.decoder import recycle_buffer
from aiompi.datatypes.device import ON_DEVICE
from aiompi.datatypes.elements import OBJECT, UNCHECKED, compatible, element_name
from aiompi.errors import (
    ErrorClass,
    MessageError,
    MismatchError,
    MPIError,
    PeerLeftError,
    TruncateError,
)
from aiompi.leaf import objects
from aiompi.leaf.memory import Span
from aiompi.serialization.codec import Codec
from aiompi.serialization.framing import PartCollector, split_in_slices

FREE_RECEIVES = FreeList()
RING_LOOKS = 8192
"""A wait for one peer begins with this many looks at its ring alone: a few microseconds."""
FRAMES_PER_READ = 64


class MessageHandler:
    """Sees each message of a context before it is matched."""

    def admit(self, message: IncomingMessage) -> bool:
        """Return True to have the message matched, and False if it has been handled here."""
        return True

    def pending(self) -> list[Any]:
        """The operations that it runs."""
        return []

    def calls_made(self) -> list[tuple[int, int]]:
        """For each tag of collectives: its key, and how many calls this rank has made."""
        return []

    def is_idle(self) -> bool:
        """Whether it has no operation, started or not."""
        return True

    def is_moving(self) -> bool:
        """True during a transfer without frames, which a checkpoint has to wait for."""
        return False


class MessagesAtSender(Protocol):
    """Messages that wait at their sender for credit: `aiompi.core.backlog.RemoteBacklog`."""

    def serve(self, tag: int) -> None:
        """Find a message for the receives and probes that wait for ``tag``."""

    def peek(self, tag: int) -> IncomingMessage | None:
        """The message that a new receive for ``tag`` would get, if it is here."""

    def add_unmatched(self, message: IncomingMessage) -> None:
        """Take back a message that came out of order."""

    def take_unmatched(self, chosen: Callable[[IncomingMessage], bool]) -> list[IncomingMessage]:
        """Remove the ``chosen`` messages that came out of order and wait for a receive."""

    def may_supply(self, tag: int) -> bool:
        """True if a sender that is leaving may still have a message for ``tag``."""

    def discard(self) -> None:
        """Have every message come, to be dropped."""


class InlineReceiver(Completable):
    """Takes the eager messages of a context from their frames: see `ReceiveQueues.poll_for`."""

    def take(self, header: RawHeader, frame: Span, offset: int, nbytes: int) -> bool:
        """Consume a message that matches no posted receive, or return False to leave it."""
        return False

    def claim(self, queues: "ReceiveQueues", inbound: Inbound, frame: Span, offset: int) -> bool:
        """After `take` has left a message: keep it for a later receive, or return False."""
        return False

    def on_message(self, message: IncomingMessage) -> None:
        """A message was queued as unexpected, or handled. No later one may overtake it."""
        self.done = True


class InlineReceive(InlineReceiver):
    """A blocking receive or probe, while its task polls. It is done once a message matches.

    It takes the message if that simply fits: into ``buffer``, or for an object into ``payload``.
    Any other message is left for a `Receive`: in the unexpected queue, or still in its ring.
    A matched probe ``claims`` the message instead, which is then its ``message``.
    """

    def __init__(self) -> None:
        self.buffer: Buffer | None = None
        self.payload: Span | None = None
        self.message: IncomingMessage | None = None
        self.as_object = self.is_pickle = self.claims = self.received = self.done = False
        self.source = self.tag = self.size = 0
        """What it matches. Once it has seen a frame or has ``received``, they describe that."""

    def take(self, header: RawHeader, frame: Span, offset: int, nbytes: int) -> bool:
        source, tag = header.w0 >> 32 & 0x7FFFFFFF, header.w2
        if self.source not in (source, ANY_SOURCE) or self.tag not in (tag, ANY_TAG):
            return False
        self.source, self.tag, self.size = source, tag, nbytes
        self.done = True
        if not self._fits(header.w4 >> 32 & 0x7FFFFFFF, header.w0 >> 4 & 15, nbytes):
            return False
        if self.buffer is None:
            self.payload = private_span(nbytes)
            self.payload.write(0, frame, offset, nbytes)
        else:
            self.buffer.write(0, frame, offset, nbytes)
        self.received = True
        return True

    def claim(self, queues: "ReceiveQueues", inbound: Inbound, frame: Span, offset: int) -> bool:
        if not (self.claims and self.done):
            return False
        message = new_message()
        message.decode(inbound.header)
        message.arrive(inbound, frame, offset)
        message.order = queues.next_order()
        message.pull(None)
        self.message = message
        return True

    def _fits(self, element: int, layout: int, size: int) -> bool:
        if self.buffer is None:
            self.is_pickle = element == UNCHECKED
            return self.as_object and (element == OBJECT or self.is_pickle)
        return fits(self.buffer, element, layout, size)

    def on_message(self, message: IncomingMessage) -> None:
        if matches(message, self.source, self.tag):
            self.done = True

    def take_message(self, queues: "ReceiveQueues", message: IncomingMessage) -> None:
        """As `take`, for a message that is unexpected, or that a matched probe has claimed."""
        if message.kind != EAGER or not self._fits(message.element, message.layout, message.size):
            return
        assert message.target is not None
        if self.buffer is None:
            self.payload = message.target
        else:
            self.buffer.write(0, message.target, 0, message.size)
        self.source, self.tag, self.size = message.source, message.tag, message.size
        self.received = True
        if message.waiting:
            queues.unexpected.remove(message)
        if message.flags:
            message.answer(NOT_NEEDED)
        message.refund()
        message.count_received()

    def fill(self, status: Status) -> None:
        """Describe the message that it has received."""
        status.source, status.tag, status.count = self.source, self.tag, self.size
        status.error, status.cancelled = 0, False


class ReceiveQueues:
    """The receives, probes and messages of one context that have not been matched yet."""

    def setup(self, context: int) -> None:
        """This takes the place of ``__init__``."""
        self.posted, self.probes = _match_queue(True), _match_queue(True)
        self.unexpected = _match_queue(False)
        self.context = context
        self.last_order = 0
        self.handler: MessageHandler | None = None
        self.polling: InlineReceiver | None = None
        """Set during `poll_for`."""
        self.backlogs: dict[int, MessagesAtSender] = {}
        """By source."""

    def new_receive(self) -> "Receive":
        """A receive on which the caller calls ``setup`` and ``expect``."""
        receive: Receive | None = FREE_RECEIVES.take()
        return Receive.__new__(Receive) if receive is None else receive

    def poll_for(
        self, receiver: InlineReceiver, engine: ProgressEngine, sender: FrameWriter | None
    ) -> bool:
        """Offer ``receiver`` the eager frames that arrive in a short time. True if it is done.

        The caller has asked ``must_yield``, and has looked among the unexpected messages.
        ``sender`` belongs to the peer that the next message is expected from, if that is known.
        """
        self.polling = receiver
        try:
            if sender is not None and self.read_ring(sender.inbound, receiver, True):
                return True
            return engine.poll_for(receiver)
        finally:
            self.polling = None

    def look_in_ring(self, receiver: InlineReceiver, inbound: Inbound) -> bool:
        """As `poll_for`, but only for the frames of one peer that have arrived already."""
        self.polling = receiver
        try:
            return self.read_ring(inbound, receiver, False)
        finally:
            self.polling = None

    def read_ring(self, inbound: Inbound, wanted: Completable, waits: bool) -> bool:
        """`offer` the next frames of one peer, without a poll. True if ``wanted`` is done then."""
        vc, engine, header = inbound.writer.link.vc, inbound.writer.engine, inbound.header
        if vc is None or engine.polling or engine.spin == 0 or not engine.inline_pays:
            return False
        transport = inbound.writer.transport
        looks = RING_LOOKS if waits and not (engine.oversubscribed or engine.jobs) else 1
        engine.polling = True
        try:
            for _ in range(FRAMES_PER_READ):
                nbytes = transport.peek(vc, header, looks)
                if nbytes < 0 or header.w0 & 15 != EAGER or header.w1 != self.context:
                    break
                assert vc.payload is not None
                if not self.offer(inbound, vc.payload, vc.payload_offset, nbytes):
                    return wanted.done
                transport.pop(vc)
                inbound.heard = True
                if wanted.done:
                    return True
        finally:
            engine.polling = False
        return False

    def offer(self, inbound: Inbound, frame: Span, offset: int, nbytes: int) -> bool:
        """Give the EAGER frame with ``inbound.header`` to the receive that waits for it.

        False means that it has to become an `IncomingMessage`, which deals with every other case.
        """
        header, charge = inbound.header, nbytes + MESSAGE_OVERHEAD
        flags = header.w0 >> 8 & 255
        if flags & NOTICE or header.w3 != nbytes or charge > inbound.credit or inbound.backlogs:
            return False
        if inbound.aborted_scopes and header.w6 in inbound.aborted_scopes:
            return False
        source, token = header.w0 >> 32 & 0x7FFFFFFF, header.w4 & 0x7FFFFFFF
        found = self.posted.find(source, header.w2) if self.posted.count else None
        if found is not None:
            entry: Any = found
            if type(entry.item) is not Receive or self.handler is not None:
                return False
            receive: Receive = entry.item
            entry = found = None  # so that the receive can use its entry again
            if not receive.take(inbound, frame, offset, nbytes):
                return False
        else:
            receiver = self.polling
            if receiver is None or receiver.done:
                return False
            if receiver.take(header, frame, offset, nbytes):
                counters = inbound.writer.counters_for(flags)
                counters.receives += 1
                counters.received_bytes += nbytes
            elif flags or not receiver.claim(self, inbound, frame, offset):
                return False
        if flags == SYNCHRONOUS:
            inbound.writer.send_control(FIN, token, NOT_NEEDED, inbound.writer.point_to_point)
        inbound.credit -= charge
        inbound.budget.free += charge
        if objects.dict_size(inbound.budget.starved):
            inbound.budget.give_back(0)
        if 2 * inbound.credit <= inbound.window:
            inbound.grant_credit()
        return True

    def next_order(self) -> int:
        """The ``order`` of a message or a receive that is later than all others."""
        self.last_order += 1
        return self.last_order

    def arrive(self, message: IncomingMessage) -> None:
        """Take a new message."""
        message.order = self.next_order()
        if self.handler is None or self.handler.admit(message):
            self.match_message(message)
        elif self.polling is not None:
            self.polling.on_message(message)

    def match_message(self, message: IncomingMessage) -> None:
        """Give a message to the earliest receive that matches, or queue it as unexpected."""
        receive = self.find_receive(message.source, message.tag)
        if receive is not None:
            receive.unpost()
            receive.bind(message)
            return
        self.unexpected.add(message)
        if message.target is None:
            message.on_unexpected()
        if self.polling is not None:
            self.polling.on_message(message)
        if self.probes.count:
            self.finish_probes(message)

    def find_receive(self, source: int, tag: int) -> "PostedReceive | None":
        """The earliest posted receive that matches a message."""
        entry = self.posted.find(source, tag)
        if entry is None:
            return None
        assert isinstance(entry, Entry)
        receive: PostedReceive = entry.item
        return receive

    def finish_probes(self, message: IncomingMessage) -> None:
        """Complete the probes that match ``message``."""
        while (entry := self.probes.find(message.source, message.tag)) is not None:
            assert isinstance(entry, Entry)
            probe: PostedReceive = entry.item
            probe.unpost()
            probe.finish(None)

    def match_receive(self, receive: "PostedReceive") -> bool:
        """Give a receive the earliest unexpected message that matches. False if there is none."""
        receive.queues = self
        message = self.unexpected.find(receive.peer_rank, receive.tag)
        if message is None:
            return False
        assert isinstance(message, IncomingMessage)
        self.unexpected.remove(message)
        receive.bind(message)
        return True

    def post(self, receive: "PostedReceive") -> None:
        """Have ``receive`` wait for a message."""
        if receive.queues is not self:
            receive.queues = self
        receive.order = self.next_order()
        entry = receive.entry
        if entry is None:
            entry = receive.entry = Entry.__new__(Entry)
        entry.hold(receive, receive.peer_rank, receive.tag, receive.order)
        receive.match_queue().add(entry)
        if self.backlogs:
            for backlog in self.backlogs_of(receive.peer_rank):
                backlog.serve(receive.tag)

    def peek(self, source: int, tag: int) -> Any:
        """The waiting message that a new receive would get, or None."""
        message = self.unexpected.find(source, tag)
        if message is None and self.backlogs:
            for backlog in self.backlogs_of(source):
                if (message := backlog.peek(tag)) is not None:
                    break
        return message

    def backlogs_of(self, source: int) -> list[MessagesAtSender]:
        """The backlogs that a receive from ``source`` may get its message from."""
        if source == ANY_SOURCE:
            return list(self.backlogs.values())
        return [self.backlogs[source]] if source in self.backlogs else []

    def waiting_receives(self) -> list["PostedReceive"]:
        """The receives and probes that wait for a message."""
        return [entry.item for entry in self.posted.entries() + self.probes.entries()]


def new_queues(context: int) -> ReceiveQueues:
    """The empty queues of a context."""
    queues = ReceiveQueues.__new__(ReceiveQueues)
    queues.setup(context)
    return queues


def _match_queue(wildcards: bool) -> MatchQueue:
    queue = MatchQueue.__new__(MatchQueue)
    queue.setup(wildcards)
    return queue


class PostedReceive(Receiver):
    """Waits for a message from ``peer_rank``. By itself it only claims it: a matched probe."""

    queues: ReceiveQueues
    entry: Entry | None
    order: int
    message: IncomingMessage | None
    consumed: bool

    def prepare(self) -> None:
        """Start with no message."""
        nothing: Any = None
        self.message = self.entry = self.queues = nothing
        self.order = 0
        self.consumed = False

    @property
    def waiting(self) -> bool:
        """True while it is posted and has matched no message."""
        return self.entry is not None and self.entry.waiting

    def match_queue(self) -> MatchQueue:
        """The queue in which it waits."""
        return self.queues.posted

    def unpost(self) -> None:
        """Leave the queue, if it is there."""
        entry = self.entry
        if entry is not None and entry.waiting:
            self.match_queue().remove(entry)
            entry.item = None
            if objects.references(entry) != 2:  # the queue still has it, so it can't be used again
                self.entry = None

    def bind(self, message: IncomingMessage) -> None:
        """Take ``message``, which is in no queue."""
        self.message = message
        if message.kind == EAGER and message.target is None:
            message.pull(None)
        message.refund()
        self.finish(None)

    def abandon(self, error: BaseException) -> None:
        self.unpost()
        Operation.abandon(self, error)

    def recoverable(self) -> bool:
        """Whether it is complete, and its message could still be put back."""
        return self.done and not self.consumed and self.message is not None

    def cancel(self) -> bool:
        if self.recoverable():
            self.done = False
            self.error = None
        return Operation.cancel(self)

    def withdraw(self) -> None:
        if isinstance(self.error, PeerLeftError) and self.message is None and not self.consumed:
            # It failed only because no message came, and nobody has seen the error.
            self.cancelled, self.error = True, None
        if not self.has_written():
            Operation.withdraw(self)

    def has_written(self) -> bool:
        """Whether it may have changed its caller's buffer. MPI then lets no ``Cancel`` succeed."""
        return False

    def release(self) -> None:
        message, self.message = self.message, None
        if message is None:
            self.unpost()
            self.finish(None)
            return
        receiver, message.receiver = message.receiver, None
        if message.borrowed:
            message.release_buffer(self)
        elif receiver is not None and receiver is not self:
            receiver.cancel()  # a `DeviceReceive`, which finishes this when its copies have stopped
        else:
            self.finish(None)
        if self.queues.handler is not None or message.is_aborted():
            message.drop()
        elif message.order < 0:
            self.queues.backlogs[message.source].add_unmatched(message)
        else:
            self.queues.match_message(message)

    def must_be_observed(self) -> bool:
        return self.peer_rank != PROC_NULL

    def consume(self) -> None:
        if not (self.consumed or self.cancelled):
            self.consumed = True
            self._finish_message()
        elif self.consumed:
            self.failed()  # which waits, if another thread is decoding the message

    def _finish_message(self) -> None:
        """The message can no longer be put back."""

    def fill(self, status: Status) -> None:
        status._reset(self.cancelled)
        message = self.message
        if message is not None:
            status.source, status.tag, status.count = message.source, message.tag, message.size
        elif self.peer_rank == PROC_NULL:
            status.source, status.tag = PROC_NULL, ANY_TAG
        if self.error is not None and isinstance(self.error, MPIError):
            status.error = self.error.error_code


class Probe(PostedReceive):
    """Done when a message that matches is in the unexpected queue."""

    def match_queue(self) -> MatchQueue:
        return self.queues.probes


class Discard(PostedReceive):
    """Throws its message away."""

    def bind(self, message: IncomingMessage) -> None:
        message.drop()
        self.finish(None)


class Receive(PostedReceive):
    """Receives into ``buffer``; without one, into private memory, which ``codec`` decodes."""

    buffer: Buffer | None
    codec: Codec | None
    outcome: Any
    decoded: bool
    takes_frames: bool
    """True if only a caller of the public API looks at it, so that it may do without `message`."""
    copied: bool
    """True if `take` has copied its message, of which it then has only the ``header``."""
    header: RawHeader | None
    sender: Inbound | None
    """The peer that the message is expected from, or was copied from."""
    after_send: bool
    """True in a ``Sendrecv`` whose message has left, so that MPI's ``Cancel`` must fail."""
    problem: MPIError | None
    unpacking: Iterator[None] | None

    def expect(self, buffer: Buffer | None, codec: Codec | None) -> None:
        """Say what to receive."""
        self.prepare()
        self.buffer = buffer
        self.codec = codec
        self.outcome = self.problem = self.unpacking = None
        self.header = self.sender = None
        self.decoded = self.after_send = self.takes_frames = self.copied = False

    def ready(self) -> bool:
        if self.engine.must_yield():
            return False
        sender = self.sender
        if self.done or (sender is not None and self.queues.read_ring(sender, self, True)):
            return True
        return self.engine.poll_for(self)

    def take(self, inbound: Inbound, frame: Span, offset: int, nbytes: int) -> bool:
        """Complete from an EAGER frame, if that simply fits and there is nobody to tell."""
        buffer, header = self.buffer, inbound.header
        if buffer is None or not self.takes_frames:
            return False
        if self.watcher is not None or self.parent is not None:
            return False
        if not fits(buffer, header.w4 >> 32 & 0x7FFFFFFF, header.w0 >> 4 & 15, nbytes):
            return False
        buffer.write(0, frame, offset, nbytes)
        self.unpost()
        if self.header is None:
            self.header = RawHeader.__new__(RawHeader)
        self.header.copy(header)
        if self.sender is not inbound:
            self.sender = inbound
        self.order = self.queues.next_order()
        self.copied = self.done = self.engine.any_operation.done = True
        return True

    def recoverable(self) -> bool:
        if self.copied and not self.consumed:  # enter the state that `bind` would have left
            assert self.header is not None
            assert self.sender is not None
            message = self.message = new_message()
            message.decode(self.header)
            message.arrive(self.sender, NOTHING, 0)
            message.flags, message.order = 0, self.order  # a synchronous one has been answered
            message.target, message.receiver = self.buffer, self
            message.whole = message.borrowed = True
            self.copied = False
        return PostedReceive.recoverable(self)

    def fill(self, status: Status) -> None:
        if not self.copied:
            PostedReceive.fill(self, status)
            return
        assert self.header is not None
        status.source = self.header.w0 >> 32 & 0x7FFFFFFF
        status.tag, status.count = self.header.w2, self.header.w3
        status.error, status.cancelled = 0, False

    def bind(self, message: IncomingMessage) -> None:
        self.message = message
        message.receiver = self
        if self.parent is not None:
            self.parent.child_matched(self)
        buffer = self.buffer
        direct = False
        if buffer is None:
            if self.codec is not None and message.element not in (OBJECT, UNCHECKED):
                self._check(message, OBJECT, message.size)
        else:
            direct = message.element == buffer.element and message.size <= buffer.size
            direct = direct or self._check(message, buffer.element, buffer.size)
            if direct and message.layout | buffer.layout and message.size:
                if buffer.layout & ON_DEVICE:
                    from aiompi.core.device_receive import DeviceReceive

                    DeviceReceive(self, message, buffer)
                    return
                buffer = arranged(buffer, message.element, message.layout, message.detail)
                self.buffer = buffer
        if message.target is None:
            # Even a message that does not fit is pulled: its sender must not hang, and a
            # cancellation must be able to put it back.
            message.pull(buffer if direct else None)
        if message.flags:
            message.answer(NOT_NEEDED)
        message.refund()
        self.advance()

    def withdraw(self) -> None:
        if not self.after_send:
            PostedReceive.withdraw(self)

    def has_written(self) -> bool:
        message = self.message
        if message is None or self.buffer is None or self.problem is not None:
            return self.copied
        return message.whole or message.has_written()

    def _begins(self, message: IncomingMessage) -> bool:
        return self.buffer is not None and begins_with(self.buffer, message.element, message.size)

    def _check(self, message: IncomingMessage, element: int, room: int) -> bool:
        has_elements = message.size != 0 or element == OBJECT
        if has_elements and not (compatible(message.element, element) or self._begins(message)):
            hint = "; send goes with recv, and Send with Recv"
            self.problem = self._error(
                MismatchError,
                f"is {element_name(message.element)}, but the receive expects "
                f"{element_name(element)}{hint if OBJECT in (message.element, element) else ''}",
            )
        elif message.size > room:
            self.problem = self._error(
                TruncateError, f"has {message.size} bytes, but the buffer has room for {room}"
            )
        return self.problem is None

    def _error(self, kind: type[MessageError], complaint: str) -> MessageError:
        message = self.message
        assert message is not None
        return message_error(kind, self.describe(), message.source, message.tag, complaint)

    def advance(self) -> None:
        message, buffer = self.message, self.buffer
        assert message is not None
        if message.loss is not None:
            message.borrowed = False
            self.finish(message.loss(self))
        elif not message.whole:
            return
        elif message.borrowed or self.problem is not None:
            self.finish(self.problem)
        elif buffer is None:
            if self.codec is None or message.size <= message.inbound.writer.slice_size:
                self.finish(None)
            else:
                self._begin_unpacking(message, None)
        elif message.size <= message.inbound.writer.slice_size:
            assert message.target is not None
            buffer.write(0, message.target, 0, message.size)
            self.finish(None)
        else:
            self._begin_unpacking(message, buffer)

    def _begin_unpacking(self, message: IncomingMessage, buffer: Buffer | None) -> None:
        step = message.inbound.writer.slice_size
        self.unpacking = (
            self._split(step) if buffer is None else self._unpack(message, buffer, step)
        )
        if self._unpack_slice() == WORKED:
            self.engine.add_job(self._unpack_slice)

    def _unpack(self, message: IncomingMessage, buffer: Buffer, step: int) -> Iterator[None]:
        source = message.target
        assert source is not None
        if isinstance(source, PartCollector):  # a cancelled `recv` had begun to take it
            source = source.joined()
        for offset in range(0, message.size, step):
            buffer.write(offset, source, offset, min(step, message.size - offset))
            yield

    def _split(self, step: int) -> Iterator[None]:
        """Make the long copies of decoding. Until it is decoded, the outcome is the parts."""
        self.outcome = yield from split_in_slices(self.payload(), step)

    def _unpack_slice(self) -> int:
        if self.unpacking is not None:
            if next(self.unpacking, False) is None:
                return WORKED
            self.unpacking = None
            self.finish(None)
        return FINISHED_JOB

    def release(self) -> None:
        self.unpacking = self.buffer = self.outcome = None
        PostedReceive.release(self)

    def abandon(self, error: BaseException) -> None:
        self.unpacking = None
        if self.message is not None and not self.done:
            self.message.receiver = None
            self.message = None
        PostedReceive.abandon(self, error)

    def payload(self) -> Span:
        """The private memory that a receive without a buffer has filled."""
        assert self.message is not None
        assert self.message.target is not None
        return self.message.target

    def _finish_message(self) -> None:
        message = self.message
        if message is not None:
            message.count_received()
            if self.codec is not None:
                self._decode()
            message.receiver = None
            message.release_target()
        elif self.copied:
            assert self.header is not None
            assert self.sender is not None
            self.sender.writer.point_to_point.receives += 1
            self.sender.writer.point_to_point.received_bytes += self.header.w3
        buffer, self.buffer = self.buffer, None
        recycle_buffer(buffer)

    def failed(self) -> bool:
        if self.done and self.codec is not None:
            self._decode()
        return self.done and self.error is not None

    def _decode(self) -> None:
        while self.outcome is DECODING:
            wait_for_decoding()
        message, parts, value = self.message, self.outcome, None
        if self.decoded or self.codec is None or self.error is not None or message is None:
            return
        self.decoded, self.outcome = True, DECODING
        try:
            if message.element == UNCHECKED:
                value = self.codec.unpickled(self.payload())
            else:
                value = self.codec.decode(self.payload(), parts)
        except Exception as cause:
            self.error = decoding_error(self.describe(), message.source, message.tag, cause)
        finally:
            self.outcome = value

    def value(self) -> Any:
        if self.codec is None and self.outcome is None:
            status = Status.__new__(Status)
            self.fill(status)
            self.outcome = status
        return self.outcome

    def recycle(self) -> None:
        """Keep it with None in every field but ``entry`` and ``header``."""
        if not (self.consumed and type(self) is Receive and objects.references(self) == 1):
            return
        if self.error is not None or self.watcher is not None or self.problem is not None:
            return
        nothing: Any = None
        if not self.copied:
            message, self.message = self.message, None
            if message is not None:
                message.recycle()
            self.parent = self.codec = nothing
        self.engine = self.queues = self.sender = self.site = nothing
        if self.outcome is not None:
            self.outcome = None
        FREE_RECEIVES.put(self)

    def object_result(self, status: Status | None) -> Any:
        if self.copied and not self.consumed:
            self.consumed = True
            self._finish_message()
            if status is not None:
                self.fill(status)
            return None
        self.check(status)
        return None if self.codec is None else self.outcome


def public_receive(
    engine: ProgressEngine, name: str, rank: int, buffer: Buffer | None, source: int, tag: int
) -> Receive:
    """A receive for a call of the program. For an object, the caller then sets ``codec``."""
    receive: Receive | None = FREE_RECEIVES.take() if engine.tracer is None else None
    if receive is None:
        receive = Receive.__new__(Receive)
        receive.setup(engine, name, rank, source, tag)
        receive.expect(buffer, None)
    else:
        receive.engine, receive.name, receive.buffer = engine, name, buffer
        receive.rank, receive.peer_rank, receive.tag = rank, source, tag
        receive.done = receive.cancelled = receive.consumed = False
        receive.decoded = receive.after_send = receive.copied = False
        engine.started += 1
    receive.takes_frames = True
    return receive


def fits(buffer: Buffer, element: int, layout: int, size: int) -> bool:
    """True if a message can be copied into ``buffer`` as it is."""
    return element == buffer.element and size <= buffer.size and not layout | buffer.layout


def message_error(
    kind: type[MessageError], call: str, source: int, tag: int, complaint: str
) -> MessageError:
    """The error of a ``call`` whose message is not what it expects."""
    error = kind(f"{call}: the message from rank {source} with tag {tag} {complaint}")
    error.source, error.tag = source, tag
    return error


def decoding_error(call: str, source: int, tag: int, cause: Exception) -> MessageError:
    """The error of a ``call`` whose object can't be decoded."""
    complaint = f"can't be decoded: {type(cause).__name__}: {cause}"
    error = message_error(MessageError, call, source, tag, complaint)
    error.error_code = ErrorClass.CONVERSION
    error.__cause__ = cause
    return error
