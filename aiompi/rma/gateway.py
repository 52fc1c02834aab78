"""`Gateway`: a window's messages, on top of the ordinary sends and receives of its context.

A reply is matched by a posted receive, so the core lands it, cancels it and fails it when its
sender dies. All payloads travel as untyped bytes.
"""

from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.receive import MessageHandler, PostedReceive, Receive
from aiompi.core.send import Send
from aiompi.core.wire import EAGER, NOTICE, RMA
from aiompi.datatypes.buffers import Buffer
from aiompi.rma.protocol import KIND_MASK, REPLY


class Gateway(MessageHandler):
    """Sorts the messages of ``context`` into requests, replies and refusals."""

    def __init__(self, context: Context) -> None:
        self.context = context
        context.queues.handler = self

    def on_request(self, message: IncomingMessage) -> None:
        """A request has come. It is to be given to `take`, or dropped."""

    def on_refusal(self, posting: PostedReceive, error_class: int, gone: int, why: bytes) -> None:
        """The reply that ``posting`` waits for will not come."""

    def admit(self, message: IncomingMessage) -> bool:
        rank_map, source = self.context.rank_map, message.source
        if source >= rank_map.size or rank_map.peer(source).inbound is not message.inbound:
            message.drop()
            return False
        message.element = message.layout = 0
        if message.tag & KIND_MASK != REPLY:
            if message.kind == EAGER:
                message.pull(None)
            self.on_request(message)
            return False
        posting = self.context.queues.find_receive(source, message.tag)
        if posting is None:
            message.drop()  # its operation was cancelled
            return False
        if message.count == 0:
            return True
        why = b""
        if message.kind == EAGER:
            why = message.frame.read(message.frame_offset, message.size)
        message.drop()
        self.on_refusal(posting, message.count, message.detail, why)
        return False

    def send(
        self, name: str, rank: int, tag: int, detail: int, count: int, payload: Buffer, urgent: bool
    ) -> Send:
        """Start a message. An ``urgent`` one needs no credit, and must fit the smallest frame."""
        context = self.context
        send = Send.__new__(Send)
        send.setup(context.engine, name, context.rank, rank, tag)
        send.prepare(context.id, payload, RMA | NOTICE if urgent else RMA)
        send.detail, send.count = detail, count
        return context.start_send(send)

    def _new_receive(self, name: str, rank: int, tag: int, buffer: Buffer | None) -> Receive:
        receive = Receive.__new__(Receive)
        receive.setup(self.context.engine, name, self.context.rank, rank, tag)
        receive.expect(buffer, None)
        receive.queues = self.context.queues
        return receive

    def expect(self, name: str, rank: int, tag: int, buffer: Buffer | None) -> Receive:
        """Wait for a reply, which lands in ``buffer`` or else in private memory."""
        receive = self._new_receive(name, rank, tag, buffer)
        self.context.post(self.context.queues, receive)
        return receive

    def take(self, message: IncomingMessage, buffer: Buffer | None) -> Receive:
        """Get the payload of a request, into ``buffer`` or else into private memory."""
        receive = self._new_receive("serving a window", message.source, message.tag, buffer)
        receive.bind(message)
        return receive
