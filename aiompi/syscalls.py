"""Linux's descriptors for memory and for processes, and its choice of a core.

`os` has the former only where Python was built against a recent C library, and conda's was not.
"""

import ctypes
import os

PIDFD_SEND_SIGNAL, PIDFD_OPEN = 424, 434
"""Their numbers on x86, Arm, POWER and RISC-V alike."""
MFD_CLOEXEC = 1

libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: str) -> int:
    """As ``os.memfd_create``."""
    return _checked(libc.memfd_create(name.encode(), MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """As ``os.pidfd_open``."""
    return _checked(libc.syscall(*map(ctypes.c_long, (PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(pidfd: int, signal: int) -> None:
    """As ``signal.pidfd_send_signal``."""
    _checked(libc.syscall(*map(ctypes.c_long, (PIDFD_SEND_SIGNAL, pidfd, signal, 0, 0))))


def move_to_core(index: int, count: int) -> None:
    """Move to the core that is due to the ``index``-th of ``count`` processes, without binding."""
    allowed = os.sched_getaffinity(0)
    core = sorted(allowed)[index * len(allowed) // count]
    if libc.sched_getcpu() != core:
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, allowed)
