"""What every scenario uses: seeded choices, data, and a transcript of results."""

import hashlib
import importlib
import random

import numpy as np

import aiompi as MPI

IS_ORACLE = MPI.__name__ != "aiompi"
NUMBERS = "bhilBHILfdFD"
DATATYPES = {
    "b": "SIGNED_CHAR",
    "h": "SHORT",
    "i": "INT",
    "l": "LONG",
    "q": "LONG_LONG",
    "?": "C_BOOL",
    "B": "UNSIGNED_CHAR",
    "H": "UNSIGNED_SHORT",
    "I": "UNSIGNED",
    "L": "UNSIGNED_LONG",
    "Q": "UNSIGNED_LONG_LONG",
    "f": "FLOAT",
    "d": "DOUBLE",
    "g": "LONG_DOUBLE",
    "F": "C_FLOAT_COMPLEX",
    "D": "C_DOUBLE_COMPLEX",
    "G": "C_LONG_DOUBLE_COMPLEX",
}
UNTOUCHED = 99
LONGEST_NOTE = 400


class Game:
    """``dice`` gives every rank the same choices, so all must draw from it alike.

    ``own`` is this rank's alone. Data are small whole numbers, so that floating-point results are
    exact in whichever order a library combines them.
    """

    def __init__(self, seed, rank, transcript):
        self.dice = random.Random(seed)
        self.own = np.random.default_rng([seed, rank])
        self.transcript = transcript

    def flip(self):
        return self.dice.random() < 0.5

    def count(self):
        """A length: often zero, and sometimes too long to be sent eagerly."""
        return self.dice.choice([0, 0, 1, 1, 2, 3, 5, 8, 13, 300, 9000])

    def counts(self, blocks):
        return [self.count() for _ in range(blocks)]

    def data(self, count, code):
        values = self.own.integers(0 if code in "?BHILQ" else -3, 4, (2, count))
        return (values[0] + 1j * values[1] if code in "FDG" else values[0]).astype(code)

    def value(self):
        """An object of this rank's own."""
        number = int(self.own.integers(1000))
        values = [None, number, number / 8, str(number), b"x" * number, (number, [True, 2**70])]
        values += [{number: {"a"}}, complex(number, 1), np.arange(number * 20, dtype="i4")]
        return values[self.own.integers(len(values))]

    def note(self, label, *results):
        text = repr(plain(results))
        if len(text) > LONGEST_NOTE:
            text = f"{text[:LONGEST_NOTE]}... {hashlib.sha256(text.encode()).hexdigest()}"
        print(label, "->", text, file=self.transcript)

    async def call(self, comm, name, *arguments, **keywords):
        """Make a collective call, either awaited or through its request.

        mpi4py has no request forms for objects, and some of MPICH 5.0's never complete on an
        intercommunicator. There, our request forms are compared with their blocking ones.
        """
        starter = ("I" if name[0].isupper() else "i") + name.lower()
        must_block = IS_ORACLE and (name[0].islower() or comm.is_inter)
        if self.flip() and not must_block:
            request = await getattr(comm, starter)(*arguments, **keywords)
            if name[0].islower():
                return await request.wait()
            await request.Wait()
            return None
        return await getattr(comm, name)(*arguments, **keywords)


def blank(count, code):
    """A receive buffer in which a stray write shows."""
    return np.full(count, UNTOUCHED, code)


def datatype(code):
    return getattr(MPI, DATATYPES[code])


def from_dtype(code):
    """A new datatype, on which `Commit` has not been called."""
    if IS_ORACLE:
        return importlib.import_module("mpi4py.util.dtlib").from_numpy_dtype(code)
    return MPI.Datatype.from_numpy_dtype(code)


def plain(value):
    """`value` in a form whose repr says all that matters of it."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "fc":  # The sign of a zero depends on the order of operations.
            value = (value + 0).astype("D" if value.dtype.kind == "c" else "d")
        small = value.size <= 40 or value.dtype.names
        content = value.tolist() if small else hashlib.sha256(value.tobytes()).hexdigest()
        return "array", value.shape, value.dtype.kind, content
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value
