"""A thread starts calls on a rank's event loop through `from_thread`."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

import aiompi as MPI

LIMIT = 20
alone = pytest.mark.ranks(1, timeout=LIMIT)


@pytest.mark.ranks(2, timeout=LIMIT)
async def test_a_thread_takes_part_in_a_collective(comm):
    def work():
        total = np.empty(3)
        future = MPI.from_thread(comm.Allreduce, np.full(3, comm.rank + 2.0), total, op=MPI.PROD)
        assert isinstance(future, concurrent.futures.Future)
        assert future.result(LIMIT) is None
        return comm.size, total.tolist()

    assert await asyncio.to_thread(work) == (2, [6, 6, 6])


def test_calls_start_in_the_order_submitted_without_waiting_for_each_other(on_a_loop):
    def work(comm):
        receives = [MPI.from_thread(comm.recv) for _ in range(200)]
        for number in range(200):
            MPI.from_thread(comm.send, number, dest=0)
        return [future.result(LIMIT) for future in receives]

    async def main():
        async with MPI.world() as comm:
            return await asyncio.to_thread(work, comm)

    assert on_a_loop(main()) == list(range(200))


@alone
async def test_the_future_has_a_plain_calls_result_or_the_error(comm):
    def work():
        assert MPI.from_thread(comm.iprobe).result(LIMIT) is False
        with pytest.raises(ValueError, match="17"):
            MPI.from_thread(comm.send, None, 17).result(LIMIT)

    await asyncio.to_thread(work)


@alone
async def test_a_request_comes_back_unawaited(comm):
    def work():
        request = MPI.from_thread(comm.irecv).result(LIMIT)
        MPI.from_thread(comm.send, "late", 0)
        return MPI.from_thread(request.wait).result(LIMIT)

    assert await asyncio.to_thread(work) == "late"


@alone
@pytest.mark.parametrize("started", [True, False])
async def test_cancelling_the_future_cancels_the_call(comm, started):
    def work():
        future = MPI.from_thread(comm.recv)
        if started:
            MPI.from_thread(comm.iprobe).result(LIMIT)
        assert future.cancel()

    await asyncio.to_thread(work)
    assert await comm.sendrecv("kept", 0) == "kept"


def test_a_call_that_is_pending_when_the_rank_leaves_fails_and_frees_its_thread():
    def submit(comm):
        future = MPI.from_thread(comm.recv)
        MPI.from_thread(comm.iprobe).result(LIMIT)
        return future

    future = MPI.run(lambda comm: asyncio.to_thread(submit, comm))
    with pytest.raises(MPI.MPIError, match="left the job"):
        future.result(0)


@alone
async def test_from_thread_refuses_the_ranks_own_loop_and_a_call_already_made(comm):
    with pytest.raises(MPI.MPIError, match="await the call"):
        MPI.from_thread(comm.barrier)
    with pytest.raises(TypeError, match="without calling it"):
        await asyncio.to_thread(lambda: MPI.from_thread(comm.send(1, 0)))


def test_from_thread_before_joining_says_how_to_join():
    with pytest.raises(MPI.MPIError, match="has not joined"):
        MPI.from_thread(MPI.COMM_WORLD.barrier)


def test_a_rank_can_run_on_a_thread_that_is_not_the_main_one():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(MPI.run, lambda comm: comm.allreduce(5)).result(LIMIT) == 5


@alone
async def test_a_future_cancelled_after_its_receive_was_matched_loses_nothing(comm):
    def submit():
        future = MPI.from_thread(comm.recv)
        MPI.from_thread(comm.iprobe).result(LIMIT)
        return future

    future = await asyncio.to_thread(submit)
    sent = await comm.isend("kept", 0)
    marker = await comm.isend(None, 0, 1)
    while not comm.iprobe(0, 1):  # the loop does not turn, so the receive can't hand over
        pass
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(future.cancel).result(LIMIT)
    assert await comm.recv(tag=0) == "kept"
    await asyncio.gather(sent, marker, comm.recv(tag=1))


def test_an_error_ends_the_job_while_a_thread_still_works(launcher):
    source = """
        import asyncio, threading, aiompi
        await aiompi.COMM_WORLD.barrier()
        asyncio.get_running_loop().run_in_executor(None, threading.Event().wait)
        raise KeyError("at once")
    """
    job = launcher.run("--timeout", LIMIT, source=source)
    assert job.returncode == 1
    assert "at once" in job.err
