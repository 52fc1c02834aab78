"""Calls from several loops and from blocked threads, with and without the progress thread."""

import asyncio
import contextlib
import inspect
import logging
import os
import queue
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import uvloop

import aiompi as MPI
from aiompi._util.coroutine import InlineCoroutine
from aiompi.core.blocking import block_on
from aiompi.leaf import lock

LIMIT = 40
OFF = {"AIOMPI_PROGRESS": "off"}
alone = pytest.mark.ranks(1, timeout=LIMIT)
without_thread = pytest.mark.ranks(2, timeout=LIMIT, env=OFF)


def in_threads(*functions):
    """Run them at once, while the caller's loop is blocked."""
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(each) for each in functions]]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1, marks=pytest.mark.ranks(2, timeout=LIMIT)),
        pytest.param(2, marks=without_thread),
        pytest.param(
            3, marks=pytest.mark.ranks(2, timeout=LIMIT, env={"AIOMPI_TRANSPORTS": "tcp"})
        ),
    ],
)
async def test_threads_loops_and_cancellations_lose_nothing(comm, seed):
    count, other = 50, 1 - comm.rank

    def message(tag, number):
        size = random.Random(f"{seed} {tag} {number}").choice([0, 0, 0, 100, 5000, 200_000])
        return number, bytes([number % 256]) * size

    def send_and_reduce(tag):
        rng = random.Random(seed + tag)
        for number in range(count):
            block_on(comm.send(message(tag, number), other, tag))
            if number % 16 == 0:
                assert block_on(comm.allreduce(number + tag, tag=tag)) == 2 * (number + tag)
            if rng.random() < 0.1:
                time.sleep(rng.random() * 0.003)

    async def receive(tag):
        rng, received = random.Random(seed - tag), []
        while len(received) < count:
            if rng.random() < 0.5:
                task = asyncio.ensure_future(comm.recv(source=other, tag=tag))
            else:
                task = await comm.irecv(source=other, tag=tag)
            if rng.random() < 0.7:
                await asyncio.sleep(rng.choice([0, 0, 0.001]))
                task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                received.append(task.result())
        return received

    def receive_blocked(tag):
        return [block_on(comm.recv(source=other, tag=tag)) for _ in range(count)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threads = asyncio.to_thread(
            in_threads,
            lambda: uvloop.run(receive(1)),
            lambda: asyncio.run(receive(2)),
            lambda: receive_blocked(3),
            *(lambda tag=tag: send_and_reduce(tag) for tag in range(4)),
        )
        first, others = await asyncio.gather(receive(0), threads)
    finally:
        sys.setswitchinterval(interval)
    for tag, received in enumerate([first, *others[:3]]):
        assert received == [message(tag, number) for number in range(count)]


@without_thread
async def test_each_waiter_gets_its_message_while_the_first_loop_is_blocked(comm):
    async def on_a_loop(tag):
        return await comm.recv(source=0, tag=tag)

    if comm.rank == 0:
        for tag in 3, 0, 2, 1:
            await asyncio.sleep(0.005)  # so that they are likely to be asleep
            await comm.ssend(tag, 1, tag)
        return
    assert in_threads(
        lambda: block_on(comm.recv(source=0, tag=0)),
        lambda: block_on(comm.recv(source=0, tag=1)),
        lambda: asyncio.run(on_a_loop(2)),
        lambda: uvloop.run(on_a_loop(3)),
    ) == [0, 1, 2, 3]


@without_thread
async def test_blocking_calls_that_never_sleep_still_run_the_engines_alarms(comm):
    due = []
    with lock.held:
        comm._live().engine.call_later(0, lambda: due.append(1))
    while not due:
        block_on(comm.send(None, MPI.PROC_NULL))


@alone
async def test_one_request_has_callbacks_on_two_loops(comm):
    request, added = await comm.irecv(), threading.Event()

    async def watch():
        called = asyncio.get_running_loop().create_future()
        request.add_done_callback(lambda _: called.set_result(threading.get_ident()))
        added.set()
        return await called == threading.get_ident()

    here = asyncio.ensure_future(watch())
    await asyncio.sleep(0)
    added.clear()
    there = asyncio.ensure_future(asyncio.to_thread(asyncio.run, watch()))
    await asyncio.to_thread(added.wait)
    await comm.send("both", 0)
    assert (await here, await there, await request) == (True, True, "both")


@without_thread
async def test_threads_and_tasks_take_turns_at_a_locked_window(comm):
    async def add(win):
        value = np.zeros(1)
        for _ in range(10):
            async with win.locked(0):
                await win.Get(value, 0)
                await win.Flush(0)
                await win.Put(value + 1, 0)

    memory = np.zeros(1)
    async with await MPI.Win.Create(memory, comm=comm) as win:
        in_threads(lambda: asyncio.run(add(win)), lambda: block_on(add(win)))
    assert memory[0] == (40 if comm.rank == 0 else 0)


@without_thread
async def test_a_blocked_thread_can_connect_checkpoint_and_use_a_file(comm, tmp_path):
    def work():
        port = block_on(comm.bcast(MPI.Open_port() if comm.rank == 0 else None))
        inter = block_on((MPI.COMM_SELF.Connect if comm.rank else MPI.COMM_SELF.Accept)(port))
        assert block_on(inter.sendrecv(comm.rank, 0)) == 1 - comm.rank
        block_on(inter.Disconnect())
        if comm.rank == 0:
            MPI.Close_port(port)
        block = MPI.checkpoint()
        block_on(block.__aenter__())
        with pytest.raises(MPI.MPIError, match="inside checkpoint"):
            block_on(comm.recv())
        block_on(block.__aexit__(None, None, None))
        path = block_on(comm.bcast(str(tmp_path / "file")))
        file = block_on(MPI.File.Open(comm, path, MPI.MODE_CREATE | MPI.MODE_RDWR))
        block_on(file.Write_at_all(8 * comm.rank, np.ones(1)))
        block_on(file.Sync())
        block_on(file.Close())
        return os.path.getsize(path)

    assert in_threads(work) == [16]
    assert await comm.allreduce(1) == 2


@without_thread
async def test_a_client_that_waits_at_a_port_is_accepted_from_another_loop(comm):
    port = await comm.bcast(MPI.Open_port() if comm.rank == 0 else None)
    if comm.rank == 0:
        waiting = comm._live().owner.connections.other_jobs.resources[port].waiting
        while not waiting:
            await asyncio.sleep(0.001)
        inter = await asyncio.to_thread(lambda: block_on(MPI.COMM_SELF.Accept(port)))
        MPI.Close_port(port)
    else:
        inter = await MPI.COMM_SELF.Connect(port)
    assert await inter.sendrecv(comm.rank, 0) == 1 - comm.rank
    await inter.Disconnect()


def wait_for_a_call(value=None):
    """As the program's code: wait for another thread, whose call needs a poll."""
    thread = threading.Thread(target=lambda: block_on(MPI.COMM_SELF.sendrecv(1, 0)), daemon=True)
    thread.start()
    thread.join(LIMIT / 4)
    assert not thread.is_alive()
    return value


class Waits(int):
    def __reduce__(self):
        return wait_for_a_call, (wait_for_a_call(int(self)),)


@without_thread
@pytest.mark.parametrize("blocks", [False, True])
async def test_the_programs_code_in_a_call_can_wait_for_another_threads_call(
    comm, tmp_path, blocks
):
    def add(x, y, datatype):
        np.frombuffer(y)[:] += wait_for_a_call(np.frombuffer(x))

    def write(memory, datatype, count, stored, position):
        stored[:] = wait_for_a_call(memory)

    async def calls():
        op, other = MPI.Op.Create(add), 1 - comm.rank
        for length in 1, 1 << 18:
            total = np.ones(length)
            await comm.Allreduce(MPI.IN_PLACE, total, op)
            await (await comm.Iallreduce(MPI.IN_PLACE, total, op)).Wait()
            op.Reduce_local(np.ones(length), total)
            assert (total == 5).all()
        request = await comm.iallreduce(1, op=lambda x, y: wait_for_a_call(x + y))
        assert await request.wait() == 2
        assert await comm.allgather(Waits(comm.rank)) == [0, 1]
        assert await comm.sendrecv([Waits(comm.rank)], other) == [other]
        MPI.Register_datarep(f"waits {blocks}", None, write, lambda datatype: datatype.size)
        path = await comm.bcast(str(tmp_path / "file"))
        file = await MPI.File.Open(comm, path, MPI.MODE_CREATE | MPI.MODE_RDWR)
        every_other = MPI.DOUBLE.Create_resized(0, 16).Commit()
        await file.Set_view(8 * comm.rank, MPI.DOUBLE, every_other, f"waits {blocks}")
        await file.Write_at(0, np.ones(1))
        await file.Write_at_all(1, np.ones(99))
        await file.Close()
        assert (np.fromfile(path) == np.ones(200)).all()

    block_on(calls()) if blocks else await calls()


def decode_slowly(value):
    second_has_begun.wait()
    return wait_for_a_call(value)


class DecodesSlowly:
    def __reduce__(self):
        return decode_slowly, (7,)


second_has_begun = threading.Event()


@alone
async def test_a_second_thread_gets_the_object_that_the_first_is_decoding(comm, monkeypatch):
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: second_has_begun.set() or sleep(seconds))
    await comm.send([DecodesSlowly()], 0)
    for request in await comm.irecv(), await comm.iallgather(DecodesSlowly()):
        second_has_begun.clear()
        while not request.done():
            await asyncio.sleep(0)
        first, second = in_threads(request.result, request.result)
        assert first is second
        assert first == [7]


