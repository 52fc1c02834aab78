"""Jobs under MPICH's and Open MPI's own launchers."""

import sys

import pytest

from .conftest import PEERS, need
from .programs import ENDING, SURVEY

FLAGS = {
    "mpich": ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"],
    "openmpi": ["--allow-run-as-root", "--oversubscribe"],
}
both = pytest.mark.parametrize("peer", FLAGS)


def mpiexec(peer):
    need(path := PEERS / peer / "bin" / "mpiexec")
    return path


def run(launcher, peer, ranks, source, *arguments, **options):
    command = [mpiexec(peer), *FLAGS[peer], "-n", ranks, sys.executable, launcher.write(source)]
    return launcher.start_command(*command, *arguments, **options).finish()


@both
def test_a_job_runs_two_sessions(launcher, peer):
    job = run(launcher, peer, 3, SURVEY)
    assert (job.returncode, job.out) == (0, "0 0 0 self shm shm\n"), job.err


@both
def test_each_command_of_a_job_has_its_appnum(launcher, peer):
    source = """
        import aiompi
        async def main(comm):
            print(f"{rank}:{comm.Get_attr(aiompi.APPNUM)}\\n", end="")
        aiompi.run(main)
    """
    job = run(launcher, peer, 1, source, ":", "-n", 2, sys.executable, "program.py")
    assert (job.returncode, job.lines) == (0, ["0:0", "1:1", "2:1"]), job.err


@both
@pytest.mark.parametrize("ending", ["abort", "exit"])
def test_abort_or_exit_ends_the_job_with_its_status(launcher, peer, ending):
    assert run(launcher, peer, 2, ENDING, ending).returncode == 7


@both
def test_an_exception_ends_the_job(launcher, peer):
    assert run(launcher, peer, 2, ENDING, "raise").returncode == 1


def test_a_missing_pmix_library_is_an_error_and_no_job_of_one(launcher):
    job = run(launcher, "openmpi", 2, SURVEY, env={"AIOMPI_LIBPMIX": "/absent/libpmix.so"})
    assert (job.returncode, job.out) == (1, "")
    assert "the launcher offers PMIx, but its library can't be loaded (/absent" in job.err


def test_mpich_places_ranks_on_two_hosts(launcher, network, ssh):
    rsh = launcher.directory / "ssh"
    rsh.write_text(f'#!/bin/sh\nexec {ssh[1]} "$@"\n')
    rsh.chmod(0o755)
    flags = ["-launcher", "ssh", "-launcher-exec", rsh, "-iface", "eth0", "-hosts", "a:2,b:1"]
    command = [mpiexec("mpich"), *flags, "-n", 3, sys.executable, launcher.write(SURVEY)]
    job = launcher.start_command(*network.on("a"), *command).finish()
    assert (job.returncode, job.out) == (0, "0 0 2 self shm tcp\n"), job.err


LEFT_UNHEARD = """
    import asyncio, aiompi as MPI
    async def poll(comm):
        while not comm.iprobe(source=3):
            time.sleep(0.01)
    async def main(comm):
        if comm.rank == 0:
            calls = comm.recv(source=1), comm.probe(source=2), poll(comm)
            for error in await asyncio.gather(*calls, return_exceptions=True):
                print(type(error).__name__)
    MPI.run(main)
"""


@both
def test_a_wait_for_a_rank_that_left_without_connecting_ends(launcher, peer):
    job = run(launcher, peer, 4, LEFT_UNHEARD)
    assert (job.returncode, job.lines) == (0, ["PeerLeftError"] * 3), job.err


def test_a_wait_for_any_of_the_ranks_that_have_all_left_is_logged(launcher):
    source = """
        import asyncio, logging, aiompi as MPI
        from aiompi import diagnostics
        diagnostics.DEADLOCK_CHECK_INTERVAL = 0.02
        async def main(comm):
            if comm.rank == 0:
                end = lambda record: bool(asyncio.create_task(comm.send(None, 0)))
                logging.getLogger("aiompi").addFilter(end)
                await comm.recv()
        MPI.run(main)
    """
    job = run(launcher, "mpich", 3, source)
    assert job.returncode == 0
    assert job.err.count("deadlock: rank 0 can't go on") == 1
