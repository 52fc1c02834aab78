# cython: binding=True
"""The local calls that programs make in loops: rank and size, a grid's coordinates, the clock."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from aiompi import bootstrap
from aiompi.comm.base import ORDINARY, WORLD, CommBase, simulated_rank
from aiompi.core.context import Context
from aiompi.leaf import system_clock

if TYPE_CHECKING:
    from aiompi.comm.topology.cartesian import Grid

get_simulated_rank = simulated_rank.get


def Wtime() -> float:
    """Return the seconds on the host's monotonic clock. In a simulation, return virtual time."""
    rank = get_simulated_rank()
    now: float = system_clock.monotonic() if rank is None else rank.engine.now()
    return now


def _context_of(comm: CommBase) -> Context | None:
    """The context. None stands for a predefined communicator of a rank that has not joined."""
    context = comm._context
    if comm._role == ORDINARY:
        return comm._known() if context is None or context.freed else context
    return comm._find() if context is None or get_simulated_rank() is not None else context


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


def _grid(comm: CommBase) -> "Grid":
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
