"""The table by size, its contenders and its picture. No test here asserts a speed."""

import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import aiompi as MPI
from aiompi.bench.baselines import BareSocket, Memcpy, Zmq
from aiompi.bench.workloads.base import WrongDataError

from ..differential.harness import ORACLE
from .test_main import BENCH

pytestmark = pytest.mark.slow


@pytest.mark.ranks(2, timeout=30)
async def test_baselines_deliver_more_than_a_socket_holds(comm: MPI.Intracomm) -> None:
    for baseline in Zmq, BareSocket, Memcpy:
        workload = baseline(comm, 8 << 20)
        await workload.take_turn(1)
        workload.forget()
        if comm.rank == 0:
            with pytest.raises(WrongDataError):
                await workload.check()


def test_every_contender_gets_a_column_and_a_curve(tmp_path: Path) -> None:
    rows = ["-k", "size, 8 B", "-k", "size, 4 KiB", "--turns", "1", "--turn-ms", "0.01"]
    command = [*BENCH, *rows, "--peer", f"mpich={ORACLE}", "--plot", tmp_path / "speed.svg"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    names = ["aiompi", "mpich", "mpich polled", "pyzmq", "memcpy", "aiompi tcp", "bare tcp"]
    heading, *lines = run.stdout.splitlines()[-3:]
    assert heading.split()[3:] == " ".join(names).split()
    for line in lines:
        assert re.fullmatch(rf"shm by size, \d \w+( +[\d,.]+){{{len(names)}}}", line)
        assert len(line) == len(heading)
    assert {*names, "8 B", "4 KiB"} <= set(
        ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()
    )
