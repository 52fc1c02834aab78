"""Measures one row: starts the jobs it needs, or reuses the last row's, and gives them turns."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from aiompi.bench.contenders import contenders
from aiompi.bench.job import Job, Launch, serving, time_to_completion
from aiompi.bench.probes import Reading
from aiompi.bench.rows import LaunchRow, ProbeRow, SizeRow, SpeedRow
from aiompi.bench.runners import Aiompi, Peer, Runner, Setup
from aiompi.bench.turns import PacedTurn, Turn, alternate

Times = dict[str, list[float]]


@dataclass
class Bench:
    """The runners and their live jobs. `close` ends the jobs; the next row would start new ones."""

    own: Aiompi
    peers: Sequence[Peer]
    turns: int
    turn_duration: float
    timeout: float
    jobs: list[Job] = field(default_factory=list, init=False)
    launches: list[Launch] = field(default_factory=list, init=False)
    cleanup: ExitStack = field(default_factory=ExitStack, init=False)

    def time_workload(self, row: SpeedRow) -> Times:
        """Each runner's seconds for one operation, turn by turn."""
        workload = f".{row.workload.__module__.rpartition('.')[2]}:{row.workload.__name__}"
        jobs = self.jobs_for([runner.server(row.setup) for runner in self.runners_for(row.setup)])
        turns = {job.name: self.loaded(job, workload, row.size, row.pkl5) for job in jobs}
        return alternate(self.own.name, turns, self.turns)

    def time_size(self, row: SizeRow) -> Times:
        """Each contender's seconds for one way, turn by turn."""
        entered = contenders(self.own, self.peers)
        jobs = self.jobs_for(
            [replace(each.runner.server(each.setup), name=each.name) for each in entered]
        )
        turns = {
            job.name: self.loaded(job, each.workload, row.size)
            for job, each in zip(jobs, entered, strict=True)
        }
        return alternate(self.own.name, turns, min(self.turns, row.most_turns))

    def loaded(self, job: Job, workload: str, size: int, pkl5: bool = False) -> Turn:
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
        return alternate(self.own.name, turns, min(self.turns, row.most_turns))

    def probe(self, row: ProbeRow) -> Reading:
        """The highest of the ranks' readings, in a job that has done nothing else."""
        self.close()
        arguments = dict(row.arguments)
        if "turns" in inspect.signature(row.probe).parameters:
            arguments["turns"] = self.turns
        with serving(self.own.server(row.setup), self.timeout) as job:
            name = f"{row.probe.__module__}:{row.probe.__name__}"
            replies = job.ask(probe=name, arguments=arguments)
        return max(Reading(*reply) for reply in replies if reply is not None)

    def runners_for(self, setup: Setup) -> list[Runner]:
        return [self.own, *(peer for peer in self.peers if peer.supports(setup))]

    def jobs_for(self, launches: list[Launch]) -> list[Job]:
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
                job.dismiss()  # They all leave at once, rather than one after another.


def slowest_rank(job: Job, rounds: int) -> float:
    return float(max(job.ask(rounds=rounds)))
