"""Runs one gather or scatter from an `IndexSchedule`: pack, exchange the values, and unpack.

The exchange uses only the executor's own buffers, so a cancelled call need not wait for it.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np

import aiompi as MPI
from aiompi.darray.calls import Tag, mismatch_error
from aiompi.darray.distribution import Array
from aiompi.darray.ops import ScatterOp, converted
from aiompi.darray.scatter_order import PendingScatter
from aiompi.darray.schedule import IndexSchedule, Segments
from aiompi.darray.steps import Steps, copy, uninterrupted

EMPTY = slice(0, 0)


class ValueExchange:
    """An all-to-all that is numbered now and gets its data later.

    It runs among ``neighbours``, or among all ranks if that is None. If ``stamped`` is set, it
    carries a scatter's timestamp with the values.
    """

    def __init__(
        self,
        comm: Any,
        neighbours: Sequence[int] | None,
        dtype: np.dtype[Any],
        stamped: bool,
        tag: Tag,
    ) -> None:
        self.peers = range(comm.size) if neighbours is None else neighbours
        self.as_objects = stamped or dtype.hasobject or not dtype.itemsize
        self.timestamp: list[int] | None = None
        self.timestamps: dict[int, Any] = {}
        self.sending: list[Any] = []
        self.receiving: list[Any] = []
        if self.as_objects:
            method = comm.ialltoall if neighbours is None else comm.ineighbor_alltoall
            self.call = method(self.sending, tag=tag)
        else:
            method = comm.Ialltoallv if neighbours is None else comm.Ineighbor_alltoallv
            self.call = method(self.sending, self.receiving, tag=tag)
        self.close = self.call.close

    async def start(
        self, source: Array, sends: Segments, target: Array, receives: Segments
    ) -> MPI.Request:
        """Start to send segments of ``source``, and to receive those of ``target``."""
        self.target, self.receives = target, receives
        if self.as_objects:
            self.sending += [[source[sends.get(p, EMPTY)], self.timestamp] for p in self.peers]
        else:
            self.sending += self._spec(source, sends)
            self.receiving += self._spec(target, receives)
        request: MPI.Request = await self.call
        self.request = request
        return request

    def _spec(self, buffer: Array, segments: Segments) -> list[Any]:
        ordered = [segments.get(peer, EMPTY) for peer in self.peers]
        counts = [(each.stop - each.start) * buffer.itemsize for each in ordered]
        starts = [each.start * buffer.itemsize for each in ordered]
        return [buffer.view(np.uint8), counts, starts, MPI.BYTE]

    def finish(self) -> Steps[None]:
        """Wait until the target is filled."""
        yield self.request
        received = self.request.result()
        if self.as_objects:
            for peer, (values, timestamp) in zip(self.peers, received, strict=True):
                self.timestamps[peer] = timestamp
                yield from copy(values, self.target[self.receives.get(peer, EMPTY)])


class ScheduleExecutor:
    """One gather or scatter. ``spare_buffers`` passes its buffers on to the next one."""

    def __init__(
        self,
        name: str,
        comm: MPI.Intracomm,
        schedule: IndexSchedule,
        exchange: ValueExchange,
        local: Array,
        spare_buffers: list[tuple[Array, Array]],
    ) -> None:
        self.name, self.comm, self.schedule, self.exchange = name, comm, schedule, exchange
        self.local, self.spare_buffers = local, spare_buffers
        self.requests: list[MPI.Request] = []
        self.comparison: tuple[list[Any], MPI.Request] | None = None
        if spare_buffers and spare_buffers[0][0].dtype == local.dtype:
            self.buffer, self.exports = spare_buffers.pop()
        else:
            stage_size = 0 if schedule.stage is None else schedule.stage.size
            self.buffer = np.empty(schedule.import_size + stage_size, local.dtype)
            self.exports = np.empty(schedule.export_size, local.dtype)
        self.imports = self.buffer[: schedule.import_size]

    def compare(self, own: list[Any], others: MPI.Request) -> None:
        """Fail unless the calls from ``others`` equal ours. Each is a signature and a rank."""
        self.comparison = own, others
        self.requests.append(others)

    async def gather(self, out: Array, result: Any) -> MPI.Request:
        """Read the array, and return a request that fills ``out`` and gives ``result``."""
        schedule, local = self.schedule, self.local
        try:
            await self._request(schedule.fill_exports(local, self.exports))
            ends = self.exports, schedule.export_reads, self.imports, schedule.import_reads
            self.requests.append(await self.exchange.start(*ends))
            await self._request(self._read_own(out))
        except BaseException:
            self._cancel_requests()
            raise
        return self._request(self._finish_gather(out, result))

    def _read_own(self, out: Array) -> Steps[None]:
        if not self.schedule.is_local:
            yield from self.schedule.fill_own_imports(self.local, self.imports)
        elif np.may_share_memory(out, self.local):
            before = np.empty_like(self.local)
            yield from copy(self.local, before)
            yield from self.schedule.pick(before, out)
        else:
            yield from self.schedule.pick(self.local, out)

    def _finish_gather(self, out: Array, result: Any) -> Steps[Any]:
        yield from self._wait_for_values()
        if not self.schedule.is_local:
            yield from self.schedule.deliver(self.buffer, out)
        self._keep_buffers()
        return result

    async def scatter(
        self, values: Array, scatter_op: ScatterOp, pending: PendingScatter, may_wait: bool
    ) -> MPI.Request:
        """Read ``values``, and return a request that changes the array."""
        schedule = self.schedule
        try:
            await self._request(self._pack(values, scatter_op))
            if pending.queue.replicas:
                # Otherwise other scatters could wait for a rank that has not begun this one.
                if may_wait:
                    await self._request(self._check_calls())
                self.exchange.timestamp = pending.propose()
            ends = self.imports, schedule.import_writes, self.exports, schedule.export_writes
            self.requests.append(await self.exchange.start(*ends))
        except BaseException:
            self._cancel_requests()
            raise
        request = self._request(self._finish_scatter(scatter_op, pending))
        pending.set_requests(self.exchange.request, request)
        return request

    def _pack(self, values: Array, scatter_op: ScatterOp) -> Steps[None]:
        if self.schedule.import_size and self.schedule.writes:
            values = yield from converted(values, self.local.dtype, scatter_op)
            yield from self.schedule.pack(values, scatter_op, self.imports)

    def _finish_scatter(self, scatter_op: ScatterOp, pending: PendingScatter) -> Steps[None]:
        try:
            yield from self._wait_for_values()
            yield from pending.wait(self.exchange.timestamps)
            steps = self.schedule.apply(self.local, scatter_op, self.imports, self.exports)
            yield from uninterrupted(steps)
            self._keep_buffers()
        finally:
            pending.end()

    def _check_calls(self) -> Steps[None]:
        if self.comparison is not None:
            own, others = self.comparison
            yield others
            calls = [own, *others.result()]
            (signature, rank), (other_signature, other_rank) = min(calls), max(calls)
            if signature != other_signature:
                raise mismatch_error(rank, signature, other_rank, other_signature)

    def _wait_for_values(self) -> Steps[None]:
        try:
            yield from self._check_calls()
            yield from self.exchange.finish()
        except (Exception, asyncio.CancelledError):
            self._cancel_requests()
            raise

    def _request(self, steps: Steps[Any]) -> MPI.Request:
        return MPI.request_from(steps, self.comm, self.name)

    def _cancel_requests(self) -> None:
        for request in self.requests:
            if not request.done():
                request.cancel()
            elif not request.cancelled():
                request.exception()  # the run has raised an error already

    def _keep_buffers(self) -> None:
        if not self.local.dtype.hasobject:
            self.spare_buffers[:] = [(self.buffer, self.exports)]
