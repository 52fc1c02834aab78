# cython: binding=True
"""The barriers, broadcasts and reductions of `Comm`."""

from collections.abc import Callable, Coroutine
from typing import Any

from aiompi.collectives.plans.basic import (
    allreduce_buffer,
    barrier,
    broadcast_buffer,
    broadcast_object,
    reduce_buffer,
    reduce_objects,
)
from aiompi.comm.base import CommBase
from aiompi.core.requests import Request
from aiompi.ops.op import SUM, Op

Tag = int | str
Done = Coroutine[Any, Any, None]
Value = Coroutine[Any, Any, Any]
Started = Coroutine[Any, Any, Request]
Function = Op | Callable[[Any, Any], Any]


class CommCollectives(CommBase):
    """Calls with one ``tag`` match in the order in which they were called; tags are independent.

    When one rank cancels a call, or fails in it, every other rank gets the right result or an
    `MPIError`, and the communicator stays usable. The request form of a call on objects takes a
    copy of them before it returns.
    """

    def Barrier(self, *, tag: Tag = 0) -> Done:
        """Wait until every rank has called."""
        return self._call("Barrier", tag, False, barrier, ())

    def Ibarrier(self, *, tag: Tag = 0) -> Started:
        """Start a `Barrier`."""
        return self._call("Ibarrier", tag, True, barrier, ())

    def barrier(self, *, tag: Tag = 0) -> Done:
        """As `Barrier`."""
        return self._call("barrier", tag, False, barrier, ())

    def ibarrier(self, *, tag: Tag = 0) -> Started:
        """As `Ibarrier`."""
        return self._call("ibarrier", tag, True, barrier, ())

    def Bcast(self, buf: Any, root: int = 0, *, tag: Tag = 0) -> Done:
        """Fill every rank's buffer from the root's."""
        return self._call("Bcast", tag, False, broadcast_buffer, (buf, root))

    def Ibcast(self, buf: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `Bcast`."""
        return self._call("Ibcast", tag, True, broadcast_buffer, (buf, root))

    def bcast(self, obj: Any = None, root: int = 0, *, tag: Tag = 0) -> Value:
        """Return a copy of the root's object, on every rank."""
        return self._call("bcast", tag, False, broadcast_object, (obj, root))

    def ibcast(self, obj: Any = None, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `bcast`."""
        return self._call("ibcast", tag, True, broadcast_object, (obj, root))

    def Reduce(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0, *, tag: Tag = 0
    ) -> Done:
        """Combine all ranks' elements into the root's ``recvbuf``."""
        return self._call("Reduce", tag, False, reduce_buffer, (sendbuf, recvbuf, op, root))

    def Ireduce(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0, *, tag: Tag = 0
    ) -> Started:
        """Start a `Reduce`."""
        return self._call("Ireduce", tag, True, reduce_buffer, (sendbuf, recvbuf, op, root))

    def reduce(self, sendobj: Any, op: Function = SUM, root: int = 0, *, tag: Tag = 0) -> Value:
        """Return all ranks' objects, combined in rank order, at the root; elsewhere None."""
        return self._call("reduce", tag, False, reduce_objects, ("reduce", sendobj, op, root))

    def ireduce(self, sendobj: Any, op: Function = SUM, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `reduce`."""
        return self._call("ireduce", tag, True, reduce_objects, ("reduce", sendobj, op, root))

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Done:
        """Combine all ranks' elements, with the same bits on every rank."""
        return self._call("Allreduce", tag, False, allreduce_buffer, (sendbuf, recvbuf, op))

    def Iallreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Started:
        """Start an `Allreduce`."""
        return self._call("Iallreduce", tag, True, allreduce_buffer, (sendbuf, recvbuf, op))

    def allreduce(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Value:
        """Return all ranks' objects, combined in rank order."""
        return self._call("allreduce", tag, False, reduce_objects, ("allreduce", sendobj, op))

    def iallreduce(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Started:
        """Start an `allreduce`."""
        return self._call("iallreduce", tag, True, reduce_objects, ("allreduce", sendobj, op))
