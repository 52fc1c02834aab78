"""The one descriptor that the engine sleeps on: the lifelines, the queue, and a back-off timer."""

import ctypes
import os
import select
import time

from aiompi._util.syscalls import libc

SHORTEST_NAP, LONGEST_NAP = 50e-6, 0.05
NAP_SHARE = 0.25
"""A nap is this share of the time since anything happened, which so bounds the added delay."""


class Sleeper:
    """The timer is for what no descriptor announces: room, or anything on some providers."""

    def __init__(self, lifelines: int, queue: int | None) -> None:
        self.queue = queue
        self.armed = self.timing = False
        self.quiet_since = time.monotonic()
        self.epoll = select.epoll()
        self.timer = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.timer < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.epoll.register(lifelines, select.EPOLLIN)
        self.epoll.register(self.timer, select.EPOLLIN)
        if queue is not None:
            self.epoll.register(queue, 0)

    def close(self) -> None:
        """Close our descriptors, which disturbs no process that shares them."""
        self.epoll.close()
        os.close(self.timer)

    def arm(self, nap: bool, active: bool) -> None:
        """Watch the queue, and wake after a while if ``nap``; a short while if ``active``."""
        if self.queue is not None and not self.armed:
            self.epoll.modify(self.queue, select.EPOLLIN)
        self.armed = True
        now = time.monotonic()
        if active:
            self.quiet_since = now
        if nap or self.queue is None:
            self._set(min(max(SHORTEST_NAP, NAP_SHARE * (now - self.quiet_since)), LONGEST_NAP))

    def disarm(self) -> None:
        """Stop watching, so that a rank that polls pays for no wake-ups."""
        if self.queue is not None and self.armed:
            self.epoll.modify(self.queue, 0)
        self.armed = False
        if self.timing:
            self._set(0)

    def _set(self, delay: float) -> None:
        self.timing = delay > 0
        times = (ctypes.c_long * 4)(0, 0, 0, int(delay * 1e9))
        libc.timerfd_settime(self.timer, 0, times, None)  # this also forgets that it has rung
