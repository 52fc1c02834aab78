"""A window's target serves forged requests: it refuses them, or stays inside the window."""

import asyncio
import struct

import numpy as np

import aiompi as MPI
from aiompi.leaf.memory import Span
from aiompi.rma import protocol
from aiompi.rma.channel import as_payload
from aiompi.testing import simulate

from ..transports.rig import needs_leaf
from .fuzzing import case, damaged, number, seeds

SIZE = 256
REQUESTS = 100


def forged(draw, description):
    """The tag, detail, count and payload of a request that is nearly right."""
    kind = draw.choice(
        [*range(16), *[protocol.PUT, protocol.LAYOUT, protocol.ACCUMULATE, protocol.BATCH] * 3]
    )
    code = draw.randrange(1 << 13) & draw.choice([0, 0xFF, 0x1FF, -1])
    tag = kind | draw.randrange(1 << 40, 1 << 41) << protocol.SERIAL_SHIFT
    if kind in (protocol.ACCUMULATE, protocol.GET_ACCUMULATE) or draw.random() < 0.05:
        tag |= code << protocol.CODE_SHIFT
    tag |= protocol.HAS_LAYOUT * (draw.random() < 0.3) | protocol.WANTS_REPLY * (
        draw.random() < 0.7
    )
    detail, count = (
        number(draw) if draw.random() < 0.3 else 8 * draw.randrange(limit) for limit in (40, 4)
    )
    payload = b""
    if kind == protocol.BATCH:
        for *words, data in [forged(draw, description) for _ in range(draw.randrange(4))]:
            payload += struct.pack("4q", *words, len(data)) + data + bytes(-len(data) % 8)
        payload = payload if draw.random() < 0.7 or not payload else damaged(draw, payload)
        count = len(payload)
    elif kind == protocol.LAYOUT:
        payload = description if draw.random() < 0.7 else damaged(draw, description)
    elif (
        kind in (protocol.PUT, protocol.ACCUMULATE, protocol.GET_ACCUMULATE) or draw.random() < 0.1
    ):
        payload = b"\1" * (count if 0 <= count <= 1 << 17 else 8)
    return number(draw) if draw.random() < 0.03 else tag, detail, count, payload


async def main(comm, draw):
    memory = np.zeros((3, SIZE), "u1")
    win, other = [await MPI.Win.Create(each, comm=comm) for each in (memory[1], bytearray(8))]
    if comm.rank:
        handler = win._window.handler
        description = MPI.INT.Create_vector(3, 2, 4).Commit()._describe()
        for _ in range(REQUESTS):
            tag, detail, count, payload = forged(draw, description)
            handler.send("forgery", 0, tag, detail, count, as_payload(Span(payload)), False)
    await asyncio.sleep(1)
    await other.Fence()  # the target still works
    await other.Put(b"survived", 1 - comm.rank)
    await other.Fence()
    assert bytes(other.tomemory()) == b"survived"
    assert not memory[::2].any()
    return bool(memory.any())


@needs_leaf
async def test_forged_requests_touch_only_the_window():
    written = False
    for seed in seeds(20):
        with case(seed) as draw:
            written |= (await simulate(main, draw, ranks=2, seed=seed))[0]
    assert written
