"""What `simulate` promises about results, seeds, time, hosts and settings."""

import asyncio
import logging
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import uvloop

import aiompi
from aiompi.testing import kill, simulate

ARRIVALS = """
async def arrivals(comm):
    if comm.rank:
        await comm.send(comm.rank, 0)
        await comm.allreduce(await asyncio.to_thread(int), tag="words")
        return aiompi.Get_processor_name(), asyncio.get_running_loop().time()
    order = [await comm.recv() for _ in range(1, comm.size)]
    await comm.allreduce(0, tag="words")
    return order
"""


def now():
    return asyncio.get_running_loop().time()


async def host(comm):
    return int(aiompi.Get_processor_name().rpartition("-")[2])


async def test_results_come_in_rank_order_and_main_gets_its_arguments():
    async def main(comm, base):
        return base + comm.rank, await comm.allreduce(1)

    assert await simulate(main, 10, ranks=3) == [(10, 3), (11, 3), (12, 3)]


async def test_the_predefined_names_mean_the_simulated_rank():
    async def main(comm):
        async with aiompi.world() as world:
            for _ in range(world.rank):
                await aiompi.COMM_SELF.sendrecv("note", 0)
        await aiompi.leave()
        await (await aiompi.join()).barrier()
        return aiompi.COMM_WORLD.rank, aiompi.stats()["self.p2p.sends"], comm.transport(0)

    assert await simulate(main, ranks=3) == [(0, 0, "self"), (1, 1, "sim"), (2, 2, "sim")]
    assert aiompi.COMM_WORLD.size == 1


def test_one_seed_gives_one_run_in_any_process():
    source = (
        f"import asyncio, aiompi\n{ARRIVALS}\n"
        "print(asyncio.run(aiompi.testing.simulate(arrivals, ranks=9, seed=5)))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", source], env=os.environ | {"PYTHONHASHSEED": salt}, timeout=60
        )
        for salt in ("1", "2")
    }
    assert len(outputs) == 1


@pytest.mark.parametrize("latency", [None, 1.0])
async def test_seeds_reach_every_order_of_arrival(latency):
    async def main(comm):
        if comm.rank:
            return await comm.send(comm.rank, 0)
        return tuple([await comm.recv() for _ in range(3)])

    runs = [await simulate(main, ranks=4, seed=seed, latency=latency) for seed in range(40)]
    assert len({results[0] for results in runs}) == 6


async def test_a_rank_keeps_asyncios_order_while_the_seed_orders_the_ranks():
    async def main(comm, log):
        async def note(number):
            log.append((comm.rank, number))

        await asyncio.gather(*map(note, range(3)))

    firsts = set()
    for seed in range(8):
        await simulate(main, log := [], ranks=2, seed=seed, latency=0)
        firsts.add(log[0][0])
        assert [number for rank, number in log if rank == 1] == [0, 1, 2]
    assert firsts == {0, 1}


async def test_sleeps_and_timeouts_take_virtual_time():
    async def main(comm):
        await asyncio.sleep(86400)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(3600):
                await comm.recv()
        for _ in range(200):
            async with asyncio.timeout(1e6):  # a cancelled timer must not move the clock
                await asyncio.sleep(1)
        return now()

    assert await simulate(main, ranks=2, latency=0) == [90200, 90200]


@pytest.mark.parametrize("env", [{}, {"AIOMPI_RING_SIZE": "4K"}])
async def test_with_a_latency_time_counts_the_hops(env):
    async def main(comm):
        for _ in range(5 * (comm.rank > 0)):
            await comm.recv(source=comm.rank - 1)
        for _ in range(5 * (comm.rank < comm.size - 1)):
            await comm.send(bytes(4000), comm.rank + 1)
        return now()

    assert await simulate(main, ranks=6, latency=0.25, env=env) == [0.25 * n for n in range(6)]


