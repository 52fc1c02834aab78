"""Persistent requests: a send or receive whose arguments are given once and started many times."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from aiompi._util.call_site import caller_site
from aiompi.comm.base import CommBase
from aiompi.comm.buffered import start_buffered
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.operation import Operation
from aiompi.core.requests import Request, check_requests
from aiompi.core.wire import SYNCHRONOUS
from aiompi.datatypes.specs import pinned
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass


class Prequest(Request):
    """A send or a receive whose arguments are given once, and which is started many times.

    `Comm.Send_init`, `Comm.Recv_init` and their variants make one. After each `Start`, await it or
    use any ``Wait`` or ``Test`` method of `Request`. It is true until `Free`. It is not an asyncio
    future, because it completes more than once.

    ``Prequest(request)`` makes a second handle. Wait for a `Start` on the handle that made it.
    """

    _asyncio_future_blocking = None  # type: ignore[assignment]

    def __init__(self, source: Callable[[], Operation] | Request | None = None) -> None:
        self._starter: Callable[[], Operation] | None
        if isinstance(source, Request):
            super().__init__(source)
            self._starter = source._starter if isinstance(source, Prequest) else None
        else:
            super().__init__()
            self._starter = source

    def __bool__(self) -> bool:
        return self._starter is not None

    def _check_startable(self) -> Callable[[], Operation]:
        if self._starter is None:
            raise ArgumentValueError("Start: the request is null or was freed", ErrorClass.REQUEST)
        if self._active and self._operation is not None and not self.cancelled():
            raise ArgumentValueError(
                f"Start: {self._operation.describe()} is still active; wait for it first",
                ErrorClass.REQUEST,
            )
        return self._starter

    def _start(self) -> Operation:
        operation = self._check_startable()()
        operation.site = caller_site()
        self._operation, self._active, self._observed = operation, True, False
        return operation

    async def Start(self) -> None:
        """Start the operation, with the buffer as it is now.

        Raises:
            ValueError: The request is null, was freed, or is still active.

        If cancelled, the operation has still started.
        """
        await self._start().engine.yield_if_due()

    @classmethod
    async def Startall(cls, requests: Iterable["Prequest"]) -> None:
        """Start several persistent requests, in order.

        Args:
            requests: The requests, each at most once.

        Raises:
            ValueError: A request is null, freed, still active, or given twice. None was started.
            TypeError: A request is not persistent. None was started.

        If cancelled, the operations have still started.
        """
        persistent: dict[int, Prequest] = {}
        for request in check_requests(requests, None):
            if not isinstance(request, Prequest):
                raise ArgumentTypeError(f"{request!r} is not persistent", ErrorClass.REQUEST)
            request._check_startable()
            if id(request) in persistent:
                raise ArgumentValueError("Startall: a request is given twice", ErrorClass.REQUEST)
            persistent[id(request)] = request
        operations = [request._start() for request in persistent.values()]
        await (operations[0].engine.yield_if_due() if operations else asyncio.sleep(0))

    def Free(self) -> None:
        """Make the request null. An operation that is active goes on."""
        super().Free()
        self._starter = None


class CommPersistent(CommBase):
    """The calls of `Comm` that make persistent requests."""

    def _send_init(self, name: str, buf: Any, dest: int, tag: int, flags: int) -> Prequest:
        buf = pinned(buf)
        self._live().new_send(name, buf, False, dest, tag, flags)
        return Prequest(lambda: self._live().send(name, buf, False, dest, tag, flags))

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Isend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return self._send_init("Send_init", buf, dest, tag, 0)

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Issend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return self._send_init("Ssend_init", buf, dest, tag, SYNCHRONOUS)

    def Rsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Irsend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        return self._send_init("Rsend_init", buf, dest, tag, 0)

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """Make a persistent `Ibsend`.

        The arguments are those of `Send`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        buf = pinned(buf)
        self._live().new_send("Bsend_init", buf, False, dest, tag, 0)
        return Prequest(lambda: start_buffered(self._live(), "Bsend_init", buf, False, dest, tag))

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        """Make a persistent `Irecv`.

        The arguments are those of `Recv`, and are checked now.

        Returns:
            An inactive `Prequest`. Each `Prequest.Start` uses the buffer as it is then.
        """
        buf = pinned(buf)
        self._live().new_receive("Recv_init", buf, False, source, tag)
        return Prequest(lambda: self._live().receive("Recv_init", buf, False, source, tag))
