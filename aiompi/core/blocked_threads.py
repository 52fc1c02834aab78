"""How a thread waits in a blocking call, with no event loop.

One of an engine's blocked threads is the leader. It polls, and then sleeps on the engine's
descriptors. The others sleep on a lock until their own operation is done or they become the leader,
so a message wakes at most two threads.
"""

import math
import os
import select
import sys
import threading
from typing import Any

from aiompi._util.call_site import caller_site
from aiompi.core.operation import Waiter
from aiompi.core.progress import ProgressEngine
from aiompi.errors import ErrorClass, MPIError
from aiompi.leaf import lock


class BlockedThread:
    """One wait of one thread."""

    def __init__(self, threads: "BlockedThreads") -> None:
        self.threads = threads
        self.ident = threading.get_ident()
        self.site = caller_site()
        self.wakeup: Any = None
        """The lock on which it sleeps as a follower."""

    def resume(self) -> None:
        """Its operation is done, or it is to lead."""
        if self.threads.leader is self:
            self.threads.update()
        if self.wakeup is not None:
            wakeup, self.wakeup = self.wakeup, None
            wakeup.release()

    def follow(self) -> None:
        """Sleep until `resume`."""
        wakeup = self.wakeup = threading.Lock()
        wakeup.acquire()
        lock.call_released(wakeup.acquire)


class BlockedThreads:
    """The threads that wait for operations of one engine. For the engine, they are one driver."""

    def __init__(self, engine: ProgressEngine) -> None:
        self.engine = engine
        self.waiting: dict[BlockedThread, None] = {}
        self.leader: BlockedThread | None = None
        self.awake = True
        self.in_poll = False
        """Whether the leader sleeps, and nobody has written to its pipe."""
        self.pipe = os.pipe()
        os.set_blocking(self.pipe[0], False)
        self.watched: tuple[int, ...] | None = None

    def __del__(self, close: Any = os.close) -> None:
        for end in getattr(self, "pipe", ()):
            close(end)

    def wake(self) -> None:
        """Have the leader poll again."""
        self.awake = True
        self.update()

    def update(self) -> None:
        """End the leader's sleep, so that it sees what has changed."""
        if self.in_poll:
            self.in_poll = False
            os.write(self.pipe[1], b"!")

    def wait(self, waiter: Waiter) -> None:
        """Return when the operation of ``waiter`` is done. A signal's handler may raise."""
        thread = BlockedThread(self)
        waiter.wake_by(thread.resume)
        leader = self.leader
        # A signal handler has interrupted the leader, or the interpreter has stopped it for good.
        if leader is not None and (leader.ident == thread.ident or sys.is_finalizing()):
            self.leader = None
        self.engine.note_wakeup()
        try:
            while not waiter.done():
                self.waiting[thread] = None
                if self.leader is None or self.leader is thread:
                    self.leader = thread
                    self._lead(waiter)
                else:
                    thread.follow()
        finally:
            self._remove(thread)

    def step_aside(self) -> None:
        """This thread is about to run the program's code. If it leads, let another one lead."""
        if self.leader is not None and self.leader.ident == threading.get_ident():
            self._remove(self.leader)

    def _remove(self, thread: BlockedThread) -> None:
        self.waiting.pop(thread, None)
        if self.leader is None or self.leader is thread:
            self.leader = None
            self.engine.wake()
            for follower in self.waiting:
                follower.resume()
                self.update()
                break

    def _lead(self, waiter: Waiter) -> None:
        engine, thread = self.engine, self.leader
        engine.last_work = engine.now()
        self.awake = True
        while self.leader is thread and not waiter.done():
            if self.awake and not engine.take_turn():
                self.awake = False
                engine.add_sleeper(self)
            if self.leader is not thread or waiter.done():
                return
            alarm, check = engine.time_to_alarm(), engine.check
            to_check = math.inf if check is None else max(0.0, check[0] - engine.now())
            timeout = 0.0 if self.awake else min(to_check, math.inf if alarm is None else alarm)
            if self._sleep(timeout):
                engine.on_readable(timeout > 0)
            elif engine.time_to_alarm() == 0:
                engine.wake()
            if check is not None and check[0] <= engine.now():
                engine.run_check(check)

    def _sleep(self, timeout: float) -> bool:
        """Let other threads use the engine. True if one of its descriptors is readable."""
        if self.watched is not self.engine.descriptors:
            self.watched, self.poller = self.engine.descriptors, select.poll()
            for descriptor in self.pipe[0], *self.watched:
                self.poller.register(descriptor, select.POLLIN)
        # Taken, because a poll object can't be used again by a signal handler that interrupts it.
        watched, poller, self.watched = self.watched, self.poller, None
        self.in_poll = timeout > 0
        milliseconds = None if timeout == math.inf else math.ceil(1000 * min(timeout, 86400))
        try:
            events = lock.call_released(poller.poll, milliseconds)
        finally:
            self.in_poll, self.watched, self.poller = False, watched, poller
        for index, (descriptor, _) in enumerate(events):
            if descriptor == self.pipe[0]:
                os.read(descriptor, 64)
                del events[index]
        return bool(events)


def wait_blocked(waiter: Waiter, engine: ProgressEngine) -> None:
    """Block this thread, which holds the engine lock, until the operation is done."""
    if engine.clock is not None:
        raise MPIError(
            "a blocking call can't wait in a simulation, where all ranks share one thread; "
            "await it, or use real ranks",
            ErrorClass.UNSUPPORTED_OPERATION,
        )
    if engine.polling:
        raise MPIError(
            "a blocking call can't wait inside a request_from generator, or in a finalizer that "
            "has interrupted another call",
            ErrorClass.UNSUPPORTED_OPERATION,
        )
    if engine.blocked is None:
        engine.blocked = BlockedThreads(engine)
    engine.blocked.wait(waiter)
