"""Every awaited call shares the event loop's time, also if it has nothing to wait for."""

import asyncio

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import kill, simulate

NOBODY = MPI.PROC_NULL
CALLS_WITHOUT_YIELD = 20_000


async def starving(calls):
    """The names of the calls whose repetition lets no callback run."""
    names = []
    for name, call in calls.items():
        ran = asyncio.Event()
        asyncio.get_running_loop().call_soon(ran.set)
        for _ in range(CALLS_WITHOUT_YIELD):
            await call()
            if ran.is_set():
                break
        else:
            names.append(name)
    return names


def by_name(owner, names, *args):
    return {name: lambda name=name: getattr(owner, name)(*args) for name in names.split()}


async def point_to_point(comm):
    data = np.zeros(1)
    persistent = comm.Send_init(data, NOBODY)
    inactive = await comm.Isend(data, NOBODY)
    await inactive.Wait()

    async def start(call):
        await call()
        assert persistent.Test()

    async def freed(call):
        (await call).Free()

    sends = "Send send Ssend Bsend bsend Isend isend Issend issend Irsend Ibsend ibsend"
    waits = "Waitall waitall Waitany waitany Waitsome waitsome"
    flushes = "Flush_buffer Iflush_buffer Detach_buffer"
    return await starving(
        by_name(comm, f"{sends} Recv recv Irecv irecv", data, NOBODY)
        | by_name(comm, "Probe Mprobe", NOBODY)
        | by_name(comm, "Sendrecv Isendrecv", data, NOBODY, 0, data.copy(), NOBODY)
        | by_name(comm, "Sendrecv_replace Isendrecv_replace", data, NOBODY, 0, NOBODY)
        | by_name(comm, flushes)
        | by_name(inactive, "Wait wait")
        | by_name(MPI.Request, waits, [inactive])
        | {f"{k} of none": v for k, v in by_name(MPI.Request, waits, []).items()}
        | {f"MPI.{k}": v for k, v in by_name(MPI, flushes).items()}
        | {
            "Message.Irecv": lambda: MPI.MESSAGE_NO_PROC.Irecv(data),
            "Message.irecv": MPI.MESSAGE_NO_PROC.irecv,
            "Start": lambda: start(persistent.Start),
            "Startall": lambda: start(lambda: MPI.Prequest.Startall([persistent])),
            "Startall of none": lambda: MPI.Prequest.Startall([]),
            "null request": MPI.Request,
            "null Wait": MPI.REQUEST_NULL.Wait,
            "Barrier": comm.Barrier,
            "Ibarrier": lambda: freed(comm.Ibarrier()),
            "iallreduce": lambda: freed(comm.iallreduce(1)),
            "Iagree": lambda: freed(comm.Iagree(np.ones(1, "i"))),
            "Dup": comm.Dup,
            "join": MPI.join,
        }
    )


async def one_sided(comm):
    one, old = np.ones(1, "i8"), np.empty(1, "i8")

    async def enter(block):
        async with block:
            pass

    async def post():
        await win.Post(MPI.GROUP_EMPTY)
        assert win.Test()

    def operations(rank):
        calls = (
            by_name(win, "Put Rput Get Rget Accumulate Raccumulate", one, rank)
            | by_name(win, "Get_accumulate Rget_accumulate Fetch_and_op", one, old, rank)
            | by_name(win, "Compare_and_swap", one, one, old, rank)
            | by_name(win, "Flush Flush_local", rank)
            | {"empty Put": lambda: win.Put(one[:0], rank)}
            | {"strided Put": lambda: win.Put(np.ones(4, "i8")[::2], rank)}
        )
        return {f"{name}({rank})": call for name, call in calls.items()}

    async with MPI.Win.Allocate(16, 8, comm=comm) as win, win.locked(0):
        return await starving(
            operations(0)
            | operations(NOBODY)
            | by_name(win, "Lock Unlock", NOBODY)
            | by_name(win, "Flush_all Flush_local_all Sync")
            | {"locked": lambda: enter(win.locked(NOBODY)), "Post": post, "free": MPI.WIN_NULL.free}
        )


FAMILIES = pytest.mark.parametrize("family", [point_to_point, one_sided])


@FAMILIES
@pytest.mark.ranks(1)
async def test_a_loop_of_any_call_lets_other_tasks_run(comm, family):
    assert await family(comm) == []


@FAMILIES
async def test_a_simulated_loop_of_any_call_lets_other_tasks_run(family):
    assert await simulate(family, ranks=1) == [[]]


async def test_a_loop_that_asks_for_a_known_death_lets_other_tasks_run():
    async def main(comm):
        if comm.rank == 0:
            kill(1)
            assert await comm.wait_failed() == [1]
            assert await starving({"wait_failed": comm.wait_failed}) == []
        else:
            await comm.recv()

    await simulate(main, ranks=2, on_failure="continue")


@pytest.mark.ranks(1)
async def test_a_timeout_ends_a_loop_of_updates_and_each_has_taken_effect(comm):
    one, old, calls = np.ones(1, "i8"), np.empty(1, "i8"), 0
    async with MPI.Win.Allocate(8, 8, comm=comm) as win, win.locked(0):

        async def count():
            nonlocal calls
            async with asyncio.timeout(0):
                while calls < CALLS_WITHOUT_YIELD:
                    calls += 1
                    await win.Fetch_and_op(one, old, 0)

        with pytest.raises(TimeoutError):
            await count()
        assert np.frombuffer(win.tomemory(), "i8")[0] == calls == old[0] + 1


async def test_starts_keep_their_order_and_a_cancelled_one_takes_no_message():
    async def main(comm):
        await asyncio.gather(*(comm.isend(number, 0) for number in range(1000)))
        await comm.Probe()
        requests = []

        async def post():
            async with asyncio.timeout(0):
                while len(requests) < 1000:
                    requests.append(await comm.irecv())

        with pytest.raises(TimeoutError):
            await post()
        rest = [await comm.recv() for _ in range(1000 - len(requests))]
        assert await MPI.Request.waitall(requests) + rest == list(range(1000))

    await simulate(main, ranks=1)
