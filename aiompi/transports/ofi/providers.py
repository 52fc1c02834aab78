"""What each provider offers and needs, as data. `discovery` confirms it against the library."""

from dataclasses import dataclass, replace

from aiompi.config import KIB, OFI_FEATURES, OFI_REGISTRATION

UNLIMITED = (1 << 63) - 1
EVERYTHING = frozenset(OFI_FEATURES)
BASIC = frozenset({"virt_addr", "allocated", "prov_key"})


@dataclass(frozen=True)
class Capabilities:
    """In `KNOWN`, the most that is requested from a provider. After a query, what is in use."""

    features: frozenset[str]
    """Without ``av_table`` its address vector is a map."""
    registration: frozenset[str] = frozenset()
    """The rules for registering memory that it needs."""
    context: bool = False
    """Whether it needs scratch memory with each operation."""
    automatic_progress: bool = False
    inject_size: int = UNLIMITED
    inject_request: int = 0
    """The inject size to request, for a provider whose default is too small for a frame."""
    message_size: int = UNLIMITED
    active_message_size: int = 16 * KIB
    """The default length of an active message. Above it, "ofi_rxm" needs its sender to poll."""
    iovecs: int = UNLIMITED
    ordered_size: int = UNLIMITED
    """The longest remote write that it keeps in order with the next."""
    hardware: bool = False
    """Whether it drives a fabric, and so is better than TCP."""
    over_ip: bool = False
    """Whether it listens on an IP address, which must then be the job's."""
    one_host: bool = False
    eager_chunk: bool = False
    """Whether it gains nothing from RMA, and sends a long tagged message without asking first."""
    forgets_peers: bool = True
    """Whether an address may be removed while messages from it still wait for a buffer."""
    closes_in_transfer: bool = True
    """Whether an endpoint survives being closed while a part of a read has arrived."""
    late_options: tuple[tuple[int, int], ...] = ()
    """The releases of libfabric in which it crashes if given an option before it is enabled."""


MINIMAL = Capabilities(frozenset({"inject"}), frozenset(OFI_REGISTRATION), context=True)
"""For a provider that is not known, or that refuses its own set.

It polls, since nothing shows whether a provider ever signals its wait descriptor.
"""

_HARDWARE = Capabilities(EVERYTHING, BASIC | {"local"}, context=True, hardware=True)
# Only a thread inside fi_cq_sread, or automatic progress, would signal their wait descriptor.
_PSM = replace(_HARDWARE, features=EVERYTHING - {"wait_fd"}, registration=frozenset())
_SOCKETS = Capabilities(EVERYTHING, over_ip=True, iovecs=4)

KNOWN = {
    "cxi": replace(_HARDWARE, registration=frozenset({"allocated", "prov_key", "endpoint"})),
    "efa": replace(
        _HARDWARE,
        features=EVERYTHING - {"wait_fd"},
        late_options=((1, 19), (1, 20), (1, 21), (1, 22)),
    ),
    # It crashes when told early how much of a multi-receive buffer must be left. It also keeps a
    # record of its own before each message in one, which that amount does not cover.
    "opx": replace(_HARDWARE, features=EVERYTHING - {"wait_fd", "av_table", "multi_recv"}),
    "psm2": _PSM,
    "verbs;ofi_rxm": replace(_HARDWARE, inject_request=1024),
    # It also runs over any Ethernet card, so it does not show that there is a fabric.
    "psm3": replace(_PSM, hardware=False),
    "tcp": replace(
        _SOCKETS, features=EVERYTHING - {"atomics"}, eager_chunk=True, active_message_size=65 * KIB
    ),
    "tcp;ofi_rxm": replace(_SOCKETS, inject_request=1024, closes_in_transfer=False),
    # A message that had to wait for a buffer does not arrive with its immediate data.
    "sockets": replace(
        _SOCKETS, features=EVERYTHING - {"immediate"}, automatic_progress=True, iovecs=8
    ),
    # In 1.17 it crashes when told how much of a multi-receive buffer must be left.
    "shm": Capabilities(
        EVERYTHING - {"wait_fd", "multi_recv"},
        frozenset({"virt_addr"}),
        inject_size=4096,
        one_host=True,
        forgets_peers=False,
    ),
    # Its descriptor stays readable, and it has no atomics although it says so.
    "net": replace(_SOCKETS, features=EVERYTHING - {"atomics", "wait_fd"}),
    "udp;ofi_rxd": replace(_SOCKETS, features=MINIMAL.features),
}

HARDWARE = tuple(name for name, each in KNOWN.items() if each.hardware)
SOFTWARE = ("tcp", "tcp;ofi_rxm")
"""What is tried, after the hardware, when the transport is asked for and no provider is."""
