"""Pickle protocol 5 for plain data. ``plain_pickle.pyx`` shadows this, and is faster than `pickle`.

Plain data are None, bools, ints of 64 bits, floats, strs, bytes, and tuples, lists and dicts of
these. Most messages are short and plain, and `pickle` spends most of its time on them in setting
up, and in noting objects that can't occur again. Without a compiler, nothing counts as plain.
"""

from typing import Any

from aiompi.leaf.memory import Span


def dumps(value: Any) -> bytes | None:
    """What ``pickle.dumps(value, 5)`` gives, or None unless ``value`` is plain and under 64 KiB."""
    return None


def loads(data: Span) -> Any:
    """What `pickle.loads` gives, or `NotImplemented` unless ``data`` is a pickle of plain data."""
    return NotImplemented
