"""The launcher's view of one host: the remote shell, the agent behind it, and its ranks."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from functools import partial
from typing import Any

import aiompi
from aiompi._util import syscalls
from aiompi._util.framing import FramingError, MessageDecoder
from aiompi.bootstrap.pmi import LineDecoder
from aiompi.launch.agent_channel import (
    GREETING,
    MAX_MESSAGE_LENGTH,
    READ_SIZE,
    AgentChannel,
    AgentMessage,
)
from aiompi.launch.failures import name_exit
from aiompi.launch.process import parent_death_hook, without_our_frames
from aiompi.launch.reactor import Reactor

KEPT_BYTES = 4096
"""How much of the remote shell's last errors is kept, to be shown if it fails."""
EXIT_TIME = 1.0
"""How long a remote shell whose output has ended gets to say why."""
KILL_TIME = 2.0
"""How long a silent host is waited for once its ranks are to be killed."""


class RemoteRankSocket:
    """One of a rank's sockets, reached through its agent."""

    def __init__(
        self,
        process: "RemoteProcess",
        channel: str,
        decoder: LineDecoder | MessageDecoder,
        on_message: Callable[[Any], None],
    ) -> None:
        self.send = partial(process.send, channel)
        self._decoder = decoder
        self._on_message = on_message
        process.readers[channel] = self._on_data

    def receive(self) -> None:
        """Do nothing: the agent has already sent the rank's messages in the right order."""

    def _on_data(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            self._on_message(message)


class RemoteProcess:
    """A rank that an agent has started."""

    on_exit: Callable[[int], None]

    def __init__(self, host: "RemoteHost", number: int) -> None:
        self.host = host
        self.number = number
        self.returncode: int | None = None
        self.on_loss: Callable[[str], None] = lambda problem: None
        self._stacks = bytearray()
        self.readers: dict[str, Callable[[bytes], None]] = {"stacks": self._stacks.extend}
        """The callback for each channel's bytes."""

    def send(self, channel: str, data: bytes) -> None:
        """Write to one of the rank's channels."""
        self.host.channel.send("data", self.number, channel, data)

    def open_socket(
        self, channel: str, decoder: LineDecoder | MessageDecoder, on_message: Callable[[Any], None]
    ) -> RemoteRankSocket:
        """Pass each message on one of the rank's channels to ``on_message``."""
        return RemoteRankSocket(self, channel, decoder, on_message)

    def acknowledge(self, channel: str, count: int) -> None:
        """Let the agent read ``count`` more bytes of the rank's output."""
        self.host.channel.send("ack", self.number, channel, count)

    def signal(self, number: int, *, group: bool = False) -> None:
        """Signal the rank alone, if it still runs."""
        if self.returncode is None:
            self.host.channel.send("signal", self.number, number, group)
            if number == signal.SIGKILL and not group:
                self.host.shorten_timeout()

    def signal_group(self, number: int) -> None:
        """Signal the rank and its children, if it has not been reaped."""
        self.signal(number, group=True)

    def reap(self, code: int) -> None:
        """Have the rank collected, which has exited with ``code``."""
        self.returncode = code
        self.host.channel.send("reap", self.number)

    def read_stacks(self) -> str:
        """What the rank's fault handler has written since the last call, without our own frames."""
        text = self._stacks.decode(errors="replace")
        self._stacks.clear()
        return without_our_frames(text)


class RemoteHost:
    """Runs ``command``, which starts an agent. Raises `OSError` if it can't be run."""

    on_input_ack: Callable[[int], None]

    def __init__(self, reactor: Reactor, name: str, command: list[str], ranks: list[int]) -> None:
        self.name = name
        self.processes = {number: RemoteProcess(self, number) for number in ranks}
        self.greeted = False
        self.problem: str | None = None
        """Why the channel ended, once it has and the remote shell is gone."""
        self._reactor = reactor
        self._program = os.path.basename(command[0])
        self._before_greeting = self._errors = b""
        self._decoder = MessageDecoder(MAX_MESSAGE_LENGTH)
        self._received = 0
        self._reason = ""
        self._timeout_shortened = False
        their_input, writing = os.pipe()
        reading, their_output = os.pipe()
        self._error_pipe, their_errors = os.pipe()
        # In a session of its own, Ctrl-C doesn't end it, and it fails where it would prompt.
        self._shell = subprocess.Popen(
            command,
            stdin=their_input,
            stdout=their_output,
            stderr=their_errors,
            start_new_session=True,
            preexec_fn=parent_death_hook(),
        )
        for fd in (their_input, their_output, their_errors):
            os.close(fd)
        os.set_blocking(self._error_pipe, False)
        reactor.watch(self._error_pipe, self._read_errors)
        self.channel = AgentChannel(reactor, reading, writing, self._on_data, self._on_end)

    def shorten_timeout(self) -> None:
        """From now on, a short silence is enough to give the host up."""
        if not self._timeout_shortened:
            self._timeout_shortened = True
            self._check_silence(None)

    def _check_silence(self, received_before: int | None) -> None:
        received = self._received
        if received == received_before:
            self.channel.end(f"no answer for {KILL_TIME:g} s while the job was ending")
        else:
            self._reactor.call_later(KILL_TIME, partial(self._check_silence, received))

    def _on_data(self, data: bytes) -> None:
        if not self.greeted:
            self._await_greeting(data)
            return
        self._received += len(data)
        try:
            messages = self._decoder.feed(data)
        except FramingError:
            messages = [None]
        for message in messages:
            self._on_message(message)

    def _await_greeting(self, data: bytes) -> None:
        """Skip what a login script prints."""
        seen = self._before_greeting + data
        version, newline, _ = seen.partition(b"\n" + GREETING)[2].partition(b"\n")
        self._before_greeting = seen[-KEPT_BYTES:]
        if newline and (theirs := version.decode(errors="replace")) != aiompi.__version__:
            self.channel.end(
                f"it has aiompi {theirs}, and this host has {aiompi.__version__}; "
                "install the same version everywhere"
            )
        elif newline:
            self.greeted = True

    def _on_message(self, message: AgentMessage) -> None:
        match message:
            case ["data", rank, channel, data]:
                self.processes[rank].readers[channel](data)
            case ["ack", _, _, count]:
                self.on_input_ack(count)
            case ["exited", rank, code]:
                self.processes[rank].on_exit(code)
            case ["ping"]:
                pass
            case _:
                self.channel.end("something other than the agent wrote to its output")

    def _read_errors(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._error_pipe, READ_SIZE)
            self._errors = (self._errors + data)[-KEPT_BYTES:]
            if not data:
                self._reactor.unwatch(self._error_pipe)

    def _on_end(self, reason: str) -> None:
        self._reason = reason
        exit_watch = syscalls.ExitWatch(self._shell.pid)

        def conclude() -> None:
            self._reactor.cancel(timer)
            self._reactor.unwatch(exit_watch.fileno())
            exit_watch.close()
            self._conclude()

        timer = self._reactor.call_later(0 if reason else EXIT_TIME, conclude)
        self._reactor.watch(exit_watch.fileno(), conclude)

    def _conclude(self) -> None:
        if self._reason or not os.waitid(
            os.P_PID, self._shell.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
        ):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._shell.pid, signal.SIGKILL)
        code = self._shell.wait()
        self._read_errors()
        self._reactor.unwatch(self._error_pipe)
        os.close(self._error_pipe)
        said = self._errors.decode(errors="replace").splitlines()
        headline = self._reason or f"{self._program} {name_exit(code)}"
        self.problem = "\n    ".join([headline, *filter(None, said)])
        for process in self.processes.values():
            if process.returncode is None:
                process.on_loss(self.problem)
