"""Counters, mutexes and the like, shared by the ranks of a communicator.

Their constructors and ``free`` are collective. The shared state is in a window at one rank. A rank
that has to wait receives a message, so it sleeps.
"""

import sys
from array import array
from collections.abc import Callable
from typing import Any, Self, TypeVar

from .. import MPI

__all__ = ["Condition", "Counter", "Mutex", "Semaphore", "Sequential"]

T = TypeVar("T")
_NOBODY = -1
_QUEUED, _GRANTED, _NOTIFIED = range(3)
"""The tags of the messages, which are empty."""


class Sequential:
    """A context that the ranks run one after another, in the order of their ranks."""

    def __init__(self, comm: MPI.Intracomm, tag: int = 0) -> None:
        self.comm = comm
        self.tag = int(tag)

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, *exc: object) -> None:
        self.end()

    def begin(self) -> None:
        """Wait until the rank before this one has called `end`."""
        if self.comm.rank > 0:
            self.comm.Recv(bytearray(), self.comm.rank - 1, self.tag)

    def end(self) -> None:
        """Let the next rank begin."""
        if self.comm.rank + 1 < self.comm.size:
            self.comm.Send(b"", self.comm.rank + 1, self.tag)


class _Cells:
    """An array at ``root`` that every rank changes atomically. ``owner`` is named in errors."""

    def __init__(
        self,
        owner: str,
        values: "array[Any]",
        comm: MPI.Intracomm,
        info: MPI.Info,
        root: int = 0,
    ) -> None:
        self._owner, self._typecode, self._root = owner, values.typecode, root
        size = values.itemsize * len(values) if comm.rank == root else 0
        self._window = MPI.Win.Allocate(size, values.itemsize, info, comm)
        self._window.Lock_all()
        if comm.rank == root:
            self._window.Accumulate(values, root, 0, MPI.REPLACE)
            self._window.Flush(root)
        comm.Barrier()

    def check(self) -> None:
        if not self._window:
            raise RuntimeError(f"{self._owner} already freed")

    def fetch(self, index: int, op: MPI.Op = MPI.NO_OP, value: Any = 0) -> Any:
        """Apply ``op`` to a cell and ``value``, and return what the cell had."""
        self.check()
        given, found = array(self._typecode, [value]), array(self._typecode, [0])
        self._window.Fetch_and_op(given, found, self._root, index, op)
        self._window.Flush(self._root)
        return found[0]

    def swap(self, index: int, expected: int, value: int) -> bool:
        """Set a cell to ``value`` if it has ``expected``, and return whether it had."""
        given, compared, found = (array(self._typecode, [each]) for each in (value, expected, 0))
        self._window.Compare_and_swap(given, compared, found, self._root, index)
        self._window.Flush(self._root)
        return found[0] == expected

    def free(self) -> None:
        if self._window:
            self._window.Unlock_all()
            self._window.Free()


class Counter:
    """Counts like `itertools.count`, and gives each value to one rank. ``root`` holds it."""

    def __init__(
        self,
        start: float = 0,
        step: float = 1,
        *,
        typecode: str = "i",
        comm: MPI.Intracomm = MPI.COMM_SELF,
        info: MPI.Info = MPI.INFO_NULL,
        root: int = 0,
    ) -> None:
        self._step = step
        self._cells = _Cells("counter", array(typecode, [start]), comm, info, root)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.next()

    def next(self, incr: float | None = None) -> Any:
        """Return the value, and add ``incr`` or else the step to it."""
        return self._cells.fetch(0, MPI.SUM, self._step if incr is None else incr)

    def free(self) -> None:
        """Free the counter."""
        self._cells.free()


class Mutex:
    """A lock for ranks, not for threads. Ranks get it in the order in which they asked.

    It is an MCS lock. The shared cell names the last rank in the queue. A rank that joins the
    queue tells the one before it, which later passes the mutex on.
    """

    def __init__(
        self,
        *,
        recursive: bool = False,
        comm: MPI.Intracomm = MPI.COMM_SELF,
        info: MPI.Info = MPI.INFO_NULL,
    ) -> None:
        self._recursive = recursive
        self._count = 0
        self._comm = comm.Dup()
        self._last = _Cells("mutex", array("i", [_NOBODY]), self._comm, info)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *exc: object) -> None:
        self.release()

    def acquire(self, blocking: bool = True) -> bool:
        """Take the mutex, and return True. Without ``blocking``, return False if it is taken."""
        if self.locked():
            if not self._recursive:
                raise RuntimeError("cannot acquire already held mutex")
        elif not blocking:
            if not self._last.swap(0, _NOBODY, self._comm.rank):
                return False
        elif (before := self._last.fetch(0, MPI.REPLACE, self._comm.rank)) != _NOBODY:
            self._comm.Sendrecv(b"", before, _QUEUED, bytearray(), before, _GRANTED)
        self._count += 1
        return True

    def release(self) -> None:
        """Undo one `acquire`."""
        if not self.locked():
            raise RuntimeError("cannot release unheld mutex")
        self._count -= 1
        if not self._count and not self._last.swap(0, self._comm.rank, _NOBODY):
            status = MPI.Status()
            self._comm.Recv(bytearray(), MPI.ANY_SOURCE, _QUEUED, status)
            self._comm.Send(b"", status.source, _GRANTED)

    def locked(self) -> bool:
        """Whether this rank holds the mutex."""
        return self.count() > 0

    def count(self) -> int:
        """How many times this rank holds the mutex."""
        self._last.check()
        return self._count

    def free(self) -> None:
        """Release the mutex if this rank holds it, and free it."""
        if self._count:
            self._release_fully()
        self._last.free()
        self._comm.free()

    def _release_fully(self) -> int:
        count, self._count = self._count, 1
        self.release()
        return count


