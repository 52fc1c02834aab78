"""Checks of integer, flag and string arguments. ``what`` names the argument in errors."""

import operator
from _blake2 import blake2b
from collections.abc import Sequence
from typing import Any

from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass

LARGEST = (1 << 63) - 1
SHOWN_ITEMS = 12
RANK = ErrorClass.RANK  # looking up the member of an enum takes as long as a check


def as_int(value: Any) -> int | None:
    """The int that ``value`` equals, or None if it is no whole number.

    A numpy bool, a whole float and a 0-d array of either all count. Nothing is rounded.
    """
    try:
        return int(operator.index(value))
    except TypeError:
        pass
    # numpy would also convert a string, a complex number and an array of one item.
    dtype = getattr(value, "dtype", None)
    if getattr(value, "ndim", 0) or getattr(dtype, "kind", "f") not in "bf":
        return None
    try:
        number = int(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if number == value else None


def integer(value: Any, what: str, error_class: int = ErrorClass.ARG) -> int:
    """``value`` as an int of at most 64 bits. ``what`` names it, as in ``Split: key``."""
    number = value if type(value) is int else as_int(value)
    if number is None:
        raise ArgumentTypeError(f"{what} is {value!r}; give an int", error_class)
    if not -LARGEST - 1 <= number <= LARGEST:
        raise ArgumentValueError(f"{what} is {number}; give an int of 64 bits", error_class)
    return number


def integers(values: Any, what: str, error_class: int = ErrorClass.ARG) -> list[int]:
    """The items of a sequence, as ints."""
    try:
        items = list(values)
    except TypeError:
        raise ArgumentTypeError(
            f"{what} is {values!r:.80}; give a sequence of ints", error_class
        ) from None
    try:
        return list(map(operator.index, items))
    except TypeError:
        return [integer(*item, error_class) for item in labelled(items, what)]


def at_least(least: int, value: Any, what: str, error_class: int = ErrorClass.ARG) -> int:
    """``value`` as an int that is ``least`` or more."""
    number = integer(value, what, error_class)
    if number < least:
        raise ArgumentValueError(f"{what} is {number}; give {least} or more", error_class)
    return number


def below(limit: int, value: Any, what: str, error_class: int = ErrorClass.RANK) -> int:
    """``value`` as an index into ``limit`` things."""
    number = integer(value, what, error_class)
    if not 0 <= number < limit:
        choices = f"give 0 to {limit - 1}" if limit else "there are none to choose from"
        raise ArgumentValueError(f"{what} is {number}; {choices}", error_class)
    return number


def listed(values: Any, what: str, error_class: int = ErrorClass.ARG) -> list[Any]:
    """The items of a sequence, in a new list. Those of an array are Python's own numbers."""
    if type(values) is list:
        return values.copy()
    if getattr(values, "ndim", 0) == 1 and hasattr(values, "tolist"):
        items: list[Any] = values.tolist()
        return items
    try:
        iterator = iter(values)
    except TypeError:
        raise ArgumentTypeError(f"{what} is {values!r}; give a sequence", error_class) from None
    return [*iterator]


def labelled(values: Any, what: str, error_class: int = ErrorClass.ARG) -> list[tuple[Any, str]]:
    """Each item of a sequence, with a name for it."""
    items = listed(values, what, error_class)
    return [(item, f"{what}[{place}]") for place, item in enumerate(items)]


def each_at_least(
    least: int, values: Any, what: str, error_class: int = ErrorClass.ARG
) -> list[int]:
    """`at_least` for each item of a sequence."""
    items = listed(values, what, error_class)
    for item in items:
        if type(item) is not int or not least <= item <= LARGEST:
            return [at_least(least, *each, error_class) for each in labelled(items, what)]
    return items


def ranks_below(size: int, values: Any, what: str) -> list[int]:
    """``values`` as ranks of a group of ``size``."""
    items = listed(values, what, RANK)
    for item in items:
        if type(item) is not int or not 0 <= item < size:
            return [below(size, *each) for each in labelled(items, what)]
    return items


def flag(value: Any, what: str) -> bool:
    """``value`` as a bool. An int serves too."""
    number = value if type(value) is bool else as_int(value)
    if number is None:
        raise ArgumentTypeError(f"{what} is {value!r}; give True or False")
    return bool(number)


def text(value: Any, what: str, limit: int, error_class: int) -> str:
    """``value``, a str or its UTF-8 bytes, as a str of at most ``limit`` characters."""
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{what} is {value!r}; give a str", error_class)
    if len(value) > limit:
        raise ArgumentValueError(
            f"{what} {value[:20]!r}... has {len(value)} characters; give {limit} at most",
            error_class,
        )
    return value


def counted(values: Any, count: int, what: str, of: str) -> list[Any]:
    """`listed`, for a sequence that has an item for each of ``count`` things."""
    items = listed(values, what)
    if len(items) != count:
        raise ArgumentValueError(f"{what} has {len(items)} items; give {count}, one for each {of}")
    return items


def one_each(values: Any, count: int, what: str, of: str) -> list[tuple[Any, str]]:
    """`counted` and `labelled`."""
    return labelled(counted(values, count, what, of), what)


def brief(values: Sequence[int]) -> str:
    """A short text that shows ``values``, and differs whenever they do."""
    text = str(list(values))
    if len(values) <= SHOWN_ITEMS:
        return text
    digest = blake2b(text.encode(), digest_size=8).hexdigest()
    start = ", ".join(map(str, values[:SHOWN_ITEMS]))
    return f"[{start}, ... ({len(values)} items, digest {digest})]"
