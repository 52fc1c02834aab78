"""Collective reads and writes: two-phase aggregation, where the ranks' accesses are interleaved.

The range that the ranks access is divided into one file domain for each aggregator. In a round,
each aggregator handles one window of its domain: it gets a block table from every rank, exchanges
the data with them, and accesses the window with one call. Where the tables leave gaps, it writes
only the runs between them. Rounds in which no rank has data are skipped.
"""

from collections import Counter, defaultdict, deque
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from aiompi.core.requests import Request
from aiompi.datatypes.predefined import BYTE
from aiompi.errors import ErrorClass, MPIError
from aiompi.io.blocks import (
    NO_ROWS,
    ROW_BYTES,
    Bytes,
    Table,
    adjacent_pieces,
    bounds_of,
    copy,
    union_of,
)
from aiompi.io.disk import RUN_COST, staging_buffer, yield_core
from aiompi.io.independent import Access
from aiompi.io.operation import FileOperation, ThreadCall, next_poll, wait_for
from aiompi.io.state import FileState

BUFFER_SIZE = 8 << 20
"""The default of the hint ``cb_buffer_size``: the bytes in a window."""
AGGREGATORS_PER_HOST = 4
SMALLEST_DOMAIN = 256 << 10
ROWS_PER_ROUND = 1 << 15
"""Making this many table rows takes about a millisecond of the event loop's time."""
RUNS_PER_WINDOW, RUNS_PER_RANK = 16, 4
"""With no more runs than either of these, aggregation would save few system calls."""
LONG_RUN = 8 * RUN_COST
"""Runs of this mean length go to a shared page cache sooner than through an aggregator."""
SIEVING_RATIO = 4
"""From the page cache, reading this many times one's own data is quicker than an exchange."""
SLICE = 256 << 10
"""The bytes that are packed or converted between two polls."""
NO_ROUND = 1 << 62


class Summary(NamedTuple):
    """What a rank tells the others about its access. 0 ``aggregators`` forbids two phases."""

    low: int = 0
    high: int = 0
    nbytes: int = 0
    runs: int = 0
    rows: int = 0
    buffer_size: int = 0
    aggregators: int = 0


def aggregator_count(state: FileState) -> int:
    """The value of the hint ``cb_nodes``."""
    ranks_per_host = Counter(state.context.rank_map.hosts()).values()
    default = sum(min(count, AGGREGATORS_PER_HOST) for count in ranks_per_host)
    return min(state.number_hint("cb_nodes", default), state.context.size)


def choose_aggregators(state: FileState, count: int) -> list[int]:
    """The first rank of each host, then the second of each, and so on."""
    seen: Counter[int] = Counter()
    places = []
    for rank, host in enumerate(state.context.rank_map.hosts()):
        places.append((seen[host], rank))
        seen[host] += 1
    return sorted(rank for _, rank in sorted(places)[:count])


