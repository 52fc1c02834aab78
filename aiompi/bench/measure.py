"""Measures one row: starts the jobs that it needs, or reuses the last row's, and gives them turns.

The libraries take short turns, and only the times of neighbouring turns are divided. A shared
machine's speed can change severalfold within seconds. But two turns a few tens of milliseconds
apart see nearly the same machine, and the median of their ratios ignores the pairs that did not.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from statistics import median, quantiles

from aiompi.bench.job import BenchJob, JobCommand, serving, time_to_completion
from aiompi.bench.probes import Reading
from aiompi.bench.rows import SHM, TCP, LaunchRow, ProbeRow, SizeRow, SpeedRow
from aiompi.bench.runners import Aiompi, Mpi4py, Runner, Setup

Turn = Callable[[], float]

MAX_GROWTH = 10
"""How much longer than the last a turn may be while its length is being found."""


@dataclass(frozen=True)
class Ratio:
    """aiompi's time as a share of one peer's: the median over the turns, and the quartiles."""

    peer: str
    median: float
    low: float
    high: float


class PacedTurn:
    """A turn that keeps its number of rounds at what lasts about `duration` seconds.

    `run_rounds` runs a number of rounds and returns the seconds for one operation.
    """

    def __init__(
        self, run_rounds: Callable[[int], float], operations_per_round: int, duration: float
    ) -> None:
        self.run_rounds = run_rounds
        self.operations_per_round = operations_per_round
        self.duration = duration
        self.rounds = 1
        self.best = math.inf

    def __call__(self) -> float:
        seconds = self.run_rounds(self.rounds)
        # Pacing by the best turn keeps one stall from shrinking the next to a few cold rounds.
        self.best = min(self.best, seconds)
        fitting = round(self.duration / (self.best * self.operations_per_round))
        self.rounds = max(1, min(fitting, self.rounds * MAX_GROWTH))
        return seconds

    def calibrate(self) -> None:
        """Take turns that don't count, until their length has settled."""
        self()  # The first pays for connections and page faults, and says little about the rest.
        before = 0
        while self.rounds > 2 * before:
            before = self.rounds
            self()


