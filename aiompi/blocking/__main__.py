"""``python -m aiompi.blocking``: run an mpi4py program on aiompi, under any launcher or none."""

import sys

import aiompi
from aiompi.bootstrap.mpi4py_import import use_ours
from aiompi.launch.program import run_command_line

USAGE = "usage: python -m aiompi.blocking (script.py | -m module | -c command | -) [args...]"

if __name__ == "__main__":
    # Python has imported the package to find this module. It did not join, as the program may
    # first want to set `mpi4py.rc`. The program's own import will.
    if "COMM_WORLD" not in vars(sys.modules["aiompi.blocking"]):
        del sys.modules["aiompi.blocking"], vars(aiompi)["blocking"]
    use_ours()
    run_command_line(sys.argv[1:], USAGE)
