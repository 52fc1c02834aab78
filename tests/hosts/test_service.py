"""``examples/service.py`` under a real uvicorn, on loopback, while its processes come and go."""

import asyncio
import itertools
import json
import signal
import socket
import sys
from collections import Counter
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "service.py"
CLIENTS = 200
LIMIT = 120

# The example, with one more route for the test to look through.
OBSERVED = """
import gc, os
from starlette.responses import JSONResponse
from service import app

async def observe(request):
    gc.collect()
    figures = request.state.pool.stats()
    return JSONResponse(figures | {"objects": len(gc.get_objects()), "pid": os.getpid()})

app.add_route("/observe", observe)
"""


class Service:
    """The HTTP socket is the test's, so requests that come during a restart wait in it."""

    def __init__(self, launcher, http, address):
        self.launcher, self.http, self.address = launcher, http, address
        self.log = launcher.directory / "log"
        (launcher.directory / "observed.py").write_text(OBSERVED)
        self.numbers = itertools.count()
        self.outcomes = Counter()

    def start(self, *command, **options):
        env = {"AIOMPI_SECRET": "a test", "POOL_ADDRESS": self.address}
        env["PYTHONPATH"] = str(EXAMPLE.parent)
        with self.log.open("a") as log:
            return self.launcher.start_command(
                sys.executable, "-m", *command, env=env, stdout=log, stderr=log, **options
            )

    def gateway(self, *options):
        descriptor = self.http.fileno()
        flags = ["--fd", descriptor, "--log-level", "warning", *options]
        return self.start("uvicorn", "observed:app", *flags, pass_fds=[descriptor])

    def worker(self):
        flags = ["--functions", "service:generate", "--concurrency", 50]
        return self.start("aiompi.worker", self.address, *flags)

    async def get(self, path):
        """The status and the body. A reply that is cut short raises."""
        reader, writer = await asyncio.open_connection(*self.http.getsockname())
        try:
            writer.write(f"GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n".encode())
            head, body = await reader.readuntil(b"\r\n\r\n"), b""
            if b"chunked" not in head:
                body = await reader.read()
            while b"chunked" in head and (size := int(await reader.readuntil(b"\r\n"), 16)):
                body += (await reader.readexactly(size + 2))[:-2]
            return int(head.split()[1]), body.decode()
        finally:
            writer.close()

    async def request(self):
        words = [f"request{number}-{part}" for number in [next(self.numbers)] for part in "abc"]
        try:
            status, body = await self.get(f"/?prompt={'+'.join(words)}")
        except (asyncio.IncompleteReadError, ConnectionError):
            self.outcomes["cut"] += 1
        else:
            assert status == 503 or (status, body.split()) == (200, [w.upper() for w in words])
            self.outcomes[status] += 1

    async def observe(self, condition=bool):
        """The pool's figures, once they meet ``condition``."""
        while not condition(figures := json.loads((await self.get("/observe"))[1])):
            await asyncio.sleep(0.2)
        return figures

    async def answers(self, count):
        wanted = self.outcomes[200] + count
        while self.outcomes[200] < wanted:
            await asyncio.sleep(0.01)

    def errors(self):
        return self.outcomes.total() - self.outcomes[200]


@pytest.fixture
def service(launcher):
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as http:
        first = free_pair()
        yield Service(launcher, http, f"127.0.0.1:{first}-{first + 1}")


def free_pair():
    """The first of two free ports, below those that the kernel gives to clients."""
    for port in range(21000, 22000, 2):
        try:
            with socket.create_server(("127.0.0.1", port)):
                socket.create_server(("127.0.0.1", port + 1)).close()
        except OSError:
            continue
        return port
    raise OSError("no two ports are free")


def has(job, **wanted):
    """A condition: the pool has this worker, with these figures."""
    return lambda figures: any(
        each["pid"] == job.pid and each["completed"] >= wanted.get("completed", 0)
        for each in figures["workers"]
        if each["responsive"] == wanted.get("responsive", True)
    )


async def test_every_request_gets_its_own_answer_or_an_error(service):
    running = True

    async def client():
        while running:
            await service.request()

    async with asyncio.timeout(LIMIT):
        gateway = service.gateway()
        await service.observe()
        async with asyncio.TaskGroup() as clients:
            for _ in range(CLIENTS):
                clients.create_task(client())

            await service.observe(lambda figures: figures["pending"] == CLIENTS)
            killed, stopped = service.worker(), service.worker()
            for job in (killed, stopped):
                await service.observe(has(job, completed=50))
            assert service.errors() == 0

            killed.kill()
            drained = service.worker()
            await service.observe(has(drained, completed=50))
            assert service.errors() <= 50

            before = service.errors()
            stopped.send_signal(signal.SIGSTOP)
            await service.observe(has(stopped, responsive=False))
            await service.answers(500)
            stopped.send_signal(signal.SIGCONT)
            figures = await service.observe(has(stopped))
            await service.observe(has(stopped, completed=figures["workers"][0]["completed"] + 100))
            assert service.errors() - before <= 50

            gateway.kill()
            await asyncio.to_thread(gateway.wait)
            gateway = service.gateway()
            for job in (stopped, drained):
                await service.observe(has(job, completed=50))

            before = service.errors()
            drained.terminate()
            assert await asyncio.to_thread(drained.wait) == 0
            await service.answers(200)
            assert service.errors() == before
            running = False

        counts = []
        for _ in range(2):
            for _ in range(5):
                await asyncio.gather(*(service.request() for _ in range(CLIENTS)))
            counts.append((await service.observe(lambda f: not f["running"]))["objects"])
        assert service.errors() == before
        assert counts[1] - counts[0] < 5 * CLIENTS / 2  # so no request leaves an object behind

        for job in (gateway, stopped):
            job.terminate()
        assert await asyncio.to_thread(stopped.wait) == 0
        await asyncio.to_thread(gateway.wait)
    log = service.log.read_text()
    assert f"worker {killed.pid} on {socket.gethostname()} died" in log
    assert f"worker {stopped.pid} on {socket.gethostname()} does not answer" in log


async def test_one_worker_serves_every_process_of_uvicorn(service):
    async with asyncio.timeout(LIMIT):
        worker, gateway = service.worker(), service.gateway("--workers", 2)
        served = set()
        while len(served) < 2:
            await asyncio.gather(*(service.request() for _ in range(20)))
            for figures in await asyncio.gather(*(service.observe() for _ in range(4))):
                if has(worker, completed=1)(figures):
                    served.add(figures["pid"])
        assert service.errors() == 0
        gateway.terminate()
        await asyncio.to_thread(gateway.wait)
