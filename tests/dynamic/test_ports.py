"""Ports, names and Disconnect, within one job and between jobs that were started apart."""

import asyncio
import contextlib
import os
import socket
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

import aiompi as MPI
from aiompi.config import Settings
from aiompi.dynamic import disconnect, port_connection, ports
from aiompi.testing import simulate

from .test_spawn import info

pytestmark = pytest.mark.slow
PROGRAM = f"""
    import asyncio, fractions, pytest, numpy as np, aiompi as MPI
    sys.path.insert(0, {str(Path(__file__).parent)!r})
    import child
    comm = await MPI.join()
    if sys.argv[1] == "server":
        port = MPI.Open_port() if comm.rank == 0 else None
        if comm.rank == 0:
            await MPI.Publish_name("the service", port)
        join = lambda **options: comm.Accept(port, **options)
    else:
        port = await MPI.Lookup_name("the service", MPI.Info.Create({{"timeout": "25"}}))
        join = lambda **options: comm.Connect(port, **options)
    server = sys.argv[1] == "server"
"""


def run_both(launcher, body, ranks=(1, 1), flags=(), statuses=(0, 0)):
    """Run ``body`` in a server job and in a client job, and return both."""
    source = "import os, sys\n" + textwrap.dedent(PROGRAM) + textwrap.dedent(body)
    (launcher.directory / "both.py").write_text(source)
    env = {"AIOMPI_NAME_DIRECTORY": str(launcher.directory / "names")}
    jobs = [
        launcher.start("-n", size, *flags, "both.py", role, env=env)
        for size, role in zip(ranks, ("server", "client"), strict=True)
    ]
    for job in reversed(jobs):  # so the end of its input tells the server that the client is gone
        job.finish()
    assert tuple(job.returncode for job in jobs) == statuses, "".join(job.err for job in jobs)
    return jobs


def test_two_jobs_find_each_other_by_name_and_keep_their_secrets(launcher):
    body = """
        inter = await join()
        merged = await child.both_sides(inter, not server)
        assert (await merged.Split_type(MPI.COMM_TYPE_SHARED)).size == 3
        rank = comm._live().owner
        secrets = await merged.allgather(rank.connections.secret())
        assert len(set(secrets)) == 2
        for remote in rank.connections.other_jobs.credentials.values():
            assert not any(secret in remote.card + remote.key for secret in secrets)

        wary = await join(allow_pickle=not server)
        twin = await (await wary.Merge(not server)).Dup()
        third = fractions.Fraction(1, 3)
        assert await comm.bcast(third) == third
        if not server:
            await wary.send(third, 0)
            await twin.send(third, 0)
            await wary.send(np.arange(3), 0)
        elif comm.rank == 0:
            for each in (wary, twin):
                with pytest.raises(MPI.MPIError, match="allow_pickle"):
                    await each.recv()
            with pytest.raises(TypeError, match="allow_pickle"):
                await wary.send(third, 0)
            assert (await wary.recv()).tolist() == [0, 1, 2]
        await merged.Barrier()
    """
    assert [job.err for job in run_both(launcher, body, ranks=(2, 1))] == ["", ""]


@pytest.mark.parametrize("transport", ["shm", "tcp", "ofi"])
def test_200_rounds_of_connect_and_disconnect_leak_nothing(launcher, transport):
    body = """
        async def one_round(number):
            inter = await join()
            assert await inter.sendrecv(number, 0, source=0) == number
            await inter.Disconnect()
        await one_round(0)
        before = child.resources()
        for number in range(200):
            await one_round(number)
        print(before, child.resources(), sep="\\n")
    """
    for job in run_both(launcher, body, flags=("--transport", transport)):
        before, after = job.out.splitlines()
        assert (after, job.err) == (before, "")


