"""`IncomingMessage`: one incoming message, from its envelope until its payload is whole.

The payload lands in ``target``: a receive's own buffer (``borrowed``), or private memory. When that
receive is cancelled, `reclaim` moves the message to private memory, so that it can be received
again. Nothing is asked of the sender for that.
"""

from functools import partial

from aiompi.core.credits import MESSAGE_OVERHEAD, Budget
from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, IDLE, WORKED, ProgressEngine
from aiompi.core.send import Outbox, Refusal
from aiompi.core.wire import CTS, EAGER, FIN, NOTICE, SHARE, Header
from aiompi.datatypes.buffers import NOTHING, piece_of
from aiompi.errors import ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.transports.table import DirectCopy

SHARED_COPY_SIZE = 64 * 1024
"""Below this a direct copy is over before the sender could join in."""


class Inbox(Outbox):
    """A peer as its messages see it: ``arriving`` holds those whose payload it still has."""

    def __init__(
        self, engine: ProgressEngine, slice_size: int, eager_limit: int, budget: Budget
    ) -> None:
        Outbox.__init__(self, engine, slice_size, eager_limit)
        self.budget = budget
        self.arriving: dict[int, IncomingMessage] = {}
        self.spare_message: IncomingMessage | None = None


class Receiver(Operation):
    """An operation that a message is bound to."""

    def advance(self) -> None:
        """The message is whole now, or lost."""


