"""The caller's side of a pool: the queues of tasks, and which worker holds which.

A task waits here until a worker is free, so that it can be cancelled reliably and the load stays
even. Only tasks that are known to be quick are sent ahead. Tasks that the same workers can run
share a queue, so one that has to wait for a certain worker delays no other.

A task that has not ended is in a queue, or is held by workers, or both. It is both while all its
holders are unresponsive and it may be retried. The first answer counts, and cancels the others.
"""

import asyncio
import itertools
import logging
import math
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiompi.errors import ArgumentTypeError, MPIError, PeerLeftError, ProcFailedError
from aiompi.pool.functions import BATCH_COST, BYTES_PER_MICROSECOND
from aiompi.pool.payloads import Packed, is_pickle, size_of
from aiompi.pool.protocol import (
    AHEAD,
    CALL,
    CANCEL,
    CANCELLED,
    CLOSE,
    DRAINING,
    IN_MAP,
    INITIALIZER,
    NOT_RUN,
    REPORT,
    RESENT,
    RETURNED,
    YIELDED,
    Entry,
    unpack_report,
)
from aiompi.pool.runs import RunTable
from aiompi.pool.tasks import (
    PING_AFTER,
    SUSPECT_AFTER,
    TICK,
    UNRESPONSIVE_AFTER,
    PoolTask,
    QueueFullError,
    RemoteWorker,
)

log = logging.getLogger("aiompi")

Workers = OrderedDict[RemoteWorker, None]

# A worker returns a task that it has not begun within the task's start timeout, in seconds.
AHEAD_START_TIMEOUT = 0.05
FIRST_START_TIMEOUT, LONGEST_START_TIMEOUT = 0.002, 1.0
"""For a slot that seems free, but that another gateway may be using."""
SUBMIT_COST = BATCH_COST // 8
"""The least cost of a call outside a map. A worker that stops keeps all that was sent ahead, and
each of these has a caller of its own. So few are sent ahead, and a listening pool sends none."""
TOTALS = ("completed", "failed", "cancelled", "retried", "rejected", "joined", "lost")
IDLE_TICKS = 4
"""After this many ticks without a task, the timer stops."""


