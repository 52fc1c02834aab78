"""The first code of every rank, from the fork on.

It claims the launcher's descriptors and variables before the program runs, so no child of the
program can inherit them. An uncaught exception goes to the launcher instead of standard error,
since only the launcher can tell which rank's traceback matters.
"""

import ctypes
import faulthandler
import io
import os
import signal
import sys
from collections.abc import Callable, Iterable
from types import TracebackType

from aiompi import bootstrap, config
from aiompi._util.syscalls import cpu_quota, libc
from aiompi.bootstrap import environment, mpi4py_import
from aiompi.bootstrap.exit import exit_status, flush_output
from aiompi.bootstrap.launcher import LauncherBootstrap
from aiompi.launch import process, program
from aiompi.launch.process import ForkedRank

RankCommand = list[str] | Callable[[ForkedRank], list[str]]
"""A program, or what chooses each rank's. With an empty one, the caller goes on as the rank."""
UNBUFFERED = 2
"""C's ``_IONBF``."""


def become(
    forked: ForkedRank, size: int, local_size: int, command: RankCommand, blocked: Iterable[int]
) -> None:
    """Set up a forked child as a rank, with ``blocked`` as its signal mask, and run ``command``."""
    channels = forked.channels
    _take_streams(forked)
    os.environ[environment.PMI_FD] = str(channels.pmi)
    os.environ[environment.CONTROL_FD] = str(channels.control)
    os.environ[environment.PMI_RANK] = str(forked.rank)
    os.environ[environment.PMI_SIZE] = str(size)
    os.environ[environment.LOCAL_SIZE] = str(local_size)
    share_cores(local_size)
    bootstrap.claim_process(channels.second_pmi)
    _attach(channels.liveness_pipe, channels.stacks, channels.second_pmi)
    # A launcher that runs in the background may have been told to ignore these.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    provide_mpi4py()
    if chosen := command(forked) if callable(command) else command:
        _run(*chosen)


def provide_mpi4py() -> None:
    """Act on ``--mpi4py``."""
    if config.switch(os.environ.get(mpi4py_import.SETTING, "").strip() or "0"):
        mpi4py_import.use_ours()


def share_cores(local_size: int) -> None:
    """Keep each rank's BLAS from starting a thread for every core."""
    if local_size > 1:
        cores = min(len(os.sched_getaffinity(0)), cpu_quota())
        share = max(1, int(cores // local_size))
        os.environ.setdefault("OMP_NUM_THREADS", str(share))


def _take_streams(forked: ForkedRank) -> None:
    """Write to the launcher's pipes, unbuffered. Rank 0 keeps the real input."""
    channels = forked.channels
    os.dup2(channels.stdout, 1)
    os.dup2(channels.stderr, 2)
    for fd in {channels.stdout, channels.stderr}:
        os.close(fd)
    if forked.rank != 0:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        file = open(fd, "wb" if fd else "rb", 0 if fd else -1, closefd=False)  # noqa: SIM115
        encoding, errors = (old.encoding, old.errors) if old else (None, None)
        stream = io.TextIOWrapper(file, encoding, errors, "\n", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, UNBUFFERED, ctypes.c_size_t(0))


def _run(kind: str, name: str, *arguments: str) -> None:
    launcher, pid, usual_hook = bootstrap.current(), os.getpid(), sys.excepthook
    assert isinstance(launcher, LauncherBootstrap)
    try:
        program.execute(*program.load(kind, name, list(arguments)))
    except program.ProgramNotFound as error:
        launcher.report_no_program(str(error))
        sys.exit(2)
    except BaseException as error:
        status = _status_of(error)
        if status == 0:
            raise
        error.__traceback__ = _without_launcher(error.__traceback__)
        forked = os.getpid() != pid
        if not forked:
            flush_output()
            launcher.report_failure(error, status)
        if isinstance(error, SystemExit):
            if forked:
                raise
        elif forked or sys.excepthook is not usual_hook:
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(status)


def _attach(liveness_pipe: int, stacks: int, second_pmi: int) -> None:
    """Tie this process, and none of its children, to the launcher."""
    process.die_with_launcher(liveness_pipe)
    process.leave_terminal()
    held = [liveness_pipe, stacks, second_pmi]
    faulthandler.enable(stacks)
    faulthandler.register(process.STACK_SIGNAL, stacks)

    def detach() -> None:
        if held:
            faulthandler.disable()
            faulthandler.unregister(process.STACK_SIGNAL)
        while held:
            os.close(held.pop())

    os.register_at_fork(after_in_child=detach)


def _status_of(error: BaseException) -> int:
    match error:
        case SystemExit(code=None):
            return 0
        case SystemExit(code=int(code)):
            return exit_status(code)
        case KeyboardInterrupt():
            return 128 + signal.SIGINT
        case _:
            return 1


def _without_launcher(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_code.co_filename in (__file__, program.__file__):
        frames = frames.tb_next
    return frames
