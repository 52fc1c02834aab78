"""The direct path: an origin reads and writes the window of a rank on its own host.

It uses a mapping of the window if there is one, and cross-process copies otherwise. Neither needs
the target's event loop.
"""

from aiompi.core.peer import Peer
from aiompi.core.progress import FINISHED_JOB, IDLE, WORKED
from aiompi.counters import Counters
from aiompi.datatypes.buffers import NOTHING, over
from aiompi.leaf.memory import Span
from aiompi.leaf.window import Control, copy_process
from aiompi.rma.arguments import RmaAccess
from aiompi.rma.channel import new_buffer
from aiompi.rma.exposed import is_listed
from aiompi.rma.locks import TicketLock
from aiompi.rma.protocol import COPYING, OPEN, OPEN_ADDRESS, REGIONS, array_start
from aiompi.rma.target import TargetHandler

STAGING_LIMIT = 96 << 10
"""The longest private copy: it stays in the cache, and malloc does not map it anew each time."""


class DirectTarget:
    """One target rank. ``control`` is set while this rank has its control words mapped."""

    counters: Counters

    def __init__(self, handler: TargetHandler, rank: int, dynamic: bool) -> None:
        self.handler = handler
        self.context = handler.context
        self.rank = rank
        self.dynamic = dynamic
        self.peer: Peer = self.context.rank_map.peer(rank)
        self.control: Control | None = None
        self.ticket_lock: TicketLock | None = None
        self.memory: Span | None = None
        self.pid = 0
        """The process for cross-process copies, or 0."""
        self.base = self.copying_flag = 0
        self.restarts = -1

    def connect(self, control: Span, memory: Span | None, pid: int) -> None:
        """Take the direct path. Without ``memory``, the window is in the process ``pid``."""
        self.control, self.memory, self.pid = Control(control), memory, pid
        self.counters = self.peer.counters[2]
        locks = self.handler.ticket_locks
        if self.rank not in locks:
            locks[self.rank] = TicketLock(self.handler, self.rank, self.control)
        self.ticket_lock = locks[self.rank]
        self.base = 0 if self.dynamic else self.control.load(REGIONS)
        self.copying_flag = array_start(COPYING, self.context.size) + self.context.rank

    def is_mapped(self) -> bool:
        """Whether its control words are in use. Once it has freed the window, requests say so."""
        if self.control is None:
            return False
        if self.control.load(OPEN) != self.context.id:
            self.control = self.memory = None
        return self.control is not None

    def count(self, access: RmaAccess) -> None:
        """Update the counters for an access that sent no message."""
        counters = self.counters
        sent = 0 if access.source is None else access.source.size
        counters.sends += 1
        counters.bytes += sent
        if counters.single_copy_sends >= 0:
            counters.single_copy_sends += 1
            counters.single_copy_bytes += sent
        if access.result is not None:
            counters.receives += 1
            counters.received_bytes += access.size

    def move_slice(self, access: RmaAccess) -> int:
        """Do the next slice of an access, and answer as a job does.

        IDLE means that another rank has the accumulate lock. FINISHED_JOB means that this path
        cannot do it, and that the rest must be sent as requests.
        """
        if not self.is_mapped():
            return FINISHED_JOB
        control = self.control
        assert control is not None
        local = self.memory is not None or self.rank == self.context.rank
        if not (local or self._can_copy(access)):
            return FINISHED_JOB
        most = self.context.slice_size
        if not (local or (access.update is None and _is_flat(access))):
            most = min(most, STAGING_LIMIT)
        nbytes = access.next_length(most)
        if access.update is not None and not self.handler.lock_accumulates(control):
            return IDLE
        moved = True
        try:
            if self.memory is not None:
                _apply(access, self.memory, 0, nbytes)
            elif local:
                moved = self._move_attached(access, nbytes)
            else:
                moved = self._move_across(access, control, nbytes)
        finally:
            if access.update is not None:
                control.leave()
        if not moved:
            return FINISHED_JOB
        access.position += nbytes
        if access.position == access.size:
            self.count(access)
        return WORKED

    def _move_attached(self, access: RmaAccess, nbytes: int) -> bool:
        exposed = self.handler.exposed
        assert exposed is not None
        index = exposed.find(access.low, access.high)
        if index >= 0:
            _apply(access, exposed.spans[index], exposed.starts[index], nbytes)
        return index >= 0

    def _can_copy(self, access: RmaAccess) -> bool:
        """Whether cross-process copies may be used, and are faster than a request."""
        if self.pid and self.restarts != self.peer.restarts:
            # The kernel may forbid them, and after a restore the pid may be another process's.
            self.restarts, word = self.peer.restarts, new_buffer(8)
            assert self.control is not None
            copied = copy_process(self.pid, self.control.load(OPEN_ADDRESS), word, 0, 8, False)
            if not copied or word.word(0) != self.context.id:
                self.pid = 0
        # A copy for each block is slow. A read can include the gaps, but a write cannot.
        short_read = access.source is None and access.high - access.low <= STAGING_LIMIT
        return self.pid != 0 and (access.dataloop is None or short_read)

    def _move_across(self, access: RmaAccess, control: Control, nbytes: int) -> bool:
        control.store(self.copying_flag, 1)
        try:
            if not is_listed(control, self.base + access.low, self.base + access.high):
                return False
            return self._copy(access, nbytes)
        finally:
            control.publish(self.copying_flag, 0)  # release: the copy has ended before this

    def _copy(self, access: RmaAccess, nbytes: int) -> bool:
        at, is_put = access.position, access.result is None
        low = access.low + at
        if access.update is None and _is_flat(access):
            here = access.source if is_put else access.result
            assert here is not None
            return copy_process(self.pid, self.base + low, here, at, nbytes, is_put)
        length = nbytes
        if access.dataloop is not None:
            low, length = access.low, access.high - access.low
        staging = new_buffer(length)
        combines = access.update is not None and access.update.reducer is not None
        reads = combines or access.result is not None
        if reads and not copy_process(self.pid, self.base + low, staging, 0, length, False):
            return False
        if not _apply(access, staging, low, nbytes):
            return True
        return copy_process(self.pid, self.base + low, staging, 0, length, True)


def _is_flat(access: RmaAccess) -> bool:
    """Whether both sides of a put or a get are contiguous."""
    buffer = access.result if access.source is None else access.source
    assert buffer is not None
    return access.dataloop is None and buffer.nbytes == buffer.size


def _apply(access: RmaAccess, memory: Span, start: int, nbytes: int) -> bool:
    """Do a slice on ``memory``, which is the window from ``start`` on. True if it was written."""
    if access.dataloop is None:
        return _apply_at(access, memory, access.low - start + access.position, nbytes)
    scattered = over(memory, access.offset - start, access.dataloop, 0)
    if access.update is not None or access.result is None:
        return _apply_at(access, scattered, access.position, nbytes)
    scattered.read_into(access.position, access.result, access.position, nbytes)
    return False


def _apply_at(access: RmaAccess, memory: Span, offset: int, nbytes: int) -> bool:
    at, operand_at = access.position, access.position
    operand: Span = NOTHING
    if access.source is not None:
        operand = access.source
        if operand.nbytes != access.source.size:
            if access.update is None:
                access.source.read_into(at, memory, offset, nbytes)
                return True
            operand, operand_at = access.source.piece(at, nbytes), 0
    if access.update is not None:
        return access.update.apply(memory, offset, operand, operand_at, access.result, at, nbytes)
    if access.result is None:
        memory.write(offset, operand, at, nbytes)
    else:
        access.result.write(at, memory, offset, nbytes)
    return access.result is None
