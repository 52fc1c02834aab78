"""Constants, predefined types and random nested ones: their sizes, bounds and packed bytes.

MPI leaves the bounds of a type without data open, so every block here has some.
"""

import numpy as np
from recipes import build, draw

import aiompi as MPI

PORTABLE = [
    *("BYTE", "CHAR", "SIGNED_CHAR", "UNSIGNED_CHAR", "SHORT", "UNSIGNED_SHORT", "INT"),
    *("UNSIGNED", "LONG_LONG", "FLOAT", "DOUBLE", "INT8_T", "INT16_T", "INT32_T", "INT64_T"),
    *("UINT8_T", "UINT16_T", "UINT32_T", "UINT64_T"),
]
OTHERS = [
    *("PACKED", "WCHAR", "LONG", "UNSIGNED_LONG", "UNSIGNED_LONG_LONG", "LONG_DOUBLE", "C_BOOL"),
    *("AINT", "OFFSET", "COUNT", "C_FLOAT_COMPLEX", "C_DOUBLE_COMPLEX", "C_LONG_DOUBLE_COMPLEX"),
    *("CXX_BOOL", "CXX_FLOAT_COMPLEX", "CXX_DOUBLE_COMPLEX", "CXX_LONG_DOUBLE_COMPLEX"),
    *("CHARACTER", "LOGICAL", "INTEGER", "REAL", "DOUBLE_PRECISION", "COMPLEX", "DOUBLE_COMPLEX"),
    *("INTEGER1", "INTEGER2", "INTEGER4", "INTEGER8", "REAL4", "REAL8", "COMPLEX8", "COMPLEX16"),
]
PAIRS = ["SHORT_INT", "INT_INT", "LONG_INT", "FLOAT_INT", "DOUBLE_INT", "LONG_DOUBLE_INT"]
CONSTANTS = ("COMBINER_", "ORDER_", "DISTRIBUTE_", "TYPECLASS_", "MAX_OBJECT", "MAX_DATAREP")


def measures(datatype):
    return datatype.size, datatype.Get_extent(), datatype.Get_true_extent(), datatype.envelope


def note_predefined(game):
    for name in sorted(name for name in dir(MPI) if name.startswith(CONSTANTS)):
        game.note(name, getattr(MPI, name))
    for name in PORTABLE + OTHERS + PAIRS:
        datatype = getattr(MPI, name)
        external = name in PAIRS or datatype.Pack_external_size("external32", 3)
        game.note(name, measures(datatype), datatype.name, datatype.typestr, external)
    for kind, sizes in [("INTEGER", [1, 2, 4, 8]), ("REAL", [4, 8]), ("COMPLEX", [8, 16])]:
        typeclass = getattr(MPI, f"TYPECLASS_{kind}")
        game.note(kind, [MPI.Datatype.Match_size(typeclass, size).typestr for size in sizes])
    chosen = [MPI.Datatype.Create_f90_integer(digits) for digits in (1, 2, 3, 4, 5, 9, 10, 18)]
    for precision, exponent in [(6, 37), (7, MPI.UNDEFINED), (MPI.UNDEFINED, 38), (15, 307)]:
        chosen.append(MPI.Datatype.Create_f90_real(precision, exponent))
        chosen.append(MPI.Datatype.Create_f90_complex(precision, exponent))
    for datatype in chosen:
        game.note("f90", measures(datatype), datatype.decode()[1:])


def overlaps(comm, datatype):
    """Whether a byte is packed twice, which makes unpacking an error."""
    digits = np.zeros((3, datatype.size), "u1")
    for index, packed in enumerate(digits):
        datatype.Pack((np.arange(datatype.extent) >> 8 * index).astype("u1"), packed, 0, comm)
    return len(np.unique([1, 1 << 8, 1 << 16] @ digits)) < datatype.size


def note_derived(comm, game, recipe):
    datatype = build(MPI, recipe).Commit()
    _, combiner, arguments = datatype.decode()
    arguments.pop("datatypes", None)
    game.note(recipe, measures(datatype), datatype.contents[:3], combiner, arguments)
    # Pack counts the items by the buffer's length, so the data are moved to lie within one.
    length = 2 * datatype.extent + datatype.true_extent
    if length > 1 << 20:
        return
    placed = datatype.Create_hindexed([3], [-datatype.true_lb]).Create_resized(0, length).Commit()
    memory = game.own.integers(256, size=length, dtype="u1")
    packed = np.zeros(placed.Pack_size(1, comm) + 3, "u1")
    game.note("Pack", placed.Pack(memory, packed, 3, comm), packed)
    if not overlaps(comm, placed):
        back = np.zeros_like(memory)
        game.note("Unpack", placed.Unpack(packed, 3, back, comm), back)


def note_external(game, name):
    """One basic type at a time: MPICH 5.0 crashes on the external32 size of a mix."""
    datatype = getattr(MPI, name).Create_vector(5, 2, 3).Commit()
    memory = game.own.integers(256, size=2 * datatype.extent, dtype="u1")
    packed = np.zeros(datatype.Pack_external_size("external32", 2), "u1")
    game.note(name, datatype.Pack_external("external32", memory, packed, 0), packed)
    back = np.zeros_like(memory)
    game.note(name, datatype.Unpack_external("external32", packed, 0, back), back)


async def play(comm, game):
    note_predefined(game)
    for name in PORTABLE:
        note_external(game, name)
    basics = ["CHAR", "SHORT", "INT", "DOUBLE", "C_DOUBLE_COMPLEX"]
    for _ in range(300):
        note_derived(comm, game, draw(game.dice, basics, game.dice.randint(1, 3), least=1))
    await comm.Barrier()