def summary_of(state: FileState, access: Access) -> Summary:
    """This rank's `Summary`."""
    view, nbytes = access.view, access.data.size
    enabled = state.hints.get("collective_buffering", "").strip().lower() != "false"
    allowed = enabled and view.pattern.disjoint and not state.disk.atomic
    low = high = runs = 0
    if nbytes:
        low, runs = view.offset_of(access.position), view.runs_in(nbytes)
        high = view.offset_of(access.position + nbytes - 1) + 1
        if state.disk.local and not access.writing:
            allowed &= high - low > min(SIEVING_RATIO * nbytes, RUN_COST * (runs - 1))
    return Summary(
        *(low, high, nbytes, runs, view.rows_in(nbytes)),
        # Data that must be packed first take several more buffers.
        -(-state.number_hint("cb_buffer_size", BUFFER_SIZE) // (1 if access.data.is_plain else 2)),
        aggregator_count(state) if allowed else 0,
    )


def aggregation_pays(summaries: list[Summary], writing: bool, shares_cache: bool) -> bool:
    """Whether two phases are possible, and better than an independent access by each rank."""
    ranges = sorted((each.low, each.high) for each in summaries if each.nbytes)
    interleaved = any(second[0] < first[1] for first, second in pairwise(ranges))
    if not (interleaved and all(each.aggregators for each in summaries)):
        return False
    span = max(high for _, high in ranges) - ranges[0][0]
    window = min(each.buffer_size for each in summaries)
    if not writing and span <= min(SMALLEST_DOMAIN, window):
        return False  # each rank reads it all with one call
    runs = sum(each.runs for each in summaries)
    if writing and shares_cache and sum(each.nbytes for each in summaries) >= LONG_RUN * runs:
        return False
    return runs > max(RUNS_PER_RANK * len(ranges), RUNS_PER_WINDOW * span // window)


class Segments(NamedTuple):
    """For each rank, the part of ``memory`` that goes to it or comes from it."""

    memory: Bytes
    counts: list[int]
    starts: list[int]

    def of(self, rank: int) -> Bytes:
        return self.memory[self.starts[rank] : self.starts[rank] + self.counts[rank]]

    def spec(self, skipped: int | None) -> list[object]:
        counts = [0 if rank == skipped else count for rank, count in enumerate(self.counts)]
        return [self.memory, counts, self.starts, BYTE]


class Round(NamedTuple):
    """This rank's data for the aggregators in one round, and what the others announce to it."""

    number: int
    own: Segments
    positions: list[int]
    """Where each segment of ``own`` lies in the rank's whole data."""
    tables: Segments
    announcing: Request
    announced: Table
    """From each rank: whether it has failed, its next round, and its bytes of tables and data."""


class TwoPhase:
    """One rank's part in one aggregated access. Its ``error`` ends the rounds on all ranks."""

    def __init__(
        self, state: FileState, operation: FileOperation, access: Access, summaries: list[Summary]
    ) -> None:
        self.state, self.operation, self.disk = state, operation, state.disk
        self.rank, self.size = state.context.rank, state.context.size
        self.writing, self.view, self.position, self.data = access
        self.stop = self.position + self.data.size
        self.error: Exception | None = None
        self.buffers: dict[str, deque[Bytes]] = defaultdict(deque)
        self.pending: deque[Request] = deque(maxlen=3)
        """The latest requests. No earlier one is still pending."""
        self._divide([each for each in summaries if each.nbytes])

    def _divide(self, summaries: list[Summary]) -> None:
        """Choose the aggregators, their domains and the window size. All ranks get the same."""
        low, high = min(each.low for each in summaries), max(each.high for each in summaries)
        span, window = high - low, min(each.buffer_size for each in summaries)
        count = min(each.aggregators for each in summaries)
        count = min(count, -(-span // min(SMALLEST_DOMAIN, window)))
        # What a round holds must stay near one window, for a rank that sends to many aggregators,
        # for an aggregator of ranks that access the same bytes, and for tables with many rows.
        nbytes, rows = [each.nbytes for each in summaries], [each.rows for each in summaries]
        excess = max(
            max(nbytes) * count / span / 2,
            sum(nbytes) / span,
            max(max(rows) * count, sum(rows) / 4) * window / span / ROWS_PER_ROUND,
        )
        while window > 4096 and (excess > 1 or window >= 2 * span / count):
            window, excess = window // 2, excess / 2
        low -= low % window
        self.window, self.rounds = window, -(-(high - low) // (count * window))
        self.domains = {
            rank: low + index * self.rounds * window
            for index, rank in enumerate(choose_aggregators(self.state, count))
        }

    def _segments(self, purpose: str, counts: list[int], in_use: int) -> Segments:
        """Room for a round's data. It is reused once ``in_use`` later rounds have had theirs."""
        *starts, total = accumulate(counts, initial=0)
        buffers = self.buffers[purpose]
        memory = buffers.popleft() if len(buffers) > in_use else None
        buffers.append(
            memory if memory is not None and len(memory) >= total else staging_buffer(total)
        )
        return Segments(buffers[-1], counts, starts)

    def _share(self, number: int) -> tuple[list[int], list[int], list[Table], int]:
        """The start, length and table of this rank's data for each rank, and its next round."""
        starts, counts, tables = [0] * self.size, [0] * self.size, [NO_ROWS] * self.size
        view, following = self.view, NO_ROUND
        for rank, domain in self.domains.items():
            base = domain + number * self.window
            start = max(view.position_of(base), self.position)
            stop = min(max(view.position_of(base + self.window), self.position), self.stop)
            if start < stop:
                starts[rank], counts[rank] = start - self.position, stop - start
                tables[rank] = view.table(start, stop, base)
            if stop < self.stop:
                later = (view.offset_of(stop) - domain) // self.window
                following = min(following, later if later < self.rounds else NO_ROUND)
        return starts, counts, tables, following

    async def _start_alltoall(
        self, sent: Segments, received: Segments, skipped: int | None
    ) -> Request:
        self.pending.append(
            await self.state.comm.Ialltoallv(sent.spec(skipped), received.spec(skipped))
        )
        return self.pending[-1]

    async def _collect(self, call: ThreadCall | None) -> None:
        try:
            if call is not None:
                await wait_for(call)
        except Exception as error:
            self.error = self.error or error

    async def _convert(self, own: Segments, starts: list[int]) -> None:
        """Pack the round's data from a buffer that is not plain, or unpack them into it."""
        move = self.data.load if self.writing else self.data.store
        try:
            for rank in self.domains:
                for done in range(0, own.counts[rank], SLICE):
                    piece = own.of(rank)[done : done + SLICE]
                    if self.data.calls_user:
                        await self.disk.call(move, starts[rank] + done, piece)
                    else:
                        move(starts[rank] + done, piece)
                        await next_poll()
        except Exception as error:
            self.error = self.error or error

    async def _announce(self, number: int) -> Round | None:
        """Prepare a round, and start to tell each rank how much it will get."""
        if number == NO_ROUND:
            return None
        positions, counts, tables, following = self._share(number)
        if self.data.is_plain:
            own = Segments(self.data.plain(), counts, positions)
        else:
            own = self._segments("own", counts, 2 * self.writing)
            if self.writing and not self.operation.cancelled:
                await self._convert(own, positions)
        lengths = [len(table) * ROW_BYTES for table in tables]
        rows = np.concatenate(tables).reshape(-1).view(np.uint8)
        failed = self.error is not None or self.operation.cancelled
        sent = np.array(
            [(failed, following, *each) for each in zip(lengths, counts, strict=True)], np.int64
        )
        announced = np.empty_like(sent)
        self.pending.append(await self.state.comm.Ialltoall(sent, announced))
        sent_tables = Segments(rows, lengths, list(accumulate(lengths[:-1], initial=0)))
        return Round(number, own, positions, sent_tables, self.pending[-1], announced)

    async def run(self) -> int:
        """Take part in all rounds, and return how many bytes of this rank's data there were."""
        if not self.writing:
            try:
                end = self.view.position_of(await self.disk.size())
                self.stop = max(self.position, min(self.stop, end))
            except OSError as error:
                self.error = error
        try:
            await self._run_rounds()
        except MPIError:
            await self._collect(self.disk.last_call)  # it may be using the caller's buffer
            raise
        finally:
            for request in self.pending:  # after a rank's death; only its first error is raised
                if not (request.cancel() or request.cancelled()):
                    request.exception()
        return self.stop - self.position

    async def _run_rounds(self) -> None:
        """Three rounds overlap: one is announced, one's data travel, and one is being written."""
        complete, rank, writing = self.operation.complete, self.rank, self.writing
        current, last_write = await self._announce(0), None
        while current is not None:
            await complete(current.announcing)
            failures, numbers, lengths, counts = current.announced.T.tolist()
            if any(failures):
                break
            if writing:
                counts[rank] = 0  # these are written from where they lie
            tables = self._segments("tables", lengths, writing)
            theirs = self._segments("theirs", counts, writing)
            requests = [await self._start_alltoall(current.tables, tables, None)]
            if writing:
                requests.append(await self._start_alltoall(current.own, theirs, rank))
            following = await self._announce(min(numbers))
            for request in requests:
                await complete(request)
            parts = [
                (
                    tables.of(each).view(np.int64).reshape(-1, 4),
                    (current.own if writing and each == rank else theirs).of(each),
                )
                for each in range(self.size)
                if lengths[each]
            ]
            call = None
            if parts:
                base = self.domains[rank] + current.number * self.window
                call = self.disk.submit(self._write if writing else self._read, base, parts)
            if writing:
                await self._collect(last_write)
                last_write = call
            else:
                await self._collect(call)
                await complete(await self._start_alltoall(theirs, current.own, None))
                if not self.data.is_plain:
                    await self._convert(current.own, current.positions)
            current = following
        await self._collect(last_write)

    @cached_property
    def _window(self) -> Bytes:
        return staging_buffer(self.window)

    def _write(self, base: int, parts: list[tuple[Table, Bytes]]) -> None:
        lock = self.disk.lock_for_aggregator(base, base + self.window)
        yield_core()
        if (groups := adjacent_pieces(parts)) is not None:
            with lock:
                for start, pieces in groups:
                    self.disk.write_pieces(pieces, base + start)
            return
        for table, packed in parts:
            copy(table, self._window, packed, True)
            yield_core()
        starts, lengths = union_of(np.concatenate([table for table, _ in parts]))
        with lock:
            self.disk.transfer_runs(True, self._window, base + starts, starts, lengths)

    def _read(self, base: int, parts: list[tuple[Table, Bytes]]) -> None:
        lock = self.disk.lock_for(False, base, base + self.window)
        if (groups := adjacent_pieces(parts)) is not None:
            with lock:
                whole = all(self.disk.read_pieces(pieces, base + start) for start, pieces in groups)
        else:
            low, high = bounds_of(np.concatenate([table for table, _ in parts]))
            with lock:
                whole = self.disk.read_run(self._window[low:high].data, base + low) == high - low
            for table, packed in parts:
                copy(table, self._window, packed, False)
        if not whole:
            raise MPIError("the file became shorter during the read", ErrorClass.IO)


async def aggregate(
    state: FileState,
    operation: FileOperation,
    call: str,
    access: Access | None,
    error: Exception | None,
) -> int | None:
    """Make a collective access in two phases and return this rank's bytes, if that pays.

    A rank has ``access`` or ``error``.
    """
    if access is not None and operation.cancelled:
        error = MPIError("it was cancelled")
    own = Summary() if access is None else summary_of(state, access)
    columns = await state.exchange(operation, call, error, *own)
    summaries = list(map(Summary, *columns))
    assert access is not None
    if not aggregation_pays(summaries, access.writing, state.disk.shares_cache):
        return None
    # Other ranks write this rank's data, so a cancellation waits for the last exchange.
    operation.busy = True
    rounds = TwoPhase(state, operation, access, summaries)
    count = await rounds.run()
    cancelled = MPIError("it was cancelled") if operation.cancelled else None
    await state.exchange(operation, call, rounds.error or cancelled)
    return count
