"""One launcher and its ranks, driven from the process that wants their results.

A job is synchronous and belongs to one thread; only `Job.cancel` may come from another.

The launcher always runs with ``--on-failure continue``, and the job itself decides when a round
is lost. So the survivors of a crash get to run their clean-up, and the first connection to close
is that of the rank that really died first.

`Job.close` returns only when the launcher has ended and reaped its ranks. If this process is
killed instead, the ranks see their connections close, and end.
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
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from aiompi.diagnostics.stall_report import RankReport
from aiompi.errors import MPIError
from aiompi.testing.launching import Template, start_launcher
from aiompi.testing.messages import (
    DUMP_SIGNAL,
    Command,
    Done,
    Failure,
    Hello,
    Joined,
    Launch,
    Order,
    Processes,
    Program,
    Waits,
)
from aiompi.testing.options import Options
from aiompi.testing.outcome import Outcome, name_ranks

# All in seconds. Each is a limit, not a pause: the job goes on as soon as the ranks answer.
START_ALLOWANCE = 30.0
"""Added to a round's time limit until every rank has joined."""
SETTLE = 0.5
"""After a failure, for the other ranks to end by themselves."""
ANSWER = 5.0
"""For a rank to say what it waits for, or for the cause of a secondary failure to come in."""
UNWIND = 2.0
"""For an interrupted rank to clean up."""
EXIT = 30.0
"""For ranks that were told to stop after a clean round, and for the launcher, to exit."""
LONGEST_WAIT = 3600.0
"""For one system call, which can't take an infinite or huge limit."""

FAULTS = re.compile(r"rank \d+ was killed by SIG(SEGV|BUS|ILL|FPE|ABRT)\b")
"""Deaths that are bugs, which ``on_failure="continue"`` doesn't excuse."""
LONGEST_SOCKET_DIRECTORY = 80
"""A socket's whole path must fit in about 100 bytes."""


class JobCancelled(BaseException):
    """`Job.cancel` was called."""


