"""Buffered mode: sends that complete as soon as they have a private copy.

aiompi allocates the copies itself. An attached buffer only sets a limit on them.
"""

import asyncio
from functools import partial
from typing import Any

from aiompi._util.call_site import caller_site
from aiompi._util.introspection import entry_point
from aiompi.comm.base import CommBase, current_rank
from aiompi.core.context import Context
from aiompi.core.futures import log_error
from aiompi.core.operation import Operation, WaitSet
from aiompi.core.requests import Request, request_of
from aiompi.core.send import Send
from aiompi.datatypes.decoder import decode
from aiompi.datatypes.specs import as_array
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError

BSEND_OVERHEAD = 0


class BufferAutomatic:
    """The type of ``BUFFER_AUTOMATIC``."""

    __module__ = "aiompi"

    def __new__(cls) -> "BufferAutomatic":
        return BUFFER_AUTOMATIC  # it is compared by identity

    def __reduce__(self) -> str:
        return "BUFFER_AUTOMATIC"

    def __repr__(self) -> str:
        return "BUFFER_AUTOMATIC"

    def __int__(self) -> int:
        return -2


BUFFER_AUTOMATIC: BufferAutomatic = object.__new__(BufferAutomatic)


def writable_size(buf: Any) -> int:
    """The length in bytes of a buffer that is being attached, or an argument error."""
    buffer = decode(buf, None, -1, 0, True)
    return as_array(buf, True)[0].nbytes if buffer is None else buffer.size


class SendBuffer:
    """What was attached, and the buffered sends that are still in this process."""

    def __init__(self) -> None:
        self.attached: Any = None
        self.limit: int | None = None
        self.used = 0
        self.sends: dict[Operation, int] = {}

    def attach(self, buf: Any) -> None:
        """Set the limit."""
        if self.attached is not None:
            raise ArgumentValueError("a buffer is attached already; detach it", ErrorClass.BUFFER)
        automatic = buf is None or buf is BUFFER_AUTOMATIC
        self.limit = None if automatic else writable_size(buf)
        self.attached = BUFFER_AUTOMATIC if automatic else buf

    def start(self, context: Context, send: Send) -> Operation:
        """Start a send, or refuse it. The answer is done once the message has been copied."""
        nbytes = send.payload.size
        if self.limit is not None and self.used + nbytes > self.limit:
            raise MPIError(
                f"{send.describe()}: {nbytes} bytes don't fit the attached buffer, which has "
                f"{self.limit - self.used} of {self.limit} free",
                ErrorClass.BUFFER,
            )
        send.buffered = True
        self.used += nbytes
        self.sends[send] = nbytes
        send.watch(partial(self._on_sent, send))
        if not context.start_send(send).done:
            send.site = caller_site()
        return send.detach()

    def _on_sent(self, send: Operation) -> None:
        self.used -= self.sends.pop(send)
        if send.site is not None:  # the call has returned, so nobody else can see an error
            log_error(send)

    async def start_flush(self) -> Request:
        """A request that completes when the present sends have left."""
        if self.sends:
            return await request_of(WaitSet(list(self.sends), len(self.sends), False))
        rank = current_rank()
        if rank is not None:
            return await request_of(rank.peer_table.completed)
        await asyncio.sleep(0)
        return Request()

    async def flush(self) -> None:
        """Wait until the present sends have left."""
        if self.sends:
            request = await self.start_flush()
            if not request.done():
                await request.Wait()
        elif (rank := current_rank()) is None:
            await asyncio.sleep(0)
        elif rank.peer_table.engine.must_yield():
            await rank.peer_table.engine.yield_now()

    async def detach(self) -> Any:
        """Flush, then lift the limit and return what was attached."""
        await self.flush()
        attached, self.attached, self.limit = self.attached, None, None
        return attached


_before_join = SendBuffer()


def process_buffer() -> SendBuffer:
    """The buffer of the communicators that have none of their own."""
    global _before_join
    rank = current_rank()
    if rank is None:
        return _before_join
    if rank.send_buffer is None:
        rank.send_buffer, _before_join = _before_join, SendBuffer()
    buffer: SendBuffer = rank.send_buffer
    return buffer


class CommBuffered(CommBase):
    """The calls of `Comm` that attach and flush a buffer."""

    def _send_buffer(self) -> SendBuffer:
        context = self._live()
        if context.send_buffer is None:
            context.send_buffer = SendBuffer()
        buffer: SendBuffer = context.send_buffer
        return buffer

    def Attach_buffer(self, buf: Any) -> None:
        """Limit the memory of this communicator's buffered sends.

        Buffered sends need no attached buffer, because aiompi allocates their copies itself.

        Args:
            buf: A writable buffer, of which only the size is used. ``BUFFER_AUTOMATIC`` or None
                sets no limit.

        Raises:
            ValueError: A buffer is attached already.
        """
        self._send_buffer().attach(buf)

    async def Detach_buffer(self) -> Any:
        """`Flush_buffer`, then remove the limit.

        Returns:
            What was attached, or None.

        If cancelled, the sends go on and the buffer stays attached.
        """
        return await self._send_buffer().detach()

    async def Flush_buffer(self) -> None:
        """Wait until the sends that are now in this communicator's buffer have left.

        If cancelled, the sends go on.
        """
        await self._send_buffer().flush()

    async def Iflush_buffer(self) -> Request:
        """Start a `Flush_buffer`, and return a `Request` whose result is None.

        If cancelled, the sends go on.
        """
        return await self._send_buffer().start_flush()


@entry_point
def Attach_buffer(buf: Any) -> None:
    """Limit the memory of this rank's buffered sends.

    Buffered sends need no attached buffer, because aiompi allocates their copies itself.

    Args:
        buf: A writable buffer, of which only the size is used. ``BUFFER_AUTOMATIC`` or None sets no
            limit.

    Raises:
        ValueError: A buffer is attached already.
    """
    process_buffer().attach(buf)


@entry_point
async def Detach_buffer() -> Any:
    """`Flush_buffer`, then remove the limit.

    Returns:
        What was attached, or None.

    If cancelled, the sends go on and the buffer stays attached.
    """
    return await process_buffer().detach()


@entry_point
async def Flush_buffer() -> None:
    """Wait until the sends that are now in this rank's buffer have left.

    If cancelled, the sends go on.
    """
    await process_buffer().flush()


@entry_point
async def Iflush_buffer() -> Request:
    """Start a `Flush_buffer`, and return a `Request` whose result is None.

    If cancelled, the sends go on.
    """
    return await process_buffer().start_flush()
