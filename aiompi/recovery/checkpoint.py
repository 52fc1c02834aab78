"""The checkpoint protocol: shut every transport down for a while, and lose no message.

Peers and their queues stay as they are. Only the connections under them are replaced. The steps:

1. The ranks agree that all have called. Each stops opening connections, and waits for the payloads
   that are being transferred.
2. They agree again, so every connection is now known at both ends. Up to here the call can fail or
   be cancelled without harm.
3. Each connection is paused between two frames and closed, and the transports shut down.
4. After the block the transports start, and the launcher exchanges the new business cards. That
   needs every rank. If one is gone by then, the others leave the job too.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

from aiompi._util.coroutine import locked
from aiompi.core.leave import CHECK_INTERVALS
from aiompi.core.peer import CONTROL_CONTEXT
from aiompi.core.rank import Rank
from aiompi.core.send import Send
from aiompi.errors import ErrorClass, MPIError, PeerLeftError, ProcFailedError
from aiompi.recovery.agreement import AgreementResult
from aiompi.recovery.state import AgreementWait, Recovery

log = logging.getLogger("aiompi")

TAG = "aiompi.checkpoint"
NO_RESTART = "so the transports can't be started again, and this rank has left the job"


class CheckpointEnvironment(Protocol):
    """What a checkpoint needs from the session, or from the simulation."""

    def reattach(self) -> None:
        """Have the engine watch the transports that it has now."""

    async def renew(self) -> None:
        """Publish the rank's new card, and wait until every rank has."""

    def drop_out(self) -> None:
        """Leave the job as a failed rank."""


def _lost_ranks_error(
    rank: Rank, dead: list[int], left: list[int], consequence: str
) -> MPIError | None:
    start = f"checkpoint on rank {rank.identity.rank}: rank {', '.join(map(str, dead or left))}"
    if dead:
        return ProcFailedError(f"{start} died, {consequence}", dead)
    return PeerLeftError(f"{start} has left the job, {consequence}") if left else None


