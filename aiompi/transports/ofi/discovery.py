"""Chooses a provider, and confirms its capability set against ``fi_getinfo``."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from aiompi._util.syscalls import libc
from aiompi.config import Settings
from aiompi.transports.ofi import abi
from aiompi.transports.ofi.library import FabricError, Library, provider_of
from aiompi.transports.ofi.providers import BASIC, HARDWARE, KNOWN, MINIMAL, SOFTWARE, Capabilities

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
STAMP_SIZE = 8


def candidates(settings: Settings) -> tuple[str, ...]:
    """The providers to try, best first. Software providers only if "ofi" was requested."""
    if settings.ofi_provider:
        return (settings.ofi_provider,)
    return HARDWARE + SOFTWARE if "ofi" in settings.transports else HARDWARE


@contextmanager
def described(
    library: Library, name: str, settings: Settings, node: str
) -> Iterator[tuple[abi.fi_info, Capabilities]]:
    """Yield the ``fi_info`` and the capabilities of provider ``name``. Raises `FabricError`."""
    if name not in library.providers:
        raise FabricError("not in this library, or it found no device")
    # One that we don't know may listen on an IP address.
    sets = [KNOWN[name]] if name in KNOWN else [replace(MINIMAL, over_ip=True), MINIMAL]
    for wanted in (attempt for each in sets for attempt in _attempts(each, settings)):
        with ExitStack() as stack:
            hints = stack.enter_context(library.copy(None))
            _fill(hints, name, wanted, settings)
            found = stack.enter_context(library.query(hints, _source(wanted, node)))
            # Asking for a provider also finds those that are layered over it.
            if info := next((each for each in found if provider_of(each) == name), None):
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
    if domain.cq_data_size < STAMP_SIZE:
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
