"""The methods of `Comm` that make partitioned sends and persistent collectives.

Few programs use them, so each loads its implementation when it is called.
"""

from collections.abc import Coroutine, Sequence
from typing import Any

from aiompi.comm.base import CommBase
from aiompi.comm.collectives import Tag
from aiompi.comm.info import INFO_NULL, Info
from aiompi.comm.persistent import Prequest
from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.datatypes.device import DeviceArrayError
from aiompi.ops.op import SUM, Op

Made = Coroutine[Any, Any, Prequest]


class CommPartitioned(CommBase):
    """The calls that make partitioned sends and receives."""

    def Psend_init(
        self, buf: Any, partitions: int, dest: int, tag: int = 0, info: Info = INFO_NULL
    ) -> Prequest:
        """Make a persistent send whose buffer is sent in parts, each as soon as it is ready.

        After each `Prequest.Start`, mark every partition once with `Prequest.Pready`, in any order.
        The request is complete when all are marked and the buffer may be changed again.

        It matches one `Precv_init` for as long as both exist, and no other kind of receive. Those
        with the same ranks and tag match in the order in which they were made.

        `Request.Cancel` does nothing to it. After `Request.cancel`, the matching receive gets
        either the whole message or an `MPIError`, and both requests can be started again.

        Args:
            buf: A buffer spec. A count in it is that of one partition.
            partitions: The number of equal parts of the buffer, 1 or more.
            dest: The receiving rank, or ``PROC_NULL``.
            tag: From 0 to 2**63 - 1.
            info: Hints. None of them has an effect.

        Returns:
            An inactive `Prequest`.
        """
        from aiompi.comm.partitioned import SendChannel

        try:
            return Prequest(SendChannel(self, buf, partitions, dest, tag, info))
        except DeviceArrayError:
            from aiompi.comm.device_partitions import DeviceSendChannel
        return Prequest(DeviceSendChannel(self, buf, partitions, dest, tag, info))

    def Precv_init(
        self,
        buf: Any,
        partitions: int,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        info: Info = INFO_NULL,
    ) -> Prequest:
        """Make the persistent receive for a `Psend_init`.

        After each `Prequest.Start`, `Prequest.Parrived` tells which partitions can be read. The
        request is complete when all have arrived. If the sender's buffer has another size or type,
        it raises `TruncateError` or `MismatchError` then, and has written nothing.

        `Request.Cancel` does nothing to it. After `Request.cancel`, the next start receives the
        same message. If a part of that had arrived already, it raises `MPIError` in its place.

        Args:
            buf: A buffer spec. A count in it is that of one partition.
            partitions: The number of equal parts of the buffer. The sender's may differ.
            source: The sending rank, or ``PROC_NULL``. As in MPI, ``ANY_SOURCE`` is refused.
            tag: The sender's tag. As in MPI, ``ANY_TAG`` is refused.
            info: Hints. None of them has an effect.

        Returns:
            An inactive `Prequest`.
        """
        from aiompi.comm.partitioned import ReceiveChannel

        try:
            return Prequest(ReceiveChannel(self, buf, partitions, source, tag, info))
        except DeviceArrayError:
            from aiompi.comm.device_partitions import DeviceReceiveChannel
        return Prequest(DeviceReceiveChannel(self, buf, partitions, source, tag, info))


def _init(
    comm: CommBase, kind: str, info: Info, tag: Tag, specs: tuple[Any, ...], *others: Any
) -> Made:
    from aiompi.comm.persistent_collective import plan_init

    return comm._collective(
        f"{kind}_init", tag, False, plan_init, (comm, kind, info, specs, others)
    )


