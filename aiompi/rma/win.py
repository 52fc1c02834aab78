"""`Win`: making and freeing a window, and all that is local to it."""

import asyncio
import logging
import warnings
from collections.abc import Coroutine
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

from aiompi._util.attributes import AttributeMethods, Attributes, KeyvalTable, delete_all
from aiompi.collectives.plans.constructors import construct_alone
from aiompi.comm.base import CommBase
from aiompi.comm.communicator import COMM_SELF, Intracomm
from aiompi.comm.constructors import Tag, handle_on
from aiompi.comm.errhandlers import ErrhandlerMethods
from aiompi.comm.group import Group, group_of
from aiompi.comm.info import INFO_NULL, Info, InfoMethods
from aiompi.comm.phases import Phases
from aiompi.core.call_site import caller_site, format_site
from aiompi.core.constants import PROC_NULL
from aiompi.core.rank import Rank
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.rma import constants
from aiompi.rma.creating import Construction, span_of
from aiompi.rma.epochs import WinEpochs, check_closed
from aiompi.rma.memory import Exposure, address_of
from aiompi.rma.window import Window

log = logging.getLogger("aiompi")

Handle = TypeVar("Handle", bound="Win")


class Opening(Phases[Handle]):
    """A constructor's coroutine. ``async with`` awaits it, and frees the window afterwards."""

    async def __aenter__(self) -> Handle:
        self.made: Handle = await self
        return self.made

    async def __aexit__(self, *details: Any) -> None:
        await self.made.__aexit__(*details)


