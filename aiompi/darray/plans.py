"""`Plan`: an index that has been inspected once, to gather and scatter by many times.

A plan has a graph communicator of its own, whose edges join the ranks that share elements. A run is
two collectives there, which overlap: one compares the ranks' calls, and one moves the values.
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import aiompi as MPI
from aiompi.darray.axes import Array
from aiompi.darray.calls import Call, Opening, Pending, Tag
from aiompi.darray.combining import COPY, Op, checked_values, combiner_for
from aiompi.darray.errors import BadTypeError, BadValueError, blamed
from aiompi.darray.operands import Operands, check_ranks, destination, values_for
from aiompi.darray.parts import Part
from aiompi.darray.runs import Exchange, Run
from aiompi.darray.schedules import Schedule
from aiompi.darray.slicing import compute
from aiompi.darray.turns import Turn


class Refusal:
    """Objects that can't be sent. A collective raises their error, and tells the other ranks."""

    def __init__(self, error: MPI.MPIError) -> None:
        self.error = error

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        raise self.error


def extremes(one: list[Any], other: list[Any]) -> list[Any]:
    return [min(one[0], other[0]), max(one[1], other[1])]


def free_soon(loop: asyncio.AbstractEventLoop, comm: MPI.Distgraphcomm) -> None:
    if not loop.is_closed():
        loop.call_soon_threadsafe(comm.free)  # the collector may run anywhere


