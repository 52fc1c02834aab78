"""What the progress thread does, and must not do, while the program makes no call."""

import asyncio
import gc
import os
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import aiompi as MPI
from aiompi.core import progress_thread
from aiompi.leaf import lock

LIMIT = 30
on_both = pytest.mark.parametrize(
    (),
    [
        pytest.param(
            marks=pytest.mark.ranks(2, timeout=LIMIT, env={"AIOMPI_TRANSPORTS": name}), id=name
        )
        for name in ("shm", "tcp")
    ],
)
pair = pytest.mark.ranks(2, timeout=LIMIT)
threads_seen = set()


def compute_until(condition):
    """Block the loop. Only the progress thread can make the condition true."""
    while not condition():
        time.sleep(0.001)


def note_thread(value=None):
    threads_seen.add(threading.get_ident())
    return value


class Noted:
    def __reduce__(self):
        return note_thread, (1,)


@on_both
async def test_transfers_and_new_connections_complete_while_both_ranks_compute(comm):
    ours, theirs, total = np.full(2 << 20, comm.rank + 1.0), np.zeros(2 << 20), np.zeros(2 << 20)
    interval = 0.005  # Python's default. The thread may have shortened it already.
    with lock.held:
        thresholds = gc.get_threshold()
    requests = [
        await comm.Isend(ours, 1 - comm.rank),
        await comm.Irecv(theirs, 1 - comm.rank),
        await comm.Iallreduce(ours, total),
        await comm.ibcast("text"),
    ]
    compute_until(lambda: all(request.done() for request in requests))
    assert (theirs == 2 - comm.rank).all()
    assert (total == 3).all()
    assert (await MPI.Request.waitall(requests))[-1] == "text"
    compute_until(lambda: (sys.getswitchinterval(), gc.get_threshold()) == (interval, thresholds))


@on_both
async def test_a_busy_target_answers_one_sided_requests(comm):
    memory, value = np.array([0.0, 7.0]), np.zeros(1)
    async with await MPI.Win.Create(memory, 8, comm=comm) as win:
        if comm.rank == 0:
            async with win.locked(1):
                await win.Get(value, 1, target=1)
                await win.Flush(1)
                await win.Accumulate(value, 1, target=0)
        else:
            compute_until(lambda: memory[0])
            assert memory[0] == 7


@pair
async def test_the_programs_code_waits_for_its_thread_and_holds_up_nothing_else(comm):
    def add(x, y, datatype):
        np.frombuffer(y)[:] += note_thread(np.frombuffer(x))

    def steps(request):
        yield request
        note_thread()

    threads_seen.clear()
    op, total, other = MPI.Op.Create(add), np.zeros(1), 1 - comm.rank
    await comm.barrier()
    received = await comm.irecv(source=other)
    received.add_done_callback(note_thread)
    last = await comm.irecv(source=other, tag=1)
    if comm.rank == 1:
        await comm.recv(source=0, tag=2)  # so that rank 0 has none of the operands at first
    requests = [
        await comm.Iallreduce(np.ones(1), total, op),
        await comm.iallreduce(Noted(), op=lambda x, y: note_thread(x + y)),
        await comm.iallgather(Noted()),
        MPI.request_from(steps(received), comm),
        await comm.isend(Noted(), other),
        await comm.isend(None, other, 1),
    ]
    if comm.rank == 0:
        requests.append(await comm.Isend(b"", 1, 3))
        requests.append(await comm.isend(None, 1, 2))
        compute_until(last.done)
    else:
        await comm.Recv(bytearray(), 0, 3)
    assert (await MPI.Request.waitall([received, last, *requests]))[:5] == [
        1,
        None,
        None,
        2,
        [1, 1],
    ]
    assert (total[0], threads_seen) == (2, {threading.get_ident()})


class Finalized:
    __del__ = note_thread


class FinalizedArray(Finalized, np.ndarray):
    pass


class FinalizedBytes(Finalized, bytearray):
    pass


@on_both
async def test_the_finalizers_of_buffers_never_run_on_it(comm):
    def buffers():
        plain = np.ones(1 << 17), np.ones((2, 1 << 17))[1]
        finalizers.extend(weakref.finalize(each, note_thread) for each in plain)
        strided = np.asarray(FinalizedArray(1 << 18))[::2]
        return FinalizedArray(1 << 17), memoryview(FinalizedBytes(1 << 20)), strided, *plain

    async def start():
        for each in buffers():
            (await comm.Isend(each, 1)).Free()

    if comm.rank == 1:
        await comm.recv(source=0, tag=1)
        for _ in range(5):
            await comm.Recv([bytearray(1 << 20), MPI.BYTE], 0)
        await comm.send(None, 0)
        return
    threads_seen.clear()
    finalizers, request = [], await comm.irecv(source=1)
    await start()
    await comm.send(None, 1, 1)
    compute_until(request.done)
    if not lock.__file__.endswith(".py"):  # then they need no call
        compute_until(lambda: not any(each.alive for each in finalizers))
    await request
    while any(each.alive for each in finalizers):
        await asyncio.sleep(0.001)
    assert threads_seen == {threading.get_ident()}


def test_it_is_no_thread_of_the_process_during_a_fork(launcher):
    """Python counts them as `after_in_parent` begins, and warns from 3.12 on."""
    source = """
        import os, time, warnings, aiompi
        warnings.simplefilter("always")
        os.register_at_fork(after_in_parent=lambda: print(len(os.listdir("/proc/self/task"))))
        async def main(comm):
            request = await comm.irecv()
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)
            await comm.isend(bytes(1 << 20), 0)
            while not request.done():  # it is back
                time.sleep(0.001)
            await request
        aiompi.run(main)
    """
    job = launcher.run("--timeout", LIMIT, source=source, env={"OMP_NUM_THREADS": "1"})
    assert (job.returncode, job.out, job.err) == (0, "1\n", "")


@pair
@pytest.mark.skipif(lock.__file__.endswith(".py"), reason="its sleep in Python makes objects")
async def test_the_collector_never_runs_on_it(comm):
    def on_collection(phase, details):
        note_thread()

    threads_seen.clear()
    thresholds = gc.get_threshold()
    gc.callbacks.append(on_collection)
    gc.set_threshold(1)
    try:
        request = await comm.Iallreduce(MPI.IN_PLACE, np.ones(1 << 18))
        compute_until(request.done)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(on_collection)
    await request
    assert threads_seen == {threading.get_ident()}


def context_switches():
    """Of the one thread that blocks Ctrl-C."""
    for task in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{task}/status") as file:
            fields = dict(line.split(":", 1) for line in file)
        if int(fields["SigBlk"], 16) & 2:
            return int(fields["voluntary_ctxt_switches"])
    return None


def test_it_has_no_tick_while_the_rank_is_idle_and_ends_with_the_session():
    async def main(comm):
        await comm.sendrecv(1, 0)
        assert len(progress_thread.idents) == 1
        counts = [-1, context_switches()]
        while counts[-1] != counts[-2]:  # a tick would change it some 25 times between two looks
            assert len(counts) < 200
            time.sleep(0.05)
            counts.append(context_switches())
        return counts[-1]

    threads = threading.enumerate()
    assert MPI.run(main) is not None
    assert (progress_thread.idents, threading.enumerate()) == (set(), threads)


def test_it_can_be_switched_off(monkeypatch):
    async def main(comm):
        return set(progress_thread.idents), await comm.sendrecv(1, 0)

    monkeypatch.setenv("AIOMPI_PROGRESS", "off")
    assert MPI.run(main) == (set(), 1)
