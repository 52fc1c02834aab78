"""Carries the ranks' output to the launcher's own.

Writing may block for ever, and the descriptor is shared with other programs, so it can't be made
non-blocking. A thread does the writing; all state belongs to the loop. While the reader lags, the
ranks' pipes go unread, which bounds memory, and the clock of `LineMerger` stops.
"""

import math
import os
import select
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from aiompi.launch.reactor import Reactor, ReactorTimer

if TYPE_CHECKING:
    from aiompi.launch.output_files import OutputFile

LINGER = 0.05
OWNER_TIMEOUT = 1.0
HOLD_LIMIT = 1 << 20


class LineSource:
    """The output of one writer that has not been shown yet."""

    def __init__(self, tag: bytes = b"", file: "OutputFile | None" = None) -> None:
        self.file = file
        self.tag = tag
        self.held = bytearray()
        self.since = 0.0
        """When the unfinished line in `held` began."""
        self.closed = False

    @property
    def full(self) -> bool:
        """Whether to stop feeding it until some of its output has been taken."""
        return len(self.held) >= HOLD_LIMIT

    def due_at(self) -> float:
        """When its unfinished line is to be shown."""
        return -math.inf if self.closed or self.full else self.since + LINGER


class LineMerger:
    """Merges the output of many ranks into one stream of whole lines. No I/O; time is an argument.

    An unfinished line is held for `LINGER`, and then shown, since it may be a prompt. From then its
    writer owns the line, and the others wait until it is finished or `OWNER_TIMEOUT` has passed.
    Tags, and the newline that ends an interrupted line, are the only bytes ever added: the untagged
    output of a single writer passes unchanged.
    """

    def __init__(self) -> None:
        self._waiting: dict[LineSource, None] = {}
        self._owner: LineSource | None = None
        self._owned_until = 0.0

    def feed(self, source: LineSource, data: bytes, now: float) -> None:
        """Add what ``source`` wrote."""
        if not source.held or b"\n" in data:
            source.since = now
        source.held += data
        self._waiting[source] = None

    def take(self, now: float) -> bytes:
        """All that may be shown at ``now``."""
        shown = self._take_lines(now)
        for source in list(self._waiting):
            if max(self._free_at(), source.due_at()) <= now:
                shown += self._show(source, len(source.held), now)
        return shown

    def insert(self, lines: bytes, now: float) -> bytes:
        """Every whole line that is held, and then ``lines``, without waiting for an owner."""
        self._owned_until = -math.inf
        shown = self._take_lines(now)
        launcher = LineSource()
        self.feed(launcher, lines, now)
        return shown + self._show(launcher, len(lines), now)

    def next_due(self) -> float | None:
        """When `take` will have more, if nothing is fed before then."""
        if not self._waiting:
            return None
        ready = min(
            -math.inf if b"\n" in source.held else source.due_at() for source in self._waiting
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

    def _show(self, source: LineSource, length: int, now: float) -> bytes:
        data = bytes(source.held[:length])
        del source.held[:length]
        if not source.held:
            del self._waiting[source]
        if source.tag:
            data = data[:-1].replace(b"\n", b"\n" + source.tag) + data[-1:]
        if self._owner is not source:
            data = (b"" if self._owner is None else b"\n") + source.tag + data
            self._owned_until = now + OWNER_TIMEOUT
        self._owner = None if data.endswith(b"\n") else source
        return data


BACKLOG_LIMIT = 1 << 20
WRITE_SIZE = 1 << 16
# No pipe holds more, so one read empties it.
READ_SIZE = 1 << 20


class OutputSink:
    """One of the launcher's output descriptors, and the pipes that feed it."""

    def __init__(self, reactor: Reactor, fd: int, on_error: Callable[[OSError], None]) -> None:
        self.written = 0
        self._reactor = reactor
        self._fd = fd
        self._on_error = on_error
        self._merger = LineMerger()
        self._sources: dict[int, LineSource] = {}
        self._acknowledgers: dict[LineSource, Callable[[int], None]] = {}
        self._unacknowledged: dict[LineSource, int] = {}
        self._unwatched: set[int] = set()
        self._timer: ReactorTimer | None = None
        self._lagging_since: float | None = None
        self._time_lagged = 0.0
        self._backlog = bytearray()
        self._writing = self._broken = False
        self._chunks: SimpleQueue[bytes] = SimpleQueue()
        self._writer = threading.Thread(target=self._write_chunks, daemon=True)

    @property
    def flushed(self) -> bool:
        """Whether all that was shown has been written, or never can be."""
        return not self._backlog

    def attach(self, pipe: int, source: LineSource) -> None:
        """Take over the reading end of a rank's pipe."""
        os.set_blocking(pipe, False)
        self._sources[pipe] = source
        self._reactor.watch(pipe, partial(self._on_readable, pipe))

    def attach_remote(
        self, source: LineSource, acknowledge: Callable[[int], None]
    ) -> Callable[[bytes], None]:
        """A call that takes the output of a rank on another host, and no bytes at its end.

        The bytes are acknowledged once there is room for more.
        """
        self._acknowledgers[source] = acknowledge

        def feed(data: bytes) -> None:
            self._feed(source, data)
            if data:
                self._unacknowledged[source] = self._unacknowledged.get(source, 0) + len(data)
            self._pump()

        return feed

    def catch_up(self, pipe: int) -> None:
        """Take what ``pipe`` holds now, if it is one of this sink's, even if the reader lags."""
        if pipe in self._sources:
            self._read(pipe)
            self._pump()

    def say(self, text: str) -> None:
        """Show the launcher's own lines."""
        lines = text.removesuffix("\n").encode(errors="backslashreplace") + b"\n"
        self._write(self._merger.insert(lines, self._now()))
        self._pump()

    def close_pipes(self) -> None:
        """Show what is left. Don't wait for the pipes' end: a rank's child may hold them open."""
        for pipe in list(self._sources):
            self._read(pipe)
        for pipe in list(self._sources):
            self._close(pipe)
        for source in self._acknowledgers:
            self._feed(source, b"")
        self._pump()

    def _now(self) -> float:
        return (self._lagging_since or time.monotonic()) - self._time_lagged

    def _on_readable(self, pipe: int) -> None:
        if self._lagging_since or self._sources[pipe].full:
            self._reactor.unwatch(pipe)
            self._unwatched.add(pipe)
        else:
            self.catch_up(pipe)

    def _read(self, pipe: int) -> None:
        try:
            data = os.read(pipe, READ_SIZE)
        except BlockingIOError:
            return
        if data:
            self._feed(self._sources[pipe], data)
        else:
            self._close(pipe)

    def _feed(self, source: LineSource, data: bytes) -> None:
        """Take a rank's output, or no bytes at its end."""
        if source.file is not None:
            source.file.write(data, self._on_error)
        if not data:
            source.closed = True
        elif source.file is None or source.file.copy:
            self._merger.feed(source, data, self._now())

    def _close(self, pipe: int) -> None:
        self._feed(self._sources.pop(pipe), b"")
        self._unwatched.discard(pipe)
        self._reactor.unwatch(pipe)
        os.close(pipe)

    def _pump(self) -> None:
        """Pass on what may be shown, and arrange to be called when there is more."""
        self._write(self._merger.take(self._now()))
        self._reactor.cancel(self._timer)
        if len(self._backlog) >= BACKLOG_LIMIT:
            self._lagging_since = self._lagging_since or time.monotonic()
            return
        if self._lagging_since:
            self._time_lagged += time.monotonic() - self._lagging_since
            self._lagging_since = None
        for pipe in [pipe for pipe in self._unwatched if not self._sources[pipe].full]:
            self._unwatched.remove(pipe)
            self._reactor.watch(pipe, partial(self._on_readable, pipe))
        for source in [source for source in self._unacknowledged if not source.full]:
            self._acknowledgers[source](self._unacknowledged.pop(source))
        if (due := self._merger.next_due()) is not None:
            self._timer = self._reactor.call_later(due - self._now(), self._pump)

    def _write(self, data: bytes) -> None:
        if not self._broken:
            self._backlog += data
        if self._backlog and not self._writing:
            self._writing = True
            self._chunks.put(bytes(self._backlog[:WRITE_SIZE]))
            if self._writer.ident is None:
                self._writer.start()

    def _on_written(self, count: int) -> None:
        del self._backlog[:count]
        self.written += count
        self._writing = False
        self._pump()

    def _on_write_error(self, error: OSError) -> None:
        self._broken = True
        self._backlog.clear()
        self._pump()
        self._on_error(error)

    def _write_chunks(self) -> None:
        while True:
            chunk = self._chunks.get()
            try:
                count = os.write(self._fd, chunk)
            except BlockingIOError:
                # Another program has made the shared descriptor non-blocking.
                select.select([], [self._fd], [])
                count = 0
            except OSError as error:
                self._reactor.post(partial(self._on_write_error, error))
                return
            self._reactor.post(partial(self._on_written, count))
