"""`MPI.pickle`, and the serializer that it chooses."""

import json
import pickle

import cloudpickle
import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate


@pytest.fixture(autouse=True)
def default_afterwards():
    yield
    MPI.pickle.__init__()


def choose_json():
    MPI.pickle.__init__(lambda value: json.dumps(value).encode(), json.loads)


async def test_lower_case_calls_use_the_chosen_serializer_and_constructors_do_not():
    async def main(comm):
        comm = await (await comm.Split(0, comm.rank)).Dup()
        graph = await comm.Create_dist_graph([comm.rank], [1], [1 - comm.rank])
        pair = (1, "x" * 70_000 * comm.rank)
        return [
            await comm.sendrecv(pair, comm.rank),
            await comm.bcast(pair),
            (await comm.allgather(pair))[1],
            (await comm.alltoall([pair] * 2))[0],
            await comm.scatter([pair] * 2),
            (await graph.neighbor_allgather(pair))[0],
        ]

    def types_of(results):
        return {type(each) for result in results for each in result}

    choose_json()
    assert types_of(await simulate(main, ranks=2)) == {list}
    MPI.pickle.__init__()
    assert types_of(await simulate(main, ranks=2)) == {tuple}


async def test_a_constructor_never_calls_the_chosen_serializer():
    async def main(comm):
        return (await comm.Split(comm.rank % 2, -comm.rank)).size

    MPI.pickle.__init__(lambda value: 1 / 0)
    assert await simulate(main, ranks=3) == [2, 1, 2]


async def test_cloudpickle_sends_a_lambda():
    async def main(comm):
        return (await comm.bcast(lambda x: x + comm_size))(comm.rank)

    comm_size = 2
    MPI.pickle.__init__(cloudpickle.dumps, cloudpickle.loads)
    assert await simulate(main, ranks=comm_size) == [2, 3]


async def test_a_pool_works_whatever_is_chosen():
    async def main(comm):
        async with MPI.Pool(comm) as pool:
            return pool and await pool.submit(len, np.zeros(10_000))

    choose_json()
    assert await simulate(main, ranks=2) == [10_000, None]


async def test_a_serializer_that_fails_is_reported_and_a_rank_without_pickle_refuses_it():
    async def main(comm):
        MPI.pickle.__init__(json.dumps, json.loads)
        with pytest.raises(TypeError, match="returned str, not bytes"):
            await comm.send(1, 0)
        choose_json()
        sending = await comm.isend(1, 0)
        async with MPI.world(allow_pickle=False):
            with pytest.raises(MPI.MPIError, match="allow_pickle"):
                await comm.recv()
            assert await comm.sendrecv((1,), 0) == (1,)
        await sending

    await simulate(main, ranks=1)


def test_the_protocol_is_passed_on_as_by_mpi4py():
    def dumps(value, *arguments):
        return arguments

    assert (MPI.pickle.PROTOCOL, MPI.pickle.THRESHOLD) == (pickle.HIGHEST_PROTOCOL, 262_144)
    assert MPI.Pickle(protocol=2).dumps(1) == pickle.dumps(1, 2)
    assert (MPI.Pickle(dumps).PROTOCOL, MPI.Pickle(dumps).dumps(1)) == (None, ())
    assert MPI.Pickle(dumps, None, 3).dumps(1) == (3,)
    own = MPI.Pickle(protocol=2, threshold=1)
    own.PROTOCOL = own.THRESHOLD = None
    assert (own.PROTOCOL, own.THRESHOLD) == (pickle.HIGHEST_PROTOCOL, 262_144)
    for arguments in (1,), (None, 1), (None, None, "5"), (None, None, None, 1.5):
        with pytest.raises(TypeError):
            MPI.Pickle(*arguments)


@pytest.mark.parametrize(("threshold", "count"), [(16, 1), (17, 0)])
def test_buffers_from_the_threshold_on_are_out_of_band(threshold, count):
    own, array = MPI.Pickle(protocol=2, threshold=threshold), np.arange(2.0)
    data, buffers = own.dumps_oob(array)
    got = own.loads_oob(data, buffers)
    assert (len(buffers), got.tolist()) == (count, [0, 1])
    assert np.shares_memory(got, array) == bool(count)
