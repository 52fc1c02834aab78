"""A libfabric endpoint: domain, completion queue, address vector and registered memory."""

import ctypes
import logging
import os
import select
import time
from collections import Counter
from collections.abc import Iterable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import replace
from typing import Any

from aiompi._util.syscalls import libc
from aiompi.config import Settings
from aiompi.transports import rails
from aiompi.transports.ofi import abi, discovery
from aiompi.transports.ofi.library import FabricError, Library, load, preserve_signal_handlers
from aiompi.transports.rails import Nic
from aiompi.transports.selection import RequiredTransportError

LONGEST_NAME = 256
LONGEST_DETAIL = 256
KEY_ATTEMPTS = 16
log = logging.getLogger("aiompi")
_random_words: list[int] = []
os.register_at_fork(after_in_child=_random_words.clear)


def random_bits(bits: int) -> int:
    """A random number of at most 64 bits."""
    if not _random_words:  # not a system call for each large message
        _random_words.extend(memoryview(os.urandom(1024)).cast("Q"))
    return _random_words.pop() >> (64 - bits)


class Endpoint:
    """Opened by `open_best`. ``calls`` has each function of the endpoint, by its C name."""

    def __init__(
        self, library: Library, provider: str, settings: Settings, node: str, nic: Nic | None = None
    ) -> None:
        self.library = library
        self.nic = nic
        self.provider = provider
        self.process = os.getpid()
        self.objects: list[int] = []
        self.regions: dict[int, object] = {}
        """What keeps the memory of each registered region alive."""
        self.addresses: dict[bytes, int] = {}
        self.users: Counter[bytes] = Counter()
        self.calls: dict[str, Any] = {}
        self.fid = self.queue = 0
        self.wait_descriptor: int | None = None
        try:
            with (
                discovery.described(library, provider, settings, node, nic) as found,
                preserve_signal_handlers(),
            ):
                info, self.capabilities = found
                self._open(info, settings)
        except BaseException:
            self.close()
            raise

    def _call(self, name: str, fid: int, *arguments: object) -> None:
        self.library.check(name, abi.function(fid, name)(fid, *arguments))

    def _create(self, name: str, parent: int, attributes: ctypes.Structure) -> int:
        made = c_size_t()
        self._call(name, parent, byref(attributes), byref(made), None)
        self.objects.append(made.value)
        return made.value

    def _open(self, info: abi.fi_info, settings: Settings) -> None:
        features, domain = self.capabilities.features, info.domain_attr.contents
        self.key_bits = 8 * min(domain.mr_key_size or 4, 8)
        self.tag_bits = info.ep_attr.contents.mem_tag_format.bit_length() or 32
        self.receive_slots: int = info.rx_attr.contents.size
        wanted = settings.ofi_message_size or self.capabilities.active_message_size
        self.message_size = min(wanted, self.capabilities.message_size)
        self.chunk_size = min(settings.ofi_chunk_size, self.capabilities.message_size)
        self.binds_memory = bool(domain.mr_mode & abi.FI_MR_ENDPOINT)
        made = c_size_t()
        code = self.library.exports.fi_fabric(info.fabric_attr, byref(made), None)
        self.library.check("fi_fabric", code)
        self.fabric = made.value
        self.objects.append(self.fabric)
        self.domain = self._create("fi_domain", self.fabric, info)
        kind = abi.FI_AV_TABLE if "av_table" in features else domain.av_type or abi.FI_AV_MAP
        self.vector = self._create("fi_av_open", self.domain, abi.fi_av_attr(type=kind))
        self._open_queue()
        self.fid = self._create("fi_endpoint", self.domain, info)
        self._call("fi_bind", self.fid, self.vector, 0)
        self._call("fi_bind", self.fid, self.queue, abi.FI_SEND | abi.FI_RECV)
        if self.library.release in self.capabilities.late_options:
            self._call("fi_control", self.fid, abi.FI_ENABLE, None)
            self._set_options()
        else:  # some providers read their options only as the endpoint is enabled
            self._set_options()
            self._call("fi_control", self.fid, abi.FI_ENABLE, None)
        name, length = ctypes.create_string_buffer(LONGEST_NAME), c_size_t(LONGEST_NAME)
        self._call("fi_getname", self.fid, name, byref(length))
        self.name = name.raw[: length.value]
        tables = {"fi_ops_msg"} | {f"fi_ops_{each.removesuffix('s')}" for each in features}
        for call, (table, *_) in abi.CALLS.items():
            if table in tables:
                self.calls[call] = abi.function(self.fid, call)
        self._register = abi.function(self.domain, "fi_mr_reg")
        self._try_wait = abi.function(self.fabric, "fi_trywait")
        self._queues = byref(c_void_p(self.queue))

    def _set_options(self) -> None:
        if "multi_recv" in self.capabilities.features:
            least = c_size_t(self.message_size)
            option = (abi.FI_OPT_ENDPOINT, abi.FI_OPT_MIN_MULTI_RECV)
            self._call("fi_setopt", self.fid, *option, byref(least), ctypes.sizeof(least))

    def _open_queue(self) -> None:
        attributes = abi.fi_cq_attr(format=abi.FI_CQ_FORMAT_DATA, wait_obj=abi.FI_WAIT_FD)
        if "wait_fd" in self.capabilities.features:
            descriptor = c_int(-1)
            try:
                self.queue = self._create("fi_cq_open", self.domain, attributes)
                self._call("fi_control", self.queue, abi.FI_GETWAIT, byref(descriptor))
            except FabricError:  # only trying shows whether a provider has one
                features = self.capabilities.features - {"wait_fd"}
                self.capabilities = replace(self.capabilities, features=features)
            else:
                self.wait_descriptor = descriptor.value
                return
        attributes.wait_obj = abi.FI_WAIT_NONE
        self.queue = self._create("fi_cq_open", self.domain, attributes)

    def close(self) -> None:
        """Close everything, unless this is a forked child: its parent still uses it all."""
        regions, self.regions = self.regions, {}
        objects, self.objects = self.objects, []
        if self.process != os.getpid():
            return
        # The endpoint goes first, as it may be using the memory. If it refuses, because regions
        # are bound to it, it goes after them.
        if self.fid and objects and abi.function(self.fid, "fi_close")(self.fid) != -abi.FI_EBUSY:
            objects.pop()
        for fid in [*regions, *reversed(objects)]:
            abi.function(fid, "fi_close")(fid)

    def abandon(self) -> None:
        """Have `close` leave it all open. Only for a provider that does nothing unless polled."""
        self.regions, self.objects = {}, []

    def insert(self, name: bytes) -> int:
        """The address by which to send to the endpoint called ``name``."""
        if name not in self.addresses:
            address = c_uint64(abi.FI_ADDR_UNSPEC)
            padded = name.ljust(LONGEST_NAME, b"\0")
            self._call("fi_av_insert", self.vector, padded, 1, byref(address), 0, None)
            if address.value == abi.FI_ADDR_UNSPEC:
                raise FabricError(f"fi_av_insert refused the address {name.hex()}")
            self.addresses[name] = address.value
        self.users[name] += 1
        return self.addresses[name]

    def remove(self, name: bytes) -> None:
        """Undo one `insert`. Nothing may be posted for it, as the provider may now disconnect."""
        self.users[name] -= 1
        if not self.users[name] and self.capabilities.forgets_peers:
            del self.users[name]
            address = c_uint64(self.addresses.pop(name))
            abi.function(self.vector, "fi_av_remove")(self.vector, byref(address), 1, 0)

    def register(self, owner: object, address: int, nbytes: int, access: int) -> int:
        """Register the memory that ``owner`` keeps alive, and return the region."""
        rules = self.capabilities.registration
        made = c_size_t()
        where = (address, nbytes)
        for _ in range(KEY_ATTEMPTS):  # where keys are short, a random one may be in use
            key = 0 if "prov_key" in rules else random_bits(self.key_bits - 1)
            code = self._register(self.domain, *where, access, 0, key, 0, ctypes.addressof(made), 0)
            if code != -abi.FI_ENOKEY:
                break
        if code == -abi.FI_ENOMEM:
            raise FabricError(
                f"can't register {nbytes} bytes with libfabric; the limit of locked "
                "memory (ulimit -l) may be too low"
            )
        self.library.check("fi_mr_reg", code)
        region = made.value
        if "endpoint" in rules:
            code = abi.function(region, "fi_bind")(region, self.fid, 0)
            code = code or abi.function(region, "fi_control")(region, abi.FI_ENABLE, None)
            if code and self.binds_memory:  # else the rule was forced, and may mean nothing here
                self.close_region(region)
                self.library.check("fi_mr_bind", code)
        self.regions[region] = owner
        return region

    def close_region(self, region: int) -> None:
        """Undo `register`."""
        abi.function(region, "fi_close")(region)

    def cancel(self, context: int) -> None:
        """Ask for a posted receive to end. Its completion still follows."""
        abi.function(self.fid, "fi_cancel")(self.fid, context)

    def try_wait(self) -> int:
        """Zero if the wait descriptor will become readable on the next completion."""
        return int(self._try_wait(self.fabric, self._queues, 1))

    def read_error(self) -> tuple[abi.fi_cq_err_entry, str]:
        """Take the error entry that is next in the queue, and say what it means."""
        entry = abi.fi_cq_err_entry.from_buffer(bytearray(abi.ERROR_ENTRY_ROOM))
        abi.function(self.queue, "fi_cq_readerr")(self.queue, byref(entry), 0)
        failure = self.explain(entry.err)
        if entry.prov_errno and abs(entry.prov_errno) != abs(entry.err):
            # Hardware gives one error for most faults, and the cause in a code of its own.
            room = ctypes.create_string_buffer(LONGEST_DETAIL)
            describe = abi.function(self.queue, "fi_cq_strerror")
            if text := describe(self.queue, entry.prov_errno, entry.err_data, room, len(room)):
                failure += f" ({ctypes.string_at(text).decode(errors='replace')})"
        return entry, failure

    def explain(self, code: int) -> str:
        """Why an operation failed."""
        where = "" if self.nic is None else f" on {self.nic}"
        return f"libfabric's {self.provider} provider{where} says: {self.library.explain(code)}"


