"""``MPI.Exception``, and which exception mpi4py raises in place of each of aiompi's."""

import builtins
import functools
import operator
import os
import re
import sys
from typing import Any

import aiompi
from aiompi.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ErrorClass,
    MessageError,
    MPIError,
    UnsupportedError,
    string_of,
)

_MPI4PY = getattr(sys.modules.get("mpi4py"), "__file__", None) or ""
IS_MPI4PY = _MPI4PY.startswith(os.path.dirname(aiompi.__file__) + os.sep)
"""Whether the program has imported the ``mpi4py`` package that comes with aiompi."""
MODULE = "mpi4py.MPI" if IS_MPI4PY else "aiompi.blocking"

RAISED_BY_PYTHON: list[tuple[str, type[builtins.Exception] | None]] = [
    (r"is DATATYPE_NULL|OP_NULL|not defined for|no reduction|unavailable|and swapped", None),
    (r"is not persistent|index describes", None),
    (r"64 bits|2\*\*62", OverflowError),
    (r"is read-only|not contiguous|can't be a buffer|can't describe|GPU buffers", BufferError),
    (r"no predefined datatype is|holds Python objects|is not a type code such", KeyError),
    (r"an array of .* is not a buffer|the datatype is .*give one such as aiompi.DOUBLE$", KeyError),
    (r"of [015-9]\d* items is not a buffer spec|the datatypes are", ValueError),
    (r"one for each|as many of each|equal block|the result has|inbuf has|exactly one", ValueError),
    (r"give a count|outside the buffer|but the buffer has \d+$|ranks receive", ValueError),
    (r"\d: the (count|offset) is -\d+", ValueError),
    (r"target has \d+ items|has no type code|cannot serialize|fromaddress|allocate:", ValueError),
]
"""mpi4py finds some bad arguments itself, and leaves the others to the MPI library. The first
pattern that an argument error's message has gives Python's exception, or None for the library's."""


@functools.total_ordering
class Exception(MPIError):
    """An error of an MPI call. It compares and hashes as its error code does.

    Args:
        ierr: The error code.
    """

    __module__ = MODULE
    _message: str | None = None

    def __init__(self, ierr: int = 0, /) -> None:
        code = operator.index(ierr)
        self.error_code = code if code >= 0 else int(ErrorClass.UNKNOWN)
        RuntimeError.__init__(self, self.error_code)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.error_code,), vars(self)

    def __str__(self) -> str:
        return string_of(self.error_code) if self._message is None else self._message

    def __repr__(self) -> str:
        return f"MPI.Exception({self.error_code})"

    def __int__(self) -> int:
        return self.error_code

    def __bool__(self) -> bool:
        return self.error_code != 0

    def __hash__(self) -> int:
        return hash(self.error_code)

    def __eq__(self, other: object) -> bool:
        return self.error_code == int(other) if isinstance(other, int | Exception) else False

    def __lt__(self, other: "int | Exception") -> bool:
        if not isinstance(other, int | Exception):
            return NotImplemented
        return self.error_code < int(other)

    def Get_error_class(self) -> int:
        """Return the error class, which is one of the ``ERR_*`` constants."""
        return int(super().Get_error_class())


def exception(code: int, message: str) -> Exception:
    """An ``MPI.Exception`` with aiompi's text, which says more than the standard's."""
    error = Exception(int(code))
    error._message = message
    return error


def translated(error: MPIError) -> BaseException:
    """What mpi4py raises where an awaited call has raised ``error``."""
    if isinstance(error, Exception):
        return error
    message, cause = str(error), error.__cause__
    in_pickle = isinstance(error, MessageError) or "can't be sent" in message
    if in_pickle and cause is not None:
        return cause
    if isinstance(error, ArgumentTypeError | ArgumentValueError | UnsupportedError):
        otherwise = TypeError if isinstance(error, TypeError) else None
        matches = (kind for pattern, kind in RAISED_BY_PYTHON if re.search(pattern, message))
        if (kind := next(matches, otherwise)) is not None:
            return kind(message)
    result = exception(error.error_code, message)
    vars(result).update({**vars(error), **vars(result)})  # such as the ranks that failed
    # The launcher looks at the context, to report first the rank whose failure caused the others.
    result.__cause__, result.__context__ = cause, error
    return result
