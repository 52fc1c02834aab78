"""`File`: opening and closing, and the calls on size, view, pointers, hints and consistency."""

import os
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace, TracebackType
from typing import Any, Self

from aiompi._util.arguments import at_least
from aiompi._util.arguments import flag as checked_flag
from aiompi._util.coroutine import call_coroutine
from aiompi._util.handles import HandleMethods
from aiompi.comm.communicator import COMM_SELF, Intracomm
from aiompi.comm.errhandlers import ErrhandlerMethods
from aiompi.comm.group import Group
from aiompi.comm.info import INFO_NULL, MAX_INFO_VAL, Info, InfoMethods, hints_of
from aiompi.core.requests import Request
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.predefined import BYTE
from aiompi.errors import ArgumentTypeError, ErrorClass
from aiompi.io import control
from aiompi.io.access import Done, FileAccess
from aiompi.io.control import SEEK_SET
from aiompi.io.open_close import delete_early, open_file, path_of, start_close
from aiompi.io.operation import FileOperation, ThreadCall, awaiting, outcome_of, wait_for
from aiompi.io.state import (
    MODE_DELETE_ON_CLOSE,
    MODE_RDONLY,
    FileState,
)
from aiompi.io.two_phase import BUFFER_SIZE, aggregator_count

NULL_FILE_STATE = SimpleNamespace(errhandler=None)
"""Holds the error handler of ``FILE_NULL``, which `Open` and `Delete` use and new files inherit."""

FileName = str | bytes | os.PathLike[str] | os.PathLike[bytes]


