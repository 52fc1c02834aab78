"""A bad argument sends nothing, and a bad message fails one operation only."""

import threading

import numpy as np
import pytest

import aiompi as MPI

alone = pytest.mark.ranks(1, timeout=20)
SIZES = [16, 200_000]


def read_only():
    array = np.zeros(4)
    array.flags.writeable = False
    return array


async def assert_refused(call, kind, error_class, *words):
    with pytest.raises(kind) as caught:
        await call
    assert isinstance(caught.value, MPI.MPIError)
    assert caught.value.Get_error_class() == error_class
    assert [word for word in words if word not in str(caught.value)] == []


@alone
async def test_every_send_refuses_a_bad_rank_or_tag(comm):
    names = ["Send", "Ssend", "Bsend", "Isend", "Issend", "Ibsend", "Sendrecv"]
    for name in [*names, *map(str.lower, names), "Rsend", "Irsend", "Isendrecv"]:
        send = getattr(comm, name)
        await assert_refused(send(b"", 5), ValueError, MPI.ERR_RANK, name, "dest=5", "0 to 0")
        await assert_refused(send(b"", MPI.ANY_SOURCE), ValueError, MPI.ERR_RANK, "dest=-2")
        await assert_refused(send(b"", 0.5), TypeError, MPI.ERR_RANK, "0.5", "int")
        await assert_refused(send(b"", 0, MPI.ANY_TAG), ValueError, MPI.ERR_TAG, "tag=-1", "0 to")
        await assert_refused(send(b"", 0, 2**63), ValueError, MPI.ERR_TAG, str(2**63))
        await assert_refused(send(b"", 0, "a"), TypeError, MPI.ERR_TAG, "'a'", "int")
    assert not comm.iprobe()


@alone
async def test_every_receive_refuses_a_bad_rank_or_tag(comm):
    for receive in [comm.recv, comm.irecv, comm.Recv, comm.Irecv]:
        await assert_refused(receive(None, 1), ValueError, MPI.ERR_RANK, "source=1", "ANY_SOURCE")
        await assert_refused(receive(None, 2**70), ValueError, MPI.ERR_RANK, str(2**70))
        await assert_refused(receive(None, 0, -7), ValueError, MPI.ERR_TAG, "tag=-7", "ANY_TAG")
    for probe in [comm.probe, comm.mprobe]:
        await assert_refused(probe(None), TypeError, MPI.ERR_RANK, "None")
    for plain in [comm.iprobe, comm.improbe, comm.messages, comm.discard, comm.transport]:
        with pytest.raises(ValueError, match="=9"):
            plain(9)
    for make in [comm.Send_init, comm.Bsend_init, comm.Recv_init]:
        with pytest.raises(ValueError, match="=9"):
            make(bytearray(1), 9)


@alone
async def test_numpy_integers_are_ranks_and_tags(comm):
    await comm.send("fine", np.int64(0), np.uint8(3))
    assert await comm.recv(source=np.int32(0), tag=np.int64(3)) == "fine"


@alone
async def test_a_bad_buffer_is_named_with_what_would_do(comm):
    four = np.zeros(4)
    for spec, kind, error_class, *words in [
        ("text", TypeError, MPI.ERR_BUFFER, "str", "lower-case"),
        ([1, 2, 3], TypeError, MPI.ERR_BUFFER, "list", "[buf, count, datatype]"),
        (np.array([None]), TypeError, MPI.ERR_BUFFER, "object", "lower-case"),
        (MPI.IN_PLACE, ValueError, MPI.ERR_BUFFER, "IN_PLACE"),
        ([four, 5, MPI.DOUBLE], ValueError, MPI.ERR_COUNT, "count 5", "holds 4"),
        ([four, -1, MPI.DOUBLE], ValueError, MPI.ERR_COUNT, "-1", "0 or more"),
        ([four, 1.5, MPI.DOUBLE], TypeError, MPI.ERR_COUNT, "1.5"),
        ([four, 2, 3, MPI.DOUBLE], ValueError, MPI.ERR_COUNT, "offset 3"),
        ([bytearray(7), MPI.INT], ValueError, MPI.ERR_COUNT, "7 bytes"),
        ([four, 4, MPI.DATATYPE_NULL], TypeError, MPI.ERR_TYPE, "DATATYPE_NULL"),
        ([four, "nonsense"], ValueError, MPI.ERR_TYPE, "nonsense"),
    ]:
        await assert_refused(comm.Send(spec, 0), kind, error_class, *words)
        await assert_refused(comm.Irecv(spec, 0), kind, error_class, *words)
    assert not comm.iprobe()


