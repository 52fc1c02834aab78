# cython: binding=True
"""The neighbourhood collectives of `Topocomm`."""

from typing import Any

from aiompi.collectives.fingerprint import KIND
from aiompi.comm.base import CommBase
from aiompi.comm.collectives import Done, Started, Tag, Value

NEIGHBOR_ALLGATHER = KIND["Neighbor_allgather"]
NEIGHBOR_ALLGATHERV = KIND["Neighbor_allgatherv"]
NEIGHBOR_ALLTOALL = KIND["Neighbor_alltoall"]
NEIGHBOR_ALLTOALLV = KIND["Neighbor_alltoallv"]
NEIGHBOR_ALLTOALLW = KIND["Neighbor_alltoallw"]
OBJECT_NEIGHBOR_ALLGATHER = KIND["neighbor_allgather"]
OBJECT_NEIGHBOR_ALLTOALL = KIND["neighbor_alltoall"]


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
        return self._call(
            "Neighbor_allgather", NEIGHBOR_ALLGATHER, tag, False, sendbuf, recvbuf, None, None
        )

    def Ineighbor_allgather(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_allgather`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Neighbor_allgather`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call(
            "Ineighbor_allgather", NEIGHBOR_ALLGATHER, tag, True, sendbuf, recvbuf, None, None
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
        return self._call(
            "Neighbor_allgatherv", NEIGHBOR_ALLGATHERV, tag, False, sendbuf, recvbuf, None, None
        )

    def Ineighbor_allgatherv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_allgatherv`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled
        `Neighbor_allgatherv`. `Request.Cancel` has no effect on a collective.
        """
        return self._call(
            "Ineighbor_allgatherv", NEIGHBOR_ALLGATHERV, tag, True, sendbuf, recvbuf, None, None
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
        return self._call(
            "Neighbor_alltoall", NEIGHBOR_ALLTOALL, tag, False, sendbuf, recvbuf, None, None
        )

    def Ineighbor_alltoall(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_alltoall`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Neighbor_alltoall`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call(
            "Ineighbor_alltoall", NEIGHBOR_ALLTOALL, tag, True, sendbuf, recvbuf, None, None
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
        return self._call(
            "Neighbor_alltoallv", NEIGHBOR_ALLTOALLV, tag, False, sendbuf, recvbuf, None, None
        )

    def Ineighbor_alltoallv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_alltoallv`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Neighbor_alltoallv`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call(
            "Ineighbor_alltoallv", NEIGHBOR_ALLTOALLV, tag, True, sendbuf, recvbuf, None, None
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
        return self._call(
            "Neighbor_alltoallw", NEIGHBOR_ALLTOALLW, tag, False, sendbuf, recvbuf, None, None
        )

    def Ineighbor_alltoallw(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start a `Neighbor_alltoallw`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Neighbor_alltoallw`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call(
            "Ineighbor_alltoallw", NEIGHBOR_ALLTOALLW, tag, True, sendbuf, recvbuf, None, None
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
        return self._call(
            "neighbor_allgather", OBJECT_NEIGHBOR_ALLGATHER, tag, False, sendobj, None, None, None
        )

    def ineighbor_allgather(self, sendobj: Any, *, tag: Tag = 0) -> Started:
        """Start a `neighbor_allgather`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `neighbor_allgather`. The objects have been
            copied, so they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `neighbor_allgather`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call(
            "ineighbor_allgather", OBJECT_NEIGHBOR_ALLGATHER, tag, True, sendobj, None, None, None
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
        return self._call(
            "neighbor_alltoall", OBJECT_NEIGHBOR_ALLTOALL, tag, False, sendobj, None, None, None
        )

    def ineighbor_alltoall(self, sendobj: Any, *, tag: Tag = 0) -> Started:
        """Start a `neighbor_alltoall`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `neighbor_alltoall`. The objects have been
            copied, so they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `neighbor_alltoall`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call(
            "ineighbor_alltoall", OBJECT_NEIGHBOR_ALLTOALL, tag, True, sendobj, None, None, None
        )
