"""Heat spreads through a plate: Jacobi iteration, with the plate's rows shared among the ranks.

Each rank owns a strip of rows, and keeps a copy of the row just above it and the row just below:
its halo. Before every step, neighbours refresh each other's halos. Meanwhile an ordinary asyncio
task on rank 0 reports progress. In the end rank 0 checks the answer against serial numpy.

Run it with: aiompirun -n 4 examples/heat.py
"""

import asyncio
import sys
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI

Grid = NDArray[np.float64]

ROWS, COLUMNS = 64, 128
STEPS = 3000
HALO, RESULT = 1, 2  # Tags keep the two kinds of message apart.


@dataclass
class Progress:
    step: int = 0
    change: float = 0.0


def cold_plate(rows: int) -> Grid:
    """A plate at 0 degrees inside a fixed border, which is at 100 in two places."""
    plate = np.zeros((rows + 2, COLUMNS + 2))
    plate[rows // 4 : 3 * rows // 4, 0] = 100.0
    plate[-1, COLUMNS // 2 : 7 * COLUMNS // 8] = 100.0
    return plate


def relax(grid: Grid) -> None:
    """One Jacobi step: each inner cell becomes the mean of its four neighbours."""
    grid[1:-1, 1:-1] = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4


async def exchange_halos(comm: MPI.Intracomm, strip: Grid) -> None:
    """Send the strip's first and last rows to its neighbours, and take theirs as the halo."""
    sends, receives = [], {}
    for neighbour, edge, halo in [(comm.rank - 1, 1, 0), (comm.rank + 1, -2, -1)]:
        if 0 <= neighbour < comm.size:
            # These start the transfers, and never wait for the neighbour.
            receives[halo] = await comm.irecv(source=neighbour, tag=HALO)
            sends.append(await comm.isend(strip[edge], dest=neighbour, tag=HALO))
    # A request is awaited like any future, and other tasks run while this one waits.
    for halo, receive in receives.items():
        strip[halo] = await receive
    for send in sends:
        await send


async def solve(comm: MPI.Intracomm, rows: int, progress: Progress) -> Grid:
    """Take part in all the steps, and return this rank's rows of the answer."""
    first, end = rows * comm.rank // comm.size, rows * (comm.rank + 1) // comm.size
    strip = cold_plate(rows)[first : end + 2]
    for step in range(1, STEPS + 1):
        await exchange_halos(comm, strip)
        before = strip.copy()
        relax(strip)
        if step % 100 == 0:
            progress.change = await comm.allreduce(float(abs(strip - before).max()), op=MPI.MAX)
            progress.step = step
    return strip[1:-1]


async def report(progress: Progress) -> None:
    """Print how far the solver is, a few times a second, until cancelled."""
    while True:
        await asyncio.sleep(0.2)
        bar = "#" * (30 * progress.step // STEPS)
        print(f"  [{bar:.<30}] step {progress.step:4}, largest change {progress.change:.4f}")


def draw(plate: Grid) -> None:
    shades = " .:-=+*#%@"
    sample = plate[:: len(plate) // 16, 1:-1:2]
    print(f"  +{'-' * sample.shape[1]}+")
    for row in sample:
        print(f"  |{''.join(shades[int(degrees / 100 * len(shades))] for degrees in row)}|")
    print(f"  +{'-' * sample.shape[1]}+")


def serial_answer(rows: int) -> Grid:
    plate = cold_plate(rows)
    for _ in range(STEPS):
        relax(plate)
    return plate[1:-1]


async def main(comm: MPI.Intracomm) -> None:
    rows = max(ROWS, comm.size)  # Every rank needs a row.
    progress = Progress()
    if comm.rank != 0:
        await comm.send(await solve(comm, rows, progress), dest=0, tag=RESULT)
        return

    transport = comm.transport(comm.size - 1)
    print(f"Heating a {rows} x {COLUMNS} plate. Ranks: {comm.size}. Transport: {transport}.")
    reporter = asyncio.create_task(report(progress))
    strips = [await solve(comm, rows, progress)]
    reporter.cancel()
    strips += [await comm.recv(source=rank, tag=RESULT) for rank in range(1, comm.size)]

    plate = np.vstack(strips)
    # The same arithmetic in the same order, so the two must agree to the last bit.
    expected = await asyncio.to_thread(serial_answer, rows)
    if not np.array_equal(plate, expected):
        sys.exit(f"WRONG: off by up to {abs(plate - expected).max():g} degrees from serial numpy.")
    draw(plate)
    print(f"After {STEPS} steps, the answer matches serial numpy exactly.")


if __name__ == "__main__":
    MPI.run(main)
