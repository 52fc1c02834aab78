"""Starts and signals the process of one rank.

Each rank leads a process group of its own. So a terminal's Ctrl-C reaches the launcher alone,
which decides who gets it, and a rank can be killed together with its children.
"""

import contextlib
import os
import resource
import socket
import sys
from collections.abc import Mapping

from aiompi.bootstrap import environment

_SWITCHES = {
    "bytes_warning": "b",
    "debug": "d",
    "dont_write_bytecode": "B",
    "ignore_environment": "E",
    "isolated": "I",
    "no_site": "S",
    "no_user_site": "s",
    "optimize": "O",
    "safe_path": "P",
    "verbose": "v",
}


def prepare_descriptors(ranks: int) -> None:
    """Make room for the ranks' channels, and keep those off the standard descriptors."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8 * ranks + 256
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


def interpreter() -> list[str]:
    """The command for this Python with the flags that it was given, and unbuffered output."""
    command = [sys.executable, "-u"]
    for name, letter in _SWITCHES.items():
        command += [f"-{letter}"] * getattr(sys.flags, name)
    command += [f"-W{option}" for option in sys.warnoptions]
    for name, value in sys._xoptions.items():
        command.append(f"-X{name}" if value is True else f"-X{name}={value}")
    return command


class RankProcess:
    """A running rank, and the launcher's ends of its channels."""

    def __init__(
        self,
        rank: int,
        size: int,
        program: list[str],
        environ: Mapping[str, str],
        *,
        merge_output: bool,
    ) -> None:
        self.returncode: int | None = None
        """Its exit status, or minus the signal that killed it, once it has been reaped."""
        with contextlib.ExitStack() as theirs:

            def hand_over(fd: int, *, inherit: bool = True) -> int:
                theirs.callback(os.close, fd)
                os.set_inheritable(fd, inherit)
                return fd

            def channel() -> tuple[socket.socket, int]:
                ours, other = socket.socketpair()
                return ours, hand_over(other.detach())

            def pipe(*, inherit: bool) -> tuple[int, int]:
                ours, other = os.pipe()
                return ours, hand_over(other, inherit=inherit)

            self.pmi, pmi = channel()
            self.control, control = channel()
            self._stacks, stacks = pipe(inherit=True)
            os.set_blocking(self._stacks, False)
            os.set_blocking(stacks, False)
            lifeline, self._lifeline = os.pipe()
            hand_over(lifeline)
            self.stdout, stdout = pipe(inherit=False)
            self.stderr, stderr = (self.stdout, stdout) if merge_output else pipe(inherit=False)

            actions: list[tuple[int | str, ...]] = [
                (os.POSIX_SPAWN_DUP2, stdout, 1),
                (os.POSIX_SPAWN_DUP2, stderr, 2),
            ]
            # Rank 0 inherits the real input: nothing is copied, or read ahead of the program.
            if rank != 0:
                actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0))
            place = {
                environment.PMI_FD: str(pmi),
                environment.PMI_RANK: str(rank),
                environment.PMI_SIZE: str(size),
                environment.LOCAL_SIZE: str(size),
                environment.CONTROL_FD: str(control),
            }
            wrapper = ["-m", "aiompi.launch.rank", str(lifeline), str(stacks)]
            self.pid = os.posix_spawn(
                sys.executable,
                [*interpreter(), *wrapper, *program],
                {**environ, **place},
                file_actions=actions,
                setpgroup=0,
            )

    def signal(self, number: int) -> None:
        """Signal the rank alone, if it still runs."""
        if self.returncode is None:
            os.kill(self.pid, number)

    def signal_group(self, number: int) -> None:
        """Signal the rank and its children, if it has not been reaped."""
        if self.returncode is None:
            # It may have moved to another group, and left this one empty.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def reap(self) -> int:
        """Collect the rank, which has exited. After this its process id may be another's."""
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode

    def read_stacks(self) -> str:
        """What the rank's fault handler has written since the last call, less our own frames."""
        try:
            text = os.read(self._stacks, 1 << 20).decode(errors="replace")
        except BlockingIOError:
            return ""
        ours = (f'  File "{os.path.dirname(__file__)}{os.sep}', '  File "<frozen runpy>"')
        return "".join(line for line in text.splitlines(True) if not line.startswith(ours))
