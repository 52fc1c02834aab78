"""A worker's side of a pool. It may serve several managers, which share its slots.

Tasks join one queue, from which ``concurrency`` slots take them. A slot runs a coroutine function
in an asyncio task. It gives a plain function to its thread, which then keeps taking tasks until the
queue is empty, so a batch costs one thread switch. Whoever takes a task out of the queue must
answer it. The threads and the loop share only queues, whose single operations are atomic.
"""

import asyncio
import contextvars
import sys
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter_ns
from types import CoroutineType
from typing import Any, TypeVar

from aiompi.comm.base import current_rank, simulated_rank
from aiompi.core.scopes import Scope, current_scope
from aiompi.errors import MPIError
from aiompi.leaf import lock
from aiompi.pool.exceptions import pack_error
from aiompi.pool.functions import is_async, name_of
from aiompi.pool.payloads import Packed, arrays_of, detached, pack, unpack
from aiompi.pool.protocol import (
    ABORTED,
    ASYNC,
    CALL,
    CANCEL,
    CANCELLED,
    CLOSE,
    CREDIT,
    DRAINING,
    IN_MAP,
    INITIALIZER,
    MISSED,
    NOT_RUN,
    RAISED,
    REPORT,
    RESENT,
    RETURNED,
    STREAM,
    STREAM_WINDOW,
    SUCCEEDED,
    YIELDED,
    Channel,
    Entry,
    pack_report,
    units_of,
    unpack_report,
)
from aiompi.pool.recovery import CallReport, catch_up, take_report

T = TypeVar("T")

BATCH_TIME = 2_000_000
"""Nanoseconds for which a slot may run quick coroutines without letting the event loop run."""
REPLY_DELAY = 0.001
"""Seconds for which a reply may wait for those of the tasks that were sent ahead."""
THREAD_WAIT = 200e-6
"""Seconds for which an otherwise idle loop blocks for a plain function. That is much quicker than
being woken, since the two threads don't compete for the GIL."""
NONE = pack(None, "")
END_TIMEOUT = 3.0
"""Seconds for which a worker waits for cancelled coroutines, or for a manager's DRAINING."""


class Slot(Executor):
    """The right to run one task, with a daemon thread that starts on first use.

    The threads of `ThreadPoolExecutor` are not daemons, so a cancelled function that never returns
    would keep the process from exiting.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def call(self, function: Callable[[], object]) -> None:
        """Have the thread call ``function``, which must not raise."""
        self._calls.put(function)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="aiompi.Pool", daemon=True)
            self._thread.start()

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        self.call(lambda: future.set_result(function(*args, **keywords)))
        return future

    def stop(self) -> None:
        """Let the thread end after its current call, without waiting for that."""
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
            del call


class RemoteManager:
    """A worker's state for one of its managers."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.tasks: dict[int, WorkerTask] = {}
        """Those that have not been answered."""
        self.scopes: dict[int, Scope] = {}
        """By number, the scope of each `run_all` that has not ended on all workers."""
        self.may_call = True
        """False once the manager has said that no more calls follow."""


class WorkerTask:
    """A task that the worker has received and not yet answered."""

    __slots__ = (
        *("arguments", "arrays", "began", "cancelled", "context", "credit", "function", "is_async"),
        *("manager", "mode", "number", "on_credit", "running", "scope", "sent", "spec"),
        *("start_timeout", "value"),
    )

    def __init__(self, manager: RemoteManager, entry: Entry) -> None:
        _, self.number, self.spec, self.arguments, self.mode, self.start_timeout, _ = entry
        self.manager = manager
        self.is_async = bool(self.mode & ASYNC)
        """Whether its next step needs the event loop."""
        self.scope: Scope | None = None
        self.function: Any = None
        self.arrays: Sequence[Any] = ()
        self.context: contextvars.Context
        self.began = 0
        self.cancelled = False
        self.value: Any = None
        """What is left to run: a coroutine, or the iterator of a stream."""
        self.running: asyncio.Task[Any] | None = None
        self.sent = 0
        self.credit = STREAM_WINDOW
        """A stream pauses when ``sent`` reaches it. Each of the two is changed by one thread."""
        self.on_credit: Callable[[], object] | None = None
        """Resumes a paused stream."""


