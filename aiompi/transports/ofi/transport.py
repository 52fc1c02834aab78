"""The netmod table of the "ofi" transport, and the opening and closing of its vcs."""

import itertools
import logging
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi.config import Settings
from aiompi.leaf.memory import Span
from aiompi.transports.ofi.base import EndpointTransport
from aiompi.transports.ofi.endpoint import Endpoint, load_for, open_best
from aiompi.transports.ofi.large_messages import LargeMessages, OfiRail
from aiompi.transports.ofi.library import FabricError
from aiompi.transports.ofi.oob import OfiConnection, OobMessage
from aiompi.transports.ofi.operations import (
    CLOSE,
    CONTROL_LAYOUT,
    HELLO,
    OPEN_RAILS,
    MemoryOperation,
)
from aiompi.transports.ofi.providers import HARDWARE
from aiompi.transports.ofi.remote_memory import OfiRegion, OfiRemoteRegion, query_atomics
from aiompi.transports.rails import nearest_first, read_nics
from aiompi.transports.remote import Region, RemoteRegion
from aiompi.transports.selection import RequiredTransportError
from aiompi.transports.table import (
    POLL_CONTROL,
    POLL_IN,
    POLL_OUT,
    Card,
    Connection,
    DirectCopy,
    Host,
    Link,
    PeerId,
    Transport,
)
from aiompi.transports.tcp.transport import TcpTransport

DRAIN_DELAY = 0.01
"""Seconds to wait for the last messages of a peer that has gone, before its vc ends."""
DRAIN_BATCHES = 1000
TRANSFER_SPINS = 5
"""After a long message has begun, a rank polls this many times as long before it sleeps."""
MALFORMED_CONTROL = "it sent a malformed control message"

log = logging.getLogger("aiompi")


def _refuse_if_all_is_encrypted(settings: Settings) -> None:
    if settings.tls == "always":
        kind = RequiredTransportError if "ofi" in settings.transports else OSError
        raise kind("libfabric's traffic is not encrypted, and AIOMPI_TLS=always forbids that")


def _load(settings: Settings) -> None:
    load_for(settings)
    if prepare_oob := TcpTransport("tcp").preparation(settings):
        prepare_oob()


def _find_own_nic(endpoints: list[Endpoint], rank: int) -> int:
    """The endpoint on this rank's own NIC. On one network, that is the first."""
    nics = [each.nic for each in endpoints if each.nic]
    separate = len({nic.network for nic in nics}) > 1
    return nics.index(nearest_first(nics, rank)[0]) if separate else 0


