"""The name and the cached attributes of a communicator, window or datatype.

A keyval is made without a handle, often at import, so it belongs to the process. Each attribute
keeps its callbacks, so it still works after ``Free_keyval``.
"""

import itertools
import sys
from collections.abc import Callable, Container
from inspect import iscoroutinefunction
from typing import Any, ClassVar, NamedTuple

from aiompi._util.arguments import integer, text
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.leaf import lock

KEYVAL_INVALID = 0
MAX_OBJECT_NAME = 128

Callback = Callable[[Any, int, Any], Any]


class Keyval(NamedTuple):
    """The callbacks that run when an attribute is copied, and when it is deleted."""

    copy: Callback | None
    delete: Callback | None


Attributes = dict[int, tuple[Keyval, Any]]

# One counter for all classes, so that a key of one class is unknown to the others.
_numbers = itertools.count(100)


class KeyvalTable:
    """The keys that the class named ``owner`` has created, and its ``predefined`` keys."""

    def __init__(self, owner: str, predefined: Container[int] = ()) -> None:
        self.owner = owner
        self.predefined = predefined
        self.created: dict[int, Keyval] = {}

    def find(self, call: str, keyval: Any, attributes: Attributes) -> tuple[int, Keyval]:
        """The number and callbacks of a created key, or an argument error."""
        number = integer(keyval, f"{call}: keyval", ErrorClass.KEYVAL)
        if number in self.created:
            return number, self.created[number]
        if number in attributes:
            return number, attributes[number][0]
        fixed = number in self.predefined
        what = "is predefined, and can only be read" if fixed else "is unknown or freed"
        raise ArgumentValueError(
            f"{call}: keyval {number} {what}; give one from {self.owner}.Create_keyval()",
            ErrorClass.KEYVAL,
        )


class AttributeMethods:
    """The name and attribute methods of `Comm`, `Win` and `Datatype`. All are local.

    Every handle on one object sees the same name and attributes.
    """

    _keyvals: ClassVar[KeyvalTable]

    def _read_name(self) -> str:
        raise NotImplementedError

    def _write_name(self, name: str) -> None:
        raise NotImplementedError

    def _attributes(self, call: str) -> Attributes:
        """The object's attributes. For a null handle, raise an error that names ``call``."""
        raise NotImplementedError

    def _predefined_attribute(self, keyval: int) -> int:
        raise NotImplementedError

    def Get_name(self) -> str:
        """Return the object's name on this rank.

        A predefined object starts with its MPI name, such as ``"MPI_COMM_WORLD"``. Any other
        object, a duplicate included, starts with an empty name.
        """
        return self._read_name()

    def Set_name(self, name: str) -> None:
        """Set the object's name on this rank.

        Args:
            name: The new name. Only its first ``MAX_OBJECT_NAME - 1`` characters are kept.

        Raises:
            TypeError: ``name`` is not a string.
            MPIError: The handle is null.
        """
        whole = text(name, "Set_name: name", sys.maxsize, ErrorClass.ARG)
        self._write_name(whole[: MAX_OBJECT_NAME - 1])

    @property
    def name(self) -> str:
        """The object's name. See `Get_name` and `Set_name`."""
        return self.Get_name()

    @name.setter
    def name(self, name: str) -> None:
        self.Set_name(name)

    @classmethod
    def Create_keyval(
        cls,
        copy_fn: Callback | bool | None = None,
        delete_fn: Callback | None = None,
        nopython: bool = False,
    ) -> int:
        """Create a key for attributes of objects of this class.

        The callbacks are plain functions of ``(handle, keyval, value)``, so they can't communicate.
        A key belongs to the process, so simulated ranks share it.

        Args:
            copy_fn: Runs when ``Dup`` or ``Idup`` starts, and returns the duplicate's value, or
                ``NotImplemented`` for no value. ``True`` passes the same value on, and None passes
                nothing. If it raises, the duplication fails on every rank.
            delete_fn: Runs when a value is replaced or deleted, and when the object is freed
                (newest value first). For ``COMM_SELF`` it also runs when the rank leaves its job
                cleanly. If it raises, the value and the object stay. When the rank is leaving, or
                all handles were dropped, the error is logged instead.
            nopython: Has no effect.

        Returns:
            The key, for `Set_attr`, `Get_attr` and `Delete_attr`.

        Raises:
            TypeError: A callback is not callable, or is a coroutine function.
        """
        if isinstance(copy_fn, bool):
            copy_fn = (lambda handle, keyval, value: value) if copy_fn else None
        for name, callback in (("copy_fn", copy_fn), ("delete_fn", delete_fn)):
            if callback is not None and (not callable(callback) or iscoroutinefunction(callback)):
                raise ArgumentTypeError(
                    f"Create_keyval: {name} is {callback!r}; give None or a plain function of "
                    f"({cls._keyvals.owner.lower()}, keyval, value), since nothing awaits it"
                )
        number = next(_numbers)
        cls._keyvals.created[number] = Keyval(copy_fn, delete_fn)
        return number

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        """Free a key, and return ``KEYVAL_INVALID``. Attributes that are set keep working.

        Raises:
            ValueError: ``keyval`` is predefined, freed, or not from this class's `Create_keyval`.
        """
        del cls._keyvals.created[cls._keyvals.find("Free_keyval", keyval, {})[0]]
        return KEYVAL_INVALID

    def Get_attr(self, keyval: int) -> Any:
        """Return the value that is set for a key, or None.

        Args:
            keyval: A key from `Create_keyval`, or a predefined key. The docstrings of `Comm` and
                `Win` list their predefined keys.

        Raises:
            ValueError: The key is unknown to this class.
        """
        number = integer(keyval, "Get_attr: keyval", ErrorClass.KEYVAL)
        if number in self._keyvals.predefined:
            return self._predefined_attribute(number)
        attributes = self._attributes("Get_attr")
        self._keyvals.find("Get_attr", number, attributes)
        return attributes[number][1] if number in attributes else None

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        """Set the value for a key. An old value is deleted first, as by `Delete_attr`.

        Args:
            keyval: A key from `Create_keyval`.
            attrval: Any object. It is not copied.

        Raises:
            ValueError: The key is predefined, or unknown to this class.
        """
        attributes = self._attributes("Set_attr")
        number, callbacks = self._keyvals.find("Set_attr", keyval, attributes)
        _delete(self, attributes, number)
        attributes[number] = callbacks, attrval

    def Delete_attr(self, keyval: int) -> None:
        """Delete the value for ``keyval``, if there is one. It stays if its callback raises.

        Raises:
            ValueError: The key is predefined, or unknown to this class.
        """
        attributes = self._attributes("Delete_attr")
        _delete(self, attributes, self._keyvals.find("Delete_attr", keyval, attributes)[0])


def copy_all(handle: object, attributes: Attributes, duplicate: Attributes) -> None:
    """Put into ``duplicate`` what the copy callbacks make of the attributes of ``handle``."""
    for number, (keyval, value) in list(attributes.items()):
        if keyval.copy is not None:
            copy = lock.call_user_code(keyval.copy, handle, number, value)
            if copy is not NotImplemented:
                duplicate[number] = keyval, copy


def delete_all(handle: object, attributes: Attributes) -> None:
    """Remove the attributes of ``handle``, the newest first."""
    for number in reversed(list(attributes)):
        _delete(handle, attributes, number)


def _delete(handle: object, attributes: Attributes, number: int) -> None:
    """An attribute stays if its delete callback raises."""
    if number in attributes:
        keyval, value = attributes[number]
        if keyval.delete is not None:
            lock.call_user_code(keyval.delete, handle, number, value)
        attributes.pop(number, None)
