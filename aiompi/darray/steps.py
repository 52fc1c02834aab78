"""Long numpy work that does not block the event loop.

Most work is split into steps, as a generator for `aiompi.request_from`. Work that cannot be split,
such as a sort, runs in a thread.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

import numpy as np

from aiompi.darray.distribution import Array

T = TypeVar("T")
Steps = Generator[Any, None, T]

ELEMENTS_PER_STEP = 1 << 16
"""Random access to this many elements takes less than a millisecond."""
ELEMENTS_ON_LOOP = 1 << 13
"""Sorting this many elements takes about as long as switching to a thread and back."""
WORD = 8


def spans(rows: int, width: int = 1) -> Iterator[slice]:
    """Split ``rows`` rows of ``width`` elements into one slice for each step."""
    step = max(1, ELEMENTS_PER_STEP // max(width, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


def take(source: Array, rows: Array, target: Array) -> Steps[None]:
    """``target[:] = source[rows]``, for vectors or matrices, and ``rows`` that are in range."""
    # These steps are longer than others, since prefetching starts slowly in each.
    step = max(1, 4 * ELEMENTS_PER_STEP * WORD // max(target[:1].nbytes, WORD))
    for start in range(0, len(target), step):
        # In its default mode, take fills a temporary and then copies that to `out`.
        source.take(rows[start : start + step], 0, target[start : start + step], "wrap")
        yield


def copy(source: Array, target: Array) -> Steps[None]:
    """``target[...] = source``, for arrays of one shape."""
    width = math.prod(target.shape[1:])
    if target.size <= ELEMENTS_PER_STEP:
        np.copyto(target, source, "unsafe")
    elif width > ELEMENTS_PER_STEP:
        for index in range(len(target)):
            yield from copy(source[index], target[index])
    else:
        for span in spans(len(target), width):
            np.copyto(target[span], source[span], "unsafe")
            yield


def uninterrupted(steps: Steps[None]) -> Steps[None]:
    """Run all of ``steps``, even if the request is cancelled meanwhile."""
    for _ in steps:
        with contextlib.suppress(asyncio.CancelledError):
            yield


async def compute(elements: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call ``function``, in a thread if it has many ``elements``. Cancelling waits for it."""
    if elements <= ELEMENTS_ON_LOOP:
        return function(*arguments)
    return await in_thread(function, *arguments)


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Call ``function`` in a thread. Cancelling waits for it."""
    call = asyncio.ensure_future(asyncio.to_thread(function, *arguments))
    try:
        await asyncio.wait([call])
    except asyncio.CancelledError:
        while not call.done():  # it is using the caller's arrays
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([call])
        if not call.cancelled():
            call.exception()
        raise
    return call.result()
