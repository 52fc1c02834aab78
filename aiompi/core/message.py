"""`IncomingMessage`: one message that has arrived, until a receive has consumed it.

This class is the eager message, whose frame holds the payload. `aiompi.core.rendezvous` has the
subclass for a payload that is still at the sender.
"""

from collections.abc import Callable
from typing import Any

from aiompi._util.free_list import FreeList
from aiompi.core.credits import GRANT, RECALL, Budget
from aiompi.core.operation import ErrorFactory, Operation
from aiompi.core.send import Send
from aiompi.core.wire import (
    CREDIT,
    EAGER,
    FIN,
    NOT_NEEDED,
    NOTICE,
    REVOKED,
    SYNCHRONOUS,
    FrameWriter,
    Header,
    RawHeader,
)
from aiompi.datatypes.buffers import NOTHING, piece_of
from aiompi.leaf import objects
from aiompi.leaf.memory import Span

FREE_MESSAGES = FreeList()
FREE_SPANS = FreeList()


class Inbound:
    """What the messages from one peer share. ``writer`` and ``submit`` send to that peer."""

    def __init__(
        self,
        writer: FrameWriter,
        submit: Callable[[Send], None],
        budget: Budget,
        aborted_scopes: dict[int, None],
    ) -> None:
        self.writer = writer
        self.submit = submit
        self.budget = budget
        self.aborted_scopes = aborted_scopes
        self.header = RawHeader()
        """That of the frame which is being read."""
        self.heard = False
        """True once a frame has arrived on this vc."""
        self.window = self.credit = self.budget.window
        """``credit`` is what the peer may still send, as far as this rank knows."""
        self.backlogs: dict[int, Any] = {}
        """By context: each `aiompi.core.backlog.RemoteBacklog` that waits at the peer."""
        self.unanswered: dict[int, IncomingMessage] = {}
        """By token: the synchronous eager messages that no receive has matched."""
        self.writer.inbound = self

    def grant_credit(self) -> bool:
        """Give the peer more credit if it has used much of it. True if that was done."""
        if 2 * self.credit > self.window:
            return False
        if self.budget.pool is not None and self.window:
            self.widen(0)
        amount = self.budget.grant(self.credit, self.window)
        if amount:
            self.credit += amount
            self.writer.send_control(CREDIT, GRANT, amount, None)
        return amount != 0

    def widen(self, cost: int) -> None:
        """Double the window, or make room for a few messages of this ``cost``, if that is free."""
        wanted = max(2 * self.window, 4 * cost)
        if self.budget.pool is not None and wanted <= self.budget.free:
            self.budget.pool.widen(self, wanted, self.writer.engine.now())

    def recall_credit(self) -> None:
        """Ask the peer for the credit that it holds beyond its first window."""
        self.writer.send_control(CREDIT, RECALL, self.budget.window, None)

    def take_back(self, amount: int) -> bool:
        """The peer gives up this much credit. False if it does not have it."""
        if amount > self.credit:
            return False
        self.credit -= amount
        if self.budget.pool is not None:
            self.budget.pool.resize(self, self.credit)
        self.budget.give_back(amount)
        return True


class Receiver(Operation):
    """An operation that a message has matched."""

    def advance(self) -> None:
        """The message is whole now, or lost."""


