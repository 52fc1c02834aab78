"""Rank 0's side of a pool: the queue of tasks, and which worker holds which.

A task waits here until a worker is free, so that it can be cancelled reliably and the load stays
even. Only tasks that are known to be quick are sent ahead. A worker holds a task until it replies,
even a cancelled one, since a thread may still be running it.
"""

import asyncio
import itertools
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

import aiompi as MPI
from aiompi.core.context_table import derive_id
from aiompi.core.scopes import REMEMBERED_ABORTS, drop_messages
from aiompi.errors import MPIError, PeerLeftError, ProcFailedError
from aiompi.leaf import lock
from aiompi.pool.pickling import size_of
from aiompi.pool.protocol import (
    MANAGER_TAG,
    NOT_RUN,
    RETURNED,
    WORKER_TAG,
    ManagerMessage,
    TaskReply,
    send_close,
)
from aiompi.pool.recovery import CallCounts
from aiompi.pool.tasks import BATCH_COST, BYTES_PER_MICROSECOND, PoolTask


class WorkerState:
    """The manager's record of one worker, and the next message to send to it."""

    def __init__(self, rank: int, concurrency: int) -> None:
        self.rank = rank
        self.concurrency = concurrency
        self.held: dict[int, PoolTask] = {}
        self.load = 0
        self.outgoing = ManagerMessage()
        self.changed = asyncio.Event()
        self.stopping = False

    def assign(self, task: PoolTask, cost: int) -> None:
        function = task.function
        task.rank, task.charged = self.rank, cost
        self.held[task.number] = task
        self.load += cost
        request = task.number, function.packed, task.arguments, function.is_async, task.scope
        self.outgoing.tasks.append(request)
        self.changed.set()

    def take_message(self) -> ManagerMessage:
        self.changed.clear()
        outgoing, self.outgoing = self.outgoing, ManagerMessage()
        return outgoing

    def count_as_slow(self) -> None:
        """Treat the tasks that this worker holds as slow, so that no more are sent ahead."""
        for task in self.held.values():
            task.charged = BATCH_COST
        self.load = BATCH_COST * len(self.held)

    def stop(self) -> None:
        self.stopping = True
        self.changed.set()


