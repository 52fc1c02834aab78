"""A task farm counts primes, loses a worker in the middle of a task, and is still right.

Run it with: aiompirun -n 4 --on-failure continue examples/task_farm.py
"""

import asyncio
import math
import os
import signal
import sys

import numpy as np

import aiompi as MPI

LIMIT, STEP = 2_000_000, 50_000
PRIMES_BELOW_LIMIT = 148_933
DOOMED_RANK = 2


def count_primes(start: int, stop: int) -> int:
    sieve = np.arange(start, stop) >= 2
    for factor in range(2, math.isqrt(stop) + 1):
        first = max(factor * factor, start + -start % factor)
        sieve[first - start :: factor] = False
    return int(sieve.sum())


async def work(comm: MPI.Intracomm) -> int:
    """Do tasks until rank 0 says stop, and return how many."""
    done = 0
    while (start := await comm.recv(source=0)) is not None:
        count = await asyncio.to_thread(count_primes, start, start + STEP)
        if comm.rank == DOOMED_RANK:
            os.kill(os.getpid(), signal.SIGKILL)
        await comm.send(count, dest=0)
        done += 1
    return done


async def farm(comm: MPI.Intracomm) -> int:
    """Have every task done once, and return the sum."""
    todo = list(range(0, LIMIT, STEP))
    counts: list[int] = []
    workers = set(range(1, comm.size))

    async def keep_busy(worker: int) -> None:
        while todo:
            start = todo.pop()
            try:
                counts.append(await comm.sendrecv(start, dest=worker, source=worker))
            except MPI.ProcFailedError:
                print(f"rank {worker} died; its task from {start} goes to another")
                todo.append(start)
                workers.remove(worker)
                return

    while todo and workers:  # A task may come back after the other workers have run out.
        await asyncio.gather(*map(keep_busy, sorted(workers)))
    counts += [count_primes(start, start + STEP) for start in todo]
    await asyncio.gather(*[comm.send(None, dest=w) for w in workers], return_exceptions=True)
    return sum(counts)


async def main(comm: MPI.Intracomm) -> None:
    primes, done = (0, await work(comm)) if comm.rank else (await farm(comm), 0)
    # A collective needs every rank of its communicator, so the survivors make one of their own.
    survivors = await comm.Shrink()
    shares = await survivors.gather(done)
    if comm.rank == 0:
        if primes != PRIMES_BELOW_LIMIT:
            sys.exit(f"WRONG: counted {primes} primes, and there are {PRIMES_BELOW_LIMIT}")
        print(f"{survivors.size} of {comm.size} ranks survived; the workers did {shares[1:]} tasks")
        print(f"there are {primes} primes below {LIMIT}, which matches the known count")


if __name__ == "__main__":
    MPI.run(main)
