"""A rank's side of a cell of the sweep: the data that its generated loop moves, and the check.

The loop passes over a list of argument sets, each with its own buffers and counts. What a rank
sends depends only on its rank and on the set, so every rank can work out what it must receive.

These are the names that an argument set offers to the loop:

==============  ==========================================================
``s``, ``r``    The send and the receive buffer. ``s`` may be an object.
``ns``, ``nr``  The count of one block in each, in units of ``t``.
``cs``, ``cr``  The counts of all their blocks.
``ds``, ``dr``  The displacements of those blocks.
``t``, ``ts``   The datatype, and a list of it with one for each block.
``root``        The root of a collective.
``at``, ``c``   The offset in a window or a file, and the value to compare with.
``k``           The index of the set.
``parts``       A number of partitions that divides the count.
==============  ==========================================================
"""

import math
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from itertools import accumulate
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI

from .base import Workload, WrongDataError

Buffer = NDArray[Any]

HUGE = 16 << 20
"""Buffers of this many bytes are reused from cell to cell, because page faults are slow."""

DTYPES: dict[str, np.dtype[Any]] = {
    "float64": np.dtype("f8"),
    "int32": np.dtype("i4"),
    "int64": np.dtype("i8"),
    "complex": np.dtype("c16"),
    "records": np.dtype([("x", "f8"), ("id", "i4"), ("kind", "i4")]),
    "pairs": np.dtype([("value", "f8"), ("index", "i4")], align=True),
    "derived type": np.dtype("f8"),
}
REDUCTIONS = ("reduce", "allreduce", "scan", "exscan", "reduce_scatter", "reduce_scatter_block")
ATOMIC = ("accumulate", "get_accumulate", "compare_and_swap")
ONE_SIDED = ("put", "get", *ATOMIC)


@dataclass
class Point:
    """An instance of a user's class."""

    name: str
    x: float
    y: float
    tags: list[int]


OBJECTS: dict[str, Callable[[int], Any]] = {
    "number": lambda seed: seed + 0.5,
    "string": lambda seed: f"message number {seed} of this run",
    "tuple": lambda seed: (seed, "step", seed / 3),
    "nested dict": lambda seed: {
        "step": seed,
        "options": {"rate": 0.1, "layers": [64, 32, seed], "name": f"run{seed}"},
        "done": False,
    },
    "dataclass": lambda seed: Point(f"point{seed}", seed / 3, 2.0, [1, 2, seed]),
    "1000 records": lambda seed: [
        {"id": seed + index, "name": f"item{index}", "weight": index / 7} for index in range(1000)
    ],
    "100000 floats": lambda seed: (np.arange(100_000) / 3 + seed).tolist(),
    "dict of arrays": lambda seed: {f"layer{i}": np.arange(16.0 * 4**i) + seed for i in range(5)},
    "1 MiB of bytes": lambda seed: bytes([seed % 256]) * (1 << 20),
}


def numbers(dtype: np.dtype[Any], count: int) -> Buffer:
    """0, 1, 2, ... in every field."""
    return np.arange(count, dtype=np.int32).astype(dtype)


@cache
def reused(purpose: str) -> Buffer:
    """Room for two huge blocks."""
    return numbers(DTYPES["float64"], (8 << 20) + 4096)


def add_buffers(source: Any, target: Any, datatype: object) -> None:
    """A user's operation."""
    total = np.frombuffer(target, np.float64)
    total += np.frombuffer(source, np.float64)


def combine(op: str, blocks: list[Any]) -> Any:
    """The reduction of `blocks`, in which every element grows with the rank."""
    if op in ("MAX", "MINLOC"):
        return blocks[-1 if op == "MAX" else 0]
    return reduce(lambda left, right: left + right, blocks)


def same(received: Any, expected: Any) -> bool:
    """Equality of objects that may hold arrays."""
    if isinstance(expected, np.ndarray):
        return np.array_equal(received, expected)
    if type(received) is not type(expected):
        return False
    if isinstance(expected, dict):
        return received.keys() == expected.keys() and all(
            same(received[key], value) for key, value in expected.items()
        )
    if isinstance(expected, list) and len(expected) < 100:
        return len(received) == len(expected) and all(map(same, received, expected))
    return bool(received == expected)


