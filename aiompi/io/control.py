"""The calls on a file that move no data: those on its size, view, pointers and consistency."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiompi._util.arguments import at_least, flag, integer
from aiompi.comm.info import hints_of
from aiompi.errors import ArgumentValueError, MPIError
from aiompi.io.independent import live, named_error
from aiompi.io.operation import FileCall, FileOperation, Steps
from aiompi.io.state import CALLS, MODE_RDONLY, MODE_SEQUENTIAL, CollectiveOperation, FileState
from aiompi.io.view import LARGEST_FILE, View

SEEK_SET, SEEK_CUR, SEEK_END = 600, 602, 604
DISPLACEMENT_CURRENT = DISP_CUR = -54278278
KINDS = {name: kind for kind, name in enumerate(CALLS)}
Body = Callable[[FileOperation], Steps]
"""Makes the coroutine of a call that has to wait."""


def _check_seek(state: FileState, offset: Any, whence: Any) -> None:
    if state.amode & MODE_SEQUENTIAL:
        state.check_mode(None, False)
    if _integer(whence, "whence") not in (SEEK_SET, SEEK_CUR, SEEK_END):
        raise ArgumentValueError(f"whence is {whence}; give aiompi.SEEK_SET, SEEK_CUR or SEEK_END")
    if not -LARGEST_FILE <= _integer(offset, "offset") <= LARGEST_FILE:
        raise ArgumentValueError(f"offset is {offset}; the limit is 2**61")


def _integer(value: Any, what: str) -> int:
    return value if type(value) is int else integer(value, what)


def _moved(view: View, start: int, offset: Any) -> int:
    """The position that lies ``offset`` etypes from ``start``, or an argument error."""
    position = start + _integer(offset, "offset") * view.etype_size
    if not 0 <= position <= LARGEST_FILE:
        raise ArgumentValueError(f"the file pointer can't move to {position // view.etype_size}")
    return position


def _checked_bytes(value: Any, what: str) -> int:
    number = value if type(value) is int and value >= 0 else at_least(0, value, what)
    if number > LARGEST_FILE:
        raise ArgumentValueError(f"{what} is {number}; the limit is 2**61")
    return number


def _preallocate(descriptor: int, nbytes: int) -> None:
    if nbytes:
        os.posix_fallocate(descriptor, 0, nbytes)


def _do_nothing() -> None:
    """The file's thread runs it once it has done all else."""


class ControlCall(CollectiveOperation):
    """One rank's part in a collective call. ``failure`` is its own error, until all know of it."""

    failure: Exception | None

    def agree(self) -> Awaitable[None] | None:
        """`FileState.agree`, for this call."""
        failure, self.failure = self.failure, None
        return self.state.agree(self, KINDS[self.name], failure)

    async def resize(self, size: Any, truncates: bool) -> None:
        """``Set_size``, or else ``Preallocate``."""
        state, disk, nbytes = self.state, self.state.disk, 0
        try:
            state.check_mode(True, False)
            nbytes = _checked_bytes(size, "size")
            if not disk.is_idle():  # this rank's earlier writes come first
                await disk.call(_do_nothing)
        except Exception as failure:
            self.failure = failure
        state.give(0, nbytes)
        if (rest := self.agree()) is not None:
            await rest
        state.check_same(self, "size", 0)
        if truncates and not nbytes:
            disk.was_emptied = True
        if self.rank == 0:
            function = os.ftruncate if truncates else _preallocate
            try:
                if disk.resizes_at_once(nbytes, truncates):
                    function(disk.descriptor, nbytes)
                else:
                    await disk.call(function, disk.descriptor, nbytes)
            except Exception as failure:
                self.failure = failure
        if (rest := self.agree()) is not None:
            await rest

    async def sync(self) -> None:
        """``Sync``. If the ranks share a page cache, one ``fsync`` stores the writes of all."""
        state, disk = self.state, self.state.disk
        if disk.shares_cache:
            await state.run_and_agree(self, "Sync", disk.is_idle(), _do_nothing)
        sync = None if disk.shares_cache and self.rank else os.fsync
        await state.run_and_agree(self, "Sync", False, sync, disk.descriptor)

    async def seek_shared(self, offset: Any, whence: Any) -> None:
        """``Seek_shared``."""
        state, view, pointer = self.state, self.state.view, self.state.shared_pointer
        try:
            _check_seek(state, offset, whence)
            end = view.end_position(await state.disk.size()) if whence == SEEK_END else 0
            state.give(0, _integer(offset, "offset"))
            state.give(1, _integer(whence, "whence"))
            state.give(2, end)
            state.give(3, pointer.added)
        except Exception as failure:
            self.failure = failure
        if (rest := self.agree()) is not None:
            await rest
        state.check_same(self, "offset", 0)
        state.check_same(self, "whence", 1)
        added = state.total(3, self.context.size)
        # The rank that calls last has seen what all the others wrote before their calls.
        start = pointer.base + added if whence == SEEK_CUR else max(state.column(2))
        try:
            pointer.base = _moved(view, start, offset) - added
        except MPIError as failure:
            self.agreed_error = named_error(state, "Seek_shared", failure)
            raise

    async def agree_on_atomicity(self, atomic: bool, before: bool) -> None:
        """The rest of `start_set_atomicity`."""
        self.state.give(0, atomic)
        try:
            if (rest := self.agree()) is not None:
                await rest
            self.state.check_same(self, "flag", 0)
        except MPIError:
            self.state.disk.atomic = before
            raise

    async def agree_on_view(
        self, view: View, hints: dict[str, str], old: View, old_position: int
    ) -> None:
        """The rest of `start_set_view`."""
        state, pointer, size = self.state, self.state.shared_pointer, self.context.size
        state.give(0, view.etype_size)
        state.give(1, view.datarep_code)
        state.give(2, view.contiguous)
        state.give(3, pointer.added)
        try:
            if (rest := self.agree()) is not None:
                await rest
            state.check_same(self, "a datarep with the checksum", 1)
            state.check_same(self, "an etype of size", 0)
        except MPIError:
            if state.view is view:
                state.view, state.position = old, old_position
            raise
        if state.amode & MODE_SEQUENTIAL:
            view.disp = old.offset_of(pointer.base + state.total(3, size))
            view.origin += view.disp
        state.all_contiguous, pointer.base = state.total(2, size) == size, -state.total(3, size)
        state.hints.update(hints)


