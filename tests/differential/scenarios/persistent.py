"""Partitioned sends, and the calls of the other scenarios as persistent collectives."""

import numpy as np
from collectives import RootRole, each_call
from communicators import between_groups, grids
from game import IS_ORACLE, NUMBERS, Game, blank, datatype
from reductions import CALLS, compose, reduce_buffers

import aiompi as MPI


class PersistentGame(Game):
    async def call(self, comm, name, *arguments, **keywords):
        """Start it twice. Before the first start, its buffers hold other data."""
        if name[0].islower() or (IS_ORACLE and comm.is_inter):  # see `Game.call`
            return await getattr(comm, name)(*arguments, **keywords)
        sources = [each[0] if isinstance(each, list | tuple) else each for each in arguments]
        arrays = [each for each in sources if isinstance(each, np.ndarray)]
        request = await getattr(comm, f"{name}_init")(*arguments, **keywords)
        for contents in list(map(np.zeros_like, arrays)), list(map(np.copy, arrays)):
            for array, content in zip(arrays, contents, strict=True):
                array[...] = content
            await request.Start()
            await request.Wait()
        request.Free()
        return None


async def partitions(comm, game):
    code, unit = game.dice.choice(NUMBERS), game.dice.choice([1, 2, 5, 3000])
    gives, gets = game.dice.choice([1, 2, 3, 6]), game.dice.choice([1, 2, 3, 6])
    sent, received, status = blank(6 * unit, code), blank(6 * unit + 1, code), MPI.Status()
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    send = comm.Psend_init(sent, gives, right, tag=unit)
    receive = comm.Precv_init([received, 6 * unit // gets, datatype(code)], gets, left, unit)
    game.note("inactive", receive.Parrived(0), bool(send), send.Test())
    for way in "each", "range", "list":
        sent[:] = game.data(sent.size, code)
        await MPI.Prequest.Startall([receive, send])
        order = game.dice.sample(range(gives), gives)
        if way == "each":
            for partition in order:
                await send.Pready(partition)
        elif way == "range":
            await send.Pready_range(0, gives - 1)
        else:
            await send.Pready_list(order)
        while not receive.Parrived(0):
            pass
        game.note("Parrived", received[: 6 * unit // gets])
        await receive.Wait(status)
        await send.Wait()
        game.note(f"{way} {gives} {gets}", received, status.source, status.tag, status.count)
    send.Free()
    receive.Free()


async def play(comm, game):
    game.__class__ = PersistentGame
    for _ in range(4):
        await partitions(comm, game)
    for _ in range(2):
        await each_call(comm, game)
    ordered = MPI.Op.Create(compose, commute=False)
    for name in CALLS:
        await reduce_buffers(game, RootRole(comm, game), name, "SUM", MPI.SUM, "d")
        await reduce_buffers(game, RootRole(comm, game), name, "compose", ordered, "l")
    await grids(comm, game, [2, 2])
    await between_groups(comm, game, 2)