async def created(request: Any) -> Any:
    """The result of an ``_init`` call, whether or not that call has to be awaited."""
    return request if isinstance(request, MPI.Request) else await cast(Any, request)


@dataclass(kw_only=True)
class Layout:
    """What data a cell moves, and between which ranks."""

    pattern: str = ""
    """``pair``, or the name of a collective or of a one-sided call. Empty if no data moves."""
    sets: int = 1
    data: str = "float64"
    """A key of `DTYPES` or of `OBJECTS`."""
    op: str = "SUM"
    where: str = "world"
    window: str = "Allocate"
    counts: str = "list"
    vector: str = ""
    """``v`` or ``w`` if the blocks differ in length."""
    in_place: bool = False
    changing_root: bool = False
    directory: str | None = None
    """Where a file goes. The driver removes this directory, even if a job is killed."""


class Generated(Workload):
    """Runs `source`, which defines ``setup``, ``run``, ``outcome`` and ``teardown``."""

    def __init__(
        self, comm: MPI.Intracomm, size: int, source: str, names: list[str], layout: dict[str, Any]
    ) -> None:
        super().__init__(comm, size)
        self.source, self.names, self.layout = source, names, Layout(**layout)
        self.operations_per_round = self.layout.sets
        self.inter = self.layout.where == "intercomm"
        self.dtype = DTYPES.get(self.layout.data, DTYPES["float64"])
        self.step = 2 if self.layout.data == "derived type" else 1
        self.inputs: list[tuple[Buffer, Buffer]] = []
        """Buffers that the loop reads and may overwrite, each with its first contents."""
        self.outputs: list[tuple[Buffer, Buffer]] = []
        """Buffers that the loop writes, each with the contents that one pass must leave."""
        self.expected: Any = None
        self.handles: list[Any] = []
        """Communicators, datatypes and operations to free."""

    async def open(self) -> None:
        layout = self.layout
        comm = await self.communicator()
        self.rank = self.comm.rank if self.inter else comm.rank
        self.scope: dict[str, Any] = {
            "np": np,
            "time": time,
            "created": created,
            "world": self.comm,
            "comm": comm,
            "rank": self.rank,
            "size": self.comm.size,
            "peer": 0 if self.inter else self.rank ^ 1,
            "status": MPI.Status(),
            "statuses": [MPI.Status() for _ in range(2)],
            "got": None,
        }
        if layout.op == "user":
            self.scope["add"] = self.kept(MPI.Op.Create(add_buffers, commute=True))
        if layout.pattern in ONE_SIDED:
            await self.open_window(comm)
            sets = [self.one_sided_set(k) for k in range(layout.sets)]
        elif layout.pattern.startswith("file"):
            await self.make_file(comm)
            sets = [self.file_set(k) for k in range(layout.sets)]
        elif layout.data in OBJECTS:
            sets = [self.object_set(k) for k in range(layout.sets)]
        else:
            sets = [self.buffer_set(k) if layout.pattern else {} for k in range(layout.sets)]
        rows = [
            [{"k": k, **each}[name] for name in self.names or ["k"]] for k, each in enumerate(sets)
        ]
        self.scope["sets"] = [tuple(row) if len(row) > 1 else row[0] for row in rows]
        exec(self.source, self.scope)
        await self.scope["setup"]()

    async def close(self) -> None:
        await self.scope["teardown"]()
        if "win" in self.scope:
            await self.scope["win"].Free()
        if "path" in self.scope and self.rank == 0:
            os.unlink(self.scope["path"])
        for handle in self.handles:
            handle.Free()
        self.scope.clear()

    def kept(self, handle: Any) -> Any:
        self.handles.append(handle)
        return handle

    async def communicator(self) -> Any:
        world, where = self.comm, self.layout.where
        rank, size = world.rank, world.size
        if where == "split":
            world = self.kept(await world.Split(0, size - rank))
            rank = world.rank
        if where == "intercomm":
            half = self.kept(await world.Split(rank, 0))
            return self.kept(await half.Create_intercomm(0, world, 1 - rank))
        if where == "cart":
            return self.kept(await world.Create_cart([size], [True]))
        if where == "graph":
            edges = [self.partners(each) for each in range(size)]
            index = list(accumulate(map(len, edges)))
            return self.kept(await world.Create_graph(index, [e for each in edges for e in each]))
        if self.layout.pattern.startswith("neighbor"):
            ring = self.partners(rank)
            return self.kept(await world.Create_dist_graph_adjacent(ring, ring))
        return world

    def partners(self, rank: int) -> list[int]:
        """The ranks for which the buffers of `rank` have a block."""
        size, pattern = self.comm.size, self.layout.pattern
        if self.inter or pattern == "pair":
            return [rank ^ 1]
        if pattern.startswith("neighbor"):
            ring = [(rank - 1) % size, (rank + 1) % size]
            return ring if self.layout.where == "cart" else sorted(set(ring))
        return list(range(size))

    def sources(self, root: int) -> list[int]:
        """The ranks whose data this rank receives."""
        rank, pattern = self.rank, self.layout.pattern
        if pattern in ("bcast", "scatter"):
            return [] if rank == root and self.inter else [root]
        if pattern in ("gather", "reduce") and rank != root:
            return []
        if pattern in ("scan", "exscan"):
            return list(range(rank + (pattern == "scan")))
        return self.partners(rank)

    @property
    def scatters(self) -> bool:
        """True if each partner gets a different block."""
        return "scatter" in self.layout.pattern or "alltoall" in self.layout.pattern

    def position(self, source: int, index: int) -> int:
        """Which of the blocks of `source` arrives as block `index` of this rank."""
        if self.layout.where == "cart":
            return 1 - index
        return self.partners(source).index(self.rank)

    def root(self, k: int) -> tuple[int, int]:
        """The root of set `k`, and the argument that names it."""
        root = k % self.comm.size if self.layout.changing_root else 0
        return root, (MPI.ROOT if self.rank == root else 0) if self.inter else root

    def object_set(self, k: int) -> dict[str, Any]:
        pattern, make = self.layout.pattern, OBJECTS[self.layout.data]
        root, root_argument = self.root(k)

        def block(source: int, position: int) -> Any:
            made = make(1000 * source + 10 * k + position)
            return (made, source) if self.layout.op == "MINLOC" else made

        blocks = len(self.partners(self.rank))
        sent = [block(self.rank, each) for each in range(blocks if self.scatters else 1)]
        if k == self.layout.sets - 1:  # The loop keeps only its last result.
            got = [
                block(source, self.position(source, index) if self.scatters else 0)
                for index, source in enumerate(self.sources(root))
            ]
            if got and pattern in REDUCTIONS:
                self.expected = combine(self.layout.op, got)
            elif got:
                self.expected = got[0] if pattern in ("pair", "bcast", "scatter") else got
        if pattern in ("bcast", "scatter") and self.rank != root:
            return {"s": None, "root": root_argument}
        return {"s": sent if self.scatters else sent[0], "root": root_argument}

    def count(self, k: int) -> int:
        """The elements in a block of set `k`: a few less than fit the size, or one more."""
        count = max(1, self.size // self.dtype.itemsize)
        if self.layout.pattern.endswith("shared"):
            return count
        return count - k % 8 if count > 8 else count + k % 2

    def values(self, rank: int, k: int, count: int) -> Buffer:
        """What `rank` sends in set `k`. It must not be changed."""
        first = 1 + 8 * (17 * rank + k)
        if self.size >= HUGE:
            return reused("send")[first - 1 : first - 1 + count]
        return numbers(self.dtype, first + count)[first:]

    def room(self, count: int) -> Buffer:
        if self.size >= HUGE:
            return reused("receive")[:count]
        return np.zeros(count * self.step, self.dtype)

    def filled(self, values: Buffer) -> Buffer:
        if self.size >= HUGE:
            return values
        buffer = self.room(len(values))
        buffer[:: self.step] = values
        return buffer

    def datatype(self, count: int) -> tuple[MPI.Datatype, int]:
        """The datatype for a block of `count` elements, and how many of it make the block."""
        data = self.layout.data
        if data == "records":
            fields = [MPI.DOUBLE, MPI.INT]
            return self.kept(MPI.Datatype.Create_struct([1, 2], [0, 8], fields).Commit()), count
        if data == "derived type":  # Every second element.
            length = 1 if self.layout.vector else count
            vector = self.kept(MPI.DOUBLE.Create_vector(length, 1, 2))
            return self.kept(vector.Create_resized(0, 16 * length).Commit()), count // length
        named = {"int32": MPI.INT, "complex": MPI.C_DOUBLE_COMPLEX, "pairs": MPI.DOUBLE_INT}
        return named.get(data, MPI.DOUBLE), count

    def buffer_set(self, k: int) -> dict[str, Any]:
        layout, rank, count = self.layout, self.rank, self.count(k)
        pattern, partners = layout.pattern, self.partners(self.rank)
        root, root_argument = self.root(k)

        def length(source: int, target: int) -> int:
            deciding = source * (pattern != "reduce_scatter") + target * self.scatters
            return count + deciding % 2 * bool(layout.vector)

        def block(source: int, index: int) -> Buffer:
            before = self.partners(source)[: self.position(source, index)] if self.scatters else []
            start = sum(length(source, target) for target in before)
            return self.values(source, k, start + length(source, rank))[start:]

        blocks = [block(source, index) for index, source in enumerate(self.sources(root))]
        if blocks and pattern in REDUCTIONS:
            blocks = [combine(layout.op, blocks)]
        cs = [length(rank, target) for target in (partners if self.scatters else [rank])]
        cr = [len(each) for each in blocks] or [count]
        ds, dr = ([0, *accumulate(counts[:-1])] for counts in (cs, cr))
        mine = self.values(rank, k, sum(cs))
        s: Any = self.filled(mine)
        r: Any = self.room(max(sum(cr), sum(cs) if layout.in_place and pattern != "scatter" else 0))
        elements = r[:: self.step]
        outputs = [(elements[at:][: len(each)], each) for at, each in zip(dr, blocks, strict=False)]
        if pattern == "bcast" and rank == root:
            r, outputs = s, []
        elif layout.in_place and pattern == "scatter":
            r, outputs = (MPI.IN_PLACE, []) if rank == root else (r, outputs)
        elif layout.in_place and (rank == root or pattern not in ("gather", "reduce")):
            start = dr[rank] if "gather" in pattern else 0
            self.inputs.append((elements[start:][: len(mine)], mine))
            s = MPI.IN_PLACE
        self.outputs += outputs

        t, units = self.datatype(count)
        if layout.vector == "w":
            ds, dr = ([at * t.extent for at in each] for each in (ds, dr))
        forms: dict[str, Any] = {"list": list, "tuple": tuple, "array": np.array}
        listed = {"cs": cs, "cr": cr, "ds": ds, "dr": dr}
        return {
            **{name: forms[layout.counts](each) for name, each in listed.items()},
            "s": s,
            "r": r,
            "t": t,
            "ts": [t] * len(partners),
            "root": root_argument,
            "ns": cs[0] if layout.vector else units,
            "nr": cr[0] if layout.vector else units,
            "parts": math.gcd(count, 4),
        }

    async def open_window(self, comm: MPI.Intracomm) -> None:
        """Each rank accesses the next one, with a part of the window for each set."""
        kind, unit = self.layout.window, self.dtype.itemsize
        self.stride = self.count(0) + 1
        count = self.stride * self.layout.sets
        target, origin = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        self.memory, self.base, self.unit = np.zeros(count, self.dtype), 0, 1
        if kind == "Create":
            win = await MPI.Win.Create(self.memory, unit, comm=comm)
        elif kind == "Create_dynamic":
            win = await MPI.Win.Create_dynamic(comm=comm)
            win.Attach(self.memory)
            self.base = (await comm.allgather(MPI.Get_address(self.memory)))[target]
            self.unit = unit
        else:
            win = await getattr(MPI.Win, kind)(count * unit, unit, comm=comm)
            self.memory = np.frombuffer(win.tomemory(), self.dtype)
        group = self.kept(comm.Get_group())
        targets, origins = self.kept(group.Incl([target])), self.kept(group.Incl([origin]))
        self.scope.update(win=win, peer=target, targets=targets, origins=origins)

    def one_sided_set(self, k: int) -> dict[str, Any]:
        pattern, rank, size = self.layout.pattern, self.rank, self.comm.size
        count = self.count(k) if self.size else 1
        memory, r = self.memory[k * self.stride :][:count], self.room(count)
        arriving = self.values((rank - 1) % size, k, count)
        here, there = (self.values(size + each % size, k, count) for each in (rank, rank + 1))
        if pattern != "put":
            self.inputs.append((memory, here))
        if pattern not in ("put", "accumulate"):
            self.outputs.append((r[:: self.step], there))
        if "accumulate" in pattern:
            self.outputs.append((memory, combine(self.layout.op, [arriving, here])))
        elif pattern != "get":
            self.outputs.append((memory, arriving))
        t, units = self.datatype(count)
        return {
            "s": self.filled(self.values(rank, k, count)),
            "r": r,
            "c": there,
            "t": t,
            "ns": units,
            "nr": units,
            "cs": count,
            "at": self.base + k * self.stride * self.unit,
        }

    async def make_file(self, comm: Any) -> None:
        """Make a file with room for a block from each rank in each set."""
        path, count = None, self.count(0) + 1
        if self.rank == 0:
            descriptor, path = tempfile.mkstemp(dir=self.layout.directory)
            os.ftruncate(descriptor, count * self.dtype.itemsize * self.layout.sets * comm.size)
            os.close(descriptor)
        path = await comm.bcast(path)
        self.memory = np.asarray(np.memmap(path, self.dtype))
        self.scope.update(path=path, length=self.memory.nbytes)

    def file_set(self, k: int) -> dict[str, Any]:
        """The blocks lie in the order in which the loop's kind of file pointer reaches them."""
        pattern, sets, size = self.layout.pattern, self.layout.sets, self.comm.size
        # The order at a shared pointer is not defined, so there all the blocks are equal.
        values = self.values(*(0, 0) if "shared" in pattern else (self.rank, k), self.count(k))
        count, earlier = len(values), sum(map(self.count, range(k)))
        if "shared" in pattern or "ordered" in pattern:
            start = earlier * size + self.rank * count
        else:
            start = earlier + self.rank * sum(map(self.count, range(sets)))
        stored, r = self.memory[start:][:count], self.room(count)
        if "write" in pattern:
            self.outputs.append((stored, values))
        else:
            stored[:] = values
            self.outputs.append((r[:: self.step], values))
        t, units = self.datatype(count)
        at = start * self.dtype.itemsize
        return {"s": self.filled(values), "r": r, "t": t, "ns": units, "nr": units, "at": at}

    async def run(self, rounds: int) -> None:
        self.scope["got"] = await self.scope["run"](rounds)

    def forget(self) -> None:
        self.scope["got"] = None
        for buffer, _ in self.outputs:
            buffer[:] = -1
        for buffer, values in self.inputs:
            buffer[:] = values

    async def take_turn(self, rounds: int) -> float:
        if self.size < HUGE:
            await self.run(max(1, rounds // 4))
        seconds = await self.timed(rounds)
        if rounds > 1 and (self.layout.in_place or self.layout.pattern in ATOMIC):
            await self.timed(1)  # Each pass changed the next one's input, so check a single one.
        await self.check()
        return seconds / (rounds * self.operations_per_round)

    async def timed(self, rounds: int) -> float:
        await self.comm.Barrier()
        self.forget()
        await self.comm.Barrier()
        start = time.perf_counter()
        await self.run(rounds)
        await self.comm.Barrier()  # Ranks that share a core may have run one after another.
        return time.perf_counter() - start

    async def check(self) -> None:
        pairs = [(self.scope["got"], self.expected), *self.outputs, await self.scope["outcome"]()]
        for received, expected in pairs:
            if not same(received, expected):
                raise WrongDataError(f"received {received!r:.200}, but expected {expected!r:.200}")
