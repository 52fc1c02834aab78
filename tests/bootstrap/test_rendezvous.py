"""Jobs whose ranks have only environment variables."""

import select
import signal
import socket
import sys
from unittest import mock

import pytest

from aiompi.bootstrap.environment import JobEnvironment
from aiompi.bootstrap.rendezvous import EnvironmentBootstrap, RendezvousAddress, RendezvousClient
from aiompi.config import Settings
from aiompi.errors import MPIError
from aiompi.launch.rendezvous_server import RendezvousListener, RendezvousServer

SECRET = "sixteen characters or more"


@pytest.fixture
def port():
    """A port that nobody else is given: bound, but not listening."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def start(launcher, port):
    def start(rank, size, **more):
        place = {"RANK": rank, "SIZE": size, "RENDEZVOUS": f"localhost:{port}", "SECRET": SECRET}
        env = {f"AIOMPI_{name}": str(value) for name, value in (place | more).items()}
        return launcher.start_command(sys.executable, "-u", "program.py", env=env)

    return start


async def test_strangers_and_mistaken_ranks_are_refused_and_the_job_runs(
    launcher, start, port, monkeypatch
):
    launcher.write("""
        import aiompi, subprocess
        async def main(comm):
            return await comm.allreduce(comm.rank + 1)
        child = "import aiompi, os; print(aiompi.COMM_WORLD.size, os.getenv('AIOMPI_SECRET'))"
        print(rank, aiompi.run(main), aiompi.run(main))
        if rank == 0:
            subprocess.run([sys.executable, "-c", child])
    """)
    first = start(0, 2)

    async def refusal(rank=1, size=2, secret=SECRET):
        caller = RendezvousClient(
            RendezvousAddress("127.0.0.1", port, secret), rank, size, Settings(join_timeout=30)
        )
        with pytest.raises(MPIError, match=f"can't join the job at 127.0.0.1:{port}") as raised:
            await caller.open("pmi")
        return str(raised.value)

    assert "its AIOMPI_SECRET is not that of rank 0" in await refusal(secret="another")
    assert "it counts 3 ranks, and rank 0 counts 2" in await refusal(size=3)
    with monkeypatch.context() as patch:
        patch.setattr("aiompi.__version__", "0.0.1")
        assert "this rank has 0.0.1; install the same" in await refusal()
    junk = [b"", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 5000, b'{"proof": "\\u00e9"}\n', b"[" * 1000]
    strangers = [socket.create_connection(("127.0.0.1", port)) for _ in junk]
    for stranger, data in zip(strangers, junk, strict=True):
        stranger.sendall(data)
    second = start(1, 2)
    assert (first.finish().returncode, first.out, first.err) == (0, "0 3 3\n1 None\n", "")
    assert (second.finish().returncode, second.out) == (0, "1 3 3\n")
    for stranger in strangers:
        stranger.close()


def test_the_job_outlives_rank_0_and_abort_ends_it(launcher, start):
    launcher.write("""
        import aiompi
        async def main(comm):
            if rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                await comm.recv(source=0)
            except aiompi.ProcFailedError:
                print("mourned")
            if rank == 1:
                await comm.recv(source=2)
                comm.Abort(9)
            await comm.send(None, dest=1)
            await comm.recv(source=2)
        aiompi.run(main)
    """)
    jobs = [start(rank, 3) for rank in (2, 1, 0)]
    ends = [(job.finish().returncode, job.out) for job in jobs]
    assert ends == [(9, "mourned\n"), (9, "mourned\n"), (-9, "")]
    assert jobs[0].err == "aiompi: rank 1 called Abort(9)\n"


@pytest.mark.slow
def test_ranks_that_are_killed_while_the_job_forms_can_start_again(launcher, start):
    launcher.write("""
        import aiompi, logging
        logging.basicConfig(stream=sys.stdout, level=logging.INFO)
        print("sum", aiompi.run(lambda comm: comm.allreduce(comm.rank)))
    """)
    first, second = start(0, 3), start(1, 3)
    second.read_until("INFO:aiompi:rank 1 waits for rank 2 to join the job")
    second.kill()
    first.read_until("rank 0 waits for ranks 1-2 to join")
    third = start(2, 3)
    third.read_until("rank 2 waits for rank 1 to join")
    first.kill()
    third.read_until("WARNING:aiompi:rank 0 ended before the job had formed")
    for job in [start(0, 3), start(1, 3), third]:
        assert (job.finish().returncode, job.out.splitlines()[-1]) == (0, "sum 3")


def test_sigterm_ends_the_wait_of_a_program_that_handles_it(launcher, start):
    launcher.write("""
        import aiompi, asyncio, logging
        logging.basicConfig(stream=sys.stdout, level=logging.INFO)
        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        aiompi.run(print) if rank else asyncio.run(aiompi.join())
    """)
    handling, running = start(0, 3), start(1, 3)
    for job in running, handling:
        job.read_until("waits for")
        job.send_signal(signal.SIGTERM)
    assert (running.finish().returncode, running.err) == (143, "")
    assert "handled" in handling.finish().out
    assert "it got SIGTERM while it waited for the other ranks" in handling.err


@pytest.mark.slow
async def test_a_rank_that_never_comes_and_a_server_that_never_does_are_named(
    launcher, start, port
):
    launcher.write("import aiompi; aiompi.run(print)")
    caller = RendezvousClient(
        RendezvousAddress("127.0.0.1", port, SECRET), 1, 2, Settings(join_timeout=0.3)
    )
    with pytest.raises(MPIError, match=rf"tried 127.0.0.1:{port} \(.*\). Is rank 0 running"):
        await caller.open("pmi")
    job = start(0, 2, JOIN_TIMEOUT=3).finish()
    assert job.returncode == 1
    assert "rank 1 did not reach the rendezvous in time" in job.err


@pytest.mark.parametrize(
    ("address", "secret", "message"),
    [
        *[(bad, SECRET, "host and a port") for bad in ("a", "a:0", "a:70000", "tcp://a:1", "::1")],
        ("a:1", "hunter2", "^AIOMPI_SECRET is too short: expected 16"),
    ],
)
def test_a_bad_variable_says_what_would_do(monkeypatch, address, secret, message):
    monkeypatch.setenv("AIOMPI_RENDEZVOUS", address)
    monkeypatch.setenv("AIOMPI_SECRET", secret)
    with pytest.raises(ValueError, match=message):
        EnvironmentBootstrap(JobEnvironment("plain", 1, 2))


async def test_an_address_from_before_a_restart_is_read_again(launcher, start, port, monkeypatch):
    monkeypatch.setattr("aiompi.bootstrap.rendezvous.GREETING_TIME", 0.2)
    launcher.write("import aiompi; aiompi.run(print)")
    start(0, 2)
    fresh, settings = RendezvousAddress("127.0.0.1", port, SECRET), Settings(join_timeout=30)
    with (
        await RendezvousClient(fresh, 1, 2, settings).open("control"),
        socket.create_server(("127.0.0.1", 0)) as silent,
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        stale = [fresh._replace(port=sock.getsockname()[1]) for sock in (closed, silent)]
        stale.append(fresh._replace(secret="that of the last start"))

        async def reread():
            return stale.pop() if stale else fresh

        caller = RendezvousClient(stale.pop(), 1, 2, settings, reread)
        (await caller.open("pmi")).close()
    assert (caller.server, stale) == (fresh, [])


def test_a_wait_for_any_of_the_ranks_that_have_all_left_is_logged(launcher, start):
    launcher.write("""
        import aiompi, aiompi.diagnostics
        aiompi.diagnostics.DEADLOCK_CHECK_INTERVAL = 0.02
        async def main(comm):
            rank or await comm.recv()
        aiompi.run(main)
    """)
    job, *_ = [start(rank, 4) for rank in range(4)]
    assert "deadlock: rank 0 " in job.read_until("source=ANY_SOURCE", fd=job.stderr.fileno())


def test_a_rank_that_connects_before_the_server_runs_is_probed_too():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), 5),
    ):
        reactor = mock.Mock()
        server = RendezvousServer(reactor, 2)
        accepting = RendezvousListener(reactor, listener, "a secret", "off", 7, server)
        assert select.select([listener], [], [], 5)[0]
        accepting._accept()
        with next(iter(accepting._pending)).sock as sock:
            assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 7000
