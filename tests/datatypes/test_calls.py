"""Every call takes every layout on either side, and leaves the neighbouring bytes untouched."""

import itertools
import mmap

import numpy as np
import pytest

import aiompi as MPI

SLICED = {"AIOMPI_EAGER_LIMIT": "256", "AIOMPI_SLICE_SIZE": "1K"}
pytestmark = pytest.mark.ranks(2, transport=["shm", "tcp"], env=SLICED, timeout=60)
NATIVE, FOREIGN = np.dtype("d"), np.dtype("d").newbyteorder()
GUARD = 0xA5
LAYOUTS = {
    "flat": (NATIVE, 8, 16),
    "strided": (NATIVE, 24, 16),
    "reversed, swapped and unaligned": (FOREIGN, -8, 3),
    "vector": (NATIVE, 16, 8),
}


class GuardedBuffer:
    """Numbers amid guard bytes. A "vector" is given as the memory and a derived type."""

    def __init__(self, layout, values):
        dtype, stride, margin = LAYOUTS[layout]
        length = abs(stride) * len(values)
        self.memory = np.full(2 * margin + length, GUARD, "u1")
        first = margin if stride > 0 else margin + length + stride
        self.array = np.ndarray(len(values), dtype, self.memory, first, (stride,))
        self.array[:] = values
        self.buffer, self.item = self.array, MPI.DOUBLE
        self.spec = self.array
        if layout == "vector":
            self.buffer = self.memory[margin:-margin]
            self.item = MPI.DOUBLE.Create_resized(0, stride).Commit()
            self.spec = [self.buffer, self.item]

    def holds(self, values):
        right = np.array_equal(self.array, values)
        self.array[:] = np.full(8, GUARD, "u1").view(self.array.dtype)
        return right and (self.memory == GUARD).all()


def ramp(rank, count):
    return np.arange(count) + 1000.0 * (rank + 1)


def pairs():
    for sent, expected in itertools.product(LAYOUTS, repeat=2):
        for count in 4, 300:
            yield sent, expected, count


async def test_every_send_and_receive(comm):
    other = 1 - comm.rank
    MPI.Attach_buffer(bytearray(1 << 16))
    for sent, expected, count in pairs():
        data, theirs = GuardedBuffer(sent, ramp(comm.rank, count)), ramp(other, count)
        recvbuf = GuardedBuffer(expected, np.zeros(count))
        for send in comm.Send, comm.Ssend, comm.Bsend:
            request = await comm.Irecv(recvbuf.spec, other)
            await send(data.spec, other)
            await request
            assert recvbuf.holds(theirs), (send, sent, expected)
        request = await comm.Isend(data.spec, other)
        await (await comm.Mprobe(other)).Recv(recvbuf.spec)
        await request
        assert recvbuf.holds(theirs), ("Mprobe", sent, expected)
        persistent = [comm.Recv_init(recvbuf.spec, other), comm.Send_init(data.spec, other)]
        await MPI.Prequest.Startall(persistent)
        await MPI.Request.Waitall(persistent)
        assert recvbuf.holds(theirs), ("Start", sent, expected)
        own = GuardedBuffer((sent, expected)[comm.rank], ramp(comm.rank, count))
        await comm.Sendrecv_replace(own.spec, other, source=other)
        assert own.holds(theirs), ("Sendrecv_replace", sent, expected)
    await MPI.Detach_buffer()


async def test_every_collective(comm):
    rank, ring = comm.rank, await comm.Create_cart([2], periods=[True])
    for *layouts, count in pairs():
        both, half = np.array([ramp(0, count), ramp(1, count)]), count // 2
        mine, total = slice(rank * half, (rank + 1) * half), both.sum(0)
        other = both[1 - rank]
        for call, expected, options in [
            (comm.Allreduce, total, {}),
            (comm.Reduce, total if rank else np.zeros(count), {"root": 1}),
            (comm.Scan, both[: rank + 1].sum(0), {}),
            (comm.Exscan, both[:rank].sum(0), {}),
            (comm.Reduce_scatter_block, total[mine], {}),
            (comm.Reduce_scatter, total[mine], {"recvcounts": [half, half]}),
            (comm.Allgather, both.ravel(), {}),
            (comm.Allgatherv, both.ravel(), {}),
            (comm.Gather, both.ravel() * rank, {"root": 1}),
            (comm.Gatherv, both.ravel() * rank, {"root": 1}),
            (comm.Scatter, both[1, mine], {"root": 1}),
            (comm.Scatterv, both[1, mine], {"root": 1}),
            (comm.Alltoall, both[:, mine].ravel(), {}),
            (comm.Alltoallv, both[:, mine].ravel(), {}),
            (ring.Neighbor_allgather, np.tile(other, 2), {}),
            (ring.Neighbor_alltoall, np.roll(other, half), {}),
        ]:
            data, recvbuf = (
                GuardedBuffer(layouts[rank], both[rank]),
                GuardedBuffer(layouts[1 - rank], 0 * expected),
            )
            await call(data.spec, recvbuf.spec, **options)
            assert recvbuf.holds(expected), (call, layouts, count)
            assert data.holds(both[rank]), (call, layouts, count)
        data, recvbuf = (
            GuardedBuffer(layouts[rank], both[rank]),
            GuardedBuffer(layouts[1 - rank], 0 * total),
        )
        specs = [
            [each.buffer, [half] * 2, [0, half * each.item.extent], [each.item] * 2]
            for each in (data, recvbuf)
        ]
        await comm.Alltoallw(*specs)
        assert recvbuf.holds(both[:, mine].ravel()), ("Alltoallw", layouts, count)
        await comm.Alltoall(MPI.IN_PLACE, data.spec)
        assert data.holds(both[:, mine].ravel()), ("Alltoall in place", layouts, count)
        data = GuardedBuffer(layouts[rank], both[rank])
        await comm.Bcast(data.spec, root=1)
        assert data.holds(both[1]), ("Bcast", layouts, count)


