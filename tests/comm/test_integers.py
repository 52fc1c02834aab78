"""Whole numbers serve as integers also where mpi4py has no such call, or takes only an int."""

import math
from decimal import Decimal

import numpy as np
import pytest

import aiompi as MPI
from aiompi.darray import Cyclic, DistArray

pytestmark = pytest.mark.ranks(2, simulate=True)


@pytest.mark.parametrize("one", [1.0, np.True_, np.float32(1), np.array(1.0), Decimal(1)], ids=repr)
async def test_a_whole_number_is_its_int(comm, one):
    assert await comm.allreduce(1, tag=one if comm.rank else 1) == 2
    assert comm.group.Incl([one]).Translate_ranks([0], comm.group) == [1]
    assert MPI.INT.Create_indexed([one], [one]).size == 4
    assert MPI.Get_error_string(one) == MPI.Get_error_string(1)
    gathered = np.zeros(2)
    await comm.Allgatherv([np.ones(1), one, MPI.DOUBLE], [gathered, [one, one]])
    assert list(gathered) == [1, 1]
    array = await DistArray.distribute(
        comm, np.arange(4), [Cyclic(one if comm.rank else 1)], root=one
    )
    assert list(array.local) == [comm.rank, comm.rank + 2]
    flag = bytearray(np.intc(0x10003 + 3 * comm.rank).tobytes())
    await (await comm.Iagree(flag))
    assert np.frombuffer(flag, np.intc) == 0x10002
    async with MPI.Pool(comm, concurrency=one, retries=one) as pool:
        assert pool is None or pool.size == 1


@pytest.mark.parametrize(
    "value",
    [0.5, math.nan, math.inf, "1", b"1", 1j, np.complex64(1), np.str_("1"), np.ones(1), None],
    ids=repr,
)
async def test_nothing_is_rounded_or_parsed(comm, value):
    with pytest.raises(TypeError, match="int"):
        await comm.send(None, value)
    with pytest.raises(TypeError, match="int"):
        await comm.Split(value)
    with pytest.raises(TypeError, match="int"):
        MPI.INT.Create_indexed([1], [value])
