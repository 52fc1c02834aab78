"""`FileState`: what all handles on an open file share, and how its collective calls agree.

A file's collective calls run one at a time, in the order of the calls, on a private communicator.
Each is a fixed series of exchanges that every rank takes part in, also after an error or a
cancellation. `FileState.exchange` turns an error on any rank into an error on all of them.
"""

import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from aiompi.comm.communicator import Intracomm
from aiompi.core.context import Context
from aiompi.datatypes.predefined import BYTE
from aiompi.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ErrorClass,
    MismatchError,
    MPIError,
)
from aiompi.io.disk import DiskFile
from aiompi.io.fields import StateFields
from aiompi.io.operation import FileOperation, Steps, file_error
from aiompi.io.shared_pointer import SharedPointer
from aiompi.io.view import View

MODE_CREATE, MODE_RDONLY, MODE_WRONLY, MODE_RDWR, MODE_DELETE_ON_CLOSE = 1, 2, 4, 8, 16
MODE_UNIQUE_OPEN, MODE_EXCL, MODE_APPEND, MODE_SEQUENTIAL = 32, 64, 128, 256

CALLS = (
    *("Open", "Close", "Set_size", "Preallocate", "Set_view", "Set_atomicity", "Sync"),
    *("Seek_shared", "Read_all", "Write_all", "Read_ordered", "Write_ordered"),
)
"""The kinds of collective call. All ranks must make the same kind."""
WORDS = 9
"""What a rank gives to an exchange: the kind of call, whether it has failed, and values."""
PACKERS = [struct.Struct(f"{count}q").pack_into for count in range(2, WORDS + 1)]
ERROR_TYPES = (MPIError, ArgumentValueError, ArgumentTypeError)


