"""Damaged messages of the launcher, of ports and of the pool give an error, and nothing hangs."""

import asyncio
import contextlib

import msgpack

import aiompi as MPI
from aiompi._util.framing import HEADER, FramingError, MessageDecoder, encode_message
from aiompi.dynamic.connect import _checked_credentials
from aiompi.dynamic.port_connection import PortConnectionError
from aiompi.pool import protocol
from aiompi.pool.exceptions import pack_error
from aiompi.pool.payloads import pack
from aiompi.runtime.client_server import connect

from .fuzzing import allocating_at_most, case, covers, damaged, fuzz, pieces, reshaped, seeds

MESSAGES = [{"kind": "leave", "session": 1, "clean": True}, [1 << 70, "\udc80", b"x", {1: [0.5]}]]


def test_control_messages_are_the_same_whole_and_split_in_bounded_memory():
    def read(parts):
        decoder = MessageDecoder(limit=1000)
        try:
            return repr([message for part in parts for message in decoder.feed(part)])
        except FramingError:
            return "refused"

    def check(draw):
        data = damaged(draw, stream)
        with allocating_at_most(200_000 + 500 * len(data)):
            whole = read([data])
        assert read(pieces(draw, data)) == whole
        return whole == "refused"

    stream = b"".join(map(encode_message, MESSAGES))
    assert read([stream]) == repr(MESSAGES)
    assert covers(fuzz(1000, check), False, True)
    assert read([HEADER.pack(1001)]) == "refused"  # before any of its body has come


def test_the_group_that_a_port_is_sent_is_checked():
    card = msgpack.packb([3, 1000, {"tcp": []}])

    def check(draw):
        group = [[7, rank, card, b"secret", "host"] for rank in range(2)]
        if draw.random() < 0.3:
            group[1][2] = damaged(draw, card)
        else:
            group = reshaped(draw, group)
        try:
            accepted = _checked_credentials(group)
        except PortConnectionError:
            return "refused"
        assert all(0 <= rank < 1 << 31 and msgpack.unpackb(card) for _, rank, card, *_ in accepted)
        return "accepted"

    assert covers(fuzz(1000, check), "accepted", "refused")


def answers(draw, numbers):
    """What a worker says of three calls and a stream, with one part of it reshaped."""
    error = msgpack.unpackb(msgpack.packb(pack_error(KeyError("remote"), False)))
    entries = [
        [protocol.NOT_RUN, numbers[0]],
        [protocol.RETURNED, numbers[1], pack(1, "", False), 5],
        [protocol.RAISED, numbers[2], error, 5],
        [protocol.YIELDED, numbers[3], pack(2, "", False)],
        [protocol.RETURNED, numbers[3], pack(None, "", False), 5],
    ]
    return reshaped(draw, entries)


async def test_whatever_a_worker_answers_each_call_ends_with_a_result_or_a_clear_error():
    async def items(stream):
        return [item async for item in stream]

    async def outcomes(pool, connection, draw):
        comm, hello = connection.comm, protocol.Hello.here(4)._replace(names={"f": "f"})
        await comm.send([(protocol.HELLO, *hello)], 0, protocol.WORKER_TAG)
        calls = [pool.submit("f") for _ in range(3)] + [items(pool.stream("f"))]
        results, numbers = asyncio.gather(*calls, return_exceptions=True), []
        while len(numbers) < len(calls):
            numbers += [entry[1] for entry in await comm.recv(None, 0, protocol.MANAGER_TAG)]
        for message in answers(draw, numbers), [(protocol.CLOSE,)]:
            with contextlib.suppress(MPI.MPIError):  # the pool may have hung up
                await comm.send(message, 0, protocol.WORKER_TAG)
        while pool.size:
            await asyncio.sleep(0)
        await pool.close()  # which fails the calls that wait for another worker
        return await results

    seen = set()
    for seed in seeds(100):
        with case(seed) as draw:
            listening = MPI.Pool.listen("127.0.0.1:0", secret="secret", allow_pickle=False)
            async with asyncio.timeout(20), await listening as pool:
                connection = await connect(pool.address, b"secret", allow_pickle=False)
                try:
                    results = await outcomes(pool, connection, draw)
                finally:
                    connection.abort()
            for each in results:
                is_remote = "Raised on" in str(getattr(each, "__notes__", ""))
                assert (
                    not isinstance(each, Exception) or isinstance(each, MPI.MPIError) or is_remote
                )
            seen.update(map(type, results))
    assert covers(seen, int, list, KeyError, MPI.ProcFailedError, MPI.MPIError)
