"""What TLS costs, between two network namespaces that a veth pair joins."""

import threading
from contextlib import ExitStack
from statistics import median

import aiompi as MPI
from aiompi.bench.job import BenchJob, serving
from aiompi.bench.namespaces import TIMEOUT, two_hosts, why_unavailable
from aiompi.bench.probes import Reading
from aiompi.bench.workloads.point_to_point import PingPong

TURN_TIME = 0.03


class BusyPingPong(PingPong):
    """A ping-pong while another thread of each rank runs Python code."""

    async def take_turn(self, rounds: int) -> float:
        def compute() -> None:
            while not done.is_set():
                pass

        done = threading.Event()
        threading.Thread(target=compute).start()
        try:
            return await super().take_turn(rounds)
        finally:
            done.set()


async def against_plain(comm: MPI.Intracomm, size: int, busy: bool, turns: int) -> Reading:
    """The rate of a ping-pong with the default setting, as a share of that with TLS off."""
    if reason := why_unavailable():
        return Reading(0, f"not measured: {reason}")
    workload = BusyPingPong if busy else PingPong

    def take_turn(job: BenchJob, rounds: int) -> float:
        return float(max(job.ask(rounds=rounds)))

    with ExitStack() as stack:
        commands = [two_hosts("tcp", f"AIOMPI_TLS={tls}") for tls in ("auto", "off")]
        jobs = [stack.enter_context(serving(command, TIMEOUT)) for command in commands]
        for job in jobs:
            job.ask(workload=f"{workload.__module__}:{workload.__name__}", size=size, pkl5=False)
            take_turn(job, 1)
        rounds = max(1, round(TURN_TIME / 2 / take_turn(jobs[0], 2)))
        times = [[take_turn(job, rounds) for job in jobs] for _ in range(turns)]
    encrypted, plain = (1e6 * median(each) for each in zip(*times, strict=True))
    share = median(without / with_tls for with_tls, without in times)
    return Reading(share, f"{encrypted:,.1f} µs one way, and {plain:,.1f} without")
