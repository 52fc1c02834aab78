"""The first chunk of a large message follows its RTS at once, on a provider whose row says so."""

from dataclasses import replace

import pytest

from aiompi.leaf.memory import Span
from aiompi.transports.ofi import providers

from ..fabrics import RXM
from ..rig import frame
from .test_transport import over_rxm

pytestmark = over_rxm
CHUNK = 4096


@pytest.fixture
def links(rig, monkeypatch):
    monkeypatch.setitem(providers.KNOWN, RXM, replace(providers.KNOWN[RXM], eager_chunk=True))
    return rig.pair()


def offer(there, data):
    copy = there.end.transport.offer_copy(there.vc, Span(data))
    there.send(frame(0, 0))  # as the core's RTS would
    return copy


def accept(back, handle, nbytes):
    copy, room = back.end.transport.accept_copy(back.vc, handle, nbytes), bytearray(nbytes)
    copy.aim(Span(room))
    return copy, room


@pytest.mark.parametrize(("nbytes", "requests"), [(100, 0), (CHUNK, 0), (2 * CHUNK + 1, 2)])
def test_a_receive_that_was_waiting_does_not_request_the_first_chunk(rig, links, nbytes, requests):
    there, back = links
    for number in range(3):
        data, taken, sent_before = frame(number, nbytes)[1], [], back.vc.next_out
        sending = offer(there, data)
        back.on_frame = lambda t=taken, s=sending: t.extend(accept(back, s.handle, nbytes))
        rig.until(lambda taken=taken: taken and taken[0].copied() == nbytes)
        assert (taken[1], back.vc.next_out - sent_before) == (data, requests)
        taken[0].release()
        sending.release()


def test_a_chunk_that_no_receive_takes_is_discarded_and_sent_again(rig, links):
    there, back = links
    payloads = [frame(number, 3 * CHUNK)[1] for number in range(3)]
    offers = [offer(there, data) for data in payloads]
    rig.until(lambda: len(back.frames) == 3 and back.vc.transfers.eager_chunk is None)
    rig.until(lambda: not (there.vc.posted or back.vc.posted))
    for sending, data in zip(offers[::-1], payloads[::-1], strict=True):
        copy, room = accept(back, sending.handle, len(data))
        rig.until(lambda copy=copy: copy.copied() == 3 * CHUNK)
        assert room == data


def test_the_chunk_of_a_cancelled_send_is_not_taken_for_the_next_with_its_handle(rig, links):
    there, back = links
    cancelled, data = offer(there, bytes(CHUNK)), frame(1, CHUNK)[1]
    cancelled.release()
    assert offer(there, data).handle == cancelled.handle
    rig.until(lambda: len(back.frames) == 2)
    copy, room = accept(back, cancelled.handle, CHUNK)
    rig.until(lambda: copy.copied() == CHUNK and not (there.vc.posted or back.vc.posted))
    assert room == data


def test_no_chunk_is_eager_after_an_exchange_and_none_from_before_is_taken(rig, links):
    there, back = links
    cancelled, crossing = offer(there, bytes(CHUNK)), offer(back, bytes(CHUNK))
    rig.until(lambda: there.frames, [there.end])
    received, _ = accept(there, crossing.handle, CHUNK)
    rig.until(lambda: received.copied() == CHUNK, [there.end])
    received.release()
    cancelled.release()
    data, taken, sent_before = frame(1, CHUNK)[1], [], back.vc.next_out
    assert offer(there, data).handle == cancelled.handle
    back.on_frame = lambda: back.frames[1:] and taken.extend(accept(back, cancelled.handle, CHUNK))
    rig.until(lambda: taken and taken[0].copied() == CHUNK)
    assert (taken[1], back.vc.next_out - sent_before) == (data, 1)
