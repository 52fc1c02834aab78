"""Every reduction and scan, with each operation on each type that MPI defines it for."""

from itertools import cycle

import numpy as np
from collectives import RootRole
from game import datatype

import aiompi as MPI

INTEGERS = "bhilqBHILQ"
CODES = {
    **dict.fromkeys(["SUM", "PROD"], INTEGERS + "fdgFDG"),
    **dict.fromkeys(["MAX", "MIN"], INTEGERS + "fdg"),
    **dict.fromkeys(["LAND", "LOR", "LXOR"], INTEGERS + "?"),
    **dict.fromkeys(["BAND", "BOR", "BXOR"], INTEGERS),
}
PAIRS = {"SHORT": "h", "INT": "i", "LONG": "l", "FLOAT": "f", "DOUBLE": "d", "LONG_DOUBLE": "g"}
BETWEEN_GROUPS = ["Reduce", "Allreduce", "Reduce_scatter_block", "Reduce_scatter"]
CALLS = [*BETWEEN_GROUPS, "Scan", "Exscan"]


def compose(inbuf, inoutbuf, kind):
    """Composes maps x -> a * x + b, each packed into an int64: associative, but not commutative."""
    if kind is None:
        return f"{inbuf}{inoutbuf}"
    first, second = (np.frombuffer(each, "u4").reshape(-1, 2) for each in (inbuf, inoutbuf))
    second[:, 1] += second[:, 0] * first[:, 1]
    second[:, 0] *= first[:, 0]
    return None


def elements(game, count, code):
    """An array and its datatype. `code` is numpy's, or the name of a pair's value."""
    if code not in PAIRS:
        return game.data(count, code), datatype(code)
    pairs = np.zeros(count, np.dtype([("value", PAIRS[code]), ("index", "i")], align=True))
    pairs["value"], pairs["index"] = game.data(count, "b") // 3, game.data(count, "B")
    return pairs, getattr(MPI, f"{code}_INT")


async def reduce_buffers(game, role, name, op_name, op, code):
    """On an intercommunicator, the reduce-scatters need groups of one size."""
    comm, role.code = role.comm, code
    sent = kept = min(game.count(), 300) if code in PAIRS else game.count()
    keywords = {"root": role.root} if name == "Reduce" else {}
    if name == "Reduce_scatter_block":
        sent = kept * comm.size
    elif name == "Reduce_scatter":
        counts = [min(count, 300) for count in game.counts(comm.size)]
        sent, kept, keywords = sum(counts), counts[comm.rank], {"recvcounts": counts}
    in_place = role.in_place and (name != "Reduce" or role.is_root)
    source, kind = elements(game, sent, code)
    target, _ = elements(game, sent if in_place else kept, code)
    # mpi4py crashes on that spelling in a reduce-scatter.
    typed = game.own.integers(2) and "scatter" not in name
    marker = [MPI.IN_PLACE, kind] if typed else MPI.IN_PLACE
    sending, receiving = marker if in_place else [source, kind], [target, kind]
    if name == "Reduce":
        sending, receiving = sending if role.is_leaf else None, receiving if role.is_root else None
    await game.call(comm, name, sending, receiving, op=op, **keywords)
    # MPI leaves rank 0's result of an Exscan undefined, and also what lies past a rank's share.
    defined = 0 if (name, comm.rank) == ("Exscan", 0) else kept
    game.note(f"{role.label(name)} {op_name}", source, target[:defined])


async def reduce_objects(game, role, name, op_name, op):
    value = int(game.own.integers(0, 4))
    if op_name.endswith("LOC"):
        value = value // 2, int(game.own.integers(0, 9))
    elif op_name == "SUM" and game.flip():
        value = [value, role.rank]
    root = [role.root] if name == "reduce" else []
    game.note(f"{role.label(name)} {op_name}", await game.call(role.comm, name, value, op, *root))


async def play(comm, game):
    cases = [(name, code) for name, codes in CODES.items() for code in codes]
    cases += [(name, pair) for name in ("MINLOC", "MAXLOC") for pair in PAIRS]
    game.dice.shuffle(cases)
    for (op_name, code), name in zip(cases, cycle(CALLS)):
        op = getattr(MPI, op_name)
        for call in name, game.dice.choice(CALLS):
            await reduce_buffers(game, RootRole(comm, game), call, op_name, op, code)
        (left, kind), (right, _) = elements(game, 9, code), elements(game, 9, code)
        op.Reduce_local([left, kind], [right, kind])
        game.note(f"Reduce_local {code} {op_name}", left, right)

    ordered = MPI.Op.Create(compose, commute=False)
    for name in CALLS * 5:
        await reduce_buffers(game, RootRole(comm, game), name, "compose", ordered, "l")

    ops = {name: getattr(MPI, name) for name in [*CODES, "MINLOC", "MAXLOC"]}
    ops |= {"compose": ordered, "function": lambda x, y: f"{x},{y}"}
    for op_name, op in ops.items():
        for name in "reduce", "allreduce", "scan", "exscan":
            await reduce_objects(game, RootRole(comm, game), name, op_name, op)
    ordered.Free()
