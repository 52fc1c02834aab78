"""Writes the ranks' spans to one file as they arrive, in the array form of Chrome's trace format.

A rank is a process there. Slices on one thread must nest, and a rank's operations overlap freely,
so each goes to the first of the rank's lanes that was free when it began. Viewers accept a file
that lacks its closing bracket, which is what a killed launcher leaves.
"""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from aiompi.diagnostics.trace_event import TraceEvent, wall_offset
from aiompi.launch.reactor import Reactor

LANES = 64
"""For a rank's calls, and as many for their steps."""
FLUSH_DELAY = 0.1


def complaint(path: str, error: OSError) -> str:
    """What to say of a trace that can't be written."""
    return f"aiompi: can't write the trace to {path!r}: {error.strerror}; the job runs without it"


class Timeline:
    """Its memory is a few numbers a rank. ``hosts`` is empty if all ranks run beside it."""

    def __init__(
        self, path: str, hosts: Sequence[str], reactor: Reactor, say: Callable[[str], None]
    ) -> None:
        self._path, self._hosts, self._reactor, self._say = path, hosts, reactor, say
        self._origin = time.monotonic_ns()
        self._origins: dict[str, int] = {}
        """The same moment by each host's clock."""
        self._lanes: dict[tuple[int, bool], list[int]] = {}
        """When each lane's last slice ends."""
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
        lane, start = self._place(rank, span.step, began, end)
        facts = span.facts if start == began else span.facts | {"began_us": began / 1000}
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        kind = "step" if span.step else "call"
        self._write(rank, lane, ph="X", name=span.name, cat=kind, **times, args=facts)
        # An arrow attaches to the slice that encloses its end, so each end is a little inside.
        arrow, inset = {"name": "message", "cat": "message"}, min(10, (end - start) // 2)
        if span.sent is not None:
            self._write(rank, lane, ph="s", id=hex(span.sent), ts=(start + inset) / 1000, **arrow)
        if span.received is not None:
            at = (end - inset) / 1000
            self._write(rank, lane, ph="f", bp="e", id=hex(span.received), ts=at, **arrow)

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
        """A lane and a start. If no lane was free, the start is when one became so."""
        ends = self._lanes.setdefault((rank, step), [])
        index = next((index for index, last in enumerate(ends) if last < start), len(ends))
        if index == LANES:
            index = ends.index(min(ends))
            start = min(ends[index] + 1, end)
        lane = step * LANES + index
        if index == len(ends):
            ends.append(end)
            name = f"{'steps' if step else 'calls'} {index + 1}"
            self._write(rank, lane, ph="M", name="thread_name", args={"name": name})
        ends[index] = end
        return lane, start

    def _write(self, rank: int, lane: int, /, **event: Any) -> None:
        if self._file is None:
            return
        # As in the kernel, no two processes share a thread id, and 0 is nobody's.
        event["pid"] = process = 1 + rank * 2 * LANES
        event["tid"] = process + lane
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
        self._say(complaint(self._path, error))