async def test_work_in_many_slices_takes_no_time():
    async def main(comm):
        await comm.sendrecv(np.zeros(4000), comm.rank)
        await comm.Allreduce(np.ones(4000), np.empty(4000))
        return now()

    assert await simulate(main, ranks=2, latency=0, env={"AIOMPI_SLICE_SIZE": 64}) == [0, 0]


async def test_hosts_are_given_or_counted_or_chosen_by_the_seed():
    assert await simulate(host, ranks=4, hosts=[7, 2, 7, 2]) == [7, 2, 7, 2]
    counted = {tuple(await simulate(host, ranks=6, hosts=2, seed=seed)) for seed in range(24)}
    assert {(0, 0, 0, 1, 1, 1), (0, 1, 0, 1, 0, 1)} < counted
    assert {frozenset(hosts) for hosts in counted} == {frozenset({0, 1})}
    chosen = {len(set(await simulate(host, ranks=6, seed=seed))) for seed in range(24)}
    assert {1, 2, 6} <= chosen


async def test_ranks_on_one_host_are_nearer():
    async def main(comm):
        for _ in range(50):
            await comm.sendrecv(None, 1 - comm.rank)
        return now()

    (near, _), (far, _) = [await simulate(main, ranks=2, hosts=count) for count in (1, 2)]
    assert 3 * near < far


async def test_a_full_connection_holds_its_sender_back_and_loses_nothing():
    async def main(comm):
        data = np.arange(100_000.0)
        if comm.rank == 0:
            await comm.Send(data, 1)
            return aiompi.stats()["sim.p2p.buffer_retries"] > 0
        await comm.Recv(copy := np.empty_like(data), 0)
        return np.array_equal(copy, data)

    assert await simulate(main, ranks=2, env={"AIOMPI_RING_SIZE": "4K"}) == [True, True]
    assert "AIOMPI_RING_SIZE" not in os.environ


