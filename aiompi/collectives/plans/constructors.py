"""The plans of the calls that make communicators. They span both groups of an intercommunicator.

``share(seed)`` checks the arguments and gives this rank's contribution. ``build(seed,
contributions)`` gives the call's result. The seed is the same on all ranks, and new in each call.
It comes from the call's id, so a plan waits until that is known.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi.collectives.call import Call
from aiompi.collectives.data import LIST, NO_DATA, ONE, Data
from aiompi.collectives.fingerprint import KIND, NO_OP
from aiompi.collectives.items import object_data
from aiompi.collectives.schedule import Schedule
from aiompi.collectives.schedule_cache import COLLECTIVES
from aiompi.core.context_table import derive_id

ALLGATHERV, BARRIER = COLLECTIVES.index("allgatherv"), COLLECTIVES.index("barrier")
ALLREDUCE = COLLECTIVES.index("allreduce of both groups")
Share = Callable[[int], Any]
Build = Callable[[int, list[Any]], Any]


def _run(call: Call, kind: str, schedule: Schedule, data: Data, seed: int, build: Build) -> None:
    call.make_result = partial(_build, build, seed)
    call.begin(KIND[kind], schedule, data, -1, NO_OP, 0)


def _build(build: Build, seed: int, contributions: list[Any] | None) -> Any:
    return build(seed, contributions or [])


def construct(call: Call, kind: str, share: Share, build: Build) -> None:
    """The contributions are every rank's, in rank order."""
    if call.defers(construct, (kind, share, build)):
        return
    seed = derive_id(*call.origin())
    data = object_data(call.context, call.name, [share(seed)], call.context.size, LIST)
    _run(call, kind, call.short_schedule(ALLGATHERV, -1, 0, True, True), data, seed, build)


def construct_alone(call: Call, kind: str, share: Share, build: Build) -> None:
    """There are no contributions: the ranks only make sure that all have made the call."""
    if call.defers(construct_alone, (kind, share, build)):
        return
    seed = derive_id(*call.origin())
    share(seed)
    _run(call, kind, call.short_schedule(BARRIER, -1, 0, True, False), NO_DATA, seed, build)


def construct_agreed(call: Call, kind: str, share: Share, build: Build) -> None:
    """The contributions are only the least and the greatest."""
    if call.defers(construct_agreed, (kind, share, build)):
        return
    seed = derive_id(*call.origin())
    ours = share(seed)
    data = object_data(call.context, call.name, [[ours, ours]], 1, ONE)
    data.function = _extremes
    schedule = call.short_schedule(ALLREDUCE, -1, 0, True, True)
    _run(call, kind, schedule, data, seed, build)


def _extremes(one: list[Any], other: list[Any]) -> list[Any]:
    return [min(one[0], other[0]), max(one[1], other[1])]
