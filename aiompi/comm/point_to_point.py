# cython: binding=True
"""The sends and receives of `Comm`. `aiompi.core.context.Context` checks and starts them.

A method only stores its arguments in a `CommCall`. When that is awaited, every send runs
`run_send`, and every receive `run_receive`.
"""

from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from aiompi._util.coroutine import InlineCoroutine, locked
from aiompi.comm.base import CommBase
from aiompi.comm.buffered import process_buffer
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from aiompi.core.context import Context
from aiompi.core.message import recycle_span
from aiompi.core.operation import BUFFERED, NONBLOCKING, OBJECT, Operation
from aiompi.core.receive import Discard, Receive, decoding_error
from aiompi.core.requests import Request, after_yield, request_for, request_of
from aiompi.core.send import Send
from aiompi.core.status import Status, check_status
from aiompi.core.wire import SYNCHRONOUS
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.decoder import recycle_buffer
from aiompi.errors import ArgumentValueError, PeerLeftError
from aiompi.leaf import objects

Done = Coroutine[Any, Any, None]
Started = Coroutine[Any, Any, Request]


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


class CommCall(InlineCoroutine):
    """The coroutine of a point-to-point call. Its first step calls ``run``.

    ``run`` returns the call's result, or sets ``_inner``. `sending` and `receiving` give the call
    the arguments that it has.
    """

    run: "Callable[[CommCall], Any]"
    comm: CommBase
    mode: int
    sendbuf: Any
    dest: Any
    sendtag: Any
    recvbuf: Any
    source: Any
    recvtag: Any
    status: Any

    def sending(self, data: Any, dest: Any, tag: Any) -> "CommCall":
        """Store the arguments of a send."""
        self.sendbuf, self.dest, self.sendtag = data, dest, tag
        return self

    def receiving(self, spec: Any, source: Any, tag: Any, status: Any) -> "CommCall":
        """Store the arguments of a receive."""
        self.recvbuf, self.source, self.recvtag, self.status = spec, source, tag, status
        return self

    def _begin(self) -> Any:
        global last_call
        try:
            value = self.run(self)
        finally:
            nothing: Any = None
            self.comm = self.sendbuf = self.recvbuf = self.status = nothing
        if self._inner is None:
            last_call = self
        return value

    def result_of(self, operation: Operation, status: Status | None) -> Any:
        """End a blocking call that has started ``operation``."""
        if operation.ready():
            return operation.result(status)
        self._inner = operation.later(status, self.comm)
        return None

    def request_of(self, operation: Operation) -> Request | None:
        """End a nonblocking call that has started ``operation``."""
        if operation.engine.must_yield():
            self._inner = after_yield(operation)
            return None
        return request_for(operation)

    def receive(
        self, context: Context, buffer: Buffer | None, source: int, tag: int, status: Status | None
    ) -> Any:
        """End a blocking call with a receive. It makes an operation only if it has to."""
        if not context.needs_operation(source):
            polled = context.poll_for(buffer, source, tag)
            if polled.received:
                return self.received(context, self._name, source, tag, status)
            if not polled.done:
                receive = context.receive(self._name, buffer, source, tag)
                self._inner = receive.later(status, self.comm)
                return None
        receive = context.receive(self._name, buffer, source, tag)
        value = self.result_of(receive, status)
        receive.recycle()
        return value

    def received(
        self, context: Context, name: str, source: int, tag: int, status: Status | None
    ) -> Any:
        """The result of a call for which the rank's `InlineReceive` has received."""
        global last_status
        polled = context.peer_table.inline_receive
        if status is not None:
            polled.fill(status)
        if not polled.as_object:
            found = last_status
            if objects.references(found) != 2:
                found = last_status = Status.__new__(Status)
            polled.fill(found)
            return found
        payload, polled.payload = polled.payload, None
        sender, sent_tag = polled.source, polled.tag
        assert payload is not None
        try:
            codec = context.codec
            value = codec.unpickled(payload) if polled.is_pickle else codec.decode(payload)
            recycle_span(payload)
            return value
        except Exception as cause:
            failed = context.new_receive(name, None, source, tag)
            error = decoding_error(failed.describe(), sender, sent_tag, cause)
        if status is not None:
            status.error = error.error_code
        failed.queues = context.queues
        failed.finish(error)
        return failed.result(None)  # which raises it as every error of an operation is raised


last_call: CommCall | None = None
"""A finished call. The next one uses it again if nothing else refers to it."""
last_status = Status()
"""The result of a receive. Most callers drop it, and then the next receive uses it again."""


