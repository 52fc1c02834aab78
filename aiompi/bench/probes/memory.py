"""Probes of resident memory, in MiB, as the kernel counts it: shared pages included."""

import re
import subprocess
import sys

import aiompi as MPI
from aiompi.bench.probes import Reading
from aiompi.bench.workloads.base import Array, blank, check_ramp, ramp
from aiompi.bench.workloads.collectives import Allreduce

STATUS = "/proc/self/status"

# Enough of each to go all the way round a ring, by every protocol.
WARM_UP_SIZES = [8] * 64 + [16 << 10] * 128 + [1 << 20] * 4


def mebibytes(field: str, table: str) -> float:
    """A field of a table such as ``/proc/self/status`` or ``/proc/meminfo``."""
    (kibibytes,) = re.findall(rf"^{field}:\s+(\d+) kB", table, re.MULTILINE)
    return int(kibibytes) / 1024


def _status() -> str:
    with open(STATUS, encoding="utf-8") as file:
        return file.read()


def resident() -> float:
    return mebibytes("VmRSS", _status())


def proportional() -> float:
    """As `resident`, with each shared page divided among the processes that share it."""
    with open("/proc/self/smaps_rollup", encoding="utf-8") as file:
        return mebibytes("Pss", file.read())


def peak() -> float:
    """The most that was ever resident. The job is new, so this is the probe's own peak."""
    return mebibytes("VmHWM", _status())


async def extra_to_move(comm: MPI.Intracomm, size: int) -> Reading:
    """The peak, above the buffer itself, while rank 0 sends `size` bytes to rank 1."""
    data = ramp(size, first=1) if comm.rank == 0 else blank(size)
    return await _extra_to_send(comm, data, step=1)


async def extra_to_move_strided(comm: MPI.Intracomm, size: int) -> Reading:
    """As `extra_to_move`, from every second element of an array into a reversed view."""
    data = ramp(2 * size, first=1)[::2] if comm.rank == 0 else blank(size)[::-1]
    return await _extra_to_send(comm, data, step=2)


async def _extra_to_send(comm: MPI.Intracomm, data: Array, step: int) -> Reading:
    before = resident()
    if comm.rank == 0:
        request = await comm.Isend(data, 1)
        await comm.Barrier()
        await request.Wait()
    else:
        await comm.Barrier()  # A library may buffer an unexpected message.
        await comm.Recv(data, 0)
    extra = peak() - before
    check_ramp(data, data.nbytes, first=1, step=step)
    return Reading(extra)


async def extra_to_allreduce(comm: MPI.Intracomm, size: int) -> Reading:
    """The peak, above the two buffers, during a few reductions of `size` bytes."""
    workload = Allreduce(comm, size)
    before = resident()
    await workload.run(3)
    extra = peak() - before
    await workload.check()
    return Reading(extra)


async def extra_to_alltoall(comm: MPI.Intracomm, size: int, rounds: int) -> Reading:
    """What all ranks together grow by in exchanges of `size` bytes between every two."""
    sendbuf, recvbuf = ramp(size * comm.size, first=1), blank(size * comm.size)
    await comm.Barrier()
    before = proportional()
    await comm.Barrier()
    for _ in range(rounds):
        await comm.Alltoall(sendbuf, recvbuf)
    await comm.Barrier()
    extra = proportional() - before
    for block in recvbuf.reshape(comm.size, -1):
        check_ramp(block, size, first=1 + comm.rank * len(block))
    return Reading(await comm.allreduce(extra))


async def idle(comm: MPI.Intracomm) -> Reading:
    """A rank that has joined, above a Python that has only imported numpy."""
    own = resident()
    program = f"import numpy; print(open('{STATUS}').read())"
    bare = mebibytes("VmRSS", subprocess.check_output([sys.executable, "-c", program], text=True))
    return Reading(own - bare, f"Python with numpy: {bare:.1f} MiB")


async def per_peer(comm: MPI.Intracomm) -> Reading | None:
    """What rank 0 grows by for each peer it talks to. The first, with one-off costs, is omitted."""
    largest = max(WARM_UP_SIZES)
    sendbuf, recvbuf = ramp(largest, first=1), blank(largest)
    reading = None
    if comm.rank == 0:
        sizes = []
        for other in range(1, comm.size):
            for size in WARM_UP_SIZES:
                await comm.Send(sendbuf[: size // sendbuf.itemsize], other)
                await comm.Recv(recvbuf, other)
            sizes.append(resident())
        reading = Reading((sizes[-1] - sizes[0]) / (len(sizes) - 1))
    else:
        for size in WARM_UP_SIZES:
            await comm.Recv(recvbuf, 0)
            await comm.Send(recvbuf[: size // recvbuf.itemsize], 0)
    check_ramp(recvbuf, largest, first=1)
    return reading
