"""`Pool.listen` and `Pool.serve`, on loopback. Most workers are tasks or threads here."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

import aiompi as MPI
from aiompi.pool import manager, payloads, protocol, tasks, worker
from aiompi.runtime.client_server import connect

SECRET = "the secret of this test"
calls, gates = Counter(), {}


@pytest.fixture
async def service(monkeypatch):
    monkeypatch.setenv("AIOMPI_SECRET", SECRET)
    calls.clear()
    gates.clear()
    async with contextlib.AsyncExitStack() as stack:
        service = Service(stack)
        stack.callback(asyncio.get_running_loop().call_later(60, service.give_up).cancel)
        yield service


class Service:
    """Starts pools and workers, and ends them after the test."""

    def __init__(self, stack):
        self.stack = stack

    def give_up(self):
        for task in asyncio.all_tasks():
            task.cancel("the test took too long")

    async def listen(self, address="127.0.0.1:0", **options):
        pool = await MPI.Pool.listen(address, **options)
        self.stack.push_async_callback(pool.__aexit__, None, Exception(), None)
        return pool

    def serve(self, address, **options):
        task = asyncio.create_task(MPI.Pool.serve(address, **options))
        self.stack.push_async_callback(stop, task)
        return task

    async def join(self, pool, **options):
        task = self.serve(pool.address, **options)
        await pool.wait_for_workers(pool.size + 1)
        return task

    async def join_in_thread(self, pool, **options):
        """Add a worker with a loop of its own. Returns a function that blocks that loop."""
        loop, resume = asyncio.new_event_loop(), threading.Event()
        task = loop.create_task(MPI.Pool.serve(pool.address, **options))
        thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])])
        self.stack.callback(loop.close)
        self.stack.push_async_callback(asyncio.to_thread, thread.join)
        self.stack.callback(loop.call_soon_threadsafe, task.cancel)
        self.stack.callback(resume.set)
        thread.start()
        await pool.wait_for_workers(pool.size + 1)

        def block():
            loop.call_soon_threadsafe(resume.wait)
            return resume

        return block


async def stop(task):
    task.cancel()
    await asyncio.wait([task])


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def echo(value):
    return value


async def counted(name):
    calls[name] += 1
    return threading.current_thread().name


async def gate(name):
    calls[name] += 1
    await gates.setdefault(name, asyncio.Event()).wait()
    return name


def fail(kind, *args):
    raise (Refusal if kind == "own" else FileNotFoundError)(*args) from KeyError("why")


class Refusal(ValueError):
    pass


def fraction():
    return Fraction(1, 2)


async def test_calls_wait_for_a_worker_which_comes_back_after_the_gateway_restarts(service, caplog):
    caplog.set_level(logging.INFO, "aiompi")
    pool = await service.listen()
    call = asyncio.create_task(pool.submit(echo, Fraction(1, 3)))
    await until(lambda: pool.stats()["pending"])
    service.serve(pool.address)
    assert await call == Fraction(1, 3)
    (handle,) = pool.workers
    assert (handle.pid, handle.host) == (os.getpid(), socket.gethostname())
    assert await handle.submit(lambda: 7) == 7
    assert f"worker {os.getpid()} on {handle.host} has joined" in caplog.text
    await pool.close()
    with pytest.raises(MPI.MPIError, match="closed"):
        await handle.submit(echo, 1)
    again = await service.listen(pool.address)
    assert await again.run_all(echo, 2) == [2]
    assert [each async for each in again.map(echo, range(300))] == list(range(300))
    stats = again.stats()
    assert (stats["completed"], stats["pending"], stats["running"]) == (301, 0, 0)
    assert [(each["completed"], each["responsive"]) for each in stats["workers"]] == [(301, True)]


async def test_bad_arguments_and_a_wrong_secret_are_refused(service, monkeypatch):
    pool = await service.listen()
    with pytest.raises(MPI.MPIError, match="secret"):
        await MPI.Pool.serve(pool.address, "another")
    for options, message in [
        ({"concurrency": 0}, "concurrency is 0"),
        ({"functions": [echo]}, "give a dict"),
        ({"functions": {"f": 1}}, r"functions\['f'\] is 1"),
    ]:
        with pytest.raises(MPI.MPIError, match=message):
            await MPI.Pool.serve(pool.address, **options)
    with pytest.raises(ZeroDivisionError):
        await MPI.Pool.serve(pool.address, initializer=lambda: 1 / 0)
    with pytest.raises(ValueError, match="max_pending is 0"):
        await MPI.Pool.listen("127.0.0.1:0", max_pending=0)
    monkeypatch.delenv("AIOMPI_SECRET")
    for start in (MPI.Pool.listen, MPI.Pool.serve):
        with pytest.raises(ValueError, match="no secret"):
            await start(pool.address)
    call = asyncio.create_task(pool.submit(echo, 1))
    await until(lambda: pool.stats()["pending"])
    await pool.close()
    with pytest.raises(MPI.MPIError, match="had no worker"):
        await call


async def test_a_full_queue_refuses_a_call_and_makes_a_map_wait(service):
    pool = await service.listen(max_pending=2)
    first, second = (asyncio.create_task(pool.submit(echo, n)) for n in range(2))
    await until(lambda: pool.stats()["pending"] == 2)
    with pytest.raises(MPI.QueueFullError, match="max_pending"):
        await pool.submit(echo, 2)
    await stop(first)
    assert [pool.stats()[name] for name in ("pending", "rejected", "cancelled")] == [1, 1, 1]
    service.serve(pool.address)
    depths = [pool.stats()["pending"] async for _ in pool.map(echo, range(50), ahead=50)]
    assert (len(depths), await second) == (50, 1)
    assert max(depths) <= 2


@pytest.mark.parametrize("allow_pickle", [True, False])
async def test_a_worker_with_functions_runs_only_those_and_uses_no_pickle(service, allow_pickle):
    def local():
        return "local"

    pool = await service.listen(allow_pickle=allow_pickle)
    functions = {"echo": echo, "renamed": local, "fail": fail, "fraction": fraction, "range": range}
    await service.join(pool, functions=functions)
    matrix = np.arange(1 << 16).reshape(256, -1)
    value = {"a": (1, 2.5, None), "b": b"x" * 99_000, "c": "é" * 99_000, "d": bytearray(99_000)}
    assert await pool.submit("echo", value=value) == value
    for array in (matrix, matrix.T, matrix[::2], matrix.astype(">f4"), matrix[0, :3]):
        result = await pool.submit(echo, array)
        assert (result.dtype, result.flags.writeable) == (array.dtype, True)
        assert np.array_equal(result, array)
    assert await pool.submit(local) == await pool.submit("renamed") == "local"
    assert [each async for each in pool.stream("range", 3)] == [0, 1, 2]
    for call, message in [
        ((os.getpid,), "not in its functions="),
        (("getpid",), "not in its functions="),
        ((lambda: 1,), "not in its functions="),
        ((echo, Fraction(1)), "needs pickle"),
        ((fraction,), "the result has a fractions.Fraction, which needs pickle"),
    ]:
        with pytest.raises(TypeError, match=message):
            await pool.submit(*call)
    with pytest.raises(FileNotFoundError) as raised:
        await pool.submit(fail, "built-in", 2, "no", "file")
    assert (raised.value.filename, type(raised.value.__cause__)) == ("file", KeyError)
    with pytest.raises(ValueError, match="Refusal: too long") as raised:
        await pool.submit(fail, "own", "too long")
    assert type(raised.value) is ValueError


class Recorded:
    def __reduce__(self):
        return record_load, ()


def record_load():
    calls["loaded"] += 1


async def test_neither_side_loads_a_pickle_that_the_other_sends_anyway(service, monkeypatch):
    pool = await service.listen()
    await service.join(pool, functions={"echo": echo})
    with monkeypatch.context() as patch:
        patch.setattr(tasks.RemoteWorker, "refusal", lambda *_: None)
        with pytest.raises(MPI.MPIError, match="allow_pickle is False"):
            await pool.submit(echo, Recorded())
        patch.setattr(tasks.RemoteWorker, "payloads", lambda _, t: ("os:getpid", t.arguments))
        with pytest.raises(MPI.MPIError, match="os:getpid"):
            await pool.submit(echo)
    monkeypatch.setattr(worker, "pack", lambda *_: payloads.pack(Recorded(), ""))
    with pytest.raises(MPI.MPIError, match="allow_pickle is False"):
        await pool.submit(echo, 1)
    assert not calls


async def test_a_client_that_is_no_worker_is_dropped(service):
    pool = await service.listen()
    hello = [(protocol.HELLO, *protocol.Hello.here(1))]
    for messages in (["hello"], [hello, [(protocol.RETURNED, 99, b"", 0)]]):
        connection = await connect(pool.address, SECRET.encode())
        service.stack.callback(connection.abort)
        for message in messages:
            await connection.comm.send(message, 0, protocol.WORKER_TAG)
        await until(lambda connection=connection: connection.peer_gone)
    await service.join(pool)
    assert (await pool.submit(echo, 1), pool.size) == (1, 1)


async def test_a_call_goes_to_a_worker_that_has_its_function_and_waits_for_it(service):
    pool = await service.listen()
    await service.join(pool, functions={"a": echo})
    second = await service.join(pool, functions={"b": abs})
    assert await asyncio.gather(*(pool.submit(name, -1) for name in "abba")) == [-1, 1, 1, -1]
    await stop(second)
    await until(lambda: pool.size == 1)
    waiting = asyncio.create_task(pool.submit("b", -2))
    await until(lambda: pool.stats()["pending"])
    assert await pool.submit("a", 3) == 3
    service.serve(pool.address, functions={"b": abs})
    assert await waiting == 2


async def test_gateways_share_a_workers_slots_and_avoid_one_that_another_keeps_busy(service):
    first, second = await service.listen(), await service.listen()
    for count in (1, 2):
        service.serve([first.address, second.address])
        await asyncio.gather(first.wait_for_workers(count), second.wait_for_workers(count))
    busy = [asyncio.create_task(first.submit(gate, "a"))]
    await until(lambda: calls["a"])
    assert [await second.submit(echo, number) for number in range(4)] == [0, 1, 2, 3]
    busy.append(asyncio.create_task(first.submit(gate, "b")))
    await until(lambda: calls["b"])
    waiting = asyncio.create_task(second.submit(counted, "c"))
    await until(lambda: any(task.returns > 2 for task in second._manager.unfinished.values()))
    assert not calls["c"]
    gates["b"].set()
    await waiting
    gates["a"].set()
    assert (await asyncio.gather(*busy), calls) == (["a", "b"], Counter("abc"))


@pytest.mark.parametrize("retries", [0, 1])
async def test_the_call_of_a_worker_that_is_cancelled_is_lost_or_retried(service, retries):
    pool = await service.listen(retries=retries)
    serving = await service.join(pool)
    (handle,) = pool.workers
    call = asyncio.create_task(pool.submit(gate, "a"))
    await until(lambda: calls["a"])
    await stop(serving)
    gates["a"].set()
    service.serve(pool.address)
    with contextlib.nullcontext() if retries else pytest.raises(MPI.PeerLeftError):
        assert await call == "a"
    assert calls["a"] == 1 + retries
    with pytest.raises(MPI.PeerLeftError):
        await handle.submit(echo, 1)


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_worker_whose_loop_is_blocked_is_avoided_until_it_answers(
    service, monkeypatch, caplog, retries
):
    pool = await service.listen(retries=retries)
    block = await service.join_in_thread(pool)
    monkeypatch.setattr(manager, "TICK", 0.02)
    resume = block()
    held = asyncio.create_task(pool.submit(counted, "held"))
    await service.join(pool)
    await until(lambda: not pool.stats()["workers"][0]["responsive"])
    assert "does not answer" in caplog.text
    assert {await pool.submit(counted, "later") for _ in range(10)} == {"MainThread"}
    if retries:
        assert await held == "MainThread"
    assert (held.done(), calls["held"]) == (bool(retries), retries)
    resume.set()
    while await pool.submit(counted, "later") == "MainThread":
        pass
    assert (await held == "MainThread") == bool(retries)
    assert retries or calls["held"] == 1


async def test_a_worker_that_stops_under_load_holds_up_only_one_caller_for_each_slot(service):
    pool = await service.listen()
    block = await service.join_in_thread(pool, concurrency=2)
    await service.join(pool)
    for number in range(100):  # now the function is known to be quick
        await pool.submit(echo, number)
    resume = block()
    burst = [asyncio.create_task(pool.submit(echo, number)) for number in range(50)]
    await until(lambda: sum(call.done() for call in burst) >= 48)
    resume.set()
    assert await asyncio.gather(*burst) == list(range(50))


async def test_a_retry_that_is_still_queued_is_withdrawn_when_its_worker_answers(
    service, monkeypatch
):
    pool = await service.listen(retries=1)
    block = await service.join_in_thread(pool, concurrency=2)
    monkeypatch.setattr(manager, "TICK", 0.02)
    resume = block()
    held = asyncio.create_task(pool.submit(counted, "held"))
    await until(lambda: pool.stats()["retried"])
    resume.set()
    await held
    await pool.submit(counted, "next")
    assert calls == {"held": 1, "next": 1}


def stuck():
    calls["stuck"] += 1
    gates["stuck"].wait()


async def test_calls_go_round_a_plain_function_that_has_outlived_its_cancellation(service):
    gates["stuck"] = threading.Event()
    service.stack.callback(gates["stuck"].set)
    pool = await service.listen()
    for _ in range(2):
        await service.join(pool, concurrency=2)
    call = asyncio.create_task(pool.workers[0].submit(stuck))
    await until(lambda: calls["stuck"])
    await stop(call)
    for number in range(50):
        assert await pool.submit(echo, number) == number
    figures = [(each["cancelled"], each["completed"]) for each in pool.stats()["workers"]]
    assert figures == [(1, 0), (0, 50)]
    gates["stuck"].set()
    await until(lambda: not pool.stats()["running"])
    await asyncio.gather(*(pool.submit(echo, number) for number in range(4)))
    assert pool.stats()["workers"][0]["completed"]


async def test_a_pool_can_be_called_from_another_threads_loop(service):
    async def elsewhere():
        await pool.wait_for_workers()
        async for number in pool.stream(range, 1000):
            if number == 2:
                break
        squares = [each async for each in pool.map(pow, [2, 3], [2, 2])]
        return number, squares, await pool.submit(echo, 1), await pool.run_all(echo, 2)

    pool = await service.listen()
    service.serve(pool.address)
    assert await asyncio.to_thread(asyncio.run, elsewhere()) == (2, [4, 9], 1, [2])


async def test_calls_and_workers_that_have_ended_leave_no_objects(service):
    async def use():
        serving = await service.join(pool, concurrency=2)
        for number in range(20):
            async for _ in pool.stream(range, 100):
                break
            await pool.submit(echo, number)
        await stop(serving)
        await until(lambda: not pool._source.connections)
        for _ in range(20):
            call = asyncio.create_task(pool.submit(echo, 1))
            await asyncio.sleep(0)
            await stop(call)

    pool = await service.listen()
    await use()
    kinds = tasks.PoolTask, tasks.RemoteWorker, worker.WorkerTask, protocol.Channel

    def alive():
        gc.collect()
        return sum(type(each) in kinds for each in gc.get_objects())

    before = alive()
    await use()
    await until(lambda: alive() <= before)  # a timer may keep a task for a moment


def test_only_a_result_that_other_code_could_change_is_copied():
    kept = np.zeros(1 << 15)
    memory = bytearray(kept.nbytes)
    for make, is_shared in [
        (lambda: kept, True),
        (lambda: kept.reshape(2, -1).T, True),
        (lambda: np.frombuffer(memory), True),
        (lambda: [Fraction(1), kept[1:]], True),
        (lambda: (kept + 1)[1:], False),
        (lambda: [Fraction(1), kept + 1], False),
    ]:
        packed = payloads.pack(make(), "")
        is_copied = payloads.detached(packed)[1] is not packed[1]
        assert is_copied == (is_shared or not payloads.COMPILED)


MODULE = """
import asyncio, os
from os import getpid

