"""The master's side: gives tasks to idle workers, and completes their futures.

Whichever thread finds a task and an idle worker sends the task. The manager's own thread connects,
receives the outcomes and disconnects. Nothing polls.
"""

import atexit
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from .. import MPI
from ..util import _parts
from . import _worker
from ._worker import Call, Outcome


class Client:
    """What the manager knows of an executor."""

    error: BaseException | None = None
    """Why a worker could not be set up for it."""


class Task(NamedTuple):
    """A call that has been submitted."""

    future: Future[Any]
    call: Call
    tag: int
    client: Client
    is_setup: bool = False
    """Whether it runs on all workers, with no other task beside it."""


class ProcessWorkers:
    """The workers of ``comm``: the remote group, or else all ranks but 0."""

    def __init__(self, comm: MPI.Comm) -> None:
        self._comm = comm
        self._first = 0 if isinstance(comm, MPI.Intercomm) else 1
        self.size = comm.remote_size if isinstance(comm, MPI.Intercomm) else comm.size - 1
        self._unanswered: dict[int, _parts.Parts] = {}
        self._status = MPI.Status()

    def encode(self, task: Task) -> Any:
        """What `send` takes."""
        return _worker.dump(task.call, task.tag), task.tag

    def send(self, worker: int, encoded: Any) -> None:
        """Start to send a call."""
        parts, tag = encoded
        self._unanswered[worker] = parts  # the reply shows that these have been sent
        for request in _parts.send(self._comm.Isend, parts, worker + self._first, tag):
            request.Free()

    def receive(self) -> tuple[int, Callable[[], Outcome]]:
        """Wait for a reply. Returns its worker, and what decodes it."""
        status = self._status
        parts = _parts.receive(self._comm, MPI.ANY_SOURCE, MPI.ANY_TAG, status)
        del self._unanswered[worker := status.source - self._first]
        return worker, partial(_worker.load_outcome, parts, status.tag)

    def close(self, broken: bool) -> None:
        """Let the workers go."""
        if broken:
            self._comm.Revoke()  # a worker may be waiting to send its result
        else:
            for worker in range(self.size):
                self._comm.Send(b"stop", worker + self._first, _worker.STOP)
        if self._first:
            self._comm.Free()
        else:
            self._comm.Disconnect()


class ThreadWorkers:
    """Threads, with the methods of `ProcessWorkers`. ``comm`` is for ``get_comm_workers``."""

    def __init__(self, size: int, comm: MPI.Intracomm | None = None) -> None:
        self.size = size
        self._comm = comm
        self._calls: list[SimpleQueue[Call | None]] = [SimpleQueue() for _ in range(size)]
        self._replies: SimpleQueue[tuple[int, Outcome]] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, args=(worker,), daemon=True)
            for worker in range(size)
        ]
        for thread in self._threads:
            thread.start()

    def encode(self, task: Task) -> Any:
        return task.call

    def send(self, worker: int, encoded: Any) -> None:
        self._calls[worker].put(encoded)

    def receive(self) -> tuple[int, Callable[[], Outcome]]:
        worker, outcome = self._replies.get()
        return worker, lambda: outcome

    def close(self, broken: bool) -> None:
        for calls, thread in zip(self._calls, self._threads, strict=True):
            calls.put(None)
            thread.join()

    def _serve(self, worker: int) -> None:
        _worker.local.comm = self._comm
        while call := self._calls[worker].get():
            try:
                self._replies.put((worker, (call[0](*call[1], **call[2]), None)))
            except BaseException as error:
                self._replies.put((worker, (None, error)))
            del call


Workers = ProcessWorkers | ThreadWorkers
_SENT, _CHANGED, _CLOSE = range(3)


def broken_by(cause: BaseException, reason: str) -> BrokenExecutor:
    """A new exception, since each future's gets a traceback of its own."""
    error = BrokenExecutor(reason)
    error.__cause__ = cause
    return error


