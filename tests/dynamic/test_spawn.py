"""Spawned jobs: what they are given, what works across jobs, and how either side ends."""

import asyncio
import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import aiompi as MPI

from . import child

pytestmark = pytest.mark.slow
CHILD = child.__file__
EXAMPLE = Path(__file__).parents[2] / "examples" / "spawn.py"


def info(**hints):
    return MPI.Info.Create({key: str(value) for key, value in hints.items()})


def spawn(comm, *arguments, ranks=1, **hints):
    return comm.Spawn(sys.executable, [CHILD, *arguments], ranks, info(**hints))


def children():
    """This process's children, zombies included."""
    stats = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            stats.append((int(path.parent.name), path.read_text().rpartition(")")[2].split()))
    return [pid for pid, fields in stats if int(fields[1]) == os.getpid()]


async def jobs_end():
    for job in list(MPI.COMM_WORLD._live().owner.connections.other_jobs.resources.values()):
        await job.ended.wait()
    assert children() == []


@pytest.mark.parametrize(
    "transport",
    [
        pytest.param(each, marks=pytest.mark.ranks(2, transport=each))
        for each in ("shm", "tcp", "ofi")
    ],
)
async def test_messages_collectives_and_merge_work_across_jobs(comm, transport, monkeypatch):
    monkeypatch.setenv("AIOMPI_TRANSPORTS", "self")  # the job gets what this rank joined with
    assert MPI.Comm.Get_parent() == MPI.COMM_NULL
    codes = []
    arguments = (sys.executable, [CHILD, "work"], 2) if comm.rank == 1 else (None, None, 0)
    inter = await comm.Spawn(*arguments, root=1, errcodes=codes)
    assert (codes, inter.remote_size, inter.transport(1)) == ([MPI.SUCCESS] * 2, 2, transport)
    merged = await child.both_sides(inter, False)
    await inter.Disconnect()
    assert not inter
    assert child.open_vcs() == 3  # the merged one still needs those to the two children
    await merged.Disconnect()
    assert child.open_vcs() == 1
    await jobs_end()


@pytest.mark.ranks(1)
async def test_each_command_gets_its_arguments_directory_and_variables(comm, tmp_path):
    odd = ["two words", "$HOME", "'\"", "", "--help"]
    (tmp_path / "flat.py").write_text(
        "import aiompi as MPI, child\nawait child.report(MPI.COMM_WORLD, MPI.Comm.Get_parent())"
    )
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\n"{sys.executable}" "{CHILD}" report "$@"\n')
    wrapper.chmod(0o755)
    (tmp_path / "child.py").symlink_to(CHILD)
    codes = []
    inter = await comm.Spawn_multiple(
        [sys.executable, "wrapper", Path("flat.py"), os.fsencode(sys.executable)],
        [[CHILD, "report", *odd], odd, None, ["-m", "child", "report"]],
        [2, 1, 1, 1],
        [info(env="COLOUR=a=b\r\n"), info(path=tmp_path), *[info(wdir=tmp_path)] * 2],
        errcodes=codes,
    )
    here, there = os.getcwd(), str(tmp_path)
    assert codes == [[0, 0], [0], [0], [0]]
    assert await inter.gather(None, root=MPI.ROOT) == [
        *[(5, 0, tuple(odd), here, "a=b")] * 2,
        (5, 1, tuple(odd), here, None),
        (5, 2, (), there, None),
        (5, 3, (), there, None),
    ]
    await inter.Disconnect()
    await jobs_end()


@pytest.mark.ranks(2, transport="shm")
async def test_a_bad_command_fails_on_every_rank_and_starts_nothing(comm):
    python = sys.executable
    for arguments, error_class, words in [
        (("no-such-program",), MPI.ERR_SPAWN, "no command 'no-such-program'"),
        ((f"{python} {CHILD}",), MPI.ERR_SPAWN, "put its arguments in args"),
        ((python, ["nowhere.py"]), MPI.ERR_SPAWN, "no script 'nowhere.py'"),
        ((python, CHILD), MPI.ERR_ARG, "give a list"),
        ((python, [CHILD, 3]), MPI.ERR_ARG, r"args\[1\] is 3"),
        ((python, [CHILD, "\0"]), MPI.ERR_ARG, "NUL"),
        ((python, [CHILD], 0), MPI.ERR_ARG, "maxprocs is 0"),
        ((python, [CHILD], 1, info(wdir="/no/where")), MPI.ERR_INFO_VALUE, "no such directory"),
        ((python, [CHILD], 1, info(env="COLOUR")), MPI.ERR_INFO_VALUE, "NAME=value"),
        ((python, [CHILD], 1, info(hostfile="/no/where")), MPI.ERR_INFO_VALUE, "no such file"),
        ((python, [CHILD], 1, info(timeout="soon")), MPI.ERR_INFO_VALUE, "seconds"),
        ((python, [CHILD], 1, MPI.INFO_NULL, 2), MPI.ERR_ROOT, "root is 2"),
        ((python, [CHILD], 1, MPI.INFO_NULL, comm.rank), MPI.ERR_NOT_SAME, "gave root="),
    ]:
        with pytest.raises(MPI.MPIError, match=words) as caught:
            await comm.Spawn(*arguments)
        assert comm.rank or caught.value.error_class == error_class
        assert children() == []
    with pytest.raises(MPI.MPIError, match="maxprocs has 1 items; give 2"):
        await comm.Spawn_multiple([python, python], None, [1])
    assert await comm.allreduce(1) == 2


