"""`RmaChannel`: a window's requests and replies, sent as ordinary messages on its context.

A reply is matched by a posted receive. So the core delivers it, cancels it, and fails it if its
sender dies. All payloads are untyped bytes.
"""

from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.progress import FINISHED_JOB, IDLE, Completable, ProgressEngine
from aiompi.core.receive import MessageHandler, PostedReceive, Receive
from aiompi.core.send import Send
from aiompi.core.wire import EAGER, NOTICE, RMA
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.errors import ErrorClass, MPIError, PeerLeftError, ProcFailedError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import Control
from aiompi.rma.protocol import BATCH, KIND_MASK, REPLY, SERIAL_SHIFT, WANTS_REPLY

ERROR_TEXT_LIMIT = 800
"""An error reply must fit in the smallest frame."""
QUICK_LOOKS = 200
"""Reads of a word before the engine polls: about the time of a peer's call."""
ZEROS = Span(bytes(2048))


def as_payload(span: Span) -> Buffer:
    """Wrap all of ``span`` as the payload of a message."""
    buffer = Buffer()
    buffer.cover(span, 0, span.nbytes, 0)
    return buffer


def new_buffer(nbytes: int) -> Buffer:
    """Allocate ``nbytes`` of private memory."""
    buffer = Buffer.__new__(Buffer)
    buffer.clear()
    buffer.allocate(nbytes)
    buffer.size = nbytes
    return buffer


def set_to_zero(span: Span) -> None:
    """Clear all bytes of ``span``."""
    at = 0
    while at < span.nbytes:
        span.write(at, ZEROS, 0, min(span.nbytes - at, ZEROS.nbytes))
        at += ZEROS.nbytes


def zeroed(nbytes: int) -> Buffer:
    """Allocate a few words of private memory, and clear them."""
    buffer = new_buffer(nbytes)
    set_to_zero(buffer)
    return buffer


def reply_tag(tag: int) -> int:
    """The tag of the reply to a request."""
    return tag >> SERIAL_SHIFT << SERIAL_SHIFT


def with_call_name(call: str, error: BaseException) -> BaseException:
    """Put ``call`` in front of the message of ``error``, and return ``error``."""
    if not str(error).startswith(call):
        error.args = (f"{call}: {error}",)
    return error


class Condition(Completable):
    """Something that another process makes true by writing to control words."""

    def holds(self) -> bool:
        """Read the words."""
        return True

    def __call__(self) -> int:
        self.done = self.holds()
        return FINISHED_JOB if self.done else IDLE

    def poll(self, engine: ProgressEngine) -> bool:
        """Wait as long as the engine polls inline. After False, ask for a message and sleep."""
        for _ in range(QUICK_LOOKS if engine.spin and not engine.oversubscribed else 1):
            if self.holds():
                return True
        self.done = False
        if engine.clock is None:
            engine.jobs.append(self)
            try:
                engine.finish_inline(self)
            finally:
                if not self.done:
                    engine.jobs.remove(self)
        return self.done


