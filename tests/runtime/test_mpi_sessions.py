"""An `MPI.Session` keeps its rank in the job."""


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
