"""`Win`: creating and freeing a window, and its local calls."""

import asyncio
import logging
import warnings
from collections.abc import Coroutine, Generator
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from aiompi._util.attributes import AttributeMethods, Attributes, KeyvalTable, delete_all
from aiompi._util.call_site import Site, format_site
from aiompi._util.handles import HandleMethods
from aiompi.comm.communicator import COMM_SELF, Intracomm
from aiompi.comm.constructors import Tag
from aiompi.comm.errhandlers import ErrhandlerMethods
from aiompi.comm.group import Group, group_of
from aiompi.comm.info import INFO_NULL, Info, InfoMethods
from aiompi.core.constants import PROC_NULL
from aiompi.core.rank import Rank
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import address_of
from aiompi.rma.constructors import CreationCoroutine, create, free_alone, free_call, span_of
from aiompi.rma.epochs import WinEpochs, check_freeable
from aiompi.rma.exposed import ExposedMemory
from aiompi.rma.state import (
    WIN_BASE,
    WIN_CREATE_FLAVOR,
    WIN_DISP_UNIT,
    WIN_FLAVOR_DYNAMIC,
    WIN_MODEL,
    WIN_SIZE,
    WIN_UNIFIED,
    WindowState,
)

log = logging.getLogger("aiompi")

Handle = TypeVar("Handle", bound="Win")


class WinCoroutine(CreationCoroutine, Coroutine[Any, Any, Handle]):
    """A constructor's coroutine. ``async with`` awaits it, and frees the window afterwards."""

    if TYPE_CHECKING:

        def __await__(self) -> Generator[Any, Any, Handle]: ...

    async def __aenter__(self) -> Handle:
        self.win: Handle = await self
        return self.win

    async def __aexit__(self, *details: Any) -> None:
        await self.win.__aexit__(*details)


class HandleState:
    """Shared by all handles on a window. Once it is dropped, the window is abandoned.

    That happens in this rank's next constructor, since a finaliser may run in any thread.
    """

    def __init__(self, window: WindowState, site: Site) -> None:
        self.window = window
        self.site = site
        self.attributes: Attributes = {}
        """Kept here, since a value may refer to a handle, and the rank keeps the window alive."""

    def __del__(self) -> None:
        window, context = self.window, self.window.context
        if not window.freed and context.engine.thread:
            Rank.of(context).contexts.dropped.append(partial(_abandon_dropped, self))
            warnings.warn(
                f"the window made at {format_site(self.site)} was dropped without Free() on rank "
                f"{context.rank}; it keeps its memory until every rank has dropped it",
                ResourceWarning,
                stacklevel=2,
            )


def _abandon_dropped(state: HandleState) -> None:
    window = state.window
    if window.freed:
        return
    handle = Win()
    handle._window, handle._state = window, state
    try:
        delete_all(handle, state.attributes)
    except Exception:
        log.exception("the delete callback of an attribute of a dropped window raised")
    handle._window = None
    window.abandon()


