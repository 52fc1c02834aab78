"""Opening and closing a file on all ranks."""

import contextlib
import os
from functools import partial
from typing import Any

from aiompi._util.arguments import integer
from aiompi.comm.communicator import Intracomm
from aiompi.comm.info import hints_of
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.io.disk import opens_at_once
from aiompi.io.operation import FileOperation
from aiompi.io.shared_pointer import SharedPointer
from aiompi.io.state import (
    MODE_APPEND,
    MODE_CREATE,
    MODE_DELETE_ON_CLOSE,
    MODE_EXCL,
    MODE_RDONLY,
    MODE_RDWR,
    MODE_SEQUENTIAL,
    MODE_WRONLY,
    FileState,
    mismatch,
)

ACCESS_FLAGS = {MODE_RDONLY: os.O_RDONLY, MODE_WRONLY: os.O_WRONLY, MODE_RDWR: os.O_RDWR}
ACCESS_MODES = sum(ACCESS_FLAGS)
ALL_MODES = 2 * MODE_SEQUENTIAL - 1
DRIVER_PREFIXES = ("ufs:", "nfs:", "xfs:", "lustre:", "gpfs:", "panfs:")
"""They choose a driver in MPICH, and are no part of the name."""


def path_of(filename: Any) -> str:
    """A file name as a str, or an argument error."""
    try:
        path = os.fsdecode(filename)
    except TypeError:
        raise ArgumentTypeError(
            f"filename is {filename!r}; give a str, bytes or a path", ErrorClass.BAD_FILE
        ) from None
    if "\0" in path:
        raise ArgumentValueError("the file name has a null character", ErrorClass.BAD_FILE)
    return path.partition(":")[2] if path.startswith(DRIVER_PREFIXES) else path


def checked_amode(value: Any) -> int:
    """An access mode that MPI allows, or an argument error."""
    amode = integer(value, "amode", ErrorClass.AMODE)
    if amode & ~ALL_MODES or amode & ACCESS_MODES not in ACCESS_FLAGS:
        advice = "give one of MODE_RDONLY, MODE_WRONLY and MODE_RDWR, with any other file modes"
    elif amode & MODE_RDONLY and amode & (MODE_CREATE | MODE_EXCL):
        advice = "MODE_RDONLY does not go with MODE_CREATE or MODE_EXCL"
    elif amode & MODE_RDWR and amode & MODE_SEQUENTIAL:
        advice = "MODE_RDWR does not go with MODE_SEQUENTIAL"
    else:
        return amode
    raise ArgumentValueError(f"amode is {amode}; {advice}", ErrorClass.AMODE)


def _open_here(state: FileState) -> os.stat_result:
    flags, permissions = ACCESS_FLAGS[state.amode & ACCESS_MODES], 0o666
    if state.amode & MODE_CREATE and state.context.rank == 0:
        flags |= os.O_CREAT | (os.O_EXCL if state.amode & MODE_EXCL else 0)
    if "file_perm" in state.hints:
        with contextlib.suppress(ValueError):
            permissions = int(state.hints["file_perm"], 8) & 0o7777
    return state.disk.open(state.path, flags, permissions)


async def open_file(
    state: FileState,
    comm: Intracomm,
    tag: int | str,
    arguments: tuple[Any, Any, Any],
    operation: FileOperation,
) -> None:
    """Open the file on every rank, or on none."""
    error: Exception | None = None
    try:
        filename, amode, info = arguments
        state.path = state.absolute_path = operation.path = path_of(filename)
        state.amode, state.hints = checked_amode(amode), hints_of(info, "info")
        if not state.path.startswith("/"):  # the working directory may change before `Close`
            state.absolute_path = f"{os.getcwd()}/{state.path}"
    except (MPIError, OSError) as failure:
        error = failure
    state.comm, request = await comm.Idup(tag=tag)
    pointer = state.shared_pointer = SharedPointer(state.disk, state.absolute_path)
    try:
        await operation.complete(request)
        await _open_everywhere(state, operation, error)
    except Exception:
        with contextlib.suppress(OSError):
            await state.disk.call(state.disk.close)
        state.disk.end_thread()
        raise
    except GeneratorExit:
        state.disk.close()
        raise
    finally:
        pointer.withdraw_offer()
    if operation.cancelled:
        await _close_file(state, operation)


