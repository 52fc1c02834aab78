"""Most of these tests make the pytest process itself a job of one rank."""

import asyncio

import pytest
import uvloop

import aiompi as MPI

LIMIT = 20


@pytest.fixture(autouse=True)
def leaves_the_job():
    """A test that fails while it has joined must not take the next ones with it."""
    yield
    if MPI.COMM_WORLD.size == 1:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(MPI.leave())


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def on_a_loop(request):
    """Runs a coroutine on a new loop of each kind, with a time limit."""

    async def limited(coroutine):
        async with asyncio.timeout(LIMIT):
            return await coroutine

    def run(coroutine):
        with asyncio.Runner(loop_factory=request.param) as runner:
            return runner.run(limited(coroutine))

    return run
