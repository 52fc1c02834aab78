"""The program of aiompi's ranks: ``rank TRANSPORT SOCKET``. `peer_rank` is its counterpart."""

import asyncio
import sys
from pkgutil import resolve_name

import aiompi as MPI
from aiompi.bench.workloads.base import Command, WorkloadServer, serve


async def main(comm: MPI.Intracomm, transport: str, socket_path: str) -> None:
    chosen = comm.transport((comm.rank + 1) % comm.size)
    if comm.size > 1 and chosen != transport:
        raise RuntimeError(f"this row is about {transport}, but the ranks would use {chosen}")
    server = WorkloadServer(comm, pkl5_comm=comm)

    async def handle(command: Command) -> object:
        if "probe" in command:
            return await resolve_name(command["probe"])(comm, **command["arguments"])
        reply = await server.handle(command)
        # A rank spins briefly after its last call. If the next runner took its core meanwhile, it
        # would take the machine for busy, and sleep instead of spinning in its own next turn.
        await asyncio.sleep(0.001)
        return reply

    reader, writer = await asyncio.open_unix_connection(socket_path)
    await serve(reader.readline, writer.write, handle)
    writer.close()


if __name__ == "__main__":
    MPI.run(main, *sys.argv[1:])
