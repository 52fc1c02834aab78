"""Large messages between neighbours are copied once, and still arrive where that is forbidden."""

import ctypes
import itertools
import os
import platform
import random
import struct

import numpy as np
import pytest

import aiompi
from aiompi.leaf.memory import Span

from ..rig import needs_leaf

pytestmark = needs_leaf
on_shm = pytest.mark.parametrize("name", ["shm"])
DATA = random.Random(1).randbytes(10_000)
LARGE = 3_000_001
COPY_CALLS = {"x86_64": (310, 311), "aarch64": (270, 271)}.get(platform.machine())


@pytest.fixture(autouse=True)
def _needs_permission():
    from aiompi.leaf.shared import address, copy_across

    try:
        copy_across(os.getpid(), Span(bytearray(1)), address(Span(DATA)), 0, 1, False)
    except OSError as error:
        pytest.skip(f"this system forbids copies between processes: {error}")


def begin_copy(rig, source, target):
    there, back = rig.pair(slice_size=1024)
    sending = there.end.transport.offer_copy(there.vc, Span(source))
    receiving = back.end.transport.accept_copy(back.vc, sending.handle, len(source))
    receiving.aim(Span(target))
    return sending, receiving


@on_shm
@pytest.mark.parametrize("workers", [[0], [1], [0, 1]], ids=["sender", "receiver", "both"])
def test_either_end_or_both_can_do_the_copying(rig, workers):
    target = bytearray(len(DATA))
    ends = begin_copy(rig, DATA, target)
    while sum(ends[worker].step() for worker in workers):
        assert target[: ends[0].copied()] == DATA[: ends[0].copied()]
    assert [end.copied() for end in ends] == [len(DATA)] * 2
    assert target == DATA


@on_shm
def test_the_ends_of_a_long_copy_never_write_to_one_huge_page(rig):
    source = np.arange(10 << 17)
    target = np.zeros_like(source)
    there, back = rig.pair(slice_size=512 << 10)
    sending = there.end.transport.offer_copy(there.vc, Span(source))
    receiving = back.end.transport.accept_copy(back.vc, sending.handle, source.nbytes)
    receiving.aim(Span(target))
    assert not sending.has_begun()
    for end in itertools.cycle([sending, receiving]):
        assert end.step()
        assert sending.has_begun()
        if end.copied() == source.nbytes:
            break
        assert (target.ctypes.data + end.copied()) % (2 << 20) == 0
    assert np.array_equal(target, source)


@on_shm
def test_a_paused_end_is_left_alone_and_can_turn_to_other_memory(rig):
    first, second = bytearray(len(DATA)), bytearray(len(DATA))
    sending, receiving = begin_copy(rig, DATA, first)
    assert sending.step()
    receiving.pause()
    assert not receiving.in_flight()
    assert not sending.step()
    assert not receiving.step()
    done = receiving.copied()
    receiving.aim(Span(second))
    while sending.step():
        pass
    assert first == DATA[:done] + bytes(len(DATA) - done)
    assert second == bytes(done) + DATA[done:]


@on_shm
def test_offers_run_out_and_come_back_on_release(rig):
    there, _ = rig.pair()
    offers = list(iter(lambda: there.end.transport.offer_copy(there.vc, Span(DATA)), None))
    assert len({offer.handle for offer in offers}) == len(offers) > 1
    offers[3].release()
    assert there.end.transport.offer_copy(there.vc, Span(DATA)).copied() == 0


@on_shm
@pytest.mark.parametrize("handle", [0, -1, 65535])
def test_a_handle_that_names_no_offer_is_declined(rig, handle):
    _, back = rig.pair()
    assert back.end.transport.accept_copy(back.vc, handle, 10) is None


@on_shm
@pytest.mark.parametrize("begun", [False, True])
def test_the_sender_can_decline_a_copy_until_it_has_begun(rig, begun):
    target = bytearray(len(DATA))
    sending, receiving = begin_copy(rig, DATA, target)
    assert not begun or receiving.step()
    sending.decline()
    while receiving.step():
        pass
    assert (receiving.copied(), target) == ((len(DATA), DATA) if begun else (-1, bytes(len(DATA))))


@on_shm
def test_a_copy_is_an_exchange_while_as_much_is_offered_in_return(rig):
    there, back = rig.pair()

    def is_exchange():
        offer = there.end.transport.offer_copy(there.vc, Span(DATA))
        return back.end.transport.accept_copy(back.vc, offer.handle, len(DATA)).is_exchange()

    back.end.transport.offer_copy(back.vc, Span(DATA[:100]))
    assert not is_exchange()
    in_return = back.end.transport.offer_copy(back.vc, Span(DATA))
    assert is_exchange()
    in_return.release()
    assert not is_exchange()


