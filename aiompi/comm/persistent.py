# cython: binding=True
"""Persistent requests: calls whose arguments are given once, and which are started many times.

This module has `Prequest`, and the plain sends and receives. `aiompi.comm.partitioned` and
`aiompi.comm.persistent_collective` have the other calls, and are loaded on first use.
"""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any

from aiompi.comm.base import CommBase
from aiompi.comm.point_to_point import send_buffered
from aiompi.core import requests as core_requests
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.operation import BUFFERED, Completed, Operation, receive_arguments
from aiompi.core.requests import Request, RequestCall, check_requests
from aiompi.core.wire import SYNCHRONOUS
from aiompi.datatypes.device import StagedBuffer
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError

RECEIVE = -1
"""In place of the mode of a send."""
last_startall = 0


class PersistentCall:
    """What a `Prequest` starts. An ``operation`` is that of the request, or None if inactive."""

    comm: CommBase
    name: str

    def describe(self) -> str:
        """The call, for error messages."""
        raise NotImplementedError

    def start(self) -> Operation:
        """Start it once."""
        raise NotImplementedError

    def on_free(self, operation: Operation | None) -> None:
        """The request is being freed."""

    def ready_range(self, name: str, operation: Operation | None, low: Any, high: Any) -> None:
        """`Prequest.Pready_range`."""
        raise self._refusal(name, "Psend_init")

    def ready_list(self, operation: Operation | None, partitions: Any) -> None:
        """`Prequest.Pready_list`."""
        raise self._refusal("Pready_list", "Psend_init")

    def has_arrived(self, operation: Operation | None, partition: Any) -> bool:
        """`Prequest.Parrived`."""
        raise self._refusal("Parrived", "Precv_init")

    def _refusal(self, name: str, wanted: str) -> MPIError:
        return ArgumentValueError(
            f"{name} needs a request from {wanted}, not {self.describe()}", ErrorClass.REQUEST
        )


class PersistentMessage(PersistentCall):
    """The checked arguments of a send or a receive, with its buffer decoded."""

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
        if self.mode == RECEIVE:
            return f"{self.name}({receive_arguments(self.peer, self.tag)}) on rank {self.rank}"
        return f"{self.name}(dest={self.peer}, tag={self.tag}) on rank {self.rank}"

    def start(self) -> Operation:
        context = self.comm._here()
        if self.peer >= context.targets.size:  # ``COMM_WORLD`` stands for another job by now
            context.check_rank(self.name, "rank", self.peer, False)
        assert self.buffer is not None
        if self.buffer.nbytes != self.buffer.size and isinstance(self.buffer, StagedBuffer):
            self.buffer = self.buffer.renewed()
        if self.mode == RECEIVE:
            return context.receive(self.name, self.buffer, self.peer, self.tag)
        if self.mode == BUFFERED:
            return send_buffered(context, self.name, self.buffer, self.peer, self.tag)
        return context.send(self.name, self.buffer, self.peer, self.tag, self.mode)


