"""The deadlock report with default settings. It takes 18 s, so ``make test`` leaves it out."""

DIFFERING_TAGS = """
import asyncio, aiompi as MPI
async def main(comm):
    async with asyncio.TaskGroup() as group:
        group.create_task(comm.allreduce(1, tag=f"a{comm.rank}"))
        group.create_task(comm.bcast(1, root=1 - comm.rank, tag=f"b{comm.rank}"))
MPI.run(main)
"""


def test_differing_tags_in_two_tasks_of_each_rank_are_reported_with_default_settings(launcher):
    job = launcher.start("-n", 2, "--timeout", 30, source=DIFFERING_TAGS)
    report = job.read_until("a cycle of 2 ranks", fd=job.stderr.fileno())
    assert report.startswith("aiompi: deadlock: ranks 0, 1 wait only for one another")
