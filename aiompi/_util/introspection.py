"""Makes public calls take the engine lock, and shows ``inspect`` which of them must be awaited.

Many of those are no ``async def``: a collective takes its number when it is called, and returns a
coroutine. Others are compiled, and so are no Python functions.
"""

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Coroutine
from types import FunctionType
from typing import Any, TypeVar, cast

from aiompi._util.coroutine import locked
from aiompi.leaf import lock

try:
    from aiompi.leaf.methods import replace_method
except ImportError:  # installed without a compiler

    def replace_method(  # type: ignore[misc]
        owner: type, name: str, make_function: Callable[[Any], Any], *unused: Any
    ) -> None:
        member = vars(owner)[name]
        function = make_function(getattr(member, "__func__", member))
        setattr(owner, name, classmethod(function) if isinstance(member, classmethod) else function)


Function = TypeVar("Function", bound=Callable[..., Any])

CONTEXT_METHODS = ("__aenter__", "__aexit__")
_prepared: set[type] = {object}


def make_entry_points(*classes: type, unlocked: Collection[str] = ()) -> None:
    """Have each public method of these classes and of their bases hold the engine lock.

    So does each step of a coroutine that it returns. ``unlocked`` names the classes and the methods
    that need no lock: they only store their arguments, or read what is constant.
    """
    for owner in {owner for each in classes for owner in each.__mro__} - _prepared:
        _prepared.add(owner)
        for name, member in list(vars(owner).items()):
            function = getattr(member, "__func__", member)
            is_public = not name.startswith("_") or name in CONTEXT_METHODS
            if is_public and hasattr(function, "__code__") and type(member) is not staticmethod:
                locks = (
                    f"{owner.__name__}.{name}" not in unlocked and owner.__name__ not in unlocked
                )
                if returns_coroutine(function):
                    replace_method(owner, name, entry_point, locks, locked)
                elif locks:
                    replace_method(owner, name, entry_point, True, None)


def mark_coroutine_methods(*classes: type) -> None:
    """Mark the public methods that return a coroutine, in classes that use only public calls."""
    for owner in {owner for each in classes for owner in each.__mro__}:
        for name, member in vars(owner).items():
            function = getattr(member, "__func__", member)
            if name[0] != "_" and type(function) is FunctionType and returns_coroutine(function):
                _mark(function)


def entry_point(function: Function) -> Function:
    """A Python function that does ``function`` with the engine lock held."""

    async def awaiting(*args: Any, **keywords: Any) -> Any:
        return await locked(function(*args, **keywords))

    def calling(*args: Any, **keywords: Any) -> Any:
        with lock.held:
            result = function(*args, **keywords)
        return locked(result) if is_awaited else result

    is_async = function.__code__.co_flags & inspect.CO_COROUTINE
    wrapper = functools.update_wrapper(awaiting if is_async else calling, function)
    if is_awaited := returns_coroutine(function):
        _mark(wrapper)
        if sys.version_info >= (3, 12):
            _mark(function)  # `unittest.mock` looks through the wrapper
    return cast("Function", wrapper)


def returns_coroutine(function: Any) -> bool:
    """Whether ``function`` is async, or its return annotation is a coroutine type."""
    if function.__code__.co_flags & inspect.CO_COROUTINE:
        return True
    result = function.__annotations__.get("return")
    if isinstance(result, str):  # `typing.get_type_hints` would slow down the import
        result = function.__globals__.get(result.partition("[")[0])
    result = getattr(result, "__origin__", result)
    return isinstance(result, type) and issubclass(result, Coroutine)


def _mark(function: Any) -> None:
    if sys.version_info >= (3, 12):
        inspect.markcoroutinefunction(function)
    else:
        function._is_coroutine = vars(asyncio.coroutines)["_is_coroutine"]