async def _open_everywhere(
    state: FileState, operation: FileOperation, error: Exception | None
) -> None:
    """No rank opens the file until all have given the same mode, and no bad argument."""
    disk, pointer, hosts = state.disk, state.shared_pointer, state.context.rank_map.hosts()
    is_first, on_one_host = state.context.rank == 0, hosts.count(hosts[0]) == len(hosts)
    offer = 0, 0, 0
    try:
        if is_first:
            offer = pointer.offer(on_one_host and len(hosts) > 1)
    except OSError as failure:
        error = error or failure
    _, tokens, processes, descriptors = await state.exchange(
        operation, "Open", error, state.amode, *offer
    )
    state.check_same(operation, "amode", 0)
    pointer.token = tokens[0]
    if len(hosts) == 1:
        pointer.use_private_memory()
    elif on_one_host:
        disk.host_lock = pointer.map_memory(processes[0], descriptors[0])
    status = None
    # If rank 0 may have to create the file, the others open it in a second round.
    for may_wait in (not is_first and state.amode & MODE_CREATE), False:
        try:
            operation.raise_if_cancelled()
            if status is None and state.engine.clock is None and opens_at_once(state.path):
                status = _open_here(state)
            elif status is None and not may_wait:
                status = await disk.call(_open_here, state)
        except Exception as failure:
            error = failure
        size, inode = (-1, 0) if status is None else (status.st_size, status.st_ino % (1 << 63))
        own = size, inode, pointer.memory is not None, disk.device if disk.local else -1
        sizes, inodes, mapped, devices = await state.exchange(operation, "Open", error, *own)
        if -1 not in sizes:
            break
    # Another host may number the same file differently.
    if len(set(zip(hosts, inodes, strict=True))) > len(set(hosts)):
        raise mismatch(operation, "named the file with inode", inodes)
    if not all(mapped):
        pointer.memory = None
    elif disk.local and len(devices) > 1:
        # A network or FUSE file system may keep written data for each descriptor or mount.
        disk.shares_cache = len(set(devices)) == 1
    if state.amode & MODE_APPEND:
        state.position = pointer.base = sizes[0]


def start_close(state: FileState, may_spin: bool) -> FileOperation:
    """Make every handle null, and close the file once its earlier calls have ended."""
    state.closed = True
    operation = state.start_collective("Close", partial(_close_file, state), True, may_spin)
    if state.disk.name_to_delete is not None and not operation.done:
        operation.watch(partial(delete_early, state))  # it may be cancelled
    return operation


def delete_early(state: FileState) -> None:
    """Delete the file now if `Close` would, since the program goes on and may reuse the name."""
    with contextlib.suppress(OSError):
        state.disk.delete_if_due()


def _delete(state: FileState) -> None:
    if state.shared_pointer.memory is None:
        with contextlib.suppress(OSError):  # there is none unless a rank has used it
            os.unlink(state.shared_pointer.path)
    state.disk.delete_if_due()


async def _close_file(state: FileState, operation: FileOperation) -> None:
    disk = state.disk
    has_files = state.shared_pointer.memory is None or bool(state.amode & MODE_DELETE_ON_CLOSE)
    delete = _delete if has_files and state.context.rank == 0 else None
    try:
        if state.broken is None:
            await state.run_and_agree(operation, "Close", disk.closes_at_once(), disk.close)
            if has_files:
                await state.run_and_agree(operation, "Close", False, delete, state)
        else:
            await disk.call(disk.close)
            if delete is not None:
                await disk.call(delete, state)
    except GeneratorExit:
        if delete is not None:
            disk.submit(delete, state)
        raise
    except Exception:
        if delete is not None:
            with contextlib.suppress(OSError):
                await disk.call(delete, state)
        raise
    finally:
        disk.end_thread()
    state.comm.free()
