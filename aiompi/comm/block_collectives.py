"""The collectives of `Comm` in which each rank has a block of its own."""

from typing import Any

from aiompi.collectives import plans
from aiompi.comm.base import CommBase
from aiompi.comm.collectives import Done, Started, Tag, Value
from aiompi.ops.op import SUM, Op


class CommBlocks(CommBase):
    """They match, fail and are cancelled as `CommCollectives` says.

    A buffer with a block for each rank is ``buf`` or ``[buf, count of one block, datatype]``; in a
    v form, ``[buf, counts, displacements, datatype]``.
    """

    def Gather(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Done:
        """Collect an equal block from each rank at the root."""
        return self._collective(
            "Gather", tag, False, plans.gather.gather_equal, (sendbuf, recvbuf, root)
        )

    def Igather(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `Gather`."""
        return self._collective(
            "Igather", tag, True, plans.gather.gather_equal, (sendbuf, recvbuf, root)
        )

    def Gatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Done:
        """Collect a block of any length from each rank at the root."""
        return self._collective(
            "Gatherv", tag, False, plans.gather.gather_blocks, (sendbuf, recvbuf, root)
        )

    def Igatherv(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `Gatherv`."""
        return self._collective(
            "Igatherv", tag, True, plans.gather.gather_blocks, (sendbuf, recvbuf, root)
        )

    def gather(self, sendobj: Any, root: int = 0, *, tag: Tag = 0) -> Value:
        """Return the list of all ranks' objects at the root; elsewhere None."""
        return self._collective("gather", tag, False, plans.gather.gather_objects, (sendobj, root))

    def igather(self, sendobj: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `gather`."""
        return self._collective("igather", tag, True, plans.gather.gather_objects, (sendobj, root))

    def Scatter(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Done:
        """Give each rank an equal block of the root's ``sendbuf``."""
        return self._collective(
            "Scatter", tag, False, plans.gather.scatter_equal, (sendbuf, recvbuf, root)
        )

    def Iscatter(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `Scatter`."""
        return self._collective(
            "Iscatter", tag, True, plans.gather.scatter_equal, (sendbuf, recvbuf, root)
        )

    def Scatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Done:
        """Give each rank a block of any length of the root's ``sendbuf``."""
        return self._collective(
            "Scatterv", tag, False, plans.gather.scatter_blocks, (sendbuf, recvbuf, root)
        )

    def Iscatterv(self, sendbuf: Any, recvbuf: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `Scatterv`."""
        return self._collective(
            "Iscatterv", tag, True, plans.gather.scatter_blocks, (sendbuf, recvbuf, root)
        )

    def scatter(self, sendobj: Any = None, root: int = 0, *, tag: Tag = 0) -> Value:
        """Return this rank's item of the root's sequence."""
        return self._collective(
            "scatter", tag, False, plans.gather.scatter_objects, (sendobj, root)
        )

    def iscatter(self, sendobj: Any = None, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `scatter`."""
        return self._collective(
            "iscatter", tag, True, plans.gather.scatter_objects, (sendobj, root)
        )

    def Allgather(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Collect an equal block from each rank, on every rank."""
        return self._collective(
            "Allgather", tag, False, plans.alltoall.allgather_equal, (sendbuf, recvbuf)
        )

    def Iallgather(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start an `Allgather`."""
        return self._collective(
            "Iallgather", tag, True, plans.alltoall.allgather_equal, (sendbuf, recvbuf)
        )

    def Allgatherv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Collect a block of any length from each rank, on every rank."""
        return self._collective(
            "Allgatherv", tag, False, plans.alltoall.allgather_blocks, (sendbuf, recvbuf)
        )

    def Iallgatherv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start an `Allgatherv`."""
        return self._collective(
            "Iallgatherv", tag, True, plans.alltoall.allgather_blocks, (sendbuf, recvbuf)
        )

    def allgather(self, sendobj: Any, *, tag: Tag = 0) -> Value:
        """Return the list of all ranks' objects."""
        return self._collective(
            "allgather", tag, False, plans.alltoall.exchange_objects, ("allgather", sendobj)
        )

    def iallgather(self, sendobj: Any, *, tag: Tag = 0) -> Started:
        """Start an `allgather`."""
        return self._collective(
            "iallgather", tag, True, plans.alltoall.exchange_objects, ("allgather", sendobj)
        )

    def Alltoall(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """Send each rank an equal block, and receive one from each."""
        return self._collective(
            "Alltoall", tag, False, plans.alltoall.alltoall_equal, (sendbuf, recvbuf)
        )

    def Ialltoall(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start an `Alltoall`."""
        return self._collective(
            "Ialltoall", tag, True, plans.alltoall.alltoall_equal, (sendbuf, recvbuf)
        )

    def Alltoallv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """As `Alltoall`, with blocks of any length."""
        return self._collective(
            "Alltoallv", tag, False, plans.alltoall.alltoall_blocks, ("Alltoallv", sendbuf, recvbuf)
        )

    def Ialltoallv(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start an `Alltoallv`."""
        return self._collective(
            "Ialltoallv", tag, True, plans.alltoall.alltoall_blocks, ("Alltoallv", sendbuf, recvbuf)
        )

    def Alltoallw(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Done:
        """As `Alltoallv`, with a datatype for each block and displacements in bytes."""
        return self._collective(
            "Alltoallw", tag, False, plans.alltoall.alltoall_blocks, ("Alltoallw", sendbuf, recvbuf)
        )

    def Ialltoallw(self, sendbuf: Any, recvbuf: Any, *, tag: Tag = 0) -> Started:
        """Start an `Alltoallw`."""
        return self._collective(
            "Ialltoallw", tag, True, plans.alltoall.alltoall_blocks, ("Alltoallw", sendbuf, recvbuf)
        )

    def alltoall(self, sendobj: Any, *, tag: Tag = 0) -> Value:
        """Send each rank its item of a sequence, and return the list of what they sent."""
        return self._collective(
            "alltoall", tag, False, plans.alltoall.exchange_objects, ("alltoall", sendobj)
        )

    def ialltoall(self, sendobj: Any, *, tag: Tag = 0) -> Started:
        """Start an `alltoall`."""
        return self._collective(
            "ialltoall", tag, True, plans.alltoall.exchange_objects, ("alltoall", sendobj)
        )

    def Reduce_scatter_block(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0
    ) -> Done:
        """Combine all ranks' elements, and give each rank an equal block of the result."""
        return self._collective(
            "Reduce_scatter_block",
            tag,
            False,
            plans.reduce_scatter.in_blocks,
            (sendbuf, recvbuf, op),
        )

    def Ireduce_scatter_block(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0
    ) -> Started:
        """Start a `Reduce_scatter_block`."""
        return self._collective(
            "Ireduce_scatter_block",
            tag,
            True,
            plans.reduce_scatter.in_blocks,
            (sendbuf, recvbuf, op),
        )

    def Reduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM, *, tag: Tag = 0
    ) -> Done:
        """As `Reduce_scatter_block`, by ``recvcounts`` or else the receive buffers' lengths."""
        return self._collective(
            "Reduce_scatter",
            tag,
            False,
            plans.reduce_scatter.by_counts,
            (sendbuf, recvbuf, recvcounts, op),
        )

    def Ireduce_scatter(
        self, sendbuf: Any, recvbuf: Any, recvcounts: Any = None, op: Op = SUM, *, tag: Tag = 0
    ) -> Started:
        """Start a `Reduce_scatter`."""
        return self._collective(
            "Ireduce_scatter",
            tag,
            True,
            plans.reduce_scatter.by_counts,
            (sendbuf, recvbuf, recvcounts, op),
        )
