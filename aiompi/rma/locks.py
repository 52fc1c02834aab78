"""`TicketLock`: the passive-target lock of one rank's window. It is fair and needs no mutex.

The window's control words have a slot for each rank, which is 0 or that rank's ticket and flags. A
request is granted when no slot with a lower ticket conflicts with it. A rank on the direct path
writes its own slot, and the window's owner writes the slots of all other ranks.

A request that meets no conflict needs no ticket of its own.

A waiter polls the slots for a short time, and then sets SLEEPS in its own. After changing a slot, a
process reads all slots, and sends WAKE to the sleepers that may now proceed. Of two concurrent
changes, the later one sees both.
"""

from collections.abc import Callable
from functools import partial

from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB
from aiompi.core.receive import Discard
from aiompi.errors import ErrorClass, MPIError, PeerLeftError, ProcFailedError
from aiompi.leaf.window import Control
from aiompi.rma.channel import Condition, RmaChannel
from aiompi.rma.protocol import NEVER, SLOTS, TICKETS, WAKE

EXCLUSIVE, WAITING, BY_OWNER, SLEEPS = 1, 2, 4, 8
TICKET_SHIFT = 4
CHOOSING = EXCLUSIVE | WAITING
"""The slot of a rank that is taking its ticket, which may turn out to be the lowest."""
LockCallback = Callable[[BaseException | None, int], None]
"""Called with None once the lock is held, or with an error and the rank that is gone or -1."""


def lost_rank_error(text: str, rank: int, died: bool) -> MPIError:
    """The error for a rank that is gone. Its message is ``text``, then what happened."""
    if died:
        return ProcFailedError(f"{text} died", [rank])
    return PeerLeftError(f"{text} has left the job")


class TicketLock(Condition):
    """One process's view of the lock of ``owner``. ``waiters`` are the sleepers it acts for."""

    def __init__(self, channel: RmaChannel, owner: int, control: Control) -> None:
        self.channel = channel
        self.context = channel.context
        self.owner = owner
        self.control = control
        self.waiters: dict[int, LockCallback] = {}
        self.watches: dict[int, Operation] = {}

    def try_uncontended(self, exclusive: bool) -> bool:
        """Take the lock without a ticket, if no other request conflicts. After False, `enqueue`.

        The slot is stored before the others are loaded, so of two rivals at least one gives way.
        """
        control, rank = self.control, self.context.rank
        ours = 1 << TICKET_SHIFT | exclusive
        control.store(SLOTS + rank, ours)
        for other in range(self.context.size):
            slot = control.load(SLOTS + other)
            if slot and other != rank and (slot | ours) & EXCLUSIVE:
                control.publish(SLOTS + rank, 0)  # `enqueue` wakes those that this has blocked
                return False
        return True

    def enqueue(self, rank: int, exclusive: bool) -> None:
        """Take a ticket for ``rank``. Then `try_grant`, and if that fails, `wait`."""
        control = self.control
        if control.load(SLOTS + rank):
            raise MPIError(f"rank {rank} has asked for this lock already", ErrorClass.RMA_SYNC)
        flags = WAITING | exclusive | (0 if rank == self.context.rank else BY_OWNER)
        # No barrier: only later tickets must see this, and their `add` is ordered after ours.
        control.publish(SLOTS + rank, CHOOSING)
        ticket = control.add(TICKETS, 1) + 2  # 1 is for `try_uncontended`
        control.store(SLOTS + rank, ticket << TICKET_SHIFT | flags)
        self._wake_sleepers()

    def try_grant(self, rank: int) -> bool:
        """Give ``rank`` the lock if no earlier request conflicts with its own."""
        control = self.control
        ours = control.load(SLOTS + rank)
        for other in range(self.context.size):
            # These loads acquire what the earlier holders wrote before they cleared their slots.
            slot = control.load(SLOTS + other)
            if 0 < slot < ours and (slot | ours) & EXCLUSIVE:
                return False
        control.publish(SLOTS + rank, ours & ~WAITING)  # this unblocks nobody
        return True

    def holds(self) -> bool:
        return self.try_grant(self.context.rank)

    def wait(self, rank: int, callback: LockCallback) -> None:
        """Call back once ``rank``, which has a ticket, holds the lock or cannot get it."""
        self.waiters[rank] = callback
        self.control.store(SLOTS + rank, self.control.load(SLOTS + rank) | SLEEPS)
        self.grant(False)

    def release(self, rank: int) -> None:
        """Release the lock of ``rank``, or remove it from the queue."""
        slot = self.control.load(SLOTS + rank)
        if slot and (rank == self.context.rank or slot & BY_OWNER):
            self._remove(rank)
            self._wake_sleepers()
            if self.watches and not self.waiters:
                self._watch([])

    def _wake_sleepers(self) -> None:
        for rank in range(self.context.size):
            if self.control.load(SLOTS + rank) & SLEEPS:
                self.grant(True)
                break

    def _requests(self) -> list[tuple[int, int]]:
        """The slots that are in use, each with its rank, in the order of their tickets."""
        found = []
        for rank in range(self.context.size):
            if slot := self.control.load(SLOTS + rank):
                found.append((slot, rank))
        found.sort()
        return found

    def fail_waiters(self, error: BaseException) -> None:
        """Fail every waiter."""
        for rank, callback in list(self.waiters.items()):
            self._remove(rank)
            callback(error, -1)
        self.grant(True)

    def holders(self) -> list[int]:
        """The ranks that hold the lock."""
        return sorted([rank for slot, rank in self._requests() if not slot & WAITING])

    def _remove(self, rank: int) -> None:
        self.control.store(SLOTS + rank, 0)
        if self.waiters:
            self.waiters.pop(rank, None)

    def grant(self, changed: bool) -> None:
        """Grant or fail every request that can be decided. If ``changed``, wake other processes."""
        callbacks: list[Callable[[], None]] = []
        while True:
            queue = self._requests()
            if not (self.context.peer_table.anyone_gone and self._purge(queue, callbacks)):
                break
            changed = True
        to_wake = set()
        for position, (slot, rank) in enumerate(queue):
            if slot == CHOOSING or (position and (slot | queue[position - 1][0]) & EXCLUSIVE):
                break
            if rank in self.waiters:
                self.control.store(SLOTS + rank, slot & ~(WAITING | SLEEPS))
                callbacks.append(partial(self.waiters.pop(rank), None, -1))
            elif slot & SLEEPS and changed:
                to_wake.add(self.owner if slot & BY_OWNER else rank)
        self._watch([self.owner, *[rank for _, rank in queue]] if self.waiters else [])
        for rank in sorted(to_wake):
            self.channel.notify("Unlock", rank, WAKE, self.owner, 0)
        for callback in callbacks:
            callback()

    def _purge(self, queue: list[tuple[int, int]], callbacks: list[Callable[[], None]]) -> bool:
        """Remove waiters that are gone or wait for a rank that is. Return True if any were."""
        rank_map = self.context.rank_map
        lost = [(EXCLUSIVE, self.owner)] if rank_map.peer(self.owner).gone_error is not None else []
        purged = False
        for slot, rank in queue:
            if rank_map.peer(rank).gone_error is not None:
                if slot & WAITING:
                    self._remove(rank)
                    purged = True
                else:
                    lost.append((slot, rank))
            elif rank in self.waiters:
                gone = next((each for held, each in lost if (held | slot) & EXCLUSIVE), None)
                if gone is not None:
                    role = "" if gone == self.owner else ", which holds the lock,"
                    error = lost_rank_error(f"rank {gone}{role}", gone, rank_map.peer(gone).died)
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