class Win(WinEpochs, HandleMethods, AttributeMethods, InfoMethods, ErrhandlerMethods):
    """A window: memory on each rank of a communicator that the other ranks can read and write.

    Make one with `Allocate`, `Allocate_shared`, `Create` or `Create_dynamic`. It has its own
    message space, so freeing or revoking the communicator does not affect it. The target makes no
    call for an access, and it may be computing.

    **Epochs.** An operation needs an open epoch on its target. Open one with `Fence`, with `Start`
    and `Post`, or with `Lock`, `locked` or `Lock_all`. An epoch belongs to the rank, not to a task.

    **Operations.** Awaiting `Put` or another operation starts it and returns a request. The request
    may be dropped: the next flush, or the end of the epoch, waits for the operation and raises its
    error. Only these calls guarantee that the target has changed. Cancelling the request releases
    its buffers; none, some or all of the target's elements then change, by the next flush at the
    latest. Both sides take derived datatypes, and data move in slices, with no packed copy of the
    whole. Only its owner knows what a dynamic window has attached, so there a range error comes
    from the request or the next flush.

    A window's incomplete operations hold about 4 MiB, or four operations for each target if that is
    more. Beyond that a call waits for older ones, so a loop needs no flush to save memory. Any loop
    of calls lets other tasks and timeouts run.

    **Paths.** Each origin chooses a path for each target. The results are the same on all paths,
    and ``stats()`` counts them all under ``<transport>.rma.*``.

    - Direct: for the rank's own window, and that of a rank that ``shm`` reaches. Locks and
      synchronisation use words in shared memory. Allocated memory is mapped, and other memory is
      reached by cross-process copies, except to write to noncontiguous items. The target's event
      loop is not needed.
    - Native: for puts and gets of contiguous target data, on a transport with remote memory such as
      ``ofi``. The target must poll for the first access and for locks, and always if the
      provider is software. With a provider that must be polled, short ones go as requests.
    - Requests that the target serves: for everything else.

    A network card's atomics are not atomic with respect to the CPU's, so a window uses them for all
    accumulates or for none. To ask for them, give every rank's constructor the same hint, such as
    ``Info.Create({"native_atomics": "int64,float64"})``. Each accumulate must then be on
    contiguous, aligned elements of those types on another rank, or it raises. Native atomics are
    used if one transport connects all ranks and has every operation for those types.

    **Attributes.** `Get_attr` always has ``WIN_BASE``, ``WIN_SIZE``, ``WIN_DISP_UNIT``,
    ``WIN_CREATE_FLAVOR`` and ``WIN_MODEL``.

    **Lifetime.** The normal end of ``async with`` calls `Free`. If an exception ends the block,
    this rank waits for nobody: it releases its locks and rejects further requests. Another rank's
    `Lock`, `Start`, `Wait`, `Fence` or `Free` that needs this rank then raises. Dropping the last
    handle without `Free` gives a `ResourceWarning`. The rank keeps serving its memory until all
    ranks have dropped the window or are gone. From its next constructor on it holds no lock there,
    and another rank's `Fence` or `Free` raises. Using a freed window raises `MPIError`.

    Args:
        win: A window to make another handle on. Without one, the handle equals ``WIN_NULL``.
    """

    __module__ = "aiompi"
    _keyvals = KeyvalTable("Win", range(WIN_BASE, WIN_MODEL + 1))

    def __init__(self, win: "Win | None" = None) -> None:
        if win is not None and not isinstance(win, Win):
            raise ArgumentTypeError(f"Win: win is {win!r}; give a Win or nothing", ErrorClass.WIN)
        self._window = None if win is None else win._window
        self._state: HandleState | None = None if win is None else win._state

    def _window_or_none(self) -> WindowState | None:
        return None if self._window is None or self._window.freed else self._window

    def _local_window(self, name: str) -> WindowState:
        """The window, for a local call, which any thread may make."""
        return self._window_or_none() or self._live(name)

    def _attributes(self, name: str) -> Attributes:
        self._local_window(name)
        assert self._state is not None
        return self._state.attributes

    def __bool__(self) -> bool:
        return self._window_or_none() is not None

    def __eq__(self, other: object) -> bool:
        return (
            self._window_or_none() is other._window_or_none()
            if isinstance(other, Win)
            else NotImplemented
        )

    def __hash__(self) -> int:
        # `Free` does not change it, so a freed handle can still be removed from a set.
        return id(self._window) >> 4

    def __copy__(self) -> Self:
        return self if self is WIN_NULL else type(self)(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self:
            raise ArgumentValueError(
                f"cannot serialize {self!r}; only a null window can be pickled", ErrorClass.WIN
            )
        return type(self), ()

    def __repr__(self) -> str:
        window = self._window_or_none()
        if window is None:
            return "<aiompi.Win null>"
        context = window.context
        return (
            f"<aiompi.Win of {window.memory.nbytes} bytes, rank {context.rank} of {context.size}>"
        )

    def _bind(self, window: WindowState, site: Site) -> None:
        self._window, self._state = window, HandleState(window, site)

    @classmethod
    def Create(
        cls,
        memory: Any,
        disp_unit: int = 1,
        info: Info = INFO_NULL,
        comm: Intracomm = COMM_SELF,
        *,
        tag: Tag = 0,
    ) -> WinCoroutine[Self]:
        """Create a window over the caller's memory. It is collective.

        If ``memory`` is an array of numbers, an arithmetic or order operation on it raises
        `TypeError` unless its datatype fits that array. A window of bytes or records takes any
        datatype.

        Args:
            memory: A contiguous, writable buffer, or None to expose nothing.
            disp_unit: The bytes in one unit of a displacement into this rank's window.
            info: Hints. See `Win` for ``native_atomics``.
            comm: An intracommunicator. As in mpi4py, the default is ``COMM_SELF``.
            tag: Collective calls with the same tag match in the order in which they were made.

        Returns:
            The window. Await the call, or use it in ``async with`` to free the window after the
            block.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument.

        If cancelled, each other rank gets an `MPIError`, or a window in which access to this rank
        fails.
        """
        return create(WinCoroutine, cls, "Create", memory, disp_unit, info, comm, tag)

    @classmethod
    def Allocate(
        cls,
        size: int,
        disp_unit: int = 1,
        info: Info = INFO_NULL,
        comm: Intracomm = COMM_SELF,
        *,
        tag: Tag = 0,
    ) -> WinCoroutine[Self]:
        """Create a window over new, zeroed memory. It is collective.

        Prefer this to `Create`: ranks on the same host map it, by opening its memfd through
        ``/proc``. Where they cannot, as between containers, they send requests.

        Args:
            size: The bytes to allocate on this rank.
            disp_unit: The bytes in one unit of a displacement into this rank's window.
            info: Hints. See `Win` for ``native_atomics``.
            comm: An intracommunicator. As in mpi4py, the default is ``COMM_SELF``.
            tag: Collective calls with the same tag match in the order in which they were made.

        Returns:
            The window. Await the call, or use it in ``async with`` to free the window after the
            block.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument or cannot allocate the memory.

        If cancelled, each other rank gets an `MPIError`, or a window in which access to this rank
        fails.
        """
        return create(WinCoroutine, cls, "Allocate", size, disp_unit, info, comm, tag)

    @classmethod
    def Allocate_shared(
        cls,
        size: int,
        disp_unit: int = 1,
        info: Info = INFO_NULL,
        comm: Intracomm = COMM_SELF,
        *,
        tag: Tag = 0,
    ) -> WinCoroutine[Self]:
        """Create a window over zeroed memory that all of its ranks map. It is collective.

        Each rank's memory follows that of the rank before it. `Shared_query` returns a view of it.

        Args:
            size: The bytes to allocate for this rank.
            disp_unit: The bytes in one unit of a displacement into this rank's window.
            info: Hints. ``alloc_shared_noncontig=true`` on all ranks starts each rank's memory on a
                new page.
            comm: An intracommunicator. As in mpi4py, the default is ``COMM_SELF``.
            tag: Collective calls with the same tag match in the order in which they were made.

        Returns:
            The window. Await the call, or use it in ``async with`` to free the window after the
            block.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument, the ranks are not on one host,
                or the memory cannot be allocated.

        If cancelled, each other rank gets an `MPIError`, or a window in which access to this rank
        fails.
        """
        return create(WinCoroutine, cls, "Allocate_shared", size, disp_unit, info, comm, tag)

    @classmethod
    def Create_dynamic(
        cls, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF, *, tag: Tag = 0
    ) -> WinCoroutine[Self]:
        """Create a window that has no memory until `Attach` adds some. It is collective.

        Its displacements are addresses, which the owner gets from ``Get_address``.

        Args:
            info: Hints. See `Win` for ``native_atomics``.
            comm: An intracommunicator. As in mpi4py, the default is ``COMM_SELF``.
            tag: Collective calls with the same tag match in the order in which they were made.

        Returns:
            The window. Await the call, or use it in ``async with`` to free the window after the
            block.

        Raises:
            MPIError: On every rank, if any rank gave a bad argument.

        If cancelled, each other rank gets an `MPIError`, or a window in which access to this rank
        fails.
        """
        return create(WinCoroutine, cls, "Create_dynamic", None, 1, info, comm, tag)

    def Free(self) -> Coroutine[Any, Any, None]:
        """Complete all operations and free the window. It is collective.

        Every handle on the window becomes null. Views of its memory stay valid.

        Raises:
            MPIError: If a lock, `Start` or `Post` is open; the window is then not freed. Also if an
                operation failed, or another rank has died or left the window; it is then freed on
                this rank.

        If cancelled, even before it ran, the window is still freed on this rank. Each other rank
        completes or gets an `MPIError`.
        """
        window = self._live("Free")
        check_freeable(window)
        if self._state is not None and self._state.attributes:
            delete_all(self, self._state.attributes)
        return free_call(self, window)

    async def free(self) -> None:
        """The same as `Free`, but does nothing on a null handle.

        If cancelled, the effect is that of cancelling `Free`.
        """
        await (self.Free() if self else asyncio.sleep(0))

    async def __aenter__(self) -> Self:
        self._live("async with")
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Free the window. After an exception, wait for no other rank; their `Free` then fails."""
        window = self._window_or_none()
        try:
            if error is None:
                await self.free()
        finally:
            if window is not None and not window.freed:
                free_alone(window)

    def Attach(self, memory: Any) -> None:
        """Add memory to a dynamic window, which keeps it alive. It is local.

        Args:
            memory: A contiguous, writable buffer.

        Raises:
            MPIError: If the window is not dynamic, or ``memory`` is unsuitable or overlaps attached
                memory.
        """
        exposed, span, call = self._attachment("Attach", memory)
        exposed.attach(span, call)

    def Detach(self, memory: Any) -> None:
        """Remove memory from a dynamic window. It is local.

        Args:
            memory: The buffer that was given to `Attach`.

        Raises:
            MPIError: If the window is not dynamic, or no attached memory begins at that address.
        """
        exposed, span, call = self._attachment("Detach", memory)
        exposed.detach(span, call)

    def _attachment(self, name: str, memory: Any) -> tuple[ExposedMemory, Span, str]:
        window = self._live(name)
        call, exposed = window.call(name), window.handler.exposed
        if exposed is None or not exposed.dynamic:
            raise MPIError(f"{call}: the window is not from Create_dynamic", ErrorClass.RMA_FLAVOR)
        return exposed, span_of(memory, call), call

    def Shared_query(self, rank: int) -> tuple[memoryview, int]:
        """Return a view of another rank's memory, for ``np.frombuffer``. It is local.

        Args:
            rank: A rank of the window, or ``PROC_NULL`` for the first rank that has any memory.

        Returns:
            The view and that rank's displacement unit. The view is empty if this rank cannot map
            the memory. It stays valid after `Free`.

        Raises:
            MPIError: If the window is dynamic, or ``rank`` is out of range.
        """
        window = self._live("Shared_query")
        number = window.context.check_rank("Shared_query", "rank", rank, False)
        if window.flavor == WIN_FLAVOR_DYNAMIC:
            raise MPIError(
                f"{window.call('Shared_query')}: the window is dynamic", ErrorClass.RMA_FLAVOR
            )
        if number == PROC_NULL:
            number = next(filter(window.size_of, range(window.context.size)), 0)
        mapped = window.map(number)
        span = Span(bytearray()) if mapped is None or mapped[0] is None else mapped[0]
        return span.view(0, span.nbytes), window.unit_of(number)

    def tomemory(self) -> memoryview:
        """Return this rank's memory as a view for ``np.frombuffer``. It outlives `Free`."""
        memory = self._local_window("tomemory").memory
        return memory.view(0, memory.nbytes)

    def __buffer__(self, flags: int) -> memoryview:
        return self.tomemory()

    def Get_group(self) -> Group:
        """Return the group of the window's ranks."""
        return group_of(self._local_window("Get_group").context.rank_map)

    @property
    def group(self) -> Group:
        """The group of the window's ranks."""
        return self.Get_group()

    @property
    def group_size(self) -> int:
        """The number of ranks in the window."""
        return self._local_window("group_size").context.size

    @property
    def group_rank(self) -> int:
        """This rank's number in the window."""
        return self._local_window("group_rank").context.rank

    def _read_name(self) -> str:
        window = self._window_or_none()
        return "MPI_WIN_NULL" if window is None else window.name

    def _write_name(self, name: str) -> None:
        self._local_window("Set_name").name = name

    def _hints(self, call: str) -> dict[str, str]:
        return self._local_window(call).hints

    def _errhandler_holder(self, call: str) -> WindowState:
        return self._local_window(call)

    def _predefined_attribute(self, keyval: int) -> int:
        window = self._local_window("Get_attr")
        return {
            WIN_BASE: address_of(window.memory),
            WIN_SIZE: window.memory.nbytes,
            WIN_DISP_UNIT: window.unit_of(window.context.rank),
            WIN_CREATE_FLAVOR: window.flavor,
            WIN_MODEL: WIN_UNIFIED,
        }[keyval]

    @property
    def attrs(self) -> tuple[int, int, int]:
        """The address, the size and the displacement unit of this rank's memory."""
        keys = WIN_BASE, WIN_SIZE, WIN_DISP_UNIT
        base, size, unit = map(self.Get_attr, keys)
        return base, size, unit

    @property
    def flavor(self) -> int:
        """Which constructor made the window: one of ``WIN_FLAVOR_*``."""
        return self._local_window("flavor").flavor

    @property
    def model(self) -> int:
        """``WIN_UNIFIED``: there is only one copy of a window's memory."""
        return int(self.Get_attr(WIN_MODEL))


WIN_NULL = Win()
