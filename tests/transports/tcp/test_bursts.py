"""A quick series of short frames shares packets, and none of them waits for its sender."""

import os
import socket
import struct

import pytest

from aiompi.leaf.memory import Span

from ..rig import frame

pytestmark = pytest.mark.parametrize("name", ["tcp"])
FRAMES = [frame(number, 8) for number in range(200)]
TCP_INFO = struct.Struct("144xI8xI")
"""``tcpi_notsent_bytes`` and ``tcpi_data_segs_out``."""


def unsent_and_packets(link):
    return TCP_INFO.unpack(link.vc.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160))


def send_burst(there, back):
    """Send `FRAMES`, to a kernel that delays its acknowledgements as it does in a dialogue."""
    spans = [(Span(header), Span(payload)) for header, payload in FRAMES]
    back.vc.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)
    for header, payload in spans:
        assert there.end.transport.send(there.vc, header, payload, 0, 8)


def test_a_burst_shares_packets_and_the_senders_poll_ends_it(rig):
    there, back = rig.pair()
    send_burst(there, back)
    there.end.poll()
    unsent, packets = unsent_and_packets(there)
    assert (unsent, there.vc.combining) == (0, False)
    assert packets < len(FRAMES) // 2
    rig.until(lambda: len(back.frames) == len(FRAMES))
    assert back.frames == FRAMES


def test_a_receiver_fetches_the_end_of_a_burst_from_a_sender_that_computes(rig):
    there, back = rig.pair()
    for _ in range(3):
        back.frames.clear()
        send_burst(there, back)
        while back.end.poll():
            pass
        assert back.end.transport.arm()
        assert unsent_and_packets(there)[0] == 0
        rig.until(lambda: len(back.frames) == len(FRAMES), [back.end])
        assert back.frames == FRAMES


def test_frames_with_polls_between_them_are_no_burst(rig):
    there, _ = rig.pair()
    for each in FRAMES[:8]:
        there.send(each)
        assert not there.vc.combining
        there.end.poll()


def test_a_vc_that_has_ended_does_not_write_to_the_next_owner_of_its_descriptor(rig):
    there, _ = rig.pair()
    one, other = socket.socketpair()
    number = there.vc.sock.fileno()
    there.end.transport.vc_destroy(there.vc)
    with one, other, socket.socket(fileno=os.dup2(one.fileno(), number)):
        assert not there.offer(FRAMES[0])
