"""`Operation`, the state that every send, receive and collective has, and how a task waits for one.

=========  ======================  ===============================================================
state      ``done``, ``cancelled``  next
=========  ======================  ===============================================================
pending    no, no                  complete (`finish`) or releasing (`cancel`)
complete   yes, no                 releasing, for a receive whose result nobody has taken
releasing  no, yes                 cancelled, once the caller's buffer is no longer in use
cancelled  yes, yes
=========  ======================  ===============================================================
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, Union

from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.progress import Completable, ProgressEngine
from aiompi.core.status import Status
from aiompi.errors import MessageError, RevokedError
from aiompi.leaf import lock
from aiompi.leaf.loops import running_loop

Watcher = Union[Callable[[], None], "Waiter", "Operation"]
"""A function to call, a task to wake, or an operation to call `child_finished` of."""
ErrorFactory = Callable[["Operation"], BaseException]
"""Makes the error for an operation, for example because its peer is gone."""
error_callbacks: list[Callable[["Operation", BaseException], None]] = []
"""Each is called just before the error of an operation is raised. Error handlers need that."""
OBJECT, NONBLOCKING, BUFFERED = 2, 4, 8
"""The bits of a point-to-point call's mode, together with `aiompi.core.wire.SYNCHRONOUS`."""
DECODING = object()
"""In place of an outcome, while a thread that has given up the engine lock is unpickling it."""


