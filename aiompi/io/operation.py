"""`FileOperation`, which runs a file call's coroutine from the progress engine, and `ThreadCall`.

The coroutine belongs to no task. So a loop on ``Test`` advances it, and it can outlive a
cancellation: the other ranks still need this rank's part in a collective call. It may await only
`wait_for`, `next_poll` and calls that start a request.
"""

import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Executor
from typing import Any

from aiompi._util.coroutine import InlineCoroutine
from aiompi._util.file_errors import file_error
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.context import Context
from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, POSTPONED, ProgressEngine
from aiompi.core.requests import Request, after_yield, request_for
from aiompi.core.status import Status
from aiompi.errors import MPIError
from aiompi.io.datarep import DATAREPS, PREDEFINED
from aiompi.leaf import lock

Steps = Coroutine[Any, Any, Any]

BRIEF_WAIT = 150e-6
"""How long the loop waits for a call in a thread. Most need no more, and so no turn of the loop."""
LONG_WAIT = 500e-6
"""The same for a task that has nothing to do but wait for it."""


class Wait:
    """What a file call's coroutine awaits: an operation, or without one the next poll."""

    operation: Operation | None

    def __await__(self) -> Generator[Operation | None, None, Any]:
        operation = self.operation
        if operation is None or not operation.done:
            yield operation
        return None if operation is None else operation.result(None)


def wait_for(operation: Operation | None) -> Wait:
    """Wait until ``operation`` is done, and return its result."""
    wait = Wait.__new__(Wait)
    wait.operation = operation
    return wait


def next_poll() -> Wait:
    """Let other work run."""
    return wait_for(None)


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
            future.add_done_callback(lambda _: self._report())
        else:
            self.running = threading.Lock()
            self.running.acquire()
            try:
                executor.submit(self._call_and_report, function)
            except RuntimeError:  # the interpreter is shutting down, and has ended all executors
                self._call_and_report(function)
            # The thread can start only once it has the GIL, which a polling loop would keep.
            if is_idle and self.running.acquire(timeout=BRIEF_WAIT):
                self._end()

    def ready(self) -> bool:
        """Wait without polling, so that the thread can have the GIL and the core."""
        if self.engine.must_yield():
            return False
        if not self.done and self.engine.clock is None and self.running.acquire(timeout=LONG_WAIT):
            self._end()
        return self.done

    def _call(self, function: Callable[[], Any]) -> None:
        try:
            self.outcome = function()
        except Exception as error:
            self.failure = error

    def _call_and_report(self, function: Callable[[], Any]) -> None:
        self._call(function)
        self.running.release()
        self._report()

    def _report(self) -> None:
        with lock.held:
            self._end()
            self.engine.wake()

    def _end(self) -> None:
        if not self.done:
            self.finish(self.failure)

    def value(self) -> Any:
        return self.outcome


