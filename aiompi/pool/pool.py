"""`Pool`: its arguments, how it begins and ends, and the calls that make tasks."""

import asyncio
import sys
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, ParamSpec, Self, TypeVar, overload

import aiompi as MPI
from aiompi._util.arguments import at_least
from aiompi.errors import (
    ArgumentTypeError,
    MPIError,
    PeerLeftError,
    ProcFailedError,
)
from aiompi.pool.manager import Manager
from aiompi.pool.mapping import Mapping, Source, bar_maker, warn_if_unused, zipped
from aiompi.pool.packing import pack
from aiompi.pool.protocol import Packed, Terms
from aiompi.pool.tasks import Function, Pace, Task, is_async, name_of
from aiompi.pool.worker import MANAGER, Worker

P = ParamSpec("P")
T = TypeVar("T")

TAG = "aiompi.Pool"
KNOWN_PACES = 1024
HURRIED_STOP = 2.0
"""Seconds that a pool which ends with an exception waits for its workers to stop."""


class Pool:
    """Runs functions on the other ranks of ``comm``, or locally if there is only one.

    Entering it is collective. Rank 0 gets the pool; the others get `None`, and serve until the
    block ends on rank 0. A worker runs ``initializer()`` first, and then up to ``concurrency``
    tasks at a time: a plain function in a thread, and a coroutine function on its loop. A task
    whose worker dies is tried on another, ``retries`` times.

    The end of the block waits for the tasks that are left, unless an exception ends it.
    """

    def __init__(
        self,
        comm: "MPI.Intracomm",
        initializer: Callable[[], object] | None = None,
        concurrency: int = 1,
        retries: int = 0,
    ) -> None:
        if not isinstance(comm, MPI.Intracomm):
            raise ArgumentTypeError(
                f"Pool: comm is {comm!r}; give an intracommunicator, or use `await Pool.spawn(n)`"
            )
        if initializer is not None:
            _check_callable(initializer, "initializer")
        self._given = comm
        self._initializer = initializer
        self._concurrency = at_least(1, concurrency, "Pool: concurrency")
        self._retries = at_least(0, retries, "Pool: retries")
        self._comm: MPI.Comm
        self._manager: Manager | None = None
        self._serving: asyncio.Task[None] | None = None
        self._paces: dict[object, Pace] = {}
        self._spawned = self._entered = self._closed = False

    @classmethod
    async def spawn(
        cls,
        n: int,
        initializer: Callable[[], object] | None = None,
        concurrency: int = 1,
        retries: int = 0,
    ) -> Self:
        """Start ``n`` workers on this host, as a job of their own, and return their pool.

        It joins this process's job, if need be, and is not collective. The workers last until
        `close`, or until this process leaves or dies. Cancelling this ends them.
        """
        pool = cls(MPI.COMM_SELF, initializer, concurrency, retries)
        n = at_least(1, n, "Pool: n")
        pool._spawned = pool._entered = True
        first = None if initializer is None else pool._prepare(initializer)
        await MPI.join()
        await pool._gather_terms()
        words = ["-m", "aiompi.pool.spawned", str(pool._concurrency), *map(str, sys.path)]
        info = MPI.Info.Create({"on_failure": "continue"})
        pool._comm = await MPI.COMM_SELF.Spawn(sys.executable, words, n, info)
        await pool._manage(dict.fromkeys(range(n), pool._concurrency), first)
        return pool

    async def __aenter__(self) -> Self | None:
        if self._spawned and not self._closed:
            return self
        if self._entered:
            raise MPIError("Pool: a pool can be entered only once; make a new one")
        self._entered = True
        terms = await self._gather_terms()
        comm = self._comm = await self._given.Dup(tag=TAG)
        if comm.rank != MANAGER or comm.size == 1:
            worker = Worker(comm, self._concurrency, self._initializer)
            self._serving = asyncio.create_task(worker.serve(), name="aiompi.Pool serves rank 0")
        if comm.rank != MANAGER:
            return None
        ranks = range(1, comm.size) or [MANAGER]
        needed = any(terms[rank].has_initializer for rank in ranks)
        first = Function("the initializer", None, False, Pace()) if needed else None
        await self._manage({rank: terms[rank].concurrency for rank in ranks}, first)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._end(hurried=error is not None)

    async def close(self) -> None:
        """Wait for the tasks that are left, and stop the workers. Closing twice is harmless.

        If this is cancelled, those tasks fail, and the workers are still told to stop.
        """
        await (asyncio.sleep(0) if self._closed else self._end(hurried=False))

    @property
    def size(self) -> int:
        """How many workers there are now."""
        return 0 if self._manager is None else len(self._manager.seats)

    @overload
    async def submit(
        self, function: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **keywords: P.kwargs
    ) -> T: ...
    @overload
    async def submit(
        self, function: Callable[P, T], /, *args: P.args, **keywords: P.kwargs
    ) -> T: ...
    async def submit(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Call ``function`` on a worker, and return its result or raise its exception.

        Cancelling this drops a queued task and cancels a running coroutine. A running thread goes
        on, and its result is dropped. Large arrays in the arguments are borrowed until it returns.
        """
        manager, prepared = self._open(), self._prepare(function)
        ended = manager.loop.create_future()
        task = Task(prepared, self._pack_call(prepared, keywords, args), partial(_resolve, ended))
        manager.start(task)
        try:
            await ended
        finally:
            manager.cancel(task)
        return task.result()

    @overload
    def map(
        self,
        function: Callable[..., Coroutine[Any, Any, T]],
        /,
        *iterables: Source,
        ordered: bool = True,
        ahead: int | None = None,
        return_exceptions: bool = False,
        progress: bool | dict[str, Any] = False,
    ) -> AsyncGenerator[T, None]: ...
    @overload
    def map(
        self,
        function: Callable[..., T],
        /,
        *iterables: Source,
        ordered: bool = True,
        ahead: int | None = None,
        return_exceptions: bool = False,
        progress: bool | dict[str, Any] = False,
    ) -> AsyncGenerator[T, None]: ...
    def map(
        self,
        function: Callable[..., Any],
        /,
        *iterables: Source,
        ordered: bool = True,
        ahead: int | None = None,
        return_exceptions: bool = False,
        progress: bool | dict[str, Any] = False,
    ) -> AsyncGenerator[Any, None]:
        """Yield ``function``'s result for each item, or for each row of several iterables.

        The iterables may be async, or endless: at most ``ahead`` items have been read and not yet
        yielded. With ``ordered=False`` results come as they are ready. A task's exception is raised
        in its turn and ends the map, unless ``return_exceptions`` has it yielded. ``progress``
        shows a tqdm bar, and may be a dict of its options.

        Closing or dropping the iterator, or cancelling a wait for it, cancels the tasks ahead.
        Nothing runs before it is iterated over, so dropping it unused is a forgotten ``await``.
        """
        manager, prepared = self._open(), self._prepare(function)
        limit = None if ahead is None else at_least(1, ahead, "Pool: ahead")
        new_bar = bar_maker(progress, prepared.name, iterables)
        pack_row = partial(self._pack_call, prepared, {})
        mapping = Mapping(manager, prepared, pack_row, ordered, limit, iterables)
        results = mapping.results(zipped(iterables), return_exceptions, new_bar)
        weakref.finalize(results, warn_if_unused, weakref.ref(mapping))
        return results

    @overload
    async def run_all(
        self, function: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **keywords: P.kwargs
    ) -> list[T]: ...
    @overload
    async def run_all(
        self, function: Callable[P, T], /, *args: P.args, **keywords: P.kwargs
    ) -> list[T]: ...
    async def run_all(
        self, function: Callable[..., Any], /, *args: Any, **keywords: Any
    ) -> list[Any]:
        """Call ``function`` once on every worker, and return the results in rank order.

        The first failure is raised, and cancels the other calls, which may be waiting for that one
        in a collective. So does cancelling this. Nothing is retried. Their unreceived messages are
        dropped, and the workers' collective calls are back in step for the next `run_all`.
        """
        return await self._run_on_each(self._prepare(function), args, keywords)

    async def _run_on_each(
        self,
        function: Function,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        spare_the_lost: bool = False,
    ) -> list[Any]:
        manager, arguments = self._open(), self._pack_call(function, keywords, args)
        ended: asyncio.Queue[Task] = asyncio.Queue()
        results = {}
        async with manager.run() as number:
            self._open()
            tasks = {rank: Task(function, arguments, ended.put_nowait) for rank in manager.seats}
            try:
                for rank, task in tasks.items():
                    task.scope = number
                    manager.start(task, rank)
                for _ in tasks:
                    task = await ended.get()
                    if not (spare_the_lost and task.deaths):
                        results[task] = task.result()
            finally:
                for task in tasks.values():
                    manager.cancel(task)
        if not results:
            raise manager.nobody_left()
        return [results[task] for task in tasks.values() if task in results]

    async def _gather_terms(self) -> Any:
        terms = Terms(self._concurrency, self._initializer is not None)
        try:
            return await self._given.gather(terms, MANAGER, tag=TAG)
        except TypeError as error:
            raise ArgumentTypeError(f"Pool: tasks travel as pickles, but {error}") from error

    async def _manage(self, concurrencies: dict[int, int], initializer: Function | None) -> None:
        self._manager = Manager(self._comm, concurrencies, self._retries)
        if initializer is not None:
            try:
                await self._run_on_each(initializer, (), {}, spare_the_lost=True)
            except BaseException:
                await self._end(hurried=True)
                raise

    async def _end(self, hurried: bool) -> None:
        if self._closed or (self._manager is None and self._serving is None):
            return
        try:
            if self._manager is not None and not hurried:
                await self._manager.drain()
        except BaseException:
            hurried = True
            raise
        finally:
            if not self._closed:
                self._closed = True
                await self._stop(hurried)

    async def _stop(self, hurried: bool) -> None:
        try:
            if self._manager is not None:
                all_stopped = await self._manager.stop(HURRIED_STOP if hurried else None)
                if self._spawned and all_stopped:
                    with suppress(ProcFailedError, PeerLeftError):  # their tasks have said so
                        await self._comm.Disconnect()
            if self._serving is not None and hurried:
                await asyncio.sleep(0)  # a task that never began would not say that it is leaving
                self._serving.cancel()
                await asyncio.gather(self._serving, return_exceptions=True)
            elif self._serving is not None:
                await self._serving
        finally:
            with suppress(MPIError):  # disconnected, or the rank has left
                self._comm.Free()

    def _open(self) -> Manager:
        if self._closed:
            raise MPIError("Pool: the pool is closed")
        if self._manager is None:
            raise MPIError(
                "Pool: only rank 0 makes tasks, inside `async with aiompi.Pool(comm) as pool`"
            )
        return self._manager

    def _prepare(self, function: Callable[..., Any]) -> Function:
        _check_callable(function, "function")
        name = name_of(function)
        packed = pack(function, f"the function {name}", copy_main=self._spawned)
        if len(self._paces) == KNOWN_PACES:
            self._paces.clear()
        pace = self._paces.setdefault(hash(packed), Pace()) if isinstance(packed, bytes) else Pace()
        return Function(name, packed, is_async(function), pace)

    def _pack_call(
        self, function: Function, keywords: dict[str, Any], args: tuple[Any, ...]
    ) -> Packed:
        self._open()
        return pack((args, keywords), f"an argument of {function.name}", copy_main=self._spawned)


def _resolve(future: "asyncio.Future[None]", task: Task) -> None:
    if not future.done():
        future.set_result(None)


def _check_callable(function: object, what: str) -> None:
    if isinstance(function, Coroutine):
        function.close()
    if not callable(function):
        raise ArgumentTypeError(
            f"Pool: {what} is {function!r}; give the function itself, without calling it"
        )
