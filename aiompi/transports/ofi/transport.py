"""The table of the "ofi" transport: how vcs open and end, and what the other modules serve."""

import itertools
import logging
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi.config import Settings
from aiompi.leaf.memory import Span
from aiompi.transports.ofi import abi, notes
from aiompi.transports.ofi.copies import Allowance, Copies
from aiompi.transports.ofi.endpoint import load_for, open_best
from aiompi.transports.ofi.library import FabricError
from aiompi.transports.ofi.messages import MessageTransport
from aiompi.transports.ofi.notes import Note, Signal
from aiompi.transports.ofi.oob import LifelineHost, OfiConnection
from aiompi.transports.ofi.providers import HARDWARE
from aiompi.transports.ofi.regions import Exposed, Reached, query_atomics
from aiompi.transports.ofi.sleep import Sleeper
from aiompi.transports.ofi.work import Parcel, ReceivePool, Transfer
from aiompi.transports.remote import Region, RemoteRegion
from aiompi.transports.table import (
    POLL_CONTROL,
    POLL_IN,
    POLL_OUT,
    Card,
    Connection,
    DirectCopy,
    Host,
    Link,
)
from aiompi.transports.tcp import TcpTransport

LAST_WORDS = 0.01
"""How long the messages of a peer that is gone get to catch up with the news."""
DRAIN_BATCHES = 1000
TRANSFER_SPINS = 5
"""After a long message has begun, a rank polls this many times as long before it sleeps."""

log = logging.getLogger("aiompi")


