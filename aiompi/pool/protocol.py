"""The messages between a pool's manager and a worker, and the `Channel` that carries them.

A message is a list of entries: all that were queued since the last one. So batches form under
load, and a single call never waits. An entry is a tuple of plain data that starts with its kind.

From the manager:

    CALL number function arguments mode start_timeout run
    CANCEL number
    CREDIT number units            the stream may send that much more
    SUCCEEDED run, ABORTED run     how a `run_all` has ended; ABORTED is answered by a REPORT
    MISSED report                  the collective calls to make up after an abort
    DRAINING                       no CALL follows

From the worker, where one of the first four ends each call:

    RETURNED number value microseconds
    RAISED number error microseconds
    NOT_RUN number                 it has not begun, and will not
    CANCELLED number               it had begun, and has ended now
    YIELDED number item
    REPORT report                  the collective calls made in a `run_all`
    HELLO *hello                   first, unless the two are ranks of one communicator
    DRAINING                       it begins no more calls

Each side's last entry is CLOSE. Pings have tags of their own, so that they overtake large messages.
The worker's event loop answers them, which the transport's progress alone would not prove.
"""

import asyncio
import contextvars
import functools
import hashlib
import os
import socket
import sys
import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import aiompi as MPI
from aiompi.core.futures import ignore_outcome
from aiompi.core.scopes import current_scope
from aiompi.errors import MPIError
from aiompi.pool.payloads import Packed, size_of
from aiompi.pool.recovery import CallReport
from aiompi.serialization.pickling import CHOSEN, InternalMessage

MANAGER = 0
"""The manager's rank, as a worker sees it."""
MANAGER_TAG, WORKER_TAG, PING_TAG, PONG_TAG = range(4)

CALL, CANCEL, CREDIT, SUCCEEDED, ABORTED, MISSED, DRAINING, CLOSE = range(8)
RETURNED, RAISED, NOT_RUN, CANCELLED, YIELDED, REPORT, HELLO = range(8, 15)
Entry = tuple[Any, ...]

# The bits of a call's mode.
ASYNC = 1
"""Calling the function runs none of its code, so the event loop may do it."""
STREAM = 2
INITIALIZER = 4
"""Without a function, it calls the worker's own initializer."""
IN_MAP = 8
AHEAD = 16
"""It is sent to a worker that has no free slot."""
RESENT = 32
"""A worker has returned it before, so it goes to the front of the queue."""

STREAM_WINDOW = 32
"""The units that a stream may be ahead of its reader."""
UNIT_BYTES = 128 * 1024


def units_of(item: Packed) -> int:
    """What one item takes of `STREAM_WINDOW`."""
    return 1 + size_of(item) // UNIT_BYTES


class Hello(NamedTuple):
    """What a worker says about itself."""

    concurrency: int
    pid: int
    host: str
    program: str = ""
    """`this_program`, if the manager may be running another."""
    job: int = 0
    """The job that it is a rank of, if the workers may be in several."""
    names: dict[str, str] | None = None
    """With ``functions=``: the name for each name and each `reference_of` that it accepts."""

    @classmethod
    def here(cls, concurrency: int) -> "Hello":
        """The hello of this process."""
        return cls(concurrency, os.getpid(), socket.gethostname())


@functools.cache
def this_program() -> str:
    """A text that two processes share if a name in ``__main__`` means the same to both."""
    try:
        return hashlib.sha256(Path(sys.modules["__main__"].__file__ or "").read_bytes()).hexdigest()
    except (AttributeError, OSError):
        return os.urandom(16).hex()


def reference_of(function: object) -> str | None:
    """``module:name``, for a function that has a name and is not bound to an object."""
    module = getattr(function, "__module__", None)
    name = getattr(function, "__qualname__", None)
    is_bound = not isinstance(getattr(function, "__self__", sys), types.ModuleType)
    if type(module) is not str or type(name) is not str or is_bound or name.endswith("<lambda>"):
        return None
    return f"{module}:{name}"


def names_of(functions: Mapping[str, Callable[..., Any]]) -> dict[str, str]:
    """`Hello.names`. A reference that different functions share is left out."""
    by_reference: dict[str | None, dict[int, str]] = {}
    for name, function in functions.items():
        by_reference.setdefault(reference_of(function), {})[id(function)] = name
    unique = {
        key: each.popitem()[1] for key, each in by_reference.items() if key and len(each) == 1
    }
    return unique | {name: name for name in functions}


def pack_report(report: CallReport) -> Entry:
    """``report`` as plain data."""
    return report.number, dict(report.calls), report.subgroups, report.is_last


def unpack_report(data: Entry) -> CallReport:
    """Undo `pack_report`."""
    number, calls, subgroups, is_last = data
    return CallReport(number, Counter(calls), subgroups, is_last)


@dataclass
class PoolMessage(InternalMessage):
    """A value that is sent with pickle's rules, and never with ``MPI.pickle``."""

    value: Any


