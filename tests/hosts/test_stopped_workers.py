"""Launched and spawned pools whose workers get real signals. Each wait for one takes seconds."""

import sys

STOPPED = """
    import asyncio, numpy as np
    import aiompi as MPI

    async def use(pool):
        stopped, other = (worker.pid for worker in pool.workers)
        os.kill(stopped, signal.SIGSTOP)
        calls = [pool.submit(np.sum, np.ones(1 << 20)) for _ in range(4)]
        assert await asyncio.gather(*calls) == [1 << 20] * 4
        assert {await pool.submit(os.getpid) for _ in range(10)} == {other}
        return stopped
"""

LAUNCHED = """
    async def main(comm):
        async with MPI.Pool(comm, retries=1) as pool:
            if pool is not None:
                os.kill(stopped := await use(pool), signal.SIGCONT)
                while await pool.submit(os.getpid) != stopped:
                    pass

    MPI.run(main)
"""

SPAWNED = """
    async def terminated():
        os.kill(os.getpid(), signal.SIGTERM)
        await asyncio.sleep(0.1)
        return os.getpid()

    async def main():
        async with await MPI.Pool.spawn(2, retries=1) as pool:
            drained = await pool.workers[0].submit(terminated)
            assert drained not in (pids := await pool.run_all(os.getpid))
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            while set(pids) & {worker.pid for worker in pool.workers}:
                await asyncio.sleep(0.01)
            assert await pool.run_all(lambda: MPI.COMM_WORLD.rank) == [0, 1]
            await use(pool)

    asyncio.run(main())
"""


def test_a_stopped_rank_is_avoided_and_used_again(launcher):
    job = launcher.run("-n", 3, source=STOPPED + LAUNCHED)
    assert (job.returncode, job.err) == (0, "")


def test_spawned_workers_drain_are_replaced_and_end_with_the_pool_even_if_stopped(launcher):
    job = launcher.start_command(sys.executable, launcher.write(STOPPED + SPAWNED)).finish(limit=90)
    assert job.returncode == 0, job.err
    assert "Traceback" not in job.err
    assert "does not answer" in job.err