class FileState(StateFields):
    """One rank's state of an open file."""

    shared_pointer: SharedPointer

    def __init__(self, context: Context, path: str) -> None:
        self.context, self.engine, self.path = context, context.engine, path
        self.absolute_path = path
        self.comm = Intracomm()
        self.disk: DiskFile = DiskFile(context.engine)
        self.amode = 0
        self.closed = False
        self.hints: dict[str, str] = {}
        self.errhandler: Any = None
        self.view: View = View(0, BYTE, BYTE, "native", True)
        self.all_contiguous = True
        """Whether no rank's view has gaps, so that accesses can't be interleaved."""
        self.position = 0
        """The individual file pointer, as a position in the view."""
        self.split: tuple[str, FileOperation] | None = None
        """The split collective call that has begun."""
        self.last_collective: FileOperation | None = None
        self.last_shared: FileOperation | None = None
        """The last call that uses the shared pointer. These also run one at a time."""
        self.broken: str | None = None
        """Why no more collective calls are possible."""
        self._own = np.zeros(WORDS, np.int64)
        self._all = np.zeros(WORDS * context.size, np.int64)

    def start_collective(
        self, name: str, body: Callable[[FileOperation], Steps], shared: bool, may_spin: bool
    ) -> FileOperation:
        """Run ``body`` after earlier collective calls. ``shared``: it uses the shared pointer."""
        operation = FileOperation(self.context, name, self.path)
        earlier = [self.last_collective, self.last_shared if shared else None]
        operation.start(self._run_collective(operation, body, earlier), may_spin)
        if operation.steps is not None:
            self.last_collective = operation
            if shared:
                self.last_shared = operation
        return operation

    async def _run_collective(
        self,
        operation: FileOperation,
        body: Callable[[FileOperation], Steps],
        earlier: list[FileOperation | None],
    ) -> Any:
        try:
            for each in earlier:
                if each is not None:
                    await each.ended()
            return await body(operation)
        except Exception as error:
            if error is not operation.agreed_error and self.broken is None:
                # A rank has died, for example. Others may wait for this one in the next exchange.
                self.broken = f"{operation.name} failed: {error}"
                if self.comm:
                    self.comm.Revoke()
            raise
        finally:
            if self.last_collective is operation:
                self.last_collective = None
            if self.last_shared is operation:
                self.last_shared = None

    async def exchange(
        self, operation: FileOperation, call: str, error: Exception | None, *values: int
    ) -> list[list[int]]:
        """Return, for each of ``values``, that of every rank. If any rank has an ``error``, raise.

        A rank raises its own error if it has one, and otherwise that of the lowest rank.
        """
        if self.broken is not None:
            raise error or MPIError(
                f"no collective call is possible, because {self.broken}", ErrorClass.FILE
            )
        kind = CALLS.index(call)
        PACKERS[len(values)](self._own.data, 0, kind, error is not None, *values)
        await operation.complete(await self.comm.Iallgather(self._own, self._all))
        words = self._all.tolist()
        kinds, failed = words[::WORDS], words[1::WORDS]
        if kinds.count(kind) != len(kinds):
            if (close := CALLS.index("Close")) in kinds:
                self.broken = f"rank {kinds.index(close)} has closed the file"
            raise mismatch(operation, "called", [CALLS[each] for each in kinds])
        if 1 in failed:
            raise await self._share_error(operation, error, failed.index(1))
        return [words[2 + index :: WORDS] for index in range(len(values))]

    async def _share_error(
        self, operation: FileOperation, error: Exception | None, root: int
    ) -> MPIError:
        own = None if error is None else file_error(operation.describe(), error)
        message = None
        if own is not None:
            kind = ERROR_TYPES.index(type(own)) if type(own) in ERROR_TYPES else 0
            message = [kind, encodable(str(own)), int(own.error_code)]
        kind, text, code = await operation.complete(await self.comm.ibcast(message, root))
        operation.agreed_error = own or ERROR_TYPES[kind](text, code)
        return operation.agreed_error

    async def run_and_agree(
        self,
        operation: FileOperation,
        call: str,
        function: Callable[..., Any] | None,
        *arguments: Any,
    ) -> None:
        """Call ``function``, if any, in the file's thread. If it raises on any rank, raise."""
        error = None
        try:
            if function is not None:
                await self.disk.call(function, *arguments)
        except Exception as failure:
            error = failure
        await self.exchange(operation, call, error)

    def check_mode(self, writing: bool | None, sequential: bool) -> None:
        """Raise unless the access mode allows a call. ``sequential``: it suits such a file."""
        if self.amode & MODE_SEQUENTIAL and not sequential:
            raise MPIError(
                "MODE_SEQUENTIAL allows only the shared and ordered reads and writes",
                ErrorClass.UNSUPPORTED_OPERATION,
            )
        if writing and self.amode & MODE_RDONLY:
            raise MPIError("the file is opened with MODE_RDONLY", ErrorClass.READ_ONLY)
        if writing is False and self.amode & MODE_WRONLY:
            raise MPIError("the file is opened with MODE_WRONLY", ErrorClass.ACCESS)

    def number_hint(self, key: str, default: int) -> int:
        """A hint that is a positive number. As MPI says, one that makes no sense is ignored."""
        value = self.hints.get(key, "").strip()
        return int(value) if value.isdecimal() and len(value) < 18 and int(value) else default


def encodable(text: str) -> str:
    """``text`` without the surrogates that stand for undecodable bytes, which can't be sent."""
    return text.encode(errors="backslashreplace").decode()


def code_of(text: str) -> int:
    """A number by which ranks can compare a text."""
    return zlib.crc32(encodable(text).encode())


def mismatch(operation: FileOperation, verb: str, values: list[Any]) -> MPIError:
    """The error, for every rank, that the ranks' ``values`` differ."""
    rank = next(rank for rank, value in enumerate(values) if value != values[0])
    operation.agreed_error = MismatchError(
        f"{operation.describe()}: rank 0 {verb} {values[0]}, but rank {rank} {verb} {values[rank]}",
        ErrorClass.NOT_SAME,
    )
    return operation.agreed_error


def check_same(operation: FileOperation, what: str, values: list[int]) -> None:
    """Raise on every rank unless all ranks gave the same value."""
    if values.count(values[0]) != len(values):
        raise mismatch(operation, f"gave {what}", values)
