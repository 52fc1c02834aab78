"""Why ranks are not bound by default: the same work with and without ``--bind-to core``."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import numpy as np

import aiompi as MPI
from aiompi.bench.job import BenchJob, JobCommand, serving
from aiompi.bench.probes import Reading

TIMEOUT = 60
CASES = {
    "Allreduce 8 B": ("allreduce", 1, 2),
    "two jobs at once": ("python", 2, 1),
    "threaded numpy": ("numpy", 1, 1),
}
"""The work, the number of jobs, and the ranks of each."""


async def time_work(comm: MPI.Intracomm, work: str) -> float:
    """Seconds for one turn."""
    number, matrix = np.zeros(1), np.ones((1000, 1000))
    await comm.Barrier()
    start = time.perf_counter()
    if work == "allreduce":
        for _ in range(5000):
            await comm.Allreduce(MPI.IN_PLACE, number)
    elif work == "numpy":
        matrix @ matrix @ matrix
    else:
        sum(range(5_000_000))
    return time.perf_counter() - start


def _command(flags: list[str], ranks: int) -> JobCommand:
    # This job's launcher may have limited the threads, and that would hold for these jobs too.
    launcher = ["env", "-u", "OMP_NUM_THREADS", sys.executable, "-m", "aiompi.launch"]
    command = [*launcher, "-n", str(ranks), *flags, "-m", "aiompi.bench.rank", "shm"]
    return JobCommand(" ".join(flags) or "the default binding", command, ranks)


async def against_bound(comm: MPI.Intracomm, case: str, turns: int) -> Reading:
    """The time with the default binding, as a share of that with ``--bind-to core``."""
    work, count, ranks = CASES[case]

    def take_turn(job: BenchJob) -> float:
        return float(max(job.ask(probe=f"{__name__}:time_work", arguments={"work": work})))

    with ExitStack() as stack:
        sides = [
            [stack.enter_context(serving(_command(flags, ranks), TIMEOUT)) for _ in range(count)]
            for flags in ([], ["--bind-to", "core"])
        ]
        at_once = stack.enter_context(ThreadPoolExecutor(count)).map
        times = [[max(at_once(take_turn, jobs)) for jobs in sides] for _ in range(1 + turns)]
    default, bound = (1e3 * median(each) for each in zip(*times[1:], strict=True))
    return Reading(default / bound, f"{default:,.1f} ms, and {bound:,.1f} bound")
