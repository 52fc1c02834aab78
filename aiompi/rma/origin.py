"""The origin side: `OriginQueue` runs one rank's calls on one target, in order.

It chooses among three paths. The direct path works on a mapping of the target's window. On the
native path, a transport reads, writes and updates the window. Everything else is sent as requests,
which the target's `TargetHandler` serves.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from aiompi.core.operation import Operation
from aiompi.core.progress import WORKED
from aiompi.core.receive import Receive
from aiompi.datatypes.buffers import NOTHING, Buffer, over
from aiompi.errors import ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import fence
from aiompi.rma import protocol
from aiompi.rma.accumulate import COMPARE, UPDATE_LIMIT
from aiompi.rma.arguments import RmaAccess
from aiompi.rma.channel import as_payload, new_span, with_call_name
from aiompi.rma.direct import RmaTarget
from aiompi.rma.locks import TicketLock
from aiompi.rma.op_queue import OpQueue, RmaOp, RmaWait, Steps
from aiompi.rma.target import TargetHandler, accumulate_and_unlock
from aiompi.transports.remote import Done, RemoteRegion
from aiompi.transports.table import Transport

CHUNKS_IN_FLIGHT = 4
OPERATIONS_IN_FLIGHT = 4
"""This many operations may be incomplete before a call waits, however large they are."""
OPERATION_OVERHEAD = 4096
"""The bytes that an incomplete operation holds beyond its buffers."""
OpSteps = Callable[[RmaOp], Steps]


class LockWait(RmaWait):
    """Waits for the lock of a window on the direct path."""

    ticket_lock: TicketLock

    def on_done(self, error: BaseException | None, gone: int) -> None:
        """The `LockCallback`: the lock is held, or cannot be."""
        if not self.done:
            call = f"{self.name}(rank={self.peer_rank}) on rank {self.rank}"
            self.finish(error and with_call_name(call, error))

    def reason(self) -> str:
        holders = ", ".join(map(str, self.ticket_lock.holders()))
        return holders and f"rank {holders} holds the lock"


class NativeTransfer(RmaWait):
    """A transfer by the transport. It cannot be stopped, so a cancellation waits for it."""

    queue: "OriginQueue"
    on_success: Callable[[], object] | None = None
    failure_text = ""

    def release(self) -> None:
        if self.failure_text:
            self.finish(None)

    def on_done(self, failure: str | None) -> None:
        """The transport's completion callback."""
        self.queue.handler.native_transfers -= 1
        if self.done:
            return
        if failure is None or self.cancelled:
            if self.on_success is not None and not self.cancelled:
                self.on_success()
            self.finish(None)
            return
        # The most likely cause is that the target died. A request will show whether it did.
        self.failure_text = f"{self.describe()}: the transfer failed: {failure}"
        reply = self.queue.send_request(self, protocol.FLUSH)
        reply.parent = self
        if reply.done:
            self.child_finished(reply)

    def child_finished(self, child: Operation) -> None:
        if not self.done:
            self.finish(child.error or MPIError(self.failure_text))


