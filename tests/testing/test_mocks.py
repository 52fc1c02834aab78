"""``unittest.mock`` sees which methods must be awaited, whether or not they are compiled."""

import asyncio
import inspect
import pickle
import typing
from collections.abc import Coroutine
from unittest import mock

import pytest

import aiompi as MPI
from aiompi.darray import DistArray, Plan

CLASSES = [MPI.Intracomm, MPI.Intercomm, MPI.Cartcomm, MPI.Win, MPI.Request, MPI.Prequest]
CLASSES += [MPI.Message, MPI.Pool, DistArray, Plan]


def must_be_awaited(method):
    result = typing.get_type_hints(method, localns=vars(MPI)).get("return")
    result = typing.get_origin(result) or result
    is_coroutine = isinstance(result, type) and issubclass(result, Coroutine)
    return is_coroutine or inspect.iscoroutinefunction(method)


@pytest.mark.parametrize("kind", CLASSES)
def test_just_the_methods_that_must_be_awaited_are_async_in_a_mock(kind):
    methods = {
        name: must_be_awaited(method)
        for name, method in inspect.getmembers(kind, inspect.isroutine)
        if not name.startswith("_")
    }
    assert any(methods.values())
    fake = mock.Mock(spec=kind)
    assert {name: isinstance(getattr(fake, name), mock.AsyncMock) for name in methods} == methods


@pytest.mark.parametrize(
    "make",
    [
        lambda: mock.create_autospec(MPI.Intracomm),
        lambda: mock.create_autospec(MPI.Intracomm, instance=True),
        lambda: mock.create_autospec(MPI.COMM_SELF),
    ],
    ids=["class", "instance", "object"],
)
@pytest.mark.ranks(1, simulate=True)
async def test_an_autospec_is_awaited_and_checks_its_arguments(comm, make):
    fake = make()
    for name, args in [("send", (1, 0)), ("bcast", (1,)), ("gather", (1,)), ("Dup", ())]:
        method = getattr(fake, name)
        method.return_value = name
        assert await method(*args, tag=3) == name
        method.assert_awaited_once_with(*args, tag=3)
        with pytest.raises(TypeError, match="colour"):
            await method(*args, colour=3)
    assert not inspect.isawaitable(fake.Get_rank())


async def test_an_autospec_of_a_request_is_waited_for():
    request = mock.create_autospec(MPI.Request, instance=True)
    request.wait.return_value = 7
    assert await request.wait() == 7


@pytest.mark.ranks(1, simulate=True)
async def test_methods_can_be_patched_and_called_through_their_class(comm):
    with mock.patch.object(MPI.Intracomm, "allreduce", return_value=7):
        assert await comm.allreduce(1) == 7
    assert await MPI.Intracomm.allreduce(comm, 1) == 1
    await MPI.Intracomm.send(comm, "sent", dest=0)
    receive = comm.recv
    assert await asyncio.create_task(receive(source=0)) == "sent"
    assert pickle.loads(pickle.dumps(MPI.Intracomm.send)) is MPI.Intracomm.send
