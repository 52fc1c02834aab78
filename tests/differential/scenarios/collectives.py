"""The collectives that move data, within a group or between two."""

import numpy as np
from game import NUMBERS
from specs import equal, in_place, mixed, vector

import aiompi as MPI

ROUNDS = 16


class RootRole:
    """This rank's place in a call with a random root. `side` is its group's number, if of two."""

    def __init__(self, comm, game, side=None):
        self.comm, self.rank, self.side = comm, comm.rank, side
        self.inter = side is not None
        self.peers = comm.remote_size if self.inter else comm.size
        self.widest = max(comm.size, self.peers)
        self.code = game.dice.choice(NUMBERS)
        self.in_place = game.flip() and not self.inter
        number, root_side = game.dice.randrange(840), game.dice.randrange(2)
        if side == root_side:
            self.is_root, self.is_leaf = self.rank == number % comm.size, False
            self.root = MPI.ROOT if self.is_root else MPI.PROC_NULL
        else:
            self.root = number % self.peers
            self.is_root, self.is_leaf = self.rank == self.root and not self.inter, True

    def label(self, name):
        root = {MPI.ROOT: "ROOT", MPI.PROC_NULL: "PROC_NULL"}.get(self.root, self.root)
        return f"{name} {self.code} root={root} in_place={self.in_place} side={self.side}"

    def pairs(self, draw):
        """What this rank gives each peer and gets from each, from a table that all ranks draw."""
        table = [[draw() for _ in range(self.widest)] for _ in range(self.widest)]
        if self.in_place:
            table = [
                [table[min(i, j)][max(i, j)] for j in range(self.peers)] for i in range(self.peers)
            ]
        return table[self.rank][: self.peers], [row[self.rank] for row in table[: self.peers]]


def whole_and_part(game, role, varying, whole_is_sent):
    """The buffer with a block for each peer, and that of this rank's own block."""
    counts = [game.count()] * role.widest
    if varying and game.dice.random() < 0.7:
        counts = game.counts(role.widest)
    part = equal(game, counts[role.rank], 1, role.code, not whole_is_sent)
    if varying and not counts[role.rank] and game.own.integers(2):
        part = 2 * (np.array([]),)
    filled = whole_is_sent or role.in_place
    if varying:
        return vector(game, counts[: role.peers], role.code, filled), part
    return equal(game, counts[0], role.peers, role.code, filled), part


async def broadcast(game, role, name):
    array, spec = equal(game, game.count(), 1, role.code, role.is_root)
    await game.call(role.comm, name, spec, root=role.root)
    return array


async def rooted(game, role, name):
    scatter = name.startswith("Scatter")
    (whole, whole_spec), (part, part_spec) = whole_and_part(game, role, name[-1] == "v", scatter)
    if role.is_root and role.in_place:
        part_spec = in_place(game, role.code)
    specs = [part_spec if role.is_leaf else None, whole_spec if role.is_root else None]
    await game.call(role.comm, name, *(specs[::-1] if scatter else specs), role.root)
    return whole, part


async def allgather(game, role, name):
    (whole, whole_spec), (part, part_spec) = whole_and_part(game, role, name[-1] == "v", False)
    sending = in_place(game, role.code) if role.in_place else part_spec
    await game.call(role.comm, name, sending, whole_spec)
    return whole, part


async def alltoall(game, role, name):
    if name == "Alltoall":
        count = game.count()
        sent, sending = equal(game, count, role.peers, role.code, True)
        received, receiving = equal(game, count, role.peers, role.code, role.in_place)
    elif name == "Alltoallv":
        gives, gets = role.pairs(game.count)
        sent, sending = vector(game, gives, role.code, True)
        received, receiving = vector(game, gets, role.code, role.in_place)
    else:
        gives, gets = role.pairs(game.count)
        given, gotten = role.pairs(lambda: game.dice.choice(NUMBERS))
        sent, sending = mixed(game, gives, given, True)
        received, receiving = mixed(game, gets, gotten, role.in_place)
    if role.in_place:
        sending = MPI.IN_PLACE if name == "Alltoallw" else in_place(game, role.code)
    await game.call(role.comm, name, sending, receiving)
    return sent, received


async def objects(game, role, name):
    each = name in ("scatter", "alltoall")
    value = [game.value() for _ in range(role.peers)] if each else game.value()
    root = [] if name.startswith("all") else [role.root]
    return await game.call(role.comm, name, value, *root)


async def barrier(game, role, name):
    return await game.call(role.comm, name)


CALLS = {
    **dict.fromkeys(["Barrier", "barrier"], barrier),
    "Bcast": broadcast,
    **dict.fromkeys(["Gather", "Gatherv", "Scatter", "Scatterv"], rooted),
    **dict.fromkeys(["Allgather", "Allgatherv"], allgather),
    **dict.fromkeys(["Alltoall", "Alltoallv", "Alltoallw"], alltoall),
    **dict.fromkeys(["bcast", "gather", "scatter", "allgather", "alltoall"], objects),
}


async def each_call(comm, game, side=None):
    """Every call once, in a random order."""
    for name in game.dice.sample(list(CALLS), len(CALLS)):
        role = RootRole(comm, game, side)
        game.note(role.label(name), await CALLS[name](game, role, name))


async def play(comm, game):
    await each_call(MPI.COMM_SELF, game)
    for _ in range(ROUNDS):
        await each_call(comm, game)
