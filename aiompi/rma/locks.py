"""`TicketLock`: the passive-target lock of one rank's window. It is fair and needs no mutex.

The window's control words have a slot for each rank, which is 0 or that rank's ticket and flags. A
request is granted when no slot with a lower ticket conflicts with it. A rank on the direct path
writes its own slot, and the window's owner writes the slots of all other ranks.

After changing a slot, a process reads all slots, and sends WAKE to the ranks that may now proceed.
Of two concurrent changes, the later one sees both. A waiter does not poll, so it can sleep.
"""

from collections.abc import Callable
from functools import partial

from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB
from aiompi.core.receive import Discard
from aiompi.errors import ErrorClass, MPIError, PeerLeftError, ProcFailedError
from aiompi.leaf.window import Control
from aiompi.rma.channel import RmaChannel
from aiompi.rma.protocol import NEVER, WAKE

TICKETS, SLOTS = 8, 16
"""Word indices. Word 0 is the accumulate lock, which has a cache line to itself."""
EXCLUSIVE, WAITING, BY_OWNER = 1, 2, 4
TICKET_SHIFT = 3
CHOOSING = EXCLUSIVE | WAITING
"""The slot of a rank that is taking its ticket, which may turn out to be the lowest."""
LockCallback = Callable[[BaseException | None, int], None]
"""Called with None once the lock is held, or with an error and the rank that is gone or -1."""


def control_size(ranks: int) -> int:
    """The bytes of control words for one rank of a window, in whole cache lines."""
    return (8 * (SLOTS + ranks) + 63) // 64 * 64


def lost_rank_error(text: str, rank: int, died: bool) -> MPIError:
    """The error for a rank that is gone. Its message is ``text``, then what happened."""
    if died:
        return ProcFailedError(f"{text} died", [rank])
    return PeerLeftError(f"{text} has left the job")


class TicketLock:
    """One process's view of the lock of ``owner``. ``waiters`` are the ranks that it acts for."""

    def __init__(self, channel: RmaChannel, owner: int, control: Control) -> None:
        self.channel = channel
        self.context = channel.context
        self.owner = owner
        self.control = control
        self.waiters: dict[int, LockCallback] = {}
        self.watches: dict[int, Operation] = {}
        self.entered: set[int] = set()

    def enqueue(self, rank: int, exclusive: bool, callback: LockCallback) -> None:
        """Request the lock for ``rank``."""
        if rank in self.entered:
            raise MPIError(f"rank {rank} has asked for this lock already", ErrorClass.RMA_SYNC)
        flags = WAITING | exclusive | (0 if rank == self.context.rank else BY_OWNER)
        self.entered.add(rank)
        self.waiters[rank] = callback
        self.control.store(SLOTS + rank, CHOOSING)
        ticket = self.control.add(TICKETS, 1) + 1
        self.control.store(SLOTS + rank, ticket << TICKET_SHIFT | flags)
        self.grant(True)

    def release(self, rank: int) -> None:
        """Release the lock of ``rank``, or remove it from the queue."""
        if rank in self.entered:
            self._remove(rank)
            self.grant(True)

    def fail_waiters(self, error: BaseException) -> None:
        """Fail every waiter."""
        for rank, callback in list(self.waiters.items()):
            self._remove(rank)
            callback(error, -1)
        self.grant(True)

    def holders(self) -> list[int]:
        """The ranks that hold the lock."""
        slots = self.control.nonzero(SLOTS, self.context.size)
        return [rank for slot, rank in slots if not slot & WAITING]

    def _remove(self, rank: int) -> None:
        self.control.store(SLOTS + rank, 0)
        self.entered.discard(rank)
        self.waiters.pop(rank, None)

    def grant(self, changed: bool) -> None:
        """Grant or fail every request that can be decided. If ``changed``, wake other processes."""
        callbacks: list[Callable[[], None]] = []
        while True:
            queue = sorted(self.control.nonzero(SLOTS, self.context.size))
            if not (self.context.peer_table.anyone_gone and self._purge(queue, callbacks)):
                break
            changed = True
        to_wake = set()
        for position, (slot, rank) in enumerate(queue):
            if slot == CHOOSING or (position and (slot | queue[position - 1][0]) & EXCLUSIVE):
                break
            if rank in self.waiters:
                self.control.store(SLOTS + rank, slot & ~WAITING)
                callbacks.append(partial(self.waiters.pop(rank), None, -1))
            elif slot & WAITING and changed:
                to_wake.add(self.owner if slot & BY_OWNER else rank)
        self._watch([self.owner, *(rank for _, rank in queue)] if self.waiters else [])
        for rank in sorted(to_wake):
            self.channel.notify("Unlock", rank, WAKE, self.owner)
        for callback in callbacks:
            callback()

    def _purge(self, queue: list[tuple[int, int]], callbacks: list[Callable[[], None]]) -> bool:
        """Remove waiters that are gone or wait for a rank that is. Return True if any were."""
        peer = self.context.rank_map.peer
        lost = [(EXCLUSIVE, self.owner)] if peer(self.owner).gone_error is not None else []
        purged = False
        for slot, rank in queue:
            if peer(rank).gone_error is not None:
                if slot & WAITING:
                    self._remove(rank)
                    purged = True
                else:
                    lost.append((slot, rank))
            elif rank in self.waiters:
                gone = next((each for held, each in lost if (held | slot) & EXCLUSIVE), None)
                if gone is not None:
                    role = "" if gone == self.owner else ", which holds the lock,"
                    error = lost_rank_error(f"rank {gone}{role}", gone, peer(gone).died)
                    callbacks.append(partial(self.waiters[rank], error, gone))
                    self._remove(rank)
                    purged = True
        return purged

    def _watch(self, ranks: list[int]) -> None:
        """Run `grant` again if any of these ranks dies or leaves."""
        context = self.context
        for rank in self.watches.keys() - ranks:
            self.watches.pop(rank).cancel()
        for rank in ranks:
            if rank not in self.watches and self.channel.is_present(rank):
                watch = self.watches[rank] = context.new_probe(Discard, "Lock", rank, NEVER)
                watch.watch(partial(self._on_end, watch))
                context.post(context.queues, watch)

    def _on_end(self, watch: Operation) -> None:
        if watch.error is None:
            return
        self.watches.pop(watch.peer_rank, None)
        # Later, since the core is iterating over its posted receives now.
        self.context.engine.add_job(partial(self._after_end, watch.peer_rank, watch.error))

    def _after_end(self, rank: int, error: BaseException) -> int:
        if self.context.rank_map.peer(rank).gone_error is None:
            self.fail_waiters(error)  # the error is local to this rank
        else:
            self.grant(False)
        return FINISHED_JOB
