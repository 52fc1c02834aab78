"""The calls of `File` that read and write.

They differ in where the data go (an offset, this rank's pointer or the shared pointer), in whether
all ranks call, and in how the caller waits. `_start` begins every independent call, and
`_start_all` every collective one.
"""

import asyncio
import copy
from collections.abc import Awaitable, Coroutine
from enum import Enum
from functools import partial
from threading import get_ident
from typing import Any

from aiompi._util.arguments import at_least
from aiompi._util.coroutine import call_coroutine
from aiompi.core.requests import Request, request_of
from aiompi.core.status import Status, check_status
from aiompi.datatypes.decoder import parse_buffer
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError
from aiompi.io.datarep import UserData
from aiompi.io.operation import FileOperation, file_error
from aiompi.io.state import MODE_RDONLY, MODE_SEQUENTIAL, MODE_WRONLY, FileState
from aiompi.io.two_phase import Access, access_all, access_and_agree

Done = Coroutine[Any, Any, None]
Started = Coroutine[Any, Any, Request]


class Pointer(Enum):
    """What a call gives in place of an offset."""

    INDIVIDUAL = 1
    SHARED = 2


INDIVIDUAL, SHARED = Pointer
FORBIDDING_MODES = MODE_WRONLY | MODE_SEQUENTIAL, MODE_RDONLY | MODE_SEQUENTIAL
"""The access modes that may forbid a read, and a write."""


def named_error(state: FileState, name: str, error: Exception) -> MPIError:
    """``error`` with the call, the file and the rank in its text."""
    return file_error(f"{name}({state.path!r}) on rank {state.context.rank}", error)


async def outcome_of(operation: FileOperation, status: Status | None = None) -> Any:
    """Wait for an operation, and return its result. Cancelling this cancels the operation."""
    if not operation.ready():
        await operation.wait()
    return operation.result(status)


def awaiting(operation: FileOperation, status: Status | None = None) -> Coroutine[Any, Any, Any]:
    """The coroutine for a collective call, which has started so that calls match in call order."""
    body = partial(outcome_of, operation, status)
    return call_coroutine(operation.name, body, if_unstarted=operation.cancel)


def _take_position(state: FileState, writing: bool, offset: Any, nbytes: int) -> int:
    """Check an access, move the individual pointer if it uses that, and return its start."""
    view = state.view
    if state.amode & FORBIDDING_MODES[writing]:
        state.check_mode(writing, offset is SHARED)
    if nbytes % view.etype_size:
        raise ArgumentValueError(
            f"the buffer has {nbytes} bytes of data, which is not a whole number of the view's "
            f"etypes of {view.etype_size} bytes",
            ErrorClass.IO,
        )
    if type(offset) is int and offset >= 0:
        position = offset * view.etype_size
    elif offset is INDIVIDUAL:
        position = state.position
    else:
        position = 0 if offset is SHARED else at_least(0, offset, "offset") * view.etype_size
    if position + nbytes > view.size:
        view.check_range(position, nbytes)
    if offset is INDIVIDUAL:
        state.position = position + nbytes
    return position


def _note_count(state: FileState, operation: FileOperation, access: Access, count: int) -> None:
    """As in MPICH, a blocking read that meets the end of the file leaves its pointer there."""
    _, view, position, data = access
    operation.count = data.bytes_in_memory(count)
    blocking = operation.name in ("Read", "Read_all")
    if blocking and state.view is view and state.position == position + data.size:
        state.position = position + count - count % view.etype_size


async def _independent(
    state: FileState, operation: FileOperation, access: Access, offset: Any
) -> None:
    try:
        if offset is SHARED:
            if (earlier := state.last_shared) is not None:
                await earlier.ended()
            operation.raise_if_cancelled()
            position = await state.shared_pointer.fetch_and_add(access.data.size)
            access = access._replace(position=position)
        _note_count(state, operation, access, await state.disk.transfer(operation, *access))
    finally:
        if state.last_shared is operation:
            state.last_shared = None


async def _collective(
    state: FileState,
    writing: bool,
    offset: Any,
    access: Access | None,
    error: Exception | None,
    operation: FileOperation,
) -> None:
    if offset is SHARED:
        call, pointer = "Write_ordered" if writing else "Read_ordered", state.shared_pointer
        own = 0 if access is None else access.data.size
        sizes, added = await state.exchange(operation, call, error, own, pointer.added)
        assert access is not None
        position = pointer.base + sum(added) + sum(sizes[: state.context.rank])
        pointer.base += sum(sizes)
        access = access._replace(position=position)
        count = await access_and_agree(state, operation, call, access, None)
    else:
        call = "Write_all" if writing else "Read_all"
        count = await access_all(state, operation, call, access, error)
    assert access is not None
    _note_count(state, operation, access, count)


