"""Client-server connections, which the pool and Dask use, between two hosts."""

import sys

import pytest

from ..transports import fabrics

PROGRAM = """
    import asyncio, aiompi as MPI
    from aiompi.runtime.client_server import connect, listen
    async def main(role):
        if role == "server":
            listener = await listen(":7000", b"secret")
            print("listening", flush=True)
            connection = await listener.accept()
        else:
            connection = await connect("a:7000", b"secret")
        assert await connection.comm.sendrecv(bytes(1 << 22), 0) == bytes(1 << 22)
        print("met", connection.host, connection.transport, flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        try:
            if role == "server":  # with data unacknowledged, a kernel sends no keep-alive probes
                await connection.comm.send("lost", 0)
            await connection.comm.recv()
        except MPI.ProcFailedError:
            print("failed")
        await connection.close()
    asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.parametrize("transport", ["tcp", pytest.param("ofi", marks=fabrics.needs_libfabric)])
def test_two_hosts_meet_by_one_address_and_notice_a_cut(network, launcher, transport):
    env = {"AIOMPI_HOST_TIMEOUT": "2"}
    if transport == "ofi":
        env |= fabrics.environment(interface="eth0")

    def start(host, role):
        program = launcher.write(PROGRAM) if role == "server" else "program.py"
        return launcher.start_command(*network.on(host), sys.executable, program, role, env=env)

    server = start("a", "server")
    server.read_until("listening\n")
    client = start("b", "client")
    assert server.read_until("\n") == f"met b {transport}\n"
    assert client.read_until("\n") == f"met a {transport}\n"
    network.cut("eth0")
    for job in server, client:
        assert (job.finish(b"\n").returncode, job.out, job.err) == (0, "failed\n", "")
