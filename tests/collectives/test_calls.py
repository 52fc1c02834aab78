"""The forms of the calls: requests, tags, buffer specs, array layouts and objects."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiompi as MPI

wide = pytest.mark.ranks([3, 9], simulate=True)
BUFFER_CALLS = {
    "Bcast": lambda n: (np.arange(2.0),),
    "Gather": lambda n: (np.ones(2), np.zeros(2 * n)),
    "Scatter": lambda n: (np.arange(2.0 * n), np.zeros(2)),
    "Alltoall": lambda n: (np.arange(2.0 * n), np.zeros(2 * n)),
    "Reduce": lambda n: (np.ones(2), np.zeros(2)),
    "Reduce_scatter": lambda n: (np.arange(2.0 * n), np.zeros(2)),
    "Alltoallw": lambda n: tuple(
        [array, [1] * n, list(range(0, 8 * n, 8)), [MPI.DOUBLE] * n]
        for array in (np.arange(1.0 * n), np.zeros(n))
    ),
}
for name, like in {
    **dict.fromkeys(["Gatherv", "Allgather", "Allgatherv"], "Gather"),
    **dict.fromkeys(["Allreduce", "Scan", "Exscan"], "Reduce"),
    **dict.fromkeys(["Scatterv", "Reduce_scatter_block"], "Scatter"),
    "Alltoallv": "Alltoall",
}.items():
    BUFFER_CALLS[name] = BUFFER_CALLS[like]
OBJECT_CALLS = "bcast gather scatter allgather alltoall reduce allreduce scan exscan".split()  # noqa: SIM905


@wide
async def test_each_request_form_gives_what_the_awaited_form_gives(comm):
    started = []
    for name, make in BUFFER_CALLS.items():
        awaited, later = make(comm.size), make(comm.size)
        await getattr(comm, name)(*awaited, tag=name)
        started.append((await getattr(comm, f"I{name.lower()}")(*later), awaited[-1], later[-1]))
    for request, expected, got in reversed(started):
        assert await request is None
        assert_array_equal(*((got[0], expected[0]) if isinstance(got, list) else (got, expected)))
    value = [comm.rank * 100 + each for each in range(comm.size)]
    requests = [await getattr(comm, f"i{name}")(value) for name in OBJECT_CALLS]
    expected = [await getattr(comm, name)(value, tag=7) for name in OBJECT_CALLS]
    assert await MPI.Request.waitall(requests) == expected


@wide
async def test_a_request_form_copies_its_objects_before_it_returns(comm):
    for name in OBJECT_CALLS:
        array = np.ones(100_000)
        value = [array] * comm.size if name in ("scatter", "alltoall") else array
        expected = await getattr(comm, name)(value)
        request = await getattr(comm, f"i{name}")(value)
        array[:] = -1
        assert_array_equal(await request, expected)


@wide
async def test_no_result_shares_memory_with_an_argument_or_another_result(comm):
    array = np.ones(10_000)
    results = [
        await comm.bcast(array),
        await comm.scatter([array] * comm.size),
        await comm.scan(array, lambda x, y: x),
        *await comm.allgather(array),
        *await comm.alltoall([array] * comm.size),
        *(await comm.gather(array) or ()),
    ]
    for index, result in enumerate(results):
        result += index
    assert [result[0] for result in results] == [1 + index for index in range(len(results))]
    assert (array == 1).all()


@wide
async def test_a_function_may_change_its_operands(comm):
    def extend(left, right):
        left += right
        right.clear()
        return left

    ours = [comm.rank]
    assert await comm.allreduce(ours, extend) == list(range(comm.size))
    assert await comm.scan(ours, extend) == list(range(comm.rank + 1))
    assert await comm.exscan(ours, extend) == (list(range(comm.rank)) or None)
    assert ours == [comm.rank]


@pytest.mark.ranks(6, simulate=True, seed=[0, 1, 2])
async def test_tasks_share_a_communicator_by_tag_and_by_the_order_of_their_calls(comm):
    async def worker(tag):
        for turn in range(5):
            await asyncio.sleep(1e-5 * ((comm.rank + turn) * len(str(tag)) % 7))
            assert await comm.allgather((tag, turn), tag=tag) == [(tag, turn)] * comm.size

    await asyncio.gather(*map(worker, [1, "1", "loss", -5, 2**70]))
    calls = [comm.allreduce(number) for number in range(10)]
    results = [await call for call in asyncio.as_completed(calls)]
    assert sorted(results) == [number * comm.size for number in range(10)]


@pytest.mark.ranks(3, simulate=True)
async def test_vector_specs_read_as_in_mpi4py(comm):
    async def gathered(length, *spec, count=2):
        result = np.full(length, -1, "i")
        await comm.Allgatherv(np.full(count, comm.rank, "i"), [result, *spec] if spec else result)
        return "".join(map(str, result)).replace("-1", ".")

    assert await gathered(7, count=[3, 2, 2][comm.rank]) == "0001122"
    assert await gathered(6, MPI.INT) == await gathered(6, "i") == "001122"
    assert await gathered(7, 2) == await gathered(7, np.array([2, 2, 2]), MPI.INT) == "001122."
    assert await gathered(8, (2, 3)) == await gathered(8, 2, 3, None) == "00.11.22"
    assert await gathered(6, (2, 2, 2), [4, 2, 0]) == "221100"
    assert await gathered(6, ([2, 2, 2], [4, 2, 0]), MPI.INT) == "221100"
    result = np.full(8, -1, "i")
    await comm.Allgather([np.full(5, comm.rank, "i"), 2, MPI.INT], [result, 2, MPI.INT])
    assert result.tolist() == [0, 0, 1, 1, 2, 2, -1, -1]


@pytest.mark.ranks(3, simulate=True)
async def test_each_block_of_a_w_form_has_its_own_type(comm):
    dtype = np.dtype([("a", "i2", 2), ("b", "f8"), ("c", "u1", 3)])
    kinds = [MPI.SHORT, MPI.DOUBLE, MPI.UNSIGNED_CHAR]
    counts, source = [2, 1, 3], np.array([((comm.rank,) * 2, comm.rank, (comm.rank,) * 3)], dtype)
    count, kind = counts[comm.rank], kinds[comm.rank]
    result = np.zeros((3, count), dtype[comm.rank].base)
    starts = [each * count * kind.size for each in range(3)]
    await comm.Alltoallw(
        [source, (counts, [0, 4, 12]), kinds], [result, [count] * 3, starts, [kind] * 3]
    )
    assert result.tolist() == [[each] * count for each in range(3)]


def unusual(array, kind):
    """An array that equals ``array``, and is strided, of the other byte order, or neither."""
    if kind % 3 == 1:
        return np.repeat(array, 2, axis=-1)[..., ::2]
    return array.astype(array.dtype.newbyteorder()) if kind % 3 else array.copy()


@wide
@pytest.mark.parametrize("shift", range(3))
async def test_strided_and_swapped_arrays_work_in_every_collective(comm, shift):
    for name, make in BUFFER_CALLS.items():
        if name != "Alltoallw":
            plain = make(comm.size)
            odd = [unusual(each, comm.rank + shift + n) for n, each in enumerate(plain)]
            await getattr(comm, name)(*plain)
            await getattr(comm, name)(*odd)
            assert_array_equal(odd[-1], plain[-1], err_msg=name)
    mine = np.where(np.arange(2 * comm.size) == 2 * comm.rank, comm.rank + 1.0, -1)
    result = unusual(mine, comm.rank + shift)
    await comm.Allgatherv(MPI.IN_PLACE, [result, (1, 2)])
    assert result.tolist() == [n for each in range(comm.size) for n in (each + 1, -1)]
    result = unusual(mine, comm.rank + shift)
    await comm.Allgather(MPI.IN_PLACE, result)
    assert result.tolist() == [n for each in range(comm.size) for n in (each + 1, -1)]


@wide
async def test_reductions_pair_elements_by_index_whatever_the_memory_order(comm):
    matrix = np.arange(6.0).reshape(2, 3)
    source = np.asarray(matrix, order="CF"[comm.rank % 2])
    for name, factor in ("Reduce", comm.size), ("Allreduce", comm.size), ("Scan", comm.rank + 1):
        result = np.zeros((2, 3), order="FC"[comm.rank % 3 == 1])
        await getattr(comm, name)(source, result)
        assert_array_equal(result, matrix * factor * (name != "Reduce" or comm.rank == 0))


@wide
async def test_a_send_buffer_may_lie_in_the_receive_buffer_of_a_gather_or_exchange(comm):
    table = np.full((comm.size, 2), comm.rank)
    await comm.Allgather(table[-1], table)
    assert_array_equal(table[:, 0], range(comm.size))
    table = np.full(comm.size, comm.rank)
    await comm.Alltoallv(table, table)
    assert_array_equal(table, range(comm.size))
