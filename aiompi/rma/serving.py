"""The target side: serves each origin's requests in the order in which they were sent.

Nothing of a request is believed: `parse` checks its form and `Exposure.place` its range before any
memory is touched. Large data go straight between the window and the transport.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.progress import WORKED
from aiompi.datatypes.buffers import NOTHING, Buffer, items_of
from aiompi.datatypes.dataloop import ItemLayout
from aiompi.datatypes.dataloop_builder import run
from aiompi.datatypes.dataloop_encoding import rebuild
from aiompi.errors import ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import Control, fence
from aiompi.rma import protocol
from aiompi.rma.errands import Line, Steps
from aiompi.rma.exchange import Exchange, message_of, named, new_span
from aiompi.rma.locks import Turnstile
from aiompi.rma.memory import Exposure
from aiompi.rma.protocol import ANSWER, Order, parse, reply_tag
from aiompi.rma.updates import READ, Update
from aiompi.transports.remote import Region

LONG_UPDATE = 16 * 1024


def update_guarded(
    control: Control, update: Update, place: Buffer, operand: Span, result: Span | None
) -> None:
    """Update a part of a window, flat or scattered, and leave the guard."""
    try:
        if place.nbytes == place.size:
            update.apply(place, 0, operand, result, place.size)
        else:
            packed = place.piece(0, place.size)
            update.apply(packed, 0, operand, result, place.size)
            if update.action != READ:
                place.write(0, packed, 0, place.size)
    finally:
        control.leave()


class Visitor(Line):
    """One origin: its requests, its last layout, and a refusal that it has yet to hear."""

    tile: ItemLayout | None = None
    laid: Buffer | MPIError | None = None
    overlapping = False
    refusal: MPIError | None = None


class Server(Exchange):
    """``exposure`` is None once the window is freed here, and every request is then refused."""

    control: Control

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.exposure: Exposure | None = None
        self.visitors: dict[int, Visitor] = {}
        self.turnstiles: dict[int, Turnstile] = {}
        """By owner: our own, and those of the neighbours that we reach directly."""
        self.signals: Counter[tuple[int, int]] = Counter()
        """The POST and COMPLETE notices that no call has used yet, by rank and kind."""
        self.regions: dict[str, tuple[Region | None, Callable[[], bool]]] = {}
        """By transport, each with a test of whether the transport is as it was."""
        self.errands: Callable[[], list[Any]] = list
        self.watched: set[int] = set()
        self.watchers: set[int] = set()
        self.departed: set[int] = set()
        """The watched ranks that have freed the window without waiting for the others."""
        self.on_departure: Callable[[int], object] = int
        self.flights = 0
        """The native transfers that this rank has begun, and the transport has not ended."""
        self.retained: Exposure | None = None
        self.unused: set[int] = set()
        """Of this rank and its children in the tree, those that no longer use the window."""
        self.reported_to = -1
        self.on_unused_by_all: Callable[[], None] = lambda: None

    def open(self, memory: Span | None, control: Span) -> None:
        """Begin to serve ``memory``, or with None a dynamic window."""
        rank = self.context.rank
        self.exposure, self.control = Exposure(rank, memory), Control(control)
        self.turnstiles[rank] = Turnstile(self, rank, self.control)

    def watch(self, rank: int) -> None:
        """Hear of it if ``rank`` frees the window on its own."""
        if rank not in self.watched and rank != self.context.rank:
            self.watched.add(rank)
            self.tell("watching a window", rank, protocol.WATCH)

    def freed_by(self, rank: int) -> MPIError:
        """The error for a use of the window of a rank that has freed it."""
        error = MPIError(f"rank {rank} has freed the window", ErrorClass.WIN)
        return self.context.rank_map.blame(error)

    def _tell_freed(self, rank: int) -> None:
        self.tell("Free", rank, protocol.FREED, next(iter(self.context.rank_map.dead_ranks()), -1))

    def _present_from(self, *ranks: int) -> list[int]:
        """These ranks of the tree. One that is gone is replaced by its children."""
        found: list[int] = []
        for rank in ranks:
            if rank < self.context.size:
                present = self.is_present(rank)
                found += [rank] if present else self._present_from(2 * rank + 1, 2 * rank + 2)
        return found

    def _parent_and_children(self) -> tuple[int, list[int]]:
        """This rank's neighbours in the tree of those that are present. The root is its own parent.

        If rank 0 is gone, the first rank without an ancestor is the parent of the other such ranks.
        """
        ours = parent = self.context.rank
        children = self._present_from(2 * ours + 1, 2 * ours + 2)
        while parent:
            parent = (parent - 1) // 2
            if self.is_present(parent):
                return parent, children
        root, *others = self._present_from(0)
        return root, children + others if root == ours else children

    def note_unused(self, rank: int) -> None:
        """This rank will send no more requests, or no rank in the subtree of a child will."""
        self.unused.add(rank)
        self._report_unused()

    def _report_unused(self) -> None:
        context = self.context
        if context.rank not in self.unused or context.peer_table.leaving:
            return
        context.owner.failures.callbacks[self._report_unused] = None
        parent, children = self._parent_and_children()
        if parent != self.reported_to and self.unused.issuperset(children):
            self.reported_to = parent
            if parent == context.rank:
                self._note_unused_by_all()
            else:
                self.tell("Free", parent, protocol.FREED, 0, protocol.UNUSED_BELOW)

    def _note_unused_by_all(self) -> None:
        context = self.context
        if context.rank in self.unused:
            context.owner.failures.callbacks.pop(self._report_unused, None)
            children = self.unused.union(self._parent_and_children()[1]) - {context.rank}
            self.unused.clear()
            for child in sorted(children):
                self.tell("Free", child, protocol.FREED, 0, protocol.UNUSED_BY_ALL)
            context.engine.call_later(0, self.on_unused_by_all)  # not amid its own message

    def close(self, orderly: bool) -> None:
        """Stop serving. Unless that is ``orderly``, others may still be using the window."""
        if not orderly:
            for rank in sorted(self.watchers):
                self._tell_freed(rank)
            if any(region for region, _ in self.regions.values()):
                self.retained = self.exposure  # a provider finishes a write that it has begun
        self.exposure = None
        self.visitors.clear()
        for turnstile in self.turnstiles.values():
            turnstile.refuse_all(self.freed_by(self.context.rank))
        self.turnstiles.clear()
        self.control = Control(Span(bytearray(8)))  # the old one keeps the mapping
        self.drop_regions()

    def drop_regions(self) -> None:
        """Give back what the transports hold for this window."""
        regions, self.regions = self.regions, {}
        for region, _ in regions.values():
            if region is not None:
                region.close()

    def pending(self) -> list[Any]:
        return self.errands()

    def is_moving(self) -> bool:
        return self.flights > 0

    def is_idle(self) -> bool:
        return not self.errands()

    def on_request(self, message: IncomingMessage) -> None:
        if self.context.peer_table.leaving:
            message.drop()  # our farewell tells the origin
            return
        if message.source not in self.visitors:
            self.visitors[message.source] = Visitor(self.context.engine)
        visitor = self.visitors[message.source]
        visitor.add(self._serve(visitor, message))

    def _serve(self, visitor: Visitor, message: IncomingMessage) -> Steps:
        try:
            order = parse(message.tag, message.detail, message.count, message.size)
            if order.kind == protocol.FREED and order.length:
                message.drop()
                if order.length == protocol.UNUSED_BELOW:
                    self.note_unused(message.source)
                else:
                    self._note_unused_by_all()
                return
            if self.exposure is None or self.context.peer_table.leaving:
                if order.kind == protocol.WATCH:
                    self._tell_freed(message.source)
                raise self.freed_by(self.context.rank)
            if order.kind <= protocol.FETCH:
                yield from self._move(visitor, message, order, self.exposure)
            elif order.kind == protocol.LAYOUT:
                yield from self._lay_out(visitor, message, order, self.exposure)
            else:
                message.drop()
                self._coordinate(visitor, message, order, self.exposure)
        except MPIError as error:
            message.drop()
            if message.tag >= 0 and message.tag & ANSWER:
                self.refuse(message.source, message.tag, error)
            else:
                visitor.refusal = visitor.refusal or error

    def _answer(self, message: IncomingMessage, data: Buffer = NOTHING) -> None:
        if message.tag & ANSWER:
            self.tell("serving a window", message.source, reply_tag(message.tag), 0, 0, data)

    def _find(self, visitor: Visitor, order: Order, exposure: Exposure) -> Buffer:
        if not order.laid:
            return exposure.place(order.offset, run(0, order.length))
        laid = visitor.laid
        if isinstance(laid, MPIError):
            raise MPIError(str(laid), laid.error_code)
        if laid is None or not 0 <= order.offset <= laid.size - order.length:
            raise MPIError("the request is outside its own datatype", ErrorClass.RMA_RANGE)
        reads = order.kind == protocol.GET or (order.update and order.update.action == READ)
        if visitor.overlapping and not reads:
            raise MPIError("the items of the target datatype overlap", ErrorClass.TYPE)
        if order.offset + order.length == laid.size:
            visitor.laid = None  # it would keep detached memory within reach
        return laid.window(order.offset, order.length, 0)

    def _move(
        self, visitor: Visitor, message: IncomingMessage, order: Order, exposure: Exposure
    ) -> Steps:
        place = self._find(visitor, order, exposure)
        if order.kind == protocol.GET:
            message.drop()
            self._answer(message, place)
            return
        receive = self.take(message, place if order.update is None else None)
        yield receive
        if receive.error is not None:
            return  # the origin is gone, or this rank is leaving
        operand = NOTHING if order.update is None else receive.payload()
        receive.consume()
        result = new_span(order.length) if order.kind == protocol.FETCH else None
        if order.update is not None:
            yield from self.claim(self.control)
            update_guarded(self.control, order.update, place, operand, result)
        self._answer(message, NOTHING if result is None else message_of(result))
        if order.length > LONG_UPDATE:
            yield WORKED

    def _lay_out(
        self, visitor: Visitor, message: IncomingMessage, order: Order, exposure: Exposure
    ) -> Steps:
        receive = self.take(message, None)
        yield receive
        if receive.error is not None:
            return
        description = receive.payload().read(0, message.size)
        receive.consume()
        try:
            if description:
                visitor.tile = None
                visitor.tile = rebuild(description)
            if visitor.tile is None:
                raise MPIError("the request names no datatype", ErrorClass.TYPE)
            pattern = items_of(visitor.tile, order.length)
            visitor.overlapping = pattern.overlapping
            visitor.laid = exposure.place(order.offset, pattern)
        except MPIError as error:
            visitor.laid = error

    def _coordinate(
        self, visitor: Visitor, message: IncomingMessage, order: Order, exposure: Exposure
    ) -> None:
        kind, origin = order.kind, message.source
        own = self.turnstiles[self.context.rank]
        if kind == protocol.LOCK:
            own.request(origin, bool(order.length), partial(self._on_locked, message))
        elif kind in (protocol.FLUSH, protocol.UNLOCK):
            fence()
            if kind == protocol.UNLOCK:
                own.release(origin)
            refusal, visitor.refusal = visitor.refusal, None
            if refusal is not None:
                raise refusal
            self._answer(message)
        elif kind == protocol.POKE:
            if order.offset in self.turnstiles:
                self.turnstiles[order.offset].review(False)
        elif kind == protocol.REACH:
            self._answer(message, message_of(Span(self._key_for(origin, exposure))))
        elif kind == protocol.WATCH:
            self.watchers.add(origin)
        elif kind == protocol.FREED:
            self.context.rank_map.note_deaths([order.offset], origin)
            self.departed.add(origin)
            self.on_departure(origin)
            if origin in self.turnstiles:
                self.turnstiles[origin].refuse_all(self.freed_by(origin))
            for notice in protocol.POST, protocol.COMPLETE:
                self._end_waits(origin, notice, False)
        else:
            self.signals[origin, kind] += 1
            self._end_waits(origin, kind, True)

    def _end_waits(self, origin: int, notice: int, arrived: bool) -> None:
        while (waiting := self.context.queues.find_receive(origin, notice)) is not None:
            waiting.unpost()
            waiting.finish(None if arrived else named(waiting.describe(), self.freed_by(origin)))

    def _on_locked(self, message: IncomingMessage, error: BaseException | None, gone: int) -> None:
        if error is None:
            self._answer(message)
        else:
            self.refuse(message.source, message.tag, error, gone)

    def _key_for(self, origin: int, exposure: Exposure) -> bytes:
        """What lets the origin's transport reach our memory by itself, or nothing."""
        peer = self.context.rank_map.peer(origin)
        if peer.pause.active:
            return b""  # the transport may be shut; after the checkpoint the origin asks again
        name, vc = peer.transport.name, peer.vc
        if name in self.regions and not self.regions[name][1]():
            self.drop_regions()  # the transports were restarted, and all connections are new
        if name not in self.regions:
            usable = not exposure.dynamic and exposure.spans[0].nbytes
            region = peer.transport.expose(exposure.spans[0]) if usable else None
            self.regions[name] = region, lambda: peer.vc is vc
        region = self.regions[name][0]
        return b"" if region is None else region.key
