"""A deadlock is reported with no option, and a job that is only idle or busy prints nothing.

Most of the jobs look every 20 ms, and not every few seconds.
"""

import re
import subprocess
import sys
import textwrap

import pytest

from aiompi.diagnostics import DEADLOCK_CHECK_INTERVAL
from aiompi.diagnostics.stall_report import Blocked, Need, find_deadlock
from aiompi.launch.stall import BYSTANDER_TIME, COLLECT_TIME, ROUND_INTERVAL, ROUNDS

pytestmark = pytest.mark.slow
PROGRAM = """
import asyncio, threading, aiompi as MPI
from aiompi.diagnostics import deadlock_watch
MPI.diagnostics.DEADLOCK_CHECK_INTERVAL = 0.02
async def heartbeat():
    while True:
        await asyncio.sleep(0.05)
async def main(comm):
{}
MPI.run(main)
"""
QUIET_TIME = 2 * COLLECT_TIME + 1.5


def program(body):
    return PROGRAM.format(textwrap.indent(textwrap.dedent(body), "    "))


def test_a_report_is_due_within_30_seconds():
    asking = BYSTANDER_TIME + ROUNDS * ROUND_INTERVAL
    assert 3 * DEADLOCK_CHECK_INTERVAL + 3 * COLLECT_TIME + asking < 30


DEADLOCKS = """
    pair = await comm.Split(rank // 2)
    other = 1 - pair.rank
    await comm.barrier()
    if rank < 2:
        beat = asyncio.create_task(heartbeat())
        await pair.barrier(tag=rank)
    elif rank < 4:
        await MPI.Request.Waitall([await pair.Isend(bytes(2**20), other)])
    elif rank < 6:
        await asyncio.to_thread(time.sleep, 0)
        sleeper = asyncio.create_task(asyncio.sleep(0.2))
        await asyncio.gather(pair.recv(source=other), await pair.irecv())
    else:
        await comm.Create_group(comm.group.Incl([rank, 6 + (rank + 1) % 3]))
"""


def test_deadlocks_are_reported_once_and_the_job_goes_on(launcher):
    job = launcher.start("-n", 9, "--grace", 0, "--timeout", 20, source=program(DEADLOCKS))
    report = job.read_until("a cycle of 2 ranks", fd=job.stderr.fileno())
    assert report.startswith("aiompi: deadlock: ranks 0-8 wait only for one another; the job goes")
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(QUIET_TIME)
    job.terminate()
    assert "aiompi: deadlock" not in job.finish().err


def test_a_wait_for_ranks_that_have_all_left_is_reported(launcher):
    job = launcher.start("-n", 3, "--grace", 0, source=program("rank or await comm.recv()"))
    report = job.read_until("exited with status 0", fd=job.stderr.fileno())
    assert "deadlock: rank 0 waits only for itself, or for ranks that have left" in report
    assert re.search(r"recv\(source=ANY_SOURCE, tag=ANY_TAG\) on rank 0 at .*program.py", report)


def test_without_a_launcher_a_rank_that_waits_for_itself_logs_that(launcher):
    job = launcher.start_command(sys.executable, launcher.write(program("await comm.ssend(0, 0)")))
    assert "deadlock: rank 0 " in job.read_until("ssend(dest=0", fd=job.stderr.fileno())


IDLE = f"""
    pair = await comm.Split(rank // 2)
    await comm.barrier()
    async def listen():
        await pair.recv(source=1 - pair.rank)
    def end():
        return asyncio.create_task(pair.send(None, 1 - pair.rank))
    async def end_later():
        await asyncio.sleep({QUIET_TIME})
        await end()
    if rank == 0:
        async with asyncio.TaskGroup() as group:
            group.create_task(listen())
            await end_later()
    elif rank == 2:
        threading.Timer({QUIET_TIME}, MPI.from_thread, (pair.send, None, 1)).start()
        await listen()
    elif rank == 4:
        async with await asyncio.start_server(print, "127.0.0.1"):
            asyncio.get_running_loop().call_later({QUIET_TIME}, end)
            await listen()
    elif rank == 6:  # was in a cycle of receives, and now computes
        try:
            await asyncio.wait_for(listen(), 0.3)
        except TimeoutError:
            time.sleep({QUIET_TIME})
        await end()
        await listen()
    elif rank < 8:
        await listen()
        await end()
    else:  # sends that nobody awaits, during a long computation
        request = await pair.Isend(bytes(2**20), 1 - pair.rank)
        await asyncio.to_thread(time.sleep, {QUIET_TIME})
        await pair.Recv(bytearray(2**20))
        await request
"""


