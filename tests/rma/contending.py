"""The contention that every path must stand. As a script, ranks 3 and up allow only TCP."""

import asyncio
import os

import numpy as np

import aiompi as MPI

ROUNDS = 60
WIDE = 500


async def contend(comm, win):
    """Word 0 gives tickets, word 1 is read and written under the lock, and all are added to."""
    one, ticket, tickets = np.ones(1, "i8"), np.empty(1, "i8"), []
    await win.Lock_all()
    for _ in range(ROUNDS):
        await win.Accumulate(np.ones(WIDE, "i8"), 0, 2)
        await win.Fetch_and_op(one, ticket, 0, 0)
        await win.Fetch_and_op(one, np.empty(1, "i8"), 0, 2 + WIDE // 2)
        await win.Flush(0)
        tickets.append(int(ticket[0]))
    await win.Unlock_all()

    async def increment():
        value = np.empty(1, "i8")
        for _ in range(ROUNDS // 6):
            async with win.locked(0):
                await (await win.Get(value, 0, 1))
                await asyncio.sleep(0)
                await win.Put(value + 1, 0, 1)

    await asyncio.gather(increment(), increment())
    total = ROUNDS * comm.size
    assert sorted(await comm.allreduce(tickets)) == list(range(total))
    words = np.empty(2 + WIDE, "i8")
    async with win.locked(0, MPI.LOCK_SHARED):
        await win.Get(words, 0)
    expected = np.full(2 + WIDE, total)
    expected[1], expected[2 + WIDE // 2] = total // 3, 2 * total
    assert np.array_equal(words, expected)


async def main(comm):
    async with MPI.Win.Allocate(8 * (2 + WIDE), 8, comm=comm) as win:
        await contend(comm, win)
        print(comm.rank, comm.transport(0), len(win.Shared_query(0)[0]) > 0)


if __name__ == "__main__":
    os.environ["AIOMPI_TRANSPORTS"] = "tcp" if MPI.COMM_WORLD.rank > 2 else "shm,tcp"
    MPI.run(main)
