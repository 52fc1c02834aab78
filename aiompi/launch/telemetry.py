"""Asks the ranks for what ``--stats``, ``--trace`` and ``--stall-after`` need, and collects it."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from aiompi._util.wording import name_ranks
from aiompi.bootstrap.environment import WANTED
from aiompi.counters import NAMES
from aiompi.diagnostics.trace_event import TraceEvent, wall_offset
from aiompi.launch.failures import FailedRank
from aiompi.launch.options import LaunchOptions
from aiompi.launch.reactor import Reactor


class CounterTotals:
    """The table of ``--stats``: each counter, summed over the ranks, by transport and traffic."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._reported: set[int] = set()
        self._columns: dict[str, dict[str, int]] = {}

    def add(self, rank: int, counts: dict[str, int]) -> None:
        """Take the counters of one of a rank's sessions."""
        self._reported.add(rank)
        for key, count in counts.items():
            title, _, name = key.rpartition(".")
            column = self._columns.setdefault(title, {})
            if count >= 0:
                column[name] = column.get(name, 0) + count

    def table(self) -> str:
        """The columns that are not all zero. A dash is a counter that the transport can't have."""
        if not self._reported:
            return "aiompi: no counters: no rank joined the job and lived to leave it"
        headline = f"aiompi: counters of {name_ranks(self._reported)}"
        if missing := set(range(self._size)) - self._reported:
            headline += f"; none came from {name_ranks(missing)}"
        columns = [
            [title, *(f"{column[name]:,}" if name in column else "-" for name in NAMES)]
            for title, column in sorted(self._columns.items())
            if any(column.values())
        ]
        if not columns:
            return f"{headline}: all zero"
        rows = [name.ljust(max(map(len, NAMES))) for name in ("", *NAMES)]
        for cells in columns:
            width = max(map(len, cells)) + 2
            rows = [row + cell.rjust(width) for row, cell in zip(rows, cells, strict=True)]
        return "\n".join([headline, *rows])


TRACKS = 64
"""The most tracks for a rank's calls. Their steps get as many again."""
FLUSH_DELAY = 0.1


def _trace_error(path: str, error: OSError) -> str:
    """The message for a trace that can't be written."""
    return f"aiompi: can't write the trace to {path!r}: {error.strerror}; the job runs without it"


