"""PageRank on an irregular graph, whose edges and scores are both spread over the ranks.

The edges never change, so each of the two index arrays is inspected once, and an iteration moves
only scores.

Run it with: aiompirun -n 4 examples/pagerank.py
"""

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI
from aiompi.darray import COUNT, Block, Cyclic, DistArray

PAGES = 20_000
LINKS = 150_000
DAMPING = 0.85
TOLERANCE = 1e-10


def make_links() -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A few pages get most of the links, and some link to nothing."""
    rng = np.random.default_rng(0)
    sources = (PAGES * rng.random(LINKS) ** 2).astype(np.int64)
    targets = (PAGES * rng.random(LINKS) ** 4).astype(np.int64)
    return sources, targets


def serial_scores(iterations: int) -> NDArray[np.float64]:
    sources, targets = make_links()
    degrees = np.bincount(sources, minlength=PAGES)
    scores = np.full(PAGES, 1 / PAGES)
    for _ in range(iterations):
        flow = np.bincount(targets, scores[sources] / degrees[sources], PAGES)
        scores = DAMPING * (flow + scores[degrees == 0].sum() / PAGES) + (1 - DAMPING) / PAGES
    return scores


async def main(comm: MPI.Intracomm) -> None:
    links = make_links() if comm.rank == 0 else (None, None)
    sources = await DistArray.distribute(comm, links[0], [Block()])
    targets = await DistArray.distribute(comm, links[1], [Block()])
    # The popular pages have low numbers, so dealing the pages in turn shares out their traffic.
    degrees, scores, flow = [await DistArray.zeros(comm, PAGES, [Cyclic()]) for _ in range(3)]

    from_sources, to_targets = await scores.plan(sources), await scores.plan(targets)
    await from_sources.scatter(degrees, True, COUNT)
    shares = 1 / (await from_sources.gather(degrees)).local
    dead_ends = degrees.local == 0

    scores.local = 1 / PAGES
    iterations, change = 0, 1.0
    while change > TOLERANCE:
        fetching = await from_sources.igather(scores)
        stranded = await comm.allreduce(scores.local[dead_ends].sum())
        flow.local = stranded / PAGES
        await to_targets.scatter(flow, (await fetching).local * shares, MPI.SUM)
        updated = DAMPING * flow.local + (1 - DAMPING) / PAGES
        change = await comm.allreduce(np.abs(updated - scores.local).sum())
        scores.local = updated
        iterations += 1

    result = await scores.collect(root=0)
    if comm.rank == 0:
        print(f"Ranks: {comm.size}. Pages: {PAGES}. Iterations: {iterations}.")
        if not np.allclose(result, serial_scores(iterations), rtol=1e-9, atol=0):
            raise SystemExit("WRONG: the scores differ from serial numpy's")
        print(f"Page {result.argmax()} leads with {result.max():.4f}, which matches serial numpy")


if __name__ == "__main__":
    MPI.run(main)
