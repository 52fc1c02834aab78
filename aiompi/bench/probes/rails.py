"""What striping gains, between two network namespaces that two slow links join."""

from contextlib import ExitStack
from statistics import median

import aiompi as MPI
from aiompi.bench.job import serving
from aiompi.bench.namespaces import TIMEOUT, two_hosts, why_unavailable
from aiompi.bench.probes import Reading
from aiompi.bench.workloads.point_to_point import PingPong

LINK_RATE = "200mbit"
"""Low enough that the links are the limit, even on a busy processor."""


async def against_one_link(comm: MPI.Intracomm, transport: str, size: int, turns: int) -> Reading:
    """The rate of a ping-pong with the default setting, as a multiple of that without striping."""
    if reason := why_unavailable(LINK_RATE):
        return Reading(0, f"not measured: {reason}")
    commands = [two_hosts(transport, f"AIOMPI_RAILS={most}", 2, LINK_RATE) for most in ("", 1)]
    with ExitStack() as stack:
        jobs = [stack.enter_context(serving(command, TIMEOUT)) for command in commands]
        for job in jobs:
            job.ask(workload=f"{PingPong.__module__}:{PingPong.__name__}", size=size, pkl5=False)
            job.ask(rounds=1)
        times = [[max(job.ask(rounds=1)) for job in jobs] for _ in range(min(turns, 7))]
    both, one = (8e-6 * size / median(each) for each in zip(*times, strict=True))
    return Reading(both / one, f"{both:,.0f} Mbit/s, and {one:,.0f} on one link")