def load_for(settings: Settings) -> Library:
    """The library that ``settings`` name, or the system's. The first call is slow."""
    try:
        return load(settings.libfabric)
    except FabricError as error:
        if settings.libfabric or settings.ofi_provider:
            raise RequiredTransportError(str(error)) from None
        raise


def open_best(
    library: Library, settings: Settings, node: str, ip_nics: list[Nic], rank: int
) -> list[Endpoint]:
    """The endpoints of the best provider that works, or an `OSError` with all that was tried."""
    tried = []
    for name in discovery.candidates(settings):
        try:
            nics = discovery.find_nics(library, name, settings, ip_nics)
            if not nics:
                return [Endpoint(library, name, settings, node)]
            # All peers send their frames to the first endpoint, so theirs must be on its network.
            if len({nic.network for nic in nics}) == 1:
                nics = rails.nearest_first(nics, rank)
            return _open_each(library, name, settings, node, nics)
        except FabricError as error:
            tried.append(f"{name} ({error})")
    required = settings.ofi_provider or settings.ofi_domains
    raise (RequiredTransportError if required else FabricError)(
        f"libfabric {library.version} from {library.path!r} has no usable provider: tried "
        f"{', '.join(tried)}. It lists {', '.join(library.providers) or 'none'}"
    )


