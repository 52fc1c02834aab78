"""The plans of the calls that make communicators. They span both groups of an intercommunicator.

``share(seed)`` checks the arguments and gives this rank's contribution. ``build(seed,
contributions)`` gives the call's result. The seed is the same on all ranks, and new in each call.
It comes from the call's id, so a plan waits until that is known.
"""

from collections.abc import Callable
from typing import Any

from aiompi.collectives.call import Call
from aiompi.collectives.data import LIST, NO_DATA, ONE, Data
from aiompi.collectives.fingerprint import KIND, NO_OP
from aiompi.collectives.items import ObjectData
from aiompi.collectives.schedule import Schedule
from aiompi.collectives.schedule_cache import ScheduleKey
from aiompi.core.context_table import derive_id

Share = Callable[[int], Any]
Build = Callable[[int, list[Any]], Any]


def _run(call: Call, kind: str, order: ScheduleKey, data: Data, seed: int, build: Build) -> None:
    schedules = call.table.schedules
    schedule: Schedule = schedules.remember(
        ("all", order),
        lambda: schedules.choose(order.collective, schedules.problem(order), None, order.varying),
    )
    call.make_result = lambda contributions: build(seed, contributions or [])
    call.begin(KIND[kind], schedule, data, -1, NO_OP, 0)


def construct(call: Call, kind: str, share: Share, build: Build) -> None:
    """The contributions are every rank's, in rank order."""
    if call.defers(construct, (kind, share, build)):
        return
    seed = derive_id(*call.origin())
    data = ObjectData(call.context, call.name, [share(seed)], call.context.size, LIST)
    _run(call, kind, ScheduleKey("allgatherv", -1, 1, 0, varying=True), data, seed, build)


def construct_alone(call: Call, kind: str, share: Share, build: Build) -> None:
    """There are no contributions: the ranks only make sure that all have made the call."""
    if call.defers(construct_alone, (kind, share, build)):
        return
    seed = derive_id(*call.origin())
    share(seed)
    _run(call, kind, ScheduleKey("barrier", -1, 0, 1), NO_DATA, seed, build)


def construct_agreed(call: Call, kind: str, share: Share, build: Build) -> None:
    """The contributions are only the least and the greatest."""
    if call.defers(construct_agreed, (kind, share, build)):
        return
    seed = derive_id(*call.origin())
    ours = share(seed)
    data = ObjectData(call.context, call.name, [[ours, ours]], 1, ONE)
    data.function = lambda x, y: [min(x[0], y[0]), max(x[1], y[1])]
    _run(call, kind, ScheduleKey("allreduce", -1, 1, 0, varying=True), data, seed, build)
