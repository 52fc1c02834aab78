"""The queries of communicators that have a topology. All are local."""

from collections.abc import Sequence
from typing import TypeVar

from aiompi._util.arguments import below, integer
from aiompi.comm.attributes import Topology, topology_of
from aiompi.comm.base import CommBase
from aiompi.comm.topology.cartesian import Grid
from aiompi.comm.topology.graph import DistributedGraph, Graph
from aiompi.errors import ErrorClass

Shape = TypeVar("Shape", Grid, Graph, DistributedGraph)


def shape_of(comm: CommBase, kind: type[Shape]) -> Shape:
    """The topology of ``comm``, whose class was checked when the handle was made."""
    topology = topology_of(comm._known())
    assert isinstance(topology, kind)
    return topology


class TopologyQueries(CommBase):
    """The queries of `Topocomm`. Neighbours are in the order that neighbourhood collectives use."""

    def _topology(self) -> Topology:
        topology = topology_of(self._known())
        assert topology is not None
        return topology

    @property
    def inedges(self) -> list[int]:
        """The ranks that this one receives from."""
        return list(self._topology().sources)

    @property
    def outedges(self) -> list[int]:
        """The ranks that this one sends to."""
        return list(self._topology().destinations)

    @property
    def inoutedges(self) -> tuple[list[int], list[int]]:
        """`inedges` and `outedges`."""
        return self.inedges, self.outedges

    @property
    def indegree(self) -> int:
        """The number of `inedges`."""
        return len(self._topology().sources)

    @property
    def outdegree(self) -> int:
        """The number of `outedges`."""
        return len(self._topology().destinations)

    @property
    def degrees(self) -> tuple[int, int]:
        """`indegree` and `outdegree`."""
        return self.indegree, self.outdegree


class GridQueries(CommBase):
    """The queries of `Cartcomm`."""

    def Get_dim(self) -> int:
        """Return the number of dimensions."""
        return len(shape_of(self, Grid).dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        """Return `dims`, `periods` and `coords`."""
        return self.dims, self.periods, self.coords

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        """Return the rank at ``coords``. Coordinates wrap around in periodic dimensions.

        Raises:
            ValueError: A coordinate is outside a dimension that is not periodic, or the number of
                coordinates is wrong.
        """
        return shape_of(self, Grid).rank_at(coords, "Get_cart_rank: coords")

    def Get_coords(self, rank: int) -> list[int]:
        """Return the coordinates of ``rank``.

        Raises:
            ValueError: ``rank`` is not in the grid.
        """
        return shape_of(self, Grid).coords_of(below(self._known().size, rank, "Get_coords: rank"))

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
        grid = shape_of(self, Grid)
        axis = below(len(grid.dims), direction, "Shift: direction", ErrorClass.ARG)
        steps = integer(disp, "Shift: disp")
        return grid.neighbour(axis, -steps), grid.neighbour(axis, steps)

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
        return list(shape_of(self, Grid).dims)

    @property
    def periods(self) -> list[int]:
        """For each dimension, 1 if it is periodic, or else 0."""
        return [int(period) for period in shape_of(self, Grid).periods]

    @property
    def coords(self) -> list[int]:
        """This rank's coordinates."""
        return list(shape_of(self, Grid).coords)


class GraphQueries(CommBase):
    """The queries of `Graphcomm`. Every rank can ask about every node."""

    def Get_dims(self) -> tuple[int, int]:
        """Return the number of nodes and the number of edges."""
        return self.nnodes, self.nedges

    def Get_topo(self) -> tuple[list[int], list[int]]:
        """Return `index` and `edges`, as `Intracomm.Create_graph` takes them."""
        return self.index, self.edges

    def Get_neighbors(self, rank: int) -> list[int]:
        """Return the neighbours of ``rank``, in the order of `edges`.

        Raises:
            ValueError: ``rank`` is not in the graph.
        """
        graph = shape_of(self, Graph)
        return graph.neighbours(below(len(graph.index), rank, "Get_neighbors: rank"))

    def Get_neighbors_count(self, rank: int) -> int:
        """Return the number of neighbours of ``rank``."""
        return len(self.Get_neighbors(rank))

    @property
    def dims(self) -> tuple[int, int]:
        """As `Get_dims`."""
        return self.Get_dims()

    @property
    def topo(self) -> tuple[list[int], list[int]]:
        """As `Get_topo`."""
        return self.Get_topo()

    @property
    def nnodes(self) -> int:
        """The number of nodes."""
        return len(shape_of(self, Graph).index)

    @property
    def nedges(self) -> int:
        """The number of edges."""
        return len(shape_of(self, Graph).edges)

    @property
    def index(self) -> list[int]:
        """The running total of the nodes' degrees."""
        return list(shape_of(self, Graph).index)

    @property
    def edges(self) -> list[int]:
        """The neighbours of each node in turn."""
        return list(shape_of(self, Graph).edges)

    @property
    def neighbors(self) -> list[int]:
        """This rank's neighbours."""
        return list(shape_of(self, Graph).sources)

    @property
    def nneighbors(self) -> int:
        """The number of this rank's neighbours."""
        return len(shape_of(self, Graph).sources)


class DistributedGraphQueries(CommBase):
    """The queries of `Distgraphcomm`. A rank knows only its own edges."""

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        """Return this rank's numbers of sources and destinations, and whether there are weights."""
        graph = shape_of(self, DistributedGraph)
        return len(graph.sources), len(graph.destinations), graph.weights is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], tuple[list[int], list[int]] | None]:
        """Return this rank's edges.

        Returns:
            ``(sources, destinations, weights)``. ``weights`` is a list for the sources and a list
            for the destinations, or None if the graph has no weights.
        """
        graph = shape_of(self, DistributedGraph)
        weights = graph.weights and (list(graph.weights[0]), list(graph.weights[1]))
        return list(graph.sources), list(graph.destinations), weights
