"""The target side: `TargetHandler` serves each origin's requests in the order they were sent.

No request is trusted. `parse` checks its form, and `ExposedMemory.buffer_at` its range, before any
memory is touched. A small request is served from its frame. Large data move directly between the
window and the transport.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.operation import Operation
from aiompi.core.progress import IDLE, WORKED
from aiompi.core.wire import EAGER
from aiompi.counters import Counters
from aiompi.datatypes.buffers import NOTHING, Buffer, items_of
from aiompi.datatypes.dataloop import ItemLayout
from aiompi.datatypes.dataloop_encoding import LONGEST, rebuild
from aiompi.errors import ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import Control, address_of, fence
from aiompi.rma import protocol
from aiompi.rma.accumulate import AccumulateOp, decode_accumulate
from aiompi.rma.channel import (
    Condition,
    RmaChannel,
    as_payload,
    new_buffer,
    reply_tag,
    with_call_name,
    zeroed,
)
from aiompi.rma.exposed import ExposedMemory
from aiompi.rma.locks import TicketLock
from aiompi.rma.op_queue import OpQueue, Steps
from aiompi.rma.protocol import (
    ACCUMULATE,
    BATCH,
    BATCH_LIMIT,
    CODE_MASK,
    CODE_SHIFT,
    COMPLETE,
    COMPLETES,
    FLUSH,
    GET,
    GET_ACCUMULATE,
    GET_KEY,
    HAS_LAYOUT,
    KIND_MASK,
    LARGEST,
    LAYOUT,
    LOCK,
    NOTICE_UNIT,
    OPEN,
    OPEN_ADDRESS,
    POST,
    POSTS,
    PUT,
    RECORD_SIZE,
    UNLOCK,
    UPDATE_LIMIT,
    WAKE_ME,
    WANTS_REPLY,
    array_start,
    control_size,
)
from aiompi.transports.remote import Region

LONG_UPDATE = 16 * 1024
SHORT_DESCRIPTION = 4096
rebuild_short = lru_cache(64)(rebuild)
"""Programs alternate among a few datatypes, such as the faces of a halo."""


class RmaRequest:
    """A well-formed request. Its range has not yet been checked against the window."""

    tag: int
    kind: int
    offset: int
    length: int
    size: int
    """The length of its data."""
    update: AccumulateOp | None


def parse(tag: int, detail: int, count: int, size: int) -> RmaRequest:
    """Decode an envelope whose payload has ``size`` bytes, or raise `MPIError`."""
    kind, code = tag & KIND_MASK, tag >> CODE_SHIFT & CODE_MASK
    if tag < 0 or not PUT <= kind <= BATCH:
        raise _malformed(f"no known kind in its tag {tag}")
    if not (-LARGEST < detail < LARGEST and 0 <= count < LARGEST):
        raise _malformed(f"offset {detail} and count {count}")
    if not tag & WANTS_REPLY and kind in (GET, GET_ACCUMULATE, FLUSH, LOCK, GET_KEY):
        raise _malformed("no WANTS_REPLY flag")
    if tag & HAS_LAYOUT and kind > GET_ACCUMULATE:
        raise _malformed("a layout, but moves no data")
    update: AccumulateOp | None = None
    expected = count if kind == PUT else 0
    if kind in (ACCUMULATE, GET_ACCUMULATE):
        update = decode_accumulate(code)
        if count % update.unit or count > UPDATE_LIMIT:
            raise _malformed(f"{count} bytes to update, in elements of {update.unit}")
        if update.compares and count != update.unit:
            raise _malformed(f"{count} bytes to compare")
        expected = update.operand_size(count)
    elif code:
        raise _malformed("an operation, but updates nothing")
    elif kind == LAYOUT:
        expected = min(max(size, 0), LONGEST)
    elif kind == BATCH:
        expected = min(count, BATCH_LIMIT)
    if size != expected:
        raise _malformed(f"{size} bytes of data, where {expected} belong")
    request = RmaRequest.__new__(RmaRequest)
    request.tag, request.kind, request.offset, request.length = tag, kind, detail, count
    request.size, request.update = size, update
    return request


def _malformed(has: str) -> MPIError:
    return MPIError(f"the request is malformed: it has {has}", ErrorClass.INTERN)


class TargetQueue(OpQueue):
    """One origin's requests, its last layout, and an error that it has not been told of."""

    def __init__(self, context: Context, origin: int) -> None:
        OpQueue.__init__(self, context.engine)
        self.origin = origin
        self.layout: ItemLayout | None = None
        self.layout_buffer: Buffer | None = None
        self.layout_error: MPIError | None = None
        self.overlapping = False
        self.pending_error: MPIError | None = None
        self.batch_position = 0
        """How much of the present batch has been served."""