def test_joining_and_leaving_block_inside_a_running_loop(on_a_loop):
    async def main():
        task = asyncio.current_task()
        comm = block_on(MPI.join())
        assert MPI.Query_thread() == MPI.THREAD_MULTIPLE
        assert in_threads(MPI.Is_thread_main, lambda: block_on(MPI.join())) == [False, comm]
        assert block_on(comm.sendrecv(1, 0)) == await comm.sendrecv(1, 0) == 1
        block_on(MPI.leave())
        return asyncio.current_task() is task and MPI.Is_finalized()

    assert on_a_loop(main())


def test_ctrl_c_cancels_a_blocked_call_and_loses_nothing():
    comm = block_on(MPI.join())
    engine, main = comm._live().engine, threading.get_ident()

    def interrupt():
        while engine.blocked is None or not engine.blocked.in_poll:
            time.sleep(0.001)
        signal.pthread_kill(main, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=interrupt)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        block_on(comm.recv())
    thread.join()
    signal.signal(signal.SIGINT, previous)
    assert block_on(comm.sendrecv("kept", 0)) == "kept"


@pytest.mark.ranks(1, timeout=LIMIT, env=OFF)
async def test_a_signal_handler_that_raises_inside_a_poll_breaks_nothing(comm):
    def give_up(number, frame):
        raise TimeoutError

    engine, due = comm._live().engine, []
    previous = signal.signal(signal.SIGUSR2, give_up)
    with lock.held:
        engine.call_later(0, lambda: signal.raise_signal(signal.SIGUSR2))
        engine.call_later(0, lambda: due.append(1))
    with pytest.raises(TimeoutError):
        block_on(comm.recv())
    signal.signal(signal.SIGUSR2, previous)
    while not due:
        assert block_on(comm.sendrecv("kept", 0)) == "kept"


