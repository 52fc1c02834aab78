"""Error handlers, and the error classes and codes that a program adds."""

import sys
import traceback
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import Any, NamedTuple, NoReturn

from aiompi import bootstrap
from aiompi._util.arguments import integer, text
from aiompi._util.handles import HandleMethods, kind_of
from aiompi.comm.base import simulated_rank
from aiompi.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ErrorClass,
    MPIError,
    added_classes,
    added_strings,
    class_of,
    last_used_code,
    string_of,
)
from aiompi.leaf import lock

MAX_ERROR_STRING = 512


def abort_job(errorcode: int) -> NoReturn:
    """End every rank of the job at once. In a simulation, end only the simulation."""
    if (simulated := simulated_rank.get()) is not None:
        simulated.abort(errorcode)
    bootstrap.current().abort(errorcode)


class Action(NamedTuple):
    """What a handler does. A program's ``function`` is for objects of the class ``kind``."""

    name: str
    function: Callable[[Any, int], object] | None = None
    kind: type = object


class Errhandler(HandleMethods):
    """What happens when a call on a `Comm`, `Win`, `File` or `Session` fails.

    - ``ERRORS_RETURN``, the default of every new object: the call raises `MPIError`.
    - ``ERRORS_ARE_FATAL`` and ``ERRORS_ABORT``: the rank prints the error and ends the job, as
      `Comm.Abort` does. The exit status is the error class.
    - One from ``Create_errhandler``: its function runs, and then the call raises.

    ``Errhandler()`` equals ``ERRHANDLER_NULL``, and ``Errhandler(errhandler)`` is another handle.
    """

    __module__ = "aiompi"

    def __init__(self, errhandler: "Errhandler | None" = None) -> None:
        if isinstance(errhandler, str):  # what a stored pickle of a copy has
            errhandler = globals()[errhandler]
        if errhandler is not None and not isinstance(errhandler, Errhandler):
            raise ArgumentTypeError(f"{errhandler!r} is not an Errhandler", ErrorClass.ERRHANDLER)
        self._action: Action | None = None if errhandler is None else errhandler._action

    @staticmethod
    def _of(action: Action) -> "Errhandler":
        errhandler = Errhandler()
        errhandler._action = action
        return errhandler

    def __repr__(self) -> str:
        action = self._action or Action("ERRHANDLER_NULL")
        return f"<aiompi.Errhandler {action.name}>" if action.function else f"aiompi.{action.name}"

    def __bool__(self) -> bool:
        return self._action is not None

    def __eq__(self, other: object) -> bool:
        return self._action is other._action if isinstance(other, Errhandler) else NotImplemented

    def __hash__(self) -> int:
        return id(self._action) >> 4

    def Free(self) -> None:
        """As `free`."""
        self.free()

    def free(self) -> None:
        """Make this handle null, unless it is a constant. Objects that have the handler keep it."""
        if self._action is not None and globals().get(self._action.name) is not self:
            self._action = None


ERRHANDLER_NULL = Errhandler()
ERRORS_RETURN = Errhandler._of(Action("ERRORS_RETURN"))
ERRORS_ABORT = Errhandler._of(Action("ERRORS_ABORT"))
ERRORS_ARE_FATAL = Errhandler._of(Action("ERRORS_ARE_FATAL"))


class ErrhandlerMethods:
    """The error handler methods of `Comm`, `Win`, `File` and `Session`."""

    def _errhandler_holder(self, call: str) -> Any:
        """What the handles on the object share. Its ``errhandler`` is None or an `Action`."""
        raise NotImplementedError

    @classmethod
    def _prepare_errhandler(cls, errhandler: Any, call: str) -> Action | None:
        """Check a handler that an object is to get, and return what its holder stores."""
        if not isinstance(errhandler, Errhandler):
            raise ArgumentTypeError(
                f"{call}: errhandler is {errhandler!r}; give an Errhandler", ErrorClass.ERRHANDLER
            )
        action, kind = errhandler._action, kind_of(cls)
        if action is None or not issubclass(kind, action.kind):
            raise ArgumentValueError(
                f"{call}: errhandler is {errhandler!r}; give a predefined one, or one from "
                f"{kind.__name__}.Create_errhandler",
                ErrorClass.ERRHANDLER,
            )
        if errhandler == ERRORS_RETURN:
            return None
        from aiompi.comm.error_dispatch import catch_errors  # few programs set a handler

        catch_errors(kind)
        return action

    def _error_action(self) -> Action | None:
        """The object's handler. None stands for ``ERRORS_RETURN``, which a freed object has."""
        try:
            action: Action | None = self._errhandler_holder("").errhandler
        except MPIError:
            return None
        return action

    def _invoke(self, action: Action, error: MPIError) -> None:
        if action.function is not None:
            lock.call_user_code(action.function, self, error.error_code)
            return
        print(f"aiompi: a call on {self!r} failed under {action.name}", file=sys.stderr)
        traceback.print_stack()
        print(*traceback.format_exception_only(error), sep="", end="", file=sys.stderr, flush=True)
        abort_job(error.error_class if 0 < error.error_class < 256 else 1)

    def Get_errhandler(self) -> Errhandler:
        """Return a new handle on the object's error handler. At first that is ``ERRORS_RETURN``."""
        action = self._errhandler_holder("Get_errhandler").errhandler
        return Errhandler(ERRORS_RETURN) if action is None else Errhandler._of(action)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        """Set what happens on this rank when a call on the object, or a request from one, fails.

        Objects that are made from this one don't inherit the handler.

        Args:
            errhandler: A predefined `Errhandler`, or one from this class's `Create_errhandler`.

        Raises:
            ValueError: ``errhandler`` is null, or was created for another class.
        """
        holder = self._errhandler_holder("Set_errhandler")
        holder.errhandler = self._prepare_errhandler(errhandler, "Set_errhandler")

    def Call_errhandler(self, errorcode: int) -> None:
        """Run the object's handler with ``errorcode``. ``ERRORS_RETURN`` does nothing."""
        code = integer(errorcode, "Call_errhandler: errorcode")
        action = self._errhandler_holder("Call_errhandler").errhandler
        if action is not None:
            self._invoke(action, MPIError(code))

    @classmethod
    def Create_errhandler(cls, errhandler_fn: Callable[[Any, int], object]) -> Errhandler:
        """Make an error handler for objects of this class.

        Args:
            errhandler_fn: A plain function of the handle and the error code. When it returns, the
                call that failed raises its `MPIError`. If it raises, the call raises that instead.

        Raises:
            TypeError: ``errhandler_fn`` is not callable, or is a coroutine function.
        """
        if not callable(errhandler_fn) or iscoroutinefunction(errhandler_fn):
            raise ArgumentTypeError(
                f"Create_errhandler: errhandler_fn is {errhandler_fn!r}; give a plain function of "
                "(handle, errorcode), since nothing awaits it"
            )
        return Errhandler._of(Action(repr(errhandler_fn), errhandler_fn, kind_of(cls)))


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
