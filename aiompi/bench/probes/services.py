"""Probes of a listening pool on rank 0, whose worker is rank 1. Both use only loopback."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

import aiompi as MPI
from aiompi.bench.probes import Reading
from aiompi.bench.probes.memory import resident
from aiompi.bench.probes.timing import median_ratio
from aiompi.bench.workloads.base import check_equal, check_ramp, ramp

GRPC_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
]


async def echo(value: Any) -> Any:
    return value


def plain_echo(value: Any) -> Any:
    return value


async def count_to(count: int) -> AsyncIterator[int]:
    for number in range(count):
        yield number


@asynccontextmanager
async def _pool(comm: MPI.Intracomm, concurrency: int) -> AsyncIterator[Any]:
    """Collective. Rank 1 gets None."""
    secret = await comm.bcast(secrets.token_hex(16))
    if comm.rank == 0:
        async with await MPI.Pool.listen("127.0.0.1:0", secret) as pool:
            await comm.bcast(pool.address)
            yield pool
            await comm.Barrier()
        return
    address = await comm.bcast(None)
    serving = asyncio.create_task(MPI.Pool.serve(address, secret, concurrency=concurrency))
    yield None
    await comm.Barrier()
    serving.cancel()
    with suppress(asyncio.CancelledError):
        await serving


@asynccontextmanager
async def _grpc_echo(comm: MPI.Intracomm, of_array: bool) -> AsyncIterator[Any]:
    """Collective. Rank 0 gets the call. It moves bare bytes, so it pays nothing for protobuf."""
    import grpc  # In the `bench` extra.

    dump, load = (np.ndarray.tobytes, np.frombuffer) if of_array else (None, None)
    if comm.rank == 0:
        address = f"127.0.0.1:{await comm.bcast(None, 1)}"
        async with grpc.aio.insecure_channel(address, GRPC_OPTIONS) as channel:
            yield channel.unary_unary("/bench/Echo", dump, load)
        await comm.Barrier()
        return

    async def handle(request: Any, context: Any) -> Any:
        return request

    server = grpc.aio.server(options=GRPC_OPTIONS)
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(handle, load, dump)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    await comm.bcast(port, 1)
    yield None
    await comm.Barrier()
    await server.stop(None)


async def against_grpc(
    comm: MPI.Intracomm, size: int, plain: bool, calls: int, turns: int
) -> Reading:
    """The round trip of ``pool.submit`` over that of a unary ``grpc.aio`` call. Both echo.

    The value is an array of ``size`` bytes, or for 0 a few bytes.
    """
    value: Any = ramp(size, first=1) if size else b"a short prompt"

    async def timed(call: Callable[[Any], Awaitable[Any]] | None) -> float:
        if call is None:
            return 0.0
        for _ in range(max(1, calls // 4)):
            await call(value)
        start = perf_counter()
        for _ in range(calls):
            result = await call(value)
        elapsed = perf_counter() - start
        if size:
            check_ramp(result, size, first=1)
        else:
            check_equal(result, value)
        return elapsed

    async with _pool(comm, 1) as pool, _grpc_echo(comm, size > 0) as theirs:
        ours = pool and partial(pool.submit, plain_echo if plain else echo)
        ratio, times = await median_ratio(comm, partial(timed, ours), partial(timed, theirs), turns)
    return Reading(ratio, f"{times} for {calls}")


async def growth(comm: MPI.Intracomm, calls: int, callers: int) -> Reading:
    """What either side grows by in ``calls`` requests: calls, streams and abandoned streams."""

    async def request(count: int) -> None:
        for number in range(count):
            if number % 3 == 0:
                check_equal(await pool.submit(plain_echo, number), number)
            elif number % 3 == 1:
                check_equal([each async for each in pool.stream(count_to, 3)], [0, 1, 2])
            else:
                async for _ in pool.stream(count_to, 100):
                    break

    sizes = []
    async with _pool(comm, 8) as pool:
        for count in (calls // 10, calls):
            if pool is not None:
                await asyncio.gather(*(request(count // callers) for _ in range(callers)))
            await comm.Barrier()
            sizes.append(resident())
    return Reading(sizes[1] - sizes[0])