class File(HandleMethods, FileAccess, InfoMethods, ErrhandlerMethods):
    """A file that the ranks of a communicator have opened together. Make one with `Open`.

    It has its own message space, so freeing or revoking the communicator does not affect it. Disk
    access runs in a thread that belongs to the file, in the order of this rank's calls.

    **Views.** Each rank sees the bytes that its `Set_view` selects, at first all of them. Offsets
    and file pointers count etypes in the view.

    **Collective calls** start when they are called, and match in the order of the calls.
    If one fails on any rank, it raises an `MPIError` of the same class on every rank, and the file
    stays usable. Ranks that make different calls get a `MismatchError`. If a rank has died, the
    others get `ProcFailedError` or `RevokedError`, and can then make only independent calls and
    `Close`.

    **Errors** name the file. Their classes include ``ERR_NO_SUCH_FILE``, ``ERR_FILE_EXISTS``,
    ``ERR_ACCESS``, ``ERR_READ_ONLY``, ``ERR_NO_SPACE``, ``ERR_QUOTA`` and ``ERR_IO``. A new file
    has the error handler of ``FILE_NULL``, which also gets the errors of `Open` and `Delete`.

    **Consistency.** Ranks that write disjoint bytes never overwrite each other's. A rank reads what
    another wrote if `Sync`, a barrier and `Sync` lie between the two, or in atomic mode.

    **Lifetime.** The normal end of ``async with`` calls `Close`. If an exception ends the block,
    this rank closes the file without waiting for the others, and their collective calls other than
    `Close` raise. Dropping the last handle without `Close` gives a `ResourceWarning`.

    Args:
        file: A file to make another handle on. Without one, the handle equals ``FILE_NULL``.
    """

    __module__ = "aiompi"

    def __init__(self, file: "File | None" = None) -> None:
        if file is not None and not isinstance(file, File):
            raise ArgumentTypeError(
                f"File: file is {file!r}; give a File or nothing", ErrorClass.FILE
            )
        self._state = None if file is None else file._state

    def _state_or_none(self) -> FileState | None:
        return None if self._state is None or self._state.closed else self._state

    def __bool__(self) -> bool:
        return self._state_or_none() is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, File):
            return NotImplemented
        return self._state_or_none() is other._state_or_none()

    def __hash__(self) -> int:
        # `Close` does not change it, so a closed handle can still be removed from a set.
        return id(self._state) >> 4

    def __copy__(self) -> Self:
        return type(self)(self)

    def _errhandler_holder(self, call: str) -> Any:
        # The communicator lasts until `Close` has succeeded, so its error goes to this handler.
        return self._state if self._state is not None and self._state.comm else NULL_FILE_STATE

    def __repr__(self) -> str:
        state = self._state_or_none()
        return "<aiompi.File null>" if state is None else f"<aiompi.File {state.path!r}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            await self.free()
        elif (state := self._state_or_none()) is not None and state.engine.thread:
            delete_early(state)
            start_close(state, False)

    @classmethod
    def Open(
        cls,
        comm: Intracomm,
        filename: FileName,
        amode: int = MODE_RDONLY,
        info: Info | None = INFO_NULL,
        *,
        tag: int | str = 0,
    ) -> Coroutine[Any, Any, Self]:
        """Open a file on every rank of a communicator. An existing file is not truncated.

        Args:
            comm: The ranks that open it. Use ``COMM_SELF`` for a file of one rank.
            filename: A name for the same file on every rank.
            amode: ``MODE_RDONLY``, ``MODE_WRONLY`` or ``MODE_RDWR``, combined by ``|`` with any of
                ``MODE_CREATE``, ``MODE_EXCL``, ``MODE_APPEND``, ``MODE_DELETE_ON_CLOSE``,
                ``MODE_SEQUENTIAL`` and ``MODE_UNIQUE_OPEN``. It must be the same on every rank.
            info: Hints; see `Get_info`.
            tag: An int or a str. Calls on ``comm`` with one tag match in the order of the calls.

        Returns:
            The file.

        Raises:
            MPIError: On every rank, if any rank can't open the file.

        If cancelled, each other rank gets an `MPIError` from this call or from its next collective
        call on the file. The file may have been created.
        """
        if not isinstance(comm, Intracomm):
            raise ArgumentTypeError(
                f"File.Open: comm is {comm!r}; give an Intracomm", ErrorClass.COMM
            )
        state = FileState(comm._live(), str(filename))
        state.errhandler = NULL_FILE_STATE.errhandler
        body = partial(open_file, state, comm, tag, (filename, amode, info))
        operation = state.start_collective("Open", body, False, True)

        file = cls.__new__(cls)
        file._state = None

        async def opened() -> Self:
            await outcome_of(operation)
            file._state = state
            if state.amode & MODE_DELETE_ON_CLOSE and state.context.rank == 0:
                state.disk.name_to_delete = state.absolute_path
            return file

        def close_unless_returned() -> None:
            # If it is still running, the operation closes the file when it sees the cancellation.
            if file._state is None:
                operation.cancel()
                if not operation.cancelled and operation.error is None and state.engine.thread:
                    start_close(state, False)

        return call_coroutine("Open", opened, close_unless_returned)

    def Close(self) -> Done:
        """Finish this rank's accesses, close the file on every rank, and make every handle null.

        As in MPICH, the data are then visible to whoever opens the file, but only `Sync` forces
        them to the disk.

        Raises:
            MPIError: On every rank, if closing failed on any. The file is closed all the same.

        If cancelled, the closing goes on, and the other ranks are not affected.
        """
        return awaiting(start_close(self._live("Close"), True), None)

    async def free(self) -> None:
        """As `Close`, but a null handle is no error.

        If cancelled, it acts as `Close` does.
        """
        if self:
            await self.Close()

    @classmethod
    async def Delete(cls, filename: FileName, info: Info | None = INFO_NULL) -> None:
        """Delete the file `filename`. One rank calls. `info` is ignored.

        Raises:
            MPIError: There is no such file, or it can't be deleted.

        If cancelled, the file may still be deleted.
        """
        operation = FileOperation(COMM_SELF._live(), "Delete", str(filename))

        async def delete() -> None:
            hints_of(info, "info")
            unlink, executor = (
                partial(os.unlink, path_of(filename)),
                ThreadPoolExecutor(1, "aiompi file"),
            )
            call = ThreadCall(operation.engine, executor, unlink, True)
            executor.shutdown(wait=False)
            await wait_for(call)

        operation.start(delete(), False)
        await outcome_of(operation)

    def Set_size(self, size: int) -> Done:
        """Truncate or extend the file to `size` bytes. Every rank calls, with the same size.

        File pointers do not move. Added bytes read as zeros.

        If cancelled, the call goes on, and the other ranks are not affected.
        """
        return awaiting(control.start_resize(self._live("Set_size"), "Set_size", size), None)

    def Preallocate(self, size: int) -> Done:
        """Reserve disk space for the first `size` bytes. Every rank calls, with the same size.

        A shorter file is extended. No data change.

        If cancelled, the call goes on, and the other ranks are not affected.
        """
        return awaiting(control.start_resize(self._live("Preallocate"), "Preallocate", size), None)

    def Get_size(self) -> Coroutine[Any, Any, int]:
        """Return the file's size in bytes.

        If cancelled, nothing has changed.
        """
        return control.local_call(self._state, "Get_size", control.get_size, ())

    @property
    def size(self) -> Coroutine[Any, Any, int]:
        """As `Get_size`, so write ``await file.size``."""
        return self.Get_size()

    def Sync(self) -> Done:
        """Force what the ranks have written to the disk. Every rank calls.

        Raises:
            MPIError: On every rank, if the data of any could not be stored.

        If cancelled, the call goes on, and the other ranks are not affected.
        """
        return awaiting(control.start_sync(self._live("Sync")), None)

    def Set_view(
        self,
        disp: int = 0,
        etype: Datatype = BYTE,
        filetype: Datatype | None = None,
        datarep: str = "native",
        info: Info | None = INFO_NULL,
    ) -> Done:
        """Choose the bytes that this rank sees, and set both file pointers to 0. Every rank calls.

        Args:
            disp: The offset in bytes where the view begins. With ``MODE_SEQUENTIAL`` it must be
                ``DISPLACEMENT_CURRENT``, which stands for the shared file pointer.
            etype: The unit of offsets and accesses. Its size must be the same on every rank.
            filetype: A committed type made of etypes, with ascending displacements. It is repeated
                from ``disp`` on, and the rank does not see its gaps. The default is ``etype``.
            datarep: ``native``, ``internal`` (which is the same), ``external32``, or a name from
                `Register_datarep`. It must be the same on every rank.
            info: Hints to add; see `Get_info`.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument. The old view then stays.

        If cancelled, the view is set all the same, and the other ranks are not affected.
        """
        state, tile = self._live("Set_view"), etype if filetype is None else filetype
        return awaiting(control.start_set_view(state, disp, etype, tile, datarep, info), None)

    def Get_view(self) -> tuple[int, Datatype, Datatype, str]:
        """Return the displacement, etype, filetype and datarep. Derived types are duplicates."""
        view = self._known("Get_view").view
        etype, filetype = (
            each if each.is_predefined else each.Dup()
            for each in map(Datatype._on, (view.etype, view.filetype))
        )
        return view.disp, etype, filetype, view.datarep_name

    def Get_type_extent(self, datatype: Datatype) -> int:
        """Return the extent that `datatype` has in the file, in the view's representation."""
        view = self._known("Get_type_extent").view
        return view.typemap_of(datatype, "Get_type_extent: datatype").extent

    def Get_byte_offset(self, offset: int) -> int:
        """Return where the etype at `offset` in the view lies, in bytes from the file's start."""
        view = self._known("Get_byte_offset").view
        position = at_least(0, offset, "Get_byte_offset: offset") * view.etype_size
        if not (view.size or position):  # this rank has no part of the file
            return view.disp
        view.check_range(position, 1)
        return view.offset_of(position)

    def Seek(self, offset: int, whence: int = SEEK_SET) -> Done:
        """Move this rank's file pointer. It is awaited because ``SEEK_END`` needs the file's size.

        Args:
            offset: A number of etypes, which may be negative.
            whence: What it is added to: 0 for ``SEEK_SET``, the pointer for ``SEEK_CUR``, or the
                end of the file for ``SEEK_END``. These are aiompi's constants, not those of `os`.

        Raises:
            ValueError: The pointer would be negative.

        If cancelled, the pointer may have moved.
        """
        return control.local_call(self._state, "Seek", control.seek, (offset, whence))

    def Get_position(self) -> int:
        """Return this rank's file pointer, in etypes."""
        state = self._known("Get_position")
        return state.position // state.view.etype_size

    def Seek_shared(self, offset: int, whence: int = SEEK_SET) -> Done:
        """As `Seek`, for the shared file pointer. Every rank calls, with the same arguments.

        If cancelled, the pointer moves all the same, and the other ranks are not affected.
        """
        return awaiting(control.start_seek_shared(self._live("Seek_shared"), offset, whence), None)

    def Get_position_shared(self) -> Coroutine[Any, Any, int]:
        """Return the shared file pointer, in etypes.

        If cancelled, nothing has changed.
        """
        return control.local_call(
            self._state, "Get_position_shared", control.get_position_shared, ()
        )

    def Set_atomicity(self, flag: bool) -> Done:
        """Turn atomic mode on or off. Every rank calls, with the same `flag`.

        In atomic mode, each read or write holds a byte-range lock, so a rank sees all of another's
        write or none of it. Collective accesses are then not aggregated.

        If cancelled, the mode is set all the same, and the other ranks are not affected.
        """
        return awaiting(control.start_set_atomicity(self._live("Set_atomicity"), flag, True), None)

    def Get_atomicity(self) -> bool:
        """Return whether the file is in atomic mode."""
        return self._known("Get_atomicity").disk.atomic

    @property
    def atomicity(self) -> bool:
        """As `Get_atomicity`. Assigning starts a `Set_atomicity`, and logs any error of it."""
        return self.Get_atomicity()

    @atomicity.setter
    def atomicity(self, flag: bool) -> None:
        state = self._live("Set_atomicity")
        Request(control.start_set_atomicity(state, checked_flag(flag, "atomicity"), False)).Free()

    def _hints(self, call: str) -> dict[str, str]:
        return self._known(call).hints

    def Get_info(self) -> Info:
        """Return a new `Info` with the hints that were given, and the values that are in use.

        ``cb_buffer_size`` is the bytes that an aggregator handles at a time, and ``cb_nodes`` the
        number of aggregators; the smallest values count. ``collective_buffering=false`` turns
        aggregation off. ``file_perm``, in octal, is for a file that `Open` creates.
        """
        state = self._known("Get_info")
        defaults = {"collective_buffering": "true", "filename": state.path[:MAX_INFO_VAL]}
        in_use = {
            "cb_buffer_size": str(state.number_hint("cb_buffer_size", BUFFER_SIZE)),
            "cb_nodes": str(aggregator_count(state)),
        }
        return Info.Create(defaults | state.hints | in_use)

    def Set_info(self, info: Info) -> None:
        """Add the hints in `info`, or replace some; see `Get_info`. This is local."""
        super().Set_info(info)

    def Get_amode(self) -> int:
        """Return the access mode that was given to `Open`."""
        return self._known("Get_amode").amode

    @property
    def amode(self) -> int:
        """As `Get_amode`."""
        return self.Get_amode()

    def Get_group(self) -> Group:
        """Return the group of the ranks that opened the file."""
        return self._known("Get_group").comm.Get_group()

    @property
    def group(self) -> Group:
        """As `Get_group`."""
        return self.Get_group()

    @property
    def group_size(self) -> int:
        """The number of ranks that opened the file."""
        return self._known("group_size").context.size

    @property
    def group_rank(self) -> int:
        """This rank's number among them."""
        return self._known("group_rank").context.rank


FILE_NULL = File()