class Operation(Completable):
    """Something that the engine completes. ``peer_rank`` is its source or its destination."""

    def __init__(
        self, engine: ProgressEngine, name: str, rank: int, peer_rank: int, tag: int
    ) -> None:
        self.setup(engine, name, rank, peer_rank, tag)

    def setup(self, engine: ProgressEngine, name: str, rank: int, peer_rank: int, tag: int) -> None:
        """What ``__init__`` does, callable without its overhead."""
        self.peer_rank = peer_rank
        self.tag = tag
        self.engine = engine
        self.name = name
        self.rank = rank
        self.done = False
        self.cancelled = False
        self.error: BaseException | None = None
        self.parent: Operation | None = None
        self.watcher: Watcher | None = None
        self.later_watchers: list[Watcher] | None = None
        self.site: Any = None
        engine.started += 1
        if engine.tracer is not None:
            engine.tracer(self)

    def arguments(self) -> str:
        """The call's arguments, as a message shows them."""
        return receive_arguments(self.peer_rank, self.tag)

    def describe(self) -> str:
        """The call, for error messages and reports."""
        if self.parent is not None:
            return self.parent.describe()
        return f"{self.name}({self.arguments()}) on rank {self.rank}"

    def describe_wait(self) -> str:
        """The call and what it waits for."""
        return self.describe()

    def finish(self, error: BaseException | None) -> None:
        """Become complete, or cancelled if releasing."""
        self.done = self.engine.any_operation.done = True
        if not self.cancelled:
            self.error = error
        if self.watcher is not None:
            self._tell_watchers()
        parent = self.parent  # compiled code keeps a local alive, but not a field
        if parent is not None:
            parent.child_finished(self)

    def _tell_watchers(self) -> None:
        first, later = self.watcher, self.later_watchers
        self.watcher = self.later_watchers = None
        self._tell(first)
        if later is not None:
            for watcher in later:
                self._tell(watcher)

    def _tell(self, watcher: Any) -> None:
        if isinstance(watcher, Waiter):
            waiter: Waiter = watcher
            waiter.notify()
        elif isinstance(watcher, Operation):
            whole: Operation = watcher
            whole.child_finished(self)
        else:
            watcher()

    def child_matched(self, child: "Operation") -> None:
        """A receive whose ``parent`` this is has matched a message, and has written nothing yet."""

    def child_finished(self, child: "Operation") -> None:
        """An operation whose ``parent`` or watcher this is has become done."""

    def watch(self, watcher: Watcher) -> None:
        """Tell ``watcher`` from inside `finish`, once."""
        if self.watcher is None:
            self.watcher = watcher
        elif self.later_watchers is None:
            self.later_watchers = [watcher]
        else:
            self.later_watchers.append(watcher)

    def unwatch(self, watcher: Watcher) -> None:
        """Undo `watch`, if the watcher has not been told."""
        if self.watcher is watcher or self.watcher == watcher:
            self.watcher = self.later_watchers.pop(0) if self.later_watchers else None
        elif self.later_watchers is not None and watcher in self.later_watchers:
            self.later_watchers.remove(watcher)

    def cancel(self) -> bool:
        """asyncio's cancellation. True means that it is cancelled now, or will be."""
        if self.done or self.cancelled:
            return not self.done
        self.cancelled = True
        self.release()
        return True

    def release(self) -> None:
        """Stop using the caller's buffer, then `finish`."""
        self.finish(None)

    def withdraw(self) -> None:
        """MPI's cancellation, which succeeds only if nothing was or will be delivered."""
        if not self.done:
            self.cancel()

    def abandon(self, error: BaseException) -> None:
        """Fail at once, because the rank is leaving or broken."""
        if not self.done:
            self.finish(error)

    def must_be_observed(self) -> bool:
        """Whether something is lost if nobody takes the result."""
        return False

    def consume(self) -> None:
        """Make the outcome final: after this a receive can't be put back."""

    def fill(self, status: Status) -> None:
        """Describe the outcome."""
        status._reset(self.cancelled)

    def value(self) -> Any:
        """The result of an operation that succeeded."""
        return None

    def check(self, status: Status | None) -> None:
        """Consume the outcome of a done operation, and raise unless it succeeded."""
        self.consume()
        if status is not None:
            self.fill(status)
        if self.cancelled or self.error is not None:
            raise self._exception()

    def _exception(self) -> BaseException:
        if self.cancelled or self.error is None:
            return asyncio.CancelledError(f"{self.describe()} was cancelled")
        for callback in error_callbacks:
            callback(self, self.error)
        return self.error

    def result(self, status: Status | None) -> Any:
        """`check`, and return the value."""
        self.check(status)
        return self.value()

    def object_result(self, status: Status | None) -> Any:
        """As `result`, but None for a buffer receive, as mpi4py's ``wait`` gives."""
        return self.result(status)

    def failed(self) -> bool:
        """Whether `result` would raise an error. A receive stays recoverable."""
        return self.done and self.error is not None

    def recycle(self) -> None:
        """The caller is about to drop it. See `aiompi._util.free_list`."""

    def ready(self) -> bool:
        """Try to complete without the event loop. After False, `wait`."""
        return self.engine.finish_inline(self)

    def wait(self) -> Coroutine[Any, Any, "Operation"]:
        """Yield at least once, until done. Cancelling the task cancels the operation."""
        return self._wait(False, None, None)

    def later(self, status: Status | None, kept: Any = None) -> Coroutine[Any, Any, Any]:
        """`wait`, and return the `result`. ``kept`` is only kept alive meanwhile."""
        return self._wait(True, status, kept)

    async def _wait(self, gives_result: bool, status: Status | None, kept: Any) -> Any:
        try:
            await waiter_for(self, True)
            while not self.done:
                await waiter_for(self, True)
        except asyncio.CancelledError:
            await self.give_up()
            raise
        except GeneratorExit:
            if self.engine.thread:
                self.engine.call_from_finalizer(self.cancel)
            raise
        return self.result(status) if gives_result else self

    async def give_up(self) -> None:
        """Cancel, and wait until the buffer is free, whatever further cancellations come."""
        self.cancel()
        while not self.done:
            try:  # noqa: SIM105 (a with block compiles to much more)
                await waiter_for(self, False)
            except asyncio.CancelledError:
                pass


class Completed(Operation):
    """The one operation of a rank that stands for every call that was complete at its start."""

    def __init__(self, engine: ProgressEngine) -> None:
        self.setup(engine, "completed", 0, 0, 0)
        self.done = True

    def describe(self) -> str:
        return "a call that completed at once"


def wait_for_decoding() -> None:
    """Let the thread go on that has set `DECODING`. It is rare that two threads take one result."""
    lock.call_released(time.sleep, 0.001)


def receive_arguments(source: int, tag: int) -> str:
    """The arguments of a receive or a probe, as a message shows them."""
    shown = "ANY_SOURCE" if source == ANY_SOURCE else source
    return f"source={shown}, tag={'ANY_TAG' if tag == ANY_TAG else tag}"


