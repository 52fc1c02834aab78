"""`Plan`: an index that was inspected once, for many gathers and scatters.

A plan has its own graph communicator, whose edges join the ranks that share elements. Each call
runs two collectives on it at the same time: one compares the ranks' calls, and one moves values.
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import aiompi as MPI
from aiompi._util.coroutine import call_coroutine
from aiompi.darray.calls import ArgumentCheck, Pending, Tag
from aiompi.darray.distribution import Array
from aiompi.darray.errors import BadTypeError, BadValueError, with_call_and_rank
from aiompi.darray.executor import ScheduleExecutor, ValueExchange
from aiompi.darray.local_part import LocalPart
from aiompi.darray.operands import Operands, check_ranks, destination, values_for
from aiompi.darray.ops import COPY, Op, checked_values, scatter_op_for
from aiompi.darray.scatter_order import PendingScatter
from aiompi.darray.schedule import IndexSchedule
from aiompi.darray.steps import compute


class FailingIterator:
    """Raises ``error`` when read. A collective that reads it fails, and tells the other ranks."""

    def __init__(self, error: MPI.MPIError) -> None:
        self.error = error

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        raise self.error


def min_and_max(one: list[Any], other: list[Any]) -> list[Any]:
    return [min(one[0], other[0]), max(one[1], other[1])]


def free_soon(loop: asyncio.AbstractEventLoop, comm: MPI.Distgraphcomm) -> None:
    if not loop.is_closed():
        loop.call_soon_threadsafe(comm.free)  # the garbage collector may run in any thread


class Plan:
    """An inspected index, from `DistArray.plan`. It works on any array with its distribution.

    Every rank makes each call. Calls of one plan with the same tag match in the order in which they
    were made; different plans are independent. A bad argument on any rank, or a different call,
    raises on all ranks and changes no element. With ``agree=False`` that holds only among the ranks
    that share elements, and the others may complete. The plan stays usable after an error or a
    cancellation.

    A call sends each distinct element once, and only between ranks that share elements. A scatter
    reaches every replica, and a gather reads from one. Long calls run in slices, so other tasks
    keep running. To overlap a request with computing, compute in `asyncio.to_thread`. A plan keeps
    about five integers for each index, and the buffers of its last call.

    Attributes:
        distribution: The `Distribution` of the arrays that it works on. Their dtype may be any.
    """

    def __init__(
        self,
        operands: Operands,
        schedule: IndexSchedule,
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
        self._spare_buffers: list[tuple[Array, Array]] = []
        weakref.finalize(self, free_soon, asyncio.get_running_loop(), graph).atexit = False

    def __repr__(self) -> str:
        return f"<Plan for {self.shape} of {self.distribution._text}>"

    def free(self) -> None:
        """Release the communicator and buffers now, as dropping the plan would. It is local."""
        self._graph.free()
        self._spare_buffers.clear()

    def gather(self, array: LocalPart, *, out: Any = None, tag: Tag = 0) -> Pending[Any]:
        """Read the elements that this plan's index and mask select, as `DistArray.gather` does.

        Args:
            array: A `DistArray` with this plan's distribution.
            out: A C-contiguous array for the result, with this plan's ``shape`` and the dtype of
                ``array``.
            tag: Calls with the same tag match in the order in which they were made.

        Returns:
            ``out`` if it was given. Otherwise a numpy array, or a `DistArray` if the index was
            distributed.

        Raises:
            MPIError: If any rank gave a bad argument, such as an array with another distribution,
                or if the plan was freed. On the rank at fault it is also a `ValueError` or
                `TypeError`.
            MismatchError: If the ranks differ in their call, dtype or ``op``.

        If cancelled, the contents of ``out`` are undefined. Each other rank gets the right result
        or an `MPIError`.
        """
        return self._gather("gather", array, out, tag)

    def igather(self, array: LocalPart, *, out: Any = None, tag: Tag = 0) -> Pending[MPI.Request]:
        """Start a `gather`, with the same arguments. ``array`` may change once this returns.

        Returns:
            A request for the result. An error of `gather` comes from this call or from the request.

        If cancelled, or if the request is, the effect is that of cancelling `gather`.
        """
        return self._gather("igather", array, out, tag)

    def scatter(
        self, array: LocalPart, values: Any, op: Op = COPY, *, tag: Tag = 0
    ) -> Pending[None]:
        """Combine ``values`` into the elements that this plan selects, as `DistArray.scatter` does.

        Args:
            array: A `DistArray` with this plan's distribution.
            values: As for `DistArray.scatter`, but distributed values must already be distributed
                like the index.
            op: As for `DistArray.scatter`.
            tag: Calls with the same tag match in the order in which they were made.

        Raises:
            MPIError: If any rank gave a bad argument, such as an array with another distribution,
                or if the plan was freed. On the rank at fault it is also a `ValueError` or
                `TypeError`.
            MismatchError: If the ranks differ in their call, dtype or ``op``.

        If cancelled, this rank changes all of its part or none of it. Each other rank completes or
        gets an `MPIError`. Ranks may see different outcomes, replicas too, so call `Agree` before
        you retry.
        """
        return self._scatter("scatter", array, values, op, tag)

    def iscatter(
        self, array: LocalPart, values: Any, op: Op = COPY, *, tag: Tag = 0
    ) -> Pending[MPI.Request]:
        """Start a `scatter`, with the same arguments. ``values`` may change once this returns.

        Returns:
            A request, which raises the error of `scatter`. Do not use ``array`` until it is
            complete.

        If cancelled, or if the request is, the effect is that of cancelling `scatter`.
        """
        return self._scatter("iscatter", array, values, op, tag)

    def _gather(self, name: str, array: LocalPart, out: Any, tag: Tag) -> Pending[Any]:
        try:
            self._check(array)
            masked = self._schedule.places is not None
            local, result = destination(out, array, self.shape, self._selected, masked)
        except Exception as error:
            return self._fail_on_all_ranks(name, error, tag)

        def start(executor: ScheduleExecutor, _: None) -> Awaitable[MPI.Request]:
            return executor.gather(local, result)

        return self._call(name, f"gather on {array.dtype}", array, False, tag, start)

    def _scatter(self, name: str, array: LocalPart, values: Any, op: Op, tag: Tag) -> Pending[Any]:
        try:
            self._check(array)
            scatter_op = scatter_op_for(op, array.dtype)
            values = values_for(values, self._selected, self._comm)
            values = checked_values(values, self.shape, array.dtype, scatter_op)
        except Exception as error:
            return self._fail_on_all_ranks(name, error, tag)

        def start(executor: ScheduleExecutor, pending: PendingScatter) -> Awaitable[MPI.Request]:
            return executor.scatter(values, scatter_op, pending, name == "scatter")

        signature = f"scatter on {array.dtype} with {scatter_op.name}"
        return self._call(name, signature, array, True, tag, start)

    def _check(self, array: Any) -> None:
        if not isinstance(array, LocalPart):
            raise BadTypeError(f"the array is a {type(array).__name__}; give a DistArray")
        if array.distribution != self.distribution:
            raise BadValueError(
                f"the plan is for {self.distribution._text}, "
                f"but the array is {array.distribution._text}"
            )
        check_ranks(array, self._comm, "the array")

    def _check_not_freed(self, name: str) -> None:
        if not self._graph:
            raise with_call_and_rank(BadValueError("the plan was freed"), name, self._schedule.rank)

    def _call(
        self,
        name: str,
        signature: str,
        array: LocalPart,
        writes: bool,
        tag: Tag,
        start: Callable[[ScheduleExecutor, Any], Awaitable[MPI.Request]],
    ) -> Pending[Any]:
        self._check_not_freed(name)
        graph, schedule = self._graph, self._schedule
        own = [signature, schedule.rank]
        if self._agree:
            comparing = graph.iallreduce([own, own.copy()], min_and_max, tag=tag)
        else:
            comparing = graph.ineighbor_allgather(own, tag=tag)
        stamped = writes and self.distribution.replicas > 1
        exchange = ValueExchange(graph, self._neighbours, array.dtype, stamped, tag)
        cleanups = [comparing.close, exchange.close]
        pending = PendingScatter(array._scatters, tag) if writes else None
        if pending is not None:
            cleanups.append(pending.end_unless_running)

        async def body() -> Any:
            if pending is not None:
                await pending.begin()
            executor = ScheduleExecutor(
                name, self._comm, schedule, exchange, array.local, self._spare_buffers
            )
            executor.compare(own, await comparing)
            request = await start(executor, pending)
            return request if name.startswith("i") else await request

        return call_coroutine(name, body, *cleanups)

    def _fail_on_all_ranks(self, name: str, error: Exception, tag: Tag) -> Pending[Any]:
        """Make the two collectives that the other ranks expect, and fail them with ``error``."""
        self._check_not_freed(name)
        failing: Any = FailingIterator(with_call_and_rank(error, name, self._schedule.rank))
        first, second = (self._graph.alltoall(failing, tag=tag) for _ in range(2))

        async def body() -> None:
            try:
                await first
            finally:
                await second

        return call_coroutine(name, body, first.close, second.close)


def make_plan(array: LocalPart, index: Any, mask: Any, agree: bool, tag: Tag) -> Pending[Plan]:
    """Implements `DistArray.plan`."""
    comm = array.comm
    operands = Operands(array, index, mask, None, tag)
    check = ArgumentCheck(comm, "plan", tag)
    neighbours: list[int] = []
    creating = comm.Create_dist_graph_adjacent(neighbours, neighbours, tag=tag)
    schedules: list[IndexSchedule] = []

    async def prepare() -> tuple[str, list[Any]]:
        selection, _ = await operands.select()
        schedules.append(
            await compute(selection.rows, IndexSchedule, selection, comm.rank, True, True)
        )
        return f"{operands.signature()} and agree={bool(agree)}", schedules[0].messages(False)

    async def body() -> Plan:
        messages = await check.run(prepare)
        schedule = schedules.pop()
        schedule.accept(messages, operands.writers())
        readers = {*schedule.import_reads, *schedule.export_reads}
        writers = {*schedule.import_writes, *schedule.export_writes, *array._scatters.replicas}
        neighbours.extend(sorted(readers | writers))
        return Plan(operands, schedule, await creating, neighbours, bool(agree))

    return call_coroutine("plan", body, operands.close, check.close, creating.close)
