"""The manager's record of each `run_all`, and its part in the recovery after one has failed."""

import asyncio
import itertools
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiompi.comm.base import current_rank
from aiompi.core.context_table import derive_id
from aiompi.core.scopes import REMEMBERED_ABORTS, drop_messages
from aiompi.leaf import lock
from aiompi.pool.protocol import ABORTED, MISSED, SUCCEEDED, pack_report
from aiompi.pool.recovery import CallCounts, CallReport
from aiompi.pool.tasks import RemoteWorker


class Run:
    """One `run_all`. Collective calls are counted for each job that the workers belong to."""

    def __init__(self, number: int, workers: list[RemoteWorker]) -> None:
        self.number = number
        self.workers = workers
        jobs = Counter(worker.hello.job for worker in workers)
        self.counts = {job: CallCounts(number, size) for job, size in jobs.items()}

    def has_reported(self, worker: RemoteWorker) -> bool:
        """Whether no more reports will come from ``worker``."""
        return worker.channel.closed or worker.rank in self.counts[worker.hello.job].finished

    def send_missed(self) -> None:
        """Tell each worker which collective calls it has to make up."""
        for job, counts in self.counts.items():
            workers = {each.rank: each for each in self.workers if each.hello.job == job}
            for rank, report in counts.missed(workers).items():
                workers[rank].channel.post((MISSED, pack_report(report)))


class RunTable:
    """The runs of one pool. ``seed`` makes their numbers differ from those of other pools."""

    def __init__(self, seed: int, changed: asyncio.Event) -> None:
        self.seed = seed
        self.changed = changed
        self.numbers = itertools.count()
        self.running: dict[int, Run] = {}
        self.recovering: dict[int, Run] = {}
        self.aborted: deque[int] = deque(maxlen=REMEMBERED_ABORTS)
        self.count = 0
        """The `run_all` calls that are running or waiting."""
        self.turn = asyncio.Lock()

    @asynccontextmanager
    async def begin(self, workers: Callable[[], list[RemoteWorker] | None]) -> AsyncIterator[Run]:
        """Begin a run once ``workers`` gives a list. The block must start a task on each of them.

        If the block raises, the workers' collective calls are recovered before the next one begins.
        """
        self.count += 1
        try:
            async with self.turn:
                while (chosen := workers()) is None or not self._has_room(chosen):
                    self.changed.clear()
                    await self.changed.wait()
            while self.aborted and (owner := current_rank()):
                # Until now, the caller could receive their messages.
                with lock.held:
                    drop_messages(owner.peer_table, self.aborted.popleft())
            run = Run(derive_id(self.seed, "run_all", next(self.numbers)), chosen)
            self.running[run.number] = run
            try:
                yield run
            except BaseException:
                self.abort(run)
                raise
            if self.running.pop(run.number, None):
                for worker in run.workers:
                    worker.channel.post((SUCCEEDED, run.number))
        finally:
            self.count -= 1
            self.changed.set()

    def _has_room(self, workers: list[RemoteWorker]) -> bool:
        """A run must not queue behind another: it could begin before that one's recovery."""
        return not self.recovering and all(len(self.running) < w.concurrency for w in workers)

    def abort(self, run: Run) -> None:
        """Begin the recovery of ``run``, unless it has ended."""
        if self.running.pop(run.number, None):
            self.aborted.append(run.number)
            self.recovering[run.number] = run
            for worker in run.workers:
                worker.channel.post((ABORTED, run.number))
            self.review()

    def add_report(self, worker: RemoteWorker, report: CallReport) -> None:
        """Count the collective calls that ``worker`` has made."""
        if run := self.running.get(report.number) or self.recovering.get(report.number):
            run.counts[worker.hello.job].add(worker.rank, report)
            self.review()

    def review(self) -> None:
        """End each recovery that has the last report of every worker that is still there."""
        for run in list(self.recovering.values()):
            if all(map(run.has_reported, run.workers)):
                del self.recovering[run.number]
                run.send_missed()
                self.changed.set()
