"""Measures cells in alternating turns. A job lives until its set-up changes or it fails."""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

from aiompi.bench.blocking import blocking_source
from aiompi.bench.job import BenchJob, JobError, serving
from aiompi.bench.measure import PacedTurn, Turn, alternate, ratio_to_fastest, slowest_rank
from aiompi.bench.rows import MIB
from aiompi.bench.runners import Aiompi, Mpi4py, Runner, Setup
from aiompi.bench.sweep import results
from aiompi.bench.sweep.cells import Cell
from aiompi.bench.sweep.results import Result

POLLING = re.compile(
    r"(?i:probe|test|get_status|arrived)|Message|MasterWorkers"
    r"|\.(i?[bs]?send|recv|sendrecv|Create_dist_graph)$"
)
"""The calls whose loops probe or test. mpi4py's ``recv`` begins with a probe."""


class Sweep:
    """The runners and their live jobs."""

    def __init__(self, own: Aiompi, peers: Sequence[Mpi4py], options: argparse.Namespace) -> None:
        self.own, self.peers, self.options = own, peers, options
        self.setup: Setup | None = None
        self.jobs: dict[str, tuple[BenchJob, ExitStack]] = {}
        self.missing: defaultdict[str, set[str]] = defaultdict(set)
        """The peers that do not implement each call. Finding that out costs a job."""

    def measure(self, cell: Cell) -> Result:
        """A peer that fails is left out, with the reason. If aiompi fails, raises `JobError`."""
        setup = cell.place.setup
        if setup != self.setup:
            self.close()
            self.setup = setup
        result = Result(cell.label, cell.place.group, cell.family, cell.size)
        peers = [each for each in self.peers if each.supports(setup)]
        for peer in peers:
            if peer.name in self.missing[cell.call]:
                result.skipped[peer.name] = "NotImplementedError"
            elif setup.cores and not peer.mpi.yields_in_polls and POLLING.search(cell.call):
                result.skipped[peer.name] = "it keeps its core while it polls"
        runners: list[Runner] = [self.own, *peers]
        turns: dict[str, Turn] = {}
        count = self.options.turns
        if cell.size > MIB:  # Its turns are long, however few their rounds.
            count = min(count, max(3, count // 3))
        while True:
            try:
                for runner in runners:
                    if runner.name not in turns and runner.name not in result.skipped:
                        turns[runner.name] = self.loaded(runner, cell)
                times = alternate(self.own.name, turns, count)
                break
            except JobError as error:
                self.end(error.job)
                if error.job == self.own.name:
                    raise
                turns.pop(error.job, None)
                result.skipped[error.job] = reason(error)
                if "NotImplementedError" in str(error):
                    self.missing[cell.call].add(error.job)
        result.microseconds = {name: 1e6 * median(each) for name, each in times.items()}
        if ratio := ratio_to_fastest(self.own.name, times):
            result.ratio, result.peer = ratio.median, ratio.peer
        return result

    def loaded(self, runner: Runner, cell: Cell) -> Turn:
        """Give `runner` the cell, and find the length of its turns."""
        if runner.name not in self.jobs:
            stack = ExitStack()
            launch = runner.server(cell.place.setup)
            self.jobs[runner.name] = (
                stack.enter_context(serving(launch, self.options.timeout)),
                stack,
            )
        job, _ = self.jobs[runner.name]
        workload, arguments = cell.workload()
        if arguments:
            arguments["layout"]["directory"] = str(self.own.scratch)
            if runner is not self.own or not self.own.awaits:
                arguments["source"] = blocking_source(arguments["source"])
        operations, *_ = job.ask(workload=workload, size=cell.size, pkl5=False, arguments=arguments)
        if self.options.rounds:
            return partial(slowest_rank, job, self.options.rounds)
        turn = PacedTurn(partial(slowest_rank, job), operations, self.options.turn_ms / 1000)
        turn.calibrate()
        return turn

    def end(self, name: str) -> None:
        if name in self.jobs:
            self.jobs.pop(name)[1].close()

    def close(self) -> None:
        with ExitStack() as ending:
            for name, (job, _) in self.jobs.items():
                ending.callback(self.end, name)
                job.disconnect()  # They all leave at once, rather than one after another.


def reason(error: JobError) -> str:
    """The exception that ended a job, or else how it ended."""
    raised = re.findall(r"^(?:\w+\.)*(\w*(?:Error|Exception)\b.{0,80})", str(error), re.MULTILINE)
    return raised[0] if raised else str(error).splitlines()[0]


def run(own: Aiompi, peers: Sequence[Mpi4py], options: argparse.Namespace) -> list[Result]:
    """Measure the chosen cells, and print each as it ends."""
    names = [own.name, *(peer.name for peer in peers)]
    width = max(len(cell.label) for cell in options.chosen)
    print(f"\n{results.heading(names, width)}", flush=True)
    measured = []
    with closing(Sweep(own, peers, options)) as sweep:
        try:
            for cell in options.chosen:
                try:
                    result = sweep.measure(cell)
                except JobError as error:
                    print(error, file=sys.stderr)
                    result = Result(cell.label, cell.place.group, cell.family, cell.size)
                    result.failure = reason(error)
                measured.append(result)
                print(results.line(result, names, width), flush=True)
        finally:
            if options.json:  # Also after Ctrl-C.
                results.save(options.json, [*options.loaded, *measured])
    return measured
