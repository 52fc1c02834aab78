"""`Pool.spawn`: starts the workers as a job, and a further job for each set of replacements.

Every job has all ``n`` ranks, of which those that are not needed leave at once. So a replacement
has the rank and the size of the worker that it replaces. A collective there raises, as it does on
the earlier workers. In a smaller world it would give a wrong result.
"""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import aiompi as MPI
from aiompi.comm.base import current_rank
from aiompi.core.scopes import current_scope
from aiompi.errors import MPIError
from aiompi.pool.functions import PackedFunction
from aiompi.pool.manager import PoolManager
from aiompi.pool.payloads import pack
from aiompi.pool.protocol import Channel, Hello
from aiompi.pool.tasks import PoolTask, RemoteWorker

log = logging.getLogger("aiompi")

PAUSES = (0, 1, 2, 4, 8)
"""The seconds before each attempt to replace a worker."""


class Spawner:
    """Keeps a pool at ``n`` workers."""

    def __init__(self, manager: PoolManager, n: int, concurrency: int) -> None:
        self.manager, self.concurrency = manager, concurrency
        self.usual_workers = self.most_workers = n
        self.owner = current_rank()
        self.jobs: set[asyncio.Task[None]] = set()
        self.replacing: asyncio.Task[None] | None = None

    async def start(self, ranks: Sequence[int]) -> list[RemoteWorker]:
        """Start a job whose workers have these ranks, and connect them to the manager."""
        argv = ["-m", "aiompi.pool.spawned", str(self.concurrency), ",".join(map(str, ranks))]
        info = MPI.Info.Create({"on_failure": "continue"})
        comm = await MPI.COMM_SELF.Spawn(
            sys.executable, [*argv, *map(str, sys.path)], self.most_workers, info
        )
        channels = [Channel(comm, rank, is_manager=True) for rank in ranks]
        workers = []
        try:
            for channel in channels:
                hello, rank = Hello(*(await channel.receive())[0][1:]), channel.rank
                kill = partial(_kill, hello.pid)
                worker = RemoteWorker(channel, hello, rank, f"rank {rank}", kill)
                self.manager.connect(worker)
                workers.append(worker)
        except BaseException:
            for channel in channels:
                await channel.close()
            raise
        finally:
            job = asyncio.create_task(_disconnect(comm, workers), name="aiompi.Pool has a job")
            self.jobs.add(job)
            job.add_done_callback(self.jobs.discard)
        return workers

    def keep_replacing(self, initializer: PackedFunction | None) -> None:
        """From now on, replace each worker that is lost."""
        self.manager.expects_workers = True
        self.replacing = asyncio.create_task(
            self._keep_replacing(initializer), name="aiompi.Pool replaces workers"
        )

    def _missing(self) -> list[int]:
        return [rank for rank in range(self.most_workers) if rank not in self.manager.workers]

    def _expect_workers(self, expects: bool) -> None:
        self.manager.expects_workers = expects
        self.manager.changed.set()
        self.manager.dispatch()

    async def _keep_replacing(self, initializer: PackedFunction | None) -> None:
        current_scope.set(None)
        manager = self.manager
        try:
            while True:
                await manager.until(lambda: len(manager.workers) < self.most_workers)
                for pause in PAUSES:
                    await asyncio.sleep(pause)
                    if self.owner.closed or self.owner.peer_table.leaving:
                        return
                    ranks = self._missing()
                    try:
                        await self._replace(ranks, initializer)
                    except Exception as error:
                        log.warning("Pool: ranks %s could not be replaced: %r", ranks, error)
                        self._expect_workers(False)
                    else:
                        self._expect_workers(True)
                        break
                else:
                    log.error("Pool: replaces no more workers, after %d attempts", len(PAUSES))
                    return
        finally:
            self._expect_workers(False)

    async def _replace(self, ranks: list[int], initializer: PackedFunction | None) -> None:
        log.info("Pool: replacing ranks %s", ranks)
        workers = await self.start(ranks)
        try:
            if initializer is not None:
                ended: asyncio.Queue[PoolTask] = asyncio.Queue()
                for worker in workers:
                    task = PoolTask(initializer, pack(((), {}), ""), ended.put_nowait)
                    self.manager.start_on(worker, task)
                for _ in workers:
                    (await ended.get()).result()
        except BaseException:
            for worker in workers:
                worker.channel.post_close()
            raise
        for worker in workers:
            self.manager.activate(worker)

    def begin_closing(self) -> None:
        """Do nothing: the remaining tasks may need a replacement."""

    async def close(self, timeout: float | None) -> None:
        """Stop the manager, and end every worker."""
        if self.replacing is not None:
            self.replacing.cancel()
        await self.manager.stop(timeout)
        if tasks := self.jobs | ({self.replacing} if self.replacing else set()):
            await asyncio.wait(tasks, timeout=timeout)


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


async def _disconnect(comm: "MPI.Comm", workers: list[RemoteWorker]) -> None:
    """Once a job's workers have all stopped, release what connects it to this process."""
    for worker in workers:
        await asyncio.wait([worker.receiving])
        worker.channel.discard_unreceived()
    with suppress(MPIError):  # the manager has reported each death
        await comm.Disconnect()
