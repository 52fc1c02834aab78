"""Everything that is measured, with its target. A new row is a line here."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from aiompi.bench.probes import (
    Reading,
    arrays,
    binding,
    dask,
    faults,
    gpu,
    memory,
    overlap,
    rails,
    services,
    timing,
    tls,
)
from aiompi.bench.runners import Setup
from aiompi.bench.workloads.base import Workload
from aiompi.bench.workloads.collectives import Allreduce, Alltoall, Barrier, FloatAllreduce
from aiompi.bench.workloads.files import BlockRead, BlockWrite, CyclicRead, CyclicWrite
from aiompi.bench.workloads.high_level import (
    CoroutineTasks,
    PlainTasks,
    PlannedGather,
    SparsePlannedGather,
)
from aiompi.bench.workloads.one_sided import FetchAndOp, Get, Put
from aiompi.bench.workloads.point_to_point import Burst, Column, DictPingPong, PingPong

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

SHM = Setup("shm")
TCP = Setup("tcp")
OFI = Setup("ofi")
OVERSUBSCRIBED = Setup("shm", ranks=8, cores=2)


@dataclass(frozen=True)
class Row:
    """A line of a table."""

    setup: Setup
    name: str

    @property
    def label(self) -> str:
        """What ``--rows`` looks in."""
        return f"{self.setup.transport} {self.name}"


@dataclass(frozen=True)
class SpeedRow(Row):
    """A workload, whose time should be at most `target` times that of the faster peer."""

    workload: type[Workload]
    size: int
    target: float
    pkl5: bool = False
    """Whether the peers use ``mpi4py.util.pkl5``."""


@dataclass(frozen=True)
class LaunchRow(Row):
    """A whole job, whose time should be at most `target` times that of the faster peer."""

    target: float
    max_turns: int = 9
    """Its turns are long."""


@dataclass(frozen=True)
class SizeRow(Row):
    """A ping-pong of `size` bytes by each of the `variants`. It has no target."""

    size: int
    max_turns: int = 5
    """There are many variants, and some are slow."""


def size_name(size: int) -> str:
    """Such as ``64 KiB``."""
    unit, name = next(each for each in [(MIB, "MiB"), (KIB, "KiB"), (1, "B")] if size >= each[0])
    return f"{size // unit} {name}"


@dataclass(frozen=True)
class Limit:
    """A probe's target: under `bound`, or else at least `bound`."""

    bound: float
    unit: str
    at_least: bool = False

    def is_met_by(self, value: float) -> bool:
        return value >= self.bound if self.at_least else value < self.bound


@dataclass(frozen=True)
class ProbeRow(Row):
    """A figure of aiompi alone. A probe that has a parameter ``turns`` is given ``--turns``."""

    probe: Callable[..., Awaitable[Reading | None]]
    arguments: Mapping[str, object]
    limit: Limit
    needs_memory: int = 0
    """The row is skipped on a machine with fewer bytes available."""
    extra_time: float = 0
    """Seconds that it may take beyond ``--timeout``."""
    why_unusable: Callable[[], str] = str
    """The row is skipped if this gives a reason."""