@pytest.mark.ranks(3, timeout=LIMIT, env={"AIOMPI_TRANSPORTS": "tcp"})
async def test_a_signal_handler_that_raises_anywhere_in_a_call_loses_nothing(comm):
    """A signal comes at a random Python call inside each poll, also while the ranks connect."""
    rng, raised = random.Random(comm.rank), []

    def give_up(number, frame):
        raised.append(number)
        raise TimeoutError

    def interrupt(frame, event, argument):
        if event in ("return", "c_return") and not lock.is_free() and rng.random() < 0.2:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR2)

    previous = signal.signal(signal.SIGUSR2, give_up)
    assert signal.getsignal(signal.SIGUSR2) is give_up
    for step in range(1, 11):
        ours, theirs = np.full(100_000, step), np.zeros(100_000, int)
        distance = 1 + step % 2
        requests = [
            await comm.Irecv(theirs, (comm.rank - distance) % 3),
            await comm.Isend(ours, (comm.rank + distance) % 3),
        ]
        while not all(request.done() for request in requests):
            with contextlib.suppress(TimeoutError):
                sys.setprofile(interrupt)
                with lock.held:
                    comm._live().owner.poll_thoroughly()
                sys.setprofile(None)
                lock.run_deferred_handlers()
        await MPI.Request.Waitall(requests)
        assert (theirs == step).all()
    assert signal.signal(signal.SIGUSR2, previous) is give_up
    assert await comm.allreduce(len(raised))


