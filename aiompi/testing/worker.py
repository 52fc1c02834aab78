"""The process that `fork_server` starts. It becomes a test job's launcher, which forks the ranks.

The `RankProgram` runs first, to import what its ranks share. It then calls ``become_rank``, which
returns only in a rank. In the mode ``fork-server``, the process stays in that call and forks one
launcher after another, until its connection closes.
"""

# ruff: noqa: E402
import gc

gc.disable()  # Imports make no garbage. The launcher turns it on again.

import os
import signal
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import aiompi.launch.supervisor  # noqa: F401  Once, and not in each launcher.
from aiompi import bootstrap
from aiompi.bootstrap.exit import flush_output
from aiompi.bootstrap.launcher import LauncherBootstrap
from aiompi.errors import ArgumentValueError
from aiompi.launch import __main__ as launcher
from aiompi.launch import options, rank_main
from aiompi.testing.control import LaunchRequest, ParentChannel, RankProgram


def main(mode: str, descriptor: str) -> None:
    """Serve the first `LaunchRequest`, or every one in the mode ``fork-server``."""
    connection = Connection(int(descriptor))
    first: LaunchRequest = connection.recv()
    sys.path[:] = first.path
    rank_main.share_cores(first.size)  # numpy reads the variable when it is imported.

    def become_rank() -> tuple[ParentChannel, RankProgram]:
        with connection:
            launch = _fork_on_request(connection, first) if mode == "fork-server" else first
        return _become_rank(launch), launch.program

    try:
        first.program.start(become_rank)
    except Exception as error:
        if ParentChannel.current is None or not isinstance(
            job := bootstrap.current(), LauncherBootstrap
        ):
            raise
        flush_output()
        job.report_failure(error, 1)
        sys.exit(1)
    if ParentChannel.current is not None and ParentChannel.current.interrupted:
        # Work that failed may have left children, which are in the group that this rank leads.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)


def _fork_on_request(connection: Connection, request: LaunchRequest | int) -> LaunchRequest:
    """Answer a `LaunchRequest` with a pid, and a pid with its status. Returns only in a child."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If ignored, exit statuses would be lost.
    flush_output()
    gc.freeze()
    try:
        while True:
            if isinstance(request, int):
                connection.send(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1]))
            else:
                with open(recv_handle(connection), "wb") as stderr:
                    if (pid := os.fork()) == 0:
                        os.setsid()
                        os.dup2(stderr.fileno(), 2)
                        os.environ.clear()
                        os.environ.update(request.env)
                        return request
                connection.send(pid)
            request = connection.recv()
    except (EOFError, ConnectionError):
        os._exit(0)


def _become_rank(launch: LaunchRequest) -> ParentChannel:
    arguments = ["-n", str(launch.size), "--on-failure", "continue", "-m", __spec__.name]
    try:
        chosen = options.parse(arguments, os.environ)
    except ArgumentValueError as error:
        print(f"aiompi: {error}", file=sys.stderr, flush=True)
        os._exit(2)
    launcher.launch(chosen, run_program=False)
    sys.path[:], sys.argv[:] = launch.path, launch.argv
    if generator := sys.modules.get("numpy.random"):
        generator.seed()  # Or all ranks would draw the same numbers.
    return ParentChannel(launch.address, bootstrap.identity()[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
