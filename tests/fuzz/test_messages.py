"""Damaged messages of the launcher, ports, the pool and pkl5 give an error, and nothing hangs."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import msgpack

import aiompi as MPI
from aiompi._util.framing import HEADER, FramingError, MessageDecoder, encode_message
from aiompi.dynamic.connect import _checked_credentials
from aiompi.dynamic.port_connection import PortConnectionError
from aiompi.pool import protocol
from aiompi.pool.exceptions import pack_error
from aiompi.pool.gateway import _checked_hello
from aiompi.pool.payloads import pack, unpack
from aiompi.runtime.client_server import connect, listen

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


def test_the_hello_of_a_worker_is_checked():
    def check(draw):
        hello = protocol.Hello(2, 99, "host", "program", 0, {"a": "f"})
        try:
            hello = _checked_hello(reshaped(draw, [[protocol.HELLO, *hello]]))
        except MPI.MPIError:
            return "refused"
        assert hello.concurrency > 0
        assert all(type(name) is str for name in (hello.host, *(hello.names or {}).values()))
        return "accepted"

    assert covers(fuzz(500, check), "accepted", "refused")


def call(number, function, mode=0, start_timeout=0.0, run=0):
    return [
        protocol.CALL,
        number,
        function,
        pack(((number,), {}), "", False),
        mode,
        start_timeout,
        run,
    ]


def orders(draw):
    """What a manager says of four calls, with one part of it reshaped or said twice."""
    entries = [
        call(1, "stream", protocol.STREAM),
        call(2, "plain", run=1),
        call(3, "coroutine", protocol.ASYNC | protocol.IN_MAP),
        call(4, "plain", protocol.AHEAD, 0.001),
        [protocol.CREDIT, 1, 8],
        [protocol.CANCEL, 3],
        [protocol.SUCCEEDED, 1],
        [protocol.ABORTED, 2],
        [protocol.MISSED, [2, {}, {}, True]],
    ]
    return [*entries, draw.choice(entries)] if draw.random() < 0.15 else reshaped(draw, entries)


async def test_whatever_a_manager_says_its_worker_still_serves_the_others(monkeypatch):
    async def coroutine(value):
        return value

    async def ask(comm, message, number):
        """Send ``message`` and a last call. Its result, or None if the worker hangs up."""
        with contextlib.suppress(MPI.MPIError):
            for each in message, [call(number, "coroutine", protocol.ASYNC)]:
                await comm.send(each, 0, protocol.MANAGER_TAG)
            while True:
                for kind, *fields in await comm.recv(None, 0, protocol.WORKER_TAG):
                    if kind == protocol.CLOSE:
                        return None
                    if kind == protocol.RETURNED and fields[0] == number:
                        return unpack(fields[1])

    monkeypatch.setattr("aiompi.pool.serve.LONGEST_PAUSE", 0)
    monkeypatch.setattr("aiompi.pool.serve.FIRST_PAUSE", 0)
    errors, seen = [], set()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    functions = {"plain": abs, "coroutine": coroutine, "stream": range}
    listeners = [await listen("127.0.0.1:0", b"secret") for _ in range(2)]
    addresses = [each.address for each in listeners]
    worker = asyncio.create_task(
        MPI.Pool.serve(addresses, secret="secret", concurrency=2, functions=functions)
    )
    other = await listeners[1].accept()
    try:
        for seed in seeds(100):
            with case(seed) as draw:
                async with asyncio.timeout(20):
                    connection = await listeners[0].accept()
                    try:
                        seen.add(await ask(connection.comm, orders(draw), 1000))
                    finally:
                        connection.abort()
                    assert await ask(other.comm, [[protocol.CANCEL, 0]], seed) == seed
                assert not errors
    finally:
        worker.cancel()
        await asyncio.wait([worker])
        other.abort()
        for each in listeners:
            each.close()
    assert covers(seen, 1000, None)


def test_a_header_of_pkl5_gives_its_parts_or_an_error():
    program = Path(__file__).with_name("pkl5_headers.py")
    limit = 60 + float(os.environ.get("FUZZ_SECONDS", "0"))
    subprocess.run([sys.executable, "-m", "aiompi.blocking", program], check=True, timeout=limit)