SPEED_ROWS: list[SpeedRow | LaunchRow] = [
    SpeedRow(SHM, "ping-pong 8 B", PingPong, 8, target=1.0),
    SpeedRow(SHM, "ping-pong 4 KiB", PingPong, 4 * KIB, target=1.0),
    SpeedRow(SHM, "ping-pong 64 KiB", PingPong, 64 * KIB, target=1.0),
    SpeedRow(SHM, "ping-pong 1 MiB", PingPong, MIB, target=0.8),
    SpeedRow(SHM, "ping-pong 64 MiB", PingPong, 64 * MIB, target=0.8),
    SpeedRow(SHM, "burst of 64 x 8 B, per message", Burst, 8, target=1.0),
    SpeedRow(SHM, "small dict", DictPingPong, 0, target=1.0),
    SpeedRow(SHM, "dict with a 1 KiB array", DictPingPong, KIB, target=0.5),
    SpeedRow(SHM, "dict with a 16 MiB array (pkl5)", DictPingPong, 16 * MIB, target=1.0, pkl5=True),
    SpeedRow(SHM, "column of a 1024 x 1024 matrix", Column, 8 * KIB, target=1.0),
    SpeedRow(SHM, "Barrier", Barrier, 0, target=1.0),
    SpeedRow(SHM, "Allreduce 8 B", Allreduce, 8, target=1.0),
    SpeedRow(SHM, "Allreduce 1 MiB", Allreduce, MIB, target=0.7),
    SpeedRow(SHM, "Allreduce 64 MiB", Allreduce, 64 * MIB, target=0.5),
    SpeedRow(SHM, "allreduce of a float", FloatAllreduce, 0, target=0.7),
    SpeedRow(SHM, "Alltoall 64 KiB a peer", Alltoall, 64 * KIB, target=1.0),
    SpeedRow(SHM, "Fetch_and_op and Flush", FetchAndOp, 8, target=1.0),
    SpeedRow(SHM, "Put and Flush 8 B", Put, 8, target=1.0),
    SpeedRow(SHM, "Get and Flush 8 B", Get, 8, target=1.0),
    SpeedRow(SHM, "Put and Flush 1 MiB", Put, MIB, target=1.0),
    SpeedRow(SHM, "Get and Flush 1 MiB", Get, MIB, target=1.0),
    SpeedRow(SHM, "darray gather, 10^6 indices of 10^6", PlannedGather, 8 * 10**6, target=1.0),
    SpeedRow(SHM, "darray gather, 10^6 of 10^7", SparsePlannedGather, 8 * 10**6, target=1.0),
    SpeedRow(SHM, "Pool.map, per plain function call", PlainTasks, 0, target=0.5),
    SpeedRow(SHM, "Pool.map, per coroutine", CoroutineTasks, 0, target=0.5),
    SpeedRow(SHM, "Write_all 256 MiB, 2-D blocks", BlockWrite, 256 * MIB, target=1.0),
    SpeedRow(SHM, "Read_all 256 MiB, 2-D blocks", BlockRead, 256 * MIB, target=1.0),
    # Open MPI takes half a second for each MiB of this.
    SpeedRow(SHM, "Write_all 512 KiB, cyclic doubles", CyclicWrite, 512 * KIB, target=1.0),
    SpeedRow(SHM, "Read_all 16 MiB, cyclic doubles", CyclicRead, 16 * MIB, target=1.0),
    SpeedRow(OVERSUBSCRIBED, "8 ranks on 2 cores, Allreduce 8 B", Allreduce, 8, target=1.0),
    SpeedRow(OVERSUBSCRIBED, "8 ranks on 2 cores, Allreduce 1 MiB", Allreduce, MIB, target=1.0),
    SpeedRow(TCP, "ping-pong 8 B", PingPong, 8, target=1.0),
    SpeedRow(TCP, "ping-pong 64 KiB", PingPong, 64 * KIB, target=1.0),
    SpeedRow(TCP, "ping-pong 64 MiB", PingPong, 64 * MIB, target=1.0),
    SpeedRow(TCP, "burst of 64 x 8 B, per message", Burst, 8, target=1.0),
    SpeedRow(TCP, "small dict", DictPingPong, 0, target=1.0),
    SpeedRow(TCP, "Allreduce 8 B", Allreduce, 8, target=1.0),
    SpeedRow(TCP, "Allreduce 64 MiB", Allreduce, 64 * MIB, target=1.0),
    SpeedRow(OFI, "ping-pong 8 B", PingPong, 8, target=1.5),
    SpeedRow(OFI, "ping-pong 1 MiB", PingPong, MIB, target=1.2),
    SpeedRow(OFI, "ping-pong 64 MiB", PingPong, 64 * MIB, target=1.1),
    LaunchRow(SHM, "launch, barrier and exit", target=1.0),
]


