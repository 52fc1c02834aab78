"""mpi4py as asyncio programs use it today. Like `peer_rank`, it runs in the peer's environment."""

# mypy: disable-error-code="import-not-found, misc"

import asyncio
from typing import Any

from workloads.point_to_point import PingPong

LOOP = asyncio.new_event_loop()


async def polled(request: Any) -> None:
    while not request.Test():
        await asyncio.sleep(0)


class PolledPingPong(PingPong):
    """``Isend`` and ``Irecv``, each followed by a loop on ``Test()`` and ``sleep(0)``."""

    def run(self, rounds: int) -> None:
        LOOP.run_until_complete(self.play(rounds))

    async def play(self, rounds: int) -> None:
        comm, outbox, inbox = self.comm, self.outbox, self.inbox
        if comm.rank == 0:
            for _ in range(rounds):
                await polled(comm.Isend(outbox, 1))
                await polled(comm.Irecv(inbox, 1))
        else:
            for _ in range(rounds):
                await polled(comm.Irecv(inbox, 0))
                await polled(comm.Isend(outbox, 0))