@on_shm
def test_a_pair_uses_the_way_that_was_faster_in_its_last_trial(rig):
    from aiompi.transports.shm import direct

    there, back = rig.pair()

    def prefers_frames(arrives_by_frames, data=DATA):
        """A message that takes the other way never arrives."""
        sending = there.end.transport.offer_copy(there.vc, Span(data))
        receiving = back.end.transport.accept_copy(back.vc, sending.handle, len(data))
        frames, on_arrival = receiving.is_slow(), receiving.start_timer()
        if on_arrival and frames == arrives_by_frames:
            on_arrival()
        sending.release()
        return frames

    def runs(arrives_by_frames, messages):
        answers = [prefers_frames(arrives_by_frames) for _ in range(messages)]
        return [(frames, len(list(run))) for frames, run in itertools.groupby(answers)]

    assert runs(False, 168) == [(False, 32), (True, 4), (False, 128), (True, 4)]
    assert runs(True, 552) == [(False, direct.LONGEST_INTERVAL), (True, 4 + 32), (False, 4)]
    assert prefers_frames(True)
    assert not prefers_frames(True, DATA * 2)
    assert runs(False, 163) == [(True, 127), (False, 4 + 32)]


async def exchange_until_frames_are_used(comm):
    peer, ramp, number = 1 - comm.rank, np.arange(30_001), 0
    while not await comm.allreduce(aiompi.stats()["shm.p2p.data_buffers"], aiompi.MIN):
        number += 2
        await comm.Sendrecv_replace(data := ramp + number + comm.rank, peer, source=peer)
        assert np.array_equal(data, ramp + number + peer)
    return aiompi.stats()["shm.p2p.single_copy_sends"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="both ranks must poll at once")
async def test_waiting_ranks_try_frames_in_place_of_direct_copies():
    assert min(await aiompi.run_ranks(exchange_until_frames_are_used, 2, transport="shm")) >= 32


async def pass_large_messages(comm):
    """Three each way. Returns how many of this rank's went by a single copy."""
    expected = np.random.default_rng(1).integers(0, 256, LARGE, np.uint8)
    for number in range(6):
        if comm.rank == number % 2:
            await comm.Send(expected + number, 1 - comm.rank)
        else:
            await comm.Recv(received := np.zeros_like(expected), 1 - comm.rank)
            assert np.array_equal(received, expected + number)
    await comm.barrier()
    stats = aiompi.stats()
    assert stats["shm.p2p.bytes"] == 3 * LARGE
    assert stats["shm.p2p.single_copy_bytes"] == stats["shm.p2p.single_copy_sends"] * LARGE
    return stats["shm.p2p.single_copy_sends"]


@pytest.mark.ranks(2, transport="shm")
async def test_large_messages_go_by_a_single_copy(comm):
    assert await pass_large_messages(comm) == 3


@pytest.mark.ranks(2, transport="shm", env={"AIOMPI_SINGLE_COPY": "0"})
async def test_large_messages_go_through_the_ring_when_single_copy_is_off(comm):
    assert await pass_large_messages(comm) == 0


def forbid_copies():
    """Have the kernel refuse this process's copies, as a container's seccomp profile may."""
    load, jump_if_equal, answer, allow, eperm = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50001
    program = [
        (load, 0, 0, 0),
        (jump_if_equal, 2, 0, COPY_CALLS[0]),
        (jump_if_equal, 1, 0, COPY_CALLS[1]),
        (answer, 0, 0, allow),
        (answer, 0, 0, eperm),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    libc = ctypes.CDLL(None)
    seccomp = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
    no_new_privileges, as_filter, for_all_threads = 38, 1, 1
    assert libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    assert libc.syscall(*map(ctypes.c_long, (seccomp, as_filter, for_all_threads)), header) == 0


async def pass_while_forbidden(comm, forbidden):
    if comm.rank in forbidden:
        forbid_copies()
    return await pass_large_messages(comm)


@pytest.mark.skipif(COPY_CALLS is None, reason="the system calls' numbers are not known here")
@pytest.mark.parametrize("forbidden", [[0, 1], [1]], ids=["both", "one"])
async def test_large_messages_arrive_when_the_kernel_refuses_the_copy(forbidden):
    single_copies = await aiompi.run_ranks(pass_while_forbidden, 2, forbidden, transport="shm")
    assert single_copies == [0, 0] or len(forbidden) == 1
