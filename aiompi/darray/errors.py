"""The errors for bad arguments. Each is an `MPIError`, and also the type that numpy would raise."""

from typing import Any

import numpy as np

import aiompi as MPI
from aiompi._util.arguments import at_least


class BadValueError(MPI.MPIError, ValueError):
    """An argument has a value that can't be used."""

    __module__ = "aiompi.darray"
    error_code = MPI.ERR_ARG


class BadTypeError(MPI.MPIError, TypeError):
    """An argument is of a type that can't be used."""

    __module__ = "aiompi.darray"
    error_code = MPI.ERR_ARG


class BadIndexError(BadValueError, IndexError):
    """An index is out of range, or the indices don't fit together."""

    __module__ = "aiompi.darray"


class BadIndexTypeError(BadTypeError, IndexError):
    """An index is not an integer."""

    __module__ = "aiompi.darray"


ERROR_TYPES = (BadIndexError, BadIndexTypeError, BadTypeError, BadValueError, MPI.MPIError)


def with_call_and_rank(error: Exception, call: str, rank: int) -> MPI.MPIError:
    """Convert ``error`` to one of `ERROR_TYPES`, with the call and the rank in its message."""
    kind: type[MPI.MPIError] = MPI.MPIError
    if type(error) in ERROR_TYPES:
        kind = ERROR_TYPES[ERROR_TYPES.index(type(error))]
    elif isinstance(error, TypeError):
        kind = BadTypeError
    elif isinstance(error, ValueError | OverflowError):
        kind = BadValueError
    named = kind(f"{call} on rank {rank}: {str(error) or type(error).__name__}")
    if not isinstance(error, MPI.MPIError):
        named.__cause__ = error
    return named


def integers(values: Any, what: str, least: int) -> tuple[int, ...]:
    """An integer or a sequence of them, as a tuple."""
    if np.iterable(values):
        return tuple(at_least(least, each, f"an item of {what}") for each in values)
    return (at_least(least, values, what),)
