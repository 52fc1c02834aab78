"""Tickets are unique and locks exclude, with real ranks and in seeded simulations."""

import asyncio
import os
import random
import subprocess
import sys

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate

from ..transports.fabrics import environment, needs_libfabric
from . import contending
from .contending import ROUNDS, WIDE, contend


@pytest.mark.parametrize(
    "transport",
    [
        pytest.param(name, marks=pytest.mark.ranks(5, transport=name, timeout=90))
        for name in ("shm", "tcp")
    ]
    + [pytest.param("ofi", marks=[needs_libfabric, pytest.mark.ranks(5, transport="ofi")])],
)
async def test_five_ranks_contend(comm, made, transport):
    for flavor in "Allocate", "Create", "Allocate_shared":
        async with made(comm, flavor, 2 + WIDE) as w:
            await contend(comm, w.win)


def test_five_ranks_contend_on_both_paths_at_once():
    script = contending.__file__
    command = [sys.executable, "-m", "aiompi.launch", "--timeout", "80", "-n", "5", script]
    job = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert (job.returncode, job.stderr) == (0, "")
    assert sorted(job.stdout.splitlines()) == [
        *("0 self True", "1 shm True", "2 shm True", "3 tcp False", "4 tcp False")
    ]


async def with_cancellations(comm, seed, inside):
    dice = random.Random(f"{seed} {comm.rank}")
    tickets, entered, cancelled = [], 0, 0
    async with MPI.Win.Allocate(16, 8, comm=comm) as win:

        async def visit(exclusive):
            nonlocal entered
            async with win.locked(0, MPI.LOCK_EXCLUSIVE if exclusive else MPI.LOCK_SHARED):
                assert not any(inside.values())
                assert not (exclusive and inside)
                inside[comm.rank] = exclusive
                try:
                    value, ticket = np.empty(1, "i8"), np.full(1, -1)
                    tickets.append(ticket)
                    await win.Fetch_and_op(np.ones(1, "i8"), ticket, 0, 0)
                    await win.Get(value, 0, 1)
                    await win.Flush(0)
                    await asyncio.sleep(dice.random() * 1e-4)
                    if exclusive:
                        entered += 1
                        await win.Put(value + 1, 0, 1)
                finally:
                    del inside[comm.rank]

        async def worker():
            nonlocal cancelled
            for _ in range(8):
                try:
                    async with asyncio.timeout(10 ** dice.uniform(-5, 0)):
                        await visit(dice.random() < 0.7)
                except TimeoutError:
                    cancelled += 1

        await asyncio.gather(worker(), worker())
        await visit(True)
        await comm.Barrier()
        words = np.frombuffer(win.tomemory(), "i8").tolist()
    return [int(each[0]) for each in tickets], entered, cancelled, words


@pytest.mark.parametrize("hosts", [1, 5, (0, 0, 0, 1, 1)], ids=["direct", "requests", "mixed"])
async def test_simulated_ranks_contend_despite_delays_and_cancellations(hosts):
    for seed in range(6):
        results = await simulate(with_cancellations, seed, {}, ranks=5, seed=seed, hosts=hosts)
        tickets, entered, cancelled, words = zip(*results, strict=True)
        drawn = sorted(ticket for each in tickets for ticket in each)
        assert drawn == list(range(words[0][0]))
        assert words[0][1] == sum(entered) > 5
        assert sum(cancelled) > 0


async def in_order(comm, order):
    async with MPI.Win.Allocate(8, comm=comm) as win:
        await asyncio.sleep(comm.rank)
        async with win.locked(0, MPI.LOCK_EXCLUSIVE if comm.rank in (2, 5) else MPI.LOCK_SHARED):
            order.append((comm.rank, round(asyncio.get_running_loop().time() // 100)))
            await asyncio.sleep(100)


@pytest.mark.parametrize("hosts", [1, 6, (0, 1, 0, 0, 1, 1)], ids=["direct", "requests", "mixed"])
async def test_readers_share_but_overtake_no_writer(hosts):
    order = []
    await simulate(in_order, order, ranks=6, hosts=hosts, latency=1e-3)
    assert sorted(order) == [(0, 0), (1, 0), (2, 1), (3, 2), (4, 2), (5, 3)]


@pytest.mark.ranks(3, transport="shm", timeout=30)
async def test_an_allocated_window_is_usable_while_its_owner_blocks(comm, made, fifo):
    workers = await comm.Split(min(comm.rank, 1))
    async with made(comm, "Allocate", 2 + WIDE) as w:
        if comm.rank == 0:
            os.read(fifo, 1)
            assert w.own[0] == 2 * ROUNDS
        else:
            one, value = np.ones(1, "i8"), np.empty(1, "i8")
            for _ in range(ROUNDS):
                async with w.win.locked(0):
                    await w.win.Fetch_and_op(one, value, 0, 0)
                    await w.win.Get(value, 0, 1)
                    await w.win.Flush(0)
                    await asyncio.sleep(0)
                    await w.win.Put(value + 1, 0, 1)
            await workers.Barrier()
            if comm.rank == 1:
                os.write(fifo, b"x")
        await comm.Barrier()
        assert w.own[1] == (2 * ROUNDS if comm.rank == 0 else 0)


@needs_libfabric
@pytest.mark.ranks(3, transport="ofi", env=environment(), timeout=60)
async def test_native_atomics_give_unique_tickets_and_reject_other_types(comm):
    info = MPI.Info.Create({"native_atomics": "int64"})
    async with MPI.Win.Allocate(8 * 300, 8, info, comm) as win:
        target, tickets, old = int(comm.rank == 0), [], np.empty(1, "i8")
        await win.Lock_all()
        await (await win.Get(old, target))
        await comm.Barrier()
        before = MPI.stats()["ofi.rma.headers"]
        for _ in range(20):
            await win.Accumulate(np.ones(298, "i8"), target, 2)
            await (await win.Fetch_and_op(np.ones(1, "i8"), old, target))
            tickets.append(int(old[0]))
        await win.Compare_and_swap(np.full(1, 9), np.zeros(1, "i8"), old, target, 1)
        await win.Accumulate(np.full(2, 77), target, 298, MPI.REPLACE)
        await win.Get_accumulate(None, old, target, 299, MPI.NO_OP)
        await win.Flush_all()
        assert MPI.stats()["ofi.rma.headers"] == before  # no request was sent or answered
        await comm.Barrier()
        for arguments, words in (
            ((np.ones(1), target), "the elements are float64"),
            ((old, comm.rank), "the caller itself"),
        ):
            with pytest.raises(ValueError, match=words):
                await win.Accumulate(*arguments)
        await win.Unlock_all()
        everyone = await comm.allgather(tickets)
        assert sorted(everyone[1] + everyone[2]) == list(range(40))
        if comm.rank == 0:
            assert np.frombuffer(win.tomemory(), "i8")[:298].tolist() == [40, 9, *[40] * 296]
