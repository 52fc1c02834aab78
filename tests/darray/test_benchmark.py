"""The benchmark's rows for distributed arrays run, and compare two forms of one gather."""

import numpy as np
import pytest

from aiompi.bench.probes import arrays
from aiompi.bench.workloads.high_level import HandWrittenGather, PlannedGather


@pytest.mark.ranks(3, timeout=30)
async def test_the_hand_written_gather_is_right_and_each_probe_gives_a_reading(comm):
    workload = PlannedGather(comm, 800)
    workload.method = HandWrittenGather()
    await workload.method.prepare(comm, workload.local, workload.indices)
    await workload.take_turn(1)
    for reading in [
        await arrays.more_indices(comm, count=10, turns=1),
        await arrays.extra_to_index(comm, size=1 << 16, count=10),
        await arrays.lag_in_gather(comm, count=10, seconds=0.01),
    ]:
        assert np.isfinite(reading.value)
