"""Data-parallel training of a small neural network, with its allreduces hidden behind computing.

Every rank has all the weights and a share of the samples. Backpropagation gives the gradients one
layer at a time, last layer first. Each one's sum over the ranks starts at once, and goes on while
the next is computed. That takes a thread, since nothing advances on a rank while it blocks its
event loop. In the end rank 0 checks the weights against serial training.

Run it with: aiompirun -n 4 examples/training.py
"""

import asyncio
import sys
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI

Array = NDArray[np.float64]

WIDTHS = [8, 32, 32, 1]
SAMPLES = 200
STEPS = 200
RATE = 0.1


def samples() -> tuple[Array, Array]:
    inputs = np.random.default_rng(0).normal(size=(SAMPLES, WIDTHS[0]))
    return inputs, np.sin(inputs[:, :1] + inputs[:, 1:2])


def first_weights() -> list[Array]:
    random = np.random.default_rng(1)
    return [random.normal(scale=rows**-0.5, size=(rows, cols)) for rows, cols in pairwise(WIDTHS)]


def forward(weights: list[Array], inputs: Array) -> list[Array]:
    """What goes into each layer, and then the prediction."""
    values = [inputs]
    for layer in weights[:-1]:
        values.append(np.tanh(values[-1] @ layer))
    return [*values, values[-1] @ weights[-1]]


def gradients(weights: list[Array], inputs: Array, targets: Array) -> Iterator[Array]:
    """These samples' part of the loss's gradient, for each layer from the last to the first."""
    *values, prediction = forward(weights, inputs)
    error = (prediction - targets) / SAMPLES
    for layer, value in zip(reversed(weights), reversed(values), strict=True):
        yield value.T @ error
        error = error @ layer.T * (1 - value**2)


def descend(weights: list[Array], totals: list[Array]) -> None:
    for layer, total in zip(reversed(weights), totals, strict=True):
        layer -= RATE * total


async def train(comm: MPI.Intracomm, inputs: Array, targets: Array) -> list[Array]:
    weights = first_weights()
    for _ in range(STEPS):
        backward = gradients(weights, inputs, targets)
        totals, requests = [], []
        for _ in weights:
            # While the thread computes, the loop is free to advance the sums already started.
            gradient = await asyncio.to_thread(next, backward)
            requests.append(await comm.Iallreduce(MPI.IN_PLACE, gradient, op=MPI.SUM))
            totals.append(gradient)
        await asyncio.gather(*requests)
        # Every rank got the same bits, so the copies of the weights never drift apart.
        descend(weights, totals)
    return weights


def serial_answer(inputs: Array, targets: Array) -> list[Array]:
    weights = first_weights()
    for _ in range(STEPS):
        descend(weights, list(gradients(weights, inputs, targets)))
    return weights


async def main(comm: MPI.Intracomm) -> None:
    inputs, targets = samples()
    share = slice(comm.rank, None, comm.size)
    weights = await train(comm, inputs[share], targets[share])
    if comm.rank != 0:
        return

    # The samples are added up in another order, so the two agree only up to rounding.
    expected = await asyncio.to_thread(serial_answer, inputs, targets)
    difference = max(abs(ours - right).max() for ours, right in zip(weights, expected, strict=True))
    if not difference < 1e-9:
        sys.exit(f"WRONG: a weight is off by {difference:g} from serial numpy.")
    before, after = (
        np.mean((forward(each, inputs)[-1] - targets) ** 2) for each in (first_weights(), weights)
    )
    print(f"In {STEPS} steps the loss fell from {before:.3f} to {after:.3f}. Ranks: {comm.size}.")
    print(f"The result matches serial numpy to {difference:.0e}.")


if __name__ == "__main__":
    MPI.run(main)
