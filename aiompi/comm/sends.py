# cython: binding=True
"""The sends of `Comm`, in standard, synchronous and ready mode."""

from typing import Any

from aiompi.comm.base import CommBase
from aiompi.core.requests import Request, after_yield, request_for
from aiompi.core.send import Send
from aiompi.core.wire import SYNCHRONOUS


class CommSends(CommBase):
    """A cancelled send arrives whole or not at all, and stops using its buffer before it raises."""

    async def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        """Send a buffer, and wait until it may be changed."""
        rest = self._here().send_inline("Send", buf, False, dest, tag, 0)
        if rest is not None:
            await rest.later(None)

    async def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        """Send an object. Its arrays are borrowed until this returns."""
        rest = self._here().send_inline("send", obj, True, dest, tag, 0)
        if rest is not None:
            await rest.later(None)

    async def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        """As `Send`, and also wait until a receive has matched the message."""
        rest = self._here().send_inline("Ssend", buf, False, dest, tag, SYNCHRONOUS)
        if rest is not None:
            await rest.later(None)

    async def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        """As `send`, and also wait until a receive has matched the message."""
        rest = self._here().send_inline("ssend", obj, True, dest, tag, SYNCHRONOUS)
        if rest is not None:
            await rest.later(None)

    async def Rsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        """As `Send`. It is no error if the receive has not been posted."""
        rest = self._here().send_inline("Rsend", buf, False, dest, tag, 0)
        if rest is not None:
            await rest.later(None)

    async def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        """Start to send a buffer, which must not change until the request is complete."""
        send = self._here().send("Isend", buf, False, dest, tag, 0)
        return await after_yield(send) if send.engine.must_yield() else request_for(send)

    async def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        """As `Isend`; the request completes only once a receive has matched the message."""
        send = self._here().send("Issend", buf, False, dest, tag, SYNCHRONOUS)
        return await after_yield(send) if send.engine.must_yield() else request_for(send)

    async def Irsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        """As `Isend`. It is no error if the receive has not been posted."""
        send = self._here().send("Irsend", buf, False, dest, tag, 0)
        return await after_yield(send) if send.engine.must_yield() else request_for(send)

    async def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        """Start to send a copy of an object, which may change as soon as this returns."""
        send = self._here().send("isend", obj, True, dest, tag, 0)
        if send.payload.borrowed:
            await copied(send)
        return await after_yield(send) if send.engine.must_yield() else request_for(send)

    async def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        """As `isend`; the request completes only once a receive has matched the message."""
        send = self._here().send("issend", obj, True, dest, tag, SYNCHRONOUS)
        if send.payload.borrowed:
            await copied(send)
        return await after_yield(send) if send.engine.must_yield() else request_for(send)


async def copied(send: Send) -> None:
    """Wait until ``send`` no longer needs its caller's memory. Cancelling this cancels it."""
    detachment = send.detach()
    if not detachment.done:
        await detachment.wait()
