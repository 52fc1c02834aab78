"""`Pool`: its public calls, and how it starts and stops."""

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
from aiompi.pool.manager import PoolManager
from aiompi.pool.map import MapCall, Source, bar_maker, warn_if_unused, zipped
from aiompi.pool.pickling import pack
from aiompi.pool.protocol import Packed, WorkerOptions
from aiompi.pool.tasks import CostEstimate, PackedFunction, PoolTask, is_async, name_of
from aiompi.pool.worker import MANAGER, Worker

P = ParamSpec("P")
T = TypeVar("T")

TAG = "aiompi.Pool"
MOST_ESTIMATES = 1024
ABORT_TIMEOUT = 2.0
"""Seconds that a pool which ends with an exception waits for its workers to stop."""


class Pool:
    """Runs functions on the other ranks of ``comm``, or locally if there is only one rank.

    Use it as ``async with Pool(comm) as pool``. Entering the block is collective. Rank 0 gets the
    pool. The other ranks get None, and serve until the block ends on rank 0. The end of the block
    waits for the remaining tasks; if an exception ends it, they fail instead. The pool has its own
    communicator, so ``comm`` stays free for other messages.

    A plain function runs in a thread of the worker, and a coroutine function on its event loop.
    With ``concurrency=1`` the initializer and all plain functions share one thread.

    Functions, arguments and results are pickled, also with one rank. A function at the top level of
    a module or script is sent by name. Lambdas, local functions and a notebook's functions need
    ``aiompi[cloudpickle]``, and are sent with copies of the variables that they use. Arrays and
    `bytes` of 64 KiB or more are sent beside the pickle, without blocking the loop.

    A task waits on rank 0 until a worker is free. Once about twenty calls of a function have each
    taken well under a millisecond, its calls are sent ahead, in batches of about 4 ms of work. A
    worker returns the tasks that it has not begun within 50 ms. Batches depend on real time, so the
    simulator's seed does not fix a pool's schedule.

    A job survives a death only under ``--on-failure continue``. A dead worker is not replaced.
    Every task that it held uses up a try, including those sent ahead, so with ``retries=0`` no task
    runs twice. If rank 0 dies, the workers' blocks raise `ProcFailedError`.

    Args:
        comm: An intracommunicator.
        initializer: Called without arguments on each worker, before any task.
        concurrency: The number of tasks that a worker runs at once.
        retries: How many times a task goes to another worker after its worker has died.

    Raises:
        TypeError: If ``comm`` or ``initializer`` has the wrong type. On entering, if
            ``allow_pickle`` is false.
        ValueError: If ``concurrency`` is below 1, or ``retries`` is negative.
        Exception: On entering on rank 0, whatever ``initializer`` raised on a worker.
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
        self._parent = comm
        self._initializer = initializer
        self._concurrency = at_least(1, concurrency, "Pool: concurrency")
        self._retries = at_least(0, retries, "Pool: retries")
        self._comm: MPI.Comm
        self._manager: PoolManager | None = None
        self._serving: asyncio.Task[None] | None = None
        self._estimates: dict[object, CostEstimate] = {}
        self._spawned = self._entered = self._closed = False

    @classmethod
    async def spawn(
        cls,
        n: int,
        initializer: Callable[[], object] | None = None,
        concurrency: int = 1,
        retries: int = 0,
    ) -> Self:
        """Start ``n`` workers on this host, and return their pool. It needs no launcher.

        It is not collective, and calls `join` if this process has not joined yet. The workers are a
        job of their own, with the caller's ``sys.path``, and the pool survives their deaths. They
        last until `close`, the end of an ``async with pool`` block, or the end of this process.
        Interrupting a notebook's kernel does not reach them.

        The workers never import the script or notebook, so its functions and classes need
        cloudpickle. On a worker these functions share one set of globals, so a task can read what
        an earlier one stored. A global that the caller also defines starts with the caller's value,
        and takes it again only after the caller has changed it.

        Args:
            n: The number of workers.
            initializer: Called without arguments on each worker, before any task.
            concurrency: The number of tasks that a worker runs at once.
            retries: How many times a task goes to another worker after its worker has died.

        Returns:
            The pool, ready for tasks.

        Raises:
            MPIError: If an argument is invalid, or the workers cannot be started.
            Exception: Whatever ``initializer`` raised on a worker.

        If cancelled, the workers are ended.
        """
        pool = cls(MPI.COMM_SELF, initializer, concurrency, retries)
        n = at_least(1, n, "Pool: n")
        pool._spawned = pool._entered = True
        first = None if initializer is None else pool._prepare(initializer)
        await MPI.join()
        await pool._gather_options()
        argv = ["-m", "aiompi.pool.spawned", str(pool._concurrency), *map(str, sys.path)]
        info = MPI.Info.Create({"on_failure": "continue"})
        pool._comm = await MPI.COMM_SELF.Spawn(sys.executable, argv, n, info)
        await pool._manage(dict.fromkeys(range(n), pool._concurrency), first)
        return pool

    async def __aenter__(self) -> Self | None:
        if self._spawned and not self._closed:
            return self
        if self._entered:
            raise MPIError("Pool: a pool can be entered only once; make a new one")
        self._entered = True
        options = await self._gather_options()
        comm = self._comm = await self._parent.Dup(tag=TAG)
        if comm.rank != MANAGER or comm.size == 1:
            worker = Worker(comm, self._concurrency, self._initializer)
            self._serving = asyncio.create_task(worker.serve(), name="aiompi.Pool serves rank 0")
        if comm.rank != MANAGER:
            return None
        ranks = range(1, comm.size) or [MANAGER]
        needed = any(options[rank].has_initializer for rank in ranks)
        first = PackedFunction("the initializer", None, False, CostEstimate()) if needed else None
        await self._manage({rank: options[rank].concurrency for rank in ranks}, first)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._end(abort=error is not None)

    async def close(self) -> None:
        """Wait for the remaining tasks, and stop the workers. Closing twice is harmless.

        If cancelled, the remaining tasks fail, and the workers are still told to stop.
        """
        await (asyncio.sleep(0) if self._closed else self._end(abort=False))

    @property
    def size(self) -> int:
        """The number of workers that are alive."""
        return 0 if self._manager is None else len(self._manager.workers)

    @overload
    async def submit(
        self, function: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **keywords: P.kwargs
    ) -> T: ...
    @overload
    async def submit(
        self, function: Callable[P, T], /, *args: P.args, **keywords: P.kwargs
    ) -> T: ...
    async def submit(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Call ``function(*args, **keywords)`` on one worker.

        This is a coroutine, so use `asyncio.gather` or tasks to run several calls at once. A task's
        failure does not affect the pool.

        Args:
            function: A plain function or a coroutine function.
            args: Its positional arguments. Do not change a large array in them until this returns.
            keywords: Its keyword arguments, under the same rule.

        Returns:
            What ``function`` returned.

        Raises:
            Exception: What ``function`` raised, with a note that gives the rank and the traceback.
            MPIError: If the pool is closed, or something cannot be unpickled. Also in place of an
                exception that cannot be pickled, or one such as `SystemExit` or `StopIteration`. If
                the function, an argument or the result cannot be pickled, it is also a `TypeError`.
            ProcFailedError: If the worker died and no retry is left, or if no worker is left.

        If cancelled, a queued task is dropped, although one that was sent ahead may start first. A
        running coroutine is cancelled. A running plain function continues and keeps its worker
        busy, and its result is dropped; neither `close` nor the exit of the process waits for it.
        """
        manager, prepared = self._checked_manager(), self._prepare(function)
        ended = manager.loop.create_future()
        task = PoolTask(
            prepared, self._pack_call(prepared, keywords, args), partial(_resolve, ended)
        )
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
        """Call ``function`` on the workers for each item, and yield the results with ``async for``.

        Nothing runs until the iteration starts, so dropping the iterator unused counts as a
        forgotten ``await``. Large arrays from a list, tuple or array must not change until the map
        ends. Those from any other iterable are copied, so a generator may reuse one array.

        Args:
            function: A plain function or a coroutine function, with one parameter for each
                iterable.
            iterables: One or more, which may be async or endless. The shortest ends the map.
            ordered: If false, results are yielded as they become ready.
            ahead: The most items that have been read and not yet yielded. The default is 4 for each
                task that can run at once, and grows to 1,024 if items are quick and small.
            return_exceptions: If true, a task's exception is yielded. If false, it is raised in
                place of that task's result, and ends the map.
            progress: True for a tqdm bar, or a dict of tqdm's options. It needs ``aiompi[tqdm]``.

        Returns:
            An async generator of the results.

        Raises:
            Exception: While iterating, as for `submit`, or whatever an iterable raises.

        If cancelled while waiting for a result, or if the iterator is closed or dropped, all of its
        tasks are cancelled as in `submit`.
        """
        manager, prepared = self._checked_manager(), self._prepare(function)
        limit = None if ahead is None else at_least(1, ahead, "Pool: ahead")
        new_bar = bar_maker(progress, prepared.name, iterables)
        pack_row = partial(self._pack_call, prepared, {})
        call = MapCall(manager, prepared, pack_row, ordered, limit, iterables)
        results = call.results(zipped(iterables), return_exceptions, new_bar)
        weakref.finalize(results, warn_if_unused, weakref.ref(call))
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
        """Call ``function(*args, **keywords)`` once on every worker. It may use collectives.

        The first failure cancels the other calls, since they may be waiting for the failed one.
        Nothing is retried. The next `run_all` sees nothing of a failed one, on any communicator:

        - Each collective call that only some workers had made is cancelled on the others.
        - Its receives fail. So do the later receives and collective calls of its threads and tasks.
        - Its unreceived messages are dropped. Rank 0 can receive those sent to it until the next
          `run_all` begins. The messages of other tasks are kept.

        At most ``concurrency`` of these calls run at once, and the others wait in order. Those that
        run at once need different tags. Release a window's lock in a ``finally`` block.

        Args:
            function: A plain function or a coroutine function.
            args: Its positional arguments. Do not change a large array in them until this returns.
            keywords: Its keyword arguments, under the same rule.

        Returns:
            The results, in rank order.

        Raises:
            Exception: The first failure, as for `submit`.

        If cancelled, every worker's call is cancelled as in `submit`, and is cleaned up as after a
        failure.
        """
        return await self._run_on_each(self._prepare(function), args, keywords)

    async def _run_on_each(
        self,
        function: PackedFunction,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        ignore_lost: bool = False,
    ) -> list[Any]:
        manager, arguments = self._checked_manager(), self._pack_call(function, keywords, args)
        ended: asyncio.Queue[PoolTask] = asyncio.Queue()
        results = {}
        async with manager.run() as number:
            self._checked_manager()
            tasks = {
                rank: PoolTask(function, arguments, ended.put_nowait) for rank in manager.workers
            }
            try:
                for rank, task in tasks.items():
                    task.scope = number
                    manager.start(task, rank)
                for _ in tasks:
                    task = await ended.get()
                    if not (ignore_lost and task.deaths):
                        results[task] = task.result()
            finally:
                for task in tasks.values():
                    manager.cancel(task)
        if not results:
            raise manager.no_workers_error()
        return [results[task] for task in tasks.values() if task in results]

    async def _gather_options(self) -> Any:
        options = WorkerOptions(self._concurrency, self._initializer is not None)
        try:
            return await self._parent.gather(options, MANAGER, tag=TAG)
        except TypeError as error:
            raise ArgumentTypeError(f"Pool: tasks travel as pickles, but {error}") from error

    async def _manage(
        self, concurrencies: dict[int, int], initializer: PackedFunction | None
    ) -> None:
        self._manager = PoolManager(self._comm, concurrencies, self._retries)
        if initializer is not None:
            try:
                await self._run_on_each(initializer, (), {}, ignore_lost=True)
            except BaseException:
                await self._end(abort=True)
                raise

    async def _end(self, abort: bool) -> None:
        if self._closed or (self._manager is None and self._serving is None):
            return
        try:
            if self._manager is not None and not abort:
                await self._manager.drain()
        except BaseException:
            abort = True
            raise
        finally:
            if not self._closed:
                self._closed = True
                await self._stop(abort)

    async def _stop(self, abort: bool) -> None:
        try:
            if self._manager is not None:
                all_stopped = await self._manager.stop(ABORT_TIMEOUT if abort else None)
                if self._spawned and all_stopped:
                    with suppress(ProcFailedError, PeerLeftError):  # their tasks reported this
                        await self._comm.Disconnect()
            if self._serving is not None and abort:
                await asyncio.sleep(0)  # let it start, so that it tells the manager when it stops
                self._serving.cancel()
                await asyncio.gather(self._serving, return_exceptions=True)
            elif self._serving is not None:
                await self._serving
        finally:
            with suppress(MPIError):  # disconnected, or the rank has left
                self._comm.Free()

    def _checked_manager(self) -> PoolManager:
        if self._closed:
            raise MPIError("Pool: the pool is closed")
        if self._manager is None:
            raise MPIError(
                "Pool: only rank 0 makes tasks, inside `async with aiompi.Pool(comm) as pool`"
            )
        return self._manager

    def _prepare(self, function: Callable[..., Any]) -> PackedFunction:
        _check_callable(function, "function")
        name = name_of(function)
        packed = pack(function, f"the function {name}", copy_main=self._spawned)
        if len(self._estimates) == MOST_ESTIMATES:
            self._estimates.clear()
        estimate = (
            self._estimates.setdefault(hash(packed), CostEstimate())
            if isinstance(packed, bytes)
            else CostEstimate()
        )
        return PackedFunction(name, packed, is_async(function), estimate)

    def _pack_call(
        self, function: PackedFunction, keywords: dict[str, Any], args: tuple[Any, ...]
    ) -> Packed:
        self._checked_manager()
        return pack((args, keywords), f"an argument of {function.name}", copy_main=self._spawned)


def _resolve(future: "asyncio.Future[None]", task: PoolTask) -> None:
    if not future.done():
        future.set_result(None)


def _check_callable(function: object, what: str) -> None:
    if isinstance(function, Coroutine):
        function.close()
    if not callable(function):
        raise ArgumentTypeError(
            f"Pool: {what} is {function!r}; give the function itself, without calling it"
        )
