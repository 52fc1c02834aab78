"""Starts every access that one rank makes alone, and finishes a small one at once if it can.

This module is compiled, because a small access takes only a few microseconds.
"""

import asyncio
from enum import Enum
from typing import Any, NamedTuple

from aiompi._util.arguments import at_least
from aiompi._util.file_errors import file_error
from aiompi.collectives.data import private_buffer
from aiompi.core.status import Status, check_status
from aiompi.datatypes.arrays import native
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.decoder import parse_buffer
from aiompi.datatypes.device import StagedBuffer
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError
from aiompi.io.datarep import UserData
from aiompi.io.disk import PACKING_COST, QUICK_FOR, QUICK_TRANSFER, SMALL_TRANSFER, DiskFile
from aiompi.io.operation import FileCall, FileOperation, Steps
from aiompi.io.state import MODE_RDONLY, MODE_SEQUENTIAL, MODE_WRONLY, FileState
from aiompi.io.view import LARGEST_FILE, View
from aiompi.leaf import system_clock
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
    """The file of a handle, or an error that says why it can't be used."""
    state = known(state, name)
    if not state.engine.thread:
        state.comm._live()
    return state


def named_error(state: FileState, name: str, error: Exception) -> MPIError:
    """``error`` with the call, the file and the rank in its text."""
    return file_error(f"{name}({state.path!r}) on rank {state.context.rank}", error)


def native_buffer(buf: Any, writing: bool) -> Buffer:
    """The buffer of an access, in native byte order unless it is on a device."""
    buffer = parse_buffer(buf, not writing)
    return native(buffer) if buffer.layout and not isinstance(buffer, StagedBuffer) else buffer


def with_device(operation: FileOperation, device: Any, steps: Steps) -> Steps:
    """The ``steps`` of an access to the mirror of a `StagedBuffer`, with the copy for that."""
    from aiompi.io.device import staged

    return staged(operation, device, steps)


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


async def _run(
    state: FileState, operation: FileOperation, access: Access, offset: Any, earlier: Any
) -> None:
    """``earlier`` is the file's ``last_shared`` at the call. A GPU may delay this coroutine."""
    try:
        if offset is SHARED:
            if earlier is not None:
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
    is_packed = buffer.nbytes == nbytes
    if not (
        began < disk.quick_until
        and view.contiguous
        and nbytes <= (SMALL_TRANSFER if is_packed else SMALL_TRANSFER // PACKING_COST)
        and position + nbytes <= view.size
        and (disk.last_call is None or disk.last_call.done)
    ):
        return False
    packed = buffer if is_packed else private_buffer(nbytes, buffer.element)
    if writing and not is_packed:
        buffer.read_into(0, packed, 0, nbytes)
    offset = view.origin + position
    if disk.atomic and not (nbytes and disk.try_lock(writing, offset, offset + nbytes)):
        return False
    try:
        # After an error the file's thread tries again, and reports it.
        count = transfer(disk.descriptor, writing, packed, offset, disk.nowait)
    finally:
        if disk.atomic:
            disk.unlock(offset, offset + nbytes)
    if count == nbytes and not (writing or is_packed):
        buffer.write(0, packed, 0, nbytes)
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
    device: Any = None
    try:
        if status is not None:
            check_status(status)
        buffer = native_buffer(buf, writing)
        if buffer.nbytes != buffer.size and isinstance(buffer, StagedBuffer):
            device = buffer
            buffer = native(device.host)
        data = None if view.datarep is None else view.data_of(buffer)
        nbytes = buffer.size if data is None else data.size
        position = take_position(state, writing, offset, nbytes)
    except MPIError as error:
        raise named_error(state, name, error) from error.__cause__
    if offset is SHARED and state.last_shared is None and state.shared_pointer.memory:
        position, offset = state.shared_pointer.add_in_memory(nbytes), None
    if data is None:
        may_finish = offset is not SHARED and device is None
        if may_finish and transfer_now(state.disk, writing, view, position, buffer):
            return nbytes
        data = UserData(buffer)
    operation = FileOperation(state.context, name, state.path)
    steps = _run(state, operation, Access(writing, view, position, data), offset, state.last_shared)
    operation.start(steps if device is None else with_device(operation, device, steps), False)
    if offset is SHARED and operation.steps is not None:
        state.last_shared = operation
    if device is not None and writing and operation.steps is not None:
        _hold_collective_calls(state, operation)
    return operation


def _hold_collective_calls(state: FileState, write: FileOperation) -> None:
    """Have ``Close``, ``Sync`` and the like follow a write that is not yet in the file's thread."""
    state.start_collective(write.name, lambda _: write.ended(), False, False)


class AccessCall(FileCall):
    """The coroutine of an independent access, which starts when it is awaited."""

    state: FileState | None
    writing: bool
    offset: Any
    buf: Any

    def _begin(self) -> Any:
        state, buf, self.buf = live(self.state, self._name), self.buf, None
        started = _start(state, self._name, self.writing, self.offset, buf, self.status)
        if not isinstance(started, int):
            return self.end_with(started)
        if self.as_request:
            operation = FileOperation.__new__(FileOperation)
            operation.prepare(state.context, self._name, state.path)
            operation.count = started
            operation.finish(None)
            return self.end_with(operation)
        if self.status is not None:
            status: Status = self.status
            status._reset(False)
            status.count = started
        if state.engine.must_yield():
            self._inner = asyncio.sleep(0)
        return None


def access_call(
    state: FileState | None,
    name: str,
    writing: bool,
    offset: Any,
    buf: Any,
    status: Any,
    as_request: bool,
) -> Steps:
    """The `AccessCall` with these arguments."""
    call = AccessCall.__new__(AccessCall)
    call._setup(name)
    call.state, call.writing, call.offset, call.buf = state, writing, offset, buf
    call.operation, call.status, call.as_request = None, status, as_request
    return call