def _open_each(
    library: Library, provider: str, settings: Settings, node: str, nics: list[Nic]
) -> list[Endpoint]:
    first, *others = nics[: settings.rails]
    opened = [Endpoint(library, provider, settings, node, first)]
    for nic in others:
        try:
            opened.append(Endpoint(library, provider, settings, node, nic))
        except FabricError as error:
            log.warning("long messages will not use %s: %s", nic, error)
    return opened


MIN_SLEEP, MAX_SLEEP = 50e-6, 0.05
SLEEP_FRACTION = 0.25
"""A timed sleep is this fraction of the idle time so far, which bounds the added delay."""


class WaitDescriptor:
    """The descriptor that the progress engine sleeps on, as an epoll set.

    It covers the ``watched`` descriptors, the completion queue and a back-off timer. The timer is
    for events that no descriptor reports: free space, or every event on some providers.
    """

    def __init__(self, watched: Iterable[int], queue: int | None) -> None:
        self.queue = queue
        self.armed = self.timing = False
        self.quiet_since = time.monotonic()
        self.epoll = select.epoll()
        self.timer = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.timer < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        for descriptor in (*watched, self.timer):
            self.epoll.register(descriptor, select.EPOLLIN)
        if queue is not None:
            self.epoll.register(queue, 0)

    def close(self) -> None:
        """Close our descriptors. This does not affect a process that shares them."""
        self.epoll.close()
        os.close(self.timer)

    def arm(self, with_timer: bool, active: bool) -> None:
        """Watch the queue. ``with_timer`` also sets the timer; to a short time if ``active``."""
        if self.queue is not None and not self.armed:
            self.epoll.modify(self.queue, select.EPOLLIN)
        self.armed = True
        now = time.monotonic()
        if active:
            self.quiet_since = now
        if with_timer or self.queue is None:
            self._set(min(max(MIN_SLEEP, SLEEP_FRACTION * (now - self.quiet_since)), MAX_SLEEP))

    def disarm(self) -> None:
        """Stop watching, so that a rank that polls does not pay for wake-ups."""
        if self.queue is not None and self.armed:
            self.epoll.modify(self.queue, 0)
        self.armed = False
        if self.timing:
            self._set(0)

    def _set(self, delay: float) -> None:
        self.timing = delay > 0
        times = (ctypes.c_long * 4)(0, 0, 0, int(delay * 1e9))
        libc.timerfd_settime(self.timer, 0, times, None)  # this also clears a past expiry