class FileAccess:
    """The reads and writes of `File`, which has their common rules."""

    _state: FileState | None

    def _known(self, name: str) -> FileState:
        """The file, for a local call."""
        state = self._state
        if state is None or state.closed:
            raise ArgumentValueError(
                f"{name}: the file is FILE_NULL, or was closed", ErrorClass.FILE
            )
        return state

    def _live(self, name: str) -> FileState:
        """The file, or an error that says why this thread can't use it."""
        state = self._state
        if state is None or state.closed or state.engine.thread != get_ident():
            state = self._known(name)
            state.comm._live()
        return state

    def _start(
        self, state: FileState, name: str, writing: bool, offset: Any, buf: Any, status: Any
    ) -> FileOperation | int:
        """Start an independent access. If it is done at once, return only its count."""
        view = state.view
        try:
            if status is not None:
                check_status(status)
            buffer = parse_buffer(buf, not writing)
            data = view.data_of(buffer) if view.datarep is not None or buffer.layout else None
            nbytes = buffer.size if data is None else data.size
            position = _take_position(state, writing, offset, nbytes)
        except MPIError as error:
            raise named_error(state, name, error) from error.__cause__
        if offset is SHARED and state.last_shared is None and state.shared_pointer.memory:
            position, offset = state.shared_pointer.add_in_memory(nbytes), None
        if data is None:
            if offset is not SHARED and state.disk.transfer_now(writing, view, position, buffer):
                return nbytes
            data = UserData(buffer)
        operation = FileOperation(state.context, name, state.path)
        access = Access(writing, view, position, data)
        operation.start(_independent(state, operation, access, offset), False)
        if offset is SHARED and operation.steps is not None:
            state.last_shared = operation
        return operation

    def _blocking(
        self, name: str, writing: bool, offset: Any, buf: Any, status: Any
    ) -> Awaitable[None] | None:
        """Make an independent access, and return what is left to await."""
        state = self._live(name)
        started = self._start(state, name, writing, offset, buf, status)
        if not isinstance(started, int):
            return outcome_of(started, status)
        if status is not None:
            status._reset(False)
            status.count = started
        return asyncio.sleep(0) if state.engine.must_yield() else None

    async def _nonblocking(self, name: str, writing: bool, offset: Any, buf: Any) -> Request:
        state = self._live(name)
        started = self._start(state, name, writing, offset, buf, None)
        if isinstance(started, int):
            count, started = started, FileOperation(state.context, name, state.path)
            started.count = count
            started.finish(None)
        return await request_of(started)

    def _start_all(
        self, name: str, writing: bool, offset: Any, buf: Any, status: Any, blocking: bool
    ) -> FileOperation:
        """Start a collective access. The other ranks learn of a bad argument through it."""
        state = self._live(name)
        access = error = None
        try:
            check_status(status)
            if state.split is not None and name.endswith("_begin"):
                raise MPIError(f"{state.split[0]}_begin has not been ended", ErrorClass.IO)
            data = state.view.data_of(parse_buffer(buf, not writing))
            position = _take_position(state, writing, offset, data.size)
            access = Access(writing, state.view, position, data)
        except MPIError as failure:
            error = failure
        body = partial(_collective, state, writing, offset, access, error)
        if error is None or blocking:
            return state.start_collective(name, body, offset is SHARED, blocking)
        own = named_error(state, name, copy.copy(error))
        state.start_collective(name, body, offset is SHARED, False)
        raise own

    def _blocking_all(self, name: str, writing: bool, offset: Any, buf: Any, status: Any) -> Done:
        operation = self._start_all(name, writing, offset, buf, status, True)
        return awaiting(operation, status if isinstance(status, Status) else None)

    def _nonblocking_all(self, name: str, writing: bool, offset: Any, buf: Any) -> Started:
        operation = self._start_all(name, writing, offset, buf, None, False)
        return call_coroutine(name, partial(request_of, operation), if_unstarted=operation.cancel)

    def _begin(self, call: str, writing: bool, offset: Any, buf: Any) -> Done:
        name = f"{call}_begin"
        operation = self._start_all(name, writing, offset, buf, None, False)
        self._known(name).split = call, operation
        return call_coroutine(name, operation.engine.yield_if_due)

    async def _end(self, call: str, status: Any) -> None:
        name = f"{call}_end"
        state = self._live(name)
        check_status(status)
        if state.split is None or state.split[0] != call:
            error = MPIError(f"there was no {call}_begin", ErrorClass.IO)
            raise named_error(state, name, error)
        operation, state.split = state.split[1], None
        await outcome_of(operation, status)

    async def Read_at(self, offset: int, buf: Any, status: Status | None = None) -> None:
        """Read into `buf` from an offset in the view. No file pointer moves.

        A read that meets the end of the file is no error. The rest of `buf` stays unchanged.

        Args:
            offset: Where to start, in etypes.
            buf: A writable buffer spec; see `Comm`. It must hold a whole number of etypes.
            status: A `Status` that gets the count of what was read.

        Raises:
            MPIError: An argument is bad, or the file can't be read.

        If cancelled, the call waits for the system call in progress. The contents of `buf` are then
        undefined.
        """
        if rest := self._blocking("Read_at", False, offset, buf, status):
            await rest

    async def Read(self, buf: Any, status: Status | None = None) -> None:
        """As `Read_at`, at this rank's file pointer, which moves past the data.

        If cancelled, it acts as `Read_at` does, and the pointer has moved.
        """
        if rest := self._blocking("Read", False, INDIVIDUAL, buf, status):
            await rest

    async def Read_shared(self, buf: Any, status: Status | None = None) -> None:
        """As `Read_at`, at the shared file pointer, which moves past the whole of `buf`.

        All ranks must have the same view. Calls of different ranks get disjoint parts of the file,
        in no fixed order. They need no help from other ranks.

        If cancelled, it acts as `Read_at` does, and the pointer may have moved.
        """
        if rest := self._blocking("Read_shared", False, SHARED, buf, status):
            await rest

    async def Iread_at(self, offset: int, buf: Any) -> Request:
        """Start a `Read_at`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Read_at`.
        """
        return await self._nonblocking("Iread_at", False, offset, buf)

    async def Iread(self, buf: Any) -> Request:
        """Start a `Read`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Read`.
        """
        return await self._nonblocking("Iread", False, INDIVIDUAL, buf)

    async def Iread_shared(self, buf: Any) -> Request:
        """Start a `Read_shared`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Read_shared`.
        """
        return await self._nonblocking("Iread_shared", False, SHARED, buf)

    def Read_at_all(self, offset: int, buf: Any, status: Status | None = None) -> Done:
        """As `Read_at`, with every rank calling. Interleaved data become a few large reads.

        Raises:
            MPIError: On every rank, if the call fails on any.

        If cancelled, each other rank completes or gets an `MPIError`, and the file stays usable.
        The contents of `buf` are undefined. Once all ranks have begun to exchange data, cancelling
        waits for the rounds in progress.
        """
        return self._blocking_all("Read_at_all", False, offset, buf, status)

    def Read_all(self, buf: Any, status: Status | None = None) -> Done:
        """As `Read`, with every rank calling. See `Read_at_all`.

        If cancelled, it acts as `Read_at_all` does, and the pointer has moved.
        """
        return self._blocking_all("Read_all", False, INDIVIDUAL, buf, status)

    def Read_ordered(self, buf: Any, status: Status | None = None) -> Done:
        """As `Read_shared`, with every rank calling. The ranks' data lie in rank order.

        If cancelled, it acts as `Read_at_all` does, and the pointer moves all the same.
        """
        return self._blocking_all("Read_ordered", False, SHARED, buf, status)

    def Iread_at_all(self, offset: int, buf: Any) -> Started:
        """Start a `Read_at_all`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Read_at_all`.
        """
        return self._nonblocking_all("Iread_at_all", False, offset, buf)

    def Iread_all(self, buf: Any) -> Started:
        """Start a `Read_all`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Read_all`.
        """
        return self._nonblocking_all("Iread_all", False, INDIVIDUAL, buf)

    def Read_at_all_begin(self, offset: int, buf: Any) -> Done:
        """Start a `Read_at_all` of `buf` at `offset`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Read_at_all_end`.
        """
        return self._begin("Read_at_all", False, offset, buf)

    async def Read_at_all_end(self, buf: Any, status: Status | None = None) -> None:
        """Wait for the `Read_at_all_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Read_at_all` does.
        """
        await self._end("Read_at_all", status)

    def Read_all_begin(self, buf: Any) -> Done:
        """Start a `Read_all` of `buf`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Read_all_end`.
        """
        return self._begin("Read_all", False, INDIVIDUAL, buf)

    async def Read_all_end(self, buf: Any, status: Status | None = None) -> None:
        """Wait for the `Read_all_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Read_all` does.
        """
        await self._end("Read_all", status)

    def Read_ordered_begin(self, buf: Any) -> Done:
        """Start a `Read_ordered` of `buf`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Read_ordered_end`.
        """
        return self._begin("Read_ordered", False, SHARED, buf)

    async def Read_ordered_end(self, buf: Any, status: Status | None = None) -> None:
        """Wait for the `Read_ordered_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Read_ordered` does.
        """
        await self._end("Read_ordered", status)

    async def Write_at(self, offset: int, buf: Any, status: Status | None = None) -> None:
        """Write `buf` at an offset in the view. No file pointer moves.

        Args:
            offset: Where to start, in etypes.
            buf: A buffer spec; see `Comm`. Its data must be a whole number of etypes.
            status: A `Status` that gets the count.

        Raises:
            MPIError: An argument is bad, or not all of the data could be written.

        If cancelled, the call waits for the system call in progress. A first part of the data may
        have been written, and nothing is written later.
        """
        if rest := self._blocking("Write_at", True, offset, buf, status):
            await rest

    async def Write(self, buf: Any, status: Status | None = None) -> None:
        """As `Write_at`, at this rank's file pointer, which moves past the data.

        If cancelled, it acts as `Write_at` does, and the pointer has moved.
        """
        if rest := self._blocking("Write", True, INDIVIDUAL, buf, status):
            await rest

    async def Write_shared(self, buf: Any, status: Status | None = None) -> None:
        """As `Write_at`, at the shared file pointer, which moves past the whole of `buf`.

        All ranks must have the same view. Calls of different ranks get disjoint parts of the file,
        in no fixed order. They need no help from other ranks.

        If cancelled, it acts as `Write_at` does, and the pointer may have moved.
        """
        if rest := self._blocking("Write_shared", True, SHARED, buf, status):
            await rest

    async def Iwrite_at(self, offset: int, buf: Any) -> Request:
        """Start a `Write_at`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Write_at`.
        """
        return await self._nonblocking("Iwrite_at", True, offset, buf)

    async def Iwrite(self, buf: Any) -> Request:
        """Start a `Write`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Write`.
        """
        return await self._nonblocking("Iwrite", True, INDIVIDUAL, buf)

    async def Iwrite_shared(self, buf: Any) -> Request:
        """Start a `Write_shared`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Write_shared`.
        """
        return await self._nonblocking("Iwrite_shared", True, SHARED, buf)

    def Write_at_all(self, offset: int, buf: Any, status: Status | None = None) -> Done:
        """As `Write_at`, with every rank calling. Interleaved data become a few large writes.

        Raises:
            MPIError: On every rank, if the call fails on any.

        If cancelled, each other rank completes or gets an `MPIError`, and the file stays usable.
        Some of any rank's data may have been written, and none of this rank's is written later.
        Once all ranks have begun to exchange data, cancelling waits for the rounds in progress.
        """
        return self._blocking_all("Write_at_all", True, offset, buf, status)

    def Write_all(self, buf: Any, status: Status | None = None) -> Done:
        """As `Write`, with every rank calling. See `Write_at_all`.

        If cancelled, it acts as `Write_at_all` does, and the pointer has moved.
        """
        return self._blocking_all("Write_all", True, INDIVIDUAL, buf, status)

    def Write_ordered(self, buf: Any, status: Status | None = None) -> Done:
        """As `Write_shared`, with every rank calling. The ranks' data lie in rank order.

        If cancelled, it acts as `Write_at_all` does, and the pointer moves all the same.
        """
        return self._blocking_all("Write_ordered", True, SHARED, buf, status)

    def Iwrite_at_all(self, offset: int, buf: Any) -> Started:
        """Start a `Write_at_all`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Write_at_all`.
        """
        return self._nonblocking_all("Iwrite_at_all", True, offset, buf)

    def Iwrite_all(self, buf: Any) -> Started:
        """Start a `Write_all`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Write_all`.
        """
        return self._nonblocking_all("Iwrite_all", True, INDIVIDUAL, buf)

    def Write_at_all_begin(self, offset: int, buf: Any) -> Done:
        """Start a `Write_at_all` of `buf` at `offset`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Write_at_all_end`.
        """
        return self._begin("Write_at_all", True, offset, buf)

    async def Write_at_all_end(self, buf: Any, status: Status | None = None) -> None:
        """Wait for the `Write_at_all_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Write_at_all` does.
        """
        await self._end("Write_at_all", status)

    def Write_all_begin(self, buf: Any) -> Done:
        """Start a `Write_all` of `buf`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Write_all_end`.
        """
        return self._begin("Write_all", True, INDIVIDUAL, buf)

    async def Write_all_end(self, buf: Any, status: Status | None = None) -> None:
        """Wait for the `Write_all_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Write_all` does.
        """
        await self._end("Write_all", status)

    def Write_ordered_begin(self, buf: Any) -> Done:
        """Start a `Write_ordered` of `buf`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Write_ordered_end`.
        """
        return self._begin("Write_ordered", True, SHARED, buf)

    async def Write_ordered_end(self, buf: Any, status: Status | None = None) -> None:
        """Wait for the `Write_ordered_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Write_ordered` does.
        """
        await self._end("Write_ordered", status)
