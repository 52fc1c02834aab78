"""``Disconnect``: free a communicator, and close the connections to other jobs that nothing needs.

Once all ranks have called, each finishes its sends, and tells the others which remote members it
still needs. Two processes disconnect if neither needs the other, so both ends decide alike. From
then until the connection has closed, a rank creates no new communicator with that process.
"""

import logging
from collections.abc import Callable, Iterable
from functools import partial

from aiompi._util.coroutine import multiphase
from aiompi.comm.attributes import delete_attributes
from aiompi.comm.base import ORDINARY, CommBase
from aiompi.comm.constructors import (
    Pending,
    Tag,
    allgather_call,
    call_name,
    release,
    same_arguments_call,
)
from aiompi.comm.intercomm import Runs, from_runs, to_runs
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.context import Context
from aiompi.core.leave import CHECK_INTERVALS
from aiompi.core.operation import Operation, WaitSet
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank
from aiompi.core.receive import Discard
from aiompi.dynamic.remote_processes import RemoteProcesses
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError, PeerLeftError, ProcFailedError
from aiompi.recovery.closing import DISCONNECTING, OPEN, Closings

log = logging.getLogger("aiompi")

NAME = "Disconnect"
DROP_INTERVAL = 0.05
STALL_TIME = 2.0
"""Seconds for which a message may stay unreceived before all ranks have called."""


class ConditionWait(Operation):
    """Completes when ``condition`` holds. It is checked from polls, at growing intervals."""

    def __init__(self, owner: Rank, name: str, condition: Callable[[], bool]) -> None:
        super().__init__(owner.engine, name, owner.identity.rank, 0, 0)
        self.condition = condition
        owner.waits[self] = None
        self.watch(lambda: owner.waits.pop(self))
        self._check(CHECK_INTERVALS[0])

    def arguments(self) -> str:
        return ""

    def _check(self, interval: float) -> None:
        if self.done:
            return
        if self.condition():
            self.finish(None)
        else:
            later = min(2 * interval, CHECK_INTERVALS[1])
            self.engine.call_later(interval, lambda: self._check(later))


async def until(owner: Rank, name: str, condition: Callable[[], bool]) -> None:
    """Wait until ``condition`` holds. It still does when this returns."""
    while not condition():
        await ConditionWait(owner, name, condition).later(None)


async def wait_for_disconnects(
    remote_processes: RemoteProcesses, processes: Iterable[int], name: str
) -> None:
    """Wait until no ``Disconnect`` is busy with any of ``processes``."""
    await until(
        remote_processes.owner, name, lambda: remote_processes.disconnecting.isdisjoint(processes)
    )


