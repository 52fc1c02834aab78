"""``breakpoint()`` in a rank: pdb, with its input from the launcher's terminal.

The protocol is described in `aiompi.launch.terminal`.
"""

import contextlib
import io
import os
import pdb
import sys
import threading
from typing import Any

from aiompi.bootstrap.environment import DEBUGGER_FD

_one_thread = threading.RLock()


class LauncherInput(io.TextIOBase):
    """The lines that the user types at the launcher."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._own_input = sys.stdin

    def tell_launcher(self, request: str) -> None:
        """Send a request."""
        os.write(self._fd, f"{request}\n".encode())

    def ask(self, request: str) -> bytes:
        """Send a request, and wait for its reply."""
        self.tell_launcher(request)
        reply = b""
        while not reply.endswith(b"\n") and (part := os.read(self._fd, 65536)):
            reply += part
        return bytes.fromhex(reply.decode())

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        """The next line, or nothing at the end of the input."""
        line = os.fsdecode(self.ask("read"))
        # What came through a pipe may already have been passed on to this rank.
        return line if line or os.isatty(0) else self._own_input.readline()


class RankDebugger(pdb.Pdb):
    """Has the terminal whenever it shows its prompt."""

    def __init__(self, fd: int) -> None:
        super().__init__(nosigint=True)  # Ctrl-C is for the launcher
        self._fd = fd
        self._stepping = True

    def set_continue(self) -> None:
        self._stepping = False
        super().set_continue()

    def interaction(self, *arguments: Any, **keywords: Any) -> None:
        with _one_thread:
            terminal, before = LauncherInput(self._fd), sys.stdin
            terminal.ask("acquire")
            sys.stdin, self._stepping = terminal, True
            try:
                super().interaction(*arguments, **keywords)
            finally:
                sys.stdin = before
                terminal.tell_launcher("step" if self._stepping else "release")


def set_trace(*, header: str | None = None, depth: int = 1) -> None:
    """What ``PYTHONBREAKPOINT`` names in a rank. It stops in the caller at that ``depth``."""
    debugger = pdb.Pdb()
    # A rank's child has the variable, but another file or none under that number.
    with contextlib.suppress(OSError, KeyError):
        fd, inode = map(int, os.environ[DEBUGGER_FD].split())
        if os.fstat(fd).st_ino == inode:
            debugger = RankDebugger(fd)
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(depth))
