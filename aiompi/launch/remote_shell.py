"""A remote shell, and the channel to the agent or the relay behind it."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable
from functools import partial

import aiompi
from aiompi._util import syscalls
from aiompi._util.framing import FramingError, MessageDecoder
from aiompi.launch.agent_channel import (
    GREETING,
    MAX_MESSAGE_LENGTH,
    READ_SIZE,
    AgentChannel,
    AgentMessage,
)
from aiompi.launch.failures import name_exit
from aiompi.launch.process import parent_death_hook
from aiompi.launch.reactor import Reactor

KEPT_BYTES = 4096
"""How much of the remote shell's last errors is kept, to be shown if it fails."""
EXIT_TIME = 1.0
"""How long a remote shell whose output has ended gets to say why."""
KILL_TIME = 2.0
"""How long a silent host is waited for once its ranks are to be killed."""


class RemoteShell:
    """Runs ``command``, which must greet within ``timeout``. Raises `OSError` if it can't be run.

    ``on_end`` is told why the channel ended, once the remote shell is gone.
    """

    def __init__(
        self,
        reactor: Reactor,
        command: list[str],
        timeout: float,
        *,
        on_greeting: Callable[[], None],
        on_message: Callable[[AgentMessage], None],
        on_end: Callable[[str], None],
    ) -> None:
        self.greeted = self.ended = False
        self._on_greeting, self._on_message, self._on_end = on_greeting, on_message, on_end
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
        self.channel = AgentChannel(reactor, reading, writing, self._on_data, self._on_close)
        late = f"no answer in {timeout:g} s (AIOMPI_HOST_TIMEOUT)"
        self._greeting_timer = reactor.call_later(timeout, partial(self.channel.end, late))

    def shorten_timeout(self, limit: float) -> None:
        """From now on, a silence of ``limit`` seconds is enough to give the host up."""
        if not self._timeout_shortened:
            self._timeout_shortened = True
            self._check_silence(limit, None)

    def _check_silence(self, limit: float, received_before: int | None) -> None:
        received = self._received
        if received == received_before:
            self.channel.end(f"no answer for {limit:g} s while the job was ending")
        else:
            self._reactor.call_later(limit, partial(self._check_silence, limit, received))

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
            if self.channel.open:  # nothing counts after a bad message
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
            self._reactor.cancel(self._greeting_timer)
            self._on_greeting()

    def _read_errors(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._error_pipe, READ_SIZE)
            self._errors = (self._errors + data)[-KEPT_BYTES:]
            if not data:
                self._reactor.unwatch(self._error_pipe)

    def _on_close(self, reason: str) -> None:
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
        self.ended = True
        self._on_end("\n    ".join([headline, *filter(None, said)]))
