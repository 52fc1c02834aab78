"""The commonest calls on a neighbour's window, done on the spot with no operation of their own.

Each shortcut answers False, having changed nothing, for whatever is unusual or wrong. The general
path then does the call, or says what is wrong with it.
"""

from typing import Any

from aiompi.core.context import Context
from aiompi.core.operation import Operation
from aiompi.core.peer import Peer
from aiompi.core.requests import Request
from aiompi.counters import Counters
from aiompi.datatypes.buffers import Buffer, is_labelled
from aiompi.errors import MPIError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import Control, fence
from aiompi.rma.updates import Update, find_swap, find_update

SMALL = 1 << 30
"""Two numbers below this have a product that compiled code can hold."""
BYTES_PER_CLOCK_READ, CALL_COST = 4096, 512
"""Reading the clock costs a good part of a short call, so several of those share one reading."""


class Target:
    """One rank's window. ``memory`` and ``control`` are set if we reach them directly."""

    counters: Counters

    def __init__(self, peer: Peer, size: int, unit: int) -> None:
        self.peer = peer
        self.size = size
        self.unit = unit
        self.memory: Span | None = None
        self.control: Control | None = None
        self.accessible = False
        """Whether a lock or `Start` has opened an epoch on it."""
        self.quiet = True
        """Whether nothing is pending or unreported, which a new call would have to follow."""

    def count(self, sent: int, received: int) -> None:
        """Count an access that needed no frame."""
        self.tally(sent, received)

    def tally(self, sent: int, received: int) -> None:
        """`count` for compiled code, which calls it without a look-up."""
        counters = self.counters
        counters.sends += 1
        counters.bytes += sent
        if counters.single_copy_sends >= 0:
            counters.single_copy_sends += 1
            counters.single_copy_bytes += sent
        if received:
            counters.receives += 1
            counters.received_bytes += received