@alone
async def test_a_signal_that_comes_again_is_handled_even_inside_a_call(comm, monkeypatch):
    handled = []
    previous = signal.signal(signal.SIGUSR2, lambda number, frame: handled.append(number))
    with lock.held:
        signal.raise_signal(signal.SIGUSR2)
        assert not handled
        monkeypatch.setattr(lock, "LONGEST_DEFERRAL", 0)
        signal.raise_signal(signal.SIGUSR2)
        assert handled
    signal.signal(signal.SIGUSR2, previous)
    assert handled == [signal.SIGUSR2]


@alone
async def test_a_long_wait_for_the_lock_is_logged_with_the_line_that_has_it(comm, monkeypatch):
    def steps():
        thread.start()
        text = logged.get()
        yield
        return text

    logged, logger = queue.Queue(), logging.getLogger("aiompi")
    monkeypatch.setattr(lock, "LONG_WAIT", 0.01)
    monkeypatch.setattr(logger, "warning", lambda text, *fields: logged.put(text % fields))
    thread = threading.Thread(target=lambda: block_on(comm.barrier()))
    text = await MPI.request_from(steps(), comm)
    thread.join()
    assert "a call has waited 0.01 s for another thread" in text
    assert text.count(f"a thread is at {__file__}:") == 2


def test_a_child_can_join_though_another_thread_had_the_lock_at_the_fork():
    block_on(MPI.join())
    taken, forked = threading.Event(), threading.Event()

    def hold():
        with lock.held:
            taken.set()
            forked.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    taken.wait()
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(LIMIT)
            os._exit(block_on(block_on(MPI.join()).sendrecv(7, 0)))
        finally:
            os._exit(1)
    forked.set()
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


READ_ONLY = {"CommQueries", "GridQueries", "HandleMethods", "done", "cancelled", "messages"}


def test_every_public_method_takes_the_lock_or_only_stores_its_arguments():
    """The handles are null, so a method that looked at the engine would raise."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    kinds = MPI.Cartcomm, MPI.Graphcomm, MPI.Distgraphcomm, MPI.Intercomm, MPI.Prequest
    for kind in *kinds, MPI.Grequest, MPI.Message, MPI.Win, MPI.File, MPI.Session:
        for name, function in inspect.getmembers(kind, inspect.isroutine):
            if name[0] == "_" or READ_ONLY & set(function.__qualname__.split(".")):
                continue
            method = getattr(kind(), name)
            lock.notify_on_entry(writer)
            with pytest.raises(TypeError):
                method(no_such_argument=None).send(None)
            lock.notify_on_entry(-1)
            try:
                os.read(reader, 1)
            except BlockingIOError:
                parameters = inspect.signature(method).parameters.values()
                call = method(*[None for each in parameters if each.default is each.empty])
                is_wrapped = inspect.iscoroutine(call) and call.cr_code.co_name == "awaiting"
                assert isinstance(call, InlineCoroutine) or is_wrapped, f"{kind.__name__}.{name}"
                call.close()
    os.close(reader)
    os.close(writer)


PROGRAM = """
    import atexit, threading, numpy as np, aiompi
    from aiompi.core.blocking import block_on
    from aiompi.runtime.shutdown import leave_last
    atexit.register(lambda: print("handler", block_on(comm.allreduce(1))))
    comm = block_on(aiompi.join())
    leave_last()
"""


def test_calls_work_from_exit_handlers_and_from_finalizers_at_shutdown(launcher):
    source = """
    class Solver:
        def __del__(self):
            sizes = np.zeros(2)
            block_on(block_on(comm.Dup()).Allgather(np.ones(1), sizes))  # imported only now
            block_on(self.file.Write_at_all(8 * comm.rank, np.ones(1)))
            block_on(self.file.Sync())
            block_on(self.file.Close())
            print("finalizer", sizes.sum())
    solver = Solver()
    mode = aiompi.MODE_CREATE | aiompi.MODE_WRONLY
    solver.file = block_on(aiompi.File.Open(comm, __file__ + ".out", mode))
    threading.Thread(target=block_on, args=[comm.recv(tag=9)], daemon=True).start()
    """
    job = launcher.run("-n", 2, "--transport", "tcp", "--timeout", LIMIT, source=PROGRAM + source)
    assert (job.returncode, job.err) == (0, "")
    assert sorted(job.out.splitlines()) == 2 * ["finalizer 2.0"] + 2 * ["handler 2"]
