"""Two ranks exchange GPU arrays behind a kernel that lasts until a deadlock would be reported."""

import asyncio
import sys

import numpy as np
from libraries import library

import aiompi as MPI
from aiompi import diagnostics
from aiompi.launch.stall import COLLECT_TIME


async def main(comm):
    gpu = library(sys.argv[1], comm.rank)
    data, room = gpu.array(np.ones(2)), gpu.array(np.zeros(2))
    with gpu.busy():
        exchange = asyncio.create_task(comm.Sendrecv(data, 1 - comm.rank, recvbuf=room))
        await asyncio.sleep(2 * COLLECT_TIME + 1)
    await exchange
    print(gpu.host(room).sum())


diagnostics.DEADLOCK_CHECK_INTERVAL = 0.1
MPI.run(main)
