"""The executors."""

import concurrent.futures
import contextlib
import itertools
import os
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Literal, Self, TypeVar

from .. import MPI
from . import _worker
from ._manager import Client, Manager, ProcessWorkers, Task, ThreadWorkers
from ._worker import Call

T = TypeVar("T")
_TRUE, _FALSE = ("1", "true", "yes", "on", "y"), ("0", "false", "no", "off", "n", "")


class SharedWorkers:
    """Workers that exist before the executors that use them."""

    def __init__(self, manager: Manager, are_processes: bool) -> None:
        self.manager = manager
        self.unprepared = are_processes
        """Whether they still need the first executor's options."""

    @classmethod
    def of(cls, comm: MPI.Intracomm, root: int = 0) -> Self | None:
        """Make the other ranks the root's workers. They return None once it has let them go."""
        if comm.size == 1:
            return cls(Manager(partial(ThreadWorkers, 1, MPI.COMM_SELF)), False)
        is_worker = comm.rank != root
        everyone = comm.Split(0, is_worker)
        workers = everyone.Split(0 if is_worker else MPI.UNDEFINED)
        if not is_worker:
            return cls(Manager(partial(ProcessWorkers, everyone)), True)
        _worker.serve(everyone, workers)
        everyone.Free()
        return None


shared: SharedWorkers | None = None
"""The workers of all executors, under ``python -m mpi4py.futures``."""


