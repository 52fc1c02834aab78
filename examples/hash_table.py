"""A hash table of counts, spread over all ranks. Any rank updates any key, with no lock on it.

Run it with: aiompirun -n 4 examples/hash_table.py
"""

import asyncio
from collections.abc import Iterator

import numpy as np

import aiompi as MPI

SLOTS_PER_RANK = 512
KEYS = 300
DRAWS_PER_RANK = 800
TASKS = 8
EMPTY = 0


class Counts:
    """Counts by positive integer key, with open addressing. A slot is a key, then its count."""

    def __init__(self, win: MPI.Win) -> None:
        self.win = win

    def slots(self, key: int) -> Iterator[tuple[int, int]]:
        """The ranks and displacements at which ``key`` may be, in the order to try them."""
        total = SLOTS_PER_RANK * self.win.group_size
        home = (key * 0x9E3779B97F4A7C15 >> 32) % total
        for step in range(total):
            rank, slot = divmod((home + step) % total, SLOTS_PER_RANK)
            yield rank, 2 * slot

    async def add(self, key: int, amount: int) -> None:
        found = np.empty(1, np.int64)
        for rank, at in self.slots(key):
            # Of several ranks that try to take an empty slot, exactly one finds it empty.
            request = await self.win.Compare_and_swap(
                np.int64(key), np.int64(EMPTY), found, rank, at
            )
            await request
            if found[0] in (EMPTY, key):
                await self.win.Accumulate(np.int64(amount), rank, at + 1, MPI.SUM)
                return
        raise MemoryError("the table is full")

    async def get(self, key: int) -> int:
        slot = np.empty(2, np.int64)
        for rank, at in self.slots(key):
            request = await self.win.Get_accumulate(None, slot, rank, at, MPI.NO_OP)
            await request
            if slot[0] in (EMPTY, key):
                return int(slot[1])
        return 0


def draws(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).integers(1, KEYS, DRAWS_PER_RANK) ** 3


async def main(comm: MPI.Intracomm) -> None:
    async with MPI.Win.Allocate(16 * SLOTS_PER_RANK, disp_unit=8, comm=comm) as win:
        counts = Counts(win)

        async def add_all(keys: np.ndarray) -> None:
            for key in keys.tolist():
                await counts.add(key, 1)

        await win.Lock_all()
        # Several tasks at once hide the round trips to other hosts.
        await asyncio.gather(*map(add_all, np.array_split(draws(comm.rank), TASKS)))
        await win.Flush_all()
        await comm.Barrier()
        asked = [number**3 for number in range(1 + comm.rank, KEYS + 10, comm.size)]
        answers = [await counts.get(key) for key in asked]
        await win.Unlock_all()

    drawn = np.concatenate([draws(rank) for rank in range(comm.size)])
    right = answers == [np.count_nonzero(drawn == key) for key in asked]
    if not await comm.allreduce(right, MPI.LAND):
        raise SystemExit("WRONG: the table's counts are not those of the keys that were drawn")
    if comm.rank == 0:
        print(f"Ranks: {comm.size}. The count of each key matches serial numpy.")


if __name__ == "__main__":
    MPI.run(main)
