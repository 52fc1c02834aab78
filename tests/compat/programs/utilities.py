"""Checks `mpi4py.util` on three ranks or more. It passes with the real mpi4py too."""

import itertools
import threading

import numpy as np
from mpi4py import MPI
from mpi4py.futures import MPICommExecutor, get_comm_workers
from mpi4py.util import dtlib, pkl5, sync

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
right, left = (rank + 1) % size, (rank - 1) % size


def small(seed):
    return {"seed": seed, "a": np.arange(3) + seed, "b": None}


def large(seed):
    fortran = np.asfortranarray(np.arange(90000.0).reshape(300, 300) + seed)
    return {"seed": seed, "a": fortran, "b": np.full(1 << 19, seed, np.uint8)}


def text(seed):
    return {"seed": seed, "a": np.zeros(0), "b": str(seed) * 100000}


def check(found, make, seed):
    np.testing.assert_equal(found, expected := make(seed))
    assert found["a"].flags.writeable
    assert found["a"].strides == expected["a"].strides or not found["a"].size


def point_to_point(comm, make):
    status = MPI.Status()
    request = comm.isend(make(rank), right, 5)
    check(comm.recv(status=status), make, left)
    assert (status.source, status.tag) == (left, 5)
    assert request.wait() is None
    assert not request
    comm.Barrier()
    check(comm.sendrecv(make(rank), right, 1, source=left, recvtag=1), make, left)
    request = comm.issend(make(rank), right, 2)
    assert request.test() == (False, None)
    comm.Barrier()
    message = comm.mprobe(left, 2, status)
    statuses = []
    _, found = pkl5.Request.waitall([request, message.irecv()], statuses)
    check(found, make, left)
    assert (statuses[1].source, statuses[1].tag, status.tag) == (left, 2, 2)
    assert comm.improbe(left, 2) is None
    comm.send(make(0), MPI.PROC_NULL)
    assert comm.recv(source=MPI.PROC_NULL) is None
    comm.Barrier()


def every_length(comm):
    for length in range(260):
        assert comm.sendrecv(bytes(length), right, source=left) == bytes(length)


def collectives(comm, make):
    stray = comm.Irecv(bytearray(1))  # must not take a collective's message
    check(comm.bcast(make(rank), root=1), make, 1)
    check(comm.scatter(map(make, range(size)) if rank == 2 else None, root=2), make, rank)
    gathered = comm.gather(make(rank), root=1)
    assert (gathered is None) == (rank != 1)
    everyone = comm.allgather(make(rank))
    exchanged = comm.alltoall([make(10 * rank + peer) for peer in range(size)])
    for peer in range(size):
        check((gathered or everyone)[peer], make, peer)
        check(everyone[peer], make, peer)
        check(exchanged[peer], make, 10 * peer + rank)
    stray.Cancel()
    stray.Wait()
    comm.Barrier()


def between_groups(make):
    """Rank 0 is alone in its group. The root is rank 1."""
    local = world.Split(rank > 0)
    comm = pkl5.Intercomm(local.Create_intercomm(0, world, int(rank == 0)))
    root = {0: 0, 1: MPI.ROOT}.get(rank, MPI.PROC_NULL)
    given = comm.bcast(make(rank), root), comm.scatter([make(7)], root)
    gathered = comm.gather(make(rank), root)
    assert (gathered is None) == (rank != 1)
    if rank == 0:
        check(given[0], make, 1)
        check(given[1], make, 7)
    else:
        assert given == (None, None)
    if rank == 1:
        check(gathered[0], make, 0)
    check(comm.allgather(make(rank))[0], make, int(rank == 0))
    check(comm.alltoall([make(rank)] * comm.remote_size)[0], make, int(rank == 0))
    comm.Free()
    local.Free()


def from_threads(comm):
    """The parts of objects with one tag do not get mixed."""
    seeds = []

    def exchange(first):
        for seed in range(first, first + 4):
            found = comm.sendrecv(large(seed), right, source=left)
            check(found, large, found["seed"])
            seeds.append(found["seed"])

    threads = [threading.Thread(target=exchange, args=(first,)) for first in (0, 4, 8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seeds) == list(range(12))


def datatypes():
    nested = np.dtype([("f0", "i1,(2,3)f8"), ("f1", "4u2")])
    for dtype in map(
        np.dtype, ("?", "q", "D", "3f4", "i1,f8", np.dtype("d,b", align=True), nested)
    ):
        datatype = dtlib.from_numpy_dtype(dtype).Commit()
        assert (datatype.extent, dtlib.to_numpy_dtype(datatype)) == (dtype.itemsize, dtype)
        sent, found = np.ones(2, dtype), np.zeros(2, dtype)
        world.Sendrecv([sent, 2, datatype], right, 0, [found, 2, datatype], left, 0)
        assert (found == sent).all()
        datatype.Free()
    vector = dtlib.to_numpy_dtype(MPI.INT.Create_vector(2, 3, 5))
    assert (vector.itemsize, vector.fields["f1"]) == (32, (np.dtype("3i"), 20))
    assert dtlib.to_numpy_dtype(MPI.DOUBLE_INT) == np.dtype("d,i", align=True)


def synchronization():
    counter = sync.Counter(10, 2, comm=world, root=1)
    with sync.Sequential(world):
        assert next(counter) == 10 + 2 * rank
    world.Barrier()

    mutex = sync.Mutex(recursive=True, comm=world)
    for _ in range(5):
        with mutex, mutex:
            assert counter.next(1) + 1 == counter.next(-1)
    world.Barrier()
    with sync.Sequential(world):
        assert mutex.acquire(blocking=False) == (rank == 0)
    world.Barrier()
    mutex.free()

    turn, condition = sync.Counter(size - 1, comm=world), sync.Condition(comm=world)
    with condition, condition:
        condition.wait_for(lambda: turn.next(0) == rank)
        turn.next(-1)
        condition.notify_all()

    inside, semaphore = sync.Counter(comm=world), sync.Semaphore(2, comm=world)
    for _ in range(5):
        with semaphore:
            assert inside.next(1) < 2
            inside.next(-1)
    for each in (counter, turn, condition, inside, semaphore):
        each.free()


def sum_of_workers(_):
    return get_comm_workers().allreduce(world.rank)


def executor_on_ranks():
    with MPICommExecutor(world, root=1) as executor:
        assert (executor is None) == (rank != 1)
        if executor is not None:
            assert executor.num_workers == size - 1
            assert set(executor.map(sum_of_workers, range(size - 1))) == {sum(range(size)) - 1}
    with MPICommExecutor(MPI.COMM_SELF) as executor:
        assert executor.submit(lambda: rank).result() == rank


wrapped = pkl5.Intracomm(world.Dup())
for step, make in itertools.product((point_to_point, collectives), (small, large, text)):
    step(wrapped, make)
for make in (small, large):
    between_groups(make)
every_length(wrapped)
from_threads(wrapped)
wrapped.Free()
datatypes()
synchronization()
executor_on_ranks()
if rank == 0:
    print("passed")
