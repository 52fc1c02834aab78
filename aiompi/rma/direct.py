"""The direct path: small operations on a mapped window, which finish inside the call.

Each method returns False, and changes nothing, if anything is unusual or wrong. The general path
then does the call, or raises its error.
"""

from typing import Any

from aiompi.core.context import Context
from aiompi.core.operation import Operation
from aiompi.core.peer import Peer
from aiompi.core.requests import Request
from aiompi.counters import Counters
from aiompi.datatypes.buffers import Buffer, may_be_retyped
from aiompi.errors import MPIError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import Control, fence
from aiompi.rma.accumulate import AccumulateOp, find_accumulate, find_swap

SMALL = 1 << 30
"""The product of two numbers below this fits in a C integer."""
BYTES_PER_CLOCK_READ, CALL_COST = 4096, 512
"""Reading the clock is slow next to a short call, so several calls share one reading."""


class RmaTarget:
    """One target rank. ``memory`` and ``control`` are set if this rank has mapped its window."""

    counters: Counters

    def __init__(self, peer: Peer, size: int, unit: int) -> None:
        self.peer = peer
        self.size = size
        self.unit = unit
        self.memory: Span | None = None
        self.control: Control | None = None
        self.accessible = False
        """Whether a lock or `Start` has opened an epoch on it."""
        self.idle = True
        """Whether it has no pending operation and no unreported error."""

    def count(self, sent: int, received: int) -> None:
        """Update the counters for an access that sent no message."""
        self._count(sent, received)

    def _count(self, sent: int, received: int) -> None:
        """The same as `count`, as a C method for compiled callers."""
        counters = self.counters
        counters.sends += 1
        counters.bytes += sent
        if counters.single_copy_sends >= 0:
            counters.single_copy_sends += 1
            counters.single_copy_bytes += sent
        if received:
            counters.receives += 1
            counters.received_bytes += received


