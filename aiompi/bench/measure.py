"""Measures one row: starts the jobs it needs, or reuses the last row's, and gives them turns."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from aiompi.bench.job import Job, serving, time_to_completion
from aiompi.bench.probes import Reading
from aiompi.bench.rows import LaunchRow, ProbeRow, SpeedRow
from aiompi.bench.runners import Aiompi, Peer, Runner, Setup
from aiompi.bench.turns import PacedTurn, alternate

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
    setup: Setup | None = field(default=None, init=False)
    cleanup: ExitStack = field(default_factory=ExitStack, init=False)

    def time_workload(self, row: SpeedRow) -> Times:
        """Each runner's seconds for one operation, turn by turn."""
        workload = f"{row.workload.__module__.rpartition('.')[2]}:{row.workload.__name__}"
        turns = {}
        for job in self.jobs_for(row.setup):
            job.ask(workload=workload, size=row.size, pkl5=row.pkl5)
            play = partial(slowest_rank, job)
            turns[job.name] = PacedTurn(play, row.workload.operations_per_round, self.turn_duration)
            turns[job.name].calibrate()
        return alternate(self.own.name, turns, self.turns)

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

    def jobs_for(self, setup: Setup) -> list[Job]:
        if setup != self.setup:
            self.close()
            for runner in self.runners_for(setup):
                job = self.cleanup.enter_context(serving(runner.server(setup), self.timeout))
                self.jobs.append(job)
            self.setup = setup
        return self.jobs

    def close(self) -> None:
        jobs, self.jobs, self.setup = self.jobs, [], None
        with self.cleanup:
            for job in jobs:
                job.dismiss()  # They all leave at once, rather than one after another.


def slowest_rank(job: Job, rounds: int) -> float:
    return float(max(job.ask(rounds=rounds)))
