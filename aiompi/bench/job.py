"""`BenchJob`: starts a launcher and its ranks, sends them commands, and ends them.

Every wait has a timeout, and no process outlives the ``with`` block of its job.
"""

import json
import os
import select
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NoReturn

from aiompi._util import syscalls

EXIT_TIMEOUT = 3.0
"""Seconds that a job gets to exit after each request to do so."""

SHOWN_LINES = 40


class JobError(Exception):
    """A job died, hung or could not start. The message ends with what the job printed."""

    def __init__(self, job: str, what: str) -> None:
        super().__init__(f"{job} {what}")
        self.job = job


@dataclass(frozen=True)
class JobCommand:
    """How to start a job. `cores` confines it to that many of the driver's cores."""

    name: str
    command: Sequence[str]
    ranks: int
    cores: int | None = None


class BenchJob:
    """A running launcher. Each of its waits takes at most `timeout` seconds."""

    def __init__(self, launch: JobCommand, log: IO[bytes], timeout: float) -> None:
        self.name = launch.name
        self.log = log
        self.timeout = timeout
        self.sockets: list[socket.socket] = []
        self.rank_exits: list[syscalls.ExitWatch] = []
        with confined_to(launch.cores):
            try:
                # Its own session keeps Ctrl-C away: the driver ends jobs itself.
                self.launcher = subprocess.Popen(
                    launch.command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise JobError(self.name, f"could not start: {error}") from None
        self.launcher_exit = syscalls.ExitWatch(self.launcher.pid)

    def accept_ranks(self, listener: socket.socket, ranks: int) -> None:
        """Accept every rank's connection, and read its pid."""
        for _ in range(ranks):
            self.wait_for([listener])
            connection, _ = listener.accept()
            self.sockets.append(connection)
            (pid,) = self.read_lines([connection])
            # Some launchers put ranks in sessions of their own, out of a group signal's reach.
            with suppress(ProcessLookupError):
                self.rank_exits.append(syscalls.ExitWatch(pid))

    def ask(self, **command: object) -> list[Any]:
        """Send `command` to every rank and return their replies, in no particular order."""
        line = json.dumps(command).encode() + b"\n"
        try:
            for connection in self.sockets:
                connection.sendall(line)
        except ConnectionError:
            self.fail_dead()
        return self.read_lines(self.sockets)

    def read_lines(self, connections: list[socket.socket]) -> list[Any]:
        received = dict.fromkeys(connections, b"")
        while waiting := [each for each in connections if not received[each].endswith(b"\n")]:
            for connection in self.wait_for(waiting):
                try:
                    data = connection.recv(65536)
                except ConnectionError:
                    self.fail_dead()
                if not data:
                    self.fail_dead()
                received[connection] += data
        return [json.loads(line) for line in received.values()]

    def wait_for(self, sockets: list[socket.socket]) -> list[socket.socket]:
        """Sleep until some of `sockets` are readable. Fail if the launcher ends first."""
        watched = [self.launcher_exit.fileno(), *(each.fileno() for each in sockets)]
        ready = select.select(watched, [], [], self.timeout)[0]
        if not ready:
            self.fail(f"gave no answer within {self.timeout:g} s")
        if self.launcher_exit.fileno() in ready:
            self.fail_dead()
        return [each for each in sockets if each.fileno() in ready]

    def wait_for_success(self) -> None:
        """Wait for a job that ends by itself."""
        if not self.ends_within(self.timeout):
            self.fail(f"did not end within {self.timeout:g} s")
        if self.launcher.wait() != 0:
            self.fail_dead()

    def ends_within(self, seconds: float) -> bool:
        # Popen.wait polls when given a timeout, which is too coarse for timing a launch.
        return self.launcher_exit.wait(seconds)

    def fail_dead(self) -> NoReturn:
        if self.ends_within(EXIT_TIMEOUT):  # Also the time for a traceback to reach the log.
            self.fail(f"ended with status {self.launcher.wait()}")
        self.fail("lost a rank")

    def fail(self, what: str) -> NoReturn:
        output = Path(self.log.name).read_text("utf-8", "replace").splitlines()
        raise JobError(self.name, "\n".join([what, *output[:SHOWN_LINES]]))

    def disconnect(self) -> None:
        """Tell the ranks to leave, without waiting. A busy one can still send its reply."""
        for connection in self.sockets:
            connection.shutdown(socket.SHUT_WR)

    def end(self) -> None:
        """Disconnect, then terminate, then kill. A launcher that is not killed cleans up."""
        try:
            self.disconnect()
            if not self.ends_within(EXIT_TIMEOUT if self.sockets else 0):
                self.launcher.terminate()
                self.ends_within(EXIT_TIMEOUT)
        finally:
            self.kill()

    def kill(self) -> None:
        if self.launcher.returncode is None:  # Until it is reaped, its id cannot be reused.
            os.killpg(self.launcher.pid, signal.SIGKILL)
            self.launcher.wait()
        for rank in self.rank_exits:
            rank.kill()
            rank.wait(EXIT_TIMEOUT)
            rank.close()
        self.launcher_exit.close()
        for connection in self.sockets:
            connection.close()


@contextmanager
def confined_to(cores: int | None) -> Iterator[None]:
    """Narrow this thread's affinity for a while, for a child process to inherit."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


@contextmanager
def started(launch: JobCommand, timeout: float) -> Iterator[BenchJob]:
    """Run a job for the length of the block."""
    with tempfile.NamedTemporaryFile(prefix="aiompi-bench-") as log:
        job = BenchJob(launch, log, timeout)
        try:
            yield job
        finally:
            job.end()


@contextmanager
def serving(launch: JobCommand, timeout: float) -> Iterator[BenchJob]:
    """Run a job whose ranks take commands. Its last argument will be the socket to call."""
    with ExitStack() as stack:
        path = f"{stack.enter_context(tempfile.TemporaryDirectory(prefix='aiompi-bench-'))}/socket"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen(launch.ranks)
            launch = replace(launch, command=[*launch.command, path])
            job = stack.enter_context(started(launch, timeout))
            job.accept_ranks(listener, launch.ranks)
        yield job


def time_to_completion(launch: JobCommand, timeout: float) -> float:
    """Seconds from starting a job to its successful end."""
    start = time.perf_counter()
    with started(launch, timeout) as job:
        job.wait_for_success()
        return time.perf_counter() - start
