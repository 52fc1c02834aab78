"""``aiompirun``, or ``python -m aiompi.launch``: check the command line, then run the job."""

# ruff: noqa: E402
import gc

gc.disable()  # imports make little garbage, and collecting would take a tenth of their time

import os
import signal
import sys
from typing import TYPE_CHECKING, NoReturn

from aiompi.bootstrap.exit import flush_output
from aiompi.errors import ArgumentValueError
from aiompi.launch.options import LaunchOptions, parse
from aiompi.launch.process import ForkedRank, fork_ranks, prepare_descriptors, prepare_to_fork

if TYPE_CHECKING:
    from aiompi.launch.output_files import OutputFile

RESTARTED = "_AIOMPI_RESTARTED"


def main(arguments: list[str] | None = None) -> None:
    """Run the job that ``arguments``, or else `sys.argv`, describe. This returns only in a rank."""
    restarted = os.environ.pop(RESTARTED, None)
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments, os.environ)
    except ArgumentValueError as error:
        _refuse(error)
    if not (options.hosts or restarted) and _changes_a_variable(options):
        # The ranks are forks of this process, which has read PYTHONPATH and the like already.
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, options.environment | {RESTARTED: "1"})
    if options.stats or options.trace or options.stall_after:
        from aiompi.launch.telemetry import request_telemetry

        options = request_telemetry(options)
    launch(options)


def launch(options: LaunchOptions, *, run_program: bool = True) -> None:
    """Start the ranks. This returns only in a rank; the parent becomes their supervisor.

    Without ``run_program``, the caller goes on as the rank.
    """
    files: dict[tuple[int, str], OutputFile] = {}
    if options.outfile or options.errfile:
        from aiompi.launch.output_files import create_files

        patterns = {"stdout": options.outfile, "stderr": options.errfile}
        hosts = options.hosts or (os.uname().nodename,) * options.ranks
        try:
            files = create_files(patterns, hosts, options.tag, copy=options.copy_output)
        except ArgumentValueError as error:
            _refuse(error)
    if options.hosts:
        from aiompi.launch import cluster  # not needed for a job on one host

        gc.enable()
        _exit(cluster.run(options, files))
    gc.freeze()
    from aiompi.launch import rank_main

    gc.collect(0)  # this import leaves garbage, which every rank would keep
    blocked = prepare_to_fork()
    prepare_descriptors(options.ranks)
    merged = not files and os.path.sameopenfile(1, 2)
    cpus = rank_main.choose_cpus(options.setup, range(options.ranks))
    try:
        started = fork_ranks(range(options.ranks), merged)
    except OSError as error:
        sys.exit(f"aiompi: {error}")
    if isinstance(started, ForkedRank):
        os.environ.update(options.environment)
        rank_main.become(started, options.setup, options.ranks, cpus, blocked, run_program)
        return
    # Imported after the fork, so that they take no memory in the ranks.
    from aiompi.launch.reactor import Reactor
    from aiompi.launch.supervisor import Supervisor

    supervisor = Supervisor(options, Reactor(), files, merged=merged)
    for process in started:
        supervisor.ranks.add(process)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signal.valid_signals() - blocked)
    _exit(supervisor.run())


def _refuse(error: ArgumentValueError) -> NoReturn:
    print(f"aiompi: {error}", file=sys.stderr)
    sys.exit(2)


def _changes_a_variable(options: LaunchOptions) -> bool:
    return any(options.environment[name] != os.environ.get(name) for name in options.exported)


def _exit(status: int) -> NoReturn:
    flush_output()
    # Nothing is left to clean up, and the user would wait for the interpreter's own teardown.
    os._exit(status)


if __name__ == "__main__":
    main()
