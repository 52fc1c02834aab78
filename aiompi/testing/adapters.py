"""Turn async fixtures into plain ones that run on a rank's `RankRunner`.

The result carries none of the original's attributes, so pytest-asyncio and its like, which would
run the fixture on a loop of their own, see nothing to do.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import pytest

from aiompi.testing.rank_runner import RankRunner


def plain_fixture(
    function: Callable[..., Any], stage: RankRunner, *, wide: bool
) -> Callable[..., Any]:
    """A stand-in for fixture ``function``; ``wide`` if its scope is more than one test."""
    if isinstance(function, MethodType):
        # Still a method, because pytest binds it again to each test's instance.
        return MethodType(plain_fixture(function.__func__, stage, wide=wide), function.__self__)

    def fixture(*args: object, **kwargs: object) -> Iterator[object]:
        __tracebackhide__ = True
        if inspect.isgeneratorfunction(function):
            yield from function(*args, **kwargs)
            return
        if not is_async(function):
            yield function(*args, **kwargs)
            return
        with stage.wide_fixture() if wide else contextlib.nullcontext(stage.run) as run:
            if inspect.iscoroutinefunction(function):
                yield run(lambda: function(*args, **kwargs))
                return
            generator = function(*args, **kwargs)
            nothing = object()
            if (value := run(lambda: anext(generator, nothing))) is nothing:
                pytest.fail(f"fixture {function.__name__} did not yield a value", pytrace=False)
            yield value
            if run(lambda: anext(generator, nothing)) is not nothing:
                pytest.fail(f"fixture {function.__name__} has more than one yield", pytrace=False)

    return fixture


def needs_adapting(function: Callable[..., Any]) -> bool:
    """Whether a fixture is async, or is one that pytest-asyncio would give a loop."""
    return is_async(function) or hasattr(function, "_force_asyncio_fixture")


def is_async(function: Callable[..., Any]) -> bool:
    """Whether ``function`` was written with ``async def``."""
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