class DisconnectCall:
    """One rank's part in ``Disconnect``."""

    def __init__(self, handle: CommBase, context: Context, tag: Tag) -> None:
        self.handle, self.context, self.owner = handle, context, Rank.of(context)
        self.members = (context.both or context).rank_map.members
        self.unneeded: set[int] = set()
        """The remote processes that this rank does not need any more."""
        self.arriving = self.dropping = False
        self.arrive = same_arguments_call(context, NAME, tag, lambda: ("", 0), max)
        self.decide = allgather_call(
            context, NAME, tag, self._share_needs, lambda seed, needs: needs
        )

    @property
    def remote_processes(self) -> RemoteProcesses | None:
        """None if this rank has never been connected to another job."""
        return self.owner.extension(RemoteProcesses)

    def _peers(self, processes: Iterable[int]) -> list[Peer]:
        peers = self.owner.connections.peers
        return [peers[process] for process in processes if process in peers]

    def _sends_are_done(self) -> bool:
        """Whether our sends are complete, and no connection to a member is half open."""
        for peer in self._peers(self.members):
            connecting = peer.vc is not None and not (peer.vc.open or peer.ended)
            if connecting or any(
                send.context == self.context.id for send in peer.send_queue.active_sends()
            ):
                return False
        return True

    def _check_for_stall(self, oldest_before: object) -> None:
        """Begin to drop if nothing is being received, since a sender can't call while it waits."""
        context = self.context
        if self.arriving:
            oldest = context.peek(context.new_probe(Discard, NAME, ANY_SOURCE, ANY_TAG))
            if oldest is not None and oldest is oldest_before:
                self._start_dropping()
            else:
                context.engine.call_later(STALL_TIME, partial(self._check_for_stall, oldest))

    def _start_dropping(self) -> None:
        if not self.dropping:
            self.dropping = True
            self.context.engine.call_later(DROP_INTERVAL, self._drop_unreceived)

    def _drop_unreceived(self) -> None:
        """A sender may be waiting for a receive that now will never come."""
        context, count = self.context, 0
        if not self.dropping:
            return
        while context.peek(receive := context.new_probe(Discard, NAME, ANY_SOURCE, ANY_TAG)):
            context.post(context.queues, receive)
            count += 1
        if count:
            log.warning(
                "rank %d disconnected a communicator, and never received %d of its messages",
                *(self.owner.identity.rank, count),
            )
        context.engine.call_later(DROP_INTERVAL, self._drop_unreceived)

    def _share_needs(self, seed: int) -> Runs:
        remote_processes = self.remote_processes
        if remote_processes is None:
            return []
        remote = set(filter(remote_processes.is_remote, self.members))
        self.unneeded = (
            remote - remote_processes.needed(ignore=self.context) - remote_processes.disconnecting
        )
        remote_processes.disconnecting |= self.unneeded
        self.owner.contexts.disconnecting.add(self.context.id)  # CLOSE no longer means a leave
        return to_runs(sorted(remote - self.unneeded))

    async def run(self) -> None:
        """Run the phases. Meanwhile the other members' receives from this rank end."""
        closings = self.owner.extension(Closings)
        if closings is None:
            return await self._run_phases()
        closings.announce(self.context, DISCONNECTING)
        try:
            return await self._run_phases()
        finally:
            if not self.context.freed:
                closings.announce(self.context, OPEN)

    async def _run_phases(self) -> None:
        try:
            needs = await self._agree()
        except (PeerLeftError, ProcFailedError) as error:
            # A death may have made the others leave, and a leave may have been noticed first.
            dead = self.context.targets.dead_ranks() or self.context.rank_map.dead_ranks()
            delete_attributes(self.handle, self.context)
            self._free(set())
            if isinstance(error, ProcFailedError):
                raise
            if dead:
                why = f"{call_name(NAME, self.context)}: rank {', '.join(map(str, dead))} died"
                raise ProcFailedError(why, dead) from None
            return
        closing = {
            member
            for member, runs in zip(self.members, needs, strict=True)
            if member in self.unneeded and self.owner.process not in from_runs(runs)
        }
        await self._close_connections(closing)

    async def _agree(self) -> list[Runs]:
        self.arriving, closings = True, self.owner.extension(Closings)
        if closings is not None and self.context in closings.theirs:  # two separate programs
            self._check_for_stall(None)
        try:
            await self.arrive
        finally:
            self.arriving = self.dropping = False
        self._start_dropping()
        try:
            await until(self.owner, NAME, self._sends_are_done)
            needs: list[Runs] = await self.decide
            delete_attributes(self.handle, self.context)
        except BaseException:
            self._reset()
            raise
        finally:
            self.dropping = False
        return needs

    def _reset(self) -> None:
        if self.remote_processes is not None:
            self.remote_processes.disconnecting -= self.unneeded
            self.owner.contexts.disconnecting.discard(self.context.id)
        self.unneeded = set()
        for receive in self.context.queues.waiting_receives():
            self.context.fail_if_unmatchable(receive)

    async def _close_connections(self, closing: set[int]) -> None:
        """Exchange CLOSE, so that each end gets all that the other sent. It can't be cancelled."""
        engine = self.context.engine
        peers = [peer for peer in self._peers(closing) if peer.vc is not None and peer.vc.open]
        deadline = engine.now() + self.owner.settings.grace
        for peer in peers:
            peer.send_queue.close(False)
            peer.send_queue.flush()

        def have_ended() -> bool:
            for peer in peers:
                has_answered = peer.gone_error is not None or engine.now() > deadline
                if (
                    has_answered
                    and not (peer.ended or peer.dismissed)
                    and peer.send_queue.is_flushed()
                ):
                    peer.dismiss()
            if not all(peer.ended for peer in peers):
                return False
            self._free(closing)
            return True

        ending = ConditionWait(self.owner, NAME, have_ended)
        if not ending.done:
            await WaitSet([ending], 1).later(None)
            ending.check(None)

    def _free(self, closing: set[int]) -> None:
        context, remote_processes = self.context, self.remote_processes
        all_disconnected = closing.issuperset(context.targets.members)
        for receive in context.queues.waiting_receives():
            if all_disconnected or isinstance(context.unmatchable_error(receive), PeerLeftError):
                why = f"{receive.describe()} did not complete: its communicator was disconnected"
                receive.abandon(MPIError(why, ErrorClass.PENDING))
        self._reset()
        if not context.freed:
            release(context)
        if remote_processes is not None:
            for process in closing:
                remote_processes.forget(process)
            remote_processes.forget_gone()


def comm_disconnect(handle: CommBase, tag: Tag) -> Pending[None]:
    """``Comm.Disconnect``."""
    context = handle._live()
    if handle._role != ORDINARY:
        raise ArgumentValueError(
            "COMM_WORLD and COMM_SELF can't be disconnected; leave the job instead", ErrorClass.COMM
        )
    disconnect_call = DisconnectCall(handle, context, tag)
    return multiphase(disconnect_call.run, disconnect_call.arrive, disconnect_call.decide)
