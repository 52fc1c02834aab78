"""Which addresses a rank offers and tries. tests/cluster has them on real interfaces."""

import ipaddress
import socket

import pytest

from aiompi.transports.interfaces import Address, choose, own_addresses, worth_trying

OWN = [
    Address(name, ipaddress.ip_interface(value))
    for name, value in [
        ("lo", "127.0.0.1/8"),
        ("eth0", "10.0.0.1/24"),
        ("ib0", "10.1.0.1/16"),
        ("ib0", "fd00::1/64"),
        ("docker0", "172.17.0.1/16"),
    ]
]
over_tcp = pytest.mark.parametrize("name", ["tcp"])


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [
        (["all"], "10.0.0.1 10.1.0.1 fd00::1 172.17.0.1"),
        (["ib*", "eth0"], "10.1.0.1 fd00::1 10.0.0.1"),
        (["eth9", "10.1.0.0/16"], "10.1.0.1"),
        (["fd00::/8"], "fd00::1"),
        (["lo"], "127.0.0.1"),
    ],
)
def test_the_setting_picks_by_name_pattern_or_network(wanted, chosen):
    assert [str(each.value.ip) for each in choose(wanted, OWN)] == chosen.split()


def test_a_setting_that_picks_nothing_lists_what_there_is():
    with pytest.raises(ValueError, match=r"AIOMPI_INTERFACE=eth9 .* eth0 \(10.0.0.1/24\), ib0"):
        choose(["eth9"], OWN)


def test_our_own_addresses_are_not_tried_and_our_networks_come_first():
    theirs = ["192.0.2.7", "172.17.0.1", "172.17.0.9", "10.1.0.2"]
    assert worth_trying(theirs, OWN) == ["10.1.0.2", "192.0.2.7", "172.17.0.9"]


def test_loopback_is_among_the_real_interfaces():
    assert OWN[0] in own_addresses()


@over_tcp
def test_a_connect_gets_past_a_silent_a_closed_and_a_foreign_listener(rig, monkeypatch):
    caller, listener = rig.two_ends()
    another_job = rig.end(secret=b"another job's")
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        routes = [(socket.AF_INET, sock.getsockname()) for sock in (silent, closed)]
        routes += [caller.transport.address(end.card) for end in (another_job, listener)]
        monkeypatch.setattr(
            caller.transport.connection_manager, "transport", RedirectedTransport(caller, routes)
        )
        rig.connect(caller, listener)


class RedirectedTransport:
    """A transport that calls other addresses. A compiled one can't be patched."""

    def __init__(self, end, routes):
        self.transport = end.transport
        self.addresses = lambda card: list(routes)

    def __getattr__(self, name):
        return getattr(self.transport, name)