class Plan:
    """What `DistArray.plan` returns. It serves any array of its ``distribution``, of any dtype.

    Every rank makes each call. Those of one plan and tag match in the order of the calls; those of
    different plans are independent. A bad argument on any rank, or a different call, raises on all
    and changes no element. With ``agree=False`` that holds among ranks that share elements, and the
    others may finish. If a call is cancelled, each other rank gets the right result or an
    `MPIError`.
    """

    def __init__(
        self,
        operands: Operands,
        schedule: Schedule,
        graph: MPI.Distgraphcomm,
        neighbours: list[int],
        agree: bool,
    ) -> None:
        self.distribution = operands.array.distribution
        self.shape = schedule.shape
        """The shape of what this rank gathers or scatters."""
        self._comm, self._selected = operands.array.comm, operands.selected
        self._schedule, self._graph, self._neighbours = schedule, graph, neighbours
        self._agree = agree
        self._spares: list[tuple[Array, Array]] = []
        weakref.finalize(self, free_soon, asyncio.get_running_loop(), graph).atexit = False

    def __repr__(self) -> str:
        return f"<Plan for {self.shape} of {self.distribution._text}>"

    def free(self) -> None:
        """Release the communicator and buffers now, as dropping the plan would. It is local."""
        self._graph.free()
        self._spares.clear()

    def gather(self, array: Part, *, out: Any = None, tag: Tag = 0) -> Pending[Any]:
        """As `DistArray.gather`, with this plan's index and mask."""
        return self._gather("gather", array, out, tag)

    def igather(self, array: Part, *, out: Any = None, tag: Tag = 0) -> Pending[MPI.Request]:
        """Start a `gather`, whose result is the request's. ``array`` may change once it returns."""
        return self._gather("igather", array, out, tag)

    def scatter(self, array: Part, values: Any, op: Op = COPY, *, tag: Tag = 0) -> Pending[None]:
        """As `DistArray.scatter`, with this plan's index and mask."""
        return self._scatter("scatter", array, values, op, tag)

    def iscatter(
        self, array: Part, values: Any, op: Op = COPY, *, tag: Tag = 0
    ) -> Pending[MPI.Request]:
        """Start a `scatter`. ``values`` may change once this returns, and ``array`` once the
        request is complete.
        """
        return self._scatter("iscatter", array, values, op, tag)

    def _gather(self, name: str, array: Part, out: Any, tag: Tag) -> Pending[Any]:
        try:
            self._check(array)
            masked = self._schedule.places is not None
            local, result = destination(out, array, self.shape, self._selected, masked)
        except Exception as error:
            return self._refuse(name, error, tag)

        async def start(run: Callable[[], Awaitable[Run]]) -> MPI.Request:
            return await (await run()).gather(local, result)

        return self._call(name, f"gather on {array.dtype}", array, False, tag, start)

    def _scatter(self, name: str, array: Part, values: Any, op: Op, tag: Tag) -> Pending[Any]:
        try:
            self._check(array)
            combiner = combiner_for(op, array.dtype)
            values = values_for(values, self._selected, self._comm)
            values = checked_values(values, self.shape, array.dtype, combiner)
        except Exception as error:
            return self._refuse(name, error, tag)

        async def start(run: Callable[[], Awaitable[Run]]) -> MPI.Request:
            await turn.begin()
            return await (await run()).scatter(values, combiner, turn, name == "scatter")

        words = f"scatter on {array.dtype} with {combiner.name}"
        call = self._call(name, words, array, True, tag, start)
        turn = Turn(array._turns, tag)
        call.cleanups.append(turn.end_unless_running)
        return call

    def _check(self, array: Any) -> None:
        if not isinstance(array, Part):
            raise BadTypeError(f"the array is a {type(array).__name__}; give a DistArray")
        if array.distribution != self.distribution:
            raise BadValueError(
                f"the plan is for {self.distribution._text}, "
                f"but the array is {array.distribution._text}"
            )
        check_ranks(array, self._comm, "the array")

    def _check_not_freed(self, name: str) -> None:
        if not self._graph:
            raise blamed(BadValueError("the plan was freed"), name, self._schedule.rank)

    def _call(
        self,
        name: str,
        words: str,
        array: Part,
        writes: bool,
        tag: Tag,
        start: Callable[[Callable[[], Awaitable[Run]]], Awaitable[MPI.Request]],
    ) -> Call[Any]:
        self._check_not_freed(name)
        graph, schedule = self._graph, self._schedule
        own = [words, schedule.rank]
        if self._agree:
            comparing = graph.iallreduce([own, own.copy()], extremes, tag=tag)
        else:
            comparing = graph.ineighbor_allgather(own, tag=tag)
        stamped = writes and self.distribution.replicas > 1
        exchange = Exchange(graph, self._neighbours, array.dtype, stamped, tag)

        async def begin() -> Run:
            run = Run(name, self._comm, schedule, exchange, array.local, self._spares)
            run.compare(own, await comparing)
            return run

        async def body() -> Any:
            request = await start(begin)
            return request if name.startswith("i") else await request

        return Call(name, body, comparing.close, exchange.close)

    def _refuse(self, name: str, error: Exception, tag: Tag) -> Pending[Any]:
        """Take the places of a run's collectives, and fail them with ``error``."""
        self._check_not_freed(name)
        refusal: Any = Refusal(blamed(error, name, self._schedule.rank))
        first, second = (self._graph.alltoall(refusal, tag=tag) for _ in range(2))

        async def body() -> None:
            try:
                await first
            finally:
                await second

        return Call(name, body, first.close, second.close)


def make_plan(array: Part, index: Any, mask: Any, agree: bool, tag: Tag) -> Pending[Plan]:
    """`DistArray.plan`."""
    comm = array.comm
    operands = Operands(array, index, mask, None, tag)
    opening = Opening(comm, "plan", tag)
    neighbours: list[int] = []
    joining = comm.Create_dist_graph_adjacent(neighbours, neighbours, tag=tag)
    schedules: list[Schedule] = []

    async def prepare() -> tuple[str, list[Any]]:
        selection, _ = await operands.select()
        schedules.append(await compute(selection.rows, Schedule, selection, comm.rank, True, True))
        return f"{operands.words()} and agree={bool(agree)}", schedules[0].letters(False)

    async def body() -> Plan:
        letters = await opening.run(prepare)
        schedule = schedules.pop()
        schedule.accept(letters, operands.writers())
        readers = {*schedule.pool_reads, *schedule.counter_reads}
        writers = {*schedule.pool_writes, *schedule.counter_writes, *array._turns.replicas}
        neighbours.extend(sorted(readers | writers))
        return Plan(operands, schedule, await joining, neighbours, bool(agree))

    return Call("plan", body, operands.close, opening.close, joining.close)
