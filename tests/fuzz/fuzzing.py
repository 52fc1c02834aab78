"""Seeded cases, and the ways in which they damage and split their input.

By default each fuzzer runs the same few cases. With ``FUZZ_SECONDS`` each goes on for that long,
from a random seed. A failure names its seed, and ``FUZZ_SEED`` repeats that one case.
"""

import contextlib
import itertools
import os
import random
import time
import tracemalloc

EDGES = [0, 1, 2, 3, 7, 8, 63, 64, 255, 256, 65535, 65536, 65537, -1, -2, -3]
EDGES += [(1 << bits) + step for bits in (31, 32, 40, 44, 62) for step in (-1, 0)]
EDGES += [(1 << 63) - 1, -(1 << 63)]
INSERTS = [*":,-=[]%/. \n\0\u00b2\u0663\udc80", "9" * 5000, *map(str, EDGES)]


def seeds(count):
    if "FUZZ_SEED" in os.environ:
        return [int(os.environ["FUZZ_SEED"])]
    if "FUZZ_SECONDS" not in os.environ:
        return range(count)
    end = time.monotonic() + float(os.environ["FUZZ_SECONDS"])
    endless = itertools.count(random.randrange(1 << 40))
    return itertools.chain(
        range(count), itertools.takewhile(lambda _: time.monotonic() < end, endless)
    )


@contextlib.contextmanager
def case(seed):
    try:
        yield random.Random(seed)
    except BaseException as error:
        error.add_note(f"to repeat this case: FUZZ_SEED={seed}")
        raise


def fuzz(count, check):
    """Call ``check`` with a generator for each seed, and return the set of what it returned."""
    outcomes = set()
    for seed in seeds(count):
        with case(seed) as draw:
            outcomes.add(check(draw))
    return outcomes


def covers(outcomes, *expected):
    """Whether the cases reached each of these ends. One case can't."""
    return "FUZZ_SEED" in os.environ or outcomes >= set(expected)


def number(draw):
    return draw.choice(EDGES) if draw.random() < 0.8 else draw.getrandbits(63) >> draw.randrange(63)


def anything(draw, depth=0):
    """A value that msgpack and JSON's types make up."""
    kind = draw.randrange(8 if depth < 3 else 6)
    if kind == 6:
        return [anything(draw, depth + 1) for _ in range(draw.randrange(4))]
    if kind == 7:
        return {draw.choice("abc"): anything(draw, depth + 1) for _ in range(draw.randrange(3))}
    return [None, True, number(draw), 0.5, "text", draw.randbytes(3)][kind]


def reshaped(draw, value):
    """``value`` with one of its parts, at any depth, replaced or taken out."""
    if not isinstance(value, list | dict) or not value or draw.random() < 0.1:
        return number(draw) if type(value) is int and draw.random() < 0.7 else anything(draw)
    copy = value.copy()
    key = draw.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if draw.random() < 0.15:
        del copy[key]
    else:
        copy[key] = reshaped(draw, copy[key])
    return copy


def damaged(draw, data):
    """``data`` after a few flips, cuts, repeats and overwritten words."""
    data = bytearray(data)
    for _ in range(draw.randint(1, 3)):
        start = draw.randrange(len(data) + 1)
        stop = start + draw.choice([1, 1, 2, 8, 50])
        kind = draw.randrange(6)
        if kind == 0:
            data[start : start + 1] = bytes(b ^ 1 << draw.randrange(8) for b in data[start:][:1])
        elif kind == 1:
            data[start:stop] = draw.randbytes(stop - start)
        elif kind == 2:
            del data[start : draw.choice([stop, len(data)])]
        elif kind == 3:
            data[start:start] = data[start:stop] * draw.choice([1, 30])
        elif kind == 4:
            word = number(draw).to_bytes(8, draw.choice(["little", "big"]), signed=True)
            data[start & ~7 : (start & ~7) + 8] = word
        else:  # what starts a long or nested item in msgpack
            data[start : start + 1] = draw.choice([b"\xdd", b"\xdf", b"\xc6", b"\xdb", b"\x91"])
    return bytes(data)


def mistyped(draw, text):
    """``text`` with a part of it replaced, repeated or left out."""
    start = draw.randrange(len(text) + 1)
    stop = min(start + draw.choice([0, 1, 1, 4]), len(text))
    return (
        text[:start] + draw.choice(["", 2 * text[start:stop], draw.choice(INSERTS)]) + text[stop:]
    )


def pieces(draw, data):
    """``data`` cut at a few places, or if it is short perhaps at every byte."""
    if len(data) < 400 and draw.random() < 0.3:
        cuts = range(len(data) + 1)
    else:
        cuts = sorted({0, len(data), *(draw.randint(0, len(data)) for _ in range(6))})
    return [data[start:stop] for start, stop in itertools.pairwise(cuts)]


@contextlib.contextmanager
def allocating_at_most(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= nbytes
    finally:
        tracemalloc.stop()
