"""Errors reach every rank with the right class, and cancellation leaves the file usable."""

import asyncio
import copy
import errno
import gc
import os
import pickle

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import kill, simulate

from .test_access import CREATE, cyclic_view


async def error_of(call):
    with pytest.raises(MPI.MPIError) as caught:
        await call
    return caught.value


async def test_a_failed_open_names_the_file_on_every_rank(tmp_path):
    (tmp_path / "old").touch()
    (tmp_path / "other").touch()

    async def main(comm):
        for name, amode, error_class in [
            ("missing", MPI.MODE_RDONLY, MPI.ERR_NO_SUCH_FILE),
            ("missing/file", CREATE, MPI.ERR_NO_SUCH_FILE),
            ("old", CREATE | MPI.MODE_EXCL, MPI.ERR_FILE_EXISTS),
            ("old/file", CREATE, MPI.ERR_BAD_FILE),
            ("", MPI.MODE_RDONLY, MPI.ERR_BAD_FILE),
            ("old", MPI.MODE_RDONLY | MPI.MODE_CREATE, MPI.ERR_AMODE),
            ("old", 0 if comm.rank == 1 else CREATE, MPI.ERR_AMODE),
            ("old", MPI.MODE_RDONLY if comm.rank else CREATE, MPI.ERR_NOT_SAME),
            ("missing" if comm.rank == 2 else "old", MPI.MODE_RDWR, MPI.ERR_NO_SUCH_FILE),
            ("other" if comm.rank == 2 else "old", MPI.MODE_RDWR, MPI.ERR_NOT_SAME),
        ]:
            error = await error_of(MPI.File.Open(comm, tmp_path / name, amode))
            assert (error.error_class, str(tmp_path) in str(error)) == (error_class, True), error

    descriptors = len(os.listdir("/proc/self/fd"))
    await simulate(main, ranks=3, hosts=1)
    assert sorted(os.listdir(tmp_path)) == ["old", "other"]
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("interleaved", [False, True])
async def test_a_full_disk_raises_on_every_rank(interleaved):
    async def main(comm):
        async with await MPI.File.Open(comm, "/dev/full", MPI.MODE_WRONLY) as file:
            if interleaved:
                await cyclic_view(file, cb_nodes="1", cb_buffer_size="256")
            data = np.ones(100 if interleaved or comm.rank == 2 else 0)
            await file.Write_all_begin(data)
            for call in file.Write_all_end(data), await file.Iwrite_all(data):
                error = await error_of(call)
                assert (error.error_class, "'/dev/full'" in str(error)) == (MPI.ERR_NO_SPACE, True)

    await simulate(main, ranks=3, hosts=1)


async def test_a_bad_argument_of_one_rank_raises_on_all_and_changes_nothing(tmp_path):
    decreasing = MPI.INT.Create_indexed([1, 1], [2, 0]).Commit()
    overlapping = MPI.INT.Create_indexed([2, 2], [0, 1]).Commit()

    async def main(comm):
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            await cyclic_view(file, MPI.INT)
            data, view = np.full(20, comm.rank, "i"), (0, MPI.INT)
            for name, good, bad, error_class in [
                ("Write_at_all", (0, data), (-1, data), MPI.ERR_ARG),
                ("Write_at_all", (0, data), (0, b"odd"), MPI.ERR_IO),
                ("Write_ordered", (data,), ("text",), MPI.ERR_BUFFER),
                ("Read_at_all", (0, data), (0, data, "status"), MPI.ERR_ARG),
                ("Set_view", view, (-1, MPI.INT), MPI.ERR_ARG),
                ("Set_view", view, (0, MPI.DOUBLE), MPI.ERR_NOT_SAME),
                ("Set_view", view, (0, MPI.DOUBLE, MPI.INT), MPI.ERR_ARG),
                ("Set_view", view, (*view, MPI.INT.Create_contiguous(2)), MPI.ERR_TYPE),
                ("Set_view", view, (*view, decreasing), MPI.ERR_IO),
                ("Set_view", view, (*view, overlapping), MPI.ERR_IO),
                ("Set_view", view, (*view, None, "unknown"), MPI.ERR_UNSUPPORTED_DATAREP),
                ("Set_view", view, (*view, None, "external32"), MPI.ERR_NOT_SAME),
                ("Set_size", (8,), (16,), MPI.ERR_NOT_SAME),
                ("Preallocate", (8,), (-1,), MPI.ERR_ARG),
                ("Seek_shared", (0,), (0, os.SEEK_END), MPI.ERR_ARG),
                ("Seek_shared", (-1,), (-1,), MPI.ERR_ARG),
                ("Set_atomicity", (True,), (False,), MPI.ERR_NOT_SAME),
            ]:
                error = await error_of(getattr(file, name)(*(bad if comm.rank else good)))
                assert (error.error_class, "file')" in str(error)) == (error_class, True), error
            assert (await file.size, file.atomicity) == (0, False)
            error = await error_of(file.Sync() if comm.rank else file.Set_size(0))
            assert isinstance(error, MPI.MismatchError)
            await file.Write_all(data)

    await simulate(main, ranks=2)
    assert np.fromfile(tmp_path / "file", "i").tolist() == [0, 1] * 20


