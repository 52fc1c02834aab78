"""Starts and signals the processes of the ranks.

The ranks are forked before the launcher has a thread, a loop or a signal handler, so they share
the interpreter's start-up and inherit nothing else. Each leads a process group of its own. So a
terminal's Ctrl-C reaches the launcher alone, which decides who gets it, and a rank can be killed
together with its children.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import os
import resource
import select
import signal
import socket
import termios
from collections.abc import Callable, Sequence
from typing import NamedTuple

from aiompi._util.syscalls import libc

STACK_SIGNAL = signal.SIGRTMIN + 7
"""Makes a rank write out its Python stack. Programs keep SIGUSR1 and SIGUSR2 for themselves."""
PR_SET_PDEATHSIG = 1


def parent_death_hook() -> Callable[[], object]:
    """A call by which a child, between fork and exec, arranges to be killed when we end."""
    prctl = libc.prctl  # looked up before the fork
    return lambda: prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def die_with_launcher(liveness_pipe: int) -> None:
    """Have the kernel kill this process group when ``liveness_pipe`` loses its writer.

    Only the launcher holds the other end, and it never writes. Unlike a parent-death signal,
    this kills the rank's children too.
    """
    fcntl.fcntl(liveness_pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(liveness_pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(liveness_pipe, fcntl.F_SETFL, os.O_ASYNC)
    already_gone = select.poll()
    already_gone.register(liveness_pipe)
    if already_gone.poll(0):
        signal.raise_signal(signal.SIGKILL)


def leave_terminal() -> None:
    """Give up the controlling terminal, but stay in the launcher's session.

    A rank is outside the foreground process group, so job control would stop it for reading
    the terminal. ``setsid`` avoids that too, but gives each rank a scheduler group of its own,
    and ranks that share a core could no longer yield to each other.
    """
    try:
        terminal = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return
    try:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)
    finally:
        os.close(terminal)


SHARED_IMPORTS = ("_blake2", "asyncio", "bisect", "mmap", "msgpack", "pickle", "platform", "uvloop")
"""Every rank needs these. Not numpy: a program may set its variables before importing it."""


class RankChannels(NamedTuple):
    """One side's ends of the sockets and pipes between a rank and its launcher.

    The rank's fault handler writes to ``stacks``. For ``liveness_pipe``, see `die_with_launcher`.
    Where output is merged, ``stderr`` is ``stdout``. ``second_pmi`` is for the real mpi4py.
    For ``debugger``, see `aiompi.launch.terminal`.
    """

    pmi: int
    control: int
    second_pmi: int
    debugger: int
    stacks: int
    liveness_pipe: int
    stdout: int
    stderr: int

    def close(self) -> None:
        """Close each descriptor once."""
        for fd in set(self):
            os.close(fd)


class ForkedRank(NamedTuple):
    """What `fork_ranks` returns in a child: its rank, and its ends of the channels."""

    rank: int
    channels: RankChannels
    local_rank: int
    """Its number among the job's ranks on this host."""


def prepare_to_fork() -> set[int | signal.Signals]:
    """Load what the ranks share, and block all signals. Returns those that were blocked before."""
    for name in SHARED_IMPORTS:
        importlib.import_module(name)
    gc.freeze()  # otherwise each rank's first collection would copy every page that it shares
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, exit statuses would be lost
    # Each side unblocks them once it has its handlers.
    return signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())


def prepare_descriptors(ranks: int) -> None:
    """Make room for the ranks' channels, and keep those off the standard descriptors."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 9 * ranks + 256
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


def _open_channels(merged: bool) -> tuple[RankChannels, RankChannels]:
    """The launcher's ends and the rank's."""
    pairs = [[end.detach() for end in socket.socketpair()] for _ in range(4)]
    pairs += [list(os.pipe()), list(os.pipe())[::-1], list(os.pipe())]
    # One file gets one pipe, or the two streams would cut into each other's lines.
    pairs.append(pairs[-1] if merged else list(os.pipe()))
    ours, theirs = (RankChannels(*ends) for ends in zip(*pairs, strict=True))
    os.set_blocking(ours.stacks, False)
    os.set_blocking(theirs.stacks, False)
    return ours, theirs


def fork_ranks(ranks: Sequence[int], merged: bool) -> "list[RankProcess] | ForkedRank":
    """Start the ranks. Raises `OSError`, with none left, if the system has no room for them."""
    started: list[RankProcess] = []
    try:
        for rank in ranks:
            ours, theirs = _open_channels(merged)
            pid = os.fork()
            if pid == 0:
                os.setpgid(0, 0)
                for channels in (ours, *(process.channels for process in started)):
                    channels.close()
                return ForkedRank(rank, theirs, len(started))
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # on both sides, since either may run first
            theirs.close()
            started.append(RankProcess(pid, ours))
    except OSError as error:
        for process in started:
            process.signal_group(signal.SIGKILL)
            process.reap()
        raise OSError(
            f"can't start rank {ranks[len(started)]} of {len(ranks)}: {error.strerror}; "
            "ask for fewer ranks, or raise the limit (ulimit -a)"
        ) from None
    return started


class RankProcess:
    """A running rank, and the launcher's ends of its channels."""

    def __init__(self, pid: int, channels: RankChannels) -> None:
        self.pid = pid
        self.channels = channels
        self.returncode: int | None = None
        """Its exit status, or minus the signal that killed it, once it has been reaped."""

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
        """What the rank's fault handler has written since the last call, without our own frames."""
        try:
            text = os.read(self.channels.stacks, 1 << 20).decode(errors="replace")
        except BlockingIOError:
            return ""
        return without_our_frames(text)


def without_our_frames(stacks: str) -> str:
    """What a fault handler wrote, without the frames that led to the program."""
    ours = (f'  File "{os.path.dirname(__file__)}{os.sep}', '  File "<frozen runpy>"')
    lines = (line for line in stacks.splitlines(True) if not line.startswith(ours))
    return "".join(line for line in lines if f'{os.sep}aiompirun", line' not in line)