async def test_pickle_can_be_refused():
    async def main(comm):
        await comm.sendrecv(range(3), 0)

    await simulate(main, ranks=1)
    with pytest.raises(aiompi.MPIError, match="pickle"):
        await simulate(main, ranks=1, allow_pickle=False)


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"ranks": 0}, "ranks=0: expected at least 1"),
        ({"ranks": 2.5}, "ranks=2.5: expected a whole number"),
        ({"seed": None}, "seed=None"),
        ({"hosts": [0]}, "one for each of 2 ranks"),
        ({"hosts": 0}, "hosts=0"),
        ({"latency": -1}, "latency=-1"),
        ({"timeout": 0}, "timeout=0"),
        ({"on_failure": "retry"}, "on_failure='retry'"),
        ({"env": {"HOME": "/"}}, "only AIOMPI_"),
        ({"env": {"AIOMPI_EAGER_LIMIT": "lots"}}, "AIOMPI_EAGER_LIMIT='lots'"),
        ({"env": {"AIOMPI_ALGORITHMS": "allreduce=magic"}}, "magic"),
    ],
)
async def test_a_bad_argument_is_named(keywords, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        await simulate(host, **{"ranks": 2} | keywords)


async def test_main_must_be_an_async_function():
    with pytest.raises(TypeError, match="the function itself"):
        await simulate(host(None), ranks=1)
    with pytest.raises(TypeError, match="async def"):
        await simulate(lambda comm: 1, ranks=1)


async def test_an_exception_ends_the_run_and_names_its_rank_and_seed(caplog):
    error, unwound = KeyError("mine"), []

    async def main(comm):
        try:
            await comm.barrier()
            if comm.rank == 2:
                await asyncio.sleep(1)
                raise error
            await asyncio.wait([await comm.irecv(), await comm.ibarrier()])
        finally:
            await asyncio.sleep(1)
            unwound.append(comm.rank)

    with pytest.raises(KeyError) as caught:
        await simulate(main, ranks=4, seed=7)
    assert caught.value is error
    assert error.__notes__ == ["on rank 2 of a simulation with ranks=4, seed=7"]
    assert sorted(unwound) == [0, 1, 2, 3]
    assert not caplog.records


@pytest.mark.parametrize("ending", [SystemExit(3), asyncio.CancelledError()])
async def test_what_would_end_the_caller_is_raised_as_an_error(ending):
    async def main(comm):
        raise ending

    with pytest.raises(aiompi.MPIError, match="rank 0 ended with") as caught:
        await simulate(main, ranks=1)
    assert caught.value.__cause__ is ending


async def test_abort_ends_only_the_simulation():
    async def main(comm):
        if comm.rank == 1:
            comm.Abort(4)
        await comm.barrier()

    with pytest.raises(aiompi.MPIError, match=r"rank 1 called Abort\(4\)"):
        await simulate(main, ranks=3)


@pytest.mark.parametrize("call", [lambda comm: comm.send(1, 0), lambda comm: comm.Barrier()])
async def test_a_forgotten_await_fails_the_run(call):
    async def main(comm):
        call(comm)

    with pytest.raises(aiompi.MPIError, match=r"\(...\) was never awaited, near .*test_simulate"):
        await simulate(main, ranks=1)


@pytest.mark.parametrize("seed", range(4))
async def test_leaving_flushes_and_then_the_rank_is_gone(seed):
    async def main(comm):
        if comm.rank == 0:
            await comm.isend(bytes(200_000), 1)
            return None
        await asyncio.sleep(comm.rank % 2)  # rank 2 is waiting already, and rank 3 is not
        taken = len(await comm.recv(source=0)) if comm.rank == 1 else None
        with pytest.raises(aiompi.PeerLeftError):
            await comm.recv(source=0)
        with pytest.raises(aiompi.PeerLeftError):
            await comm.send(1, 0)
        return taken

    assert await simulate(main, ranks=4, seed=seed) == [None, 200_000, None, None]


@pytest.mark.parametrize("seed", range(4))
async def test_a_rank_that_has_sent_to_itself_and_to_others_can_leave(seed):
    async def main(comm):
        for peer in (comm.rank, 1 - comm.rank):
            await comm.sendrecv(None, peer, source=peer)
        await comm.isend(bytes(100_000), comm.rank)

    assert await simulate(main, ranks=2, seed=seed) == [None, None]


async def test_a_send_to_a_rank_that_has_only_just_left_says_so():
    async def main(comm):
        if comm.rank:
            await asyncio.sleep(0.001)
            with pytest.raises(aiompi.PeerLeftError):
                await comm.send(1, 0)

    await simulate(main, ranks=2)


async def test_what_was_never_received_is_logged(caplog):
    async def main(comm):
        await comm.send("lost", 1, tag=3) if comm.rank == 0 else await comm.probe()

    with caplog.at_level(logging.WARNING):
        await simulate(main, ranks=2)
    assert caplog.messages == [
        "rank 1 left, and never received 1 message: 1 from rank 0 with tag 3"
    ]


async def test_tasks_and_generators_that_a_rank_leaves_behind_are_ended():
    ended, kept = [], []

    async def numbers():
        try:
            yield 1
        finally:
            ended.append("generator")

    async def main(comm):
        kept.append(numbers())
        await anext(kept[0])
        kept.append(asyncio.create_task(asyncio.Event().wait()))

    await simulate(main, ranks=1)
    assert (ended, kept[1].cancelled()) == (["generator"], True)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("killer", [0, 1])
async def test_survivors_get_a_killed_ranks_last_words_and_then_see_it_dead(seed, killer):
    async def main(comm):
        if comm.rank == 1:
            await comm.send("last words", 0)
        else:
            await asyncio.sleep(1)
        if comm.rank == killer:
            kill(1)
        if comm.rank == 1:
            await asyncio.Event().wait()
        dead = await comm.wait_failed()
        return dead, await comm.recv(source=1) if comm.rank == 0 else None

    first, killed, last = await simulate(main, ranks=3, seed=seed, on_failure="continue")
    assert (first, killed.ranks, last) == (([1], "last words"), [1], ([1], None))
    with pytest.raises(aiompi.ProcFailedError, match="rank 1 was killed"):
        await simulate(main, ranks=3, seed=seed)


def test_kill_needs_a_rank():
    with pytest.raises(aiompi.MPIError, match="has joined its job"):
        kill(0)


async def test_a_call_in_a_thread_is_no_deadlock_and_outruns_no_timeout():
    def work():
        time.sleep(0.01)
        return aiompi.COMM_WORLD.rank

    async def main(comm):
        with pytest.raises(ZeroDivisionError):
            await asyncio.to_thread(divmod, 1, 0)
        return await comm.allreduce(await asyncio.wait_for(asyncio.to_thread(work), 0.001))

    assert await simulate(main, ranks=3) == [3, 3, 3]


async def test_a_thread_may_communicate_through_its_rank():
    async def main(comm):
        return await asyncio.to_thread(lambda: aiompi.from_thread(comm.allreduce, 1).result())

    assert await simulate(main, ranks=3) == [3, 3, 3]


async def test_a_thread_may_wait_for_its_loop():
    async def main(comm):
        released = threading.Event()
        asyncio.get_running_loop().call_later(0.01, released.set)
        return await asyncio.to_thread(released.wait, 30)

    assert await simulate(main, ranks=1) == [True]


async def test_real_io_is_refused_in_plain_words():
    async def main(comm):
        await asyncio.create_subprocess_exec("true")

    with pytest.raises(aiompi.MPIError, match="a simulation has no sockets"):
        await simulate(main, ranks=1)


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
@pytest.mark.parametrize("style", ["sleeps", "polls"])
def test_cancelling_stops_every_rank_and_leaves_no_thread(new_loop, style):
    unwound = []

    async def main(comm, started):
        await comm.barrier()
        await asyncio.to_thread(int)
        try:
            started()
            while not comm.iprobe():
                if style == "sleeps" or comm.rank == 0:
                    await asyncio.sleep(1)
        finally:
            unwound.append(comm.rank)

    async def caller():
        loop, started = asyncio.get_running_loop(), asyncio.Semaphore(0)
        task = loop.create_task(
            simulate(main, lambda: loop.call_soon_threadsafe(started.release), ranks=3)
        )
        for _ in range(3):
            await started.acquire()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    threads = set(threading.enumerate())
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(caller())
    assert sorted(unwound) == [0, 1, 2]
    assert set(threading.enumerate()) <= threads


async def test_simulations_run_side_by_side():
    async def main(comm):
        return await comm.allreduce(1)

    hook = sys.unraisablehook
    runs = await asyncio.gather(*(simulate(main, ranks=size) for size in (2, 3, 4)))
    assert runs == [[2] * 2, [3] * 3, [4] * 4]
    assert sys.unraisablehook == hook


async def test_a_real_rank_can_simulate_and_keeps_its_own_world():
    async def main(comm):
        return await aiompi.COMM_WORLD.allreduce(1)

    async def real_rank():
        async with aiompi.world() as comm:
            assert await simulate(main, ranks=3) == [3, 3, 3]
            assert await main(comm) == 1
            comm.send(1, 0)

    with pytest.raises(aiompi.MPIError, match="never awaited"):
        await real_rank()


async def test_world_and_join_refuse_pickles_as_on_a_real_rank():
    async def main(comm):
        async with aiompi.world(allow_pickle=False):
            with pytest.raises(TypeError, match="pickle"):
                await comm.send(range(1), 0)
        assert await comm.sendrecv(range(1), 0) == range(1)
        await aiompi.join(allow_pickle=False)
        with pytest.raises(TypeError, match="pickle"):
            await comm.send(range(1), 0)

    await simulate(main, ranks=1)