class PoolManager:
    """Schedules tasks on workers that may come and go.

    ``seed`` is that of its `RunTable`. ``pings`` says whether to check that the workers answer.
    """

    def __init__(self, seed: int, retries: int, max_pending: int | None, pings: bool) -> None:
        self.retries, self.max_pending, self.pings = retries, max_pending, pings
        self.loop = asyncio.get_running_loop()
        self.address: str | None = None
        """Where it listens for workers, if it does."""
        self.expects_workers = False
        """Whether more workers may come, so that tasks wait if there is none."""
        self.failure_level = logging.WARNING
        self.connected: dict[RemoteWorker, None] = {}
        self.workers: dict[int, RemoteWorker] = {}
        """The active workers, by rank."""
        self.slots = 0
        self.free: Workers = OrderedDict()
        """The workers that could start a task now, in round-robin order."""
        self.prefetching: Workers = OrderedDict()
        """The workers that a quick task may be sent ahead to."""
        self.last_resort: Workers = OrderedDict()
        """The workers that have a free slot, but may still be running a cancelled task."""
        self.for_quick = self.free, self.prefetching, self.last_resort
        self.for_slow = self.free, self.last_resort
        self.dead: set[int] = set()
        self.names: set[str] = set()
        """Those that any worker has had in `Hello.names`. A call of one waits for such a worker."""
        self.queues: dict[object, OrderedDict[int, PoolTask]] = {}
        self.pending = 0
        self.unfinished: dict[int, PoolTask] = {}
        self.numbers = itertools.count(1)
        self.counts = dict.fromkeys(TOTALS, 0)
        self.changed = asyncio.Event()
        """Set when the workers or runs change, a full queue has room, or a task ends in `drain`."""
        self.runs = RunTable(seed, self.changed)
        self.timer: asyncio.TimerHandle | None = None
        self.idle_ticks = self.starved_ticks = 0
        self.closing = self.closed = False

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until ``condition`` holds. It is tested each time that `changed` is set."""
        while not condition():
            self.changed.clear()
            await self.changed.wait()

    def check_open(self) -> None:
        """Raise `MPIError` if the pool is closed."""
        if self.closed:
            raise MPIError("Pool: the pool is closed")

    def stats(self) -> dict[str, Any]:
        """See `Pool.stats`."""
        return {
            "pending": self.pending,
            "running": sum(len(worker.held) for worker in list(self.connected)),
            **self.counts,
            "workers": [worker.stats() for worker in self.ranked()],
        }

    # Workers

    def ranked(self) -> list[RemoteWorker]:
        """The active workers, in the order of their ranks."""
        return [worker for _, worker in sorted(self.workers.copy().items())]

    def connect(self, worker: RemoteWorker) -> None:
        """Begin to receive from ``worker``. Until `activate`, it gets tasks only by `start_on`."""
        self.connected[worker] = None
        # A stall report shows a listener's name in place of its receive.
        worker.receiving = self.loop.create_task(
            self._receive_loop(worker), name="aiompi.Pool listens to a worker"
        )
        if self.pings and self.timer is None:
            self._start_timer()

    def activate(self, worker: RemoteWorker) -> None:
        """Let ``worker`` take tasks from the queues, unless it has gone."""
        if worker in self.connected:
            worker.active = True
            self.workers[worker.rank] = worker
            self.slots += worker.concurrency
            self.names.update(worker.names or ())
            self.counts["joined"] += 1
            log.info("Pool: %s has joined, with concurrency %d", worker.label, worker.concurrency)
            self._update_availability(worker)
            self.changed.set()
            self.dispatch()

    def _deactivate(self, worker: RemoteWorker) -> None:
        if worker.active:
            worker.active = False
            del self.workers[worker.rank]
            self.slots -= worker.concurrency
            self._update_availability(worker)
        self.changed.set()

    def _update_availability(self, worker: RemoteWorker) -> None:
        usable = worker.active and worker.silence < SUSPECT_AFTER
        has_slot = usable and len(worker.held) < worker.concurrency
        if has_slot and not worker.cancelled:
            self.free[worker] = None
        else:
            self.free.pop(worker, None)
        if has_slot and worker.cancelled:
            self.last_resort[worker] = None
        elif self.last_resort:
            self.last_resort.pop(worker, None)
        if usable and worker.load < BATCH_COST * worker.concurrency and not worker.cancelled:
            self.prefetching[worker] = None
        else:
            self.prefetching.pop(worker, None)

    def no_workers_error(self) -> MPIError:
        """The error for a task of a pool that has no worker, and expects none."""
        if self.address is not None:
            return MPIError("Pool: closed while it had no worker")
        if self.dead:
            dead = sorted(self.dead)
            return ProcFailedError(f"Pool: no worker is left; ranks {dead} died", dead)
        return PeerLeftError("Pool: no worker is left; they have all left")

    # Starting and ending tasks

    async def wait_for_room(self) -> None:
        """Wait until fewer than ``max_pending`` tasks are queued, or the pool is closed."""
        await self.until(lambda: self.closed or self.pending < (self.max_pending or math.inf))

    def start(self, task: PoolTask, flush: bool = True) -> None:
        """Send ``task`` to a worker, or queue it, or raise `QueueFullError`.

        Without ``flush``, the message waits for the other tasks of this turn of the loop.
        """
        self._register(task)
        if not self.queues and (worker := self._choose(task, True)):
            self._assign(worker, task, flush and not worker.held)
            return
        if self._enqueue(task, False):
            self.dispatch()
        if task.queue is not None and self.max_pending and self.pending > self.max_pending:
            self._end(task)
            self.counts["rejected"] += 1
            raise QueueFullError(
                f"Pool: {task.function.name} was refused, since {self.max_pending} calls already "
                "wait for a worker (max_pending)"
            )

    def start_on(self, worker: RemoteWorker, task: PoolTask) -> None:
        """Send ``task`` to ``worker`` now, even if it has to wait there."""
        self._register(task)
        task.target, task.charged = worker, BATCH_COST
        if worker not in self.connected or worker.refusal(task):
            self._fail(task, self._target_error(task, worker))
        else:
            self._assign(worker, task, False)

    def _register(self, task: PoolTask) -> None:
        task.number = task.order = next(self.numbers)
        self.unfinished[task.number] = task
        self.idle_ticks = 0
        if self.timer is None and self.pings:
            self._start_timer()
            for worker in self.connected:  # any of them may have stopped while nobody asked
                worker.silence = max(worker.silence, SUSPECT_AFTER)
                self._update_availability(worker)
                self._ping(worker)

    def cancel(self, task: PoolTask) -> None:
        """Cancel ``task``, unless it has ended."""
        if not task.ended:
            self.counts["cancelled"] += 1
            self._end(task)

    def _end(self, task: PoolTask) -> None:
        task.ended, task.arguments, task.reader = True, b"", None
        if task.queue is not None:
            self._dequeue(task)
        while task.holders:
            self._cancel_on(task.holders.pop(), task)
        del self.unfinished[task.number]
        if self.closing:
            self.changed.set()

    def _cancel_on(self, worker: RemoteWorker, task: PoolTask) -> None:
        worker.cancelled += 1
        worker.channel.post((CANCEL, task.number))
        self._update_availability(worker)

    def _fail(self, task: PoolTask, error: Exception) -> None:
        task.value = error
        self.counts["failed"] += 1
        self._end(task)
        task.on_change(task)

    # The queues

    def _enqueue(self, task: PoolTask, in_front: bool) -> bool:
        """Return whether ``task`` is alone in its queue."""
        key: object = task.target
        if self.address is not None:  # only then can the workers differ in what they accept
            function = task.function
            forms = function.reference, function.key, function.packed is None
            key = key, forms, is_pickle(task.arguments)
        task.queue = key = (key,)
        queue = self.queues.get(key)
        if queue is None:
            queue = self.queues[key] = OrderedDict()
        queue[task.number] = task
        if in_front:
            queue.move_to_end(task.number, last=False)
        self.pending += 1
        return len(queue) == 1

    def _dequeue(self, task: PoolTask) -> None:
        queue = self.queues[task.queue]
        del queue[task.number]
        if not queue:
            del self.queues[task.queue]
        task.queue = None
        if self.pending == self.max_pending:
            self.changed.set()
        self.pending -= 1

    def dispatch(self) -> None:
        """Send queued tasks, the oldest first, and fail those that no worker will ever run."""
        queues, may_prefetch = list(self.queues.values()), True
        while queues:
            queue = queues[0] if len(queues) == 1 else min(queues, key=_first_order)
            task = next(iter(queue.values()))
            if worker := self._choose(task, may_prefetch):
                self._dequeue(task)
                self._assign(worker, task, False)
            elif error := self._never_runs(task):
                self._fail(task, error)
            else:
                # A worker that later tasks keep busy would never be free for this one.
                if any(task.target in (None, w) and not w.refusal(task) for w in self.prefetching):
                    may_prefetch = False
                queues = [each for each in queues if each is not queue]
            if not queue:
                queues = [each for each in queues if each]

    def _choose(self, task: PoolTask, may_prefetch: bool) -> RemoteWorker | None:
        """The worker to send ``task`` to now, if any. It sets the task's ``charged``."""
        cost = task.cost()
        if not task.mode & IN_MAP:
            cost = max(cost, SUBMIT_COST) if self.address is None else BATCH_COST
        task.charged = cost
        if (target := task.target) is not None:
            is_free = target in self.free or target in self.last_resort
            return target if is_free and not target.refusal(task) else None
        for table in self.for_quick if may_prefetch and cost < BATCH_COST else self.for_slow:
            if table:
                for worker in table:
                    if self.address is None or not worker.refusal(task):
                        table.move_to_end(worker)
                        return worker
        return None

    def _never_runs(self, task: PoolTask) -> Exception | None:
        """The error for a queued task that it is no use to keep."""
        if (target := task.target) is not None:
            can_run = target.active and not target.refusal(task)
            return None if can_run else self._target_error(task, target)
        if task.holders:
            return None
        if not self.workers:
            return None if self.expects_workers else self.no_workers_error()
        for worker in self.workers.values():
            if not worker.refusal(task):
                return None
        is_known = not self.names.isdisjoint((task.function.reference, task.function.key))
        if is_known and self.expects_workers and not is_pickle(task.arguments):
            return None
        return self._target_error(task, worker)

    def _target_error(self, task: PoolTask, worker: RemoteWorker) -> MPIError:
        cannot = f"Pool: {worker.label} can't run {task.function.name}"
        if refusal := worker.refusal(task):
            return ArgumentTypeError(f"{cannot}: {refusal}")
        if worker in self.connected or worker.has_closed:
            return PeerLeftError(f"{cannot}: it has left the pool")
        return ProcFailedError(f"{cannot}: it has died", [worker.rank])

    def _assign(self, worker: RemoteWorker, task: PoolTask, flush: bool) -> None:
        """Send ``task``, which is in no queue, to ``worker``."""
        try:
            function, arguments = worker.payloads(task)
        except Exception as error:
            self._fail(task, error)
            return
        mode, start_timeout = task.mode, 0.0
        if task.target is None and len(worker.held) >= worker.concurrency:
            mode, start_timeout = mode | AHEAD, AHEAD_START_TIMEOUT
        elif task.target is None and self.address is not None:
            # It tries a few workers quickly, and stays longer in each further round.
            rounds = min(task.returns // min(len(self.workers), 4), 10)
            start_timeout = min(FIRST_START_TIMEOUT * 2**rounds, LONGEST_START_TIMEOUT)
            start_timeout += size_of(arguments) * 4e-6 / BYTES_PER_MICROSECOND
            mode |= RESENT if task.returns else 0
        task.holders.append(worker)
        worker.held[task.number] = task
        worker.load += task.charged
        entry = CALL, task.number, function, arguments, mode, start_timeout, task.run
        if flush:
            worker.channel.outgoing.append(entry)
            worker.channel.flush()
        else:
            worker.channel.post(entry)
        if not mode & AHEAD or worker.load >= BATCH_COST * worker.concurrency:
            self._update_availability(worker)

    # What the workers send

    async def _receive_loop(self, worker: RemoteWorker) -> None:
        channel = worker.channel
        cause: MPIError = MPIError("the pool has stopped")
        try:
            while self._handle(worker, await channel.receive()):
                # A receive polls for a while, which would delay the callers that were just woken.
                if not (worker.held and channel.has_message()):
                    await asyncio.sleep(0)
            cause, worker.has_closed = PeerLeftError("it has left the pool"), True
        except MPIError as error:
            cause = error
        except Exception as error:
            cause = ProcFailedError(f"it sent a malformed message: {error!r}")
        finally:
            self._remove(worker, cause)
            try:
                await channel.close()
            finally:
                self.runs.review()

    def _handle(self, worker: RemoteWorker, entries: list[Entry]) -> bool:
        """Return False after the last message."""
        if worker.silence:
            self._on_heard(worker)
        returned = []
        try:
            for entry in entries:
                kind = entry[0]
                if kind == CANCELLED and worker in worker.held[entry[1]].holders:
                    continue  # the worker is stopping, and `_remove` will count the task as lost
                if RETURNED <= kind <= CANCELLED:
                    task = worker.held.pop(entry[1])
                    worker.load -= task.charged
                    if worker not in task.holders:
                        worker.cancelled -= 1
                        continue
                    task.holders.remove(worker)
                    if kind == NOT_RUN:
                        returned.append(task)
                    else:
                        self._on_answer(worker, task, entry)
                elif kind == YIELDED:
                    self._on_item(worker, worker.held[entry[1]], entry[2])
                elif kind == REPORT:
                    self.runs.add_report(worker, unpack_report(entry[1]))
                elif kind == DRAINING:
                    log.info("Pool: %s finishes its calls, and then leaves", worker.label)
                    self._deactivate(worker)
                    worker.channel.post((DRAINING,))
        finally:  # also if a later entry is malformed
            if returned:
                self._on_returned(worker, returned)
        if entries[-1][0] == CLOSE:
            return False
        self._update_availability(worker)
        if self.queues:
            self.dispatch()
            worker.channel.flush()
        return True

    def _on_answer(self, worker: RemoteWorker, task: PoolTask, entry: Entry) -> None:
        try:
            kind, _, value, cost = entry
            worker.microseconds += cost
            if kind == RETURNED:
                cost += size_of(value) // BYTES_PER_MICROSECOND
        except Exception:  # it is malformed, so `_remove` must still find the task
            worker.held[task.number] = task
            task.holders.append(worker)
            raise
        if kind == RETURNED:
            worker.completed += 1
            self.counts["completed"] += 1
        else:
            worker.failed += 1
            self.counts["failed"] += 1
        task.function.estimate.record(cost)
        task.outcome, task.value, task.source = kind, value, worker
        self._end(task)
        task.on_change(task)

    def _on_item(self, worker: RemoteWorker, task: PoolTask, item: Packed) -> None:
        if worker not in task.holders or task.items is None:
            return
        size_of(item)  # if it is malformed, this raises here and not in the stream's reader
        if task.source is None:
            task.source, task.arguments = worker, b""
            others, task.holders = task.holders, [worker]
            for other in others:
                if other is not worker:
                    self._cancel_on(other, task)
        task.items.append(item)
        task.on_change(task)

    def _on_returned(self, worker: RemoteWorker, tasks: list[PoolTask]) -> None:
        worker.count_as_slow()
        for task in sorted(tasks, key=lambda task: -task.number):
            task.function.estimate.cost = BATCH_COST
            task.returns += 1
            if task.target is not None:
                self._fail(task, self._target_error(task, worker))
            elif _needs_worker(task):
                self._enqueue(task, True)

    def _remove(self, worker: RemoteWorker, cause: MPIError) -> None:
        """Retry or fail the tasks of a lost worker. Any may have run, so each uses up a try."""
        del self.connected[worker]
        self._deactivate(worker)
        if worker.pinging is not None:
            worker.pinging.cancel()
        held, worker.held = worker.held, {}
        tasks = [task for task in held.values() if worker in task.holders]
        if isinstance(cause, ProcFailedError):
            if self.address is None:
                self.dead.add(worker.rank)
            self.counts["lost"] += 1
            log.log(
                self.failure_level, "Pool: %s died, and held %d calls", worker.label, len(tasks)
            )
        elif not self.closed:
            log.info("Pool: %s has left, and held %d calls", worker.label, len(tasks))
        for task in sorted(tasks, key=lambda task: -task.number):
            task.holders.remove(worker)
            if not _needs_worker(task):
                continue
            if self._may_retry(task) and (self.workers or self.expects_workers):
                self._retry(task, worker, "was lost", True)
            elif not task.holders:
                task.losses += 1
                self._fail(task, self._lost_task_error(task, worker, cause))
        self.dispatch()

    def _may_retry(self, task: PoolTask) -> bool:
        return task.losses < self.retries and task.target is None and task.source is None

    def _retry(self, task: PoolTask, worker: RemoteWorker, why: str, in_front: bool) -> None:
        task.losses += 1
        self.counts["retried"] += 1
        log.info("Pool: retrying %s, since %s %s", task.function.name, worker.label, why)
        if not in_front:
            task.order = next(self.numbers)
        self._enqueue(task, in_front)

    def _lost_task_error(self, task: PoolTask, worker: RemoteWorker, cause: MPIError) -> MPIError:
        held = f"while it held {task.function.name}"
        if task.source is not None:
            held += ", a stream that had begun and so can't be retried"
        elif task.target is None:
            held += f" (try {task.losses}, with retries={self.retries})"
        if isinstance(cause, ProcFailedError):
            return ProcFailedError(f"Pool: {worker.label} died {held}", [worker.rank])
        return type(cause)(f"Pool: {worker.label} was lost {held}: {cause}")

    # Workers that don't answer

    def _start_timer(self) -> None:
        self.timer = self.loop.call_later(TICK, self._on_tick)

    def _on_tick(self) -> None:
        self.idle_ticks = 0 if self.unfinished or self.closed else self.idle_ticks + 1
        # A pool that is not a service sleeps while it is idle.
        if self.idle_ticks > IDLE_TICKS and self.address is None and self.max_pending is None:
            self.timer = None
            return
        self._start_timer()
        for worker in self.connected:
            worker.silence += 1
            if worker.silence >= PING_AFTER:
                self._ping(worker)
                self._update_availability(worker)
            if worker.silence == UNRESPONSIVE_AFTER:
                self._on_unresponsive(worker)
        self.starved_ticks = self.starved_ticks + 1 if self.pending and not self.workers else 0
        if self.starved_ticks == UNRESPONSIVE_AFTER and self.address is not None:
            log.warning("Pool: %d calls wait for a worker to join %s", self.pending, self.address)
        self.dispatch()

    def _ping(self, worker: RemoteWorker) -> None:
        if worker.pinging is None:
            worker.pinging = self.loop.create_task(
                self._await_pong(worker),
                name="aiompi.Pool pings a worker",
                context=worker.channel.context.copy(),
            )

    async def _await_pong(self, worker: RemoteWorker) -> None:
        with suppress(MPIError):  # `_receive_loop` gets the same error
            await worker.channel.ping()
            worker.pinging = None
            self._on_heard(worker)
            self._update_availability(worker)
            self.dispatch()

    def _on_unresponsive(self, worker: RemoteWorker) -> None:
        log.log(
            self.failure_level,
            "Pool: %s does not answer, and gets no calls until it does; it holds %d",
            *(worker.label, len(worker.held)),
        )
        worker.count_as_slow()
        for task in worker.held.values():
            if worker in task.holders and _needs_worker(task) and self._may_retry(task):
                # Not in front: a worker that only blocks its loop may yet answer first.
                self._retry(task, worker, "does not answer", False)
        self.changed.set()

    def _on_heard(self, worker: RemoteWorker) -> None:
        was_unresponsive, worker.silence = worker.unresponsive, 0
        if was_unresponsive:
            log.log(self.failure_level, "Pool: %s answers again", worker.label)
            for task in worker.held.values():
                if task.queue is not None and worker in task.holders:
                    task.losses -= 1
                    self._dequeue(task)

    # Closing

    async def drain(self) -> None:
        """Wait until every task has ended, except the streams that nobody would read on.

        It does not wait for the initializer of a replacement that no task needs.
        """
        self.closing = True
        for task in list(self.unfinished.values()):
            reader = task.reader
            if reader is not None and (reader is asyncio.current_task() or reader.done()):
                self._fail(task, _closed_error(task))
        self.dispatch()
        tasks = self.unfinished.values()
        await self.until(lambda: not self.runs.count and all(t.mode & INITIALIZER for t in tasks))

    async def stop(self, timeout: float | None) -> None:
        """Fail the remaining tasks and stop the workers. Abort those that are late or silent."""
        self.closed = True
        self.changed.set()
        for task in list(self.unfinished.values()):
            self._fail(task, _closed_error(task))
        for run in list(self.runs.running.values()):
            self.runs.abort(run)

        def awaited() -> list[RemoteWorker]:
            return [each for each in self.connected if not (each.abort and each.unresponsive)]

        def have_reported() -> bool:
            runs = self.runs.recovering.values()
            return all(r.has_reported(w) for r in runs for w in awaited() if w in r.workers)

        workers = list(self.connected)
        if self.pings and self.timer is None:
            self._start_timer()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.until(have_reported)  # the workers' communicators outlive the pool
                    for worker in workers:
                        worker.channel.post_close()
                    await self.until(lambda: not awaited())
        finally:
            if self.timer is not None:
                self.timer.cancel()
            await asyncio.sleep(0)  # a task that is cancelled before it starts can't clean up
            for worker in self.connected:
                worker.receiving.cancel()
                if worker.abort is not None:
                    worker.abort()
            if workers:  # a transfer with a stopped process can't always be cancelled
                await asyncio.wait([worker.receiving for worker in workers], timeout=timeout)


def _first_order(queue: OrderedDict[int, PoolTask]) -> int:
    return next(iter(queue.values())).order


def _needs_worker(task: PoolTask) -> bool:
    """Whether ``task`` is in no queue, and no worker that answers has it."""
    return task.queue is None and all(worker.unresponsive for worker in task.holders)


def _closed_error(task: PoolTask) -> MPIError:
    return MPIError(f"Pool: closed before {task.function.name} had ended")
