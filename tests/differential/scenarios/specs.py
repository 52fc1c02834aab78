"""Random buffers, in each of the spellings that mpi4py accepts."""

from itertools import accumulate

import numpy as np
from game import blank, datatype, from_dtype

import aiompi as MPI


def fill(game, count, code, sending):
    return game.data(count, code) if sending else blank(count, code)


def number(game, value):
    """An int, or a 0-d array of it."""
    return np.array(value) if game.own.integers(3) == 0 else value


def any_datatype(game, code):
    """The predefined type, or one from the dtype, which is not committed."""
    return from_dtype(code) if game.own.integers(4) == 0 else datatype(code)


def in_place(game, code):
    spellings = [MPI.IN_PLACE, [MPI.IN_PLACE, datatype(code)], (MPI.IN_PLACE, 0, datatype(code))]
    return spellings[game.own.integers(len(spellings))]


def equal(game, count, blocks, code, sending):
    """An array of equal blocks, and its spec."""
    spelling = game.dice.randrange(6)
    array = fill(game, count * blocks + 2 * (spelling >= 3), code, sending)
    kind, count = any_datatype(game, code), number(game, count)
    short = [array, [array, kind], (array, code)]
    return array, [*short, [array, count], [array, count, kind], [array, (count, 0), kind]][
        spelling
    ]


def scattered(game, sizes, gaps):
    """Where blocks start if they lie in any order with gaps between, and where they all end."""
    starts, end = [0] * len(sizes), 0
    for index in game.own.permutation(len(sizes)):
        starts[index] = end + int(game.own.choice(gaps))
        end = starts[index] + sizes[index]
    return starts, end


def vector(game, counts, code, sending):
    """An array with blocks of these counts, and its spec for a v form."""
    kind, blocks = any_datatype(game, code), len(counts)
    starts, end = scattered(game, counts, [0, 1, 2])
    total, packed = sum(counts), list(accumulate(counts, initial=0))[:-1]
    spellings = [
        (total, [counts]),
        (total, [counts, kind]),
        (total, [counts, None, kind]),
        (total, [(counts, None), kind]),
        (total, [counts, packed, code]),
        (end, [counts, starts, kind]),
        (end, [(counts, starts)]),
        (end, [(counts, starts), kind]),
        (end, [tuple(counts), tuple(starts), kind]),
    ]
    if len(set(counts)) == 1:
        stride = counts[0] + 1
        spellings += 2 * [
            (total, []),
            (total, [kind]),
            (total, [number(game, counts[0]), kind]),
            (stride * blocks, [(counts[0], stride), kind]),
            (stride * blocks, [number(game, counts[0]), number(game, stride), kind]),
        ]
    length, rest = spellings[game.own.integers(len(spellings))]
    array = fill(game, length, code, sending)
    return array, [array, *rest] if rest else array


def mixed(game, counts, codes, sending):
    """Bytes that hold a block of each count and type, and their spec for a w form."""
    kinds = [datatype(code) for code in codes]
    sizes = [count * kind.size for count, kind in zip(counts, kinds, strict=True)]
    starts, end = scattered(game, [-(-size // 16) * 16 for size in sizes], [0, 16])
    array = fill(game, end, "B", sending)
    return array, [array, counts, starts, kinds] if game.flip() else [
        array,
        (counts, starts),
        kinds,
    ]