@alone
async def test_a_read_only_receive_buffer_consumes_and_sends_nothing(comm):
    await comm.send("kept", 0)
    for room in [b"abcd", read_only(), read_only()[::2], memoryview(b"abcd"), np.float64(1)]:
        await assert_refused(comm.Recv(room), ValueError, MPI.ERR_BUFFER, "read-only", "writable")
        await assert_refused(comm.Sendrecv(b"x", 0, 0, room), ValueError, MPI.ERR_BUFFER)
    assert await comm.recv() == "kept"
    assert not comm.iprobe()


@alone
async def test_other_bad_arguments_are_named(comm):
    await assert_refused(comm.recv(status=[]), TypeError, MPI.ERR_ARG, "status=[]", "Status")
    await assert_refused(MPI.Request.Waitall([3]), TypeError, MPI.ERR_REQUEST, "3")
    await assert_refused(MPI.Request.Waitall(MPI.REQUEST_NULL), TypeError, MPI.ERR_REQUEST, "list")
    await assert_refused(MPI.COMM_NULL.send(1, 0), ValueError, MPI.ERR_COMM, "COMM_NULL")
    with pytest.raises(ValueError, match="ttl=-1"):
        comm.discard(ttl=-1)


@pytest.mark.parametrize("posted", [True, False], ids=["posted", "unexpected"])
async def test_truncation_writes_nothing_and_the_next_message_arrives(comm, each_protocol, posted):
    for size in SIZES:
        if comm.rank == 0:
            await comm.barrier()
            await comm.Send(b"x" * size, 1, 4)
            await comm.send("next", 1, 4)
            continue
        memory = bytearray(2 * size)
        room = memoryview(memory)[: size - 1]
        request = await comm.Irecv(room, 0) if posted else None
        await comm.barrier()
        if not posted:
            await comm.probe(0)
            request = await comm.Irecv(room, 0)
        words = ["Irecv", "rank 0", "rank 1", "tag 4", str(size), str(size - 1)]
        await assert_refused(request, MPI.TruncateError, MPI.ERR_TRUNCATE, *words)
        assert await comm.recv(source=0) == "next"
        assert memory == bytes(2 * size)


async def test_a_wrong_element_type_fails_that_receive_only(comm, each_protocol):
    for size in SIZES:
        if comm.rank == 0:
            await comm.Ssend(np.ones(size), 1, 4)
            await comm.Send(np.ones(size), 1)
            await comm.send([1.0] * size, 1)
            await comm.send("next", 1)
            continue
        room, mismatch = np.zeros(size, "i8"), (MPI.MismatchError, MPI.ERR_TYPE)
        await assert_refused(comm.Recv(room), *mismatch, "float64", "int64", "rank 0", "tag 4")
        await assert_refused(comm.recv(), *mismatch, "Send with Recv")
        await assert_refused(comm.Recv(room), *mismatch, "Python object")
        assert await comm.recv() == "next"
        assert not room.any()


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


async def test_an_object_that_pickle_refuses_fails_that_operation_only(comm, each_transport):
    if comm.rank == 0:
        for send in [comm.send, comm.isend, comm.bsend]:
            await assert_refused(send([threading.Lock()], 1), TypeError, MPI.ERR_TYPE, "lock")
        await comm.send(Unloadable(), 1, 3)
        await comm.send("next", 1)
        return
    with pytest.raises(MPI.MPIError, match="not a number") as caught:
        await comm.recv()
    assert (caught.value.source, caught.value.tag) == (0, 3)
    assert isinstance(caught.value.__cause__, ValueError)
    assert await comm.recv() == "next"
