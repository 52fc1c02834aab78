"""Whole programs, written as an mpi4py user would write them.

Each is sized so that communication takes about half of mpi4py's time on two ranks. One operation
is one iteration, step or task.
"""

from typing import Any

import numpy as np

import aiompi as MPI

from .base import Workload, WrongDataError, check_equal


class Program(Workload):
    """A program whose `result` must be close to `expected`, which is computed without MPI."""

    result: Any = ()
    expected: Any
    tolerance = 0.0

    def forget(self) -> None:
        self.result = ()

    async def whole_result(self) -> Any:
        return self.result

    async def check(self) -> None:
        result = await self.whole_result()
        check_equal(np.shape(result), np.shape(self.expected))
        if not np.allclose(result, self.expected, rtol=0, atol=self.tolerance):
            raise WrongDataError(f"{type(self).__name__} computed a wrong result")


class ConjugateGradients(Program):
    """Solves ``(5 - shifts) x = b`` on a periodic grid, whose rows are divided among the ranks."""

    operations_per_round = 25
    rows, columns = 8, 16
    tolerance = 1e-6

    async def open(self) -> None:
        comm = self.comm
        x = np.random.default_rng(1).random((comm.size * self.rows, self.columns))
        b = 5 * x - sum(np.roll(x, shift, axis) for shift in (1, -1) for axis in (0, 1))
        mine = slice(comm.rank * self.rows, (comm.rank + 1) * self.rows)
        self.b, self.expected = b[mine], x[mine]
        unit = np.eye(self.columns)
        self.along_rows = 5 * unit - np.roll(unit, 1, 0) - np.roll(unit, -1, 0)

    async def run(self, rounds: int) -> None:
        comm = self.comm
        up, down = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        halo = np.empty((self.rows + 2, self.columns))
        p, above, below = halo[1:-1], halo[:-2], halo[2:]
        for _ in range(rounds):
            x, r = np.zeros_like(self.b), self.b.copy()
            p[:] = r
            norm = await comm.allreduce(float(np.vdot(r, r)))
            for _ in range(self.operations_per_round):
                await comm.Sendrecv(halo[1], up, recvbuf=halo[-1], source=down)
                await comm.Sendrecv(halo[-2], down, recvbuf=halo[0], source=up)
                q = p @ self.along_rows - above - below
                alpha = norm / await comm.allreduce(float(np.vdot(p, q)))
                x += alpha * p
                r -= alpha * q
                before, norm = norm, await comm.allreduce(float(np.vdot(r, r)))
                p *= norm / before
                p += r
            self.result = x


PARTICLE = np.dtype([("x", "f8"), ("v", "f8"), ("id", "i8")])


class ParticleExchange(Program):
    """Particles move round a ring of cells, one cell a rank, and follow their cell."""

    operations_per_round = 10
    particles = 64

    async def open(self) -> None:
        comm = self.comm
        random, total = np.random.default_rng(2), self.particles * comm.size
        everyone = np.empty(total, PARTICLE)
        everyone["id"] = np.arange(total)
        # Multiples of 1/64 add up exactly.
        everyone["x"] = everyone["id"] / self.particles
        everyone["v"] = random.integers(-32, 32, total) / 64
        self.first = everyone[comm.rank * self.particles :][: self.particles]
        last = (everyone["x"] + self.operations_per_round * everyone["v"]) % comm.size
        mine = last.astype(int) == comm.rank
        self.expected = [everyone["id"][mine], last[mine]]
        self.datatype = MPI.Datatype.Create_struct([2, 1], [0, 16], [MPI.DOUBLE, MPI.INT64_T])
        self.datatype.Commit()

    async def close(self) -> None:
        self.datatype.Free()

    async def run(self, rounds: int) -> None:
        comm, size, datatype = self.comm, self.comm.size, self.datatype
        arriving = np.empty(size, np.int64)
        for _ in range(rounds):
            particles = self.first.copy()
            for _ in range(self.operations_per_round):
                x = particles["x"]
                x += particles["v"]
                x %= size
                owners = x.astype(int)
                leaving = np.bincount(owners, minlength=size)
                await comm.Alltoall(leaving, arriving)
                outgoing = particles.take(owners.argsort())
                particles = np.empty(sum(arriving.tolist()), PARTICLE)
                await comm.Alltoallv([outgoing, leaving, datatype], [particles, arriving, datatype])
        particles = particles.take(particles["id"].argsort())
        self.result = [particles["id"], particles["x"]]


