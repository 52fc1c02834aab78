"""The calls of `File` that read and write.

They differ in where the data go (an offset, this rank's pointer or the shared pointer), in whether
all ranks call, and in how the caller waits. independent.py begins every independent call, and
collective.py every collective one.
"""

from collections.abc import Coroutine
from typing import Any

from aiompi._util.coroutine import call_coroutine
from aiompi.core.requests import Request
from aiompi.core.status import Status, check_status
from aiompi.errors import ErrorClass, MPIError
from aiompi.io.collective import start_access
from aiompi.io.independent import INDIVIDUAL, SHARED, access_call, known, live, named_error
from aiompi.io.operation import awaiting, requesting
from aiompi.io.state import FileState

Done = Coroutine[Any, Any, None]
Started = Coroutine[Any, Any, Request]


class FileAccess:
    """The reads and writes of `File`, which has their common rules."""

    _state: FileState | None

    def _known(self, name: str) -> FileState:
        return known(self._state, name)

    def _live(self, name: str) -> FileState:
        return live(self._state, name)

    def _blocking_all(self, name: str, writing: bool, offset: Any, buf: Any, status: Any) -> Done:
        operation = start_access(live(self._state, name), name, writing, offset, buf, status, True)
        return awaiting(operation, status)

    def _nonblocking_all(self, name: str, writing: bool, offset: Any, buf: Any) -> Started:
        state = live(self._state, name)
        return requesting(start_access(state, name, writing, offset, buf, None, False))

    def _begin(self, call: str, writing: bool, offset: Any, buf: Any) -> Done:
        name = f"{call}_begin"
        state = live(self._state, name)
        state.split = call, start_access(state, name, writing, offset, buf, None, False)
        return call_coroutine(name, state.engine.yield_if_due)

    def _end(self, call: str, status: Any) -> Done:
        name = f"{call}_end"
        state = live(self._state, name)
        check_status(status)
        if state.split is None or state.split[0] != call:
            error = MPIError(f"there was no {call}_begin", ErrorClass.IO)
            raise named_error(state, name, error)
        operation, state.split = state.split[1], None
        return awaiting(operation, status)

    def Read_at(self, offset: int, buf: Any, status: Status | None = None) -> Done:
        """Read into `buf` from an offset in the view. No file pointer moves.

        A read that meets the end of the file is no error. The rest of `buf` stays unchanged.

        Args:
            offset: Where to start, in etypes.
            buf: A writable buffer spec; see `Comm`. It must hold a whole number of etypes.
            status: A `Status` that gets the count of what was read.

        Raises:
            MPIError: An argument is bad, or the file can't be read.

        If cancelled, the call waits for the system call in progress. The contents of `buf` are then
        undefined.
        """
        return access_call(self._state, "Read_at", False, offset, buf, status, False)

    def Read(self, buf: Any, status: Status | None = None) -> Done:
        """As `Read_at`, at this rank's file pointer, which moves past the data.

        If cancelled, it acts as `Read_at` does, and the pointer has moved.
        """
        return access_call(self._state, "Read", False, INDIVIDUAL, buf, status, False)

    def Read_shared(self, buf: Any, status: Status | None = None) -> Done:
        """As `Read_at`, at the shared file pointer, which moves past the whole of `buf`.

        All ranks must have the same view. Calls of different ranks get disjoint parts of the file,
        in no fixed order. They need no help from other ranks.

        If cancelled, it acts as `Read_at` does, and the pointer may have moved.
        """
        return access_call(self._state, "Read_shared", False, SHARED, buf, status, False)

    def Iread_at(self, offset: int, buf: Any) -> Started:
        """Start a `Read_at`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Read_at`.
        """
        return access_call(self._state, "Iread_at", False, offset, buf, None, True)

    def Iread(self, buf: Any) -> Started:
        """Start a `Read`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Read`.
        """
        return access_call(self._state, "Iread", False, INDIVIDUAL, buf, None, True)

    def Iread_shared(self, buf: Any) -> Started:
        """Start a `Read_shared`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Read_shared`.
        """
        return access_call(self._state, "Iread_shared", False, SHARED, buf, None, True)

    def Read_at_all(self, offset: int, buf: Any, status: Status | None = None) -> Done:
        """As `Read_at`, with every rank calling. Interleaved data become a few large reads.

        Raises:
            MPIError: On every rank, if the call fails on any.

        If cancelled, each other rank completes or gets an `MPIError`, and the file stays usable.
        The contents of `buf` are undefined. Once all ranks have begun to exchange data, cancelling
        waits for the rounds in progress.
        """
        return self._blocking_all("Read_at_all", False, offset, buf, status)

    def Read_all(self, buf: Any, status: Status | None = None) -> Done:
        """As `Read`, with every rank calling. See `Read_at_all`.

        If cancelled, it acts as `Read_at_all` does, and the pointer has moved.
        """
        return self._blocking_all("Read_all", False, INDIVIDUAL, buf, status)

    def Read_ordered(self, buf: Any, status: Status | None = None) -> Done:
        """As `Read_shared`, with every rank calling. The ranks' data lie in rank order.

        If cancelled, it acts as `Read_at_all` does, and the pointer moves all the same.
        """
        return self._blocking_all("Read_ordered", False, SHARED, buf, status)

    def Iread_at_all(self, offset: int, buf: Any) -> Started:
        """Start a `Read_at_all`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Read_at_all`.
        """
        return self._nonblocking_all("Iread_at_all", False, offset, buf)

    def Iread_all(self, buf: Any) -> Started:
        """Start a `Read_all`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Read_all`.
        """
        return self._nonblocking_all("Iread_all", False, INDIVIDUAL, buf)

    def Read_at_all_begin(self, offset: int, buf: Any) -> Done:
        """Start a `Read_at_all` of `buf` at `offset`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Read_at_all_end`.
        """
        return self._begin("Read_at_all", False, offset, buf)

    def Read_at_all_end(self, buf: Any, status: Status | None = None) -> Done:
        """Wait for the `Read_at_all_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Read_at_all` does.
        """
        return self._end("Read_at_all", status)

    def Read_all_begin(self, buf: Any) -> Done:
        """Start a `Read_all` of `buf`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Read_all_end`.
        """
        return self._begin("Read_all", False, INDIVIDUAL, buf)

    def Read_all_end(self, buf: Any, status: Status | None = None) -> Done:
        """Wait for the `Read_all_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Read_all` does.
        """
        return self._end("Read_all", status)

    def Read_ordered_begin(self, buf: Any) -> Done:
        """Start a `Read_ordered` of `buf`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Read_ordered_end`.
        """
        return self._begin("Read_ordered", False, SHARED, buf)

    def Read_ordered_end(self, buf: Any, status: Status | None = None) -> Done:
        """Wait for the `Read_ordered_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Read_ordered` does.
        """
        return self._end("Read_ordered", status)

    def Write_at(self, offset: int, buf: Any, status: Status | None = None) -> Done:
        """Write `buf` at an offset in the view. No file pointer moves.

        Args:
            offset: Where to start, in etypes.
            buf: A buffer spec; see `Comm`. Its data must be a whole number of etypes.
            status: A `Status` that gets the count.

        Raises:
            MPIError: An argument is bad, or not all of the data could be written.

        If cancelled, the call waits for the system call in progress. A first part of the data may
        have been written, and nothing is written later.
        """
        return access_call(self._state, "Write_at", True, offset, buf, status, False)

    def Write(self, buf: Any, status: Status | None = None) -> Done:
        """As `Write_at`, at this rank's file pointer, which moves past the data.

        If cancelled, it acts as `Write_at` does, and the pointer has moved.
        """
        return access_call(self._state, "Write", True, INDIVIDUAL, buf, status, False)

    def Write_shared(self, buf: Any, status: Status | None = None) -> Done:
        """As `Write_at`, at the shared file pointer, which moves past the whole of `buf`.

        All ranks must have the same view. Calls of different ranks get disjoint parts of the file,
        in no fixed order. They need no help from other ranks.

        If cancelled, it acts as `Write_at` does, and the pointer may have moved.
        """
        return access_call(self._state, "Write_shared", True, SHARED, buf, status, False)

    def Iwrite_at(self, offset: int, buf: Any) -> Started:
        """Start a `Write_at`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Write_at`.
        """
        return access_call(self._state, "Iwrite_at", True, offset, buf, None, True)

    def Iwrite(self, buf: Any) -> Started:
        """Start a `Write`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Write`.
        """
        return access_call(self._state, "Iwrite", True, INDIVIDUAL, buf, None, True)

    def Iwrite_shared(self, buf: Any) -> Started:
        """Start a `Write_shared`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Write_shared`.
        """
        return access_call(self._state, "Iwrite_shared", True, SHARED, buf, None, True)

    def Write_at_all(self, offset: int, buf: Any, status: Status | None = None) -> Done:
        """As `Write_at`, with every rank calling. Interleaved data become a few large writes.

        Raises:
            MPIError: On every rank, if the call fails on any.

        If cancelled, each other rank completes or gets an `MPIError`, and the file stays usable.
        Some of any rank's data may have been written, and none of this rank's is written later.
        Once all ranks have begun to exchange data, cancelling waits for the rounds in progress.
        """
        return self._blocking_all("Write_at_all", True, offset, buf, status)

    def Write_all(self, buf: Any, status: Status | None = None) -> Done:
        """As `Write`, with every rank calling. See `Write_at_all`.

        If cancelled, it acts as `Write_at_all` does, and the pointer has moved.
        """
        return self._blocking_all("Write_all", True, INDIVIDUAL, buf, status)

    def Write_ordered(self, buf: Any, status: Status | None = None) -> Done:
        """As `Write_shared`, with every rank calling. The ranks' data lie in rank order.

        If cancelled, it acts as `Write_at_all` does, and the pointer moves all the same.
        """
        return self._blocking_all("Write_ordered", True, SHARED, buf, status)

    def Iwrite_at_all(self, offset: int, buf: Any) -> Started:
        """Start a `Write_at_all`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Write_at_all`.
        """
        return self._nonblocking_all("Iwrite_at_all", True, offset, buf)

    def Iwrite_all(self, buf: Any) -> Started:
        """Start a `Write_all`, with the same arguments.

        Returns:
            A `Request` to await. Leave `buf` alone until it is complete.

        If cancelled, or if the request is, the outcome is that of a cancelled `Write_all`.
        """
        return self._nonblocking_all("Iwrite_all", True, INDIVIDUAL, buf)

    def Write_at_all_begin(self, offset: int, buf: Any) -> Done:
        """Start a `Write_at_all` of `buf` at `offset`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Write_at_all_end`.
        """
        return self._begin("Write_at_all", True, offset, buf)

    def Write_at_all_end(self, buf: Any, status: Status | None = None) -> Done:
        """Wait for the `Write_at_all_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Write_at_all` does.
        """
        return self._end("Write_at_all", status)

    def Write_all_begin(self, buf: Any) -> Done:
        """Start a `Write_all` of `buf`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Write_all_end`.
        """
        return self._begin("Write_all", True, INDIVIDUAL, buf)

    def Write_all_end(self, buf: Any, status: Status | None = None) -> Done:
        """Wait for the `Write_all_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Write_all` does.
        """
        return self._end("Write_all", status)

    def Write_ordered_begin(self, buf: Any) -> Done:
        """Start a `Write_ordered` of `buf`. A file can have one such call at a time.

        If cancelled, the access goes on, and still needs its `Write_ordered_end`.
        """
        return self._begin("Write_ordered", True, SHARED, buf)

    def Write_ordered_end(self, buf: Any, status: Status | None = None) -> Done:
        """Wait for the `Write_ordered_begin` that was given `buf`, and fill `status`.

        If cancelled, it acts as `Write_ordered` does.
        """
        return self._end("Write_ordered", status)