class Channel:
    """One side's messages to and from ``rank``. A failed send shows as an error of `receive`."""

    def __init__(self, comm: "MPI.Comm", rank: int, is_manager: bool) -> None:
        self.comm, self.rank = comm, rank
        self.send_tag = MANAGER_TAG if is_manager else WORKER_TAG
        self.receive_tag = WORKER_TAG if is_manager else MANAGER_TAG
        self.codec = comm._live().codec
        self.loop = asyncio.get_running_loop()
        self.context = contextvars.copy_context()
        """Sends run in it, so that they belong to no `run_all`."""
        self.context.run(current_scope.set, None)
        self.outgoing: list[Entry] = []
        self.flush_due = False
        self.sending: asyncio.Task[None] | None = None
        """Completes the send that could not complete at once."""
        self.close_posted = self.closed = False

    def post(self, entry: Entry) -> None:
        """Send ``entry`` in the next turn of the loop, unless `flush` comes first."""
        if not (self.closed or self.close_posted):
            self.outgoing.append(entry)
            if not self.flush_due:
                self.flush_due = True
                self.loop.call_soon(self._on_flush_due)

    def post_close(self) -> None:
        """Send CLOSE after all that is queued."""
        self.post((CLOSE,))
        self.close_posted = True

    def _on_flush_due(self) -> None:
        self.flush_due = False
        self.flush()

    def flush(self) -> None:
        """Send what is queued now, or as soon as the earlier message has gone."""
        if self.outgoing and self.sending is None:
            self.context.run(self._start_send)

    def _message(self, entries: list[Entry]) -> object:
        return PoolMessage(entries) if CHOSEN and self.codec.allow_pickle else entries

    def _start_send(self) -> None:
        # Most sends complete in their first step. A task for each would cost two turns of the loop.
        entries, self.outgoing = self.outgoing, []
        if self.closed:
            return
        send = self.comm.send(self._message(entries), self.rank, self.send_tag)
        try:
            awaited = send.send(None)
        except (StopIteration, MPIError):
            return
        self.sending = self.loop.create_task(self._complete(send, awaited), name="Pool: sender")

    async def _complete(self, send: Coroutine[Any, Any, None], awaited: object) -> None:
        try:
            with suppress(MPIError):
                await _resume(send, awaited)
        finally:
            self.sending = None
        self.flush()

    async def flushed(self) -> None:
        """Wait until all that is queued has been sent."""
        self.flush()
        while self.sending is not None and not self.sending.done():
            await asyncio.wait([self.sending])

    async def receive(self) -> list[Entry]:
        """The next message."""
        message = await self.comm.recv(None, self.rank, self.receive_tag)
        entries: list[Entry] = message.value if type(message) is PoolMessage else message
        return entries

    def has_message(self) -> bool:
        """Whether `receive` would not wait."""
        try:
            return self.comm.Iprobe(self.rank, self.receive_tag)
        except MPIError:
            return True

    async def ping(self) -> None:
        """Wait for an answer from the other side's `answer_pings`."""
        await self.comm.Send(b"", self.rank, PING_TAG)
        await self.comm.Recv(bytearray(), self.rank, PONG_TAG)

    async def answer_pings(self) -> None:
        """Answer until the other side is gone."""
        with suppress(MPIError):
            while True:
                await self.comm.Recv(bytearray(), self.rank, PING_TAG)
                await self.comm.Send(b"", self.rank, PONG_TAG)

    async def discard_until_disconnected(self) -> None:
        """After `close`: until the other side has read that, it may ping, or repeat its CLOSE."""
        with suppress(MPIError):
            while True:
                await self.comm.Probe(self.rank)
                self.comm.discard(self.rank)

    async def close(self) -> None:
        """Send CLOSE, and wait for nothing from the other side, which may be gone."""
        was_closed, self.closed = self.closed, True
        entries, self.outgoing = self.outgoing, []
        if was_closed or (self.close_posted and not entries and self.sending is None):
            return
        if self.sending is not None:
            entries.clear()  # the cancelled message may be lost, and these must not follow a gap
            self.sending.cancel()
            await asyncio.wait([self.sending])
        with suppress(MPIError):
            last = self._message([*entries, (CLOSE,)])
            ignore_outcome(await self.comm.isend(last, self.rank, self.send_tag))

    def discard_unreceived(self) -> None:
        """Drop what came after this side had stopped receiving, or it is logged as lost."""
        with suppress(MPIError):
            while self.comm.Iprobe(self.rank):
                self.comm.discard(self.rank)


@types.coroutine
def _resume(coroutine: Coroutine[Any, Any, None], awaited: object) -> Generator[Any, None, None]:
    """Await the rest of a coroutine whose first step has yielded ``awaited``."""
    with suppress(StopIteration):
        while True:
            try:
                yield awaited
            except BaseException as error:
                awaited = coroutine.throw(error)
            else:
                awaited = coroutine.send(None)