def test_a_server_accepts_while_it_disconnects_from_the_same_job(launcher):
    body = """
        async def talk(inter):
            assert await inter.sendrecv(bytes(100_000), 0, source=0) == bytes(100_000)
            await inter.Disconnect()
        async with asyncio.TaskGroup() as tasks:
            for number in range(40):
                talking = tasks.create_task(talk(await join()))
                if not server and number % 3:
                    await talking
        assert child.open_vcs() == 0

        inter = await join()
        if server:
            late, hopeless = await inter.irecv(source=0, tag=1), await inter.irecv(tag=2)
            named = await inter.irecv(source=0, tag=2)
        else:
            sends = [await inter.isend(bytes(1 << 20), 0, tag) for tag in (1, 3)]
        await inter.Disconnect()
        if server:
            assert await late == bytes(1 << 20)
            for request in (hopeless, named):
                with pytest.raises(MPI.MPIError, match="was disconnected"):
                    await request
        else:
            assert MPI.Request.Testall(sends)
    """
    server, client = run_both(launcher, body)
    assert "never received 1 of its messages" in server.err
    assert client.err == ""


def test_a_server_goes_on_whenever_its_client_cancels(launcher):
    body = """
        async def talk(inter):
            try:
                note = await inter.sendrecv("server" if server else wish, 0, source=0)
                await inter.Disconnect()
                if note == "stop":
                    serving.cancel()
            except MPI.MPIError:
                assert server
            finally:
                inter.free()
        async def serve():
            while True:
                try:
                    talks.append(asyncio.create_task(talk(await join())))
                except MPI.MPIError as error:
                    assert error.error_class == MPI.ERR_PORT
        async def visit():
            await talk(await join())
        if server:
            talks, serving = [], asyncio.create_task(serve())
            await asyncio.wait([serving])
            assert serving.cancelled()
        else:
            wish, turns = "stay", 0
            while True:  # later and later, until a visit is over before it is cancelled
                visiting = asyncio.create_task(visit())
                for _ in range(turns):
                    await asyncio.sleep(0)
                if not visiting.cancel():
                    break
                await asyncio.wait([visiting])
                assert visiting.cancelled()
                await visit()
                turns += 1 + turns // 20
            wish = "stop"
            await visit()
            print(turns > 5)
    """
    assert run_both(launcher, body)[1].out == "True\n"


def test_a_client_that_dies_fails_only_its_communicator_and_its_names_go_with_it(launcher):
    body = """
        if not server:
            await MPI.Publish_name("the client", MPI.Open_port())
        inter = await join()
        if not server:
            await inter.recv()
            os.kill(os.getpid(), 9)
        its_port = await MPI.Lookup_name("the client")
        await inter.send(None, 0)
        with pytest.raises(MPI.ProcFailedError):
            await inter.recv()
        sys.stdin.read()
        with pytest.raises(MPI.MPIError, match="no running job has published 'the client'"):
            await MPI.Lookup_name("the client")
        with pytest.raises(MPI.MPIError, match="nothing listens there"):
            await comm.Connect(its_port)
        assert await comm.sendrecv(1, 0) == 1
    """
    run_both(launcher, body, statuses=(0, 137))


async def meet(comm, port):
    """Rank 0 accepts rank 1, and they exchange a message."""
    inter = await (MPI.COMM_SELF.Connect if comm.rank else MPI.COMM_SELF.Accept)(port)
    assert await inter.sendrecv(comm.rank, 0, source=0) == 1 - comm.rank
    await inter.Disconnect()


@pytest.fixture
async def port(comm):
    name = await comm.bcast(MPI.Open_port() if comm.rank == 0 else None)
    yield name
    if comm.rank == 0:
        MPI.Close_port(name)


@pytest.mark.ranks(2, transport="shm")
async def test_bad_callers_get_a_clear_error_and_do_not_disturb_an_accept(comm, port, monkeypatch):
    if comm.rank == 0:
        return await meet(comm, port)
    wrong = port[:-1] + "01"[port[-1] == "0"]
    for name, words in [
        (wrong, "the secret in the name is not that port's"),
        (port[:-1], "is no port name"),
        ("", "is no port name"),
        (None, "give a str"),
    ]:
        with pytest.raises(MPI.MPIError, match=words) as caught:
            await MPI.COMM_SELF.Connect(name)
        assert caught.value.error_class == MPI.ERR_PORT
        assert port[-32:-16] not in str(caught.value)
    with monkeypatch.context() as patch:
        patch.setattr(MPI, "__version__", "0.0.1")
        with pytest.raises(MPI.MPIError, match=r"this rank 0\.0\.1 .* the same aiompi"):
            await MPI.COMM_SELF.Connect(port)
    (host,), number, secret = ports.parse_port_name(port, "test")
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection((host, number), timeout=20))
            for _ in range(ports.MAX_UNAUTHENTICATED + 2)
        ]
        while idle[0].recv(1000):  # the oldest makes room
            pass
        idle[-1].sendall(os.urandom(1000))
        idle[-2].sendall(b"GET /")
        for bad_frame in (b"\0\0\0\1\xc1", b"\xff" * 4, b"\0\0\0\1\x90"):
            connection = await ports.connect_to_port([host], number, secret, Settings())
            connection.sock.send(bad_frame)
            await connection.receive()
            with pytest.raises(port_connection.PortConnectionError):
                await connection.receive()
            connection.close()
        return await meet(comm, f" {port}\r\n")


