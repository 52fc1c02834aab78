"""One gather or scatter by a `Schedule`: a collective that moves values, between local steps.

The collective sees only the run's own buffers, so a cancelled run need not wait for it.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np

import aiompi as MPI
from aiompi.darray.axes import Array
from aiompi.darray.calls import Tag, disagreement
from aiompi.darray.combining import Combiner, converted
from aiompi.darray.schedules import Schedule, Segments
from aiompi.darray.slicing import Steps, copy, to_the_end
from aiompi.darray.turns import Turn

NOTHING = slice(0, 0)


class Exchange:
    """An all-to-all that is numbered now and given its data later: on ``neighbours``, or all.

    One that is ``stamped`` carries a scatter's timestamp with the values.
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
            self.sending += [[source[sends.get(p, NOTHING)], self.timestamp] for p in self.peers]
        else:
            self.sending += self._spec(source, sends)
            self.receiving += self._spec(target, receives)
        request: MPI.Request = await self.call
        self.request = request
        return request

    def _spec(self, buffer: Array, segments: Segments) -> list[Any]:
        ordered = [segments.get(peer, NOTHING) for peer in self.peers]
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
                yield from copy(values, self.target[self.receives.get(peer, NOTHING)])


class Run:
    """Moves values for ``schedule``. ``spares`` keeps a finished run's buffers for the next."""

    def __init__(
        self,
        name: str,
        comm: MPI.Intracomm,
        schedule: Schedule,
        exchange: Exchange,
        local: Array,
        spares: list[tuple[Array, Array]],
    ) -> None:
        self.name, self.comm, self.schedule, self.exchange = name, comm, schedule, exchange
        self.local, self.spares = local, spares
        self.requests: list[MPI.Request] = []
        self.comparison: tuple[list[Any], MPI.Request] | None = None
        if spares and spares[0][0].dtype == local.dtype:
            self.room, self.counter = spares.pop()
        else:
            stage_size = 0 if schedule.stage is None else schedule.stage.size
            self.room = np.empty(schedule.pool_size + stage_size, local.dtype)
            self.counter = np.empty(schedule.counter_size, local.dtype)
        self.pool = self.room[: schedule.pool_size]

    def compare(self, own: list[Any], others: MPI.Request) -> None:
        """Fail unless the calls that ``others`` gives are like ours. Each is words and a rank."""
        self.comparison = own, others
        self.requests.append(others)

    async def gather(self, out: Array, result: Any) -> MPI.Request:
        """Read the array, and return a request that fills ``out`` and gives ``result``."""
        schedule, local = self.schedule, self.local
        try:
            await self._request(schedule.serve(local, self.counter))
            ends = self.counter, schedule.counter_reads, self.pool, schedule.pool_reads
            self.requests.append(await self.exchange.start(*ends))
            await self._request(self._read_own(out))
        except BaseException:
            self._give_up()
            raise
        return self._request(self._finish_gather(out, result))

    def _read_own(self, out: Array) -> Steps[None]:
        if not self.schedule.is_local:
            yield from self.schedule.serve_self(self.local, self.pool)
        elif np.may_share_memory(out, self.local):
            before = np.empty_like(self.local)
            yield from copy(self.local, before)
            yield from self.schedule.pick(before, out)
        else:
            yield from self.schedule.pick(self.local, out)

    def _finish_gather(self, out: Array, result: Any) -> Steps[Any]:
        yield from self._arrive()
        if not self.schedule.is_local:
            yield from self.schedule.deliver(self.room, out)
        self._spare()
        return result

    async def scatter(
        self, values: Array, combiner: Combiner, turn: Turn, may_wait: bool
    ) -> MPI.Request:
        """Read ``values``, and return a request that changes the array."""
        schedule = self.schedule
        try:
            await self._request(self._pack(values, combiner))
            if turn.turns.replicas:
                if may_wait:  # or other scatters could wait for a rank that has yet to begin this
                    await self._request(self._check_calls())
                self.exchange.timestamp = turn.propose()
            ends = self.pool, schedule.pool_writes, self.counter, schedule.counter_writes
            self.requests.append(await self.exchange.start(*ends))
        except BaseException:
            self._give_up()
            raise
        request = self._request(self._finish_scatter(combiner, turn))
        turn.run(self.exchange.request, request)
        return request

    def _pack(self, values: Array, combiner: Combiner) -> Steps[None]:
        if self.schedule.pool_size and self.schedule.writes:
            values = yield from converted(values, self.local.dtype, combiner)
            yield from self.schedule.pack(values, combiner, self.pool)

    def _finish_scatter(self, combiner: Combiner, turn: Turn) -> Steps[None]:
        try:
            yield from self._arrive()
            yield from turn.wait(self.exchange.timestamps)
            steps = self.schedule.apply(self.local, combiner, self.pool, self.counter)
            yield from to_the_end(steps)
            self._spare()
        finally:
            turn.end()

    def _check_calls(self) -> Steps[None]:
        if self.comparison is not None:
            own, others = self.comparison
            yield others
            calls = [own, *others.result()]
            (words, rank), (other_words, other_rank) = min(calls), max(calls)
            if words != other_words:
                raise disagreement(rank, words, other_rank, other_words)

    def _arrive(self) -> Steps[None]:
        try:
            yield from self._check_calls()
            yield from self.exchange.finish()
        except (Exception, asyncio.CancelledError):
            self._give_up()
            raise

    def _request(self, steps: Steps[Any]) -> MPI.Request:
        return MPI.request_from(steps, self.comm, self.name)

    def _give_up(self) -> None:
        for request in self.requests:
            if not request.done():
                request.cancel()
            elif not request.cancelled():
                request.exception()  # the run has raised an error already

    def _spare(self) -> None:
        if not self.local.dtype.hasobject:
            self.spares[:] = [(self.room, self.counter)]
