"""`ContextTable`: the contexts of one rank, from their creation until they are forgotten.

A context is *freed* by ``Free``, or after the program has dropped its last handle. Its pending
operations go on. It is *forgotten* later, once it has none.

Ids are never reused. Every rank computes a new one from what identifies the call that makes it.
"""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from aiompi.core.context import Context
from aiompi.core.peer import PeerTable

log = logging.getLogger("aiompi")

MASK = (1 << 64) - 1
LOW_BITS = (1 << 64) - 1
"""Compiled, the first is a C number. The second is for ints of any size, such as process ids."""
INCREMENT, FIRST_FACTOR, SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def _mix(state: int, word: int) -> int:
    """A step of SplitMix64. Each bit of the result depends on every bit of both arguments."""
    state = ((state ^ word) + INCREMENT) & MASK
    state = ((state ^ state >> 30) * FIRST_FACTOR) & MASK
    state = ((state ^ state >> 27) * SECOND_FACTOR) & MASK
    return state ^ state >> 31


def _mix_int(state: int, number: int) -> int:
    while number > LOW_BITS:
        state, number = _mix(state, number & LOW_BITS), number >> 64
    return _mix(state, number) if number >= 0 else _mix_int(state ^ MASK, -number)


def _hash(state: int, items: Any) -> int:
    state = _mix(state, len(items))
    for item in items:
        if isinstance(item, str):
            state = _mix_int(state, int.from_bytes(item.encode("utf-8", "surrogatepass")))
        elif isinstance(item, int):
            state = _mix_int(state, item)
        else:
            state = _hash(state, item)
    return state


def derive_id(*origin: object) -> int:
    """The context id that every rank gets from the same ints, strs and sequences of them."""
    return _hash(0, origin) >> 3 << 2


def child_id(parent: int, number: int) -> int:
    """A quicker way to derive an id, from two ints of 64 bits. It differs from `derive_id`'s."""
    return _mix(_mix(0, parent), number) >> 3 << 2


def digest_of(start: int, numbers: list[Any]) -> int:
    """A hash of ``start`` and ``numbers``, which are ints of 64 bits."""
    digest = child_id(start, len(numbers))
    for number in numbers:
        digest = child_id(digest, number)
    return digest


class RankExtension:
    """State that a higher layer keeps for one rank. The core tells it of these events."""

    def on_create(self, context: Context) -> None:
        """A context has been created, with all of its members."""

    def on_free(self, context: Context) -> None:
        """A context is being freed."""

    def on_forget(self, context: Context) -> None:
        """A context is being removed from the table."""

    def on_peer_gone(self) -> None:
        """A peer has left or died. This may be called from inside a send."""

    def before_leave(self) -> None:
        """The rank is about to leave without an error. It can still send control messages."""

    def on_leave(self) -> None:
        """The rank has begun to leave without an error, and receives nothing more."""

    def delays_leave(self) -> bool:
        """Whether a rank that leaves without an error must go on waiting."""
        return False

    def close(self) -> None:
        """The rank is closing. Release every resource at once."""


class ContextTable(dict):  # type: ignore[type-arg]
    """The contexts by id. A `Context` adds itself."""

    def __init__(
        self, world_rank: int, peer_table: PeerTable, extensions: dict[type, RankExtension]
    ) -> None:
        self._world_rank = world_rank
        self._peer_table = peer_table
        self._extensions = extensions
        self._freed: list[Context] = []
        self._sweep_at = 0
        self.dropped: deque[Callable[[], None]] = deque()
        """For each object whose last handle is gone, a call that frees it. Any thread may add."""
        self.parent: Context | None = None
        """In a spawned job, the context of ``Get_parent``. It stays though it has no handle."""
        self.disconnecting: set[int] = set()
        """The ids of the contexts whose waiting receives a ``Disconnect`` is about to fail."""

    def on_create(self, context: Context) -> None:
        """Tell the extensions of a new context, once it has all of its members."""
        for extension in self._extensions.values():
            extension.on_create(context)

    def free_dropped(self) -> None:
        """Free what the program has dropped. Never call it from a finalizer."""
        while self.dropped:
            self.dropped.popleft()()

    def free(self, context: Context) -> None:
        """Free a context. This call or a later one forgets it, once it is idle."""
        context.freed = True
        if self._extensions:
            for extension in list(self._extensions.values()):
                extension.on_free(context)
        self._freed.append(context)
        if context.both is not None:
            self._freed.append(context.both)
        if len(self._freed) < self._sweep_at:
            return
        contexts, self._freed = self._freed, []
        for each in contexts:
            if not each.is_idle():
                self._freed.append(each)
                continue
            self.forget(each)
            if each.both is None or each.revoked:  # otherwise nothing has used that id
                self._peer_table.queue_table.close(each.id + 1, each.rank)
            if lost := self._peer_table.queue_table.close(each.id, each.rank):
                log.warning(
                    "rank %d freed a communicator, and never received %d of its messages",
                    *(self._world_rank, len(lost)),
                )
        self._sweep_at = 2 * len(self._freed)

    def forget(self, context: Context) -> None:
        """Remove an idle context. The caller deals with its receive queues."""
        del self[context.id]
        for extension in self._extensions.values():
            extension.on_forget(context)

    def fail_unmatchable(self) -> None:
        """Fail each waiting receive or probe whose message can no longer come."""
        for identifier, queues in list(self._peer_table.queue_table.by_context.items()):
            waiting = queues.posted.count or queues.probes.count
            if waiting and identifier not in self.disconnecting:
                for receive in queues.waiting_receives():
                    self[identifier & ~1].fail_if_unmatchable(receive)
