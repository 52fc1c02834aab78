"""``Disconnect``: free a communicator, and end the vcs between jobs that nothing else needs.

Once all ranks have called, each finishes its sends and says which members it still needs. Two
processes part if neither needs the other, so both ends decide alike. From its word until its vcs
have ended, a rank makes no new communicator with those guests.
"""

import logging
from collections.abc import Callable, Iterable

from aiompi._util.coroutine import multiphase
from aiompi.comm.attributes import delete_attributes
from aiompi.comm.base import ORDINARY, CommBase
from aiompi.comm.constructors import Made, Tag, agreeing, call_on, gathering, release
from aiompi.comm.intercomm import Runs, from_runs, to_runs
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.context import Context
from aiompi.core.operation import Operation
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank
from aiompi.core.receive import Discard
from aiompi.core.wait_set import WaitSet
from aiompi.dynamic.remote_processes import RemoteProcesses
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError, PeerLeftError, ProcFailedError

log = logging.getLogger("aiompi")

NAME = "Disconnect"
CHECK_INTERVALS = (50e-6, 0.02)
DROP_INTERVAL = 0.05


class ConditionWait(Operation):
    """Done when ``condition`` holds. It is looked at from polls, less and less often."""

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


async def await_partings(guests: RemoteProcesses, processes: Iterable[int], name: str) -> None:
    """Wait until no ``Disconnect`` is busy with any of ``processes``."""
    await until(guests.owner, name, lambda: guests.disconnecting.isdisjoint(processes))


class DisconnectCall:
    """One rank's part in ``Disconnect``."""

    def __init__(self, handle: CommBase, context: Context, tag: Tag) -> None:
        self.handle, self.context, self.owner = handle, context, Rank.of(context)
        self.members = (context.both or context).rank_map.members
        self.spare: set[int] = set()
        """The guests that this rank does not need any more."""
        self.dropping = False
        self.arrive = agreeing(context, NAME, tag, lambda: ("", 0), max)
        self.decide = gathering(context, NAME, tag, self._share_needs, lambda seed, needs: needs)

    @property
    def guests(self) -> RemoteProcesses | None:
        """None if this rank has never been connected to another job."""
        return self.owner.extension(RemoteProcesses)

    def _peers(self, processes: Iterable[int]) -> list[Peer]:
        peers = self.owner.connections.peers
        return [peers[process] for process in processes if process in peers]

    def _is_settled(self) -> bool:
        """Whether our sends are out, and each vc is one that its other end knows of."""
        for peer in self._peers(self.members):
            calling = peer.vc is not None and not (peer.vc.open or peer.ended)
            if calling or any(
                send.context == self.context.id for send in peer.send_queue.active_sends()
            ):
                return False
        return True

    def _drop_unreceived(self) -> None:
        """A sender may be waiting for a receive that now will never come."""
        context, count = self.context, 0
        if not self.dropping:
            return
        while context.peek(posting := context.new_probe(Discard, NAME, ANY_SOURCE, ANY_TAG)):
            context.post(context.queues, posting)
            count += 1
        if count:
            log.warning(
                "rank %d disconnected a communicator, and never received %d of its messages",
                *(self.owner.identity.rank, count),
            )
        context.engine.call_later(DROP_INTERVAL, self._drop_unreceived)

    def _share_needs(self, seed: int) -> Runs:
        guests = self.guests
        if guests is None:
            return []
        foreign = set(filter(guests.is_remote, self.members))
        self.spare = foreign - guests.needed(ignore=self.context) - guests.disconnecting
        guests.disconnecting |= self.spare
        self.owner.contexts.disconnecting.add(
            self.context.id
        )  # a farewell from now on need not mean a leave
        return to_runs(sorted(foreign - self.spare))

    async def run(self) -> None:
        """Go through the phases."""
        try:
            needs = await self._agree()
        except (PeerLeftError, ProcFailedError) as error:
            # A death may have made the others leave, and a leave may have come to light first.
            dead = self.context.targets.dead_ranks() or self.context.rank_map.dead_ranks()
            delete_attributes(self.handle, self.context)
            self._free(set())
            if isinstance(error, ProcFailedError):
                raise
            if dead:
                why = f"{call_on(NAME, self.context)}: rank {', '.join(map(str, dead))} died"
                raise ProcFailedError(why, dead) from None
            return
        leaving = {
            member
            for member, runs in zip(self.members, needs, strict=True)
            if member in self.spare and self.owner.process not in from_runs(runs)
        }
        await self._end_vcs(leaving)

    async def _agree(self) -> list[Runs]:
        await self.arrive
        self.dropping = True
        self.context.engine.call_later(DROP_INTERVAL, self._drop_unreceived)
        try:
            await until(self.owner, NAME, self._is_settled)
            needs: list[Runs] = await self.decide
            delete_attributes(self.handle, self.context)
        except BaseException:
            self._unmark()
            raise
        finally:
            self.dropping = False
        return needs

    def _unmark(self) -> None:
        if self.guests is not None:
            self.guests.disconnecting -= self.spare
            self.owner.contexts.disconnecting.discard(self.context.id)
        self.spare = set()
        for posting in self.context.queues.waiting_receives():
            self.context.fail_if_unmatchable(posting)

    async def _end_vcs(self, leaving: set[int]) -> None:
        """Swap farewells, so that each end has all that the other sent. It can't be cancelled."""
        engine = self.context.engine
        peers = [peer for peer in self._peers(leaving) if peer.vc is not None and peer.vc.open]
        patience_ends = engine.now() + self.owner.settings.grace
        for peer in peers:
            peer.send_queue.close(False)
            peer.send_queue.flush()

        def have_ended() -> bool:
            for peer in peers:
                heard = peer.gone_error is not None or engine.now() > patience_ends
                if heard and not (peer.ended or peer.dismissed) and peer.send_queue.is_flushed():
                    peer.dismiss()
            if not all(peer.ended for peer in peers):
                return False
            self._free(leaving)
            return True

        ending = ConditionWait(self.owner, NAME, have_ended)
        if not ending.done:
            await WaitSet([ending], 1).later(None)
            ending.check(None)

    def _free(self, leaving: set[int]) -> None:
        context, guests = self.context, self.guests
        all_parted = leaving.issuperset(context.targets.members)
        for posting in context.queues.waiting_receives():
            if all_parted or isinstance(context.unmatchable_error(posting), PeerLeftError):
                why = f"{posting.describe()} did not complete: its communicator was disconnected"
                posting.abandon(MPIError(why, ErrorClass.PENDING))
        self._unmark()
        if not context.freed:
            release(context)
        if guests is not None:
            for process in leaving:
                guests.forget(process)
            guests.forget_gone()


def comm_disconnect(handle: CommBase, tag: Tag) -> Made[None]:
    """``Comm.Disconnect``."""
    context = handle._live()
    if handle._role != ORDINARY:
        raise ArgumentValueError(
            "COMM_WORLD and COMM_SELF can't be disconnected; leave the job instead", ErrorClass.COMM
        )
    parting = DisconnectCall(handle, context, tag)
    return multiphase(parting.run, parting.arrive, parting.decide)
