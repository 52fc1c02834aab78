"""The collectives of `Comm`."""

from collections.abc import Callable, Coroutine
from typing import Any

from aiompi.collectives import plans
from aiompi.comm.facet import Facet
from aiompi.core.requests import Request
from aiompi.datatypes.ops import SUM, Op

Tag = int | str
Done = Coroutine[Any, Any, None]
Value = Coroutine[Any, Any, Any]
Started = Coroutine[Any, Any, Request]
Function = Op | Callable[[Any, Any], Any]


class CommCollectives(Facet):
    """Calls with one ``tag`` match in the order in which they were called; tags are independent.

    When one rank cancels a call, or fails in it, every other rank gets the right result or an
    `MPIError`, and the communicator stays usable.
    """

    def Barrier(self, *, tag: Tag = 0) -> Done:
        """Wait until every rank has called."""
        return self._collective("Barrier", tag, False, plans.barrier, ())

    def barrier(self, *, tag: Tag = 0) -> Done:
        """As `Barrier`."""
        return self._collective("barrier", tag, False, plans.barrier, ())

    def Ibarrier(self, *, tag: Tag = 0) -> Started:
        """Start a `Barrier`."""
        return self._collective("Ibarrier", tag, True, plans.barrier, ())

    def ibarrier(self, *, tag: Tag = 0) -> Started:
        """As `Ibarrier`."""
        return self._collective("ibarrier", tag, True, plans.barrier, ())

    def Bcast(self, buf: Any, root: int = 0, *, tag: Tag = 0) -> Done:
        """Fill every rank's buffer from the root's."""
        return self._collective("Bcast", tag, False, plans.broadcast_buffer, (buf, root))

    def Ibcast(self, buf: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `Bcast`."""
        return self._collective("Ibcast", tag, True, plans.broadcast_buffer, (buf, root))

    def bcast(self, obj: Any = None, root: int = 0, *, tag: Tag = 0) -> Value:
        """Return a copy of the root's object, on every rank."""
        return self._collective("bcast", tag, False, plans.broadcast_object, (obj, root))

    def ibcast(self, obj: Any = None, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `bcast`."""
        return self._collective("ibcast", tag, True, plans.broadcast_object, (obj, root))

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Done:
        """Combine all ranks' elements, with the same bits on every rank."""
        return self._collective(
            "Allreduce", tag, False, plans.allreduce_buffer, (sendbuf, recvbuf, op)
        )

    def Iallreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Started:
        """Start an `Allreduce`."""
        return self._collective(
            "Iallreduce", tag, True, plans.allreduce_buffer, (sendbuf, recvbuf, op)
        )

    def allreduce(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Value:
        """Return all ranks' objects, combined in rank order."""
        return self._collective("allreduce", tag, False, plans.allreduce_object, (sendobj, op))

    def iallreduce(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Started:
        """Start an `allreduce`."""
        return self._collective("iallreduce", tag, True, plans.allreduce_object, (sendobj, op))
