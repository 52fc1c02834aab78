"""A system call that fails for the moment is repeated. Real sockets get injected errors."""

import errno
import itertools
import os
import socket
import subprocess
import sys

import pytest

from aiompi.leaf.stream import Stream

from .fabrics import FABRICS
from .rig import frame, needs_leaf

SOCKETS = [pytest.param("shm", marks=needs_leaf), "tcp"]


@pytest.fixture
def fail(monkeypatch):
    """``fail(methods, at)`` makes the calls of these socket methods fail whose number is in ``at``.

    With "tcp" ``links``, their streams fail instead. It returns the calls that have failed.
    """

    def inject(methods, at, number=errno.ENOBUFS, links=()):
        calls, failed = itertools.count(), []

        def fails(name):
            if name in methods and next(calls) in at:
                failed.append(name)
                return True
            return False

        def wrap(name):
            real = getattr(socket.socket, name)

            def method(*arguments):
                if fails(name):
                    raise OSError(number, os.strerror(number))
                return real(*arguments)

            monkeypatch.setattr(socket.socket, name, method)

        class FailingStream(Stream):
            def write(self, *arguments):
                return -number if fails("send") else super().write(*arguments)

            def read(self, *arguments):
                return -number if fails("recv") else super().read(*arguments)

        for link in links:
            link.vc.stream = FailingStream(link.vc.sock)
        for name in () if links else methods:
            wrap(name)
        return failed

    return inject


WRITES, READS = ("send", "sendmsg"), ("recv", "recv_into", "recvmsg")


@pytest.mark.parametrize("name", ["tcp"])
@pytest.mark.parametrize("number", [errno.ENOBUFS, errno.ENOMEM])
@pytest.mark.parametrize("methods", [WRITES, READS], ids=["write", "read"])
def test_frames_arrive_despite_errors(rig, fail, methods, number):
    there, back = rig.pair()
    there.vc.sock.setsockopt(
        socket.SOL_SOCKET, socket.SO_SNDBUF, 4096
    )  # so that writes are partial
    failed = fail(methods, {0, 1, 4, 6, 7}, number, [there, back])
    frames = [frame(index, size) for index, size in enumerate([8, 200_000, 0, 60_000, 200_000])]
    there.send(*frames)
    rig.until(lambda: len(back.frames) == len(frames))
    assert (back.frames, len(failed)) == (frames, 5)


@pytest.mark.parametrize("name", [pytest.param("shm", marks=needs_leaf)])
@pytest.mark.parametrize("methods", [WRITES, READS], ids=["write", "read"])
def test_a_doorbell_rings_despite_errors(rig, fail, methods):
    there, back = rig.pair()
    failed = fail(methods, {0, 1})
    assert back.end.transport.arm()
    there.send(frame(0, 8))
    while there.end.ring_alarms():
        pass
    assert back.end.is_woken()
    rig.settle()
    assert (back.frames, len(failed)) == ([frame(0, 8)], 2)
    assert "closed" not in back.calls


@pytest.mark.parametrize("name", [*SOCKETS, *FABRICS[:1]])
@pytest.mark.parametrize("at", range(10))
def test_a_connection_opens_whichever_call_fails(rig, fail, at):
    first, second = rig.two_ends()
    failed = fail([*WRITES, *READS, "accept", "connect_ex"], {at})
    there, back = rig.connect(first, second)
    there.send(frame(0, 8))
    rig.until(lambda: back.frames)
    assert failed or at > 8


@pytest.mark.parametrize("name", ["tcp"])
@pytest.mark.parametrize("methods", [WRITES, READS], ids=["write", "read"])
def test_an_error_that_lasts_ends_the_connection_and_is_named(rig, fail, methods):
    there, back = rig.pair(host_timeout=0.01)
    fail(methods, range(1 << 60), links=[there, back])
    victim = there if methods is WRITES else back
    while "closed" not in victim.calls:
        there.offer(frame(0, 8))
        rig.until(lambda: "closed" in victim.calls or (victim is there and not there.blocked))
    assert "No buffer space" in victim.reason


UNRELIABLE_JOB = """
import errno, itertools, runpy, socket, sys
import aiompi

def fail_every_other(name):
    real, failing = getattr(socket.socket, name), {}
    def method(sock, *arguments):
        if next(failing.setdefault(sock.fileno(), itertools.cycle([True, False]))):
            raise OSError(errno.ENOBUFS, "injected")
        return real(sock, *arguments)
    setattr(socket.socket, name, method)

async def main(comm):
    print(await comm.allreduce(1))

for name in ("send", "sendall", "recv"):
    fail_every_other(name)
if sys.argv[1] == "rank":
    aiompi.run(main)
else:
    sys.argv[1:] = ["-n", "2", "--timeout", "30", __file__, "rank"]
    runpy.run_module("aiompi.launch", run_name="__main__")
"""


def test_the_launcher_and_its_ranks_talk_despite_errors(tmp_path):
    (program := tmp_path / "job.py").write_text(UNRELIABLE_JOB)
    job = subprocess.run(
        [sys.executable, program, "launcher"],
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert (job.returncode, job.stdout.split(), job.stderr) == (0, ["2", "2"], "")
