"""The interface of `multiprocessing.pool`, on `mpi4py.futures`."""

import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Generic, Self, TypeVar

from ..futures import MPIPoolExecutor, ThreadPoolExecutor, collect, compose
from ..futures.pool import call_each, chunks

__all__ = ["ApplyResult", "AsyncResult", "MapResult", "Pool", "ThreadPool"]

T = TypeVar("T")
Callback = Callable[[Any], object] | None


class AsyncResult(Generic[T]):
    """A result to come. It is ready once its callback has run."""

    def __init__(
        self, future: Future[T], callback: Callback = None, error_callback: Callback = None
    ) -> None:
        self.future = future
        self._callback, self._error_callback = callback, error_callback
        self._ready = threading.Event()
        future.add_done_callback(self._finish)

    def get(self, timeout: float | None = None) -> T:
        """Return the result, or raise the call's exception or `TimeoutError`."""
        if not self._ready.wait(timeout):
            raise TimeoutError
        return self.future.result()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until it is ready, or for ``timeout`` seconds."""
        self._ready.wait(timeout)

    def ready(self) -> bool:
        """Whether the call has ended."""
        return self._ready.is_set()

    def successful(self) -> bool:
        """Whether the call has returned. Raises `ValueError` if it has not ended."""
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return not self.future.cancelled() and self.future.exception() is None

    def _finish(self, future: Future[T]) -> None:
        outcome: object
        try:
            callback, outcome = self._callback, future.result()
        except BaseException as error:
            callback, outcome = self._error_callback, error
        try:
            if callback is not None:
                callback(outcome)
        finally:
            self._ready.set()


class ApplyResult(AsyncResult[T]):
    """What `Pool.apply_async` returns."""


class MapResult(AsyncResult[list[T]]):
    """What `Pool.map_async` and `Pool.starmap_async` return."""


class Pool:
    """A pool of worker processes. Other keywords are those of ``MPIPoolExecutor``."""

    Executor = MPIPoolExecutor

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        **kwargs: Any,
    ) -> None:
        if processes is not None and processes < 1:
            raise ValueError("number of processes must be at least 1")
        for name in ("maxtasksperchild", "context"):
            if kwargs.pop(name, None) is not None:
                warnings.warn(f"argument {name!r} is not supported", stacklevel=2)
        self.executor = self.Executor(processes, initializer, initargs, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *args: object) -> None:
        self.close()

    def apply(
        self, func: Callable[..., T], args: Iterable[Any] = (), kwds: Mapping[str, Any] = {}
    ) -> T:
        """``func(*args, **kwds)`` on a worker."""
        return self.executor.submit(func, *args, **kwds).result()

    def apply_async(
        self,
        func: Callable[..., T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> ApplyResult[T]:
        """Start `apply`."""
        return ApplyResult(self.executor.submit(func, *args, **kwds), callback, error_callback)

    def map(
        self, func: Callable[..., T], iterable: Iterable[Any], chunksize: int | None = None
    ) -> list[T]:
        """``func(item)`` for each item, in tasks of ``chunksize`` items."""
        return self.map_async(func, iterable, chunksize).get()

    def map_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult[T]:
        """Start `map`."""
        return self.starmap_async(func, zip(iterable), chunksize, callback, error_callback)

    def imap(
        self, func: Callable[..., T], iterable: Iterable[Any], chunksize: int = 1
    ) -> Iterator[T]:
        """As `map`, but an iterator."""
        return self.istarmap(func, zip(iterable), chunksize)

    def imap_unordered(
        self, func: Callable[..., T], iterable: Iterable[Any], chunksize: int = 1
    ) -> Iterator[T]:
        """As `imap`, in the order in which the tasks end."""
        return self.istarmap_unordered(func, zip(iterable), chunksize)

    def starmap(
        self, func: Callable[..., T], iterable: Iterable[Any], chunksize: int | None = None
    ) -> list[T]:
        """``func(*item)`` for each item, in tasks of ``chunksize`` items."""
        return self.starmap_async(func, iterable, chunksize).get()

    def starmap_async(
        self,
        func: Callable[..., T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult[T]:
        """Start `starmap`. By default, there are about four tasks for each worker."""
        items = list(iterable)
        if chunksize is None:
            chunksize = max(1, -(-len(items) // (4 * max(1, self.executor.num_workers))))
        tasks = [self.executor.submit(call_each, func, each) for each in chunks(items, chunksize)]
        joined = compose(collect(tasks), lambda lists: list(itertools.chain.from_iterable(lists)))
        return MapResult(joined, callback, error_callback)

    def istarmap(
        self, func: Callable[..., T], iterable: Iterable[Any], chunksize: int = 1
    ) -> Iterator[T]:
        """As `starmap`, but an iterator."""
        return self.executor.starmap(func, iterable, chunksize=chunksize)

    def istarmap_unordered(
        self, func: Callable[..., T], iterable: Iterable[Any], chunksize: int = 1
    ) -> Iterator[T]:
        """As `istarmap`, in the order in which the tasks end."""
        return self.executor.starmap(func, iterable, chunksize=chunksize, unordered=True)

    def close(self) -> None:
        """Take no more tasks."""
        self.executor.shutdown(wait=False)

    def terminate(self) -> None:
        """Take no more tasks, and cancel those that have not started."""
        self.executor.shutdown(wait=False, cancel_futures=True)

    def join(self) -> None:
        """Wait until the workers have ended."""
        self.executor.shutdown()


class ThreadPool(Pool):
    """A pool of threads."""

    Executor = ThreadPoolExecutor
