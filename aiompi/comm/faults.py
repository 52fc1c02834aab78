"""What `Comm` tells about ranks that died."""

from collections.abc import Iterable

from aiompi.comm.facet import Facet
from aiompi.core.constants import ANY_SOURCE
from aiompi.core.operation import Operation
from aiompi.datatypes.specs import whole_number
from aiompi.errors import ErrorClass


class NextDeath(Operation):
    """Done when any rank dies."""

    def arguments(self) -> str:
        return ""


class CommFaults(Facet):
    """A job outlives a death only under ``--on-failure continue``."""

    def Ack_failed(self, num_to_ack: int | None = None) -> int:
        """Let wildcard receives go on despite the first ``num_to_ack`` deaths, or all known ones.

        Returns how many are acknowledged in all.
        """
        context = self._live()
        count = len(context.targets.dead_ranks())
        if num_to_ack is not None:
            count = min(count, whole_number(num_to_ack, "num_to_ack", ErrorClass.ARG))
        context.acknowledged = max(context.acknowledged, count)
        return context.acknowledged

    async def wait_failed(self, known: Iterable[int] = ()) -> list[int]:
        """Wait until a rank that is not in ``known`` has died, and return all such ranks."""
        context, ignored = self._live(), set(known)
        owner = context.owner
        if context.on_wait is not None:
            context.on_wait(ANY_SOURCE)
        while not (news := sorted(set(context.targets.dead_ranks()) - ignored)):
            death = NextDeath(context.engine, "wait_failed", context.rank, 0, 0)
            owner.death_watches[death] = None
            try:
                (await death.wait()).check(None)
            finally:
                del owner.death_watches[death]
        return news
