"""What a simulation says when it can't go on, and the loops that only look as if it couldn't."""

import asyncio
import inspect
import re
import threading

import pytest

import aiompi
from aiompi.testing import simulate
from aiompi.testing.simulation import entry, scheduler


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


async def report(main, **keywords):
    with pytest.raises(aiompi.DeadlockError) as caught:
        await simulate(main, **keywords)
    return str(caught.value).splitlines()


async def test_the_cycle_comes_first_and_alike_ranks_come_together():
    async def main(comm):
        if comm.rank in (1, 2):
            await comm.recv(source=3 - comm.rank, tag=1)
        elif comm.rank == 4:
            await asyncio.Event().wait()
        elif comm.rank != 5:
            await comm.recv(source=1, tag=2)

    headline, *lines = await report(main, ranks=1024, seed=3)
    assert headline.startswith("no rank can go on (ranks=1024, seed=3, ")
    assert lines == [
        "a cycle of 2 ranks: 1 -> 2 -> 1",
        f"  rank 1 waits for rank 2: recv(source=2, tag=1) on rank 1 at {line_of(main, 'tag=1')}",
        f"  rank 2 waits for rank 1: recv(source=1, tag=1) on rank 2 at {line_of(main, 'tag=1')}",
        "rank 4:",
        f"  waits outside aiompi at {line_of(main, 'Event')}",
        "ranks 0, 3, 6-1023, each like rank 0:",
        f"  recv(source=1, tag=2) on rank 0 at {line_of(main, 'tag=2')}; needs rank 1 of the world",
        "rank 5: already left",
    ]


async def test_strict_exposes_a_ring_that_relies_on_buffering():
    async def main(comm):
        await comm.send(1, (comm.rank + 1) % comm.size)
        await comm.recv()

    await simulate(main, ranks=100)
    lines = await report(main, ranks=100, strict=True)
    assert "strict=True" in lines[0]
    assert lines[1] == "a cycle of 100 ranks: 0 -> 1 -> 2 -> 3 -> 4 -> 5 -> 6 -> ... -> 99 -> 0"
    assert lines[2].endswith(f"send(dest=1, tag=0) on rank 0 at {line_of(main, 'send')}")
    assert len(lines) < 25


async def test_a_rank_that_misses_a_collective_is_in_the_cycle():
    async def main(comm):
        if comm.rank == 3:
            await comm.recv(source=0)
        await comm.Barrier()

    lines = await report(main, ranks=8)
    assert re.fullmatch(r"a cycle of \d ranks: .*\b3\b.*", lines[1])
    assert any("Barrier(" in line and line_of(main, "Barrier") in line for line in lines)


async def test_a_wrong_tag_shows_beside_the_rank_that_cannot_finish_leaving():
    async def main(comm):
        if comm.rank == 0:
            await comm.isend(bytes(100_000), 1, tag=1)
        else:
            await comm.recv(tag=2)

    text = "\n".join(await report(main, ranks=2))
    assert "has returned, and waits for its sends to be taken" in text
    assert line_of(main, "isend") in text
    assert "rank 1 has not received 1 message: 1 from rank 0 with tag 1" in text


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("yields", [False, True])
async def test_loops_that_poll_let_the_other_ranks_answer(seed, yields):
    async def main(comm):
        right, left, laps = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size, []
        for lap in range(3):
            if comm.rank == 0:
                await comm.send(lap, right)
            request = await comm.irecv(source=left)
            while not request.Test():
                if yields:
                    await asyncio.sleep(0)
            laps.append(request.result())
            if comm.rank:
                await comm.send(lap, right)
        return laps, asyncio.get_running_loop().time()

    threads = set(threading.enumerate())
    results = await simulate(main, ranks=3, seed=seed)
    assert [laps for laps, _ in results] == [[0, 1, 2]] * 3
    assert await simulate(main, ranks=3, seed=seed) == results
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("yields", [False, True])
async def test_a_loop_that_polls_lets_time_pass(yields):
    async def main(comm):
        if comm.rank == 0:
            await asyncio.sleep(0.01)
            await comm.send("late", 1)
            return None
        while not comm.iprobe():
            if yields:
                await asyncio.sleep(0)
        return await comm.recv()

    assert await simulate(main, ranks=2) == [None, "late"]


async def test_loops_that_poll_for_nothing_are_a_deadlock(monkeypatch):
    monkeypatch.setattr(scheduler, "STEPS_PER_CHECK", 50)

    async def main(comm):
        while not comm.iprobe():
            if comm.rank == 1:
                await asyncio.sleep(0)

    assert (await report(main, ranks=1))[1:] == [
        "rank 0:",
        f"  polls in a loop at {line_of(main, 'iprobe')}",
    ]
    assert f"  keeps yielding at {line_of(main, 'sleep')}" in await report(main, ranks=3)


async def test_a_loop_on_sleep_zero_alone_is_a_deadlock(monkeypatch):
    monkeypatch.setattr(scheduler, "STEPS_PER_CHECK", 50)

    async def main(comm):
        while True:
            await asyncio.sleep(0)

    assert (await report(main, ranks=2))[2] == f"  keeps yielding at {line_of(main, 'sleep')}"


async def test_the_timeout_ends_a_run_that_goes_on_for_ever():
    async def main(comm):
        while comm.rank:
            await asyncio.sleep(1)
        await comm.recv(source=1)

    with pytest.raises(TimeoutError, match=r"within 0\.3 s of real time") as caught:
        await simulate(main, ranks=2, timeout=0.3)
    assert line_of(main, "recv") in str(caught.value)


async def test_the_timeout_interrupts_a_rank_that_never_yields(monkeypatch):
    monkeypatch.setattr(entry, "STOP_TIMEOUT", 0.1)

    async def main(comm):
        request = await comm.irecv()
        while not request.done():
            pass

    threads = set(threading.enumerate())
    with pytest.raises(TimeoutError, match=r"blocks its event loop at .*test_simulate_deadlock"):
        await simulate(main, ranks=1, timeout=0.3)
    assert set(threading.enumerate()) <= threads