def probe_rows(setup: Setup) -> list[ProbeRow]:
    """The table "At the same time" for one transport."""
    return [
        ProbeRow(
            setup,
            "CPU of a waiting rank",
            timing.waiting_cpu,
            {"seconds": 1.5},
            Limit(1, "%"),
        ),
        *(
            ProbeRow(
                setup,
                f"16 MiB {call} during {work}",
                overlap.time_to_complete,
                {"call": call, "size": 16 * MIB, "work": work, "seconds": 0.4},
                Limit(300, "ms"),
            )
            for call in ("Isend", "Iallreduce")
            for work in overlap.WORK
        ),
        *(
            ProbeRow(
                setup,
                f"Get from a target during {work}",
                overlap.get_from_busy_target,
                {"work": work, "seconds": 0.3},
                Limit(10, "ms"),
            )
            for work in overlap.WORK
        ),
        ProbeRow(
            setup,
            "p99 timer lag, tight message loop",
            timing.lag_in_ping_pong,
            {"size": 8, "rounds": 5000, "seconds": 2},
            Limit(5, "ms"),
        ),
        ProbeRow(
            setup,
            "p99 timer lag, 256 MiB sends",
            timing.lag_in_ping_pong,
            {"size": 256 * MIB, "rounds": 1, "seconds": 2},
            Limit(5, "ms"),
            needs_memory=5 * GIB // 4,
        ),
        ProbeRow(
            setup,
            "p99 timer lag, 256 MiB allreduces",
            timing.lag_in_allreduce,
            {"size": 256 * MIB, "rounds": 1, "seconds": 2},
            Limit(5, "ms"),
            needs_memory=5 * GIB // 4,
        ),
        ProbeRow(
            setup,
            "message rate, 256 tasks against one",
            timing.many_tasks,
            {"tasks": 256, "calls": 16 * 256},
            Limit(0.5, "x", at_least=True),
        ),
        ProbeRow(
            setup,
            "time for 10x the posted receives",
            timing.long_queue,
            {"posted": True, "length": 1000},
            Limit(15, "x"),
        ),
        ProbeRow(
            setup,
            "time for 10x the unexpected messages",
            timing.long_queue,
            {"posted": False, "length": 1000},
            Limit(15, "x"),
        ),
        ProbeRow(
            setup,
            "extra memory to move 2 GiB",
            memory.extra_to_move,
            {"size": 2 * GIB},
            Limit(64, "MiB"),
            needs_memory=9 * GIB // 2,
        ),
        ProbeRow(
            setup,
            "extra memory to move 2 GiB, strided",
            memory.extra_to_move_strided,
            {"size": 2 * GIB},
            Limit(64, "MiB"),
            needs_memory=13 * GIB // 2,
        ),
        ProbeRow(
            setup,
            "extra memory to allreduce 64 MiB",
            memory.extra_to_allreduce,
            {"size": 64 * MIB},
            Limit(64, "MiB"),
        ),
        *(
            ProbeRow(
                Setup(setup.transport, ranks=5),
                f"memory past the budget, flood of {name}",
                faults.flood,
                {"size": size, "budgets": 10, "seconds": 2},
                Limit(32, "MiB"),
            )
            for name, size in [("8 B", 8), ("32 KiB", 32 * KIB)]
        ),
        ProbeRow(
            setup,
            "time to name a killed rank",
            faults.time_to_detect_failure,
            {},
            Limit(1000, "ms"),
        ),
        ProbeRow(setup, "memory of an idle rank", memory.idle, {}, Limit(15, "MiB")),
        ProbeRow(
            Setup(setup.transport, ranks=8),
            "memory per connected peer",
            memory.per_peer,
            {},
            Limit(1, "MiB"),
        ),
    ]


