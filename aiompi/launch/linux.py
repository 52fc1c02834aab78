"""Everything in the launcher and its ranks that only Linux offers."""

import ctypes
import fcntl
import os
import select
import signal
import termios
from collections.abc import Callable

from aiompi._util.syscalls import libc

STACK_SIGNAL = signal.SIGRTMIN + 7
"""Makes a rank write out its Python stack. Programs keep SIGUSR1 and SIGUSR2 for themselves."""
PR_SET_PDEATHSIG = 1


def parent_death_hook() -> Callable[[], object]:
    """A call by which a child, between fork and exec, arranges to be killed when we end."""
    prctl = libc.prctl  # looked up before the fork
    return lambda: prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def die_with_launcher(lifeline: int) -> None:
    """Have the kernel kill this process group when the pipe ``lifeline`` loses its writer.

    Only the launcher holds the other end, and it never writes. Unlike a parent-death signal,
    this takes the rank's children too.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    already_gone = select.poll()
    already_gone.register(lifeline)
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
