"""The public `checkpoint`. `aiompi.recovery.checkpoint` has the protocol."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

from aiompi._util.coroutine import with_asyncio
from aiompi.comm.base import simulated_rank
from aiompi.comm.communicator import COMM_WORLD
from aiompi.core.rank import Rank
from aiompi.errors import MPIError
from aiompi.recovery.checkpoint import Checkpoint
from aiompi.runtime.session import Session, describe_waits


class SessionEnvironment:
    """The `CheckpointEnvironment` of a real process."""

    def __init__(self) -> None:
        assert Session.current is not None
        self.session = Session.current

    def reattach(self) -> None:
        self.session.attach()

    async def renew(self) -> None:
        rank, launcher = self.session.rank, self.session.launcher
        rank.engine.detach()  # the launcher's channel stays unread until the new session
        rank.engine.attach(asyncio.get_running_loop())
        await launcher.renew(rank.connections.card(), describe_waits)
        rank.connections.fetch_secret = functools.cache(launcher.secret)

    def drop_out(self) -> None:
        self.session.close(clean=False)


@contextlib.asynccontextmanager
async def checkpoint() -> AsyncIterator[None]:
    """Close all transports of this rank for the length of a block. Collective over the world.

    Use it around a tool that saves the process and can't save open sockets or shared rings. aiompi
    saves nothing itself, and the channel to the launcher stays open::

        async with aiompi.checkpoint():
            save_state()

    Messages that are being transferred arrive first. Unmatched messages, posted receives,
    communicators, windows and their locks are kept, in order, and window memory stays mapped.
    Operations of other tasks wait until the block ends. It ends once it has on every rank. The
    transports then start again with new addresses and a new secret.

    Raises:
        MPIError: On entry, if a rank is gone or cancels the call, or has an open port, a published
            name or a connection to another job. The job then goes on as before. Inside the block,
            for each operation that the calling task starts.
        ProcFailedError: A rank died inside the block. The transports can't be started again, so
            this rank has left the job.

    If cancelled before all ranks have called, it fails on the others and nothing changes. After
    that, the transports start again in the background.
    """
    async with contextlib.AsyncExitStack() as stack:
        block = await with_asyncio(_enter_block())
        stack.push_async_exit(lambda *details: with_asyncio(block.__aexit__(*details)))
        yield


async def _enter_block() -> Any:
    rank = Rank.of(COMM_WORLD._live())
    while isinstance(earlier := rank.checkpoint, Checkpoint):
        if earlier.driver is None or not earlier.block_over.is_set():
            raise MPIError(
                f"checkpoint on rank {rank.identity.rank}: it is in a checkpoint already"
            )
        await asyncio.wait([earlier.driver])
        COMM_WORLD._live()
    block = Checkpoint(rank, simulated_rank.get() or SessionEnvironment()).block()
    await block.__aenter__()
    return block
