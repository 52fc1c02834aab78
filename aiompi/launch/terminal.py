"""The launcher's standard input: for a rank on another host, and for ranks at a breakpoint.

One rank at a time has the terminal. Its debugger sends these lines on its ``debugger`` channel. A
reply is a line of hexadecimal digits.

===========  ===========================================================================
``acquire``  Answered once the rank has the terminal.
``read``     Answered with the next line of input, or with nothing at the input's end.
``step``     The rank runs on, and keeps the terminal if it stops again within a moment.
``release``  The rank runs on.
===========  ===========================================================================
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
from aiompi.launch.reactor import Reactor, ReactorTimer

BACKGROUND_INTERVAL = 0.5
"""How often a launcher in the background looks whether the terminal is its own again."""
STEP_TIME = 1.0
"""A longer step may be waiting for a rank that is itself waiting for the terminal."""


def _read(size: int) -> bytes:
    """In a thread, since the descriptor may be a file, or shared and so must stay blocking."""
    # Or reading a terminal from the background would stop the launcher.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    while True:
        try:
            return os.read(0, size)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError as error:
            if error.errno != errno.EIO or not os.isatty(0):
                return b""
            time.sleep(BACKGROUND_INTERVAL)


class Terminal:
    """Gives the input to the ranks that ask for it, in turn.

    ``send(rank, data)`` answers a rank, and ``on_owner(rank)`` announces a new owner.
    """

    def __init__(
        self, reactor: Reactor, send: Callable[[int, bytes], None], on_owner: Callable[[int], None]
    ) -> None:
        self._reactor = reactor
        self._send, self._on_owner = send, on_owner
        self._owner: int | None = None
        self._waiting: list[int] = []
        self._step_timer: ReactorTimer | None = None
        self._reader: int | None = None
        """The rank whose ``read`` is not answered yet."""
        self._typed = bytearray()
        self._thread_reads = False
        self._unacknowledged = 0
        self._room = threading.Condition()

    def forward(self, send: Callable[[bytes], None]) -> None:
        """Pass all input that no debugger takes to ``send``, and no bytes at its end."""

        def on_data(data: bytes) -> None:
            if not data:
                send(data)
                self._on_line(data)
            elif self._owner is None:
                send(data)
            else:
                self.on_ack(len(data))
                self._typed += data
                self._answer()

        def pump() -> None:
            while data := _read(READ_SIZE):
                self._reactor.post(partial(on_data, data))
                with self._room:
                    self._unacknowledged += len(data)
                    self._room.wait_for(lambda: self._unacknowledged < WINDOW)
            self._reactor.post(partial(on_data, b""))

        self._start_reading(pump)

    def on_ack(self, count: int) -> None:
        """``count`` more bytes of the forwarded input have reached their rank."""
        with self._room:
            self._unacknowledged -= count
            self._room.notify()

    def handle(self, rank: int, request: bytes) -> None:
        """Act on a line from a rank's debugger."""
        if request == b"read":
            self._reader = rank
            self._answer()
        elif request == b"acquire" and rank == self._owner:
            self._reactor.cancel(self._step_timer)
            self._send(rank, b"\n")
        elif request == b"acquire":
            self._waiting.append(rank)
            self._pass_on()
        elif request == b"step" and rank == self._owner:
            self._step_timer = self._reactor.call_later(STEP_TIME, partial(self.release, rank))
        else:
            self.release(rank)

    def release(self, rank: int) -> None:
        """``rank`` no longer wants the terminal."""
        if rank in self._waiting:
            self._waiting.remove(rank)
        if rank == self._owner:
            self._reactor.cancel(self._step_timer)
            self._owner = self._reader = None
            self._pass_on()

    def _pass_on(self) -> None:
        if self._owner is None and self._waiting:
            self._owner = self._waiting.pop(0)
            self._on_owner(self._owner)
            self._send(self._owner, b"\n")

    def _start_reading(self, target: Callable[[], None]) -> None:
        self._thread_reads = True
        threading.Thread(target=target, daemon=True).start()

    def _read_line(self) -> None:
        """A byte at a time, since what follows the line may be for the program."""
        line = b""
        while not line.endswith(b"\n") and (byte := _read(1)):
            line += byte
        self._reactor.post(partial(self._on_line, line))

    def _on_line(self, line: bytes) -> None:
        self._thread_reads = False
        self._typed += line
        self._answer(at_end=not line.endswith(b"\n"))

    def _answer(self, *, at_end: bool = False) -> None:
        if self._reader is None:
            return
        length = self._typed.find(b"\n") + 1
        if length or at_end:
            line = self._typed[: length or len(self._typed)]
            del self._typed[: len(line)]
            self._send(self._reader, line.hex().encode() + b"\n")
            self._reader = None
        elif not self._thread_reads:
            self._start_reading(self._read_line)
