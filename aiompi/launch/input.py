"""Carries the launcher's standard input to a rank 0 that an agent started.

A thread reads, since the descriptor may be a file, or shared and so not to be made non-blocking.
"""

import errno
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from functools import partial

from aiompi.launch.agent_channel import READ_SIZE, WINDOW
from aiompi.launch.reactor import Reactor

BACKGROUND_INTERVAL = 0.5
"""How often a launcher in the background looks whether the terminal is its own again."""


class InputPump:
    """Passes what it reads to ``send`` on the loop, and no bytes at the end."""

    def __init__(self, reactor: Reactor, send: Callable[[bytes], None]) -> None:
        self._reactor = reactor
        self._send = send
        self._untaken = 0
        self._room = threading.Condition()
        threading.Thread(target=self._pump, daemon=True).start()

    def on_taken(self, count: int) -> None:
        """``count`` more bytes have reached the rank."""
        with self._room:
            self._untaken -= count
            self._room.notify()

    def _pump(self) -> None:
        # Or reading a terminal from the background would stop the launcher.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        while data := _read():
            self._reactor.post(partial(self._send, data))
            with self._room:
                self._untaken += len(data)
                self._room.wait_for(lambda: self._untaken < WINDOW)
        self._reactor.post(partial(self._send, b""))


def _read() -> bytes:
    while True:
        try:
            return os.read(0, READ_SIZE)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError as error:
            if error.errno != errno.EIO or not os.isatty(0):
                return b""
            time.sleep(BACKGROUND_INTERVAL)
