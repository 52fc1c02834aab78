"""The attributes that a program caches on communicators, windows and datatypes.

A keyval is made without a handle, often at import, so it belongs to the process. An attribute
holds its `Keyval`, which so outlives ``Free_keyval``.
"""

import itertools
from collections.abc import Callable, Container
from inspect import iscoroutinefunction
from typing import Any, NamedTuple

from aiompi._util.arguments import integer
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass

KEYVAL_INVALID = 0

Callback = Callable[[Any, int, Any], Any]


class Keyval(NamedTuple):
    """What happens to an attribute when its handle is duplicated, and when it goes."""

    copy: Callback | None
    delete: Callback | None


Attributes = dict[int, tuple[Keyval, Any]]

# One series, so that a key of one class is unknown to the others.
_numbers = itertools.count(100)


class Keyvals:
    """The keys that the class called ``owner`` has given out, beside its ``predefined`` ones."""

    def __init__(self, owner: str, predefined: Container[int] = ()) -> None:
        self._owner = owner
        self._predefined = predefined
        self._made: dict[int, Keyval] = {}

    def create(self, copy_fn: Callback | bool | None, delete_fn: Callback | None) -> int:
        """``Create_keyval``."""
        if isinstance(copy_fn, bool):
            copy_fn = (lambda handle, keyval, value: value) if copy_fn else None
        for name, callback in (("copy_fn", copy_fn), ("delete_fn", delete_fn)):
            if callback is not None and (not callable(callback) or iscoroutinefunction(callback)):
                raise ArgumentTypeError(
                    f"Create_keyval: {name} is {callback!r}; give None or a plain function of "
                    f"({self._owner.lower()}, keyval, value), since nothing awaits it"
                )
        number = next(_numbers)
        self._made[number] = Keyval(copy_fn, delete_fn)
        return number

    def free(self, keyval: Any) -> int:
        """``Free_keyval``."""
        del self._made[self._find("Free_keyval", keyval, {})[0]]
        return KEYVAL_INVALID

    def get(self, attributes: Attributes, keyval: Any) -> Any:
        """``Get_attr``, for a key of the program's."""
        attribute = attributes.get(self._find("Get_attr", keyval, attributes)[0])
        return None if attribute is None else attribute[1]

    def set(self, handle: object, attributes: Attributes, keyval: Any, value: Any) -> None:
        """``Set_attr``."""
        number, callbacks = self._find("Set_attr", keyval, attributes)
        _delete(handle, attributes, number)
        attributes[number] = callbacks, value

    def delete(self, handle: object, attributes: Attributes, keyval: Any) -> None:
        """``Delete_attr``."""
        _delete(handle, attributes, self._find("Delete_attr", keyval, attributes)[0])

    def _find(self, call: str, keyval: Any, attributes: Attributes) -> tuple[int, Keyval]:
        number = integer(keyval, f"{call}: keyval", ErrorClass.KEYVAL)
        if number in self._made:
            return number, self._made[number]
        if number in attributes:
            return number, attributes[number][0]
        fixed = number in self._predefined
        what = "is predefined, and can only be read" if fixed else "is unknown or freed"
        raise ArgumentValueError(
            f"{call}: keyval {number} {what}; give one from {self._owner}.Create_keyval()",
            ErrorClass.KEYVAL,
        )


def copy_all(handle: object, attributes: Attributes, duplicate: Attributes) -> None:
    """Put into ``duplicate`` what the copy callbacks make of the attributes of ``handle``."""
    for number, (keyval, value) in list(attributes.items()):
        copy = NotImplemented if keyval.copy is None else keyval.copy(handle, number, value)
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
            keyval.delete(handle, number, value)
        attributes.pop(number, None)
