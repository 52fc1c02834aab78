"""A library that is fast but wrong gets no figure."""

import asyncio
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import aiompi as MPI
from aiompi.bench.rows import SPEED_ROWS, SpeedRow
from aiompi.bench.workloads.base import (
    CHECKED_AT_ONCE,
    Workload,
    WrongDataError,
    blank,
    check_ramp,
    ramp,
)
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

SIZE = 8 * (2 * CHECKED_AT_ONCE + 3)


def flip_a_bit(array: np.ndarray, byte: int = 0) -> None:
    array.view(np.uint8)[byte] ^= 1


DAMAGE: dict[type[Workload], Callable[[Any], None]] = {
    PingPong: lambda workload: flip_a_bit(workload.recvbuf),
    Column: lambda workload: flip_a_bit(workload.recvbuf[-1]),
    Burst: lambda workload: flip_a_bit(workload.messages[-1]),
    DictPingPong: lambda workload: flip_a_bit(workload.received["array"]),
    Allreduce: lambda workload: flip_a_bit(workload.total),
    Alltoall: lambda workload: flip_a_bit(workload.incoming, -1),
    FloatAllreduce: lambda workload: setattr(workload, "total", 1.0),
    PlannedGather: lambda workload: flip_a_bit(workload.gathered),
    SparsePlannedGather: lambda workload: flip_a_bit(workload.gathered, -1),
    Put: lambda workload: flip_a_bit(workload.memory),
    Get: lambda workload: flip_a_bit(workload.incoming),
    FetchAndOp: lambda workload: flip_a_bit(workload.ticket),
    **dict.fromkeys(
        (BlockWrite, BlockRead, CyclicWrite, CyclicRead),
        lambda workload: flip_a_bit(workload.local[-1]),
    ),
}


@pytest.mark.parametrize("byte", [0, 8 * CHECKED_AT_ONCE, SIZE - 1])
def test_one_wrong_bit_anywhere_fails_the_check(byte: int) -> None:
    array = ramp(SIZE, first=5)
    check_ramp(array, SIZE, first=5)
    flip_a_bit(array, byte)
    with pytest.raises(WrongDataError, match=f"element {byte // 8} is"):
        check_ramp(array, SIZE, first=5)


@pytest.mark.parametrize("array", [blank(64), ramp(56, 1), ramp(64, 2), np.arange(1, 9)])
def test_a_missing_short_or_foreign_payload_fails_the_check(array: np.ndarray) -> None:
    with pytest.raises(WrongDataError):
        check_ramp(array, 64, first=1)


def test_every_workload_in_the_table_is_tested_here() -> None:
    used = {row.workload for row in SPEED_ROWS if isinstance(row, SpeedRow)}
    assert used == {*DAMAGE, Barrier, PlainTasks, CoroutineTasks}


@pytest.mark.ranks(2, timeout=30)
async def test_workloads_notice_corrupted_and_stale_data(comm: MPI.Intracomm) -> None:
    for workload_class, damage in DAMAGE.items():
        for spoil in (damage, workload_class.forget):
            workload = workload_class(comm, 64)
            await workload.open()
            await workload.take_turn(2)
            if comm.rank == 1:
                spoil(workload)
                with pytest.raises(WrongDataError):
                    await workload.check()
            await workload.close()


@pytest.mark.ranks(2, timeout=30)
async def test_a_barrier_that_does_not_wait_is_noticed(comm: MPI.Intracomm) -> None:
    class Hasty(Barrier):
        async def run(self, rounds: int) -> None:
            await asyncio.sleep(0)

    await Barrier(comm, 0).take_turn(2)
    if comm.rank == 0:
        await comm.send("about to check", 1)
        with pytest.raises(WrongDataError, match="left a barrier"):
            await Hasty(comm, 0).check()
    else:
        await comm.recv(source=0)
        await asyncio.sleep(0.2)
        await Hasty(comm, 0).check()


@pytest.mark.ranks(2, timeout=30)
async def test_a_pool_that_mixes_up_its_results_is_noticed(comm: MPI.Intracomm) -> None:
    for workload in (PlainTasks(comm, 0), CoroutineTasks(comm, 0)):
        await workload.take_turn(1)
        if comm.rank == 0:
            workload.results.reverse()
            with pytest.raises(WrongDataError):
                await workload.check()