def comm_call(comm: CommBase, name: str, run: Callable[[CommCall], Any], mode: int) -> CommCall:
    """The coroutine that does ``run`` when it is awaited."""
    global last_call
    call, last_call = last_call, None
    if call is None or objects.references(call) != 1:
        call = CommCall.__new__(CommCall)
        call._setup(name)
    call._name, call._awaited, call._started = name, False, False
    call.run = run
    call.comm, call.mode = comm, mode
    return call


def send_buffered(context: Context, name: str, payload: Buffer, dest: int, tag: int) -> Operation:
    """Start a buffered send. The answer is done once the message has left, or has been copied."""
    buffer, properties = context.send_buffer, context.properties
    if (buffer is None or buffer.attached is None) and properties and properties.session:
        buffer = properties.session.send_buffer
    if buffer is None or buffer.attached is None:
        owner: Any = context.owner
        buffer = owner.send_buffer or process_buffer()
    fits = buffer.limit is None or payload.size <= buffer.limit - buffer.used
    # It has no flags: not even the strict setting makes it wait.
    if fits and context.send_now(payload, dest, tag, 0):
        return context.peer_table.completed
    copying: Operation = buffer.start(context, context.new_send(name, payload, dest, tag, 0))
    return copying


def run_send(call: CommCall) -> Any:
    """The first step of every send."""
    context, name, mode = call.comm._here(), call._name, call.mode
    dest = context.check_rank(name, "dest", call.dest, False)
    tag = context.check_tag(name, call.sendtag, False)
    payload = context.payload(name, call.sendbuf, mode & OBJECT != 0, dest)
    if mode & BUFFERED:
        operation = send_buffered(context, name, payload, dest, tag)
    else:
        operation = context.send(name, payload, dest, tag, mode & SYNCHRONOUS)
    if not mode & NONBLOCKING:
        if operation is not context.peer_table.completed or context.engine.must_yield():
            call.result_of(operation, None)
            operation.recycle()
        recycle_buffer(payload)
        return None
    if mode & OBJECT and payload.borrowed and not operation.done:
        call._inner = request_once_copied(operation)
        return None
    recycle_buffer(payload)
    return call.request_of(operation)


async def request_once_copied(operation: Operation) -> Request:
    """Wait until a send no longer needs its caller's memory. Cancelling this cancels it."""
    copying = operation.detach() if isinstance(operation, Send) else operation
    if not copying.done:
        await copying.wait()
    return await request_of(operation)


def run_receive(call: CommCall) -> Any:
    """The first step of every receive."""
    status = None if call.status is None else check_status(call.status)
    context, name = call.comm._here(), call._name
    source = context.check_rank(name, "source", call.source, True)
    tag = context.check_tag(name, call.recvtag, True)
    buffer = context.room(name, call.recvbuf, call.mode & OBJECT != 0, source)
    if call.mode & NONBLOCKING:
        return call.request_of(context.receive(name, buffer, source, tag))
    value = call.receive(context, buffer, source, tag, status)
    recycle_buffer(buffer)
    return value


