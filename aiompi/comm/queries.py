# cython: binding=True
"""The local calls that programs make in loops: rank and size, a grid's coordinates, the clock."""

from collections.abc import Sequence
from typing import Any

from aiompi import bootstrap
from aiompi._util.arguments import below, counted, integer
from aiompi.comm.base import ORDINARY, WORLD, CommBase, simulated_rank
from aiompi.core.constants import CART, PROC_NULL
from aiompi.core.context import Context
from aiompi.errors import ErrorClass
from aiompi.leaf import context_variables, ints, system_clock

NO_INT = -(2**31)


def Wtime() -> float:
    """Return the seconds on the host's monotonic clock. In a simulation, return virtual time."""
    rank = context_variables.value_of(simulated_rank)
    now: float = system_clock.monotonic() if rank is None else rank.engine.now()
    return now


def _context_of(comm: CommBase) -> Context | None:
    """The context. None stands for a predefined communicator of a rank that has not joined."""
    context = comm._context
    if comm._role == ORDINARY:
        return comm._known() if context is None or context.freed else context
    if context is None or context_variables.value_of(simulated_rank) is not None:
        return comm._find()
    return context


def _rank(comm: CommBase) -> int:
    context = _context_of(comm)
    if context is None:
        return bootstrap.identity()[0] if comm._role == WORLD else 0
    return context.rank


def _size(comm: CommBase) -> int:
    context = _context_of(comm)
    if context is None:
        return bootstrap.identity()[1] if comm._role == WORLD else 1
    return context.size


