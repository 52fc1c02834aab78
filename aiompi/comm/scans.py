"""The scans of `Intracomm`."""

from typing import Any

from aiompi.collectives.plans.basic import exscan_buffer, reduce_objects, scan_buffer
from aiompi.comm.base import CommBase
from aiompi.comm.collectives import Done, Function, Started, Tag, Value
from aiompi.ops.op import SUM, Op


class CommScans(CommBase):
    """They match, fail and are cancelled as `CommCollectives` says."""

    def Scan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Done:
        """Combine the elements of the ranks up to this one."""
        return self._collective("Scan", tag, False, scan_buffer, (sendbuf, recvbuf, op))

    def Iscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Started:
        """Start a `Scan`."""
        return self._collective("Iscan", tag, True, scan_buffer, (sendbuf, recvbuf, op))

    def scan(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Value:
        """Return the objects of the ranks up to this one, combined in order."""
        return self._collective("scan", tag, False, reduce_objects, ("scan", sendobj, op))

    def iscan(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Started:
        """Start a `scan`."""
        return self._collective("iscan", tag, True, reduce_objects, ("scan", sendobj, op))

    def Exscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Done:
        """Combine the elements of the ranks before this one. Rank 0's ``recvbuf`` is left alone."""
        return self._collective("Exscan", tag, False, exscan_buffer, (sendbuf, recvbuf, op))

    def Iexscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Started:
        """Start an `Exscan`."""
        return self._collective("Iexscan", tag, True, exscan_buffer, (sendbuf, recvbuf, op))

    def exscan(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Value:
        """Return the objects of the ranks before this one, combined in order; on rank 0, None."""
        return self._collective("exscan", tag, False, reduce_objects, ("exscan", sendobj, op))

    def iexscan(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Started:
        """Start an `exscan`."""
        return self._collective("iexscan", tag, True, reduce_objects, ("exscan", sendobj, op))
