"""A message between two GPU arrays, against the driver's own copies of the same bytes."""

from ctypes import c_int, c_uint64, c_void_p
from time import perf_counter
from typing import Any

import aiompi as MPI
from aiompi.bench.probes import Reading
from aiompi.bench.probes.timing import median_ratio
from aiompi.datatypes.cuda import driver


def why_unusable() -> str:
    """Why this host can't run the probe, or "" if it can."""
    try:
        return "" if driver.output(c_int, "cuDeviceGetCount") else "there is no GPU"
    except MPI.MPIError as error:
        return str(error)


class DeviceBytes:
    """A CUDA array that needs no library. It lasts as long as the process."""

    def __init__(self, size: int) -> None:
        self.address = driver.output(c_uint64, "cuMemAlloc_v2", size)
        self.__cuda_array_interface__: dict[str, Any] = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 3,
        }


async def against_driver(comm: MPI.Intracomm, size: int, turns: int) -> Reading:
    """The rate from rank 0 to rank 1, as a share of the driver's through pinned memory.

    The driver's copy from the one device runs beside its copy to the other, as in a pipeline.
    """
    device = driver.device_numbered(comm.rank % driver.output(c_int, "cuDeviceGetCount"))
    with device:
        array = DeviceBytes(size)
        pinned = driver.output(c_void_p, "cuMemHostAlloc", size, 0)
    target, source = (array.address, pinned) if comm.rank else (pinned, array.address)

    async def copy() -> float:
        await comm.Barrier()
        start = perf_counter()
        with device:
            driver.call("cuMemcpyAsync", target, source, size, device.to_host)
            driver.call("cuStreamSynchronize", device.to_host)
        return perf_counter() - start

    async def send() -> float:
        await comm.Barrier()
        start = perf_counter()
        await (comm.Recv(array, 0) if comm.rank else comm.Send(array, 1))
        return perf_counter() - start

    return await median_ratio(comm, copy, send, turns)
