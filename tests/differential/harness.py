"""Plays one scenario on aiompi and on mpi4py, and compares what each rank saw.

A scenario is a module of ``scenarios/`` with an ``async def play(comm, game)``. It is written once,
for aiompi, and mpi4py runs it with ``async`` and ``await`` removed. It draws its calls from
``game.dice`` and gives every result to ``game.note``: see ``scenarios/game.py``.
"""

import os
import subprocess
import sys
from pathlib import Path

from aiompi.bench.blocking import write_blocking_package

SCENARIOS = Path(__file__).parent / "scenarios"
ORACLE = Path(__file__).parents[2] / ".venv" / "peers" / "mpich"
TIMEOUT = 60


def run_job(command, environment):
    """Run a launcher to its end. Both launchers take their ranks with them on SIGTERM."""
    with subprocess.Popen(
        command,
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=TIMEOUT + 10)
        finally:
            job.terminate()
            try:
                job.wait(15)
            finally:
                job.kill()
    assert job.returncode == 0, f"{command[0]} ended with status {job.returncode}:\n{output}"


def transcripts(command, environment, scenario, ranks, seed, directory):
    directory.mkdir()
    run_job([*map(str, [*command, scenario, seed, directory])], environment)
    return [(directory / f"{rank}.txt").read_text().splitlines() for rank in range(ranks)]


def on_aiompi(scenario, ranks, seed, directory):
    """Each rank's notes."""
    launcher = [sys.executable, "-m", "aiompi.launch", "--timeout", TIMEOUT, "-n", ranks]
    command = [*launcher, SCENARIOS / "rank.py"]
    return transcripts(command, {}, scenario, ranks, seed, directory / "aiompi")


def on_blocking(scenario, ranks, seed, directory):
    """Each rank's notes, from the very program that mpi4py runs. `on_mpi4py` has written it."""
    launcher = [sys.executable, "-m", "aiompi.launch", "--timeout", TIMEOUT, "-n", ranks]
    command = [*launcher, "--mpi4py", directory / "blocking/rank.py"]
    return transcripts(command, {}, scenario, ranks, seed, directory / "aiompi.blocking")


def on_mpi4py(scenario, ranks, seed, directory):
    """Each rank's notes."""
    assert (ORACLE / ".ready").exists(), f"{ORACLE} is missing: `make test` installs it"
    write_blocking_package(SCENARIOS, directory / "blocking")
    launcher = [ORACLE / "bin" / "mpiexec", "-launcher", "fork", "-n", ranks]
    # `-m mpi4py` ends the job when one rank raises.
    command = [*launcher, ORACLE / "bin" / "python", "-m", "mpi4py", directory / "blocking/rank.py"]
    environment = {
        "MPIEXEC_TIMEOUT": str(TIMEOUT),
        # Without it, ranks that outnumber the cores spin away each other's time slices.
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
    }
    return transcripts(command, environment, scenario, ranks, seed, directory / "mpi4py")


def differences(ours, theirs):
    """A description of each note on which two jobs' transcripts differ."""
    found = []
    for rank, (our_notes, their_notes) in enumerate(zip(ours, theirs, strict=True)):
        if len(our_notes) != len(their_notes):
            found.append(f"rank {rank}: {len(our_notes)} notes, but mpi4py {len(their_notes)}")
        found += [
            f"rank {rank}, note {number}:\n  aiompi: {our}\n  mpi4py: {their}"
            for number, (our, their) in enumerate(zip(our_notes, their_notes, strict=False))
            if our != their
        ]
    return found


def assert_same(scenario, ranks, seed, directory, ways=(on_aiompi, on_blocking)):
    """Fail unless aiompi gives mpi4py's notes in each way. The transcripts stay in `directory`."""
    theirs = on_mpi4py(scenario, ranks, seed, directory)
    assert all(theirs), "a rank noted nothing"
    for way in ways:
        found = differences(way(scenario, ranks, seed, directory), theirs)
        heading = f"{len(found)} differences {way.__name__}, in {directory}"
        assert not found, "\n".join([heading, *found[:10]])