class OriginQueue(RmaTarget):
    """This rank's pending operations on one target.

    Methods that return `Steps` are passed to `start`.
    """

    def __init__(
        self, handler: TargetHandler, rank: int, size: int, unit: int, dynamic: bool
    ) -> None:
        super().__init__(handler.context.rank_map.peer(rank), size, unit)
        self.handler = handler
        self.context = handler.context
        self.rank = rank
        self.dynamic = dynamic
        self.op_queue = OpQueue(self.context.engine)
        self.active: OrderedDict[RmaOp, RmaWait | None] = OrderedDict()
        """The incomplete operations, oldest first. A value finishes when its key is the oldest."""
        self.backlog: OrderedDict[RmaOp, int] = OrderedDict()
        """The incomplete operations that no later one has waited for, with the bytes they hold."""
        self.backlog_bytes = 0
        self.advancing = False
        self.failed: list[RmaOp] = []
        self.unconfirmed = False
        """Whether a request that wants no reply has been sent since the last FLUSH or UNLOCK."""
        self.cancelled_writes = 0
        """The number of cancelled writes. No reply says when the target has applied them."""
        self.description = b""
        self.remote_region: tuple[Any, RemoteRegion | None] = None, None
        """The connection on which the target's region was looked up, and that region."""
        self.native_atomics = False
        self.lock: bool | None = None
        """None if no lock is held or awaited, False if ``MODE_NOCHECK`` skipped it, else True."""
        self.task_lock: asyncio.Lock | None = None
        self.locking_task: asyncio.Task[Any] | None = None

    def start(self, name: str, steps: OpSteps) -> RmaOp:
        """Run ``steps`` after everything that was started earlier."""
        rma_op = RmaOp(self.op_queue, name, self.context.rank, self.rank)
        self.active[rma_op] = None
        self.idle = False
        rma_op.watch(partial(self._retire, rma_op))
        self.op_queue.add(rma_op.execute(steps))
        return rma_op

    def add_to_backlog(self, rma_op: RmaOp, nbytes: int, limit: int) -> list[Operation]:
        """Count a new operation. Above ``limit``, return older ones for the caller to wait for."""
        oldest: list[Operation] = []
        if not rma_op.done:
            self.backlog[rma_op] = nbytes + OPERATION_OVERHEAD
            self.backlog_bytes += nbytes + OPERATION_OVERHEAD
        if self.backlog_bytes > limit:  # drain to half, so that few calls have to wait
            while self.backlog_bytes > limit // 2 and len(self.backlog) > OPERATIONS_IN_FLIGHT:
                older, held = self.backlog.popitem(last=False)
                self.backlog_bytes -= held
                oldest.append(older)
        return oldest

    def _note_failure(self, rma_op: RmaOp) -> None:
        """Keep a failed operation for the next flush, unless that must raise an earlier error."""
        while self.failed and self.failed[-1].reported:
            self.failed.pop()
        if not (self.failed and self.failed[0].needs_flush_to_report()):
            self.failed.append(rma_op)

    def _retire(self, rma_op: RmaOp) -> None:
        del self.active[rma_op]
        self.backlog_bytes -= self.backlog.pop(rma_op, 0)
        if rma_op.error is not None:
            self._note_failure(rma_op)
        if rma_op.cancelled and rma_op.requested:
            self.unconfirmed = True
            self.cancelled_writes += 1
        self.idle = not (self.active or self.failed)
        if not self.advancing:  # a loop: recursion would go one level deeper for each flush
            self.advancing = True
            while (wait := next(iter(self.active.values()), None)) and not wait.done:
                wait.finish(None)
            self.advancing = False

    def _wait_for_earlier(self, rma_op: RmaOp) -> Operation:
        """Return a child of ``rma_op`` that finishes once all earlier operations have."""
        wait = RmaWait(rma_op.engine, rma_op.name, rma_op.rank, self.rank, 0)
        if next(iter(self.active)) is rma_op:
            wait.finish(None)
        else:
            self.active[rma_op] = wait
        return rma_op.add_child(wait)

    def take_error(self) -> BaseException | None:
        """Return the first error that the program has not seen, and forget the others."""
        failed, self.failed = self.failed, []
        self.idle = not self.active
        return next((each.error for each in failed if not each.reported), None)

    def check_present(self, name: str) -> None:
        """Raise if the target is gone."""
        if self.peer.gone_error is not None:
            raise self.peer.gone_error(RmaOp(self.op_queue, name, self.context.rank, self.rank))

    def send_request(
        self, caller: Operation, tag: int, count: int = 0, result: Buffer | None = NOTHING
    ) -> Receive:
        """Send a request without data, and return the receive for its reply."""
        tag, reply = self.handler.prepare_reply(caller.name, self.rank, tag, result)
        self.handler.notify(caller.name, self.rank, tag, 0, count)
        return reply

    def acquire(self, exclusive: bool, rma_op: RmaOp) -> Steps:
        """The steps of a lock."""
        if self.memory is None:
            rma_op.add_child(self.send_request(rma_op, protocol.LOCK, exclusive))
        else:
            waiting = LockWait(rma_op.engine, rma_op.name, rma_op.rank, self.rank, 0)
            waiting.ticket_lock = self.handler.ticket_locks[self.rank]
            waiting.ticket_lock.enqueue(rma_op.rank, exclusive, waiting.on_done)
            rma_op.add_child(waiting)
        yield from ()

    def flush(self, remote: bool, rma_op: RmaOp) -> Steps:
        """The steps of a flush. Later operations do not wait for it."""
        if remote and self.unconfirmed:
            self.unconfirmed = False
            rma_op.add_child(self.send_request(rma_op, protocol.FLUSH))
        if not rma_op.stopped and not (wait := self._wait_for_earlier(rma_op)).done and remote:
            wait.watch(partial(self._flush_again, rma_op, self.cancelled_writes))
        yield from ()

    def _flush_again(self, rma_op: RmaOp, cancelled_writes: int) -> None:
        if self.cancelled_writes != cancelled_writes and not rma_op.stopped:
            rma_op.add_child(self.send_request(rma_op, protocol.FLUSH))

    def unlock(self, requested: bool, rma_op: RmaOp) -> Steps:
        """The steps of an unlock. Requests stay in order, so an UNLOCK request also flushes."""
        yield self._wait_for_earlier(rma_op)
        fence()
        if not requested:
            yield from self.flush(True, rma_op)
        elif self.memory is None:
            self.unconfirmed = False
            rma_op.add_child(self.send_request(rma_op, protocol.UNLOCK))
        elif self.rank in self.handler.ticket_locks:
            self.handler.ticket_locks[self.rank].release(rma_op.rank)

    def complete(self, rma_op: RmaOp) -> Steps:
        """The steps of `Win.Complete`."""
        yield self._wait_for_earlier(rma_op)
        fence()
        notice = self.handler.notify(rma_op.name, self.rank, protocol.COMPLETE)
        rma_op.add_child(notice)
        if not rma_op.stopped:
            yield from self.flush(True, rma_op)

    def move(self, access: RmaAccess, offset: int, rma_op: RmaOp) -> Steps:
        """The steps of a put, get or accumulate."""
        if self.memory is not None:
            yield from self._move_directly(
                access, over(self.memory, offset, access.spec.dataloop, 0)
            )
            return
        dataloop = access.spec.dataloop
        if dataloop.contiguous and (self.native_atomics or access.update is None):
            yield from self._find_remote_region(rma_op)
            if self.remote_region[1] is not None:
                yield from self._move_natively(rma_op, access, offset + dataloop.low)
                return
        yield from self._move_by_requests(rma_op, access, offset)

    def _chunks(self, access: RmaAccess, most: int) -> Iterator[tuple[int, int]]:
        """Split an access into offsets and lengths, at element boundaries."""
        signature = access.spec.datatype._map().signature
        unit = 1 if access.update is None else max(access.update.unit, signature.size, 1)
        step = min(max(1, most // unit) * unit, UPDATE_LIMIT)
        return ((at, min(step, access.size - at)) for at in range(0, access.size, step))

    def _operand(self, access: RmaAccess, at: int, nbytes: int) -> Buffer:
        if access.source is None:
            return NOTHING
        if access.update is not None and access.update.action == COMPARE:
            return access.source
        return access.source.window(at, nbytes, 0)

    def _move_directly(self, access: RmaAccess, memory: Buffer) -> Steps:
        source, result, update = access.source, access.result, access.update
        assert self.control is not None
        for at, nbytes in self._chunks(access, self.context.slice_size):
            if at:
                yield WORKED
            if update is not None:
                operand = self._operand(access, at, nbytes)
                packed = operand.piece(0, operand.size)
                old = None if result is None else new_span(nbytes)
                yield from self.handler.lock_accumulates(self.control)
                accumulate_and_unlock(
                    self.control, update, memory.window(at, nbytes, 0), packed, old
                )
                if result is not None and old is not None:
                    result.write(at, old, 0, nbytes)
            elif source is not None:
                source.read_into(at, memory, at, nbytes)
            elif result is not None:
                memory.read_into(at, result, at, nbytes)
        self.count(0 if source is None else source.size, 0 if result is None else result.size)

    def _move_by_requests(self, rma_op: RmaOp, access: RmaAccess, offset: int) -> Steps:
        handler, name, update, spec = self.handler, rma_op.name, access.update, access.spec
        if update is None:
            tag = protocol.PUT if access.writes() else protocol.GET
            chunks = iter([(0, access.size)])  # the core moves a message in slices
        else:
            tag = protocol.ACCUMULATE if access.result is None else protocol.GET_ACCUMULATE
            tag |= update.code << protocol.CODE_SHIFT
            chunks = self._chunks(access, self.context.slice_size)
        rma_op.requested = access.writes()
        # A layout has its whole range checked before the first chunk changes anything.
        checked = not self.dynamic or update is None or access.size <= self.context.slice_size
        if spec.dataloop.contiguous and checked:
            offset += spec.dataloop.low
        else:
            self._send_layout(name, access, offset)
            tag, offset = tag | protocol.HAS_LAYOUT, 0
        in_flight: deque[Operation] = deque()
        for at, nbytes in chunks:
            if at:
                yield in_flight.popleft() if len(in_flight) == CHUNKS_IN_FLIGHT else WORKED
            reply, whole_tag = None, tag
            # Only its owner knows the bounds of a dynamic window.
            if access.result is not None or self.dynamic:
                result = NOTHING if access.result is None else access.result.window(at, nbytes, 0)
                whole_tag, reply = handler.prepare_reply(name, self.rank, tag, result)
            self.unconfirmed = self.unconfirmed or reply is None
            data = self._operand(access, at, nbytes)
            send = rma_op.add_child(
                handler.notify(name, self.rank, whole_tag, offset + at, nbytes, data)
            )
            in_flight.append(send if reply is None else rma_op.add_child(reply))

    def _send_layout(self, name: str, access: RmaAccess, offset: int) -> None:
        """Send the target datatype. It is never cancelled, since both sides cache the last one."""
        description = access.spec.datatype._describe()
        new_description = (
            NOTHING if description == self.description else as_payload(Span(description))
        )
        self.description = description
        self.handler.notify(
            name, self.rank, protocol.LAYOUT, offset, access.spec.items, new_description
        )

    def _find_remote_region(self, rma_op: RmaOp) -> Steps:
        """Find out, once for each connection, whether the transport can access the window."""
        peer = self.peer
        if self.dynamic or not self.handler.is_present(self.rank) or not peer.routed:
            return
        if type(peer.transport).reach is Transport.reach:
            return
        if peer.vc is not None and self.remote_region[0] is peer.vc:
            return
        self.remote_region, restarts = (None, None), peer.restarts
        reply = self.send_request(rma_op, protocol.GET_KEY, 0, None)
        keys: list[bytes] = []
        reply.watch(lambda: keys.append(_payload_of(reply)))
        yield rma_op.add_child(reply)
        if peer.restarts != restarts:  # the key may be from before that checkpoint
            yield from self._find_remote_region(rma_op)
        elif peer.vc is not None and keys:
            self.remote_region = (
                peer.vc,
                peer.transport.reach(peer.vc, keys[0]) if keys[0] else None,
            )
            self.counters = peer.counters[2]
            if keys[0] and self.remote_region[1] is None and self.native_atomics:
                self.remote_region = None, None
                raise MPIError(
                    f"{rma_op.describe()}: the window has native atomics, but this rank's "
                    "connection can't make them",
                    ErrorClass.UNSUPPORTED_OPERATION,
                )

    def _wait_out_checkpoint(self, rma_op: RmaOp) -> Steps:
        """Wait until a checkpoint is over. It holds requests back, but breaks native transfers."""
        while not self.context.peer_table.may_connect:
            yield rma_op.add_child(self.send_request(rma_op, protocol.GET_KEY, 0, None))
            yield from self._find_remote_region(rma_op)

    def _move_natively(self, rma_op: RmaOp, access: RmaAccess, offset: int) -> Steps:
        source, result, update = access.source, access.result, access.update
        flat = all(each is None or each.nbytes == each.size for each in (source, result))
        most = self.context.slice_size * (8 if flat else 1)
        if update is not None:
            element = access.spec.datatype._dtype
            most = self.peer.transport.atomic_limit(element.name, update.name) * element.itemsize
        in_flight: deque[Operation] = deque()
        for at, nbytes in self._chunks(access, most):
            if at:
                yield in_flight.popleft() if len(in_flight) == CHUNKS_IN_FLIGHT else WORKED
            yield from self._wait_out_checkpoint(rma_op)
            if (region := self.remote_region[1]) is None:
                raise MPIError(f"{rma_op.describe()}: the target's memory is no longer in reach")
            transfer = NativeTransfer(rma_op.engine, rma_op.name, rma_op.rank, self.rank, 0)
            transfer.queue = self
            self.handler.native_transfers += 1
            in_flight.append(rma_op.add_child(transfer))
            operand = self._operand(access, at, nbytes)
            packed, destination = operand.piece(0, operand.size), None
            if result is not None and result.nbytes == result.size:
                destination = result.piece(at, nbytes)
            elif result is not None:
                destination = new_span(nbytes)
                transfer.on_success = partial(result.write, at, destination, 0, nbytes)
            _start_native(region, access, offset + at, packed, destination, transfer.on_done)
            if update is not None:
                yield transfer  # native transfers have no order of their own
        self.count(0 if source is None else source.size, 0 if result is None else result.size)


def _payload_of(reply: Receive) -> bytes:
    if reply.error is not None or reply.cancelled:
        return b""
    return reply.payload().read(0, reply.payload().nbytes)


def _start_native(
    region: RemoteRegion,
    access: RmaAccess,
    offset: int,
    data: Span,
    result: Span | None,
    done: Done,
) -> None:
    update, size = access.update, access.size
    if update is not None:
        compare = None
        if update.action == COMPARE:
            data, compare = Span(data.read(0, size)), Span(data.read(size, size))
        region.update(offset, update.element, update.name, data, compare, result, done)
    elif result is None:
        region.write(offset, data, done)
    else:
        region.read(offset, result, done)
