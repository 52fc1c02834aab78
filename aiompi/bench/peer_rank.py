"""The program of mpi4py's ranks: ``peer_rank.py SOCKET``. `rank` is the same for aiompi.

It is copied beside the blocking form of `workloads`, and runs in the peer's own environment.
"""

# mypy: disable-error-code="import-not-found, misc"

import asyncio
import socket
import sys
from typing import Any

from mpi4py import MPI
from mpi4py.util import pkl5
from workloads.base import WorkloadServer, serve
from workloads.point_to_point import PingPong


async def polled(request: Any) -> None:
    while not request.Test():
        await asyncio.sleep(0)


class PolledPingPong(PingPong):
    """mpi4py as asyncio programs use it: each request is polled by ``Test`` and ``sleep(0)``."""

    loop = asyncio.new_event_loop()

    def run(self, rounds: int) -> None:
        self.loop.run_until_complete(self.run_on_loop(rounds))

    async def run_on_loop(self, rounds: int) -> None:
        comm, sendbuf, recvbuf = self.comm, self.sendbuf, self.recvbuf
        if comm.rank == 0:
            for _ in range(rounds):
                await polled(comm.Isend(sendbuf, 1))
                await polled(comm.Irecv(recvbuf, 1))
        else:
            for _ in range(rounds):
                await polled(comm.Irecv(recvbuf, 0))
                await polled(comm.Isend(sendbuf, 0))


def main(socket_path: str) -> None:
    server = WorkloadServer(MPI.COMM_WORLD, pkl5_comm=pkl5.Intracomm(MPI.COMM_WORLD))
    with socket.socket(socket.AF_UNIX) as driver:
        driver.connect(socket_path)
        serve(driver.makefile("rb").readline, driver.sendall, server.handle)


if __name__ == "__main__":
    main(sys.argv[1])
