"""What a passing test can count on, seen from inside the ranks."""

import asyncio
import contextvars
import logging
import os

import pytest
import pytest_asyncio

import aiompi

pytestmark = pytest.mark.ranks(2, timeout=30)

colour = contextvars.ContextVar("colour")


async def swap(comm, value):
    return await comm.sendrecv(value, 1 - comm.rank, source=1 - comm.rank)


async def test_each_rank_is_a_process_of_its_own(comm):
    assert await swap(comm, os.getpid()) != os.getpid()
    assert (aiompi.COMM_WORLD.rank, aiompi.COMM_WORLD.size) == (comm.rank, 2)


def test_a_plain_function_runs_on_the_ranks_too(comm):
    assert comm.size == 2


@pytest.mark.parametrize("attempt", [1, 2])
async def test_no_message_or_task_is_left_from_an_earlier_test(comm, attempt):
    await comm.barrier()
    assert not comm.iprobe()
    assert "stray" not in {task.get_name() for task in asyncio.all_tasks()}
    await comm.barrier()
    await comm.send("never received", 1 - comm.rank)
    asyncio.create_task(asyncio.Event().wait(), name="stray")  # noqa: RUF006
    await comm.barrier()


@pytest.mark.ranks(2, transport=["shm", "tcp"])
async def test_a_world_that_a_test_joined_itself_does_not_reach_the_next(comm):
    assert comm.transport(1 - comm.rank) == os.environ["AIOMPI_TRANSPORTS"]
    await aiompi.leave()
    await aiompi.join()


async def test_tmp_path_is_private_and_shared_tmp_path_is_common(comm, tmp_path, shared_tmp_path):
    assert await swap(comm, str(tmp_path)) != str(tmp_path)
    (shared_tmp_path / str(comm.rank)).touch()
    await comm.barrier()
    assert sorted(path.name for path in shared_tmp_path.iterdir()) == ["0", "1"]


@pytest.fixture
async def fixture_task(comm):
    await comm.barrier()
    yield asyncio.current_task()
    await comm.barrier()


@pytest_asyncio.fixture
async def peer(comm):
    return await swap(comm, comm.rank)


@pytest.fixture
def red():
    token = colour.set("red")
    yield asyncio.get_event_loop()
    colour.reset(token)


async def test_fixtures_share_the_tests_loop_task_and_context(comm, fixture_task, peer, red):
    assert fixture_task is asyncio.current_task()
    assert peer == 1 - comm.rank
    assert red is asyncio.get_running_loop()
    assert colour.get() == "red"


async def test_the_builtin_fixtures_work(caplog, capsys, monkeypatch):
    monkeypatch.setenv("COLOUR", "red")
    logging.getLogger("demo").warning("logged")
    print(os.environ["COLOUR"])
    assert caplog.messages == ["logged"]
    assert capsys.readouterr().out == "red\n"


@pytest.mark.ranks(2, transport=["shm", "tcp"], env={"AIOMPI_EAGER_LIMIT": "128"})
async def test_transport_and_settings_reach_the_ranks(comm, request):
    assert request.node.name.endswith(f"[{comm.transport(1 - comm.rank)}]")
    assert os.environ["AIOMPI_EAGER_LIMIT"] == "128"


async def test_settings_do_not_outlast_their_test():
    assert os.environ.get("AIOMPI_EAGER_LIMIT") != "128"


@pytest.mark.ranks(1)
class TestInAClass:
    @pytest.fixture(scope="class")
    @classmethod
    async def service(cls):
        task = asyncio.create_task(asyncio.Event().wait())
        yield task
        task.cancel()

    @pytest.fixture(autouse=True)
    async def remember_size(self, comm):
        self.size = comm.size

    @pytest.mark.parametrize("attempt", [1, 2])
    async def test_a_wider_async_fixture_lives_on_each_tests_loop(self, service, attempt):
        assert service.get_loop() is asyncio.get_running_loop()
        assert not service.done()

    @pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.ranks(2))])
    async def test_the_closest_marker_applies(self, size):
        assert self.size == size
