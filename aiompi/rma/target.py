"""The target side: `TargetHandler` serves each origin's requests in the order they were sent.

No request is trusted. `parse` checks its form, and `ExposedMemory.buffer_at` its range, before any
memory is touched. Large data move directly between the window and the transport.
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
from aiompi.rma.accumulate import READ, AccumulateOp
from aiompi.rma.channel import RmaChannel, as_payload, new_span, with_call_name
from aiompi.rma.locks import TicketLock
from aiompi.rma.memory import ExposedMemory
from aiompi.rma.op_queue import OpQueue, Steps
from aiompi.rma.protocol import WANTS_REPLY, RmaRequest, parse, reply_tag
from aiompi.transports.remote import Region

LONG_UPDATE = 16 * 1024


def accumulate_and_unlock(
    control: Control, update: AccumulateOp, memory: Buffer, operand: Span, result: Span | None
) -> None:
    """Update part of a window, contiguous or not, and release the accumulate lock."""
    try:
        if memory.nbytes == memory.size:
            update.apply(memory, 0, operand, result, memory.size)
        else:
            packed = memory.piece(0, memory.size)
            update.apply(packed, 0, operand, result, memory.size)
            if update.action != READ:
                memory.write(0, packed, 0, memory.size)
    finally:
        control.leave()


class TargetQueue(OpQueue):
    """One origin's requests, its last layout, and an error that it has not been told of."""

    layout: ItemLayout | None = None
    layout_buffer: Buffer | MPIError | None = None
    overlapping = False
    pending_error: MPIError | None = None


