"""How a blocking call runs an awaited one. ``blocking.pyx`` shadows this, and makes no frame.

`aiompi.blocking.derive` decides what each parameter and result needs, and does all that is rare.
"""

import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

AS_IS, INT, WIDE_INT, HANDLE, OPTIONAL_HANDLE, HANDLES, RARE, STATUSES = range(8)
"""The kinds of parameter. An argument other than None for a RARE one takes the ``rare`` path."""
DROPPED, WRAPPED, WRAPPED_AS_SELF = range(1, 4)
"""The kinds of result, together with AS_IS."""

_thread = threading.local()


def in_call() -> bool:
    """Whether this thread is in a blocking call, which follows mpi4py's rules for its arguments."""
    return getattr(_thread, "in_call", False)


def as_awaited(function: Callable[..., Any], *args: Any) -> Any:
    """Call a late step of an awaited call, which a blocked thread may run while it polls."""
    outer, _thread.in_call = in_call(), False
    try:
        return function(*args)
    finally:
        _thread.in_call = outer


class Handle:
    """A blocking handle.

    Attributes:
        _aio: The awaited handle that does the work.
        _owner: For a request or a message, the handle whose method returned it. Otherwise None.
    """

    __slots__ = ("__weakref__", "_aio", "_owner")
    _aio: Any
    _owner: Any

    def __bool__(self) -> bool:
        return bool(self._aio)


class ExportingHandle(Handle):
    """A handle whose ``__buffer__`` is called before Python 3.12 too, if this is compiled."""

    __slots__ = ()


def reuse_memory(cls: type) -> None:
    """Keep the memory of a few dropped handles of ``cls`` for new ones. Only compiled code can."""


def new_handle(cls: type[Any], aio: Any, owner: Any) -> Any:
    """A handle of class ``cls``, made without a call of its ``__new__``."""
    handle = object.__new__(cls)
    handle._aio, handle._owner = aio, owner
    return handle


class BlockingFunction:
    """A function or method that converts its arguments, calls ``target`` and converts the result.

    Args:
        rules: A `aiompi.blocking.derive.Rules`.
    """

    def __init__(self, rules: Any) -> None:
        self._rules, self.__doc__ = rules, rules.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rules, name)

    def __reduce__(self) -> str:
        return str(self._rules.__qualname__)

    def __repr__(self) -> str:
        return f"<function {self._rules.__qualname__}>"

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        rules = self._rules
        positions = [*range(len(args)), *[rules.positions.get(name, -1) for name in keywords]]
        values = [*args, *keywords.values()]
        statuses: list[Any] = []
        known = 0
        for index, (position, value) in enumerate(zip(positions, values, strict=True)):
            kind = rules.kinds[position] if 0 <= position < len(rules.kinds) else AS_IS
            if kind == RARE and value is not None:
                return rules.rare(*args, **keywords)
            if kind == STATUSES and isinstance(value, list):
                statuses, known = value, len(value)
            if kind not in (AS_IS, RARE, STATUSES):
                values[index] = rules.argument(position, value)
        if rules.awaited_class is not None:
            values[0] = rules.awaited_class
        named = dict(zip(keywords, values[len(args) :], strict=True))
        outer, _thread.in_call = in_call(), True
        try:
            result = rules.target(*values[: len(args)], **named)
            if rules.wait is not None:
                result = rules.wait(result)
        except rules.errors as error:
            failure = error
        else:
            if rules.result_kind in (AS_IS, DROPPED):
                return None if rules.result_kind == DROPPED else result
            return rules.result(result, args[0] if args else None)
        finally:
            _thread.in_call = outer
            rules.convert_added(statuses, known)
        return rules.failed(failure, self, args, keywords)