def alternate(own: str, turns: Mapping[str, Turn], count: int) -> dict[str, list[float]]:
    """Give each runner `count` turns, with `own` between the peers; return the times by runner.

    The order is reversed each time round, so that a steady drift favours nobody.
    """
    order = [name for name in turns if name != own]
    order.insert(len(order) // 2, own)
    times: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(count):
        for name in order:
            times[name].append(turns[name]())
        order.reverse()
    return times


def ratio_to_fastest(own: str, times: Mapping[str, Sequence[float]]) -> Ratio | None:
    """The ratio to the peer that `own` compares worst with, or `None` if there is no peer.

    One peer is chosen for the whole row. Taking the faster peer of each turn would favour them.
    """
    ratios = [ratio_to(name, times[own], times[name]) for name in times if name != own]
    return max(ratios, key=lambda ratio: ratio.median, default=None)


def ratio_to(peer: str, ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
    shares = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    low, _, high = quantiles(shares, method="inclusive") if len(shares) > 1 else shares * 3
    return Ratio(peer, median(shares), low, high)


PING_PONG = ".point_to_point:PingPong"


class VariantKind(Enum):
    """What a variant is in the table for."""

    OWN = auto()
    BLOCKING = auto()
    ASYNCIO = auto()
    LIMIT = auto()


@dataclass(frozen=True)
class Variant:
    """A column of the table by size: one way to move a buffer, in a job of its own."""

    name: str
    kind: VariantKind
    runner: Runner
    workload: str
    setup: Setup = SHM


def variants(own: Aiompi, peers: Sequence[Mpi4py]) -> list[Variant]:
    """Those on shared memory or a UNIX socket, and then those on TCP."""
    return [
        Variant(own.name, VariantKind.OWN, own, PING_PONG),
        *(Variant(peer.name, VariantKind.BLOCKING, peer, PING_PONG) for peer in peers),
        *(
            Variant(f"{peer.name} polled", VariantKind.ASYNCIO, peer, "peer_rank:PolledPingPong")
            for peer in peers
        ),
        Variant("pyzmq", VariantKind.ASYNCIO, own, "aiompi.bench.baselines:Zmq"),
        Variant("memcpy", VariantKind.LIMIT, own, "aiompi.bench.baselines:Memcpy"),
        Variant(f"{own.name} tcp", VariantKind.OWN, own, PING_PONG, TCP),
        Variant("bare tcp", VariantKind.LIMIT, own, "aiompi.bench.baselines:BareSocket"),
    ]


Times = dict[str, list[float]]


@dataclass
class Bench:
    """The runners and their live jobs. `close` ends the jobs; the next row would start new ones."""

    own: Aiompi
    peers: Sequence[Mpi4py]
    turns: int
    turn_duration: float
    timeout: float
    jobs: list[BenchJob] = field(default_factory=list, init=False)
    launches: list[JobCommand] = field(default_factory=list, init=False)
    cleanup: ExitStack = field(default_factory=ExitStack, init=False)

    def time_workload(self, row: SpeedRow) -> Times:
        """Each runner's seconds for one operation, turn by turn."""
        workload = f".{row.workload.__module__.rpartition('.')[2]}:{row.workload.__name__}"
        jobs = self.jobs_for([runner.server(row.setup) for runner in self.runners_for(row.setup)])
        turns = {job.name: self.loaded(job, workload, row.size, row.pkl5) for job in jobs}
        return alternate(self.own.name, turns, self.turns)

    def time_size(self, row: SizeRow) -> Times:
        """Each variant's seconds for one way, turn by turn."""
        compared = variants(self.own, self.peers)
        jobs = self.jobs_for(
            [replace(each.runner.server(each.setup), name=each.name) for each in compared]
        )
        turns = {
            job.name: self.loaded(job, each.workload, row.size)
            for job, each in zip(jobs, compared, strict=True)
        }
        return alternate(self.own.name, turns, min(self.turns, row.max_turns))

    def loaded(self, job: BenchJob, workload: str, size: int, pkl5: bool = False) -> Turn:
        """Give `job` a workload, and find the length of its turns."""
        operations_per_round, *_ = job.ask(workload=workload, size=size, pkl5=pkl5)
        turn = PacedTurn(partial(slowest_rank, job), operations_per_round, self.turn_duration)
        turn.calibrate()
        return turn

    def time_launch(self, row: LaunchRow) -> Times:
        """Each runner's seconds for a whole job, turn by turn."""
        self.close()
        turns = {
            runner.name: partial(time_to_completion, runner.barrier(row.setup), self.timeout)
            for runner in self.runners_for(row.setup)
        }
        alternate(self.own.name, turns, 1)  # Warms the page cache.
        return alternate(self.own.name, turns, min(self.turns, row.max_turns))

    def probe(self, row: ProbeRow) -> Reading:
        """The highest of the ranks' readings, in a job that has done nothing else."""
        self.close()
        arguments = dict(row.arguments)
        if "turns" in inspect.signature(row.probe).parameters:
            arguments["turns"] = self.turns
        with serving(self.own.server(row.setup), self.timeout + row.extra_time) as job:
            name = f"{row.probe.__module__}:{row.probe.__name__}"
            replies = job.ask(probe=name, arguments=arguments)
        return max(Reading(*reply) for reply in replies if reply is not None)

    def runners_for(self, setup: Setup) -> list[Runner]:
        return [self.own, *(peer for peer in self.peers if peer.supports(setup))]

    def jobs_for(self, launches: list[JobCommand]) -> list[BenchJob]:
        if launches != self.launches:
            self.close()
            for launch in launches:
                self.jobs.append(self.cleanup.enter_context(serving(launch, self.timeout)))
            self.launches = launches
        return self.jobs

    def close(self) -> None:
        jobs, self.jobs, self.launches = self.jobs, [], []
        with self.cleanup:
            for job in jobs:
                job.disconnect()  # They all leave at once, rather than one after another.


def slowest_rank(job: BenchJob, rounds: int) -> float:
    return float(max(job.ask(rounds=rounds)))
