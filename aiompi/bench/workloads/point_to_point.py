"""Workloads between ranks 0 and 1."""

from typing import Any

import aiompi as MPI

from .base import ITEM_SIZE, Workload, blank, check_equal, check_ramp, erase, ramp


class PingPong(Workload):
    """``Send`` and ``Recv`` of an array, there and back."""

    operations_per_round = 2

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        super().__init__(comm, size)
        self.sendbuf = ramp(size, first=comm.rank + 1)
        self.recvbuf = blank(size)
        self.specs: tuple[Any, Any] = self.sendbuf, self.recvbuf
        """What ``Send`` and ``Recv`` are given."""

    async def run(self, rounds: int) -> None:
        comm, (sendbuf, recvbuf) = self.comm, self.specs
        if comm.rank == 0:
            for _ in range(rounds):
                await comm.Send(sendbuf, 1)
                await comm.Recv(recvbuf, 1)
        else:
            for _ in range(rounds):
                await comm.Recv(recvbuf, 0)
                await comm.Send(sendbuf, 0)

    def forget(self) -> None:
        erase(self.recvbuf)

    async def check(self) -> None:
        other = 1 - self.comm.rank
        check_ramp(self.recvbuf, self.size, first=other + 1)


class Column(PingPong):
    """A ping-pong of one column, of `size` bytes, of a square matrix, as a vector datatype."""

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        super().__init__(comm, size)
        rows = size // ITEM_SIZE
        column = MPI.DOUBLE.Create_vector(rows, 1, rows).Commit()
        self.sendbuf, self.recvbuf = (blank(size * rows).reshape(rows, rows) for _ in range(2))
        self.sendbuf[:, 0] = ramp(size, first=comm.rank + 1)
        self.specs = [self.sendbuf, 1, column], [self.recvbuf, 1, column]

    def forget(self) -> None:
        self.recvbuf[:, 0] = float("nan")

    async def check(self) -> None:
        other = 1 - self.comm.rank
        check_ramp(self.recvbuf[:, 0], self.size, first=other + 1)


class Burst(Workload):
    """64 ``Isend`` calls against 64 ``Irecv`` calls, ``Waitall``, and an empty acknowledgement."""

    operations_per_round = 64

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        super().__init__(comm, size)
        total = size * self.operations_per_round
        self.data = ramp(total, first=1) if comm.rank == 0 else blank(total)
        self.messages = list(self.data.reshape(-1, size // ITEM_SIZE))

    async def run(self, rounds: int) -> None:
        comm, messages, nothing = self.comm, self.messages, blank(0)
        if comm.rank == 0:
            for _ in range(rounds):
                await MPI.Request.Waitall([await comm.Isend(message, 1) for message in messages])
                await comm.Recv(nothing, 1)
        else:
            for _ in range(rounds):
                await MPI.Request.Waitall([await comm.Irecv(message, 0) for message in messages])
                await comm.Send(nothing, 0)

    def forget(self) -> None:
        if self.comm.rank == 1:
            erase(self.data)

    async def check(self) -> None:
        check_ramp(self.data, self.size * self.operations_per_round, first=1)


def small_dict(rank: int) -> dict[str, Any]:
    return {"from": rank, "step": 1234, "name": "halo", "residual": 0.125, "done": False}


class DictPingPong(Workload):
    """``send`` and ``recv`` of a small dict, which also holds an array unless `size` is 0."""

    operations_per_round = 2

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        super().__init__(comm, size)
        self.message = small_dict(comm.rank)
        if size:
            self.message["array"] = ramp(size, first=comm.rank + 1)
        self.received: dict[str, Any] = {}

    async def run(self, rounds: int) -> None:
        comm, message = self.comm, self.message
        if comm.rank == 0:
            for _ in range(rounds):
                await comm.send(message, 1)
                self.received = await comm.recv(source=1)
        else:
            for _ in range(rounds):
                self.received = await comm.recv(source=0)
                await comm.send(message, 0)

    def forget(self) -> None:
        self.received = {}

    async def check(self) -> None:
        other = 1 - self.comm.rank
        fields = dict(self.received)
        array = fields.pop("array", blank(0))
        check_equal(fields, small_dict(other))
        check_ramp(array, self.size, first=other + 1)
