"""Every operation gives what numpy gives, on every path and every kind of window."""

import asyncio

import numpy as np
import pytest

import aiompi as MPI

COUNT = 1200
UFUNCS = {
    "SUM": (np.add, "bHilLfdD"),
    "PROD": (np.multiply, "idF"),
    "MAX": (np.maximum, "Bleg"),
    "MIN": (np.minimum, "hQf"),
    "BAND": (np.bitwise_and, "BI"),
    "BOR": (np.bitwise_or, "l"),
    "BXOR": (np.bitwise_xor, "H"),
    "LAND": (np.logical_and, "?i"),
    "LOR": (np.logical_or, "b"),
    "LXOR": (np.logical_xor, "?"),
    "REPLACE": (lambda old, new: new, "idD"),
    "NO_OP": (lambda old, new: old, "id"),
}


def neighbours(comm):
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


async def test_what_is_put_can_be_read_and_got_back(each_transport, comm, made, flavor):
    left, right = neighbours(comm)
    async with made(comm, flavor, COUNT) as w:
        for target, writer in (right, left), (comm.rank, comm.rank):
            for count in 0, 1, 7, COUNT - 3:
                w.own[:] = -1
                data, back = np.arange(count) + 10_000 * comm.rank, np.empty(count, "i8")
                await w.win.Fence()
                await w.win.Put(data, target, w.at(target, 3))
                await w.win.Fence()
                expected = np.full(COUNT, -1)
                expected[3 : 3 + count] = np.arange(count) + 10_000 * writer
                assert np.array_equal(w.own, expected)
                request = await w.win.Rget(back, target, (w.at(target, 3), count, MPI.LONG))
                assert await request is None
                assert np.array_equal(back, data)
                await w.win.Fence()


