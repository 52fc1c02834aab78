"""``@pytest.mark.ranks(n, simulate=True)``, from inside its tests and as pytest reports them."""

import asyncio
import os
import subprocess
import sys
from unittest import mock

import pytest
import pytest_asyncio

import aiompi

simulated = pytest.mark.ranks(3, simulate=True)
PROCESS = os.getpid()
SETTING = "original"


@pytest.mark.ranks([1, 20], simulate=True, seed=[1, 2])
async def test_every_size_and_seed_is_a_case_in_this_process(comm, request):
    assert await comm.allreduce(1) == comm.size
    assert f"[{comm.size}ranks-seed" in request.node.name
    assert os.getpid() == PROCESS


@simulated
def test_a_plain_function_runs_on_every_rank(comm):
    assert (aiompi.COMM_WORLD.rank, comm.size) == (comm.rank, 3)


@pytest.mark.ranks(2, simulate=True, hosts=[4, 4], latency=2, env={"AIOMPI_EAGER_LIMIT": 0})
async def test_the_keywords_reach_the_simulation(comm):
    await comm.sendrecv("offered, pulled and sent", 1 - comm.rank)
    assert (aiompi.Wtime(), aiompi.Get_processor_name()) == (6, "simulated-4")


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("simulated", marks=pytest.mark.ranks(1, simulate=True, strict=True)),
        pytest.param("real", marks=pytest.mark.ranks(1, strict=True)),
    ],
)
async def test_a_strict_send_waits_for_its_receive(comm, kind):
    request = await comm.isend(kind, 0)
    await comm.probe()
    assert not request.Test()
    assert await comm.recv() == kind
    await request


@simulated
async def test_tmp_path_is_private_and_shared_tmp_path_is_common(comm, tmp_path, shared_tmp_path):
    (tmp_path / str(comm.rank)).touch()
    (shared_tmp_path / str(comm.rank)).touch()
    await comm.barrier()
    assert [path.name for path in tmp_path.iterdir()] == [str(comm.rank)]
    assert sorted(path.name for path in shared_tmp_path.iterdir()) == ["0", "1", "2"]


@pytest.fixture(scope="module")
def common():
    return []


@pytest.fixture(params=["a", "b"])
def own(request):
    return [request.param]


@pytest_asyncio.fixture
async def total(comm, own):
    own.append(comm.rank)
    yield await comm.allreduce(comm.rank)
    assert await comm.allreduce(1) == comm.size


@simulated
@pytest.mark.parametrize("word", ["x"])
async def test_function_fixtures_are_a_ranks_own_and_wider_ones_are_shared(
    comm, own, total, common, word
):
    assert (own[1:], total, word) == ([comm.rank], 3, "x")
    common.append(own[0])
    await comm.barrier()
    assert common.count(own[0]) == 3


class TestOverriding:
    @pytest.fixture
    def own(self, own):
        return [*own, type(self).__name__]

    @simulated
    async def test_a_fixture_may_build_on_the_one_that_it_overrides(self, own):
        assert own[1:] == ["TestOverriding"]


@pytest.fixture
def restored():
    with mock.patch.dict(globals(), SETTING="patched"):
        yield


@pytest.fixture(scope="module")
def never_leaked():
    yield
    assert SETTING == "original"


@simulated
async def test_each_ranks_patch_of_a_global_lasts_until_all_are_done(comm, never_leaked, restored):
    await asyncio.sleep(comm.rank)
    assert SETTING == "patched"


FAILING = """
import asyncio, pytest

@pytest.fixture
async def tidy(comm):
    yield
    await asyncio.sleep(1)
    print("tidied", comm.rank)
    await comm.barrier()

@pytest.mark.ranks(3, simulate=True, seed=[4])
async def test_assertion(comm, tidy):
    await asyncio.sleep(comm.rank)
    assert comm.rank + 1 != 3

@pytest.mark.ranks(2, simulate=True, strict=True)
async def test_buffering(comm):
    await comm.send(1, 1 - comm.rank)

@pytest.mark.ranks(2, simulate=True)
async def test_skip(comm):
    pytest.skip("not today")

@pytest.mark.ranks(2, simulate=True, transport="tcp")
async def test_transport(comm): ...

@pytest.mark.ranks(2, seed=1)
async def test_seed_without_simulate(comm): ...
"""


def test_a_failure_shows_its_rank_its_seed_and_how_to_repeat_it(tmp_path):
    (tmp_path / "test_it.py").write_text(FAILING)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:asyncio"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=60
    ).stdout
    for expected in (
        "assert (2 + 1) != 3",
        "on rank 2 of a simulation with ranks=3, seed=4",
        "to repeat it with seed=4: pytest 'test_it.py::test_assertion[seed4]'",
        "tidied 2",
        "a cycle of 2 ranks",
        "transport= has no meaning with simulate=True",
        "seed= needs simulate=True",
        "2 failed, 1 skipped, 2 errors",
    ):
        assert expected in output
    assert "aiompi/testing" not in output
