"""`ExposedMemory`: the memory that a rank lets others access, and how its neighbours find it.

Memory of the program's own cannot be mapped. So its owner lists its address ranges in the control
words, and ranks on the same host use cross-process copies. Such a copy must never reach memory that
the owner has released. An origin sets its COPYING flag and then reads the list. The owner removes a
range from the list and then reads the flags. All four steps are sequentially consistent, so either
the origin finds no range, or the owner sees the flag and keeps the memory until that is cleared.
"""

from bisect import bisect_right
from functools import partial

from aiompi.core.context import Context
from aiompi.datatypes.buffers import Buffer, over
from aiompi.datatypes.dataloop import Dataloop
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import Control, address_of
from aiompi.rma.protocol import COPYING, REGION_COUNT, REGIONS, array_start

RELEASE_INTERVAL = 1e-3
RETAINED: set[Span] = set()
"""Withdrawn memory that a copy may still use. It has to outlive even the window's rank."""


def out_of_range_text(low: int, high: int, rank: int, size: int) -> str:
    """The error message for an access outside a window."""
    return f"bytes {low} to {high} are outside the window of rank {rank}, which has {size} bytes"


def is_listed(control: Control, low: int, high: int) -> bool:
    """Whether one range of the owner's list holds these addresses. Set the COPYING flag first."""
    for index in range(REGION_COUNT):
        word = REGIONS + 2 * index
        # The end is loaded first: the owner writes it last.
        if high <= control.load(word + 1) and control.load(word) <= low:
            return True
    return False


class ExposedMemory:
    """``memory``, or if that is None what is attached. With ``listed``, neighbours can copy it."""

    def __init__(
        self, context: Context, control: Control, memory: Span | None, listed: bool
    ) -> None:
        self.context = context
        self.control = control
        self.dynamic = memory is None
        self.starts: list[int] = [] if memory is None else [0]
        self.spans: list[Span] = [] if memory is None else [memory]
        self.entries: dict[Span, int] = {}
        """The first word of each span's entry in the list."""
        self.unused_entries = REGION_COUNT if listed else 0
        self.free_entries: list[int] = []
        if memory is not None:
            self._add_entry(memory)

    def __del__(self) -> None:
        for span in self.entries:  # its rank has left the job without freeing the window
            if self._remove_entry(span):
                RETAINED.add(span)

    def _add_entry(self, span: Span) -> None:
        """List a span if there is room. Otherwise it is reached by requests."""
        if self.free_entries:
            word = self.free_entries.pop()
        elif self.unused_entries:
            word = REGIONS + 2 * (REGION_COUNT - self.unused_entries)
            self.unused_entries -= 1
        else:
            return
        self.entries[span] = word
        self.control.publish(word, address_of(span))
        self.control.publish(word + 1, address_of(span) + span.nbytes)

    def _remove_entry(self, span: Span) -> list[int]:
        """Take a span off the list, and return the ranks that may still be copying it."""
        self.control.store(self.entries[span] + 1, 0)
        return self._copying(None)

    def _copying(self, among: list[int] | None) -> list[int]:
        first, ranks = array_start(COPYING, self.context.size), []
        for rank in range(self.context.size):
            counts = self.control.load(first + rank) and (among is None or rank in among)
            if counts and not self.context.rank_map.peer(rank).died:
                ranks.append(rank)
        return ranks

    def _withdraw(self, span: Span) -> None:
        if span in self.entries:
            ranks = self._remove_entry(span)
            self._release(span, self.entries.pop(span), ranks)

    def _release(self, span: Span, word: int, ranks: list[int]) -> None:
        ranks = self._copying(ranks) if ranks else ranks
        if ranks:
            RETAINED.add(span)
            retry = partial(self._release, span, word, ranks)
            self.context.engine.call_later(RELEASE_INTERVAL, retry)
        else:
            RETAINED.discard(span)
            self.free_entries.append(word)

    def close(self) -> None:
        """End all cross-process copies."""
        if self.entries:
            for span in list(self.entries):
                self._withdraw(span)

    def attach(self, span: Span, call: str) -> None:
        """Add memory, whose displacement is its address."""
        start = address_of(span)
        index = bisect_right(self.starts, start)
        for other in range(max(0, index - 1), min(index + 1, len(self.starts))):
            if span.overlaps(self.spans[other]):
                raise ArgumentValueError(
                    f"{call}: the {span.nbytes} bytes at {start} overlap the "
                    f"{self.spans[other].nbytes} at {self.starts[other]}, which are attached",
                    ErrorClass.RMA_ATTACH,
                )
        self.starts.insert(index, start)
        self.spans.insert(index, span)
        self._add_entry(span)

    def detach(self, span: Span, call: str) -> None:
        """Undo `attach`."""
        start = address_of(span)
        index = bisect_right(self.starts, start) - 1
        if index < 0 or self.starts[index] != start:
            raise ArgumentValueError(
                f"{call}: no attached memory begins at {start}", ErrorClass.RMA_ATTACH
            )
        del self.starts[index]
        self._withdraw(self.spans.pop(index))

    def find(self, low: int, high: int) -> int:
        """The index of the span that holds these bytes, or -1."""
        index = bisect_right(self.starts, low) - 1 if self.dynamic else 0
        if index < 0:
            return -1
        start: int = self.starts[index]
        span: Span = self.spans[index]
        return index if start <= low and high - start <= span.nbytes else -1

    def buffer_at(self, offset: int, nbytes: int, dataloop: Dataloop | None) -> Buffer:
        """Return the bytes of ``dataloop``, or else ``nbytes``, at ``offset``; or raise."""
        low = offset if dataloop is None else offset + dataloop.low
        high = offset + (nbytes if dataloop is None else dataloop.high)
        index = self.find(low, high)
        if index < 0:
            raise self._range_error(low, high)
        offset -= self.starts[index]
        if dataloop is not None:
            return over(self.spans[index], offset, dataloop, 0)
        buffer = Buffer.__new__(Buffer)
        buffer.clear()
        buffer.cover(self.spans[index], offset, nbytes, 0)
        buffer.borrowed = True
        return buffer

    def _range_error(self, low: int, high: int) -> MPIError:
        rank = self.context.rank
        if self.dynamic:
            why = f"rank {rank} has no attached memory that holds addresses {low} to {high}"
        else:
            why = out_of_range_text(low, high, rank, self.spans[0].nbytes)
        return MPIError(why, ErrorClass.RMA_RANGE)
