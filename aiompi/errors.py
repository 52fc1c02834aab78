"""The error classes of MPI, and the exceptions that carry them."""

import operator
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, SupportsIndex


class ErrorClass(IntEnum):
    """The standard's error classes, exported as ``SUCCESS`` and ``ERR_*``."""

    SUCCESS = 0
    BUFFER = 1
    COUNT = 2
    TYPE = 3
    TAG = 4
    COMM = 5
    RANK = 6
    REQUEST = 7
    ROOT = 8
    GROUP = 9
    OP = 10
    TOPOLOGY = 11
    DIMS = 12
    ARG = 13
    UNKNOWN = 14
    TRUNCATE = 15
    OTHER = 16
    INTERN = 17
    PENDING = 18
    IN_STATUS = 19
    ACCESS = 20
    AMODE = 21
    ASSERT = 22
    BAD_FILE = 23
    BASE = 24
    CONVERSION = 25
    DISP = 26
    DUP_DATAREP = 27
    FILE_EXISTS = 28
    FILE_IN_USE = 29
    FILE = 30
    INFO_KEY = 31
    INFO_NOKEY = 32
    INFO_VALUE = 33
    INFO = 34
    IO = 35
    KEYVAL = 36
    LOCKTYPE = 37
    NAME = 38
    NO_MEM = 39
    NOT_SAME = 40
    NO_SPACE = 41
    NO_SUCH_FILE = 42
    PORT = 43
    QUOTA = 44
    READ_ONLY = 45
    RMA_ATTACH = 46
    RMA_CONFLICT = 47
    RMA_RANGE = 48
    RMA_SHARED = 49
    RMA_SYNC = 50
    SERVICE = 51
    SIZE = 52
    SPAWN = 53
    UNSUPPORTED_DATAREP = 54
    UNSUPPORTED_OPERATION = 55
    WIN = 56
    RMA_FLAVOR = 57
    PROC_ABORTED = 58
    VALUE_TOO_LARGE = 59
    SESSION = 60
    ERRHANDLER = 61
    REVOKED = 62
    PROC_FAILED = 63
    PROC_FAILED_PENDING = 64
    LASTCODE = 65


added_classes: dict[int, int] = {}
"""The class of each error code that the program has added."""
added_strings: dict[int, str] = {}


def last_used_code() -> int:
    """The largest error code, those that the program added included."""
    return max(added_classes, default=ErrorClass.LASTCODE.value)


def class_of(errorcode: int) -> int:
    """The class of an error code. Every code of aiompi is its own class."""
    if errorcode in added_classes:
        return added_classes[errorcode]
    known = ErrorClass.SUCCESS <= errorcode <= ErrorClass.LASTCODE
    return ErrorClass(errorcode) if known else ErrorClass.UNKNOWN


def string_of(errorcode: int) -> str:
    """The standard's name for an error code, or the string that the program gave to its own."""
    error_class = class_of(errorcode)
    if errorcode in added_classes:
        return added_strings.get(errorcode, "")
    name = ErrorClass(error_class).name
    return f"MPI_ERR_{name}" if errorcode else "MPI_SUCCESS"


class MPIError(RuntimeError):
    """The base class of every error that aiompi raises. ``aiompi.Exception`` is the same class.

    The message names the call, the ranks and the tag. An error for a bad argument is also a
    `ValueError` or a `TypeError`, and means that nothing was sent or consumed.

    Args:
        message: The text or, as in mpi4py, an error code.
        error_class: One of the ``ERR_*`` constants.
    """

    __module__ = "aiompi"
    error_code: int = ErrorClass.OTHER

    def __init__(self, message: str | SupportsIndex = 0, error_class: int | None = None) -> None:
        if hasattr(message, "__index__"):
            error_class = operator.index(message)
            message = string_of(error_class)
        super().__init__(message)
        if error_class is not None:
            self.error_code = error_class

    def __reduce__(self) -> tuple[Any, ...]:
        state = dict(vars(self))
        if type(state.get("error_code")) is ErrorClass:  # which is not public
            state["error_code"] = int(self.error_code)
        return type(self), self.args, state

    def Get_error_code(self) -> int:
        """Return the error code. It equals the class, except for codes from `Add_error_code`."""
        return self.error_code

    def Get_error_class(self) -> int:
        """Return the error class, which is one of the ``ERR_*`` constants."""
        return class_of(self.error_code)

    def Get_error_string(self) -> str:
        """Return the message."""
        return str(self)

    @property
    def error_class(self) -> int:
        """One of the ``ERR_*`` constants."""
        return self.Get_error_class()

    @property
    def error_string(self) -> str:
        """The message."""
        return str(self)


class ArgumentValueError(MPIError, ValueError):
    """An argument or setting has a value that can't be used. Nothing was sent."""

    __module__ = "aiompi"
    error_code = ErrorClass.ARG


class ArgumentTypeError(MPIError, TypeError):
    """An argument is of a type that can't be used. Nothing was sent."""

    __module__ = "aiompi"
    error_code = ErrorClass.ARG


class UnsupportedError(MPIError, AttributeError):
    """The program used a part of MPI that aiompi doesn't offer. ``hasattr`` gives False for it."""

    __module__ = "aiompi"
    error_code = ErrorClass.UNSUPPORTED_OPERATION


class MessageError(MPIError):
    """A message from rank ``source`` with ``tag`` arrived, and can't be delivered as asked."""

    __module__ = "aiompi"
    source = -1
    tag = -1


class TruncateError(MessageError):
    """A message is longer than the receive buffer.

    The message is consumed, and the buffer is not changed. ``source`` and ``tag`` identify the
    message.
    """

    __module__ = "aiompi"
    error_code = ErrorClass.TRUNCATE


class MismatchError(MessageError):
    """Two ranks disagree on an element type, or on a collective call or its arguments.

    After a receive, the message is consumed and the buffer is not changed. ``source`` and ``tag``
    identify the message.
    """

    __module__ = "aiompi"
    error_code = ErrorClass.TYPE


class ProcFailedError(MPIError):
    """The operation depends on a rank that died or ended with an exception.

    Messages that had arrived whole from that rank can still be received.

    Attributes:
        ranks: The failed ranks, in ascending order.
    """

    __module__ = "aiompi"
    error_code = ErrorClass.PROC_FAILED
    flag: int | None = None
    """From `Comm.Agree`: what the survivors agreed on."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class PeerLeftError(MPIError):
    """The operation names a rank that has left the job normally.

    What that rank had sent can still be received. A wildcard receive does not raise this error.
    """

    __module__ = "aiompi"
    flag: int | None = None
    """From `Comm.Agree`: what the others agreed on."""


class RevokedError(MPIError):
    """The communicator was revoked, by `Comm.Revoke` or because its constructor was cancelled."""

    __module__ = "aiompi"
    error_code = ErrorClass.REVOKED


class DeadlockError(MPIError):
    """Every rank is waiting, and none can make progress. The message says what each waits for."""

    __module__ = "aiompi"


def misplaced_await(call: str, attribute: str) -> str:
    """The message for ``await comm.call(...).attribute``, which awaits the wrong thing."""
    waits = attribute in ("Wait", "wait")
    right = (
        f"await (await {call}(...)).{attribute}()" if waits else f"(await {call}(...)).{attribute}"
    )
    return (
        f"{call}(...) was never awaited, so it has no attribute {attribute!r}; await the call "
        f"itself first: `{right}`"
    )