class TargetHandler(RmaChannel):
    """Serves one window. Once it is freed here, ``exposed`` is None and every request fails."""

    control: Control

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.exposed: ExposedMemory | None = None
        self.queues: dict[int, TargetQueue] = {}
        self.ticket_locks: dict[int, TicketLock] = {}
        """By owner: this rank's lock, and those of the targets on the direct path."""
        self.notices: Counter[tuple[int, int]] = Counter()
        """The POST and COMPLETE notices that no call has used yet, by rank and kind."""
        self.regions: dict[str, tuple[Region | None, Callable[[], bool]]] = {}
        """By transport: the registered memory, and a test of whether it is still valid."""
        self.rma_ops: Callable[[], list[Any]] = list
        self.watched: set[int] = set()
        self.watchers: set[int] = set()
        self.departed: set[int] = set()
        """The watched ranks that have freed the window without waiting for the others."""
        self.on_departure: Callable[[int], object] = int
        self.native_transfers = 0
        """The native transfers that this rank has begun, and the transport has not ended."""
        self.retained: ExposedMemory | None = None
        self.unused: set[int] = set()
        """The ranks that have abandoned the window, among this one and its children in the tree."""
        self.reported_to = -1
        self.on_unused_by_all: Callable[[], None] = lambda: None

    def open(self, memory: Span | None, control: Span) -> None:
        """Begin to serve ``memory``. None means a dynamic window."""
        rank = self.context.rank
        self.exposed, self.control = ExposedMemory(rank, memory), Control(control)
        self.ticket_locks[rank] = TicketLock(self, rank, self.control)

    def watch(self, rank: int) -> None:
        """Ask ``rank`` to tell this one if it frees the window alone."""
        if rank not in self.watched and rank != self.context.rank:
            self.watched.add(rank)
            self.notify("watching a window", rank, protocol.WATCH)

    def freed_by(self, rank: int) -> MPIError:
        """The error for an access to ``rank`` after it has freed the window."""
        error = MPIError(f"rank {rank} has freed the window", ErrorClass.WIN)
        return self.context.rank_map.with_deaths(error)

    def _send_freed(self, rank: int) -> None:
        self.notify(
            "Free", rank, protocol.FREED, next(iter(self.context.rank_map.dead_ranks()), -1)
        )

    def _present_from(self, *ranks: int) -> list[int]:
        """Return these ranks of the tree, with each one that is gone replaced by its children."""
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
        """Record that this rank, or the whole subtree of a child, has abandoned the window."""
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
                self.notify("Free", parent, protocol.FREED, 0, protocol.UNUSED_BELOW)

    def _note_unused_by_all(self) -> None:
        context = self.context
        if context.rank in self.unused:
            context.owner.failures.callbacks.pop(self._report_unused, None)
            children = self.unused.union(self._parent_and_children()[1]) - {context.rank}
            self.unused.clear()
            for child in sorted(children):
                self.notify("Free", child, protocol.FREED, 0, protocol.UNUSED_BY_ALL)
            context.engine.call_later(0, self.on_unused_by_all)  # not while its message is handled

    def close(self, orderly: bool) -> None:
        """Stop serving. Unless that is ``orderly``, others may still be using the window."""
        if not orderly:
            for rank in sorted(self.watchers):
                self._send_freed(rank)
            if any(region for region, _ in self.regions.values()):
                self.retained = self.exposed  # a provider finishes a write that it has begun
        self.exposed = None
        self.queues.clear()
        for ticket_lock in self.ticket_locks.values():
            ticket_lock.fail_waiters(self.freed_by(self.context.rank))
        self.ticket_locks.clear()
        self.control = Control(Span(bytearray(8)))  # release the old mapping
        self.drop_regions()

    def drop_regions(self) -> None:
        """Deregister the window's memory from the transports."""
        regions, self.regions = self.regions, {}
        for region, _ in regions.values():
            if region is not None:
                region.close()

    def pending(self) -> list[Any]:
        return self.rma_ops()

    def is_moving(self) -> bool:
        return self.native_transfers > 0

    def is_idle(self) -> bool:
        return not self.rma_ops()

    def on_request(self, message: IncomingMessage) -> None:
        if self.context.peer_table.leaving:
            message.drop()  # our CLOSE frame tells the origin
            return
        if message.source not in self.queues:
            self.queues[message.source] = TargetQueue(self.context.engine)
        queue = self.queues[message.source]
        queue.add(self._serve(queue, message))

    def _serve(self, queue: TargetQueue, message: IncomingMessage) -> Steps:
        try:
            request = parse(message.tag, message.detail, message.count, message.size)
            if request.kind == protocol.FREED and request.length:
                message.drop()
                if request.length == protocol.UNUSED_BELOW:
                    self.note_unused(message.source)
                else:
                    self._note_unused_by_all()
                return
            if self.exposed is None or self.context.peer_table.leaving:
                if request.kind == protocol.WATCH:
                    self._send_freed(message.source)
                raise self.freed_by(self.context.rank)
            if request.kind <= protocol.GET_ACCUMULATE:
                yield from self._transfer(queue, message, request, self.exposed)
            elif request.kind == protocol.LAYOUT:
                yield from self._receive_layout(queue, message, request, self.exposed)
            else:
                message.drop()
                self._synchronize(queue, message, request, self.exposed)
        except MPIError as error:
            message.drop()
            if message.tag >= 0 and message.tag & WANTS_REPLY:
                self.send_error(message.source, message.tag, error)
            else:
                queue.pending_error = queue.pending_error or error

    def _reply(self, message: IncomingMessage, data: Buffer = NOTHING) -> None:
        if message.tag & WANTS_REPLY:
            self.notify("serving a window", message.source, reply_tag(message.tag), 0, 0, data)

    def _target_buffer(
        self, queue: TargetQueue, request: RmaRequest, exposed: ExposedMemory
    ) -> Buffer:
        if not request.has_layout:
            return exposed.buffer_at(request.offset, run(0, request.length))
        layout_buffer = queue.layout_buffer
        if isinstance(layout_buffer, MPIError):
            raise MPIError(str(layout_buffer), layout_buffer.error_code)
        if layout_buffer is None or not 0 <= request.offset <= layout_buffer.size - request.length:
            raise MPIError("the request is outside its own datatype", ErrorClass.RMA_RANGE)
        reads = request.kind == protocol.GET or (request.update and request.update.action == READ)
        if queue.overlapping and not reads:
            raise MPIError("the items of the target datatype overlap", ErrorClass.TYPE)
        if request.offset + request.length == layout_buffer.size:
            queue.layout_buffer = None  # otherwise it would keep detached memory accessible
        return layout_buffer.window(request.offset, request.length, 0)

    def _transfer(
        self,
        queue: TargetQueue,
        message: IncomingMessage,
        request: RmaRequest,
        exposed: ExposedMemory,
    ) -> Steps:
        memory = self._target_buffer(queue, request, exposed)
        if request.kind == protocol.GET:
            message.drop()
            self._reply(message, memory)
            return
        receive = self.take(message, memory if request.update is None else None)
        yield receive
        if receive.error is not None:
            return  # the origin is gone, or this rank is leaving
        operand = NOTHING if request.update is None else receive.payload()
        receive.consume()
        result = new_span(request.length) if request.kind == protocol.GET_ACCUMULATE else None
        if request.update is not None:
            yield from self.lock_accumulates(self.control)
            accumulate_and_unlock(self.control, request.update, memory, operand, result)
        self._reply(message, NOTHING if result is None else as_payload(result))
        if request.length > LONG_UPDATE:
            yield WORKED

    def _receive_layout(
        self,
        queue: TargetQueue,
        message: IncomingMessage,
        request: RmaRequest,
        exposed: ExposedMemory,
    ) -> Steps:
        receive = self.take(message, None)
        yield receive
        if receive.error is not None:
            return
        description = receive.payload().read(0, message.size)
        receive.consume()
        try:
            if description:
                queue.layout = None
                queue.layout = rebuild(description)
            if queue.layout is None:
                raise MPIError("the request names no datatype", ErrorClass.TYPE)
            dataloop = items_of(queue.layout, request.length)
            queue.overlapping = dataloop.overlapping
            queue.layout_buffer = exposed.buffer_at(request.offset, dataloop)
        except MPIError as error:
            queue.layout_buffer = error

    def _synchronize(
        self,
        queue: TargetQueue,
        message: IncomingMessage,
        request: RmaRequest,
        exposed: ExposedMemory,
    ) -> None:
        kind, origin = request.kind, message.source
        own = self.ticket_locks[self.context.rank]
        if kind == protocol.LOCK:
            own.enqueue(origin, bool(request.length), partial(self._on_locked, message))
        elif kind in (protocol.FLUSH, protocol.UNLOCK):
            fence()
            if kind == protocol.UNLOCK:
                own.release(origin)
            error, queue.pending_error = queue.pending_error, None
            if error is not None:
                raise error
            self._reply(message)
        elif kind == protocol.WAKE:
            if request.offset in self.ticket_locks:
                self.ticket_locks[request.offset].grant(False)
        elif kind == protocol.GET_KEY:
            self._reply(message, as_payload(Span(self._key_for(origin, exposed))))
        elif kind == protocol.WATCH:
            self.watchers.add(origin)
        elif kind == protocol.FREED:
            self.context.rank_map.note_deaths([request.offset], origin)
            self.departed.add(origin)
            self.on_departure(origin)
            if origin in self.ticket_locks:
                self.ticket_locks[origin].fail_waiters(self.freed_by(origin))
            for notice in protocol.POST, protocol.COMPLETE:
                self._end_waits(origin, notice, False)
        else:
            self.notices[origin, kind] += 1
            self._end_waits(origin, kind, True)

    def _end_waits(self, origin: int, notice: int, arrived: bool) -> None:
        while (waiting := self.context.queues.find_receive(origin, notice)) is not None:
            waiting.unpost()
            waiting.finish(
                None if arrived else with_call_name(waiting.describe(), self.freed_by(origin))
            )

    def _on_locked(self, message: IncomingMessage, error: BaseException | None, gone: int) -> None:
        if error is None:
            self._reply(message)
        else:
            self.send_error(message.source, message.tag, error, gone)

    def _key_for(self, origin: int, exposed: ExposedMemory) -> bytes:
        """Return the remote key with which the origin's transport can access the window, or b""."""
        peer = self.context.rank_map.peer(origin)
        if peer.pause.active:
            return b""  # the transport may be shut; after the checkpoint the origin asks again
        name, vc = peer.transport.name, peer.vc
        if name in self.regions and not self.regions[name][1]():
            self.drop_regions()  # the transports were restarted, and all connections are new
        if name not in self.regions:
            usable = not exposed.dynamic and exposed.spans[0].nbytes
            region = peer.transport.expose(exposed.spans[0]) if usable else None
            self.regions[name] = region, lambda: peer.vc is vc
        region = self.regions[name][0]
        return b"" if region is None else region.key
