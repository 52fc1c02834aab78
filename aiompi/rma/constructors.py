"""The collective calls that create and free a window.

A rank serves its window as soon as it has contributed, since another rank may finish the call and
send a request first.
"""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from aiompi._util.arguments import at_least
from aiompi._util.coroutine import call_coroutine
from aiompi.collectives.plans.constructors import Build, construct, construct_alone
from aiompi.comm.base import CommBase
from aiompi.comm.constructors import Pending, Tag, call_name, mismatch_error, new_context
from aiompi.comm.info import INFO_NULL, hints_of
from aiompi.core.context import Context
from aiompi.core.context_table import derive_id
from aiompi.core.rank import Rank
from aiompi.datatypes.specs import BOTTOM, as_array
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf.memory import C_ORDER, Span, count_of, number_of, order_of
from aiompi.leaf.window import ATOMIC
from aiompi.rma.channel import with_call_name
from aiompi.rma.memory import (
    PAGE,
    ControlPool,
    FileAddress,
    SharedFile,
    check_fits_host,
    map_shared_file,
    subspan,
)
from aiompi.rma.protocol import control_size
from aiompi.rma.state import (
    WIN_FLAVOR_ALLOCATE,
    WIN_FLAVOR_CREATE,
    WIN_FLAVOR_DYNAMIC,
    WIN_FLAVOR_SHARED,
    WindowState,
    header_size,
)