async def test_fortran_arrays_are_combined_by_index_whatever_the_results_shape(comm):
    data = np.asfortranarray(np.arange(600.0).reshape(20, 30))
    expected = 2 * data.ravel("F")
    for dtype in NATIVE, FOREIGN:
        await comm.Reduce(data, flat := np.zeros(600, dtype))
        assert comm.rank or np.array_equal(flat, expected)
        total = np.zeros((20, 30) if comm.rank else 600, dtype, order="F")
        await comm.Allreduce(data, total)
        assert np.array_equal(total.ravel("F"), expected)
    with pytest.raises(ValueError, match="give the receive buffer its shape"):
        await MPI.COMM_SELF.Reduce(data, np.zeros(1200)[::2])


async def test_every_kind_of_element_survives_any_view_and_byte_order(comm):
    record = np.dtype([("id", "i2"), ("at", "f8", (3,)), ("name", "U3"), ("day", "M8[D]")])
    padded = np.dtype(record.descr, align=True)
    views = [lambda a: a[:20, :7].copy("F"), lambda a: a[::-2, 1::2]]
    numbers = np.arange(140).reshape(20, 7)
    for dtype in map(np.dtype, ["f2", "g", "c8", "S5", "U3", "M8[ns]", "m8[s]", record]):
        data = numbers.astype(dtype)
        forms = [padded if dtype.names else dtype, dtype.newbyteorder()]
        for (sent, expected), (first, second) in itertools.product(
            itertools.product(forms, repeat=2), itertools.permutations(views)
        ):
            source, recvbuf = first(np.zeros((40, 14), sent)), second(np.zeros((40, 14), expected))
            source[...] = data
            await comm.Sendrecv(source, 1 - comm.rank, recvbuf=recvbuf)
            assert np.array_equal(recvbuf.astype(dtype), data), (sent, expected)
            recvbuf[...] = np.zeros((), dtype)
            await comm.Bcast(recvbuf if comm.rank else source)
            assert comm.rank == 0 or np.array_equal(recvbuf.astype(dtype), data), (sent, expected)


async def test_broadcast_views_and_mapped_files_are_buffers(comm, tmp_path):
    rows = np.broadcast_to(np.arange(50.0), (30, 50))
    mapped = np.memmap(tmp_path / "matrix", ">f8", "w+", offset=1, shape=(30, 50), order="F")
    await comm.Sendrecv(rows, 1 - comm.rank, recvbuf=mapped)
    mapped.flush()
    await comm.Allreduce(
        np.memmap(mapped.filename, ">f8", "r", 1, (30, 50), "F"), total := rows * 0
    )
    assert np.array_equal(total, 2 * rows)


async def test_the_other_byte_order_is_kept_under_a_type_with_the_same_words(comm):
    numbers, parts = np.array([1 + 2j, 3 + 4j], np.dtype("D").newbyteorder()), np.zeros(4)
    await comm.Sendrecv([numbers, MPI.DOUBLE], 1 - comm.rank, recvbuf=parts)
    assert parts.tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="other byte order"):
        await comm.Send([numbers, MPI.INT], 1 - comm.rank)


async def test_a_type_gathers_from_addresses(comm):
    count, weights = np.array([comm.rank + 7], "i4"), np.full(200, comm.rank + 0.5)
    places = [MPI.Get_address(count), MPI.Get_address(weights)]
    both = MPI.Datatype.Create_struct([1, 200], places, [MPI.INT, MPI.DOUBLE]).Commit()
    await comm.Bcast([MPI.BOTTOM, 1, both])
    assert (count[0], set(weights)) == (7, {0.5})


async def test_displacements_pass_4_gib(comm):
    far = (5 << 30) // 8
    memory = np.frombuffer(mmap.mmap(-1, 8 * far + 16, mmap.MAP_PRIVATE))
    ends = MPI.DOUBLE.Create_vector(2, 1, far).Commit()
    await comm.Sendrecv(np.array([1.0, 2.0]), 1 - comm.rank, recvbuf=[memory, 1, ends])
    assert (memory[0], memory[far]) == (1, 2)
    await comm.Allgatherv(np.array([comm.rank + 5.0]), [memory, [1, 1], [far + 1, 1], MPI.DOUBLE])
    assert (memory[far + 1], memory[1]) == (5, 6)


async def test_a_started_operation_outlives_its_type(comm):
    column, matrix = MPI.DOUBLE.Create_vector(200, 1, 3).Commit(), np.zeros((200, 3))
    request = await comm.Irecv([matrix, 1, column], 1 - comm.rank)
    column.Free()
    await comm.Barrier()
    await comm.Send(np.ones(200), 1 - comm.rank)
    await request
    assert matrix.sum(0).tolist() == [200, 0, 0]