def revoked_error(operation: Operation) -> RevokedError:
    """The error of an operation on a revoked communicator."""
    return RevokedError(
        f"{operation.describe()}: the communicator was revoked; Shrink() gives one to go on with"
    )


class Waiter:
    """What a task sleeps on until an operation is done. It has the methods that a task needs.

    It can't be a real future. A task that is cancelled after its future was resolved drops the
    result, and the future is not told. A task always calls our `cancel`, at once.

    It belongs to the loop of that task, or to a blocked thread. Any thread may complete it.
    """

    def setup(self, operation: Operation, cancels: bool) -> None:
        """This takes the place of ``__init__``."""
        self.operation = operation
        self.cancels = cancels
        self.started = self.operation.engine.started
        self.suspended = False
        self.woken = False
        self.callback: Any = None
        self.context: Context | None = None
        self._asyncio_future_blocking = False
        self._loop: Any = None
        if lock.mode() == lock.ON_LOOP:
            self._loop = operation.engine.drive_from_running_loop() or operation.engine.loop

    def __await__(self) -> Any:
        return self

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> "Waiter":
        if self.suspended:
            self.operation.engine.just_resumed = True
            raise StopIteration
        self.suspended = self._asyncio_future_blocking = True
        return self

    def get_loop(self) -> asyncio.AbstractEventLoop:
        loop: asyncio.AbstractEventLoop = self._loop
        return loop

    def add_done_callback(self, callback: Any, context: Context | None = None) -> None:
        self.context = context
        lock.enter()
        try:
            self.wake_by(callback)
        finally:
            lock.leave()

    def wake_by(self, callback: Any) -> None:
        """The loop will call ``callback`` with this waiter. With no loop, it is called at once."""
        self.callback = callback
        if self.operation.done:
            self._resume()
        else:
            self.operation.watch(self)

    def notify(self) -> None:
        """The operation is done."""
        engine = self.operation.engine
        engine.woken += 1
        # Inline polling would have delayed any task that started an operation meanwhile.
        engine.inline_pays = engine.started == self.started
        self._resume()

    def _resume(self) -> None:
        if self.woken:
            return
        self.woken = True
        if self._loop is None:
            if self.callback is not None:
                self.callback()
            return
        try:
            running: Any = running_loop()
            if running is self._loop:
                self._loop.call_soon(self.callback, self, context=self.context)
            else:
                self._loop.call_soon_threadsafe(self.callback, self, context=self.context)
        except RuntimeError:
            if not self._loop.is_closed():
                raise

    def cancel(self, msg: Any = None) -> bool:
        lock.enter()
        try:
            if self.cancels:
                self.operation.cancel()
            self._resume()
        finally:
            lock.leave()
        return False  # so the task raises its own CancelledError when it resumes

    def done(self) -> bool:
        return self.woken

    def result(self) -> None:
        return None


def waiter_for(operation: Operation, cancels: bool) -> Waiter:
    """What to await. With ``cancels``, cancelling the task cancels the operation."""
    waiter = Waiter.__new__(Waiter)
    waiter.setup(operation, cancels)
    return waiter


class WaitSet(Operation):
    """Done when ``needed`` of the operations are done. Cancelling it cancels none of them.

    With ``ends_on_loss`` it is also done as soon as one of them has lost its peer.
    """

    def __init__(self, operations: list[Operation], needed: int, ends_on_loss: bool = True) -> None:
        first = operations[0]
        Operation.__init__(self, first.engine, "Wait", first.rank, first.peer_rank, first.tag)
        self.needed = needed
        self.ends_on_loss = ends_on_loss
        self.operations: list[Operation] = []
        self._watch_all(operations)

    def _watch_all(self, operations: list[Operation]) -> None:
        for operation in operations:
            if operation.done:
                self.child_finished(operation)
        for operation in operations:
            if not (self.done or operation.done):
                self.operations.append(operation)
                operation.watch(self)

    def child_finished(self, child: Operation) -> None:
        self.needed -= 1
        lost = child.error is not None and not isinstance(child.error, MessageError)
        if not self.done and (self.needed == 0 or (lost and self.ends_on_loss)):
            self._end()

    def release(self) -> None:
        self._end()

    def _end(self) -> None:
        for operation in self.operations:
            if operation.watcher is not None:
                operation.unwatch(self)
        self.operations = []
        self.finish(None)
