"""A web service that streams its replies from workers, which may come and go at any time.

    pip install starlette uvicorn
    cd examples; export AIOMPI_SECRET=$(openssl rand -hex 16)
    uvicorn service:app --workers 4 &
    python -m aiompi.worker 127.0.0.1:7000-7003 --functions service:generate --concurrency 8 &
    curl -N 'localhost:8000/?prompt=workers+come+and+go'

Start, kill and restart workers and uvicorn in any order. A request that has no word yet is retried
on another worker. One that has begun is cut short, which its client sees as an error.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

import aiompi as MPI

ADDRESS = os.environ.get("POOL_ADDRESS", "127.0.0.1:7000-7003")


async def generate(prompt: str) -> AsyncIterator[str]:
    """The model. It runs on a worker."""
    for word in prompt.split():
        await asyncio.sleep(0.02)
        yield f"{word.upper()}\n"


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[dict[str, MPI.Pool]]:
    async with await MPI.Pool.listen(ADDRESS, retries=1, max_pending=1000) as pool:
        yield {"pool": pool}


async def reply(request: Request) -> Response:
    words = request.state.pool.stream(generate, request.query_params.get("prompt", ""))

    async def body(word: str) -> AsyncIterator[str]:
        while word:
            yield word
            word = await asyncio.wait_for(anext(words, ""), 10)

    try:  # The first word decides the status.
        return StreamingResponse(body(await asyncio.wait_for(anext(words, ""), 10)))
    except (MPI.MPIError, TimeoutError) as error:
        return Response(repr(error), 503)


app = Starlette(routes=[Route("/", reply)], lifespan=lifespan)