def test_idle_services_and_long_computations_print_nothing(launcher):
    job = launcher.run("-n", 10, source=program(IDLE))
    assert (job.returncode, job.err) == (0, "")


def test_slow_transfers_in_both_directions_are_no_deadlock(launcher):
    body = f"""
        await comm.barrier()
        async def dawdle():
            while True:
                time.sleep(0.01)
                await asyncio.sleep(0)
        slow = asyncio.create_task(dawdle())
        asyncio.get_running_loop().call_later({QUIET_TIME}, comm.Abort, 3)
        await comm.Sendrecv(bytes(2**26), 1 - rank, recvbuf=bytearray(2**26))
    """
    env = {"AIOMPI_SLICE_SIZE": "64", "AIOMPI_SINGLE_COPY": "0", "AIOMPI_SPIN": "0"}
    env["AIOMPI_PROGRESS"] = "off"  # or the transfers would not be slow
    job = launcher.run("-n", 2, source=program(body), env=env)
    assert job.returncode == 3
    assert "deadlock" not in job.err


def test_a_slow_connection_is_no_deadlock(launcher):
    body = f"""
        from aiompi.transports.connection_manager import ConnectionManager
        connect = ConnectionManager.connect
        def connect_slowly(manager, vc):
            manager.call_later({QUIET_TIME}, lambda: connect(manager, vc))
        ConnectionManager.connect = connect_slowly
        await (comm.recv(source=0) if rank else comm.ssend(1, 1))
    """
    job = launcher.run("-n", 2, source=program(body))
    assert (job.returncode, job.err) == (0, "")


def test_a_thread_that_gets_too_little_of_a_core_still_counts_as_computing(launcher):
    body = f"""
        import hashlib
        deadlock_watch.COMPUTING = float("inf")
        def compute():
            os.nice(19)
            hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
        if rank == 0:
            threading.Thread(target=compute, daemon=True).start()
            asyncio.get_running_loop().call_later({QUIET_TIME}, comm.Abort, 3)
        await comm.ssend(1, 1 - rank)
    """
    job = launcher.run("-n", 2, source=program(body))
    assert job.returncode == 3
    assert "deadlock" not in job.err


def test_a_report_names_a_rank_that_is_slow_to_check_and_to_answer(launcher):
    body = f"""
        await comm.barrier()
        if rank == 2:
            MPI.diagnostics.DEADLOCK_CHECK_INTERVAL = 1000
            comm._live().engine.set_check(None)
        if rank == 3:
            answer = deadlock_watch.DeadlockWatch.answer
            def answer_late(watch, question):
                time.sleep({1.5 * COLLECT_TIME} * (question == 1))
                answer(watch, question)
            deadlock_watch.DeadlockWatch.answer = answer_late
        await comm.ssend(1, 0 if rank else 1)
    """
    job = launcher.start("-n", 4, "--grace", 0, "--timeout", 20, source=program(body))
    report = job.read_until("a cycle of 2 ranks", fd=job.stderr.fileno())
    assert report.startswith("aiompi: deadlock: ranks 0-3 wait only for one another")


def test_an_idle_pool_prints_nothing_even_with_stall_after_and_a_busy_one_does(launcher):
    body = """
        async with MPI.Pool(comm) as pool:
            if pool is not None:
                await pool.submit(abs, 1)
                print("idle", file=sys.stderr)
                await asyncio.sleep(1.5)
                print("busy", file=sys.stderr)
                await pool.submit(heartbeat)
    """
    job = launcher.start("-n", 2, "--grace", 0, "--stall-after", 1, source=program(body))
    job.read_until("idle\n", fd=job.stderr.fileno())
    assert job.read_until("busy\n", fd=job.stderr.fileno()) == "busy\n"
    job.read_until("an operation of rank 1 has waited", fd=job.stderr.fileno())


