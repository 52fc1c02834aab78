"""`Window`: the state behind one `Win` on one rank, and the general path of its operations."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from aiompi.comm.attributes import Properties
from aiompi.core.constants import PROC_NULL
from aiompi.core.context import Context
from aiompi.core.operation import Operation
from aiompi.core.rank import Rank
from aiompi.core.requests import Request
from aiompi.core.wait_set import WaitSet
from aiompi.datatypes.buffers import Buffer
from aiompi.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ErrorClass,
    MPIError,
    ProcFailedError,
)
from aiompi.leaf.memory import Span
from aiompi.leaf.window import ATOMIC, Control, fence
from aiompi.rma import accesses
from aiompi.rma.accesses import Access
from aiompi.rma.constants import WIN_FLAVOR_DYNAMIC
from aiompi.rma.exchange import named
from aiompi.rma.lanes import Lane
from aiompi.rma.locks import Turnstile, control_size
from aiompi.rma.memory import PAGE, Address, SharedFile, map_neighbour, part
from aiompi.rma.serving import Server
from aiompi.rma.shortcuts import Shortcuts
from aiompi.rma.transfers import Outcome

NEIGHBOURLY = ("shm", "sim")
"""The transports whose peers on our host we treat as sharing memory with us."""
STARTS_PER_POLL = 64
BACKLOG_LIMIT = 4 << 20
"""The bytes that a window's incomplete operations may hold, shared among its targets."""


class Share(NamedTuple):
    """What each rank tells the others of its window."""

    size: int
    unit: int
    address: Address | None