class Condition:
    """A condition variable for ranks, on ``mutex`` or on a new one."""

    def __init__(
        self,
        mutex: Mutex | None = None,
        *,
        recursive: bool = True,
        comm: MPI.Intracomm = MPI.COMM_SELF,
        info: MPI.Info = MPI.INFO_NULL,
    ) -> None:
        self._owns_mutex = mutex is None
        self._mutex = Mutex(recursive=recursive, comm=comm, info=info) if mutex is None else mutex
        self._comm = self._mutex._comm.Dup()
        # A ring of the waiting ranks, and then how many have ever entered it and left it.
        self._entered, self._left = self._comm.size, self._comm.size + 1
        self._cells = _Cells("condition", array("q", [0] * (self._left + 1)), self._comm, info)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *exc: object) -> None:
        self.release()

    def acquire(self, blocking: bool = True) -> bool:
        """Take the mutex."""
        self._cells.check()
        return self._mutex.acquire(blocking)

    def release(self) -> None:
        """Release the mutex."""
        self._cells.check()
        self._mutex.release()

    def locked(self) -> bool:
        """Whether this rank holds the mutex."""
        self._cells.check()
        return self._mutex.locked()

    def wait(self) -> bool:
        """Release the mutex until another rank notifies this one. Returns True."""
        if not self.locked():
            raise RuntimeError("cannot wait on unheld mutex")
        place = self._cells.fetch(self._entered, MPI.SUM, 1) % self._comm.size
        self._cells.fetch(place, MPI.REPLACE, self._comm.rank)
        count = self._mutex._release_fully()
        self._comm.Recv(bytearray(), MPI.ANY_SOURCE, _NOTIFIED)
        for _ in range(count):
            self._mutex.acquire()
        return True

    def wait_for(self, predicate: Callable[[], T]) -> T:
        """Wait until ``predicate()`` is true, and return that value."""
        while not (result := predicate()):
            self.wait()
        return result

    def notify(self, n: int = 1) -> int:
        """Wake at most ``n`` ranks, those that have waited longest, and return their number."""
        if not self.locked():
            raise RuntimeError("cannot notify on unheld mutex")
        first = self._cells.fetch(self._left)
        woken = range(first, min(first + n, self._cells.fetch(self._entered)))
        self._cells.fetch(self._left, MPI.SUM, len(woken))
        for place in woken:
            self._comm.Send(b"", self._cells.fetch(place % self._comm.size), _NOTIFIED)
        return len(woken)

    def notify_all(self) -> int:
        """Wake all waiting ranks, and return their number."""
        return self.notify(sys.maxsize)

    def free(self) -> None:
        """Free the condition variable, and the mutex unless it was given."""
        if self._owns_mutex:
            self._mutex.free()
        self._cells.free()
        self._comm.free()


class Semaphore:
    """A semaphore for ranks. If it is ``bounded``, it can't rise above ``value``."""

    def __init__(
        self,
        value: int = 1,
        *,
        bounded: bool = True,
        comm: MPI.Intracomm = MPI.COMM_SELF,
        info: MPI.Info = MPI.INFO_NULL,
    ) -> None:
        if value < 0:
            raise ValueError("initial value must be non-negative")
        self._bound = value if bounded else None
        self._counter = Counter(value, typecode="q", comm=comm, info=info)
        self._condition = Condition(recursive=False, comm=comm, info=info)

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *exc: object) -> None:
        self.release()

    def acquire(self, blocking: bool = True) -> bool:
        """Take one unit, and return True. Without ``blocking``, return False if there is none."""
        with self._condition:
            while self._counter.next(0) == 0:
                if not blocking:
                    return False
                self._condition.wait()
            self._counter.next(-1)
            return True

    def release(self, n: int = 1) -> None:
        """Give back ``n`` units."""
        if n < 1:
            raise ValueError("increment must be one or more")
        with self._condition:
            if self._bound is not None and self._counter.next(0) + n > self._bound:
                raise ValueError("semaphore released too many times")
            self._counter.next(n)
            self._condition.notify(n)

    def free(self) -> None:
        """Free the semaphore."""
        self._condition.free()
        self._counter.free()