class Manager:
    """Runs tasks in the order of their submission, on the workers that ``connect`` returns."""

    def __init__(self, connect: Callable[[], Workers]) -> None:
        self.size = 0
        self.connected = threading.Event()
        """Set once ``size`` is known, or the manager has failed."""
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._queue: deque[Task] = deque()
        self._idle: list[int] = []
        self._running: dict[int, Task] = {}
        self._setups_running = 0
        self._events: SimpleQueue[int | BaseException] = SimpleQueue()
        self._thread = threading.Thread(
            target=self._run, args=(connect,), name="mpi4py.futures", daemon=True
        )
        atexit.register(self.join)
        self._thread.start()

    def error_for(self, client: Client) -> BrokenExecutor | None:
        """The exception for a task of ``client``, if none can run any more."""
        if self._error is not None:
            return broken_by(self._error, f"the workers have failed: {self._error}")
        if client.error is not None:
            return broken_by(client.error, f"a worker failed to initialize: {client.error!r}")
        return None

    def add(self, task: Task) -> None:
        """Queue a task, for `dispatch`. Raises `BrokenExecutor`."""
        with self._lock:
            if error := self.error_for(task.client):
                raise error
            self._queue.append(task)

    def dispatch(self) -> None:
        """Send tasks while there are workers for them."""
        while self._idle and (taken := self._take()):
            self._send(*taken)

    def close(self) -> None:
        """Let the workers go once all tasks have ended. A finalizer may call this."""
        self._events.put(_CLOSE)

    def join(self) -> None:
        """`close`, and wait until the workers have gone."""
        self.close()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _take(self) -> tuple[Task, list[int]] | None:
        with self._lock:
            while self._queue and self._idle and not self._setups_running:
                if self._queue[0].is_setup and self._running:
                    break
                task = self._queue.popleft()
                if not task.future.set_running_or_notify_cancel():
                    continue
                if task.is_setup:
                    workers, self._idle, self._setups_running = self._idle, [], self.size
                else:
                    workers = [self._idle.pop()]
                for worker in workers:
                    self._running[worker] = task
                return task, workers
            return None

    def _send(self, task: Task, workers: list[int]) -> None:
        try:
            if broken := self.error_for(task.client):
                raise broken
            encoded = self._workers.encode(task)
        except BaseException as error:
            for worker in workers:
                self._complete(worker, partial(tuple, (None, error)), dispatch=False)
            self._events.put(_CHANGED)
            if isinstance(error, KeyboardInterrupt):
                raise
            return
        try:
            for worker in workers:
                self._workers.send(worker, encoded)
                self._events.put(_SENT)
        except MPI.Exception as error:
            self._events.put(error)

    def _complete(self, worker: int, decode: Callable[[], Any], dispatch: bool = True) -> None:
        with self._lock:
            if (task := self._running.pop(worker, None)) is None:
                return  # `_fail` has ended it
            self._idle.append(worker)
        if dispatch:
            self.dispatch()  # first, so that the worker need not wait for the callbacks
        result, error = decode()
        if not task.is_setup:
            if error is None:
                task.future.set_result(result)
            else:
                task.future.set_exception(error)
            return
        with self._lock:
            task.client.error = task.client.error or error
            self._setups_running -= 1
            if self._setups_running:
                return
        task.future.set_result(None)
        if dispatch:
            self.dispatch()

    def _run(self, connect: Callable[[], Workers]) -> None:
        workers = None
        try:
            workers = self._workers = connect()
            with self._lock:
                self.size, self._idle = workers.size, list(reversed(range(workers.size)))
            self.connected.set()
            self._serve()
        except BaseException as error:
            self._fail(error)
        if workers is not None:
            with contextlib.suppress(MPI.Exception):  # a worker that dies now has lost no task
                workers.close(self._error is not None)
        atexit.unregister(self.join)

    def _serve(self) -> None:
        closing = False
        self.dispatch()
        while not (closing and self._is_finished()):
            event = self._events.get()
            if event == _SENT:
                self._complete(*self._workers.receive())
            elif isinstance(event, BaseException):
                raise event
            else:
                closing = closing or event == _CLOSE
                self.dispatch()

    def _is_finished(self) -> bool:
        with self._lock:
            return not (self._queue or self._running)

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._error = error
            tasks = [task for task in self._queue if task.future.set_running_or_notify_cancel()]
            futures = {task.future: task.client for task in (*self._running.values(), *tasks)}
            self._running, self._queue, self._idle = {}, deque(), []
        self.connected.set()
        for future, client in futures.items():
            future.set_exception(self.error_for(client))