def header_size(ranks: int) -> int:
    """The bytes in front of the memory of an allocated window, in whole pages."""
    return -(-control_size(ranks) // PAGE) * PAGE


class Window(Shortcuts):
    """``started`` and ``posted`` are the ranks of an open `Start` and `Post`."""

    def __init__(self, context: Context, flavor: int, hints: dict[str, str]) -> None:
        super().__init__(context)
        self.flavor = flavor
        self.server = Server(context)
        self.server.errands = self._errands
        self.server.on_departure = self._stop_reaching
        self.server.on_unused_by_all = self._retire
        self.properties = Properties()
        self.properties.hints = hints
        self.memory = Span()
        self.file: SharedFile | None = None
        self.shares: Sequence[Share] = ()
        self.mapped: dict[int, tuple[Span, Span] | None] = {}
        """By rank: its memory and its control words, or None if they are out of reach."""
        self.lanes: list[Lane] = []
        self.waits: dict[Operation, None] = {}
        self.native_elements: frozenset[str] = frozenset()
        self.native_atomics = False
        self.starts = 0
        self.locks = 0
        self.locked_all = False
        self.started: list[int] | None = None
        self.posted: list[int] | None = None

    def open(self, memory: Span | None, control: Span | None = None) -> None:
        """Begin to serve our memory, or with None a dynamic window."""
        if control is None:
            control = Span(bytearray(control_size(self.context.size)))
        self.server.open(memory, control)
        if memory is not None:
            self.memory = memory
            self.mapped[self.context.rank] = memory, control

    def close(self, orderly: bool) -> None:
        """Be freed. Unless all ranks are known to be done with it, go on refusing requests."""
        if self.freed:
            return
        self.freed = True
        context = self.context
        if context.engine.thread:
            for errand in self._errands():
                if not errand.name.startswith("Unlock"):
                    why = f"{errand.describe()} did not complete: the window was freed"
                    errand.stop(MPIError(why, ErrorClass.WIN))
            for lane in self.lanes:
                if lane.lock is not None:
                    self.give_up_lock("Unlock", lane)
            for turnstile in self.server.turnstiles.values():
                turnstile.release(context.rank)
            self.server.close(orderly)
        if self.file is not None:
            self.file.close()
        self.memory, self.file, self.mapped, self.targets = Span(), None, {}, []
        if orderly:
            self.lanes = []
            Rank.of(context).contexts.free(context)
        elif context.collectives is None or context.collectives.is_idle():
            context.office.close_mailbox(context.id + 1, context.rank)

    def give_up(self) -> None:
        """This rank will make no more calls. It serves the others until that is so for them too."""
        context = self.context
        if not self.freed:
            context.office.close_mailbox(context.id + 1, context.rank)  # no Fence waits for us
            for lane in self.lanes:
                if lane.lock is not None:
                    self.give_up_lock("Unlock", lane)
                elif lane.active or lane.unconfirmed:
                    lane.start("Free", partial(lane.flush, True))
        report = partial(self.server.note_unused, context.rank)
        if errands := self._errands():
            WaitSet(errands, len(errands), False).watch(report)
        else:
            report()

    def _retire(self) -> None:
        if self.freed:
            Rank.of(self.context).contexts.free(self.context)
        else:
            self.close(True)

    def _errands(self) -> list[Any]:
        return [*self.waits, *(errand for lane in self.lanes for errand in lane.active)]

    def _stop_reaching(self, rank: int) -> None:
        """Go by requests to a rank that has freed the window, since it refuses those."""
        if self.targets[rank] is not None:
            self.targets[rank].memory = None

    def call(self, name: str) -> str:
        """How an error names a call."""
        return f"{name} on rank {self.context.rank}"

    def check_whole(self, name: str) -> None:
        """Raise if a member has died: a collective could wait for those that have given up."""
        if self.context.office.anyone_gone and (dead := self.context.roster.dead_ranks()):
            raise ProcFailedError(f"{self.call(name)}: rank {', '.join(map(str, dead))} died", dead)

    def out_of_turn(self, name: str, why: str) -> MPIError:
        """The error for a call that the state of the epochs does not allow."""
        return MPIError(f"{self.call(name)}: {why}", ErrorClass.RMA_SYNC)

    def map(self, rank: int) -> tuple[Span, Span] | None:
        """The memory and the control words of a rank, if it is a neighbour that shares them."""
        if rank not in self.mapped:
            self.mapped[rank] = None
            context, (size, _, address) = self.context, self.shares[rank]
            hosts, peer = context.roster.hosts(), context.roster.peer(rank)
            near = address is not None and hosts[rank] == hosts[context.rank]
            near = near and self.server.is_present(rank) and peer.routed  # a checkpoint routes none
            if near and peer.transport.name in NEIGHBOURLY:
                assert address is not None
                try:
                    whole = map_neighbour(address)
                except OSError:
                    return None  # such as from another container; requests still work
                start = header_size(context.size)
                self.mapped[rank] = part(whole, start, size), part(whole, 0, start)
        return self.mapped[rank]

    def lane(self, rank: int) -> Lane:
        """The lane to a rank of the window."""
        lane: Lane | None = self.targets[rank]
        if lane is None:
            share, dynamic = self.shares[rank], self.flavor == WIN_FLAVOR_DYNAMIC
            lane = self.targets[rank] = Lane(self.server, rank, share.size, share.unit, dynamic)
            lane.native_atomics = self.native_atomics
            self.lanes.append(lane)
            mapped = self.map(rank) if ATOMIC or rank == self.context.rank else None
            if mapped and rank not in self.server.departed and self.server.is_present(rank):
                Rank.of(self.context).connections.route(lane.peer)
                lane.counters = lane.peer.counters[2]
                lane.memory, lane.control = mapped[0], Control(mapped[1])
                if rank != self.context.rank:
                    self.server.turnstiles[rank] = Turnstile(self.server, rank, lane.control)
                    self.server.watch(rank)
        return lane

    def lane_of(self, name: str, role: str, rank: Any) -> Lane | None:
        """The lane for an argument, None for ``PROC_NULL``, or an argument error."""
        number = self.context.check_rank(name, role, rank, False)
        return None if number == PROC_NULL else self.lane(number)

    def start_copy(
        self, name: str, origin: Buffer, rank: Any, target: Any, outward: bool
    ) -> Outcome:
        """Start a put or a get."""
        return self._start(name, rank, partial(accesses.for_copy, origin, target, outward))

    def start_update(
        self, name: str, origin: Buffer, result: Buffer | None, rank: Any, target: Any, op: Any
    ) -> Outcome:
        """Start an accumulate."""
        return self._start(name, rank, partial(accesses.for_update, origin, result, target, op))

    def start_fetch(self, origin: Buffer, result: Buffer, rank: Any, at: Any, op: Any) -> Outcome:
        """Start a `Fetch_and_op`."""
        check = partial(accesses.for_fetch, origin, result, at, op)
        return self._start("Fetch_and_op", rank, check)

    def start_swap(
        self, origin: Buffer, compare: Buffer, result: Buffer, rank: Any, at: Any
    ) -> Outcome:
        """Start a `Compare_and_swap`."""
        check = partial(accesses.for_swap, origin, compare, result, at)
        return self._start("Compare_and_swap", rank, check)

    def _start(self, name: str, rank: Any, check: Callable[[], Access]) -> Outcome:
        lane = self.lane_of(name, "target_rank", rank)
        if lane is None:
            return self._after([], self.nothing_to_do())
        if not (lane.accessible or self.fenced):
            raise self.out_of_turn(
                name, f"no epoch is open on rank {lane.rank}; begin one with Lock, Fence or Start"
            )
        try:
            access = check()
            offset = access.offset(lane.rank, lane.unit, None if lane.dynamic else lane.size)
            if access.size and access.update and self.misreads(access.update, lane.rank):
                raise ArgumentTypeError(
                    f"{access.update.name} would read rank {lane.rank}'s window of "
                    f"{self.dtypes[lane.rank]} as {access.place.datatype._label()}, which gives "
                    "junk; give elements of the window's type, or make the window of bytes",
                    ErrorClass.TYPE,
                )
            if self.native_elements and access.update is not None:
                self._check_promise(access, offset, lane)
        except MPIError as error:
            raise named(self.call(name), error) from None
        lane.check_present(name)
        self.unfenced = self.fenced
        if not access.size:
            return self._after([], self.nothing_to_do())
        errand = lane.start(name, partial(lane.move, access, offset))
        request = Request(errand)
        errand.request = weakref.ref(request)
        request._observed = True  # the next flush raises what the request has not
        self.starts += 1
        if self.starts % STARTS_PER_POLL == 0:  # or a long epoch would pile up until its end
            self.context.engine.poll_now()
        oldest = lane.add_to_backlog(errand, access.size, BACKLOG_LIMIT // len(self.lanes))
        if oldest or self.context.engine.must_yield():
            return self._after(oldest, request)
        return request

    async def _after(self, errands: list[Operation], request: Request) -> Request:
        """Give ``request`` once ``errands``, which outlive a cancellation, are done."""
        await self._wait_for(errands)
        return request

    async def _wait_for(self, errands: list[Operation]) -> None:
        if all(errand.done for errand in errands):
            await self.rest()
        elif not (gate := WaitSet(errands, len(errands), False)).ready():
            await gate.wait()

    def _check_promise(self, access: Access, offset: int, lane: Lane) -> None:
        dtype, pattern = access.place.datatype._dtype, access.place.pattern
        if lane.rank == self.context.rank:
            broken = "the target is the caller itself"
        elif dtype.name not in self.native_elements:
            broken = f"the elements are {dtype.name}"
        elif not pattern.solid or (offset + pattern.low) % dtype.itemsize:
            broken = "the elements are not contiguous and aligned"
        else:
            return
        raise ArgumentValueError(
            f"the hint native_atomics promised updates of contiguous, aligned "
            f"{', '.join(sorted(self.native_elements))} on other ranks, but {broken}",
            ErrorClass.RMA_CONFLICT,
        )

    def give_up_lock(self, name: str, lane: Lane) -> Operation:
        """Close the epoch now, and release the lock once its operations are complete."""
        asked, lane.lock, lane.accessible = bool(lane.lock), None, False
        self.locks -= 1
        return lane.start(name, partial(lane.unlock, asked))

    async def flush_one(self, name: str, rank: Any, remote: bool) -> None:
        """Flush one rank."""
        lane = self.lane_of(name, "rank", rank)
        if lane is not None and not (lane.accessible or self.fenced):
            raise self.out_of_turn(name, f"rank {lane.rank} is not locked")
        await self.flush_lanes(name, [] if lane is None else [lane], remote)

    async def flush_lanes(self, name: str, lanes: list[Lane], remote: bool) -> None:
        """Wait for what has been started on ``lanes``, and raise the first error of it."""
        flushes: list[Operation] = [
            lane.start(name, partial(lane.flush, remote))
            for lane in lanes
            if lane.active or (remote and lane.unconfirmed)
        ]
        await self.conclude(name, flushes, lanes)

    async def conclude(self, name: str, errands: list[Operation], lanes: list[Lane]) -> None:
        """Wait for errands that outlive a cancellation, then raise what failed on ``lanes``."""
        await self._wait_for(errands)
        fence()
        for error in [lane.take_error() for lane in lanes]:
            if error is not None:
                raise error
        for lane in lanes:
            lane.check_present(name)