class Shortcuts:
    """As much of a window's state as the shortcuts need."""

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
        self.recent_op: Any = None
        self.recent_datatype: Any = None
        self.recent_flat: Any = None
        self.recent_update: Update | None = None

    def near(self, rank: Any) -> Target | None:
        """The target, if it can be reached directly and now."""
        if type(rank) is not int or not 0 <= rank < SMALL:
            return None
        index = rank
        if index >= len(self.targets) or self.context.engine.tracer is not None:
            return None
        target: Target | None = self.targets[index]
        if target is None or target.memory is None or not target.quiet:
            return None
        return target if target.peer.gone_error is None else None

    def offset_in(self, target: Target, spec: Any, buffer: Buffer) -> int:
        """Where flat elements like those of ``buffer`` are meant to go, or -1."""
        if not (target.accessible or self.fenced) or not is_plain(buffer):
            return -1
        datatype = buffer.datatype
        if datatype is not self.recent_flat:
            if not (datatype._constant and datatype._ready().dense):
                return -1
            self.recent_flat = datatype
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

    def note(self, target: Target, sent: int, received: int) -> bool:
        """Record a call that has been made, and answer True."""
        self.unfenced = self.fenced
        target.tally(sent, received)
        return True

    def copy(self, buffer: Buffer, rank: Any, spec: Any, outward: bool) -> bool:
        """Put or get."""
        target = self.near(rank)
        if target is None or buffer.size > 2 * self.context.slice_size:
            return False
        offset = self.offset_in(target, spec, buffer)
        if offset < 0:
            return False
        assert target.memory is not None
        if outward:
            target.memory.write(offset, buffer, 0, buffer.size)
            return self.note(target, buffer.size, 0)
        buffer.write(0, target.memory, offset, buffer.size)
        return self.note(target, 0, buffer.size)

    def misreads(self, update: Any, rank: int) -> bool:
        """Whether an update would make junk of the array that is a rank's window."""
        dtype = self.dtypes[rank]
        return dtype is not None and bool(update.misreads(dtype))

    def update_for(self, op: Any, datatype: Any) -> Update | None:
        """The update for a predefined type. ``op`` is the class `Update` for a swap."""
        if op is not self.recent_op or datatype is not self.recent_datatype:
            try:
                update = find_swap(datatype) if op is Update else find_update(op, datatype)
            except MPIError:
                return None
            # Of a window that has dtypes, only this rank's own memory is reached directly.
            if self.misreads(update, self.context.rank):
                return None
            self.recent_op, self.recent_datatype, self.recent_update = op, datatype, update
        return self.recent_update if self.plain_updates else None

    def combine(self, origin: Buffer, result: Buffer | None, rank: Any, spec: Any, op: Any) -> bool:
        """Accumulate, and with ``result`` fetch. For ``NO_OP`` the two are one."""
        target = self.near(rank)
        if target is None or origin.size > self.context.slice_size:
            return False
        offset = self.offset_in(target, spec, origin)
        if offset < 0 or not (result is None or result is origin or are_alike(origin, result)):
            return False
        update = self.update_for(op, origin.datatype)
        assert target.memory is not None
        assert target.control is not None
        if update is None or (is_labelled(origin) and is_mislabelled(origin, op)):
            return False
        if result is not None and is_labelled(result) and is_mislabelled(result, op):
            return False
        if target.control.claim(self.context.rank + 1):
            return False
        try:
            update.apply(target.memory, offset, origin, result, origin.size)
        finally:
            target.control.leave()
        sent = 0 if origin is result else origin.size
        return self.note(target, sent, 0 if result is None else result.size)

    def swap(
        self, origin: Buffer, compare: Buffer, result: Buffer, rank: Any, displacement: Any
    ) -> bool:
        """Compare and swap."""
        target, size = self.near(rank), origin.size
        if target is None or type(displacement) is not int or size != origin.datatype._size:
            return False
        offset = self.offset_in(target, displacement, origin)
        if offset < 0 or not (are_alike(origin, result) and are_alike(compare, result)):
            return False
        assert target.memory is not None
        assert target.control is not None
        if self.update_for(Update, origin.datatype) is None:
            return False
        if target.control.claim(self.context.rank + 1):
            return False
        try:
            result.write(0, target.memory, offset, size)
            if result.read(0, size) == compare.read(0, size):
                target.memory.write(offset, origin, 0, size)
        finally:
            target.control.leave()
        return self.note(target, 2 * size, size)

    def flush(self, rank: Any) -> bool:
        """Complete what was done to a target that has nothing pending."""
        target = self.near(rank)
        if target is None or not target.accessible:
            return False
        fence()
        return True

    def may_go_on(self) -> bool:
        """False means that the task must let the loop turn, by waiting for ``finished``.

        Virtual time stands still within a turn, so there a loop of calls would never end.
        """
        return not self.virtual and self.finished.ready()

    def must_rest(self, buffer: Buffer) -> bool:
        """Whether a call that has moved ``buffer`` must let the loop turn."""
        self.bytes_since_clock_read += buffer.size + CALL_COST
        if self.bytes_since_clock_read <= BYTES_PER_CLOCK_READ:
            return False
        self.bytes_since_clock_read = 0
        return not self.may_go_on()

    async def rest(self) -> None:
        """Let the loop turn, if it is time."""
        if not self.may_go_on():
            await self.finished.wait()

    def nothing_to_do(self) -> Request:
        """`complete` for uncompiled code."""
        return self.complete()

    def complete(self) -> Request:
        """The request of a call that is over."""
        request = Request.__new__(Request)
        request._callbacks = request._cancel_message = None
        request._operation = self.finished
        request._active = request._observed = True
        return request


def is_plain(buffer: Buffer) -> bool:
    """Whether it is flat, native memory."""
    return buffer.layout == 0 and buffer.nbytes == buffer.size


def is_mislabelled(buffer: Buffer, op: Any) -> bool:
    """Whether ``op`` refuses the buffer's array under its datatype."""
    try:
        op._check_label(buffer.array, buffer.datatype)
    except MPIError:
        return True
    return False


def are_alike(one: Buffer, other: Buffer) -> bool:
    """Whether two plain buffers hold as many of the same elements, in different places."""
    alike = one.size == other.size and one.element == other.element
    return alike and is_plain(one) and is_plain(other) and not one.overlaps(other)
