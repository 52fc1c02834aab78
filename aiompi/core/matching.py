"""Tag matching: find the earliest entry that matches a source and tag, in amortised O(1).

Each context has a `MatchQueue` of posted receives and one of unexpected messages; see
`aiompi.core.receive.ReceiveQueues`. A queue keeps its entries in one list, in order. Most searches
end among the first few. One that does not builds a hash index, which is then kept up to date.

Removing an entry from the middle of the list only clears its ``waiting`` flag. When the removed
entries outnumber the others, the list is compacted and the indexes are dropped. A queue with one
entry, the commonest case, keeps it in ``single`` and uses no list.
"""

from bisect import bisect_left
from operator import attrgetter
from typing import Any

from aiompi.core.constants import ANY_SOURCE, ANY_TAG

SCAN_LIMIT = 16
COMPACT_SLACK = 64
GROWTH_SLACK = 4096
"""Removed entries take memory, so a growing list may keep this many, plus a fifth of its size."""
BY_ORDER = attrgetter("order")
Index = dict[int, dict[int, Any]]
"""By source and tag: an entry, or an `EntryList` once there are two. Most keys never need one."""


class Envelope:
    """What matching compares. ``order`` is its place in a queue, while it is ``waiting``."""

    source: int
    tag: int
    order: int
    waiting: bool

    def __init__(self, source: int, tag: int) -> None:
        self.source = source
        self.tag = tag
        self.order = 0
        self.waiting = False


class Entry(Envelope):
    """The place of a receive or a send, ``item``, in a queue."""

    def __init__(self, item: Any, tag: int, order: int) -> None:
        self.hold(item, 0, tag, order)

    def hold(self, item: Any, source: int, tag: int, order: int) -> None:
        """Set every field. This takes the place of ``__init__``."""
        self.item = item
        self.source = source
        self.tag = tag
        self.order = order
        self.waiting = False


def matches(entry: Envelope, source: int, tag: int) -> bool:
    """True if a message and a receive match. ``entry`` may be either of them."""
    return (entry.source == source or ANY_SOURCE in (entry.source, source)) and (
        entry.tag == tag or ANY_TAG in (entry.tag, tag)
    )


