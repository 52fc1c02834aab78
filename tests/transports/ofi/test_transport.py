"""What is particular to the libfabric transport, seen from its table."""

import ipaddress
import os
import sys
from pathlib import Path

import pytest

from aiompi.config import OFI_FEATURES, OFI_REGISTRATION, Settings
from aiompi.leaf.memory import Span
from aiompi.transports import selection
from aiompi.transports.ofi import discovery, oob, providers
from aiompi.transports.ofi.remote_memory import KEY

from ..fabrics import FABRICS, MODES, RIGS, RXM
from ..rig import frame
from ..test_remote_memory import outcome, share

SEQUENCE_MASK = (1 << 30) - 1
each_fabric = pytest.mark.parametrize("name", FABRICS)
over_rxm = pytest.mark.parametrize("name", [e for e in FABRICS if e.values[0].endswith("rxm")])


def listening_addresses():
    """The IP addresses on which this process listens for TCP."""
    ours = {os.path.realpath(each).rpartition("/")[2] for each in Path("/proc/self/fd").iterdir()}
    for table in Path("/proc/self/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            fields = line.split()
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in ours:
                packed = bytes.fromhex(fields[1].partition(":")[0])
                yield ipaddress.ip_address(packed[::-1] if sys.byteorder == "little" else packed)


@each_fabric
def test_a_job_on_one_host_listens_on_loopback_only(rig):
    rig.pair()
    assert {str(address) for address in listening_addresses()} == {"127.0.0.1"}


@each_fabric
def test_the_settings_decide_what_is_in_use(rig):
    endpoint, asked = rig.end().transport.endpoint, RIGS[rig.name]
    known = providers.KNOWN[asked["ofi_provider"]].features
    off = set(asked.get("ofi_disable", ()))
    assert endpoint.provider == asked["ofi_provider"]
    assert endpoint.capabilities.features == known - off - ({"atomics"} if "rma" in off else set())
    assert endpoint.capabilities.registration >= set(asked.get("ofi_registration", ()))
    assert (endpoint.wait_descriptor is None) == ("wait_fd" not in known - off)
    assert bool(endpoint.regions) == ("local" in asked.get("ofi_registration", ()))


def test_ofi_modes_name_every_feature_and_rule():
    named = {name for mode in MODES.values() for text in mode.values() for name in text.split(",")}
    assert named - {"shm"} == {*OFI_FEATURES, *OFI_REGISTRATION}


def test_ofi_is_tried_unasked_only_between_hosts_and_only_on_hardware():
    assert selection.default_preference(4, 4) == ("shm", "tcp")
    assert selection.default_preference(4, 2) == ("shm", "ofi", "tcp")
    unasked = discovery.candidates(Settings())
    assert {"verbs;ofi_rxm", "efa", "cxi", "opx"} <= set(unasked)
    assert discovery.candidates(Settings(transports=("ofi",))) == (*unasked, "tcp", RXM)


@over_rxm
def test_a_provider_that_is_not_known_works_with_the_minimal_set(rig, monkeypatch):
    monkeypatch.delitem(providers.KNOWN, RXM)
    there, back = rig.pair()
    assert there.end.transport.endpoint.capabilities.features == providers.MINIMAL.features
    assert {str(address) for address in listening_addresses()} == {"127.0.0.1"}
    assert there.end.transport.offer_copy(there.vc, Span(bytes(1 << 20))) is None
    there.send(frame(1, 60_000))
    rig.until(lambda: back.frames)
    assert back.frames == [frame(1, 60_000)]


@over_rxm
def test_ends_with_different_settings_use_what_they_share(rig):
    plain = rig.end(ofi_message_size=256, ofi_buffer_size=1024, ofi_disable=("immediate", "rma"))
    links = rig.connect(rig.end(), plain)
    frames = [frame(size, size) for size in (0, 183, 184, 185, 20_000)]
    for link in links:
        link.send(*frames)
    rig.until(lambda: all(len(link.frames) == len(frames) for link in links))
    assert [link.frames for link in links] == [frames, frames]
    assert not plain.transport.reaches(plain.card | {"provider": "efa"})


@each_fabric
def test_early_arrivals_wait_their_turn_across_the_wrap_of_the_sequence(rig):
    there, back = rig.pair()
    first = back.vc.next_in = SEQUENCE_MASK - 1
    for number in 3, 1, 2:
        there.vc.next_out = (first + number) & SEQUENCE_MASK
        there.send(frame(number, 10**number))
    rig.until(lambda: len(back.vc.out_of_order) == 3)
    assert not back.frames
    there.vc.next_out = first
    there.send(frame(0, 1))
    rig.until(lambda: back.frames)
    assert back.frames == [frame(number, 10**number) for number in range(4)]


@over_rxm
def test_a_message_without_the_token_is_dropped(rig):
    there, back = rig.pair()
    token, sequence = there.vc.their_token, there.vc.next_out
    there.vc.their_token ^= 1
    there.send(frame(1, 10))
    there.vc.their_token, there.vc.next_out = token, sequence
    there.send(frame(2, 10))
    rig.until(lambda: back.frames)
    rig.settle()
    assert back.frames == [frame(2, 10)]


@over_rxm
def test_a_client_with_another_secret_gets_no_token(rig):
    listener = rig.end()
    link = rig.end(secret=b"another job's").call(listener)
    rig.until(lambda: listener.transport.oob.connection_manager.incoming)
    link.end.transport.vc_terminate(link.vc)  # or it would try again for seconds
    rig.until(lambda: link.calls)
    assert (link.calls, link.vc.their_token) == (["closed"], 0)
    assert not listener.links


@over_rxm
def test_keys_are_random_and_a_wrong_one_gives_a_named_error(rig):
    there, back, region, _ = share(rig, bytearray(b"private!"))
    keys = {KEY.unpack(back.end.transport.expose(Span(bytes(8))).key)[0] for _ in range(20)}
    assert len(keys) == 20
    assert max(keys) - min(keys) > 1 << 56
    key, base = KEY.unpack(region.key)
    remote = there.end.transport.reach(there.vc, KEY.pack(key ^ 1, base))
    failure = outcome(there, remote.read, 0, Span(result := bytearray(8)))
    assert failure.startswith(f"libfabric's {RXM} provider says: ")
    assert result == bytes(8)


@over_rxm
def test_a_peer_that_the_fabric_does_not_reach_is_given_up(rig, monkeypatch):
    monkeypatch.setattr(oob, "MAX_STALLED_PONGS", 1)
    caller, listener, gone = rig.end(), rig.end(), rig.end()
    gone.stop()
    listener.card = listener.card | {"name": gone.card["name"]}
    links = caller.call(listener), listener.to(caller)
    rig.until(lambda: all(link.calls for link in links))
    assert [link.calls for link in links] == [["closed"]] * 2
    assert f"it answers over TCP, but libfabric's {RXM} does not" in links[1].reason