ROWS: list[SpeedRow | LaunchRow | SizeRow | ProbeRow] = [
    *SPEED_ROWS,
    *(
        SizeRow(SHM, f"by size, {size_name(size)}", size)
        for size in [8, 256, 4 * KIB, 64 * KIB, MIB, 16 * MIB]
    ),
    *probe_rows(SHM),
    ProbeRow(
        Setup("shm", ranks=64),
        "memory that Alltoall adds to its host",
        memory.extra_to_alltoall,
        {"size": 32 * KIB, "rounds": 10},  # enough to go round the largest default ring
        Limit(286, "MiB"),
        needs_memory=4 * GIB,
        extra_time=240,
    ),
    ProbeRow(SHM, "pytest, 100 two-rank tests", timing.small_tests, {"tests": 100}, Limit(10, "s")),
    *(
        ProbeRow(
            Setup("shm", ranks=1),
            f"Pack against numpy, {view}",
            timing.against_numpy,
            {"view": view, "side": 1024},
            Limit(1, "x"),
        )
        for view in timing.VIEWS
    ),
    ProbeRow(
        SHM,
        "darray time for 10x the indices",
        arrays.more_indices,
        {"count": 10**5},
        Limit(15, "x"),
    ),
    ProbeRow(
        SHM,
        "darray extra memory, 10^5 indices into 1 GiB",
        arrays.extra_to_index,
        {"size": GIB, "count": 10**5},
        Limit(32, "MiB"),
        needs_memory=3 * GIB // 2,
    ),
    ProbeRow(
        SHM,
        "darray p99 timer lag, gathers of 10^7",
        arrays.lag_in_gather,
        {"count": 10**7, "seconds": 2},
        Limit(5, "ms"),
        needs_memory=2 * GIB,
    ),
    *(
        ProbeRow(
            SHM,
            f"p99 timer lag, {name}",
            timing.lag_in_file_access,
            {"workload": workload.__name__, "size": 256 * MIB, "seconds": 1},
            Limit(5, "ms"),
            needs_memory=GIB,
        )
        for name, workload in [
            ("Write_all of 2-D blocks", BlockWrite),
            ("Read_all of 2-D blocks", BlockRead),
            ("Write_all of cyclic doubles", CyclicWrite),
            ("Read_all of cyclic doubles", CyclicRead),
        ]
    ),
    *(
        ProbeRow(
            SHM,
            f"Pool.submit against grpc.aio, {name}",
            services.against_grpc,
            {"size": size, "plain": plain, "calls": calls},
            Limit(target, "x"),
        )
        for name, size, plain, calls, target in [
            ("coroutine", 0, False, 50, 0.25),
            ("plain function", 0, True, 50, 0.25),
            ("16 MiB array", 16 * MIB, True, 4, 0.1),
        ]
    ),
    ProbeRow(
        SHM,
        "Pool memory growth in 100,000 requests",
        services.growth,
        {"calls": 100_000, "callers": 200},
        Limit(2, "MiB"),
    ),
    ProbeRow(
        Setup("shm", ranks=1),
        "Dask against tcp://, 64 MiB between workers",
        dask.transfer,
        {"size": 64 * MIB},
        Limit(0.5, "x"),
        needs_memory=GIB,
    ),
    ProbeRow(
        Setup("shm", ranks=1),
        "Dask against tcp://, 10,000 tiny tasks",
        dask.tiny_tasks,
        {"count": 10_000, "repeats": 2},
        Limit(1, "x"),
        needs_memory=GIB,
        extra_time=180,
    ),
    *(
        ProbeRow(
            Setup("shm", ranks=1),
            f"default against --bind-to core, {case}",
            binding.against_bound,
            {"case": case},
            Limit(1.1 if case.startswith("Allreduce") else 0.8, "x"),
        )
        for case in binding.CASES
    ),
    ProbeRow(
        SHM,
        "GPU to GPU against the driver's copies, 256 MiB",
        gpu.against_driver,
        {"size": 256 * MIB},
        Limit(0.8, "x", at_least=True),
        needs_memory=GIB,
        why_unusable=gpu.why_unusable,
    ),
    *probe_rows(TCP),
    *(
        ProbeRow(
            Setup("tcp", ranks=1),
            f"TLS against plain, {size_name(size)}{', busy thread' * busy}",
            tls.against_plain,
            {"size": size, "busy": busy},
            Limit(0.5, "x", at_least=True),
        )
        for size, busy in [(8, False), (64 * MIB, False), (256 * KIB, True)]
    ),
    *(
        ProbeRow(
            Setup(transport, ranks=1),
            "two links against one, 8 MiB",
            rails.against_one_link,
            {"transport": transport, "size": 8 * MIB},
            Limit(1.7, "x", at_least=True),
        )
        for transport in ("tcp", "ofi")
    ),
    *(
        row
        for row in probe_rows(OFI)
        if row.probe in (timing.waiting_cpu, timing.lag_in_ping_pong, timing.lag_in_allreduce)
    ),
]
