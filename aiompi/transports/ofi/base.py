"""`EndpointTransport`: what a rank's first endpoint and those of its other NICs have in common."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from aiompi.config import Settings
from aiompi.transports.ofi import abi
from aiompi.transports.ofi.endpoint import Endpoint, WaitDescriptor
from aiompi.transports.ofi.large_messages import TaggedReceiveSlots
from aiompi.transports.ofi.messages import MessageConnection, MessageTransport
from aiompi.transports.ofi.operations import BounceBuffer, MemoryOperation, ReceivePool


class EndpointTransport(MessageTransport):
    """Sleeps on one endpoint, and ends its vcs."""

    rails: list[Any]
    """At the first endpoint: a `stripes.RailTransport` for each of the others."""

    def use(self, endpoint: Endpoint, settings: Settings, watched: Iterable[int]) -> None:
        """Take over ``endpoint``. `fileno` also reports the descriptors in ``watched``."""
        self.start(endpoint, ReceivePool(endpoint, settings))
        self.tagged_slots = TaggedReceiveSlots(endpoint.receive_slots - self.pool.count)
        self.waiter = WaitDescriptor(watched, endpoint.wait_descriptor)

    def finalize(self) -> None:
        provider = self.endpoint.capabilities
        if not (provider.closes_in_transfer or provider.automatic_progress) and self._may_read():
            self.endpoint.abandon()
        for vc in self.connections.values():
            vc.open, vc.ended, vc.broken = False, True, True
        self.endpoint.close()
        self.waiter.close()
        self.stop()

    def _may_read(self) -> bool:
        """Whether the provider has a large message's read, or any RMA with a peer that is lost."""
        return any(
            isinstance(operation, MemoryOperation)
            and not operation.awaits_peer
            and (operation.completes_outside_poll or vc.ended)
            for operation, vc in self.pending.values()
        )

    def drop(self, vc: MessageConnection, reason: str) -> None:
        """End ``vc``, and fail its operations."""
        vc.open, vc.ended, vc.broken = False, True, True
        del self.connections[vc.number]
        # What is posted stays in `pending`, and so keeps its memory: the provider may still use it.
        posted = [operation for operation, owner in self.pending.values() if owner is vc]
        for operation in posted:
            if isinstance(operation, MemoryOperation) and operation.awaits_peer:
                self.endpoint.cancel(operation.context)
        for operation in [*posted, *vc.deferred]:
            if isinstance(operation, MemoryOperation):
                self.call_later(0, partial(operation.finish, reason))
        self.clear_deferred(vc)
        self.release_address(vc)
        vc.out_of_order.clear()

    def clear_deferred(self, vc: MessageConnection) -> None:
        """Give up on what the provider has had no room for."""
        for operation in vc.deferred:
            if isinstance(operation, BounceBuffer):
                operation.memory.close()
        vc.deferred.clear()
        self.stalled.pop(vc, None)

    def fileno(self) -> int:
        return self.waiter.epoll.fileno()

    def arm(self) -> bool:
        if self.postponed:
            return False
        code = 0 if self.waiter.queue is None else self.endpoint.try_wait()
        if code == -abi.FI_EAGAIN:
            return False
        active, self.active = self.active, False
        # The descriptor reports the next completion only if fi_trywait succeeded.
        self.waiter.arm(bool(code or self.stalled or self.needs_repost), active)
        self.asleep = True
        return True

    def disarm(self) -> None:
        self.asleep = False
        self.waiter.disarm()

    def wake(self) -> None:
        self.call_later(0, lambda: None)
