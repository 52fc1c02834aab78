"""Ping-pongs that do not use MPI: pyzmq, and the machine's limits.

They run on aiompi's ranks, which use MPI only to exchange addresses and to synchronise the turns.
"""

import secrets
import socket
from abc import abstractmethod

import aiompi as MPI
from aiompi.bench.workloads.base import check_ramp
from aiompi.bench.workloads.point_to_point import PingPong


class Connected(PingPong):
    """A ping-pong over a connection of its own, which is made before the first turn."""

    connected = False

    @abstractmethod
    async def connect(self) -> None:
        """Collective."""

    async def take_turn(self, rounds: int) -> float:
        if not self.connected:
            await self.connect()
            self.connected = True
        return await super().take_turn(rounds)


class Zmq(Connected):
    """pyzmq's asyncio sockets, over ``ipc://``."""

    async def connect(self) -> None:
        import zmq.asyncio  # In the `bench` extra.

        self.socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        self.socket.linger = 0
        address = f"ipc://@aiompi-bench-{secrets.token_hex(8)}"
        if self.comm.rank == 0:
            self.socket.bind(address)
        address = await self.comm.bcast(address)
        if self.comm.rank == 1:
            self.socket.connect(address)

    async def run(self, rounds: int) -> None:
        send, receive, sendbuf, recvbuf = (
            self.socket.send,
            self.socket.recv_into,
            self.sendbuf,
            self.recvbuf,
        )
        if self.comm.rank == 0:
            for _ in range(rounds):
                await send(sendbuf, copy=False)
                await receive(recvbuf)
        else:
            for _ in range(rounds):
                await receive(recvbuf)
                await send(sendbuf, copy=False)


class BareSocket(Connected):
    """TCP on loopback, with no header and no event loop. The receiver spins."""

    async def connect(self) -> None:
        if self.comm.rank == 0:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                await self.comm.send(listener.getsockname(), 1)
                await self.comm.Barrier()
                self.socket, _ = listener.accept()
        else:
            self.socket = socket.create_connection(await self.comm.recv(source=0))
            await self.comm.Barrier()
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def run(self, rounds: int) -> None:
        send, sendbuf, recvbuf = self.socket.sendall, self.sendbuf.data, self.recvbuf.data.cast("B")
        if self.comm.rank == 0:
            for _ in range(rounds):
                send(sendbuf)
                self.fill(recvbuf)
        else:
            for _ in range(rounds):
                self.fill(recvbuf)
                send(sendbuf)

    def fill(self, room: memoryview) -> None:
        while room:
            try:
                count = self.socket.recv_into(room, 0, socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
            if not count:
                raise ConnectionError("the other rank closed its socket")
            room = room[count:]


class Memcpy(PingPong):
    """One copy between two buffers of rank 0, while the other rank sleeps."""

    operations_per_round = 1

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        super().__init__(comm, size if comm.rank == 0 else 0)

    async def run(self, rounds: int) -> None:
        sendbuf, recvbuf = self.sendbuf.data, self.recvbuf.data
        for _ in range(rounds if self.size else 0):
            recvbuf[:] = sendbuf

    async def check(self) -> None:
        check_ramp(self.recvbuf, self.size, first=1)