class OfiTransport(EndpointTransport):
    """Reaches the ranks that use the same provider."""

    def preparation(self, settings: Settings) -> Callable[[], object] | None:
        _refuse_if_all_is_encrypted(settings)
        return partial(_load, settings)

    def init(self, host: Host, restart: bool) -> None:
        _refuse_if_all_is_encrypted(host.settings)
        EndpointTransport.init(self, host, restart)
        self.copies_directly = True
        self.resting = True
        self.busy_until = 0.0
        self.transfer_spin = TRANSFER_SPINS * host.settings.spin
        self.numbers = itertools.count()
        library = load_for(host.settings)
        self.oob = TcpTransport("tcp")
        self.oob.init(OobHost(self), restart)
        self.rails = []
        undo = [self.oob.finalize]
        try:
            node, multi_host = self.oob.get_business_card()["host"], self.oob.multi_host
            nics = multi_host.nics if multi_host else []
            endpoint, *others = open_best(library, host.settings, node, nics, host.identity.rank)
            undo += [each.close for each in (endpoint, *others)]
            if multi_host and endpoint.nic and endpoint.nic.address in multi_host.offered:
                multi_host.use(endpoint.nic)  # so that the OOB connections show if its link is lost
            for each in others:
                self._add_rail(each)
                undo.append(self.rails[-1].finalize)
            self.own_nic = _find_own_nic([endpoint, *others], host.identity.rank)
            self.atomics = query_atomics(endpoint)
            watched = [self.oob.selector.fileno(), *(rail.fileno() for rail in self.rails)]
            self.use(endpoint, host.settings, watched)
        except BaseException as error:
            for step in undo:
                step()
            if isinstance(error, FabricError) and set(HARDWARE).intersection(library.providers):
                self._warn_of_idle_hardware(error)
            raise

    def _add_rail(self, endpoint: Endpoint) -> None:
        from aiompi.transports.ofi.stripes import RailTransport

        self.rails.append(RailTransport(self, endpoint))

    def _warn_of_idle_hardware(self, error: FabricError) -> None:
        """Warn here, because transport selection skips "ofi" silently unless it was requested."""
        if self.host.identity.rank == 0 and not self.host.settings.transports:
            log.warning("this host has fabric hardware, but it can't be used: %s", error)

    def finalize(self) -> None:
        EndpointTransport.finalize(self)
        while self.rails:
            self.rails.pop().finalize()
        self.oob.finalize()

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        self.oob.connection_manager.call_later(delay, callback)

    def get_business_card(self) -> Card:
        endpoint = self.endpoint
        card = {
            "provider": endpoint.provider,
            "place": os.uname().nodename if endpoint.capabilities.one_host else "",
            "name": endpoint.name,
            "features": sorted(endpoint.capabilities.features),
            "message": endpoint.message_size,
            "eager": endpoint.capabilities.eager_chunk and not endpoint.capabilities.registration,
            "oob": self.oob.get_business_card(),
            "own": self.own_nic,
        }
        if self.rails:
            ends = [each.endpoint for each in (self, *self.rails)]
            card["rails"] = [[*(each.nic or ()), each.name] for each in ends]
        return card

    def reaches(self, card: Card) -> bool:
        ours = self.get_business_card()
        if self.rails and "rails" in card and not read_nics(card["rails"], bytes):
            raise ValueError("its list of rails is empty")
        alike = all(card[key] == ours[key] for key in ("provider", "place"))
        return alike and self.oob.reaches(card["oob"])

    def connection(self, link: Link) -> OfiConnection:
        """The vc of ``link``, made now if it has none."""
        if isinstance(link.vc, OfiConnection):
            return link.vc
        vc = OfiConnection(self, link, next(self.numbers))
        self.connections[vc.number] = vc
        self.resting = False
        return vc

    def vc_init(self, link: Link) -> Connection:
        vc = self.connection(link)
        self.oob.vc_init(vc.oob_link)
        return vc

    def connect_to_root(self, link: Link) -> Connection:
        vc = self.connection(link)
        self.oob.connect_to_root(vc.oob_link)
        return vc

    def on_oob_message(
        self, vc: OfiConnection, kind: int, first: int, second: int, third: int
    ) -> None:
        """Handle a message from the OOB connection."""
        if kind == OobMessage.TOKEN and not vc.has_address and min(first, second) >= 0:
            vc.their_number, vc.their_token = first, second
            self._send_hello(vc)
        elif kind == OobMessage.PING:
            transfers = sum(isinstance(operation, MemoryOperation) for operation in vc.deferred)
            vc.oob_link.send(OobMessage.PONG, vc.next_in, vc.next_out, transfers)
        elif kind == OobMessage.PONG:
            if not vc.progress_check.on_pong(first, second, third):
                self._end(
                    vc,
                    f"it answers over TCP, but libfabric's {self.endpoint.provider} does not "
                    "reach it; --transport shm,tcp does without libfabric",
                )
            elif vc.stripes and (lost := vc.stripes.on_pong()) is not None:
                vc.oob_link.send(OobMessage.RAIL_LOST, lost)
                self._end(vc, vc.stripes.describe_loss(lost))
        elif kind == OobMessage.RAIL_LOST and vc.stripes and 0 <= first < len(vc.stripes.rails):
            self._end(vc, vc.stripes.describe_loss(first))
        elif kind == OobMessage.CLOSE_ACK:
            vc.close_acknowledged = True
            self._end_if_agreed(vc)
        else:
            self.on_failure(vc, MALFORMED_CONTROL)

    def _send_hello(self, vc: OfiConnection) -> None:
        card = vc.link.card
        try:
            self.set_address(vc, card["name"], card["message"], "immediate" in vc.shared)
        except FabricError as error:
            self.on_failure(vc, str(error))
            return
        if vc.shared & {"rma", "tagged"}:
            eager = "tagged" in vc.shared and card["eager"] and self.get_business_card()["eager"]
            reads = "rma" in vc.shared and not eager
            if self.rails and "rails" in card:
                from aiompi.transports.ofi.stripes import Stripes

                stripes = Stripes(self, vc, self.own_nic)
                vc.stripes = stripes if len(stripes.rails) > 1 else None
            vc.transfers = LargeMessages(
                OfiRail(0, self, vc, self.tagged_slots), reads, eager, vc.stripes
            )
        vc.has_address = True
        self.send_control(vc, CONTROL_LAYOUT.pack(HELLO, 0, 0, 0, 0))
        self.on_room(vc)
        vc.progress_check.start()

    def on_stall(self, vc: Any) -> None:
        vc.progress_check.start()

    def on_loss(self) -> None:
        for vc in self.connections.values():
            assert isinstance(vc, OfiConnection)
            if vc.has_address:
                vc.progress_check.suspect_loss()

    def on_room(self, vc: Any) -> None:
        if vc.has_address and vc.hello_received and not (vc.open or vc.deferred or vc.broken):
            vc.open = True
            vc.link.opened()

    def on_control(self, vc: Any, control: bytes) -> None:
        if len(control) != CONTROL_LAYOUT.size:
            self.on_failure(vc, MALFORMED_CONTROL)
            return
        kind, *numbers = CONTROL_LAYOUT.unpack(control)
        if kind == HELLO:
            vc.hello_received = True
            self.on_room(vc)
        elif kind == CLOSE:
            vc.peer_terminating = True
            vc.oob_link.send(OobMessage.CLOSE_ACK)
            self._end_if_agreed(vc)
        elif kind == OPEN_RAILS and vc.stripes:
            vc.stripes.begin()
        elif vc.transfers is None or not vc.transfers.on_control(kind, *numbers):
            self.on_failure(vc, MALFORMED_CONTROL)

    def vc_terminate(self, vc: Connection) -> None:
        assert isinstance(vc, OfiConnection)
        if vc.open and not vc.terminating:
            vc.terminating = True
            self.send_control(vc, CONTROL_LAYOUT.pack(CLOSE, 0, 0, 0, 0))
        elif vc.oob_link.vc is not None and not vc.oob_link.vc.open:
            self.oob.vc_terminate(vc.oob_link.vc)

    def _end_if_agreed(self, vc: OfiConnection) -> None:
        if vc.peer_terminating and (vc.close_acknowledged or not vc.terminating):
            self._end(vc, "its connection closed")

    def on_oob_closed(self, vc: OfiConnection, reason: str) -> None:
        """The OOB connection has closed."""
        if vc.close_acknowledged or not vc.has_address:
            self._end(vc, reason)
        else:
            self.on_failure(vc, reason)

    def on_failure(self, vc: Any, reason: str) -> None:
        if not vc.broken:
            vc.broken = True
            self.call_later(DRAIN_DELAY, partial(self._drain_and_end, vc, reason))

    def _drain_and_end(self, vc: OfiConnection, reason: str) -> None:
        for _ in range(DRAIN_BATCHES):
            if not self.collect():
                break
        self._end(vc, reason)

    def _end(self, vc: OfiConnection, reason: str) -> None:
        if not vc.ended:
            self._destroy(vc, reason)
            vc.link.closed(reason)

    def vc_destroy(self, vc: Connection) -> None:
        assert isinstance(vc, OfiConnection)
        if not vc.ended:
            self._destroy(vc, "the connection was cut")

    def _destroy(self, vc: OfiConnection, reason: str) -> None:
        if vc.oob_link.vc is not None:
            self.oob.vc_destroy(vc.oob_link.vc)
        self.drop(vc, reason)
        if vc.stripes:
            vc.stripes.close(reason)

    def poll_control(self) -> bool:
        return self.oob.poll(POLL_IN | POLL_OUT | POLL_CONTROL)

    def poll_rails(self) -> bool:
        if sum(rail.poll(POLL_IN | POLL_OUT) for rail in self.rails):
            return True
        for stripes in [each for each in self.striping if not each.needs_polls()]:
            del self.striping[stripes]
        if not self.striping:
            self._disarm_rails()
        return False

    def arm(self) -> bool:
        if time.monotonic() < self.busy_until:
            return False
        rails_rest = not self.striping or all(rail.arm() for rail in self.rails)
        return rails_rest and EndpointTransport.arm(self)

    def disarm(self) -> None:
        EndpointTransport.disarm(self)
        if self.striping:
            self._disarm_rails()

    def _disarm_rails(self) -> None:
        for rail in self.rails:
            rail.disarm()

    def offer_copy(self, vc: Connection, source: Span) -> DirectCopy | None:
        transfers = self._expect_transfer(vc)
        return None if transfers is None else transfers.offer(source)

    def accept_copy(self, vc: Connection, handle: int, nbytes: int) -> DirectCopy | None:
        transfers = self._expect_transfer(vc)
        return None if transfers is None else transfers.accept(handle, nbytes)

    def _expect_transfer(self, vc: Connection) -> LargeMessages | None:
        # A provider copies a chunk while it is polled, and no completion shows that progress.
        self.busy_until = time.monotonic() + self.transfer_spin
        assert isinstance(vc, OfiConnection)
        return None if vc.broken else vc.transfers

    def expose(self, memory: Span) -> Region | None:
        if "rma" not in self.endpoint.capabilities.features:
            return None
        try:
            return OfiRegion(self.endpoint, memory)
        except FabricError:
            return None  # such as at the limit of locked memory; frames still work

    def reach(self, vc: Connection, key: bytes) -> RemoteRegion | None:
        assert isinstance(vc, OfiConnection)
        return OfiRemoteRegion(self, vc, key) if "rma" in vc.shared else None

    def atomic_limit(self, element: str, op: str) -> int:
        return self.atomics.get((element, op), 0)


class OobHost(Host):
    """The `Host` of the TCP transport that carries the OOB connections."""

    def __init__(self, transport: OfiTransport) -> None:
        self.transport = transport
        self.host = host = transport.host
        self.identity, self.size = host.identity, host.size
        self.settings = host.settings._replace(rails=1)

    def secret(self) -> bytes:
        return self.host.secret()

    def secret_with(self, peer: PeerId) -> bytes:
        return self.host.secret_with(peer)

    def identities(self, peer: PeerId) -> tuple[PeerId, PeerId]:
        return self.host.identities(peer)

    def link(self, peer: PeerId, transport: Transport) -> Link | None:
        link = self.host.link(peer, self.transport)
        vc = None if link is None else self.transport.connection(link)
        return None if vc is None or vc.ended else vc.oob_link

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        self.host.call_later(delay, callback)
