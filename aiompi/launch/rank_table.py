"""The ranks of a job: their processes, their channels, and the sessions that they are in.

What a failure means for the job is decided by the supervisor, not here. All that a rank sent is
read before its exit status is looked at.
"""

import os
import signal
from collections.abc import Iterator
from functools import partial
from socket import socket
from typing import TYPE_CHECKING, Any, Protocol

from aiompi._util.framing import MessageDecoder
from aiompi.bootstrap.base import RankExit
from aiompi.bootstrap.exit import ExceptionReport
from aiompi.bootstrap.pmi import LineDecoder
from aiompi.launch.failures import FailedRank, name_exit
from aiompi.launch.notices import NoticeServer
from aiompi.launch.options import LaunchOptions
from aiompi.launch.output import LineSource, OutputSink
from aiompi.launch.pmi_server import PmiServer
from aiompi.launch.process import RankProcess
from aiompi.launch.reactor import RankSocket, Reactor

if TYPE_CHECKING:
    from aiompi.launch.output_files import OutputFile
    from aiompi.launch.remote import RemoteProcess, RemoteRankSocket
    from aiompi.launch.terminal import Terminal

LOST = 1
"""The status of a rank whose host is lost."""
_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT


class RankObserver(Protocol):
    """What the ranks tell their supervisor."""

    def on_session(self) -> None:
        """All ranks have entered a new session."""

    def on_departure(self, rank: int, report: ExceptionReport) -> None:
        """``rank`` left its session uncleanly, and may yet recover."""

    def on_gone(self) -> None:
        """A rank is no longer in its session."""

    def on_failure(self, failure: FailedRank) -> None:
        """A rank has failed. Called at most once for each."""

    def on_no_program(self, reason: str) -> None:
        """A rank can't find the program."""

    def on_host_lost(self, host: str, problem: str) -> None:
        """``host`` is lost. Called for each rank that ran there."""

    def on_abort(self, rank: int, status: int) -> None:
        """``rank`` wants the job ended."""

    def on_diagnostics(self, rank: int, message: dict[str, Any]) -> None:
        """``rank`` sent its long waits, or counters or trace events that an option asks for."""


class Agents(Protocol):
    """The agents of a job on several hosts. They cache keys, and send their ranks' notices."""

    def on_barrier(self, channel: str) -> None:
        """All ranks have reached the barrier of a PMI channel."""

    def publish(self, exits: list[RankExit]) -> None:
        """Have the ranks notified whom ``exits`` concern."""


class RankState:
    """What the launcher knows of one rank."""

    def __init__(
        self,
        number: int,
        process: "RankProcess | RemoteProcess",
        pmi: "RankSocket | RemoteRankSocket",
        control: "RankSocket | RemoteRankSocket",
        second_pmi: "RankSocket | RemoteRankSocket",
        debugger: "RankSocket | RemoteRankSocket",
    ) -> None:
        self.number = number
        self.process = process
        self.pmi = pmi
        self.control = control
        self.second_pmi = second_pmi
        self.debugger = debugger
        self.inside = False
        """Whether it is in the current session."""
        self.failure: FailedRank | None = None
        self.heard = False
        """Whether it got the last ``describe``."""
        self.waits: list[Any] | None = None
        """Its answer to the last ``describe``."""

    @property
    def running(self) -> bool:
        """Whether its process has yet to be reaped."""
        return self.process.returncode is None


