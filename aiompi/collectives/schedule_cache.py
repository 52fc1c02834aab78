"""Writes out the schedule for a call, and keeps the recent ones."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from aiompi.collectives.algorithms import intercomm
from aiompi.collectives.schedule import JOIN, Problem, Schedule, Step, Steps, placed
from aiompi.collectives.selection import TABLE, parse_forced, select
from aiompi.core.context import Context
from aiompi.core.progress import is_oversubscribed

CACHED_STEPS = 20_000
"""How many steps a communicator keeps, beside the latest schedule of each collective."""
SCHEDULE_OVERHEAD = 100
HEAVY_BYTES = 256 * 1024
"""From this size on, oversubscribed ranks call `ProgressEngine.expect_heavy_work` first."""
BETWEEN_GROUPS: dict[str, Callable[[Problem, range, range], Steps]] = {
    "reduce": intercomm.reduce,
    "allreduce": intercomm.allreduce,
    "reduce_scatter": intercomm.reduce_scatter,
}


class ScheduleKey(NamedTuple):
    """All that a schedule depends on, beside the communicator. The names are `Problem`'s."""

    collective: str
    root: int
    length: int
    unit: int
    commutative: bool = True
    counts: tuple[int, ...] = ()
    varying: bool = False
    """Whether the items vary in size, in which case ``unit`` is at most their average."""


def participants(context: Context, root: int) -> Sequence[int]:
    """Who takes part in a rooted collective: all, or the root and the group that it is not in."""
    if not context.between_groups:
        return context.own_group
    return [root, *(context.other_group if root in context.own_group else context.own_group)]


class ScheduleCache:
    """The schedules of one context, the least recently used first."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.forced = parse_forced(context.peer_table.settings.algorithms)
        self.cache: dict[Any, Schedule] = {}
        self.weight = 0

    def find(self, order: ScheduleKey) -> Schedule:
        """The schedule that the table chooses."""
        return self.remember(order, lambda: self._make(order))

    def remember(self, key: Any, make: Callable[[], Schedule]) -> Schedule:
        """What ``make`` gives, which must be the same whenever ``key`` is."""
        schedule = self.cache.pop(key, None)
        if schedule is None:
            schedule = make()
            self.weight += _weigh(schedule)
            while self.cache and self.weight > CACHED_STEPS:
                self.weight -= _weigh(self.cache.pop(next(iter(self.cache))))
        self.cache[key] = schedule
        return schedule

    def _make(self, order: ScheduleKey) -> Schedule:
        context, problem = self.context, self.problem(order)
        name = "scan" if problem.exclusive else order.collective
        members = None
        if context.between_groups and name in BETWEEN_GROUPS:
            steps = BETWEEN_GROUPS[name](problem, context.own_group, context.other_group)
            return Schedule(_one_by_one(steps) if order.varying else steps, 0, False)
        if context.between_groups and order.root >= 0:
            members = participants(context, order.root)
            problem = problem.among(members, order.root)
        return self.choose(name, problem, members, order.varying)

    def problem(self, order: ScheduleKey) -> Problem:
        """``order`` for all ranks of the context."""
        context = self.context
        segment = 1 if order.varying else max(1, context.slice_size // order.unit)
        hosts = context.rank_map.hosts() if context.size > 2 else ()
        cores = context.engine.host_cores
        return Problem(
            *(context.rank, context.size, order.root, order.length, segment, order.unit),
            commutative=order.commutative,
            solve=self._solve,
            exclusive=order.collective == "exscan",
            counts=order.counts,
            hosts=hosts,
            oversubscribed=len(set(hosts)) == 1 and is_oversubscribed(context.size, cores),
        )

    def choose(
        self, name: str, problem: Problem, members: Sequence[int] | None, varying: bool
    ) -> Schedule:
        """The best schedule for ``problem``, whose ranks are those of ``members`` if given."""
        index = select(name, problem, self.forced)
        rule = TABLE[name][index]
        steps = rule.algorithm(problem)
        if members is not None:
            steps = placed(steps, members)
        if varying and not rule.bundles:
            steps = _one_by_one(steps)
        schedule = Schedule(steps, index, rule.bundles)
        schedule.heavy = problem.oversubscribed and problem.length * problem.unit >= HEAVY_BYTES
        schedule.prefers_frames = rule.prefers_frames and not problem.oversubscribed
        return schedule

    def _solve(self, name: str, problem: Problem) -> Steps:
        return TABLE[name][select(name, problem, self.forced)].algorithm(problem)


def _weigh(schedule: Schedule) -> int:
    return len(schedule.steps) + SCHEDULE_OVERHEAD


def _one_by_one(steps: Iterable[Step]) -> Steps:
    for step in steps:
        if step.action == JOIN:
            yield step
            continue
        for at in range(step.length):
            into, left, right = ((region, start + at, 1) for region, start, _ in step.blocks())
            yield Step(step.action, step.peer, into, left, right)
