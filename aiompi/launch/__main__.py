"""``python -m aiompi.launch``: check the command line and the settings, then run the job."""

# ruff: noqa: E402
import gc

gc.disable()  # imports make no garbage, and collecting would take a tenth of their time

import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from aiompi.bootstrap.exit import flush_output
from aiompi.errors import ArgumentValueError
from aiompi.launch.options import LaunchOptions, parse
from aiompi.launch.process import ForkedRank, fork_ranks, prepare_descriptors, prepare_to_fork

RESTARTED = "_AIOMPI_RESTARTED"


def main(arguments: list[str]) -> None:
    """Run the job that ``arguments`` describe. This returns only in a rank."""
    restarted = os.environ.pop(RESTARTED, None)
    try:
        options = parse(arguments, os.environ)
    except ArgumentValueError as error:
        print(f"aiompi: {error}", file=sys.stderr)
        sys.exit(2)
    if not (options.hosts or restarted) and _changes_a_variable(options):
        # The ranks are forks of this process, which has read PYTHONPATH and the like already.
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, options.environment | {RESTARTED: "1"})
    if options.stats or options.trace or options.stall_after:
        from aiompi.launch.telemetry import request_telemetry

        options = request_telemetry(options)
    if options.hosts:
        from aiompi.launch import cluster  # not needed for a job on one host

        gc.enable()
        _exit(cluster.run(options))
    launch(options)


def launch(
    options: LaunchOptions, command: Callable[[ForkedRank], list[str]] | None = None
) -> None:
    """Fork the ranks. This returns only in a rank; the parent becomes their supervisor."""
    from aiompi.launch import rank_main

    blocked = prepare_to_fork()
    prepare_descriptors(options.ranks)
    merged = os.path.sameopenfile(1, 2)
    try:
        started = fork_ranks(range(options.ranks), merged)
    except OSError as error:
        sys.exit(f"aiompi: {error}")
    if isinstance(started, ForkedRank):
        os.environ.update(options.environment)
        rank_main.become(started, options.ranks, options.ranks, command or options.program, blocked)
        return
    # Imported after the fork, so that they take no memory in the ranks.
    from aiompi.launch.reactor import Reactor
    from aiompi.launch.supervisor import Supervisor

    supervisor = Supervisor(options, Reactor(), merged=merged)
    for process in started:
        supervisor.ranks.add(process)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signal.valid_signals() - blocked)
    _exit(supervisor.run())


def _changes_a_variable(options: LaunchOptions) -> bool:
    return any(options.environment[name] != os.environ.get(name) for name in options.exported)


def _exit(status: int) -> NoReturn:
    flush_output()
    # Nothing is left to clean up, and the user would wait for the interpreter's own teardown.
    os._exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
