"""The calls of `Comm` that send and receive at once."""

from functools import partial
from typing import Any

from aiompi.comm.base import CommBase
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.requests import Request, request_of
from aiompi.core.sendrecv import SendrecvOperation
from aiompi.core.status import Status, check_status


class CommExchanges(CommBase):
    """Cancelling one of these cancels its send and its receive, each by its own rule."""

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
        """Send one buffer while receiving into another, and return the receive's `Status`."""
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
        """Send one object while receiving another, which is returned."""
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
        """Send a buffer and receive into it, and return the receive's `Status`."""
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
        """Start a `Sendrecv`."""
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
        """Start a `Sendrecv_replace`."""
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