async def test_handles_are_null_once_closed_and_a_dropped_one_warns(tmp_path):
    async def main(comm):
        file = await MPI.File.Open(comm, tmp_path / "file", CREATE | MPI.MODE_DELETE_ON_CLOSE)
        other = copy.copy(file)
        assert other == file != MPI.FILE_NULL
        with pytest.raises(ValueError, match="cannot serialize"):
            pickle.dumps(file)
        await file.Close()
        assert (other, bool(other), os.listdir(tmp_path)) == (MPI.FILE_NULL, False, [])
        assert (await error_of(other.Get_size())).error_class == MPI.ERR_FILE
        assert pickle.loads(pickle.dumps(MPI.FILE_NULL)) is MPI.FILE_NULL
        file = await MPI.File.Open(comm, tmp_path / "file", CREATE)
        await asyncio.sleep(1)
        with pytest.warns(ResourceWarning, match="unclosed file"):  # noqa: PT031
            del file
            gc.collect(1)

    await simulate(main, ranks=1)


async def test_a_new_file_inherits_the_error_handler_of_file_null(tmp_path):
    calls = []
    handler = MPI.File.Create_errhandler(lambda file, code: calls.append((bool(file), code)))

    async def main(comm):
        MPI.FILE_NULL.Set_errhandler(handler)
        try:
            await error_of(MPI.File.Delete(tmp_path / "missing"))
            file = await MPI.File.Open(comm, "/dev/full", MPI.MODE_WRONLY)
        finally:
            MPI.FILE_NULL.Set_errhandler(MPI.ERRORS_RETURN)
        assert MPI.File.fromint(file.toint()) == file
        await error_of(file.Write_all(b"x"))
        await error_of(await file.Iwrite(b"x"))
        await file.Close()
        await error_of(file.Get_size())

    await simulate(main, ranks=1)
    assert calls == [(False, MPI.ERR_NO_SUCH_FILE), *[(True, MPI.ERR_NO_SPACE)] * 2]


async def test_an_exception_in_the_block_waits_for_nobody_and_frees_the_others(tmp_path):
    async def main(comm):
        file = await MPI.File.Open(comm, tmp_path / "file", CREATE)
        if comm.rank == 0:
            with pytest.raises(KeyError):
                async with file:
                    raise KeyError
        await comm.Barrier()
        if comm.rank:
            assert "rank 0 called Close" in str(await error_of(file.Write_all(b"x")))
            assert "rank 0 has closed" in str(await error_of(file.Sync()))
            await file.Write_at(comm.rank, b"y")
            await file.Close()
        await comm.Barrier()

    await simulate(main, ranks=3)
    assert (tmp_path / "file").read_bytes() == b"xyy"


