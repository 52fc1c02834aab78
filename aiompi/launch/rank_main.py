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
from collections.abc import Iterable, Sequence
from types import CodeType, ModuleType, TracebackType
from typing import NoReturn

from aiompi import bootstrap, config
from aiompi._util.syscalls import cpu_quota, libc
from aiompi.bootstrap import environment, mpi4py_import
from aiompi.bootstrap.exit import exit_status, flush_output
from aiompi.bootstrap.launcher import LauncherBootstrap
from aiompi.launch import process, program
from aiompi.launch.apps import PYTHON_KINDS, App, RankSetup
from aiompi.launch.process import ForkedRank

UNBUFFERED = 2
"""C's ``_IONBF``."""
RESUME = """\
import importlib.util, os, sys
if importlib.util.find_spec("aiompi"):
    importlib.import_module("aiompi.launch.rank_main").resume(*sys.argv[1:])
else:
    if os.environ["PYTHONBREAKPOINT"].startswith("aiompi."):
        del os.environ["PYTHONBREAKPOINT"]
    os.execv(sys.executable, [*sys.orig_argv[: -len(sys.argv) - 1], "-u", *sys.argv[3:]])
"""
"""What a rank's new interpreter runs. One that lacks aiompi runs the program by itself."""


def choose_cpus(setup: RankSetup, ranks: Sequence[int]) -> dict[int, set[int]]:
    """The CPUs of each of this host's ``ranks``, or nothing if they are not bound."""
    if not (setup.bind_to or setup.map_by):
        return {}
    from aiompi.launch.binding import Topology, bindings

    chosen = bindings(Topology(os.sched_getaffinity(0)), len(ranks), setup.bind_to, setup.map_by)
    return dict(zip(ranks, chosen, strict=True)) if chosen else {}


