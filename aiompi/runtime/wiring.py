"""Connects a rank to the layers above the core, and to the end of its event loop.

The layers that few programs need are imported on first use.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING

from aiompi import diagnostics
from aiompi.bootstrap.base import Bootstrap
from aiompi.comm.jobs import DynamicLayer, DynamicProcessCalls
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank

# Not on first use: a revocation may arrive when this process can't open any more files.
from aiompi.recovery.state import Recovery

if TYPE_CHECKING:
    from aiompi.diagnostics.deadlock_watch import DeadlockWatch


def wire_rank(rank: Rank) -> None:
    """Prepare a new rank, real or simulated, for use through communicators."""

    def on_control_message(peer: Peer, part: bytes, more: bool) -> None:
        Recovery.of(rank).on_part(peer, part, more)

    rank.connections.peer_table.control_callback = on_control_message
    DynamicLayer.load = _load_dynamic


def _load_dynamic() -> DynamicProcessCalls:
    from aiompi import dynamic

    return dynamic


class LazyDeadlockWatch:
    """Loads and starts the `DeadlockWatch` when its first check is due. Short jobs end before."""

    def __init__(self, rank: Rank, launcher: Bootstrap) -> None:
        self._rank = rank
        self._launcher = launcher
        self._timer: asyncio.TimerHandle | None = None
        self._watch: DeadlockWatch | None = None

    def start(self) -> None:
        """Start, or start again, on the running loop."""
        self.stop()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(diagnostics.DEADLOCK_CHECK_INTERVAL, self._load)

    def _load(self) -> None:
        try:
            from aiompi.diagnostics.deadlock_watch import DeadlockWatch
        except OSError:  # the process is out of file descriptors for now
            self.start()
            return
        self._watch = self._watch or DeadlockWatch(self._rank, self._launcher)
        self._watch.start()

    def stop(self) -> None:
        """Check no more."""
        if self._timer is not None:
            self._timer.cancel()
        if self._watch is not None:
            self._watch.stop()


class LoopEndWatch:
    """Calls back when ``asyncio.run`` is about to close its loop. It watches one loop at a time.

    asyncio has no hook for that. A task would not do, because programs cancel all tasks and go on.
    But the last thing that ``asyncio.run`` does is to close the loop's asynchronous generators.
    """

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
        """Stop watching."""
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
