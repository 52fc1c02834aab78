"""`listen` and `connect`: connections between processes that are in no common job."""

import asyncio
import contextlib
import fractions
import gc
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import uvloop

import aiompi as MPI
from aiompi.dynamic import ports
from aiompi.runtime import endpoint
from aiompi.runtime.client_server import Rejected, connect, find_secret, listen, parse_addresses

SECRET = b"a secret for the tests"


@pytest.fixture(params=["shm", "tcp"])
def transport(request, monkeypatch):
    if request.param == "shm":
        pytest.importorskip("aiompi.leaf.shared")
    else:
        monkeypatch.setenv("AIOMPI_TRANSPORTS", request.param)
    return request.param


@pytest.fixture
async def listener():
    before = descriptors()
    with contextlib.closing(await listen("127.0.0.1:0", SECRET)) as opened:
        yield opened
    async with asyncio.timeout(20):
        while descriptors() > before:  # asyncio closes a socket in a later turn
            await asyncio.sleep(0)


def descriptors():
    """How many are open, other than pipes, of which uvloop keeps one for ever."""
    return sum(path.exists() and not path.is_fifo() for path in Path("/proc/self/fd").iterdir())


@contextlib.asynccontextmanager
async def pair(listener, **options):
    async with asyncio.timeout(60):
        client = await connect(listener.address, SECRET, **options)
        server = await listener.accept()
        try:
            yield client, server
        finally:
            client.abort()
            server.abort()


async def test_two_ends_talk_without_a_job(transport, listener):
    async with pair(listener) as (client, server):
        assert (client.transport, server.transport) == (transport, transport)
        assert (client.pid, client.host) == (os.getpid(), socket.gethostname())
        assert client.peer_address == server.local_address == listener.address
        large = np.arange(1 << 19)
        for one, other in (client, server), (server, client):
            _, got = await asyncio.gather(one.comm.send([large, "x"], 0), other.comm.recv())
            assert np.array_equal(got[0], large)
        sums = await asyncio.gather(client.comm.allreduce(1), server.comm.allreduce(2))
        assert sums == [2, 1]


@pytest.mark.parametrize("source", [0, MPI.ANY_SOURCE])
async def test_close_delivers_what_was_sent_and_then_ends_the_receives(transport, listener, source):
    async with pair(listener) as (client, server), pair(listener) as (other, its_server):
        messages = [b"small", bytes(1 << 20)]
        for message in messages:
            await client.comm.isend(message, 0)
        pending = asyncio.ensure_future(client.comm.recv())
        closing = asyncio.ensure_future(client.close())
        assert [await server.comm.recv(source=source) for _ in messages] == messages
        with pytest.raises(MPI.PeerLeftError):
            await server.comm.recv(source=source)
        await closing
        for call in pending, client.comm.recv(), client.comm.send(1, 0):
            with pytest.raises(MPI.MPIError, match=r"did not complete|has left"):
                await call
        assert (client.closed, server.closed, server.peer_gone) == (True, False, True)
        await server.close()
        await other.comm.send("unharmed", 0)
        assert await its_server.comm.recv() == "unharmed"


async def test_abort_is_a_death_for_the_other_side(transport, listener):
    async with pair(listener) as (client, server):
        sending = await server.comm.isend(bytes(1 << 20), 0)
        client.abort()
        for call in server.comm.recv(), sending.wait():
            with pytest.raises(MPI.ProcFailedError):
                await call


async def test_either_side_can_refuse_pickle(listener):
    async with pair(listener, allow_pickle=False) as ends, pair(listener) as (client, server):
        for end in ends:
            assert not end.allow_pickle
            with pytest.raises(TypeError, match="allow_pickle"):
                await end.comm.send(fractions.Fraction(1, 3), 0)
        await client.comm.send(fractions.Fraction(1, 3), 0)
        assert await server.comm.recv() * 3 == 1


async def test_more_clients_at_once_than_handshakes_are_kept(listener, monkeypatch):
    monkeypatch.setattr(ports, "MAX_UNAUTHENTICATED", 4)
    monkeypatch.setattr(ports, "HANDSHAKE_TIME", 60)
    async with asyncio.timeout(50):
        clients = await asyncio.gather(*(connect(listener.address, SECRET) for _ in range(20)))
        servers = [await listener.accept() for _ in clients]
        for number, client in enumerate(clients):
            await client.comm.send(number, 0)
        assert sorted([await server.comm.recv() for server in servers]) == list(range(20))
        await asyncio.gather(*(each.close() for each in clients + servers))


async def test_connections_leave_nothing_behind(transport, listener):
    async with pair(listener):  # it keeps the endpoint open
        for _ in range(10):
            async with pair(listener) as (client, server):
                await client.comm.send(1, 0)
        del client, server
        await asyncio.sleep(0)  # the loop still has the last handshake's callbacks
        gc.collect()
        ranks = [each for each in gc.get_objects() if isinstance(each, endpoint.ConnectionRank)]
        assert sum(rank.endpoint.loop is asyncio.get_running_loop() for rank in ranks) == 2


