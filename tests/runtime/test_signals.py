"""`run` turns SIGINT and SIGTERM into the cancellation of ``main``."""

import asyncio
import signal
import threading

import pytest

import aiompi as MPI

LIMIT = 20
ENDINGS = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit}
each_signal = pytest.mark.parametrize("number", ENDINGS, ids=lambda number: number.name)


@pytest.fixture(autouse=True)
def heard():
    """The signals that reach the program's own handler, which must be back in place at the end."""
    heard = []

    def handler(number, frame):
        heard.append(number)

    previous = {number: signal.signal(number, handler) for number in ENDINGS}
    yield heard
    assert [signal.signal(*each) for each in previous.items()] == [handler, handler]


async def signalled(comm, number):
    """Wait in a receive, while another thread sends the signal."""
    sender = threading.Thread(target=signal.raise_signal, args=[number])
    asyncio.get_running_loop().call_soon(sender.start)
    try:
        await asyncio.wait_for(comm.recv(), LIMIT)
    finally:
        sender.join()


@each_signal
def test_a_signal_cancels_main_which_can_still_communicate(number, heard):
    seen = []

    async def main(comm):
        try:
            await signalled(comm, number)
        except asyncio.CancelledError:
            seen.append(await comm.sendrecv("cleaning up", 0))
            raise

    with pytest.raises(ENDINGS[number]) as raised:
        MPI.run(main)
    assert raised.value.args == (() if number == signal.SIGINT else (143,))
    assert (seen, heard) == (["cleaning up"], [])


@each_signal
def test_a_main_that_takes_the_cancellation_returns_its_result(number):
    async def main(comm):
        try:
            await signalled(comm, number)
        except asyncio.CancelledError:
            return "drained"

    assert MPI.run(main) == "drained"


@each_signal
def test_a_second_signal_stops_a_main_that_blocks_its_loop(number):
    delivered = []

    async def main(comm):
        for _ in range(3):
            signal.raise_signal(number)
            delivered.append(number)

    with pytest.raises(ENDINGS[number]):
        MPI.run(main)
    assert delivered == [number]


@each_signal
def test_without_handle_signals_the_programs_handler_stays(number, heard):
    async def main(comm):
        signal.raise_signal(number)
        return await comm.sendrecv("went on", 0)

    assert MPI.run(main, handle_signals=False) == "went on"
    assert heard == [number]


def test_a_cancellation_that_no_signal_caused_stays_one():
    async def main(comm):
        asyncio.current_task().cancel()
        await comm.recv()

    with pytest.raises(asyncio.CancelledError):
        MPI.run(main)
