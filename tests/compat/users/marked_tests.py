"""pytest-mpi runs tests on all ranks, with a directory that they share."""

import contextlib
import io

import pytest
from mpi4py import MPI


@pytest.mark.mpi(min_size=2)
def test_shared_file(mpi_tmp_path):
    comm = MPI.COMM_WORLD
    file = MPI.File.Open(comm, str(mpi_tmp_path / "ranks"), MPI.MODE_CREATE | MPI.MODE_WRONLY)
    file.Write_at_all(comm.rank, bytes([comm.rank]))
    file.Close()
    comm.Barrier()
    assert (mpi_tmp_path / "ranks").read_bytes() == bytes(range(comm.size))


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()) as report:
        options = ["--noconftest", "-c", "/dev/null", "-p", "no:cacheprovider", "--with-mpi"]
        status = pytest.main([*options, "-p", "pytest_mpi", __file__])
    if found := MPI.COMM_WORLD.gather((int(status), "1 passed" in report.getvalue())):
        print(found)