async def test_a_transport_that_fails_gives_way_to_tcp(listener, monkeypatch):
    shm = pytest.importorskip("aiompi.transports.shm.transport", exc_type=ImportError)

    def no_memory(name):
        raise OSError("no shared memory")

    monkeypatch.setattr(shm.syscalls, "memfd_create", no_memory)
    monkeypatch.setattr("aiompi.transports.connection_manager.RETRY_DELAYS", ())
    async with pair(listener) as (client, server):
        assert client.transport == server.transport == "tcp"


async def test_a_cancelled_connect_leaves_nothing_open(transport, listener, caplog):
    for turns in range(1, 1000):
        attempt = asyncio.ensure_future(connect(listener.address, SECRET))
        for _ in range(turns):
            await asyncio.sleep(0)
        if not attempt.cancel():
            attempt.result().abort()
            break
        await asyncio.wait([attempt])
    assert turns > 10
    assert not caplog.records


async def test_refusals_say_why(listener):
    with pytest.raises(Rejected, match="the secret is not that port's"):
        await connect(listener.address, b"another")
    with pytest.raises(MPI.MPIError, match="can't listen"):
        await listen(listener.address, SECRET)
    accepting = asyncio.ensure_future(listener.accept())
    await asyncio.sleep(0)
    listener.close()
    with pytest.raises(MPI.MPIError, match="is closed"):
        await accepting
    with pytest.raises(MPI.MPIError, match="nothing listens there") as caught:
        await connect(listener.address, SECRET)
    assert not isinstance(caught.value, Rejected)


async def test_a_range_takes_its_first_free_port(listener):
    taken = int(listener.address.rpartition(":")[2])
    with contextlib.closing(await listen(f"127.0.0.1:{taken}-{taken + 50}", SECRET)) as second:
        assert taken < int(second.address.rpartition(":")[2]) <= taken + 50


def test_addresses_and_secrets_are_checked(monkeypatch):
    assert parse_addresses(["a:7-8", "[::1]:7", "a:7"]) == ["a:7", "a:8", "[::1]:7"]
    for bad in "a", "a:", "a:9-7", "a:0-3", "a:65536", "a:1/x", []:
        with pytest.raises(ValueError, match="host:port"):
            parse_addresses(bad)
    monkeypatch.delenv("AIOMPI_SECRET", raising=False)
    for missing in None, "":
        with pytest.raises(ValueError, match="AIOMPI_SECRET"):
            find_secret(missing, "listen")
    monkeypatch.setenv("AIOMPI_SECRET", "set")
    assert (find_secret(None, "listen"), find_secret("given", "listen")) == (b"set", b"given")


async def test_each_thread_has_its_own_loop(transport, listener):
    async def call(number):
        connection = await connect(listener.address, SECRET)
        try:
            return await connection.comm.sendrecv(number, 0)
        finally:
            await connection.close()

    async def double():
        connection = await listener.accept()
        await connection.comm.send(2 * await connection.comm.recv(), 0)
        await connection.close()

    async with asyncio.timeout(60):
        calls = [asyncio.to_thread(run, call(21)) for run in (asyncio.run, uvloop.run)]
        assert await asyncio.gather(*calls, double(), double()) == [42, 42, None, None]


FORKING_CLIENT = """
import asyncio, os, sys
from aiompi.runtime.client_server import connect

async def main(text):
    connection = await connect(sys.argv[1], sys.argv[2].encode())
    await connection.comm.send(text, 0)
    if text == "parent" and os.fork() == 0:
        asyncio.run(main("child"))
    if text == "child":
        await connection.comm.recv()
        os._exit(0)
    await asyncio.Event().wait()

asyncio.run(main("parent"))
"""


async def test_a_death_is_seen_though_a_forked_child_lives(listener):
    command = [sys.executable, "-c", FORKING_CLIENT, listener.address, SECRET]
    with subprocess.Popen(command) as process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        async with asyncio.timeout(60):
            parent, child = await listener.accept(), await listener.accept()
            stack.callback(parent.abort)
            stack.callback(child.abort)
            assert [await parent.comm.recv(), await child.comm.recv()] == ["parent", "child"]
            process.kill()
            with pytest.raises(MPI.ProcFailedError):
                await parent.comm.recv()
            await child.comm.send("exit", 0)
            with pytest.raises(MPI.ProcFailedError):
                await child.comm.recv()


def test_one_rank_of_a_launched_job_connects_with_the_secret_of_its_environment(launcher):
    source = """
        import asyncio, aiompi as MPI
        from aiompi.runtime.client_server import connect, find_secret, listen
        async def meet():
            listener = await listen("127.0.0.1:0", find_secret(None, "listen"))
            client, server = await connect(listener.address, b"given"), await listener.accept()
            await client.comm.send("met", 0)
            print(await server.comm.recv(), os.environ["AIOMPI_SECRET"])
        async def main(comm):
            if rank == 0:
                await meet()
            await comm.Barrier()
        if rank == 0:
            asyncio.run(meet())  # before any rank has joined
        MPI.run(main)
    """
    job = launcher.run("-n", 2, source=source, env={"AIOMPI_SECRET": "given"})
    assert (job.returncode, job.out, job.err) == (0, "met given\n" * 2, "")
