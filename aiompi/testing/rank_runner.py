"""`RankRunner`: the event loop, the world and the task in which a rank runs one test.

pytest calls fixtures and tests one by one from synchronous code. Here a test's async fixtures and
its body all run in the task that joined the world, as if written inside one ``async with
aiompi.world()``. So a forgotten ``await``, which cancels that task, fails the test.

Each test has a new loop, unless an async fixture of a wider scope still uses the old one. It has a
new world, unless ``module_comm`` keeps the old one; then it gets a new duplicate of that world.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import uvloop

from aiompi.comm.communicator import COMM_WORLD, Intracomm
from aiompi.diagnostics import unawaited
from aiompi.errors import MPIError
from aiompi.runtime import leave, world
from aiompi.runtime.session import Session
from aiompi.testing.control import ParentChannel

T = TypeVar("T")
Step = Callable[[], Awaitable[T]]
_QueuedStep = tuple[Step[Any], contextvars.Context, asyncio.Future[Any]]


class StepTask:
    """One task that runs coroutines ("steps") on request. The loop is stopped between steps."""

    def __init__(self, loop: asyncio.AbstractEventLoop, channel: ParentChannel) -> None:
        self._loop = loop
        self._channel = channel
        self._steps: asyncio.Queue[_QueuedStep | None] = asyncio.Queue()
        self._inherited = contextvars.copy_context()
        self._cancelled_while_idle = False
        self.task = loop.create_task(self._serve(), name="test")

    def run(self, step: Step[T]) -> T:
        """Run the loop until ``step`` is over; return or raise what it does."""
        __tracebackhide__ = True
        finished = self._loop.create_future()
        self._steps.put_nowait((step, contextvars.copy_context(), finished))
        self._channel.task = self.task
        result: T
        result, error = self._loop.run_until_complete(finished)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """End the task."""
        self._steps.put_nowait(None)
        self._loop.run_until_complete(asyncio.wait([self.task]))

    async def _serve(self) -> None:
        __tracebackhide__ = True
        while entry := await self._next():
            step, context, finished = entry
            self._inherit(context)
            # Passed as a value: a future treats CancelledError and SystemExit specially.
            try:
                finished.set_result((await step(), None))
            except BaseException as error:
                finished.set_result((None, error))

    async def _next(self) -> _QueuedStep | None:
        while True:
            try:
                return await self._steps.get()
            except asyncio.CancelledError:
                self._cancelled_while_idle = True

    async def raise_if_cancelled(self) -> None:
        """Raise `CancelledError` if the task was cancelled and has had no chance to notice."""
        __tracebackhide__ = True
        await asyncio.sleep(0)
        if self._cancelled_while_idle:
            self._cancelled_while_idle = False
            raise asyncio.CancelledError

    def _inherit(self, context: contextvars.Context) -> None:
        """Copy the context variables that synchronous fixtures have set since the last step."""
        for variable, value in context.items():
            if variable not in self._inherited or self._inherited[variable] is not value:
                variable.set(value)
        self._inherited = context


async def _leave_rejoined(kind: object, error: BaseException | None, traceback: object) -> None:
    """Leave a world that the test joined itself, so that the next test does not inherit it."""
    if error is None:
        await leave()
    elif Session.current is not None:
        Session.current.close(clean=False)


class RankRunner:
    """The loop of one rank, and the world of its current test."""

    def __init__(self, channel: ParentChannel) -> None:
        self.comm: object = None
        self.world_is_kept = False
        self._channel = channel
        self._runner: asyncio.Runner | None = None
        self._users = 0
        self._step_task: StepTask | None = None
        self._world = contextlib.AsyncExitStack()
        self._membership = contextlib.AsyncExitStack()
        self._long_lived: set[asyncio.Task[Any]] = set()

    @contextlib.contextmanager
    def test(self) -> Iterator[None]:
        """Join a new world for the block. Then leave it, and cancel the tasks left behind."""
        with self._new_step_task() as step_task:
            self._step_task = step_task
            try:
                self.comm = step_task.run(
                    lambda: self._world.enter_async_context(self._own_world())
                )
                yield
                step_task.run(self._world.aclose)
            finally:
                self.comm = self._step_task = None
                step_task.run(self._cancel_leftovers)

    @contextlib.asynccontextmanager
    async def _own_world(self) -> AsyncIterator[Intracomm]:
        __tracebackhide__ = True
        kept = Session.current if self.world_is_kept else None
        if kept is None:
            self._membership.push_async_exit(_leave_rejoined)
            comm = await self._membership.enter_async_context(world())
        else:
            kept.unawaited_calls.task = asyncio.current_task()
            unawaited.restore_filter()  # pytest gives each test its own warning filters
            comm = await COMM_WORLD.Dup()
        try:
            yield comm
        except BaseException:
            async with self._membership:
                raise
        session = Session.current
        if not self.world_is_kept or session is None or session.unawaited_calls.error is not None:
            await self._membership.aclose()
            return
        session.unawaited_calls.task = None
        if kept is not None and comm:
            comm.Free()

    @contextlib.contextmanager
    def module_world(self) -> Iterator[Intracomm]:
        """Keep the current test's world for the block, and give a duplicate of it."""
        with self.wide_fixture() as run:
            comm = run(COMM_WORLD.Dup)
            self.world_is_kept = True
            try:
                yield comm
            finally:
                self.world_is_kept = False
                run(self._membership.aclose)

    def wait_for(self, blocking: Callable[[], T]) -> T:
        """Call ``blocking`` between tests. A kept world makes progress, as a peer may need that."""
        if self._runner is None or not self.world_is_kept:
            return blocking()
        self._channel.task = None
        loop = self._runner.get_loop()
        with ThreadPoolExecutor(1) as executor:
            return loop.run_until_complete(loop.run_in_executor(executor, blocking))

    def run(self, step: Step[T]) -> T:
        """Run part of the current test, in the task that joined its world."""
        __tracebackhide__ = True
        step_task = self._step_task
        assert step_task is not None

        async def guarded() -> T:
            __tracebackhide__ = True
            try:
                result = await step()
                await step_task.raise_if_cancelled()
            except asyncio.CancelledError:
                # If the world cancelled the task, leaving it raises the real error instead.
                async with self._world:
                    raise
            return result

        return step_task.run(guarded)

    def leave_as_failed(self) -> None:
        """Leave the world as a failed rank does, so that no peer goes on waiting for this one."""
        if self._step_task is not None:
            error = MPIError("the test failed on this rank")
            with contextlib.suppress(MPIError, asyncio.CancelledError):
                self._step_task.run(lambda: self._world.__aexit__(MPIError, error, None))

    @contextlib.contextmanager
    def wide_fixture(self) -> Iterator[Callable[[Step[Any]], Any]]:
        """Keep the loop open for a fixture that outlives a test; yield a function to run steps."""
        with self._new_step_task() as step_task:
            self._long_lived.add(step_task.task)

            def run(step: Step[T]) -> T:
                __tracebackhide__ = True
                before = asyncio.all_tasks(step_task.task.get_loop())
                try:
                    return step_task.run(step)
                finally:
                    self._long_lived |= asyncio.all_tasks(step_task.task.get_loop()) - before

            yield run

    async def _cancel_leftovers(self) -> None:
        if leftovers := asyncio.all_tasks() - self._long_lived - {asyncio.current_task()}:
            for task in leftovers:
                task.cancel()
            await asyncio.wait(leftovers)

    @contextlib.contextmanager
    def _new_step_task(self) -> Iterator[StepTask]:
        if self._runner is None:
            self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        runner = self._runner
        asyncio.set_event_loop(runner.get_loop())
        self._users += 1
        try:
            with contextlib.closing(StepTask(runner.get_loop(), self._channel)) as step_task:
                yield step_task
        finally:
            self._users -= 1
            if not self._users:
                self._runner = self._channel.task = None
                self._long_lived.clear()
                runner.close()
                asyncio.set_event_loop(None)
