"""What hardware does and software providers seldom do, staged on top of a real provider."""

import ctypes
import struct

import pytest

from aiompi.leaf.memory import Span
from aiompi.transports.ofi import abi, discovery, endpoint, oob, transport
from aiompi.transports.ofi.library import FabricError

from ..rig import frame
from ..test_remote_memory import share
from .test_transport import over_rxm

pytestmark = over_rxm
UNREACHED = "it answers over TCP, but libfabric's"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(oob, "MAX_STALLED_PONGS", 3)
    monkeypatch.setattr(oob, "PING_INTERVAL", 0.002)


def answer_once(holder, name, answer):
    """The next call of an attribute is ``answer``'s."""
    real = getattr(holder, name)

    def stand_in(*arguments):
        setattr(holder, name, real)
        return answer(*arguments)

    setattr(holder, name, stand_in)


def stage_error(end, context=0):
    entry = abi.fi_cq_err_entry(op_context=context, err=5)
    answer_once(end.transport, "read_queue", lambda *_: -abi.FI_EAVAIL)
    answer_once(end.transport.endpoint, "read_error", lambda: (entry, "staged"))


def copy_between(there, back, source):
    """Both ends of a copy that has started, and where it lands."""
    offer = there.end.transport.offer_copy(there.vc, Span(source))
    copy, room = (
        back.end.transport.accept_copy(back.vc, offer.handle, len(source)),
        bytearray(source),
    )
    room[:] = bytes(len(room))
    copy.aim(Span(room))
    return offer, copy, room


def test_an_entry_that_only_releases_a_buffer_is_no_message(rig):
    there, back = rig.pair()
    pool, posted = back.end.transport.pool, []
    entry = struct.pack("5Q", pool.first_context, abi.FI_MULTI_RECV, 64, 0, 0)

    def release(_queue, entries, _count):
        ctypes.memmove(entries, entry, len(entry))
        return 1

    answer_once(back.end.transport, "read_queue", release)
    answer_once(pool, "_post", lambda index: posted.append(index) or 0)
    there.send(frame(1, 10))
    rig.until(lambda: back.frames)
    assert (posted, back.frames) == ([0], [frame(1, 10)])


@pytest.mark.parametrize("told", ["sender", "receiver"])
def test_a_lost_message_ends_its_vc_and_no_other(rig, impatient, monkeypatch, told):
    monkeypatch.setattr(oob, "MAX_STALLED_PONGS", 10**6)
    there, back = rig.pair()
    end = there.end if told == "sender" else back.end
    bystanders = rig.connect(end, rig.end())
    monkeypatch.setattr(oob, "MAX_STALLED_PONGS", 3)
    answer_once(there.vc, "inject", lambda *_: 0)
    there.send(frame(1, 8), frame(2, 8))
    stage_error(end, 0 if told == "sender" else end.transport.pool.first_context)
    rig.until(lambda: "closed" in there.calls and "closed" in back.calls)
    assert UNREACHED in (there if told == "sender" else back).reason
    assert not back.frames
    rig.until(lambda: not bystanders[0].vc.progress_check.running)
    assert [link.calls for link in bystanders] == [["opened"]] * 2


def refuse_sends(link):
    link.vc.inject = lambda *_: -abi.FI_EAGAIN
    calls = link.end.transport.endpoint.calls
    real, link.refusing = calls["fi_senddata"], True
    calls["fi_senddata"] = lambda *each: -abi.FI_EAGAIN if link.refusing else real(*each)
    link.end.transport.free_send_buffers.clear()


def test_a_post_that_is_refused_for_ever_ends_the_vc(rig, monkeypatch):
    there, _ = rig.pair()
    monkeypatch.setattr(oob, "MAX_STALLED_PONGS", 1)
    refuse_sends(there)
    there.send(frame(1, 8))
    rig.until(lambda: "closed" in there.calls)
    assert UNREACHED in there.reason


def test_a_peer_that_does_not_poll_is_not_given_up(rig, monkeypatch):
    there, back = rig.pair()
    monkeypatch.setattr(oob, "MAX_STALLED_PONGS", 1)
    monkeypatch.setattr(oob, "PING_INTERVAL", 0)
    refuse_sends(there)
    there.send(frame(1, 8))
    rig.until(lambda: not there.end.alarms, [there.end], patient=True)
    there.refusing = False
    rig.until(lambda: back.frames and not there.vc.progress_check.running)
    assert (there.calls, back.frames) == (["opened"], [frame(1, 8)])