def become(
    forked: ForkedRank,
    setup: RankSetup,
    local_size: int,
    cpus: dict[int, set[int]],
    blocked: Iterable[int],
    run_program: bool = True,
) -> None:
    """Set up a forked child as a rank, with ``blocked`` as its signal mask, and run its command."""
    rank, channels, local_rank = forked
    app = setup.apps[setup.appnum(rank)]
    _take_descriptors(forked, keep_input=rank == setup.stdin)
    # Python and the C library read variables such as PYTHONPATH only as they start.
    stale = any(os.environ.get(name) != value for name, value in app.variables.items())
    os.environ.update(app.variables)
    os.environ[environment.PMI_FD] = str(channels.pmi)
    os.environ[environment.CONTROL_FD] = str(channels.control)
    os.environ[environment.PMI_RANK] = str(rank)
    os.environ[environment.PMI_SIZE] = str(sum(each.ranks for each in setup.apps))
    os.environ[environment.LOCAL_SIZE] = str(local_size)
    os.environ[environment.LOCAL_RANK] = str(local_rank)
    if setup.parent_port:
        os.environ[environment.PARENT_VARIABLE] = f"{os.getpgrp()} {setup.parent_port}"
    if run_program:
        debugger = channels.debugger
        os.environ[environment.DEBUGGER_FD] = f"{debugger} {os.fstat(debugger).st_ino}"
        if not os.environ.get("PYTHONBREAKPOINT"):
            os.environ["PYTHONBREAKPOINT"] = "aiompi.launch.debugger.set_trace"
    process.die_with_launcher(channels.liveness_pipe)
    process.leave_terminal()
    _bind(rank, local_size, cpus.get(rank), report=setup.report_bindings)
    provide_mpi4py()
    held = [channels.stacks, channels.second_pmi, channels.liveness_pipe, channels.debugger]
    stays = app.words[0] in PYTHON_KINDS and not (app.python or stale)
    if stays:
        _attach(held)
    else:
        signal.signal(process.STACK_SIGNAL, signal.SIG_IGN)
    # A launcher that runs in the background may have been told to ignore these.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    try:
        if app.directory:
            os.chdir(app.directory)
            os.environ["PWD"] = app.directory
        if not stays:
            _exec(app, setup.profile, held, [channels.pmi, channels.control])
    except OSError as error:
        what = error.filename or (app.python or app.words)[0]
        print(f"aiompi: can't run {what!r}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(126)
    if run_program:
        _run(setup.profile, *app.words)


def _exec(app: App, profile: str, held: list[int], others: list[int]) -> NoReturn:
    words = app.words
    if words[0] in PYTHON_KINDS:
        import subprocess

        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        python = app.python or [sys.executable, *flags]
        words = [*python, "-c", RESUME, ",".join(map(str, held)), profile, *words]
    else:
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
    for fd in (*held, *others):
        os.set_inheritable(fd, True)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    os.execv(words[0], words)


def resume(descriptors: str, profile: str, *words: str) -> None:
    """Go on as a rank in a new interpreter."""
    held = [int(fd) for fd in descriptors.split(",")]
    for fd in held:
        os.set_inheritable(fd, False)
    _attach(held)
    _run(profile, *words)


def _bind(rank: int, local_size: int, cpus: set[int] | None, *, report: bool) -> None:
    share_cores(local_size, len(cpus) if cpus else None)
    os.environ.pop(environment.HOST_CPUS, None)  # the launcher may itself be a bound rank's child
    if cpus:
        os.environ[environment.HOST_CPUS] = " ".join(map(str, os.sched_getaffinity(0)))
        os.sched_setaffinity(0, cpus)
    if report:
        listed = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        state = f"is bound to CPUs {listed}" if cpus else f"is not bound, and may use CPUs {listed}"
        os.write(2, f"aiompi: rank {rank} on {os.uname().nodename} {state}\n".encode())


def provide_mpi4py() -> None:
    """Act on ``--mpi4py``."""
    if config.switch(os.environ.get(mpi4py_import.SETTING, "").strip() or "0"):
        mpi4py_import.use_ours()


def share_cores(local_size: int, bound_to: int | None = None) -> None:
    """Keep each rank's BLAS from starting a thread for every core."""
    if local_size > 1:
        cores = min(len(os.sched_getaffinity(0)), cpu_quota())
        share = max(1, int(cores // local_size))
        os.environ.setdefault("OMP_NUM_THREADS", str(min(share, bound_to or share)))


def _take_descriptors(forked: ForkedRank, *, keep_input: bool) -> None:
    """Write to the launcher's pipes. One rank keeps the real input."""
    channels = forked.channels
    os.dup2(channels.stdout, 1)
    os.dup2(channels.stderr, 2)
    for fd in {channels.stdout, channels.stderr}:
        os.close(fd)
    if not keep_input:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)


def _unbuffer_streams() -> None:
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        file = open(fd, "wb" if fd else "rb", 0 if fd else -1, closefd=False)  # noqa: SIM115
        encoding, errors = (old.encoding, old.errors) if old else (None, None)
        stream = io.TextIOWrapper(file, encoding, errors, "\n", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, UNBUFFERED, ctypes.c_size_t(0))


def _run(profile: str, kind: str, name: str, *arguments: str) -> None:
    launcher, pid, usual_hook = bootstrap.current(), os.getpid(), sys.excepthook
    assert isinstance(launcher, LauncherBootstrap)
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd()  # as under `python -m`, however the launcher was started
    if sys.flags.ignore_environment:
        sys.breakpointhook = _set_trace
    try:
        code, main = program.load(kind, name, list(arguments))
        if profile:
            _execute_profiled(code, main, os.path.join(profile, f"rank-{launcher.rank}.prof"))
        else:
            program.execute(code, main)
    except program.ProgramNotFound as error:
        launcher.report_no_program(str(error))
        sys.exit(2)
    except BaseException as error:
        status = _status_of(error)
        if status == 0:
            raise
        error.__traceback__ = _without_launcher(error.__traceback__)
        forked = os.getpid() != pid
        exits = isinstance(error, SystemExit)
        if forked and exits:
            raise
        try:
            # First, because a program's own hook often calls Abort with a status of its choice.
            if not exits and (forked or sys.excepthook is not usual_hook):
                sys.excepthook(type(error), error, error.__traceback__)
        finally:
            if not forked:
                flush_output()
                launcher.report_failure(error, status)
        sys.exit(status)


def _set_trace(*, header: str | None = None) -> None:
    from aiompi.launch.debugger import set_trace

    set_trace(header=header, depth=2)


def _execute_profiled(code: CodeType, main: ModuleType, path: str) -> None:
    import cProfile

    os.makedirs(os.path.dirname(path), exist_ok=True)
    profiler, pid = cProfile.Profile(), os.getpid()
    profiler.enable()
    try:
        program.execute(code, main)
    finally:
        profiler.disable()
        if os.getpid() == pid:
            profiler.dump_stats(path)


def _attach(held: list[int]) -> None:
    """Make this process the rank. None of its children gets the descriptors that are ``held``."""
    stacks, second_pmi, *_ = held
    _unbuffer_streams()
    bootstrap.claim_process(second_pmi)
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