async def tokens(count):
    for number in range(count):
        yield number
"""


async def test_the_command_runs_a_modules_functions_and_drains_on_sigterm(service, launcher):
    (launcher.directory / "model.py").write_text(MODULE)
    pool = await service.listen()
    job = launcher.start_command(
        sys.executable, "-m", "aiompi.worker", pool.address, "--functions", "model"
    )
    stream = pool.stream("tokens", 200)
    assert await anext(stream) == 0
    with pytest.raises(TypeError, match=r"which are tokens$"):
        await pool.submit("getpid")
    queued = asyncio.create_task(anext(pool.stream("tokens", 1)))
    job.send_signal(signal.SIGTERM)
    await until(lambda: not pool.workers)
    assert [each async for each in stream] == list(range(1, 200))
    assert (await asyncio.to_thread(job.finish)).returncode == 0
    assert "Traceback" not in job.err
    service.serve(pool.address, functions={"tokens": range})
    assert await queued == 0


GATEWAY = """
    import asyncio, dataclasses, subprocess
    import aiompi as MPI

    @dataclasses.dataclass
    class Point:
        x: int

    def shifted(point):
        return Point(point.x + step)

    async def main():
        global step
        async with await MPI.Pool.listen("127.0.0.1:0") as pool:
            worker = subprocess.Popen([sys.executable, "-m", "aiompi.worker", pool.address])
            for step in (1, 2):
                print(await pool.submit(shifted, Point(1)) == Point(1 + step))
            try:
                await pool.submit(os._exit, 1)
            except MPI.ProcFailedError as error:
                print(str(error).partition(" died ")[2])
            worker.wait()

    asyncio.run(main())
"""


def test_a_worker_of_another_program_gets_copies_of_the_scripts_functions(launcher):
    env = {"AIOMPI_SECRET": SECRET}
    job = launcher.start_command(sys.executable, launcher.write(GATEWAY), env=env).finish()
    death = "while it held _exit (try 1, with retries=0)"
    assert job.out.splitlines() == ["True", "True", death], job.err
    assert "died, and held 1 calls" in job.err