class TraceWriter:
    """Writes trace events to a file as they arrive, in the array form of Chrome's trace format.

    A rank is a process there. Slices on one thread must nest, but a rank's operations overlap
    freely, so each goes to the first of the rank's tracks that was free when it began. Viewers
    accept a file without its closing bracket, which is what a killed launcher leaves.

    ``hosts`` is empty if all ranks run on the launcher's host.
    """

    def __init__(
        self, path: str, hosts: Sequence[str], reactor: Reactor, say: Callable[[str], None]
    ) -> None:
        self._path, self._hosts, self._reactor, self._say = path, hosts, reactor, say
        self._origin = time.monotonic_ns()
        self._origins: dict[str, int] = {}
        """The same moment by each host's clock."""
        self._tracks: dict[tuple[int, bool], list[int]] = {}
        """When each track's last slice ends."""
        self._separator = "[\n"
        self._flush_due = False
        self._file: TextIO | None = None
        try:
            self._file = open(path, "w", encoding="ascii")  # noqa: SIM115
        except OSError as error:
            self._give_up(error)

    def on_join(self, rank: int, offset: int) -> None:
        """Name a rank's row. ``offset`` is its `wall_offset`."""
        name = f"rank {rank}"
        if self._hosts:
            self._origins.setdefault(self._hosts[rank], self._origin + wall_offset() - offset)
            name += f" on {self._hosts[rank]}"
        self._write(rank, 0, ph="M", name="process_name", args={"name": name})
        self._write(rank, 0, ph="M", name="process_sort_index", args={"sort_index": rank})

    def add(self, rank: int, span: TraceEvent) -> None:
        """Write a slice, and its end of an arrow."""
        origin = self._origins[self._hosts[rank]] if self._hosts else self._origin
        began, end = span.start - origin, span.end - origin
        track, start = self._place(rank, span.step, began, end)
        facts = span.facts if start == began else span.facts | {"began_us": began / 1000}
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        kind = "step" if span.step else "call"
        self._write(rank, track, ph="X", name=span.name, cat=kind, **times, args=facts)
        # An arrow attaches to the slice that encloses its end, so each end is a little inside.
        arrow, inset = {"name": "message", "cat": "message"}, min(10, (end - start) // 2)
        if span.sent is not None:
            self._write(rank, track, ph="s", id=hex(span.sent), ts=(start + inset) / 1000, **arrow)
        if span.received is not None:
            at = (end - inset) / 1000
            self._write(rank, track, ph="f", bp="e", id=hex(span.received), ts=at, **arrow)

    def mark(self, rank: int, name: str, cause: str) -> None:
        """Note that something has just happened to a rank."""
        now = (time.monotonic_ns() - self._origin) / 1000
        self._write(rank, 0, ph="i", s="p", name=name, ts=now, args={"cause": cause})

    def close(self) -> None:
        """End the file."""
        if self._file is not None:
            try:
                self._file.write("[]\n" if self._separator == "[\n" else "\n]\n")
                self._file.close()
                self._file = None
            except OSError as error:
                self._give_up(error)

    def _place(self, rank: int, step: bool, start: int, end: int) -> tuple[int, int]:
        """A track and a start. If no track was free, the start is when one became so."""
        ends = self._tracks.setdefault((rank, step), [])
        index = next((index for index, last in enumerate(ends) if last < start), len(ends))
        if index == TRACKS:
            index = ends.index(min(ends))
            start = min(ends[index] + 1, end)
        track = step * TRACKS + index
        if index == len(ends):
            ends.append(end)
            name = f"{'steps' if step else 'calls'} {index + 1}"
            self._write(rank, track, ph="M", name="thread_name", args={"name": name})
        ends[index] = end
        return track, start

    def _write(self, rank: int, track: int, /, **event: Any) -> None:
        if self._file is None:
            return
        # As in the kernel, no two processes share a thread id, and 0 is nobody's.
        event["pid"] = process = 1 + rank * 2 * TRACKS
        event["tid"] = process + track
        try:
            self._file.write(self._separator + json.dumps(event))
        except OSError as error:
            self._give_up(error)
        self._separator = ",\n"
        if not self._flush_due:
            self._flush_due = True
            self._reactor.call_later(FLUSH_DELAY, self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if self._file is not None:
            try:
                self._file.flush()
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()
        self._say(_trace_error(self._path, error))


def request_telemetry(options: LaunchOptions) -> LaunchOptions:
    """Add the request to the ranks' environment. Drop ``--trace`` if its file can't be written."""
    if options.trace is not None:
        try:
            os.close(os.open(options.trace, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
        except OSError as error:
            print(_trace_error(options.trace, error), file=sys.stderr, flush=True)
            options = options._replace(trace=None)
    kinds = {"counts": options.stats, "span": options.trace, "stalled": options.stall_after}
    wanted = " ".join(kind for kind, option in kinds.items() if option)
    return options._replace(
        environment=options.environment | {WANTED: wanted}, exported=(*options.exported, WANTED)
    )


class Telemetry:
    """The job's counters and its trace."""

    def __init__(
        self, options: LaunchOptions, reactor: Reactor, say: Callable[[str], None]
    ) -> None:
        self._say = say
        self._totals = CounterTotals(options.ranks) if options.stats else None
        self._trace = None
        if options.trace is not None:
            self._trace = TraceWriter(options.trace, options.hosts, reactor, say)

    def take(self, rank: int, message: dict[str, Any]) -> None:
        """Take a message of the control channel."""
        match message:
            case {"kind": "span", "span": span} if self._trace is not None:
                self._trace.add(rank, TraceEvent(*span))
            case {"kind": "clock", "offset": offset} if self._trace is not None:
                self._trace.on_join(rank, offset)
            case {"kind": "counts", "counts": counts} if self._totals is not None:
                self._totals.add(rank, counts)

    def on_failure(self, failure: FailedRank) -> None:
        """Mark the place in the trace."""
        if self._trace is not None:
            self._trace.mark(failure.rank, failure.what, failure.report.summary)

    def finish(self) -> None:
        """The last rank has ended."""
        if self._trace is not None:
            self._trace.close()
        if self._totals is not None:
            self._say(self._totals.table())
