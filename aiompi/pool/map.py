"""`Pool.map`: a feeder task submits items from the iterables, while the caller takes results."""

import asyncio
import warnings
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Sized
from typing import Any

import numpy as np

from aiompi.errors import ArgumentTypeError, MPIError
from aiompi.pool.functions import BATCH_COST, PackedFunction
from aiompi.pool.manager import PoolManager
from aiompi.pool.payloads import Packed, detached
from aiompi.pool.protocol import IN_MAP
from aiompi.pool.tasks import PoolTask

Source = Iterable[Any] | AsyncIterable[Any]

COLLECTIONS = (list, tuple, range, np.ndarray)
AHEAD_PER_SLOT = 4
ITEMS_PER_TURN = 128
"""The feeder yields to the loop after this many items, so they are sent while it reads more."""


class MapCall:
    """One call of `Pool.map`. An item is *ahead* from when it is read until it is yielded."""

    def __init__(
        self,
        manager: PoolManager,
        function: PackedFunction,
        pack_arguments: Callable[[tuple[Any, ...]], Packed],
        ordered: bool,
        ahead: int | None,
        iterables: tuple[Source, ...],
    ) -> None:
        self.manager = manager
        self.function = function
        self.pack_arguments = pack_arguments
        self.ordered = ordered
        self.ahead = ahead
        self.copies = not all(type(each) in COLLECTIONS for each in iterables)
        """Whether to copy array arguments. Any other kind of iterable may reuse one array."""
        self.pending: set[PoolTask] = set()
        self.to_yield: deque[PoolTask] = deque()
        """The next results: all pending tasks if the map is ordered, else the ended ones."""
        self.yielded = 0
        self.latest_cost = BATCH_COST
        self.changed = asyncio.Event()
        self.has_room = asyncio.Event()
        self.bar: Any = None
        self.begun = False

    async def results(
        self, rows: Source, return_exceptions: bool, new_bar: Callable[[], Any] | None
    ) -> AsyncGenerator[Any, None]:
        """Yield the results. However this generator ends, it cancels the pending tasks."""
        self.begun = True
        self.bar = new_bar and new_bar()
        feeder = asyncio.create_task(self._feed(rows), name="Pool: map")
        feeder.add_done_callback(lambda _: self.changed.set())
        to_yield = self.to_yield
        try:
            while self.pending or not feeder.done():
                if not (to_yield and to_yield[0].ended):
                    self.changed.clear()
                    await self.changed.wait()
                    continue
                task = to_yield.popleft()
                self.pending.remove(task)
                self.yielded += 1
                self.has_room.set()
                try:
                    value = task.result()
                except Exception as error:
                    if not return_exceptions:
                        raise
                    value = error
                yield value
            feeder.result()
        finally:
            if not feeder.cancel() and not feeder.cancelled():
                feeder.exception()  # the error of an item that the caller never reached
            for task in self.pending:
                self.manager.cancel(task)
            if self.bar is not None:
                self.bar.close()
            if not feeder.done():
                await asyncio.wait([feeder])

    async def _feed(self, rows: Source) -> None:
        room = await self._room()
        if isinstance(rows, AsyncIterable):
            async for row in rows:
                await self._start(row)
                room = room - 1 or await self._room()
        else:
            for row in rows:
                await self._start(row)
                room = room - 1 or await self._room()

    async def _room(self) -> int:
        """Wait until more items may be read, and return how many."""
        await asyncio.sleep(0)
        while (room := self._limit() - len(self.pending)) <= 0:
            self.has_room.clear()
            await self.has_room.wait()
        return min(room, ITEMS_PER_TURN)

    def _limit(self) -> int:
        """The most items that may be ahead. It grows to two batches a slot for quick items."""
        if self.ahead is not None:
            return self.ahead
        slots = max(1, self.manager.slots)
        batches = min(self.yielded, slots * 2 * BATCH_COST // self.latest_cost)
        return max(AHEAD_PER_SLOT * slots, batches)

    async def _start(self, row: tuple[Any, ...]) -> None:
        task, failure = PoolTask(self.function, b"", self._on_end), None
        task.mode |= IN_MAP
        manager = self.manager
        try:
            task.arguments = self.pack_arguments(row)
            if self.copies and not isinstance(task.arguments, bytes):
                task.arguments = await asyncio.to_thread(detached, task.arguments)
            if manager.max_pending is not None:
                await manager.wait_for_room()
            manager.check_open()
        except MPIError as error:
            failure = error
        self.pending.add(task)
        if self.ordered:
            self.to_yield.append(task)
        if failure is None:
            manager.start(task, False)
            self.latest_cost = task.charged or task.cost()
            return
        task.ended, task.value = True, failure
        self._on_end(task)
        if not isinstance(failure, TypeError):  # the pool has closed
            raise failure

    def _on_end(self, task: PoolTask) -> None:
        if not self.ordered:
            self.to_yield.append(task)
        if self.bar is not None:
            self.bar.update()
        self.changed.set()


def zipped(iterables: tuple[Source, ...]) -> Source:
    """Zip plain or async iterables into argument tuples."""
    if not iterables:
        raise ArgumentTypeError("Pool.map: give at least one iterable after the function")
    iterators: list[Any] = []
    for each in iterables:
        try:
            iterators.append(aiter(each) if isinstance(each, AsyncIterable) else iter(each))
        except TypeError as error:
            raise ArgumentTypeError(f"Pool.map: {error}") from error
    if any(isinstance(each, AsyncIterator) for each in iterators):
        return _zip_async(iterators)
    return zip(*iterators, strict=False)


async def _zip_async(iterators: list[Any]) -> AsyncIterator[tuple[Any, ...]]:
    while True:
        row = []
        try:
            for each in iterators:
                row.append(await anext(each) if isinstance(each, AsyncIterator) else next(each))
        except (StopIteration, StopAsyncIteration):
            return
        yield tuple(row)


def bar_maker(
    progress: bool | dict[str, Any], name: str, iterables: tuple[Source, ...]
) -> Callable[[], Any] | None:
    """Return a function that opens the tqdm bar, or None if no bar is wanted."""
    if not isinstance(progress, bool | dict):
        raise ArgumentTypeError(
            f"Pool.map: progress is {progress!r}; give True, or a dict of tqdm's options"
        )
    if progress is False:
        return None
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise MPIError("Pool.map: progress needs tqdm: pip install 'aiompi[tqdm]'") from error
    lengths = [len(each) for each in iterables if isinstance(each, Sized)]
    options: dict[str, Any] = {"desc": name, "total": min(lengths, default=None), "miniters": 1}
    # tqdm's monitor thread would outlive the bar, and stall reports would take it for the user's.
    bar = type("ProgressBar", (tqdm,), {"monitor_interval": 0})
    return lambda: bar(**options | ({} if progress is True else progress))


def warn_if_unused(reference: "weakref.ref[MapCall]") -> None:
    """Warn if a map's iterator is dropped unused. Closing it frees its `MapCall` first."""
    if (call := reference()) is not None and not call.begun:
        warnings.warn("coroutine 'aiompi.map' was never awaited", RuntimeWarning, stacklevel=1)
