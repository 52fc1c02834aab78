"""Linux's descriptors for memory and for processes, and the cores that a process may use.

`os` has the former only where Python was built against a recent C library, and conda's was not.
"""

import contextlib
import ctypes
import math
import os
import select
import signal
import socket
import threading
from collections.abc import Iterator

PIDFD_SEND_SIGNAL, PIDFD_OPEN = 424, 434
"""Their numbers on x86, Arm, POWER and RISC-V alike."""
MFD_CLOEXEC = 1
EXIT_POLL_INTERVAL = 0.01

libc = ctypes.CDLL(None, use_errno=True)
"""The one handle on the C library. A function that returns a pointer is declared below."""
libc.strdup.restype = ctypes.c_void_p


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


def pidfd_send_signal(pidfd: int, number: int) -> None:
    """As ``signal.pidfd_send_signal``."""
    _checked(libc.syscall(*map(ctypes.c_long, (PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))))


class ExitWatch:
    """A descriptor that is readable once a process has ended. It reaps nothing.

    It is a pidfd. Linux before 5.3, gVisor and some seccomp profiles refuse that, and there a
    thread waits for the process. Raises `ProcessLookupError` if there is no such process.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        try:
            self._fd, self._is_pidfd = pidfd_open(pid), True
        except OSError:
            os.kill(pid, 0)
            reader, writer = socket.socketpair()
            self._fd, self._is_pidfd = reader.detach(), False
            threading.Thread(
                target=_report_exit, args=(pid, writer), name="aiompi exit watch", daemon=True
            ).start()

    def fileno(self) -> int:
        """The descriptor."""
        return self._fd

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the process ends within ``timeout`` seconds."""
        ended = select.poll()
        ended.register(self._fd, select.POLLIN)
        return bool(ended.poll(None if timeout is None else 1000 * timeout))

    def kill(self) -> None:
        """Send SIGKILL, unless the process has ended: its id may be another's by now."""
        with contextlib.suppress(ProcessLookupError):
            if self._is_pidfd:
                pidfd_send_signal(self._fd, signal.SIGKILL)
            elif not self.wait(0):
                os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        """Close the descriptor."""
        os.close(self._fd)


def _report_exit(pid: int, writer: socket.socket) -> None:
    with writer, contextlib.suppress(ConnectionError):
        try:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        except ChildProcessError:  # not our child, or reaped already
            closed = select.poll()
            closed.register(writer, select.POLLIN)
            while _is_running(pid) and not closed.poll(1000 * EXIT_POLL_INTERVAL):
                pass
        writer.shutdown(socket.SHUT_WR)  # unlike a close, this works though a fork has a copy


def _is_running(pid: int) -> bool:
    status = _read(f"/proc/{pid}/status")
    return bool(status) and not ("\nState:\tZ" in status and "\nThreads:\t1\n" in status)


def _read(path: str) -> str:
    """The text of one of the kernel's files, or none if it is not there."""
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def cpu_quota(process: str = "/proc/self") -> float:
    """How many cores' worth of time the cgroups of a process allow. Infinite if they set none."""
    least = math.inf
    for folder in _cpu_cgroups(process):
        version_1 = (_read(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period"))
        match (_read(f"{folder}/cpu.max") or " ".join(version_1)).split():
            case [quota, period] if quota.isdecimal():  # else "max" or -1
                least = min(least, int(quota) / int(period))
    return least


def _cpu_cgroups(process: str) -> Iterator[str]:
    """The folders of the cgroups that can limit a process's CPU time: its own and their parents."""
    paths = {}
    for line in _read(f"{process}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), path))
    for line in _read(f"{process}/mountinfo").splitlines():
        if " - cgroup" in line:
            _, _, _, root, mount, *_, kind, _, options = line.split(" ")
            controller = "" if kind == "cgroup2" else "cpu"
            if controller in paths and controller in ("", *options.split(",")):
                # A container may have only its own part of the tree mounted.
                below = os.path.relpath(paths[controller], root).split("/")
                depth = 0 if below[0] in (".", "..") else len(below)
                yield from (os.path.join(mount, *below[:count]) for count in range(depth + 1))


def move_to_core(index: int, count: int) -> None:
    """Move to the core that is due to the ``index``-th of ``count`` processes, without binding."""
    allowed = os.sched_getaffinity(0)
    core = sorted(allowed)[index * len(allowed) // count]
    if libc.sched_getcpu() != core:
        _move_to({core}, allowed)


def leave_core() -> None:
    """Move to another of the cores that this thread may use, if there is one, without binding."""
    allowed = os.sched_getaffinity(0)
    if others := allowed - {libc.sched_getcpu()}:
        _move_to(others, allowed)


def _move_to(cores: set[int], allowed: set[int]) -> None:
    try:
        os.sched_setaffinity(0, cores)
    except OSError:  # a sandbox may refuse, and the move is only for speed
        return
    os.sched_setaffinity(0, allowed)
