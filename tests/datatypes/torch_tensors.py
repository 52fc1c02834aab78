"""Real torch tensors as buffers. `make test` leaves this out; the `torch` stage of CI runs it."""

import weakref

import numpy as np
import pytest
import torch

import aiompi as MPI
from aiompi.testing import simulate


async def test_tensors_of_each_dtype_send_and_receive():
    async def main(comm):
        for dtype in torch.bool, torch.uint8, torch.int64, torch.half, torch.float, torch.cdouble:
            data, recvbuf = torch.arange(6).to(dtype), torch.zeros(6, dtype=dtype)
            await comm.Sendrecv(data, 1 - comm.rank, recvbuf=recvbuf)
            assert torch.equal(recvbuf, data)

    await simulate(main, ranks=2)


async def test_collectives_and_windows_write_into_tensors_and_their_views():
    async def main(comm):
        data = torch.arange(6.0).reshape(3, 2).T
        await comm.Allgather(data, both := torch.zeros(2, 2, 3))
        assert torch.equal(both, torch.stack([data, data]))
        await comm.Allreduce(MPI.IN_PLACE, both[:, :, 1])
        assert both[0].tolist() == [[0, 4, 4], [1, 6, 5]]
        win = await MPI.Win.Create(memory := torch.zeros(2), comm=comm)
        await win.Fence()
        await win.Put(torch.ones(2), 1 - comm.rank)
        await win.Fence()
        await win.Free()
        assert memory.tolist() == [1, 1]

    await simulate(main, ranks=2)


async def test_bfloat16_tensors_are_reduced_as_numbers():
    async def main(comm):
        data = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3) / 4
        await comm.Allreduce(data.T, total := torch.zeros(3, 2, dtype=torch.bfloat16))
        assert torch.equal(total, 2 * data.T)

    await simulate(main, ranks=2)


@pytest.mark.filterwarnings("error")
async def test_objects_that_are_tensors_are_combined_element_by_element():
    async def main(comm):
        own = torch.tensor([comm.rank, -comm.rank])
        for op, expected in (MPI.MAX, [1, 0]), (MPI.MIN, [0, -1]):
            result = await comm.allreduce(own, op)
            assert (type(result), result.tolist()) == (torch.Tensor, expected)

    await simulate(main, ranks=2)


async def test_a_tensor_lives_until_its_operation_is_over():
    async def main(comm):
        recvbuf = torch.zeros(2)
        view = recvbuf[:]
        exporter, request = weakref.ref(view), await comm.Irecv(view, 0)
        del view
        assert exporter() is not None
        await comm.Send(np.ones(2, "f"), 0)
        await request
        assert recvbuf.tolist() == [1, 1]

    await simulate(main, ranks=1)


async def test_a_tensor_whose_memory_is_not_its_value_is_refused():
    async def main(comm):
        conjugate = torch.ones(2, dtype=torch.cfloat).conj()
        for tensor in conjugate, conjugate.imag, torch.ones(2, requires_grad=True):
            with pytest.raises(ValueError, match="can't be a buffer"):
                await comm.Bcast(tensor)

    await simulate(main, ranks=1)
