"""What a communicator with a topology tells about it. All of it is local."""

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
    """The neighbours are in the order that the neighbourhood collectives use."""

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
    """Ranks are laid out in row-major order."""

    def Get_dim(self) -> int:
        """The number of dimensions."""
        return len(shape_of(self, Grid).dims)

    def Get_topo(self) -> tuple[list[int], list[int], list[int]]:
        """`dims`, `periods` and `coords`."""
        return self.dims, self.periods, self.coords

    def Get_cart_rank(self, coords: Sequence[int]) -> int:
        """The rank at ``coords``, which wrap round in periodic dimensions."""
        return shape_of(self, Grid).rank_at(coords, "Get_cart_rank: coords")

    def Get_coords(self, rank: int) -> list[int]:
        """The coordinates of ``rank``."""
        return shape_of(self, Grid).coords_of(below(self._known().size, rank, "Get_coords: rank"))

    def Shift(self, direction: int, disp: int) -> tuple[int, int]:
        """The source and destination for a shift by ``disp``; ``PROC_NULL`` past an edge."""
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
        """For each dimension, 1 if it wraps round, or else 0."""
        return [int(period) for period in shape_of(self, Grid).periods]

    @property
    def coords(self) -> list[int]:
        """This rank's coordinates."""
        return list(shape_of(self, Grid).coords)


class GraphQueries(CommBase):
    """Every rank can ask about every node."""

    def Get_dims(self) -> tuple[int, int]:
        """`nnodes` and `nedges`."""
        return self.nnodes, self.nedges

    def Get_topo(self) -> tuple[list[int], list[int]]:
        """`index` and `edges`."""
        return self.index, self.edges

    def Get_neighbors(self, rank: int) -> list[int]:
        """The neighbours of ``rank``."""
        graph = shape_of(self, Graph)
        return graph.neighbours(below(len(graph.index), rank, "Get_neighbors: rank"))

    def Get_neighbors_count(self, rank: int) -> int:
        """The number of neighbours of ``rank``."""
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
    """A rank knows only its own edges."""

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        """The number of sources and of destinations, and whether the graph has weights."""
        graph = shape_of(self, DistributedGraph)
        return len(graph.sources), len(graph.destinations), graph.weights is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], tuple[list[int], list[int]] | None]:
        """The sources, the destinations, and the weights of both or None."""
        graph = shape_of(self, DistributedGraph)
        weights = graph.weights and (list(graph.weights[0]), list(graph.weights[1]))
        return list(graph.sources), list(graph.destinations), weights
