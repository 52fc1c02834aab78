"""Striping for "ofi": a rank has an endpoint on each of its NICs, for the chunks of large messages.

Frames and control messages use only the first endpoint, which so decides the order. The others are
polled only while a striped message is under way. At a pair's first such message, a HELLO goes each
way on every other rail. The receiver of a message then chooses the rail of each chunk, among those
whose HELLO it has had.

Only a rank that has several NICs loads this module.
"""

import time
from collections.abc import Callable
from typing import Any

from aiompi._util.sockets import NO_ANSWER_REASON
from aiompi.config import KIB
from aiompi.transports import rails
from aiompi.transports.ofi.base import EndpointTransport
from aiompi.transports.ofi.endpoint import Endpoint
from aiompi.transports.ofi.large_messages import OfiRail
from aiompi.transports.ofi.library import FabricError
from aiompi.transports.ofi.messages import MessageConnection
from aiompi.transports.ofi.oob import PING_INTERVAL, OfiConnection
from aiompi.transports.ofi.operations import CONTROL_LAYOUT, HELLO, OPEN_RAILS
from aiompi.transports.rails import Nic, Rail
from aiompi.transports.table import Link


class RailTransport(EndpointTransport):
    """An endpoint other than the ``first``. The only messages that it receives are HELLOs."""

    def __init__(self, first: EndpointTransport, endpoint: Endpoint) -> None:
        super().__init__(first.name)
        self.first = first
        self.use(endpoint, first.host.settings._replace(ofi_buffers=2, ofi_buffer_size=KIB), ())

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        self.first.call_later(delay, callback)

    def on_control(self, vc: Any, control: bytes) -> None:
        vc.hello_received = True
        self.on_room(vc)

    def on_room(self, vc: Any) -> None:
        if vc.rail.opening and vc.hello_received and not vc.deferred:
            vc.open, vc.rail.opening = True, False

    def on_failure(self, vc: Any, reason: str) -> None:
        if vc.rail.opening:
            self.clear_deferred(vc)
        vc.rail.stop_using(reason)


class RailConnection(MessageConnection):
    """The part of ``vc`` on another endpoint."""

    rail: "StripedRail"

    def __init__(self, vc: OfiConnection) -> None:
        MessageConnection.__init__(self, Link(), vc.number)
        self.token, self.their_number, self.their_token = vc.token, vc.their_number, vc.their_token
        self.hello_received = False


class StripedRail(OfiRail, Rail):
    """One of a pair's several rails, with the load of the chunks that this rank receives on it."""

    transport: EndpointTransport

    def __init__(
        self, number: int, transport: EndpointTransport, vc: MessageConnection, entry: list[Any]
    ) -> None:
        *theirs, self.peer_name = entry
        assert transport.endpoint.nic is not None
        OfiRail.__init__(self, number, transport, vc, transport.tagged_slots)
        Rail.__init__(self, transport.endpoint.nic, Nic(*theirs))
        self.opening = False
        self.busy_since = 0.0
        self.stalled_pongs = 0

    def stop_using(self, reason: str) -> None:
        """Ask for no more chunks on it. The peer still may."""
        if self.opening or self.vc.open:
            self.report_unused(reason, has_worked=self.vc.open)
        self.opening = self.vc.open = False


