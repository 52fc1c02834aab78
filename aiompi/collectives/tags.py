"""The counter of each collective tag, and how the ranks agree to retire those that are not in use.

When rank 0 has many tags, it asks every rank for its counters. A tag is retired if all ranks have
made the same number of calls with it, and none has one pending. Any other tag that some rank knows
is kept. A new epoch then begins. The epoch is part of the key of each tag that is first used in it,
so a tag that is used again gives no call id and no context id twice.

Between its answer and the decision, a rank can't know the id of a new call. Such a call is
``held``: it starts as usual, but exchanges no message until the decision. Tag 0 is never retired.

A rank that has finished a call and now computes must not hold up the others in that call. So rank 0
tells them of its own calls until it decides. A call that it has made keeps its id, and is not held.
"""

import struct
from _blake2 import blake2b  # `hashlib` would load OpenSSL into every rank
from collections.abc import Iterable
from typing import Any

from aiompi.collectives.identity import TagCounter
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank
from aiompi.errors import ProcFailedError
from aiompi.recovery import control_messages
from aiompi.recovery.state import Recovery

RETIRE_AFTER = 1024
"""How many new tags rank 0 uses before it asks, at least."""
ENTRY = struct.Struct("=qq")
"""A tag's hash, and the number of calls or `IN_USE`."""
ENTRIES_PER_MESSAGE = 4096
IN_USE = -1


def hash_tag(tag: int | str) -> int:
    """62 bits that are the same on every rank."""
    return int.from_bytes(blake2b(ascii(tag).encode(), digest_size=8).digest()) >> 2


DEFAULT_KEY = hash_tag(0)


