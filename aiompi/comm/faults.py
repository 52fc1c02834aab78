"""Fault tolerance: the methods that report dead ranks, and let the survivors go on (ULFM)."""

from collections.abc import Iterable
from typing import Any, Self

from aiompi._util.arguments import at_least
from aiompi.comm.agree_shrink import agree, shrink, start_agreeing
from aiompi.comm.base import CommBase
from aiompi.comm.constructors import Pending, Tag
from aiompi.comm.group import Group, group_of
from aiompi.core.constants import ANY_SOURCE
from aiompi.core.context import RankMap
from aiompi.core.operation import Operation
from aiompi.core.rank import Rank
from aiompi.core.requests import Request
from aiompi.errors import ArgumentTypeError, ErrorClass
from aiompi.recovery.state import Recovery


class DeathWait(Operation):
    """Completes when any process dies."""

    def arguments(self) -> str:
        return ""


class CommFaults(CommBase):
    """The fault-tolerance methods. A job survives a death only under ``--on-failure continue``.

    A rank has died when its process ends without leaving, or when an exception ends its session. A
    rank that is only slow or stopped is waited for. After a death, an operation that needs the dead
    rank raises `ProcFailedError`. A collective may succeed on some ranks and fail on others.
    """

    def Revoke(self) -> None:
        """Make every operation on this communicator raise `RevokedError`, on every rank.

        One rank's call is enough, and it does not wait. Pending operations fail too, except for
        receives that are already matched. Messages that were not received are dropped. `Agree` and
        `Shrink` still work, and windows that were created from the communicator are not affected.
        """
        context = self._live()
        Recovery.of(Rank.of(context)).revoke(context)

    def Is_revoked(self) -> bool:
        """Poll once, and return whether this rank knows that the communicator is revoked."""
        context = self._live()
        context.engine.poll_now()
        return context.revoked

    def Get_failed(self) -> Group:
        """Poll once, and return the group of the ranks that are known to have died.

        They are in the order in which this rank learned of their deaths. In an intercommunicator
        they are ranks of the remote group.
        """
        context = self._live()
        context.engine.poll_now()
        members = context.targets.members
        return group_of(RankMap(context.owner, [members[r] for r in context.targets.dead_ranks()]))

    def Ack_failed(self, num_to_ack: int | None = None) -> int:
        """Acknowledge deaths, so that they no longer fail wildcard receives and probes.

        Once all ranks have acknowledged a death, it no longer fails `Agree` either. The call is
        local.

        Args:
            num_to_ack: How many ranks of `Get_failed` to acknowledge, from the first. None means
                all.

        Returns:
            The number of deaths that are acknowledged in all.
        """
        context = self._live()
        count = len(context.targets.dead_ranks())
        if num_to_ack is not None:
            count = min(count, at_least(0, num_to_ack, "the num_to_ack", ErrorClass.ARG))
        context.acknowledged = max(context.acknowledged, count)
        return context.acknowledged

    async def wait_failed(self, known: Iterable[int] = ()) -> list[int]:
        """Wait until a rank that is not in ``known`` has died.

        Args:
            known: The ranks whose deaths the caller has already handled.

        Returns:
            The dead ranks that are not in ``known``, in ascending order.

        If cancelled, it only stops waiting.
        """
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
        while not (died := sorted(set(context.targets.dead_ranks()) - ignored)):
            death = DeathWait(context.engine, "wait_failed", context.rank, 0, 0)
            owner.failures.waits[death] = None
            try:
                (await death.wait()).check(None)
            finally:
                del owner.failures.waits[death]
        return died

    def Agree(self, flag: int, *, tag: Tag = 0) -> Pending[int]:
        """Agree on the bitwise AND of the living ranks' flags. Collective.

        It works on a revoked communicator, and whichever ranks die during the call. All survivors
        get the same value, or the same error with that value in its ``flag`` attribute. `Agree` and
        `Shrink` calls with one ``tag`` match in the order of calling, independently of other
        collectives.

        Args:
            flag: This rank's int.
            tag: Separates this call from concurrent agreements on the communicator.

        Returns:
            The AND of the flags. In an intercommunicator, of the remote group's flags.

        Raises:
            ProcFailedError: A rank died, and not every rank had called `Ack_failed` for it.
                `Get_failed` then shows it on every rank.
            PeerLeftError: A rank left the job without calling.
            MismatchError: Another rank called `Shrink` here, or gave an invalid argument.

        If cancelled, only this rank's wait ends. It takes part from the moment of the call, so the
        others still get their result.
        """
        return agree(self._live(), flag, tag)

    def Iagree(self, flag: Any, *, tag: Tag = 0) -> Pending[Request]:
        """Start an `Agree`. Collective.

        Args:
            flag: A writable buffer of one integer. The result replaces its value.
            tag: Separates this call from concurrent agreements on the communicator.

        Returns:
            A request that completes, or raises, as `Agree` does.

        If cancelled, the others still get their result, and ``flag`` is left unchanged.
        """
        return start_agreeing(self._live(), flag, tag)

    def Shrink(self, *, tag: Tag = 0) -> Pending[Self]:
        """Create a communicator of the ranks that have neither died nor left. Collective.

        It works on a revoked communicator, and whichever ranks die during the call.

        Args:
            tag: Separates this call from concurrent agreements on the communicator.

        Returns:
            The same communicator on all survivors, in their old order, without topology or
            attributes. It may include a rank that died during the call.

        Raises:
            ProcFailedError: In an intercommunicator, no rank of the remote group is left.
            MismatchError: Another rank called `Agree` here.

        If cancelled, the others still get their communicator, and it is revoked.
        """
        return shrink(self._live(), "Shrink", tag, self._class_after_shrink())

    def Ishrink(self, *, tag: Tag = 0) -> Pending[tuple[Self, Request]]:
        """Start a `Shrink`, which explains the argument. Collective.

        Returns:
            The new communicator, and a request. The communicator is null until the request is
            complete.

        If cancelled, the others still get their communicator, and it is revoked.
        """
        return shrink(self._live(), "Ishrink", tag, self._class_after_shrink())

    def _class_after_shrink(self) -> Any:
        comm: Any = self
        return comm._class_without_topology() if comm.is_topo else type(self)
