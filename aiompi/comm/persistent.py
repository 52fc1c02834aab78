"""Persistent requests: a send or receive whose arguments are given once and started many times."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from aiompi.comm.base import CommBase
from aiompi.comm.buffered import start_buffered
from aiompi.core.call_site import caller_site
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.operation import Operation
from aiompi.core.requests import Request, check_requests
from aiompi.core.wire import SYNCHRONOUS
from aiompi.datatypes.specs import pinned
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass


class Prequest(Request):
    """Can be awaited or waited for after each `Start`. It is no future, since it is done anew."""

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
        """Start the operation, with the buffer as it is now. If cancelled, it has still started."""
        await self._start().engine.yield_if_due()

    @classmethod
    async def Startall(cls, requests: Iterable["Prequest"]) -> None:
        """Start each request in order, or none if one of them can't be started."""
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
    """The arguments are checked here, and nothing starts until `Prequest.Start`."""

    def _send_init(self, name: str, buf: Any, dest: int, tag: int, flags: int) -> Prequest:
        buf = pinned(buf)
        self._live().new_send(name, buf, False, dest, tag, flags)
        return Prequest(lambda: self._live().send(name, buf, False, dest, tag, flags))

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """A persistent `Isend`."""
        return self._send_init("Send_init", buf, dest, tag, 0)

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """A persistent `Issend`."""
        return self._send_init("Ssend_init", buf, dest, tag, SYNCHRONOUS)

    def Rsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """A persistent `Irsend`."""
        return self._send_init("Rsend_init", buf, dest, tag, 0)

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        """A persistent `Ibsend`."""
        buf = pinned(buf)
        self._live().new_send("Bsend_init", buf, False, dest, tag, 0)
        return Prequest(lambda: start_buffered(self._live(), "Bsend_init", buf, False, dest, tag))

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        """A persistent `Irecv`."""
        buf = pinned(buf)
        self._live().new_receive("Recv_init", buf, False, source, tag)
        return Prequest(lambda: self._live().receive("Recv_init", buf, False, source, tag))
