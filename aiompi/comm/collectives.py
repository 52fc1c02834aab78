# cython: binding=True
"""The barriers, broadcasts and reductions of `Comm`."""

from collections.abc import Callable, Coroutine
from typing import Any

from aiompi.collectives.fingerprint import KIND
from aiompi.comm.base import CommBase
from aiompi.core.requests import Request
from aiompi.ops.op import SUM, Op

Tag = int | str
Done = Coroutine[Any, Any, None]
Value = Coroutine[Any, Any, Any]
Started = Coroutine[Any, Any, Request]
Function = Op | Callable[[Any, Any], Any]

BARRIER = KIND["Barrier"]
BCAST = KIND["Bcast"]
OBJECT_BCAST = KIND["bcast"]
REDUCE = KIND["Reduce"]
OBJECT_REDUCE = KIND["reduce"]
ALLREDUCE = KIND["Allreduce"]
OBJECT_ALLREDUCE = KIND["allreduce"]


class CommCollectives(CommBase):
    """The barriers, broadcasts and reductions. `Allreduce` has the rules for all collectives."""

    def Barrier(self, *, tag: Tag = 0) -> Done:
        """Wait until every rank has made this call.

        Args:
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._call("Barrier", BARRIER, tag, False, None, None, None, None)

    def Ibarrier(self, *, tag: Tag = 0) -> Started:
        """Start a `Barrier`, with the same arguments.

        Returns:
            A `Request` to await.

        If cancelled, or if the request is, the outcome is that of a cancelled `Barrier`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Ibarrier", BARRIER, tag, True, None, None, None, None)

    def barrier(self, *, tag: Tag = 0) -> Done:
        """The same as `Barrier`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._call("barrier", BARRIER, tag, False, None, None, None, None)

    def ibarrier(self, *, tag: Tag = 0) -> Started:
        """Start a `barrier`, with the same arguments.

        Returns:
            A `Request` to await.

        If cancelled, or if the request is, the outcome is that of a cancelled `barrier`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("ibarrier", BARRIER, tag, True, None, None, None, None)

    def Bcast(self, buf: Any, root: int = 0, *, tag: Tag = 0) -> Done:
        """Copy the root's buffer into that of every other rank.

        Args:
            buf: The data at the root, and writable room for it elsewhere: a buffer spec; see
                `Comm`.
            root: The rank that sends. On an intercommunicator it gives `ROOT`, and the rest of its
                group `PROC_NULL`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, root, element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of a receiver's `buf` are then undefined.
        """
        return self._call("Bcast", BCAST, tag, False, buf, root, None, None)

    def Ibcast(self, buf: Any, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `Bcast`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Bcast`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Ibcast", BCAST, tag, True, buf, root, None, None)

    def bcast(self, obj: Any = None, root: int = 0, *, tag: Tag = 0) -> Value:
        """Send the root's object to every rank.

        Args:
            obj: The object, at the root. It is ignored elsewhere.
            root: The rank that sends. On an intercommunicator it gives `ROOT`, and the rest of its
                group `PROC_NULL`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Returns:
            A copy of the object, also at the root. On an intercommunicator, None in the root's
            group.

        Raises:
            MismatchError: The ranks differ in their call or root.
            MPIError: An argument is bad, or the call failed on another rank; see `Allreduce`. Or an
                object can't be sent, or can't be decoded: the error's `source` is then its sender.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._call("bcast", OBJECT_BCAST, tag, False, obj, root, None, None)

    def ibcast(self, obj: Any = None, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `bcast`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `bcast`. The objects have been copied, so
            they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `bcast`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("ibcast", OBJECT_BCAST, tag, True, obj, root, None, None)

    def Reduce(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0, *, tag: Tag = 0
    ) -> Done:
        """Combine the elements of all ranks with `op`, and store the result at the root.

        Args:
            sendbuf: This rank's elements: a buffer spec; see `Comm`. With `IN_PLACE` they are taken
                from `recvbuf`.
            recvbuf: At the root, a writable buffer spec with the same element type and count. Other
                ranks may give None.
            op: A predefined `Op` that suits the element type, or one from `Op.Create`.
            root: The rank that gets the result. On an intercommunicator it gives `ROOT`, and the
                rest of its group `PROC_NULL`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Raises:
            MismatchError: The ranks differ in their call, root, operation, element type or count.
            MPIError: An argument is bad, or the call failed on another rank. See `Allreduce`.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable. The contents of `recvbuf` are then undefined.
        """
        return self._call("Reduce", REDUCE, tag, False, sendbuf, recvbuf, op, root)

    def Ireduce(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0, *, tag: Tag = 0
    ) -> Started:
        """Start a `Reduce`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Reduce`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Ireduce", REDUCE, tag, True, sendbuf, recvbuf, op, root)

    def reduce(self, sendobj: Any, op: Function = SUM, root: int = 0, *, tag: Tag = 0) -> Value:
        """Combine the objects of all ranks in rank order, for the root.

        Args:
            sendobj: This rank's object.
            op: An `Op`, or any associative function of two arguments. It must not communicate.
            root: The rank that gets the result. On an intercommunicator it gives `ROOT`, and the
                rest of its group `PROC_NULL`.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Returns:
            The result at the root, and None elsewhere.

        Raises:
            MismatchError: The ranks differ in their call, root or operation.
            MPIError: An argument is bad, or the call failed on another rank; see `Allreduce`. Or an
                object can't be sent, or can't be decoded: the error's `source` is then its sender.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._call("reduce", OBJECT_REDUCE, tag, False, sendobj, op, root, None)

    def ireduce(self, sendobj: Any, op: Function = SUM, root: int = 0, *, tag: Tag = 0) -> Started:
        """Start a `reduce`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `reduce`. The objects have been copied, so
            they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `reduce`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("ireduce", OBJECT_REDUCE, tag, True, sendobj, op, root, None)

    def Allreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Done:
        """Combine the elements of all ranks with `op`, and store the result on every rank.

        Floating-point results have the same bits on every rank, and timing never changes them.
        Another number of ranks, placement on hosts, length or algorithm may round differently. An
        operation that is not commutative is applied in rank order. On an intercommunicator, each
        group gets the result of the other group.

        Args:
            sendbuf: This rank's elements, as a buffer spec such as `array` or `[array, count,
                datatype]`; see `Comm`. With `IN_PLACE` or None they are taken from `recvbuf`. An
                intercommunicator has no `IN_PLACE`.
            recvbuf: A writable buffer spec with the same element type and count. It must not
                overlap `sendbuf`.
            op: A predefined `Op` that suits the element type, or one from `Op.Create`.
            tag: An int or a str. Calls with one tag match in the order in which they were called,
                not that in which their tasks start. Different tags are independent, so give each
                concurrent task its own. A new tag for each call is fine: about every thousand tags,
                the ranks agree in the background to forget the unused ones. Meanwhile, a call with
                a tag other than 0 may wait until rank 0 has made it too.

        Raises:
            MismatchError: The ranks differ in their call, operation, element type or count.
                Functions from `Op.Create` are compared by their code, if they are plain Python
                functions and the ranks are of one job.
            TypeError: An argument has the wrong type. A bad `tag` raises at once, and nobody knows
                which tag was meant. So later calls raise `MismatchError` among ranks that have had
                different numbers of bad tags, until `Shrink` makes a new communicator.
            ValueError: An argument has a bad value. Like the `TypeError`, it is also an `MPIError`.
            ProcFailedError: A rank that the call depends on has died.
            PeerLeftError: Such a rank has left the job.
            RevokedError: The communicator has been revoked.
            MPIError: The call failed or was cancelled on another rank; the text says why. An error
                that `op` raises is raised as it is on that rank.

        If cancelled, even before it has run, every other rank gets the right result or an
        `MPIError`. The communicator stays usable, as it does after a mismatch or a bad argument.
        After cancellation or an error, the contents of `recvbuf` are undefined, also with
        `IN_PLACE`.

        These rules hold for all collectives. Ranks may see different outcomes: one that only sends,
        such as the root of a small `Bcast`, can finish before it learns of a mismatch. If no rank's
        call has failed, the rank that gets the unexpected message raises `MismatchError` at the end
        of its next collective on this communicator, or else when it leaves the job.
        """
        return self._call("Allreduce", ALLREDUCE, tag, False, sendbuf, recvbuf, op, None)

    def Iallreduce(self, sendbuf: Any, recvbuf: Any, op: Op = SUM, *, tag: Tag = 0) -> Started:
        """Start an `Allreduce`, with the same arguments.

        Returns:
            A `Request` to await. Leave the buffers alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Allreduce`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("Iallreduce", ALLREDUCE, tag, True, sendbuf, recvbuf, op, None)

    def allreduce(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Value:
        """Combine the objects of all ranks in rank order, for every rank.

        Args:
            sendobj: This rank's object.
            op: An `Op`, or any associative function of two arguments. It must not communicate.
            tag: An int or a str. Calls with one tag match in the order in which they were called.

        Returns:
            The result. On an intercommunicator, that of the other group.

        Raises:
            MismatchError: The ranks differ in their call or operation.
            MPIError: An argument is bad, or the call failed on another rank; see `Allreduce`. Or an
                object can't be sent, or can't be decoded: the error's `source` is then its sender.

        If cancelled, every other rank gets the right result or an `MPIError`, and the communicator
        stays usable.
        """
        return self._call("allreduce", OBJECT_ALLREDUCE, tag, False, sendobj, op, None, None)

    def iallreduce(self, sendobj: Any, op: Function = SUM, *, tag: Tag = 0) -> Started:
        """Start an `allreduce`, with the same arguments.

        Returns:
            A `Request` to await. Its result is that of `allreduce`. The objects have been copied,
            so they may be changed at once.

        If cancelled, or if the request is, the outcome is that of a cancelled `allreduce`.
        `Request.Cancel` has no effect on a collective.
        """
        return self._call("iallreduce", OBJECT_ALLREDUCE, tag, True, sendobj, op, None, None)