class RmaChannel(MessageHandler):
    """Sends a window's messages, and sorts the incoming ones into requests and replies."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.serial = 0
        context.queues.handler = self

    def on_request(self, message: IncomingMessage) -> None:
        """Handle a request. The subclass must drop it, or keep its payload for `take`."""

    def admit(self, message: IncomingMessage) -> bool:
        rank_map, source = self.context.rank_map, message.source
        if source >= rank_map.size or rank_map.peer(source).inbound is not message.inbound:
            message.drop()
            return False
        message.element = message.layout = 0
        if message.tag & KIND_MASK != REPLY:
            self.on_request(message)
            return False
        receive = self.context.queues.find_receive(source, message.tag)
        if receive is None:
            message.drop()  # its operation was cancelled
            return False
        if message.count == 0:
            return True
        why = b""
        if message.kind == EAGER:
            why = message.frame.read(message.frame_offset, message.size)
        message.drop()
        self.on_error_reply(receive, message.count, message.detail, why)
        return False

    def send(
        self, name: str, rank: int, tag: int, detail: int, count: int, payload: Buffer, urgent: bool
    ) -> Send | None:
        """Start a message, and return None if it has left.

        An ``urgent`` one needs no credit, and must fit the smallest frame.
        """
        context, flags = self.context, RMA | NOTICE if urgent else RMA
        queue = context.rank_map.peer(rank).send_queue
        if not context.restricted and queue.send_now(
            context.id, tag, context.rank, flags, payload, detail, count
        ):
            return None
        send = Send.__new__(Send)
        send.setup(context.engine, name, context.rank, rank, tag)
        send.prepare(context.id, payload, flags)
        send.detail, send.count = detail, count
        if tag & KIND_MASK != BATCH:
            return context.start_send(send)
        queue.submit(send)  # its calls have returned, so a checkpoint must not refuse it
        return send

    def _new_receive(self, name: str, rank: int, tag: int, buffer: Buffer | None) -> Receive:
        receive = Receive.__new__(Receive)
        receive.setup(self.context.engine, name, self.context.rank, rank, tag)
        receive.expect(buffer, None)
        receive.queues = self.context.queues
        return receive

    def expect(self, name: str, rank: int, tag: int, buffer: Buffer | None) -> Receive:
        """Post the receive for a request's reply, into ``buffer`` or else into private memory."""
        receive = self._new_receive(name, rank, reply_tag(tag), buffer)
        self.context.post(self.context.queues, receive)
        return receive

    def take(self, message: IncomingMessage, buffer: Buffer | None) -> Receive:
        """Receive the payload of a request, into ``buffer`` or else into private memory."""
        receive = self._new_receive("serving a window", message.source, message.tag, buffer)
        receive.bind(message)
        return receive

    def notify(self, name: str, rank: int, tag: int, detail: int, count: int) -> Send | None:
        """Send a request or a reply that has no data, and so needs no credit."""
        return self.send(name, rank, tag, detail, count, NOTHING, True)

    def with_serial(self, tag: int) -> int:
        """The full tag of a request that wants a reply."""
        self.serial += 1
        return tag | WANTS_REPLY | self.serial << SERIAL_SHIFT

    def send_error(self, rank: int, tag: int, error: BaseException, gone: int = -1) -> None:
        """Reply to a request with an error. ``gone`` is the rank whose loss caused it, or -1."""
        error_class = error.error_code if isinstance(error, MPIError) else ErrorClass.OTHER
        if gone < 0 and isinstance(error, ProcFailedError):
            gone = error.ranks[0]
        reason = as_payload(Span(str(error).encode()[:ERROR_TEXT_LIMIT]))
        self.send("error reply", rank, reply_tag(tag), gone, error_class, reason, True)

    def on_error_reply(
        self, receive: PostedReceive, error_class: int, gone: int, why: bytes
    ) -> None:
        text = f"{receive.describe()}: {why.decode(errors='replace')}"
        if error_class == ErrorClass.PROC_FAILED:
            receive.abandon(ProcFailedError(text, [gone]))
            self.context.rank_map.note_deaths([gone], receive.peer_rank)
        else:
            known = error_class if 0 < error_class <= max(ErrorClass) else ErrorClass.OTHER
            receive.abandon(PeerLeftError(text) if gone >= 0 else MPIError(text, known))

    def is_present(self, rank: int) -> bool:
        """Whether ``rank`` is still in the job. It connects, so that a later loss is noticed."""
        peer = self.context.rank_map.peer(rank)
        if peer.vc is None and peer.gone_error is None and rank != self.context.rank:
            peer.connect()
        return peer.gone_error is None

    def lock_accumulates(self, control: Control) -> bool:
        """Try to take a window's accumulate lock. The caller must release it before it yields.

        False means that the holder was descheduled during one slice.
        """
        while holder := control.claim(self.context.rank + 1):
            if self.context.peer_table.leaving:
                raise MPIError("this rank left the job", ErrorClass.PENDING)
            if 0 < holder <= self.context.size and self.is_present(holder - 1):
                return False
            control.replace(0, holder, 0)
        return True
