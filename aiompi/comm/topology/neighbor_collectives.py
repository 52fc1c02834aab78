"""The neighbourhood collectives of `Topocomm`."""

from typing import Any

from aiompi.collectives import plans
from aiompi.collectives.call import Call
from aiompi.comm.base import CommBase
from aiompi.comm.collectives import Done, Started, Tag, Value
from aiompi.errors import ArgumentValueError, ErrorClass


def _buffers(call: Call, kind: str, sendbuf: Any, recvbuf: Any) -> None:
    plans.alltoall.with_partners(call, kind, sendbuf, recvbuf, _neighbours(call))


def _objects(call: Call, kind: str, value: Any) -> None:
    plans.alltoall.objects_with_partners(call, kind, value, _neighbours(call))


def _neighbours(call: Call) -> "plans.alltoall.Partners":
    properties = call.context.properties
    topology = None if properties is None else properties.topology
    if topology is None:
        raise ArgumentValueError(
            f"{call.name}: the communicator has no topology; make one with Create_cart",
            ErrorClass.TOPOLOGY,
        )
    return plans.alltoall.Partners(topology.sources, topology.destinations, topology.cartesian)


class CommNeighbours(CommBase):
    """They match, fail and are cancelled as `CommCollectives` says.

    Blocks are in the order of ``inedges`` and ``outedges``. That of a ``PROC_NULL`` neighbour is
    left alone, and its object is None.
    """

    def Neighbor_allgather(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Send one block to every neighbour, and receive an equal block from each."""
        return self._collective(
            "Neighbor_allgather", tag, False, _buffers, ("Neighbor_allgather", sendbuf, recvbuf)
        )

    def Ineighbor_allgather(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_allgather`."""
        return self._collective(
            "Ineighbor_allgather", tag, True, _buffers, ("Neighbor_allgather", sendbuf, recvbuf)
        )

    def Neighbor_allgatherv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """As `Neighbor_allgather`, with blocks of any length."""
        return self._collective(
            "Neighbor_allgatherv", tag, False, _buffers, ("Neighbor_allgatherv", sendbuf, recvbuf)
        )

    def Ineighbor_allgatherv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_allgatherv`."""
        return self._collective(
            "Ineighbor_allgatherv", tag, True, _buffers, ("Neighbor_allgatherv", sendbuf, recvbuf)
        )

    def Neighbor_alltoall(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Send each neighbour an equal block, and receive one from each."""
        return self._collective(
            "Neighbor_alltoall", tag, False, _buffers, ("Neighbor_alltoall", sendbuf, recvbuf)
        )

    def Ineighbor_alltoall(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_alltoall`."""
        return self._collective(
            "Ineighbor_alltoall", tag, True, _buffers, ("Neighbor_alltoall", sendbuf, recvbuf)
        )

    def Neighbor_alltoallv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """As `Neighbor_alltoall`, with blocks of any length."""
        return self._collective(
            "Neighbor_alltoallv", tag, False, _buffers, ("Neighbor_alltoallv", sendbuf, recvbuf)
        )

    def Ineighbor_alltoallv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_alltoallv`."""
        return self._collective(
            "Ineighbor_alltoallv", tag, True, _buffers, ("Neighbor_alltoallv", sendbuf, recvbuf)
        )

    def Neighbor_alltoallw(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """As `Neighbor_alltoallv`, with a datatype for each block and displacements in bytes."""
        return self._collective(
            "Neighbor_alltoallw", tag, False, _buffers, ("Neighbor_alltoallw", sendbuf, recvbuf)
        )

    def Ineighbor_alltoallw(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_alltoallw`."""
        return self._collective(
            "Ineighbor_alltoallw", tag, True, _buffers, ("Neighbor_alltoallw", sendbuf, recvbuf)
        )

    def neighbor_allgather(self, sendobj: Any, *, tag: Tag = 0) -> Value:
        """Send an object to every neighbour, and return the list of theirs."""
        return self._collective(
            "neighbor_allgather", tag, False, _objects, ("neighbor_allgather", sendobj)
        )

    def ineighbor_allgather(self, sendobj: Any, *, tag: Tag = 0) -> Started:
        """Start a `neighbor_allgather`."""
        return self._collective(
            "ineighbor_allgather", tag, True, _objects, ("neighbor_allgather", sendobj)
        )

    def neighbor_alltoall(self, sendobj: Any, *, tag: Tag = 0) -> Value:
        """Send each neighbour its item of a sequence, and return the list of what they sent."""
        return self._collective(
            "neighbor_alltoall", tag, False, _objects, ("neighbor_alltoall", sendobj)
        )

    def ineighbor_alltoall(self, sendobj: Any, *, tag: Tag = 0) -> Started:
        """Start a `neighbor_alltoall`."""
        return self._collective(
            "ineighbor_alltoall", tag, True, _objects, ("neighbor_alltoall", sendobj)
        )
