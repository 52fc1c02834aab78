"""A web service on rank 0 that fans its requests out to the other ranks.

    pip install starlette uvicorn
    python -m aiompi.launch -n 4 --signal-to root --on-failure continue examples/service.py

    curl 'localhost:8000/primes?below=50000000&timeout=5'   # all workers; 504 if they take longer
    curl -X POST 'localhost:8000/table?mib=512'             # a large array to every worker
    curl localhost:8000/health                              # answers during either

``--signal-to root`` lets Ctrl-C finish the requests in flight before the workers stop. With
``--on-failure continue``, a dead worker's tasks go to the others.
"""

import asyncio
import math
import signal
import socket
import sys

import numpy as np
import uvicorn
from numpy.typing import NDArray
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

import aiompi as MPI

SEGMENT = 1_000_000
tables: dict[str, NDArray[np.float64]] = {}


def count_primes(start: int, below: int) -> int:
    """Sieve one segment. A plain function runs in a thread, so its worker's loop stays free."""
    stop = min(start + SEGMENT, below)
    is_prime = np.ones(stop - start, bool)
    is_prime[: max(0, 2 - start)] = False
    for factor in range(2, math.isqrt(stop) + 1):
        first = max(factor * factor, start + -start % factor)
        is_prime[first - start :: factor] = False
    return int(is_prime.sum())


def keep(table: NDArray[np.float64]) -> float:
    tables["current"] = table
    return float(table.sum())


def parameter(request: Request, name: str, default: float, most: float) -> float:
    try:
        value = float(request.query_params.get(name, default))
    except ValueError:
        value = math.nan
    if not 0 <= value <= most:
        raise HTTPException(400, f"{name} must be a number from 0 to {most:g}")
    return value


def application(pool: MPI.Pool) -> Starlette:
    async def primes(request: Request) -> JSONResponse:
        below = int(parameter(request, "below", SEGMENT, most=1e11))
        starts = range(0, below, SEGMENT)
        # The timeout cancels the map, which drops the segments that no worker has begun.
        async with asyncio.timeout(parameter(request, "timeout", 10, most=600)):
            counts = pool.map(count_primes, starts, (below for _ in starts), ordered=False)
            return JSONResponse({"primes": sum([count async for count in counts])})

    async def table(request: Request) -> JSONResponse:
        length = int(parameter(request, "mib", 64, most=1024) * 2**20) // 8
        async with asyncio.timeout(parameter(request, "timeout", 60, most=600)):
            ones = await asyncio.to_thread(np.ones, length)
            return JSONResponse({"sums": await pool.run_all(keep, ones)})

    async def health(request: Request) -> JSONResponse:
        traffic = {name: count for name, count in MPI.stats().items() if count > 0}
        return JSONResponse({"workers": pool.size, "traffic": traffic})

    async def unavailable(request: Request, error: Exception) -> JSONResponse:
        if isinstance(error, TimeoutError):
            return JSONResponse({"error": "the workers took too long"}, 504)
        return JSONResponse({"error": str(error)}, 503)

    return Starlette(
        routes=[
            Route("/primes", primes),
            Route("/table", table, methods=["POST"]),
            Route("/health", health),
        ],
        exception_handlers={TimeoutError: unavailable, MPI.ProcFailedError: unavailable},
    )


async def main(comm: MPI.Intracomm, port: int) -> None:
    async with MPI.Pool(comm, retries=1) as pool:
        if pool is None:
            return
        # uvicorn takes these signals while it serves, and raises them again once it has drained.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        server = uvicorn.Server(uvicorn.Config(application(pool), log_level="warning"))
        with socket.create_server(("127.0.0.1", port)) as listener:
            print(f"{pool.size} workers behind port {listener.getsockname()[1]}", flush=True)
            await server.serve([listener])


if __name__ == "__main__":
    MPI.run(main, int(sys.argv[1]) if sys.argv[1:] else 8000)
