"""The ranks of a job: their processes, their channels, and the sessions that they are in.

This is the mechanism; what a failure means for the job is the supervisor's business. Each rank
in a session hears exactly once of each peer that goes before it. All that a rank sent is read
before its exit is judged.
"""

import os
import signal
from collections.abc import Iterator
from functools import partial
from socket import socket
from typing import TYPE_CHECKING, Any, Protocol

from aiompi._util.framing import MessageDecoder
from aiompi.bootstrap.exit import ExceptionReport
from aiompi.bootstrap.launcher import encode_control
from aiompi.bootstrap.pmi import Lines
from aiompi.launch.failures import Failure
from aiompi.launch.options import Options
from aiompi.launch.output import Sink
from aiompi.launch.pmi_server import PmiServer
from aiompi.launch.process import RankProcess
from aiompi.launch.reactor import Link, Reactor
from aiompi.launch.wording import name_exit

if TYPE_CHECKING:
    from aiompi.launch.remote import RemoteLink, RemoteProcess

LOST = 1
"""The status of a rank whose host is lost."""
_LOOK = os.WEXITED | os.WNOHANG | os.WNOWAIT


class Observer(Protocol):
    """What the ranks tell their supervisor."""

    def on_session(self) -> None:
        """All ranks have entered a new session."""

    def on_departure(self, rank: int, account: ExceptionReport) -> None:
        """``rank`` left its session uncleanly, and may yet recover."""

    def on_gone(self) -> None:
        """A rank is no longer in its session."""

    def on_failure(self, failure: Failure) -> None:
        """A rank has failed. Called at most once for each."""

    def on_no_program(self, reason: str) -> None:
        """A rank can't find the program."""

    def on_host_lost(self, host: str, problem: str) -> None:
        """Nothing more will be heard of ``host``. Called for each rank that ran there."""

    def on_abort(self, rank: int, status: int) -> None:
        """``rank`` wants the job ended."""

    def on_news(self, rank: int, news: dict[str, Any]) -> None:
        """``rank`` tells what it is blocked in, or what the options have asked for."""


class Rank:
    """What the launcher knows of one rank."""

    def __init__(
        self,
        number: int,
        process: "RankProcess | RemoteProcess",
        pmi: "Link | RemoteLink",
        control: "Link | RemoteLink",
    ) -> None:
        self.number = number
        self.process = process
        self.pmi = pmi
        self.control = control
        self.inside = False
        """Whether it is in the current session."""
        self.failure: Failure | None = None
        self.heard = False
        """Whether it got the last ``describe``."""
        self.waits: list[Any] | None = None
        """Its answer to the last ``describe``."""

    @property
    def running(self) -> bool:
        """Whether its process has yet to be reaped."""
        return self.process.returncode is None


