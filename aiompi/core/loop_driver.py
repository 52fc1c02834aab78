"""`LoopDriver`: polls a progress engine from one event loop. See `aiompi.core.progress`."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import Any

from aiompi.leaf import lock, threads
from aiompi.leaf.loops import running_loop

Check = tuple[float, Callable[[], None]]
"""A time, and what to call then."""


class LoopDriver:
    """While it is awake, each turn of the loop polls. Asleep, it waits for a reader or a timer.

    Any thread that holds the engine lock may call its methods.
    """

    def __init__(self, engine: Any, loop: asyncio.AbstractEventLoop) -> None:
        self.engine = engine
        """The `ProgressEngine`, whose module imports this one."""
        self.loop = loop
        self.thread = threads.get_ident()
        """The thread in which the loop last polled."""
        self.awake = False
        self.watched: tuple[int, ...] = ()
        self.readers: list[int] = []
        """Copies of the ``watched`` descriptors. Only the loop's thread can remove a reader, and
        another thread may close the original before that."""
        self.alarm_timer: asyncio.TimerHandle | None = None
        self.check_timer: asyncio.TimerHandle | None = None
        self.check: Check | None = None

    def wake(self) -> None:
        """Poll from the loop's next turn on."""
        if not self.awake:
            self.awake = True
            self.engine.last_work = self.engine.now()
            self._call_soon(self._turn)

    def _call_soon(self, callback: Callable[[], None]) -> None:
        try:
            if running_loop() is self.loop:
                self.loop.call_soon(callback, context=self.engine.context.copy())
            else:
                self.loop.call_soon_threadsafe(callback, context=self.engine.context.copy())
        except RuntimeError:  # the loop is closed
            self.close()

    def _turn(self) -> None:
        engine, sleeps = self.engine, False
        with lock.held:
            try:
                sleeps = not (engine.thread and engine.take_turn())
            finally:  # also after Ctrl-C, since the loop may run again
                if not sleeps:
                    self.loop.call_soon(self._turn)
            if sleeps:
                self.awake, self.thread = False, threads.get_ident()
                self._set_alarm_timer(engine.time_to_alarm() if engine.thread else None)
                engine.add_sleeper(self)

    def _set_alarm_timer(self, delay: float | None) -> None:
        if self.alarm_timer is not None:
            self.alarm_timer.cancel()
        self.alarm_timer = None if delay is None else self.loop.call_later(delay, self._on_alarm)

    def _on_alarm(self) -> None:
        with lock.held:
            self.engine.wake()

    def _on_readable(self) -> None:
        with lock.held:
            if self.engine.thread:
                self.engine.on_readable(not self.awake)

    def update(self) -> None:
        """The engine's descriptors or its check have changed."""
        if self.loop.is_closed():
            self.close()
        elif running_loop() is self.loop:
            self._update()
        else:
            self._call_soon(self._update)

    def _update(self) -> None:
        engine, loop = self.engine, self.loop
        with lock.held:
            if self.watched is not engine.descriptors:
                for reader in self.readers:
                    loop.remove_reader(reader)
                self.close_readers()
                for descriptor in engine.descriptors:
                    self.readers.append(os.dup(descriptor))
                    loop.add_reader(self.readers[-1], self._on_readable)
                self.watched = engine.descriptors
            if self.check is not engine.check:
                if self.check_timer is not None:
                    self.check_timer.cancel()
                self.check, self.check_timer = engine.check, None
                if self.check is not None:
                    delay = self.check[0] - engine.now()
                    self.check_timer = loop.call_later(delay, self._on_check_due, self.check)
            if not engine.thread:
                self._set_alarm_timer(None)

    def _on_check_due(self, check: Check) -> None:
        with lock.held:
            self.engine.run_check(check)

    def close_readers(self) -> None:
        """Close the copies of the descriptors, without telling the loop."""
        while self.readers:
            os.close(self.readers.pop())

    __del__ = close_readers

    def close(self) -> None:
        """The loop is closed."""
        self.close_readers()
        with contextlib.suppress(KeyError):
            del self.engine.drivers[self.loop]
