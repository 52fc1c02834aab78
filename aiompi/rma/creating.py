"""The collective calls that make a window.

A rank serves its window from the moment at which it contributes, since another rank may finish the
call, and send a request, before this one has.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from aiompi._util.arguments import at_least
from aiompi.collectives.plans.constructors import Build, construct
from aiompi.comm.base import CommBase
from aiompi.comm.constructors import Made, Tag, call_on, disagreement, offspring
from aiompi.comm.info import hints_of
from aiompi.core.context import Context, derive_id
from aiompi.core.rank import Rank
from aiompi.datatypes.specs import BOTTOM, as_array
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import ATOMIC
from aiompi.rma import constants
from aiompi.rma.exchange import named
from aiompi.rma.locks import control_size
from aiompi.rma.memory import PAGE, Address, SharedFile, check_affordable, map_neighbour, part
from aiompi.rma.window import Share, Window, header_size

FLAVORS = {
    "Create": constants.WIN_FLAVOR_CREATE,
    "Allocate": constants.WIN_FLAVOR_ALLOCATE,
    "Create_dynamic": constants.WIN_FLAVOR_DYNAMIC,
    "Allocate_shared": constants.WIN_FLAVOR_SHARED,
}
MISTAKES = frozenset(
    ErrorClass[name]
    for name in ("BUFFER", "DISP", "INFO", "INFO_VALUE", "NO_MEM", "NOT_SAME", "RMA_SHARED", "SIZE")
)
"""The errors after which no rank has a window. After a cancellation or a death, some may."""
ANY_NUMBER = ("SUM", "PROD", "REPLACE", "NO_OP")
INTEGER = (*ANY_NUMBER, "MAX", "MIN", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR")
NEEDED = {
    **{f"{u}int{n}": (*INTEGER, "COMPARE_AND_SWAP") for u in ("", "u") for n in (8, 16, 32, 64)},
    **dict.fromkeys(("float32", "float64"), (*ANY_NUMBER, "MAX", "MIN")),
    **dict.fromkeys(("complex64", "complex128"), ANY_NUMBER),
}
"""The operations that a transport must have, if an element type is to have native atomics."""


def span_of(memory: Any, call: str) -> Span:
    """All the bytes of a buffer that is to be part of a window, or an argument error."""
    try:
        array, _ = as_array(None if memory is BOTTOM else memory, False)
    except MPIError as error:
        raise named(call, error) from None
    if array.size and not (array.flags.writeable and array.flags.forc):
        raise ArgumentValueError(
            f"{call}: memory is {'not contiguous' if array.flags.writeable else 'read-only'}; "
            "give a whole, writable array or a bytearray",
            ErrorClass.BUFFER,
        )
    return Span(array.ravel("K").view(np.uint8) if array.nbytes else bytearray())


def promised_elements(hints: dict[str, str], call: str) -> list[str]:
    """The element types that the hint ``native_atomics`` names."""
    elements = sorted(set(hints.get("native_atomics", "").replace(",", " ").split()))
    if unknown := [each for each in elements if each not in NEEDED]:
        raise ArgumentValueError(
            f"{call}: native_atomics names {unknown[0]!r}; choose from {', '.join(NEEDED)}",
            ErrorClass.INFO_VALUE,
        )
    return elements


def has_native_atomics(context: Context, elements: list[str]) -> bool:
    """Whether the transport to each other rank can do every operation on these elements."""
    transports = set()
    for rank in range(context.size if elements else 0):
        if rank != context.rank:
            Rank.of(context).connections.route(context.rank_map.peer(rank))
            transports.add(context.rank_map.peer(rank).transport)
    return len(transports) == 1 and all(
        transport.atomic_limit(element, op)
        for transport in transports
        for element in elements
        for op in NEEDED[element]
    )


class Construction:
    """One rank's part in one constructor. ``phases`` are its collective calls."""

    def __init__(
        self, name: str, memory: Any, disp_unit: Any, info: Any, comm: Any, tag: Tag
    ) -> None:
        if not isinstance(comm, CommBase):
            raise ArgumentTypeError(f"Win.{name}: comm is {comm!r}; give a Comm", ErrorClass.COMM)
        self.parent = comm._live()
        self.name, self.call = f"Win.{name}", call_on(f"Win.{name}", self.parent)
        if self.parent.both is not None:
            raise ArgumentValueError(
                f"{self.call}: comm is an intercommunicator; Merge it first", ErrorClass.COMM
            )
        self.flavor = FLAVORS[name]
        self.memory, self.disp_unit, self.info = memory, disp_unit, info
        self.window: Window | None = None
        self.address: Address | None = None
        self.spacing = 1
        steps: list[tuple[Callable[[int], Any], Build]] = [(self._share, self._compare)]
        if self.flavor == constants.WIN_FLAVOR_SHARED:
            steps += [(self._make_file, self._note_file), (self._map_file, lambda seed, _: None)]
        self.phases: list[Made[Any]] = [
            comm._collective(self.name, tag, False, construct, ("a Win constructor", *step))
            for step in steps
        ]

    async def run(self) -> Window:
        """Make the window. If that fails, other ranks' requests to it are refused."""
        try:
            for phase in self.phases:
                await phase
        except BaseException as error:
            if self.window is not None:
                self.window.close(isinstance(error, MPIError) and error.error_code in MISTAKES)
            raise
        assert self.window is not None
        return self.window

    def _share(self, seed: int) -> list[Any]:
        parent, call = self.parent, self.call
        hints = hints_of(self.info, f"{call}: info")
        unit = at_least(1, self.disp_unit, f"{call}: disp_unit", ErrorClass.DISP)
        elements = promised_elements(hints, call)
        memory, size, dtype = None, 0, None
        if self.flavor == constants.WIN_FLAVOR_CREATE:
            memory = span_of(self.memory, call)
            size = memory.nbytes
            held = as_array(self.memory, False)[0].dtype if size else None
            dtype = held.str if held is not None and held.isbuiltin != 2 else None  # numpy's own
        elif self.flavor != constants.WIN_FLAVOR_DYNAMIC:
            size = at_least(0, self.memory, f"{call}: size", ErrorClass.SIZE)
            check_affordable(size, f"{call}: size")
        context = offspring(parent, derive_id(seed), parent.rank_map.members)
        window = self.window = Window(context, self.flavor, hints)
        if self.flavor == constants.WIN_FLAVOR_ALLOCATE:
            start = header_size(context.size)
            file = self._new_file(window, start + size)
            window.open(part(file.span, start, size), part(file.span, 0, start))
            if not (
                ATOMIC
                and context.rank_map.hosts().count(context.rank_map.hosts()[context.rank]) > 1
            ):
                file.close()
                self.address = None
        elif self.flavor != constants.WIN_FLAVOR_SHARED:
            window.open(memory)
        apart = hints.get("alloc_shared_noncontig", "").strip().lower() == "true"
        native = self.flavor != constants.WIN_FLAVOR_SHARED and has_native_atomics(parent, elements)
        return [self.name, size, unit, self.address, elements, native, apart, dtype]

    def _new_file(self, window: Window, nbytes: int) -> SharedFile:
        try:
            window.file = SharedFile(nbytes)
        except OSError as error:
            raise MPIError(
                f"{self.call}: {nbytes} bytes can't be allocated: {error}", ErrorClass.NO_MEM
            ) from error
        self.address = window.file.address
        return window.file

    def _compare(self, seed: int, contributions: list[Any]) -> None:
        names, sizes, units, addresses, elements, native, apart, dtypes = zip(
            *contributions, strict=True
        )
        for what, values in ("called", names), ("gave native_atomics", elements):
            for rank, value in enumerate(values):
                if value != values[0]:
                    text = f"rank 0 {what} {values[0]}, but rank {rank} {what} {value}"
                    raise disagreement(self.name, text)
        window = self.window
        assert window is not None
        window.shares = list(map(Share, sizes, units, addresses))
        window.dtypes = [dtype and np.dtype(dtype) for dtype in dtypes]
        window.native_elements = frozenset(elements[0])
        window.plain_updates = not elements[0]
        window.native_atomics = all(native)
        self.spacing = PAGE if all(apart) else 1
        hosts = self.parent.rank_map.hosts()
        if self.flavor == constants.WIN_FLAVOR_SHARED and len(set(hosts)) > 1:
            far = next(rank for rank, host in enumerate(hosts) if host != hosts[0])
            raise MPIError(
                f"{self.call}: ranks 0 and {far} are on different hosts; give a communicator from "
                "Split_type(COMM_TYPE_SHARED)",
                ErrorClass.RMA_SHARED,
            )

    def _starts(self, window: Window) -> list[int]:
        """Where each rank's memory is in the one file, and where that ends."""
        ranks = len(window.shares)
        starts = [-(-ranks * control_size(ranks) // PAGE) * PAGE]
        for share in window.shares:
            starts.append(starts[-1] + -(-share.size // self.spacing) * self.spacing)
        return starts

    def _make_file(self, seed: int) -> Address | None:
        assert self.window is not None
        nbytes = self._starts(self.window)[-1]
        check_affordable(nbytes, f"{self.call}: the sum of the sizes")
        return self._new_file(self.window, nbytes).address if self.parent.rank == 0 else None

    def _note_file(self, seed: int, addresses: list[Any]) -> None:
        self.address = addresses[0]

    def _map_file(self, seed: int) -> None:
        window = self.window
        assert window is not None
        assert self.address is not None
        try:
            whole = map_neighbour(self.address) if window.file is None else window.file.span
        except OSError as error:
            raise MPIError(
                f"{self.call}: the memory of rank 0 can't be mapped: {error}", ErrorClass.RMA_SHARED
            ) from error
        words, starts = control_size(len(window.shares)), self._starts(window)
        parts = [
            (part(whole, starts[rank], share.size), part(whole, rank * words, words))
            for rank, share in enumerate(window.shares)
        ]
        window.mapped.update(enumerate(parts))
        window.open(*parts[self.parent.rank])
