"""The origin side: `OriginQueue` runs one rank's calls on one target, in order.

It chooses among three paths. The direct path (direct.py) works on the memory of a rank on this
host. On the native path, a transport reads, writes and updates the window. Everything else is sent
as requests, which the target's `TargetHandler` serves.

A call that can finish at once makes no operation. A small request that wants no reply is copied
into a batch, which leaves with the next request that wants one, or in the next poll. So puts and
the flush or unlock after them take one frame and one round trip.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, IDLE, WORKED
from aiompi.core.receive import Receive
from aiompi.core.send import Send
from aiompi.core.wire import RMA
from aiompi.counters import Counters
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.errors import ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import fence
from aiompi.rma.arguments import RmaAccess
from aiompi.rma.channel import as_payload, new_buffer, with_call_name
from aiompi.rma.direct import DirectTarget
from aiompi.rma.locks import TicketLock
from aiompi.rma.op_queue import OpQueue, RmaOp, RmaWait, Steps
from aiompi.rma.protocol import (
    ACCUMULATE,
    BATCH,
    BATCH_LIMIT,
    CODE_SHIFT,
    COMPLETE,
    FLUSH,
    GET,
    GET_ACCUMULATE,
    GET_KEY,
    HAS_LAYOUT,
    LAYOUT,
    LOCK,
    NOTICE_UNIT,
    PUT,
    RECORD_SIZE,
    UNLOCK,
    UPDATE_LIMIT,
    WAKE_ME,
)
from aiompi.rma.target import TargetHandler
from aiompi.transports.remote import Done, RemoteRegion
from aiompi.transports.table import Transport

CHUNKS_IN_FLIGHT = 4
SLICES_IN_CALL = 2
"""A direct access of up to this many slices is done inside its call."""
OPERATIONS_IN_FLIGHT = 4
"""This many operations may be incomplete before a call waits, however large they are."""
OPERATION_OVERHEAD = 4096
"""The bytes that an incomplete operation holds beyond its buffers."""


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

    def __init__(self, queue: "OriginQueue", rma_op: RmaOp) -> None:
        self.setup(rma_op.engine, rma_op.name, rma_op.rank, queue.rank, 0)
        self.queue = queue
        self.on_success: Callable[[], object] | None = None
        self.failure_text = ""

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
        reply = self.queue.send_request(self.name, FLUSH, 0, NOTHING)
        reply.parent = self
        if reply.done:
            self.child_finished(reply)

    def child_finished(self, child: Operation) -> None:
        if not self.done:
            self.finish(child.error or MPIError(self.failure_text))


class OriginQueue(DirectTarget):
    """This rank's pending operations on one target. A dynamic window's ``size`` is -1.

    The public methods return None if they have finished, and otherwise an operation.
    """

    def __init__(self, handler: TargetHandler, rank: int, size: int, unit: int) -> None:
        DirectTarget.__init__(self, handler, rank, size < 0)
        self.size = size
        self.unit = unit
        self.dtype: Any = None
        """The dtype of the array that the target gave to `Win.Create`, if any."""
        self.accessible = False
        """Whether a lock or `Start` has opened an epoch on it."""
        self.idle = True
        """Whether it has no pending operation and no unreported error."""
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
        self.task_lock: deque[Operation] | None = None
        """The turns of the `Win.locked` blocks of this target. The first is inside its block."""
        self.locking_task: object = None
        """The task or the thread of that block."""
        self.batch: Buffer | None = None
        self.batch_size = self.batch_sends = self.batch_bytes = 0
        self.batch_job_due = False

    def _new_op(self, name: str) -> RmaOp:
        rma_op = RmaOp(self.op_queue, name, self.context.rank, self.rank)
        self.active[rma_op] = None
        self.idle = False
        rma_op.watch(partial(self._retire, rma_op))
        return rma_op

    def _start(self, rma_op: RmaOp, steps: Steps) -> RmaOp:
        """Run ``steps`` after everything that was started earlier."""
        rma_op.start(steps)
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
            while self.active and (wait := next(iter(self.active.values()))) and not wait.done:
                wait.finish(None)
            self.advancing = False

    def _is_oldest(self, rma_op: RmaOp) -> bool:
        return len(self.active) == 1 or next(iter(self.active)) is rma_op

    def _wait_for_earlier(self, rma_op: RmaOp) -> Operation:
        """Return a child of ``rma_op`` that finishes once all earlier operations have."""
        wait = self.active[rma_op] = RmaWait(rma_op.engine, rma_op.name, rma_op.rank, self.rank, 0)
        rma_op.add_child(wait)
        return wait

    def take_error(self) -> BaseException | None:
        """Return the first error that the program has not seen, and forget the others."""
        if not self.failed:
            return None
        failed, self.failed = self.failed, []
        self.idle = not self.active
        for each in failed:
            if not each.reported:
                return each.error
        return None

    def check_present(self, name: str) -> None:
        """Raise if the target is gone."""
        if self.peer.gone_error is not None:
            raise self.peer.gone_error(RmaOp(self.op_queue, name, self.context.rank, self.rank))

    def is_flushed(self, remote: bool) -> bool:
        """Whether a flush would have nothing to wait for, and nothing to raise."""
        return self.idle and not (remote and self.unconfirmed) and self.peer.gone_error is None

    def poll_operations(self, remote: bool) -> None:
        """Poll inline for the operations so far, unless a flush must send a request anyway."""
        if not (self.idle or (remote and self.unconfirmed)) and self.active:
            newest: RmaOp = next(reversed(self.active))
            newest.ready()

    def _needs_no_op(self) -> bool:
        return self.is_flushed(True) and self.context.engine.tracer is None

    # Sending requests

    def _has_room(self, nbytes: int) -> bool:
        """Whether a batch with ``nbytes`` more could leave at once. So batches never pile up."""
        total = self.batch_size + nbytes
        allowed = total <= BATCH_LIMIT and not self.context.restricted
        return allowed and self.peer.send_queue.can_send_now(total, RMA)

    def _append(self, tag: int, detail: int, count: int, data: Buffer) -> None:
        batch, at, size = self.batch, self.batch_size, data.size
        end = at + _record_length(size)
        if batch is None or end > batch.nbytes:
            grown = new_buffer(min(end + at + 256, BATCH_LIMIT))
            if batch is not None:
                grown.write(0, batch, 0, at)
            batch = self.batch = grown
        batch.set_word(end - 8, 0)  # the padding
        batch.set_word(at, tag)
        batch.set_word(at + 8, detail)
        batch.set_word(at + 16, count)
        batch.set_word(at + 24, size)
        data.read_into(0, batch, at + RECORD_SIZE, size)
        self.batch_size = end
        self.batch_sends += size != 0
        self.batch_bytes += size

    def send_batch(self) -> None:
        """Send the requests that wait in the batch."""
        batch, size = self.batch, self.batch_size
        if batch is None:
            return
        counters: Counters = self.peer.counters[2]
        counters.sends += self.batch_sends - 1  # the requests are counted in place of their message
        counters.bytes += self.batch_bytes - size
        self.batch, self.batch_size, self.batch_sends, self.batch_bytes = None, 0, 0, 0
        self.handler.send("Flush", self.rank, BATCH, 0, size, batch.window(0, size, 0), False)

    def _batch_job(self) -> int:
        self.batch_job_due = False
        self.send_batch()
        return FINISHED_JOB

    def _send(self, name: str, tag: int, detail: int, count: int, data: Buffer) -> Send | None:
        """Send a request now, after those in the batch."""
        if self.batch is not None:
            joins = self._has_room(_record_length(data.size))
            if joins:
                self._append(tag, detail, count, data)
            self.send_batch()
            if joins:
                return None
        return self.handler.send(name, self.rank, tag, detail, count, data, data.size == 0)

    def _send_soon(self, name: str, tag: int, detail: int, count: int, data: Buffer) -> Send | None:
        """Add a request to the batch if possible, or else send it now."""
        if not self._has_room(_record_length(data.size)):
            return self._send(name, tag, detail, count, data)
        self._append(tag, detail, count, data)
        if not self.batch_job_due:
            self.batch_job_due = True
            self.context.engine.add_job(self._batch_job)
        return None

    def send_request(self, name: str, tag: int, count: int, result: Buffer | None) -> Receive:
        """Send a request without data, and return the receive for its reply."""
        tag = self.handler.with_serial(tag)
        reply = self.handler.expect(name, self.rank, tag, result)
        self._send(name, tag, 0, count, NOTHING)
        return reply

    # Synchronisation

    def acquire(self, name: str, exclusive: bool) -> Operation | None:
        """Take the target's lock."""
        has_ticket = self._needs_no_op() and self.is_mapped()
        if has_ticket:
            assert self.ticket_lock is not None
            if self.ticket_lock.try_uncontended(exclusive):
                return None
            self.ticket_lock.enqueue(self.context.rank, exclusive)
            if self.ticket_lock.poll(self.context.engine):
                return None
        rma_op = self._new_op(name)
        return self._start(rma_op, self._acquire(rma_op, exclusive, has_ticket))

    def _acquire(self, rma_op: RmaOp, exclusive: bool, has_ticket: bool) -> Steps:
        ticket_lock = self.ticket_lock
        if ticket_lock is not None and self.is_mapped():
            if not has_ticket:
                ticket_lock.enqueue(self.context.rank, exclusive)
            waiting = LockWait(rma_op.engine, rma_op.name, rma_op.rank, self.rank, 0)
            waiting.ticket_lock = ticket_lock
            self.handler.watch(self.rank)
            ticket_lock.wait(self.context.rank, waiting.on_done)
            rma_op.add_child(waiting)
        else:
            rma_op.add_child(self.send_request(rma_op.name, LOCK, exclusive, NOTHING))
        yield from ()

    def flush(self, name: str, remote: bool) -> Operation | None:
        """Wait for the operations so far. Later ones do not wait for the flush."""
        if not (self.active or (remote and self.unconfirmed)):
            return None
        rma_op = self._new_op(name)
        return self._start(rma_op, self._flush_in_turn(rma_op, remote))

    def _flush_in_turn(self, rma_op: RmaOp, remote: bool) -> Steps:
        self._flush(rma_op, remote)
        yield from ()

    def _flush(self, rma_op: RmaOp, remote: bool) -> None:
        if remote and self.unconfirmed:
            self._confirm(rma_op, FLUSH)
        if not (rma_op.stopped or self._is_oldest(rma_op)):
            wait = self._wait_for_earlier(rma_op)
            if remote:
                wait.watch(partial(self._flush_again, rma_op, self.cancelled_writes))

    def _confirm(self, rma_op: RmaOp, kind: int) -> Operation:
        """Send a FLUSH or an UNLOCK, whose reply confirms all earlier requests."""
        self.unconfirmed = False
        reply = self.send_request(rma_op.name, kind, 0, NOTHING)
        rma_op.add_child(reply)
        return reply

    def _flush_again(self, rma_op: RmaOp, cancelled_writes: int) -> None:
        if self.cancelled_writes != cancelled_writes and not rma_op.stopped:
            rma_op.add_child(self.send_request(rma_op.name, FLUSH, 0, NOTHING))

    def unlock(self, name: str, requested: bool) -> Operation | None:
        """Complete the operations so far, and release the lock if it was ``requested``."""
        if self._needs_no_op() and self._release(name, requested):
            return None
        rma_op = self._new_op(name)
        return self._start(rma_op, self._unlock(rma_op, requested))

    def _release(self, name: str, requested: bool) -> bool:
        """Release a lock under which all is complete. False if the target has freed the window."""
        if not requested:
            fence()  # as in a flush
        elif self.is_mapped():
            assert self.ticket_lock is not None
            self.ticket_lock.release(self.context.rank)  # its store follows all our accesses
        elif self.ticket_lock is None and self.rank not in self.handler.departed:
            self._send(name, UNLOCK, 0, 0, NOTHING)
        else:
            return False
        return True

    def _unlock(self, rma_op: RmaOp, requested: bool) -> Steps:
        if not self._is_oldest(rma_op):
            yield self._wait_for_earlier(rma_op)
        if not self.unconfirmed:
            if not self._release(rma_op.name, requested):
                self._confirm(rma_op, UNLOCK)
        elif requested and not self.is_mapped():
            self._confirm(rma_op, UNLOCK)
        else:
            try:
                yield self._confirm(rma_op, FLUSH)
            finally:
                self._release(rma_op.name, requested)

    def signal(self, name: str, kind: int) -> None:
        """Give the target a POST or COMPLETE notice."""
        handler = self.handler
        if not self.is_mapped():
            self._send(name, kind, 0, 0, NOTHING)
        elif self.control is not None:
            # The addition releases our earlier accesses to the rank that loads the count.
            word = handler.notice_word(self.context.rank, kind)
            if self.control.add(word, NOTICE_UNIT) & WAKE_ME:
                handler.notify(name, self.rank, kind, 0, 1)

    def complete(self) -> Operation | None:
        """Complete the operations so far, and tell the target."""
        if self._needs_no_op() and self.is_mapped():
            self.signal("Complete", COMPLETE)
            return None
        rma_op = self._new_op("Complete")
        return self._start(rma_op, self._complete(rma_op))

    def _complete(self, rma_op: RmaOp) -> Steps:
        if not self._is_oldest(rma_op):
            yield self._wait_for_earlier(rma_op)
        if self.unconfirmed:  # the notice must follow those requests
            rma_op.add_child(self._send_soon(rma_op.name, COMPLETE, 0, 0, NOTHING))
            if not rma_op.stopped:
                self._confirm(rma_op, FLUSH)
        elif self.is_mapped():
            self.signal(rma_op.name, COMPLETE)
        else:
            rma_op.add_child(self._send(rma_op.name, COMPLETE, 0, 0, NOTHING))

    # Puts, gets and accumulates

    def move(self, name: str, access: RmaAccess) -> RmaOp:
        """Start what `move_now` has left."""
        access.keep_datatype()
        rma_op = self._new_op(name)
        return self._start(rma_op, self._move(rma_op, access))

    def move_now(self, name: str, access: RmaAccess) -> bool:
        """Do a put, a get or an accumulate. Return False if that needs an operation."""
        if (not self.idle and self.op_queue.generators) or self.context.engine.tracer is not None:
            return False
        if self._may_be_direct(access, self.idle):
            if access.size > SLICES_IN_CALL * self.context.slice_size:
                return False
            while (outcome := self.move_slice(access)) == WORKED:
                if access.position == access.size:
                    return True
            if outcome == IDLE:
                return False
        if access.result is not None or self.dynamic or access.size > self.context.slice_size:
            return False
        if not self._has_room(_record_length(access.size)) or self._may_be_native(access):
            return False
        tag, offset = self._begin_requests(name, access, access.dataloop is not None)
        nbytes = access.size - access.position
        if not self._has_room(_record_length(nbytes)):  # the layout has taken it
            return False
        self.unconfirmed = True
        self._send_soon(name, tag, offset + access.position, nbytes, access.operand(nbytes))
        return True

    def _may_be_direct(self, access: RmaAccess, is_oldest: bool) -> bool:
        """Updates take effect in order, so one must not pass a request that may be on its way."""
        if self.memory is not None:
            return True
        in_order = access.update is None or (is_oldest and not self.unconfirmed)
        return self.control is not None and in_order

    def _may_be_native(self, access: RmaAccess) -> bool:
        peer = self.peer
        if access.dataloop is not None or not (self.native_atomics or access.update is None):
            return False
        if self.dynamic or not self.handler.is_present(self.rank) or not peer.routed:
            return False
        if peer.vc is not None and self.remote_region[0] is peer.vc:
            region = self.remote_region[1]
            return region is not None and (self.native_atomics or access.size >= region.shortest)
        return type(peer.transport).reach is not Transport.reach

    def _move(self, rma_op: RmaOp, access: RmaAccess) -> Steps:
        if self._may_be_direct(access, self._is_oldest(rma_op)):
            while (outcome := self.move_slice(access)) != FINISHED_JOB:
                if access.position == access.size:
                    return
                yield outcome
        if self._may_be_native(access):
            yield from self._find_remote_region(rma_op)
            if self.remote_region[1] is not None and self._may_be_native(access):
                yield from self._move_natively(rma_op, access)
                return
        # The core moves a put or a get in slices.
        most = access.size if access.update is None else min(self.context.slice_size, UPDATE_LIMIT)
        # A layout has its whole range checked before the first chunk changes anything.
        has_layout = access.dataloop is not None or (self.dynamic and access.size > most)
        tag, offset = self._begin_requests(rma_op.name, access, has_layout)
        rma_op.requested = access.source is not None
        chunk = self._send_chunk(rma_op, access, tag, offset, most)
        in_flight: deque[Operation | None] | None = None
        while access.position < access.size:
            in_flight = in_flight or deque()
            in_flight.append(chunk)
            oldest = in_flight.popleft() if len(in_flight) == CHUNKS_IN_FLIGHT else None
            yield WORKED if oldest is None else oldest
            chunk = self._send_chunk(rma_op, access, tag, offset, most)

    def _begin_requests(self, name: str, access: RmaAccess, has_layout: bool) -> tuple[int, int]:
        """Return the tag and the first offset for the requests of an access."""
        if access.update is None:
            tag = GET if access.source is None else PUT
        else:
            tag = ACCUMULATE if access.result is None else GET_ACCUMULATE
            tag |= access.update.code << CODE_SHIFT
        if not has_layout:
            return tag, access.low
        # It is never cancelled, since both sides keep the last datatype.
        description = access.datatype._describe()
        changed = NOTHING if description == self.description else as_payload(Span(description))
        self.description = description
        self._send_soon(name, LAYOUT, access.offset, access.items, changed)
        return tag | HAS_LAYOUT, 0

    def _send_chunk(
        self, rma_op: RmaOp, access: RmaAccess, tag: int, offset: int, most: int
    ) -> Operation | None:
        """Send the next request, and return what ends once it is complete."""
        at, nbytes = access.position, access.next_length(most)
        data = access.operand(nbytes)
        access.position += nbytes
        # Only its owner knows the bounds of a dynamic window.
        if access.result is None and not self.dynamic:
            self.unconfirmed = True
            send = self._send(rma_op.name, tag, offset + at, nbytes, data)
            rma_op.add_child(send)
            return send
        tag = self.handler.with_serial(tag)
        result = NOTHING if access.result is None else access.result.window(at, nbytes, 0)
        reply = self.handler.expect(rma_op.name, self.rank, tag, result)
        rma_op.add_child(self._send(rma_op.name, tag, offset + at, nbytes, data))
        rma_op.add_child(reply)
        return reply

    def _find_remote_region(self, rma_op: RmaOp) -> Steps:
        """Find out, once for each connection, whether the transport can access the window."""
        peer = self.peer
        if not self.handler.is_present(self.rank) or not peer.routed:
            return
        if peer.vc is not None and self.remote_region[0] is peer.vc:
            return
        self.remote_region, restarts = (None, None), peer.restarts
        reply = self.send_request(rma_op.name, GET_KEY, 0, None)
        keys: list[bytes] = []
        reply.watch(lambda: keys.append(_payload_of(reply)))
        rma_op.add_child(reply)
        yield reply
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
            reply = self.send_request(rma_op.name, GET_KEY, 0, None)
            rma_op.add_child(reply)
            yield reply
            yield from self._find_remote_region(rma_op)

    def _move_natively(self, rma_op: RmaOp, access: RmaAccess) -> Steps:
        source, result, update = access.source, access.result, access.update
        flat = all(each is None or each.nbytes == each.size for each in (source, result))
        most = self.context.slice_size * (8 if flat else 1)
        if update is not None:
            element = access.datatype._dtype
            most = self.peer.transport.atomic_limit(element.name, update.name) * element.itemsize
        in_flight: deque[Operation] = deque()
        while (at := access.position) < access.size:
            if at:
                yield in_flight.popleft() if len(in_flight) == CHUNKS_IN_FLIGHT else WORKED
            yield from self._wait_out_checkpoint(rma_op)
            if (region := self.remote_region[1]) is None:
                raise MPIError(f"{rma_op.describe()}: the target's memory is no longer in reach")
            transfer = NativeTransfer(self, rma_op)
            self.handler.native_transfers += 1
            rma_op.add_child(transfer)
            in_flight.append(transfer)
            nbytes = access.next_length(most)
            operand = access.operand(nbytes)
            access.position += nbytes
            packed, destination = operand.piece(0, operand.size), None
            if result is not None and result.nbytes == result.size:
                destination = result.piece(at, nbytes)
            elif result is not None:
                destination = new_buffer(nbytes)
                transfer.on_success = partial(result.write, at, destination, 0, nbytes)
            _start_native(region, access, access.low + at, packed, destination, transfer.on_done)
            if update is not None:
                yield transfer  # native transfers have no order of their own
        self.count(access)


def _record_length(size: int) -> int:
    return RECORD_SIZE + (size + 7 & ~7)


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
        if update.compares:
            data, compare = Span(data.read(0, size)), Span(data.read(size, size))
        region.update(offset, update.element, update.name, data, compare, result, done)
    elif result is None:
        region.write(offset, data, done)
    else:
        region.read(offset, result, done)
