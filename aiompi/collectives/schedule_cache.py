"""Writes out the schedule for a call, and keeps the recent ones.

A rank's first collective imports the algorithms, to save memory in a rank that makes none.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from aiompi.collectives.schedule import JOIN, NOTHING_TO_DO, Problem, Schedule, Step, Steps, placed
from aiompi.core.context import Context
from aiompi.core.progress import is_oversubscribed
from aiompi.core.rank import Rank

CACHED_STEPS = 20_000
"""How many steps a cache keeps, beside those of the latest schedule."""
SHARED_CACHES = 16
RECENT_SCHEDULES = 256
SHORT_BYTES = 128 * 1024
"""No rule of the table splits a message of this length."""
ALGORITHMS_OF = {"exscan": "scan", "allreduce of both groups": "allreduce"}
COLLECTIVES = [
    *("barrier", "bcast", "gather", "gatherv", "scatter", "scatterv", "allgather", "allgatherv"),
    *("alltoall", "alltoallv", "reduce", "allreduce", "reduce_scatter", "scan", *ALGORITHMS_OF),
]
"""What a schedule can be asked for. There are at most 16."""
SCHEDULE_OVERHEAD = 100
HEAVY_BYTES = 256 * 1024
"""From this size on, oversubscribed ranks call `ProgressEngine.expect_heavy_work` first."""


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


def schedules_for(context: Context) -> "ScheduleCache":
    """The cache that ``context`` shares with this rank's other contexts of the same form."""
    caches = Rank.of(context).schedule_caches
    hosts = context.rank_map.hosts() if context.size > 2 else ()
    form = context.rank, context.own_group, context.other_group, hosts
    cache: ScheduleCache | None = caches.get(form)
    if cache is None:
        if len(caches) == SHARED_CACHES:
            del caches[next(iter(caches))]
        cache = caches[form] = ScheduleCache(context, hosts)
    return cache


class ScheduleCache:
    """The latest schedules of one rank, for contexts of one size, placement and grouping.

    A short message is not split, so its schedule is written for one item, whatever its length.
    Such a schedule serves all lengths up to the same power of two, and `Call.short_schedule` finds
    it in ``short``.
    """

    def __init__(self, context: Context, hosts: tuple[int, ...]) -> None:
        from aiompi.collectives.algorithms import intercomm
        from aiompi.collectives.selection import TABLE, parse_forced, select

        self.table, self.select = TABLE, select
        self.between_groups: dict[str, Callable[[Problem, range, range], Steps]] = {
            "reduce": intercomm.reduce,
            "allreduce": intercomm.allreduce,
            "reduce_scatter": intercomm.reduce_scatter,
        }
        self.rank, self.size, self.hosts = context.rank, context.size, hosts
        self.own_group, self.other_group = context.own_group, context.other_group
        self.slice_size = context.slice_size
        cores = context.engine.host_cores
        self.oversubscribed = len(set(hosts)) == 1 and is_oversubscribed(self.size, cores)
        self.forced = parse_forced(context.peer_table.settings.algorithms)
        self.short_limit = -1 if self.forced else min(SHORT_BYTES, self.slice_size)
        """The longest short message. A forced algorithm may split any."""
        self.short: dict[int, Schedule] = {}
        self.recent = [NOTHING_TO_DO] * RECENT_SCHEDULES
        """Some of ``short``, each at a hash of its number, which is quicker than a look-up."""
        self.cache: dict[Any, Schedule] = {}
        self.weight = 0

    def find(self, key: ScheduleKey) -> Schedule:
        """The schedule that the table chooses."""
        return self.cache.get(key) or self.remember(key, partial(self._make, key))

    def remember(self, key: Any, make: Callable[[], Schedule]) -> Schedule:
        """What ``make`` gives, which must be the same whenever ``key`` is."""
        schedule = self.cache.get(key)
        if schedule is None:
            schedule = make()
            self.weight += _weigh(schedule)
            while self.cache and self.weight > CACHED_STEPS:
                self.weight -= _weigh(self.cache.pop(next(iter(self.cache))))
                self.short.clear()
                self.recent[:] = [NOTHING_TO_DO] * RECENT_SCHEDULES
            self.cache[key] = schedule
        return schedule

    def find_short(
        self, number: int, collective: str, root: int, unit: int, commutative: bool, varying: bool
    ) -> Schedule:
        """`find` for one item of ``unit`` bytes. It is kept in ``short`` under ``number``."""
        counts = (1,) * len(self.own_group) if collective == "reduce_scatter" else ()
        key = ScheduleKey(collective, root, len(counts) or 1, unit, commutative, counts, varying)
        schedule = self.short[number] = self.find(key)
        schedule.number = number
        return schedule

    def _make(self, key: ScheduleKey) -> Schedule:
        problem, own, other = self.problem(key), self.own_group, self.other_group
        members = None
        name = ALGORITHMS_OF.get(key.collective, key.collective)
        if own != other and key.collective in self.between_groups:
            steps = self.between_groups[name](problem, own, other)
            return Schedule(_one_by_one(steps) if key.varying else steps, 0, False)
        if own != other and key.root >= 0:
            members = [key.root, *(other if key.root in own else own)]
            problem = problem.among(members, key.root)
        return self.choose(name, problem, members, key.varying)

    def problem(self, key: ScheduleKey) -> Problem:
        """``key`` for all ranks of the context."""
        segment = 1 if key.varying else max(1, self.slice_size // key.unit)
        return Problem(
            *(self.rank, self.size, key.root, key.length, segment, key.unit),
            commutative=key.commutative,
            solve=self._solve,
            exclusive=key.collective == "exscan",
            counts=key.counts,
            hosts=self.hosts,
            oversubscribed=self.oversubscribed,
        )

    def choose(
        self, name: str, problem: Problem, members: Sequence[int] | None, varying: bool
    ) -> Schedule:
        """The best schedule for ``problem``, whose ranks are those of ``members`` if given."""
        index = self.select(name, problem, self.forced)
        rule = self.table[name][index]
        steps = rule.algorithm(problem)
        if members is not None:
            steps = placed(steps, members)
        if varying and not rule.bundles:
            steps = _one_by_one(steps)
        schedule = Schedule(steps, index, rule.bundles)
        schedule.heavy = problem.oversubscribed and problem.length * problem.unit >= HEAVY_BYTES
        schedule.prefers_frames = rule.prefers_frames and not problem.oversubscribed
        schedule.any_counts = rule.any_counts
        if not varying:
            schedule.find_reductions()
        return schedule

    def _solve(self, name: str, problem: Problem) -> Steps:
        return self.table[name][self.select(name, problem, self.forced)].algorithm(problem)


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
