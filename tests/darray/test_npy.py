"""`save` and `load` agree with numpy's files, and their failures lose nothing."""

import asyncio
import io
import os
import warnings

import numpy as np
import pytest

import aiompi as MPI
from aiompi.darray import Block, Cyclic, DistArray, Distribution, Whole
from aiompi.testing import kill, simulate

GRID = np.arange(7 * 11.0).reshape(7, 11)
FIELDS = [("x", ">f4", 2), ("name", "U2"), ("n", [("a", "u1"), ("b", "i8")])]
RECORDS = [((n, -n), f"é{n}", (n, n << 40)) for n in range(8)]
CASES = [
    (GRID, None, None),
    (GRID.astype(">i2"), [Cyclic(2), Block([4, 0, 7])], (2, 3)),
    (GRID.astype("D"), [Whole(), Cyclic()], (3, 2)),  # with replicas
    (np.arange(60).astype("M8[s]").reshape(3, 4, 5), [Block(), Whole(), Cyclic(2)], None),
    (np.array(RECORDS, FIELDS).reshape(2, 4), [Block(), Cyclic()], None),
    (np.array(RECORDS, np.dtype(FIELDS, align=True)), Cyclic(), None),
    (np.array([(1, 2)], [("π", "f4"), ("n", "i1")]), None, None),  # needs version 3
    (np.array(2.5), None, None),
    (np.empty((0, 3), "?"), [Block(), Block()], None),
    (np.empty(4, []), None, None),
]


def saved_by_numpy(array, version=None):
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the version
        np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


async def test_save_writes_numpys_bytes_and_load_takes_any_order_and_version(tmp_path):
    for number, (full, _, _) in enumerate(CASES):
        version = (3 if full.dtype.names else 1 + number % 3), 0
        (tmp_path / f"{number}").write_bytes(saved_by_numpy(full.copy("F"), version))

    async def main(comm):
        for number, (full, axes, grid) in enumerate(CASES):
            array = await DistArray.load(comm, tmp_path / f"{number}", axes, grid=grid)
            assert (array.shape, array.dtype) == (full.shape, full.dtype)
            assert np.array_equal(array.local, full[array.global_indices()])
            await array.save(tmp_path / "saved")
            again = await DistArray.load(comm, tmp_path / "saved", array.distribution)
            assert again.local.tobytes() == array.local.tobytes()
            if comm.rank == 0:
                assert np.array_equal(np.load(tmp_path / "saved"), full)
                if not full.dtype.isalignedstruct:  # numpy leaves padding undefined
                    assert (tmp_path / "saved").read_bytes() == saved_by_numpy(full)

    await simulate(main, ranks=6)
    assert len(os.listdir(tmp_path)) == len(CASES) + 1


async def test_a_file_that_cannot_be_loaded_gives_a_clear_error_on_every_rank(tmp_path):
    good = saved_by_numpy(GRID)
    contents = {
        "is no .npy file": b"PK\x03\x04" + good,
        "no .npy": b"",
        "version 9.0": good[:6] + b"\x09" + good[7:],
        "ends in its header": good[:40],
        "its array needs 744": good[:-1],
        "is malformed": good.replace(b"(7, 11)", b"(7, -1)"),
        "Python objects": saved_by_numpy(np.array([{}])),
    }
    for number, content in enumerate([*contents.values(), good]):
        (tmp_path / f"{number}.npy").write_bytes(content)

    async def main(comm):
        for number, text in enumerate(contents):
            with pytest.raises(ValueError, match=f"{number}.npy.*{text}"):
                await DistArray.load(comm, tmp_path / f"{number}.npy")
        for layout in [Block()], Distribution((7, 12), None, comm.size):
            with pytest.raises(ValueError, match=r"7\.npy"):
                await DistArray.load(comm, tmp_path / "7.npy", layout)
        with pytest.raises(MPI.MPIError, match="missing") as caught:
            await DistArray.load(comm, tmp_path / "missing")
        assert caught.value.error_class == MPI.ERR_NO_SUCH_FILE

    await simulate(main, ranks=2)


async def test_load_takes_a_header_from_python_2(tmp_path):
    full = np.array([(1,), (2,)], [("it's 2L", "i4")])
    (tmp_path / "old").write_bytes(saved_by_numpy(full).replace(b"(2,), } ", b"(2L,), }"))

    async def main(comm):
        return (await DistArray.load(comm, tmp_path / "old")).local

    (loaded,) = await simulate(main, ranks=1)
    assert (loaded.dtype, loaded.tolist()) == (full.dtype, full.tolist())


async def test_save_and_load_take_a_name_as_numpy_does(tmp_path, monkeypatch):
    async def main(comm):
        array = await DistArray.distribute(comm, GRID)
        with pytest.raises(ValueError, match="give a file name"):
            await array.save("folder/")
        await array.save("nfs:grid")
        assert np.array_equal((await DistArray.load(comm, "nfs:grid")).local, array.local)

    monkeypatch.chdir(tmp_path)
    await simulate(main, ranks=2)
    assert os.listdir() == ["nfs:grid"]


async def test_save_refuses_objects_and_bad_places_and_follows_a_link(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")

    async def main(comm):
        with pytest.raises(TypeError, match="no fixed size"):
            await (await DistArray.zeros(comm, 3, dtype=object)).save(tmp_path / "link")
        array = await DistArray.distribute(comm, GRID)
        for path, error_class in (
            (tmp_path, MPI.ERR_BAD_FILE),
            (tmp_path / "a/b", MPI.ERR_NO_SUCH_FILE),
        ):
            with pytest.raises(MPI.MPIError, match=str(path)) as caught:
                await array.save(path)
            assert caught.value.error_class == error_class
        await array.save(tmp_path / "link")

    await simulate(main, ranks=2)
    assert np.array_equal(np.load(tmp_path / "real"), GRID)
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(tmp_path)) == ["link", "real"]


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("killed", [False, True])
async def test_a_save_that_is_stopped_at_any_time_leaves_one_whole_file(tmp_path, victim, killed):
    path, found = tmp_path / "array.npy", set()

    async def main(comm, delay):
        array = await DistArray.from_local(comm, np.ones(50), Cyclic())
        saving = asyncio.ensure_future(array.save(path))
        if comm.rank == victim:
            await asyncio.wait([saving], timeout=delay)
            kill(victim) if killed else saving.cancel()
        await asyncio.wait([saving])
        assert saving.cancelled() or isinstance(saving.exception(), MPI.MPIError | None)
        await asyncio.sleep(100)

    for delay in 0.5, 2.5, 5.5, 8.5, 11.5, 14.5, 50:
        np.save(path, np.zeros(3))
        await simulate(main, delay, ranks=2, latency=1, on_failure="continue")
        found.add(tuple(np.load(path)))
        assert killed or os.listdir(tmp_path) == ["array.npy"]
    assert found == {(0,) * 3, (1,) * 100}