@lru_cache(16)
def _closed_control(ranks: int) -> Control:
    """The control words of every freed window. No notice is counted in them, and no lock kept."""
    return Control(zeroed(control_size(ranks)))


class TargetHandler(RmaChannel):
    """Serves one window. Once it is freed here, ``exposed`` is None and every request fails."""

    control: Control

    def __init__(self, context: Context) -> None:
        RmaChannel.__init__(self, context)
        self.exposed: ExposedMemory | None = None
        self.queues: dict[int, TargetQueue] = {}
        self.ticket_locks: dict[int, TicketLock] = {}
        """By owner: this rank's lock, and those of the targets on the direct path."""
        self.posts = array_start(POSTS, context.size)
        self.completes = array_start(COMPLETES, context.size)
        self.used = zeroed(16 * (self.completes - self.posts))
        """How many notices of each count have been used. So only its sender writes a count."""
        self.regions: dict[str, tuple[Region | None, Callable[[], bool]]] = {}
        """By transport: the registered memory, and a test of whether it is still valid."""
        self.rma_ops: Callable[[], list[Any]] = list
        self.watched: set[int] = set()
        self.watchers: set[int] = set()
        self.departed: set[int] = set()
        """The watched ranks that have freed the window without waiting for the others."""
        self.native_transfers = 0
        """The native transfers that this rank has begun, and the transport has not ended."""
        self.retained: ExposedMemory | None = None
        self.unused: set[int] = set()
        """The ranks that have abandoned the window, among this one and its children in the tree."""
        self.reported_to = -1
        self.on_unused_by_all: Callable[[], Any] = list

    def open(self, memory: Span | None, control: Span, listed: bool) -> None:
        """Begin to serve ``memory``. None means a dynamic window; see `ExposedMemory`."""
        context = self.context
        self.control = Control(control)
        self.exposed = ExposedMemory(context, self.control, memory, listed)
        self.ticket_locks[context.rank] = TicketLock(self, context.rank, self.control)
        self.control.publish(OPEN_ADDRESS, address_of(control) + 8 * OPEN)
        self.control.publish(OPEN, context.id)

    def notice_word(self, rank: int, kind: int) -> int:
        """The control word that counts the POST or COMPLETE notices from ``rank``."""
        return rank + (self.posts if kind == POST else self.completes)

    def has_notice(self, rank: int, kind: int) -> bool:
        """Whether ``rank`` has sent a notice that no call has used."""
        # This load acquires all that the sender wrote before it counted the notice.
        word = self.notice_word(rank, kind)
        return self.control.load(word) - self.used.word(8 * (word - self.posts)) >= NOTICE_UNIT

    def use_notice(self, rank: int, kind: int) -> None:
        """Consume a notice."""
        at = 8 * (self.notice_word(rank, kind) - self.posts)
        self.used.set_word(at, self.used.word(at) + NOTICE_UNIT)

    def ask_for_message(self, rank: int, kind: int, wanted: bool) -> None:
        """Say whether ``rank`` must send a message when it counts its next notice.

        The flag shares a word with the count, so the sender sees it or we see the notice.
        """
        word = self.notice_word(rank, kind)
        if self.control.load(word) & WAKE_ME != wanted:
            self.control.add(word, WAKE_ME if wanted else -WAKE_ME)

    def watch(self, rank: int) -> None:
        """Ask ``rank`` to tell this one if it frees the window alone."""
        if rank not in self.watched and rank != self.context.rank:
            self.watched.add(rank)
            self.notify("watching a window", rank, protocol.WATCH, 0, 0)

    def freed_by(self, rank: int) -> MPIError:
        """The error for an access to ``rank`` after it has freed the window."""
        error = MPIError(f"rank {rank} has freed the window", ErrorClass.WIN)
        return self.context.rank_map.with_deaths(error)

    def _send_freed(self, rank: int) -> None:
        self.notify(
            "Free", rank, protocol.FREED, next(iter(self.context.rank_map.dead_ranks()), -1), 0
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
        if self.exposed is None:
            return
        self.control.store(OPEN, 0)
        self.exposed.close()
        if not orderly:
            for rank in sorted(self.watchers):
                self._send_freed(rank)
            if any([region for region, _ in self.regions.values()]):  # noqa: C419 (no closure)
                self.retained = self.exposed  # a provider finishes a write that it has begun
        self.exposed = None
        self.queues.clear()
        if not orderly:
            for ticket_lock in self.ticket_locks.values():
                ticket_lock.fail_waiters(self.freed_by(self.context.rank))
        self.ticket_locks.clear()
        self.control = _closed_control(self.context.size)  # this releases the old mapping
        if self.regions:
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

    def unserved(self, origin: int) -> Operation | None:
        """An operation that ends once the requests that have come from ``origin`` are served."""
        queue = self.queues.get(origin)
        if queue is None or not queue.generators:
            return None
        served = Operation(self.context.engine, "Fence", self.context.rank, origin, 0)
        queue.add(_finishing(served))
        return served

    def on_request(self, message: IncomingMessage) -> None:
        context = self.context
        if context.peer_table.leaving:
            message.drop()  # our CLOSE frame tells the origin
            return
        queue = self.queues.get(message.source)
        if queue is None:
            queue = self.queues[message.source] = TargetQueue(context, message.source)
        if message.kind == EAGER:
            at_once = not queue.generators and context.engine.tracer is None
            if at_once and self._serve(
                queue,
                message.tag,
                message.detail,
                message.count,
                message.frame,
                message.frame_offset,
                message.size,
            ):
                message.count_received()
                message.drop()
                return
            message.pull(None)
        queue.add(self._serve_later(queue, message))

    def _serve_later(self, queue: TargetQueue, message: IncomingMessage) -> Steps:
        """Serve a request that has to wait for its data, for earlier ones or for a lock."""
        tag, detail, count, size = message.tag, message.detail, message.count, message.size
        try:
            request = parse(tag, detail, count, size)
            memory = self._target_buffer(queue, request) if request.kind == PUT else None
        except MPIError as error:
            message.drop()
            self._fail(queue, tag, error)
            return
        data: Span = NOTHING
        if size:
            receive = self.take(message, memory)
            yield receive
            if receive.error is not None:
                return  # the origin is gone, or this rank is leaving
            data = receive.payload() if memory is None else data
            receive.consume()
        else:
            message.drop()
        if memory is not None:
            self._reply(queue.origin, tag, NOTHING)
            return
        while not self._serve(queue, tag, detail, count, data, 0, size):
            yield IDLE
        if count > LONG_UPDATE:
            yield WORKED

    def _serve(
        self, queue: TargetQueue, tag: int, detail: int, count: int, data: Span, at: int, size: int
    ) -> bool:
        """Serve a request whose data are here. False means: try again, for the accumulate lock."""
        try:
            request = parse(tag, detail, count, size)
            if request.kind == BATCH:
                return self._serve_batch(queue, data, at, size)
            if request.update is not None:
                return self._accumulate(queue, request, data, at)
            if request.kind == PUT:
                self._target_buffer(queue, request).write(0, data, at, size)
                self._reply(queue.origin, tag, NOTHING)
            elif request.kind == GET:
                self._reply(queue.origin, tag, self._target_buffer(queue, request))
            elif request.kind == LAYOUT:
                self._set_layout(queue, request, data.read(at, size))
            else:
                self._synchronize(queue, request)
        except MPIError as error:
            self._fail(queue, tag, error)
        return True

    def _serve_batch(self, queue: TargetQueue, data: Span, start: int, nbytes: int) -> bool:
        counters: Counters = self.context.rank_map.peer(queue.origin).counters[2]
        while queue.batch_position < nbytes:
            at = start + queue.batch_position
            left = nbytes - queue.batch_position - RECORD_SIZE
            size = data.word(at + 24) if left >= 0 else -1
            if not 0 <= size <= left or data.word(at) & KIND_MASK == BATCH:
                queue.batch_position = 0
                raise _malformed("a batch that is not a series of requests")
            tag, detail, count = data.word(at), data.word(at + 8), data.word(at + 16)
            if not self._serve(queue, tag, detail, count, data, at + RECORD_SIZE, size):
                return False
            queue.batch_position += RECORD_SIZE + (size + 7 & ~7)
            counters.receives += size != 0
            counters.received_bytes += size
        queue.batch_position = 0
        counters.receives -= 1  # the requests are counted in place of their message
        counters.received_bytes -= nbytes
        return True

    def _fail(self, queue: TargetQueue, tag: int, error: MPIError) -> None:
        if tag >= 0 and tag & WANTS_REPLY:
            self.send_error(queue.origin, tag, error)
        elif queue.pending_error is None:
            queue.pending_error = error

    def _reply(self, origin: int, tag: int, data: Buffer) -> None:
        if tag & WANTS_REPLY:
            self.send("serving a window", origin, reply_tag(tag), 0, 0, data, data.size == 0)

    def _exposed(self) -> ExposedMemory:
        if self.exposed is None or self.context.peer_table.leaving:
            raise self.freed_by(self.context.rank)
        return self.exposed

    def _target_buffer(self, queue: TargetQueue, request: RmaRequest) -> Buffer:
        exposed = self._exposed()
        if not request.tag & HAS_LAYOUT:
            return exposed.buffer_at(request.offset, request.length, None)
        if queue.layout_error is not None:
            raise MPIError(str(queue.layout_error), queue.layout_error.error_code)
        layout_buffer = queue.layout_buffer
        if layout_buffer is None or not 0 <= request.offset <= layout_buffer.size - request.length:
            raise MPIError("the request is outside its own datatype", ErrorClass.RMA_RANGE)
        writes = request.kind == PUT if request.update is None else request.update.writes
        if queue.overlapping and writes:
            raise MPIError("the items of the target datatype overlap", ErrorClass.TYPE)
        if request.offset + request.length == layout_buffer.size:
            queue.layout_buffer = None  # otherwise it would keep detached memory accessible
        return layout_buffer.window(request.offset, request.length, 0)

    def _accumulate(self, queue: TargetQueue, request: RmaRequest, data: Span, at: int) -> bool:
        assert request.update is not None
        control = self.control
        if not self.lock_accumulates(control):
            return False
        try:
            memory = self._target_buffer(queue, request)
            result = new_buffer(request.length) if request.kind == GET_ACCUMULATE else None
            request.update.apply(memory, 0, data, at, result, 0, request.length)
        finally:
            control.leave()
        self._reply(queue.origin, request.tag, NOTHING if result is None else result)
        return True

    def _set_layout(self, queue: TargetQueue, request: RmaRequest, description: bytes) -> None:
        exposed = self._exposed()
        queue.layout_buffer = queue.layout_error = None
        try:
            if description:
                queue.layout = None
                short = len(description) <= SHORT_DESCRIPTION
                queue.layout = rebuild_short(description) if short else rebuild(description)
            if queue.layout is None:
                raise MPIError("the request names no datatype", ErrorClass.TYPE)
            dataloop = items_of(queue.layout, request.length)
            queue.overlapping = dataloop.overlapping
            queue.layout_buffer = exposed.buffer_at(request.offset, 0, dataloop)
        except MPIError as error:
            queue.layout_error = error

    def _synchronize(self, queue: TargetQueue, request: RmaRequest) -> None:
        kind, origin = request.kind, queue.origin
        if kind == protocol.FREED and request.length:
            if request.length == protocol.UNUSED_BELOW:
                self.note_unused(origin)
            else:
                self._note_unused_by_all()
            return
        if kind == protocol.WATCH and self.exposed is None:
            self._send_freed(origin)
        exposed = self._exposed()
        own: TicketLock = self.ticket_locks[self.context.rank]
        if kind == LOCK:
            self.watchers.add(origin)
            own.enqueue(origin, request.length != 0)
            if own.try_grant(origin):
                self._reply(origin, request.tag, NOTHING)
            else:
                own.wait(origin, partial(self._on_locked, origin, request.tag))
        elif kind in (FLUSH, UNLOCK):
            fence()  # a neighbour that the origin tells next must see what we wrote for it
            if kind == UNLOCK:
                own.release(origin)
            error, queue.pending_error = queue.pending_error, None
            if error is not None:
                raise error
            self._reply(origin, request.tag, NOTHING)
        elif kind in (POST, COMPLETE):
            self._on_notice(origin, kind, request.length != 0)
        elif kind == protocol.WAKE:
            if request.offset in self.ticket_locks:
                self.ticket_locks[request.offset].grant(False)
        elif kind == GET_KEY:
            self._reply(origin, request.tag, as_payload(Span(self._key_for(origin, exposed))))
        elif kind == protocol.WATCH:
            self.watchers.add(origin)
        else:
            self.context.rank_map.note_deaths([request.offset], origin)
            self.departed.add(origin)
            if origin in self.ticket_locks:
                self.ticket_locks[origin].fail_waiters(self.freed_by(origin))
            self._end_waits(origin, POST, False)
            self._end_waits(origin, COMPLETE, False)

    def _on_notice(self, origin: int, kind: int, counted: bool) -> None:
        if not counted:
            self.control.add(self.notice_word(origin, kind), NOTICE_UNIT)
        if self.has_notice(origin, kind):  # a counted one may have been used before this message
            self._end_waits(origin, kind, True)
        if self.context.queues.find_receive(origin, kind) is None:
            self.ask_for_message(origin, kind, False)

    def _end_waits(self, origin: int, notice: int, arrived: bool) -> None:
        while (waiting := self.context.queues.find_receive(origin, notice)) is not None:
            waiting.unpost()
            waiting.finish(
                None if arrived else with_call_name(waiting.describe(), self.freed_by(origin))
            )

    def _on_locked(self, origin: int, tag: int, error: BaseException | None, gone: int) -> None:
        if error is None:
            self._reply(origin, tag, NOTHING)
        else:
            self.send_error(origin, tag, error, gone)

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


class Notices(Condition):
    """Holds once each of ``ranks`` has sent a notice of ``kind`` that no call has used."""

    def __init__(self, handler: TargetHandler) -> None:
        self.handler = handler

    def poll_for(self, kind: int, ranks: list[int]) -> bool:
        """`Condition.poll` for these notices."""
        self.kind, self.ranks = kind, ranks
        return self.poll(self.handler.context.engine)

    def holds(self) -> bool:
        for rank in self.ranks:  # noqa: SIM110 (a generator is slow)
            if not self.handler.has_notice(rank, self.kind):
                return False
        return True


def _finishing(operation: Operation) -> Steps:
    if not operation.done:
        operation.finish(None)
    yield from ()
