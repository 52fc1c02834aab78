"""What `Comm` tells about ranks that died, and how the survivors go on."""

from collections.abc import Iterable
from typing import Any, Self

from aiompi._util.arguments import at_least
from aiompi.comm.agree_shrink import agree, shrink, start_agreeing
from aiompi.comm.base import CommBase
from aiompi.comm.constructors import Made, Tag
from aiompi.comm.group import Group, group_of
from aiompi.core.constants import ANY_SOURCE
from aiompi.core.context import RankMap
from aiompi.core.operation import Operation
from aiompi.core.rank import Rank
from aiompi.core.requests import Request
from aiompi.errors import ArgumentTypeError, ErrorClass
from aiompi.recovery.state import Recovery


class NextDeath(Operation):
    """Done when any rank dies."""

    def arguments(self) -> str:
        return ""


class CommFaults(CommBase):
    """A job outlives a death only under ``--on-failure continue``.

    `Agree` and `Shrink` work on a revoked communicator, and whoever dies while they run. Those with
    one ``tag`` match in the order of their calls, whatever other collectives a rank has made. A
    rank takes part from the moment of its call, and cancelling it only ends its own wait.
    """

    def Revoke(self) -> None:
        """Make every operation on this communicator raise `RevokedError`, on every rank.

        That includes the pending ones, except a receive that has been matched. Messages that wait
        are dropped. One rank's call is enough, and it waits for nobody.
        """
        context = self._live()
        Recovery.of(Rank.of(context)).revoke(context)

    def Is_revoked(self) -> bool:
        """Poll once, and say whether this rank knows the communicator to be revoked."""
        context = self._live()
        context.engine.poll_now()
        return context.revoked

    def Get_failed(self) -> Group:
        """Poll once, and give the ranks known to have died, in the order in which we heard.

        In an intercommunicator they are those of the remote group.
        """
        context = self._live()
        context.engine.poll_now()
        members = context.targets.members
        return group_of(RankMap(context.owner, [members[r] for r in context.targets.dead_ranks()]))

    def Ack_failed(self, num_to_ack: int | None = None) -> int:
        """Acknowledge the first ``num_to_ack`` deaths of `Get_failed`, or all of them.

        Those no longer fail wildcard receives nor, once all ranks have acknowledged them, `Agree`.
        Returns how many are acknowledged in all.
        """
        context = self._live()
        count = len(context.targets.dead_ranks())
        if num_to_ack is not None:
            count = min(count, at_least(0, num_to_ack, "the num_to_ack", ErrorClass.ARG))
        context.acknowledged = max(context.acknowledged, count)
        return context.acknowledged

    async def wait_failed(self, known: Iterable[int] = ()) -> list[int]:
        """Wait until a rank that is not in ``known`` has died, and return all such ranks."""
        context = self._live()
        if not isinstance(known, Iterable):
            raise ArgumentTypeError(
                f"wait_failed on rank {context.rank}: known is {known!r}; give a list of ranks"
            )
        ignored = {context.check_rank("wait_failed", "known", rank, False) for rank in known}
        owner = Rank.of(context)
        if context.on_wait is not None:
            context.on_wait(ANY_SOURCE)
        await context.engine.yield_if_due()
        while not (news := sorted(set(context.targets.dead_ranks()) - ignored)):
            death = NextDeath(context.engine, "wait_failed", context.rank, 0, 0)
            owner.failures.waits[death] = None
            try:
                (await death.wait()).check(None)
            finally:
                del owner.failures.waits[death]
        return news

    def Agree(self, flag: int, *, tag: Tag = 0) -> Made[int]:
        """The bitwise AND of the living ranks' flags; in an intercommunicator, the remote ones'.

        All survivors get the same value, or the same error with that value as its ``flag``:
        `ProcFailedError` for deaths that some rank had not acknowledged, which `Get_failed` then
        shows everywhere, or `PeerLeftError` for a rank that left in place of calling.
        """
        return agree(self._live(), flag, tag)

    def Iagree(self, flag: Any, *, tag: Tag = 0) -> Made[Request]:
        """Start an `Agree` on a buffer of one integer, which the result replaces."""
        return start_agreeing(self._live(), flag, tag)

    def Shrink(self, *, tag: Tag = 0) -> Made[Self]:
        """A communicator of the ranks that have neither died nor left, in their order.

        All survivors get the same one, without topology or attributes. It may hold a rank that died
        during the call. If a rank cancels the call, the others' new communicator is revoked.
        """
        return shrink(self._live(), "Shrink", tag, self._shrunken_kind())

    def Ishrink(self, *, tag: Tag = 0) -> Made[tuple[Self, Request]]:
        """Start a `Shrink`. The new communicator is null until the request is complete."""
        return shrink(self._live(), "Ishrink", tag, self._shrunken_kind())

    def _shrunken_kind(self) -> Any:
        comm: Any = self
        return comm._plain_kind() if comm.is_topo else type(self)
