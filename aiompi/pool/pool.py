"""`Pool`: its public calls, and how it starts and stops."""

import asyncio
import logging
import weakref
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import suppress
from functools import partial
from secrets import randbits
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, cast, overload

import aiompi as MPI
from aiompi._util.arguments import at_least
from aiompi.comm.base import simulated_rank
from aiompi.errors import ArgumentTypeError, MPIError, PeerLeftError, ProcFailedError
from aiompi.pool.functions import PackedFunction, Packer, check_callable
from aiompi.pool.manager import PoolManager
from aiompi.pool.map import MapCall, Source, bar_maker, warn_if_unused, zipped
from aiompi.pool.protocol import MANAGER, Channel, Hello, PoolMessage
from aiompi.pool.stream import Stream, remote_items
from aiompi.pool.tasks import PoolTask, RemoteWorker, wake
from aiompi.pool.worker import Worker

if TYPE_CHECKING:
    from aiompi.pool.gateway import Gateway
    from aiompi.pool.spawn import Spawner

log = logging.getLogger("aiompi")

P = ParamSpec("P")
T = TypeVar("T")

TAG = "aiompi.Pool"
ABORT_TIMEOUT = 2.0
"""Seconds that a pool which ends with an exception waits for its workers to stop."""


class _Calls:
    """The calls that go to any worker of a pool, or to one."""

    _manager: PoolManager | None = None
    _packer: Packer
    _target: RemoteWorker | None = None
    _closed = False

    def _checked_manager(self) -> PoolManager:
        if self._closed or (self._manager is not None and self._manager.closed):
            raise MPIError("Pool: the pool is closed")
        if self._manager is None:
            raise MPIError(
                "Pool: only rank 0 makes tasks, inside `async with aiompi.Pool(comm) as pool`"
            )
        return self._manager

    @overload
    async def submit(
        self, function: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **keywords: P.kwargs
    ) -> T: ...
    @overload
    async def submit(
        self, function: Callable[P, T], /, *args: P.args, **keywords: P.kwargs
    ) -> T: ...
    @overload
    async def submit(self, function: str, /, *args: Any, **keywords: Any) -> Any: ...
    async def submit(
        self, function: Callable[..., Any] | str, /, *args: Any, **keywords: Any
    ) -> Any:
        """Call ``function(*args, **keywords)`` on one worker.

        This is a coroutine, so use `asyncio.gather` or tasks to run several calls at once. A task's
        failure does not affect the pool.

        Args:
            function: A plain function or a coroutine function; or a name from the ``functions`` of
                `Pool.serve`.
            args: Its positional arguments. Do not change a large array in them until this returns.
            keywords: Its keyword arguments, under the same rule.

        Returns:
            What ``function`` returned.

        Raises:
            Exception: What ``function`` raised, with its cause, its traceback, and a note that
                names the worker.
            MPIError: If the pool is closed, or something cannot be unpickled. Also in place of an
                exception that cannot be pickled, or one such as `SystemExit` or `StopIteration`. If
                the function, an argument or the result cannot be sent, it is also a `TypeError`.
            ProcFailedError: If the worker died and no retry is left, or if no worker is left and
                none can come.
            PeerLeftError: The same, for a worker that has left.
            QueueFullError: If ``max_pending`` calls already wait for a worker.

        If cancelled, a queued task is dropped, although one that was sent ahead may start first. A
        running coroutine is cancelled. A running plain function continues and keeps its slot, and
        its result is dropped; neither `Pool.close` nor the exit of the process waits for it.
        """
        manager = self._checked_manager()
        if asyncio.get_running_loop() is not manager.loop:
            return await _on_loop(manager, self.submit(function, *args, **keywords))
        prepared, ended = self._packer.function(function), manager.loop.create_future()
        task = PoolTask(
            prepared, self._packer.arguments(prepared, keywords, args), partial(wake, ended)
        )
        task.target = self._target
        manager.start(task)
        try:
            await ended
        finally:
            manager.cancel(task)
        return task.result()

    @overload
    def stream(
        self,
        function: Callable[P, AsyncIterable[T] | Iterable[T]],
        /,
        *args: P.args,
        **keywords: P.kwargs,
    ) -> AsyncGenerator[T, None]: ...
    @overload
    def stream(
        self, function: Callable[..., Awaitable[Any]] | str, /, *args: Any, **keywords: Any
    ) -> AsyncGenerator[Any, None]: ...
    def stream(
        self, function: Callable[..., Any] | str, /, *args: Any, **keywords: Any
    ) -> AsyncGenerator[Any, None]:
        """Run a generator on one worker, and yield its items with ``async for``.

        Nothing runs until the iteration starts. The generator pauses when it is 32 items or 4 MiB
        ahead of its reader, and takes one of its worker's ``concurrency`` slots until it ends. A
        stream is retried only if none of its items has arrived.

        Args:
            function: A generator function, plain or async, or any function that returns an
                iterable; or a name, as for `submit`.
            args: Its positional arguments. Do not change a large array in them until the first item
                has come.
            keywords: Its keyword arguments, under the same rule.

        Returns:
            An async generator of the items.

        Raises:
            Exception: While iterating, after the items that came before it: as for `submit`.

        If cancelled while waiting for an item, or if the loop is left, or the iterator is closed or
        dropped, the generator is closed on its worker. A plain one first reaches its next item.
        """
        manager, prepared = self._checked_manager(), self._packer.function(function)
        arguments = self._packer.arguments(prepared, keywords, args)
        return Stream(
            _for_any_loop(manager, remote_items(manager, prepared, arguments, self._target))
        )


