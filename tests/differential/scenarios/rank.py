"""One rank of either library. Its arguments are a scenario, a seed and a directory for notes."""

import sys
from importlib import import_module
from pathlib import Path

from game import Game

import aiompi as MPI

scenario, seed, directory = sys.argv[1:]
comm = MPI.COMM_WORLD
with Path(directory, f"{comm.rank}.txt").open("w", buffering=1) as transcript:
    game = Game(int(seed), comm.rank, transcript)
    await import_module(scenario).play(comm, game)  # noqa: F704
