"""``examples/service.py`` under a real uvicorn, on loopback."""

import json
import os
import signal
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from select import select

EXAMPLE = Path(__file__).parents[2] / "examples" / "service.py"
LIMIT = 60


class Service:
    def __init__(self, launcher, *options):
        self.job = launcher.start("-n", 3, "--signal-to", "root", *options, EXAMPLE, 0)
        self.port = int(self.job.read_until("\n").split()[-1])

    def begin(self, path, method="GET"):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=LIMIT)
        connection.request(method, path)
        return connection

    def get(self, path):
        return answer(self.begin(path))

    def count(self, name):
        return self.get("/health")[1]["traffic"].get(name, 0)


def answer(connection):
    with closing(connection):
        response = connection.getresponse()
        body = response.read().decode()
    return response.status, json.loads(body) if body.startswith("{") else body


def test_requests_fan_out_time_out_survive_a_death_and_drain(launcher):
    service = Service(launcher, "--on-failure", "continue", "--transport", "tcp", "--grace", LIMIT)
    assert service.get("/primes?below=100") == (200, {"primes": 25})
    assert service.get("/primes?below=many") == (400, "below must be a number from 0 to 1e+11")
    assert service.get("/primes?below=1e11&timeout=0.1")[0] == 504
    requests = [service.begin("/primes?below=1e7&timeout=60") for _ in range(3)]
    assert [answer(each) for each in requests] == [(200, {"primes": 664_579})] * 3

    sent = service.count("tcp.p2p.sends")
    request = service.begin("/primes?below=3e7&timeout=60")
    while service.count("tcp.p2p.sends") == sent:
        pass
    os.kill(max(launcher.processes(), key=start_order), signal.SIGKILL)
    service.job.terminate()
    assert answer(request) == (200, {"primes": 1_857_859})
    assert service.job.finish().err == "aiompi: rank 2 was killed by SIGKILL\n"


def start_order(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]), pid


def test_the_service_answers_in_the_middle_of_a_large_transfer(launcher):
    service = Service(launcher, "--transport", "tcp")
    transfer = service.begin("/table?mib=128", "POST")
    frames = set()
    while not select([transfer.sock], [], [], 0)[0]:
        frames.add(service.count("tcp.p2p.data_buffers"))
    assert answer(transfer) == (200, {"sums": [128 * 2**17] * 2})
    in_all = service.count("tcp.p2p.data_buffers")
    assert len([count for count in frames if 0.1 * in_all < count < 0.9 * in_all]) >= 3
    service.job.send_signal(signal.SIGINT)
    assert (service.job.finish().returncode, service.job.err) == (0, "")