async def test_a_timeout_does_not_wait_for_a_rank_that_has_not_called(tmp_path):
    async def main(comm):
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            await cyclic_view(file)
            data = np.full(50, 7.0)
            if comm.rank == 0:
                await error_of_timeout(file.Write_at_all(0, data), 1)
            await comm.Barrier()
            if comm.rank:
                assert "rank 0: it was cancelled" in str(await error_of(file.Write_at_all(0, data)))
            assert await file.Get_size() == 0
            await file.Write_all(np.full(50, float(comm.rank)))

    await simulate(main, ranks=3)
    assert np.fromfile(tmp_path / "file").tolist() == [0, 1, 2] * 50


async def error_of_timeout(call, seconds):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(call, seconds)


async def test_nothing_is_written_after_a_cancelled_write_has_ended(tmp_path):
    async def main(comm):
        outcomes = set()
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            await cyclic_view(file, cb_buffer_size="512")
            for delay in 0, 3, 8, 15, 30, 10_000:
                data = np.full(200, 1.0)
                try:
                    async with asyncio.timeout(delay + 0.5 if comm.rank == 0 else None):
                        await file.Write_at_all(0, data)
                    outcomes.add("done")
                except (TimeoutError, MPI.MPIError) as error:
                    outcomes.add(type(error).__name__)
                data[:] = 2
                await file.Write_at(0, np.full(200, 3.0))
                await file.Sync()
                assert set(np.fromfile(tmp_path / "file")) == {3}
                await comm.Barrier()
        return outcomes

    assert await simulate(main, ranks=2, latency=1) == [
        {"TimeoutError", "done"},
        {"MPIError", "done"},
    ]


@pytest.mark.parametrize("delay", [0, 1.5, 2.5, 3.5, 4.5])
async def test_a_cancelled_open_leaves_no_rank_waiting(tmp_path, delay):
    async def open_and_sync(comm):
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            await file.Sync()
            await file.Sync()

    async def main(comm):
        if comm.rank:
            await error_of_timeout(open_and_sync(comm), delay)
            if not delay:  # the call was never made
                await error_of_timeout(MPI.File.Open(comm, tmp_path / "file", CREATE), 0)
        else:
            await error_of(open_and_sync(comm))
        await comm.Barrier()

    await simulate(main, ranks=2, latency=1)


async def test_the_survivors_of_a_death_raise_and_can_close(tmp_path):
    async def main(comm):
        file = await MPI.File.Open(comm, tmp_path / "file", CREATE)
        await cyclic_view(file, cb_buffer_size="512")
        if comm.rank == 3:
            asyncio.get_running_loop().call_later(10, kill, 3)
        error = await error_of(file.Write_all(np.ones(2000)))
        await file.Write_at(0, np.ones(1))
        await file.Close()
        return isinstance(error, MPI.ProcFailedError | MPI.RevokedError)

    assert (await simulate(main, ranks=4, latency=1, on_failure="continue"))[:3] == [True] * 3


async def test_an_error_of_fsync_on_one_rank_raises_on_all(tmp_path, monkeypatch):
    failures = [OSError(errno.EDQUOT, "Disk quota exceeded")]

    def fsync(descriptor):
        if failures:
            raise failures.pop()

    async def main(comm):
        async with await MPI.File.Open(comm, tmp_path / "file", CREATE) as file:
            return (await error_of(file.Sync())).error_class

    monkeypatch.setattr(os, "fsync", fsync)
    assert await simulate(main, ranks=3) == [MPI.ERR_QUOTA] * 3


@pytest.mark.parametrize("ending", ["exception", "cancelled Close"])
async def test_a_close_that_is_not_awaited_deletes_no_later_file(tmp_path, ending):
    path = tmp_path / "scratch"

    async def main(comm):
        file = await MPI.File.Open(comm, path, CREATE | MPI.MODE_DELETE_ON_CLOSE)
        if comm.rank == 0:
            if ending == "exception":
                with pytest.raises(KeyError):
                    async with file:
                        raise KeyError
            else:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(file.Close(), 1)
            assert not path.exists()
            path.write_bytes(b"new")
        await comm.Barrier()
        await file.free()
        await comm.Barrier()

    await simulate(main, ranks=2)
    assert path.read_bytes() == b"new"
