"""An `MPI.Session` keeps its rank in the job, and limits the buffered sends of its own."""

import pytest

import aiompi as MPI
from aiompi.testing import simulate


async def test_a_session_buffer_serves_the_communicators_that_come_from_the_session():
    async def main(comm):
        session = await MPI.Session.Init()
        room = bytearray(2)
        session.Attach_buffer(room)
        first = await MPI.Intracomm.Create_from_group(session.Create_group("mpi://SELF"))
        for made in await first.Split(), await MPI.Intracomm.Create_from_group(first.group):
            with pytest.raises(MPI.MPIError, match="don't fit the attached buffer"):
                await made.Bsend(b"long", 0)
        await comm.Bsend(b"long", 0)
        await comm.Recv(bytearray(4))
        assert await session.Detach_buffer() is room

    await simulate(main, ranks=1)


def test_a_rank_stays_in_its_job_while_a_session_or_the_world_needs_it(launcher):
    source = """
import aiompi as MPI

async def size_of(session):
    comm = await MPI.Intracomm.Create_from_group(session.Create_group("mpi://WORLD"))
    return await comm.allreduce(1)

async def main():
    first, second = await MPI.Session.Init(), await MPI.Session.Init()
    await first.Finalize()
    assert await size_of(second) == 2
    await second.Finalize()
    assert MPI.Is_finalized()

    session = await MPI.Session.Init()
    await MPI.Init()
    await session.Finalize()
    assert await MPI.COMM_WORLD.allreduce(1) == 2

    session = await MPI.Session.Init()
    await MPI.Finalize()
    assert await size_of(session) == 2
    await session.Finalize()
    assert MPI.Is_finalized()

import asyncio
asyncio.run(main())
"""
    (launcher.directory / "sessions.py").write_text(source)
    job = launcher.start("-n", 2, "sessions.py")
    job.finish()
    assert (job.returncode, job.err) == (0, "")
