"""A bad list of frames ends its own Dask comm. Dask never gets the frames, so it loads nothing."""

import asyncio

import pytest

from aiompi import BYTE
from aiompi.core.futures import ignore_outcome

from .fuzzing import case, covers, number, reshaped, seeds

LONG = 40_000


@pytest.mark.slow  # it imports Dask
async def test_a_list_of_frames_gives_just_what_was_sent_or_closes_its_comm(monkeypatch):
    from distributed.comm import CommClosedError

    from aiompi.integrations import dask
    from aiompi.runtime import client_server

    async def unchanged(frames, **_):
        return frames

    async def open_pair():
        writer = await client_server.connect(listener.address, secret, allow_pickle=False)
        return writer, dask.AiompiComm(await listener.accept(), "writer", True)

    async def check(draw):
        frames = [b"header", LONG, bytearray(b"short"), LONG]
        lengths = [LONG, LONG]
        if draw.random() < 0.7:
            frames = reshaped(draw, frames)
        else:
            lengths[draw.randrange(2)] = draw.choice([LONG, LONG + 1, number(draw) % LONG])
        writer, reader = await open_pair()
        try:
            ignore_outcome(await writer.comm.isend(frames, 0))
            for length in [*lengths, LONG]:  # the list may now announce one more
                ignore_outcome(await writer.comm.Isend([b"\1" * length, BYTE], 0))
            async with asyncio.timeout(30):
                got = await reader.read()
            assert list(map(bytes, got)) == [b"\1" * x if type(x) is int else x for x in frames]
            return "read"
        except CommClosedError as error:
            assert reader.closed()
            words = "not a list", "not a frame", "our memory", "shorter", "Irecv"
            return next(word for word in words if word in str(error))
        finally:
            reader.abort()
            writer.abort()

    monkeypatch.setattr(dask, "from_frames", unchanged)
    monkeypatch.setattr(dask, "MEMORY_LIMIT", 1 << 20)
    secret, outcomes = b"a secret for the tests", set()
    listener = await client_server.listen("127.0.0.1:0", secret, allow_pickle=False)
    bystander, its_reader = await open_pair()
    try:
        for seed in seeds(150):
            with case(seed) as draw:
                outcomes.add(await check(draw))
        await bystander.comm.send([b"still open"], 0)
        assert await its_reader.read() == [b"still open"]
    finally:
        its_reader.abort()
        bystander.abort()
        listener.close()
    assert covers(outcomes, "read", "not a list", "not a frame", "our memory", "shorter", "Irecv")
