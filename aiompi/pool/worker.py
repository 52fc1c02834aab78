"""A worker's side of a pool.

Tasks join one queue, from which ``concurrency`` runners take them. A runner runs a coroutine
function on the event loop. It gives a plain function to its thread, which then keeps taking tasks
until the queue is empty, so a batch costs one thread switch. Whoever pops a task must reply to it.
The threads and the loop share only two deques, whose appends and pops are atomic.
"""

import asyncio
import contextvars
import threading
import traceback
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from time import perf_counter_ns
from types import CoroutineType
from typing import Any, TypeVar

import aiompi as MPI
from aiompi.core.rank import Rank
from aiompi.core.scopes import Scope, current_scope
from aiompi.errors import MPIError
from aiompi.leaf import lock
from aiompi.pool.pickling import detached, pack, unpack
from aiompi.pool.protocol import (
    MANAGER_TAG,
    NOT_RUN,
    RAISED,
    RETURNED,
    WORKER_TAG,
    ManagerMessage,
    Packed,
    TaskReply,
    TaskRequest,
    WorkerMessage,
    send_close,
)
from aiompi.pool.recovery import CallReport, catch_up, take_report
from aiompi.pool.tasks import is_async, name_of

T = TypeVar("T")

MANAGER = 0
RETURN_DELAY = 0.05
"""Seconds after which tasks that were sent ahead, and have not begun, go back to the manager."""
BATCH_TIME = 2_000_000
"""Nanoseconds for which a reply, or the event loop, may wait for further queued tasks."""


