"""`LoopEnd`: tells when ``asyncio.run`` is about to close its loop.

asyncio has no hook for that, and a task would not do, as programs cancel all tasks and go on. But
its last act is to close the loop's asynchronous generators.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable


class LoopEnd:
    """Watches one loop at a time."""

    def __init__(self) -> None:
        self._callback: Callable[[], None] | None = None
        self._generator: AsyncGenerator[None, None] | None = None

    def watch(self, callback: Callable[[], None]) -> None:
        """Call back, from the running loop, when it ends."""
        self.unwatch()
        self._callback, self._generator = callback, self._until_closed()
        with contextlib.suppress(StopIteration):
            self._generator.asend(None).send(None)

    def unwatch(self) -> None:
        """Call nothing."""
        generator, self._generator, self._callback = self._generator, None, None
        if generator is not None:
            with contextlib.suppress(StopIteration, StopAsyncIteration):
                generator.aclose().send(None)

    async def _until_closed(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            if self._callback is not None:
                self._generator = None
                await _others_closed()
                if self._callback is not None and self._generator is None:
                    self._callback()


async def _others_closed() -> None:
    """The other generators are closed by tasks like this one, and may still communicate."""
    this = asyncio.current_task()
    assert this is not None
    kind = type(this.get_coro())
    if others := [task for task in asyncio.all_tasks() - {this} if type(task.get_coro()) is kind]:
        await asyncio.wait(others)
