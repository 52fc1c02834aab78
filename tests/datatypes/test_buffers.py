"""What can be a buffer, the forms of a buffer spec, and the element check."""

import array
import ctypes
import itertools
import mmap
import weakref

import numpy as np
import pytest

import aiompi as MPI

pytestmark = pytest.mark.ranks(1, timeout=20)
DTYPES = [
    "?",
    "i1",
    "u1",
    "i2",
    "i4",
    "u4",
    "i8",
    "u8",
    "f2",
    "f4",
    "f8",
    "c8",
    "c16",
    "M8[s]",
    "U2",
]


class Tensor:
    """Offers DLPack and nothing else."""

    def __init__(self, data, device=1):
        self.data, self.device = data, device

    def __dlpack__(self, **options):
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


async def transfer(comm, source, target):
    return await comm.Sendrecv(source, 0, recvbuf=target)


async def test_anything_with_the_buffer_protocol_sends_and_receives(comm):
    data = np.array([1.5, -2.0])
    for holder in [
        bytearray(16),
        memoryview(bytearray(32))[::2],
        array.array("d", [0, 0]),
        (ctypes.c_double * 2)(),
        mmap.mmap(-1, 16),
    ]:
        back = np.zeros(2)
        await transfer(comm, data, holder)
        await transfer(comm, holder, back)
        assert np.array_equal(back, data)


async def test_scalars_and_empty_buffers_can_be_sent(comm):
    recvbuf = np.zeros(())
    await transfer(comm, np.float64(2.5), recvbuf)
    assert recvbuf == 2.5
    for empty in [None, b"", np.empty((0, 3)), [None, 0, MPI.DOUBLE]]:
        assert (await transfer(comm, empty, recvbuf)).count == 0
    assert recvbuf == 2.5


async def test_dlpack_on_the_cpu_is_a_buffer(comm):
    data, recvbuf = np.arange(6.0).reshape(2, 3), np.zeros((2, 3), order="F")
    await transfer(comm, Tensor(data), Tensor(recvbuf))
    assert np.array_equal(recvbuf, data)
    with pytest.raises(MPI.MismatchError):
        await transfer(comm, Tensor(data), Tensor(np.zeros(6, "i8")))
    with pytest.raises(MPI.MPIError, match="GPU buffers are offered only for CUDA"):
        await comm.Send(Tensor(data, device=10), 0)


async def test_pinned_host_memory_is_a_buffer(comm):
    for device in 3, 11:
        await transfer(comm, Tensor(np.ones(2), device), Tensor(recvbuf := np.zeros(2), device))
        assert recvbuf.tolist() == [1, 1]


async def test_an_exporter_from_before_dlpack_1_can_receive(comm):
    class Unversioned(Tensor):
        def __dlpack__(self, stream=None):
            return self.data.__dlpack__()

    grid = np.zeros((2, 3))
    await transfer(comm, np.ones(2), Unversioned(grid[:, 1]))
    assert grid.tolist() == [[0, 1, 0], [0, 1, 0]]


async def test_an_exporter_that_says_read_only_cannot_receive(comm):
    with pytest.raises(ValueError, match=r"read-?only"):
        await transfer(comm, np.ones(2), Tensor(np.frombuffer(bytes(16))))


async def test_an_exporter_lives_until_its_operation_is_over(comm):
    tensor = Tensor(recvbuf := np.zeros(2))
    exporter, request = weakref.ref(tensor), await comm.Irecv(tensor, 0)
    del tensor
    assert exporter() is not None
    await comm.Send(np.ones(2), 0)
    await request
    del request
    assert recvbuf.tolist() == [1, 1]
    assert exporter() is None


async def test_every_spec_form_selects_the_same_elements_on_both_sides(comm):
    data = np.arange(1, 7, dtype="i4")
    for rest, chosen in [
        ([MPI.INT], slice(6)),
        (["i"], slice(6)),
        ([2], slice(2)),
        ([np.array(2)], slice(2)),
        ([np.array(2), np.array(3), MPI.INT], slice(3, 5)),
        ([2, MPI.INT], slice(2)),
        ([None, MPI.INT], slice(6)),
        ([(2, 3), MPI.INT], slice(3, 5)),
        ([2, 3, MPI.INT], slice(3, 5)),
        ([8, MPI.BYTE], slice(2)),
    ]:
        recvbuf, expected = np.zeros_like(data), np.zeros_like(data)
        expected[chosen] = data[chosen]
        status = await transfer(comm, [data, *rest], (recvbuf, *rest))
        assert np.array_equal(recvbuf, expected)
        assert status.Get_count(MPI.INT) == len(data[chosen])


async def test_a_count_limits_what_a_receive_may_write(comm):
    recvbuf = np.zeros(4)
    with pytest.raises(MPI.TruncateError):
        await transfer(comm, np.ones(3), [recvbuf, 2, MPI.DOUBLE])
    assert not recvbuf.any()


async def test_elements_must_agree_in_kind_and_width(comm):
    for sent, expected in itertools.product(DTYPES, repeat=2):
        data, recvbuf = np.ones(1, sent), np.zeros(16, expected)
        if sent == expected:
            await transfer(comm, data, recvbuf)
            assert recvbuf[0] == data[0]
        else:
            with pytest.raises(MPI.MismatchError):
                await transfer(comm, data, recvbuf)
            assert recvbuf.tobytes() == bytes(recvbuf.nbytes)


async def test_two_names_for_one_kind_and_width_match(comm):
    recvbuf = np.zeros(2, "i8")
    await transfer(comm, [np.array([1, 2], "q"), MPI.LONG_LONG], [recvbuf, MPI.INT64_T])
    assert recvbuf.tolist() == [1, 2]


async def test_untyped_bytes_match_anything(comm):
    for dtype in DTYPES:
        data = np.ones(3, dtype)
        for untyped in [data.tobytes(), [data, MPI.BYTE], [data, MPI.PACKED]]:
            await transfer(comm, untyped, recvbuf := np.zeros_like(data))
            assert np.array_equal(recvbuf, data)
        for kind in [MPI.BYTE, MPI.PACKED]:
            await transfer(comm, data, [other := np.zeros(data.nbytes, "f4"), kind])
            assert other.tobytes().startswith(data.tobytes())


async def test_a_bytearray_can_be_resized_once_its_operation_is_over(comm):
    for size in [1, 200_000]:
        data, recvbuf = bytearray(b"x" * size), bytearray(size)
        request = await comm.Isendrecv(data, 0, recvbuf=recvbuf)
        await request
        data += b"y"
        recvbuf += b"y"
        assert data == recvbuf