class Checkpoint:
    """One rank's part in one checkpoint. From step 2 on it runs in a task, ``driver``."""

    def __init__(self, rank: Rank, environment: CheckpointEnvironment) -> None:
        self.rank = rank
        self.environment = environment
        self.second_tag = ""
        """Set once the first agreement has succeeded."""
        self.withdrawn = False
        self.task: asyncio.Task[Any] | None = None
        """The task that is inside the block."""
        self.driver: asyncio.Task[None] | None = None
        self.is_shut_down: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.block_over = asyncio.Event()

    def _agree(self, tag: str, objection: str = "") -> AgreementWait:
        world = self.rank.world
        return Recovery.of(self.rank).decide(
            world, "checkpoint", tag, self._check_result, -1, objection
        )

    def _check_result(self, wait: AgreementWait, result: AgreementResult) -> None:
        why = "and a checkpoint takes every rank of the world"
        if error := _lost_ranks_error(self.rank, list(result.dead), list(result.left), why):
            raise error
        if result.objection:
            raise MPIError(f"checkpoint on rank {wait.rank} failed: {result.objection}")
        if not self.second_tag:
            self.second_tag = f"{TAG} {wait.round.key[2]}"
            if self.withdrawn:
                self._withdraw()

    def _withdraw(self) -> None:
        self.withdrawn = True
        if self.second_tag and not self.rank.closed:
            self._agree(self.second_tag, f"rank {self.rank.identity.rank} cancelled its call")

    def _objection(self) -> str:
        other_jobs = self.rank.connections.other_jobs
        if other_jobs is not None and not other_jobs.disconnect_unused():
            return (
                f"rank {self.rank.identity.rank} is connected to another job, or has a port open; "
                "disconnect first"
            )
        return ""

    async def _until(self, condition: Callable[[], bool]) -> None:
        interval = CHECK_INTERVALS[0]
        while not condition():
            await asyncio.sleep(interval)
            interval = min(2 * interval, CHECK_INTERVALS[1])
            if self.rank.closed:
                raise MPIError("checkpoint did not complete: this rank left the job")

    async def prepare(self) -> None:
        """Step 1, in the caller's task. Then start the driver."""
        rank = self.rank
        try:
            (await self._agree(TAG, self._objection()).wait()).check(None)
            rank.peer_table.may_connect = False
            moving = {
                message
                for peer in rank.connections.peers.values()
                for message in peer.rendezvous.in_transfer()
            }
            await self._until(
                lambda: all(peer.is_settled(moving) for peer in rank.connections.peers.values()),
            )
            handlers = [
                queues.handler for queues in rank.peer_table.queue_table.by_context.values()
            ]
            await self._until(lambda: not any(each and each.is_moving() for each in handlers))
        except BaseException:
            self._withdraw()
            self._allow_connections()
            rank.checkpoint = None
            raise
        self.driver = asyncio.create_task(locked(self._drive(self._agree(self.second_tag))))

    def _error_if_rank_gone(self) -> MPIError | None:
        rank = self.rank
        left = [
            peer.identity.rank
            for peer in rank.connections.peers.values()
            if peer.gone_error is not None and peer.identity.job == rank.identity.job
        ]
        return _lost_ranks_error(rank, rank.world.rank_map.dead_ranks(), left, NO_RESTART)

    def _allow_connections(self) -> None:
        self.rank.peer_table.may_connect = True
        if not self.rank.closed:
            for peer in list(self.rank.connections.peers.values()):
                peer.connect_if_needed()

    async def _drive(self, wait: AgreementWait) -> None:
        rank = self.rank

        def decided() -> bool:
            if self._error_if_rank_gone() is not None and not rank.peer_table.may_connect:
                self._allow_connections()  # the agreement may need a new leader
            return wait.done

        try:
            await self._until(decided)
            wait.check(None)
            try:
                await self._shut_down()
                await self.block_over.wait()
                await self._start_again()
            except BaseException as error:
                rank.failure = rank.failure or MPIError(
                    f"this rank can no longer communicate: {str(error) or 'it left a checkpoint'}",
                    ErrorClass.INTERN,
                )
                self.environment.drop_out()
                raise
        finally:
            rank.checkpoint = None
            self._allow_connections()

    def _unsent_control_messages(self) -> set[Send]:
        peers = [peer for peer in self.rank.connections.peers.values() if peer.vc is not None]
        return {
            send
            for peer in peers
            for send in peer.send_queue.active_sends()
            if send.context == CONTROL_CONTEXT
        }

    async def _shut_down(self) -> None:
        rank = self.rank

        def at_rest() -> bool:
            if (error := self._error_if_rank_gone()) is not None:
                raise error
            return all([peer.try_pause() for peer in list(rank.connections.peers.values())])  # noqa: C419

        # A paused connection sends nothing, and another rank may still need our COMMIT.
        unsent = self._unsent_control_messages()
        await self._until(lambda: unsent.isdisjoint(self._unsent_control_messages()))
        await self._until(at_rest)
        rank.engine.detach()
        rank.engine.transports = []
        rank.connections.suspend()
        self.environment.reattach()
        self.is_shut_down.set_result(None)

    async def _start_again(self) -> None:
        rank = self.rank
        rank.poll_thoroughly()
        if (error := self._error_if_rank_gone()) is not None:
            raise error
        try:
            rank.connections.restart()
        except OSError as cause:
            raise MPIError(f"a transport can't be started after the checkpoint: {cause}") from cause
        try:
            await self.environment.renew()
        except ProcFailedError as cause:  # reworded, because its text is about joining a job
            raise _lost_ranks_error(rank, cause.ranks, [], NO_RESTART) or cause from None
        rank.engine.detach()
        rank.connections.resume()
        self.environment.reattach()

    def enter_block(self) -> None:
        """Make the calling task's own operations fail. They would wait for the block's end."""
        self.task = asyncio.current_task()
        self.rank.peer_table.anyone_gone = True  # so that each new receive is checked
        for context in self.rank.contexts.values():
            context.restricted = True

    def leave_block(self) -> None:
        """Let the driver go on."""
        self.task = None
        for context in self.rank.contexts.values():
            context.restricted = context.revoked
        self.block_over.set()

    async def finish(self, timeout: float | None) -> None:
        """End the block, and wait up to ``timeout`` seconds for the transports to restart."""
        self.leave_block()
        if self.driver is not None:
            await asyncio.wait([self.driver], timeout=timeout)
            if self.driver.cancel():
                await asyncio.wait([self.driver])

    @contextlib.asynccontextmanager
    async def block(self) -> AsyncIterator[None]:
        """Run all steps. The transports are shut down inside the ``async with`` block."""
        self.rank.checkpoint = self
        await self.prepare()
        driver = self.driver
        assert driver is not None
        try:
            try:
                await asyncio.wait([self.is_shut_down, driver], return_when=asyncio.FIRST_COMPLETED)
                if driver.done():
                    driver.result()
                self.enter_block()
                yield
            except Exception:
                self.leave_block()
                await asyncio.shield(driver)
                raise
            self.leave_block()
            await asyncio.shield(driver)
        except BaseException:
            if not driver.done():
                self.leave_block()
                driver.add_done_callback(_log_failure)
            raise


def _log_failure(driver: "asyncio.Task[None]") -> None:
    if not driver.cancelled() and driver.exception() is not None:
        log.error("after its cancellation: %s", driver.exception())
