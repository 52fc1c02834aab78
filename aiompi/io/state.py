"""`FileState`: what all handles on an open file share, and how its collective calls agree.

A file's collective calls run one at a time, in the order of the calls, on a private communicator.
Each is a fixed series of exchanges that every rank takes part in, also after an error or a
cancellation. `FileState.agree` turns an error on any rank into an error on all of them.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from aiompi._util.file_errors import file_error
from aiompi.collectives.call import Call, CallTable
from aiompi.collectives.data import buffer_data, private_buffer
from aiompi.collectives.fingerprint import KIND, NO_OP
from aiompi.collectives.schedule_cache import COLLECTIVES
from aiompi.comm.base import collective_context
from aiompi.comm.communicator import Intracomm
from aiompi.core.context import Context
from aiompi.datatypes.elements import UNTYPED
from aiompi.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ErrorClass,
    MismatchError,
    MPIError,
)
from aiompi.io.disk import DiskFile
from aiompi.io.operation import FileOperation, Steps, wait_for
from aiompi.io.shared_pointer import SharedPointer
from aiompi.io.view import ALL_BYTES, View

MODE_CREATE, MODE_RDONLY, MODE_WRONLY, MODE_RDWR, MODE_DELETE_ON_CLOSE = 1, 2, 4, 8, 16
MODE_UNIQUE_OPEN, MODE_EXCL, MODE_APPEND, MODE_SEQUENTIAL = 32, 64, 128, 256

CALLS = (
    *("Open", "Close", "Set_size", "Preallocate", "Set_view", "Set_atomicity", "Sync"),
    *("Seek_shared", "Read_all", "Write_all", "Read_ordered", "Write_ordered"),
)
"""The kinds of collective call. All ranks must make the same kind."""
WORD = 8
ROW = 9 * WORD
"""What a rank gives to an exchange: the kind of call, whether it has failed, and values."""
ALLGATHER, ALLGATHER_KIND = COLLECTIVES.index("allgather"), KIND["Allgather"]
ERROR_TYPES = (MPIError, ArgumentValueError, ArgumentTypeError)


class CollectiveOperation(FileOperation):
    """A collective call on the file of ``state``."""

    state: "FileState"

    def prepare_on(self, state: "FileState", name: str) -> None:
        """This takes the place of ``__init__``."""
        self.prepare(state.context, name, state.path)
        self.state = state

    def _fail(self, error: Exception) -> None:
        state = self.state
        if error is not self.agreed_error and state.broken is None:
            # A rank has died, for example. Others may wait for this one in the next exchange.
            state.broken = f"{self.name} failed: {error}"
            if state.comm:
                state.comm.Revoke()
        FileOperation._fail(self, error)

    def _end(self, error: BaseException | None) -> None:
        state = self.state
        if state.last_collective is self:
            state.last_collective = None
        if state.last_shared is self:
            state.last_shared = None
        FileOperation._end(self, error)


async def _after(earlier: list[FileOperation | None], steps: Steps) -> Any:
    try:
        for each in earlier:
            if each is not None:
                await each.ended()
        return await steps
    finally:
        steps.close()


class FileState:
    """One rank's state of an open file."""

    shared_pointer: SharedPointer

    def __init__(self, context: Context, path: str) -> None:
        self.context, self.path = context, path
        self.engine = self.context.engine
        self.absolute_path = path
        self.comm = Intracomm()
        self.disk: DiskFile = DiskFile(self.engine)
        self.amode = 0
        self.closed = False
        self.hints: dict[str, str] = {}
        self.errhandler: Any = None
        self.view: View = ALL_BYTES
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
        self.own_row = private_buffer(ROW, UNTYPED)
        self.rows = private_buffer(ROW * context.size, UNTYPED)
        """Every rank's row of the last exchange."""
        for offset in range(0, ROW, WORD):
            self.own_row.set_word(offset, 0)

    def start_collective(
        self, name: str, body: Callable[[FileOperation], Steps], shared: bool, may_spin: bool
    ) -> FileOperation:
        """`start` a new operation, whose coroutine ``body`` makes."""
        operation = CollectiveOperation.__new__(CollectiveOperation)
        operation.prepare_on(self, name)
        self.start(operation, body(operation), shared, may_spin)
        return operation

    def start(self, operation: FileOperation, steps: Steps, shared: bool, may_spin: bool) -> None:
        """Run ``steps`` after earlier calls. ``shared``: they use the shared pointer."""
        if self.last_collective is not None or self.last_shared is not None:
            steps = _after([self.last_collective, self.last_shared], steps)
        operation.start(steps, may_spin)
        if operation.steps is not None:
            self.last_collective = operation
            if shared:
                self.last_shared = operation

    def give(self, index: int, value: int) -> None:
        """Set one of this rank's values for the next `agree`."""
        self.own_row.set_word((2 + index) * WORD, value)

    def total(self, index: int, ranks: int) -> int:
        """The sum of one value of the last exchange, over the first ``ranks``."""
        total = 0
        for rank in range(ranks):
            total += self.rows.word(rank * ROW + (2 + index) * WORD)
        return total

    def column(self, index: int) -> list[int]:
        """Every rank's value in the last exchange. -2 gives the kinds, and -1 the failures."""
        return [
            self.rows.word(rank * ROW + (2 + index) * WORD) for rank in range(self.context.size)
        ]

    def check_same(self, operation: FileOperation, what: str, index: int) -> None:
        """Raise on every rank unless all ranks gave the same value to the last exchange."""
        offset = (2 + index) * WORD
        for rank in range(self.context.size):
            if self.rows.word(rank * ROW + offset) != self.rows.word(offset):
                raise mismatch(operation, f"gave {what}", self.column(index))

    def agree(
        self, operation: FileOperation, kind: int, error: Exception | None
    ) -> Awaitable[None] | None:
        """Exchange the values, and return what is left to await. ``kind`` indexes `CALLS`.

        If any rank has an ``error``, a rank raises its own, or else that of the lowest rank.
        """
        if self.broken is not None:
            raise error or MPIError(
                f"no collective call is possible, because {self.broken}", ErrorClass.FILE
            )
        self.own_row.set_word(0, kind)
        self.own_row.set_word(WORD, error is not None)
        call = self._start_allgather(operation.may_spin)
        if operation.may_spin:
            call.complete_inline()
        if call.done and self._all_succeeded(call, kind):
            return None
        return self._agree_later(operation, call, kind, error)

    def _start_allgather(self, polls: bool) -> Call:
        context = collective_context(self.comm._here(), "Allgather", 0)
        assert isinstance(context.collectives, CallTable)
        table = context.collectives
        call = table.new_call("Allgather", 0, None)
        data = buffer_data()
        data.setup(self.own_row, self.rows, context.slice_size)
        call.polls, call.as_request = polls, not polls
        try:
            call.run(ALLGATHER_KIND, ALLGATHER, data, -1, NO_OP, ROW, 1, True)
        except BaseException as error:
            call.abort(error)
        call.polls = False
        return call

    def _all_succeeded(self, call: Call, kind: int) -> bool:
        call.collect()
        for rank in range(self.context.size):
            if self.rows.word(rank * ROW) != kind or self.rows.word(rank * ROW + WORD):
                return False
        return True

    async def _agree_later(
        self, operation: FileOperation, call: Call, kind: int, error: Exception | None
    ) -> None:
        try:
            await wait_for(call)
        except GeneratorExit:
            call.cancel()
            raise
        if self._all_succeeded(call, kind):
            return
        kinds = self.column(-2)
        if kinds.count(kind) != len(kinds):
            if (close := CALLS.index("Close")) in kinds:
                self.broken = f"rank {kinds.index(close)} has closed the file"
            raise mismatch(operation, "called", [CALLS[each] for each in kinds])
        raise await self._share_error(operation, error, self.column(-1).index(1))

    async def exchange(
        self, operation: FileOperation, call: str, error: Exception | None, *values: int
    ) -> list[list[int]]:
        """`agree`, and return for each of ``values`` that of every rank."""
        for index, value in enumerate(values):
            self.give(index, value)
        if (rest := self.agree(operation, CALLS.index(call), error)) is not None:
            await rest
        return [self.column(index) for index in range(len(values))]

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
        is_quick: bool,
        function: Callable[..., Any] | None,
        *arguments: Any,
    ) -> None:
        """Call ``function``, if any: in the file's thread unless ``is_quick``. Then `agree`."""
        error = None
        try:
            if function is not None and is_quick:
                function(*arguments)
            elif function is not None:
                await self.disk.call(function, *arguments)
        except Exception as failure:
            error = failure
        if (rest := self.agree(operation, CALLS.index(call), error)) is not None:
            await rest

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


def mismatch(operation: FileOperation, verb: str, values: list[Any]) -> MPIError:
    """The error, for every rank, that the ranks' ``values`` differ."""
    rank = next(rank for rank, value in enumerate(values) if value != values[0])
    operation.agreed_error = MismatchError(
        f"{operation.describe()}: rank 0 {verb} {values[0]}, but rank {rank} {verb} {values[rank]}",
        ErrorClass.NOT_SAME,
    )
    return operation.agreed_error