def test_a_send_wakes_a_rank_that_sleeps(rig):
    there, _ = rig.pair()
    rig.until(lambda: not there.end.alarms and there.end.transport.arm(), patient=True)
    there.send(frame(1, 8), frame(2, 8))
    assert len(there.end.alarms) == 1


def test_a_rank_sleeps_on_a_timer_if_trywait_fails(rig):
    end = rig.end()
    end.transport.endpoint.try_wait = lambda: -abi.FI_ENOSYS
    assert end.transport.arm()
    assert end.is_woken()


def test_more_tagged_chunks_than_receive_slots_cross_both_ways(rig):
    links = rig.pair(ofi_disable=("rma",), ofi_chunk_size=64)
    source = frame(1, 256)[1]
    count = links[0].end.transport.endpoint.receive_slots // 4 + 10
    copies = [copy_between(*pair, source) for pair in (links, links[::-1]) for _ in range(count)]
    for _, copy, room in copies:
        rig.until(lambda copy=copy: copy.copied() == len(source))
        assert room == source


def test_the_end_of_a_vc_takes_back_its_tagged_receives(rig):
    there, back = rig.pair(ofi_disable=("rma",))
    room = copy_between(there, back, bytes(100))[1:]
    back.end.transport.vc_destroy(back.vc)
    room[0].release()
    rig.until(lambda: not back.end.transport.pending, [back.end])
    rig.until(lambda: not back.end.alarms, [back.end], patient=True)
    room[1].clear()  # refused while anything has a view of it


def test_memory_stays_registered_while_the_provider_has_a_transfer(rig):
    end, owner = rig.end(ofi_registration=("local",)), rig.end()
    there, _ = rig.connect(end, owner)
    remote = end.transport.reach(there.vc, owner.transport.expose(Span(bytes(8))).key)
    regions, failures = end.transport.endpoint.regions, []
    before = set(regions)
    remote.read(0, Span(bytearray(8)), failures.append)
    (region,) = set(regions) - before
    end.transport.vc_destroy(there.vc)
    end.ring_alarms()
    assert failures == ["the connection was cut"]
    assert region in regions
    rig.until(lambda: region not in regions)


def test_a_key_that_is_in_use_is_drawn_again(rig, monkeypatch):
    end, draws = rig.end(), iter([5, 5, 6])
    monkeypatch.setattr(endpoint, "random_bits", lambda _bits: next(draws))
    assert [end.transport.expose(Span(bytes(8))).memory.key for _ in range(2)] == [5, 6]


def test_a_message_that_cannot_be_registered_ends_its_vc_and_names_the_limit(rig):
    there, _ = rig.pair(ofi_registration=("local",))
    there.end.transport.free_send_buffers.clear()
    there.end.transport.endpoint._register = lambda *_: -abi.FI_ENOMEM
    there.send(frame(1, 5000))
    rig.until(lambda: "closed" in there.calls)
    assert "ulimit -l" in there.reason


def test_an_error_has_the_providers_own_account(rig, monkeypatch):
    real, end = abi.function, rig.end()

    def read_error(_queue, entry, _flags):
        entry._obj.err, entry._obj.prov_errno = 5, abi.FI_ENOKEY

    monkeypatch.setattr(
        abi, "function", lambda fid, name: read_error if "readerr" in name else real(fid, name)
    )
    assert end.transport.endpoint.read_error()[1].endswith("error 5 (Required key not available)")


def test_an_endpoint_that_regions_keep_busy_is_closed_after_them(rig, monkeypatch):
    end, real, closed = share(rig, bytearray(8))[1].end, abi.function, []
    fid, regions = end.transport.endpoint.fid, set(end.transport.endpoint.regions)

    def close(each):
        if each == fid and not regions <= set(closed):
            return -abi.FI_EBUSY
        closed.append(each)
        return real(each, "fi_close")(each)

    with monkeypatch.context() as patch:
        patch.setattr(abi, "function", lambda *_: close)
        end.stop()
    assert closed[len(regions)] == fid


def test_hardware_that_cannot_be_opened_is_not_passed_over_in_silence(rig, monkeypatch, caplog):
    monkeypatch.setattr(discovery, "HARDWARE", ("udp",))
    with pytest.raises(FabricError):
        rig.end(ofi_provider="")
    assert not caplog.text
    monkeypatch.setattr(transport, "HARDWARE", ("udp",))
    with pytest.raises(FabricError):
        rig.end(ofi_provider="")
    assert "has fabric hardware, but it can't be used" in caplog.text
    assert "tried udp (it has no reliable-datagram endpoint" in caplog.text
