"""The bootstrap interface, as ranks of the real launcher see it."""

import os
import signal
import textwrap

import pytest

HELPERS = """
import asyncio, select
link = bootstrap.current()
def enter(card=b""):
    asyncio.run(link.enter(card, list))
def notices(count):
    found = []
    while len(found) < count:
        select.select([link.fileno()], [], [])
        found += link.poll()
    return sorted(map(tuple, found))
"""


@pytest.fixture
def run(launcher):
    return lambda ranks, source, *flags: launcher.run(
        "-n", ranks, *flags, source=HELPERS + textwrap.dedent(source)
    )


def test_each_session_has_its_own_cards_and_secret_on_any_loop(run):
    source = """
        import uvloop
        for session in range(20):
            card = lambda rank: bytes([session, rank]) * (rank * 700)
            (uvloop.run if session % 2 else asyncio.run)(link.enter(card(rank), list))
            assert [link.card(peer) for peer in range(size)] == [*map(card, range(size))]
            print(link.job, link.local_size, link.secret().hex())
            link.leave(clean=True)
    """
    job = run(3, source)
    assert (job.returncode, job.err) == (0, "")
    assert [job.lines.count(line) for line in set(job.lines)] == [3] * 20


def test_notices_say_how_a_peer_went_and_belong_to_their_session(run):
    source = """
        enter()
        if rank == 0:
            select.select([link.fileno()], [], [])
        link.leave(clean=False)
        enter()
        if rank == 0:
            print(notices(2))
        link.leave(clean=rank != 2)
    """
    job = run(3, source)
    assert (job.returncode, job.out, job.err) == (0, "[(1, 'left'), (2, 'died')]\n", "")


def test_a_rank_that_never_joins_is_named_to_those_who_wait(run):
    job = run(2, "enter() if rank == 0 else None")
    assert job.returncode == 1
    assert "PeerLeftError: rank 0 can't join the job: rank 1 exited without joining" in job.err


def test_a_cancelled_enter_can_be_tried_again(run, tmp_path):
    source = """
        async def give_up():
            attempt = asyncio.create_task(link.enter(b"stale", list))
            await asyncio.sleep(0)
            attempt.cancel()
            await asyncio.wait([attempt])
        if rank == 0:
            asyncio.run(give_up())
        open("turn", "w" if rank == 0 else "r").close()
        enter(b"fresh")
        print(link.card(1 - rank))
        link.leave(clean=True)
    """
    os.mkfifo(tmp_path / "turn")
    assert run(2, source).lines == ["b'fresh'"] * 2


def test_an_enter_that_is_cancelled_too_late_counts_as_leaving(run, tmp_path):
    source = """
        async def give_up():
            attempt = asyncio.create_task(link.enter(b"", list))
            await asyncio.sleep(0)
            open("waiting", "w").close()
            open("turn").close()
            attempt.cancel()
            await asyncio.wait([attempt])
        if rank == 0:
            asyncio.run(give_up())
        else:
            open("waiting").close()  # or rank 0 may enter last, and never have to wait
            enter()
            open("turn", "w").close()
            print(notices(1))
            link.leave(clean=True)
        enter(b"again")
        print(link.card(1 - rank))
        link.leave(clean=True)
    """
    os.mkfifo(tmp_path / "waiting")
    os.mkfifo(tmp_path / "turn")
    assert run(2, source).lines == ["[(0, 'died')]", "b'again'", "b'again'"]


def test_vanishing_from_a_session_is_a_failure_even_with_status_0(run):
    job = run(2, "enter(); os._exit(0) if rank == 1 else forever()")
    assert job.returncode == 1
    assert job.err == "aiompi: rank 1 exited with status 0 without leaving the job\n"


def test_the_cause_is_shown_first_even_if_its_rank_is_slow_to_unwind(run):
    source = """
        from aiompi.errors import ProcFailedError
        enter()
        if rank == 0:
            raise ProcFailedError("recv failed", [notices(1)[0][0]])
        try:
            raise KeyError("boom")
        finally:
            link.leave(clean=False)
            forever()
    """
    job = run(2, source)
    assert job.returncode == 1
    assert job.err.startswith("aiompi: rank 1 left the job with an exception\nTraceback")
    assert job.err.index("KeyError: 'boom'") < job.err.index("aiompi: rank 0 failed")


@pytest.mark.parametrize("status", [0, 5])
def test_under_continue_survivors_go_on_and_rank_0_gives_the_status(run, status):
    source = f"""
        enter()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        print(notices(1))
        link.leave(clean=True)
        sys.exit({status})
    """
    job = run(2, source, "--on-failure", "continue")
    assert (job.returncode, job.out) == (status, "[(1, 'died')]\n")
    assert job.err.startswith("aiompi: rank 1 was killed by SIGKILL\n")


def test_the_stall_report_says_who_has_not_joined_and_where_it_is(launcher):
    source = """
        def dawdle():
            print("ready")
            forever()
        async def join():
            asyncio.get_running_loop().call_soon(print, "ready")
            await link.enter(b"", list)
        asyncio.run(join()) if rank == 0 else dawdle()
    """
    job = launcher.start("-n", 2, source=HELPERS + textwrap.dedent(source))
    job.read_until("ready\n", 2)
    job.send_signal(signal.SIGQUIT)
    assert job.finish().returncode == 131
    assert job.err.startswith("aiompi: ending the job on SIGQUIT\nrank 1: has not joined the job\n")
    assert "\nrank 0: waiting for rank 1 to join\n" in job.err
    assert "in dawdle" in job.err


def test_after_the_first_leave_a_rank_hears_only_of_those_that_it_watches(run, tmp_path):
    source = """
        enter()
        if rank == 0:
            print(notices(1), repr(link.state_of(3)))
            open("turn2", "w").close()
            print(notices(1), link.state_of(2))
        elif rank > 1:
            open(f"turn{rank}").close()
        link.leave(clean=True)
        if rank == 2:
            link.state_of(0)  # the launcher has handled the leave
            open("turn3", "w").close()
    """
    os.mkfifo(tmp_path / "turn2")
    os.mkfifo(tmp_path / "turn3")
    job = run(4, source)
    assert (job.out, job.err) == ("[(1, 'left')] ''\n[(3, 'left')] left\n", "")


def test_a_rank_that_left_second_and_refuses_a_busy_rank_does_not_count_as_dead(launcher, tmp_path):
    source = """
        import os, time
        import aiompi as MPI
        from aiompi._util.syscalls import ExitWatch
        from aiompi.core.peer import NOTICE_WAIT, REFUSED

        async def main(comm):
            if comm.rank:
                with open(f"turn{comm.rank}", "w") as turn:
                    print(os.getpid(), file=turn)
                return
            comm.iprobe()  # uses up the read of notices that joining has scheduled
            for number in (1, 2):  # without the event loop, so that no notice is read
                with open(f"turn{number}") as turn:
                    pid = int(turn.read())
                try:
                    ExitWatch(pid).wait(20)
                except ProcessLookupError:
                    pass
            # As if a connection had been refused just before the two notices came.
            comm._live().rank_map.peer(2).closed(REFUSED)
            time.sleep(NOTICE_WAIT)
            try:
                await comm.recv(source=2)
            except MPI.MPIError as error:
                print(type(error).__name__)

        MPI.run(main)
    """
    os.mkfifo(tmp_path / "turn1")
    os.mkfifo(tmp_path / "turn2")
    job = launcher.run("-n", 3, source=source, env={"AIOMPI_PROGRESS": "off"})
    assert (job.out, job.err) == ("PeerLeftError\n", "")
