"""Chooses a provider and its NICs, and confirms its capability set against ``fi_getinfo``."""

import ctypes
import ipaddress
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase

from aiompi._util.syscalls import libc
from aiompi.config import Settings
from aiompi.transports import interfaces, rails
from aiompi.transports.ofi import abi
from aiompi.transports.ofi.library import FabricError, Library, provider_of
from aiompi.transports.ofi.providers import BASIC, HARDWARE, KNOWN, MINIMAL, SOFTWARE, Capabilities
from aiompi.transports.rails import Nic

CAPABILITY_BITS = {
    "tagged": abi.FI_TAGGED,
    "multi_recv": abi.FI_MULTI_RECV,
    "rma": abi.FI_RMA,
    "atomics": abi.FI_ATOMIC,
}
REGISTRATION_BITS = {
    "local": abi.FI_MR_LOCAL,
    "virt_addr": abi.FI_MR_VIRT_ADDR,
    "allocated": abi.FI_MR_ALLOCATED,
    "prov_key": abi.FI_MR_PROV_KEY,
    "endpoint": abi.FI_MR_ENDPOINT,
}
CONTEXT_MODES = abi.FI_CONTEXT | abi.FI_CONTEXT2
METADATA_SIZE = 8
IP_FORMATS = (abi.FI_SOCKADDR, abi.FI_SOCKADDR_IN, abi.FI_SOCKADDR_IN6)


def candidates(settings: Settings) -> tuple[str, ...]:
    """The providers to try, best first. Software providers only if "ofi" was requested."""
    if settings.ofi_provider:
        return (settings.ofi_provider,)
    return HARDWARE + SOFTWARE if "ofi" in settings.transports else HARDWARE


def find_nics(library: Library, name: str, settings: Settings, ip_nics: list[Nic]) -> list[Nic]:
    """The NICs for provider ``name``, which may be those of TCP. With none, the provider chooses.

    Raises `FabricError` if ``AIOMPI_OFI_DOMAINS`` picks nothing.
    """
    known, patterns = KNOWN.get(name, MINIMAL), settings.ofi_domains
    if name not in library.providers or known.one_host:
        return []
    if not (patterns or known.hardware):
        return ip_nics if known.over_ip else []
    with library.copy(None) as hints:
        _fill(hints, name, _attempts(known, settings)[-1], settings)
        with library.query(hints, None) as found:
            nics = list_nics([each for each in found if provider_of(each) == name])
    named = [nic for word in patterns for nic in sorted(nics) if fnmatchcase(nic.name, word)]
    if patterns and not named:
        raise FabricError(
            f"AIOMPI_OFI_DOMAINS={','.join(patterns)} matches none of its working domains: "
            + (", ".join(nic.name for nic in nics) or "none")
        )
    return [nic._replace(named=True) for nic in dict.fromkeys(named)] or rails.select(nics)


