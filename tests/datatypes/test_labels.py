"""A predefined operation refuses an array under a datatype that would make junk of its numbers."""

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate

WRONG = [
    ("i8", MPI.DOUBLE),
    ("f8", MPI.LONG),
    ("f4", MPI.INT),
    ("f8", MPI.FLOAT),
    ("f4", MPI.DOUBLE),
    ("i8", MPI.INT),
    ("i4", MPI.LONG),
    ("i8", MPI.UINT8_T),
    ("f2", MPI.SHORT),
    ("c8", MPI.DOUBLE),
    (">i8", MPI.DOUBLE),
    ("M8[s]", MPI.DOUBLE),
    ("i8", MPI.DOUBLE.Create_contiguous(2).Commit()),
    ("i8", "d"),
]


def calls(comm, op, good, bad):
    """Each way to reduce, with ``bad`` as one of its buffers."""
    for name in "Allreduce", "Reduce", "Scan", "Exscan", "Reduce_scatter_block", "Reduce_scatter":
        for sendbuf, recvbuf in (bad, good), (good, bad):
            yield getattr(comm, name)(sendbuf, recvbuf, op=op)
    yield comm.Allreduce(MPI.IN_PLACE, bad, op)


@pytest.mark.parametrize("op", [MPI.SUM, MPI.PROD, MPI.MIN, MPI.MAX], ids=repr)
async def test_every_reduction_refuses_a_wrong_label(op):
    async def main(comm):
        for dtype, label in WRONG:
            bad, good = [np.frombuffer(bytearray(32), dtype), label], [bytearray(32), label]
            for call in calls(comm, op, good, bad):
                with pytest.raises(TypeError, match=r"would read an array of .* as"):
                    await call
            for pair in (bad, good), (good, bad):
                with pytest.raises(TypeError, match="would read"):
                    op.Reduce_local(*pair)

    await simulate(main, ranks=1)


async def test_the_value_of_a_pair_is_checked():
    async def main(comm):
        for dtype, label in ("i8", MPI.TWOINT), ("i8", MPI.DOUBLE_INT), ("f4", MPI.TWOINT):
            with pytest.raises(TypeError, match="would read"):
                await comm.Allreduce(MPI.IN_PLACE, [np.zeros(4, dtype), label], MPI.MAXLOC)
        pair = np.array([comm.rank * 3, comm.rank], "i")
        await comm.Allreduce(MPI.IN_PLACE, [pair, MPI.TWOINT], MPI.MAXLOC)
        assert pair.tolist() == [3, 1]

    await simulate(main, ranks=2)


async def test_the_other_ranks_hear_of_a_wrong_label():
    async def main(comm):
        data = np.full(2, -3, "i8" if comm.rank else "f8")
        with pytest.raises(MPI.MPIError, match=r"rank 1.*int64 as MPI_DOUBLE"):
            await comm.Allreduce([data, MPI.DOUBLE], np.zeros(2))

    await simulate(main, ranks=2)


async def test_labels_that_keep_the_numbers_meaning_are_taken():
    async def main(comm):
        for held, values, label in [
            ("u1", "f8", MPI.DOUBLE),
            ("i1", "i4", MPI.INT),
            ("u8", "i8", MPI.LONG),
            ("M8[s]", "i8", MPI.INT64_T),
            ("m8[s]", "i8", MPI.LONG),
            ("c16", "f8", MPI.DOUBLE),
            ("f4", "c8", MPI.C_FLOAT_COMPLEX),
            ("u2", "f2", MPI.FLOAT16_T),
            ("i8,i8", "f8", MPI.DOUBLE),
        ]:
            data = np.array([1, -3, 5, 7], values)
            await comm.Allreduce(MPI.IN_PLACE, [data.view(held), label])
            assert data.tolist() == [2, -6, 10, 14]
        data = np.array([1.5])
        await comm.Allreduce(MPI.IN_PLACE, [data, MPI.LONG], MPI.BOR)
        await comm.Allreduce(MPI.IN_PLACE, [data, MPI.LONG], MPI.Op.Create(lambda *_: None))
        await comm.Bcast([data, MPI.INT])
        assert data == 1.5

    await simulate(main, ranks=2)


@pytest.mark.ranks(2, transport=["shm", "tcp"], timeout=30)
async def test_a_window_refuses_a_wrong_label(comm):
    win = await MPI.Win.Allocate(8, comm=comm)
    bad, good, other = [np.array([-3]), MPI.DOUBLE], np.zeros(1), 1 - comm.rank
    await win.Fence()
    for call, *arguments in [
        (win.Accumulate, bad, other),
        (win.Accumulate, [bad[0], MPI.BYTE], other, (0, 1, MPI.DOUBLE)),
        (win.Get_accumulate, bad, good, other),
        (win.Get_accumulate, good, bad, other),
        (win.Fetch_and_op, bad, good, other),
    ]:
        with pytest.raises(TypeError, match="int64 as MPI_DOUBLE"):
            await call(*arguments)
    await win.Accumulate(bad, other, op=MPI.REPLACE)
    await win.Fence()
    assert np.frombuffer(win.tomemory(), "i8") == -3
    await win.Free()


async def test_an_accumulate_must_fit_the_array_that_is_the_window():
    async def main(comm):
        memory = np.ones(1) if comm.rank else np.ones(1, "i8")
        win = await MPI.Win.Create(memory, comm=comm)
        await win.Fence()
        for rank, good, bad in (0, "i8", "f8"), (1, "f8", "i8"):
            await win.Accumulate(np.ones(1, good), rank)
            with pytest.raises(TypeError, match=f"rank {rank}'s window of {np.dtype(good)} as"):
                await win.Accumulate(np.ones(1, bad), rank)
            with pytest.raises(TypeError, match="would read"):
                await win.Fetch_and_op(np.ones(1, bad), np.ones(1, bad), rank, op=MPI.MAX)
            await win.Fetch_and_op(np.ones(1, bad), np.ones(1, bad), rank, op=MPI.NO_OP)
        await win.Fence()
        assert memory == 3
        await win.Free()

    await simulate(main, ranks=2)