@pytest.mark.ranks(2, transport="shm")
async def test_a_port_outlasts_cancelled_calls(comm, port):
    call = MPI.COMM_SELF.Connect if comm.rank else MPI.COMM_SELF.Accept
    for turn in range(2):
        if comm.rank == turn:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(call(port), 0.05)
            with pytest.raises(MPI.MPIError, match=r"nobody \w+ within 0.05 s"):
                await call(port, info(timeout=0.05))
        await comm.Barrier()
    await meet(comm, port)


@pytest.mark.ranks(4, transport="shm")
@pytest.mark.parametrize("blocks_in", ["receive", "send"])
async def test_a_caller_that_blocks_its_loop_keeps_no_other_out(
    comm, port, fifo, monkeypatch, blocks_in
):
    """Ranks 1 and 2 call first, and their root blocks before it reads or sends the passes."""
    original = getattr(port_connection.PortConnection, blocks_in)

    def block_once(*arguments):
        monkeypatch.undo()
        os.write(fifo("blocked"), b"x")
        os.read(fifo("released"), 1)
        return original(*arguments)

    group = await comm.Split(comm.rank in (1, 2))
    await comm.Barrier()
    if comm.rank in (1, 2):
        if comm.rank == 1:
            monkeypatch.setattr(port_connection.PortConnection, blocks_in, block_once)
        inter = await group.Connect(port)
    else:
        if comm.rank == 0:
            first = await MPI.COMM_SELF.Accept(port, info(timeout=5))
        else:
            await asyncio.to_thread(os.read, fifo("blocked"), 1)
            try:
                first = await MPI.COMM_SELF.Connect(port, info(timeout=5))
            finally:
                os.write(fifo("released"), b"x")
        assert await first.sendrecv(comm.rank, 0, source=0) == 3 - comm.rank
        inter = await group.Accept(port)  # not the group whose offer the caller has seen
    assert await inter.allgather(comm.rank) == ([0, 3] if comm.rank in (1, 2) else [1, 2])


@pytest.fixture
def fifo(shared_tmp_path):
    """Opens a descriptor, by name, on which a rank can block until another one writes."""
    with contextlib.ExitStack() as stack:

        def open_fifo(name):
            with contextlib.suppress(FileExistsError):
                os.mkfifo(shared_tmp_path / name)
            descriptor = os.open(shared_tmp_path / name, os.O_RDWR)
            stack.callback(os.close, descriptor)
            return descriptor

        yield {name: open_fifo(name) for name in ("blocked", "released")}.get


@pytest.mark.ranks(2, transport="shm")
async def test_a_root_stops_waiting_when_another_rank_cancels(comm, port):
    if comm.rank == 0:
        with pytest.raises(MPI.MPIError, match="rank 1 cancelled"):
            await comm.Accept(port)
    else:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(comm.Accept(None), 0.1)
    await meet(comm, port)


@pytest.mark.ranks(2, transport="shm")
async def test_closing_a_port_fails_the_calls_that_wait(comm):
    alone = MPI.COMM_SELF
    for call in (alone.Accept, alone.Connect):
        port = MPI.Open_port()
        asyncio.get_running_loop().call_later(0.05, MPI.Close_port, port)
        with pytest.raises(MPI.MPIError, match=r"closed|no open port"):
            await call(port)
    for mistake in (lambda: MPI.Close_port(port), lambda: MPI.Open_port(info(ip_port="http"))):
        with pytest.raises(ValueError, match=r"no open port|0 to 65535"):
            mistake()
    with pytest.raises(ValueError, match="can't be disconnected"):
        MPI.COMM_WORLD.Disconnect()
    async with await asyncio.start_server(greet_as_another_service, "127.0.0.1") as server:
        taken = server.sockets[0].getsockname()[1]
        with pytest.raises(MPI.MPIError, match="can't listen"):
            MPI.Open_port(info(ip_port=taken))
        with pytest.raises(MPI.MPIError, match="not an aiompi port"):
            await alone.Connect(f"aiompi://127.0.0.1:{taken}/{'0' * 32}")