@pytest.mark.ranks(2, transport="shm")
async def test_a_command_that_never_joins_fails_the_spawn_and_is_reaped(comm):
    for arguments, words in [
        (("sh", ["-c", "exit 3"], 2), "ended with status 3 before it had joined"),
        (("true",), "each rank must call run"),
        ((sys.executable, ["-m", "no_such_module"]), "'no_such_module'.* status 2"),
        (("sleep", ["60"], 1, info(timeout=0.2)), "did not join within 0.2 s"),
    ]:
        with pytest.raises(MPI.MPIError, match=words) as caught:
            await comm.Spawn(*arguments)
        assert caught.value.error_class == MPI.ERR_SPAWN
        assert children() == []


@pytest.mark.ranks(2, transport="shm")
@pytest.mark.parametrize("quitter", [0, 1])
async def test_cancelling_a_spawn_on_any_rank_ends_the_job(comm, shared_tmp_path, quitter):
    mark = shared_tmp_path / "pid"
    script = 'echo $$ > "$0.new"; mv "$0.new" "$0"; exec sleep 60'
    spawning = asyncio.ensure_future(comm.Spawn("sh", ["-c", script, mark]))
    while not mark.exists():
        await asyncio.sleep(0.01)
    if comm.rank == quitter:
        spawning.cancel()
    with pytest.raises(asyncio.CancelledError if comm.rank == quitter else MPI.MPIError):
        await spawning
    await comm.Barrier()
    assert children() == []
    assert not Path("/proc", mark.read_text().strip()).exists()


@pytest.mark.ranks(1)
async def test_two_jobs_that_never_met_are_introduced_by_create_intercomm(comm):
    first, second = await asyncio.gather(spawn(comm, "first_born"), spawn(comm, "second_born"))
    family, go_between = await first.Merge(False), await second.Merge(False)
    bridge = await family.Create_intercomm(0, go_between, 1, tag=5)
    assert (bridge.size, bridge.remote_size) == (2, 1)
    await jobs_end()


PARENT = """
    import asyncio, aiompi as MPI
    async def main(comm):
        def spawn(*arguments, ranks=1, **hints):
            hints = MPI.Info.Create(hints)
            return comm.Spawn(sys.executable, [{child!r}, *arguments], ranks, hints)
        async def outcome(call):
            try:
                print(await call)
            except MPI.MPIError as error:
                print(type(error).__name__, *getattr(error, "ranks", ()))
{body}
    MPI.run(main)
"""


def parent(body):
    return PARENT.format(child=CHILD, body=textwrap.indent(textwrap.dedent(body), " " * 8))


@pytest.mark.parametrize(("transport", "wait"), [("shm", "recv"), ("tcp", "probe")])
def test_a_rank_that_ends_before_it_is_connected_is_known_to_have_died_or_left(
    launcher, transport, wait
):
    body = f"""
        inter = await spawn("obey", ranks=3, on_failure="continue")
        await inter.send(("die", 2), 0)
        await outcome(inter.{wait}(source=2))
        await outcome(inter.send(None, 2))
        await outcome(inter.recv())
        await outcome(inter.wait_failed())
        inter = await spawn("obey", ranks=2)
        await inter.send(("leave", 1), 0)
        await outcome(inter.recv(source=1))
    """
    job = launcher.run("--transport", transport, source=parent(body))
    assert job.out.splitlines() == [*["ProcFailedError 2"] * 3, "[2]", "PeerLeftError"], job.err
    assert job.returncode == 0


def test_a_failure_ends_the_spawned_job_and_the_parent_goes_on(launcher):
    body = """
        inter = await spawn("obey", ranks=2)
        await inter.send(("pids", 0), 0)
        *_, its_launcher = await inter.recv(source=0)
        await inter.send(("die", 1), 0)
        while os.path.exists(f"/proc/{its_launcher}"):  # as it would for a zombie
            await asyncio.sleep(0.01)
        await outcome(inter.recv(source=1))
        await outcome(inter.Disconnect())
        print(bool(inter))
    """
    job = launcher.run(source=parent(body))
    assert job.out.splitlines() == ["ProcFailedError 1", "ProcFailedError 1", "False"], job.err
    assert "rank 1 was killed" in job.err


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "1 / 0"])
def test_a_spawned_job_does_not_outlive_its_parent(launcher, ending):
    body = f"""
        inter = await spawn("hang", ranks=2)
        print(len(await inter.gather(None, root=MPI.ROOT)))
        if os.fork() == 0:  # a copy of the parent must not keep the job alive
            os.setsid()
            os.close(1), os.close(2)
            os.read(int(os.environ["HOLD"]), 1)
            os._exit(0)
        {ending}
    """
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"):
        job = launcher.run(source=parent(body), env={"HOLD": str(reader)}, pass_fds=[reader])
        assert (job.out, bool(job.returncode)) == ("2\n", True)
        patience = time.monotonic() + 20
        while len(launcher.processes()) > 1:
            assert time.monotonic() < patience
            time.sleep(0.01)


def test_a_parent_that_leaves_waits_for_its_job(launcher, tmp_path):
    job = launcher.run(source=parent('await (await spawn("finish_late", "note")).Disconnect()'))
    assert (job.returncode, job.err, (tmp_path / "note").read_text()) == (0, "", "done")


def test_the_example_needs_no_launcher():
    job = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=60)
    assert (job.stdout, job.stderr) == ("3 workers found pi = 3.1415926536\n", "")
