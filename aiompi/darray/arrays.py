"""`DistArray`, and its gathers and scatters without a plan."""

from collections.abc import Sequence
from typing import Any, Self

from numpy.typing import ArrayLike, DTypeLike

import aiompi as MPI
from aiompi.darray import making, moving
from aiompi.darray.axes import Axis
from aiompi.darray.calls import Call, Opening, Pending, Tag
from aiompi.darray.combining import COPY, Op, checked_values, combiner_for
from aiompi.darray.distributions import Distribution
from aiompi.darray.operands import Operands, destination
from aiompi.darray.parts import Part
from aiompi.darray.plans import Plan, make_plan
from aiompi.darray.runs import Exchange, Run
from aiompi.darray.schedules import Schedule
from aiompi.darray.slicing import compute
from aiompi.darray.turns import Turn

Axes = Sequence[Axis] | Axis | None
Grid = Sequence[int] | None


class DistArray(Part):
    """An array whose elements are shared out among the ranks of ``comm``.

    Whatever is awaited is a collective of ``comm``: calls with one ``tag`` match in the order in
    which they were made. A bad argument on any rank raises on all, and changes no element. If a
    call is cancelled, each other rank gets the right result or an `MPIError`.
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
        """Share out a copy of the root's array. The other ranks' ``full`` is not read."""
        return moving.distribute(cls, comm, full, axes, grid, root, tag)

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
        """An array of zeros, of which each rank allocates only its part."""
        return making.zeros(cls, comm, shape, axes, dtype, grid, tag)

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
        """The array that the ranks' parts make together. Blocks may have any sizes.

        ``local`` is not copied if it is C-contiguous and writable. Replicas must be equal.
        """
        return making.from_local(cls, comm, local, axes, grid, tag)

    def collect(self, root: int | None = None, *, tag: Tag = 0) -> Pending[Any]:
        """The whole array on ``root`` and None elsewhere, or without a root on every rank."""
        return moving.collect(self, root, tag)

    def redistribute(self, axes: Axes, *, grid: Grid = None, tag: Tag = 0) -> Pending[Self]:
        """A copy with another distribution."""
        ranks = self.comm.size
        return moving.redistribute(
            self, self.comm, lambda: Distribution(self.shape, axes, ranks, grid), tag
        )

    def plan(
        self, index: Any, *, mask: Any = None, agree: bool = True, tag: Tag = 0
    ) -> Pending[Plan]:
        """Inspect an index once, for many gathers and scatters. It may change afterwards.

        Each run checks that all ranks make the same valid call. With ``agree=False`` a rank checks
        only the ranks that it shares elements with, and waits for no other.
        """
        return make_plan(self, index, mask, agree, tag)

    def gather(
        self, index: Any, *, mask: Any = None, out: Any = None, tag: Tag = 0
    ) -> Pending[Any]:
        """``full[index]``, each rank with its own index. A distributed index gives a `DistArray`.

        Where ``mask`` is false the index is ignored, and the result is zero, or ``out`` is left
        as it is. After a cancellation, the contents of ``out`` are undefined.
        """
        operands = Operands(self, index, mask, None, tag)
        opening = Opening(self.comm, "gather", tag)
        exchange = Exchange(self.comm, None, self.dtype, False, tag)
        found: list[Any] = []

        async def prepare() -> tuple[str, list[Any]]:
            selection, _ = await operands.select()
            target = destination(out, self, selection.shape, operands.selected, mask is not None)
            rank = self.comm.rank
            schedule = await compute(selection.rows, Schedule, selection, rank, True, False)
            found.extend([schedule, target])
            return operands.words(), schedule.letters(True)

        async def body() -> Any:
            letters = await opening.run(prepare)
            schedule, target = found
            schedule.accept(letters, operands.writers())
            run = Run("gather", self.comm, schedule, exchange, self.local, [])
            return await (await run.gather(*target))

        return Call("gather", body, operands.close, opening.close, exchange.close, found.clear)

    def scatter(
        self, index: Any, values: Any, op: Op = COPY, *, mask: Any = None, tag: Tag = 0
    ) -> Pending[None]:
        """Combine every rank's ``values`` into ``full[index]``, as ``np.add.at`` does for ``SUM``.

        A rank first folds its values for one element in the order of its index. The owner then
        folds the ranks' results into the element in rank order. So by default the last value of
        the highest rank is stored. A rank that is cancelled has changed all of its part or none.
        """
        operands = Operands(self, index, mask, values, tag)
        opening = Opening(self.comm, "scatter", tag)
        exchange = Exchange(self.comm, None, self.dtype, self.distribution.replicas > 1, tag)
        turn = Turn(self._turns, tag)
        found: list[Any] = []

        async def prepare() -> tuple[str, list[Any]]:
            selection, own = await operands.select()  # first, since other ranks may wait in it
            combiner = combiner_for(op, self.dtype)
            own = checked_values(own, selection.shape, self.dtype, combiner)
            rank = self.comm.rank
            schedule = await compute(selection.rows, Schedule, selection, rank, False, True)
            found.extend([schedule, own, combiner])
            return f"{operands.words()} and {combiner.name}", schedule.letters(False)

        async def body() -> None:
            await turn.begin()
            letters = await opening.run(prepare)
            schedule, own, combiner = found
            schedule.accept(letters, operands.writers())
            run = Run("scatter", self.comm, schedule, exchange, self.local, [])
            await (await run.scatter(own, combiner, turn, True))

        closers = operands.close, opening.close, exchange.close
        return Call("scatter", body, *closers, turn.end_unless_running, found.clear)
