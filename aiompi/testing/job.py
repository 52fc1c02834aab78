"""`RankJob`: a launcher and its ranks, controlled from the process that wants their results.

A job is synchronous and belongs to one thread; only `RankJob.cancel` may be called from another.

The launcher always runs with ``--on-failure continue``, and the job itself decides when a round has
failed. So the survivors of a crash can run their clean-up, and the first connection to close
belongs to the rank that died first.

`RankJob.close` returns only when the launcher has exited and reaped its ranks. If this process is
killed instead, the ranks see their connections close, and exit.
"""

import contextlib
import os
import re
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from aiompi.diagnostics.stall_report import RankReport, explain
from aiompi.errors import MPIError
from aiompi.testing.control import (
    DUMP_SIGNAL,
    LaunchRequest,
    ParentCommand,
    RankDone,
    RankFailure,
    RankHello,
    RankJoined,
    RankPids,
    RankProgram,
    RankWaits,
    RoundRequest,
)
from aiompi.testing.fork_server import ForkServer, start_launcher
from aiompi.testing.options import RunOptions


@dataclass
class RoundOutcome:
    """What the ranks reported in one round, until the job interrupted them."""

    size: int
    results: dict[int, Any] = field(default_factory=dict)
    failures: list[RankFailure] = field(default_factory=list)
    dead: list[int] = field(default_factory=list)
    """Ranks that ended without finishing, in the order of their deaths."""
    crash: str | None = None
    """Why the deaths fail the round, if they do."""
    stall: str | None = None
    """What each rank waited for, if time ran out."""

    @property
    def clean(self) -> bool:
        """Whether every rank finished and none failed, so that the job can do another round."""
        return len(self.results) == self.size and not self.failures and self.stall is None

    @property
    def unfinished(self) -> list[int]:
        """The ranks that are still running."""
        over = {*self.results, *self.dead}
        return [rank for rank in range(self.size) if rank not in over]

    @property
    def cause(self) -> RankFailure | None:
        """The first failure that is not secondary; if there is none, the first failure."""
        return min(self.failures, key=lambda f: (f.secondary, f.when), default=None)

    def other_failures(self, shown: RankFailure | None) -> str:
        """One line for each failure except ``shown``."""
        ranks_by_summary: dict[str, list[int]] = {}
        for failure in self.failures:
            if failure is not shown:
                ranks_by_summary.setdefault(failure.summary, []).append(failure.rank)
        return "\n".join(
            f"{name_each_rank(r)}: {summary}" for summary, r in ranks_by_summary.items()
        )

    def describe_stall(self, headline: str, answers: dict[int, RankReport]) -> str:
        """``headline``, then the stall report."""
        silent = RankReport(status="does not answer; see its stderr for a stack")
        states = dict.fromkeys(range(self.size), silent) | answers
        states |= dict.fromkeys(self.dead, RankReport(status="died"))
        states |= dict.fromkeys(self.results, RankReport(status="finished"))
        return "\n".join([headline, *explain(states)])


def name_each_rank(ranks: Iterable[int]) -> str:
    """``rank 1, rank 2``. Each is written in full, so that a text search for a rank finds it."""
    return ", ".join(f"rank {rank}" for rank in sorted(ranks))


# Timeouts, in seconds. The job continues as soon as the ranks answer.
STARTUP_TIMEOUT = 30.0
"""Added to a round's time limit until every rank has joined."""
SETTLE_TIMEOUT = 0.5
"""After a failure, for the other ranks to end by themselves."""
REPLY_TIMEOUT = 5.0
"""For a rank to say what it waits for, or for the cause of a secondary failure to come in."""
CLEANUP_TIMEOUT = 2.0
"""For an interrupted rank to clean up."""
EXIT_TIMEOUT = 30.0
"""For ranks that were told to stop after a clean round, and for the launcher, to exit."""
LONGEST_WAIT = 3600.0
"""For one system call, which can't take an infinite or huge limit."""

FAULTS = re.compile(r"rank \d+ was killed by SIG(SEGV|BUS|ILL|FPE|ABRT)\b")
"""Deaths that show a bug. They fail a round even with ``on_failure="continue"``."""
LONGEST_SOCKET_DIRECTORY = 80
"""A socket's whole path must fit in about 100 bytes."""


class JobCancelled(BaseException):
    """`RankJob.cancel` was called."""