class RankTable:
    """All ranks of a job."""

    def __init__(
        self,
        reactor: Reactor,
        options: LaunchOptions,
        stdout: OutputSink,
        stderr: OutputSink,
        files: "dict[tuple[int, str], OutputFile]",
        observer: RankObserver,
    ) -> None:
        self.session = 0
        self.agents: Agents | None = None
        self.kill_orphans = False
        """Whether a rank's children are killed even if it exits with 0."""
        self.pmi = PmiServer(
            f"aiompi-{os.urandom(8).hex()}",
            options.ranks,
            send=lambda number, line: self._ranks[number].pmi.send(line),
            on_barrier=self._begin_session,
            on_abort=self._on_abort,
            appnum=options.setup.appnum,
        )
        self.second_pmi = PmiServer(
            f"aiompi-{os.urandom(8).hex()}",
            options.ranks,
            send=lambda number, line: self._ranks[number].second_pmi.send(line),
            on_barrier=self._begin_second_pmi,
            on_abort=self._on_abort,
            appnum=options.setup.appnum,
        )
        """For the MPI library of the real mpi4py: see `aiompi.bootstrap.mpi4py_import`."""
        self._notices = NoticeServer(
            range(options.ranks),
            options.ranks,
            lambda number, data: self._ranks[number].control.send(data),
        )
        self._second_pmi_in_use = False
        self._reactor = reactor
        self._options = options
        self._stdout, self._stderr = stdout, stderr
        self._files = files
        self._terminal: Terminal | None = None
        self._observer = observer
        self._ranks: list[RankState] = []
        self._by_pid: dict[int, tuple[RankState, RankProcess, list[RankSocket]]] = {}
        self._running = 0
        reactor.on_signal(signal.SIGCHLD, self._reap)

    def __iter__(self) -> Iterator[RankState]:
        return iter(self._ranks)

    @property
    def all_exited(self) -> bool:
        """Whether every rank that was started has been reaped."""
        return not self._running

    def add(self, process: RankProcess) -> None:
        """Add the next rank."""
        number, channels = len(self._ranks), process.channels
        on_pmi, on_control = partial(self._on_pmi, number), partial(self._on_control, number)
        pmi = RankSocket(self._reactor, number, socket(fileno=channels.pmi), LineDecoder(), on_pmi)
        control = RankSocket(
            self._reactor, number, socket(fileno=channels.control), MessageDecoder(), on_control
        )
        on_second = partial(self.second_pmi.handle, number)
        second = RankSocket(
            self._reactor, number, socket(fileno=channels.second_pmi), LineDecoder(), on_second
        )
        on_debugger = partial(self._on_debugger, number)
        debugger = RankSocket(
            self._reactor, number, socket(fileno=channels.debugger), LineDecoder(), on_debugger
        )
        self._ranks.append(RankState(number, process, pmi, control, second, debugger))
        self._by_pid[process.pid] = self._ranks[number], process, [control, pmi, second, debugger]
        self._running += 1
        self._stdout.attach(channels.stdout, self._source(number, "stdout"))
        if self._stderr is not self._stdout:
            self._stderr.attach(channels.stderr, self._source(number, "stderr"))

    def add_remote(self, process: "RemoteProcess") -> None:
        """Add the next rank, which is reached through its host's agent."""
        number = len(self._ranks)
        pmi = process.open_socket("pmi", LineDecoder(), partial(self._on_pmi, number))
        control = process.open_socket(
            "control", MessageDecoder(), partial(self._on_control, number)
        )
        on_second = partial(self.second_pmi.handle, number)
        second = process.open_socket("second_pmi", LineDecoder(), on_second)
        debugger = process.open_socket(
            "debugger", LineDecoder(), partial(self._on_debugger, number)
        )
        self._ranks.append(rank := RankState(number, process, pmi, control, second, debugger))
        self._running += 1
        for channel, sink in (("stdout", self._stdout), ("stderr", self._stderr)):
            acknowledge = partial(process.acknowledge, channel)
            process.readers[channel] = sink.attach_remote(
                self._source(number, channel), acknowledge
            )

        def on_exit(code: int) -> None:
            self._kill_children(rank, code)
            process.reap(code)
            self._on_exit(rank, code)

        def on_loss(problem: str) -> None:
            process.returncode = -signal.SIGKILL
            self._count_out(rank)
            self._observer.on_host_lost(process.host, problem)
            what = f"was lost with host {process.host}"
            self._fail(rank, FailedRank(number, LOST, what, ExceptionReport(what)))

        process.on_exit, process.on_loss = on_exit, on_loss

    def terminal(self) -> "Terminal":
        """What shares out the launcher's input. Most jobs on one host never need it."""
        if self._terminal is None:
            from aiompi.launch.terminal import Terminal

            self._terminal = Terminal(
                self._reactor,
                send=lambda number, data: self._ranks[number].debugger.send(data),
                on_owner=self._on_terminal_owner,
            )
        return self._terminal

    def _on_debugger(self, number: int, request: bytes) -> None:
        self._catch_up(self._ranks[number])
        self.terminal().handle(number, request)

    def _on_terminal_owner(self, number: int) -> None:
        if len(self._ranks) > 1:
            self._stderr.say(f"aiompi: rank {number} is at a breakpoint, and has the terminal")
        if file := self._files.get((number, "stdout")):
            file.copy = True

    def _count_out(self, rank: RankState) -> None:
        self._running -= 1
        if self._terminal is not None:
            self._terminal.release(rank.number)

    def _source(self, number: int, stream: str) -> LineSource:
        return LineSource(self._options.tag(number), self._files.get((number, stream)))

    def _begin_session(self) -> None:
        self.session += 1
        for rank in self._ranks:
            rank.inside = True
        if self.agents is None:
            self._notices.begin_session()
        else:
            self.agents.on_barrier("pmi")
        self._observer.on_session()

    def _on_pmi(self, number: int, line: bytes) -> None:
        self.pmi.handle(number, line)
        if line.startswith(b"cmd=barrier_in") and not self._second_pmi_in_use:
            self.second_pmi.give_up([number])  # it joins without having imported mpi4py
        elif line.startswith(b"cmd=finalize"):  # a program that is linked with MPICH
            self._leave(self._ranks[number], clean=True)

    def _begin_second_pmi(self) -> None:
        from aiompi.launch.hosts import process_mapping  # rarely needed

        self._second_pmi_in_use = True
        if self.agents is not None:
            self.agents.on_barrier("second_pmi")
        hosts = self._options.hosts or ("localhost",) * self._options.ranks
        self.second_pmi.publish_mapping(process_mapping(hosts))

    def _on_control(self, number: int, message: dict[str, Any]) -> None:
        rank = self._ranks[number]
        match message:
            # A leave can be overtaken by the next barrier, which uses the other channel.
            case {"kind": "leave", "session": self.session, "clean": clean, "report": report}:
                if not clean:
                    self._observer.on_departure(number, ExceptionReport(*report))
                self._leave(rank, clean=clean)
            case {"kind": "leaving", "session": self.session} if rank.inside:
                self._publish(RankExit(number, "leaving"))
            case {"kind": "watch"}:
                self._notices.on_watch(number, message)
            case {"kind": "failing", "session": self.session, "report": report}:
                self._observer.on_departure(number, ExceptionReport(*report))
            case {"kind": "fail", "status": status, "exited": exited, "report": report}:
                what = name_exit(status) if exited else "failed"
                self._fail(rank, FailedRank(number, status, what, ExceptionReport(*report)))
            case {"kind": "missing", "reason": reason}:
                hosts = self._options.hosts
                where = f"on host {hosts[number]}: " if hosts else ""
                self._observer.on_no_program(where + reason)
            case {"kind": "heard"}:
                rank.heard = True
            case {"kind": "waits", "state": state}:
                rank.waits = state
            case {"kind": "span" | "clock" | "counts" | "stalled" | "blocked"}:
                self._observer.on_diagnostics(number, message)

    def _on_abort(self, number: int, status: int) -> None:
        self._ranks[number].control.receive()
        self._catch_up(self._ranks[number])
        self._observer.on_abort(number, status)

    def _leave(self, rank: RankState, *, clean: bool) -> None:
        if rank.inside:
            rank.inside = False
            self._publish(RankExit(rank.number, "left" if clean else "died"))
            self._observer.on_gone()

    def _publish(self, rank_exit: RankExit) -> None:
        (self.agents or self._notices).publish([rank_exit])

    def _fail(self, rank: RankState, failure: FailedRank) -> None:
        if rank.failure is None:
            rank.failure = failure
            self._catch_up(rank)
            self._observer.on_failure(failure)
            self._leave(rank, clean=False)
            self.pmi.end(rank.number, died=True)
            self.second_pmi.end(rank.number, died=True)

    def _catch_up(self, rank: RankState) -> None:
        """Read the rank's output, so that it is shown before the launcher's message about it."""
        if isinstance(rank.process, RankProcess):  # an agent does that itself
            self._stdout.catch_up(rank.process.channels.stdout)
            self._stderr.catch_up(rank.process.channels.stderr)

    def _reap(self) -> None:
        # Looking without reaping keeps the process id, and so the group's, from being reused.
        while self._by_pid and (child := os.waitid(os.P_ALL, 0, _PEEK)):
            if child.si_pid not in self._by_pid:
                # A child of the shell that became this launcher through exec.
                os.waitpid(child.si_pid, 0)
                continue
            rank, process, links = self._by_pid.pop(child.si_pid)
            for link in links:
                link.receive()
                link.close()
            self._kill_children(rank, child.si_status)
            self._on_exit(rank, process.reap())

    def _kill_children(self, rank: RankState, code: int) -> None:
        """Kill the process group of a rank that has exited, unless it ended cleanly."""
        if code != 0 or rank.inside or self.kill_orphans:
            rank.process.signal_group(signal.SIGKILL)

    def _on_exit(self, rank: RankState, code: int) -> None:
        self._count_out(rank)
        if code == 0 and not rank.inside:
            self.pmi.end(rank.number, died=False)
            self.second_pmi.end(rank.number, died=False)
            return
        what = name_exit(code) + (" without leaving the job" if code == 0 else "")
        report = ExceptionReport(what, rank.process.read_stacks() if code < 0 else "")
        self._fail(
            rank, FailedRank(rank.number, 128 - code if code < 0 else code or 1, what, report)
        )
