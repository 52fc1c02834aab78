"""`Pool.listen`: accepts workers, and hands them to the pool's manager."""

import asyncio
import itertools
import logging
import math
from typing import Any

from aiompi.errors import MPIError
from aiompi.pool.manager import PoolManager
from aiompi.pool.protocol import HELLO, Channel, Hello
from aiompi.pool.tasks import RemoteWorker
from aiompi.runtime.client_server import Connection, Listener

log = logging.getLogger("aiompi")


class Gateway:
    """Owns the listener, and the connection to each worker."""

    usual_workers, most_workers = 1, math.inf

    def __init__(self, manager: PoolManager, listener: Listener) -> None:
        self.manager, self.listener = manager, listener
        manager.address, manager.expects_workers = listener.address, True
        self.ranks = itertools.count()
        self.connections: dict[asyncio.Task[None], Connection] = {}
        self.accepting = asyncio.create_task(self._accept(), name="aiompi.Pool accepts workers")
        self.accepting.add_done_callback(lambda _: listener.close())
        log.info("Pool: listening for workers at %s", listener.address)

    async def _accept(self) -> None:
        while True:
            connection = await self.listener.accept()
            task = asyncio.create_task(self._admit(connection), name="aiompi.Pool has a worker")
            self.connections[task] = connection
            task.add_done_callback(lambda task: self.connections.pop(task).abort())

    async def _admit(self, connection: Connection) -> None:
        channel = Channel(connection.comm, 0, is_manager=True)
        label = f"worker {connection.pid} on {connection.host}"
        try:
            hello = _checked_hello(await channel.receive())
        except MPIError as error:
            log.warning("Pool: %s could not join: %s", label, error)
            return
        if self.manager.closed:
            return
        worker = RemoteWorker(channel, hello, next(self.ranks), label, connection.abort)
        self.manager.connect(worker)
        self.manager.activate(worker)
        await asyncio.wait([worker.receiving])
        if worker.has_closed:
            await connection.close()

    def begin_closing(self) -> None:
        """Accept no more workers."""
        self.accepting.cancel()
        self.listener.close()
        self.manager.expects_workers = False
        self.manager.changed.set()

    async def close(self, timeout: float | None) -> None:
        """Stop the manager, and end every connection."""
        try:
            await self.manager.stop(timeout)
        finally:
            for task in self.connections:
                task.cancel()
            await asyncio.wait([self.accepting, *self.connections])


def _checked_hello(message: Any) -> Hello:
    match message:
        case [(kind, int(concurrency), int(), str(), str(), int(), dict() | None as names)]:
            texts = [*names, *names.values()] if names else []
            if kind == HELLO and concurrency > 0 and all(type(each) is str for each in texts):
                return Hello(*message[0][1:])
    raise MPIError("it is not a worker of a pool")
