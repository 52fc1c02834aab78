"""What TLS costs, between two network namespaces that a veth pair joins.

Each job has namespaces of its own, which end with its processes. Making them needs no root where
the system allows user namespaces.
"""

import shlex
import subprocess
import sys
import threading
from contextlib import ExitStack
from statistics import median

import aiompi as MPI
from aiompi.bench.job import BenchJob, JobCommand, serving
from aiompi.bench.probes import Reading
from aiompi.bench.workloads.point_to_point import PingPong

NEAR_HOST = (
    "ip link add near type veth peer far && ip address add 10.99.0.1/24 dev near"
    ' && ip link set near up && ip link set lo up && exec "$@"'
)
FAR_HOST = (
    "nsenter --target $PPID --net ip link set far netns $$ && ip address add 10.99.0.2/24 dev far"
    ' && ip link set far up && ip link set lo up && exec sh -c "$1"'
)
ON_NEAR_HOST = ["unshare", "--map-root-user", "--net", "sh", "-c", NEAR_HOST, "sh"]
REMOTE_SHELL = ["unshare", "--net", "sh", "-c", FAR_HOST]
TIMEOUT = 60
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


def two_hosts(tls: str) -> JobCommand:
    """One rank in each namespace, with this ``AIOMPI_TLS``."""
    launcher = [sys.executable, "-m", "aiompi.launch", "--transport", "tcp", "--grace", "1"]
    hosts = ["--hosts", "localhost,10.99.0.2", "--rsh", shlex.join(REMOTE_SHELL)]
    command = [*ON_NEAR_HOST, "env", f"AIOMPI_TLS={tls}", *launcher, *hosts]
    return JobCommand(f"AIOMPI_TLS={tls}", [*command, "-m", "aiompi.bench.rank", "tcp"], 2)


async def against_plain(comm: MPI.Intracomm, size: int, busy: bool, turns: int) -> Reading:
    """The rate of a ping-pong with the default setting, as a share of that with TLS off."""
    trial = subprocess.run([*ON_NEAR_HOST, "true"], capture_output=True, text=True, timeout=TIMEOUT)
    if trial.returncode:
        return Reading(0, f"not measured: {trial.stderr.strip()}")
    workload = BusyPingPong if busy else PingPong

    def take_turn(job: BenchJob, rounds: int) -> float:
        return float(max(job.ask(rounds=rounds)))

    with ExitStack() as stack:
        jobs = [stack.enter_context(serving(two_hosts(tls), TIMEOUT)) for tls in ("auto", "off")]
        for job in jobs:
            job.ask(workload=f"{workload.__module__}:{workload.__name__}", size=size, pkl5=False)
            take_turn(job, 1)
        rounds = max(1, round(TURN_TIME / 2 / take_turn(jobs[0], 2)))
        times = [[take_turn(job, rounds) for job in jobs] for _ in range(turns)]
    encrypted, plain = (1e6 * median(each) for each in zip(*times, strict=True))
    share = median(without / with_tls for with_tls, without in times)
    return Reading(share, f"{encrypted:,.1f} µs one way, and {plain:,.1f} without")
