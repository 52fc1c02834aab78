"""What hardware providers do, by their man pages and source, staged on top of a real provider."""

import ctypes
import mmap
import os
from dataclasses import replace

import pytest

from aiompi.transports.ofi import abi, library, providers

from ..fabrics import RIGS, RXM
from ..rig import frame
from .test_transport import over_rxm

pytestmark = over_rxm
FI_REMOTE_CQ_DATA = 1 << 17
FORK_SAFETY = ("FI_EFA_FORK_SAFE", "CXI_FORK_SAFE", "CXI_FORK_SAFE_HP", "RDMAV_FORK_SAFE")


@pytest.fixture
def act_as(rig, monkeypatch):
    """Gives the real provider the row of another, and replaces some of its calls."""

    def act_as(provider, **calls):
        row, real = providers.KNOWN.get(provider, providers.MINIMAL), abi.function
        monkeypatch.setitem(providers.KNOWN, RXM, replace(row, over_ip=True))

        def function(fid, name, **options):
            call = real(fid, name, **options)
            return (lambda *arguments: calls[name](call, *arguments)) if name in calls else call

        monkeypatch.setattr(abi, "function", function)

    return act_as


def check_traffic(rig, links):
    frames = [frame(number, size) for number, size in enumerate([0, 8, 16_000, 60_000] * 4)]
    for link in links:
        link.send(*frames)
    rig.until(lambda: all(len(link.frames) == len(frames) for link in links))
    assert [link.frames for link in links] == [frames, frames]


@pytest.mark.parametrize(
    ("provider", "release", "order"),
    [
        ("opx", (1, 22), ["enable"]),
        ("efa", (1, 18), ["option", "enable"]),
        ("efa", (1, 19), ["enable", "option"]),
        ("efa", (1, 22), ["enable", "option"]),
        ("efa", (2, 0), ["option", "enable"]),
        ("cxi", (1, 22), ["option", "enable"]),
    ],
)
def test_the_multi_receive_option_is_set_when_the_provider_can_take_it(
    rig, act_as, monkeypatch, provider, release, order
):
    seen = []

    def control(call, fid, command, argument):
        seen.extend(["enable"] * (command == abi.FI_ENABLE))
        return call(fid, command, argument)

    def set_option(call, *arguments):
        seen.append("option")
        return call(*arguments)

    loaded = library.load(RIGS[rig.name]["libfabric"])
    monkeypatch.setattr(loaded, "release", release, raising=False)
    act_as(provider, fi_control=control, fi_setopt=set_option)
    rig.end()
    assert seen == order


@pytest.mark.parametrize("provider", ["psm2", "psm3", "unknown"])
def test_a_sleeping_rank_wakes_though_the_wait_descriptor_is_never_signalled(rig, act_as, provider):
    silent, other_end = os.pipe()

    def control(call, fid, command, argument):
        code = call(fid, command, argument)
        if command == abi.FI_GETWAIT:
            argument._obj.value = silent
        return code

    act_as(provider, fi_control=control, fi_trywait=lambda *_: 0)
    with open(silent), open(other_end):
        there, back = rig.pair()
        rig.until(lambda: not (there.vc.progress_check.running or back.vc.progress_check.running))
        rig.until(back.end.transport.arm, patient=True)
        there.send(frame(1, 10))
        there.flush()
        assert back.end.is_woken()


@pytest.mark.parametrize("peer_has_immediate_data", [True, False])
def test_a_provider_may_flag_immediate_data_on_every_receive(rig, act_as, peer_has_immediate_data):
    def read(call, queue, entries, room):
        count = call(queue, entries, room)
        address = ctypes.cast(entries, ctypes.c_void_p).value
        for entry in (abi.fi_cq_data_entry * max(count, 0)).from_address(address):
            entry.flags |= FI_REMOTE_CQ_DATA * bool(entry.flags & abi.FI_RECV)
        return count

    act_as("opx", fi_cq_read=read)
    peer = rig.end(ofi_disable=() if peer_has_immediate_data else ("immediate",))
    check_traffic(rig, rig.connect(rig.end(), peer))


@pytest.mark.parametrize(
    ("given", "loaded_with"),
    [({}, ["1", "1", "1", "1"]), ({"FI_EFA_FORK_SAFE": "0"}, ["0", "1", "1", None])],
)
def test_providers_start_with_fork_safety_on(name, monkeypatch, given, loaded_with):
    seen = []
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(
        library.Library, "_list_providers", lambda _: seen.extend(map(os.environ.get, FORK_SAFETY))
    )
    library.Library(RIGS[name]["libfabric"])
    assert seen == loaded_with


def test_registered_buffers_share_no_page_with_what_a_forked_child_needs(rig):
    there, _ = links = rig.pair(ofi_registration=("local",))
    check_traffic(rig, links)
    registered = there.end.transport.endpoint.regions.values()
    assert len(registered) > 1
    assert {memory.address % mmap.PAGESIZE for memory in registered} == {0}


@pytest.mark.parametrize(("has", "asked"), [((1, 17), 17), ((1, 18), 18), ((2, 5), 18)])
def test_the_api_that_gives_efa_its_rdma_is_asked_for_where_the_library_has_it(
    name, monkeypatch, has, asked
):
    path, versions = RIGS[name]["libfabric"], []
    library.load(path)
    exports = ctypes.CDLL(path)
    exports.fi_version = lambda: has[0] << 16 | has[1]
    exports.fi_getinfo = lambda version, *_: versions.append(version) or -abi.FI_ENODATA
    monkeypatch.setattr(ctypes, "CDLL", lambda _: exports)
    library.Library(path)
    assert versions == [1 << 16 | asked]