class SampleSort(Program):
    """Sorts keys that are spread over the ranks, with splitters chosen from a sample."""

    operations_per_round = 4

    async def open(self) -> None:
        random = np.random.default_rng(3)
        inputs = [random.random((self.comm.size, 200 + 20 * each)) for each in range(4)]
        self.inputs = [each[self.comm.rank] for each in inputs]
        self.expected = np.sort(inputs[-1], axis=None)

    async def run(self, rounds: int) -> None:
        comm, size = self.comm, self.comm.size
        samples, arriving = np.empty(size * size), np.empty(size, np.int64)
        cuts = np.zeros(size + 1, np.int64)
        for _ in range(rounds):
            for unsorted in self.inputs:
                keys = np.sort(unsorted)
                await comm.Allgather(keys[:: len(keys) // size][:size].copy(), samples)
                samples.sort()
                cuts[1:-1], cuts[-1] = keys.searchsorted(samples[size::size]), len(keys)
                leaving = cuts[1:] - cuts[:-1]
                await comm.Alltoall(leaving, arriving)
                self.result = np.empty(sum(arriving.tolist()))
                await comm.Alltoallv([keys, leaving], [self.result, arriving])
                self.result.sort()

    async def whole_result(self) -> Any:
        return np.hstack(await self.comm.allgather(self.result))


class FftTranspose(Program):
    """A two-dimensional FFT of a matrix that is divided by rows, and transposed there and back."""

    side = 32
    tolerance = 1e-9

    async def open(self) -> None:
        comm, side, part = self.comm, self.side, self.side // self.comm.size
        matrix = np.random.default_rng(4).random((side, side)) + 0j
        mine = slice(comm.rank * part, (comm.rank + 1) * part)
        self.rows, self.expected = matrix[mine], np.fft.fft2(matrix)[mine]
        subarray, starts = MPI.C_DOUBLE_COMPLEX.Create_subarray, range(0, side, part)
        self.of_rows = [subarray([part, side], [part, part], [0, at]).Commit() for at in starts]
        self.of_columns = [subarray([side, part], [part, part], [at, 0]).Commit() for at in starts]

    async def close(self) -> None:
        for datatype in self.of_rows + self.of_columns:
            datatype.Free()

    async def run(self, rounds: int) -> None:
        comm = self.comm
        layout = ([1] * comm.size, [0] * comm.size)
        columns = np.empty(self.rows.shape[::-1], complex)
        for _ in range(rounds):
            rows = np.fft.fft(self.rows, axis=1)
            await comm.Alltoallw([rows, layout, self.of_rows], [columns, layout, self.of_columns])
            np.fft.fft(columns, axis=0, out=columns)
            await comm.Alltoallw([columns, layout, self.of_columns], [rows, layout, self.of_rows])
            self.result = rows


class MasterWorkers(Program):
    """Rank 0 gives a task to whichever worker asks, and collects the results."""

    operations_per_round = 50
    READY, TASK, RESULT, STOP = range(4)

    async def open(self) -> None:
        tasks = range(self.operations_per_round if self.comm.rank == 0 else 0)
        self.expected = [sum(i * i for i in range(task, task + 100)) for task in tasks]

    async def run(self, rounds: int) -> None:
        for _ in range(rounds):
            self.result = await (self.master if self.comm.rank == 0 else self.worker)()
            await self.comm.Barrier()

    async def master(self) -> list[int]:
        comm, status, count = self.comm, MPI.Status(), self.operations_per_round
        results, given, working = [0] * count, 0, comm.size - 1
        while working:
            reply = await comm.recv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG, status=status)
            if status.Get_tag() == self.RESULT:
                results[reply[0]] = reply[1]
            if given < count:
                task = {"id": given, "start": given, "stop": given + 100}
                await comm.send(task, dest=status.Get_source(), tag=self.TASK)
                given += 1
            else:
                await comm.send(None, dest=status.Get_source(), tag=self.STOP)
                working -= 1
        return results

    async def worker(self) -> list[int]:
        comm, status = self.comm, MPI.Status()
        await comm.send(None, dest=0, tag=self.READY)
        while True:
            task = await comm.recv(source=0, tag=MPI.ANY_TAG, status=status)
            if status.Get_tag() == self.STOP:
                return []
            total = sum(i * i for i in range(task["start"], task["stop"]))
            await comm.send((task["id"], total), dest=0, tag=self.RESULT)


class TrainingStep(Program):
    """Averages fifty gradients of 64 B to 256 KiB, each while the next is being computed."""

    tolerance = 1e-6

    async def open(self) -> None:
        random, size = np.random.default_rng(5), self.comm.size
        counts = np.geomspace(16, 65536, 50).astype(int)
        self.first = [np.linspace(1, 2, n, dtype=np.float32) for n in random.permutation(counts)]
        self.weights = [each.copy() for each in self.first]
        self.gradients = [each.copy() for each in self.first]
        self.expected = np.hstack(self.first) * (1 - 0.01 * (size + 1) / 2)

    async def run(self, rounds: int) -> None:
        comm, rate = self.comm, 0.01 / self.comm.size
        for _ in range(rounds):
            requests = []
            for first, gradient in zip(self.first, self.gradients, strict=True):
                np.multiply(first, comm.rank + 1, out=gradient)
                requests.append(await comm.Iallreduce(MPI.IN_PLACE, gradient, op=MPI.SUM))
            await MPI.Request.Waitall(requests)
            for weight, first, gradient in zip(
                self.weights, self.first, self.gradients, strict=True
            ):
                np.subtract(first, rate * gradient, out=weight)
            self.result = self.weights

    async def whole_result(self) -> Any:
        return np.hstack([[], *self.result])


PROGRAMS = [
    ConjugateGradients,
    ParticleExchange,
    SampleSort,
    FftTranspose,
    MasterWorkers,
    TrainingStep,
]
