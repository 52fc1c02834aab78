"""Long runs, which look for the races that no single case reaches."""

import asyncio
import os
import random
import time
from collections import Counter

import numpy as np
import pytest

pytestmark = pytest.mark.ranks(2, transport=["shm", "tcp"], timeout=240)

MESSAGES = 100_000
BATCH = 50
LARGEST = 300_000
NOISE = random.Random(0).randbytes(LARGEST + 256)
WAYS = ["task.cancel", "timeout", "request.cancel"]
MOMENTS = ["before", "during", "after"]
GO = 1
HUGE = 64 << 20
"""More than a rank can copy by itself in the few loop turns before a strike."""


def numbered(number):
    """One in 100 is past the eager limit, and the others are of up to 2,000 bytes."""
    scatter = number * 2654435761 >> 8
    size = 66_000 + scatter % (LARGEST - 66_000) if number % 100 == 37 else scatter % 2000
    return number.to_bytes(8) + NOISE[number % 256 : number % 256 + size]


async def send_numbered(comm):
    for first in range(0, MESSAGES, BATCH):
        await comm.recv(source=1, tag=GO)
        for number in range(first, first + BATCH):
            await comm.Send(numbered(number), 1)


class Canceller:
    """Cancels receives in each way, and counts at which moment each cancellation came."""

    def __init__(self, comm, rng):
        self.comm, self.rng = comm, rng
        self.happened = Counter()
        self.moment = None

    def strike(self, request, matched, advance, cancel):
        advance(request)
        self.moment = "after" if request.done() else "during" if matched else "before"
        cancel()

    async def attempt(self, room):
        way, polls = self.rng.choice(WAYS), self.rng.choice([0, 0, 1, 3, 200])
        return await self.cancel(room, way, lambda each: [each.Get_status() for _ in range(polls)])

    async def cancel(self, room, way, advance):
        """Cancel a receive. Return its status if it was handed over first, or else None."""
        matched = self.comm.iprobe(0)
        request = await self.comm.Irecv(room, 0)
        loop = asyncio.get_running_loop()
        try:
            if way == "request.cancel":
                self.strike(request, matched, advance, request.cancel)
                return await request
            if way == "task.cancel":
                task = asyncio.create_task(asyncio.wait_for(request, None))
                loop.call_soon(self.strike, request, matched, advance, task.cancel)
                return await task
            async with asyncio.timeout(None) as limit:
                loop.call_soon(self.strike, request, matched, advance, lambda: None)
                limit.reschedule(0)  # it expires in the same loop turn, just after the polls
                return await request
        except (asyncio.CancelledError, TimeoutError):
            if asyncio.current_task().cancelling():
                raise
            self.happened[way, self.moment] += 1
            return None


async def send_and_stand_still(comm, gate):
    os.mkfifo(gate)
    for _ in range(2 * len(WAYS)):
        await comm.recv(source=1, tag=GO)
        request = await comm.Isend(np.full(HUGE, 7, "u1"), 1)
        gate.read_bytes()  # blocks the loop, so that this rank moves no payload
        await request


async def cancel_at_every_moment(comm, canceller, gate):
    def complete(request):
        gate.write_bytes(b"")
        while not request.Get_status():
            pass

    for way in WAYS:
        for moment in ("during", "after"):
            room = np.zeros(HUGE, "u1")
            assert await canceller.cancel(room, way, id) is None
            await comm.send(None, 0, GO)
            await comm.probe(0)
            assert await canceller.cancel(room, way, complete if moment == "after" else id) is None
            if moment == "during":
                gate.write_bytes(b"")
            room[:] = 0
            await comm.Recv(room, 0)
            assert (room == 7).all()


async def test_numbered_messages_arrive_once_and_in_order_under_random_cancellation(
    comm, shared_tmp_path
):
    if comm.rank == 0:
        await send_and_stand_still(comm, shared_tmp_path / "gate")
        await send_numbered(comm)
        await comm.send("end", 1)
        return
    rng = random.Random(1)
    canceller, room = Canceller(comm, rng), np.empty(LARGEST + 8, "u1")
    await cancel_at_every_moment(comm, canceller, shared_tmp_path / "gate")
    assert set(canceller.happened) == {(way, moment) for way in WAYS for moment in MOMENTS}
    for number in range(MESSAGES):
        expected, status = numbered(number), None
        if number % BATCH == 0:
            assert await canceller.attempt(room) is None
            await comm.send(None, 0, GO)
        chance = 0.7 if len(expected) > 2008 or number % BATCH == 0 else 0.1
        while status is None and rng.random() < chance:
            status = await canceller.attempt(room)
            if status is None:
                room[: len(expected)] = 0
        status = status or await comm.Recv(room, 0)
        assert room[: status.count].tobytes() == expected, f"message {number}"
    assert await comm.recv() == "end"


async def test_pauses_around_the_spin_to_sleep_point_never_stall_a_two_way_run(comm):
    rng, other = random.Random(comm.rank), 1 - comm.rank
    for number in range(6000):
        # Short pauses make the spin adapt up to 200 us, and long ones down to 25 us.
        longest = 1500e-6 if number // 100 % 6 == 5 else rng.choice([50e-6, 300e-6])
        until = time.perf_counter() + rng.uniform(0, longest)
        padding = bytes(70_000 if number % 53 == 0 else 0)
        if number % 2 == comm.rank:
            while time.perf_counter() < until:
                pass
            await comm.send([number, padding], other)
        elif number % 7:
            assert await comm.recv(source=other) == [number, padding]
        else:
            [request], _ = await asyncio.wait([await comm.irecv(source=other)])
            assert request.result() == [number, padding]
