"""Random one-sided operations, in every synchronisation mode and on every kind of window.

Each origin has a slice of its own in each window, and all share one more for commuting updates. So
the outcome does not depend on the order in which the ranks run.
"""

import numpy as np
from game import blank, datatype

import aiompi as MPI

SLICE = 9000
FLAVORS = ("Create", "Allocate", "Allocate_shared", "Create_dynamic")
MODES = ("fence", "pscw", "pscw with Test", "exclusive", "shared", "all")
FLUSHES = ("Flush", "Flush_local", "Flush_all", "Flush_local_all")
CALLS = ("Put", "Get", "Accumulate", "Get_accumulate", "Fetch_and_op", "Compare_and_swap")


class Table:
    """One window, with what the calls of the open epoch have used and got."""

    def __init__(self, comm, game, code):
        self.comm, self.game, self.code = comm, game, code
        self.unit = np.dtype(code).itemsize
        self.bases = None
        self.kept, self.results = [], []

    async def open(self, flavor):
        comm, count = self.comm, (self.comm.size + 1) * SLICE
        self.memory = np.empty(count, self.code)
        if flavor == "Create":
            self.win = await MPI.Win.Create(self.memory, self.unit, comm=comm)
        elif flavor == "Create_dynamic":
            self.win = await MPI.Win.Create_dynamic(comm=comm)
            self.win.Attach(self.memory)
            self.bases = await comm.allgather(MPI.Get_address(self.memory))
        else:
            self.win = await getattr(MPI.Win, flavor)(count * self.unit, self.unit, comm=comm)
            self.memory = np.frombuffer(self.win.tomemory(), self.code)
        self.memory[:] = self.game.data(count, self.code)
        await comm.Barrier()

    def at(self, rank, index):
        return index if self.bases is None else self.bases[rank] + index * self.unit

    def keep(self, buffer, result=False):
        (self.results if result else self.kept).append(buffer)
        return buffer

    async def operate(self, rank, with_requests):
        """One call on our slice of ``rank``, and one on the slice that all share."""
        game, code, win, dice = self.game, self.code, self.win, self.game.dice
        name = dice.choice(CALLS if code in "il" else CALLS[:-1])
        ops = ["SUM", "MAX", "MIN", "PROD", "REPLACE", *(["BXOR", "LOR"] if code in "il" else [])]
        op = getattr(MPI, dice.choice(ops + ["NO_OP"] * (name in CALLS[3:5])))
        count = 1 if name in CALLS[4:] else game.count()
        start = self.at(rank, self.comm.rank * SLICE + dice.randrange(SLICE - count + 1) // 3)
        origin = self.keep(game.data(count, code))
        result = self.keep(blank(count, code), result=True)
        if name == "Fetch_and_op":
            await win.Fetch_and_op(origin, result, rank, start, op)
        elif name == "Compare_and_swap":
            await win.Compare_and_swap(origin, self.keep(game.data(1, code)), result, rank, start)
        else:
            target, gaps = (start, count, datatype(code)), None
            if 0 < count < SLICE // 3 and game.flip():
                gaps = datatype(code).Create_vector(count, 1, 2).Commit()
                target = (start, 1, gaps)
                if game.flip():
                    origin = [self.keep(game.data(2 * count, code)), 1, gaps]
                    result = [self.keep(blank(2 * count, code), result=True), 1, gaps]
            buffers = {"Get": [result], "Get_accumulate": [origin, result]}.get(name, [origin])
            arguments = [*buffers, rank, target, *([op] if name in CALLS[2:] else [])]
            if with_requests and game.flip():
                request = await getattr(win, "R" + name.lower())(*arguments)
                await request.Wait()
            else:
                await getattr(win, name)(*arguments)
            if gaps is not None:
                gaps.Free()
        shared = self.at(rank, self.comm.size * SLICE)
        await win.Accumulate(self.keep(game.data(5, code)), rank, shared, MPI.SUM)

    async def epoch(self, mode):
        comm, win, game = self.comm, self.win, self.game
        shifts = game.dice.sample(range(comm.size), game.dice.randint(1, comm.size))
        targets = [(comm.rank + shift) % comm.size for shift in shifts]
        if mode == "fence":
            await win.Fence(MPI.MODE_NOPRECEDE)
            for rank in targets:
                await self.operate(rank, False)
            await win.Fence(MPI.MODE_NOSUCCEED)
        elif mode.startswith("pscw"):
            await win.Post(win.group.Incl([(comm.rank - shift) % comm.size for shift in shifts]))
            await win.Start(win.group.Incl(targets))
            for rank in targets:
                await self.operate(rank, False)
            await win.Complete()
            if mode == "pscw":
                game.note("Wait", await win.Wait())
            else:
                while not win.Test():
                    pass
        elif mode == "all":
            await win.Lock_all(game.dice.choice([0, MPI.MODE_NOCHECK]))
            for rank, flush in zip(targets, game.dice.sample(FLUSHES, 4), strict=False):
                await self.operate(rank, True)
                await getattr(win, flush)(*([] if flush.endswith("all") else [rank]))
                game.note(flush, self.results)
            await win.Sync()
            await win.Unlock_all()
        else:
            for rank in targets:
                await win.Lock(rank, MPI.LOCK_SHARED if mode == "shared" else MPI.LOCK_EXCLUSIVE)
                await self.operate(rank, True)
                await win.Flush(rank)
                await self.operate(rank, True)
                await win.Unlock(rank)
        await comm.Barrier()
        await win.Lock(comm.rank)
        game.note(mode, self.results, self.memory)
        await win.Unlock(comm.rank)
        self.kept, self.results = [], []
        await comm.Barrier()


async def play(comm, game):
    for flavor, code in zip(FLAVORS * 2, [*game.dice.sample("ilfd", 4), *"llii"], strict=True):
        table = Table(comm, game, code)
        await table.open(flavor)
        win = table.win
        game.note(flavor, win.attrs[1:], win.flavor, win.group_size, win.group_rank, win.name)
        if flavor == "Allocate_shared":
            memory, unit = win.Shared_query((comm.rank + 1) % comm.size)
            game.note("Shared_query", np.frombuffer(memory, code), unit)
            await comm.Barrier()
        for mode in game.dice.sample(MODES, len(MODES)):
            await table.epoch(mode)
        if flavor == "Create_dynamic":
            win.Detach(table.memory)
        await win.Free()
        game.note("Free", bool(win), win == MPI.WIN_NULL)
