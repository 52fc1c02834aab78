"""Workloads in which all ranks write or read one file through interleaved views.

The file is in the page cache, so the figures are those of the library and not of the disk.
"""

import math
import os
import tempfile

import numpy as np

import aiompi as MPI

from .base import ITEM_SIZE, Workload, WrongDataError, erase, ramp


class BlockWrite(Workload):
    """``Write_all`` of a matrix of `size` bytes, of which each rank has a block of columns."""

    def columns(self, count: int) -> int:
        """How many of its `count` elements a rank has in each row."""
        return 1 << math.isqrt(count).bit_length() - 1

    async def open(self) -> None:
        comm, path = self.comm, None
        count = self.size // ITEM_SIZE // comm.size
        columns = self.columns(count)
        rows = count // columns
        if comm.rank == 0:
            descriptor, path = tempfile.mkstemp()
            with open(descriptor, "wb") as plain:
                ramp(count * comm.size * ITEM_SIZE, first=0).tofile(plain)
        path = await comm.bcast(path)
        self.file = await MPI.File.Open(comm, path, MPI.MODE_RDWR)
        self.local = ramp(count * ITEM_SIZE, first=comm.rank * count).reshape(rows, columns)
        filetype = MPI.DOUBLE.Create_subarray(
            [rows, comm.size * columns], [rows, columns], [0, comm.rank * columns]
        )
        await self.file.Set_view(0, MPI.DOUBLE, filetype.Commit())
        filetype.Free()
        self.stored = np.memmap(path, np.float64, "r", 0, (rows, comm.size, columns))[:, comm.rank]
        await comm.Barrier()
        if comm.rank == 0:
            os.unlink(path)  # now, so that a job that is killed leaves nothing

    async def close(self) -> None:
        del self.stored  # now, since removing the file's pages would delay a later row
        await self.file.Close()

    async def run(self, rounds: int) -> None:
        for _ in range(rounds):
            await self.file.Seek(0)
            await self.file.Write_all(self.local)

    def forget(self) -> None:
        self.local += 1

    async def check(self) -> None:
        if not np.array_equal(self.stored, self.local):
            raise WrongDataError("the file differs from this rank's part of the array")


class BlockRead(BlockWrite):
    """``Read_all`` of the same."""

    async def run(self, rounds: int) -> None:
        for _ in range(rounds):
            await self.file.Seek(0)
            await self.file.Read_all(self.local)

    def forget(self) -> None:
        erase(self.local)


class CyclicWrite(BlockWrite):
    """``Write_all`` of doubles that go to the ranks in turn."""

    def columns(self, count: int) -> int:
        return 1


class CyclicRead(CyclicWrite, BlockRead):
    """``Read_all`` of the same."""
