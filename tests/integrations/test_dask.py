"""The real `dask.distributed` over ``aiompi://``. `make test` leaves this out; CI has a stage."""

import asyncio
import contextlib
import errno
import gc
import operator
import os
import re
import signal
import sys

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, Worker, wait
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.core import FatalCommClosedError
from distributed.protocol import to_serialize

import aiompi as MPI
from aiompi.integrations.dask import LOCAL_SECRET

from ..docs.pages import find

SECRET = "a secret for the tests"
LIMIT = 60
OPTIONS = {"protocol": "aiompi://", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}


@pytest.fixture(autouse=True)
def no_secret(monkeypatch):
    for name in "AIOMPI_SECRET", LOCAL_SECRET:
        monkeypatch.setenv(name, "")  # so that it is restored, though the test sets it
        monkeypatch.delenv(name)


@pytest.fixture(params=["shm", "tcp"])
async def ends(request, monkeypatch):
    monkeypatch.setenv("AIOMPI_SECRET", SECRET)
    monkeypatch.setenv("AIOMPI_TRANSPORTS", request.param)
    accepted = asyncio.Queue()
    async with listen("aiompi://127.0.0.1:0", accepted.put) as listener:
        pair = [await connect(listener.contact_address), await accepted.get()]
        assert [comm.extra_info for comm in pair] == [{"transport": request.param}] * 2
        assert pair[0].peer_address == pair[1].local_address == listener.contact_address
        yield pair
        for comm in pair:
            await comm.close()


async def test_messages_of_any_size_arrive_and_a_write_waits_for_no_reader(ends):
    arrays = [np.arange(count) for count in (0, 10, 4096, 1 << 20)]
    arrays.append(np.asfortranarray(np.arange(90000.0).reshape(300, 300)))
    message = {"arrays": [to_serialize(each) for each in arrays], "bytes": bytes(range(256)) * 999}
    async with asyncio.timeout(LIMIT):
        for comm in ends:
            assert await comm.write(message) > 8 << 20
        for comm in ends:
            got = await comm.read()
            assert got["bytes"] == message["bytes"]
            for ours, theirs in zip(arrays, got["arrays"], strict=True):
                assert np.array_equal(ours, theirs)
                assert theirs.flags.writeable


async def test_what_was_written_before_a_close_can_be_read_after_it(ends):
    writer, reader = ends
    messages = [b"short", bytes(1 << 20), b"last"]
    async with asyncio.timeout(5):  # less than the grace period
        for message in messages:
            await writer.write(message)
        await writer.close()
        for message in messages:
            assert not reader.closed()
            assert await reader.read() == message
        for call in reader.read(), reader.write(1), writer.read(), writer.write(1):
            with pytest.raises(CommClosedError):
                await call
    assert reader.closed()


@pytest.mark.parametrize("side", [0, 1])
async def test_an_abort_during_a_transfer_logs_no_error(ends, side, caplog):
    await ends[0].write([to_serialize(np.zeros(1 << 21)) for _ in range(3)])
    reading = asyncio.ensure_future(ends[1].read())
    await asyncio.sleep(0)
    ends[side].abort()
    async with asyncio.timeout(LIMIT):
        with pytest.raises(CommClosedError):
            await reading
        while not ends[0].closed():
            await asyncio.sleep(0)
    del reading
    gc.collect()
    assert not caplog.records


@pytest.mark.parametrize("how", ["abort", "drop", "cancel"])
async def test_an_idle_comm_notices_the_end_of_the_other(ends, how):
    if how == "abort":
        await asyncio.to_thread(ends[0].abort)
    elif how == "drop":
        del ends[0]
        gc.collect()
    else:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ends[0].read(), 0.01)
    async with asyncio.timeout(LIMIT):
        while not ends[-1].closed():
            await asyncio.sleep(0)


async def test_a_missing_or_wrong_secret_and_a_taken_port_are_errors(monkeypatch):
    with pytest.raises(ValueError, match="AIOMPI_SECRET"):
        await listen("aiompi://127.0.0.1:0", print)
    monkeypatch.setenv("AIOMPI_SECRET", SECRET)
    with pytest.raises(MPI.MPIError, match="AIOMPI_TLS=always"):
        await listen("aiompi://127.0.0.1:0", print, require_encryption=True)
    async with listen("aiompi://127.0.0.1:0", print) as listener:
        with pytest.raises(OSError, match="in use") as caught:
            await listen(listener.listen_address, print)
        assert caught.value.errno == errno.EADDRINUSE
        monkeypatch.setenv("AIOMPI_SECRET", "another")
        with pytest.raises(FatalCommClosedError, match="secret"):
            await connect(listener.contact_address)


