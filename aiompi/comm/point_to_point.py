# cython: binding=True
"""The sends and receives of `Comm`. `aiompi.core.context.Context` checks and starts them."""

from typing import Any, NamedTuple

from aiompi.comm.base import CommBase
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from aiompi.core.receive import Discard
from aiompi.core.requests import Request, after_yield, request_for
from aiompi.core.send import Send
from aiompi.core.status import Status, check_status
from aiompi.core.wire import SYNCHRONOUS
from aiompi.errors import ArgumentValueError, PeerLeftError


class Received(NamedTuple):
    """A message that `Comm.messages` yields.

    Attributes:
        data: The object.
        source: The rank that sent it.
        tag: Its tag.
    """

    data: Any
    source: int
    tag: int


Received.__module__ = "aiompi"


class CommPointToPoint(CommBase):
    """The sends and receives of `Comm`."""

    async def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        """Send a buffer, and wait until it may be changed.

        A message of up to ``AIOMPI_EAGER_LIMIT`` bytes is sent at once if the receiver has room for
        it in its ``AIOMPI_BUDGET``. Otherwise the call waits for that room or for a matching
        receive. A longer message always waits for its receive. The first message to a rank also
        waits for a turn of that rank's event loop, to connect. A completed send needs nothing more
        from its sender.

        Args:
            buf: A buffer spec; see `Comm`.
            dest: The rank to send to. With ``PROC_NULL`` the call sends nothing.
            tag: A number from 0 to 2**63 - 1, by which a receive can select the message.

        Raises:
            PeerLeftError: `dest` has left the job.
            ProcFailedError: `dest` has died.
            RevokedError: The communicator was revoked.
            MPIError: An argument is invalid. The error is also a `ValueError` or a `TypeError`.

        If cancelled, the message arrives whole or not at all: once its envelope has been sent, it
        is delivered from a private copy. `buf` is no longer in use when the call raises.
        """
        rest = self._here().send_inline("Send", buf, False, dest, tag, 0)
        if rest is not None:
            await rest.later(None)

    async def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        """Send an object, and wait until it may be changed.

        It completes and fails as `Send` does. No other task may change the arrays and bytearrays in
        the object until the call returns.

        Args:
            obj: The object; see `Comm`.
            dest: The rank to send to. With ``PROC_NULL`` the call sends nothing.
            tag: A number from 0 to 2**63 - 1, by which a receive can select the message.

        Raises:
            TypeError: The object can't be serialized. Nothing was sent.

        If cancelled, the message arrives whole or not at all.
        """
        rest = self._here().send_inline("send", obj, True, dest, tag, 0)
        if rest is not None:
            await rest.later(None)

    async def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        """As `Send`, and also wait until a receive has matched the message.

        If cancelled, the message arrives whole or not at all, and the buffer is free when the call
        raises.
        """
        rest = self._here().send_inline("Ssend", buf, False, dest, tag, SYNCHRONOUS)
        if rest is not None:
            await rest.later(None)

    async def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        """As `send`, and also wait until a receive has matched the message.

        If cancelled, the message arrives whole or not at all.
        """
        rest = self._here().send_inline("ssend", obj, True, dest, tag, SYNCHRONOUS)
        if rest is not None:
            await rest.later(None)

    async def Rsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        """As `Send`. Unlike in MPI, it is no error if the receive has not been posted.

        If cancelled, the message arrives whole or not at all, and the buffer is free when the call
        raises.
        """
        rest = self._here().send_inline("Rsend", buf, False, dest, tag, 0)
        if rest is not None:
            await rest.later(None)

    async def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        """Start to send a buffer, which must not change until the request is complete.

        The arguments are those of `Send`. Starting waits for no other rank. Sends that the receiver
        has no room for wait in this process, so only `Send` gives back-pressure.

        Returns:
            A `Request` whose result is None. It raises the errors of `Send`, except that invalid
            arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        send = self._here().send("Isend", buf, False, dest, tag, 0)
        return await after_yield(send) if send.engine.must_yield() else request_for(send)

    async def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        """Start a synchronous send, which completes once a receive has matched it.

        The arguments are those of `Ssend`. Starting waits for no other rank.

        Returns:
            A `Request` whose result is None. It raises the errors of `Ssend`, except that invalid
            arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        send = self._here().send("Issend", buf, False, dest, tag, SYNCHRONOUS)
        return await after_yield(send) if send.engine.must_yield() else request_for(send)

    async def Irsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        """As `Isend`. Unlike in MPI, it is no error if the receive has not been posted.

        If cancelled, the operation is cancelled too.
        """
        send = self._here().send("Irsend", buf, False, dest, tag, 0)
        return await after_yield(send) if send.engine.must_yield() else request_for(send)

    async def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        """Start to send a copy of an object, which may change as soon as this returns.

        The arguments are those of `send`. Starting waits for no other rank.

        Returns:
            A `Request` whose result is None. It raises the errors of `send`, except that invalid
            arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        send = self._here().send("isend", obj, True, dest, tag, 0)
        if send.payload.borrowed:
            await copied(send)
        return await after_yield(send) if send.engine.must_yield() else request_for(send)

    async def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        """As `isend`, but the request completes only once a receive has matched the message.

        If cancelled, the operation is cancelled too.
        """
        send = self._here().send("issend", obj, True, dest, tag, SYNCHRONOUS)
        if send.payload.borrowed:
            await copied(send)
        return await after_yield(send) if send.engine.must_yield() else request_for(send)

    async def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Status:
        """Receive a message into a buffer.

        A message goes to the earliest posted receive that matches its source and tag. Two messages
        from one sender that match the same receive arrive in the order in which they were sent.

        Args:
            buf: A writable buffer spec; see `Comm`. It may be longer than the message.
            source: The rank to receive from, or ``ANY_SOURCE``. With ``PROC_NULL`` the call
                completes at once and receives nothing.
            tag: The tag that the message must have, or ``ANY_TAG``.
            status: A `Status` to fill with the message's source, tag and length.

        Returns:
            The message's `Status`.

        Raises:
            TruncateError: The message is longer than the buffer. It is consumed, and the buffer is
                unchanged.
            MismatchError: The message has another element type, or is an object. It is consumed,
                and the buffer is unchanged.
            PeerLeftError: `source` has left the job, and none of its messages matches. A receive
                from ``ANY_SOURCE`` goes on waiting.
            ProcFailedError: `source` has died. With ``ANY_SOURCE``: some rank has died, and
                `Ack_failed` has not acknowledged that.
            RevokedError: The communicator was revoked.
            MPIError: An argument is invalid. The error is also a `ValueError` or a `TypeError`.

        If cancelled, it has consumed no message. One that it had matched, even a complete one, goes
        back ahead of all later messages that are still unmatched. The contents of `buf` are then
        undefined.
        """
        if status is not None:
            check_status(status)
        receive = self._here().receive("Recv", buf, False, source, tag)
        found: Status = receive.collect(status) if receive.ready() else await receive.later(status)
        return found

    async def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        """Receive an object of any size.

        It matches messages, and fails for a rank that is gone, as `Recv` does.

        Args:
            buf: Accepted as in mpi4py, and not used.
            source: The rank to receive from, or ``ANY_SOURCE``. With ``PROC_NULL`` the call
                completes at once and receives nothing.
            tag: The tag that the message must have, or ``ANY_TAG``.
            status: A `Status` to fill with the message's source, tag and length.

        Returns:
            The object, or None for ``PROC_NULL``.

        Raises:
            MismatchError: The message was sent as a buffer. It is consumed.
            MPIError: The message can't be decoded. It is consumed, and the error has its ``source``
                and ``tag``.

        If cancelled, it has consumed no message.
        """
        if status is not None:
            check_status(status)
        receive = self._here().receive("recv", None, True, source, tag)
        return receive.collect(status) if receive.ready() else await receive.later(status)

    async def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        """Start to receive a message into a buffer.

        The arguments are those of `Recv`. Starting waits for no other rank. The buffer belongs to
        the request until its result has been taken.

        Returns:
            A `Request` whose result is the message's `Status`. It raises the errors of `Recv`,
            except that invalid arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        receive = self._here().receive("Irecv", buf, False, source, tag)
        return await after_yield(receive) if receive.engine.must_yield() else request_for(receive)

    async def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        """Start to receive an object of any size.

        The arguments are those of `recv`. Starting waits for no other rank.

        Returns:
            A `Request` whose result is the object. It raises the errors of `recv`, except that
            invalid arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        receive = self._here().receive("irecv", None, True, source, tag)
        return await after_yield(receive) if receive.engine.must_yield() else request_for(receive)

    def messages(self, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> "MessageIterator":
        """Iterate over incoming objects with ``async for``.

        The iterator never reads ahead, so ``break`` and cancellation lose nothing, and two
        iterators get different messages. If a message can't be decoded, the error has its
        ``source`` and ``tag``, and the same iterator can go on. With a named `source`, it ends when
        that rank has left and its messages have been received.

        Args:
            source: The rank to receive from, or ``ANY_SOURCE``. With ``PROC_NULL`` the call
                completes at once and receives nothing.
            tag: The tag that the message must have, or ``ANY_TAG``.

        Returns:
            An asynchronous iterator. Each item has ``data``, ``source`` and ``tag``.
        """
        self._here().new_receive("messages", None, True, source, tag)
        return MessageIterator(self, source, tag)

    def discard(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, *, ttl: float = 600) -> None:
        """Drop the next matching message, whether it has arrived or is still to come.

        Use it for the reply to a call that has timed out. It returns at once.

        Args:
            source: The rank that sends the message, or ``ANY_SOURCE``.
            tag: The message's tag, or ``ANY_TAG``.
            ttl: After this many seconds, or once `source` is gone, nothing is dropped.

        Raises:
            MPIError: An argument is invalid. The error is also a `ValueError` or a `TypeError`.
        """
        if not (isinstance(ttl, int | float) and ttl >= 0):
            raise ArgumentValueError(f"discard: ttl={ttl!r}; give a number of seconds, 0 or more")
        context = self._here()
        receive = context.new_probe(Discard, "discard", source, tag)
        context.post(context.queues, receive)
        context.expire(receive, ttl)


class MessageIterator:
    """The iterator of `Comm.messages`."""

    def __init__(self, comm: CommBase, source: Any, tag: Any) -> None:
        self.comm = comm
        self.source = source
        self.tag = tag

    def __aiter__(self) -> "MessageIterator":
        return self

    async def __anext__(self) -> Received:
        if self.source == PROC_NULL:
            raise StopAsyncIteration
        receive = self.comm._live().receive("messages", None, True, self.source, self.tag)
        if not receive.ready():
            await receive.wait()
        if isinstance(receive.error, PeerLeftError) and receive.message is None:
            raise StopAsyncIteration
        status = Status()
        return Received(receive.result(status), status.source, status.tag)


async def copied(send: Send) -> None:
    """Wait until ``send`` no longer needs its caller's memory. Cancelling this cancels it."""
    copying = send.detach()
    if not copying.done:
        await copying.wait()
