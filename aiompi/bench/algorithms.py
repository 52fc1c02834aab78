"""``python -m aiompi.bench.algorithms``: times each algorithm, to set the selection table by."""

import argparse
import asyncio
import statistics
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

import aiompi as MPI
from aiompi.bench.options import count
from aiompi.collectives.selection import TABLE
from aiompi.config import size_between

Call = Callable[[MPI.Intracomm, Any, Any, Any], Awaitable[None]]
CALLS: dict[str, Call] = {
    "bcast": lambda comm, one, other, many: comm.Bcast(one),
    "gather": lambda comm, one, other, many: comm.Gather(one, many[0]),
    "scatter": lambda comm, one, other, many: comm.Scatter(many[0], one),
    "allgather": lambda comm, one, other, many: comm.Allgather(one, many[0]),
    "alltoall": lambda comm, one, other, many: comm.Alltoall(many[0], many[1]),
    "reduce": lambda comm, one, other, many: comm.Reduce(one, other),
    "allreduce": lambda comm, one, other, many: comm.Allreduce(one, other),
    "reduce_scatter": lambda comm, one, other, many: comm.Reduce_scatter_block(many[0], one),
    "scan": lambda comm, one, other, many: comm.Scan(one, other),
}
SIZES = ["8", "1K", "4K", "16K", "64K", "256K", "1M", "4M", "16M"]
TURN = 0.01
TURNS = 5


async def time_sizes(comm: MPI.Intracomm, collective: str, sizes: list[int]) -> list[float]:
    """For each size, the slowest rank's median seconds for one call."""
    call, medians = CALLS[collective], []
    for size in sizes:
        arrays = *np.ones((2, size // 8)), np.ones((2, comm.size * (size // 8)))
        rounds, times = 1, []
        for _ in range(TURNS + 2):
            await comm.Barrier()
            start = perf_counter()
            for _ in range(rounds):
                await call(comm, *arrays)
            times.append(await comm.allreduce(perf_counter() - start, MPI.MAX) / rounds)
            rounds = max(1, int(TURN / times[-1]))
        medians.append(statistics.median(times[-TURNS:]))
    return medians


async def compare(collective: str, ranks: int, sizes: list[int], transport: str | None) -> None:
    """Print a line of microseconds for each algorithm that one host can run."""
    print(f"\n{f'{collective}, {ranks} ranks':24}" + "".join(f"{size:>10}" for size in sizes))
    for name in (rule.algorithm.__name__ for rule in TABLE[collective]):
        if name != "two_level":
            env = {"AIOMPI_ALGORITHMS": f"{collective}={name}"}
            times = await MPI.run_ranks(
                time_sizes, ranks, collective, sizes, timeout=600, transport=transport, env=env
            )
            print(f"{name:24}" + "".join(f"{time * 1e6:10.1f}" for time in times[0]), flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    size = size_between(8, 1 << 30)
    parser = argparse.ArgumentParser(prog="python -m aiompi.bench.algorithms", description=__doc__)
    parser.add_argument("-k", dest="collectives", nargs="+", choices=list(CALLS), default=CALLS)
    parser.add_argument("-n", dest="ranks", nargs="+", type=count, default=[2, 4, 8])
    parser.add_argument("--sizes", nargs="+", type=size, default=[size(text) for text in SIZES])
    parser.add_argument("--transport")
    options = parser.parse_args(arguments)
    for collective in options.collectives:
        for ranks in options.ranks:
            asyncio.run(compare(collective, ranks, options.sizes, options.transport))


if __name__ == "__main__":
    main()
