"""`VirtualLoop`: asyncio's event loop interface over a `Scheduler`. It does no real I/O."""

import asyncio
import concurrent.futures
import contextvars
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar, TypeVarTuple

from aiompi.errors import ErrorClass, MPIError
from aiompi.testing.simulation.scheduler import (
    THREAD_NAME,
    Event,
    RunQueue,
    Scheduler,
    current_run_queue,
)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

IDLE_THREAD_TIMEOUT = 0.25
"""Real seconds for which the simulation pauses for a thread that uses no processor time."""
BUSY_THREAD_TIMEOUT = 10.0
"""The same for a thread that computes."""
MAX_THREADS = 4096
"""Large, because every rank may have a thread that waits for another rank."""


def _refuse(*args: Any, **keywords: Any) -> NoReturn:
    raise MPIError(
        "a simulation has no sockets, pipes, subprocesses or signals on its event loop; "
        "use asyncio.to_thread, or real ranks",
        ErrorClass.UNSUPPORTED_OPERATION,
    )


class VirtualTimer(asyncio.TimerHandle):
    """A timer with its event in the scheduler."""

    __slots__ = ("event",)
    event: Event


class VirtualLoop(asyncio.BaseEventLoop):
    """A callback belongs to the rank whose context it runs in."""

    def __init__(self, scheduler: Scheduler, thread_time: Callable[[], float]) -> None:
        """``thread_time`` says how many virtual seconds the next call in a thread takes."""
        self.scheduler = scheduler
        super().__init__()
        self.set_debug(False)
        self._thread_time = thread_time
        self._pool: concurrent.futures.ThreadPoolExecutor | None = None

    def enter_thread(self) -> None:
        """Become the running loop of this thread."""
        base: Any = self
        sys.set_asyncgen_hooks(base._asyncgen_firstiter_hook, base._asyncgen_finalizer_hook)
        asyncio._set_running_loop(self)

    def is_running(self) -> bool:
        return self.scheduler.driver != 0 and not self.scheduler.finished

    def close(self) -> None:
        """Close, and wait for the threads of `asyncio.to_thread`."""
        super().close()
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def time(self) -> float:
        return self.scheduler.now

    def call_soon(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.Handle:
        if context is None:
            context = contextvars.copy_context()
        handle = asyncio.Handle(callback, args, self, context)
        run_queue = context.get(current_run_queue, self.scheduler.common)
        run_queue.ready.append(handle)
        if not run_queue.queued:
            self.scheduler.queue(run_queue)
        return handle

    def call_soon_threadsafe(
        self, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.Handle:
        if self.is_closed():
            raise RuntimeError("Event loop is closed")
        if threading.get_ident() == self.scheduler.driver:
            return self.call_soon(callback, *args, context=context)
        handle = asyncio.Handle(callback, args, self, context)
        self.scheduler.call_from_thread(
            partial(self._make_ready, (self._run_queue_of(context), handle))
        )
        return handle

    def call_at(
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Any = None
    ) -> asyncio.TimerHandle:
        timer = VirtualTimer(when, callback, args, self, context)
        timer.event = self.scheduler.at(
            when, self._make_ready, (self._run_queue_of(context), timer)
        )
        return timer

    def _timer_handle_cancelled(self, timer: VirtualTimer) -> None:
        self.scheduler.drop(timer.event)

    def _run_queue_of(self, context: contextvars.Context | None) -> RunQueue:
        common = self.scheduler.common
        return (
            current_run_queue.get(common)
            if context is None
            else context.get(current_run_queue, common)
        )

    def _make_ready(self, entry: tuple[RunQueue, asyncio.Handle]) -> None:
        run_queue, handle = entry
        run_queue.ready.append(handle)
        self.scheduler.queue(run_queue)

    def create_task(self, coro: Any, **keywords: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = super().create_task(coro, **keywords)
        self._run_queue_of(keywords.get("context")).add_task(task)
        return task

    def run_in_executor(
        self, executor: Any, func: Callable[[*Ts], T], *args: *Ts
    ) -> asyncio.Future[T]:
        """Pause for the call, so that the seed decides when it ends, unless it waits for others."""
        if executor is None:
            if self._pool is None:
                self._pool = concurrent.futures.ThreadPoolExecutor(MAX_THREADS, THREAD_NAME)
            executor = self._pool
        scheduler, event = self.scheduler, threading.Event()
        scheduler.on_call = event.set  # a thread that calls the loop may wait for the answer
        call = executor.submit(func, *args)
        call.add_done_callback(lambda _: event.set())
        _wait_while_computing(event)
        if not call.done():
            scheduler.free_threads += 1
            future = asyncio.wrap_future(call, loop=self)
            call.add_done_callback(lambda _: scheduler.call_from_thread(self._on_thread_end))
            return future
        future = self.create_future()
        self.call_later(self._thread_time(), _copy_outcome, call, future)
        return future

    def _on_thread_end(self) -> None:
        self.scheduler.free_threads -= 1

    add_reader = add_writer = add_signal_handler = _refuse  # type: ignore[assignment]
    create_connection = create_server = create_datagram_endpoint = _refuse
    create_unix_connection = create_unix_server = connect_accepted_socket = _refuse
    connect_read_pipe = connect_write_pipe = subprocess_exec = subprocess_shell = _refuse
    sock_accept = sock_connect = sock_recv = sock_recv_into = sock_sendall = _refuse


def _wait_while_computing(event: threading.Event) -> None:
    deadline = time.monotonic() + BUSY_THREAD_TIMEOUT
    while time.monotonic() < deadline:
        used = time.process_time()
        if event.wait(IDLE_THREAD_TIMEOUT) or time.process_time() - used < IDLE_THREAD_TIMEOUT / 10:
            return


def _copy_outcome(call: concurrent.futures.Future[Any], future: asyncio.Future[Any]) -> None:
    if future.cancelled():
        return
    if call.cancelled():
        future.cancel()
    elif (error := call.exception()) is None:
        future.set_result(call.result())
    elif isinstance(error, StopIteration):  # which no future can hold
        future.set_exception(RuntimeError(f"the call in a thread raised {error!r}"))
    else:
        future.set_exception(error)
