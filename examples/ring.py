"""Each rank sends a note to its right and hears from its left; then all add up their ranks.

Run it with: aiompirun -n 4 examples/ring.py
"""

import asyncio

import aiompi as MPI


async def main(comm: MPI.Intracomm) -> None:
    right = (comm.rank + 1) % comm.size
    left = (comm.rank - 1) % comm.size

    # Awaiting isend starts the send and gives a request; awaiting the request completes it.
    request = await comm.isend({"from": comm.rank}, dest=right, tag=7)
    async with asyncio.timeout(10):  # Timeouts and cancellation work as anywhere in asyncio.
        note = await comm.recv(source=left, tag=7)
    await request
    print(f"rank {comm.rank} of {comm.size} got {note} over {comm.transport(left)}")

    total = await comm.allreduce(comm.rank, op=MPI.SUM)
    if comm.rank == 0:
        print(f"the ranks add up to {total}")


if __name__ == "__main__":
    MPI.run(main)
