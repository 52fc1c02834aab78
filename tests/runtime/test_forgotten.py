"""A forgotten ``await`` on one of aiompi's coroutines is never silent."""

import asyncio
import inspect
import pickle
import sys
import warnings

import numpy as np
import pytest

import aiompi as MPI
from aiompi.darray import DistArray
from aiompi.testing import simulate

LIMIT = 20
CALLS = {
    "send": lambda comm: comm.send(1, 0),
    "Irecv": lambda comm: comm.Irecv(bytearray(1)),
    "sendrecv": lambda comm: comm.sendrecv(1, 0),
    "barrier": lambda comm: comm.barrier(),
    "Allreduce": lambda comm: comm.Allreduce(b"", bytearray()),
    "Waitall": lambda comm: MPI.Request.Waitall([]),
    "Start": lambda comm: comm.Send_init(b"", 0).Start(),
    "Detach_buffer": lambda comm: MPI.Detach_buffer(),
    "leave": lambda comm: MPI.leave(),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_ends_a_main_that_waits_and_names_the_call_and_its_line(name):
    async def main(comm):
        CALLS[name](comm)
        await asyncio.wait_for(comm.recv(), LIMIT)

    with pytest.raises(MPI.MPIError, match=rf"^{name}\(\.\.\.\) was never awaited") as raised:
        MPI.run(main)
    assert f"test_forgotten.py:{main.__code__.co_firstlineno + 1};" in str(raised.value)
    assert raised.value.__cause__ is None


def test_it_fails_a_main_that_returns_at_once_and_later_ones_are_logged(caplog):
    async def main(comm):
        comm.send(1, 0)
        comm.recv()

    with pytest.raises(MPI.MPIError, match=r"^send\(\.\.\.\) was never awaited"):
        MPI.run(main)
    assert "recv(...) was never awaited" in caplog.text
    assert MPI.run(lambda comm: comm.allreduce(1)) == 1


def misuse_at_once(comm):
    return comm.probe()["key"]  # never compiled: Cython's coroutines don't warn during an error


def misuse_and_drop(comm):
    data = comm.recv()
    try:
        return data["key"]
    finally:
        del data


@pytest.mark.parametrize("misuse", [misuse_at_once, misuse_and_drop])
def test_it_is_raised_from_the_error_that_it_caused(misuse):
    async def main(comm):
        return misuse(comm)

    with pytest.raises(MPI.MPIError, match="never awaited") as raised:
        MPI.run(main)
    assert isinstance(raised.value.__cause__, TypeError)


def test_in_any_task_it_fails_the_world_block_and_leaves_its_task_uncancelled(on_a_loop):
    async def forget(comm):
        comm.send(1, 0)

    async def block():
        async with MPI.world() as comm:
            await asyncio.gather(forget(comm), comm.recv())

    async def main():
        with pytest.raises(MPI.MPIError, match="never awaited"):
            await block()
        return asyncio.current_task().cancelling()

    assert on_a_loop(main()) == 0


def test_after_join_it_is_logged_at_once_and_raised_by_leave(on_a_loop, caplog):
    async def main():
        (await MPI.join()).send(1, 0)
        assert "send(...) was never awaited" in caplog.text
        with pytest.raises(MPI.MPIError, match="never awaited"):
            await MPI.leave()

    on_a_loop(main())


def test_a_task_cancelled_before_it_ran_is_not_forgotten():
    async def main(comm):
        tasks = [asyncio.create_task(call) for call in (comm.recv(), comm.barrier())]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        return await comm.allreduce(1)

    assert MPI.run(main) == 1


def test_the_programs_own_coroutines_are_left_to_python(monkeypatch):
    async def leave(): ...

    async def other(): ...

    async def main(comm):
        leave()
        other()
        return await comm.allreduce(1)

    leave.__qualname__ = "leave"
    unraisable = []
    monkeypatch.setattr(sys, "unraisablehook", lambda each: unraisable.append(str(each.exc_value)))
    with pytest.warns(RuntimeWarning, match="other' was never awaited"):
        assert MPI.run(main) == 1
    assert unraisable == ["coroutine 'leave' was never awaited"]


def test_a_collective_request_that_is_dropped_is_logged_with_its_line(caplog):
    async def main(comm):
        await comm.ibarrier()
        return inspect.currentframe().f_lineno - 1

    line = MPI.run(main)
    [message] = caplog.messages
    assert "barrier" in message
    assert f"test_forgotten.py:{line}" in message


def test_it_fails_a_job_whose_other_ranks_wait(launcher):
    source = """
        import aiompi as MPI
        comm = MPI.COMM_WORLD
        if rank == 1:
            comm.send("forgotten", 0)
        await comm.recv()
    """
    job = launcher.run("-n", 2, source=source)
    assert job.returncode == 1
    assert job.err.startswith("aiompi: rank 1 ")
    assert "send(...) was never awaited, near " in job.err


def test_it_fails_a_job_that_never_leaves(launcher):
    source = """
        import asyncio, aiompi as MPI
        async def main():
            (await MPI.join()).send("forgotten", 0)
        asyncio.run(main())
    """
    job = launcher.run(source=source)
    assert job.returncode == 1
    assert "send(...) was never awaited" in job.err


@pytest.mark.parametrize(
    "body",
    [
        "await comm.barrier(); request = comm.isend(1, 0)",
        "await comm.barrier(); requests = [comm.isend(1, 0)]",
        "comm.isend(1, 0)",
        "request = comm.isend(1, 0); sys.exit(0)",
        "warnings.simplefilter('ignore'); comm.isend(1, 0)",
        "warnings.filterwarnings('ignore'); await comm.barrier(); comm.isend(1, 0)",
        "warnings.resetwarnings(); await comm.barrier(); comm.isend(1, 0)",
    ],
)
def test_it_fails_a_flat_script_whatever_that_keeps_or_ignores(launcher, body):
    job = launcher.run(source=f"import sys, warnings, aiompi; comm = aiompi.COMM_WORLD; {body}")
    assert job.returncode == 1
    assert "isend(...) was never awaited" in job.err
    assert ("near <the global 'request" in job.err) == ("request" in body)


def test_a_global_that_was_awaited_is_not_forgotten(launcher):
    job = launcher.run(source="import aiompi; call = aiompi.COMM_WORLD.barrier(); await call")
    assert (job.returncode, job.err) == (0, "")


@pytest.mark.parametrize("call", ["isend(1, 0)", "barrier()"])
def test_it_fails_a_script_that_keeps_the_call_in_any_object(launcher, call):
    source = f"""
        import types, aiompi
        await aiompi.COMM_WORLD.barrier()
        solver = types.SimpleNamespace(halo=aiompi.COMM_WORLD.{call})
    """
    job = launcher.run(source=source)
    assert job.returncode == 1
    assert f"MPIError: {call.partition('(')[0]}(...) was never awaited, near " in job.err


def awaitable_methods(kind):
    """Found by their annotations, so independently of the check that is tested."""
    results = ("Coroutine[", "Coro[", "Pending[", "Done", "Value", "Started")
    for name, method in inspect.getmembers(kind, callable):
        declared = str(getattr(method, "__annotations__", {}).get("return"))
        if name[0] != "_" and (
            inspect.iscoroutinefunction(method) or any(each in declared for each in results)
        ):
            yield name


async def make_plan(comm):
    return await (await DistArray.zeros(comm, 2)).plan(np.arange(2))


async def constant(value):
    return value


MAKERS = {
    MPI.Cartcomm: lambda comm: comm.Create_cart([1]),
    MPI.Prequest: lambda comm: constant(comm.Send_init(b"", 0)),
    MPI.Message: lambda comm: constant(MPI.MESSAGE_NO_PROC),
    MPI.Win: lambda comm: MPI.Win.Allocate(8, comm=comm),
    MPI.Pool: lambda comm: constant(MPI.Pool(comm)),
    DistArray: lambda comm: DistArray.zeros(comm, 2),
    MPI.darray.Plan: make_plan,
}
NOT_SIMULATED = {"Accept", "Connect", "Disconnect", "Spawn", "Spawn_multiple"}


@pytest.mark.parametrize("kind", MAKERS, ids=lambda kind: kind.__name__)
async def test_every_awaitable_method_of_the_api_is_checked(kind):
    async def main(comm, name):
        method = getattr(await MAKERS[kind](comm), name)
        given = {"comm": comm, "group": comm.group, "flag": np.ones(1, np.intc)}
        given |= {"flag": 1} if name == "Agree" else {}
        parameters = inspect.signature(method).parameters.values()
        needed = [each for each in parameters if each.default is each.empty]
        method(*[given.get(each.name) for each in needed if each.kind < each.VAR_POSITIONAL])

    names = set(awaitable_methods(kind)) - NOT_SIMULATED
    assert names
    missed = {}
    for name in sorted(names):
        [outcome] = await asyncio.gather(simulate(main, name, ranks=1), return_exceptions=True)
        if f"{name.lower()}(...) was never awaited" not in str(outcome).lower():
            missed[name] = outcome
    assert missed == {}


@pytest.mark.parametrize("name", sorted(NOT_SIMULATED))
def test_so_is_each_call_that_involves_another_job(name):
    async def main(comm):
        method = getattr(await comm.Dup(), name)
        method() if name == "Disconnect" else method("absent")

    with pytest.raises(MPI.MPIError, match=rf"{name}\(\.\.\.\) was never awaited"):
        MPI.run(main)


async def test_a_map_that_is_dropped_unused_is_forgotten_and_one_that_is_closed_is_not():
    async def main(comm, close):
        async with MPI.Pool(comm) as pool:
            results = pool.map(abs, [1])
            if close:
                await results.aclose()
            del results

    await simulate(main, True, ranks=1)
    with pytest.raises(MPI.MPIError, match=r"map\(\.\.\.\) was never.*without `async for`"):
        await simulate(main, False, ranks=1)


MISPLACED = {
    "await (await Iallreduce(...)).Wait()": lambda comm: comm.Iallreduce(b"", bytearray()).Wait(),
    "await (await isend(...)).wait()": lambda comm: comm.isend(1, 0).wait(),
    "await (await Irecv(...)).Wait()": lambda comm: comm.Irecv(bytearray(1)).Wait(),
    "(await Split(...)).barrier": lambda comm: comm.Split(0).barrier(),
    "(await Shrink(...)).rank": lambda comm: comm.Shrink().rank,
    "(await Allocate(...)).Fence": lambda comm: MPI.Win.Allocate(8).Fence(),
    "(await zeros(...)).local": lambda comm: DistArray.zeros(comm, 2).local,
}


@pytest.mark.parametrize("right", MISPLACED)
def test_an_await_in_the_wrong_place_is_told_where_it_belongs(right):
    async def main(comm):
        await MISPLACED[right](comm)

    for run in (MPI.run, lambda main: asyncio.run(simulate(main, ranks=1))):
        with pytest.raises(AttributeError, match="await the call itself first") as raised:
            run(main)
        assert str(raised.value).endswith(f"`{right}`")


def test_a_call_that_is_subscripted_names_the_await():
    async def main(comm):
        await comm.recv()["key"]

    with pytest.raises((MPI.MPIError, TypeError), match="await"):
        MPI.run(main)


@pytest.mark.parametrize(
    "call",
    [
        lambda comm: comm.allgather(1),
        lambda comm: comm.Agree(1),
        lambda comm: DistArray.zeros(comm, 2),
    ],
)
async def test_iterating_over_a_call_does_not_run_it_and_give_nothing(call):
    async def main(comm):
        return list(call(comm))

    with pytest.raises((MPI.MPIError, TypeError), match="awaited"):
        await simulate(main, ranks=1)


def test_it_outlasts_the_programs_own_filters_and_hook_and_leaves_them_as_they_were(monkeypatch):
    def private_parts():
        return {name: value for name, value in vars(warnings).items() if "_mutated" in name}

    async def main(comm):
        assert private_parts() == before
        monkeypatch.setattr(sys, "unraisablehook", print)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert pickle.loads(pickle.dumps(warnings.filters))[0][0] == "ignore"
            comm.send(1, 0)

    before, filters = private_parts(), list(warnings.filters)
    with pytest.raises(MPI.MPIError, match="never awaited"):
        MPI.run(main)
    assert (sys.unraisablehook, warnings.filters) == (print, filters)