class EntryList:
    """Entries by ``order``, from ``head`` on. Some may have been removed."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.head = 0

    def first(self) -> Envelope | None:
        """The earliest entry that is still waiting."""
        while self.head < len(self.entries):
            entry: Envelope = self.entries[self.head]
            if entry.waiting:
                return entry
            self.entries[self.head] = None
            self.head += 1
        return None

    def trim(self, removed: Envelope) -> None:
        """Let go of a removed entry that is at either end, so that it can be used again."""
        if self.entries[self.head] is removed:
            self.entries[self.head] = None
            self.head += 1
        elif self.entries[-1] is removed:
            self.entries.pop()

    def insert(self, entry: Envelope) -> None:
        """Put an entry in its place, unless it is still there after its removal."""
        if len(self.entries) > self.head:
            last = self.entries[-1]
            if last.order >= entry.order:
                place = bisect_left(self.entries, entry.order, self.head, key=BY_ORDER)
                if self.entries[place] is not entry:
                    self.entries.insert(place, entry)
                return
        self.entries.append(entry)


NO_ENTRIES = EntryList()
NO_INDEXES: dict[int, Index] = {}
"""These two stay empty. A queue makes its own when it needs them, which most never do."""


class MatchQueue:
    """Posted receives, which have ``wildcards``, or unexpected messages."""

    def __init__(self, wildcards: bool) -> None:
        self.setup(wildcards)

    def setup(self, wildcards: bool) -> None:
        """What ``__init__`` does, callable without its overhead."""
        self.wildcards = wildcards
        self.single: Envelope | None = None
        self.queue = NO_ENTRIES
        self.count = 0
        # By which of source (1) and tag (2) are ignored. Receives need index 0 only.
        self.indexes = NO_INDEXES

    def add(self, entry: Envelope) -> None:
        """Add an entry at the place that its ``order`` gives it."""
        entry.waiting = True
        self.count += 1
        if self.count == 1:
            self.single = entry
            return
        if self.single is not None:
            if self.queue is NO_ENTRIES:
                self.queue = EntryList()
            self.queue.insert(self.single)
            self.single = None
        elif len(self.queue.entries) > self.count + self.count // 4 + GROWTH_SLACK:
            self._compact()
        self.queue.insert(entry)
        if self.indexes:
            for ignored, index in self.indexes.items():
                self._add_to_index(index, ignored, entry)

    def remove(self, entry: Envelope) -> None:
        """Remove a waiting entry."""
        entry.waiting = False
        self.count -= 1
        if self.single is not None:
            self.single = None
            return
        if self.count == 0:
            del self.queue.entries[:]
            self._start_at_front()
        elif len(self.queue.entries) > 2 * self.count + COMPACT_SLACK:
            self._compact()
        elif not self.indexes:  # they keep it until the list is long enough to be compacted
            self.queue.trim(entry)

    def _compact(self) -> None:
        self.queue.entries = self.entries()
        self._start_at_front()

    def _start_at_front(self) -> None:
        self.queue.head = 0
        self.indexes = NO_INDEXES

    def entries(self) -> list[Any]:
        """The waiting entries, in order."""
        if self.single is not None:
            return [self.single]
        if self.count == 0:
            return []
        return [entry for entry in self.queue.entries[self.queue.head :] if entry.waiting]

    def find(self, source: int, tag: int) -> Envelope | None:
        """The earliest waiting entry that matches. It stays in the queue."""
        if self.count == 0:
            return None
        if self.single is not None:
            return self.single if matches(self.single, source, tag) else None
        entry = self.queue.first()
        assert entry is not None
        return entry if matches(entry, source, tag) else self._search(source, tag)

    def _search(self, source: int, tag: int) -> Envelope | None:
        queue = self.queue
        if len(queue.entries) - queue.head <= SCAN_LIMIT or not self.indexes:
            end = min(len(queue.entries), queue.head + SCAN_LIMIT)
            for place in range(queue.head, end):
                entry: Envelope = queue.entries[place]
                if entry.waiting and matches(entry, source, tag):
                    return entry
            if end == len(queue.entries):
                return None
        if not self.wildcards:
            return self._look_up(self._index_for(source, tag), source, tag)
        index = self._index(0)
        earliest = self._earlier(None, self._look_up(index, source, tag))
        earliest = self._earlier(earliest, self._look_up(index, ANY_SOURCE, tag))
        earliest = self._earlier(earliest, self._look_up(index, source, ANY_TAG))
        return self._earlier(earliest, self._look_up(index, ANY_SOURCE, ANY_TAG))

    def with_tag(self, tag: int) -> list[Any]:
        """The waiting messages that have ``tag``, from any source, in order."""
        found: Any = self.queue if self.single is None else self.single
        if len(self.queue.entries) - self.queue.head > SCAN_LIMIT:
            found = self._index(1).get(ANY_SOURCE, {}).get(tag)
        if found is None:
            return []
        entries = [found]
        if type(found) is EntryList:
            queue: EntryList = found
            entries = queue.entries[queue.head :]
        return [entry for entry in entries if entry.waiting and entry.tag == tag]

    def _earlier(self, one: Envelope | None, other: Envelope | None) -> Envelope | None:
        return one if other is None or (one is not None and one.order < other.order) else other

    def _look_up(self, index: Index, source: int, tag: int) -> Envelope | None:
        by_tag = index.get(source)
        found = None if by_tag is None else by_tag.get(tag)
        if type(found) is EntryList:
            queue: EntryList = found
            return queue.first()
        entry: Envelope | None = found
        return entry if entry is not None and entry.waiting else None

    def _index_for(self, source: int, tag: int) -> Index:
        return self._index((1 if source == ANY_SOURCE else 0) | (2 if tag == ANY_TAG else 0))

    def _index(self, ignored: int) -> Index:
        index = self.indexes.get(ignored)
        if index is None:
            if self.indexes is NO_INDEXES:
                self.indexes = {}
            index = self.indexes[ignored] = {}
            for entry in self.entries():
                self._add_to_index(index, ignored, entry)
        return index

    def _add_to_index(self, index: Index, ignored: int, entry: Envelope) -> None:
        source = ANY_SOURCE if ignored & 1 else entry.source
        by_tag = index.get(source)
        if by_tag is None:
            by_tag = index[source] = {}
        tag = ANY_TAG if ignored & 2 else entry.tag
        found = by_tag.get(tag)
        if type(found) is EntryList:
            queue: EntryList = found
            queue.insert(entry)
            return
        other: Envelope | None = found
        if other is None or other is entry or not other.waiting:
            by_tag[tag] = entry
        else:
            queue = by_tag[tag] = EntryList()
            queue.insert(other)
            queue.insert(entry)
