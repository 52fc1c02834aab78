"""The parts of mpi4py's `Comm` that are not offered, each with an error that says so."""

from collections.abc import Callable
from typing import Any, NoReturn

from aiompi.comm.base import CommBase
from aiompi.errors import UnsupportedError


def not_offered(what: str, instead: str) -> Callable[..., NoReturn]:
    """A method that only raises."""

    def refuse(*args: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(f"aiompi does not offer {what} yet; {instead}")

    refuse.__doc__ = f"Not offered: {what}."
    return refuse


PERSISTENT = not_offered("persistent collectives", "call the collective, whose steps are cached")
PARTITIONED = not_offered("partitioned communication", "send each part as a message")


class CommUnsupported(CommBase):
    """Names that exist only to say that they are missing."""

    Join = not_offered("Comm.Join", "send a port's name over the socket, and Connect to it")
    Psend_init = Precv_init = PARTITIONED
    Barrier_init = Bcast_init = Reduce_init = Allreduce_init = PERSISTENT
    Gather_init = Gatherv_init = Scatter_init = Scatterv_init = PERSISTENT
    Allgather_init = Allgatherv_init = Scan_init = Exscan_init = PERSISTENT
    Alltoall_init = Alltoallv_init = Alltoallw_init = PERSISTENT
    Neighbor_allgather_init = Neighbor_allgatherv_init = PERSISTENT
    Neighbor_alltoall_init = Neighbor_alltoallv_init = Neighbor_alltoallw_init = PERSISTENT
    Reduce_scatter_init = Reduce_scatter_block_init = PERSISTENT
