"""A mistake raises at the origin with its numbers, and the target checks for itself too."""

import itertools

import numpy as np
import pytest

import aiompi as MPI
from aiompi.datatypes.buffers import NOTHING
from aiompi.leaf.memory import Span
from aiompi.rma import protocol
from aiompi.rma.accumulate import find_accumulate
from aiompi.rma.channel import as_payload
from aiompi.rma.target import parse
from aiompi.testing import simulate


async def refused(error_class, words, call, *arguments):
    async def attempt():
        await call(*arguments)

    with pytest.raises(MPI.MPIError, match=words) as caught:
        await attempt()
    assert caught.value.error_class == error_class


@pytest.mark.parametrize("kind", ["Allocate", "Create"])
async def test_bad_operations_raise_and_touch_nothing(each_transport, comm, made, kind):
    one, two, real = np.ones(1, "i8"), np.ones(2, "i8"), np.ones(1)
    wide = MPI.LONG.Create_vector(2, 1, 4).Commit()
    before = MPI.LONG.Create_vector(2, 1, -1).Commit()
    piled = MPI.LONG.Create_vector(2, 1, 0).Commit()
    async with made(comm, kind, 4) as w, w.win.locked(1, MPI.LOCK_SHARED) as win:
        for case in [
            (MPI.ERR_RMA_RANGE, "bytes 24 to 40 .* rank 1, which has 32", win.Put, two, 1, 3),
            (MPI.ERR_RMA_RANGE, "bytes 32 to 40", win.Fetch_and_op, one, one.copy(), 1, 4),
            (MPI.ERR_RMA_RANGE, "bytes 0 to 40", win.Get, two, 1, (0, 1, wide)),
            (MPI.ERR_RMA_RANGE, "bytes -8 to 8", win.Put, two, 1, (0, 1, before)),
            (MPI.ERR_RMA_RANGE, f"displacement {2**61}", win.Accumulate, one, 1, 2**61),
            (MPI.ERR_DISP, "displacement is -1", win.Put, one, 1, -1),
            (MPI.ERR_DISP, "displacement is 1.5", win.Put, one, 1, 1.5),
            (MPI.ERR_RANK, "target_rank=3", win.Put, one, 3),
            (MPI.ERR_RMA_SYNC, "no epoch is open on rank 2", win.Put, one, 2),
            (MPI.ERR_TRUNCATE, "16 bytes.*room for 8", win.Put, two, 1, (0, 1, MPI.LONG)),
            (MPI.ERR_TRUNCATE, "16 bytes.*room for 8", win.Get, one, 1, (0, 2, MPI.LONG)),
            (MPI.ERR_TYPE, "float64.*int64", win.Put, real, 1, (0, 1, MPI.LONG)),
            (MPI.ERR_TYPE, "overlap", win.Put, two, 1, (0, 1, piled)),
            (MPI.ERR_TYPE, "float64.*int64", win.Fetch_and_op, real, one, 1),
            (MPI.ERR_TYPE, "not MPI_DOUBLE", win.Compare_and_swap, real, real, real * 2, 1),
            (MPI.ERR_OP, "BOR is not defined for MPI_DOUBLE", win.Accumulate, real, 1, 0, MPI.BOR),
            (MPI.ERR_OP, "only predefined", win.Accumulate, one, 1, 0, MPI.Op.Create(max)),
            (MPI.ERR_OP, "op is 'sum'", win.Accumulate, one, 1, 0, "sum"),
            (MPI.ERR_COUNT, "has 2 elements", win.Fetch_and_op, two, two.copy(), 1),
            (MPI.ERR_BUFFER, "read-only", win.Get, b"12345678", 1),
            (MPI.ERR_RMA_SYNC, "locked rank 1 already", win.Lock, 1),
            (MPI.ERR_RMA_SYNC, "locked rank 1 already", win.locked(1).__aenter__),
            (MPI.ERR_RMA_SYNC, "rank 2 is not locked", win.Unlock, 2),
            (MPI.ERR_RMA_SYNC, "rank 2 is not locked", win.Flush, 2),
            *[(MPI.ERR_RMA_SYNC, r"\[1\] are", f) for f in (win.Fence, win.Lock_all, win.Free)],
            *[(MPI.ERR_RMA_SYNC, "no epoch", f) for f in (win.Complete, win.Wait, win.Unlock_all)],
            (MPI.ERR_LOCKTYPE, "lock_type is 7", win.Lock, 2, 7),
            (MPI.ERR_ASSERT, "assertion is 4096", win.Lock, 2, MPI.LOCK_SHARED, MPI.MODE_NOPUT),
            (MPI.ERR_RMA_FLAVOR, "not from Create_dynamic", win.Attach, one),
        ]:
            await refused(*case)
        await win.Flush(1)
        await comm.Barrier()
        assert not w.own.any()
    for call, *arguments in (win.Put, one, 1), (win.Lock, 1), (win.Free,), (win.tomemory,):
        await refused(MPI.ERR_WIN, "was freed", call, *arguments)


