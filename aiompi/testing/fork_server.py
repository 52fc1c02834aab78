"""Starts a test job's launcher: as a new process, or as a fork of a `ForkServer`.

In both cases a `worker` reads a `LaunchRequest`, imports what the ranks have in common, and only
then becomes the launcher. A fork server does those imports once for all the jobs that it starts.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import IO, Protocol

from aiompi.errors import MPIError
from aiompi.testing.control import LaunchRequest

REPLY_TIMEOUT = 120.0
"""Seconds for a fork server to answer. Its first answer comes after all of its imports."""


class LauncherProcess(Protocol):
    """The part of `subprocess.Popen` that a job needs."""

    def terminate(self) -> None: ...

    def kill(self) -> None: ...

    def wait(self) -> int: ...


def start_launcher(launch: LaunchRequest, stderr: IO[bytes], cwd: Path | None) -> LauncherProcess:
    """Start a launcher for ``launch`` in a new process."""
    process, connection = _start_worker("once", launch.env, stderr, cwd)
    with connection, contextlib.suppress(OSError):  # Its standard error will say why.
        connection.send(launch)
    return process


def _start_worker(
    mode: str, env: Mapping[str, str], stderr: IO[bytes], cwd: Path | None
) -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", "aiompi.testing.worker", mode, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stderr=stderr,
            pass_fds=[theirs.fileno()],
            env=env,
            cwd=cwd,
            start_new_session=True,  # Ctrl-C is for the caller, who then closes the job.
        )
    return process, ours


class ForkServer:
    """A process that forks launchers. All their programs must start in the same way."""

    def __init__(self, env: Mapping[str, str], cwd: Path | None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process, self._connection = _start_worker("fork-server", env, self._log, cwd)

    def is_alive(self) -> bool:
        """Whether it can be asked to fork."""
        return self._process.poll() is None

    def fork_launcher(self, launch: LaunchRequest, stderr: IO[bytes]) -> LauncherProcess:
        """Fork a launcher. If that fails, raises `MPIError` with the server's output."""
        return _ForkedLauncher(self, self._call(launch, stderr))

    def reap(self, pid: int) -> int:
        """Wait for a launcher, and return its status."""
        return self._call(pid)

    def close(self) -> None:
        """Kill the fork server. Its launchers keep running."""
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _call(self, request: object, file: IO[bytes] | None = None) -> int:
        answer: int | None = None
        try:
            with contextlib.suppress(EOFError, OSError):
                self._connection.send(request)
                if file is not None:
                    send_handle(self._connection, file.fileno(), self._process.pid)
                if self._connection.poll(REPLY_TIMEOUT):
                    answer = self._connection.recv()
        finally:
            if answer is None:  # A late answer would be taken for the next one.
                self._process.kill()
                self._process.wait()
        if answer is None:
            self._log.seek(0)
            printed = self._log.read().decode(errors="replace")
            raise MPIError(f"the process that starts the ranks has failed\n{printed}".rstrip())
        return answer


class _ForkedLauncher:
    """A fork server's child. Its pid cannot be reused until the server reaps it or dies."""

    def __init__(self, fork_server: ForkServer, pid: int) -> None:
        self._fork_server = fork_server
        self._pid = pid
        self._status: int | None = None

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def wait(self) -> int:
        if self._status is None:
            self._status = -signal.SIGKILL  # Unknown if the fork server has died.
            with contextlib.suppress(MPIError):
                if self._fork_server.is_alive():
                    self._status = self._fork_server.reap(self._pid)
        return self._status

    def _signal(self, number: int) -> None:
        if self._status is None and self._fork_server.is_alive():
            os.kill(self._pid, number)
