"""The stall report names the cause of a hang, for the launcher, the plugin and the simulator."""

import asyncio
import ctypes
import os
import re
import signal
import sys
import threading

import pytest

import aiompi as MPI
from aiompi._util.framing import MessageDecoder
from aiompi.bootstrap.launcher import encode_control
from aiompi.diagnostics.stall_report import RankReport
from aiompi.launch.stall import ACK_TIME, STACK_TIME
from aiompi.runtime import describe_waits
from aiompi.testing import simulate

CLASSICS = """
    import asyncio, aiompi
    comm = aiompi.COMM_WORLD
    pair = await comm.Split(rank // 2)
    if rank == 2:
        await comm.send("hello", 3, tag=4)
    await comm.barrier()
    asyncio.get_running_loop().call_later(0.01, print, "ready")
    if rank < 2:
        await comm.ssend("crossed", 1 - rank)
    elif rank == 3:
        await comm.recv(source=2, tag=5)
    elif rank == 4:
        await pair.allreduce(1)
    await asyncio.Event().wait()
"""


def test_sigusr1_names_the_three_classic_hangs_and_the_job_goes_on(launcher):
    job = launcher.start("-n", 6, "--grace", 0, source=CLASSICS)
    job.read_until("ready\n", 6)
    lines = (launcher.directory / "program.py").read_text().splitlines()

    def at(text):
        return f"program.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"

    for _ in range(2):
        job.send_signal(signal.SIGUSR1)
        report = job.read_until("from rank 2 with tag 4\n", fd=job.stderr.fileno())
        assert report.replace(f"{launcher.directory}/", "").splitlines()[:8] == [
            "aiompi: stall report on SIGUSR1; the job goes on",
            "a cycle of 2 ranks: 0 -> 1 -> 0",
            f"  rank 0 waits for rank 1: ssend(dest=1, tag=0) on rank 0 at {at('ssend')}",
            f"  rank 1 waits for rank 0: ssend(dest=0, tag=0) on rank 1 at {at('ssend')}",
            f"missing from a collective: rank 5 has not called allreduce at {at('allreduce')} "
            "(call 1 with its tag), which holds up rank 4",
            "nearly fits: a message from rank 2 with tag 4 has the wrong tag for "
            f"recv(source=2, tag=5) on rank 3 at {at('tag=5')}",
            "rank 3:",
            f"  recv(source=2, tag=5) on rank 3 at {at('tag=5')}; needs rank 2 of the world",
        ]
        assert "ranks 2, 5, each like rank 2:\n  waits outside aiompi at " in report
    assert job.poll() is None


def test_a_long_wait_is_reported_with_the_stacks_of_blocked_ranks_together(launcher):
    source = """
        import aiompi
        comm = aiompi.COMM_WORLD
        def crunch():
            os.read(os.open("gate", os.O_RDWR), 1)
        await comm.barrier()
        if rank:
            crunch()
            await comm.send(rank, 0)
        else:
            print(await comm.recv(source=1) + await comm.recv(source=2))
    """
    gate = launcher.directory / "gate"
    os.mkfifo(gate)
    job = launcher.start("-n", 3, "--stall-after", 0.2, source=source)
    report = job.read_until("ranks 1-2: blocking its event loop\n", fd=job.stderr.fileno())
    assert re.match(
        r"aiompi: an operation of rank \d has waited for 0.2 s; the job goes on", report
    )
    assert "recv(source=1, tag=ANY_TAG) on rank 0" in report
    gate.write_bytes(b"go")
    assert (job.finish().returncode, job.lines) == (0, ["3"])
    assert "in crunch" in job.err


def test_a_rank_that_is_slow_to_describe_itself_is_not_called_blocked(launcher):
    delay = ACK_TIME + STACK_TIME + 0.1
    source = f"""
        import asyncio, time, aiompi
        from aiompi.diagnostics import rank_report
        describe = rank_report.describe_rank
        rank_report.describe_rank = lambda rank: time.sleep({delay}) or describe(rank)
        asyncio.get_running_loop().call_later(0.01, print, "ready")
        await aiompi.COMM_WORLD.recv(tag=6)
    """
    job = launcher.start("-n", 1, "--grace", 0, source=source)
    job.read_until("ready\n")
    job.send_signal(signal.SIGUSR1)
    assert "blocking" not in job.read_until("tag=6", fd=job.stderr.fileno())


@pytest.mark.ranks(1)
async def test_a_state_survives_the_control_channel(comm):
    await comm.barrier()
    await comm.send(1, 0, tag=3)
    request = await comm.irecv(source=0, tag=4)
    await comm.probe()
    state = describe_waits()
    request.cancel()
    await comm.recv()
    (message,) = MessageDecoder().feed(encode_control("waits", state=state))
    copy = RankReport.decode(message["state"])
    assert [wait.envelope_wanted for wait in copy.waits] == [(0, 0, 4)], repr(copy.waits)
    assert copy.unexpected == state.unexpected == [((0, 0, 3), 1)]


