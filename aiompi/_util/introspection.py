"""Shows ``inspect`` and ``unittest.mock`` which methods must be awaited.

Many are no ``async def``: a collective takes its number when it is called, and returns a coroutine.
Others are compiled, and so are no Python functions.
"""

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine
from types import FunctionType
from typing import Any


def mark_coroutine_methods(*classes: type) -> None:
    """Mark each public method that is async, or whose return annotation is a coroutine type."""
    for owner in {owner for each in classes for owner in each.__mro__}:
        for name in [name for name in vars(owner) if not name.startswith("_")]:
            member = getattr(owner, name)
            function = getattr(member, "__func__", member)
            if not _returns_coroutine(function):
                continue
            if isinstance(function, FunctionType):
                _mark(function)
            else:
                from aiompi.leaf.methods import replace_method  # built, as this method is compiled

                replace_method(owner, name, _in_python(function))


def _returns_coroutine(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    if code is None:
        return False
    if code.co_flags & inspect.CO_COROUTINE:
        return True
    result = function.__annotations__.get("return")
    if isinstance(result, str):  # `typing.get_type_hints` would slow down the import
        result = function.__globals__.get(result.partition("[")[0])
    result = getattr(result, "__origin__", result)
    return isinstance(result, type) and issubclass(result, Coroutine)


def _in_python(compiled: Any) -> Callable[..., Any]:
    async def awaiting(*args: Any, **keywords: Any) -> Any:
        return await compiled(*args, **keywords)

    def calling(*args: Any, **keywords: Any) -> Any:
        return compiled(*args, **keywords)

    is_async = compiled.__code__.co_flags & inspect.CO_COROUTINE
    function: Callable[..., Any] = awaiting if is_async else calling
    _mark(functools.update_wrapper(function, compiled))
    return function


def _mark(function: Any) -> None:
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(function)
    else:
        function._is_coroutine = vars(asyncio.coroutines)["_is_coroutine"]