def test_a_rank_in_which_nothing_changes_stops_looking(launcher):
    body = """
        looks = []
        look = deadlock_watch.DeadlockWatch.check
        deadlock_watch.DeadlockWatch.check = lambda watch: looks.append(0) or look(watch)
        for _ in range(2):
            listener = asyncio.create_task(comm.recv())
            await asyncio.sleep(0.5)
            assert 1 <= len(looks) <= 4, looks
            looks.clear()
            await comm.send(None, 0)
            await listener
    """
    job = launcher.run(source=program(body))
    assert (job.returncode, job.err) == (0, "")


def receive(*ranks, any_of=False):
    return Need(0, ranks, any_of, True)


def collective(*ranks):
    return Need(0, ranks, False, False)


ALONE, BUSY = True, False


@pytest.mark.parametrize(
    ("blocked", "gone", "stuck"),
    [
        ({0: ([receive(1)], ALONE), 1: ([receive(0)], ALONE)}, (), {0, 1}),
        ({0: ([receive(1)], BUSY), 1: ([receive(0)], ALONE)}, (), set()),
        ({0: ([collective(1)], BUSY), 1: ([receive(0)], ALONE)}, (), set()),
        ({0: ([collective(1, 2)], BUSY), 1: ([collective(0)], BUSY)}, (), {0, 1}),
        ({0: ([receive(1), receive(2)], ALONE), 1: ([receive(0)], ALONE)}, (), set()),
        ({0: ([collective(1)], ALONE), 1: ([collective(2)], ALONE)}, (), set()),
        ({0: ([receive(any_of=True)], ALONE), 1: ([receive(0)], ALONE)}, (), set()),
        ({0: ([receive(any_of=True)], ALONE), 1: ([receive(0)], ALONE)}, (2,), {0, 1}),
        ({0: ([receive(any_of=True)], BUSY)}, (1, 2), {0}),
        ({0: ([receive(0, 1, any_of=True)], BUSY)}, (2,), set()),
        ({0: ([receive(0, any_of=True)], BUSY)}, (1, 2), set()),
    ],
)
def test_which_ranks_are_in_a_deadlock(blocked, gone, stuck):
    blocked = {rank: Blocked(*fields) for rank, fields in blocked.items()}
    assert find_deadlock(blocked, set(gone), 3) == stuck


def test_a_deadlock_of_a_blocked_thread_and_a_second_loop_is_reported(launcher):
    body = """
        from aiompi.core.blocking import block_on
        async def elsewhere():
            await comm.ssend(1, 0)
        if rank == 0:
            block_on(comm.ssend(0, 1))
        else:
            await asyncio.to_thread(asyncio.run, elsewhere())
    """
    job = launcher.start("-n", 2, "--grace", 0, "--timeout", 20, source=program(body))
    report = job.read_until("on rank 1 at", fd=job.stderr.fileno())
    assert report.startswith("aiompi: deadlock: ranks 0, 1 wait only for one another")
    assert re.search(r"ssend\(dest=1, tag=0\) on rank 0 at .*program.py:\d+", report)


def test_a_cycle_of_blocked_receives_is_reported_with_no_loop_at_all(launcher):
    source = """
        import aiompi, aiompi.diagnostics
        from aiompi.core.blocking import block_on
        aiompi.diagnostics.DEADLOCK_CHECK_INTERVAL = 0.1
        comm = block_on(aiompi.join())
        block_on(comm.recv(source=1 - comm.rank))
    """
    job = launcher.start("-n", 2, "--grace", 0, "--timeout", 20, source=source)
    assert "aiompi: deadlock" in job.read_until("a cycle of 2 ranks", fd=job.stderr.fileno())
