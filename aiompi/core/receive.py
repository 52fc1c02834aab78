"""Receives, and `ReceiveQueues`: the posted and unexpected queues of one context.

A receive keeps its message until someone has taken its result. Cancelling it before that puts the
message back at the place where it had arrived.
"""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from aiompi.core.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from aiompi.core.matching import Entry, MatchQueue
from aiompi.core.message import IncomingMessage, Receiver
from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, WORKED
from aiompi.core.status import Status
from aiompi.core.wire import EAGER
from aiompi.datatypes.arrays import arranged, begins_with
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import OBJECT, compatible, element_name
from aiompi.errors import (
    ErrorClass,
    MessageError,
    MismatchError,
    MPIError,
    PeerLeftError,
    TruncateError,
)
from aiompi.leaf.memory import Span
from aiompi.serialization.codec import Codec
from aiompi.serialization.framing import split_in_slices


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


class ReceiveQueues:
    """The receives, probes and messages of one context that have not been matched yet."""

    def __init__(self) -> None:
        self.posted = MatchQueue(True)
        self.probes = MatchQueue(True)
        self.unexpected = MatchQueue(False)
        self.last_order = 0
        self.handler: MessageHandler | None = None
        self.spare_receive: Receive | None = None
        self.spare_entry: Entry | None = None
        self.backlogs: dict[int, MessagesAtSender] = {}
        """By source."""

    def new_receive(self) -> "Receive":
        """A receive on which the caller calls ``setup`` and ``expect``."""
        receive, self.spare_receive = self.spare_receive, None
        return Receive.__new__(Receive) if receive is None else receive

    def next_order(self) -> int:
        """The ``order`` of a message or a receive that is later than all others."""
        self.last_order += 1
        return self.last_order

    def arrive(self, message: IncomingMessage) -> None:
        """Take a new message."""
        message.order = self.next_order()
        if self.handler is None or self.handler.admit(message):
            self.match_message(message)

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
        receive.queues = self
        receive.order = self.next_order()
        entry, self.spare_entry = self.spare_entry, None
        if entry is None:
            entry = Entry.__new__(Entry)
        entry.hold(receive, receive.peer_rank, receive.tag, receive.order)
        receive.entry = entry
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


class PostedReceive(Receiver):
    """Waits for a message from ``peer_rank``. By itself it only claims it: a matched probe."""

    queues: ReceiveQueues
    entry: Entry | None
    order: int
    message: IncomingMessage | None
    consumed: bool

    def prepare(self) -> None:
        """Start with no message."""
        self.message = self.entry = None
        self.order = 0
        self.consumed = False

    @property
    def waiting(self) -> bool:
        """True while it is posted and has matched no message."""
        return self.entry is not None

    def match_queue(self) -> MatchQueue:
        """The queue in which it waits."""
        return self.queues.posted

    def unpost(self) -> None:
        """Leave the queue, if it is there."""
        entry, self.entry = self.entry, None
        if entry is not None:
            queue = self.match_queue()
            queue.remove(entry)
            entry.item = None
            if queue.count == 0:  # otherwise the queue may keep the removed entry for a while
                self.queues.spare_entry = entry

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
        message.receiver = None
        if message.borrowed:
            message.release_buffer(self)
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
    problem: MPIError | None
    unpacking: Iterator[None] | None

    def expect(self, buffer: Buffer | None, codec: Codec | None) -> None:
        """Say what to receive."""
        self.prepare()
        self.buffer = buffer
        self.codec = codec
        self.outcome = self.problem = self.unpacking = None
        self.decoded = False

    def bind(self, message: IncomingMessage) -> None:
        self.message = message
        message.receiver = self
        if self.parent is not None:
            self.parent.child_matched(self)
        buffer = self.buffer
        direct = False
        if buffer is None:
            if self.codec is not None and message.element != OBJECT:
                self._check(message, OBJECT, message.size)
        else:
            direct = message.element == buffer.element and message.size <= buffer.size
            direct = direct or self._check(message, buffer.element, buffer.size)
            if direct and message.layout | buffer.layout and message.size:
                buffer = arranged(buffer, message.element, message.layout, message.detail)
                self.buffer = buffer
        if message.target is None:
            # Even a message that does not fit is pulled: its sender must not hang, and a
            # cancellation must be able to put it back.
            message.pull(buffer if direct else None)
        message.refund()
        self.advance()

    def has_written(self) -> bool:
        message = self.message
        if message is None or self.buffer is None or self.problem is not None:
            return False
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
        error = kind(
            f"{self.describe()}: the message from rank {message.source} "
            f"with tag {message.tag} {complaint}"
        )
        error.source, error.tag = message.source, message.tag
        return error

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
            message.receiver = message.target = None
        self.buffer = None

    def failed(self) -> bool:
        if self.done:
            self._decode()
        return self.done and self.error is not None

    def _decode(self) -> None:
        if self.decoded or self.codec is None or self.error is not None or self.message is None:
            return
        self.decoded = True
        try:
            self.outcome = self.codec.decode(self.payload(), self.outcome)
        except Exception as cause:
            error = self._error(MessageError, f"can't be decoded: {type(cause).__name__}: {cause}")
            error.error_code = ErrorClass.CONVERSION
            error.__cause__ = cause
            self.error = error

    def value(self) -> Any:
        if self.codec is None and self.outcome is None:
            status = Status.__new__(Status)
            self.fill(status)
            self.outcome = status
        return self.outcome

    def collect(self, status: Status | None) -> Any:
        """As `result`, for the receive's only holder. After this it may be used again."""
        value, self.outcome = self.result(status), None
        self.recycle()
        return value

    def recycle(self) -> None:
        """Keep a consumed receive and its message to be used again."""
        message = self.message
        if message is not None and message.kind == EAGER:
            if self.queues.unexpected.count == 0:  # otherwise the queue may still hold it
                message.inbound.spare_message = message
            self.outcome = self.message = None
            self.queues.spare_receive = self

    def object_result(self, status: Status | None) -> Any:
        self.check(status)
        return None if self.codec is None else self.outcome