class Shared:
    """Held by every handle on a window. Without any, the next constructor gives the window up."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.site = caller_site()
        self.attributes: Attributes = {}
        """Not in the window, which the rank holds: a value may refer to a handle."""

    def __del__(self) -> None:
        window, context = self.window, self.window.context
        if not window.freed and context.engine.thread:
            Rank.of(context).contexts.dropped.append(partial(_give_up_dropped, self))
            warnings.warn(
                f"the window made at {format_site(self.site)} was dropped without Free() on rank "
                f"{context.rank}; it keeps its memory until every rank has dropped it",
                ResourceWarning,
                stacklevel=2,
            )


def _give_up_dropped(shared: Shared) -> None:
    window = shared.window
    if window.freed:
        return
    handle = Win()
    handle._window, handle._shared = window, shared
    try:
        delete_all(handle, shared.attributes)
    except Exception:
        log.exception("the delete callback of an attribute of a dropped window raised")
    handle._window = None
    window.give_up()


class Win(WinEpochs, AttributeMethods, InfoMethods, ErrhandlerMethods):
    """A window: memory of each rank of a communicator that the others can read and write.

    ``Win()`` equals ``WIN_NULL``, and ``Win(win)`` is another handle on ``win``. Constructors are
    collectives of ``comm``. If one is cancelled or fails on some rank, each other rank gets an
    `MPIError`, or a window to which that rank refuses access.
    """

    _keyvals = KeyvalTable("Win", range(constants.WIN_BASE, constants.WIN_MODEL + 1))

    def __init__(self, win: "Win | None" = None) -> None:
        if win is not None and not isinstance(win, Win):
            raise ArgumentTypeError(f"Win: win is {win!r}; give a Win or nothing", ErrorClass.WIN)
        self._window = None if win is None else win._window
        self._shared: Shared | None = None if win is None else win._shared

    def _find(self) -> Window | None:
        return None if self._window is None or self._window.freed else self._window

    def _known(self, name: str) -> Window:
        """The window, for a local question."""
        return self._find() or self._live(name)

    def _attributes(self, name: str) -> Attributes:
        self._known(name)
        assert self._shared is not None
        return self._shared.attributes

    def __bool__(self) -> bool:
        return self._find() is not None

    def __eq__(self, other: object) -> bool:
        return self._find() is other._find() if isinstance(other, Win) else NotImplemented

    def __hash__(self) -> int:
        # `Free` leaves it alone, so that a freed handle can still be taken out of a set.
        return id(self._window) >> 4

    def __copy__(self) -> Self:
        return type(self)(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self:
            raise ArgumentValueError(
                f"cannot serialize {self!r}; only a null window can be pickled", ErrorClass.WIN
            )
        return type(self), ()

    def __repr__(self) -> str:
        window = self._find()
        if window is None:
            return "<aiompi.Win null>"
        context = window.context
        return (
            f"<aiompi.Win of {window.memory.nbytes} bytes, rank {context.rank} of {context.size}>"
        )

    @classmethod
    def _open(cls, construction: Construction) -> Opening[Self]:
        async def body() -> Self:
            handle = cls.__new__(cls)
            handle._window = await construction.run()
            handle._shared = Shared(handle._window)
            return handle

        return Opening(construction.parent, body, *construction.phases)

    @classmethod
    def Create(
        cls,
        memory: Any,
        disp_unit: int = 1,
        info: Info = INFO_NULL,
        comm: Intracomm = COMM_SELF,
        *,
        tag: Tag = 0,
    ) -> Opening[Self]:
        """A window over a contiguous buffer of the caller's, or over nothing for None."""
        return cls._open(Construction("Create", memory, disp_unit, info, comm, tag))

    @classmethod
    def Allocate(
        cls,
        size: int,
        disp_unit: int = 1,
        info: Info = INFO_NULL,
        comm: Intracomm = COMM_SELF,
        *,
        tag: Tag = 0,
    ) -> Opening[Self]:
        """A window over ``size`` new bytes, all zero, which neighbours reach directly."""
        return cls._open(Construction("Allocate", size, disp_unit, info, comm, tag))

    @classmethod
    def Allocate_shared(
        cls,
        size: int,
        disp_unit: int = 1,
        info: Info = INFO_NULL,
        comm: Intracomm = COMM_SELF,
        *,
        tag: Tag = 0,
    ) -> Opening[Self]:
        """As `Allocate`, for ranks of one host. Each rank's memory follows the last one's."""
        return cls._open(Construction("Allocate_shared", size, disp_unit, info, comm, tag))

    @classmethod
    def Create_dynamic(
        cls, info: Info = INFO_NULL, comm: Intracomm = COMM_SELF, *, tag: Tag = 0
    ) -> Opening[Self]:
        """A window without memory until `Attach`. Its displacements are from ``Get_address``."""
        return cls._open(Construction("Create_dynamic", None, 1, info, comm, tag))

    def Free(self) -> Coroutine[Any, Any, None]:
        """Collective: complete all operations, and make every handle on the window null.

        It is refused while a lock, `Start` or `Post` is open. Once it has begun, the window is
        freed on this rank even if the call fails or is cancelled. Views of its memory stay valid.
        """
        window = self._live("Free")
        check_closed(window, "Free", "start", "post", "lock")
        delete_all(self, self._attributes("Free"))
        meeting = _farewell(window)

        async def body() -> None:
            orderly = False
            try:
                busy = [lane for lane in window.lanes if not lane.quiet or lane.unconfirmed]
                await window.flush_lanes("Free", busy, True)
                window.check_whole("Free")
                await meeting
                orderly = True
            finally:
                meeting.close()
                self._close(window, orderly)

        return Phases(window.context, body, meeting)

    async def free(self) -> None:
        """As `Free`, but a null handle is no error."""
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
        """`Free`. After an error it waits for no other rank, whose own `Free` then fails."""
        window = self._find()
        try:
            if error is None:
                await self.free()
        finally:
            if window is not None and not window.freed:
                if window.context.engine.thread:
                    _farewell(window).close()
                self._close(window, False)

    def _close(self, window: Window, orderly: bool) -> None:
        if not (orderly or window.freed):
            Rank.of(window.context).contexts.dropped.append(window.give_up)
        window.close(orderly)

    def Attach(self, memory: Any) -> None:
        """Add a contiguous buffer to a dynamic window, which keeps it alive."""
        exposure, span, call = self._attachment("Attach", memory)
        exposure.attach(span, call)

    def Detach(self, memory: Any) -> None:
        """Undo `Attach`."""
        exposure, span, call = self._attachment("Detach", memory)
        exposure.detach(span, call)

    def _attachment(self, name: str, memory: Any) -> tuple[Exposure, Span, str]:
        window = self._live(name)
        call, exposure = window.call(name), window.server.exposure
        if exposure is None or not exposure.dynamic:
            raise MPIError(f"{call}: the window is not from Create_dynamic", ErrorClass.RMA_FLAVOR)
        return exposure, span_of(memory, call), call

    def Shared_query(self, rank: int) -> tuple[memoryview, int]:
        """A rank's memory and its displacement unit. The view is empty if it is out of reach.

        ``PROC_NULL`` stands for the first rank that has any memory.
        """
        window = self._live("Shared_query")
        number = window.context.check_rank("Shared_query", "rank", rank, False)
        if window.flavor == constants.WIN_FLAVOR_DYNAMIC:
            raise MPIError(
                f"{window.call('Shared_query')}: the window is dynamic", ErrorClass.RMA_FLAVOR
            )
        if number == PROC_NULL:
            number = next((rank for rank, share in enumerate(window.shares) if share.size), 0)
        mapped = window.map(number)
        span = Span(bytearray()) if mapped is None else mapped[0]
        return span.view(0, span.nbytes), window.shares[number].unit

    def tomemory(self) -> memoryview:
        """This rank's memory, as bytes. ``np.frombuffer`` makes an array of it."""
        memory = self._known("tomemory").memory
        return memory.view(0, memory.nbytes)

    def __buffer__(self, flags: int) -> memoryview:
        return self.tomemory()

    def Get_group(self) -> Group:
        """The group of the window's ranks."""
        return group_of(self._known("Get_group").context.roster)

    @property
    def group(self) -> Group:
        """As `Get_group`."""
        return self.Get_group()

    @property
    def group_size(self) -> int:
        """How many ranks the window has."""
        return self._known("group_size").context.size

    @property
    def group_rank(self) -> int:
        """This rank's number in the window."""
        return self._known("group_rank").context.rank

    def _read_name(self) -> str:
        window = self._find()
        return "MPI_WIN_NULL" if window is None else window.properties.name or ""

    def _write_name(self, name: str) -> None:
        self._known("Set_name").properties.name = name

    def _hints(self, call: str) -> dict[str, str]:
        return self._known(call).properties.hints

    def _check_handle(self, call: str) -> None:
        self._known(call)

    def _predefined_attribute(self, keyval: int) -> int:
        window = self._known("Get_attr")
        return {
            constants.WIN_BASE: address_of(window.memory),
            constants.WIN_SIZE: window.memory.nbytes,
            constants.WIN_DISP_UNIT: window.shares[window.context.rank].unit,
            constants.WIN_CREATE_FLAVOR: window.flavor,
            constants.WIN_MODEL: constants.WIN_UNIFIED,
        }[keyval]

    @property
    def attrs(self) -> tuple[int, int, int]:
        """The address, the size and the displacement unit of this rank's memory."""
        keys = constants.WIN_BASE, constants.WIN_SIZE, constants.WIN_DISP_UNIT
        base, size, unit = map(self.Get_attr, keys)
        return base, size, unit

    @property
    def flavor(self) -> int:
        """Which constructor made the window: one of ``WIN_FLAVOR_*``."""
        return self._known("flavor").flavor

    @property
    def model(self) -> int:
        """``WIN_UNIFIED``: there is only one copy of a window's memory."""
        return int(self.Get_attr(constants.WIN_MODEL))


def _farewell(window: Window) -> Coroutine[Any, Any, Any]:
    arguments = ("Win.Free", lambda seed: None, lambda seed, nothing: None)
    comm = handle_on(window.context, CommBase)
    return comm._collective("Win.Free", 0, False, construct_alone, arguments)


WIN_NULL = Win()