FLAVORS = {
    "Create": WIN_FLAVOR_CREATE,
    "Allocate": WIN_FLAVOR_ALLOCATE,
    "Create_dynamic": WIN_FLAVOR_DYNAMIC,
    "Allocate_shared": WIN_FLAVOR_SHARED,
}
ERRORS_ON_ALL_RANKS = frozenset(
    ErrorClass[name]
    for name in ("BUFFER", "DISP", "INFO", "INFO_VALUE", "NO_MEM", "NOT_SAME", "RMA_SHARED", "SIZE")
)
"""After these errors no rank has a window. After a cancellation or a death, some may."""
ANY_NUMBER = ("SUM", "PROD", "REPLACE", "NO_OP")
INTEGER = (*ANY_NUMBER, "MAX", "MIN", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR")
REQUIRED_ATOMICS = {
    **{f"{u}int{n}": (*INTEGER, "COMPARE_AND_SWAP") for u in ("", "u") for n in (8, 16, 32, 64)},
    **dict.fromkeys(("float32", "float64"), (*ANY_NUMBER, "MAX", "MIN")),
    **dict.fromkeys(("complex64", "complex128"), ANY_NUMBER),
}
"""The operations that a transport must have, if an element type is to have native atomics."""
POOLS: WeakKeyDictionary[Any, ControlPool] = WeakKeyDictionary()
"""By `Rank`."""


def _nothing(*arguments: Any) -> None:
    pass


def span_of(memory: Any, call: str) -> Span:
    """Return all the bytes of a buffer for a window, or raise an argument error."""
    if order_of(memory) == C_ORDER and number_of(memory) >= 0:
        span = Span.__new__(Span)
        span.hold_extent(memory)
        if not span.readonly:
            return span
    try:
        array, _ = as_array(None if memory is BOTTOM else memory, False)
    except MPIError as error:
        raise with_call_name(call, error) from None
    if array.size and not (array.flags.writeable and array.flags.forc):
        raise ArgumentValueError(
            f"{call}: memory is {'not contiguous' if array.flags.writeable else 'read-only'}; "
            "give a whole, writable array or a bytearray",
            ErrorClass.BUFFER,
        )
    return Span(array.ravel("K").view(np.uint8) if array.nbytes else bytearray())


def _dtype_code(memory: Any) -> Any:
    """What other ranks give to ``np.dtype``, or None for a type that is not numpy's own."""
    if order_of(memory) and number_of(memory) >= 0:
        return memory.dtype.char
    dtype = as_array(memory, False)[0].dtype
    return None if dtype.isbuiltin == 2 else dtype.str


def native_atomic_types(hints: dict[str, str], call: str) -> list[str]:
    """The element types that the hint ``native_atomics`` names."""
    elements = sorted(set(hints.get("native_atomics", "").replace(",", " ").split()))
    if unknown := [each for each in elements if each not in REQUIRED_ATOMICS]:
        raise ArgumentValueError(
            f"{call}: native_atomics names {unknown[0]!r}; "
            f"choose from {', '.join(REQUIRED_ATOMICS)}",
            ErrorClass.INFO_VALUE,
        )
    return elements


def has_native_atomics(context: Context, elements: list[str]) -> bool:
    """Whether the transport to each other rank can do every operation on these elements."""
    transports = set()
    for rank in range(context.size):
        if rank != context.rank:
            Rank.of(context).connections.route(context.rank_map.peer(rank))
            transports.add(context.rank_map.peer(rank).transport)
    return len(transports) == 1 and all(
        transport.atomic_limit(element, op)
        for transport in transports
        for element in elements
        for op in REQUIRED_ATOMICS[element]
    )


class WinCreation:
    """One rank's part in one constructor. ``phases`` are its collective calls."""

    def __init__(
        self, name: str, memory: Any, disp_unit: Any, info: Any, comm: Any, tag: Tag
    ) -> None:
        if not isinstance(comm, CommBase):
            raise ArgumentTypeError(f"Win.{name}: comm is {comm!r}; give a Comm", ErrorClass.COMM)
        self.parent = comm._live()
        self.name, self.call = f"Win.{name}", call_name(f"Win.{name}", self.parent)
        if self.parent.both is not None:
            raise ArgumentValueError(
                f"{self.call}: comm is an intercommunicator; Merge it first", ErrorClass.COMM
            )
        self.flavor = FLAVORS[name]
        self.memory, self.disp_unit, self.info = memory, disp_unit, info
        self.window: WindowState | None = None
        self.spacing = 1
        steps: list[tuple[Callable[[int], Any], Build]] = [(self._contribute, self._compare)]
        if self.flavor == WIN_FLAVOR_SHARED:
            steps.append((self._map_file, _nothing))
        self.phases: list[Pending[Any]] = [
            comm._collective(self.name, tag, False, construct, ("a Win constructor", *step))
            for step in steps
        ]

    async def run(self, kind: Any) -> Any:
        """Return a new handle of class ``kind``. After a failure, requests to it get an error."""
        try:
            for phase in self.phases:
                await phase
        except BaseException as error:
            if self.window is not None:
                self.window.close(
                    isinstance(error, MPIError) and error.error_code in ERRORS_ON_ALL_RANKS
                )
            raise
        handle = kind.__new__(kind)
        handle._bind(self.window)
        return handle

    def _contribute(self, seed: int) -> list[Any]:
        parent, call = self.parent, self.call
        hints = {} if self.info is INFO_NULL else hints_of(self.info, f"{call}: info")
        unit = count_of(self.disp_unit)
        if unit < 1:
            unit = at_least(1, self.disp_unit, f"{call}: disp_unit", ErrorClass.DISP)
        elements = native_atomic_types(hints, call) if hints else []
        memory, size, dtype = None, 0, None
        if self.flavor == WIN_FLAVOR_CREATE:
            memory = span_of(self.memory, call)
            size = memory.nbytes
            dtype = _dtype_code(self.memory) if size else None
        elif self.flavor != WIN_FLAVOR_DYNAMIC:
            size = at_least(0, self.memory, f"{call}: size", ErrorClass.SIZE)
            check_fits_host(size, f"{call}: size")
        context = new_context(parent, derive_id(seed), parent.rank_map.members)
        window = self.window = WindowState(context, self.flavor, hints)
        hosts = context.rank_map.hosts()
        has_neighbours = ATOMIC and hosts.count(hosts[context.rank]) > 1
        address = None
        if self.flavor == WIN_FLAVOR_ALLOCATE:
            start = header_size(context.size)
            file = self._new_file(window, start + size)
            window.open(subspan(file.span, start, size), subspan(file.span, 0, start))
            if has_neighbours:
                address = file.address, 0
            else:
                file.close()
        elif self.flavor != WIN_FLAVOR_SHARED:
            address = self._open_own_memory(window, memory, has_neighbours)
        elif context.rank == 0:
            address = self._new_file(window, 0).address, 0
        noncontiguous = hints.get("alloc_shared_noncontig", "").strip().lower() == "true"
        wants_native = bool(elements) and self.flavor != WIN_FLAVOR_SHARED
        native = wants_native and has_native_atomics(parent, elements)
        return [self.name, size, unit, address, elements, native, noncontiguous, dtype]

    def _open_own_memory(
        self, window: WindowState, memory: Span | None, has_neighbours: bool
    ) -> tuple[FileAddress, int] | None:
        """Open a window over the program's memory. Return where its control words are shared."""
        nbytes, owner = control_size(self.parent.size), self.parent.owner
        if has_neighbours:
            pool = POOLS.get(owner) or POOLS.setdefault(owner, ControlPool())
            try:
                window.pooled = pool, pool.take(nbytes)
            except OSError:  # such as at the limit of open files; requests still work
                window.pooled = None
        if window.pooled is None:
            window.open(memory, Span(bytearray(nbytes)))
            return None
        file, offset, control = window.pooled[1]
        window.open(memory, control)
        return file, offset

    def _new_file(self, window: WindowState, nbytes: int) -> SharedFile:
        try:
            window.file = SharedFile(nbytes)
        except OSError as error:
            raise MPIError(
                f"{self.call}: {nbytes} bytes can't be allocated: {error}", ErrorClass.NO_MEM
            ) from error
        return window.file

    def _compare(self, seed: int, contributions: list[Any]) -> None:
        window, first = self.window, contributions[0]
        assert window is not None
        for what, place in ("called", 0), ("gave native_atomics", 4):
            for rank, each in enumerate(contributions):
                if each[place] != first[place]:
                    text = f"rank 0 {what} {first[place]}, but rank {rank} {what} {each[place]}"
                    raise mismatch_error(self.name, text)
        sizes, units, addresses, dtypes = [], [], [], []
        all_native = all_noncontiguous = True
        for each in contributions:
            _, size, unit, address, _, native, noncontiguous, dtype = each
            sizes.append(size)
            units.append(unit)
            addresses.append(address)
            dtypes.append(dtype)
            all_native &= native
            all_noncontiguous &= noncontiguous
        window.sizes, window.units = sizes, units
        window.addresses, window.dtypes = addresses, dtypes
        window.native_elements = frozenset(first[4])
        window.native_atomics = all_native
        self.spacing = PAGE if all_noncontiguous else 1
        hosts = self.parent.rank_map.hosts()
        if self.flavor == WIN_FLAVOR_SHARED and len(set(hosts)) > 1:
            remote = [host == hosts[0] for host in hosts].index(False)
            raise MPIError(
                f"{self.call}: ranks 0 and {remote} are on different hosts; give a communicator "
                "from Split_type(COMM_TYPE_SHARED)",
                ErrorClass.RMA_SHARED,
            )

    def _starts(self, window: WindowState) -> list[int]:
        """The offset of each rank's memory in the shared file, and then the file's size."""
        ranks = len(window.sizes)
        starts = [-(-ranks * control_size(ranks) // PAGE) * PAGE]
        for size in window.sizes:
            starts.append(starts[-1] + -(-size // self.spacing) * self.spacing)
        return starts

    def _map_file(self, seed: int) -> None:
        """Map the file of rank 0. Every rank gives it the same length, so none waits for that."""
        window = self.window
        assert window is not None
        assert window.addresses[0] is not None
        control_bytes, starts = control_size(len(window.sizes)), self._starts(window)
        check_fits_host(starts[-1], f"{self.call}: the sum of the sizes")
        process, descriptor, name, _ = window.addresses[0][0]
        try:
            if window.file is None:
                whole = map_shared_file((process, descriptor, name, starts[-1]), True)
            else:
                window.file.resize(starts[-1])
                whole = window.file.span
        except OSError as error:
            raise MPIError(
                f"{self.call}: the memory of rank 0 can't be mapped: {error}", ErrorClass.RMA_SHARED
            ) from error
        parts = [
            (
                subspan(whole, starts[rank], size),
                subspan(whole, rank * control_bytes, control_bytes),
            )
            for rank, size in enumerate(window.sizes)
        ]
        window.mapped.update(enumerate(parts))
        memory, control = parts[self.parent.rank]
        window.open(memory, control)


def free_call(handle: Any, window: WindowState) -> Coroutine[Any, Any, None]:
    """The coroutine of `Win.Free`. It keeps ``handle``, so that the window is not dropped."""
    collective = _free_collective(window)
    body = partial(_free, handle, window, collective)
    return call_coroutine("Win.Free", body, collective.close, partial(_close_alone, window))


def free_alone(window: WindowState) -> None:
    """Free the window on this rank, and fail the others' `Win.Free`."""
    if window.context.engine.thread:
        _free_collective(window).close()
    _close_alone(window)


def _free_collective(window: WindowState) -> Coroutine[Any, Any, Any]:
    arguments = "Win.Free", _nothing, _nothing
    return window.comm._collective("Win.Free", 0, False, construct_alone, arguments)


async def _free(handle: Any, window: WindowState, collective: Coroutine[Any, Any, Any]) -> None:
    busy = [queue for queue in window.queues if not queue.idle or queue.unconfirmed]
    if busy and (rest := window.flush("Free", busy, True)) is not None:
        await rest
    window.check_no_rank_died("Free")
    await collective
    window.close(True)


def _close_alone(window: WindowState) -> None:
    if not window.freed:
        Rank.of(window.context).contexts.dropped.append(window.abandon)
        window.close(False)
