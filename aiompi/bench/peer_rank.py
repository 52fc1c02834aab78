"""The program of a peer's ranks: ``peer_rank.py SOCKET``. `rank` is its counterpart.

It is copied beside the blocking form of `workloads`, and runs in the peer's own environment.
"""

# mypy: disable-error-code="import-not-found"

import socket
import sys


def main(socket_path: str) -> None:
    from mpi4py import MPI
    from mpi4py.util import pkl5
    from workloads.player import Player
    from workloads.serve import serve

    player = Player(MPI.COMM_WORLD, pkl5_comm=pkl5.Intracomm(MPI.COMM_WORLD))
    with socket.socket(socket.AF_UNIX) as driver:
        driver.connect(socket_path)
        serve(driver.makefile("rb").readline, driver.sendall, player.obey)


if __name__ == "__main__":
    main(sys.argv[1])