class DaemonThreadExecutor(Executor):
    """An executor with one daemon thread, which starts on first use.

    The threads of `ThreadPoolExecutor` are not daemons, so a cancelled function that never returns
    would keep the process from exiting.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="aiompi.Pool", daemon=True)

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *args, **keywords)))
        if self._thread.ident is None:
            self._thread.start()
        return future

    def stop(self) -> None:
        """Let the thread end after its current call, without waiting for that."""
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            _run(*call)
            del call


def _run(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class WorkerTask:
    """A task that the worker has received and not yet replied to."""

    def __init__(self, request: TaskRequest) -> None:
        self.number, self.packed_function, self.arguments, self.is_async, self.run = request
        self.scope: Scope | None = None
        self.function: Any = None
        self.began = 0
        self.cancelled = False
        self.coroutine: Coroutine[Any, Any, Any] | None = None
        """What a plain function returned, for the loop to run."""
        self.running: asyncio.Task[WorkerTask | None] | None = None


class Worker:
    """Runs what rank 0 of ``comm`` sends."""

    def __init__(
        self, comm: "MPI.Comm", concurrency: int, initializer: Callable[[], object] | None = None
    ) -> None:
        self.comm = comm
        self.owner = Rank.of(comm._live())
        self.concurrency = concurrency
        self.initializer = initializer or (lambda: None)
        self.loop = asyncio.get_running_loop()
        self.tasks: dict[int, WorkerTask] = {}
        self.queue: deque[WorkerTask] = deque()
        self.runners: list[asyncio.Task[None]] = []
        self.idle: list[asyncio.Future[None]] = []
        self.replies: deque[TaskReply] = deque()
        self.scopes: dict[int, Scope] = {}
        """By number, the scope of each `run_all` that has not ended on all workers."""
        self.reports: list[CallReport] = []
        self.has_replies = asyncio.Event()
        self.wake_due = False
        self.timer: asyncio.TimerHandle | None = None
        self.stopping = False
        self.last_function: tuple[Packed | None, Any] = None, None

    async def serve(self) -> None:
        """Run tasks until the manager says to stop. However this ends, the manager is told."""
        sender = self.loop.create_task(self._send_loop(), name="Pool: sender")
        try:
            while message := await self.comm.recv(source=MANAGER, tag=MANAGER_TAG):
                with lock.held:
                    self._accept(message)
                del message  # otherwise an idle worker would keep its last arguments alive
        except asyncio.CancelledError:
            # A signal stops the manager too. Its last message must not be reported as unreceived.
            with suppress(MPIError):
                self.comm.discard(MANAGER, MANAGER_TAG)
            raise
        finally:
            self.stopping = True
            self.queue.clear()
            for scope in self.scopes.values():
                scope.end()
            if self.timer is not None:
                self.timer.cancel()
            for each in (sender, *self.runners):
                each.cancel()
            await asyncio.wait([sender, *self.runners])
            await send_close(self.comm, MANAGER, WORKER_TAG)

    def _accept(self, message: ManagerMessage) -> None:
        tasks = [WorkerTask(request) for request in message.tasks]
        for task in tasks:
            self.tasks[task.number] = task
            if task.packed_function is None:
                task.is_async = is_async(self.initializer)
            if task.run:
                task.scope = self.scopes[task.run] = Scope(
                    self.owner.peer_table, task.run, "a run_all", self._report
                )
        for number in message.cancelled:
            if cancelled_task := self.tasks.get(number):
                cancelled_task.cancelled = True
                if cancelled_task.running is not None:
                    cancelled_task.running.cancel()
        for number in message.succeeded:
            self.scopes.pop(number).end()
        for number in message.aborted:
            scope = self.scopes.pop(number)
            scope.abort()
            self._report(scope)
        for missed in message.missed:
            catch_up(self.owner, missed)
        self.queue.extend(tasks)
        self._wake_runners()
        if self.timer is None:
            self._watch_queue()

    def _report(self, scope: Scope) -> None:
        self.reports.append(take_report(scope))
        self.has_replies.set()

    def _wake_runners(self) -> None:
        for _ in range(min(len(self.queue), self.concurrency)):
            if self.idle:
                self.idle.pop().set_result(None)
            elif len(self.runners) < self.concurrency:
                self.runners.append(self.loop.create_task(self._run_tasks(), name="Pool: runner"))

    def _watch_queue(self) -> None:
        self.timer = None
        with suppress(IndexError):
            if len(self.tasks) > self.concurrency and not (last := self.queue[-1]).run:
                self.timer = self.loop.call_later(RETURN_DELAY, self._return_unless_started, last)

    def _return_unless_started(self, last: WorkerTask) -> None:
        """Return queued tasks to the manager if they were slower than it estimated."""
        if not last.began:
            pinned = []
            with suppress(IndexError):
                while task := self.queue.pop():
                    if task.run:
                        pinned.append(task)
                    else:
                        self._reply(task, NOT_RUN, None)
            self.queue.extend(reversed(pinned))
        self._watch_queue()

    async def _run_tasks(self) -> None:
        thread, context = DaemonThreadExecutor(), contextvars.copy_context()
        task = None
        try:
            while not self.stopping:
                task = task or self._next_task()
                if task is None:
                    self.idle.append(self.loop.create_future())
                    await self.idle[-1]
                elif task.is_async:
                    task = await self._run_in_task(task)
                else:
                    task = await self.loop.run_in_executor(
                        thread, context.run, self._run_plain, task
                    )
        finally:
            thread.stop()

    def _next_task(self) -> WorkerTask | None:
        while True:
            try:
                task = self.queue.popleft()
            except IndexError:
                return None
            task.began = perf_counter_ns()
            if not task.cancelled:
                return task
            self._reply(task, NOT_RUN, None)

    def _run_plain(self, task: WorkerTask | None) -> WorkerTask | None:
        """In a runner's thread: run tasks until none is left, or one needs the event loop."""
        while task is not None and not task.is_async:
            task.began = perf_counter_ns()
            current_scope.set(task.scope)
            try:
                function, args, keywords = self._load(task)
                value = function(*args, **keywords)
            except BaseException as error:
                self._reply(task, RAISED, _pack_error(error))
            else:
                if isinstance(value, CoroutineType):
                    task.coroutine, task.is_async = value, True
                    break
                self._reply_with_result(task, value)
            task = self._next_task()
        return task

    async def _run_in_task(self, task: WorkerTask) -> WorkerTask | None:
        # In its own asyncio task, it can be cancelled without cancelling the runner.
        running = task.running = self.loop.create_task(
            self._run_async_batch(task), name="Pool: task"
        )
        if task.cancelled:
            running.cancel()
        try:
            return await running
        except asyncio.CancelledError:
            if task.running is not None:  # cancelled before it began, so it has not replied
                if task.coroutine is not None:
                    task.coroutine.close()
                self._reply(task, NOT_RUN, None)
            return None

    async def _run_async_batch(self, first: WorkerTask) -> WorkerTask | None:
        """Run ``first`` and, briefly, the next tasks of the same map. Return the next other one."""
        running, deadline = first.running, perf_counter_ns() + BATCH_TIME
        assert running is not None
        task: WorkerTask | None = first
        current_scope.set(None)
        variables = contextvars.copy_context()
        while task is not None:
            task.running = running
            await self._run_async(task)
            task.running = None
            if running.cancelling() or perf_counter_ns() > deadline:
                return None
            if contextvars.copy_context() != variables:
                return None  # the next task must not see the variables that this one set
            task = self._next_task()
            if task and not (task.is_async and task.packed_function is first.packed_function):
                break
        return task

    async def _run_async(self, task: WorkerTask) -> None:
        current_scope.set(task.scope)
        try:
            if task.coroutine is None:
                function, args, keywords = self._load(task)
                task.coroutine = function(*args, **keywords)
            value = await task.coroutine
        except BaseException as error:
            self._reply(task, RAISED, _pack_error(error))
        else:
            self._reply_with_result(task, value)

    def _load(self, task: WorkerTask) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        try:
            packed, function = self.last_function
            if task.packed_function is None:
                function = self.initializer
            elif task.packed_function is not packed:  # the tasks of a map in one batch share it
                function = unpack(task.packed_function)
                self.last_function = task.packed_function, function
            args, keywords = unpack(task.arguments)
        except Exception as error:
            raise MPIError(f"Pool: a worker can't unpickle the task: {error!r}") from error
        task.function = function
        return function, args, keywords

    def _reply_with_result(self, task: WorkerTask, value: object) -> None:
        if task.cancelled or task.packed_function is None:
            value = None
        try:
            # The next task may change an array that this one returned, before it has been sent.
            packed = detached(pack(value, "the result"))
        except Exception as error:
            error.add_note(f"It is a {type(value).__qualname__}, from {name_of(task.function)}.")
            self._reply(task, RAISED, _pack_error(error))
        else:
            self._reply(task, RETURNED, packed)

    def _reply(self, task: WorkerTask, outcome: int, value: object) -> None:
        """Queue a reply. Any thread may call this."""
        self.replies.append((task.number, outcome, value, (perf_counter_ns() - task.began) // 1000))
        if not (self.wake_due or self.stopping):
            self.wake_due = True
            self.loop.call_soon_threadsafe(self.has_replies.set)

    async def _send_loop(self) -> None:
        with suppress(MPIError):  # `serve` gets the same error
            while True:
                await self.has_replies.wait()
                # Wait for queued tasks, or each short coroutine would need its own message.
                deadline = perf_counter_ns() + BATCH_TIME
                while self.queue and perf_counter_ns() < deadline:
                    await asyncio.sleep(0)
                self.has_replies.clear()
                self.wake_due = False
                if self.replies or self.reports:
                    await self.comm.send(self._take_message(), MANAGER, WORKER_TAG)

    def _take_message(self) -> WorkerMessage:
        replies = [self.replies.popleft() for _ in range(len(self.replies))]
        for reply in replies:
            del self.tasks[reply[0]]
        reports, self.reports = self.reports, []
        return WorkerMessage(replies, reports)


def _pack_error(error: BaseException) -> tuple[Packed | None, str, str]:
    frames = error.__traceback__ and error.__traceback__.tb_next  # skip the worker's frame
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    summary = traceback.format_exception_only(error)[0].strip()
    try:
        return detached(pack(error, "the exception")), summary, text
    except Exception:
        return None, summary, text