class Prequest(Request):
    """A call whose arguments are given once, and which is started many times.

    The methods that end in ``_init`` make one: see `Comm.Send_init`, `Comm.Psend_init` and
    `Comm.Allreduce_init`. After each `Start`, await it or use any ``Wait`` or ``Test`` method of
    `Request`. It is true until `Free`. It is not an asyncio future, because it completes more than
    once.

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

    def _check_startable(self) -> None:
        if self._call is None or self._active:
            self._refuse_start()

    def _refuse_start(self) -> None:
        """Raise, unless the last start was cancelled."""
        call = self._known_call("Start")
        if self._operation is not None and not self.cancelled():
            raise ArgumentValueError(
                f"Start: {call.describe()} is still active; wait for it first", ErrorClass.REQUEST
            )

    def _start(self) -> None:
        self._check_startable()
        call, previous = self._call, self._operation
        assert call is not None
        if previous is not None and type(previous) is not Completed:
            self._operation, self._active = None, False
            previous.recycle()
            previous = None  # so that this start can use the same object
        operation = call.start()
        if operation is previous:  # the rank's ``completed``
            self._active = True
        else:
            self._begin(operation)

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

    def Pready(self, partition: int) -> Coroutine[Any, Any, None]:
        """Send one partition of a started `Comm.Psend_init`, without waiting for the receiver.

        Don't change the partition until the request is complete. If the send has failed or was
        cancelled, this does nothing, and waiting for the request tells of that.

        Args:
            partition: Its number, from 0.

        Raises:
            ValueError: The request is no active partitioned send, it has no such partition, or
                the partition has been marked ready since the last `Start`.

        If cancelled, the partition is still sent.
        """
        return core_requests.request_call("Pready", ready_one, self, partition, False)

    def Pready_range(self, partition_low: int, partition_high: int) -> Coroutine[Any, Any, None]:
        """`Pready` for ``partition_low`` to ``partition_high``, both included, as one message.

        If it raises, no partition was marked. If cancelled, the partitions are still sent.
        """
        bounds = partition_low, partition_high
        return core_requests.request_call("Pready_range", ready_between, self, bounds, False)

    def Pready_list(self, partitions: Iterable[int]) -> Coroutine[Any, Any, None]:
        """`Pready` for each of ``partitions``. Consecutive numbers are sent as one message.

        If it raises, no partition was marked. If cancelled, the partitions are still sent.
        """
        return core_requests.request_call("Pready_list", ready_listed, self, partitions, False)

    def Parrived(self, partition: int) -> bool:
        """Poll once, and return whether a partition of a `Comm.Precv_init` is in the buffer.

        The request stays active. One that is null or inactive gives True.

        Args:
            partition: Its number, from 0, among the receiver's own partitions.

        Raises:
            ValueError: The request is no partitioned receive, or has no such partition.
            MPIError: The partition will never arrive, since the receive failed or was cancelled.
        """
        call = self._call
        return call is None or call.has_arrived(self._started(), partition)

    def _started(self) -> Operation | None:
        return self._operation if self._active else None

    def _known_call(self, name: str) -> PersistentCall:
        if self._call is None:
            raise ArgumentValueError(
                f"{name}: the request is null or was freed", ErrorClass.REQUEST
            )
        return self._call

    def Free(self) -> None:
        """Make the request null. This is local, and an operation that is active goes on.

        A partitioned send with partitions that are not ready can't go on, so it is cancelled.
        """
        call, self._call = self._call, None
        if call is not None:
            call.on_free(self._started())
        Request.Free(self)


def call_of(request: Prequest) -> PersistentCall | None:
    """The arguments of another handle."""
    return request._call


def start_one(call: RequestCall, given: Any, unused: None) -> None:
    """The first step of `Prequest.Start`."""
    request: Prequest = given
    request._start()
    yield_if_due(call, request)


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
    for request in requests:
        request._start()
    if requests:
        yield_if_due(call, requests[0])
    else:
        call._inner = asyncio.sleep(0)


def ready_one(call: RequestCall, given: Any, partition: Any) -> None:
    """The first step of `Prequest.Pready`."""
    request: Prequest = given
    request._known_call("Pready").ready_range("Pready", request._started(), partition, partition)
    yield_if_due(call, request)


def ready_between(call: RequestCall, given: Any, bounds: Any) -> None:
    """The first step of `Prequest.Pready_range`."""
    request: Prequest = given
    low, high = bounds
    request._known_call("Pready_range").ready_range("Pready_range", request._started(), low, high)
    yield_if_due(call, request)


def ready_listed(call: RequestCall, given: Any, partitions: Any) -> None:
    """The first step of `Prequest.Pready_list`."""
    request: Prequest = given
    request._known_call("Pready_list").ready_list(request._started(), partitions)
    yield_if_due(call, request)


def yield_if_due(call: RequestCall, request: Prequest) -> None:
    """End a call that waits for nothing, after its request has been started."""
    assert request._operation is not None
    if request._operation.engine.must_yield():
        call._inner = request._operation.engine.yield_now()


class CommPersistent(CommBase):
    """The calls of `Comm` that make persistent sends and receives."""

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Isend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return Prequest(PersistentMessage(self, "Send_init", 0, buf, dest, tag))

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Issend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return Prequest(PersistentMessage(self, "Ssend_init", SYNCHRONOUS, buf, dest, tag))

    def Rsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Irsend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return Prequest(PersistentMessage(self, "Rsend_init", 0, buf, dest, tag))

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Ibsend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return Prequest(PersistentMessage(self, "Bsend_init", BUFFERED, buf, dest, tag))

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        """Make a persistent `Irecv`.

        The arguments are those of `Recv`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return Prequest(PersistentMessage(self, "Recv_init", RECEIVE, buf, source, tag))
