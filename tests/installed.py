"""An installed aiompi, outside the checkout. Run it in a folder that has a copy of the README."""

import asyncio
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import aiompi as MPI

AIOMPIRUN = [Path(sys.executable).with_name("aiompirun"), "--timeout", "60", "-n", "4"]


def launch(folder, source, *flags):
    (folder / "program.py").write_text(source)
    command = [*AIOMPIRUN, *flags, "python", "program.py"]
    job = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=90)
    assert (job.returncode, job.stderr) == (0, "")
    return job.stdout.splitlines()


def test_the_package_is_the_installed_one():
    assert Path(MPI.__file__).is_relative_to(sys.prefix)
    assert metadata.version("aiompi") == MPI.__version__


def test_the_readmes_programs(tmp_path):
    programs = re.findall(r"^```python\n(.*?)^```", Path("README.md").read_text(), re.M | re.S)
    assert programs
    for source in programs:
        flags = ["--mpi4py"] if "from mpi4py import" in source else []
        assert launch(tmp_path, source, *flags)


def test_a_program_for_mpi4py(tmp_path):
    source = """
import os, mpi4py
from mpi4py import MPI
assert os.path.exists(os.path.join(mpi4py.get_include(), "mpi4py", "mpi4py.h"))
print(MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank))
"""
    assert launch(tmp_path, source, "--mpi4py") == ["6"] * 4


def test_the_worker_command():
    secret = os.urandom(16).hex()

    async def main():
        async with asyncio.timeout(60), await MPI.Pool.listen("127.0.0.1:0", secret=secret) as pool:
            command = [sys.executable, "-m", "aiompi.worker", pool.address]
            command += ["--functions", "math:factorial"]
            with subprocess.Popen(command, env={**os.environ, "AIOMPI_SECRET": secret}) as worker:
                try:
                    return await pool.submit("factorial", 5)
                finally:
                    worker.kill()

    assert asyncio.run(main()) == 120


@pytest.mark.ranks(3, timeout=60)
async def test_the_pytest_plugin(comm):
    assert len(set(await comm.allgather(os.getpid()))) == 3
