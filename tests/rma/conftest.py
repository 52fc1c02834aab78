"""Fixtures that run one test over each path to a window."""

import os

import numpy as np
import pytest

import aiompi as MPI

from ..transports.fabrics import over_libfabric

TINY = {
    "AIOMPI_EAGER_LIMIT": "64",
    "AIOMPI_SLICE_SIZE": "1K",
    "AIOMPI_RING_SIZE": "4K",
    "AIOMPI_BUDGET": "64K",
}


def job(name, ranks, transport, env=None):
    return pytest.param(
        name, marks=pytest.mark.ranks(ranks, transport=transport, env=env, timeout=60)
    )


@pytest.fixture(
    params=[
        job("shm", 3, "shm", TINY),
        job("tcp", 3, "tcp", TINY),
        *over_libfabric(3, TINY, "", 60),
    ]
)
def each_transport(request):
    """Three ranks, with thresholds so low that small data take many chunks."""
    return request.param


@pytest.fixture(params=["Allocate", "Create", "Allocate_shared", "Create_dynamic"])
def flavor(request):
    return request.param


class WindowUnderTest:
    """A window of ``count`` elements a rank. ``at(rank, index)`` is a displacement in it."""

    def __init__(self, comm, flavor, count, dtype="i8"):
        self.comm, self.flavor, self.count, self.dtype = comm, flavor, count, np.dtype(dtype)

    async def __aenter__(self):
        comm, unit = self.comm, self.dtype.itemsize
        self.own = np.zeros(self.count, self.dtype)
        self.bases = None
        if self.flavor == "Create":
            self.win = await MPI.Win.Create(self.own, unit, comm=comm)
        elif self.flavor == "Create_dynamic":
            self.win = await MPI.Win.Create_dynamic(comm=comm)
            self.win.Attach(self.own)
            self.bases = await comm.allgather(MPI.Get_address(self.own))
        else:
            self.win = await getattr(MPI.Win, self.flavor)(self.own.nbytes, unit, comm=comm)
            self.own = np.frombuffer(self.win.tomemory(), self.dtype)
        return self

    async def __aexit__(self, *details):
        await self.win.__aexit__(*details)

    def at(self, rank, index=0):
        return index if self.bases is None else self.bases[rank] + index * self.dtype.itemsize


@pytest.fixture
def made():
    return WindowUnderTest


@pytest.fixture
def fifo(shared_tmp_path):
    """A descriptor on which one rank can block, event loop and all, until another writes."""
    path = shared_tmp_path / "fifo"
    try:
        os.mkfifo(path)
    except FileExistsError:
        assert path.is_fifo()
    descriptor = os.open(path, os.O_RDWR)
    yield descriptor
    os.close(descriptor)
