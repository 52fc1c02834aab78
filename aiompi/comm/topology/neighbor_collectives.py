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
    """The collectives between neighbours in a topology."""

    def Neighbor_allgather(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Send one block to every neighbour, and receive an equal block from each.

        Blocks are in the order of `inedges` when received, and of `outedges` when sent. The block
        of a `PROC_NULL` neighbour is left unchanged.

        Args:
            sendbuf: The block to send: a buffer spec; see `Comm`.
            recvbuf: Room for a block from each neighbour: `buf`, or `[buf, count, datatype]` with
                the count of one block.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, or a block's sender and receiver differ
                in its element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._collective(
            "Neighbor_allgather", tag, False, _buffers, ("Neighbor_allgather", sendbuf, recvbuf)
        )

    def Ineighbor_allgather(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_allgather`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Neighbor_allgather`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._collective(
            "Ineighbor_allgather", tag, True, _buffers, ("Neighbor_allgather", sendbuf, recvbuf)
        )

    def Neighbor_allgatherv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Send one block to every neighbour, and receive a block of any length from each.

        Blocks are in the order of `inedges` when received, and of `outedges` when sent. The block
        of a `PROC_NULL` neighbour is left unchanged.

        Args:
            sendbuf: The block to send: a buffer spec; see `Comm`.
            recvbuf: Room for a block from each neighbour: `[buf, counts]`, `[buf, counts,
                displacements, datatype]` or `[buf, (counts, displacements), datatype]`. Counts may
                be zero. Without displacements the blocks lie end to end, and a bare `buf` is
                divided evenly.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, or a block's sender and receiver differ
                in its element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._collective(
            "Neighbor_allgatherv", tag, False, _buffers, ("Neighbor_allgatherv", sendbuf, recvbuf)
        )

    def Ineighbor_allgatherv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_allgatherv`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled
        `Neighbor_allgatherv`. `Request.Cancel` has no effect on a collective.
        """
        return self._collective(
            "Ineighbor_allgatherv", tag, True, _buffers, ("Neighbor_allgatherv", sendbuf, recvbuf)
        )

    def Neighbor_alltoall(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Send each neighbour an equal block, and receive one from each.

        Blocks are in the order of `inedges` when received, and of `outedges` when sent. The block
        of a `PROC_NULL` neighbour is left unchanged.

        Args:
            sendbuf: A block for each neighbour: `buf`, or `[buf, count, datatype]` with the count
                of one block.
            recvbuf: Room for a block from each neighbour, in the same form.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, or a block's sender and receiver differ
                in its element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._collective(
            "Neighbor_alltoall", tag, False, _buffers, ("Neighbor_alltoall", sendbuf, recvbuf)
        )

    def Ineighbor_alltoall(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_alltoall`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Neighbor_alltoall`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._collective(
            "Ineighbor_alltoall", tag, True, _buffers, ("Neighbor_alltoall", sendbuf, recvbuf)
        )

    def Neighbor_alltoallv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Send each neighbour a block of any length, and receive one from each.

        Blocks are in the order of `inedges` when received, and of `outedges` when sent. The block
        of a `PROC_NULL` neighbour is left unchanged.

        Args:
            sendbuf: A block for each neighbour: `[buf, counts]`, `[buf, counts, displacements,
                datatype]` or `[buf, (counts, displacements), datatype]`. Counts may be zero.
                Without displacements the blocks lie end to end, and a bare `buf` is divided evenly.
            recvbuf: Room for a block from each neighbour, in the same form.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, or a block's sender and receiver differ
                in its element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._collective(
            "Neighbor_alltoallv", tag, False, _buffers, ("Neighbor_alltoallv", sendbuf, recvbuf)
        )

    def Ineighbor_alltoallv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_alltoallv`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Neighbor_alltoallv`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._collective(
            "Ineighbor_alltoallv", tag, True, _buffers, ("Neighbor_alltoallv", sendbuf, recvbuf)
        )

    def Neighbor_alltoallw(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Send each neighbour a block of any length and datatype, and receive one from each.

        Blocks are in the order of `inedges` when received, and of `outedges` when sent. The block
        of a `PROC_NULL` neighbour is left unchanged.

        Args:
            sendbuf: A block for each neighbour: `[buf, counts, displacements, datatypes]`, with
                displacements in bytes.
            recvbuf: Room for a block from each neighbour, in the same form.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, or a block's sender and receiver differ
                in its element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._collective(
            "Neighbor_alltoallw", tag, False, _buffers, ("Neighbor_alltoallw", sendbuf, recvbuf)
        )

    def Ineighbor_alltoallw(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_alltoallw`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Neighbor_alltoallw`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._collective(
            "Ineighbor_alltoallw", tag, True, _buffers, ("Neighbor_alltoallw", sendbuf, recvbuf)
        )

    def neighbor_allgather(self, sendobj: Any, *, tag: Tag = 0) -> Value:
        """Send an object to every neighbour, and receive one from each.

        Args:
            sendobj: This rank's object.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Returns:
            A list of the objects from the neighbours, in the order of `inedges`. It has None for a
            `PROC_NULL` neighbour.

        Raises:
            MismatchError: The ranks differ in their call.
            MPIError: An argument is bad, or the call failed on another rank; see `Allreduce`. Or an
                object can't be sent, or can't be decoded: the error's `source` is then its sender.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._collective(
            "neighbor_allgather", tag, False, _objects, ("neighbor_allgather", sendobj)
        )

    def ineighbor_allgather(self, sendobj: Any, *, tag: Tag = 0) -> Started:
        """Start a `neighbor_allgather`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `neighbor_allgather`. The objects have been
            copied, so they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `neighbor_allgather`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._collective(
            "ineighbor_allgather", tag, True, _objects, ("neighbor_allgather", sendobj)
        )

    def neighbor_alltoall(self, sendobj: Any, *, tag: Tag = 0) -> Value:
        """Send each neighbour its own object, and receive one from each.

        Args:
            sendobj: An iterable with one object for each neighbour, in the order of `outedges`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Returns:
            A list of the objects from the neighbours, in the order of `inedges`. It has None for a
            `PROC_NULL` neighbour.

        Raises:
            MismatchError: The ranks differ in their call.
            MPIError: An argument is bad, or the call failed on another rank; see `Allreduce`. Or an
                object can't be sent, or can't be decoded: the error's `source` is then its sender.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._collective(
            "neighbor_alltoall", tag, False, _objects, ("neighbor_alltoall", sendobj)
        )

    def ineighbor_alltoall(self, sendobj: Any, *, tag: Tag = 0) -> Started:
        """Start a `neighbor_alltoall`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `neighbor_alltoall`. The objects have been
            copied, so they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `neighbor_alltoall`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._collective(
            "ineighbor_alltoall", tag, True, _objects, ("neighbor_alltoall", sendobj)
        )