class IncomingMessage(Header):
    """``whole`` means that all of the payload is in ``target``, and ``loss`` that it never will."""

    inbox: Inbox
    target: Span | None
    receiver: Receiver | None
    copy: DirectCopy | None
    loss: Refusal | None
    frame: Span
    frame_offset: int
    landed: int
    charge: int
    whole: bool
    borrowed: bool
    starved: bool
    reclaimer: Operation | None
    old_target: Span | None
    to_salvage: int
    salvaged: int

    def arrive(self, inbox: Inbox, frame: Span, frame_offset: int) -> None:
        """Note where the envelope came from. An EAGER one must be pulled or dropped at once."""
        self.inbox = self.inbound = inbox
        self.frame = frame
        self.frame_offset = frame_offset
        self.target = self.old_target = self.receiver = self.reclaimer = None
        self.copy = self.loss = None
        self.landed = self.charge = self.to_salvage = self.salvaged = 0
        self.whole = self.borrowed = self.starved = False

    def pull(self, buffer: Span | None) -> None:
        """Get the payload into ``buffer``, or into private memory."""
        self.borrowed = buffer is not None
        if buffer is None:
            buffer = Span.__new__(Span)
            try:
                buffer.allocate(self.size)
            except MemoryError:
                self._turn_away()
                return
        self.target = buffer
        if self.kind == EAGER:
            buffer.write(0, self.frame, self.frame_offset, self.size)
            self.frame = NOTHING
            self.landed = self.size
            self.whole = True
        elif self.size == 0:
            self._reply(FIN, 0)
            self.inbox.arriving.pop(self.token, None)
            self.whole = True
        elif self.loss is None:
            self._start_transfer(buffer)

    def _turn_away(self) -> None:
        if self.kind == EAGER:
            raise MemoryError("no room for a short message")
        self.drop()
        if self.loss is None:
            self.loss = partial(_no_room, self.source, self.tag, self.size)

    def _start_transfer(self, target: Span) -> None:
        inbox = self.inbox
        if self.handle and inbox.vc is not None and target.nbytes >= self.size:  # not scattered
            self.copy = inbox.transport.accept_copy(inbox.vc, self.handle, self.size)
        if self.copy is None:
            self._reply(CTS, 0)
        else:
            self._aim(target)
            inbox.engine.add_job(self.copy_slice)

    def _aim(self, target: Span) -> None:
        assert self.copy is not None
        self.copy.aim(target)
        shared = self.inbox.transport.shares_memory and not self.inbox.engine.crowded
        if shared and self.size >= SHARED_COPY_SIZE:
            self._reply(SHARE, 0)

    def _reply(self, kind: int, value: int) -> None:
        self.inbox.send_control(kind, self.token, value, self.inbox.counters_for(self.flags))

    def pull_within_budget(self) -> None:
        """Pull a waiting SMALL message, now or once the budget has room for it."""
        if not self.use_budget():
            self.starved = True
            self.inbox.budget.starved[self] = None

    def use_budget(self) -> bool:
        """Pull it if it still waits. False means that the budget has no room for it yet."""
        cost = self.size + MESSAGE_OVERHEAD - self.charge
        if self.waiting and self.target is None and self.loss is None:
            if cost > self.inbox.budget.free:
                return False
            self.inbox.budget.free -= cost
            self.charge += cost
            self.pull(None)
        return True

    def refund(self) -> None:
        """The message waits no longer, so the budget stops paying for it."""
        if self.starved:
            self.starved = False
            self.inbox.budget.starved.pop(self, None)
        charge, self.charge = self.charge, 0
        if charge:
            self.inbox.budget.give_back(charge)

    def count_received(self) -> None:
        """Count it, now that it can't be put back. A notice is no send, so it is no receive."""
        if self.flags & NOTICE:
            return
        counters = self.inbox.counters_for(self.flags)
        counters.receives += 1
        counters.received_bytes += self.size

    def drop(self) -> None:
        """Let the sender go on, and throw the payload away."""
        self.refund()
        self.frame = NOTHING
        if self.whole:
            self.target = None
        elif self.target is None and self.kind != EAGER and self.loss is None:
            self.inbox.arriving.pop(self.token, None)
            self._reply(FIN, 0)

    def add_landed(self, nbytes: int) -> None:
        """The next ``nbytes`` of the payload are in ``target``."""
        self.landed += nbytes
        if self.landed == self.size:
            self.inbox.arriving.pop(self.token, None)
            self._check_whole()

    def _check_whole(self) -> None:
        if self.landed == self.size and self.old_target is None and not self.whole:
            self.whole = True
            self._tell_receiver()

    def _tell_receiver(self) -> None:
        receiver = self.receiver  # compiled code keeps a local alive, but not a field
        if receiver is not None:
            receiver.advance()

    def copy_slice(self) -> int:
        """A job: do our part of the direct copy, and end it."""
        copy = self.copy
        if copy is None:
            return FINISHED_JOB
        worked = copy.step()
        copied = copy.copied()
        if copied < 0:
            copy.pause()
            if copy.in_flight():
                return IDLE
        elif copied < self.size:
            if worked:
                return WORKED
            return FINISHED_JOB if copy.notify(self._resume_copy) else IDLE
        self._end_copy(max(copied, 0))
        self._reply(CTS if copied < 0 else FIN, 1)
        return FINISHED_JOB

    def _resume_copy(self) -> None:
        self.inbox.engine.add_job(self.copy_slice)

    def _end_copy(self, landed: int) -> None:
        assert self.copy is not None
        self.copy.release()
        self.copy = None
        if self.to_salvage < 0:
            self.to_salvage = landed
        self.add_landed(landed)

    def has_written(self) -> bool:
        """Whether a part of the payload may be in a receive's own buffer."""
        return self.borrowed and (self.landed > 0 or self.copy is not None)

    def copy_out(self) -> None:
        """Move a whole message from the borrowed buffer to private memory, at once."""
        assert self.target is not None
        private = Span()
        private.allocate(self.size)
        private.write(0, piece_of(self.target, 0, self.size), 0, self.size)
        self.target, self.borrowed = private, False

    def reclaim(self, reclaimer: Operation) -> None:
        """Leave the borrowed buffer, then finish ``reclaimer``."""
        self.reclaimer = reclaimer
        self.old_target = self.target
        self.target = Span()
        self.target.allocate(self.size)
        self.borrowed = self.whole = False
        self.salvaged = 0
        self.to_salvage = self.landed
        if self.copy is not None:
            self.copy.pause()
            self.to_salvage = -1  # not known until the sender's slice in flight has landed
        if self.salvage() != FINISHED_JOB:
            self.inbox.engine.add_job(self.salvage)

    def salvage(self) -> int:
        """A job: copy what had landed in the borrowed buffer, while the rest lands in ours."""
        assert self.target is not None
        assert self.old_target is not None
        assert self.reclaimer is not None
        if self.to_salvage < 0:
            assert self.copy is not None
            if self.copy.in_flight():
                return IDLE
            self.to_salvage = max(0, self.copy.copied())
            self._aim(self.target)
        nbytes = min(self.inbox.slice_size, self.to_salvage - self.salvaged)
        piece = piece_of(self.old_target, self.salvaged, nbytes)
        self.target.write(self.salvaged, piece, 0, nbytes)
        self.salvaged += nbytes
        if self.salvaged < self.to_salvage:
            return WORKED
        reclaimer = self.reclaimer
        self.old_target = self.reclaimer = None
        reclaimer.finish(None)
        self._check_whole()
        return FINISHED_JOB

    def lose(self, loss: Refusal) -> None:
        """The sender is gone. Only a direct copy that it had finished still counts."""
        if self.copy is not None:
            self._end_copy(self.size if self.copy.copied() == self.size else 0)
        if self.landed < self.size or self.target is None:
            self.loss = loss
            self._tell_receiver()


def _no_room(source: int, tag: int, size: int, operation: Operation) -> BaseException:
    return MPIError(
        f"{operation.describe()}: the message from rank {source} with tag {tag} has {size} bytes, "
        "which this rank can't allocate; it was dropped",
        ErrorClass.NO_MEM,
    )
