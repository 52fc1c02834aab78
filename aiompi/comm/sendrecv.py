# cython: binding=True
"""The calls of `Comm` that send and receive at once.

If the send leaves at once, the call is a plain receive. Otherwise it is a `SendrecvOperation`.
"""

from collections.abc import Coroutine
from typing import Any

from aiompi.comm import point_to_point
from aiompi.comm.base import CommBase
from aiompi.comm.point_to_point import CommCall
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from aiompi.core.context import Context
from aiompi.core.operation import NONBLOCKING, OBJECT, Operation
from aiompi.core.receive import Receive
from aiompi.core.requests import Request, request_of
from aiompi.core.send import Send
from aiompi.core.status import Status, check_status
from aiompi.datatypes.decoder import recycle_buffer


class SendrecvOperation(Operation):
    """A send and a receive as one operation. If the send fails, the receive consumes nothing."""

    def start(self, context: Context, send: Send, receive: Receive) -> None:
        """Start both. This takes the place of ``__init__``."""
        self.setup(send.engine, send.name, send.rank, receive.peer_rank, receive.tag)
        self.context, self.send, self.receive = context, send, receive
        self.copying: Operation | None = None
        """What the receive waits for, if it is to overwrite the send's buffer."""
        replacing = receive.buffer is not None and receive.buffer.overlaps(send.payload)
        send.watch(self)
        receive.watch(self)
        context.start_send(send)
        if replacing and not send.detach().done:
            self.copying = send.detach()
            self.copying.watch(self)
        else:
            self._post()

    def arguments(self) -> str:
        return f"{self.send.arguments()}, {self.receive.arguments()}"

    def _post(self) -> None:
        if not self.receive.done:  # otherwise it is too late
            self.context.post(self.context.queues, self.receive)

    def child_finished(self, child: Operation) -> None:
        if child is self.copying:
            self._post()
        else:
            self._check()

    def _check(self) -> None:
        if self.send.error is not None:
            self._put_back()
        if self.send.done and self.receive.done and not self.done:
            self.finish(self.send.error or self.receive.error)

    def _put_back(self) -> None:
        if not self.receive.cancelled and self.receive.cancel() and not self.receive.done:
            self.receive.watch(self)

    def cancel(self) -> bool:
        if self.done and not self.cancelled and self.receive.recoverable():
            self.done = False
            self.error = None
        return Operation.cancel(self)

    def release(self) -> None:
        self.send.cancel()
        self._put_back()
        self._check()

    def withdraw(self) -> None:
        if not (self.send.is_envelope_sent() or self.receive.has_written()):
            Operation.withdraw(self)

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


def run_sendrecv(call: CommCall) -> Any:
    """The first step of every call of this module."""
    status = None if call.status is None else check_status(call.status)
    context, name, as_object = call.comm._here(), call._name, call.mode & OBJECT != 0
    dest = context.check_rank(name, "dest", call.dest, False)
    sendtag = context.check_tag(name, call.sendtag, False)
    payload = context.payload(name, call.sendbuf, as_object, dest)
    source = context.check_rank(name, "source", call.source, True)
    tag = context.check_tag(name, call.recvtag, True)
    buffer = context.room(name, call.recvbuf, as_object, source)
    if context.send_now(payload, dest, sendtag, context.send_flags):
        recycle_buffer(payload)
        if not call.mode & NONBLOCKING:
            value = call.receive(context, buffer, source, tag, status)
            recycle_buffer(buffer)
            return value
        receive = context.receive(name, buffer, source, tag)
        receive.after_send = dest != PROC_NULL
        return call.request_of(receive)
    send = context.new_send(name, payload, dest, sendtag, context.send_flags)
    both = SendrecvOperation.__new__(SendrecvOperation)
    both.start(context, send, context.new_receive(name, buffer, source, tag))
    if not call.mode & NONBLOCKING:
        return call.result_of(both, status)
    if both.copying is None:
        return call.request_of(both)
    call._inner = request_once_posted(both, both.copying)
    return None


class CommSendrecv(CommBase):
    """The calls of `Comm` that send and receive at once."""

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Coroutine[Any, Any, Status]:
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
        call = point_to_point.comm_call(self, "Sendrecv", run_sendrecv, 0)
        return call.sending(sendbuf, dest, sendtag).receiving(recvbuf, source, recvtag, status)

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Send the object `sendobj` while receiving another, and return the received one.

        The other arguments are those of `Sendrecv`, except that `recvbuf` is not used. The errors
        are those of `send` and `recv`.

        If cancelled, the send arrives whole or not at all, and the receive has consumed no message.
        """
        call = point_to_point.comm_call(self, "sendrecv", run_sendrecv, OBJECT)
        return call.sending(sendobj, dest, sendtag).receiving(None, source, recvtag, status)

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Coroutine[Any, Any, Status]:
        """Send the buffer spec `buf`, and receive into the same buffer.

        The other arguments, the result and the errors are those of `Sendrecv`.

        If cancelled, the send arrives whole or not at all, and the receive has consumed no message.
        """
        call = point_to_point.comm_call(self, "Sendrecv_replace", run_sendrecv, 0)
        return call.sending(buf, dest, sendtag).receiving(buf, source, recvtag, status)

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Coroutine[Any, Any, Request]:
        """Start to send one buffer while receiving into another.

        The arguments are those of `Sendrecv`. Starting waits for no other rank.

        Returns:
            A `Request` whose result is the `Status` of the received message. It raises the errors
            of `Sendrecv`, except that invalid arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        call = point_to_point.comm_call(self, "Isendrecv", run_sendrecv, NONBLOCKING)
        return call.sending(sendbuf, dest, sendtag).receiving(recvbuf, source, recvtag, None)

    def Isendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Coroutine[Any, Any, Request]:
        """Start to send the buffer spec `buf`, and to receive into the same buffer.

        The other arguments are those of `Sendrecv`. Starting waits for no other rank.

        Returns:
            A `Request` whose result is the `Status` of the received message. It raises the errors
            of `Sendrecv`, except that invalid arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        call = point_to_point.comm_call(self, "Isendrecv_replace", run_sendrecv, NONBLOCKING)
        return call.sending(buf, dest, sendtag).receiving(buf, source, recvtag, None)


async def request_once_posted(both: Operation, copying: Operation) -> Request:
    """Wait until the receive is posted, so that it matches before the caller's next one."""
    try:
        await copying.wait()
    except BaseException:
        await both.give_up()
        raise
    return await request_of(both)
