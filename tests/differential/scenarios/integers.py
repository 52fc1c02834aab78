"""The integers that mpi4py converts to C, in the many ways that a program may spell them."""

from fractions import Fraction

import numpy as np
from game import blank

import aiompi as MPI

SPELLINGS = [float, np.float64, np.float32, np.int16, np.array, Fraction]
SPELLINGS += [lambda number: np.array(float(number))]
TRUTHS = [bool, np.bool_, lambda number: np.array(bool(number))]


def speller(game):
    """Each rank chooses its own spellings."""

    def spell(number):
        choices = SPELLINGS + TRUTHS * 2 * (number in (0, 1))
        return choices[game.own.integers(len(choices))](number)

    return spell


async def messages(comm, game, spell):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    tag, status = game.dice.randrange(3), MPI.Status()
    request = await comm.isend(game.value(), spell(right), spell(tag))
    await comm.probe(spell(left), spell(tag), status)
    source = game.dice.choice([left, MPI.ANY_SOURCE])
    game.note("recv", status.source, status.tag, await comm.recv(None, spell(source), spell(tag)))
    await request.wait()
    await comm.Barrier()
    sent, got = game.data(3, "d"), blank(3, "d")
    await comm.Sendrecv(sent, spell(right), spell(tag), got, spell(left), spell(tag))
    await comm.Send(sent, spell(MPI.PROC_NULL), spell(tag))
    game.note("Sendrecv", got)
    status.Set_source(spell(1))
    status.Set_tag(spell(tag))
    game.note("Status", repr(status.Get_source()), repr(status.Get_tag()))


async def collectives(comm, game, spell):
    root = game.dice.randrange(comm.size)
    for name in "bcast", "gather":
        game.note(name, await game.call(comm, name, game.value(), root=spell(root)))
    sent, total = game.data(3, "l"), blank(3, "l")
    await game.call(comm, "Reduce", sent, total, MPI.SUM, spell(root))
    await game.call(comm, "Bcast", total, spell(root))
    game.note("Reduce and Bcast", total)
    flag = bytearray(np.intc(game.own.integers(2**31)).tobytes())
    await (await comm.Iagree(memoryview(flag).cast("i"))).Wait()
    game.note("Agree", flag, await comm.Agree(spell(comm.rank % 2 + 2)))


async def constructors(comm, game, spell):
    color, key = (int(number) for number in game.own.integers(0, 2, 2))
    part = await comm.Split(spell(color), spell(key))
    game.note("Split", await part.allgather(comm.rank))
    grid = await comm.Create_cart([comm.size], [True], reorder=False)
    game.note("grid", grid.Shift(spell(0), spell(1)), grid.Get_coords(spell(1)))
    game.note("Compute_dims", MPI.Compute_dims(spell(12), [0, 0]))
    part.Free()
    grid.Free()


async def windows(comm, game, spell):
    win = await MPI.Win.Allocate(spell(16), spell(8), comm=comm)
    target, sent, got = (comm.rank + 1) % comm.size, game.data(2, "l"), blank(2, "l")
    await win.Lock(spell(target), spell(MPI.LOCK_EXCLUSIVE), spell(0))
    await win.Put(sent, spell(target))
    await win.Flush(spell(target))
    await win.Fetch_and_op(sent[:1], got[:1], spell(target), spell(1))
    await win.Flush_local(spell(target))
    await win.Unlock(spell(target))
    game.note("window", got, win.attrs[1:])
    await win.Free()


def datatypes(game, spell):
    count, length = game.dice.randrange(3), game.dice.randrange(3)
    vector = MPI.DOUBLE.Create_vector(spell(count), spell(length), spell(3))
    resized = MPI.INT.Create_contiguous(spell(count)).Create_resized(spell(0), spell(16))
    game.note("datatypes", vector.size, resized.size, resized.extent)
    game.note("errors", MPI.Get_error_class(spell(MPI.SUCCESS)) == MPI.SUCCESS)


async def play(comm, game):
    spell = speller(game)
    for _ in range(8):
        for part in messages, collectives, constructors, windows:
            await part(comm, game, spell)
        datatypes(game, spell)