class Ranks:
    """All ranks of a job."""

    def __init__(
        self, reactor: Reactor, options: Options, stdout: Sink, stderr: Sink, observer: Observer
    ) -> None:
        self.session = 0
        self.kill_orphans = False
        """Whether a rank's children are killed even if it exits with 0."""
        self.pmi = PmiServer(
            f"aiompi-{os.urandom(8).hex()}",
            options.ranks,
            send=lambda number, line: self._ranks[number].pmi.send(line),
            on_barrier=self._begin_session,
            on_abort=self._on_abort,
        )
        self._reactor = reactor
        self._options = options
        self._stdout, self._stderr = stdout, stderr
        self._observer = observer
        self._ranks: list[Rank] = []
        self._by_pid: dict[int, tuple[Rank, RankProcess, Link, Link]] = {}
        self._running = 0
        reactor.on_signal(signal.SIGCHLD, self._reap)

    def __iter__(self) -> Iterator[Rank]:
        return iter(self._ranks)

    @property
    def all_exited(self) -> bool:
        """Whether every rank that was started has been reaped."""
        return not self._running

    def add(self, process: RankProcess) -> None:
        """Look after the next rank."""
        number, channels = len(self._ranks), process.channels
        on_pmi, on_control = partial(self.pmi.handle, number), partial(self._on_control, number)
        pmi = Link(self._reactor, socket(fileno=channels.pmi), Lines(), on_pmi)
        control = Link(self._reactor, socket(fileno=channels.control), MessageDecoder(), on_control)
        self._ranks.append(Rank(number, process, pmi, control))
        self._by_pid[process.pid] = self._ranks[number], process, control, pmi
        self._running += 1
        self._stdout.attach(channels.stdout, self._tag(number))
        if self._stderr is not self._stdout:
            self._stderr.attach(channels.stderr, self._tag(number))

    def add_remote(self, process: "RemoteProcess") -> None:
        """Look after the next rank, through its host's agent."""
        number = len(self._ranks)
        pmi = process.link("pmi", Lines(), partial(self.pmi.handle, number))
        control = process.link("control", MessageDecoder(), partial(self._on_control, number))
        self._ranks.append(rank := Rank(number, process, pmi, control))
        self._running += 1
        for channel, sink in (("stdout", self._stdout), ("stderr", self._stderr)):
            acknowledge = partial(process.acknowledge, channel)
            process.readers[channel] = sink.inlet(self._tag(number), acknowledge)

        def on_exit(code: int) -> None:
            self._kill_children(rank, code)
            process.reap(code)
            self._on_exit(rank, code)

        def on_loss(problem: str) -> None:
            process.returncode = -signal.SIGKILL
            self._running -= 1
            self._observer.on_host_lost(process.host.name, problem)
            what = f"was lost with host {process.host.name}"
            self._fail(rank, Failure(number, LOST, what, ExceptionReport(what)))

        process.on_exit, process.on_loss = on_exit, on_loss

    def _tag(self, number: int) -> bytes:
        return f"[{number}] ".encode() if self._options.tag_output else b""

    def _begin_session(self) -> None:
        self.session += 1
        for rank in self._ranks:
            rank.inside = True
        self._observer.on_session()

    def _on_control(self, number: int, message: dict[str, Any]) -> None:
        rank = self._ranks[number]
        match message:
            # A leave can be overtaken by the next barrier, which uses the other channel.
            case {"kind": "leave", "session": self.session, "clean": clean, "account": account}:
                if not clean:
                    self._observer.on_departure(number, ExceptionReport(*account))
                self._leave(rank, clean=clean)
            case {"kind": "failing", "session": self.session, "account": account}:
                self._observer.on_departure(number, ExceptionReport(*account))
            case {"kind": "fail", "status": status, "exited": exited, "account": account}:
                what = name_exit(status) if exited else "failed"
                self._fail(rank, Failure(number, status, what, ExceptionReport(*account)))
            case {"kind": "missing", "reason": reason}:
                hosts = self._options.hosts
                where = f"on host {hosts[number]}: " if hosts else ""
                self._observer.on_no_program(where + reason)
            case {"kind": "heard"}:
                rank.heard = True
            case {"kind": "waits", "state": state}:
                rank.waits = state
            case {"kind": "span" | "clock" | "counts" | "stalled" | "blocked"} as news:
                self._observer.on_news(number, news)

    def _on_abort(self, number: int, status: int) -> None:
        self._ranks[number].control.receive()
        self._catch_up(self._ranks[number])
        self._observer.on_abort(number, status)

    def _leave(self, rank: Rank, *, clean: bool) -> None:
        if rank.inside:
            rank.inside = False
            notice = encode_control("gone", session=self.session, rank=rank.number, left=clean)
            for peer in self._ranks:
                if peer.inside:
                    peer.control.send(notice)
            self._observer.on_gone()

    def _fail(self, rank: Rank, failure: Failure) -> None:
        if rank.failure is None:
            rank.failure = failure
            self._catch_up(rank)
            self._observer.on_failure(failure)
            self._leave(rank, clean=False)
            self.pmi.end(rank.number, died=True)

    def _catch_up(self, rank: Rank) -> None:
        """Put what the rank has printed ahead of what is about to be said of it."""
        if isinstance(rank.process, RankProcess):  # an agent sees to that itself
            self._stdout.catch_up(rank.process.channels.stdout)
            self._stderr.catch_up(rank.process.channels.stderr)

    def _reap(self) -> None:
        # Looking without reaping keeps the process id, and so the group's, from being reused.
        while self._by_pid and (child := os.waitid(os.P_ALL, 0, _LOOK)):
            if child.si_pid not in self._by_pid:
                # A child of the shell that became this launcher through exec.
                os.waitpid(child.si_pid, 0)
                continue
            rank, process, *links = self._by_pid.pop(child.si_pid)
            for link in links:
                link.receive()
                link.close()
            self._kill_children(rank, child.si_status)
            self._on_exit(rank, process.reap())

    def _kill_children(self, rank: Rank, code: int) -> None:
        """Unless ``rank``, which has exited and is not reaped yet, ended well."""
        if code != 0 or rank.inside or self.kill_orphans:
            rank.process.signal_group(signal.SIGKILL)

    def _on_exit(self, rank: Rank, code: int) -> None:
        self._running -= 1
        if code == 0 and not rank.inside:
            self.pmi.end(rank.number, died=False)
            return
        what = name_exit(code) + (" without leaving the job" if code == 0 else "")
        account = ExceptionReport(what, rank.process.read_stacks() if code < 0 else "")
        self._fail(rank, Failure(rank.number, 128 - code if code < 0 else code or 1, what, account))
