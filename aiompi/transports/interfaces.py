"""This host's addresses, from its interfaces. Its name is never resolved: that may be 127.0.1.1."""

import ctypes
import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from aiompi.errors import ArgumentValueError

EVERY_INTERFACE = "all"
UP_AND_RUNNING = 0x1 | 0x40
"""``IFF_UP | IFF_RUNNING``."""
HOST_ONLY_PREFIXES = ("docker", "br-", "virbr", "cni", "podman", "lxc", "lxd", "vmnet", "vboxnet")
"""Interfaces that seldom lead to another host. Their addresses are offered last."""
# Where the address lies in a sockaddr_in and in a sockaddr_in6.
ADDRESS_BYTES: dict[int, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


class Address(NamedTuple):
    """One address of an interface, with its network."""

    interface: str
    value: ipaddress.IPv4Interface | ipaddress.IPv6Interface


class _Entry(ctypes.Structure):
    """The start of ``struct ifaddrs``."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
        ("netmask", ctypes.c_void_p),
    )


def own_addresses() -> list[Address]:
    """The addresses of the working interfaces, those most likely to be reachable first."""
    libc, first = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(f"can't list the interfaces: {os.strerror(ctypes.get_errno())}")
    try:
        found = list(_read(first.value))
    finally:
        libc.freeifaddrs(first)
    found.sort(key=lambda each: (each.interface.startswith(HOST_ONLY_PREFIXES), each.value.version))
    return found


def _read(pointer: int | None) -> Iterator[Address]:
    while pointer:
        entry = _Entry.from_address(pointer)
        pointer = entry.next
        family = ctypes.c_ushort.from_address(entry.address).value if entry.address else 0
        if family in ADDRESS_BYTES and entry.flags & UP_AND_RUNNING == UP_AND_RUNNING:
            where = ADDRESS_BYTES[family]
            ip, mask = (
                ctypes.string_at(each, where.stop)[where] for each in (entry.address, entry.netmask)
            )
            value = ipaddress.ip_interface((ip, int.from_bytes(mask).bit_count()))
            # Another host could use a link-local IPv6 address only by naming its own interface.
            if not (value.version == 6 and value.ip.is_link_local):
                yield Address(os.fsdecode(entry.name), value)


def choose(wanted: Sequence[str], own: list[Address]) -> list[Address]:
    """Those of ``own`` that ``AIOMPI_INTERFACE`` picks, in its order; it must pick some.

    Loopback is chosen only when nothing else is.
    """
    found = list(dict.fromkeys(each for word in wanted for each in own if _picks(word, each)))
    if not found:
        offered = ", ".join(f"{each.interface} ({each.value})" for each in own) or "none"
        raise ArgumentValueError(
            f"AIOMPI_INTERFACE={','.join(wanted)} matches no working interface of "
            f"{socket.gethostname()}, which has {offered}"
        )
    return [each for each in found if not each.value.ip.is_loopback] or found[:1]


def _picks(word: str, address: Address) -> bool:
    try:
        return address.value.ip in ipaddress.ip_network(word, strict=False)
    except ValueError:
        return word == EVERY_INTERFACE or fnmatchcase(address.interface, word)


def worth_trying(theirs: Sequence[str], own: list[Address]) -> list[str]:
    """Of another host's addresses, those that are not ours too; first those on our networks.

    Every host with Docker has 172.17.0.1, and a call to that would never leave this one.
    """
    parsed = [ipaddress.ip_address(each) for each in theirs]
    others = [ip for ip in parsed if all(ip != each.value.ip for each in own)]
    near = [each.value.network for each in own if not each.interface.startswith(HOST_ONLY_PREFIXES)]
    others.sort(key=lambda ip: not any(ip in network for network in near))
    return [str(ip) for ip in others]