def _new_call(state: FileState, name: str) -> ControlCall:
    call = ControlCall.__new__(ControlCall)
    call.prepare_on(state, name)
    call.failure = None
    return call


def start_resize(state: FileState, name: str, size: Any) -> FileOperation:
    """Start a ``Set_size`` or a ``Preallocate``."""
    call = _new_call(state, name)
    state.start(call, call.resize(size, name == "Set_size"), False, True)
    return call


def start_sync(state: FileState) -> FileOperation:
    """Start a ``Sync``."""
    call = _new_call(state, "Sync")
    state.start(call, call.sync(), False, True)
    return call


def start_seek_shared(state: FileState, offset: Any, whence: Any) -> FileOperation:
    """Start a ``Seek_shared``."""
    call = _new_call(state, "Seek_shared")
    state.start(call, call.seek_shared(offset, whence), True, True)
    return call


def start_set_atomicity(state: FileState, atomic: Any, may_spin: bool) -> FileOperation:
    """Set the mode now, for this rank's next calls. It is set back unless all ranks agree."""
    call, before = _new_call(state, "Set_atomicity"), state.disk.atomic
    try:
        state.disk.atomic = atomic if type(atomic) is bool else flag(atomic, "flag")
    except MPIError as failure:
        call.failure = failure
    state.start(call, call.agree_on_atomicity(state.disk.atomic, before), False, may_spin)
    return call


def start_set_view(
    state: FileState, disp: Any, etype: Any, filetype: Any, datarep: Any, info: Any
) -> FileOperation:
    """Set the view now, for this rank's next calls. It is set back unless all ranks agree."""
    call, old, old_position, hints = _new_call(state, "Set_view"), state.view, state.position, {}
    sequential = state.amode & MODE_SEQUENTIAL != 0
    try:
        hints = hints_of(info, "info")
        if (_integer(disp, "disp") == DISPLACEMENT_CURRENT) != sequential:
            raise ArgumentValueError(
                "give disp=DISPLACEMENT_CURRENT if, and only if, the mode is MODE_SEQUENTIAL"
            )
        start = 0 if sequential else _checked_bytes(disp, "disp")
        if old.has_types(etype, filetype, datarep):
            state.view = old.moved_to(start)
        else:
            state.view = View(start, etype, filetype, datarep, not state.amode & MODE_RDONLY)
        state.position = 0
    except MPIError as failure:
        call.failure = failure
    state.start(call, call.agree_on_view(state.view, hints, old, old_position), True, True)
    return call


class LocalCall(FileCall):
    """The coroutine of a call that one rank makes. ``step`` gives its result, or a `Body`."""

    state: FileState | None
    step: Callable[..., Any]
    arguments: tuple[Any, ...]

    def _begin(self) -> Any:
        state = live(self.state, self._name)
        try:
            result = self.step(state, *self.arguments)
        except MPIError as error:
            raise named_error(state, self._name, error) from None
        is_done = result is None or type(result) is int
        if is_done and not state.engine.must_yield():
            return result
        if is_done:
            self._inner = asyncio.sleep(0, result)
            return None
        operation = FileOperation(state.context, self._name, state.path)
        operation.start(result(operation), False)
        return self.end_with(operation)


def local_call(
    state: FileState | None, name: str, step: Callable[..., Any], arguments: tuple[Any, ...]
) -> Steps:
    """The `LocalCall` with these arguments."""
    call = LocalCall.__new__(LocalCall)
    call._setup(name)
    call.state, call.step, call.arguments = state, step, arguments
    call.operation, call.status, call.as_request = None, None, False
    return call


def get_size(state: FileState) -> int | Body:
    """The step of ``Get_size``."""
    return state.disk.size_now() if state.disk.knows_size() else partial(_get_size, state)


async def _get_size(state: FileState, operation: FileOperation) -> int:
    return await state.disk.size()


def get_position_shared(state: FileState) -> int | Body:
    """The step of ``Get_position_shared``."""
    if state.last_shared is not None or state.shared_pointer.memory is None:
        return partial(_get_position_shared, state)
    return state.shared_pointer.add_in_memory(0) // state.view.etype_size


async def _get_position_shared(state: FileState, operation: FileOperation) -> int:
    if state.last_shared is not None:
        await state.last_shared.ended()
    return await state.shared_pointer.fetch_and_add(0) // state.view.etype_size


def seek(state: FileState, offset: Any, whence: Any) -> Body | None:
    """The step of ``Seek``."""
    _check_seek(state, offset, whence)
    start = state.position if whence == SEEK_CUR else 0
    if whence == SEEK_END:
        if not state.disk.knows_size():
            return partial(_seek_from_end, state, offset)
        start = state.view.end_position(state.disk.size_now())
    state.position = _moved(state.view, start, offset)
    return None


async def _seek_from_end(state: FileState, offset: Any, operation: FileOperation) -> None:
    size = await state.disk.size()
    operation.raise_if_cancelled()
    state.position = _moved(state.view, state.view.end_position(size), offset)
