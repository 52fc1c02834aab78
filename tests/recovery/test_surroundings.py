"""Hard surroundings: each works, or gives an error that says what to do.

A refused cross-process copy is in ``transports/shm/test_direct.py``; more on forks and event
loops, and the wrong thread, are in ``runtime/``.
"""

import asyncio
import contextlib
import errno
import os
import resource
import signal
import subprocess
import threading

import numpy as np
import pytest

import aiompi as MPI

from ..cluster.conftest import lack
from ..transports.fabrics import JOBS, needs_libfabric

LARGE = 4 << 20


@contextlib.contextmanager
def no_descriptors_left():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 1, limits[1]))
    taken = []
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EMFILE)):  # noqa: PT012
            while True:
                taken.append(os.dup(0))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in taken:
            os.close(descriptor)


async def rejoined():
    """The world, with no connection open."""
    await MPI.leave()
    return await MPI.join()


async def test_without_descriptors_a_send_says_so_and_nobody_is_taken_for_dead(comm, trio):
    comm = await rejoined()
    if comm.rank == 0:
        await comm.sendrecv("connected", 2, source=2)
        with no_descriptors_left():
            await comm.bsend("buffered", 1)
            with pytest.raises(MPI.MPIError, match=r"Too many open files.*ulimit -n"):
                await comm.send("refused", 1)
            assert await comm.sendrecv(bytes(LARGE), 2, source=2) == bytes(LARGE)
        await comm.send("taken", 1)
    elif comm.rank == 1:
        assert [await comm.recv(source=0) for _ in range(2)] == ["buffered", "taken"]
    else:
        for _ in range(2):
            await comm.send(await comm.recv(source=0), 0)
    assert await comm.Agree(1) == 1


async def test_without_descriptors_a_caller_waits_and_loses_nothing(comm, trio, caplog):
    comm = await rejoined()
    if comm.rank == 0:
        await comm.sendrecv("connected", 2, source=2)
        with no_descriptors_left():
            await comm.send("tell rank 1 to call", 2)
            while "accept a connection yet: Too many open files" not in caplog.text:
                await asyncio.sleep(0.001)
        assert await comm.recv(source=1) == "tell rank 1 to call"
    elif comm.rank == 1:
        await comm.send(await comm.recv(source=2), 0)
    else:
        for dest in (0, 1):
            await comm.send(await comm.recv(source=0), dest)
    assert await comm.Agree(1) == 1


def test_without_descriptors_a_rank_that_has_never_recovered_still_can(launcher):
    source = """
        import resource, aiompi as MPI
        async def main(comm):
            dup, limits = await comm.Dup(), resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            await comm.barrier()
            await comm.gather(rank), await comm.allgather(rank)
            await comm.Reduce_scatter_block(bytearray(2), bytearray(1), MPI.BOR)
            if rank == 0:
                dup.Revoke()
            try:
                await dup.recv()
            except MPI.RevokedError:
                print((await dup.Shrink()).size)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        MPI.run(main)
    """
    job = launcher.run("-n", 2, source=source)
    assert (job.returncode, job.err, job.lines) == (0, "", ["2", "2"])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_send_to_a_dead_rank_raises_no_sigpipe(launcher, transport):
    source = """
        import select, aiompi as MPI
        from aiompi._util.syscalls import pidfd_open
        async def main(comm):
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            pids = await comm.allgather(os.getpid())
            if rank == 1:
                await comm.recv()
            other = pidfd_open(pids[1])
            os.kill(pids[1], signal.SIGKILL)
            select.select([other], [], [])  # with the loop blocked, no news of it arrives
            try:
                await MPI.Request.Waitall([await comm.Issend(b"x", 1) for _ in range(9)])
            except MPI.ProcFailedError:
                print("named")
        MPI.run(main)
    """
    job = launcher.run("-n", 2, "--transport", transport, "--on-failure", "continue", source=source)
    assert job.lines == ["named"], job.err


