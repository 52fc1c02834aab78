"""What Python can't say about an object. Compiled code does it through ``objects.pxd``."""

import sys
from collections.abc import Callable
from typing import Any


def references(value: object) -> int:
    """How many references there are to ``value``, which the caller must hold in a local variable.

    The interpreter's own references vary, so uncompiled code treats every object as shared.
    """
    return sys.maxsize


def dict_size(mapping: dict[Any, Any]) -> int:
    """``len`` without a call, also for a subclass of `dict`."""
    return len(mapping)


def add_send_slot(
    kind: type,
    step: Callable[[Any], Any],
    inner_of: Callable[[Any], Any],
    enter: Callable[[], None],
    leave: Callable[[], None],
) -> None:
    """Let ``await`` get its result from a compiled class without a `StopIteration`.

    ``step(x)`` returns the result, or ``x`` to resume the coroutine ``inner_of(x)``. Both run
    between ``enter()`` and ``leave()``. That must be what ``__next__`` does, which uncompiled code
    goes on using. A module may call this once.
    """