class OfiTransport(MessageTransport):
    """Reaches the ranks that use the same provider."""

    def preparation(self, settings: Settings) -> Callable[[], object] | None:
        return partial(load_for, settings)

    def init(self, host: Host, restart: bool) -> None:
        MessageTransport.init(self, host, restart)
        self.copies_directly = True
        self.resting = True
        self.busy_until = 0.0
        self.numbers = itertools.count()
        library = load_for(host.settings)
        self.lifelines = TcpTransport("tcp")
        self.lifelines.init(LifelineHost(self), restart)
        undo = [self.lifelines.finalize]
        try:
            endpoint = open_best(library, host.settings, self.lifelines.get_business_card()["host"])
            undo.append(endpoint.close)
            self.start(endpoint, ReceivePool(endpoint, host.settings))
            self.atomics = query_atomics(endpoint)
            self.sleeper = Sleeper(self.lifelines.selector.fileno(), endpoint.wait_descriptor)
            self.allowance = Allowance(endpoint.receive_slots - self.pool.count)
        except BaseException as error:
            for step in undo:
                step()
            if isinstance(error, FabricError) and set(HARDWARE).intersection(library.providers):
                self._warn_of_idle_hardware(error)
            raise

    def _warn_of_idle_hardware(self, error: FabricError) -> None:
        """Nobody else will: few hosts have a fabric, so unless named it is passed over quietly."""
        if self.host.identity.rank == 0 and not self.host.settings.transports:
            log.warning("this host has fabric hardware, but it can't be used: %s", error)

    def finalize(self) -> None:
        for vc in self.channels.values():
            vc.open, vc.ended, vc.broken = False, True, True
        self.endpoint.close()
        self.lifelines.finalize()
        self.sleeper.close()
        self.stop()

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        """As `Host.call_later`, but nothing is called once this endpoint has closed."""
        self.lifelines.switchboard.call_later(delay, callback)

    def get_business_card(self) -> Card:
        endpoint = self.endpoint
        return {
            "provider": endpoint.provider,
            "place": os.uname().nodename if endpoint.capabilities.one_host else "",
            "name": endpoint.name,
            "features": sorted(endpoint.capabilities.features),
            "message": endpoint.message_size,
            "lifeline": self.lifelines.get_business_card(),
        }

    def reaches(self, card: Card) -> bool:
        ours = self.get_business_card()
        alike = all(card[key] == ours[key] for key in ("provider", "place"))
        return alike and self.lifelines.reaches(card["lifeline"])

    def connection(self, link: Link) -> OfiConnection:
        """The vc of ``link``, made now if it has none."""
        if isinstance(link.vc, OfiConnection):
            return link.vc
        vc = OfiConnection(self, link, next(self.numbers))
        self.channels[vc.number] = vc
        self.resting = False
        return vc

    def vc_init(self, link: Link) -> Connection:
        vc = self.connection(link)
        self.lifelines.vc_init(vc.lifeline)
        return vc

    def connect_to_root(self, link: Link) -> Connection:
        vc = self.connection(link)
        self.lifelines.connect_to_root(vc.lifeline)
        return vc

    def on_signal(
        self, vc: OfiConnection, signal: int, first: int, second: int, third: int
    ) -> None:
        """Take what came over the lifeline."""
        if signal == Signal.TICKET:
            vc.their_number, vc.their_ticket = first, second
            self._greet(vc)
        elif signal == Signal.PING:
            transfers = sum(isinstance(work, Transfer) for work in vc.deferred)
            vc.lifeline.signal(Signal.PONG, vc.next_in, vc.next_out, transfers)
        elif signal == Signal.PONG:
            if not vc.audit.on_pong(first, second, third):
                self._end(
                    vc,
                    f"it answers over TCP, but libfabric's {self.endpoint.provider} does not "
                    "reach it; --transport shm,tcp does without libfabric",
                )
        else:
            vc.goodbye_heard = True
            self._end_if_agreed(vc)

    def _greet(self, vc: OfiConnection) -> None:
        card = vc.link.card
        try:
            self.direct(vc, card["name"], card["message"], "immediate" in vc.shared)
        except FabricError as error:
            self.on_failure(vc, str(error))
            return
        if vc.shared & {"rma", "tagged"}:
            vc.copies = Copies(self, vc, "rma" in vc.shared, self.allowance)
        vc.directed = True
        self.send_note(vc, Note.GREETING.pack())
        self.on_room(vc)
        vc.audit.start()

    def on_stall(self, vc: Any) -> None:
        vc.audit.start()

    def on_loss(self) -> None:
        for vc in self.channels.values():
            assert isinstance(vc, OfiConnection)
            if vc.directed:
                vc.audit.doubt()

    def on_room(self, vc: Any) -> None:
        if vc.directed and vc.greeted and not (vc.open or vc.deferred or vc.broken):
            vc.open = True
            vc.link.opened()

    def on_note(self, vc: Any, note: bytes) -> None:
        kind, *numbers = notes.LAYOUT.unpack(note)
        if kind == Note.GREETING:
            vc.greeted = True
            self.on_room(vc)
        elif kind == Note.GOODBYE:
            vc.peer_terminating = True
            vc.lifeline.signal(Signal.GOODBYE_HEARD)
            self._end_if_agreed(vc)
        else:
            vc.copies.on_note(kind, *numbers)

    def vc_terminate(self, vc: Connection) -> None:
        assert isinstance(vc, OfiConnection)
        if vc.open and not vc.terminating:
            vc.terminating = True
            self.send_note(vc, Note.GOODBYE.pack())
        elif vc.lifeline.vc is not None and not vc.lifeline.vc.open:
            self.lifelines.vc_terminate(vc.lifeline.vc)

    def _end_if_agreed(self, vc: OfiConnection) -> None:
        if vc.peer_terminating and (vc.goodbye_heard or not vc.terminating):
            self._end(vc, "its connection closed")

    def on_hang_up(self, vc: OfiConnection, reason: str) -> None:
        """The lifeline has closed."""
        if vc.goodbye_heard or not vc.directed:
            self._end(vc, reason)
        else:
            self.on_failure(vc, reason)

    def on_failure(self, vc: Any, reason: str) -> None:
        if not vc.broken:
            vc.broken = True
            self.call_later(LAST_WORDS, partial(self._drain_and_end, vc, reason))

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
        vc.open, vc.ended, vc.broken = False, True, True
        del self.channels[vc.number]
        self.stalled.pop(vc, None)
        if vc.lifeline.vc is not None:
            self.lifelines.vc_destroy(vc.lifeline.vc)
        # What is posted stays in `pending`, and so keeps its memory: the provider may still use it.
        posted = [work for work, owner in self.pending.values() if owner is vc]
        for work in posted:
            if isinstance(work, Transfer) and work.awaits_peer:
                self.endpoint.cancel(work.context)
        for work in [*posted, *vc.deferred]:
            if isinstance(work, Transfer):
                self.call_later(0, partial(work.finish, reason))
        for work in vc.deferred:
            if isinstance(work, Parcel):
                work.memory.close()
        vc.deferred.clear()
        self.release_address(vc)
        vc.early.clear()

    def poll_control(self) -> bool:
        return self.lifelines.poll(POLL_IN | POLL_OUT | POLL_CONTROL)

    def fileno(self) -> int | None:
        return self.sleeper.epoll.fileno()

    def arm(self) -> bool:
        if self.postponed or time.monotonic() < self.busy_until:
            return False
        code = 0 if self.sleeper.queue is None else self.endpoint.try_wait()
        if code == -abi.FI_EAGAIN:
            return False
        active, self.active = self.active, False
        # Only after success is the descriptor sure to tell of the next completion.
        self.sleeper.arm(bool(code or self.stalled or self.starved), active)
        self.asleep = True
        return True

    def disarm(self) -> None:
        self.asleep = False
        self.sleeper.disarm()

    def wake(self) -> None:
        self.call_later(0, lambda: None)

    def offer_copy(self, vc: Connection, source: Span) -> DirectCopy | None:
        copies = self._expect_transfer(vc)
        return None if copies is None else copies.offer(source)

    def accept_copy(self, vc: Connection, handle: int, nbytes: int) -> DirectCopy | None:
        copies = self._expect_transfer(vc)
        return None if copies is None else copies.accept(handle, nbytes)

    def _expect_transfer(self, vc: Connection) -> Copies | None:
        # A provider moves a chunk as it is polled, with no completion to show that we aren't idle.
        self.busy_until = time.monotonic() + TRANSFER_SPINS * self.host.settings.spin
        assert isinstance(vc, OfiConnection)
        return None if vc.broken else vc.copies

    def expose(self, memory: Span) -> Region | None:
        if "rma" not in self.endpoint.capabilities.features:
            return None
        try:
            return Exposed(self.endpoint, memory)
        except FabricError:
            return None  # such as at the limit of locked memory; frames still work

    def reach(self, vc: Connection, key: bytes) -> RemoteRegion | None:
        assert isinstance(vc, OfiConnection)
        return Reached(self, vc, key) if "rma" in vc.shared else None

    def atomic_limit(self, element: str, op: str) -> int:
        return self.atomics.get((element, op), 0)
