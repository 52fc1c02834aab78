# cython: binding=True
"""The receives of `Comm`."""

from typing import Any, NamedTuple

from aiompi.comm.base import CommBase
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from aiompi.core.receive import Discard
from aiompi.core.requests import Request, after_yield, request_for
from aiompi.core.status import Status, check_status
from aiompi.errors import ArgumentValueError, PeerLeftError


class Received(NamedTuple):
    """What `Comm.messages` yields."""

    data: Any
    source: int
    tag: int


class CommReceives(CommBase):
    """A cancelled receive consumes nothing: its message returns ahead of all unmatched ones."""

    async def Recv(
        self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Status:
        """Receive into a buffer, and return the message's `Status`.

        A message that is too long or of another element type is consumed, leaves the buffer
        untouched, and raises `TruncateError` or `MismatchError`.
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
        """Receive an object of any size. ``buf`` is accepted as in mpi4py, and not used."""
        if status is not None:
            check_status(status)
        receive = self._here().receive("recv", None, True, source, tag)
        return receive.collect(status) if receive.ready() else await receive.later(status)

    async def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        """Start to receive into a buffer. The request's result is the `Status`."""
        receive = self._here().receive("Irecv", buf, False, source, tag)
        return await after_yield(receive) if receive.engine.must_yield() else request_for(receive)

    async def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        """Start to receive an object of any size, which is the request's result."""
        receive = self._here().receive("irecv", None, True, source, tag)
        return await after_yield(receive) if receive.engine.must_yield() else request_for(receive)

    def messages(self, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> "Messages":
        """Iterate over incoming objects, until a named ``source`` has left.

        It never reads ahead, so ``break`` and cancellation lose nothing. After an error about one
        message the same iterator can go on.
        """
        self._here().new_receive("messages", None, True, source, tag)
        return Messages(self, source, tag)

    def discard(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, *, ttl: float = 600) -> None:
        """Drop the next matching message, if it comes within ``ttl`` seconds."""
        if not (isinstance(ttl, int | float) and ttl >= 0):
            raise ArgumentValueError(f"discard: ttl={ttl!r}; give a number of seconds, 0 or more")
        context = self._here()
        posting = context.new_probe(Discard, "discard", source, tag)
        context.post(context.queues, posting)
        context.expire(posting, ttl)


class Messages:
    """The iterator of `Comm.messages`."""

    def __init__(self, comm: CommBase, source: Any, tag: Any) -> None:
        self.comm = comm
        self.source = source
        self.tag = tag

    def __aiter__(self) -> "Messages":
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
