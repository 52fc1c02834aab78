"""The calls of `Comm` that send and receive at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi.comm.base import CommBase
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.operation import Operation
from aiompi.core.receive import Receive
from aiompi.core.requests import Request, request_of
from aiompi.core.send import Send
from aiompi.core.status import Status, check_status


class SendrecvOperation(Operation):
    """A send and a receive as one operation. If the send fails, the receive consumes nothing."""

    def __init__(self, send: Send, receive: Receive) -> None:
        super().__init__(send.engine, send.name, send.rank, receive.peer_rank, receive.tag)
        self.send, self.receive = send, receive
        self.copying: Operation | None = None
        """What the receive waits for, if it is to overwrite the send's buffer."""
        send.watch(self._check)
        receive.watch(self._check)

    def arguments(self) -> str:
        return f"{self.send.arguments()}, {self.receive.arguments()}"

    def post(self, post: Callable[[], None]) -> None:
        """Post the receive, unless it is too late for that."""
        if not self.receive.done:
            post()

    def _check(self) -> None:
        if self.send.error is not None:
            self._put_back()
        if self.send.done and self.receive.done and not self.done:
            self.finish(self.send.error or self.receive.error)

    def _put_back(self) -> None:
        if not self.receive.cancelled and self.receive.cancel() and not self.receive.done:
            self.receive.watch(self._check)

    def cancel(self) -> bool:
        if self.done and not self.cancelled and self.receive.recoverable():
            self.done = False
            self.error = None
        return super().cancel()

    def release(self) -> None:
        self.send.cancel()
        self._put_back()
        self._check()

    def withdraw(self) -> None:
        if not (self.send.is_envelope_sent() or self.receive.has_written()):
            super().withdraw()

    def must_be_observed(self) -> bool:
        return self.receive.must_be_observed()

    def consume(self) -> None:
        self.receive.consume()
        self.error = self.error or self.receive.error

    def fill(self, status: Status) -> None:
        self.receive.fill(status)
        status.cancelled = self.cancelled

    def value(self) -> Any:
        return self.receive.value()

    def object_result(self, status: Status | None) -> Any:
        value = self.result(status)
        return None if self.receive.codec is None else value


class CommSendrecv(CommBase):
    """The calls of `Comm` that send and receive at once."""

    def _exchange(
        self, name: str, as_object: bool, sending: tuple[Any, ...], receiving: tuple[Any, ...]
    ) -> SendrecvOperation:
        context = self._live()
        data, dest, sendtag = sending
        spec, source, recvtag = receiving
        send = context.new_send(name, data, as_object, dest, sendtag, 0)
        receive = context.new_receive(name, spec, as_object, source, recvtag)
        replacing = receive.buffer is not None and receive.buffer.overlaps(send.payload)
        exchange = SendrecvOperation(send, receive)
        context.start_send(send)
        post = partial(exchange.post, partial(context.post, context.queues, receive))
        if replacing and not send.detach().done:
            exchange.copying = send.detach()
            exchange.copying.watch(post)
        else:
            post()
        return exchange

    async def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Status:
        """Send one buffer while receiving into another, so that a shift in a ring can't deadlock.

        Args:
            sendbuf: The buffer spec to send; see `Comm`.
            dest: The rank to send to, or ``PROC_NULL``.
            sendtag: The tag of the message that is sent.
            recvbuf: The buffer spec to receive into.
            source: The rank to receive from, ``ANY_SOURCE`` or ``PROC_NULL``.
            recvtag: The tag that the received message must have, or ``ANY_TAG``.
            status: A `Status` to fill for the received message.

        Returns:
            The `Status` of the received message.

        Raises:
            MPIError: As for `Send` and `Recv`. If the send fails, the receive consumes no message.

        If cancelled, the send arrives whole or not at all, and the receive has consumed no message.
        """
        check_status(status)
        both = self._exchange(
            "Sendrecv", False, (sendbuf, dest, sendtag), (recvbuf, source, recvtag)
        )
        found: Status = (both if both.ready() else await both.wait()).result(status)
        return found

    async def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        """Send the object `sendobj` while receiving another, and return the received one.

        The other arguments are those of `Sendrecv`, except that `recvbuf` is not used. The errors
        are those of `send` and `recv`.

        If cancelled, the send arrives whole or not at all, and the receive has consumed no message.
        """
        check_status(status)
        both = self._exchange("sendrecv", True, (sendobj, dest, sendtag), (None, source, recvtag))
        return (both if both.ready() else await both.wait()).result(status)

    async def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Status:
        """Send the buffer spec `buf`, and receive into the same buffer.

        The other arguments, the result and the errors are those of `Sendrecv`.

        If cancelled, the send arrives whole or not at all, and the receive has consumed no message.
        """
        check_status(status)
        both = self._exchange(
            "Sendrecv_replace", False, (buf, dest, sendtag), (buf, source, recvtag)
        )
        found: Status = (both if both.ready() else await both.wait()).result(status)
        return found

    async def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        """Start to send one buffer while receiving into another.

        The arguments are those of `Sendrecv`. Starting waits for no other rank.

        Returns:
            A `Request` whose result is the `Status` of the received message. It raises the errors
            of `Sendrecv`, except that invalid arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        return await posted(
            self._exchange("Isendrecv", False, (sendbuf, dest, sendtag), (recvbuf, source, recvtag))
        )

    async def Isendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        """Start to send the buffer spec `buf`, and to receive into the same buffer.

        The other arguments are those of `Sendrecv`. Starting waits for no other rank.

        Returns:
            A `Request` whose result is the `Status` of the received message. It raises the errors
            of `Sendrecv`, except that invalid arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        return await posted(
            self._exchange("Isendrecv_replace", False, (buf, dest, sendtag), (buf, source, recvtag))
        )


async def posted(exchange: SendrecvOperation) -> Request:
    """Wait until the receive is posted, so that it matches before the caller's next one."""
    if exchange.copying is not None and not exchange.copying.done:
        try:
            await exchange.copying.wait()
        except BaseException:
            await exchange.give_up()
            raise
    return await request_of(exchange)
