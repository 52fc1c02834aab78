"""Merges the output of many ranks into one stream of whole lines. No I/O; time is an argument.

An unfinished line is held for `LINGER`, and then shown, since it may be a prompt. From then its
writer owns the line, and the others wait until it is finished or `PATIENCE` has run out. Tags,
and the newline that ends an interrupted line, are the only bytes ever added: the untagged output
of a single writer passes unchanged.
"""

import math

LINGER = 0.05
PATIENCE = 1.0
HOLD_LIMIT = 1 << 20


class Source:
    """One writer."""

    def __init__(self, tag: bytes = b"") -> None:
        self.tag = tag
        self.held = bytearray()
        self.since = 0.0
        """When the unfinished line in `held` began."""
        self.closed = False

    @property
    def full(self) -> bool:
        """Whether to stop feeding it until some of its output has been taken."""
        return len(self.held) >= HOLD_LIMIT

    def ripe_at(self) -> float:
        """When its unfinished line is to be shown."""
        return -math.inf if self.closed or self.full else self.since + LINGER


class Merger:
    """The lines of several sources, in the order in which they may be shown."""

    def __init__(self) -> None:
        self._waiting: dict[Source, None] = {}
        self._owner: Source | None = None
        self._owned_until = 0.0

    def feed(self, source: Source, data: bytes, now: float) -> None:
        """Add what ``source`` wrote."""
        if not source.held or b"\n" in data:
            source.since = now
        source.held += data
        self._waiting[source] = None

    def take(self, now: float) -> bytes:
        """All that may be shown at ``now``."""
        shown = self._take_lines(now)
        for source in list(self._waiting):
            if max(self._free_at(), source.ripe_at()) <= now:
                shown += self._show(source, len(source.held), now)
        return shown

    def interject(self, lines: bytes, now: float) -> bytes:
        """Every whole line that is held, and then ``lines``, without waiting for an owner."""
        self._owned_until = -math.inf
        shown = self._take_lines(now)
        speaker = Source()
        self.feed(speaker, lines, now)
        return shown + self._show(speaker, len(lines), now)

    def next_due(self) -> float | None:
        """When `take` will have more, if nothing is fed before then."""
        if not self._waiting:
            return None
        ready = min(
            -math.inf if b"\n" in source.held else source.ripe_at() for source in self._waiting
        )
        return max(ready, self._free_at())

    def _free_at(self) -> float:
        return -math.inf if self._owner is None or self._owner.closed else self._owned_until

    def _take_lines(self, now: float) -> bytes:
        shown = []
        if (owner := self._owner) is not None and owner.held:
            shown.append(self._show(owner, owner.held.rfind(b"\n") + 1 or len(owner.held), now))
        if self._free_at() <= now:
            for source in list(self._waiting):
                if length := source.held.rfind(b"\n") + 1:
                    shown.append(self._show(source, length, now))
        return b"".join(shown)

    def _show(self, source: Source, length: int, now: float) -> bytes:
        data = bytes(source.held[:length])
        del source.held[:length]
        if not source.held:
            del self._waiting[source]
        if source.tag:
            data = data[:-1].replace(b"\n", b"\n" + source.tag) + data[-1:]
        if self._owner is not source:
            data = (b"" if self._owner is None else b"\n") + source.tag + data
            self._owned_until = now + PATIENCE
        self._owner = None if data.endswith(b"\n") else source
        return data