class PoolManager:
    """Schedules tasks on the ranks of ``comm`` that are the keys of ``concurrencies``."""

    def __init__(self, comm: "MPI.Comm", concurrencies: Mapping[int, int], retries: int) -> None:
        self.comm = comm
        self.retries = retries
        self.loop = asyncio.get_running_loop()
        self.workers = {rank: WorkerState(rank, count) for rank, count in concurrencies.items()}
        """The workers that are alive, by rank."""
        self.slots = sum(concurrencies.values())
        self.free = OrderedDict(self.workers)
        """The workers that could start a task now, in round-robin order."""
        self.prefetching = OrderedDict(self.workers)
        """The workers that a quick task may be sent ahead to."""
        self.dead: list[int] = []
        self.queue: deque[PoolTask] = deque()
        self.unfinished: dict[int, PoolTask] = {}
        self.drained = asyncio.Event()
        self.numbers = itertools.count()
        self.dispatch_due = False
        self.context = comm._live()
        self.run_slots = asyncio.Semaphore(min(concurrencies.values()))
        """A `run_all` must not queue on a worker: it could begin before an earlier recovery."""
        self.runs = 0
        """The number of `run_all` calls that are running or waiting."""
        self.worker_count = len(concurrencies)
        self.running: dict[int, CallCounts] = {}
        self.recovering: dict[int, CallCounts] = {}
        self.recovered = asyncio.Event()
        self.aborted: deque[int] = deque(maxlen=REMEMBERED_ABORTS)
        self.io_tasks = [
            self.loop.create_task(function(worker), name=name)
            for worker in self.workers.values()
            # A stall report shows a listener's name in place of its receive.
            for function, name in (
                (self._send_loop, "Pool: sender"),
                (self._receive_loop, "aiompi.Pool listens to a worker"),
            )
        ]

    def start(self, task: PoolTask, rank: int | None = None) -> None:
        """Queue ``task`` for any worker, or send it to ``rank`` as part of a `run_all`."""
        task.number = next(self.numbers)
        self.unfinished[task.number] = task
        if rank is not None:
            self.workers[rank].assign(task, BATCH_COST)
            self._update_availability(self.workers[rank])
            return
        self.queue.append(task)
        if not self.dispatch_due:
            self.dispatch_due = True
            self.loop.call_soon(self._dispatch)

    def cancel(self, task: PoolTask) -> None:
        """Cancel ``task``, unless it has ended."""
        if task.ended:
            return
        self._forget(task)
        if task.rank in self.workers:
            worker = self.workers[task.rank]
            worker.outgoing.cancelled.append(task.number)
            worker.changed.set()

    @asynccontextmanager
    async def run(self) -> AsyncIterator[int]:
        """Begin a `run_all` and yield its number. The block must start a task on every worker.

        If the block raises, the workers' collective calls are recovered before the next one begins.
        """
        self.runs += 1
        try:
            async with self.run_slots:
                await self._wait_for_recovery()
                while self.aborted:  # the caller could receive their messages until now
                    with lock.held:
                        drop_messages(self.context.peer_table, self.aborted.popleft())
                number = derive_id(self.context.id, "run_all", next(self.numbers))
                self.running[number] = CallCounts(number, self.worker_count)
                try:
                    yield number
                except BaseException:
                    self._abort(number)
                    raise
                if number in self.running:
                    del self.running[number]
                    for worker in self.workers.values():
                        worker.outgoing.succeeded.append(number)
                        worker.changed.set()
        finally:
            self.runs -= 1
            self.drained.set()

    def _abort(self, number: int) -> None:
        if number in self.running:
            self.aborted.append(number)
            self.recovering[number] = self.running.pop(number)
            for worker in self.workers.values():
                worker.outgoing.aborted.append(number)
                worker.changed.set()
            self._review_recovery()

    def _review_recovery(self) -> None:
        for number, counts in list(self.recovering.items()):
            if counts.finished >= self.workers.keys():
                del self.recovering[number]
                for rank, missed in counts.missed(self.workers).items():
                    self.workers[rank].outgoing.missed.append(missed)
                    self.workers[rank].changed.set()
                self.recovered.set()

    async def _wait_for_recovery(self) -> None:
        while self.recovering:
            self.recovered.clear()
            await self.recovered.wait()

    async def drain(self) -> None:
        """Wait until every task has ended."""
        while self.unfinished or self.runs:
            self.drained.clear()
            await self.drained.wait()

    async def stop(self, timeout: float | None) -> bool:
        """Fail the remaining tasks and stop the workers. Return whether all stopped in time."""
        for task in list(self.unfinished.values()):
            self._fail(task, MPIError(f"Pool: closed before {task.function.name} had ended"))
        for number in list(self.running):
            self._abort(number)
        try:
            async with asyncio.timeout(timeout):
                await self._wait_for_recovery()  # the workers' communicators outlive the pool
                for worker in self.workers.values():
                    worker.stop()
                await asyncio.wait(self.io_tasks)
        except TimeoutError:
            return False
        else:
            return True
        finally:
            for io_task in self.io_tasks:
                io_task.cancel()

    def no_workers_error(self) -> MPIError:
        """The error for a task that no worker can run."""
        if self.dead:
            return ProcFailedError(f"Pool: no worker is left; ranks {self.dead} died", self.dead)
        return PeerLeftError("Pool: no worker is left; they have all left")

    def _dispatch(self) -> None:
        self.dispatch_due = False
        queue = self.queue
        while queue:
            task = queue[0]
            if task.ended:
                queue.popleft()
            elif not self.workers:
                self._fail(task, self.no_workers_error())
            else:
                cost = task.cost()
                candidates = self.free or (self.prefetching if cost < BATCH_COST else None)
                if not candidates:
                    return
                worker = next(iter(candidates.values()))
                candidates.move_to_end(worker.rank)
                worker.assign(queue.popleft(), cost)
                self._update_availability(worker)

    def _update_availability(self, worker: WorkerState) -> None:
        if len(worker.held) < worker.concurrency:
            self.free[worker.rank] = worker
        else:
            self.free.pop(worker.rank, None)
        if worker.load < BATCH_COST * worker.concurrency:
            self.prefetching[worker.rank] = worker
        else:
            self.prefetching.pop(worker.rank, None)

    def _forget(self, task: PoolTask) -> None:
        task.ended, task.arguments = True, b""
        del self.unfinished[task.number]
        if not self.unfinished:
            self.drained.set()

    def _fail(self, task: PoolTask, error: MPIError) -> None:
        task.value = error
        self._forget(task)
        task.on_end(task)

    def _requeue(self, tasks: list[PoolTask]) -> None:
        for task in sorted(tasks, key=lambda task: -task.number):
            task.rank = None
            self.queue.appendleft(task)

    async def _send_loop(self, worker: WorkerState) -> None:
        with suppress(MPIError):  # `_receive_loop` gets the same error, after the replies
            try:
                while await worker.changed.wait() and not worker.stopping:
                    await self.comm.send(worker.take_message(), worker.rank, MANAGER_TAG)
                if worker.outgoing.missed:
                    last = ManagerMessage(missed=worker.outgoing.missed)
                    await self.comm.send(last, worker.rank, MANAGER_TAG)
            finally:
                await send_close(self.comm, worker.rank, MANAGER_TAG)

    async def _receive_loop(self, worker: WorkerState) -> None:
        cause: MPIError = PeerLeftError("it has left the pool")
        try:
            while message := await self.comm.recv(source=worker.rank, tag=WORKER_TAG):
                self._handle_replies(worker, message.tasks)
                for report in message.reports:
                    counts = self.running.get(report.number) or self.recovering.get(report.number)
                    if counts is not None:
                        counts.add(worker.rank, report)
                        self._review_recovery()
                del message  # otherwise an idle pool would keep its last results alive
        except MPIError as error:
            cause = error
        finally:
            self._remove_worker(worker, cause)

    def _handle_replies(self, worker: WorkerState, replies: list[TaskReply]) -> None:
        returned = []
        for number, outcome, value, cost in replies:
            task = worker.held.pop(number)
            worker.load -= task.charged
            estimate = task.function.estimate
            if task.ended:
                continue
            if outcome == NOT_RUN:
                estimate.cost = BATCH_COST
                returned.append(task)
                continue
            if outcome == RETURNED:
                cost += size_of(value) // BYTES_PER_MICROSECOND
            estimate.record(cost)
            task.outcome, task.value = outcome, value
            self._forget(task)
            task.on_end(task)
        if returned:
            worker.count_as_slow()
            self._requeue(returned)
        self._update_availability(worker)
        self._dispatch()

    def _remove_worker(self, worker: WorkerState, cause: MPIError) -> None:
        """Retry or fail the tasks of a lost worker. Any may have run, so each uses up a try."""
        worker.stop()
        for table in (self.workers, self.free, self.prefetching):
            table.pop(worker.rank, None)
        self.slots -= worker.concurrency
        self._review_recovery()
        if isinstance(cause, ProcFailedError):
            self.dead.append(worker.rank)
        retried = []
        for task in worker.held.values():
            task.deaths += 1
            if task.ended:
                continue
            if task.deaths <= self.retries and self.workers and not task.scope:
                retried.append(task)
            else:
                self._fail(task, self._lost_task_error(task, cause))
        self._requeue(retried)
        self._dispatch()

    def _lost_task_error(self, task: PoolTask, cause: MPIError) -> MPIError:
        assert task.rank is not None
        tries = "" if task.scope else f" (try {task.deaths}, with retries={self.retries})"
        held = f"while it held {task.function.name}{tries}"
        if isinstance(cause, ProcFailedError):
            return ProcFailedError(f"Pool: rank {task.rank} died {held}", [task.rank])
        return type(cause)(f"Pool: rank {task.rank} was lost {held}: {cause}")