@pytest.mark.ranks(2, transport="shm")
async def test_a_port_with_a_given_secret_has_a_printable_name_that_outlasts_it(comm, monkeypatch):
    alone, secret, name, number = MPI.COMM_SELF, "known to both", None, 0
    monkeypatch.delenv("AIOMPI_SECRET", raising=False)
    for _ in range(2):
        if comm.rank == 0:
            opened = MPI.Open_port(info(secret=secret, ip_port=number))
            number = int(opened.removeprefix("aiompi://127.0.0.1:"))
            await comm.send(opened, 1)
            with pytest.raises(MPI.MPIError, match="a secret that Open_port was not given"):
                await alone.Accept(opened, info(secret="another"))
            inter = await alone.Accept(opened, info(secret=secret))
            MPI.Close_port(opened)
        else:
            opened = await comm.recv()
            name = name or opened
            with pytest.raises(MPI.MPIError, match="there is no secret"):
                await alone.Connect(name)
            with pytest.raises(MPI.MPIError, match="the secret is not that port's"):
                await alone.Connect(name, info(secret="another"))
            inter = await alone.Connect(name, info(secret=secret))
        assert await inter.allgather(comm.rank) == [1 - comm.rank]
        await inter.Disconnect()


def test_a_process_connects_to_its_own_port(launcher):
    source = """
        import asyncio, numpy as np, aiompi as MPI
        async def use(inter, high):
            large = await inter.sendrecv(np.full(1 << 17, high), 0)
            merged = await inter.Merge(high)
            return large[-1], merged.rank, await merged.allreduce(1)
        async def main(comm):
            port = await comm.bcast(MPI.Open_port() if comm.rank == 0 else None)
            for _ in range(2):
                ends = await asyncio.gather(
                    MPI.COMM_SELF.Connect(port), MPI.COMM_SELF.Accept(port)
                ) if comm.rank == 0 else []
                if ends:
                    assert await asyncio.gather(*map(use, ends, (0, 1))) == [(1, 0, 2), (0, 1, 2)]
                    await asyncio.gather(*(end.Disconnect() for end in ends))
            await comm.barrier()  # or one of the calls above could accept the next client
            await comm.Barrier()
            # The client is a member of the accepting group, and leaves with a send under way.
            client = asyncio.ensure_future(MPI.COMM_SELF.Connect(port)) if comm.rank else None
            server = await comm.Accept(port)
            if client:
                (await (await client).isend(bytes(1 << 20), 0)).Free()
            else:
                print(len(await server.recv(source=0)))
        MPI.run(main)
    """
    job = launcher.run("-n", 2, source=source)
    assert (job.returncode, job.out, job.err) == (0, "1048576\n", "")


async def close_under_a_receiver(inter, closes, how):
    """One side sends and closes. The other gets all of that, and then its waits end."""
    messages = [*range(100), bytes(1 << 17)]
    if closes:
        await inter.recv(tag=1)
        for message in messages:
            (await inter.isend(message, 0)).Free()
        return inter.Free() if how == "Free" else await inter.Disconnect()
    early = await inter.irecv(source=0, tag=7)
    await inter.send("waiting", 0, tag=1)
    assert [await inter.recv(tag=0) for _ in messages] == messages
    waits = [early.wait, inter.recv, inter.probe, lambda: inter.Recv(bytearray(1), 0)]
    for wait in waits + [inter.Barrier] * (how == "Free"):
        with pytest.raises(MPI.PeerLeftError, match="disconnected or freed"):
            await wait()
    return await inter.Disconnect()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["Free", "Disconnect"])
async def test_receives_end_when_the_other_side_closes(comm, port, how):
    inter = await (MPI.COMM_SELF.Connect if comm.rank else MPI.COMM_SELF.Accept)(port)
    await close_under_a_receiver(inter, comm.rank == 0, how)
    assert not inter
    await comm.Barrier()