async def test_operations_outside_an_epoch_raise(each_transport, comm, made):
    async with made(comm, "Allocate", 4) as w:
        await w.win.Fence()
        await w.win.Put(b"x", 0)
        await refused(MPI.ERR_RMA_SYNC, "since the last Fence", w.win.Lock, 0)
        await w.win.Fence(MPI.MODE_NOSUCCEED)
        await refused(MPI.ERR_RMA_SYNC, "no epoch", w.win.Put, b"x", 0)
        async with w.win.locked(0):
            pass
        await refused(MPI.ERR_RMA_SYNC, "no epoch", w.win.Put, b"x", 0)


async def test_a_dynamic_window_refuses_what_is_not_attached(each_transport, comm, made):
    async with made(comm, "Create_dynamic", 400) as w:
        win, data = w.win, np.ones(400, "i8")
        await refused(MPI.ERR_RMA_ATTACH, "overlap", win.Attach, w.own[3:])
        await refused(MPI.ERR_RMA_ATTACH, "no attached memory", win.Detach, data)
        async with win.locked(1):
            words = f"rank 1 has no attached memory that holds addresses {w.at(1, 1)} to"
            request = await win.Rget(data, 1, w.at(1, 1))
            await refused(MPI.ERR_RMA_RANGE, words, request.Wait)
            await win.Flush(1)  # that error has been reported
            for call in win.Put, win.Accumulate:
                await call(data, 1, w.at(1, 1))
                await refused(MPI.ERR_RMA_RANGE, words, win.Flush, 1)
        await comm.Barrier()
        win.Detach(w.own)
        await win.Fence()
        await win.Put(data, 1, w.at(1))
        await refused(MPI.ERR_RMA_RANGE, "no attached memory", win.Fence)
        assert not w.own.any()


async def bad_constructors(comm):
    for constructor, good, bad, words in [
        (MPI.Win.Allocate, (8,), (-1,), "size is -1"),
        (MPI.Win.Allocate, (8,), (1 << 60,), "this host has"),
        (MPI.Win.Allocate_shared, (8,), (8, 0), "disp_unit is 0"),
        (MPI.Win.Create, (None,), (b"fixed",), "read-only"),
        (MPI.Win.Create, (None,), (np.zeros(4)[::2],), "not contiguous"),
        (MPI.Win.Allocate_shared, (8,), (8,), "different hosts"),
    ]:
        with pytest.raises(MPI.MPIError, match=words):
            await constructor(*(bad if comm.rank else good), comm=comm)
    with pytest.raises(MPI.MismatchError, match=r"rank 0 called Win\.Create, but rank 1"):
        await (MPI.Win.Allocate(8, comm=comm) if comm.rank else MPI.Win.Create(None, comm=comm))
    await comm.Barrier()


async def test_a_bad_constructor_fails_on_every_rank():
    await simulate(bad_constructors, ranks=2, hosts=2)


async def forged_requests(comm):
    memory = np.zeros(4, "i8")
    async with MPI.Win.Create(memory, comm=comm) as win:
        handler, data = win._window.handler, as_payload(Span(b"\1" * 16))
        add = protocol.ACCUMULATE | find_accumulate(MPI.SUM, MPI.LONG).code << protocol.CODE_SHIFT

        async def answer_to(tag, *fields):
            tag = handler.with_serial(tag)
            reply = handler.expect("forgery", 1, tag, None)
            handler.send("forgery", 1, tag, *(fields or (0, 0, NOTHING)), False)
            (await reply.wait()).check(None)

        for case in [
            (MPI.ERR_RMA_RANGE, "bytes 24 to 40", answer_to, protocol.PUT, 24, 16, data),
            (MPI.ERR_RMA_RANGE, "bytes -8 to 8", answer_to, add, -8, 16, data),
            (MPI.ERR_RMA_RANGE, "bytes 0 to 33", answer_to, protocol.GET, 0, 33, NOTHING),
            (MPI.ERR_INTERN, "16 bytes of data, where 8", answer_to, protocol.PUT, 0, 8, data),
            (
                MPI.ERR_RMA_RANGE,
                "its own datatype",
                answer_to,
                add | protocol.HAS_LAYOUT,
                0,
                16,
                data,
            ),
        ][: 5 * (comm.rank == 0)]:
            await refused(*case)
        if comm.rank == 0:
            handler.send("forgery", 1, protocol.LAYOUT, 0, 1, data, False)
            handler.send("forgery", 1, protocol.PUT | protocol.HAS_LAYOUT, 0, 16, data, False)
            await refused(MPI.ERR_TYPE, "malformed datatype", answer_to, protocol.FLUSH)
    assert not memory.any()


async def test_the_target_validates_every_request():
    await simulate(forged_requests, ranks=2, hosts=2)


def test_the_parser_accepts_only_what_is_consistent():
    accepted = 0
    numbers = (-(1 << 63), -1, 0, 3, 8, 16, 1 << 62)
    codes = (0, 1, 31, find_accumulate(MPI.SUM, MPI.LONG).code, (1 << 13) - 1)
    for kind, code, count, size in itertools.product(range(16), codes, numbers, numbers):
        try:
            order = parse(kind | code << protocol.CODE_SHIFT | protocol.WANTS_REPLY, 0, count, size)
        except MPI.MPIError:
            continue
        accepted += 1
        assert min(order.length, size) >= 0
        assert size in (0, count, 2 * count) or kind == protocol.LAYOUT
        assert order.update is None or count % order.update.unit == 0
    assert accepted > 20