class TagTable:
    """The tags of one `CallTable`, other than 0."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self.context = table.context
        self.by_tag: dict[int | str, TagCounter] = {}
        self.epoch = 0
        self.reserved: dict[int, int] = {}
        """By hash, the keys of the kept tags that only other ranks have used yet."""
        self.retired: list[int] = []
        """The keys that were retired last. They stay in the table, for messages that are late."""
        self.limit = RETIRE_AFTER
        self.awaited: set[Peer] = set()
        """For rank 0, the ranks that have yet to answer. For any other, rank 0 until it decides."""
        self.answer: dict[int, int] | None = None
        self.heard: dict[int, tuple[int, int]] = {}
        """By hash: a number of calls, and how many ranks gave that number."""
        self.staying: set[int] = set()
        """The hashes of the tags that the coming decision is sure to keep."""
        self.declined = False
        self.held: list[Any] = []

    def counter(self, tag: int | str) -> TagCounter:
        """The counter of a checked tag."""
        counter = self.by_tag.get(tag)
        if counter is None:
            if len(self.by_tag) >= self.limit and self.context.rank == 0 and not self.awaited:
                self._ask()
            counter = self._open(tag, hash_tag(tag))
        if self.awaited and self.context.rank == 0 and counter.hashed not in self.staying:
            self.staying.add(counter.hashed)
            self._send(self._others(), control_messages.USED, [(counter.hashed, IN_USE)])
        return counter

    def hold(self, call: Any) -> bool:
        """Whether a new call has to wait for rank 0's decision, which then calls its ``resume``."""
        held = self.answer is not None and call.identity.counter.hashed not in self.staying
        if held:
            self.held.append(call)
        return held

    def _key(self, hashed: int) -> int:
        key: int = self.reserved.get(hashed, (hashed + self.epoch * DEFAULT_KEY) % (1 << 62))
        return key

    def _open(self, tag: int | str, hashed: int) -> TagCounter:
        key = self._key(hashed)
        counter = self.by_tag[tag] = self.table.by_key[key] = TagCounter(key, hashed)
        return counter

    def _counters(self) -> dict[int, int]:
        in_use = self.staying | {call.identity.counter.hashed for call in self.table.calls()}
        return {
            counter.hashed: IN_USE if counter.hashed in in_use else counter.calls
            for counter in self.by_tag.values()
        }

    def _send(self, peers: list[Peer], kind: int, entries: Iterable[tuple[int, int]]) -> None:
        packed = b"".join([ENTRY.pack(*entry) for entry in entries])
        size = ENTRY.size * ENTRIES_PER_MESSAGE
        for start in range(0, len(packed), size):
            control_messages.post(peers, kind, self.context.id, packed[start : start + size])

    def _post(self, peers: list[Peer], kind: int, entries: Iterable[tuple[int, int]] = ()) -> None:
        self._send(peers, control_messages.COUNTERS, entries)
        control_messages.post(peers, kind, self.context.id, b"")

    def _others(self) -> list[Peer]:
        return [self.context.rank_map.peer(rank) for rank in range(1, self.context.size)]

    def _wait_for(self, peers: list[Peer]) -> None:
        self.awaited = set(peers)
        Recovery.of(Rank.of(self.context)).tag_tables[self] = None

    def _ask(self) -> None:
        others = self._others()
        self.limit = 2 * len(self.by_tag)
        if all(peer.gone_error is None for peer in others):
            self._wait_for(others)
            self._post(others, control_messages.ASK)
            made = [(counter.hashed, counter.calls) for counter in self.by_tag.values()]
            self._send(others, control_messages.USED, made)
            self.advance()

    def on_control_message(self, peer: Peer, kind: int, packed: bytes) -> None:
        """Handle a message about these tags. Raises `ValueError` if it is malformed."""
        if len(packed) % ENTRY.size:
            raise ValueError("those are no counters")
        if kind == control_messages.ASK:
            self.answer = self._counters()
            self._wait_for([peer])
            self._post([peer], control_messages.ANSWER, self.answer.items())
        elif peer not in self.awaited:
            return
        elif kind == control_messages.USED:
            self._release(ENTRY.iter_unpack(packed))
        elif kind == control_messages.COUNTERS:
            self._count(ENTRY.iter_unpack(packed))
        elif self.context.rank == 0:
            self.declined |= kind == control_messages.DECLINE
            self.awaited.remove(peer)
            if not self.awaited:
                self._decide()
        else:
            self._end(self.heard if kind == control_messages.RETIRE else None)

    def _release(self, entries: Iterable[tuple[int, int]]) -> None:
        """Let the calls go on whose tags rank 0 uses now, or has used more often than we had."""
        answer = self.answer or {}
        for hashed, calls in entries:
            if calls == IN_USE or calls > answer.get(hashed, 0):
                self.staying.add(hashed)
        released = [call for call in self.held if call.identity.counter.hashed in self.staying]
        self.held = [call for call in self.held if call.identity.counter.hashed not in self.staying]
        for call in released:
            call.resume()

    def _count(self, entries: Iterable[tuple[int, int]]) -> None:
        heard = self.heard
        for hashed, calls in entries:
            first, ranks = heard.get(hashed, (calls, 0))
            heard[hashed] = first, ranks + (calls == first != IN_USE)

    def advance(self) -> None:
        """Go on without the ranks that are gone."""
        gone = [peer for peer in self.awaited if peer.gone_error is not None]
        if self.context.rank == 0:
            self.declined |= bool(gone)
            self.awaited.difference_update(gone)
            if not self.awaited:
                self._decide()
        elif gone:
            # If rank 0 left cleanly, either all ranks have its decision or none has.
            if gone[0].died:
                text = "rank 0 died while the ranks were retiring collective tags"
                self.table.broken = ProcFailedError(text, [0])
                self.table.fail_unmatchable()
            self._end(None)

    def _decide(self) -> None:
        if self.declined:
            self._post(self._others(), control_messages.DECLINE)
            self._end(None)
            return
        self.answer = self._counters()
        self._count(self.answer.items())
        kept = {hashed: 0 for hashed, (_, ranks) in self.heard.items() if ranks < self.context.size}
        self._post(self._others(), control_messages.RETIRE, kept.items())
        self.limit = 2 * len(kept) + RETIRE_AFTER
        self._end(kept)

    def _end(self, kept: dict[int, Any] | None) -> None:
        if kept is not None:
            self._retire_all_but(kept)
        Recovery.of(Rank.of(self.context)).tag_tables.pop(self, None)
        self.awaited, self.answer, self.heard, self.declined = set(), None, {}, False
        held, self.held, self.staying = self.held, [], set()
        for call in held:
            call.resume()

    def _retire_all_but(self, kept: dict[int, Any]) -> None:
        assert self.answer is not None
        by_key, by_tag = self.table.by_key, self.by_tag
        for key in self.retired:
            del by_key[key]
        unused = kept.keys() - {counter.hashed for counter in by_tag.values()}
        self.reserved = {hashed: self._key(hashed) for hashed in unused}
        self.epoch += 1
        self.by_tag, self.retired = {}, []
        successors = {}
        for tag, counter in by_tag.items():
            hashed = counter.hashed
            if hashed in kept:
                self.by_tag[tag] = counter
                continue
            self.retired.append(counter.key)
            if held := counter.calls - self.answer.get(hashed, 0):
                counter.calls -= held
                successors[counter] = successor = self._open(tag, hashed)
                successor.calls = held
        for call in self.held:
            if (counter := call.identity.counter) in successors:
                self.table.renumber(call, successors[counter], call.identity.serial - counter.calls)
