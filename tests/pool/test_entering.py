"""Entering a pool when a rank of its communicator is gone."""

import asyncio

import pytest

import aiompi as MPI
from aiompi.testing import kill, simulate


@pytest.mark.parametrize("error", [MPI.PeerLeftError, MPI.ProcFailedError])
async def test_every_rank_gets_the_error_though_the_others_stay(error):
    outcomes = []

    async def main(comm):
        if comm.rank == 5:
            if error is MPI.ProcFailedError:
                kill(5)
            return
        with pytest.raises(MPI.MPIError) as caught:
            async with asyncio.timeout(10), MPI.Pool(comm):
                pass
        outcomes.append(caught.type)
        await asyncio.sleep(100)

    await simulate(main, ranks=8, hosts=[0, 0, 1, 1, 2, 2, 3, 3], on_failure="continue")
    assert outcomes == [error] * 7
