# cython: binding=True
"""The scans of `Intracomm`."""

from typing import Any

from aiompi.collectives.fingerprint import KIND
from aiompi.comm.base import CommBase
from aiompi.comm.collectives import Done, Function, Started, Tag, Value
from aiompi.ops.op import SUM, Op

SCAN = KIND["Scan"]
OBJECT_SCAN = KIND["scan"]
EXSCAN = KIND["Exscan"]
OBJECT_EXSCAN = KIND["exscan"]


class CommScans(CommBase):
    """The prefix reductions, which an intercommunicator does not have."""

    def Scan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Done:
        """Combine the elements of the ranks up to and including this one.

        Args:
            sendbuf: This rank's elements: a buffer spec; see `Comm`. With `IN_PLACE` they are taken
                from `recvbuf`.
            recvbuf: A writable buffer spec with the same element type and count.
            op: A predefined `Op` that suits the element type, or one from `Op.Create`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, operation, element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Scan", SCAN, tag, False, sendbuf, recvbuf, op, None)

    def Iscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Started:
        """Start a `Scan`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Scan`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Iscan", SCAN, tag, True, sendbuf, recvbuf, op, None)

    def scan(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Value:
        """Combine the objects of the ranks up to and including this one, in rank order.

        Args:
            sendobj: This rank's object.
            op: An `Op`, or any associative function of two arguments. It must not communicate.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Returns:
            The result for this rank.

        Raises:
            MismatchError: The ranks differ in their call or operation.
            MPIError: An argument is bad, or the call failed on another rank; see `Allreduce`. Or an
                object can't be sent, or can't be decoded: the error's `source` is then its sender.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._call("scan", OBJECT_SCAN, tag, False, sendobj, op, None, None)

    def iscan(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Started:
        """Start a `scan`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `scan`. The objects have been copied, so
            they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `scan`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("iscan", OBJECT_SCAN, tag, True, sendobj, op, None, None)

    def Exscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Done:
        """Combine the elements of the ranks before this one.

        Args:
            sendbuf: This rank's elements: a buffer spec; see `Comm`. With `IN_PLACE` they are taken
                from `recvbuf`.
            recvbuf: A writable buffer spec with the same element type and count. That of rank 0 is
                left unchanged, and may be None.
            op: A predefined `Op` that suits the element type, or one from `Op.Create`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, operation, element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Exscan", EXSCAN, tag, False, sendbuf, recvbuf, op, None)

    def Iexscan(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Started:
        """Start an `Exscan`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Exscan`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Iexscan", EXSCAN, tag, True, sendbuf, recvbuf, op, None)

    def exscan(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Value:
        """Combine the objects of the ranks before this one, in rank order.

        Args:
            sendobj: This rank's object.
            op: An `Op`, or any associative function of two arguments. It must not communicate.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Returns:
            The result for this rank, or None on rank 0.

        Raises:
            MismatchError: The ranks differ in their call or operation.
            MPIError: An argument is bad, or the call failed on another rank; see `Allreduce`. Or an
                object can't be sent, or can't be decoded: the error's `source` is then its sender.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._call("exscan", OBJECT_EXSCAN, tag, False, sendobj, op, None, None)

    def iexscan(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Started:
        """Start an `exscan`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `exscan`. The objects have been copied, so
            they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `exscan`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("iexscan", OBJECT_EXSCAN, tag, True, sendobj, op, None, None)