class Grid:
    """A grid in row-major order, as one rank sees it. Each axis gives it two neighbours."""

    def __init__(self, dims: list[int], periods: list[bool], rank: int) -> None:
        self.kind, self.cartesian = CART, True
        self.dims = dims
        self.periods = periods
        self.rank = rank
        self.strides = [1] * len(dims)
        self.size = 1
        for axis in range(len(dims) - 1, -1, -1):
            self.strides[axis] = self.size
            self.size *= dims[axis]
        self.coords = self._coords_of(rank)
        self.sources: list[int] = []
        self.destinations = self.sources
        for axis in range(len(dims)):
            self.sources += self._neighbour(axis, -1), self._neighbour(axis, 1)

    def _coords_of(self, rank: int) -> list[int]:
        coords = []
        for axis in range(len(self.dims)):
            stride, dim = self.strides[axis], self.dims[axis]
            coords.append(rank // stride % dim)
        return coords

    def _neighbour(self, axis: int, steps: int) -> int:
        """The rank that is ``steps`` along ``axis`` from ours, or ``PROC_NULL`` past an edge."""
        dim, here, stride = self.dims[axis], self.coords[axis], self.strides[axis]
        if not self.periods[axis] and not -here <= steps < dim - here:
            return PROC_NULL
        return self.rank + ((here + steps % dim) % dim - here) * stride

    def coords_of(self, rank: Any) -> list[int]:
        """`Cartcomm.Get_coords`."""
        number = ints.small_int(rank, NO_INT)
        if not 0 <= number < self.size:
            number = below(self.size, rank, "Get_coords: rank")
        return self._coords_of(number)

    def rank_at(self, coords: Any) -> int:
        """`Cartcomm.Get_cart_rank`."""
        what = "Get_cart_rank: coords"
        if not (type(coords) is list or type(coords) is tuple) or len(coords) != len(self.dims):
            coords = counted(coords, len(self.dims), what, "dimension")
        rank = 0
        for axis in range(len(self.dims)):
            dim, stride = self.dims[axis], self.strides[axis]
            place = ints.small_int(coords[axis], NO_INT)
            if not self.periods[axis] and not 0 <= place < dim:
                place = below(dim, coords[axis], f"{what}[{axis}]", ErrorClass.ARG)
            elif place == NO_INT:
                place = integer(coords[axis], f"{what}[{axis}]") % dim
            rank += place % dim * stride
        return rank

    def shift(self, direction: Any, disp: Any) -> tuple[int, int]:
        """`Cartcomm.Shift`."""
        axis, steps = ints.small_int(direction, NO_INT), ints.small_int(disp, NO_INT)
        if not 0 <= axis < len(self.dims):
            axis = below(len(self.dims), direction, "Shift: direction", ErrorClass.ARG)
        if steps == NO_INT:
            number, dim = integer(disp, "Shift: disp"), self.dims[axis]
            steps = number % dim if self.periods[axis] else max(-dim, min(number, dim))
        return self._neighbour(axis, -steps), self._neighbour(axis, steps)

    def slice(self, remain: list[bool]) -> tuple[list[int], "Grid"]:
        """The ranks that differ from ours only on the axes that remain, and their grid."""
        ranks, dims, periods, own = [self.rank], [], [], 0
        for axis in range(len(remain)):
            if remain[axis]:
                dim, here, stride = self.dims[axis], self.coords[axis], self.strides[axis]
                before, ranks = ranks, []
                for rank in before:
                    for place in range(dim):
                        ranks.append(rank + (place - here) * stride)
                dims.append(dim)
                periods.append(self.periods[axis])
                own = own * dim + here
        return ranks, Grid(dims, periods, own)


def _grid(comm: CommBase) -> Grid:
    context = _context_of(comm)
    assert context is not None
    grid: Grid = context.properties.topology
    return grid


class CommQueries(CommBase):
    """The rank, size and kind of a `Comm`."""

    @property
    def rank(self) -> int:
        """This process's rank. It can be read before joining, and from any thread."""
        return _rank(self)

    @property
    def size(self) -> int:
        """The number of ranks. It can be read before joining, and from any thread."""
        return _size(self)

    def Get_rank(self) -> int:
        """Return this process's rank. It works before joining, and from any thread."""
        return _rank(self)

    def Get_size(self) -> int:
        """Return the number of ranks. It works before joining, and from any thread."""
        return _size(self)

    def Is_inter(self) -> bool:
        """Return whether this is an intercommunicator, whose calls name ranks of a remote group."""
        context = _context_of(self)
        return context is not None and context.both is not None


class GridQueries(CommBase):
    """The queries of `Cartcomm`."""

    def Get_dim(self) -> int:
        """Return the number of dimensions."""
        return len(_grid(self).dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        """Return `dims`, `periods` and `coords`."""
        return self.dims, self.periods, self.coords

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        """Return the rank at ``coords``. Coordinates wrap around in periodic dimensions.

        Raises:
            ValueError: A coordinate is outside a dimension that is not periodic, or the number of
                coordinates is wrong.
        """
        return _grid(self).rank_at(coords)

    def Get_coords(self, rank: int) -> list[int]:
        """Return the coordinates of ``rank``.

        Raises:
            ValueError: ``rank`` is not in the grid.
        """
        return _grid(self).coords_of(rank)

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        """Return the source and destination ranks for a shift along one dimension.

        Args:
            direction: The dimension, counted from 0.
            disp: The number of steps. A positive number sends to higher coordinates.

        Returns:
            ``(source, dest)``. A rank past the edge of a dimension that is not periodic is
            ``PROC_NULL``.

        Raises:
            ValueError: There is no such dimension.
        """
        return _grid(self).shift(direction, disp)

    @property
    def dim(self) -> int:
        """As `Get_dim`."""
        return self.Get_dim()

    @property
    def ndim(self) -> int:
        """As `Get_dim`."""
        return self.Get_dim()

    @property
    def topo(self) -> tuple[list[int], list[int], list[int]]:
        """As `Get_topo`."""
        return self.Get_topo()

    @property
    def dims(self) -> list[int]:
        """The length of each dimension."""
        return list(_grid(self).dims)

    @property
    def periods(self) -> list[int]:
        """For each dimension, 1 if it is periodic, or else 0."""
        return [int(period) for period in _grid(self).periods]

    @property
    def coords(self) -> list[int]:
        """This rank's coordinates."""
        return list(_grid(self).coords)