class IncomingMessage(Header):
    """An envelope that has arrived, and where its payload is."""

    inbound: Inbound
    frame: Span
    frame_offset: int
    """Where in ``frame`` an eager payload begins. The frame is valid only during its delivery."""
    receiver: Receiver | None
    target: Span | None
    """Where the payload goes: a receive's buffer, or private memory."""
    borrowed: bool
    """True if ``target`` is a receive's buffer."""
    whole: bool
    """True once all of the payload is in ``target``."""
    loss: ErrorFactory | None
    """Set if the payload will never arrive."""
    charge: int
    """How many bytes of the budget it holds."""

    def arrive(self, inbound: Inbound, frame: Span, frame_offset: int) -> None:
        """Call after `decode`. ``frame`` is valid only until the transport's `deliver` returns."""
        self.inbound = inbound
        self.frame = frame
        self.frame_offset = frame_offset
        self.target = self.receiver = self.loss = None
        self.charge = 0
        self.whole = self.borrowed = False

    def pull(self, buffer: Span | None) -> None:
        """Copy the payload into ``buffer``, or into private memory if that is None."""
        self.borrowed = buffer is not None
        if buffer is None:
            buffer = private_span(self.size)
        self.target = buffer
        buffer.write(0, self.frame, self.frame_offset, self.size)
        self.frame = NOTHING
        self.whole = True

    def on_unexpected(self) -> None:
        """No receive matches it, so copy its payload out of the frame."""
        self.pull(None)

    def refund(self) -> None:
        """Return its share of the budget, because it is no longer waiting for a receive."""
        charge, self.charge = self.charge, 0
        if charge:
            self.inbound.budget.give_back(charge)

    def is_unanswered(self) -> bool:
        """True if it is a synchronous eager message whose sender waits for `answer`."""
        return bool(self.flags == SYNCHRONOUS and self.kind == EAGER)

    def answer(self, value: int) -> None:
        """A receive has matched it, or none will. Complete a send that waits to hear that."""
        if self.is_unanswered():
            self.flags = 0
            if self.inbound.unanswered:
                self.inbound.unanswered.pop(self.token, None)
            writer = self.inbound.writer
            writer.send_control(FIN, self.token, value, writer.counters_for(0))

    def is_aborted(self) -> bool:
        """True if it was sent in a scope that has been aborted."""
        scopes = self.inbound.aborted_scopes
        return len(scopes) != 0 and self.count in scopes

    def count_received(self) -> None:
        """Count it, now that it can't be put back. Control messages are not counted."""
        if self.flags & NOTICE:
            return
        counters = self.inbound.writer.counters_for(self.flags)
        counters.receives += 1
        counters.received_bytes += self.size

    def recycle(self) -> None:
        """The caller is about to drop it. See `aiompi._util.free_list`."""
        if self.kind == EAGER and objects.references(self) == 1:
            nothing: Any = None
            self.inbound = self.frame = self.receiver = nothing
            self.release_target()
            FREE_MESSAGES.put(self)

    def release_target(self) -> None:
        """Let go of ``target``, because the payload is no longer needed."""
        target, self.target = self.target, None
        recycle_span(target)

    def drop(self, revoked: bool = False) -> None:
        """Throw it away. A send that waits for it completes, or fails if ``revoked``."""
        self.refund()
        self.answer(REVOKED if revoked else NOT_NEEDED)
        self.frame = NOTHING
        if self.whole:
            self.target = None

    def has_written(self) -> bool:
        """True if a part of the payload may be in a receive's buffer."""
        return self.borrowed

    def copy_out(self) -> None:
        """Move a whole message from the receive's buffer to private memory, at once."""
        assert self.target is not None
        private = Span()
        private.allocate(self.size)
        private.write(0, piece_of(self.target, 0, self.size), 0, self.size)
        self.target, self.borrowed = private, False

    def release_buffer(self, receive: Operation) -> None:
        """Move to private memory, so that it can be received again. Then finish ``receive``."""
        self.copy_out()
        receive.finish(None)


def private_span(nbytes: int) -> Span:
    """New memory for a payload."""
    span: Span | None = FREE_SPANS.take()
    if span is None:
        span = Span.__new__(Span)
    span.allocate(nbytes)
    return span


def recycle_span(span: Span | None) -> None:
    """The caller is about to drop it. See `aiompi._util.free_list`."""
    if type(span) is Span and objects.references(span) == 1:
        span.release()
        FREE_SPANS.put(span)


def new_message() -> IncomingMessage:
    """An eager message on which the caller calls ``decode`` and ``arrive``."""
    message: IncomingMessage | None = FREE_MESSAGES.take()
    return IncomingMessage.__new__(IncomingMessage) if message is None else message
