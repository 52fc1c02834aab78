"""The collective calls that create and free a window.

A rank serves its window as soon as it has contributed, since another rank may finish the call and
send a request first.
"""

from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from aiompi._util.arguments import at_least
from aiompi._util.call_site import caller_site
from aiompi._util.coroutine import CallCoroutine, InlineCoroutine
from aiompi.collectives.call import Call
from aiompi.collectives.plans.constructors import Constructor, run_constructor
from aiompi.comm.base import CommBase
from aiompi.comm.constructors import Tag, call_name, mismatch_error, new_context
from aiompi.comm.info import INFO_NULL, hints_of
from aiompi.core.context import Context
from aiompi.core.context_table import child_id
from aiompi.core.rank import Rank
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.specs import BOTTOM, as_array
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf.memory import C_ORDER, Span, count_of, number_of, order_of
from aiompi.leaf.window import ATOMIC
from aiompi.rma.channel import with_call_name, zeroed
from aiompi.rma.memory import (
    PAGE,
    ControlPool,
    FileAddress,
    SharedFile,
    check_fits_host,
    map_shared_file,
    subspan,
)
from aiompi.rma.protocol import (
    CALL,
    DESCRIPTOR,
    DTYPE,
    DTYPE_LENGTH,
    FILE_ID,
    FILE_SIZE,
    OFFSET,
    PROCESS,
    ROW,
    SIZE,
    UNIT,
    control_size,
)
from aiompi.rma.state import (
    WIN_FLAVOR_ALLOCATE,
    WIN_FLAVOR_CREATE,
    WIN_FLAVOR_DYNAMIC,
    WIN_FLAVOR_SHARED,
    Rest,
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
FLAVOR_MASK, NATIVE, NONCONTIGUOUS, ELEMENTS_SHIFT = 7, 8, 16, 5
"""The bits of a row's `CALL`. Higher ones stand for the `ELEMENTS` of ``native_atomics``."""
ELEMENTS = sorted(REQUIRED_ATOMICS)
KIND = "a Win constructor"

Creation = TypeVar("Creation", bound="CreationCoroutine")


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


def _called(word: int) -> str:
    return {flavor: f"Win.{name}" for name, flavor in FLAVORS.items()}[word & FLAVOR_MASK]


def _elements(word: int) -> list[str]:
    return [each for bit, each in enumerate(ELEMENTS) if word >> ELEMENTS_SHIFT + bit & 1]


class WinConstructor(Constructor):
    """Opens this rank's window, and exchanges the rows that protocol.py describes."""

    call: str
    flavor: int
    memory: Any
    """Or the size to allocate."""
    disp_unit: Any
    info: Any
    window: WindowState | None
    row: Buffer
    page_aligned: bool

    def share(self, call: Call) -> None:
        parent, name = self.context, self.call
        hints = {} if self.info is INFO_NULL else hints_of(self.info, f"{name}: info")
        unit = count_of(self.disp_unit)
        if unit < 1:
            unit = at_least(1, self.disp_unit, f"{name}: disp_unit", ErrorClass.DISP)
        elements = native_atomic_types(hints, name) if hints else None
        row = self.row = zeroed(ROW)
        row.set_word(UNIT, unit)
        memory, size = None, 0
        if self.flavor == WIN_FLAVOR_CREATE:
            memory = span_of(self.memory, name)
            size = memory.nbytes
            code = _dtype_code(self.memory) if size else None
            if code and len(code) <= DTYPE_LENGTH:
                row.write(DTYPE, Span(code.encode()), 0, len(code))
        elif self.flavor != WIN_FLAVOR_DYNAMIC:
            size = at_least(0, self.memory, f"{name}: size", ErrorClass.SIZE)
            check_fits_host(size, f"{name}: size")
        row.set_word(SIZE, size)
        context = new_context(parent, child_id(self.seed, 0), parent.rank_map.members)
        window = self.window = WindowState(context, self.flavor, hints)
        hosts = context.rank_map.hosts()
        has_neighbours = ATOMIC and hosts.count(hosts[context.rank]) > 1
        if self.flavor == WIN_FLAVOR_ALLOCATE:
            start = header_size(context.size)
            file = self._new_file(window, start + size)
            window.open(subspan(file.span, start, size), subspan(file.span, 0, start))
            if has_neighbours:
                self._set_file(file.address, 0)
            else:
                file.close()
        elif self.flavor != WIN_FLAVOR_SHARED:
            self._open_own_memory(window, memory, has_neighbours)
        elif context.rank == 0:
            self._set_file(self._new_file(window, 0).address, 0)
        row.set_word(CALL, self.flavor | (self._hint_bits(hints, elements) if hints else 0))
        self.allgather_row(call, row)

    def _hint_bits(self, hints: dict[str, str], elements: Any) -> int:
        bits = sum([1 << ELEMENTS_SHIFT + ELEMENTS.index(each) for each in elements])
        if hints.get("alloc_shared_noncontig", "").strip().lower() == "true":
            bits |= NONCONTIGUOUS
        wants_native = elements and self.flavor != WIN_FLAVOR_SHARED
        return (
            bits | NATIVE if wants_native and has_native_atomics(self.context, elements) else bits
        )

    def _set_file(self, address: FileAddress, offset: int) -> None:
        self.row.set_word(PROCESS, address[0])
        self.row.set_word(DESCRIPTOR, address[1])
        self.row.set_word(FILE_ID, address[2])
        self.row.set_word(FILE_SIZE, address[3])
        self.row.set_word(OFFSET, offset)

    def _open_own_memory(
        self, window: WindowState, memory: Span | None, has_neighbours: bool
    ) -> None:
        """Open a window over the program's memory."""
        nbytes, owner = control_size(self.context.size), self.context.owner
        if has_neighbours:
            pool = POOLS.get(owner) or POOLS.setdefault(owner, ControlPool())
            try:
                window.pooled = pool, pool.take(nbytes)
            except OSError:  # such as at the limit of open files; requests still work
                window.pooled = None
        if window.pooled is None:
            window.open(memory, zeroed(nbytes))
        else:
            file, offset, control = window.pooled[1]
            window.open(memory, control)
            self._set_file(file, offset)

    def _new_file(self, window: WindowState, nbytes: int) -> SharedFile:
        try:
            window.file = SharedFile(nbytes)
        except OSError as error:
            raise MPIError(
                f"{self.call}: {nbytes} bytes can't be allocated: {error}", ErrorClass.NO_MEM
            ) from error
        return window.file

    def build(self, objects: Any) -> None:
        window, rows = self.window, self.integers
        assert window is not None
        common = first = rows.word(CALL)
        differing = 0
        for rank in range(self.context.size):
            word = rows.word(rank * ROW + CALL)
            common &= word
            differing |= word ^ first
        if differing & FLAVOR_MASK:
            self._raise_difference("called", _called)
        if differing >> ELEMENTS_SHIFT:
            self._raise_difference("gave native_atomics", _elements)
        window.rows = rows
        window.native_elements = _elements(first) if first >> ELEMENTS_SHIFT else None
        window.native_atomics = common & NATIVE != 0
        self.page_aligned = common & NONCONTIGUOUS != 0
        hosts = self.context.rank_map.hosts()
        if self.flavor == WIN_FLAVOR_SHARED and len(set(hosts)) > 1:
            remote = [host == hosts[0] for host in hosts].index(False)
            raise MPIError(
                f"{self.call}: ranks 0 and {remote} are on different hosts; give a communicator "
                "from Split_type(COMM_TYPE_SHARED)",
                ErrorClass.RMA_SHARED,
            )

    def _raise_difference(self, what: str, decode: Any) -> None:
        first = decode(self.integers.word(CALL))
        for rank in range(self.context.size):
            if (theirs := decode(self.integers.word(rank * ROW + CALL))) != first:
                text = f"rank 0 {what} {first}, but rank {rank} {what} {theirs}"
                raise mismatch_error(self.name, text)


class SharedMapping(Constructor):
    """The second call of `Win.Allocate_shared`, in which every rank maps the file of rank 0."""

    first: WinConstructor

    def share(self, call: Call) -> None:
        """Every rank gives the file the same length, so none waits for that."""
        window, ranks, name = self.first.window, self.context.size, self.first.call
        assert window is not None
        control_bytes, spacing = control_size(ranks), PAGE if self.first.page_aligned else 1
        starts = [-(-ranks * control_bytes // PAGE) * PAGE]
        for rank in range(ranks):
            starts.append(starts[-1] + (window.size_of(rank) + spacing - 1) // spacing * spacing)
        check_fits_host(starts[-1], f"{name}: the sum of the sizes")
        address = window.file_of(0)
        assert address is not None
        try:
            if window.file is None:
                whole = map_shared_file((*address[:3], starts[-1]), True)
            else:
                window.file.resize(starts[-1])
                whole = window.file.span
        except OSError as error:
            raise MPIError(
                f"{name}: the memory of rank 0 can't be mapped: {error}", ErrorClass.RMA_SHARED
            ) from error
        parts = [
            (
                subspan(whole, starts[rank], window.size_of(rank)),
                subspan(whole, rank * control_bytes, control_bytes),
            )
            for rank in range(ranks)
        ]
        window.mapped.update(enumerate(parts))
        memory, control = parts[self.context.rank]
        window.open(memory, control)
        Constructor.share(self, call)


def _collective(comm: CommBase, constructor: Constructor, tag: Tag) -> Any:
    """Number the call of a constructor, and return its coroutine."""
    return comm._call(constructor.name, 0, tag, False, run_constructor, (constructor,), None, None)


class CreationCoroutine(CallCoroutine):
    """Runs the collective calls of a constructor, and gives a new handle of class ``_kind``.

    After a failure, requests to this rank's window get an error.
    """

    _constructor: WinConstructor
    _exchange: InlineCoroutine
    _mapping: InlineCoroutine | None
    _kind: Any

    def _find_loop(self) -> Any:
        return self._constructor.context.engine.loop

    def _cancel_unstarted(self) -> None:
        self._close_calls()

    def _close_calls(self) -> None:
        self._exchange.close()
        if self._mapping is not None:
            self._mapping.close()

    def _begin(self) -> Any:
        try:
            self._exchange._start()
            self._exchange._begin()
        except BaseException as error:
            self._close_window(error)
            self._close_calls()
            raise
        if self._exchange._inner is None and self._mapping is None:
            return self._new_handle()
        self._body, self._cleanups = self._finish, [self._close_calls]
        CallCoroutine._begin(self)
        self._body = None  # type: ignore[assignment]
        return None

    async def _finish(self) -> Any:
        try:
            if self._exchange._inner is not None:
                await self._exchange
            if self._mapping is not None:
                await self._mapping
        except BaseException as error:
            self._close_window(error)
            raise
        return self._new_handle()

    def _close_window(self, error: BaseException) -> None:
        window = self._constructor.window
        if window is not None:
            window.close(isinstance(error, MPIError) and error.error_code in ERRORS_ON_ALL_RANKS)

    def _new_handle(self) -> Any:
        handle = self._kind.__new__(self._kind)
        handle._bind(self._constructor.window, caller_site())
        return handle


def create(
    coroutine_class: type[Creation],
    kind: type,
    name: str,
    memory: Any,
    disp_unit: Any,
    info: Any,
    comm: Any,
    tag: Tag,
) -> Creation:
    """Start the constructor ``name``, for a handle of class ``kind``."""
    if not isinstance(comm, CommBase):
        raise ArgumentTypeError(f"Win.{name}: comm is {comm!r}; give a Comm", ErrorClass.COMM)
    parent, method = comm._live(), f"Win.{name}"
    constructor = WinConstructor.__new__(WinConstructor)
    constructor.setup(parent, method, KIND)
    constructor.call = call_name(method, parent)
    if parent.both is not None:
        raise ArgumentValueError(
            f"{constructor.call}: comm is an intercommunicator; Merge it first", ErrorClass.COMM
        )
    constructor.flavor, constructor.window = FLAVORS[name], None
    constructor.memory, constructor.disp_unit, constructor.info = memory, disp_unit, info
    exchange, mapping = _collective(comm, constructor, tag), None
    if constructor.flavor == WIN_FLAVOR_SHARED:
        second = SharedMapping.__new__(SharedMapping)
        second.setup(parent, method, KIND)
        second.first = constructor
        mapping = _collective(comm, second, tag)
    coroutine = coroutine_class.__new__(coroutine_class)
    coroutine._setup(method)
    coroutine._constructor, coroutine._kind = constructor, kind
    coroutine._exchange, coroutine._mapping = exchange, mapping
    return coroutine


class FreeCoroutine(CallCoroutine):
    """A `Win.Free`. It keeps the handle, so that the window is not dropped."""

    _handle: Any
    _window: WindowState
    _barrier: InlineCoroutine

    def _find_loop(self) -> Any:
        return self._window.engine.loop

    def _cancel_unstarted(self) -> None:
        self._clean_up()

    def _clean_up(self) -> None:
        self._barrier.close()
        _close_alone(self._window)

    def _begin(self) -> None:
        window, flush = self._window, None
        try:
            busy = [queue for queue in window.queues if not queue.idle or queue.unconfirmed]
            flush = window.flush("Free", busy, True) if busy else None
            if flush is None:
                window.check_no_rank_died("Free")
                self._barrier._start()
                self._barrier._begin()
                if self._barrier._inner is None:
                    window.close(True)
                    return
        except BaseException:
            self._clean_up()
            raise
        self._body, self._cleanups = partial(self._finish, flush), [self._clean_up]
        CallCoroutine._begin(self)
        self._body = None  # type: ignore[assignment]

    async def _finish(self, flush: Rest) -> None:
        if flush is not None:
            await flush
            self._window.check_no_rank_died("Free")
        await self._barrier
        self._window.close(True)


def free_call(handle: Any, window: WindowState) -> Coroutine[Any, Any, None]:
    """Start a `Win.Free`."""
    barrier = _free_barrier(window)
    coroutine: Any = FreeCoroutine.__new__(FreeCoroutine)
    coroutine._setup("Win.Free")
    coroutine._handle, coroutine._window, coroutine._barrier = handle, window, barrier
    typed: Coroutine[Any, Any, None] = coroutine
    return typed


def free_alone(window: WindowState) -> None:
    """Free the window on this rank, and fail the others' `Win.Free`."""
    if window.context.engine.thread:
        _free_barrier(window).close()
    _close_alone(window)


def _free_barrier(window: WindowState) -> Any:
    constructor = Constructor.__new__(Constructor)
    constructor.setup(window.context, "Win.Free", "Win.Free")
    return _collective(window.comm, constructor, 0)


def _close_alone(window: WindowState) -> None:
    if not window.freed:
        Rank.of(window.context).contexts.dropped.append(window.abandon)
        window.close(False)
