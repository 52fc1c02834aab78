"""The errors of bad arguments, which are also what numpy would raise."""

from typing import Any

import numpy as np

import aiompi as MPI
from aiompi._util.arguments import as_int


class BadValueError(MPI.MPIError, ValueError):
    """An argument has a value that can't be used."""

    error_code = MPI.ERR_ARG


class BadTypeError(MPI.MPIError, TypeError):
    """An argument is of a type that can't be used."""

    error_code = MPI.ERR_ARG


class BadIndexError(BadValueError, IndexError):
    """An index is out of range, or the indices don't fit together."""


class BadIndexTypeError(BadTypeError, IndexError):
    """An index is not an integer."""


KINDS = (BadIndexError, BadIndexTypeError, BadTypeError, BadValueError, MPI.MPIError)


def blamed(error: Exception, call: str, rank: int) -> MPI.MPIError:
    """``error`` as one of `KINDS`, which names the call and the rank."""
    kind: type[MPI.MPIError] = MPI.MPIError
    if type(error) in KINDS:
        kind = KINDS[KINDS.index(type(error))]
    elif isinstance(error, TypeError):
        kind = BadTypeError
    elif isinstance(error, ValueError | OverflowError):
        kind = BadValueError
    named = kind(f"{call} on rank {rank}: {str(error) or type(error).__name__}")
    if not isinstance(error, MPI.MPIError):
        named.__cause__ = error
    return named


def integer(value: Any, what: str, least: int) -> int:
    """``value`` as an int of at least ``least``."""
    number = as_int(value)
    if number is None:
        raise BadTypeError(f"{what} is {value!r}; give an integer")
    if number < least:
        raise BadValueError(f"{what} is {number}; give at least {least}")
    return number


def integers(values: Any, what: str, least: int) -> tuple[int, ...]:
    """An integer or a sequence of them, as a tuple."""
    if np.iterable(values):
        return tuple(integer(each, f"an item of {what}", least) for each in values)
    return (integer(values, what, least),)


def rank_in(value: Any, what: str, size: int) -> int:
    """``value`` as one of ``size`` ranks."""
    rank = integer(value, what, 0)
    if rank >= size:
        raise BadValueError(f"{what} is {rank}; give a rank below {size}")
    return rank
