"""Finds this host's addresses from its interfaces. Its name may resolve to 127.0.1.1, so is not
used.
"""

import asyncio
import contextlib
import ctypes
import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from aiompi._util.sockets import family_of
from aiompi._util.syscalls import libc
from aiompi.errors import ArgumentValueError, MPIError

EVERY_INTERFACE = "all"
IFF_UP, IFF_LOOPBACK, IFF_POINTOPOINT, IFF_RUNNING = 0x1, 0x8, 0x10, 0x40
LINK_POLL_INTERVAL = 0.05
HOST_ONLY_PREFIXES = ("docker", "br-", "virbr", "cni", "podman", "lxc", "lxd", "vmnet", "vboxnet")
"""Interfaces that seldom lead to another host. Their addresses are offered last."""
# Where the address lies in a sockaddr_in and in a sockaddr_in6.
ADDRESS_BYTES: dict[int, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


class Address(NamedTuple):
    """One address of an interface, with its network."""

    interface: str
    value: ipaddress.IPv4Interface | ipaddress.IPv6Interface


class Interface(NamedTuple):
    """A network interface, working or not."""

    name: str
    flags: int
    addresses: list[Address]

    @property
    def problem(self) -> str:
        """Why it can't carry traffic now. Empty if it can."""
        if not self.flags & IFF_UP:
            return "is down"
        if not self.flags & IFF_RUNNING:
            return "has no carrier"
        return "" if any(map(_can_bind, self.addresses)) else "has no usable address"


class _Ifaddrs(ctypes.Structure):
    """The start of ``struct ifaddrs``."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("netmask", ctypes.c_void_p),
    )


def own_interfaces() -> list[Interface]:
    """All the interfaces of this host."""
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(f"can't list the interfaces: {os.strerror(ctypes.get_errno())}")
    found: dict[str, Interface] = {}
    try:
        pointer = first.value
        while pointer:
            entry = _Ifaddrs.from_address(pointer)
            pointer, name = entry.next, os.fsdecode(entry.name)
            interface = found.setdefault(name, Interface(name, entry.flags, []))
            interface.addresses.extend(_address_of(entry))
    finally:
        libc.freeifaddrs(first)
    return list(found.values())


def _address_of(entry: _Ifaddrs) -> Iterator[Address]:
    family = ctypes.c_ushort.from_address(entry.address).value if entry.address else 0
    if where := ADDRESS_BYTES.get(family):
        ip, mask = (
            ctypes.string_at(each, where.stop)[where] for each in (entry.address, entry.netmask)
        )
        value = ipaddress.ip_interface((ip, int.from_bytes(mask).bit_count()))
        # Another host could use a link-local IPv6 address only by naming its own interface.
        if not (value.version == 6 and value.ip.is_link_local):
            yield Address(os.fsdecode(entry.name), value)


def _can_bind(address: Address) -> bool:
    """False for a new IPv6 address, until the kernel has checked that no other host has it."""
    ip = str(address.value.ip)
    with contextlib.suppress(OSError), socket.socket(family_of(ip)) as probe:
        probe.bind((ip, 0))
        return True
    return False


def own_addresses(*, with_carrier: bool = True) -> list[Address]:
    """The addresses of the interfaces that are up, those most likely to be reachable first."""
    state = IFF_UP | IFF_RUNNING * with_carrier
    found = [
        address
        for interface in own_interfaces()
        if interface.flags & (IFF_UP | IFF_RUNNING) == state
        for address in interface.addresses
    ]
    found.sort(key=lambda each: (each.interface.startswith(HOST_ONLY_PREFIXES), each.value.version))
    return found


async def wait_for_link(wanted: Sequence[str], timeout: float) -> None:
    """Wait until a link that ``AIOMPI_INTERFACE`` picks works, or raise `MPIError` with the cause.

    A host that has no such link at all is not waited for: its job can only be on loopback.
    """
    links = _links(wanted)
    # A spare port is down and has no address. A link that is coming up may get one later.
    if not any(each.addresses or each.problem == "has no carrier" for each in links):
        return
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    while all(each.problem for each in links):
        if loop.time() >= deadline:
            problems = (
                ", ".join(f"{each.name} {each.problem}" for each in links) or "its link is gone"
            )
            raise MPIError(
                f"{socket.gethostname()} has no link to other hosts after {timeout:g} s "
                f"(AIOMPI_HOST_TIMEOUT): {problems}. If all ranks are on this host, set "
                "AIOMPI_INTERFACE=lo"
            )
        await asyncio.sleep(LINK_POLL_INTERVAL)
        links = _links(wanted)


def _links(wanted: Sequence[str]) -> list[Interface]:
    """The interfaces that ``wanted`` picks and that may lead to another host."""

    def picks(word: str, link: Interface) -> bool:
        if word == EVERY_INTERFACE:
            return not link.name.startswith(HOST_ONLY_PREFIXES)
        return fnmatchcase(link.name, word) or any(matches(word, each) for each in link.addresses)

    links = (each for each in own_interfaces() if not each.flags & IFF_LOOPBACK)
    return [link for link in links if any(picks(word, link) for word in wanted)]


def awaiting_carrier(wanted: Sequence[str]) -> list[Address]:
    """The addresses that ``wanted`` picks on links that are up but have no carrier yet."""
    return [
        each
        for each in own_addresses(with_carrier=False)
        if not each.interface.startswith(HOST_ONLY_PREFIXES)
        and any(matches(word, each) for word in wanted)
    ]


def choose(wanted: Sequence[str], own: list[Address]) -> list[Address]:
    """Those of ``own`` that ``AIOMPI_INTERFACE`` picks, in its order; it must pick some.

    Loopback is chosen only when nothing else is.
    """
    found = list(dict.fromkeys(each for word in wanted for each in own if matches(word, each)))
    if not found:
        offered = ", ".join(f"{each.interface} ({each.value})" for each in own) or "none"
        raise ArgumentValueError(
            f"AIOMPI_INTERFACE={','.join(wanted)} matches no working interface of "
            f"{socket.gethostname()}, which has {offered}"
        )
    return [each for each in found if not each.value.ip.is_loopback] or found[:1]


def on_local_networks(addresses: list[Address]) -> list[Address]:
    """Without those of container bridges, VPNs and overlays, whose speed says nothing."""
    tunnels = {each.name for each in own_interfaces() if each.flags & IFF_POINTOPOINT}
    return [
        each
        for each in addresses
        if not (each.interface.startswith(HOST_ONLY_PREFIXES) or each.interface in tunnels)
        and each.value.network.num_addresses > 1
    ]


def matches(word: str, address: Address) -> bool:
    """Whether one word of ``AIOMPI_INTERFACE`` picks ``address``."""
    try:
        return address.value.ip in ipaddress.ip_network(word, strict=False)
    except ValueError:
        return word == EVERY_INTERFACE or fnmatchcase(address.interface, word)


def worth_trying(theirs: Sequence[str], own: list[Address]) -> list[str]:
    """Another host's addresses, except those that we have too; first those on our networks.

    Every host with Docker has 172.17.0.1, and a connection to it would never leave this host.
    """
    parsed = [ipaddress.ip_address(each) for each in theirs]
    others = [ip for ip in parsed if all(ip != each.value.ip for each in own)]
    near = [each.value.network for each in own if not each.interface.startswith(HOST_ONLY_PREFIXES)]
    others.sort(key=lambda ip: not any(ip in network for network in near))
    return [str(ip) for ip in others]
