"""The queries of communicators that have a topology. All are local.

Those of a grid, which programs make in loops, are in `aiompi.comm.queries`.
"""

from typing import TYPE_CHECKING

from aiompi._util.arguments import below
from aiompi.comm.attributes import Topology, topology_of
from aiompi.comm.base import CommBase

if TYPE_CHECKING:
    from aiompi.comm.topology.graph import DistributedGraph, Graph


def _graph(comm: CommBase) -> "Graph":
    graph: Graph = comm._known().properties.topology
    return graph


def _distributed_graph(comm: CommBase) -> "DistributedGraph":
    graph: DistributedGraph = comm._known().properties.topology
    return graph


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
        graph = _graph(self)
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
        return len(_graph(self).index)

    @property
    def nedges(self) -> int:
        """The number of edges."""
        return len(_graph(self).edges)

    @property
    def index(self) -> list[int]:
        """The running total of the nodes' degrees."""
        return list(_graph(self).index)

    @property
    def edges(self) -> list[int]:
        """The neighbours of each node in turn."""
        return list(_graph(self).edges)

    @property
    def neighbors(self) -> list[int]:
        """This rank's neighbours."""
        return list(_graph(self).sources)

    @property
    def nneighbors(self) -> int:
        """The number of this rank's neighbours."""
        return len(_graph(self).sources)


class DistributedGraphQueries(CommBase):
    """The queries of `Distgraphcomm`. A rank knows only its own edges."""

    def Get_dist_neighbors_count(self) -> tuple[int, int, bool]:
        """Return this rank's numbers of sources and destinations, and whether there are weights."""
        graph = _distributed_graph(self)
        return len(graph.sources), len(graph.destinations), graph.weights is not None

    def Get_dist_neighbors(self) -> tuple[list[int], list[int], tuple[list[int], list[int]] | None]:
        """Return this rank's edges.

        Returns:
            ``(sources, destinations, weights)``. ``weights`` is a list for the sources and a list
            for the destinations, or None if the graph has no weights.
        """
        graph = _distributed_graph(self)
        weights = graph.weights and (list(graph.weights[0]), list(graph.weights[1]))
        return list(graph.sources), list(graph.destinations), weights
