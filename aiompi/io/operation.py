"""`FileOperation`, which runs a file call's coroutine from the progress engine, and `ThreadCall`.

The coroutine belongs to no task. So a loop on ``Test`` advances it, and it can outlive a
cancellation: the other ranks still need this rank's part in a collective call. It may await only
`wait_for`, `next_poll` and calls that start a request.
"""

import contextlib
import errno
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Executor
from typing import Any

from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.context import Context
from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, ProgressEngine
from aiompi.core.rank import Rank
from aiompi.core.requests import Request
from aiompi.core.status import Status
from aiompi.errors import ErrorClass, MPIError

Steps = Coroutine[Any, Any, Any]

BRIEF_WAIT = 150e-6
"""How long the loop waits for a call in a thread. Most need no more, and so no turn of the loop."""
ERROR_CLASSES = {
    errno.ENOENT: ErrorClass.NO_SUCH_FILE,
    errno.EEXIST: ErrorClass.FILE_EXISTS,
    errno.ENOSPC: ErrorClass.NO_SPACE,
    errno.EDQUOT: ErrorClass.QUOTA,
    errno.EROFS: ErrorClass.READ_ONLY,
    errno.ENOMEM: ErrorClass.NO_MEM,
    **dict.fromkeys((errno.EACCES, errno.EPERM), ErrorClass.ACCESS),
    **dict.fromkeys((errno.EBUSY, errno.ETXTBSY), ErrorClass.FILE_IN_USE),
    **dict.fromkeys(
        (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP), ErrorClass.BAD_FILE
    ),
}


def file_error(call: str, error: Exception) -> MPIError:
    """``error`` as an `MPIError` of the right class, whose text begins with ``call``."""
    if isinstance(error, MPIError):
        error.args = (f"{call}: {error}",)
        return error
    if isinstance(error, OSError):
        made = MPIError(f"{call}: {error}", ERROR_CLASSES.get(error.errno or 0, ErrorClass.IO))
    else:
        no_memory = isinstance(error, MemoryError)
        made = MPIError(f"{call}: {error!r}", ErrorClass.NO_MEM if no_memory else ErrorClass.OTHER)
    made.__cause__ = error
    return made


@types.coroutine
def wait_for(operation: Operation) -> Generator[Operation, None, Any]:
    """Wait until ``operation`` is done, and return its result."""
    if not operation.done:
        yield operation
    return operation.result(None)


@types.coroutine
def next_poll() -> Generator[None, None, None]:
    """Let other work run."""
    yield


class ThreadCall(Operation):
    """A function that runs in the thread of ``executor``. ``is_idle``: that has no other work."""

    def __init__(
        self, engine: ProgressEngine, executor: Executor, function: Callable[[], Any], is_idle: bool
    ) -> None:
        super().__init__(engine, "disk access", 0, ANY_SOURCE, ANY_TAG)
        self.outcome: Any = None
        self.failure: Exception | None = None
        if engine.clock is not None and engine.loop is not None:
            # In a simulation the loop decides when the call ends.
            future = engine.loop.run_in_executor(executor, self._call, function)
            future.add_done_callback(lambda _: self._end())
        else:
            self.running = threading.Lock()
            self.running.acquire()
            executor.submit(self._call_and_report, function)
            # The thread can start only once it has the GIL, which a polling loop would keep.
            if is_idle and self.running.acquire(timeout=BRIEF_WAIT):
                self._end()

    def _call(self, function: Callable[[], Any]) -> None:
        try:
            self.outcome = function()
        except Exception as error:
            self.failure = error

    def _call_and_report(self, function: Callable[[], Any]) -> None:
        self._call(function)
        self.running.release()
        self.engine.call_when_woken(self._end)  # one push on a heap, which the GIL makes atomic
        if (loop := self.engine.loop) is not None:
            with contextlib.suppress(RuntimeError):  # closed; a new loop starts by polling
                loop.call_soon_threadsafe(self.engine.wake)

    def _end(self) -> None:
        if not self.done:
            self.finish(self.failure)

    def value(self) -> Any:
        return self.outcome


class FileOperation(Operation):
    """One call on a file. It is done when its coroutine ends, or earlier if it is cancelled."""

    count = 0
    """The bytes of the buffer that were read or written."""
    busy = False
    """True while the caller's buffer is in use, or its data may still reach the file. A
    cancellation waits for that."""
    may_spin = False
    outcome: Any = None
    steps: Steps | None = None
    agreed_error: MPIError | None = None
    """The error with which all ranks end this call."""
    _ending: Operation | None = None

    def __init__(self, context: Context, name: str, path: str) -> None:
        super().__init__(context.engine, name, context.rank, ANY_SOURCE, ANY_TAG)
        self.context, self.path = context, path

    def arguments(self) -> str:
        return repr(self.path)

    def start(self, steps: Steps, may_spin: bool) -> None:
        """Run ``steps`` as far as they go now. ``may_spin``: the caller waits for the result."""
        self.steps, self.may_spin = steps, may_spin
        self._advance()
        self.may_spin = False
        if self.steps is not None:
            Rank.of(self.context).waits[self] = None
            self._ending = Operation(self.engine, self.name, self.rank, ANY_SOURCE, ANY_TAG)

    def _advance(self) -> int:
        try:
            awaited = None if self.steps is None else self.steps.send(None)
        except StopIteration as stop:
            self.outcome = stop.value
            self._end(None)
        except Exception as error:
            self._end(error if error is self.agreed_error else file_error(self.describe(), error))
        else:
            if isinstance(awaited, Operation) and not awaited.done:
                awaited.watch(self)
            elif self.steps is not None:
                self.engine.add_job(self._advance)
        return FINISHED_JOB

    def child_finished(self, child: Operation) -> None:
        self.engine.add_job(self._advance)

    def _end(self, error: BaseException | None) -> None:
        self.steps = None
        if not self.done:
            self.finish(error)
        if self._ending is not None:
            Rank.of(self.context).waits.pop(self, None)
            self._ending.finish(None)

    async def ended(self) -> None:
        """Wait until the coroutine has ended, also if the operation was cancelled."""
        if self._ending is not None:
            await wait_for(self._ending)

    async def complete(self, request: Request) -> Any:
        """Wait for a request that the coroutine started, and return its result."""
        operation = request._operation
        if operation is not None and not operation.done:
            operation.site = None  # so that a stall report shows the line of the file call
            if self.may_spin:
                operation.ready()
            try:
                await wait_for(operation)
            except GeneratorExit:
                request.cancel()
                raise
            except MPIError:
                pass  # taken from the request below, or it would be logged as never retrieved
        return request.result()

    def raise_if_cancelled(self) -> None:
        """Raise the error that tells the other ranks of a cancellation, if there was one."""
        if self.cancelled:
            raise MPIError("it was cancelled")

    def set_idle(self) -> None:
        """The caller's buffer is no longer in use."""
        self.busy = False
        if self.cancelled and not self.done:
            self.finish(None)

    def release(self) -> None:
        if not self.busy:
            self.finish(None)

    def withdraw(self) -> None:
        """Do nothing: the file may already have changed."""

    def abandon(self, error: BaseException) -> None:
        if self.steps is not None:
            self.steps.close()
            self._end(error)

    def fill(self, status: Status) -> None:
        status._reset(self.cancelled)
        status.count = self.count

    def value(self) -> Any:
        return self.outcome