class Stripes:
    """The rails of one vc. The first is that of the vc itself."""

    def __init__(self, first: EndpointTransport, vc: OfiConnection, own_nic: int) -> None:
        self.first, self.vc = first, vc
        self.started = False
        card, others = vc.link.card["rails"], first.rails
        ours = [each.endpoint.nic for each in others]
        theirs = rails.read_nics(card, bytes)[1:]
        we, they = first.host.identities(vc.link.identity)
        # Both ends must find the same rails, in the same order.
        pairs = (
            rails.pair(ours, theirs) if we < they else [x[::-1] for x in rails.pair(theirs, ours)]
        )
        self.rails = [StripedRail(0, first, vc, card[0])]
        self.own = self.rails[0]
        """The rail on this rank's own NIC."""
        for here, there in pairs:
            part = others[here].connections[vc.number] = RailConnection(vc)
            part.rail = StripedRail(len(self.rails), others[here], part, card[1 + there])
            self.rails.append(part.rail)
            if 1 + here == own_nic:
                self.own = part.rail
        nominal_rate = self.rails[0].rate  # on which both ends agree
        self.worth_dividing = max(2 * rails.SHORTEST_STRIPE, rails.SHORTEST_TIME * nominal_rate)
        self.shortest = 0 if own_nic or vc.link.card["own"] else self.worth_dividing
        """A shorter message can use only the first rail."""

    def begin(self) -> None:
        """A striped message begins, in either direction. The first one opens the rails."""
        self.first.striping[self] = None
        self.vc.progress_check.start()
        if self.started:
            return
        self.started = True
        self.first.send_control(self.vc, CONTROL_LAYOUT.pack(OPEN_RAILS, 0, 0, 0, 0))
        for rail in self.rails[1:]:
            rail.opening = True
            try:
                rail.transport.set_address(
                    rail.vc, rail.peer_name, self.vc.message_size, self.vc.immediate
                )
            except FabricError as error:
                rail.stop_using(str(error))
            else:
                rail.transport.send_control(rail.vc, CONTROL_LAYOUT.pack(HELLO, 0, 0, 0, 0))
                rail.transport.on_room(rail.vc)

    def width(self) -> int:
        """How many rails work, or may soon."""
        return 1 + sum(rail.vc.open or rail.opening for rail in self.rails[1:])

    def next_stripe(self, nbytes: int, remaining: int) -> tuple[OfiRail, int, int]:
        """For the next chunk of a message of ``nbytes``: a rail, a length, and the rail's load."""
        if nbytes < self.worth_dividing:
            rail = self.own if self.own.vc.open else self.rails[0]
            return rail, remaining, rail.queued
        working = self.rails[:1] + [rail for rail in self.rails[1:] if rail.vc.open]
        rail, length = rails.next_stripe(working, remaining)
        return rail, length, rail.queued

    def on_requested(self, number: int, nbytes: int) -> None:
        """A chunk is on its way on the rail ``number``."""
        rail = self.rails[number]
        if not rail.queued:
            rail.busy_since = time.monotonic()
            self.vc.progress_check.start()
        rail.queued += nbytes

    def on_landed(self, number: int, nbytes: int, failure: str | None) -> None:
        """That chunk has arrived, or failed."""
        rail, now = self.rails[number], time.monotonic()
        rail.queued -= nbytes
        for each in self.rails:
            if each is rail:
                each.measure(nbytes, now - rail.busy_since)
            elif not each.queued:
                each.measure(0, 0)
        rail.busy_since, rail.stalled_pongs = now, 0
        if failure is not None and number:
            rail.stop_using(failure)

    def is_waiting(self) -> bool:
        """Whether a HELLO or a chunk is due."""
        return any(rail.opening or rail.queued for rail in self.rails)

    def needs_polls(self) -> bool:
        """Whether the other endpoints may have work for this vc."""
        transfers = self.vc.transfers
        if any(rail.opening or rail.vc.posted or rail.vc.deferred for rail in self.rails[1:]):
            return True
        return transfers is not None and not self.vc.ended and transfers.striped > 0

    def on_pong(self) -> int | None:
        """The peer is polling. Return the number of a rail that has lost a chunk, if one has."""
        limit = self.first.host.settings.host_timeout / PING_INTERVAL
        for number, rail in enumerate(self.rails):
            rail.stalled_pongs = rail.stalled_pongs + 1 if rail.opening or rail.queued else 0
            if rail.stalled_pongs > limit:
                if rail.queued:
                    return number
                rail.transport.on_failure(rail.vc, "it does not answer")
        return None

    def describe_loss(self, number: int) -> str:
        """Why the vc ends, after `on_pong` has returned ``number`` at either end."""
        return f"{self.rails[number]} {NO_ANSWER_REASON}"

    def close(self, reason: str) -> None:
        """The vc has ended."""
        for rail in self.rails[1:]:
            rail.opening = False
            rail.transport.drop(rail.vc, reason)