def test_without_our_launcher_a_rank_logs_each_long_wait_once(launcher):
    source = """
        import asyncio, logging, aiompi
        async def main(comm):
            logged = asyncio.Event()
            logging.getLogger("aiompi").addFilter(lambda record: logged.set() or True)
            for tag in (1, 2):
                request = await comm.irecv(tag=tag)
                await logged.wait()
                await asyncio.sleep(0.1)
                logged.clear()
                await comm.send(0, 0, tag)
                await request
        aiompi.run(main)
    """
    program = launcher.write(source)
    job = launcher.start_command(sys.executable, program, env={"AIOMPI_STALL_AFTER": "0.02"})
    assert job.finish().returncode == 0
    assert job.err.count("an operation has waited for 0.02 s\n") == 2
    assert re.findall(r"irecv\(source=ANY_SOURCE, tag=(\d)\)", job.err) == ["1", "2"]


async def causes(main, ranks):
    with pytest.raises(MPI.DeadlockError) as caught:
        await simulate(main, ranks=ranks)
    lines = re.sub(r" at \S+:\d+", "", str(caught.value)).splitlines()
    return [line for line in lines if line.startswith(("nearly fits", "missing"))]


@pytest.mark.parametrize(
    ("mistakes", "flaw"),
    [
        ({"tag"}, "from rank 0 with tag 8 has the wrong tag"),
        ({"source"}, "from rank 2 with tag 7 has the wrong source"),
        ({"comm"}, "from rank 0 with tag 7 is on the wrong communicator"),
        ({"dest"}, "from rank 0 with tag 7 went to rank 2, the wrong destination"),
        ({"tag", "source"}, None),
    ],
)
async def test_a_message_nearly_fits_if_it_is_wrong_in_one_respect(mistakes, flaw):
    async def main(comm):
        other = await comm.Dup()
        if comm.rank == 2 * ("source" in mistakes):
            used = other if "comm" in mistakes else comm
            await used.send(1, 1 + ("dest" in mistakes), 7 + ("tag" in mistakes))
        await (comm.recv(source=0, tag=7) if comm.rank == 1 else asyncio.Event().wait())

    line = f"nearly fits: a message {flaw} for recv(source=0, tag=7) on rank 1"
    assert await causes(main, 3) == ([line] if flaw else [])


async def test_a_rank_that_has_finished_its_part_of_a_collective_is_not_missing():
    async def main(comm):
        if comm.rank != 5:
            await comm.gather(comm.rank)
        await asyncio.Event().wait()

    (line,) = await causes(main, 64)
    assert line.startswith("missing from a collective: rank 5 has not called gather (call 1 ")


async def test_a_plugin_job_gets_the_same_analysis():
    with pytest.raises(TimeoutError, match="a cycle of 2 ranks: 0 -> 1 -> 0"):
        await MPI.run_ranks(crossed, 2, timeout=0.3)


async def crossed(comm):
    await comm.ssend(0, 1 - comm.rank)


async def test_a_rank_that_keeps_the_gil_still_shows_its_stack(monkeypatch, capfd):
    monkeypatch.setattr("aiompi.testing.job.REPLY_TIMEOUT", 0.05)
    with pytest.raises(TimeoutError, match="rank 0: does not answer; see its stderr"):
        await MPI.run_ranks(keep_the_gil, 1, timeout=0.3)
    assert "in keep_the_gil" in capfd.readouterr().err


async def keep_the_gil(comm):
    ctypes.PyDLL(None).pause()


async def by_gather(comm):
    await asyncio.gather(comm.recv())


async def by_task(comm):
    await asyncio.shield(asyncio.create_task(comm.recv()))


async def by_wait(comm):
    await asyncio.wait([asyncio.create_task(comm.recv())])


async def by_wait_for(comm):
    await asyncio.wait_for(comm.recv(), 600)


async def by_group(comm):
    async with asyncio.TaskGroup() as group:
        group.create_task(comm.recv())


@pytest.mark.ranks(1)
@pytest.mark.parametrize("caller", [by_gather, by_task, by_wait, by_wait_for, by_group])
async def test_a_call_in_a_task_of_its_own_has_the_line_that_waits_for_it(comm, caller):
    task = asyncio.create_task(caller(comm))
    while not (texts := [wait.text for wait in describe_waits().waits if "recv(" in wait.text]):
        await asyncio.sleep(0)
    await comm.send(None, 0)
    await task
    assert texts[0].endswith(f" at {__file__}:{caller.__code__.co_firstlineno + 1}")


async def forever():
    await asyncio.Event().wait()


async def test_a_pools_own_receives_are_no_cycle_and_hide_no_task():
    async def main(comm):
        async with MPI.Pool(comm) as pool:
            if pool is not None:
                await pool.submit(forever)

    with pytest.raises(MPI.DeadlockError) as caught:
        await simulate(main, ranks=2)
    report = str(caught.value)
    assert "cycle" not in report
    assert "aiompi.Pool listens to a worker" in report
    assert f"waits at {__file__}:{forever.__code__.co_firstlineno + 1}" in report


def hold(lock):
    with lock:
        pass


@pytest.mark.ranks(1)
async def test_a_thread_that_runs_the_programs_code_is_shown(comm):
    lock = threading.Lock()
    expected = f"a thread is at {__file__}:{hold.__code__.co_firstlineno + 1}"
    with lock:
        task = asyncio.create_task(asyncio.to_thread(hold, lock))
        while expected not in (texts := [wait.text for wait in describe_waits().waits]):
            await asyncio.sleep(0)
    await task
    assert [text for text in texts if "thread is" in text] == [expected]