class CommPointToPoint(CommBase):
    """The sends and receives of `Comm`."""

    def Send(self, buf: Any, dest: int, tag: int = 0) -> Done:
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
        return comm_call(self, "Send", run_send, 0).sending(buf, dest, tag)

    def send(self, obj: Any, dest: int, tag: int = 0) -> Done:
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
        return comm_call(self, "send", run_send, OBJECT).sending(obj, dest, tag)

    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> Done:
        """As `Send`, and also wait until a receive has matched the message.

        If cancelled, the message arrives whole or not at all, and the buffer is free when the call
        raises.
        """
        return comm_call(self, "Ssend", run_send, SYNCHRONOUS).sending(buf, dest, tag)

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> Done:
        """As `send`, and also wait until a receive has matched the message.

        If cancelled, the message arrives whole or not at all.
        """
        return comm_call(self, "ssend", run_send, OBJECT | SYNCHRONOUS).sending(obj, dest, tag)

    def Rsend(self, buf: Any, dest: int, tag: int = 0) -> Done:
        """As `Send`. Unlike in MPI, it is no error if the receive has not been posted.

        If cancelled, the message arrives whole or not at all, and the buffer is free when the call
        raises.
        """
        return comm_call(self, "Rsend", run_send, 0).sending(buf, dest, tag)

    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Started:
        """Start to send a buffer, which must not change until the request is complete.

        The arguments are those of `Send`. Starting waits for no other rank. Sends that the receiver
        has no room for wait in this process, so only `Send` gives back-pressure.

        Returns:
            A `Request` whose result is None. It raises the errors of `Send`, except that invalid
            arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        return comm_call(self, "Isend", run_send, NONBLOCKING).sending(buf, dest, tag)

    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Started:
        """Start a synchronous send, which completes once a receive has matched it.

        The arguments are those of `Ssend`. Starting waits for no other rank.

        Returns:
            A `Request` whose result is None. It raises the errors of `Ssend`, except that invalid
            arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        return comm_call(self, "Issend", run_send, NONBLOCKING | SYNCHRONOUS).sending(
            buf, dest, tag
        )

    def Irsend(self, buf: Any, dest: int, tag: int = 0) -> Started:
        """As `Isend`. Unlike in MPI, it is no error if the receive has not been posted.

        If cancelled, the operation is cancelled too.
        """
        return comm_call(self, "Irsend", run_send, NONBLOCKING).sending(buf, dest, tag)

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Started:
        """Start to send a copy of an object, which may change as soon as this returns.

        The arguments are those of `send`. Starting waits for no other rank.

        Returns:
            A `Request` whose result is None. It raises the errors of `send`, except that invalid
            arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        return comm_call(self, "isend", run_send, OBJECT | NONBLOCKING).sending(obj, dest, tag)

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Started:
        """As `isend`, but the request completes only once a receive has matched the message.

        If cancelled, the operation is cancelled too.
        """
        return comm_call(self, "issend", run_send, OBJECT | NONBLOCKING | SYNCHRONOUS).sending(
            obj, dest, tag
        )

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> Done:
        """Send a copy of a buffer, without waiting for the receiver.

        The arguments are those of `Send`. After the call, this rank's event loop must still run to
        deliver the copy. An error in that delivery is logged to the ``aiompi`` logger.

        Raises:
            MPIError: With ``ERR_BUFFER``, if the copy would exceed the limit of `Attach_buffer`.

        If cancelled, the message arrives whole or not at all, and the buffer is free when the call
        raises.
        """
        return comm_call(self, "Bsend", run_send, BUFFERED).sending(buf, dest, tag)

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> Done:
        """As `Bsend`, for an object. The arguments are those of `send`.

        If cancelled, the message arrives whole or not at all.
        """
        return comm_call(self, "bsend", run_send, OBJECT | BUFFERED).sending(obj, dest, tag)

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Started:
        """Start a buffered send, which is complete once the buffer has been copied.

        The arguments are those of `Send`. Starting waits for no other rank.

        Returns:
            A `Request` whose result is None. It raises the errors of `Bsend`, except that invalid
            arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        return comm_call(self, "Ibsend", run_send, NONBLOCKING | BUFFERED).sending(buf, dest, tag)

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Started:
        """As `bsend`, returning a `Request` that is complete. The arguments are those of `send`.

        If cancelled, the message arrives whole or not at all.
        """
        return comm_call(self, "ibsend", run_send, OBJECT | NONBLOCKING | BUFFERED).sending(
            obj, dest, tag
        )

    def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Coroutine[Any, Any, Status]:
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
        return comm_call(self, "Recv", run_receive, 0).receiving(buf, source, tag, status)

    def recv(
        self,
        buf: Any = None,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Coroutine[Any, Any, Any]:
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
        return comm_call(self, "recv", run_receive, OBJECT).receiving(None, source, tag, status)

    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Started:
        """Start to receive a message into a buffer.

        The arguments are those of `Recv`. Starting waits for no other rank. The buffer belongs to
        the request until its result has been taken.

        Returns:
            A `Request` whose result is the message's `Status`. It raises the errors of `Recv`,
            except that invalid arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        return comm_call(self, "Irecv", run_receive, NONBLOCKING).receiving(buf, source, tag, None)

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Started:
        """Start to receive an object of any size.

        The arguments are those of `recv`. Starting waits for no other rank.

        Returns:
            A `Request` whose result is the object. It raises the errors of `recv`, except that
            invalid arguments are raised here.

        If cancelled, the operation is cancelled too.
        """
        call = comm_call(self, "irecv", run_receive, OBJECT | NONBLOCKING)
        return call.receiving(None, source, tag, None)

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
        context = self._here()
        source = context.check_rank("messages", "source", source, True)
        tag = context.check_tag("messages", tag, True)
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

    def __anext__(self) -> Coroutine[Any, Any, Received]:
        return locked(self._next())

    async def _next(self) -> Received:
        if self.source == PROC_NULL:
            raise StopAsyncIteration
        receive = receive_object(self.comm, self.source, self.tag)
        if not receive.ready():
            await receive.wait()
        if isinstance(receive.error, PeerLeftError) and receive.message is None:
            raise StopAsyncIteration
        status = Status()
        return Received(receive.result(status), status.source, status.tag)


def receive_object(comm: CommBase, source: int, tag: int) -> Receive:
    """Start the next receive of a `MessageIterator`."""
    return comm._here().receive("messages", None, source, tag)
