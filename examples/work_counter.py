"""Ranks share out uneven jobs by drawing numbers from one counter. No rank is a manager.

Run it with: aiompirun -n 4 examples/work_counter.py
"""

import asyncio
import math

import numpy as np

import aiompi as MPI

JOBS = 100
NUMBERS_PER_JOB = 1000


def count_primes(job: int) -> int:
    """Later jobs take longer, so a fixed division would leave some ranks idle."""
    numbers = range(max(2, job * NUMBERS_PER_JOB), (job + 1) * NUMBERS_PER_JOB)
    return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)


def count_by_sieve(limit: int) -> int:
    prime = np.arange(limit) > 1
    for n in range(2, math.isqrt(limit) + 1):
        prime[n * n :: n] = False
    return int(prime.sum())


async def main(comm: MPI.Intracomm) -> None:
    one, job = np.ones(1, np.int64), np.empty(1, np.int64)
    jobs = primes = 0

    # Only rank 0 has memory in the window: the counter, which starts at zero.
    size = job.nbytes if comm.rank == 0 else 0
    async with MPI.Win.Allocate(size, comm=comm) as win, win.locked(0, MPI.LOCK_SHARED):
        while True:
            await win.Fetch_and_op(one, job, target_rank=0, op=MPI.SUM)
            await win.Flush(0)
            if job[0] >= JOBS:
                break
            # While a thread computes, rank 0's loop is free to serve ranks on other hosts.
            primes += await asyncio.to_thread(count_primes, int(job[0]))
            jobs += 1

    shares, total = await comm.gather(jobs), await comm.reduce(primes)
    if comm.rank == 0:
        limit = JOBS * NUMBERS_PER_JOB
        print(f"Ranks: {comm.size}. Jobs done by each: {shares}.")
        if total != count_by_sieve(limit):
            raise SystemExit(f"WRONG: {total} primes below {limit}")
        print(f"{total} primes below {limit}, which matches serial numpy")


if __name__ == "__main__":
    MPI.run(main)