class Job:
    """``size`` ranks that run ``program`` and do one round of work after another."""

    def __init__(
        self,
        program: Program,
        size: int,
        env: Mapping[str, str],
        *,
        cwd: Path | None = None,
        echo: bool = True,
        template: Template | None = None,
        settle: float = SETTLE,
    ) -> None:
        """Start the launcher. With ``echo``, its standard error is passed on to ours."""
        self.size = size
        self.failures_between_rounds: list[Failure] = []
        self._echo = echo
        self._settle = settle
        self._strangers: list[Connection] = []
        self._ranks: dict[Connection, Hello] = {}
        self._unheard = set(range(size))
        self._order: Order | None = None
        self._outcome = Outcome(size)
        self._joined: set[int] = set()
        self._waits: dict[int, RankReport] = {}
        self._idle = False
        self._errors_tail = b""
        self._launcher_ended = False
        with contextlib.ExitStack() as stack:
            self._door = stack.enter_context(contextlib.ExitStack())
            self._listener, address = _listen(self._door, size)
            self._alarm, self._alarm_button = map(stack.enter_context, socket.socketpair())
            launch = Launch(program, size, address, {**os.environ, **env}, sys.path, sys.argv)
            reading, writing = os.pipe()
            self._errors = stack.enter_context(open(reading, "rb"))
            with open(writing, "wb") as stderr:
                if template is None:
                    self._launcher = start_launcher(launch, stderr, cwd)
                else:
                    self._launcher = template.fork_launcher(launch, stderr)
            self._resources = stack.pop_all()

    def run(self, work: object, options: Options) -> Outcome:
        """Have every rank do ``work``. Unless the outcome is clean, only `close` may follow."""
        outcome = self._outcome = Outcome(self.size)
        self._idle = False
        self._joined.clear()
        self._errors_tail = b""
        self._order = Order(work)
        self._tell_all(self._order)

        def lost() -> bool:
            if options.on_failure == "continue" and len(self._joined) == self.size:
                return False
            return bool(outcome.failures or outcome.dead)

        self._pump(
            options.timeout + START_ALLOWANCE,
            lambda: len(self._joined) == self.size or lost() or self._round_is_over(),
        )
        if len(self._joined) == self.size:
            self._pump(options.timeout, lambda: lost() or self._round_is_over())
        if lost():
            self._pump(ANSWER, lambda: self._cause_is_known() or self._round_is_over())
            self._pump(self._settle, self._round_is_over)
        elif not self._round_is_over():
            self._describe_stall(options.timeout)
        if outcome.dead or self._launcher_ended:
            self._judge_deaths(options.on_failure)
        self._idle = outcome.clean
        self._outcome = Outcome(self.size, dict(outcome.results), dead=list(outcome.dead))
        return outcome

    def is_ready(self) -> bool:
        """Whether the last round was clean, and nothing has happened to a rank since."""
        return self._idle and not wait(list(self._ranks), 0)

    def cancel(self) -> None:
        """Make `run` raise `JobCancelled`, now or when it is next called. For any thread."""
        with contextlib.suppress(OSError):  # Closed already.
            self._alarm_button.send(b"!")

    def stop(self) -> None:
        """Ask the ranks to end, without waiting for them."""
        self._door.close()
        if not self._idle:
            self._tell_all(Command.INTERRUPT)
        self._tell_all(Command.STOP)

    def close(self) -> None:
        """End the ranks, politely and then by force, and release everything."""
        self._alarm.close()
        try:
            self.stop()
            self._pump(EXIT if self._idle else UNWIND, lambda: not self._ranks)
            if self._idle:
                self.failures_between_rounds += self._outcome.failures
        finally:
            with self._resources:
                self._kill()

    def _kill(self) -> None:
        self._door.close()
        if self._ranks or self._unheard:
            self._echo = False  # The launcher would report what we do now as failures.
        for hello in self._ranks.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(hello.pid, signal.SIGKILL)
        for connection in [*self._ranks, *self._strangers]:
            connection.close()
        self._ranks.clear()
        self._strangers.clear()
        if self._unheard:
            self._launcher.terminate()  # Only it knows the ranks that never said hello.
        try:
            self._pump(EXIT, lambda: self._launcher_ended)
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
        self._tell_all(Command.DESCRIBE)
        self._pump(ANSWER, lambda: self._waits.keys() >= set(outcome.unfinished))
        for hello in self._ranks.values():
            if hello.rank in outcome.unfinished and hello.rank not in self._waits:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(hello.pid, DUMP_SIGNAL)
        headline = f"timed out after {timeout:g} s"
        if len(self._joined) < self.size:
            headline = f"not every rank had joined after {timeout + START_ALLOWANCE:g} s"
        outcome.stall = outcome.describe_stall(headline, self._waits)

    def _judge_deaths(self, on_failure: str) -> None:
        outcome = self._outcome
        if not outcome.dead:
            outcome.crash = f"the launcher ended early, with status {self._launcher.wait()}"
            outcome.crash += f"\n{self._errors_tail.decode(errors='replace')}".rstrip()
            return
        self._pump(UNWIND, lambda: self._launcher_ended or all(map(self._obituary, outcome.dead)))
        # The ranks that an Abort takes with it get no line of their own.
        notices = [text for rank in outcome.dead if (text := self._obituary(rank))]
        notices = notices or [f"{name_ranks(outcome.dead)} exited"]
        excused = on_failure == "continue" and len(self._joined) == self.size
        if not excused or len(outcome.dead) == self.size or any(map(FAULTS.match, notices)):
            outcome.crash = "\n".join(notices)

    def _obituary(self, rank: int) -> str | None:
        """The launcher's report on how ``rank`` ended, with its traceback or stack if it has one.

        Only a parent learns a process's status.
        """
        text = self._errors_tail.decode(errors="replace")
        match = re.search(rf"^aiompi: (rank {rank}\b.*\n(?:(?!aiompi: ).*\n)*)", text, re.MULTILINE)
        return match[1].rstrip() if match else None

    def _tell_all(self, message: object) -> None:
        _tell(self._ranks, message)

    def _pump(self, limit: float, until: Callable[[], bool]) -> None:
        """Handle what comes in until ``until()`` holds or ``limit`` seconds have passed."""
        deadline = time.monotonic() + limit
        while not until() and (left := deadline - time.monotonic()) > 0:
            sources: list[Any] = [*self._ranks, *self._strangers]
            sources += [own for own in (self._listener, self._alarm) if own.fileno() >= 0]
            sources += [] if self._launcher_ended else [self._errors]
            ready: list[Any] = wait(sources, min(left, LONGEST_WAIT))
            for source in ready:
                if source is self._alarm:
                    raise JobCancelled
                if source is self._listener:
                    self._accept()
                elif source is self._errors:
                    self._read_errors()
                else:
                    self._read_message(source)

    def _accept(self) -> None:
        self._strangers.append(Connection(self._listener.accept()[0].detach()))
        if len(self._strangers) == len(self._unheard):
            self._door.close()

    def _read_errors(self) -> None:
        chunk = os.read(self._errors.fileno(), 1 << 16)
        self._launcher_ended = not chunk
        self._errors_tail = self._errors_tail[-(1 << 20) :] + chunk
        # A rank that dies before its hello has no connection whose end would tell us.
        for rank in filter(self._obituary, sorted(self._unheard)):
            self._note_death(rank)
        if self._echo:
            with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
                stderr.write(chunk)

    def _read_message(self, connection: Connection) -> None:
        try:
            message = connection.recv()
        except (EOFError, OSError):
            self._hang_up(connection)
            return
        if isinstance(message, Hello):
            self._strangers.remove(connection)
            self._ranks[connection] = message
            self._unheard.remove(message.rank)
            if not self._unheard:
                self._tell_all(Processes({each.rank: each.pid for each in self._ranks.values()}))
            _tell([connection], self._order if self._alarm.fileno() >= 0 else Command.STOP)
            return
        rank = self._ranks[connection].rank
        match message:
            case Joined():
                self._joined.add(rank)
            case Failure():
                self._outcome.failures.append(message)
            case Done(result):
                self._outcome.results[rank] = result
            case Waits(state):
                self._waits[rank] = state
            case _:
                raise MPIError(f"rank {rank} sent its job {message!r}")

    def _hang_up(self, connection: Connection) -> None:
        connection.close()
        if connection in self._strangers:
            self._strangers.remove(connection)
        else:
            self._note_death(self._ranks.pop(connection).rank)

    def _note_death(self, rank: int) -> None:
        if rank in self._outcome.unfinished:
            self._outcome.dead.append(rank)


def _listen(stack: contextlib.ExitStack, backlog: int) -> tuple[socket.socket, str]:
    """A listening socket in a private directory, both of which go when ``stack`` closes."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > LONGEST_SOCKET_DIRECTORY:
        parent = "/tmp"
    directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="aiompi-", dir=parent))
    address = os.path.join(directory, "job")
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(address)
    listener.listen(backlog)
    return listener, address


def _tell(connections: Iterable[Connection], message: object) -> None:
    for connection in connections:
        with contextlib.suppress(OSError):  # A death is noticed by reading.
            connection.send(message)
