"""`DistArray`: its public calls, and the gather and scatter that use no plan."""

import os
from collections.abc import Sequence
from typing import Any, Self

from numpy.typing import ArrayLike, DTypeLike

import aiompi as MPI
from aiompi._util.coroutine import call_coroutine
from aiompi.darray import npy, whole_array
from aiompi.darray.calls import ArgumentCheck, Pending, Tag
from aiompi.darray.distribution import Axis, Distribution
from aiompi.darray.executor import ScheduleExecutor, ValueExchange
from aiompi.darray.local_part import LocalPart
from aiompi.darray.operands import Operands, destination
from aiompi.darray.ops import COPY, Op, checked_values, scatter_op_for
from aiompi.darray.plan import Plan, make_plan
from aiompi.darray.scatter_order import PendingScatter
from aiompi.darray.schedule import IndexSchedule
from aiompi.darray.steps import compute

Axes = Sequence[Axis] | Axis | None
Grid = Sequence[int] | None


class DistArray(LocalPart):
    """An array whose elements are distributed over the ranks of ``comm``.

    Make one with `distribute`, `zeros`, `from_local` or `load`. Any dtype works; elements that are
    Python objects are sent as objects.

    Every awaited call is a collective of ``comm``. Calls with the same ``tag`` match in the order
    in which they were made, together with the other collectives of ``comm``, so concurrent tasks
    each need their own tag. A call that raises for a bad argument changes no element. The array
    stays usable after an error or a cancellation. But if a call is matched with a plain collective
    on another rank, all later collectives of ``comm`` raise `MismatchError`.

    Attributes:
        comm: The communicator.
        distribution: The `Distribution`, which says which rank holds which element.
    """

    @classmethod
    def distribute(
        cls,
        comm: MPI.Intracomm,
        full: ArrayLike | None,
        axes: Axes = None,
        root: int = 0,
        *,
        grid: Grid = None,
        tag: Tag = 0,
    ) -> Pending[Self]:
        """Distribute a copy of the root's array. The root may hold it twice during the call.

        Args:
            comm: The ranks that will hold the array.
            full: The whole array. Only the root's is read.
            axes: `Block`, `Cyclic` or `Whole` for each axis. The default is `Block()` for the first
                axis and `Whole()` for the rest.
            root: The rank that has ``full``.
            grid: The shape of the process grid, as for `Distribution`.
            tag: Calls with the same tag match in the order in which they were made.

        Returns:
            The new array.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument. It names that rank, and is
                also a `ValueError` or `TypeError`.
            MismatchError: On every rank, if the ranks made different calls.

        If cancelled, each other rank gets the right result or an `MPIError`.
        """
        return whole_array.distribute(cls, comm, full, axes, grid, root, tag)

    @classmethod
    def zeros(
        cls,
        comm: MPI.Intracomm,
        shape: int | Sequence[int],
        axes: Axes = None,
        dtype: DTypeLike = float,
        *,
        grid: Grid = None,
        tag: Tag = 0,
    ) -> Pending[Self]:
        """Make an array of zeros. Each rank allocates only its own part.

        Args:
            comm: The ranks that will hold the array.
            shape: The global shape.
            axes: `Block`, `Cyclic` or `Whole` for each axis. The default is `Block()` for the first
                axis and `Whole()` for the rest.
            dtype: The type of the elements.
            grid: The shape of the process grid, as for `Distribution`.
            tag: Calls with the same tag match in the order in which they were made.

        Returns:
            The new array.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument. It names that rank, and is
                also a `ValueError` or `TypeError`.
            MismatchError: On every rank, if the ranks made different calls.

        If cancelled, each other rank gets the right result or an `MPIError`.
        """
        return whole_array.zeros(cls, comm, shape, axes, dtype, grid, tag)

    @classmethod
    def from_local(
        cls,
        comm: MPI.Intracomm,
        local: ArrayLike,
        axes: Axes = None,
        *,
        grid: Grid = None,
        tag: Tag = 0,
    ) -> Pending[Self]:
        """Make an array from the parts that the ranks already have.

        Args:
            comm: The ranks that will hold the array.
            local: This rank's part. It is not copied if it is C-contiguous and writable. Replicas
                must be equal.
            axes: `Block`, `Cyclic` or `Whole` for each axis. The default is `Block()` for the first
                axis and `Whole()` for the rest. A `Block` without sizes takes them from the parts.
            grid: The shape of the process grid, as for `Distribution`.
            tag: Calls with the same tag match in the order in which they were made.

        Returns:
            The new array.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument. It names that rank, and is
                also a `ValueError` or `TypeError`.
            MismatchError: On every rank, if the ranks made different calls.

        If cancelled, each other rank gets the right result or an `MPIError`.
        """
        return whole_array.from_local(cls, comm, local, axes, grid, tag)

    @classmethod
    def load(
        cls,
        comm: MPI.Intracomm,
        path: str | os.PathLike[str],
        layout: Axes | Distribution = None,
        *,
        grid: Grid = None,
        tag: Tag = 0,
    ) -> Pending[Self]:
        """Read a ``.npy`` file in parallel. Each rank allocates only its own part.

        The file may come from `save` on any number of ranks, or from numpy: in C or Fortran order,
        and in any version of the format. The dtype is the file's, with its byte order.

        Args:
            comm: The ranks that will hold the array.
            path: A name for the same file on every rank.
            layout: `Block`, `Cyclic` or `Whole` for each axis, or a `Distribution`. The default is
                `Block()` for the first axis and `Whole()` for the rest.
            grid: The shape of the process grid, as for `Distribution`.
            tag: Calls with the same tag match in the order in which they were made.

        Returns:
            The new array.

        Raises:
            MPIError: On every rank, if any can't read the file. It is also a `ValueError` if the
                file is no ``.npy`` file, is truncated, holds Python objects or does not fit
                ``layout``.
            MismatchError: On every rank, if the ranks made different calls.

        If cancelled, each other rank gets the right result or an `MPIError`.
        """
        return npy.load(cls, comm, path, layout, grid, tag)

    def save(self, path: str | os.PathLike[str], *, tag: Tag = 0) -> Pending[None]:
        """Write the array in parallel, as the same ``.npy`` file that `numpy.save` would write.

        The data go to a temporary file beside ``path``, which is forced to the disk and then
        renamed. So ``path`` holds the whole old file or the whole new one, even if the job is
        killed. Only a killed job leaves the temporary file, whose name ends in ``.tmp``.

        Args:
            path: A name for the same file on every rank. No suffix is added.
            tag: Calls with the same tag match in the order in which they were made.

        Raises:
            MPIError: On every rank, if any can't write. It is also a `TypeError` if the elements
                are Python objects.
            MismatchError: On every rank, if the ranks made different calls.

        If cancelled, each other rank completes or gets an `MPIError`.
        """
        return npy.save(self, path, tag)

    def collect(self, root: int | None = None, *, tag: Tag = 0) -> Pending[Any]:
        """Assemble the whole array. A rank that gets it may hold it twice during the call.

        Args:
            root: The rank that gets the array, or None for every rank.
            tag: Calls with the same tag match in the order in which they were made.

        Returns:
            A numpy array, or None on the ranks that do not get it.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument. It names that rank, and is
                also a `ValueError` or `TypeError`.
            MismatchError: On every rank, if the ranks made different calls.

        If cancelled, each other rank gets the right result or an `MPIError`.
        """
        return whole_array.collect(self, root, tag)

    def redistribute(self, axes: Axes, *, grid: Grid = None, tag: Tag = 0) -> Pending[Self]:
        """Make a copy with another distribution.

        Args:
            axes: `Block`, `Cyclic` or `Whole` for each axis. The default is `Block()` for the first
                axis and `Whole()` for the rest.
            grid: The shape of the process grid, as for `Distribution`.
            tag: Calls with the same tag match in the order in which they were made.

        Returns:
            The new array.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument. It names that rank, and is
                also a `ValueError` or `TypeError`.
            MismatchError: On every rank, if the ranks made different calls.

        If cancelled, each other rank gets the right result or an `MPIError`.
        """
        ranks = self.comm.size
        return whole_array.redistribute(
            self, self.comm, lambda: Distribution(self.shape, axes, ranks, grid), tag
        )

    def plan(
        self, index: Any, *, mask: Any = None, agree: bool = True, tag: Tag = 0
    ) -> Pending[Plan]:
        """Inspect an index once, so that later gathers and scatters move only values.

        It finds the owners, removes duplicates and exchanges offsets in one all-to-all. A long
        inspection runs in a thread.

        Args:
            index: As for `gather`. It may change once this call returns.
            mask: As for `gather`.
            agree: If true, each call of the plan checks with a small allreduce that all ranks make
                the same valid call. If false, a rank checks and waits for only the ranks that it
                shares elements with, replicas included. That suits a halo exchange among very many
                ranks.
            tag: Calls with the same tag match in the order in which they were made.

        Returns:
            A `Plan`, which works on any array with an equal distribution.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument. It names that rank, and is
                also a `ValueError` or `TypeError`, and for a bad index an `IndexError`.
            MismatchError: On every rank, if the ranks made different calls.

        If cancelled, each other rank gets its plan or an `MPIError`. Call `Agree` before you use a
        plan that some rank may lack.
        """
        return make_plan(self, index, mask, agree, tag)

    def gather(
        self, index: Any, *, mask: Any = None, out: Any = None, tag: Tag = 0
    ) -> Pending[Any]:
        """Read ``full[index]``, where ``full`` is the whole array. Each rank has its own index.

        The index arrays and the mask may be `DistArray`s. They broadcast by their global shapes.
        Each rank then works on its part of the first one that has the full shape, and the others
        are redistributed to match. A plain array is always the calling rank's own, so it must fit
        that part. If no index array is distributed, a `DistArray` stands for its ``local``.

        Each call is an all-to-all. To use one index many times, make a `plan`.

        Args:
            index: As in numpy: integer arrays that broadcast together, integers, negative values,
                slices, ``...`` and None. A dict such as ``{2: k, 0: i}`` names some axes and takes
                the others whole. Boolean arrays are not accepted; use ``mask``. Last axes that are
                undivided and taken whole move as rows, at the cost of one index a row.
            mask: Booleans that broadcast to the shape of the index arrays. Where it is false the
                index may be out of range, and the result is zero, or ``out`` keeps its value.
            out: A C-contiguous array for the result, with the result's shape and this array's
                dtype.
            tag: Calls with the same tag match in the order in which they were made.

        Returns:
            ``out`` if it was given. Otherwise a numpy array, or for a distributed index a
            `DistArray` that is distributed like that index.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument. It names that rank, and is
                also a `ValueError` or `TypeError`, and for a bad index an `IndexError`.
            MismatchError: On every rank, if the ranks made different calls.

        If cancelled, the contents of ``out`` are undefined. Each other rank gets the right result
        or an `MPIError`.
        """
        operands = Operands(self, index, mask, None, tag)
        check = ArgumentCheck(self.comm, "gather", tag)
        exchange = ValueExchange(self.comm, None, self.dtype, False, tag)
        prepared: list[Any] = []

        async def prepare() -> tuple[str, list[Any]]:
            selection, _ = await operands.select()
            target = destination(out, self, selection.shape, operands.selected, mask is not None)
            rank = self.comm.rank
            schedule = await compute(selection.rows, IndexSchedule, selection, rank, True, False)
            prepared.extend([schedule, target])
            return operands.signature(), schedule.messages(True)

        async def body() -> Any:
            messages = await check.run(prepare)
            schedule, target = prepared
            schedule.accept(messages, operands.writers())
            executor = ScheduleExecutor("gather", self.comm, schedule, exchange, self.local, [])
            return await (await executor.gather(*target))

        return call_coroutine(
            "gather", body, operands.close, check.close, exchange.close, prepared.clear
        )

    def scatter(
        self, index: Any, values: Any, op: Op = COPY, *, mask: Any = None, tag: Tag = 0
    ) -> Pending[None]:
        """Combine every rank's ``values`` into ``full[index]``, as ``np.add.at`` does for ``SUM``.

        Each rank first combines its own values for one element, in the C order of its selection.
        The owner then combines the ranks' results into the element in rank order. So by default the
        last value of the highest rank is stored. Timing never changes the result, and all replicas
        get the same bits. A floating-point sum may round differently on another number of ranks,
        and overflow gives no warning. If combining Python objects raises, only their owner raises,
        and its part is unchanged.

        Concurrent scatters with the same tag take effect in the order of their calls. With
        different tags the order is unspecified, but is the same on all replicas. Await a scatter
        before you gather what it writes.

        Args:
            index: As for `gather`. Of the replicas of a distributed index, only one scatters.
            values: Broadcast to the shape that the index selects, and converted to this array's
                dtype. A change of kind, such as float to integer, is an error. It may be a
                `DistArray`, which is redistributed to match a distributed index.
            op: ``SUM``, ``PROD``, ``MAX``, ``MIN``, ``BAND``, ``BOR``, ``BXOR``, ``LAND``, ``LOR``,
                ``LXOR``, `COUNT`, or `COPY`, which is ``REPLACE``. An operation from ``Op.Create``
                is not accepted.
            mask: As for `gather`. Where it is false, nothing is written.
            tag: Calls with the same tag match in the order in which they were made.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument. It names that rank, and is
                also a `ValueError` or `TypeError`, and for a bad index an `IndexError`.
            MismatchError: On every rank, if the ranks made different calls.

        If cancelled, this rank changes all of its part or none of it. Each other rank completes or
        gets an `MPIError`. Ranks may see different outcomes, replicas too, so call `Agree` before
        you retry.
        """
        operands = Operands(self, index, mask, values, tag)
        check = ArgumentCheck(self.comm, "scatter", tag)
        exchange = ValueExchange(self.comm, None, self.dtype, self.distribution.replicas > 1, tag)
        pending = PendingScatter(self._scatters, tag)
        prepared: list[Any] = []

        async def prepare() -> tuple[str, list[Any]]:
            selection, own = await operands.select()  # first, since other ranks may wait in it
            scatter_op = scatter_op_for(op, self.dtype)
            own = checked_values(own, selection.shape, self.dtype, scatter_op)
            rank = self.comm.rank
            schedule = await compute(selection.rows, IndexSchedule, selection, rank, False, True)
            prepared.extend([schedule, own, scatter_op])
            return f"{operands.signature()} and {scatter_op.name}", schedule.messages(False)

        async def body() -> None:
            await pending.begin()
            messages = await check.run(prepare)
            schedule, own, scatter_op = prepared
            schedule.accept(messages, operands.writers())
            executor = ScheduleExecutor("scatter", self.comm, schedule, exchange, self.local, [])
            await (await executor.scatter(own, scatter_op, pending, True))

        cleanups = operands.close, check.close, exchange.close
        return call_coroutine(
            "scatter", body, *cleanups, pending.end_unless_running, prepared.clear
        )