class RankJob:
    """``size`` ranks that run ``program`` and do one round of work after another."""

    def __init__(
        self,
        program: RankProgram,
        size: int,
        env: Mapping[str, str],
        *,
        cwd: Path | None = None,
        echo: bool = True,
        fork_server: ForkServer | None = None,
        settle: float = SETTLE_TIMEOUT,
    ) -> None:
        """Start the launcher. With ``echo``, its standard error is passed on to ours."""
        self.size = size
        self.failures_between_rounds: list[RankFailure] = []
        self._echo = echo
        self._settle = settle
        self._unidentified: list[Connection] = []
        self._ranks: dict[Connection, RankHello] = {}
        self._awaiting_hello = set(range(size))
        self._request: RoundRequest | None = None
        self._outcome = RoundOutcome(size)
        self._joined: set[int] = set()
        self._waits: dict[int, RankReport] = {}
        self._idle = False
        self._stderr_tail = b""
        self._launcher_ended = False
        with contextlib.ExitStack() as stack:
            self._listener_resources = stack.enter_context(contextlib.ExitStack())
            self._listener, address = _listen(self._listener_resources, size)
            self._cancel_reader, self._cancel_writer = map(stack.enter_context, socket.socketpair())
            launch = LaunchRequest(
                program, size, address, {**os.environ, **env}, sys.path, sys.argv
            )
            reading, writing = os.pipe()
            self._stderr = stack.enter_context(open(reading, "rb"))
            with open(writing, "wb") as stderr:
                if fork_server is None:
                    self._launcher = start_launcher(launch, stderr, cwd)
                else:
                    self._launcher = fork_server.fork_launcher(launch, stderr)
            self._resources = stack.pop_all()

    def run(self, work: object, options: RunOptions) -> RoundOutcome:
        """Have every rank do ``work``. Unless the outcome is clean, only `close` may follow."""
        outcome = self._outcome = RoundOutcome(self.size)
        self._idle = False
        self._joined.clear()
        self._stderr_tail = b""
        self._request = RoundRequest(work)
        self._send_to_all(self._request)

        def failed() -> bool:
            if options.on_failure == "continue" and len(self._joined) == self.size:
                return False
            return bool(outcome.failures or outcome.dead)

        self._process_until(
            options.timeout + STARTUP_TIMEOUT,
            lambda: len(self._joined) == self.size or failed() or self._round_is_over(),
        )
        if len(self._joined) == self.size:
            self._process_until(options.timeout, lambda: failed() or self._round_is_over())
        if failed():
            self._process_until(
                REPLY_TIMEOUT, lambda: self._cause_is_known() or self._round_is_over()
            )
            self._process_until(self._settle, self._round_is_over)
        elif not self._round_is_over():
            self._describe_stall(options.timeout)
        if outcome.dead or self._launcher_ended:
            self._record_crash(options.on_failure)
        self._idle = outcome.clean
        self._outcome = RoundOutcome(self.size, dict(outcome.results), dead=list(outcome.dead))
        return outcome

    def is_ready(self) -> bool:
        """Whether the last round was clean, and nothing has happened to a rank since."""
        return self._idle and not wait(list(self._ranks), 0)

    def cancel(self) -> None:
        """Make `run` raise `JobCancelled`, now or when it is next called. For any thread."""
        with contextlib.suppress(OSError):  # Closed already.
            self._cancel_writer.send(b"!")

    def stop(self) -> None:
        """Ask the ranks to end, without waiting for them."""
        self._listener_resources.close()
        if not self._idle:
            self._send_to_all(ParentCommand.INTERRUPT)
        self._send_to_all(ParentCommand.STOP)

    def close(self) -> None:
        """Ask the ranks to exit, kill those that do not, and release all resources."""
        self._cancel_reader.close()
        try:
            self.stop()
            self._process_until(
                EXIT_TIMEOUT if self._idle else CLEANUP_TIMEOUT, lambda: not self._ranks
            )
            if self._idle:
                self.failures_between_rounds += self._outcome.failures
        finally:
            with self._resources:
                self._kill()

    def _kill(self) -> None:
        self._listener_resources.close()
        if self._ranks or self._awaiting_hello:
            self._echo = False  # The launcher would report what we do now as failures.
        for hello in self._ranks.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(hello.pid, signal.SIGKILL)
        for connection in [*self._ranks, *self._unidentified]:
            connection.close()
        self._ranks.clear()
        self._unidentified.clear()
        if self._awaiting_hello:
            self._launcher.terminate()  # Only it knows the ranks that never connected.
        try:
            self._process_until(EXIT_TIMEOUT, lambda: self._launcher_ended)
        finally:
            self._launcher.kill()
            self._launcher.wait()

    def _round_is_over(self) -> bool:
        return not self._outcome.unfinished or self._launcher_ended

    def _cause_is_known(self) -> bool:
        outcome = self._outcome
        return bool(outcome.dead) or any(not failure.secondary for failure in outcome.failures)

    def _describe_stall(self, timeout: float) -> None:
        outcome = self._outcome
        self._send_to_all(ParentCommand.DESCRIBE)
        self._process_until(REPLY_TIMEOUT, lambda: self._waits.keys() >= set(outcome.unfinished))
        for hello in self._ranks.values():
            if hello.rank in outcome.unfinished and hello.rank not in self._waits:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(hello.pid, DUMP_SIGNAL)
        headline = f"timed out after {timeout:g} s"
        if len(self._joined) < self.size:
            headline = f"not every rank had joined after {timeout + STARTUP_TIMEOUT:g} s"
        outcome.stall = outcome.describe_stall(headline, self._waits)

    def _record_crash(self, on_failure: str) -> None:
        outcome = self._outcome
        if not outcome.dead:
            outcome.crash = f"the launcher ended early, with status {self._launcher.wait()}"
            outcome.crash += f"\n{self._stderr_tail.decode(errors='replace')}".rstrip()
            return
        self._process_until(
            CLEANUP_TIMEOUT,
            lambda: self._launcher_ended or all(map(self._exit_report, outcome.dead)),
        )
        # The launcher writes no report for the other ranks that an Abort ends.
        notices = [text for rank in outcome.dead if (text := self._exit_report(rank))]
        notices = notices or [f"{name_each_rank(outcome.dead)} exited"]
        excused = on_failure == "continue" and len(self._joined) == self.size
        if not excused or len(outcome.dead) == self.size or any(map(FAULTS.match, notices)):
            outcome.crash = "\n".join(notices)

    def _exit_report(self, rank: int) -> str | None:
        """The launcher's report on how ``rank`` ended, with its traceback or stack if it has one.

        Only the launcher, as the rank's parent process, learns its exit status.
        """
        text = self._stderr_tail.decode(errors="replace")
        match = re.search(rf"^aiompi: (rank {rank}\b.*\n(?:(?!aiompi: ).*\n)*)", text, re.MULTILINE)
        return match[1].rstrip() if match else None

    def _send_to_all(self, message: object) -> None:
        _send(self._ranks, message)

    def _process_until(self, limit: float, until: Callable[[], bool]) -> None:
        """Handle what comes in until ``until()`` holds or ``limit`` seconds have passed."""
        deadline = time.monotonic() + limit
        while not until() and (left := deadline - time.monotonic()) > 0:
            sources: list[Any] = [*self._ranks, *self._unidentified]
            sources += [own for own in (self._listener, self._cancel_reader) if own.fileno() >= 0]
            sources += [] if self._launcher_ended else [self._stderr]
            ready: list[Any] = wait(sources, min(left, LONGEST_WAIT))
            for source in ready:
                if source is self._cancel_reader:
                    raise JobCancelled
                if source is self._listener:
                    self._accept()
                elif source is self._stderr:
                    self._read_stderr()
                else:
                    self._read_message(source)

    def _accept(self) -> None:
        self._unidentified.append(Connection(self._listener.accept()[0].detach()))
        if len(self._unidentified) == len(self._awaiting_hello):
            self._listener_resources.close()

    def _read_stderr(self) -> None:
        chunk = os.read(self._stderr.fileno(), 1 << 16)
        self._launcher_ended = not chunk
        self._stderr_tail = self._stderr_tail[-(1 << 20) :] + chunk
        # A rank that dies before it connects is noticed only through the launcher's report.
        for rank in filter(self._exit_report, sorted(self._awaiting_hello)):
            self._note_death(rank)
        if self._echo:
            with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
                stderr.write(chunk)

    def _read_message(self, connection: Connection) -> None:
        try:
            message = connection.recv()
        except (EOFError, OSError):
            self._on_disconnect(connection)
            return
        if isinstance(message, RankHello):
            self._unidentified.remove(connection)
            self._ranks[connection] = message
            self._awaiting_hello.remove(message.rank)
            if not self._awaiting_hello:
                self._send_to_all(RankPids({each.rank: each.pid for each in self._ranks.values()}))
            _send(
                [connection],
                self._request if self._cancel_reader.fileno() >= 0 else ParentCommand.STOP,
            )
            return
        rank = self._ranks[connection].rank
        match message:
            case RankJoined():
                self._joined.add(rank)
            case RankFailure():
                self._outcome.failures.append(message)
            case RankDone(result):
                self._outcome.results[rank] = result
            case RankWaits(state):
                self._waits[rank] = state
            case _:
                raise MPIError(f"rank {rank} sent its job {message!r}")

    def _on_disconnect(self, connection: Connection) -> None:
        connection.close()
        if connection in self._unidentified:
            self._unidentified.remove(connection)
        else:
            self._note_death(self._ranks.pop(connection).rank)

    def _note_death(self, rank: int) -> None:
        if rank in self._outcome.unfinished:
            self._outcome.dead.append(rank)


def _listen(stack: contextlib.ExitStack, backlog: int) -> tuple[socket.socket, str]:
    """Listen in a private directory. Closing ``stack`` removes the socket and the directory."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > LONGEST_SOCKET_DIRECTORY:
        parent = "/tmp"
    directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="aiompi-", dir=parent))
    address = os.path.join(directory, "job")
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(address)
    listener.listen(backlog)
    return listener, address


def _send(connections: Iterable[Connection], message: object) -> None:
    for connection in connections:
        with contextlib.suppress(OSError):  # A death is noticed by reading.
            connection.send(message)