@pytest.mark.ranks(2, transport="shm")
async def test_a_long_send_ends_though_its_receiver_waits_in_disconnect(comm, port, monkeypatch):
    monkeypatch.setattr(disconnect, "STALL_TIME", 0.01)
    inter = await (MPI.COMM_SELF.Connect if comm.rank else MPI.COMM_SELF.Accept)(port)
    if comm.rank == 0:
        for _ in range(2):
            await inter.send(bytes(1 << 20), 0)
    await inter.Disconnect()
    assert not inter
    await comm.Barrier()


@pytest.mark.ranks(2, transport="shm")
async def test_receives_work_again_after_the_other_side_cancels_its_disconnect(comm, port):
    inter = await (MPI.COMM_SELF.Connect if comm.rank else MPI.COMM_SELF.Accept)(port)
    if comm.rank == 0:
        disconnecting = asyncio.ensure_future(inter.Disconnect())
        await comm.recv()
        disconnecting.cancel()
        await asyncio.wait([disconnecting])
        await comm.send("cancelled", 1)
        await inter.send(await comm.recv(), 0)
    else:
        with pytest.raises(MPI.PeerLeftError):
            await inter.recv()
        await comm.sendrecv("ended", 0)
        request = await inter.irecv()
        await comm.send("again", 0)
        assert await request.wait() == "again"


def test_receives_end_when_another_job_closes_though_the_two_were_not_connected(launcher):
    body = """
        for how in "Free", "Disconnect":
            inter = await join()
            if server:
                inter.Free() if how == "Free" else await inter.Disconnect()
            else:
                for source in 1, 0, MPI.ANY_SOURCE:
                    with pytest.raises(MPI.PeerLeftError, match="disconnected or freed"):
                        await inter.recv(source=source)
                await inter.Disconnect()
    """
    run_both(launcher, body, ranks=(2, 2))


def greet_as_another_service(reader, writer):
    writer.write(b"220 ready for mail\r\n")
    writer.close()


def test_a_name_has_one_publisher_who_alone_can_withdraw_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    name = "../a name/with anything in it"

    async def main(comm):
        port, other = MPI.Open_port(), MPI.Open_port()
        waiting = asyncio.create_task(MPI.Lookup_name(name, info(timeout=20)))
        with pytest.raises(MPI.MPIError) as caught:
            await asyncio.create_task(MPI.Lookup_name(name))
        assert caught.value.error_class == MPI.ERR_NAME
        await MPI.Publish_name(name, port)
        assert await waiting == port
        for call in (MPI.Publish_name, MPI.Unpublish_name):
            with pytest.raises(MPI.MPIError) as caught:
                await call(name, other)
            assert caught.value.error_class == MPI.ERR_SERVICE
        await MPI.Unpublish_name(name, port)
        await MPI.Publish_name(name, other)
        assert await MPI.Lookup_name(name) == other

    descriptors = len(os.listdir("/proc/self/fd"))
    MPI.run(main)
    (directory,) = tmp_path.iterdir()
    assert [path.name for path in directory.iterdir()] == ["lock"]
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2  # uvloop keeps a pipe
    directory.chmod(0o777)
    with pytest.raises(MPI.MPIError, match="other users have access"):
        MPI.run(lambda comm: MPI.Lookup_name(name))


async def test_a_simulation_can_disconnect_but_has_no_other_job():
    async def main(comm):
        twin = await comm.Dup()
        await twin.Disconnect()
        with pytest.raises(MPI.MPIError, match="only one job"):
            await comm.Spawn(sys.executable)
        return bool(twin)

    assert await simulate(main, ranks=3) == [False] * 3


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("sent", "text"), [(b"", "closed the socket"), (b"x" * 50, "the socket has other data")]
)
async def test_join_fails_if_the_other_end_does_not_join(comm, sent, text):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(sent)
        theirs.shutdown(socket.SHUT_WR)
        with pytest.raises(MPI.MPIError, match=text):
            await MPI.Comm.Join(ours.fileno())
        assert os.get_blocking(ours.fileno())
    with open(os.devnull) as file, pytest.raises(ValueError, match="connected stream socket"):
        await MPI.Comm.Join(file.fileno())
