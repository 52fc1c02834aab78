# cython: binding=True
"""The collectives of `Comm` in which each rank has a block of its own."""

from typing import Any

from aiompi.collectives.fingerprint import KIND
from aiompi.comm.base import CommBase
from aiompi.comm.collectives import Done, Started, Tag, Value
from aiompi.ops.op import SUM, Op

GATHER = KIND["Gather"]
GATHERV = KIND["Gatherv"]
OBJECT_GATHER = KIND["gather"]
SCATTER = KIND["Scatter"]
SCATTERV = KIND["Scatterv"]
OBJECT_SCATTER = KIND["scatter"]
ALLGATHER = KIND["Allgather"]
ALLGATHERV = KIND["Allgatherv"]
OBJECT_ALLGATHER = KIND["allgather"]
ALLTOALL = KIND["Alltoall"]
ALLTOALLV = KIND["Alltoallv"]
ALLTOALLW = KIND["Alltoallw"]
OBJECT_ALLTOALL = KIND["alltoall"]
REDUCE_SCATTER_BLOCK = KIND["Reduce_scatter_block"]
REDUCE_SCATTER = KIND["Reduce_scatter"]


class CommBlocks(CommBase):
    """The gathers, scatters, all-to-alls and reduce-scatters."""

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Done:
        """Collect an equal block from each rank at the root, in rank order.

        The blocks of a multidimensional array lie along the axis that fits; see `Comm`.

        Args:
            sendbuf: This rank's block: a buffer spec; see `Comm`. The root may give `IN_PLACE` if
                its block is in `recvbuf` already.
            recvbuf: At the root, room for all blocks: `buf`, or `[buf, count, datatype]` with the
                count of one block. It is ignored elsewhere.
            root: The rank that receives. On an intercommunicator it gives `ROOT`, and the rest of
                its group `PROC_NULL`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, root, element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Gather", GATHER, tag, False, sendbuf, recvbuf, root, None)

    def Igather(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `Gather`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Gather`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Igather", GATHER, tag, True, sendbuf, recvbuf, root, None)

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Done:
        """Collect a block of any length from each rank at the root.

        The blocks of a multidimensional array lie along the axis that fits; see `Comm`.

        Args:
            sendbuf: This rank's block: a buffer spec; see `Comm`. The root may give `IN_PLACE` if
                its block is in `recvbuf` already.
            recvbuf: At the root, room for all blocks: `[buf, counts]`, `[buf, counts,
                displacements, datatype]` or `[buf, (counts, displacements), datatype]`. Counts may
                be zero. Without displacements the blocks lie end to end, and a bare `buf` is
                divided evenly. It is ignored elsewhere.
            root: The rank that receives. On an intercommunicator it gives `ROOT`, and the rest of
                its group `PROC_NULL`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call or root, or a block's sender and receiver
                differ in its element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Gatherv", GATHERV, tag, False, sendbuf, recvbuf, root, None)

    def Igatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `Gatherv`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Gatherv`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Igatherv", GATHERV, tag, True, sendbuf, recvbuf, root, None)

    def gather(self, sendobj: Any, root: int = 0, *, tag: Tag = 0) -> Value:
        """Collect an object from each rank at the root.

        Args:
            sendobj: This rank's object.
            root: The rank that receives. On an intercommunicator it gives `ROOT`, and the rest of
                its group `PROC_NULL`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Returns:
            At the root, a list of copies in rank order. Elsewhere, None.

        Raises:
            MismatchError: The ranks differ in their call or root.
            MPIError: An argument is bad, or the call failed on another rank; see `Allreduce`. Or an
                object can't be sent, or can't be decoded: the error's `source` is then its sender.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._call("gather", OBJECT_GATHER, tag, False, sendobj, root, None, None)

    def igather(self, sendobj: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `gather`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `gather`. The objects have been copied, so
            they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `gather`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("igather", OBJECT_GATHER, tag, True, sendobj, root, None, None)

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Done:
        """Send each rank an equal block of the root's buffer, in rank order.

        The blocks of a multidimensional array lie along the axis that fits; see `Comm`.

        Args:
            sendbuf: At the root, all blocks: `buf`, or `[buf, count, datatype]` with the count of
                one block. It is ignored elsewhere.
            recvbuf: Room for this rank's block: a buffer spec; see `Comm`. The root may give
                `IN_PLACE` to leave its block in `sendbuf`.
            root: The rank that sends. On an intercommunicator it gives `ROOT`, and the rest of its
                group `PROC_NULL`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, root, element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Scatter", SCATTER, tag, False, sendbuf, recvbuf, root, None)

    def Iscatter(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `Scatter`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Scatter`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Iscatter", SCATTER, tag, True, sendbuf, recvbuf, root, None)

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Done:
        """Send each rank a block of any length of the root's buffer.

        The blocks of a multidimensional array lie along the axis that fits; see `Comm`.

        Args:
            sendbuf: At the root, all blocks: `[buf, counts]`, `[buf, counts, displacements,
                datatype]` or `[buf, (counts, displacements), datatype]`. Counts may be zero.
                Without displacements the blocks lie end to end, and a bare `buf` is divided evenly.
                It is ignored elsewhere.
            recvbuf: Room for this rank's block: a buffer spec; see `Comm`. The root may give
                `IN_PLACE` to leave its block in `sendbuf`.
            root: The rank that sends. On an intercommunicator it gives `ROOT`, and the rest of its
                group `PROC_NULL`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call or root, or a block's sender and receiver
                differ in its element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Scatterv", SCATTERV, tag, False, sendbuf, recvbuf, root, None)

    def Iscatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `Scatterv`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Scatterv`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Iscatterv", SCATTERV, tag, True, sendbuf, recvbuf, root, None)

    def scatter(self, sendobj: Any = None, root: int = 0, *, tag: Tag = 0) -> Value:
        """Send each rank one of the root's objects.

        Args:
            sendobj: At the root, an iterable with one object for each rank. None means None for
                each. It is ignored elsewhere.
            root: The rank that sends. On an intercommunicator it gives `ROOT`, and the rest of its
                group `PROC_NULL`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Returns:
            A copy of this rank's object.

        Raises:
            MismatchError: The ranks differ in their call or root.
            MPIError: An argument is bad, or the call failed on another rank; see `Allreduce`. Or an
                object can't be sent, or can't be decoded: the error's `source` is then its sender.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._call("scatter", OBJECT_SCATTER, tag, False, sendobj, root, None, None)

    def iscatter(self, sendobj: Any = None, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `scatter`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `scatter`. The objects have been copied, so
            they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `scatter`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("iscatter", OBJECT_SCATTER, tag, True, sendobj, root, None, None)

    def Allgather(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Collect an equal block from each rank on every rank, in rank order.

        The blocks of a multidimensional array lie along the axis that fits; see `Comm`.

        Args:
            sendbuf: This rank's block: a buffer spec; see `Comm`. Give `IN_PLACE` if it is in
                `recvbuf` already.
            recvbuf: Room for all blocks: `buf`, or `[buf, count, datatype]` with the count of one
                block.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Allgather", ALLGATHER, tag, False, sendbuf, recvbuf, None, None)

    def Iallgather(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start an `Allgather`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Allgather`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Iallgather", ALLGATHER, tag, True, sendbuf, recvbuf, None, None)

    def Allgatherv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Collect a block of any length from each rank on every rank.

        The blocks of a multidimensional array lie along the axis that fits; see `Comm`.

        Args:
            sendbuf: This rank's block: a buffer spec; see `Comm`. Give `IN_PLACE` if it is in
                `recvbuf` already.
            recvbuf: Room for all blocks: `[buf, counts]`, `[buf, counts, displacements, datatype]`
                or `[buf, (counts, displacements), datatype]`. Counts may be zero. Without
                displacements the blocks lie end to end, and a bare `buf` is divided evenly.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, or a block's sender and receiver differ
                in its element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Allgatherv", ALLGATHERV, tag, False, sendbuf, recvbuf, None, None)

    def Iallgatherv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start an `Allgatherv`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Allgatherv`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Iallgatherv", ALLGATHERV, tag, True, sendbuf, recvbuf, None, None)

    def allgather(self, sendobj: Any, *, tag: Tag = 0) -> Value:
        """Collect an object from each rank on every rank.

        Args:
            sendobj: This rank's object.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Returns:
            A list of copies in rank order. On an intercommunicator, those of the other group.

        Raises:
            MismatchError: The ranks differ in their call.
            MPIError: An argument is bad, or the call failed on another rank; see `Allreduce`. Or an
                object can't be sent, or can't be decoded: the error's `source` is then its sender.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._call("allgather", OBJECT_ALLGATHER, tag, False, sendobj, None, None, None)

    def iallgather(self, sendobj: Any, *, tag: Tag = 0) -> Started:
        """Start an `allgather`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `allgather`. The objects have been copied,
            so they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `allgather`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("iallgather", OBJECT_ALLGATHER, tag, True, sendobj, None, None, None)

    def Alltoall(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Send each rank an equal block, and receive one from each.

        The blocks of a multidimensional array lie along the axis that fits; see `Comm`.

        Args:
            sendbuf: A block for each rank: `buf`, or `[buf, count, datatype]` with the count of one
                block. With `IN_PLACE` they are taken from a copy of `recvbuf`, which saves no
                memory.
            recvbuf: Room for a block from each rank, in the same form.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Alltoall", ALLTOALL, tag, False, sendbuf, recvbuf, None, None)

    def Ialltoall(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start an `Alltoall`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Alltoall`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Ialltoall", ALLTOALL, tag, True, sendbuf, recvbuf, None, None)

    def Alltoallv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Send each rank a block of any length, and receive one from each.

        The blocks of a multidimensional array lie along the axis that fits; see `Comm`.

        Args:
            sendbuf: A block for each rank: `[buf, counts]`, `[buf, counts, displacements,
                datatype]` or `[buf, (counts, displacements), datatype]`. Counts may be zero.
                Without displacements the blocks lie end to end, and a bare `buf` is divided evenly.
                With `IN_PLACE` they are taken from a copy of `recvbuf`, which saves no memory.
            recvbuf: Room for a block from each rank, in the same form.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, or a block's sender and receiver differ
                in its element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Alltoallv", ALLTOALLV, tag, False, sendbuf, recvbuf, None, None)

    def Ialltoallv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start an `Alltoallv`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Alltoallv`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Ialltoallv", ALLTOALLV, tag, True, sendbuf, recvbuf, None, None)

    def Alltoallw(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Send each rank a block of any length and datatype, and receive one from each.

        Args:
            sendbuf: A block for each rank: `[buf, counts, displacements, datatypes]`, with
                displacements in bytes. With `IN_PLACE` they are taken from a copy of `recvbuf`,
                which saves no memory.
            recvbuf: Room for a block from each rank, in the same form.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, or a block's sender and receiver differ
                in its element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Alltoallw", ALLTOALLW, tag, False, sendbuf, recvbuf, None, None)

    def Ialltoallw(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start an `Alltoallw`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Alltoallw`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Ialltoallw", ALLTOALLW, tag, True, sendbuf, recvbuf, None, None)

    def alltoall(self, sendobj: Any, *, tag: Tag = 0) -> Value:
        """Send each rank an object, and receive one from each.

        Args:
            sendobj: An iterable with one object for each rank. None means None for each.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Returns:
            A list of the objects for this rank, in the order of their senders.

        Raises:
            MismatchError: The ranks differ in their call.
            MPIError: An argument is bad, or the call failed on another rank; see `Allreduce`. Or an
                object can't be sent, or can't be decoded: the error's `source` is then its sender.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._call("alltoall", OBJECT_ALLTOALL, tag, False, sendobj, None, None, None)

    def ialltoall(self, sendobj: Any, *, tag: Tag = 0) -> Started:
        """Start an `alltoall`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `alltoall`. The objects have been copied, so
            they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `alltoall`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("ialltoall", OBJECT_ALLTOALL, tag, True, sendobj, None, None, None)

    def Reduce_scatter_block(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0
    ) -> Done:
        """Combine the elements of all ranks, and give each rank an equal block of the result.

        The blocks of a multidimensional array lie along the axis that fits; see `Comm`.

        Args:
            sendbuf: This rank's elements, a block for each rank: `buf`, or `[buf, count, datatype]`
                with the count of one block. With `IN_PLACE` they are taken from a copy of
                `recvbuf`, which saves no memory.
            recvbuf: Room for this rank's block: a buffer spec; see `Comm`. With `IN_PLACE` the
                block is stored at its start.
            op: A predefined `Op` that suits the element type, or one from `Op.Create`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, operation, element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call(
            "Reduce_scatter_block", REDUCE_SCATTER_BLOCK, tag, False, sendbuf, recvbuf, op, None
        )

    def Ireduce_scatter_block(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0
    ) -> Started:
        """Start a `Reduce_scatter_block`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled
        `Reduce_scatter_block`. `Request.Cancel` has no effect on a collective.
        """
        return self._call(
            "Ireduce_scatter_block", REDUCE_SCATTER_BLOCK, tag, True, sendbuf, recvbuf, op, None
        )

    def Reduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM, *, tag: Tag = 0
    ) -> Done:
        """Combine the elements of all ranks, and give each rank a block of the given length.

        The blocks of a multidimensional array lie along the axis that fits; see `Comm`.

        Args:
            sendbuf: This rank's elements for all blocks: a buffer spec; see `Comm`. With `IN_PLACE`
                they are taken from a copy of `recvbuf`, which saves no memory.
            recvbuf: Room for this rank's block. With `IN_PLACE` the block is stored at its start.
            recvcounts: The length of each rank's block, the same on all ranks. None means the
                lengths of the receive buffers, and is not allowed with `IN_PLACE`.
            op: A predefined `Op` that suits the element type, or one from `Op.Create`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, operation, element type or counts.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call(
            "Reduce_scatter", REDUCE_SCATTER, tag, False, sendbuf, recvbuf, recvcounts, op
        )

    def Ireduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM, *, tag: Tag = 0
    ) -> Started:
        """Start a `Reduce_scatter`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Reduce_scatter`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call(
            "Ireduce_scatter", REDUCE_SCATTER, tag, True, sendbuf, recvbuf, recvcounts, op
        )
