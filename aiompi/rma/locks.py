"""The lock of one rank's window: a queue in its control words, which is fair and needs no mutex.

Each rank has a slot, which is 0 or its ticket with some flags. A request is granted when no slot
with a lower ticket conflicts with it. A rank on the direct path works its own slot, and the owner
those of all others. Whoever changes a slot then looks at all, and pokes those who may now go on:
of two changes at once, the later one sees both. A waiter polls nothing, so it sleeps.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB
from aiompi.core.receive import Discard
from aiompi.errors import ErrorClass, MPIError, PeerLeftError, ProcFailedError
from aiompi.leaf.window import Control
from aiompi.rma.protocol import NEVER, POKE

if TYPE_CHECKING:
    from aiompi.rma.exchange import Exchange

TICKETS, SLOTS = 8, 16
"""Word 0 is the guard of updates, which has a cache line to itself."""
EXCLUSIVE, WAITING, BY_OWNER = 1, 2, 4
TICKET_SHIFT = 3
DRAWING = EXCLUSIVE | WAITING
"""A slot whose ticket is not known yet, and so may be the lowest."""
Outcome = Callable[[BaseException | None, int], None]
"""Is given None once the lock is held; or the error, and the rank that is gone or -1."""


def control_size(ranks: int) -> int:
    """The bytes of control words for one rank of a window, in whole cache lines."""
    return (8 * (SLOTS + ranks) + 63) // 64 * 64


def loss(text: str, rank: int, died: bool) -> MPIError:
    """The error for a rank that is gone. ``text`` is completed by what became of it."""
    if died:
        return ProcFailedError(f"{text} died", [rank])
    return PeerLeftError(f"{text} has left the job")


class Turnstile:
    """One process's view of the lock of ``owner``, with the ``waiters`` that it acts for."""

    def __init__(self, exchange: "Exchange", owner: int, control: Control) -> None:
        self.exchange = exchange
        self.context = exchange.context
        self.owner = owner
        self.control = control
        self.waiters: dict[int, Outcome] = {}
        self.watches: dict[int, Operation] = {}
        self.entered: set[int] = set()

    def request(self, rank: int, exclusive: bool, outcome: Outcome) -> None:
        """Join the queue for ``rank``."""
        if rank in self.entered:
            raise MPIError(f"rank {rank} has asked for this lock already", ErrorClass.RMA_SYNC)
        flags = WAITING | exclusive | (0 if rank == self.context.rank else BY_OWNER)
        self.entered.add(rank)
        self.waiters[rank] = outcome
        self.control.store(SLOTS + rank, DRAWING)
        ticket = self.control.add(TICKETS, 1) + 1
        self.control.store(SLOTS + rank, ticket << TICKET_SHIFT | flags)
        self.review(True)

    def release(self, rank: int) -> None:
        """Give up the lock of ``rank``, or its place in the queue."""
        if rank in self.entered:
            self._remove(rank)
            self.review(True)

    def refuse_all(self, error: BaseException) -> None:
        """Fail every waiter."""
        for rank, outcome in list(self.waiters.items()):
            self._remove(rank)
            outcome(error, -1)
        self.review(True)

    def holders(self) -> list[int]:
        """The ranks that hold the lock."""
        slots = self.control.nonzero(SLOTS, self.context.size)
        return [rank for slot, rank in slots if not slot & WAITING]

    def _remove(self, rank: int) -> None:
        self.control.store(SLOTS + rank, 0)
        self.entered.discard(rank)
        self.waiters.pop(rank, None)

    def review(self, changed: bool) -> None:
        """Grant what can be granted, and fail what never can. Poke others if we made a change."""
        outcomes: list[Callable[[], None]] = []
        while True:
            queue = sorted(self.control.nonzero(SLOTS, self.context.size))
            if not (self.context.peer_table.anyone_gone and self._purge(queue, outcomes)):
                break
            changed = True
        poked = set()
        for place, (slot, rank) in enumerate(queue):
            if slot == DRAWING or (place and (slot | queue[place - 1][0]) & EXCLUSIVE):
                break
            if rank in self.waiters:
                self.control.store(SLOTS + rank, slot & ~WAITING)
                outcomes.append(partial(self.waiters.pop(rank), None, -1))
            elif slot & WAITING and changed:
                poked.add(self.owner if slot & BY_OWNER else rank)
        self._watch([self.owner, *(rank for _, rank in queue)] if self.waiters else [])
        for rank in sorted(poked):
            self.exchange.tell("Unlock", rank, POKE, self.owner)
        for outcome in outcomes:
            outcome()

    def _purge(self, queue: list[tuple[int, int]], outcomes: list[Callable[[], None]]) -> bool:
        """Remove the waiters that are gone, or that wait for a rank that is. Say if any were."""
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
                    error = loss(f"rank {gone}{role}", gone, peer(gone).died)
                    outcomes.append(partial(self.waiters[rank], error, gone))
                    self._remove(rank)
                    purged = True
        return purged

    def _watch(self, ranks: list[int]) -> None:
        """Have the end of any of these ranks cause a review."""
        context = self.context
        for rank in self.watches.keys() - ranks:
            self.watches.pop(rank).cancel()
        for rank in ranks:
            if rank not in self.watches and self.exchange.is_present(rank):
                watch = self.watches[rank] = context.new_probe(Discard, "Lock", rank, NEVER)
                watch.watch(partial(self._on_end, watch))
                context.post(context.queues, watch)

    def _on_end(self, watch: Operation) -> None:
        if watch.error is None:
            return
        self.watches.pop(watch.peer_rank, None)
        # From a job, since the core is going through its postings.
        self.context.engine.add_job(partial(self._after_end, watch.peer_rank, watch.error))

    def _after_end(self, rank: int, error: BaseException) -> int:
        if self.context.rank_map.peer(rank).gone_error is None:
            self.refuse_all(error)  # it is this rank that can't go on
        else:
            self.review(False)
        return FINISHED_JOB