async def test_a_cluster_of_threads_with_asynchronous_clients_leaves_no_descriptor_open():
    before = len(os.listdir("/proc/self/fd"))
    async with (
        asyncio.timeout(LIMIT),
        LocalCluster(processes=False, n_workers=2, asynchronous=True, **OPTIONS) as cluster,
        Client(cluster, asynchronous=True) as first,
        Client(cluster.scheduler_address, asynchronous=True) as second,
    ):
        square = da.arange(1 << 18, chunks=1 << 15).reshape(512, 512)
        assert await first.compute((square + square.T).sum()) == (1 << 18) * ((1 << 18) - 1)
        async with Worker(cluster.scheduler_address, nthreads=1, host="127.0.0.1") as late:
            kept = await second.scatter(np.ones(1 << 16), workers=[late.address])
            await second.retire_workers([late.address])
        assert await second.submit(np.sum, kept) == 1 << 16
    del cluster, first, second, late
    gc.collect()
    async with asyncio.timeout(LIMIT):
        while len(os.listdir("/proc/self/fd")) > before:
            await asyncio.sleep(0)


def test_a_cluster_of_processes_makes_its_secret_and_outlasts_a_killed_worker():
    with (
        LocalCluster(n_workers=2, **OPTIONS) as cluster,
        Client(cluster) as first,
        Client(cluster.scheduler_address) as second,
    ):
        pids = first.run(os.getpid)
        for address in [cluster.scheduler_address, *pids]:
            assert re.fullmatch(r"aiompi://127\.0\.0\.1:\d+", address)
        assert "AIOMPI_SECRET" not in os.environ
        one, other = pids
        array = first.submit(np.arange, 1 << 21, workers=[one], allow_other_workers=True)
        wait(array, LIMIT)
        last = first.submit(operator.itemgetter(-1), array, workers=[other])
        assert last.result(LIMIT) == (1 << 21) - 1
        negatives = second.map(operator.neg, range(200))
        os.kill(pids[one], signal.SIGKILL)
        assert second.submit(sum, negatives).result(LIMIT) == -19900
        second.wait_for_workers(2, LIMIT)  # the nanny has replaced it
        assert np.array_equal(array.result(LIMIT), np.arange(1 << 21))
        assert pids[one] not in first.run(os.getpid).values()


def test_the_command_line_with_workers_that_join_leave_and_are_killed(launcher, monkeypatch):
    def start(*arguments):
        local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        return launcher.start_command(sys.executable, "-m", "dask", *arguments, *local)

    scheduler_arguments = "scheduler", "--protocol", "aiompi", "--port", "0"
    refused = start(*scheduler_arguments)
    monkeypatch.setenv("AIOMPI_SECRET", SECRET)
    scheduler = start(*scheduler_arguments)
    assert refused.finish().returncode != 0
    assert "AIOMPI_SECRET" in refused.err
    scheduler.read_until("Scheduler at:", fd=scheduler.stderr.fileno())
    address = scheduler.read_until("\n", fd=scheduler.stderr.fileno()).strip()
    bare = start("worker", address, "--nthreads", "1", "--no-nanny")
    with contextlib.closing(Client(address, timeout=LIMIT)) as client:
        array = client.submit(np.ones, 1 << 20)
        wait(array, LIMIT)
        with_nanny = start("worker", address, "--nthreads", "1")
        client.wait_for_workers(2, LIMIT)
        bare.kill()
        assert client.submit(np.sum, array).result(LIMIT) == 1 << 20
    for job in with_nanny, scheduler:
        job.send_signal(signal.SIGINT)
        assert job.finish().returncode == 0
        assert SECRET not in job.err


def test_the_sample_of_the_manual(launcher):
    (launcher.directory / "sample.py").write_text(find("dask.md", "LocalCluster").source)
    job = launcher.start_command(sys.executable, "sample.py").finish()
    assert (job.returncode, job.out) == (0, "45\n"), job.err
