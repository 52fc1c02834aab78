"""`Pool.stream`: the caller's side of a generator that runs on a worker."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, TypeVar

from aiompi.pool.functions import PackedFunction
from aiompi.pool.manager import PoolManager
from aiompi.pool.payloads import Packed
from aiompi.pool.protocol import CREDIT, STREAM, STREAM_WINDOW, units_of
from aiompi.pool.tasks import PoolTask, RemoteWorker

T = TypeVar("T")


async def remote_items(
    manager: PoolManager, function: PackedFunction, arguments: Packed, target: RemoteWorker | None
) -> AsyncGenerator[Any, None]:
    """Start the call and yield its items. However this generator ends, it cancels the call."""
    changed = asyncio.Event()
    items: deque[Packed] = deque()
    task = PoolTask(function, arguments, lambda _: changed.set())
    task.items, task.target, task.mode = items, target, task.mode | STREAM
    del arguments
    manager.check_open()
    manager.start(task)
    taken = 0
    try:
        while items or not task.ended:
            if not items:
                task.reader = None
                changed.clear()
                await changed.wait()
                continue
            taken += units_of(items[0])
            if not task.ended:
                task.reader = asyncio.current_task()
                if 2 * taken >= STREAM_WINDOW:
                    task.holders[0].channel.post((CREDIT, task.number, taken))
                    taken = 0
            yield task.unpack(items.popleft())
        task.result()
    finally:
        manager.cancel(task)


class Stream(AsyncGenerator[T, None]):
    """An async generator that is closed when a loop over it ends, even if it is kept."""

    def __init__(self, items: AsyncGenerator[T, None]) -> None:
        self._items = items

    async def __aiter__(self) -> AsyncIterator[T]:
        async with aclosing(self._items) as items:
            async for item in items:
                yield item

    def asend(self, value: None) -> Any:
        return self._items.asend(value)

    def athrow(self, *error: Any) -> Any:
        return self._items.athrow(*error)

    def aclose(self) -> Any:
        return self._items.aclose()