class MPIPoolExecutor(concurrent.futures.Executor):
    """Runs calls on worker processes, which it spawns for the first task.

    Without ``max_workers``, their number is ``MPI4PY_FUTURES_MAX_WORKERS``, or what the universe
    has beside ``COMM_WORLD``, or 1. Each worker calls ``initializer(*initargs)`` first. If that
    raises, or a worker dies, all unfinished and later tasks fail with `BrokenExecutor`.

    Keyword Args:
        python_exe: The workers' interpreter.
        python_args: Its flags, beside those of this one.
        mpi_info: The hints for ``Spawn``.
        globals: Names to set in the workers' main module.
        main: Whether the workers import the main module. Its ``__name__`` is ``__worker__`` there.
        path: Entries to add to the workers' ``sys.path``.
        wdir: The workers' directory.
        env: Variables to set in the workers.
        use_pkl5: Whether to use the serializer of `mpi4py.util.pkl5`, and not ``MPI.pickle``. The
            default is ``MPI4PY_FUTURES_USE_PKL5``. Large buffers are not copied with either.
        backoff: Ignored, since nothing polls.
    """

    Future = Future

    def __init__(
        self,
        max_workers: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        **kwargs: Any,
    ) -> None:
        if max_workers is not None and int(max_workers) <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        self._asked_workers = None if max_workers is None else int(max_workers)
        self._initializer: Call | None = initializer and (initializer, tuple(initargs), {})
        self._options = kwargs
        self._shared = shared
        self._pool: Manager | None = None
        self._client = Client()
        self._setups: list[concurrent.futures.Future[None]] = []
        self._unfinished: set[concurrent.futures.Future[Any]] = set()
        self._lock = threading.Lock()
        self._shutdown = False

    @property
    def num_workers(self) -> int:
        """The number of workers, which this starts. 0 after a shutdown or a failure."""
        with self._lock:
            if self._shutdown:
                return 0
            manager = self._start()
        manager.dispatch()
        manager.connected.wait()
        return 0 if manager.error_for(self._client) else manager.size

    _max_workers = num_workers  # Dask and others read the standard executors' attribute

    def bootup(self, wait: bool = True) -> Self:
        """Start the workers now, and ``wait`` until they are ready."""
        with self._lock:
            if self._shutdown:
                raise RuntimeError("cannot bootup after shutdown")
            manager = self._start()
        manager.dispatch()
        if wait:
            manager.connected.wait()
            concurrent.futures.wait(self._setups)
        return self

    def submit(
        self, fn: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        """Have a worker call ``fn(*args, **kwargs)``."""
        future: Future[T] = self.Future()
        with self._lock:
            if self._shutdown:
                raise RuntimeError("cannot submit after shutdown")
            manager = self._pool or self._start()
            manager.add(Task(future, (fn, args, kwargs), self._tag, self._client))
            self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        manager.dispatch()
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        unordered: bool = False,
    ) -> Iterator[T]:
        """As the built-in `map`. See `starmap`."""
        rows = zip(*iterables, strict=False)
        return self.starmap(fn, rows, timeout, chunksize, buffersize, unordered)

    def starmap(
        self,
        fn: Callable[..., T],
        iterable: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        unordered: bool = False,
    ) -> Iterator[T]:
        """As `itertools.starmap`, in tasks of ``chunksize`` calls.

        At most ``buffersize`` tasks are submitted and not yet yielded. With ``unordered``, results
        come as their tasks end. `TimeoutError` is raised ``timeout`` seconds after this call.
        Closing the iterator cancels the tasks that have not started.
        """
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        deadline = None if timeout is None else time.monotonic() + timeout
        if chunksize == 1:
            tasks = (self.submit(fn, *args) for args in iterable)
            return _results(tasks, buffersize, deadline, unordered)
        batches = (self.submit(call_each, fn, each) for each in chunks(iterable, chunksize))
        return (
            item for batch in _results(batches, buffersize, deadline, unordered) for item in batch
        )

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and let the workers go once the others have ended."""
        with self._lock:
            self._shutdown = True
        if cancel_futures:
            for future in self._unfinished.copy():
                future.cancel()
        if self._pool is None:
            return
        if self._shared is not None:
            if wait:
                concurrent.futures.wait([*self._setups, *self._unfinished.copy()])
        elif wait:
            self._pool.join()
        else:
            self._pool.close()

    def _start(self) -> Manager:
        """The manager, with the workers' setup in its queue. Call it with the lock."""
        if self._pool is not None:
            return self._pool
        if _worker.importing_main and not isinstance(self, ThreadPoolExecutor):
            raise RuntimeError(
                "a worker imports the main module, which starts an executor, and so on without "
                'end; put that code under `if __name__ == "__main__":`'
            )
        self._tag = _worker.PKL5_PICKLE if _uses_pkl5(self._options) else _worker.MPI_PICKLE
        manager, preparation = self._connect()
        if self._shared is None:
            weakref.finalize(self, manager.close)
        self._pool = manager
        for call, tag in ((preparation, _worker.STANDARD_PICKLE), (self._initializer, self._tag)):
            if call is not None:
                setup: Future[None] = Future()
                with contextlib.suppress(BrokenExecutor):  # the first task reports it
                    manager.add(Task(setup, call, tag, self._client, is_setup=True))
                    self._setups.append(setup)
        return manager

    def _connect(self) -> tuple[Manager, Call | None]:
        """The manager, and the call that applies the options to its workers."""
        if self._shared is None:
            preparation = _preparation(self._options)
            return Manager(_spawner(self._worker_count(), self._options)), preparation
        unprepared, self._shared.unprepared = self._shared.unprepared, False
        return self._shared.manager, _preparation(self._options) if unprepared else None

    def _worker_count(self) -> int:
        if count := self._asked_workers or os.environ.get("MPI4PY_FUTURES_MAX_WORKERS"):
            return int(count)
        world = MPI.COMM_WORLD
        universe = os.environ.get("MPIEXEC_UNIVERSE_SIZE") or world.Get_attr(MPI.UNIVERSE_SIZE)
        return max(1, int(universe or 0) - world.size)


class ProcessPoolExecutor(MPIPoolExecutor):
    """An `MPIPoolExecutor` that always spawns workers of its own."""

    def _connect(self) -> tuple[Manager, Call | None]:
        self._shared = None
        return super()._connect()


class ThreadPoolExecutor(MPIPoolExecutor):
    """An `MPIPoolExecutor` whose workers are threads."""

    def _connect(self) -> tuple[Manager, Call | None]:
        self._shared = None
        return Manager(partial(ThreadWorkers, self._worker_count())), None


