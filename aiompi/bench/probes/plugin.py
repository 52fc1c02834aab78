"""The probe of the pytest plugin: how long a user waits for a suite of small tests."""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import aiompi as MPI
from aiompi.bench.probes import Reading

SUITE = """
import pytest

@pytest.mark.ranks({ranks})
@pytest.mark.parametrize("number", range({tests}))
async def test_sum(comm, number):
    assert await comm.allreduce(number) == number * comm.size
"""


async def small_tests(comm: MPI.Intracomm, tests: int) -> Reading | None:
    """Seconds from starting pytest to its end, for ``tests`` tests on as many ranks as ``comm``."""
    if comm.rank:
        return None
    with tempfile.TemporaryDirectory(prefix="aiompi-bench-") as directory:
        Path(directory, "test_small.py").write_text(SUITE.format(ranks=comm.size, tests=tests))
        start = time.perf_counter()
        pytest = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "pytest", "-q", "--color=no", "--basetemp=temp"),
            cwd=directory,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output = (await pytest.communicate())[0].decode(errors="replace")
        seconds = time.perf_counter() - start
    if pytest.returncode or f"\n{tests} passed" not in output:
        raise MPI.MPIError(f"pytest did not pass {tests} tests:\n{output}")
    return Reading(seconds)