def list_nics(infos: list[abi.fi_info]) -> list[Nic]:
    """One `Nic` for each device whose link is not down. A provider lists a device many times."""
    networks = {str(each.value.ip): str(each.value.network) for each in interfaces.own_addresses()}
    found: dict[str, Nic] = {}
    for info in infos:
        nic = info.nic.contents if info.nic else abi.fid_nic()
        link = nic.link_attr.contents if nic.link_attr else abi.fi_link_attr()
        bus = nic.bus_attr.contents if nic.bus_attr else abi.fi_bus_attr()
        if link.state == abi.FI_LINK_DOWN:
            continue
        at = bus.attr
        pci = f"{at.domain_id:04x}:{at.bus_id:02x}:{at.device_id:02x}.{at.function_id:x}"
        on_pci = bus.bus_type == abi.FI_BUS_PCI
        name, address = _domain_of(info), _address_of(info)
        address = address if address in networks else ""
        fabric = info.fabric_attr.contents.name
        network = networks.get(address) or (ctypes.string_at(fabric).decode() if fabric else "")
        device = pci if on_pci else name
        if device not in found or (address and not found[device].address):
            node = rails.numa_node(pci) if on_pci else -1
            found[device] = Nic(name, address, network, link.speed // 10**6, node, False)
    return list(found.values())


def _domain_of(info: abi.fi_info) -> str:
    return os.fsdecode(info.domain_attr.contents.name or b"")


def _address_of(info: abi.fi_info) -> str:
    if info.addr_format not in IP_FORMATS or not info.src_addr:
        return ""
    where = interfaces.ADDRESS_BYTES.get(ctypes.c_ushort.from_address(info.src_addr).value)
    raw = ctypes.string_at(info.src_addr, info.src_addrlen)
    return str(ipaddress.ip_address(raw[where])) if where else ""


def _is_on(info: abi.fi_info, nic: Nic | None) -> bool:
    if nic is None:
        return True
    return _address_of(info) == nic.address if nic.address else _domain_of(info) == nic.name


@contextmanager
def described(
    library: Library, name: str, settings: Settings, node: str, nic: Nic | None = None
) -> Iterator[tuple[abi.fi_info, Capabilities]]:
    """Yield the ``fi_info`` and the capabilities of provider ``name``. Raises `FabricError`."""
    if name not in library.providers:
        raise FabricError("not in this library, or it found no device")
    node = nic.address if nic and nic.address else node
    # One that we don't know may listen on an IP address.
    sets = [KNOWN[name]] if name in KNOWN else [replace(MINIMAL, over_ip=True), MINIMAL]
    for wanted in (attempt for each in sets for attempt in _attempts(each, settings)):
        with ExitStack() as stack:
            hints = stack.enter_context(library.copy(None))
            _fill(hints, name, wanted, settings)
            found = stack.enter_context(library.query(hints, _source(wanted, node)))
            # Asking for a provider also finds those that are layered over it.
            ours = (each for each in found if provider_of(each) == name and _is_on(each, nic))
            if info := next(ours, None):
                yield info, _confirm(info, wanted, settings)
                return
    forced = ", ".join(settings.ofi_registration)
    raise FabricError(
        "it has no reliable-datagram endpoint" + (f" that registers as {forced}" if forced else "")
    )


def _source(wanted: Capabilities, node: str) -> str | None:
    if wanted.one_host:
        return f"aiompi-{os.urandom(8).hex()}"  # its default, the pid, is not unique
    return node if wanted.over_ip else None


def _attempts(known: Capabilities, settings: Settings) -> list[Capabilities]:
    features = known.features - set(settings.ofi_disable)
    if "rma" not in features:
        features -= {"atomics"}
    lenient = replace(known, registration=MINIMAL.registration, context=True, inject_request=0)
    attempts = [
        replace(known, features=features),
        replace(lenient, features=features - {"av_table"}),
        replace(lenient, features=features - {"av_table", "atomics"}),
        replace(lenient, features=features & MINIMAL.features),
    ]
    return list(dict.fromkeys(attempts))


def _fill(hints: abi.fi_info, name: str, wanted: Capabilities, settings: Settings) -> None:
    hints.caps = abi.FI_MSG | sum(CAPABILITY_BITS.get(each, 0) for each in wanted.features)
    hints.mode = CONTEXT_MODES if wanted.context else 0
    hints.ep_attr.contents.type = abi.FI_EP_RDM
    hints.fabric_attr.contents.prov_name = libc.strdup(name.encode())  # freed with the hints
    if "inject" in wanted.features:
        hints.tx_attr.contents.inject_size = wanted.inject_request
    domain = hints.domain_attr.contents
    domain.threading = abi.FI_THREAD_DOMAIN
    domain.resource_mgmt = abi.FI_RM_ENABLED
    domain.av_type = abi.FI_AV_TABLE if "av_table" in wanted.features else 0
    domain.data_progress = (
        abi.FI_PROGRESS_AUTO if wanted.automatic_progress else abi.FI_PROGRESS_MANUAL
    )
    domain.mr_mode = sum(REGISTRATION_BITS[each] for each in wanted.registration)
    if BASIC.intersection(settings.ofi_registration) and not wanted.hardware:
        # Mode bits only say what we can accept. This one value requires all three rules.
        domain.mr_mode = abi.FI_MR_BASIC


def _confirm(info: abi.fi_info, wanted: Capabilities, settings: Settings) -> Capabilities:
    domain, endpoint, sending = (
        each.contents for each in (info.domain_attr, info.ep_attr, info.tx_attr)
    )
    missing = {name for name, bit in CAPABILITY_BITS.items() if not info.caps & bit}
    if domain.cq_data_size < METADATA_SIZE:
        missing.add("immediate")
    if domain.av_type == abi.FI_AV_MAP:
        missing.add("av_table")
    needed = {name for name, bit in REGISTRATION_BITS.items() if domain.mr_mode & bit}
    if domain.mr_mode & abi.FI_MR_BASIC:
        needed |= BASIC
    injects = "inject" in wanted.features
    return replace(
        wanted,
        features=wanted.features - missing,
        registration=frozenset(needed | (set(settings.ofi_registration) - BASIC)),
        context=bool(info.mode & CONTEXT_MODES),
        automatic_progress=domain.data_progress == abi.FI_PROGRESS_AUTO,
        inject_size=min(wanted.inject_size, sending.inject_size) if injects else 0,
        message_size=min(wanted.message_size, endpoint.max_msg_size),
        iovecs=min(wanted.iovecs, sending.iov_limit),
        ordered_size=min(wanted.ordered_size, endpoint.max_order_waw_size),
    )
