"""``python -m aiompi.info``: what this installation can do here, and every setting.

It starts each transport as a rank would, connects to nobody, and needs no launcher.
"""

import argparse
import os
import platform
import signal
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import entry_points, version

from aiompi.config import DECLARED, OFI_FEATURES, OFI_REGISTRATION, PREFIX, Settings
from aiompi.errors import MPIError
from aiompi.runtime import is_compiled
from aiompi.transports import interfaces, rails, selection
from aiompi.transports.ofi import discovery
from aiompi.transports.ofi.hmem import grants_hmem
from aiompi.transports.ofi.library import FabricError, Library, load
from aiompi.transports.ofi.providers import KNOWN, UNLIMITED, Capabilities
from aiompi.transports.table import Host, Link, PeerId, Transport

__all__: list[str] = []


class _IsolatedHost(Host):
    """A stand-in for a rank, which accepts no connection."""

    def __init__(self, settings: Settings) -> None:
        self.identity, self.size, self.settings = PeerId(0, 0), 1, settings

    def secret(self) -> bytes:
        return os.urandom(32)

    def link(self, peer: PeerId, transport: Transport) -> Link | None:
        return None

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        """It never polls."""


def _try_transport(name: str, settings: Settings) -> str:
    try:
        transport = selection.create(name)
        transport.init(_IsolatedHost(settings), False)
    except (ImportError, OSError, MPIError) as error:
        if name == "shm" and isinstance(error, ImportError):
            return "unusable: aiompi was installed without a C compiler"
        return f"unusable: {error}"
    provider = transport.get_business_card().get("provider")
    transport.finalize()
    return f"usable, with the provider {provider}" if name == "ofi" else "usable"


def _transports(settings: Settings) -> Iterator[str]:
    plugins = sorted(entry_points(group=selection.ENTRY_POINT_GROUP).names)
    for name in dict.fromkeys([*selection.BUILT_IN, *plugins]):
        state = _try_transport(name, settings)
        if name == "ofi" and state.startswith("unusable") and name not in settings.transports:
            named = _try_transport(name, settings._replace(transports=(name,)))
            if named.startswith("usable"):
                state = f"{named}; only when named, as no fabric hardware was found"
        yield f"  {name:<14} {state}"


def _cards(settings: Settings) -> Iterator[str]:
    wanted = settings.interface or (interfaces.EVERY_INTERFACE,)
    try:
        nics = rails.ip_nics(wanted, interfaces.choose(wanted, interfaces.own_addresses()))
    except (OSError, MPIError) as error:
        yield f"  none: {error}"
        return
    for nic in nics:
        speed = f"{nic.speed} Mbit/s" if nic.speed else "unknown speed"
        node = f", NUMA node {nic.node}" if nic.node >= 0 else ""
        yield f"  {nic.name:<14} {nic.address}, {speed}{node}"


def _describe(found: Capabilities) -> Iterator[str]:
    limits = {
        "inject": found.inject_size,
        "message": found.message_size,
        "iovecs": found.iovecs,
        "ordered writes": found.ordered_size,
    }
    rules = [f"{rule} registration" for rule in OFI_REGISTRATION if rule in found.registration]
    needs = rules + ["contexts"] * found.context + ["polls"] * (not found.automatic_progress)
    yield "offers: " + (", ".join(each for each in OFI_FEATURES if each in found.features) or "-")
    yield "needs:  " + (", ".join(needs) or "-")
    yield "limits: " + ", ".join(
        f"{name} {'any' if limit == UNLIMITED else limit}" for name, limit in limits.items()
    )


def _providers(library: Library, settings: Settings) -> Iterator[str]:
    for name in dict.fromkeys([*KNOWN, *library.providers]):
        try:
            with discovery.described(library, name, settings, "127.0.0.1") as (info, found):
                yield f"  {name:<14} usable" + ("" if name in KNOWN else ", with the minimal set")
                yield from (f"{'':<19}{line}" for line in _describe(found))
                grant = "granted, not used" if grants_hmem(library, info) else "not granted"
                yield f"{'':<19}FI_HMEM (device memory): {grant}"
        except FabricError as error:
            yield f"  {name:<14} unusable: {error}"


def _libfabric(settings: Settings) -> Iterator[str]:
    try:
        library = load(settings.libfabric)
    except FabricError as error:
        yield f"libfabric: unusable: {error}"
    else:
        yield f"Providers of libfabric {library.version} ({library.path}):"
        yield from _providers(library, settings)


def _show(value: object) -> str:
    if isinstance(value, tuple):
        value = ",".join(value)
    if isinstance(value, bool):
        value = int(value)
    return "unset" if value in ("", None) else str(value)


def _settings(settings: Settings) -> Iterator[str]:
    for name, (_, meaning) in DECLARED.items():
        value, default = getattr(settings.without_secret(), name), Settings._field_defaults[name]
        remark = "" if value == default else f" (default: {_show(default)})"
        yield f"  {PREFIX}{name.upper()} = {_show(value)}{remark}"
        yield f"      {meaning}"


def _report(settings: Settings) -> Iterator[str]:
    yield f"aiompi {version('aiompi')}, Python {platform.python_version()}, {platform.platform()}"
    yield f"Compiled path: {'in use' if is_compiled() else 'not in use'}"
    yield "\nTransports:"
    yield from _transports(settings)
    yield "\nNetwork cards for TCP to other hosts:"
    yield from _cards(settings)
    yield ""
    yield from _libfabric(settings)
    yield "\nSettings:"
    yield from _settings(settings)


def _main() -> None:
    argparse.ArgumentParser(
        prog="python -m aiompi.info",
        description="Print aiompi's version, its transports and providers, and every setting.",
    ).parse_args()
    try:
        settings = Settings.from_environment()
    except MPIError as error:
        sys.exit(f"aiompi: {error}")
    report = "\n".join(_report(settings))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` is no error
    print(report)


if __name__ == "__main__":
    _main()