class DirectAccess:
    """The base class of `WindowState`, with the state that the direct path needs."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.targets: list[Any] = [None] * context.size
        self.finished = Operation(context.engine, "a window's operation", context.rank, 0, 0)
        self.finished.finish(None)
        self.freed = False
        self.fenced = False
        self.unfenced = False
        """Whether an operation has been started since the last fence, in its epoch."""
        self.virtual = context.engine.clock is not None
        self.bytes_since_clock_read = 0
        self.dtypes: list[Any] = [None] * context.size
        """For each rank, the dtype of the array that it gave to `Win.Create`, if any."""
        self.plain_updates = True
        self.cached_op: Any = None
        self.cached_datatype: Any = None
        self.cached_dense_type: Any = None
        self.cached_update: AccumulateOp | None = None

    def direct_target(self, rank: Any) -> RmaTarget | None:
        """Return the target if it is mapped and idle, else None."""
        if type(rank) is not int or not 0 <= rank < SMALL:
            return None
        index = rank
        if index >= len(self.targets) or self.context.engine.tracer is not None:
            return None
        target: RmaTarget | None = self.targets[index]
        if target is None or target.memory is None or not target.idle:
            return None
        return target if target.peer.gone_error is None else None

    def offset_in(self, target: RmaTarget, spec: Any, buffer: Buffer) -> int:
        """Return the byte offset of a contiguous access with ``buffer``, or else -1."""
        if not (target.accessible or self.fenced) or not is_plain(buffer):
            return -1
        datatype = buffer.datatype
        if datatype is not self.cached_dense_type:
            if not (datatype._constant and datatype._ready().dense):
                return -1
            self.cached_dense_type = datatype
        if (type(spec) is list or type(spec) is tuple) and len(spec) == 3:
            if spec[2] is not datatype or type(spec[1]) is not int:
                return -1
            if spec[1] * datatype._size != buffer.size:
                return -1
            spec = spec[0]
        if spec is None:
            count = 0
        elif type(spec) is int and 0 <= spec < SMALL and target.unit < SMALL:
            count = spec
        else:
            return -1
        if count * target.unit > target.size - buffer.size:
            return -1
        return count * target.unit

    def record(self, target: RmaTarget, sent: int, received: int) -> bool:
        """Count a completed call, and return True."""
        self.unfenced = self.fenced
        target._count(sent, received)
        return True

    def copy(self, buffer: Buffer, rank: Any, spec: Any, is_put: bool) -> bool:
        """Put or get."""
        target = self.direct_target(rank)
        if target is None or buffer.size > 2 * self.context.slice_size:
            return False
        offset = self.offset_in(target, spec, buffer)
        if offset < 0:
            return False
        assert target.memory is not None
        if is_put:
            target.memory.write(offset, buffer, 0, buffer.size)
            return self.record(target, buffer.size, 0)
        buffer.write(0, target.memory, offset, buffer.size)
        return self.record(target, 0, buffer.size)

    def has_wrong_type(self, update: Any, rank: int) -> bool:
        """Whether ``update`` would misinterpret the array that ``rank`` gave to `Win.Create`."""
        dtype = self.dtypes[rank]
        return dtype is not None and bool(update.has_wrong_type(dtype))

    def update_for(self, op: Any, datatype: Any) -> AccumulateOp | None:
        """Look up ``op`` for a predefined type. For a swap, ``op`` is the class `AccumulateOp`."""
        if op is not self.cached_op or datatype is not self.cached_datatype:
            try:
                update = (
                    find_swap(datatype) if op is AccumulateOp else find_accumulate(op, datatype)
                )
            except MPIError:
                return None
            # Of a window that has dtypes, only this rank's own memory is reached directly.
            if self.has_wrong_type(update, self.context.rank):
                return None
            self.cached_op, self.cached_datatype, self.cached_update = op, datatype, update
        return self.cached_update if self.plain_updates else None

    def accumulate(
        self, origin: Buffer, result: Buffer | None, rank: Any, spec: Any, op: Any
    ) -> bool:
        """Accumulate, and fetch into ``result`` if given. For ``NO_OP``, it is ``origin``."""
        target = self.direct_target(rank)
        if target is None or origin.size > self.context.slice_size:
            return False
        offset = self.offset_in(target, spec, origin)
        if offset < 0 or not (result is None or result is origin or are_alike(origin, result)):
            return False
        update = self.update_for(op, origin.datatype)
        assert target.memory is not None
        assert target.control is not None
        if update is None or (may_be_retyped(origin) and op_rejects_array(origin, op)):
            return False
        if result is not None and may_be_retyped(result) and op_rejects_array(result, op):
            return False
        if target.control.claim(self.context.rank + 1):
            return False
        try:
            update.apply(target.memory, offset, origin, result, origin.size)
        finally:
            target.control.leave()
        sent = 0 if origin is result else origin.size
        return self.record(target, sent, 0 if result is None else result.size)

    def swap(
        self, origin: Buffer, compare: Buffer, result: Buffer, rank: Any, displacement: Any
    ) -> bool:
        """Compare and swap."""
        target, size = self.direct_target(rank), origin.size
        if target is None or type(displacement) is not int or size != origin.datatype._size:
            return False
        offset = self.offset_in(target, displacement, origin)
        if offset < 0 or not (are_alike(origin, result) and are_alike(compare, result)):
            return False
        assert target.memory is not None
        assert target.control is not None
        if self.update_for(AccumulateOp, origin.datatype) is None:
            return False
        if target.control.claim(self.context.rank + 1):
            return False
        try:
            result.write(0, target.memory, offset, size)
            if result.read(0, size) == compare.read(0, size):
                target.memory.write(offset, origin, 0, size)
        finally:
            target.control.leave()
        return self.record(target, 2 * size, size)

    def flush(self, rank: Any) -> bool:
        """Flush a target that has nothing pending, which takes only a memory barrier."""
        target = self.direct_target(rank)
        if target is None or not target.accessible:
            return False
        fence()
        return True

    def may_continue(self) -> bool:
        """False if the task must first let the event loop run, by waiting for ``finished``.

        It is always False in the simulator, whose clock stands still until the loop runs.
        """
        return not self.virtual and self.finished.ready()

    def must_yield(self, buffer: Buffer) -> bool:
        """Whether a call that has moved ``buffer`` must now let the event loop run."""
        self.bytes_since_clock_read += buffer.size + CALL_COST
        if self.bytes_since_clock_read <= BYTES_PER_CLOCK_READ:
            return False
        self.bytes_since_clock_read = 0
        return not self.may_continue()

    async def yield_if_due(self) -> None:
        """Let the event loop run, if this task has used up its time."""
        if not self.may_continue():
            await self.finished.wait()

    def completed_request(self) -> Request:
        """The same as `_completed_request`, for uncompiled callers."""
        return self._completed_request()

    def _completed_request(self) -> Request:
        """Return a request that is already complete."""
        request = Request.__new__(Request)
        request._callbacks = request._cancel_message = None
        request._operation = self.finished
        request._active = request._observed = True
        return request


def is_plain(buffer: Buffer) -> bool:
    """Whether ``buffer`` is contiguous and in native byte order."""
    return buffer.layout == 0 and buffer.nbytes == buffer.size


def op_rejects_array(buffer: Buffer, op: Any) -> bool:
    """Whether ``op`` rejects the buffer, because its datatype does not fit its array."""
    try:
        op._check_label(buffer.array, buffer.datatype)
    except MPIError:
        return True
    return False


def are_alike(one: Buffer, other: Buffer) -> bool:
    """Whether two buffers are plain, do not overlap, and have the same size and element type."""
    alike = one.size == other.size and one.element == other.element
    return alike and is_plain(one) and is_plain(other) and not one.overlaps(other)
