"""Mixed traffic with cancellations, for a long time: ``make soak``.

One job a transport, all at once. Each round checks its own data. At the end, each rank's last
quarter of rounds must hold no more than its second did; the first is for warming up.
"""

import argparse
import asyncio
import contextlib
import ctypes
import gc
import os
import random
import sys
import time
from collections import Counter

import numpy as np

import aiompi as MPI
from aiompi.bench.probes.memory import resident
from aiompi.core.dispatch import REMEMBERED_CLOSINGS

from ..transports.fabrics import environment

RANKS = 3
MESSAGES = 60
SIZES = [0, 8, 100, 2000, 20_000, 70_000] * 5 + [300_000, 3 << 20]
NOISE = random.Random(0).randbytes(max(SIZES) + MESSAGES)
BUFFERS, OBJECTS, LEDGERS = range(3)
CHECKPOINT_EVERY = 16
FEWEST_ROUNDS = 8
SLACK = {"MiB": 8, "Python blocks": 2000, "descriptors": 0}
ROUND_LIMIT = 300
malloc_trim = ctypes.CDLL(None).malloc_trim


class Traffic:
    """One rank's part in one round. ``tally`` counts what happened."""

    def __init__(self, comm, draw, tally):
        self.comm, self.draw, self.tally = comm, draw, tally

    async def perhaps_cancelled(self, kind, call):
        """A list of the call's result, which is empty if it timed out."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.draw.choice([None, None, None, 0, 0, 1e-3])):
                result = await call
            self.tally[kind] += 1
            return [result]
        self.tally[f"cancelled {kind}"] += 1
        return []

    async def send(self, dest, tag):
        """Numbered messages, an end mark, and then the numbers whose send was not cancelled."""
        comm, certain = self.comm, []
        for number in range(MESSAGES):
            data = np.frombuffer(bytearray(numbered(number, self.draw.choice(SIZES))), "u1")
            ways = [comm.Send, comm.Send, comm.Ssend] if tag == BUFFERS else [comm.send, comm.ssend]
            if await self.perhaps_cancelled("sends", self.draw.choice(ways)(data, dest, tag)):
                certain.append(number)
            data[:] = 0  # whatever the outcome, the memory is ours again
        await (comm.Send if tag == BUFFERS else comm.send)(np.empty(0, "u1"), dest, tag)
        return certain

    async def receive(self, source, tag):
        comm, room, numbers = self.comm, np.empty(len(NOISE), "u1"), []
        while True:
            call = comm.Recv(room, source, tag) if tag == BUFFERS else comm.recv(None, source, tag)
            for got in await self.perhaps_cancelled("receives", call):
                data = (room[: got.count] if tag == BUFFERS else got).tobytes()
                if not data:
                    assert numbers == sorted(set(numbers)), f"out of order or twice: {numbers}"
                    return numbers
                assert data == numbered(data[0], len(data) - 1), f"message {data[0]} is damaged"
                numbers.append(data[0])

    async def converse(self, other, tag):
        certain, arrived = await asyncio.gather(self.send(other, tag), self.receive(other, tag))
        due = await self.comm.sendrecv(certain, other, LEDGERS + tag, None, other, LEDGERS + tag)
        assert set(due) <= set(arrived), f"lost from rank {other}: {set(due) - set(arrived)}"

    async def add_up(self):
        """Each sum is right, or an error because some rank cancelled it."""
        for number, count in enumerate([1, 1, 500, 500, 50_000] * 2):
            data, total = np.full(count, number + self.comm.rank), np.empty(count, int)
            try:
                if await self.perhaps_cancelled("collectives", self.comm.Allreduce(data, total)):
                    assert (total == RANKS * number + sum(range(RANKS))).all()
            except MPI.MPIError as error:
                if "cancel" not in str(error):
                    raise

    async def count(self, win):
        """Add one to each rank's counter, by a read and a write that only the lock protects."""
        value = np.empty(1, int)
        for target in range(RANKS):
            while not await self.perhaps_cancelled("locks", win.Lock(target)):
                pass
            await win.Get(value, target)
            await win.Flush(target)
            await win.Put(value + 1, target)
            await win.Unlock(target)


def numbered(number, size):
    return bytes([number]) + NOISE[number : number + size]


async def pause():
    async with MPI.checkpoint():
        pass


async def one_round(world, draw, tally, with_checkpoint):
    comm = await world.Dup()
    traffic = Traffic(comm, draw, tally)
    async with MPI.Win.Allocate(8, comm=comm) as win:
        async with asyncio.TaskGroup() as group:
            for other in set(range(RANKS)) - {comm.rank}:
                group.create_task(traffic.converse(other, BUFFERS))
                group.create_task(traffic.converse(other, OBJECTS))
            group.create_task(traffic.add_up())
            group.create_task(traffic.count(win))
            if with_checkpoint:
                group.create_task(pause())
                tally["checkpoints"] += 1
        await comm.Barrier()
        assert np.frombuffer(win.tomemory(), int)[0] == RANKS
    assert not comm.iprobe()
    comm.Free()


async def soak(comm, seconds, seed):
    """The tally, and what this rank held after each round."""
    draw, tally = random.Random(seed * RANKS + comm.rank), Counter()
    samples = np.zeros((0, len(SLACK)))  # an array, so that the record itself is no leak
    for _ in range(REMEMBERED_CLOSINGS):  # fills that bounded table, which would look like a leak
        (await comm.Dup()).Free()
    end, rounds = time.monotonic() + seconds, 0
    while await comm.bcast(rounds < FEWEST_ROUNDS or time.monotonic() < end):
        async with asyncio.timeout(ROUND_LIMIT):
            await one_round(comm, draw, tally, rounds % CHECKPOINT_EVERY == 1)
        rounds += 1
        gc.collect()
        malloc_trim(0)  # the freed memory that it would keep varies by more than the slack
        held = resident(), sys.getallocatedblocks(), len(os.listdir("/proc/self/fd"))
        samples = np.vstack([samples, held])
    return dict(tally, rounds=rounds), samples


def growth(samples):
    """By measure: the upper decile of the second quarter, and of the last.

    Not the median: each checkpoint frees the transports' buffers, whose pages then fill up again.
    """
    quarters = np.array_split(samples, 4)
    return {
        name: tuple(
            np.quantile(quarters[index][:, column], 0.9, method="higher") for index in (1, 3)
        )
        for column, name in enumerate(SLACK)
    }


async def run(transport, seconds, seed):
    """Soak one job and report on it. True if it stayed flat."""
    variables = {"AIOMPI_BUDGET": "1M"} | (environment() if transport == "ofi" else {})
    results = await MPI.run_ranks(
        soak, RANKS, seconds, seed, transport=transport, env=variables, timeout=None
    )
    flat = True
    for rank, (tally, samples) in enumerate(results):
        counts = ", ".join(f"{count} {name}" for name, count in sorted(tally.items()))
        print(f"{transport}, rank {rank}: nothing lost in {counts}")
        for name, (early, late) in growth(samples).items():
            grew = bool(late - early > SLACK[name])
            flat &= not grew
            print(f"    {name}: {early:.0f}, then {late:.0f}{' GREW' * grew}")
    return flat


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--transports", nargs="+", default=["shm", "tcp", "ofi"])
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    options = parser.parse_args()
    print(f"soaking for {options.seconds:g} s with --seed {options.seed}", flush=True)
    jobs = [run(each, options.seconds, options.seed) for each in options.transports]
    return 0 if all(await asyncio.gather(*jobs)) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