@contextlib.contextmanager
def hail_of_signals():
    """Have another thread interrupt this one's system calls. Yields the signals that were heard."""
    heard, over, target = [], threading.Event(), threading.get_ident()

    def hail():
        while not over.wait(0.0002):
            signal.pthread_kill(target, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    thread = threading.Thread(target=hail)
    thread.start()
    try:
        yield heard
    finally:
        over.set()
        thread.join()
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # which drops any that is pending
        signal.signal(signal.SIGUSR1, before)


async def test_signals_disturb_neither_joining_nor_connecting_nor_a_transfer(comm, trio):
    with hail_of_signals() as heard:
        comm = await rejoined()
        data = np.arange(LARGE // 8)
        while await comm.allreduce(len(heard), MPI.MIN) < 100:
            assert (await comm.allreduce(data) == 3 * data).all()
            await asyncio.sleep(0.002)
        assert await comm.alltoall([comm.rank] * 3) == [0, 1, 2]


EVERYTHING = """
    import asyncio, gc, numpy as np, aiompi as MPI
    async def main(comm):
        data = np.ones(1 << 19)
        async with MPI.Win.Allocate(data.nbytes, comm=comm) as win:
            await win.Fence()
            await win.Put(await comm.allreduce(data), 1 - rank)
            await win.Fence()
            print(np.frombuffer(win.tomemory()).min(), comm.transport(1 - rank))
            async with MPI.checkpoint():
                if (child := os.fork()) == 0:
                    os._exit(0)
                assert os.waitpid(child, 0)[1] == 0
        (await comm.irecv()).cancel()
        await (await comm.Shrink()).barrier()
    async def joined():
        async with MPI.world() as comm:
            await main(comm)
    MPI.run(main)
    asyncio.run(joined())
    gc.collect()
"""
MAY_FORK = ["-W", "ignore:This process:DeprecationWarning"]
"""Python 3.12 warns of the program's own fork."""
STRICT = ["-X", "dev", "-W", "error", *MAY_FORK]


@pytest.mark.parametrize("transport", ["shm", "tcp", pytest.param("ofi", marks=needs_libfabric)])
def test_two_runs_exit_without_a_warning_in_development_mode(launcher, transport):
    options = {"source": EVERYTHING, "python": STRICT, "env": next(iter(JOBS.values()))}
    job = launcher.run("-n", 2, "--transport", transport, **options)
    # That mode also logs each slow callback, which only says that the machine is busy.
    complaints = [line for line in job.err.splitlines() if not line.startswith("Executing <")]
    assert (job.returncode, complaints, job.lines) == (0, [], [f"2.0 {transport}"] * 4)


def test_a_later_asyncio_run_goes_on_without_joining_again(launcher):
    source = """
        import asyncio, uvloop, aiompi as MPI
        comm = MPI.COMM_WORLD
        async def begin():
            await MPI.join()
            return await comm.irecv(tag=1)
        async def finish(request):
            if rank == 1:
                await comm.send(bytes(1 << 20), 0, 1)
            await asyncio.wait([request])
            print(len(request.result()))
            if rank == 0:
                await comm.send(b"answer", 1, 1)
        async def add_at_the_end():
            try:
                yield
            finally:
                await asyncio.sleep(0.05 * rank)
                print(await comm.allreduce(1))
        async def add(generator):
            print(await comm.allreduce(1))
            await anext(generator)
        uvloop.run(finish(asyncio.run(begin())))
        assert not comm.iprobe(tag=1)
        asyncio.run(add(held := add_at_the_end()))
    """
    job = launcher.run("-n", 2, source=source, python=["-W", "error"])
    assert (job.returncode, job.err, job.lines) == (0, "", ["1048576", *"2222", "6"])


def test_shared_memory_needs_no_room_in_dev_shm(launcher):
    script = 'mount -t tmpfs -o size=4k,nr_inodes=1 tmpfs /dev/shm && exec "$@"'
    within = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*within, "true"], timeout=30).returncode:
        lack("the right to make namespaces")
    job = launcher.run("-n", 2, "python", *MAY_FORK, source=EVERYTHING, within=within)
    assert (job.returncode, job.err, job.lines) == (0, "", ["2.0 shm"] * 4)