class MPICommExecutor:
    """A context that gives ``root`` an `MPIPoolExecutor`, whose workers are the other ranks.

    Entering it is collective. The workers enter it, and get None, once the root has left it. If
    there is no other rank, a thread is the worker.
    """

    def __init__(self, comm: MPI.Intracomm | None = None, root: int = 0, **kwargs: Any) -> None:
        self._comm = MPI.COMM_WORLD if comm is None else comm
        if self._comm.Is_inter():
            raise ValueError("expecting an intracommunicator")
        if not 0 <= root < self._comm.size:
            raise ValueError("expecting root in range(comm.size)")
        self._root, self._options = root, kwargs
        self._executor: MPIPoolExecutor | None = None

    def __enter__(self) -> MPIPoolExecutor | None:
        if self._executor is not None:
            raise RuntimeError("this MPICommExecutor has been entered already")
        if shared is not None:  # the other ranks are workers already
            self._executor = MPIPoolExecutor(**self._options)
            return self._executor
        executor = MPIPoolExecutor(**self._options)
        executor._options["main"] = False  # the workers are running it
        executor._shared = SharedWorkers.of(self._comm, self._root)
        self._executor = None if executor._shared is None else executor
        return self._executor

    def __exit__(self, *args: object) -> Literal[False]:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown()
            if executor._shared is not None and executor._shared is not shared:
                executor._shared.manager.join()
        return False


def _uses_pkl5(options: dict[str, Any]) -> bool:
    if options.get("use_pkl5") is not None:
        return bool(options["use_pkl5"])
    text = os.environ.get("MPI4PY_FUTURES_USE_PKL5", "")
    if text.lower() not in _TRUE + _FALSE:
        message = f"environment variable MPI4PY_FUTURES_USE_PKL5: unexpected value {text!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return text.lower() in _TRUE


def _preparation(options: dict[str, Any]) -> Call:
    path = [*map(os.fspath, options.get("path") or ()), *map(os.path.abspath, sys.path)]
    main = _worker.describe_main() if options.get("main", True) else None
    env, names = (dict(options.get(name) or ()) for name in ("env", "globals"))
    return _worker.prepare, (path, options.get("wdir"), env, main, names), {}


def _spawner(count: int, options: dict[str, Any]) -> Callable[[], ProcessWorkers]:
    python = os.fspath(options.get("python_exe") or sys.executable)
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    words = [*flags, *(options.get("python_args") or ())]
    if words:
        words += ["-m", "aiompi.blocking"]  # a flag may make Python ignore PYTHONPATH
    words += ["-m", f"{__package__}.server"]
    hints = dict(options.get("mpi_info") or ())

    def spawn() -> ProcessWorkers:
        info = MPI.Info.Create(hints)
        try:
            return ProcessWorkers(MPI.COMM_SELF.Spawn(python, words, count, info))
        finally:
            info.Free()

    return spawn


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of ``size`` items. The last may be shorter."""
    if size < 1:
        raise ValueError("chunksize must be >= 1.")
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])


def call_each(function: Callable[..., T], rows: list[Any]) -> list[T]:
    """The task for one chunk."""
    return [function(*args) for args in rows]


def _results(
    tasks: Iterator[Future[T]], window: int | None, deadline: float | None, unordered: bool
) -> Iterator[T]:
    """Submit the first ``window`` tasks now, and one more for each result that is taken."""
    pending: set[Future[T]] = set()
    ready: SimpleQueue[Future[T]] = SimpleQueue()

    def submit(count: int | None) -> None:
        for future in itertools.islice(tasks, count):
            pending.add(future)
            if unordered:
                future.add_done_callback(ready.put)
            else:
                ready.put(future)

    def time_left() -> float | None:
        return None if deadline is None else max(0.0, deadline - time.monotonic())

    def take() -> T:
        try:
            future = ready.get(timeout=time_left())
        except Empty:
            raise TimeoutError from None
        result = future.result(time_left())
        pending.remove(future)
        if window is not None:
            submit(1)
        return result

    def generate() -> Iterator[T]:
        try:
            while pending:
                yield take()
        finally:
            for future in pending:
                future.cancel()

    submit(window)
    return generate()
