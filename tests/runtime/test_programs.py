"""What only a whole process shows: its import, its exit, its forks, and loops of its own."""

import pytest

each_transport = pytest.mark.parametrize("transport", ["shm", "tcp"])


def test_importing_and_asking_for_the_place_have_no_side_effect(launcher):
    source = """
        import asyncio, atexit, logging, threading, warnings
        import msgpack, numpy, uvloop
        def state():
            return (
                sorted(os.listdir("/proc/self/fd")), dict(os.environ), threading.enumerate(),
                [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
                list(warnings.filters), sys.unraisablehook, sys.excepthook, atexit._ncallbacks(),
                logging.root.handlers[:], vars(asyncio.events).get("_event_loop_policy"),
            )
        before = state()
        from aiompi import COMM_SELF, COMM_WORLD, stats
        place = COMM_WORLD.rank, COMM_WORLD.size, COMM_SELF.rank, COMM_SELF.size
        assert set(stats().values()) == {0, -1}
        assert state() == before, (before, state())
        print(*place)
    """
    job = launcher.run("-n", 2, source=source)
    assert (job.returncode, job.err, job.lines) == (0, "", ["0 2 0 1", "1 2 0 1"])


@each_transport
def test_ranks_on_plain_asyncio_move_between_loops(launcher, transport):
    source = """
        import asyncio, uvloop, aiompi as MPI
        async def cell():
            comm = await MPI.join()
            print(len(await comm.sendrecv(bytes(1 << 20), 1 - rank)), await comm.allreduce(1))
        for run in asyncio.run, uvloop.run, asyncio.run:
            run(cell())
        asyncio.run(MPI.leave())
    """
    options = {"env": {"AIOMPI_SPIN": "0"}, "python": ["-W", "error"]}
    job = launcher.run("-n", 2, "--transport", transport, source=source, **options)
    assert (job.returncode, job.err, job.lines) == (0, "", ["1048576 2"] * 6)


@each_transport
def test_a_program_that_ends_without_leaving_flushes_at_exit(launcher, transport):
    source = """
        import asyncio, aiompi as MPI
        async def main():
            comm = await MPI.join()
            if rank == 0:
                await comm.isend(bytes(1 << 20), 1)
            else:
                print(len(await comm.recv()), [each async for each in comm.messages(source=0)])
        asyncio.run(main())
    """
    job = launcher.run("-n", 2, "--transport", transport, source=source)
    assert (job.returncode, job.err, job.out) == (0, "", "1048576 []\n")


@each_transport
def test_a_forked_child_has_not_joined_and_takes_none_of_its_parents_messages(launcher, transport):
    source = """
        import multiprocessing, aiompi as MPI
        comm = MPI.COMM_WORLD
        def child():
            try:
                comm.iprobe()
            except MPI.MPIError as error:
                print("refused", "has not joined" in str(error))
            print("alone", MPI.run(lambda comm: comm.allreduce(1)))
        request = await comm.irecv(source=1 - rank)
        await comm.barrier()
        await comm.isend(bytes(1 << 20), 1 - rank)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        print("parent", process.exitcode, len(await request), await comm.allreduce(1))
    """
    flags = ["-W", "ignore::DeprecationWarning"]
    job = launcher.run("-n", 2, "--transport", transport, source=source, python=flags)
    assert (job.returncode, job.err) == (0, "")
    assert job.lines == sorted(["refused True", "alone 1", "parent 0 1048576 2"] * 2)


def test_terminating_a_forked_child_ends_it_and_not_its_parent(launcher):
    source = """
        import multiprocessing, aiompi as MPI
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        process = context.Process(target=lambda: (ready.set(), forever()))
        process.start()
        ready.wait()
        process.terminate()
        process.join()
        print(process.exitcode, await MPI.COMM_WORLD.allreduce(1))
    """
    job = launcher.run(source=source, python=["-W", "ignore::DeprecationWarning"])
    assert (job.returncode, job.err, job.out) == (0, "", "-15 1\n")
