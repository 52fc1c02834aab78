"""``python -m mpi4py.futures``: rank 0 runs the program, and the other ranks are its workers."""

import sys

from aiompi.launch.program import run_command_line

from .. import MPI
from ..run import set_abort_status
from . import pool

USAGE = "usage: python -m mpi4py.futures (script.py | -m module | -c command | -) [args...]"


def main() -> None:
    """Act on ``sys.argv``."""
    try:
        pool.shared = pool.SharedWorkers.of(MPI.COMM_WORLD)
        if pool.shared is not None:
            run_command_line(sys.argv[1:], USAGE)
    except BaseException as error:
        set_abort_status(error)
        raise


if __name__ == "__main__":
    main()