class CommPersistentCollectives(CommBase):
    """The persistent collectives. `Allreduce_init` has the rules for all of them."""

    def Barrier_init(self, info: Info = INFO_NULL, *, tag: Tag = 0) -> Made:
        """Make a persistent `Barrier`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Barrier", info, tag, ())

    def Bcast_init(self, buf: Any, root: int = 0, info: Info = INFO_NULL, *, tag: Tag = 0) -> Made:
        """Make a persistent `Bcast`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Bcast", info, tag, (buf,), root)

    def Reduce_init(
        self,
        sendbuf: Any,
        recvbuf: Any,
        op: Op = SUM,
        root: int = 0,
        info: Info = INFO_NULL,
        *,
        tag: Tag = 0,
    ) -> Made:
        """Make a persistent `Reduce`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Reduce", info, tag, (sendbuf, recvbuf), op, root)

    def Allreduce_init(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Allreduce`. This call is collective, and waits for the other ranks.

        Each `Prequest.Start` runs the collective on the buffers as they are then. Every rank must
        start it equally often. Ranks may start different persistent collectives in different
        orders. All other arguments are fixed now, so a list of counts may be changed, and a
        `Datatype` or an `Op` may be freed.

        A start that fails or is cancelled acts as `Iallreduce` does, and the request can be started
        again.

        Args:
            sendbuf: As for `Allreduce`.
            recvbuf: As for `Allreduce`.
            op: As for `Allreduce`.
            info: Hints. None of them has an effect.
            tag: Matches this call as it does any collective. The starts need no tag.

        Returns:
            An inactive `Prequest`.

        Raises:
            MPIError: Some rank gave a bad argument, or the ranks' arguments don't match. Counts
                that only two ranks share, as in `Alltoallv`, are compared at each start instead.

        If cancelled, each other rank raises `MPIError`, or gets a request that it must not start.
        """
        return _init(self, "Allreduce", info, tag, (sendbuf, recvbuf), op)

    def Gather_init(
        self, sendbuf: Any, recvbuf: Any, root: int = 0, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Gather`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Gather", info, tag, (sendbuf, recvbuf), root)

    def Gatherv_init(
        self, sendbuf: Any, recvbuf: Any, root: int = 0, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Gatherv`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Gatherv", info, tag, (sendbuf, recvbuf), root)

    def Scatter_init(
        self, sendbuf: Any, recvbuf: Any, root: int = 0, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Scatter`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Scatter", info, tag, (sendbuf, recvbuf), root)

    def Scatterv_init(
        self, sendbuf: Any, recvbuf: Any, root: int = 0, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Scatterv`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Scatterv", info, tag, (sendbuf, recvbuf), root)

    def Allgather_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Allgather`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Allgather", info, tag, (sendbuf, recvbuf))

    def Allgatherv_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Allgatherv`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Allgatherv", info, tag, (sendbuf, recvbuf))

    def Alltoall_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Alltoall`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Alltoall", info, tag, (sendbuf, recvbuf))

    def Alltoallv_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Alltoallv`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Alltoallv", info, tag, (sendbuf, recvbuf))

    def Alltoallw_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Alltoallw`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Alltoallw", info, tag, (sendbuf, recvbuf))

    def Reduce_scatter_block_init(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Reduce_scatter_block`.

        If cancelled, it acts as `Comm.Allreduce_init` does.
        """
        return _init(self, "Reduce_scatter_block", info, tag, (sendbuf, recvbuf), op)

    def Reduce_scatter_init(
        self,
        sendbuf: Any,
        recvbuf: Any,
        recvcounts: Sequence[int] | None = None,
        op: Op = SUM,
        info: Info = INFO_NULL,
        *,
        tag: Tag = 0,
    ) -> Made:
        """Make a persistent `Reduce_scatter`.

        If cancelled, it acts as `Comm.Allreduce_init` does.
        """
        return _init(self, "Reduce_scatter", info, tag, (sendbuf, recvbuf), recvcounts, op)


class CommPersistentScans(CommBase):
    """The persistent scans of `Intracomm`."""

    def Scan_init(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Scan`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Scan", info, tag, (sendbuf, recvbuf), op)

    def Exscan_init(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Exscan`. If cancelled, it acts as `Comm.Allreduce_init` does."""
        return _init(self, "Exscan", info, tag, (sendbuf, recvbuf), op)


class CommPersistentNeighbours(CommBase):
    """The persistent collectives between neighbours in a topology."""

    def Neighbor_allgather_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Neighbor_allgather`.

        If cancelled, it acts as `Comm.Allreduce_init` does.
        """
        return _init(self, "Neighbor_allgather", info, tag, (sendbuf, recvbuf))

    def Neighbor_allgatherv_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Neighbor_allgatherv`.

        If cancelled, it acts as `Comm.Allreduce_init` does.
        """
        return _init(self, "Neighbor_allgatherv", info, tag, (sendbuf, recvbuf))

    def Neighbor_alltoall_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Neighbor_alltoall`.

        If cancelled, it acts as `Comm.Allreduce_init` does.
        """
        return _init(self, "Neighbor_alltoall", info, tag, (sendbuf, recvbuf))

    def Neighbor_alltoallv_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Neighbor_alltoallv`.

        If cancelled, it acts as `Comm.Allreduce_init` does.
        """
        return _init(self, "Neighbor_alltoallv", info, tag, (sendbuf, recvbuf))

    def Neighbor_alltoallw_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL, *, tag: Tag = 0
    ) -> Made:
        """Make a persistent `Neighbor_alltoallw`.

        If cancelled, it acts as `Comm.Allreduce_init` does.
        """
        return _init(self, "Neighbor_alltoallw", info, tag, (sendbuf, recvbuf))
