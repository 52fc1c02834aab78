"""The ways into a job, in a process that has no launcher."""

import asyncio
import gc
import os
import signal
import sys
import warnings
from fractions import Fraction

import pytest
import uvloop

import aiompi as MPI


async def echo(comm, value="echo"):
    return await comm.sendrecv(value, comm.rank)


def has_joined():
    try:
        return MPI.COMM_SELF.transport(0) == "self"
    except MPI.MPIError:
        return False


def test_run_gives_main_a_world_of_one_on_uvloop_and_returns_its_result():
    async def main(comm, first, second):
        assert comm is MPI.COMM_WORLD
        assert isinstance(asyncio.get_running_loop(), uvloop.Loop)
        return comm.rank, comm.size, await echo(comm, first + second)

    assert MPI.run(main, 1, 2) == (0, 1, 3)
    assert not has_joined()


def test_run_raises_what_main_raised_and_can_be_called_again():
    async def main(comm):
        await comm.send("stale", 0)
        raise KeyError("boom")

    with pytest.raises(KeyError, match="boom"):
        MPI.run(main)
    assert MPI.run(echo) == "echo"


def test_run_says_what_it_needs_in_place_of_a_wrong_main():
    with pytest.raises(TypeError, match=r"as in run\(main\)"):
        MPI.run(echo(MPI.COMM_WORLD))
    with pytest.raises(TypeError, match="async def"):
        MPI.run(lambda comm: None)
    assert not has_joined()


async def test_run_inside_a_loop_points_to_world():
    with pytest.raises(MPI.MPIError, match=r"async with aiompi\.world"):
        MPI.run(echo)


@pytest.mark.parametrize(
    ("variable", "text"),
    [("BUDGET", "lots"), ("TRANSPORTS", "pigeon"), ("ALGORITHMS", "bcast=shouting")],
)
def test_a_bad_setting_stops_the_join_and_is_named(monkeypatch, variable, text):
    monkeypatch.setenv(f"AIOMPI_{variable}", text)
    with pytest.raises(ValueError, match=text):
        MPI.run(echo)
    assert not has_joined()


def test_before_joining_the_place_is_known_and_communicating_says_how_to_join(on_a_loop):
    for comm in MPI.COMM_WORLD, MPI.COMM_SELF:
        assert (bool(comm), comm.rank, comm.size) == (True, 0, 1)
        with pytest.raises(MPI.MPIError, match=r"aiompi\.run.*aiompi\.world.*aiompi\.join"):
            on_a_loop(comm.send(1, 0))
    assert MPI.COMM_WORLD != MPI.COMM_SELF


def test_world_and_self_do_not_share_messages():
    async def main(comm):
        await comm.send("world", 0)
        await MPI.COMM_SELF.send("self", 0)
        return await MPI.COMM_SELF.recv(), await comm.recv()

    assert MPI.run(main) == ("self", "world")


def test_an_inner_world_is_the_outer_one_and_does_not_leave_it(on_a_loop):
    async def main():
        async with MPI.world() as outer:
            async with MPI.world() as inner:
                await inner.send("kept", 0)
            assert await outer.recv() == "kept"
        assert not has_joined()

    on_a_loop(main())


def test_joining_twice_gives_the_same_world_and_one_leave_ends_it(on_a_loop):
    async def main():
        await MPI.leave()
        await (await MPI.join()).send("kept", 0)
        assert await (await MPI.join()).recv() == "kept"
        await MPI.leave()
        assert not has_joined()

    on_a_loop(main())


def test_leaves_at_the_same_time_do_not_join_again(on_a_loop):
    async def main():
        await echo(await MPI.join())
        await asyncio.gather(MPI.leave(), MPI.leave())
        assert not has_joined()
        assert MPI.stats()["self.p2p.sends"] == 1

    on_a_loop(main())


def test_a_rank_moves_to_the_next_loop_that_joins(on_a_loop):
    async def first():
        await (await MPI.join()).send("kept", 0)

    async def second():
        return await (await MPI.join()).recv()

    on_a_loop(first())
    assert on_a_loop(second()) == "kept"
    on_a_loop(MPI.leave())
    assert not has_joined()


def test_leaving_gives_back_every_task_descriptor_and_hook(on_a_loop, monkeypatch):
    monkeypatch.setenv("AIOMPI_TRANSPORTS", "shm,tcp")

    def state():
        gc.collect()
        return (
            {task for task in asyncio.all_tasks() if not task.cancelling()},
            sorted(os.listdir("/proc/self/fd")),
            list(warnings.filters),
            sys.unraisablehook,
            signal.getsignal(signal.SIGTERM),
        )

    async def main():
        before = state()
        async with MPI.world() as comm:
            await echo(comm)
            assert state() != before
        assert state() == before

    on_a_loop(main())


def test_counters_can_be_read_after_leaving_and_start_anew_with_each_join():
    async def main(comm):
        at_start = MPI.stats()
        await comm.Sendrecv(bytes(5), 0, recvbuf=bytearray(5))
        return at_start

    for _ in range(2):
        at_start = MPI.run(main)
        assert set(at_start.values()) == {0, -1}
        assert (MPI.stats()["self.p2p.sends"], MPI.stats()["self.p2p.bytes"]) == (1, 5)
        assert {key.partition(".")[0] for key in at_start} == {"self", "shm", "tcp", "ofi"}
        assert MPI.stats().keys() == at_start.keys()


def test_run_can_refuse_pickle_for_that_run_alone():
    with pytest.raises(TypeError, match="allow_pickle"):
        MPI.run(echo, Fraction(1, 3), allow_pickle=False)
    assert MPI.run(echo, {"plain": [1]}, allow_pickle=False) == {"plain": [1]}
    assert MPI.run(echo, Fraction(1, 3)) == Fraction(1, 3)


def test_an_inner_world_can_refuse_pickle_for_its_block():
    async def main(comm):
        async with MPI.world(allow_pickle=False):
            with pytest.raises(TypeError, match="allow_pickle"):
                await echo(comm, Fraction(1, 3))
        return await echo(comm, Fraction(1, 3))

    assert MPI.run(main) == Fraction(1, 3)


def test_joining_again_cannot_allow_pickle_once_it_is_refused():
    async def main(comm):
        await MPI.join(allow_pickle=True)
        async with MPI.world(allow_pickle=True):
            await echo(comm, Fraction(1, 3))

    with pytest.raises(TypeError, match="allow_pickle"):
        MPI.run(main, allow_pickle=False)


def test_a_loop_that_closes_while_the_rank_polls_leaves_no_warning(caplog, recwarn):
    async def main():
        await echo(await MPI.join())

    for turns in (0, 1):
        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
        # As a message does that arrives after asyncio.run has cancelled every task.
        engine = MPI.COMM_WORLD._known().engine
        engine.detach()
        loop.run_until_complete(asyncio.sleep(0))
        engine.attach(loop)
        engine.add_job(lambda: 2)  # an idle job, which keeps the task from ending
        for _ in range(turns):
            loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        engine.jobs.clear()
        asyncio.run(MPI.leave())
        gc.collect()
    assert (caplog.messages, list(recwarn)) == ([], [])