async def test_derived_types_and_strided_arrays_work_on_both_sides(
    each_transport, comm, made, flavor
):
    left, right = neighbours(comm)
    pairs = MPI.LONG.Create_vector(300, 2, 4).Commit()
    backwards = MPI.LONG.Create_vector(600, 1, -2).Commit()
    every_third = MPI.LONG.Create_vector(600, 1, 3).Commit()
    places = [(pairs, 1, np.arange(1, 1201).reshape(300, 4)[:, :2].ravel())]
    places += [(backwards, 1199, np.arange(1199, 0, -2)), (MPI.LONG, 5, np.arange(5, 605))]

    def sides():
        wide = np.zeros(1800, "i8")
        yield [wide, 1, every_third], wide[::3]
        for view in np.zeros((600, 2), "i8")[::-1, 1], np.zeros(600, ">i8"), np.zeros(600, "i8"):
            yield view, view

    async with made(comm, flavor, COUNT) as w:
        for datatype, first, indices in places:
            target = (w.at(right, first), 600 * 8 // datatype.size, datatype)
            for (origin, values), (result, old) in zip(sides(), sides(), strict=True):
                w.own[:] = -1
                values[:] = np.arange(600) + comm.rank
                await w.win.Fence()
                await w.win.Put(origin, right, target)
                await w.win.Fence()
                await w.win.Get_accumulate(origin, result, right, target, MPI.SUM)
                await w.win.Fence()
                assert np.array_equal(old, values)
                await w.win.Get(result, right, target)
                await w.win.Fence()
                assert np.array_equal(old, 2 * values)
                expected = np.full(COUNT, -1)
                expected[indices] = 2 * (np.arange(600) + left)
                assert np.array_equal(w.own, expected)


@pytest.mark.parametrize("kind", ["Allocate", "Create"])
async def test_each_operation_matches_numpy(each_transport, comm, made, kind):
    left, right = neighbours(comm)

    def numbers(seed, code, count):
        return np.random.default_rng(seed).integers(0, 5, count).astype(code)

    async with made(comm, kind, 32 * 300 + 1, "u1") as w:
        for name, (ufunc, codes) in UFUNCS.items():
            for code, count, start in ((c, *n) for c in codes for n in ((1, 0), (300, 1))):
                own = w.own[start : start + count * np.dtype(code).itemsize].view(code)
                own[:] = numbers(comm.rank, code, count)
                operand, old = numbers(9 + comm.rank, code, count), np.zeros(count, code)
                await w.win.Fence()
                call = w.win.Fetch_and_op if count == 1 else w.win.Rget_accumulate
                await call(operand, old, right, start, getattr(MPI, name))
                await w.win.Raccumulate(operand, right, start, getattr(MPI, name))
                await w.win.Fence()
                assert np.array_equal(old, numbers(right, code, count))
                given = numbers(9 + left, code, count)
                expected = ufunc(ufunc(numbers(comm.rank, code, count), given), given)
                assert np.array_equal(own, expected.astype(code)), (name, code)


async def test_pairs_swaps_and_reads_without_an_origin(each_transport, comm, made, flavor):
    pair = np.dtype([("value", "d"), ("index", "i")], align=True)
    async with made(comm, flavor, 200, pair) as w:
        ours = np.zeros(200, pair)
        ours["value"], ours["index"] = 1 + (np.arange(200) + comm.rank) % 3, comm.rank
        await w.win.Fence()
        await w.win.Accumulate([ours, MPI.DOUBLE_INT], 0, w.at(0), MPI.MAXLOC)
        await w.win.Fence()
        await w.win.Get_accumulate(None, [ours, MPI.DOUBLE_INT], 0, w.at(0), MPI.NO_OP)
        await w.win.Fence()
        assert ours.tolist() == [(3, (2 - index) % 3) for index in range(200)]
    async with made(comm, flavor, 2, "i2") as w:
        old, now = np.empty(1, "i2"), np.empty(1, "i2")
        await w.win.Lock_all()
        await w.win.Compare_and_swap(np.int16(comm.rank + 1), np.zeros(1, "i2"), old, 1, w.at(1, 1))
        await w.win.Fetch_and_op(None, now, 1, w.at(1, 1), MPI.NO_OP)
        await w.win.Unlock_all()
        seen = await comm.allgather(int(old[0]))
        assert sorted(seen) == [0, now[0], now[0]]
        assert seen[now[0] - 1] == 0


async def test_one_ranks_updates_keep_their_order(each_transport, comm, made, flavor):
    _, right = neighbours(comm)
    async with made(comm, flavor, COUNT) as w, w.win.locked(right):
        last = np.empty(1, "i8")
        await w.win.Accumulate(np.full(COUNT, 3), right, w.at(right), MPI.REPLACE)
        await w.win.Accumulate(np.full(1, 5), right, w.at(right, COUNT - 1), MPI.PROD)
        await w.win.Accumulate(np.full(COUNT, 1), right, w.at(right), MPI.SUM)
        await w.win.Fetch_and_op(None, last, right, w.at(right, COUNT - 1), MPI.NO_OP)
        await w.win.Flush_local(right)
        assert last[0] == 16


async def test_a_cancelled_operation_releases_its_buffer(each_transport, comm, made, flavor):
    _, right = neighbours(comm)
    async with made(comm, flavor, 8 * COUNT) as w:
        w.own[:] = 1
        await comm.Barrier()
        async with w.win.locked(right):
            for turns in range(6):
                data, ones = np.zeros(8 * COUNT, "i8"), np.ones(8 * COUNT, "i8")
                requests = [
                    await w.win.Rget(data, right, w.at(right)),
                    await w.win.Rput(ones, right, w.at(right)),
                    await w.win.Raccumulate(ones, right, w.at(right), MPI.PROD),
                ]
                for _ in range(turns):
                    await asyncio.sleep(0)
                for request in requests:
                    request.cancel()
                await MPI.Request.Waitall(requests)
                data[:] = ones[:] = 7
                await w.win.Flush(right)
                assert (data == 7).all()
        await comm.Barrier()
        assert (w.own == 1).all()


async def test_traffic_is_counted_as_one_sided(each_transport, comm, made, flavor):
    _, right = neighbours(comm)
    async with made(comm, flavor, COUNT) as w, w.win.locked(right):
        before = MPI.stats()
        await w.win.Put(np.zeros(COUNT, "i8"), right, w.at(right))
        await w.win.Flush(right)
        moved = {key: count - before[key] for key, count in MPI.stats().items()}
        assert 8 * COUNT <= moved[f"{comm.transport(right)}.rma.bytes"] < 8 * COUNT + 100
        assert moved[f"{comm.transport(right)}.p2p.sends"] == 0


async def test_direct_updates_do_not_pass_those_sent_as_requests(each_transport, comm, made):
    _, right = neighbours(comm)
    alternate = MPI.LONG.Create_vector(2, 1, 2).Commit()
    async with made(comm, "Create", 3) as w, w.win.locked(right):
        old = np.empty(1, "i8")
        for value in range(1, 20):
            await w.win.Accumulate(np.full(2, value), right, (0, 1, alternate), MPI.REPLACE)
            await w.win.Fetch_and_op(np.full(1, 100), old, right, 2)
            await w.win.Flush(right)
            assert old[0] == value


async def test_a_result_may_be_its_own_operand(each_transport, comm, made, flavor):
    _, right = neighbours(comm)
    async with made(comm, flavor, 1) as w:
        w.own[:] = 5
        await w.win.Fence()
        both = np.full(1, 2)
        await w.win.Fetch_and_op(both, both, right, w.at(right))
        await w.win.Fence()
        assert (both[0], w.own[0]) == (5, 7)


async def test_more_buffers_can_be_attached_than_the_control_words_list(each_transport, comm):
    left, right = neighbours(comm)
    async with MPI.Win.Create_dynamic(comm=comm) as win:
        for _ in range(2):
            buffers = [np.full(1, -1) for _ in range(70)]
            for each in buffers:
                win.Attach(each)
            addresses = await comm.allgather([MPI.Get_address(each) for each in buffers])
            await win.Fence()
            for index, address in enumerate(addresses[right]):
                await win.Put(np.full(1, 100 * comm.rank + index), right, address)
            await win.Fence()
            assert [each[0] for each in buffers] == [100 * left + index for index in range(70)]
            for each in buffers:
                win.Detach(each)
