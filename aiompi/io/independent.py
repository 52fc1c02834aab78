"""Starts every access that one rank makes alone, and finishes a small one at once if it can.

This module is compiled, because a small access takes only a few microseconds.
"""

import asyncio
from collections.abc import Awaitable
from enum import Enum
from typing import Any, NamedTuple

from aiompi._util.arguments import at_least
from aiompi.core.requests import Request, request_of
from aiompi.core.status import Status, check_status
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.decoder import parse_buffer
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError
from aiompi.io.datarep import UserData
from aiompi.io.disk import QUICK_FOR, QUICK_TRANSFER, SMALL_TRANSFER, DiskFile
from aiompi.io.operation import FileOperation, file_error
from aiompi.io.state import MODE_RDONLY, MODE_SEQUENTIAL, MODE_WRONLY, FileState
from aiompi.io.view import LARGEST_FILE, View
from aiompi.leaf import system_clock, threads
from aiompi.leaf.files import transfer


class Pointer(Enum):
    """What a call gives in place of an offset."""

    INDIVIDUAL = 1
    SHARED = 2


INDIVIDUAL, SHARED = Pointer
NO_READS, NO_WRITES = MODE_WRONLY | MODE_SEQUENTIAL, MODE_RDONLY | MODE_SEQUENTIAL
"""The access modes that may forbid a read, and a write."""


class Access(NamedTuple):
    """One rank's part in a read or write."""

    writing: bool
    view: View
    position: int
    data: UserData


def known(state: FileState | None, name: str) -> FileState:
    """The file of a handle, for a local call."""
    if state is None or state.closed:
        raise ArgumentValueError(f"{name}: the file is FILE_NULL, or was closed", ErrorClass.FILE)
    return state


def live(state: FileState | None, name: str) -> FileState:
    """The file of a handle, or an error that says why this thread can't use it."""
    state = known(state, name)
    if state.engine.thread != threads.get_ident():
        state.comm._live()
    return state


def named_error(state: FileState, name: str, error: Exception) -> MPIError:
    """``error`` with the call, the file and the rank in its text."""
    return file_error(f"{name}({state.path!r}) on rank {state.context.rank}", error)


async def outcome_of(operation: FileOperation, status: Status | None = None) -> Any:
    """Wait for an operation, and return its result. Cancelling this cancels the operation."""
    if not operation.ready():
        await operation.wait()
    return operation.result(status)


def take_position(state: FileState, writing: bool, offset: Any, nbytes: int) -> int:
    """Check an access, move the individual pointer if it uses that, and return its start."""
    view = state.view
    if state.amode & (NO_WRITES if writing else NO_READS):
        state.check_mode(writing, offset is SHARED)
    if nbytes % view.etype_size:
        raise ArgumentValueError(
            f"the buffer has {nbytes} bytes of data, which is not a whole number of the view's "
            f"etypes of {view.etype_size} bytes",
            ErrorClass.IO,
        )
    if offset is INDIVIDUAL:
        position = state.position
    elif offset is SHARED:
        position = 0
    else:
        position = (
            offset
            if type(offset) is int and 0 <= offset < 1 << 62
            else at_least(0, offset, "offset")
        )
        if position > LARGEST_FILE // view.etype_size:
            raise ArgumentValueError(f"offset is {offset}, which lies past byte 2**61")
        position *= view.etype_size
    if position + nbytes > view.size:
        view.check_range(position, nbytes)
    if offset is INDIVIDUAL:
        state.position = position + nbytes
    return position


def note_count(state: FileState, operation: FileOperation, access: Access, count: int) -> None:
    """As in MPICH, a blocking read that meets the end of the file leaves its pointer there."""
    _, view, position, data = access
    operation.count = data.bytes_in_memory(count)
    blocking = operation.name in ("Read", "Read_all")
    if blocking and state.view is view and state.position == position + data.size:
        state.position = position + count - count % view.etype_size


async def _run(state: FileState, operation: FileOperation, access: Access, offset: Any) -> None:
    try:
        if offset is SHARED:
            if (earlier := state.last_shared) is not None:
                await earlier.ended()
            operation.raise_if_cancelled()
            position = await state.shared_pointer.fetch_and_add(access.data.size)
            access = access._replace(position=position)
        note_count(state, operation, access, await state.disk.transfer(operation, *access))
    finally:
        if state.last_shared is operation:
            state.last_shared = None


def transfer_now(disk: DiskFile, writing: bool, view: View, position: int, buffer: Buffer) -> bool:
    """Read or write one small run in this thread, if that is quick. Return whether it is done."""
    began, nbytes = system_clock.monotonic(), buffer.size
    if not (
        began < disk.quick_until
        and view.contiguous
        and buffer.nbytes == nbytes <= SMALL_TRANSFER
        and position + nbytes <= view.size
        and not disk.atomic
        and (disk.last_call is None or disk.last_call.done)
    ):
        return False
    # After an error the file's thread tries again, and reports it.
    count = transfer(disk.descriptor, writing, buffer, view.origin + position, disk.nowait)
    now = system_clock.monotonic()
    if now - began > QUICK_TRANSFER:
        disk.note_duration(began)
    else:
        disk.quick_until = now + QUICK_FOR
    return count == nbytes


def _start(
    state: FileState, name: str, writing: bool, offset: Any, buf: Any, status: Any
) -> FileOperation | int:
    """Start an access. If it is done at once, return only its count."""
    view = state.view
    try:
        if status is not None:
            check_status(status)
        buffer = parse_buffer(buf, not writing)
        data = view.data_of(buffer) if view.datarep is not None or buffer.layout else None
        nbytes = buffer.size if data is None else data.size
        position = take_position(state, writing, offset, nbytes)
    except MPIError as error:
        raise named_error(state, name, error) from error.__cause__
    if offset is SHARED and state.last_shared is None and state.shared_pointer.memory:
        position, offset = state.shared_pointer.add_in_memory(nbytes), None
    if data is None:
        if offset is not SHARED and transfer_now(state.disk, writing, view, position, buffer):
            return nbytes
        data = UserData(buffer)
    operation = FileOperation(state.context, name, state.path)
    operation.start(_run(state, operation, Access(writing, view, position, data), offset), False)
    if offset is SHARED and operation.steps is not None:
        state.last_shared = operation
    return operation


def blocking(
    state: FileState | None, name: str, writing: bool, offset: Any, buf: Any, status: Any
) -> Awaitable[None] | None:
    """Make an access, and return what is left to await."""
    state = live(state, name)
    started = _start(state, name, writing, offset, buf, status)
    if not isinstance(started, int):
        return outcome_of(started, status)
    if status is not None:
        filled: Status = status
        filled._reset(False)
        filled.count = started
    return asyncio.sleep(0) if state.engine.must_yield() else None


def nonblocking(
    state: FileState | None, name: str, writing: bool, offset: Any, buf: Any
) -> Awaitable[Request]:
    """Start an access, and return what gives its request."""
    state = live(state, name)
    started = _start(state, name, writing, offset, buf, None)
    if isinstance(started, int):
        count, started = started, FileOperation(state.context, name, state.path)
        started.count = count
        started.finish(None)
    return request_of(started)
