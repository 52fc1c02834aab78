# cython: binding=True
"""Persistent requests: a send or receive whose arguments are given once and started many times."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any

from aiompi.comm.base import CommBase
from aiompi.comm.point_to_point import send_buffered
from aiompi.core import requests as core_requests
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.operation import BUFFERED, Operation, receive_arguments
from aiompi.core.progress import ProgressEngine
from aiompi.core.requests import Request, RequestCall, check_requests
from aiompi.core.wire import SYNCHRONOUS
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass

RECEIVE = -1
"""In place of the mode of a send."""
last_startall = 0


class PersistentCall:
    """The checked arguments of a persistent request, with its buffer decoded."""

    def __init__(self, comm: CommBase, name: str, mode: int, buf: Any, peer: Any, tag: Any) -> None:
        self.comm, self.name, self.mode = comm, name, mode
        context, receives = self.comm._here(), self.mode == RECEIVE
        self.rank = context.rank
        self.peer = context.check_rank(name, "source" if receives else "dest", peer, receives)
        self.tag = context.check_tag(name, tag, receives)
        if receives:
            self.buffer = context.room(name, buf, False, self.peer)
        else:
            self.buffer = context.payload(name, buf, False, self.peer)

    def describe(self) -> str:
        """The call, for error messages."""
        if self.mode == RECEIVE:
            return f"{self.name}({receive_arguments(self.peer, self.tag)}) on rank {self.rank}"
        return f"{self.name}(dest={self.peer}, tag={self.tag}) on rank {self.rank}"

    def start(self) -> Operation:
        """Start the send or the receive."""
        context = self.comm._here()
        if self.peer >= context.targets.size:  # ``COMM_WORLD`` stands for another job by now
            context.check_rank(self.name, "rank", self.peer, False)
        if self.mode == RECEIVE:
            return context.receive(self.name, self.buffer, self.peer, self.tag)
        assert self.buffer is not None
        if self.mode == BUFFERED:
            return send_buffered(context, self.name, self.buffer, self.peer, self.tag)
        return context.send(self.name, self.buffer, self.peer, self.tag, self.mode)


class Prequest(Request):
    """A send or a receive whose arguments are given once, and which is started many times.

    `Comm.Send_init`, `Comm.Recv_init` and their variants make one. After each `Start`, await it or
    use any ``Wait`` or ``Test`` method of `Request`. It is true until `Free`. It is not an asyncio
    future, because it completes more than once.

    ``Prequest(request)`` makes a second handle. Wait for a `Start` on the handle that made it.
    """

    _asyncio_future_blocking = None  # type: ignore[assignment]

    def __init__(self, source: PersistentCall | Request | None = None) -> None:
        self._call: PersistentCall | None = None
        self._startall = 0
        """The number of the last `Startall` that it was given to."""
        if isinstance(source, PersistentCall):
            self._hold(None)
            self._call = source
        else:
            Request.__init__(self, source)
            self._call = call_of(source) if isinstance(source, Prequest) else None

    def __bool__(self) -> bool:
        return self._call is not None

    def _check_startable(self) -> PersistentCall:
        call = self._call
        if call is None:
            raise ArgumentValueError("Start: the request is null or was freed", ErrorClass.REQUEST)
        if self._active and self._operation is not None and not self.cancelled():
            raise ArgumentValueError(
                f"Start: {call.describe()} is still active; wait for it first", ErrorClass.REQUEST
            )
        return call

    def _start(self) -> ProgressEngine:
        previous, operation = self._operation, self._check_startable().start()
        if operation is previous:  # the rank's ``completed``
            self._active = True
        else:
            self._begin(operation)
            if previous is not None:
                previous.recycle()
        return operation.engine

    def Start(self) -> Coroutine[Any, Any, None]:
        """Start the operation, with the buffer as it is now.

        Raises:
            ValueError: The request is null, was freed, or is still active.

        If cancelled, the operation has still started.
        """
        return core_requests.request_call("Start", start_one, self, None, False)

    @classmethod
    def Startall(cls, requests: Iterable["Prequest"]) -> Coroutine[Any, Any, None]:
        """Start several persistent requests, in order.

        Args:
            requests: The requests, each at most once.

        Raises:
            ValueError: A request is null, freed, still active, or given twice. None was started.
            TypeError: A request is not persistent. None was started.

        If cancelled, the operations have still started.
        """
        return core_requests.request_call("Startall", start_all, requests, None, False)

    def Free(self) -> None:
        """Make the request null. An operation that is active goes on."""
        Request.Free(self)
        self._call = None


def call_of(request: Prequest) -> PersistentCall | None:
    """The arguments of another handle."""
    return request._call


def start_one(call: RequestCall, given: Any, unused: None) -> None:
    """The first step of `Prequest.Start`."""
    request: Prequest = given
    engine = request._start()
    if engine.must_yield():
        call._inner = engine.yield_now()


def start_all(call: RequestCall, given: Any, unused: None) -> None:
    """The first step of `Prequest.Startall`."""
    global last_startall
    last_startall += 1
    requests: tuple[Any, ...] = check_requests(given, None)
    for each in requests:
        if not isinstance(each, Prequest):
            raise ArgumentTypeError(f"{each!r} is not persistent", ErrorClass.REQUEST)
        request = each
        request._check_startable()
        if request._startall == last_startall:
            raise ArgumentValueError("Startall: a request is given twice", ErrorClass.REQUEST)
        request._startall = last_startall
    engine = None
    for request in requests:
        engine = request._start()
    if engine is None:
        call._inner = asyncio.sleep(0)
    elif engine.must_yield():
        call._inner = engine.yield_now()


class CommPersistent(CommBase):
    """The calls of `Comm` that make persistent requests."""

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Isend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return Prequest(PersistentCall(self, "Send_init", 0, buf, dest, tag))

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Issend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return Prequest(PersistentCall(self, "Ssend_init", SYNCHRONOUS, buf, dest, tag))

    def Rsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Irsend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return Prequest(PersistentCall(self, "Rsend_init", 0, buf, dest, tag))

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Ibsend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return Prequest(PersistentCall(self, "Bsend_init", BUFFERED, buf, dest, tag))

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        """Make a persistent `Irecv`.

        The arguments are those of `Recv`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return Prequest(PersistentCall(self, "Recv_init", RECEIVE, buf, source, tag))
