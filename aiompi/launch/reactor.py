"""The launcher's event loop: descriptors, timers and signals, on one thread that never blocks.

The agents and the rendezvous server use it too. It starts faster than an asyncio loop.
"""

import contextlib
import os
import selectors
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from aiompi._util.framing import FramingError, MessageDecoder
from aiompi._util.sockets import TRANSIENT
from aiompi.bootstrap.pmi import LineDecoder

Callback = Callable[[], None]

# The selector refuses a wait of many days.
LONGEST_WAIT = 3600.0


class ReactorTimer:
    """A call that is due at a time on the monotonic clock."""

    def __init__(self, due: float, callback: Callback) -> None:
        self.due = due
        self.callback = callback


class Reactor:
    """Runs callbacks. In each turn descriptors come before timers, so no timer sees stale input."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._timers: set[ReactorTimer] = set()
        self._posted: deque[Callback] = deque()
        self._signal_handlers: dict[int, Callback] = {}
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        self.watch(self._wake_read, self._on_wake)

    def watch(
        self, fd: int, callback: Callback, *, reading: bool = True, writing: bool = False
    ) -> None:
        """Call ``callback`` whenever ``fd`` is ready for ``reading`` or for ``writing``."""
        self.unwatch(fd)
        if events := reading * selectors.EVENT_READ | writing * selectors.EVENT_WRITE:
            self._selector.register(fd, events, callback)

    def unwatch(self, fd: int) -> None:
        """Stop watching ``fd``, if it is watched."""
        with contextlib.suppress(KeyError):
            self._selector.unregister(fd)

    def call_later(self, delay: float, callback: Callback) -> ReactorTimer:
        """Call ``callback`` once, after ``delay`` seconds."""
        timer = ReactorTimer(time.monotonic() + delay, callback)
        self._timers.add(timer)
        return timer

    def cancel(self, timer: ReactorTimer | None) -> None:
        """Drop ``timer``, if it is still to fire."""
        if timer is not None:
            self._timers.discard(timer)

    def post(self, callback: Callback) -> None:
        """From any thread: call ``callback`` on the loop."""
        self._posted.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_write, b"\0")

    def on_signal(self, number: int, callback: Callback) -> None:
        """Call ``callback`` on the loop after signal ``number``."""
        self._signal_handlers[number] = callback
        signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    def run_until(self, finished: Callable[[], bool]) -> None:
        """Run callbacks until ``finished()`` holds."""
        while not finished():
            due = min((timer.due for timer in self._timers), default=float("inf"))
            ready = self._selector.select(min(due - time.monotonic(), LONGEST_WAIT))
            now = time.monotonic()
            for key, _ in ready:
                if self._selector.get_map().get(key.fd) is key:  # else it is seen next turn
                    key.data()
            for timer in sorted(self._timers, key=lambda timer: timer.due):
                if timer.due <= now and timer in self._timers:
                    self._timers.remove(timer)
                    timer.callback()

    def _on_wake(self) -> None:
        # Copies that arrive together count once: `timeout` signals its child and then its group.
        for number in dict.fromkeys(os.read(self._wake_read, 65536)):
            if number in self._signal_handlers:
                self._signal_handlers[number]()
        while self._posted:
            self._posted.popleft()()


def describe_bad_message(rank: int, error: FramingError) -> str:
    """What is shown when a rank's control channel is closed because of ``error``."""
    return f"aiompi: closed the control channel of rank {rank}, which sent {error}"


class RankSocket:
    """The launcher's end of a rank's socket. What the rank doesn't read yet is kept for it.

    It closes if the decoder or ``on_message`` raises `FramingError`.
    """

    def __init__(
        self,
        reactor: Reactor,
        rank: int,
        connection: socket.socket,
        decoder: LineDecoder | MessageDecoder,
        on_message: Callable[[Any], None],
        on_close: Callback = lambda: None,
    ) -> None:
        self._on_close = on_close
        self._reactor = reactor
        self._rank = rank
        self._socket = connection
        self._on_message = on_message
        self._decoder = decoder
        self._unsent = bytearray()
        self._open = True
        self._awaiting_room = False
        connection.setblocking(False)
        reactor.watch(connection.fileno(), self._on_ready)

    def send(self, data: bytes) -> None:
        """Send ``data``, unless the rank has closed its end."""
        if self._open:
            self._unsent += data
            self._flush()

    def receive(self) -> None:
        """Handle every message that has arrived."""
        while self._open:
            try:
                data = self._socket.recv(65536)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in TRANSIENT:
                    return
                data = b""
            if not data:
                self.close()
            try:
                for message in self._decoder.feed(data):
                    self._on_message(message)
            except FramingError as error:
                print(describe_bad_message(self._rank, error), file=sys.stderr)
                self.close()

    def close(self) -> None:
        """Close the socket."""
        if self._open:
            self._open = False
            self._reactor.unwatch(self._socket.fileno())
            self._socket.close()
            self._on_close()

    def _on_ready(self) -> None:
        if self._unsent:
            self._flush()
        self.receive()

    def _flush(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno not in TRANSIENT:
                self._unsent.clear()
        if self._awaiting_room != bool(self._unsent):
            self._awaiting_room = bool(self._unsent)
            self._reactor.watch(self._socket.fileno(), self._on_ready, writing=self._awaiting_room)
