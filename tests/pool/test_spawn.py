"""`Pool.spawn`, from a script whose functions the workers can't import."""

import sys

WITH_CLOUDPICKLE = """
    import asyncio, dataclasses
    import aiompi as MPI

    @dataclasses.dataclass
    class Point:
        x: int

    class Refusal(Exception):
        pass

    table, seen = None, []

    def see():
        seen.append(len(seen))
        return seen

    def load():
        global table
        table = {"rank": MPI.COMM_WORLD.rank}

    def shifted(point):
        if point.x < 0:
            raise Refusal(point)
        return Point(point.x + step)

    async def total():
        return await MPI.COMM_WORLD.allreduce(table["rank"] + 1)

    async def share(value, fails=None):
        if MPI.COMM_WORLD.rank == fails:
            raise Refusal()
        return await MPI.COMM_WORLD.bcast(value)

    async def main():
        global step
        async with await MPI.Pool.spawn(2, initializer=load) as pool:
            assert await pool.run_all(total) == [3, 3]
            await pool.run_all(see)
            assert await pool.run_all(see) == [[0, 1]] * 2
            seen.append("the caller's")
            assert await pool.run_all(see) == [["the caller's", 1]] * 2
            for fails in (0, 1):
                await asyncio.gather(pool.run_all(share, 2, fails), return_exceptions=True)
                assert await pool.run_all(share, 3) == [3, 3]
            for step in (1, 2):
                assert await pool.submit(shifted, Point(1)) == Point(1 + step)
            try:
                await pool.submit(shifted, Point(-1))
            except Refusal as error:
                print(error)
            pids = [worker.pid for worker in pool.workers]
            try:
                await pool.submit(os._exit, 3)
            except MPI.ProcFailedError as error:
                print(error)
                (dead,) = error.ranks
            print(await pool.run_all(lambda: table))
            replacement = pool.workers[dead]
            assert replacement.pid not in pids
            assert await replacement.submit(lambda: MPI.COMM_WORLD.size) == 2
            try:
                await replacement.submit(total)
            except MPI.PeerLeftError:
                print("raised")

    asyncio.run(main())
"""

WITHOUT = """
    sys.modules["cloudpickle"] = None
    import aiompi as MPI

    def local():
        pass

    async def main(comm):
        pool = await MPI.Pool.spawn(1)
        for function in (local, lambda: 1):
            try:
                await pool.submit(function)
            except TypeError as error:
                print(error)
        print(await pool.submit(str, "__main__"))
        pool.submit(abs, 1)
        await asyncio.Event().wait()

    import asyncio
    MPI.run(main)
"""


def run(launcher, source):
    return launcher.start_command(sys.executable, launcher.write(source)).finish()


def test_spawned_workers_run_the_scripts_functions_keep_state_and_are_replaced(launcher):
    job = run(launcher, WITH_CLOUDPICKLE)
    assert job.returncode == 0, job.err
    refusal, death, tables, collective = job.out.splitlines()
    assert refusal == "Point(x=-1)"
    dead = int(death.split()[2])
    assert death == f"Pool: rank {dead} died while it held _exit (try 1, with retries=0)"
    assert tables == str([{"rank": 0}, {"rank": 1}])
    assert collective == "raised"
    assert "Traceback" not in job.err


def test_a_missing_cloudpickle_and_a_forgotten_await_are_named(launcher):
    job = run(launcher, WITHOUT)
    *refusals, result = job.out.splitlines()
    assert ["aiompi[cloudpickle]" in line for line in refusals] == [True, True]
    assert result == "__main__"
    assert "submit(...) was never awaited" in job.err


CLOSES_TWICE = """
    import aiompi as MPI
    from aiompi.pool.protocol import Channel

    close = Channel.close

    async def close_again(channel):
        channel.close_posted = False  # as when the first CLOSE is not yet known to have left
        await close(channel)

    async def main(comm):
        Channel.close = close_again
        await (await MPI.Pool.spawn(2)).close()

    MPI.run(main)
"""


def test_a_second_close_from_the_manager_is_not_logged_as_lost(launcher):
    job = run(launcher, CLOSES_TWICE)
    assert (job.returncode, job.err) == (0, "")
