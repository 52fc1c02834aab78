"""Starts every read or write that all ranks make together. A small one can finish at once."""

import copy
from typing import Any

from aiompi.core.status import check_status
from aiompi.datatypes.arrays import native
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.device import StagedBuffer
from aiompi.errors import ErrorClass, MPIError
from aiompi.io.datarep import UserData
from aiompi.io.independent import (
    SHARED,
    Access,
    named_error,
    native_buffer,
    note_count,
    take_position,
    transfer_now,
    with_device,
)
from aiompi.io.state import CALLS, CollectiveOperation, FileState
from aiompi.io.two_phase import aggregate
from aiompi.io.view import View

READ_ALL, READ_ORDERED = CALLS.index("Read_all"), CALLS.index("Read_ordered")
"""The kind of a write is one more."""


class CollectiveAccess(CollectiveOperation):
    """One rank's part. It has either a ``buffer`` or the ``failure`` of a bad argument."""

    writing: bool
    ordered: bool
    view: View
    position: int
    nbytes: int
    buffer: Buffer
    converted: UserData | None
    failure: Exception | None
    counted: tuple[Access, int] | None
    """An access that did not finish at once, with its bytes."""

    def decode(self, offset: Any, buf: Any, status: Any) -> Any:
        """Check the arguments, and move the individual pointer if the call uses it.

        Returns the `StagedBuffer` of a device array, or None.
        """
        state = self.state
        device: Any = None
        check_status(status)
        if state.split is not None and self.name.endswith("_begin"):
            raise MPIError(f"{state.split[0]}_begin has not been ended", ErrorClass.IO)
        buffer = self.buffer = native_buffer(buf, self.writing)
        if self.buffer.nbytes != self.buffer.size and isinstance(buffer, StagedBuffer):
            device = buffer
            buffer = self.buffer = native(device.host)
        self.converted = None if self.view.datarep is None else self.view.data_of(buffer)
        self.nbytes = buffer.size if self.converted is None else self.converted.size
        self.position = take_position(state, self.writing, offset, self.nbytes)
        return device

    def access(self) -> Access:
        """The access, for a path that can't finish at once."""
        data = self.converted or UserData(self.buffer)
        return Access(self.writing, self.view, self.position, data)

    def take_shared_position(self) -> None:
        """Find this rank's place, after an exchange of sizes and of what each has added."""
        state, size = self.state, self.context.size
        pointer = state.shared_pointer
        self.position = pointer.base + state.total(1, size) + state.total(0, self.rank)
        pointer.base += state.total(0, size)

    def transfer_now(self) -> bool:
        """Make this rank's own access, if that is quick."""
        disk = self.state.disk
        if self.cancelled or self.converted is not None:
            return False
        if not transfer_now(disk, self.writing, self.view, self.position, self.buffer):
            return False
        self.count = self.nbytes
        return True

    def _end(self, error: BaseException | None) -> None:
        self.buffer = NOTHING
        self.converted = self.failure = self.counted = None
        CollectiveOperation._end(self, error)

    async def _transfer(self) -> None:
        try:
            self.raise_if_cancelled()
            access = self.access()
            count = await self.state.disk.transfer(self, *access)
            self.raise_if_cancelled()
            self.counted = access, count
        except Exception as failure:
            self.failure = failure

    async def run(self) -> None:
        """Each rank makes its own access, unless aggregation pays. Then all learn of any error."""
        state = self.state
        kind = (READ_ORDERED if self.ordered else READ_ALL) + self.writing
        if self.ordered:
            state.give(0, self.nbytes)
            state.give(1, state.shared_pointer.added)
            if (rest := state.agree(self, kind, self.failure)) is not None:
                await rest
            self.take_shared_position()
        elif not state.all_contiguous:
            access = self.access() if self.failure is None else None
            count = await aggregate(state, self, CALLS[kind], access, self.failure)
            if access is not None and count is not None:
                note_count(state, self, access, count)
                return
        if self.failure is None and state.broken is None and not self.transfer_now():
            await self._transfer()
        if (rest := state.agree(self, kind, self.failure)) is not None:
            await rest
        if self.counted is not None:
            note_count(state, self, *self.counted)


def start_access(
    state: FileState, name: str, writing: bool, offset: Any, buf: Any, status: Any, waits: bool
) -> CollectiveAccess:
    """Start a collective access. The other ranks learn of a bad argument through it."""
    call = CollectiveAccess.__new__(CollectiveAccess)
    call.prepare_on(state, name)
    call.writing, call.ordered, call.view = writing, offset is SHARED, state.view
    call.nbytes, call.failure, call.counted = 0, None, None
    own = device = None
    try:
        device = call.decode(offset, buf, status)
    except MPIError as failure:
        call.failure = failure
        own = None if waits else named_error(state, name, copy.copy(failure))
    steps = call.run() if device is None else with_device(call, device, call.run())
    state.start(call, steps, call.ordered, waits)
    if own is not None:
        raise own
    return call