class PoolWorker(_Calls):
    """One worker of a pool, from `Pool.workers`. Its calls run there, and are never retried."""

    __module__ = "aiompi"
    _target: RemoteWorker

    def __init__(self, pool: "Pool", worker: RemoteWorker) -> None:
        self._manager, self._packer, self._target = pool._manager, pool._packer, worker

    def __repr__(self) -> str:
        return f"<PoolWorker {self.rank}: process {self.pid} on {self.host}>"

    @property
    def rank(self) -> int:
        """Its rank. A listening pool numbers its workers from 0, as they join."""
        return self._target.rank

    @property
    def pid(self) -> int:
        """Its process id."""
        return self._target.hello.pid

    @property
    def host(self) -> str:
        """The name of its host."""
        return self._target.hello.host


class Pool(_Calls):
    """Runs functions on the other ranks of ``comm``, or locally if there is only one rank.

    For workers that are not ranks of this job, see `spawn` and `listen`. What follows the next
    paragraph holds for those pools too.

    Use it as ``async with Pool(comm) as pool``. Entering the block is collective. Rank 0 gets the
    pool. The other ranks get None, and serve until the block ends on rank 0. The end of the block
    waits for the remaining tasks; if an exception ends it, they fail instead. The pool has its own
    communicator, so ``comm`` stays free for other messages. The job survives a death only under
    ``--on-failure continue``, and a dead rank is not replaced. If rank 0 dies, the workers' blocks
    raise `ProcFailedError`.

    A plain function runs in a thread of the worker, and a coroutine function on its event loop.
    With ``concurrency=1`` the initializer and all plain functions share one thread. Each call has
    its own copy of the context variables, as the initializer left them.

    Functions, arguments and results are copied, also with one rank. A function at the top level of
    a module or script is sent by name. Lambdas, local functions and a notebook's functions need
    ``aiompi[cloudpickle]``, and are sent with copies of the variables that they use. Large arrays
    and `bytes` are sent from their own memory, without blocking the loop.

    A task waits in the caller's process until a worker is free. Once about twenty calls of a
    function have each taken well under a millisecond, `map` sends its calls ahead, in batches of
    about 4 ms of work. `submit` sends at most eight for each slot, and none in a listening pool. A
    worker returns the tasks that it has not begun within 50 ms. Batches depend on real time, so the
    simulator's seed does not fix a pool's schedule.

    A worker whose event loop does not answer for a second or two gets no tasks until it does. After
    three seconds, the tasks that it holds are also sent to another worker if ``retries`` allows,
    and the first answer counts. Every task that a dead worker held uses up a try too, including
    those sent ahead. So with ``retries=0`` no task runs twice.

    Args:
        comm: An intracommunicator.
        initializer: Called without arguments on each worker, before any task.
        concurrency: The number of tasks that a worker runs at once.
        retries: How many times a task goes to another worker, after its worker has died or has
            stopped answering.
        max_pending: The most calls that may wait for a worker. A further one raises
            `QueueFullError`. None means no limit.

    Raises:
        TypeError: If ``comm`` or ``initializer`` has the wrong type. On entering, if
            ``allow_pickle`` is false.
        ValueError: If ``concurrency`` or ``max_pending`` is below 1, or ``retries`` is negative.
        Exception: On entering on rank 0, whatever ``initializer`` raised on a worker.
    """

    def __init__(
        self,
        comm: "MPI.Intracomm",
        initializer: Callable[[], object] | None = None,
        concurrency: int = 1,
        retries: int = 0,
        max_pending: int | None = None,
    ) -> None:
        if not isinstance(comm, MPI.Intracomm):
            raise ArgumentTypeError(
                f"Pool: comm is {comm!r}; give an intracommunicator, or use `await Pool.spawn(n)`"
            )
        if initializer is not None:
            check_callable(initializer, "initializer")
        self._parent = comm
        self._initializer = initializer
        self._concurrency = at_least(1, concurrency, "Pool: concurrency")
        self._retries = at_least(0, retries, "Pool: retries")
        self._max_pending = max_pending
        if max_pending is not None:
            self._max_pending = at_least(1, max_pending, "Pool: max_pending")
        self._packer = Packer()
        self._comm: MPI.Comm | None = None
        self._channels: list[Channel] = []
        self._serving: asyncio.Task[None] | None = None
        self._source: Gateway | Spawner | None = None
        """What brings the workers, unless they are the ranks of ``comm``."""
        self._entered = False

    @classmethod
    async def spawn(
        cls,
        n: int,
        initializer: Callable[[], object] | None = None,
        concurrency: int = 1,
        retries: int = 0,
        max_pending: int | None = None,
    ) -> "OpenPool":
        """Start ``n`` workers on this host, and return their pool. It needs no launcher.

        It is not collective, and calls `join` if this process has not joined yet. The workers are a
        job of their own, with the caller's ``sys.path``. They last until `close`, the end of an
        ``async with pool`` block, or the end of this process. Interrupting a notebook's kernel does
        not reach them.

        A worker that dies is replaced, and so is one that gets SIGTERM, which first finishes its
        calls. The replacement runs ``initializer``, and has the same rank and size in
        ``COMM_WORLD``. It can't communicate with the earlier workers, so their collectives raise.

        The workers never import the script or notebook, so its functions and classes need
        cloudpickle. On a worker these functions share one set of globals, so a task can read what
        an earlier one stored. A global that the caller also defines starts with the caller's value,
        and takes it again only after the caller has changed it.

        Args:
            n: The number of workers.
            initializer: Called without arguments on each worker, before any task.
            concurrency: The number of tasks that a worker runs at once.
            retries: As for `Pool`.
            max_pending: As for `Pool`.

        Returns:
            The pool, ready for tasks.

        Raises:
            MPIError: If an argument is invalid, or the workers cannot be started.
            Exception: Whatever ``initializer`` raised on a worker.

        If cancelled, the workers are ended.
        """
        from aiompi.pool.spawn import Spawner

        pool = cls(MPI.COMM_SELF, initializer, concurrency, retries, max_pending)
        n = at_least(1, n, "Pool: n")
        pool._packer = Packer(copy_main=True)
        first = None if initializer is None else pool._packer.initializer(initializer)
        await MPI.join()
        await pool._gather_hellos()
        manager = pool._manage(randbits(62), pings=True)
        spawner = pool._source = Spawner(manager, n, pool._concurrency)
        try:
            for worker in await spawner.start(range(n)):
                manager.activate(worker)
        except BaseException:
            await pool._end(abort=True)
            raise
        await pool._initialize(first)
        spawner.keep_replacing(first)
        return cast("OpenPool", pool)

    @classmethod
    async def listen(
        cls,
        address: str,
        secret: str | bytes | None = None,
        *,
        retries: int = 0,
        max_pending: int | None = None,
        allow_pickle: bool = True,
    ) -> "OpenPool":
        """Return a pool at once, which workers can join and leave at any time. See `serve`.

        It needs no launcher and no `join`. Calls wait while there is no worker. The pool lasts
        until `close`, or the end of an ``async with pool`` block.

        Args:
            address: ``host:port``. Port 0 picks a free one, and a range such as ``host:7000-7003``
                takes its first free port.
            secret: What a worker must prove that it knows. The default is ``AIOMPI_SECRET``.
            retries: As for `Pool`.
            max_pending: As for `Pool`.
            allow_pickle: If false, no pickle is sent to or loaded from any worker, as if each had
                been given ``functions``.

        Returns:
            The pool.

        Raises:
            MPIError: If an argument is invalid, there is no secret, or it can't listen there.

        If cancelled, nothing listens.
        """
        from aiompi.pool.gateway import Gateway
        from aiompi.runtime.client_server import find_secret, listen

        pool = cls(MPI.COMM_SELF, None, 1, retries, max_pending)
        pool._packer = Packer(bool(allow_pickle), has_names=True)
        key = find_secret(secret, "Pool.listen")
        listener = await listen(address, key, allow_pickle=bool(allow_pickle))
        pool._source = Gateway(pool._manage(randbits(62), pings=True), listener)
        return cast("OpenPool", pool)

    @classmethod
    async def serve(
        cls,
        address: str | Sequence[str],
        secret: str | bytes | None = None,
        *,
        concurrency: int = 1,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        initializer: Callable[[], object] | None = None,
        handle_signals: bool = True,
    ) -> None:
        """Work for the pools that `listen` at ``address``, until cancelled or drained.

        It needs no launcher and no `join`. It tries each address at least once a second while
        nothing listens there, also after a gateway has closed or died. That gateway's calls are
        then cancelled.

        Args:
            address: ``host:port``, a range of ports such as ``host:7000-7003``, or a list of those.
            secret: The gateways' secret. The default is ``AIOMPI_SECRET``.
            concurrency: The number of calls that it runs at once, for all gateways together.
            functions: The only functions that it runs, by name. No pickle is then sent or loaded.
                Arguments and results must be plain data, and an exception arrives as its nearest
                built-in class. Without it, a gateway can run any code here.
            initializer: Called without arguments, before it connects.
            handle_signals: If true, SIGTERM drains the worker: it begins no more calls, finishes
                those that run, and returns. A second SIGTERM has its usual effect. This needs the
                main thread, and a program with no handler of its own.

        Raises:
            MPIError: If an argument is invalid or there is no secret. Also if every address has
                refused the secret, and none has ever accepted it.
            Exception: Whatever ``initializer`` raised.

        If cancelled, it cancels the calls that run. Each gateway retries them, or they raise
        `PeerLeftError` there.
        """
        from aiompi.pool.serve import serve

        await serve(address, secret, concurrency, functions, initializer, handle_signals)

    async def __aenter__(self) -> Self | None:
        if self._source is not None and not self._closed:
            return self
        if self._entered:
            raise MPIError("Pool: a pool can be entered only once; make a new one")
        self._entered = True
        hellos = await self._gather_hellos()
        comm = self._comm = await self._parent.Dup(tag=TAG)
        if comm.rank != MANAGER or comm.size == 1:
            self._channels.append(Channel(comm, MANAGER, is_manager=False))
            serving = self._serve_rank_0(self._channels[0])
            self._serving = asyncio.create_task(serving, name="aiompi.Pool serves rank 0")
        if comm.rank != MANAGER:
            return None
        ranks = range(1, comm.size) or [MANAGER]
        manager = self._manage(comm._live().id, comm.size > 1 and simulated_rank.get() is None)
        manager.failure_level = logging.INFO  # the launcher reports deaths
        for rank in ranks:
            self._channels.append(Channel(comm, rank, is_manager=True))
            hello = Hello(*hellos[rank].value[0])
            worker = RemoteWorker(self._channels[-1], hello, rank, f"rank {rank}")
            manager.connect(worker)
            manager.activate(worker)
        if any(hellos[rank].value[1] for rank in ranks):
            await self._initialize(self._packer.initializer(None))
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._end(abort=error is not None)

    async def close(self) -> None:
        """Wait for the remaining tasks, and stop the workers. Closing twice is harmless.

        The workers of a listening pool go on, and wait for the next gateway. If it has no worker,
        its queued calls fail.

        If cancelled, the remaining tasks fail, and the workers are still told to stop.
        """
        await (asyncio.sleep(0) if self._closed else self._end(abort=False))

    @property
    def address(self) -> str | None:
        """The ``host:port`` at which it listens. None unless it comes from `listen`."""
        return None if self._manager is None else self._manager.address

    @property
    def size(self) -> int:
        """The number of `workers`."""
        return 0 if self._manager is None else len(self._manager.workers)

    @property
    def workers(self) -> list[PoolWorker]:
        """The workers that are alive and are not leaving, in the order of their ranks."""
        workers = [] if self._manager is None else self._manager.ranked()
        for worker in workers:
            worker.handle = worker.handle or PoolWorker(self, worker)
        return [worker.handle for worker in workers]

    def stats(self) -> dict[str, Any]:
        """The pool's figures, as plain data. A call counts as ``completed`` if it returned.

        - Now: ``pending`` calls wait for a worker, and ``running`` ones have been sent to one.
        - Calls so far: ``completed``, ``failed``, ``cancelled``, ``retried``, and ``rejected`` for
          ``max_pending``.
        - Workers so far: ``joined``, and ``lost`` by death or a broken connection.
        - ``workers`` has a dict for each: ``rank``, ``pid``, ``host``, ``responsive``,
          ``concurrency``, ``running``, ``completed``, ``failed``, ``busy_seconds``, and
          ``cancelled`` for the running calls that have outlived their cancellation.

        Returns:
            A new dict. Any thread may ask for it, also after `close`.
        """
        return (self._manager or self._checked_manager()).stats()

    async def wait_for_workers(self, n: int = 1) -> None:
        """Wait until the pool has at least ``n`` workers.

        Raises:
            MPIError: If the pool is closed, or can never have that many.

        If cancelled, nothing changes.
        """
        manager, n = self._checked_manager(), at_least(0, n, "Pool.wait_for_workers: n")
        if asyncio.get_running_loop() is not manager.loop:
            return await _on_loop(manager, self.wait_for_workers(n))
        if self.size < n:
            log.info("Pool: waiting for %d workers, and has %d", n, self.size)

        def most() -> float:
            return self._source.most_workers if self._source and manager.expects_workers else 0

        await manager.until(lambda: manager.closed or self.size >= n or most() < n)
        manager.check_open()
        if self.size < n:
            raise MPIError(f"Pool: it has {self.size} workers, and will never have {n}")
        return None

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
        function: Callable[..., T] | str,
        /,
        *iterables: Source,
        ordered: bool = True,
        ahead: int | None = None,
        return_exceptions: bool = False,
        progress: bool | dict[str, Any] = False,
    ) -> AsyncGenerator[T, None]: ...
    def map(
        self,
        function: Callable[..., Any] | str,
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
                iterable; or a name, as for `submit`.
            iterables: One or more, which may be async or endless. The shortest ends the map.
            ordered: If false, results are yielded as they become ready.
            ahead: The most items that have been read and not yet yielded. The default is 4 for each
                task that can run at once, and grows to 1,024 if items are quick and small. While
                ``max_pending`` calls are queued, the map waits.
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
        manager, prepared = self._checked_manager(), self._packer.function(function)
        limit = None if ahead is None else at_least(1, ahead, "Pool: ahead")
        new_bar = bar_maker(progress, prepared.name, iterables)
        pack_row = partial(self._packer.arguments, prepared, {})
        call = MapCall(manager, prepared, pack_row, ordered, limit, iterables)
        results = call.results(zipped(iterables), return_exceptions, new_bar)
        weakref.finalize(results, warn_if_unused, weakref.ref(call))
        return _for_any_loop(manager, results)

    @overload
    async def run_all(
        self, function: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **keywords: P.kwargs
    ) -> list[T]: ...
    @overload
    async def run_all(
        self, function: Callable[P, T], /, *args: P.args, **keywords: P.kwargs
    ) -> list[T]: ...
    @overload
    async def run_all(self, function: str, /, *args: Any, **keywords: Any) -> list[Any]: ...
    async def run_all(
        self, function: Callable[..., Any] | str, /, *args: Any, **keywords: Any
    ) -> list[Any]:
        """Call ``function(*args, **keywords)`` once on every worker. It may use collectives.

        The first failure cancels the other calls, since they may be waiting for the failed one.
        Nothing is retried. The next `run_all` sees nothing of a failed one, on any communicator:

        - Each collective call that only some workers had made is cancelled on the others.
        - Its receives fail. So do the later receives and collective calls of its threads and tasks.
        - Its unreceived messages are dropped. Rank 0 can receive those sent to it until the next
          `run_all` begins. The messages of other tasks are kept.

        It waits until a listening pool has a worker, and a spawned pool has replaced its dead ones.
        At most ``concurrency`` of these calls run at once, and the others wait in order. Those that
        run at once need different tags. Release a window's lock in a ``finally`` block.

        Args:
            function: As for `submit`.
            args: Its positional arguments. Do not change a large array in them until this returns.
            keywords: Its keyword arguments, under the same rule.

        Returns:
            The results, in rank order.

        Raises:
            Exception: The first failure, as for `submit`.

        If cancelled, every worker's call is cancelled as in `submit`, and is cleaned up as after a
        failure.
        """
        manager = self._checked_manager()
        running = self._run_on_each(manager, self._packer.function(function), args, keywords)
        return await _on_loop(manager, running)

    async def _run_on_each(
        self,
        manager: PoolManager,
        function: PackedFunction,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        ignore_lost: bool = False,
    ) -> list[Any]:
        def workers() -> list[RemoteWorker] | None:
            manager.check_open()
            source = self._source if manager.expects_workers else None
            return None if source and self.size < source.usual_workers else manager.ranked()

        arguments = self._packer.arguments(function, keywords, args)
        ended: asyncio.Queue[PoolTask] = asyncio.Queue()
        results = {}
        async with manager.runs.begin(workers) as run:
            tasks = [PoolTask(function, arguments, ended.put_nowait) for _ in run.workers]
            try:
                for worker, task in zip(run.workers, tasks, strict=True):
                    task.run = run.number
                    manager.start_on(worker, task)
                for _ in tasks:
                    task = await ended.get()
                    if not (ignore_lost and task.losses):
                        results[task] = task.result()
            finally:
                for task in tasks:
                    if task.number:
                        manager.cancel(task)
        if not results:
            raise manager.no_workers_error()
        return [results[task] for task in tasks if task in results]

    async def _gather_hellos(self) -> Any:
        ours = PoolMessage((tuple(Hello.here(self._concurrency)), self._initializer is not None))
        try:
            return await self._parent.gather(ours, MANAGER, tag=TAG)
        except TypeError as error:
            raise ArgumentTypeError(f"Pool: tasks travel as pickles, but {error}") from error
        except (PeerLeftError, ProcFailedError):
            # The gather succeeded on some ranks. They now wait in Dup, which fails on all.
            with suppress(MPIError):
                await self._parent.Dup(tag=TAG)
            raise

    def _manage(self, seed: int, pings: bool) -> PoolManager:
        self._entered = True
        self._manager = PoolManager(seed, self._retries, self._max_pending, pings)
        return self._manager

    async def _initialize(self, initializer: PackedFunction | None) -> None:
        if initializer is not None:
            try:
                await self._run_on_each(self._checked_manager(), initializer, (), {}, True)
            except BaseException:
                await self._end(abort=True)
                raise

    async def _serve_rank_0(self, channel: Channel) -> None:
        worker = Worker(self._concurrency, self._initializer)
        try:
            await worker.serve(channel)
        finally:
            await worker.stop()

    async def _end(self, abort: bool) -> None:
        manager = self._manager
        if self._closed or (manager is None and self._serving is None):
            return None
        if manager is not None and asyncio.get_running_loop() is not manager.loop:
            return await _on_loop(manager, self._end(abort))
        try:
            if self._source is not None:
                self._source.begin_closing()
            if manager is not None and not abort:
                await manager.drain()
        except BaseException:
            abort = True
            raise
        finally:
            if not self._closed:
                self._closed = True
                await self._stop(abort)
        return None

    async def _stop(self, abort: bool) -> None:
        timeout = ABORT_TIMEOUT if abort else None
        if self._source is not None:
            await self._source.close(timeout)
            return
        try:
            if self._manager is not None:
                await self._manager.stop(timeout)
            if self._serving is not None and abort:
                await asyncio.sleep(0)  # let it start, so that it tells the manager when it stops
                self._serving.cancel()
                await asyncio.gather(self._serving, return_exceptions=True)
            elif self._serving is not None:
                await self._serving
        finally:
            for channel in self._channels:
                channel.discard_unreceived()
            with suppress(MPIError):  # the rank has left
                cast("MPI.Comm", self._comm).Free()


if TYPE_CHECKING:

    class OpenPool(Pool):
        """A pool from `Pool.spawn` or `Pool.listen`. Its ``async with`` never gives None."""

        async def __aenter__(self) -> Self: ...

else:
    OpenPool = Pool


async def _on_loop(manager: PoolManager, call: Coroutine[Any, Any, T]) -> T:
    """Await ``call`` on the manager's event loop, which may be another thread's."""
    if asyncio.get_running_loop() is manager.loop:
        return await call
    if not manager.loop.is_running():
        call.close()
        raise MPIError("Pool: the event loop on which the pool was made is not running")
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, manager.loop))


def _for_any_loop(manager: PoolManager, items: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    return items if asyncio._get_running_loop() is manager.loop else _forwarded(manager, items)


async def _forwarded(
    manager: PoolManager, items: AsyncGenerator[T, None]
) -> AsyncGenerator[T, None]:
    turn = asyncio.Lock()  # a cancelled step ends later than the wait for it

    async def step(method: Callable[[], Awaitable[Any]]) -> list[Any]:
        async with turn:
            with suppress(StopAsyncIteration):
                return [await method()]
        return []

    try:
        while found := await _on_loop(manager, step(items.__anext__)):
            yield found.pop()
    finally:
        await _on_loop(manager, step(items.aclose))
