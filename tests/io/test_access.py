"""Reads and writes put the right bytes in the right places, however they are spelled."""

import asyncio
import contextlib
import os
import random
import struct

import numpy as np
import pytest

import aiompi as MPI
from aiompi.io import blocks, disk
from aiompi.io.two_phase import Summary, aggregation_pays
from aiompi.testing import simulate

CREATE = MPI.MODE_RDWR | MPI.MODE_CREATE
GAP = 0xEE


def random_owners(dice, ranks):
    """For each byte of a file, the rank whose view has it, or -1. Also the ranks' filetypes."""
    kind, width = dice.choice(["cyclic", "blocks", "irregular", "nested"]), dice.choice([1, 3, 8])
    item = MPI.BYTE.Create_contiguous(width)
    parts = ranks + dice.choice([0, 0, 1])  # a part that nobody has leaves gaps
    if kind in ("cyclic", "blocks"):
        rows, columns = dice.randint(1, 30), dice.randint(parts, 60)
        run = dice.randint(1, 3) if kind == "cyclic" else -(-columns // parts)
        owners = np.tile(np.arange(columns) // run % parts, rows)
        how = [MPI.DISTRIBUTE_NONE, MPI.DISTRIBUTE_CYCLIC], [MPI.DISTRIBUTE_DFLT_DARG, run]
        types = [
            item.Create_darray(parts, rank, [rows, columns], *how, [1, parts])
            for rank in range(ranks)
        ]
        owners = owners.repeat(width)
    else:
        owners = np.array([dice.randrange(parts) for _ in range(dice.randint(1, 200))])
        count, mask = len(owners), np.ones(width, bool)
        if kind == "nested":
            runs = dice.choice([2, 20])
            item = item.Create_vector(runs, 1, 2).Create_resized(0, 2 * runs * width)
            mask = np.tile([True, False], runs).repeat(width)
        types = [
            item.Create_indexed_block(1, np.flatnonzero(owners == rank).tolist()).Create_resized(
                0, count * item.extent
            )
            for rank in range(ranks)
        ]
        owners = np.where(mask, owners[:, None], -1).reshape(-1)
    return np.tile(owners, dice.randint(1, 3)), [each.Commit() for each in types]


@pytest.mark.parametrize("seed", range(3))
async def test_any_view_reads_and_writes_exactly_its_bytes(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(blocks, "LONG_RUN", 8)
    monkeypatch.setattr(blocks, "IOV_MAX", 5)

    async def main(comm):
        dice, status = random.Random(seed), MPI.Status()
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            for case in range(8):
                owners, types = random_owners(dice, comm.size)
                disp, suffix = dice.randrange(50), dice.choice(["_at", "_at_all", "_at_all"])
                window = max(64, len(owners) // dice.choice([1, 5]))
                hints = {"cb_buffer_size": str(window), "cb_nodes": str(dice.randint(1, 3))}
                step, skipped, missing = dice.choice([1, 2]), dice.randrange(4), dice.randrange(40)
                data = np.random.default_rng(case).integers(0, 200, len(owners), np.uint8)
                own = np.flatnonzero(owners == comm.rank)[skipped:]
                if comm.rank == 0:
                    (tmp_path / "file").write_bytes(bytes([GAP]) * (disp + len(owners)))
                await file.Set_view(disp, MPI.BYTE, types[comm.rank], info=MPI.Info.Create(hints))
                await getattr(file, f"Write{suffix}")(skipped, data[own].repeat(step)[::step])
                await comm.Barrier()
                expected = np.full(len(owners), GAP, np.uint8)
                for rank in range(comm.size):
                    written = np.flatnonzero(owners == rank)[skipped:]
                    expected[written] = data[written]
                assert (tmp_path / "file").read_bytes() == bytes([GAP]) * disp + expected.tobytes()
                end = max(0, len(owners) - missing)
                await file.Set_size(disp + end)
                result = np.full(len(own) * step, 255, np.uint8)[::step]
                await getattr(file, f"Read{suffix}")(skipped, result, status)
                assert status.count == (own < end).sum()
                assert np.array_equal(result, np.where(own < end, data[own], 255))
                await comm.Barrier()

    await simulate(main, ranks=3, seed=seed)


@pytest.fixture
def writes(monkeypatch):
    """The length of each write of this process."""
    lengths = []

    def counted(write):
        return lambda *arguments: lengths.append(count := write(*arguments)) or count

    monkeypatch.setattr(os, "pwrite", counted(os.pwrite))
    monkeypatch.setattr(os, "pwritev", counted(os.pwritev))
    return lengths


async def cyclic_view(file, datatype=MPI.DOUBLE, datarep="native", **hints):
    size, extent = file.group_size, datatype.extent
    filetype = datatype.Create_resized(0, size * extent).Commit()
    await file.Set_view(
        file.group_rank * extent, datatype, filetype, datarep, MPI.Info.Create(hints)
    )


@pytest.mark.parametrize("run", [1, 512])
async def test_interleaved_data_become_writes_of_one_window_each(tmp_path, writes, run):
    whole = np.arange(131072.0).reshape(-1, 4, run)

    async def main(comm):
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            await cyclic_view(
                file, MPI.DOUBLE.Create_contiguous(run).Commit(), cb_buffer_size="131072"
            )
            await file.Write_all(whole[:, comm.rank].copy())
            await file.Read_at_all(0, result := np.empty_like(whole[:, 0]))
        assert np.array_equal(result, whole[:, comm.rank])

    await simulate(main, ranks=4)
    assert (tmp_path / "file").read_bytes() == whole.tobytes()
    assert writes == [131072] * 8


async def test_a_system_call_that_moves_only_a_part_is_continued(tmp_path, monkeypatch):
    def partial(call):
        return lambda descriptor, pieces, *rest: call(descriptor, [pieces[0][:999]], *rest)

    pwrite, whole = os.pwrite, np.arange(1 << 16).reshape(-1, 2, 512)
    monkeypatch.setattr(
        os, "pwrite", lambda descriptor, data, at: pwrite(descriptor, data[:999], at)
    )
    monkeypatch.setattr(os, "pwritev", partial(os.pwritev))
    monkeypatch.setattr(os, "preadv", partial(os.preadv))

    async def main(comm):
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            await cyclic_view(file, MPI.LONG.Create_contiguous(512).Commit())
            await file.Write_all(whole[:, comm.rank].copy())
            await file.Read_at_all(0, result := np.empty_like(whole[:, 0]))
        assert np.array_equal(result, whole[:, comm.rank])

    await simulate(main, ranks=2)
    assert (tmp_path / "file").read_bytes() == whole.tobytes()


async def test_rounds_skip_a_huge_gap(tmp_path, writes):
    async def main(comm):
        far = MPI.INT.Create_vector(50_000, 1, 2).Create_resized(0, 1 << 32).Commit()
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            await file.Set_view(4 * comm.rank, MPI.INT, far)
            before = MPI.stats()
            await file.Write_all(np.full(100_000, comm.rank, "i"))
            return sum(v - before.get(k, 0) for k, v in MPI.stats().items() if "headers" in k)

    assert 0 < max(await simulate(main, ranks=2)) < 50
    assert sum(writes) == 800_000
    assert len(writes) <= 4


async def test_overlapping_writers_leave_a_gap_alone(tmp_path):
    """Two ranks write the even bytes, so the data are as long as the range that they lie in."""
    (tmp_path / "file").write_bytes(b"." * 200)

    async def main(comm):
        async with await MPI.File.Open(comm, tmp_path / "file", MPI.MODE_WRONLY) as file:
            await file.Set_view(0, MPI.BYTE, MPI.BYTE.Create_resized(0, 2).Commit())
            await file.Write_all(b"x" * 100)

    await simulate(main, ranks=2)
    assert (tmp_path / "file").read_bytes() == b"x." * 100


async def test_a_read_only_view_may_repeat_elements(tmp_path):
    np.arange(10, dtype="i").tofile(tmp_path / "file")
    repeating = MPI.INT.Create_indexed_block(1, [0, 0, 3, 3, 4, 9]).Commit()

    async def main(comm):
        result = np.empty(6, "i")
        async with await MPI.File.Open(comm, tmp_path / "file") as file:
            await file.Set_view(0, MPI.INT, repeating)
            await file.Read_all(result)
        return result.tolist()

    assert await simulate(main, ranks=2) == [[0, 0, 3, 3, 4, 9]] * 2


async def test_sieving_reads_a_long_range_in_bounded_pieces(tmp_path, monkeypatch):
    np.arange(4000.0).tofile(tmp_path / "file")
    lengths, preadv = [], os.preadv
    monkeypatch.setattr(disk, "SIEVE_BUFFER", 8192)
    monkeypatch.setattr(os, "preadv", lambda *a: lengths.append(len(a[1][0])) or preadv(*a))

    async def main(comm):
        result = np.empty(2000)
        async with await MPI.File.Open(comm, tmp_path / "file") as file:
            await file.Set_view(0, MPI.DOUBLE, MPI.DOUBLE.Create_resized(0, 16).Commit())
            await file.Read(result)
        assert np.array_equal(result, np.arange(0, 4000, 2))

    await simulate(main, ranks=1)
    assert (len(lengths), max(lengths)) == (4, 7992)


async def test_collective_calls_match_in_call_order(tmp_path):
    async def main(comm):
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            await cyclic_view(file)
            calls = [file.Write_all(np.full(20, 10.0 * each + comm.rank)) for each in range(3)]
            await asyncio.gather(*calls[:: 1 if comm.rank else -1])

    await simulate(main, ranks=2)
    expected = [value for base in (0, 10, 20) for value in [base, base + 1] * 20]
    assert np.fromfile(tmp_path / "file").tolist() == expected


@pytest.mark.parametrize("hosts", [1, 3])
async def test_the_shared_pointer_gives_each_call_its_own_place(tmp_path, hosts):
    async def main(comm):
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            await file.Set_view(0, MPI.INT)
            assert await file.Get_position_shared() == 0
            await comm.Barrier()
            requests = [await file.Iwrite_shared(np.full(2, comm.rank, "i")) for _ in range(3)]
            await file.Write_ordered(np.full(comm.rank, 10 + comm.rank, "i"))
            await file.Write_shared(np.full(1, 20 + comm.rank, "i"))
            await MPI.Request.Waitall(requests)
            await file.Seek_shared(-3, MPI.SEEK_CUR)
            assert await file.Get_position_shared() == 21

    await simulate(main, ranks=3, hosts=hosts)
    values = np.fromfile(tmp_path / "file", "i")
    assert sorted(values[:18].reshape(-1, 2).tolist()) == sorted([[0, 0], [1, 1], [2, 2]] * 3)
    assert (values[18:21].tolist(), sorted(values[21:])) == ([11, 12, 12], [20, 21, 22])
    assert os.listdir(tmp_path) == ["file"]


async def test_external32_packs_records_that_windows_cut(tmp_path):
    dtype = np.dtype([("x", "f8"), ("n", "i2"), ("c", "u1")], align=True)
    record = MPI.Datatype.Create_struct([1, 1, 1], [0, 8, 10], [MPI.DOUBLE, MPI.SHORT, MPI.UINT8_T])
    record.Commit()

    async def main(comm):
        data = np.array([(n / 2, -n, n) for n in range(comm.rank, 80, 2)], dtype)
        info, result = MPI.Info.Create({"cb_buffer_size": "100"}), np.zeros_like(data)
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE, info) as file:
            filetype = record.Create_vector(40, 1, 2).Commit()
            await file.Set_view(11 * comm.rank, record, filetype, "external32")
            assert file.Get_type_extent(filetype) == 79 * 11
            await file.Write_all([data, record])
            await file.Read_at_all(0, [result, record], status := MPI.Status())
            assert (status.Get_count(record), file.Get_position()) == (40, 40)
        assert np.array_equal(result, data)

    await simulate(main, ranks=2)
    expected = b"".join(struct.pack(">dhB", n / 2, -n, n) for n in range(80))
    assert (tmp_path / "file").read_bytes() == expected


async def test_external32_has_the_standards_sizes(tmp_path):
    async def main(comm):
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            await file.Set_view(0, MPI.LONG, MPI.LONG.Create_vector(2, 1, 2).Commit(), "external32")
            await file.Write(np.array([1, 2]))
            with pytest.raises(MPI.MPIError, match="too wide") as caught:
                await file.Write(np.array([1 << 40]))
            assert caught.value.error_class == MPI.ERR_CONVERSION
            with pytest.raises(ValueError, match="must match"):
                await file.Write(np.ones(1))
            await file.Set_view(12, MPI.INT64_T, datarep="external32")
            await file.Write(np.array([1 << 40]))

    await simulate(main, ranks=1)
    assert (tmp_path / "file").read_bytes() == struct.pack(">i4xiq", 1, 2, 1 << 40)


async def test_a_registered_representation_converts_both_ways(tmp_path, monkeypatch):
    monkeypatch.setattr("aiompi.io.datarep.DATAREPS", registry := {"native": None})
    monkeypatch.setattr("aiompi.io.view.DATAREPS", registry)

    def read(userbuf, datatype, count, filebuf, position):
        np.frombuffer(userbuf)[position : position + count] = np.frombuffer(filebuf, "f", count)

    def write(userbuf, datatype, count, filebuf, position):
        if datatype != MPI.DOUBLE:
            raise KeyError(datatype.name)
        np.frombuffer(filebuf, "f")[:count] = np.frombuffer(userbuf)[position : position + count]

    MPI.Register_datarep("single", read, write, lambda datatype: 4)
    with pytest.raises(MPI.MPIError, match="already defined") as caught:
        MPI.Register_datarep("single", None, None, lambda datatype: 4)
    assert caught.value.error_class == MPI.ERR_DUP_DATAREP

    async def main(comm):
        data, result = np.arange(comm.rank, 60, 2.0), np.empty(30)
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            filetype = MPI.DOUBLE.Create_vector(30, 1, 2).Commit()
            await file.Set_view(4 * comm.rank, MPI.BYTE, filetype, "single")
            with pytest.raises(MPI.MPIError, match=r"rank 1.*KeyError\('MPI_INT'\)") as caught:
                await file.Write_at_all(0, data.astype("i" if comm.rank else "d"))
            assert caught.value.error_class == MPI.ERR_CONVERSION
            await file.Write_at_all(0, data)
            await file.Read_at(0, result)
        assert np.array_equal(result, data)

    await simulate(main, ranks=2)
    assert np.fromfile(tmp_path / "file", "f").tolist() == list(range(60))


async def test_on_nfs_every_read_holds_a_lock(tmp_path, monkeypatch):
    """Taking a lock is what makes an NFS client drop its cache. The file here is a local one."""
    held, calls = set(), []

    @contextlib.contextmanager
    def locked(descriptor, *_):
        held.add(descriptor)
        yield
        held.remove(descriptor)

    def spy(name):
        function = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a: calls.append((name, a[0] in held)) or function(*a))

    async def main(comm):
        async with await MPI.File.Open(comm, tmp_path / "file") as file:
            await cyclic_view(file, cb_buffer_size="4096")
            if comm.rank == 0:
                spy("preadv"), spy("fstat")
            await comm.Barrier()
            for read in file.Read_at, file.Read_at_all:
                await read(0, result := np.zeros(1000))
                assert np.array_equal(result, np.arange(comm.rank, 2000, 2))
            return set(calls)

    np.arange(2000.0).tofile(tmp_path / "file")
    monkeypatch.setattr(disk, "file_system_of", lambda descriptor: disk.NFS)
    monkeypatch.setattr(disk, "locked", locked)
    assert await simulate(main, ranks=2) == [{("preadv", True), ("fstat", True)}] * 2


async def test_a_rank_with_an_empty_view_has_a_byte_offset(tmp_path):
    async def main(comm):
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            await file.Set_view(8, MPI.INT, MPI.INT.Create_contiguous(comm.rank).Commit())
            return file.Get_byte_offset(file.Get_position())

    assert await simulate(main, ranks=2) == [8, 8]


async def test_sync_follows_writes_that_wait_for_the_shared_pointer(tmp_path, monkeypatch):
    async def main(comm):
        async with await MPI.File.Open(comm, path, CREATE) as file:
            requests = [await file.Iwrite_shared(b"x") for _ in range(3)]
            await file.Sync()
            await MPI.Request.Waitall(requests)

    path, stored = tmp_path / "file", []
    monkeypatch.setattr("aiompi.io.shared_pointer.ATOMIC", False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: stored.append(path.read_bytes()))
    await simulate(main, ranks=1)
    assert stored == [b"xxx"]


def test_only_long_writes_to_one_page_cache_do_without_aggregation():
    def pays(run, writing, shares_cache):
        summaries = [
            Summary(rank * run, (2047 + rank) * run, 1024 * run, 1024, 1, 8 << 20, 2)
            for rank in range(2)
        ]
        return aggregation_pays(summaries, writing, shares_cache)

    assert not pays(64 << 10, True, True)
    assert pays(32 << 10, True, True)
    assert pays(64 << 10, False, True)
    assert pays(64 << 10, True, False)
