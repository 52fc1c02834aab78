"""Error handlers, and the error classes and codes that a program adds."""

from typing import Any, NoReturn

from aiompi._util.arguments import integer, text
from aiompi.errors import (
    ArgumentValueError,
    ErrorClass,
    UnsupportedError,
    added_classes,
    added_strings,
    class_of,
    last_used_code,
    string_of,
)

MAX_ERROR_STRING = 512


class Errhandler:
    """A predefined error handler. Only ``ERRORS_RETURN`` can be set: errors are exceptions."""

    __module__ = "aiompi"

    def __init__(self, name: str = "ERRHANDLER_NULL") -> None:
        self._name = name

    def __repr__(self) -> str:
        return f"aiompi.{self._name}"

    def __bool__(self) -> bool:
        return self._name != "ERRHANDLER_NULL"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._name if globals().get(self._name) is self else (type(self), (self._name,))

    def Free(self) -> None:
        """Do nothing, because all handlers are predefined."""

    def free(self) -> None:
        """As `Free`."""


ERRHANDLER_NULL = Errhandler()
ERRORS_RETURN = Errhandler("ERRORS_RETURN")
ERRORS_ABORT = Errhandler("ERRORS_ABORT")
ERRORS_ARE_FATAL = Errhandler("ERRORS_ARE_FATAL")


def check_errhandler(errhandler: Errhandler) -> None:
    """Accept ``ERRORS_RETURN``, and refuse every other handler."""
    if errhandler is not ERRORS_RETURN:
        raise UnsupportedError(
            f"errors are always exceptions: give ERRORS_RETURN, not {errhandler!r}"
        )


class ErrhandlerMethods:
    """The error handler methods of `Comm` and `Win`. Errors are always exceptions."""

    def _check_handle(self, call: str) -> None:
        """Raise if the handle can't have an error handler."""

    def Get_errhandler(self) -> Errhandler:
        """Return ``ERRORS_RETURN``, the only handler that an object can have."""
        self._check_handle("Get_errhandler")
        return ERRORS_RETURN

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        """Accept ``ERRORS_RETURN``.

        Raises:
            MPIError: ``errhandler`` is any other handler.
        """
        self._check_handle("Set_errhandler")
        check_errhandler(errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        """Do nothing with ``errorcode``, as MPI does under ``ERRORS_RETURN``."""
        integer(errorcode, "Call_errhandler: errorcode")

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Any) -> NoReturn:
        """Not offered. Catch `MPIError` instead."""
        raise UnsupportedError("errors are always exceptions: catch MPIError in place of a handler")


def added_code(errorcode: Any, what: str) -> int:
    """``errorcode`` as a code or class that the program added."""
    code = integer(errorcode, what)
    if code not in added_classes:
        raise ArgumentValueError(
            f"{what} is {code}; give one from Add_error_class or Add_error_code"
        )
    return code


def Get_error_class(errorcode: int) -> int:
    """Return the class of ``errorcode``, or ``ERR_UNKNOWN``. Each ``ERR_*`` is its own class."""
    return class_of(integer(errorcode, "Get_error_class: errorcode"))


def Get_error_string(errorcode: int) -> str:
    """Return MPI's name for ``errorcode``, or the string from `Add_error_string`."""
    return string_of(integer(errorcode, "Get_error_string: errorcode"))


def Add_error_class() -> int:
    """Return a new error class, for use with ``aiompi.Exception(code)``.

    Added classes and codes belong to this process, so simulated ranks share them.
    """
    code = last_used_code() + 1
    added_classes[code] = code
    return code


def Add_error_code(errorclass: int) -> int:
    """Return a new error code for this process.

    Args:
        errorclass: The code's class: an ``ERR_*`` constant, or a result of `Add_error_class`.

    Raises:
        ValueError: ``errorclass`` is not a class.
    """
    number = integer(errorclass, "Add_error_code: errorclass")
    if number == ErrorClass.SUCCESS or class_of(number) != number:
        raise ArgumentValueError(
            f"Add_error_code: errorclass is {number}; give an ERR_ constant, or one from "
            "Add_error_class"
        )
    code = last_used_code() + 1
    added_classes[code] = number
    return code


def Add_error_string(errorcode: int, string: str) -> None:
    """Set the ``string`` that `Get_error_string` returns for an added ``errorcode`` or class.

    Raises:
        ValueError: The program did not add the code, or the string is longer than
            ``MAX_ERROR_STRING``.
    """
    code = added_code(errorcode, "Add_error_string: errorcode")
    added_strings[code] = text(string, "Add_error_string: string", MAX_ERROR_STRING, ErrorClass.ARG)


def Remove_error_string(errorcode: int) -> None:
    """Remove the string that `Add_error_string` set for ``errorcode``.

    Raises:
        ValueError: The code has no such string.
    """
    if added_strings.pop(added_code(errorcode, "Remove_error_string: errorcode"), None) is None:
        raise ArgumentValueError(f"Remove_error_string: error code {errorcode} has no string")


def Remove_error_code(errorcode: int) -> None:
    """Remove an ``errorcode`` that `Add_error_code` returned, and its string.

    Raises:
        ValueError: It is not such a code.
    """
    code = added_code(errorcode, "Remove_error_code: errorcode")
    if added_classes[code] == code:
        raise ArgumentValueError(f"Remove_error_code: {code} is a class; use Remove_error_class")
    del added_classes[code]
    added_strings.pop(code, None)


def Remove_error_class(errorclass: int) -> None:
    """Remove an ``errorclass`` that `Add_error_class` returned, and its string.

    Raises:
        ValueError: It is not such a class, or it still has codes.
    """
    number = added_code(errorclass, "Remove_error_class: errorclass")
    if added_classes[number] != number:
        raise ArgumentValueError(f"Remove_error_class: {number} is a code; use Remove_error_code")
    if codes := [code for code, each in added_classes.items() if each == number != code]:
        raise ArgumentValueError(
            f"Remove_error_class: class {number} has codes {codes}; remove them first"
        )
    del added_classes[number]
    added_strings.pop(number, None)