class FileOperation(Operation):
    """One call on a file. It is done when its coroutine ends, or earlier if it is cancelled."""

    def __init__(self, context: Context, name: str, path: str) -> None:
        self.prepare(context, name, path)

    def prepare(self, context: Context, name: str, path: str) -> None:
        """This takes the place of ``__init__``."""
        self.context, self.path = context, path
        self.count = 0
        """The bytes of the buffer that were read or written."""
        self.busy = False
        """True while the caller's buffer is in use, or its data may still reach the file. A
        cancellation waits for that."""
        self.may_spin = self.listed = False
        self.outcome: Any = None
        self.steps: Steps | None = None
        self.awaited: Operation | None = None
        self.agreed_error: MPIError | None = None
        """The error with which all ranks end this call."""
        self._ending: Operation | None = None
        self.setup(context.engine, name, context.rank, ANY_SOURCE, ANY_TAG)

    def arguments(self) -> str:
        return repr(self.path)

    def start(self, steps: Steps, may_spin: bool) -> None:
        """Run ``steps`` as far as they go now. ``may_spin``: the caller waits for the result."""
        self.steps = steps
        self._resume(may_spin)
        if self.steps is not None:
            self._waits()[self] = None
            self.listed = True

    def _waits(self) -> dict[Operation, None]:
        owner: Any = self.context.owner
        waits: dict[Operation, None] = owner.waits
        return waits

    def _resume(self, may_spin: bool) -> None:
        self.may_spin, self.awaited = may_spin, None
        started = self.engine.started
        try:
            awaited = None if self.steps is None else self.steps.send(None)
        except StopIteration as stop:
            self.outcome = stop.value
            self._end(None)
        except Exception as error:
            self._fail(error)
        else:
            self._resume_after(awaited)
        self.may_spin = False
        self.engine.started = started  # its own calls must not count as another task's

    def _resume_after(self, awaited: Operation | None) -> None:
        if awaited is not None and not awaited.done:
            self.awaited = awaited
            awaited.watch(self)
        elif self.steps is not None:
            self.engine.add_job(self._advance)

    def _advance(self) -> int:
        if len(DATAREPS) > PREDEFINED and self.engine.postpone(self._advance):
            return POSTPONED  # a step may call the program's conversion functions
        self._resume(False)
        return FINISHED_JOB

    def child_finished(self, child: Operation) -> None:
        self.awaited = None
        self.engine.add_job(self._advance)

    def ready(self) -> bool:
        """The caller polls for what the coroutine awaits, and resumes it without an engine job."""
        while self.awaited is not None and not self.done:
            awaited, self.awaited = self.awaited, None
            awaited.unwatch(self)
            is_ready = False
            try:
                is_ready = awaited.ready()
            finally:
                if not is_ready:
                    self._resume_after(awaited)
            if not is_ready:
                return False
            self._resume(True)
            if self.done:
                return True
        return self.engine.finish_inline(self)

    def _fail(self, error: Exception) -> None:
        self._end(error if error is self.agreed_error else file_error(self.describe(), error))

    def _end(self, error: BaseException | None) -> None:
        self.steps = self.awaited = None
        if not self.done:
            self.finish(error)
        if self.listed:
            self._waits().pop(self, None)
        if self._ending is not None:
            self._ending.finish(None)

    async def ended(self) -> None:
        """Wait until the coroutine has ended, also if the operation was cancelled."""
        if self.steps is not None:
            if self._ending is None:
                self._ending = Operation(self.engine, self.name, self.rank, ANY_SOURCE, ANY_TAG)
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


class FileCall(InlineCoroutine):
    """The coroutine of a call that has started ``operation``. It gives the result or a request."""

    operation: FileOperation | None
    status: Any
    as_request: bool

    def _begin(self) -> Any:
        operation, self.operation = self.operation, None
        assert operation is not None
        return self.end_with(operation)

    def end_with(self, operation: FileOperation) -> Any:
        """Return what the call gives, or set ``_inner``."""
        if self.as_request:
            if not operation.engine.must_yield():
                return request_for(operation)
            self._inner = after_yield(operation)
            return None
        status = self.status if isinstance(self.status, Status) else None
        if operation.ready():
            return operation.result(status)
        self._inner = operation.later(status)
        return None

    def _cancel_unstarted(self) -> None:
        if self.operation is not None:
            self.operation.cancel()

    def _find_loop(self) -> Any:
        return None if self.operation is None else self.operation.engine.loop


def awaiting(operation: FileOperation, status: Any) -> Steps:
    """The coroutine for a collective call, which has started so that calls match in call order."""
    call = FileCall.__new__(FileCall)
    call._setup(operation.name)
    call.operation, call.status, call.as_request = operation, status, False
    return call


def requesting(operation: FileOperation) -> Steps:
    """As `awaiting`, for a call that gives a request."""
    call: Any = awaiting(operation, None)
    call.as_request = True
    return call  # type: ignore[no-any-return]


async def outcome_of(operation: FileOperation, status: Status | None = None) -> Any:
    """Wait for an operation, and return its result. Cancelling this cancels the operation."""
    if not operation.ready():
        await operation.wait()
    return operation.result(status)
