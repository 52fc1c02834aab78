"""`run_ranks` gives results, causes and stall reports, and leaves nothing behind."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import aiompi
from aiompi import run_ranks


@dataclass
class Point:
    x: int


class Picky(Exception):
    def __init__(self, left, right):
        super().__init__(f"{left} against {right}")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The temporary directory of both the caller and the ranks."""
    path = tmp_path / "t"
    path.mkdir()
    monkeypatch.setenv("TMPDIR", str(path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return path


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def survey(comm, point):
    other = 1 - comm.rank
    theirs = await comm.sendrecv(comm.rank, other, source=other)
    return Point(point.x + theirs), comm.transport(other), os.environ["COLOUR"], os.getpid()


async def test_results_come_back_in_rank_order_and_nothing_is_left(scratch):
    results = await run_ranks(survey, 2, Point(10), transport="tcp", env={"COLOUR": "red"})
    assert [result[:3] for result in results] == [
        (Point(11), "tcp", "red"),
        (Point(10), "tcp", "red"),
    ]
    assert not any(is_alive(result[3]) for result in results)
    assert list(scratch.iterdir()) == []


async def last_rank_raises(comm):
    if comm.rank == comm.size - 1:
        raise KeyError("the real cause")
    await comm.recv(source=comm.size - 1)


async def test_the_root_cause_is_raised_with_its_rank_and_traceback():
    with pytest.raises(KeyError, match="the real cause") as caught:
        await run_ranks(last_rank_raises, 2)
    note = caught.value.__notes__[0]
    assert note.startswith("Raised on rank 1")
    assert 'raise KeyError("the real cause")' in note


async def raise_picky(comm):
    raise Picky(1, 2)


async def return_a_lock(comm):
    return threading.Lock()


async def call_exit(comm):
    sys.exit(3)


@pytest.mark.parametrize(
    ("main", "message"),
    [
        (raise_picky, "rank 0 raised Picky: 1 against 2"),
        (return_a_lock, "can't pickle the lock that main returned"),
        (call_exit, "rank 0 raised SystemExit: 3"),
    ],
)
async def test_what_cannot_come_back_as_itself_is_described(main, message):
    with pytest.raises(aiompi.MPIError, match=message):
        await run_ranks(main, 1)


async def rank_1_is_killed(comm):
    await comm.barrier()
    if comm.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        await comm.recv(source=1)
    except aiompi.ProcFailedError as error:
        return error.ranks


async def test_a_crash_names_its_rank_and_signal():
    with pytest.raises(aiompi.ProcFailedError, match=r"rank 1 .*SIGKILL") as caught:
        await run_ranks(rank_1_is_killed, 2)
    assert caught.value.ranks == [1]


async def test_a_rank_that_dies_before_its_first_word_is_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nforks = []\n"
        "os.register_at_fork(before=lambda: forks.append(1))\n"
        "os.register_at_fork(after_in_child=lambda: len(forks) == 2 and os._exit(7))\n"
    )
    path = [str(tmp_path), str(Path(aiompi.__file__).parents[1])]
    with pytest.raises(aiompi.ProcFailedError, match="rank 1 exited with status 7"):
        await run_ranks(stall, 2, env={"PYTHONPATH": os.pathsep.join(path)})


async def test_survivors_give_their_results_under_continue():
    survivor, dead = await run_ranks(rank_1_is_killed, 2, on_failure="continue")
    assert survivor == [1]
    assert isinstance(dead, aiompi.ProcFailedError)


async def stall(comm):
    if comm.rank == 0:
        await comm.recv(source=1, tag=77)
    else:
        time.sleep(600)


async def test_a_timeout_says_what_each_rank_waits_for(monkeypatch):
    monkeypatch.setattr("aiompi.testing.job.CLEANUP_TIMEOUT", 0)  # A blocked rank never unwinds.
    with pytest.raises(TimeoutError, match=r"timed out after 0\.3 s") as caught:
        await run_ranks(stall, 2, timeout=0.3)
    waiting, blocked = str(caught.value).split("rank 1:\n")
    assert "await comm.recv(source=1, tag=77)" in waiting
    assert waiting.count("77") > 1
    assert "loop is blocked" in blocked
    assert "time.sleep(600)" in blocked


async def announce_and_wait(comm, port, directory):
    _, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(b"%d %d\n" % (os.getpid(), os.getppid()))
        await asyncio.Event().wait()
    finally:
        (directory / f"unwound{comm.rank}").touch()


async def test_cancelling_unwinds_the_ranks_and_leaves_nothing(scratch, tmp_path):
    announcements = asyncio.Queue()

    async def listen(reader, writer):
        announcements.put_nowait(await reader.readline())
        writer.close()

    async with asyncio.timeout(60), await asyncio.start_server(listen, "127.0.0.1") as server:
        port = server.sockets[0].getsockname()[1]
        call = asyncio.create_task(run_ranks(announce_and_wait, 2, port, tmp_path))
        pids = (await announcements.get() + await announcements.get()).split()
        while call.cancel():  # Cancelling again must not cut the clean-up short.
            await asyncio.wait([call], timeout=0.01)
    assert call.cancelled()
    assert not any(is_alive(int(pid)) for pid in pids)
    assert list(scratch.iterdir()) == []
    assert {path.name for path in tmp_path.glob("unwound*")} == {"unwound0", "unwound1"}


async def test_cancelling_before_the_ranks_are_up_leaves_nothing(scratch):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await run_ranks(stall, 2)
    assert list(scratch.iterdir()) == []
    for cmdline in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            assert os.fsencode(scratch) not in cmdline.read_bytes()
        except OSError:
            continue


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((lambda comm: None, 1), {}, "can't pickle .*lambda"),
        ((survey, 1, threading.Lock()), {}, "can't pickle survey and its arguments.*lock"),
        ((None, 1), {}, "main=None"),
        ((survey, 0), {}, "n=0"),
        ((survey, "2"), {}, "n='2'"),
        ((survey, 1), {"timeout": -1}, "timeout=-1"),
        ((survey, 1), {"transport": 5}, "transport=5"),
        ((survey, 1), {"on_failure": "ignore"}, "'abort' or 'continue'"),
        ((survey, 1), {"env": {"A": None}}, "'A': None"),
    ],
)
async def test_a_bad_argument_is_named_before_anything_starts(args, kwargs, message, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(aiompi.MPIError, match=message):
        await run_ranks(*args, **kwargs)


SCRIPT = """
import asyncio, dataclasses, aiompi

@dataclasses.dataclass
class Size:
    n: int

async def inner(comm):
    return Size(comm.size)

async def outer(comm):
    return await aiompi.run_ranks(inner, 2)

{guard}
    print(asyncio.run(aiompi.run_ranks(outer, 1)) == [[Size(2), Size(2)]])
"""


def run_script(directory, guard):
    script = directory / "script.py"
    script.write_text(SCRIPT.format(guard=guard))
    return subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=90)


def test_a_guarded_script_can_start_ranks_that_start_ranks(tmp_path):
    done = run_script(tmp_path, 'if __name__ == "__main__":')
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_script_without_a_guard_is_told_to_add_one(tmp_path):
    done = run_script(tmp_path, "if True:")
    assert done.returncode == 1
    assert 'put the call under `if __name__ == "__main__":`' in done.stderr