class Worker:
    """Runs what managers send. With ``functions``, it runs nothing else."""

    def __init__(
        self,
        concurrency: int,
        initializer: Callable[[], object] | None = None,
        functions: Mapping[str, Callable[..., Any]] | None = None,
    ) -> None:
        self.initializer = initializer or (lambda: None)
        self.functions = functions
        self.async_names = {name for name, each in (functions or {}).items() if is_async(each)}
        self.loop = asyncio.get_running_loop()
        self.simulated = simulated_rank.get() is not None
        self.own_context = contextvars.copy_context()
        self.own_context.run(current_scope.set, None)
        self.context = self.own_context.copy()
        """Each task runs in a copy of it. After the initializer, it is the initializer's."""
        self.concurrency = concurrency
        self.slots = [Slot() for _ in range(concurrency)]
        self.idle = list(self.slots)
        self.managers: set[RemoteManager] = set()
        self.queue: deque[WorkerTask] = deque()
        self.coroutines: set[asyncio.Task[None]] = set()
        self.replies: deque[tuple[RemoteManager, Entry]] = deque()
        self.from_threads: SimpleQueue[tuple[Slot, WorkerTask | None]] = SimpleQueue()
        """Each slot whose thread has stopped working, and the task that it has left unfinished."""
        self.collect_due = self.delay_due = False
        self.last_function: tuple[Packed | None, Any] = None, None
        self.draining = False
        self.changed = asyncio.Event()

    async def initialize(self) -> None:
        """Run the initializer without a manager, and raise what it raises."""
        context, value = self.context.copy(), None
        if not is_async(self.initializer):
            ended: Future[object] = Future()
            self.idle[-1].call(partial(context.run, _settle, ended, self.initializer))
            value = await asyncio.wrap_future(ended)
        else:
            value = self.initializer()
        if isinstance(value, CoroutineType):
            await self.loop.create_task(value, context=context)
        self.context = context

    async def serve(self, channel: Channel) -> None:
        """Run a manager's tasks until it says to stop. However this ends, the manager is told."""
        manager = RemoteManager(channel)
        self.managers.add(manager)
        if self.draining:
            channel.post((DRAINING,))
        pings = None
        if not self.simulated:
            pings = self.loop.create_task(channel.answer_pings(), name="aiompi.Pool answers pings")
        try:
            while (tasks := self._accept(manager, await channel.receive())) is not None:
                self._start_tasks()
                if self.queue:
                    self._limit_wait(tasks)
                del tasks
                # A receive polls for a while, which would delay the coroutines that are to start.
                if self.coroutines and not (len(manager.tasks) > 1 and channel.has_message()):
                    await asyncio.sleep(0)
        finally:
            self.managers.remove(manager)
            self.changed.set()
            for task in list(manager.tasks.values()):
                self._cancel(task)
            self._send_replies()
            with lock.held:
                for scope in manager.scopes.values():
                    scope.end()
            try:
                if running := {task.running for task in manager.tasks.values() if task.running}:
                    await asyncio.wait(running, timeout=END_TIMEOUT)
            finally:
                if pings is not None:
                    pings.cancel()
                await channel.close()
            if pings is not None:
                await asyncio.wait([pings])

    async def drain(self) -> None:
        """Return the queued tasks, begin no others, and wait until the rest have been answered."""
        self.draining = True
        for manager in self.managers:
            manager.channel.post((DRAINING,))
        self._return(list(self.queue))
        await self._until(lambda: all(t.cancelled for e in self.managers for t in e.tasks.values()))
        # A call that is on its way would count as lost, although it has not run.
        with suppress(TimeoutError):
            async with asyncio.timeout(END_TIMEOUT):
                await self._until(lambda: not any(manager.may_call for manager in self.managers))
        for manager in list(self.managers):
            await manager.channel.flushed()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.changed.clear()
            await self.changed.wait()

    async def stop(self) -> None:
        """After every `serve` has ended: wait for the cancelled coroutines, but not for threads."""
        try:
            while self.coroutines:
                await asyncio.wait(self.coroutines)
        finally:
            for slot in self.slots:
                slot.stop()

    # What a manager sends

    def _accept(self, manager: RemoteManager, entries: list[Entry]) -> list[WorkerTask] | None:
        """Return the new tasks, or None after the last message."""
        tasks, cancelled = [], []
        for entry in entries:
            kind = entry[0]
            if kind == CALL:
                tasks.append(self._new_task(manager, entry))
            elif kind == CANCEL:
                if task := manager.tasks.get(entry[1]):
                    task.cancelled = True
                    cancelled.append(task)
            elif kind == CREDIT:
                if task := manager.tasks.get(entry[1]):
                    task.credit += entry[2]
                    self._resume(task)
            elif kind == DRAINING:
                manager.may_call = False
            elif kind != CLOSE:
                with lock.held:
                    self._end_run(manager, *entry)
        is_last = entries[-1][0] == CLOSE
        for task in tasks:
            if self.draining or is_last:
                self.replies.append((manager, (NOT_RUN, task.number)))
            elif task.mode & RESENT:
                self.queue.appendleft(task)
            else:
                self.queue.append(task)
        for task in cancelled:
            self._cancel(task)
        if cancelled or self.draining:
            self._send_replies()
        return None if is_last else tasks

    def _new_task(self, manager: RemoteManager, entry: Entry) -> WorkerTask:
        task = WorkerTask(manager, entry)
        if manager.tasks.setdefault(task.number, task) is not task:
            raise MPIError(f"Pool: the manager sent call {task.number} twice")
        if self.functions is not None:
            task.is_async = task.spec in self.async_names
        elif task.mode & INITIALIZER and not task.spec:
            task.is_async = is_async(self.initializer)
        if (run := entry[-1]) and (owner := current_rank()) is not None:
            report = partial(self._report, manager)
            task.scope = manager.scopes[run] = Scope(owner.peer_table, run, "a run_all", report)
        return task

    def _report(self, manager: RemoteManager, scope: Scope) -> None:
        """Send the collective calls that were made in ``scope``. Any thread may call this."""
        self.replies.append((manager, (REPORT, pack_report(take_report(scope)))))
        self._wake_loop()

    def _end_run(self, manager: RemoteManager, kind: int, value: Any) -> None:
        if kind == MISSED:
            if (owner := current_rank()) is not None:
                catch_up(owner, unpack_report(value))
        elif (scope := manager.scopes.pop(value, None)) is None:
            if kind == ABORTED:
                manager.channel.post((REPORT, pack_report(CallReport(value, is_last=True))))
        elif kind == SUCCEEDED:
            scope.end()
        else:
            scope.abort()
            self._report(manager, scope)

    def _cancel(self, task: WorkerTask) -> None:
        task.cancelled = True
        if task.running is not None:
            task.running.cancel()
        elif task.began:
            self._resume(task)
        else:
            self._take_back(task)

    def _resume(self, task: WorkerTask) -> None:
        resume, task.on_credit = task.on_credit, None
        if resume is not None:
            resume()

    def _limit_wait(self, tasks: list[WorkerTask]) -> None:
        """Return each task that does not begin in time, so that another worker can run it."""
        waiting: dict[float, list[WorkerTask]] = {}
        for task in tasks:
            if task.start_timeout and not task.began:
                waiting.setdefault(task.start_timeout, []).append(task)
        for start_timeout, group in waiting.items():
            self.loop.call_later(start_timeout, self._return, group)

    def _return(self, tasks: list[WorkerTask]) -> None:
        for task in tasks:
            if not task.began:
                self._take_back(task)
        self._send_replies()

    def _take_back(self, task: WorkerTask) -> None:
        with suppress(ValueError):  # a thread has just taken it
            self.queue.remove(task)
            task.arguments = None
            self.replies.append((task.manager, (NOT_RUN, task.number)))

    # Slots

    def _start_tasks(self) -> None:
        while self.idle and self.queue and (task := self._next_task()):
            is_alone = len(self.idle) == self.concurrency
            slot = self.idle.pop()
            if task.is_async or self.simulated or self.collect_due or not is_alone:
                self._run(slot, task)
                continue
            self.collect_due = True  # so that the thread does not wake the loop
            self._run(slot, task)
            with suppress(Empty):
                if not (self.queue and self.idle):
                    self._on_thread_done(*self.from_threads.get(timeout=THREAD_WAIT))
            self._take_from_threads()

    def _next_task(self) -> WorkerTask | None:
        """Take a task out of the queue. Any thread may call this."""
        while self.queue:
            try:
                task = self.queue.popleft()
            except IndexError:
                break
            task.began = perf_counter_ns()
            if not task.cancelled:
                task.context = self.context.copy()
                if task.scope is not None:
                    task.context.run(current_scope.set, task.scope)
                return task
            self.replies.append((task.manager, (NOT_RUN, task.number)))
            self._wake_loop()
        return None

    def _run(self, slot: Slot, task: WorkerTask) -> None:
        """Run the next step of ``task``."""
        if task.is_async:
            body = self._run_on_loop(slot, task)
            self.coroutines.add(
                self.loop.create_task(body, name="Pool: task", context=task.context)
            )
        elif self.simulated:  # its loop must know of each call in a thread
            self.loop.run_in_executor(slot, self._run_in_thread, slot, task)
        else:
            slot.call(partial(self._run_in_thread, slot, task))

    def _on_thread_done(self, slot: Slot, task: WorkerTask | None) -> None:
        if task is None:
            self.idle.append(slot)
        elif task.is_async or task.cancelled or task.sent < task.credit:
            self._run(slot, task)
        else:
            task.on_credit = partial(self._run, slot, task)

    def _wake_loop(self) -> None:
        """Have the loop call `_collect`. Any thread may call this."""
        if not self.collect_due:
            self.collect_due = True
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._collect, context=self.own_context)

    def _collect(self) -> None:
        self._take_from_threads()
        self._start_tasks()

    def _take_from_threads(self) -> None:
        self.collect_due = False
        while not self.from_threads.empty():
            self._on_thread_done(*self.from_threads.get())
        self._send_replies()

    def _send_replies(self) -> None:
        channels = set()
        for _ in range(len(self.replies)):
            manager, entry = self.replies.popleft()
            if entry[0] not in (YIELDED, REPORT):
                del manager.tasks[entry[1]]
            manager.channel.outgoing.append(entry)
            channels.add(manager.channel)
        for channel in channels:
            channel.flush()
        if self.draining:
            self.changed.set()

    # Plain functions and generators

    def _run_in_thread(self, slot: Slot, task: WorkerTask | None) -> None:
        """Run tasks until none is left, or one needs the event loop or has to pause."""
        while task is not None and not task.is_async and task.context.run(self._step, task):
            task = self._next_task()
            if task is not None:
                self._wake_loop()
        self.from_threads.put((slot, task))
        self._wake_loop()

    def _step(self, task: WorkerTask) -> bool:
        """Return whether ``task`` has been answered."""
        try:
            if task.value is None:
                task.began = perf_counter_ns()
                value = self._call(task)
                if isinstance(value, CoroutineType):
                    task.value, task.is_async = value, True
                    return False
                packed = self._take_value(task, value)
                del value  # or `detached` would have to copy it
                if packed is not None:
                    self._reply_with_result(task, packed)
                    return True
            if task.is_async or not self._iterate(task):
                return False
            self._reply_with_result(task, NONE)
        except BaseException as error:
            self._reply_with_error(task, error)
        return True

    def _iterate(self, task: WorkerTask) -> bool:
        """Send the items of a plain iterator. Return True at its end, and False to pause."""
        paused = False
        try:
            while not task.cancelled and not (paused := task.sent >= task.credit):
                self._send_item(task, self._pack(task, next(task.value)))
                self._wake_loop()
        except StopIteration:
            pass
        finally:
            if not paused and hasattr(task.value, "close"):
                task.value.close()
        return not paused

    # Coroutines and async generators

    async def _run_on_loop(self, slot: Slot, first: WorkerTask) -> None:
        """Run ``first`` and, briefly, the next tasks of the same map."""
        running: Any = asyncio.current_task()
        deadline, context = perf_counter_ns() + BATCH_TIME, first.context
        values = [*context.values()]  # kept, so that no other object takes one of their ids
        variables = [*map(id, values)]
        task: WorkerTask | None = first
        while task is not None and await self._step_on_loop(task, running):
            task = self._next_task()
            is_similar = task and task.mode & first.mode & IN_MAP and task.spec is first.spec
            if not (task and is_similar and task.is_async and task.value is None):
                break
            # The next task must not see the cancellation or the variables of this one.
            changed = running.cancelling() or [*map(id, context.values())] != variables
            if changed or perf_counter_ns() > deadline:
                break
        self.coroutines.remove(running)
        if task is None:
            self.idle.append(slot)
            self._send_soon(0)
        else:
            self._run(slot, task)
            self._send_soon(1)

    async def _step_on_loop(self, task: WorkerTask, running: "asyncio.Task[None]") -> bool:
        """Return whether ``task`` has been answered. If not, it needs a thread."""
        task.running = running
        try:
            value, task.value = task.value, None
            if task.cancelled:
                if isinstance(value, CoroutineType):
                    value.close()
                raise asyncio.CancelledError
            if value is None:
                value = self._call(task)
            if isinstance(value, CoroutineType):
                value = await value
            packed = self._take_value(task, value)
            del value  # or `detached` would have to copy it
            if packed is None and not task.is_async:
                return False
            if packed is None:
                await self._iterate_on_loop(task)
            self._reply_with_result(task, packed or NONE)
        except BaseException as error:
            self._reply_with_error(task, error)
        finally:
            task.running = None
        if self.queue and task.mode & IN_MAP and not self.delay_due:
            self._send_soon(1)  # the next task of the batch may take long
        return True

    async def _iterate_on_loop(self, task: WorkerTask) -> None:
        items, deadline = task.value, perf_counter_ns() + BATCH_TIME
        try:
            async for item in items:
                self._send_item(task, self._pack(task, item))
                self._send_soon(1)
                while task.sent >= task.credit and not task.cancelled:
                    credited = asyncio.Event()
                    task.on_credit = credited.set
                    await credited.wait()
                if perf_counter_ns() > deadline:
                    await asyncio.sleep(0)
                    deadline = perf_counter_ns() + BATCH_TIME
                if task.cancelled:
                    break
        finally:
            if hasattr(items, "aclose"):
                await items.aclose()

    def _send_soon(self, own_slots: int) -> None:
        """Send the replies now, unless others are about to join them."""
        if len(self.idle) + own_slots == self.concurrency and not self.queue:
            self._send_replies()
        elif not self.queue or not own_slots:
            if not self.collect_due:
                self.collect_due = True
                self.loop.call_soon(self._collect, context=self.own_context)
        elif not self.delay_due:
            self.delay_due = True
            self.loop.call_later(REPLY_DELAY, self._on_delay_end)

    def _on_delay_end(self) -> None:
        self.delay_due = False
        self._send_replies()

    # One call

    def _call(self, task: WorkerTask) -> Any:
        allow_pickle = task.manager.channel.codec.allow_pickle
        packed, task.arguments = task.arguments, None
        try:
            task.function = self._load(task, allow_pickle)
            args, keywords = unpack(packed, allow_pickle)
        except Exception as error:
            raise MPIError(f"Pool: a worker can't unpickle the task: {error!r}") from error
        if type(packed) is list:
            task.arrays = arrays_of(packed)
            packed.clear()  # the message may still refer to it, and then its arrays seem shared
        return task.function(*args, **keywords)

    def _load(self, task: WorkerTask, allow_pickle: bool) -> Any:
        spec = task.spec
        if self.functions is not None:
            return self.functions[spec]
        if not spec:
            return self.initializer
        packed, function = self.last_function
        if spec is packed:  # the tasks of a map in one batch share it
            return function
        if type(spec) is str:
            module, _, name = spec.partition(":")
            __import__(module)
            function = getattr(sys.modules[module], name)
        else:
            function = unpack(spec, allow_pickle)
        self.last_function = spec, function
        return function

    def _take_value(self, task: WorkerTask, value: Any) -> Packed | None:
        """The packed result; or None if ``value`` has yet to be iterated."""
        if task.mode & STREAM:
            task.is_async = isinstance(value, AsyncIterable)
            task.value = aiter(value) if task.is_async else iter(value)
        elif task.mode & INITIALIZER:
            self.context = contextvars.copy_context()
            self.context.run(current_scope.set, None)
            return NONE
        else:
            return self._pack(task, None if task.cancelled else value)
        return None

    def _pack(self, task: WorkerTask, value: object) -> Packed:
        try:
            return pack(value, "the result", task.manager.channel.codec.allow_pickle)
        except Exception as error:
            error.add_note(f"It is a {type(value).__qualname__}, from {name_of(task.function)}.")
            raise

    def _send_item(self, task: WorkerTask, packed: Packed) -> None:
        task.sent += units_of(packed)
        self.replies.append((task.manager, (YIELDED, task.number, detached(packed))))

    def _reply_with_result(self, task: WorkerTask, packed: Packed) -> None:
        # The next task may change an array that this one returned, before it has been sent.
        value = packed if type(packed) is bytes else detached(packed, task.arrays)
        self._reply(task, (RETURNED, task.number, value, (perf_counter_ns() - task.began) // 1000))

    def _reply_with_error(self, task: WorkerTask, error: BaseException) -> None:
        value = (
            None if task.cancelled else pack_error(error, task.manager.channel.codec.allow_pickle)
        )
        self._reply(task, (RAISED, task.number, value, (perf_counter_ns() - task.began) // 1000))

    def _reply(self, task: WorkerTask, entry: Entry) -> None:
        task.value = task.on_credit = None
        self.replies.append((task.manager, (CANCELLED, task.number) if task.cancelled else entry))


def _settle(future: Future[object], function: Callable[[], object]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
