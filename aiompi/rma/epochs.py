"""The synchronisation calls of `Win`.

=================  ====================================  ========================================
epoch              opened by, and allowed only while     closed by
=================  ====================================  ========================================
fence              `Fence`; no other epoch is open       ``MODE_NOSUCCEED``, or any other epoch
access to a group  `Start`; no lock, nothing unfenced    `Complete`
exposure           `Post`; no other exposure             `Wait`, or a `Test` that is true
lock of one rank   `Lock`; no `Start`, nothing unfenced  `Unlock`
locks of all       `Lock_all`; no lock, and as `Lock`    `Unlock_all`
=================  ====================================  ========================================
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Literal, Self

from aiompi._util.arguments import integer
from aiompi.collectives.plans.basic import barrier
from aiompi.comm.base import CommBase
from aiompi.comm.constructors import handle_on
from aiompi.comm.group import Group, members_of, positions
from aiompi.comm.phases import Phases
from aiompi.core.constants import UNDEFINED
from aiompi.core.operation import Operation
from aiompi.core.receive import PostedReceive
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError, ProcFailedError
from aiompi.leaf.window import fence
from aiompi.rma import constants
from aiompi.rma.constants import LOCK_EXCLUSIVE, LOCK_SHARED, MODE_NOCHECK, MODE_NOSUCCEED
from aiompi.rma.errands import Errand, Line, Steps
from aiompi.rma.exchange import named
from aiompi.rma.lanes import Lane
from aiompi.rma.protocol import COMPLETE, POST
from aiompi.rma.transfers import WinTransfers
from aiompi.rma.window import Window

ASSERTIONS = {
    "Fence": ("MODE_NOSTORE", "MODE_NOPUT", "MODE_NOPRECEDE", "MODE_NOSUCCEED"),
    "Post": ("MODE_NOCHECK", "MODE_NOSTORE", "MODE_NOPUT"),
    "Start": ("MODE_NOCHECK",),
    "Lock": ("MODE_NOCHECK",),
    "Lock_all": ("MODE_NOCHECK",),
}
ALLOWED = {
    name: sum(getattr(constants, mode) for mode in modes) for name, modes in ASSERTIONS.items()
}


def check_assertion(window: Window, name: str, assertion: Any) -> int:
    """``assertion`` as an int, or an argument error."""
    number = integer(assertion, f"{window.call(name)}: assertion", ErrorClass.ASSERT)
    if number & ~ALLOWED[name]:
        raise ArgumentValueError(
            f"{window.call(name)}: assertion is {number}; give 0, or any of "
            f"{', '.join(ASSERTIONS[name])}",
            ErrorClass.ASSERT,
        )
    return number


def check_closed(window: Window, name: str, *epochs: str) -> None:
    """Raise if one of these kinds of epoch is open."""
    why = None
    if "fence" in epochs and window.unfenced:
        why = "operations have been started since the last Fence; call Fence first"
    elif "start" in epochs and window.started is not None:
        why = f"Start has opened an epoch on ranks {window.started}; call Complete first"
    elif "post" in epochs and window.posted is not None:
        why = f"Post has exposed the window to ranks {window.posted}; call Wait first"
    elif ("lock" in epochs or "lock_all" in epochs) and window.locked_all:
        why = "all ranks are locked; call Unlock_all first"
    elif "lock" in epochs and window.locks:
        ranks = [lane.rank for lane in window.lanes if lane.lock is not None]
        why = f"ranks {ranks} are locked; call Unlock first"
    if why is not None:
        raise window.out_of_turn(name, why)


def ranks_of(window: Window, name: str, group: Any) -> list[int]:
    """The ranks that a group's members have in the window, or an argument error."""
    what = f"{window.call(name)}: group"
    ranks = positions(members_of(group, what), window.context.rank_map.members)
    if UNDEFINED in ranks:
        raise ArgumentValueError(
            f"{what} has a rank {ranks.index(UNDEFINED)}, which is not in the window's group",
            ErrorClass.GROUP,
        )
    return ranks


class Listening(Errand):
    """Done when each of some ranks has sent a notice that no call has used."""

    def arguments(self) -> str:
        return ""

    def describe_wait(self) -> str:
        ranks = ", ".join(str(child.peer_rank) for child in self.children)
        call = "Post" if self.name == "Start" else "Complete"
        return f"{self.describe()}; rank {ranks} has not called {call}"


def listen(window: Window, name: str, kind: int, ranks: list[int]) -> Operation:
    """Start to wait for notices. None is used up."""
    context = window.context

    def plan(errand: Errand) -> Steps:
        for rank in ranks:
            if not window.server.signals[rank, kind]:
                if rank in window.server.departed:
                    raise named(errand.describe(), window.server.freed_by(rank))
                window.server.watch(rank)
                posting = context.new_probe(PostedReceive, name, rank, kind)
                errand.adopt(posting)
                if not posting.done:
                    context.post(context.queues, posting)
        yield from ()

    listening = Listening(Line(context.engine), name, context.rank, 0)
    window.waits[listening] = None
    listening.watch(partial(window.waits.pop, listening))
    listening.line.add(listening.run(plan))
    return listening


async def outcome_of(operation: Operation) -> None:
    """Wait for an operation, which a cancellation cancels, and raise its error."""
    if operation.engine.clock is not None or not operation.ready():
        await operation.wait()
    operation.check(None)


async def take_locks(
    window: Window, name: str, lanes: list[Lane], exclusive: bool, assertion: int
) -> None:
    """Lock all of ``lanes`` or none. In order, so that two callers can't deadlock."""
    fenced, window.fenced = window.fenced, False
    taken = []
    try:
        for lane in lanes:
            lane.check_present(name)
            lane.lock = not assertion & MODE_NOCHECK
            window.locks += 1
            taken.append(lane)
            if lane.lock:
                await outcome_of(lane.start(name, partial(lane.acquire, exclusive)))
    except BaseException:
        for lane in taken:
            if lane.lock is not None and window.context.engine.thread:
                window.give_up_lock("Unlock", lane)
        window.fenced = fenced and not window.locks
        raise
    fence()
    for lane in lanes:
        lane.accessible = True


class WinEpochs(WinTransfers):
    """A call that ends an epoch waits for its operations, and raises the first error of them.

    If it is cancelled they go on, and the epoch still ends once they are complete.
    """

    def Fence(self, assertion: int = 0) -> Coroutine[Any, Any, None]:
        """Collective: complete all operations, on all ranks, and open the next epoch.

        If it is cancelled on one rank, each other rank gets its result or an `MPIError`.
        """
        window = self._live("Fence")
        modes = check_assertion(window, "Fence", assertion)
        check_closed(window, "Fence", "start", "post", "lock")
        meeting = _next_fence(window)

        async def body() -> None:
            failure = None
            window = self._live("Fence")  # which also keeps this handle from being dropped
            try:
                await window.flush_lanes("Fence", list(window.lanes), True)
            except MPIError as error:
                failure = error  # it is this rank's alone, so the others need not fail
            window.unfenced = False
            window.check_whole("Fence")
            try:
                await meeting
            except ProcFailedError:
                _next_fence(window).close()  # a rank for which this one succeeded may wait there
                raise
            fence()
            window.fenced = not modes & MODE_NOSUCCEED
            if failure is not None:
                raise failure

        return Phases(window.context, body, meeting)

    async def Post(self, group: Group, assertion: int = 0) -> None:
        """Let the ranks of ``group`` `Start` on this rank. It waits for none of them.

        If it is cancelled, the epoch is still open.
        """
        window = self._live("Post")
        modes, ranks = check_assertion(window, "Post", assertion), ranks_of(window, "Post", group)
        check_closed(window, "Post", "post")
        window.posted = ranks
        fence()
        for rank in [] if modes & MODE_NOCHECK else ranks:
            window.server.tell("Post", rank, POST)
        await window.rest()

    async def Start(self, group: Group, assertion: int = 0) -> None:
        """Wait until the ranks of ``group`` have posted, and open an epoch on them.

        A cancelled call opens nothing, and can be made again.
        """
        window = self._live("Start")
        modes, ranks = check_assertion(window, "Start", assertion), ranks_of(window, "Start", group)
        check_closed(window, "Start", "fence", "start", "lock")
        fenced, window.fenced, window.started = window.fenced, False, ranks
        if not modes & MODE_NOCHECK:
            try:
                await outcome_of(listen(window, "Start", POST, ranks))
            except BaseException:
                window.fenced, window.started = fenced, None
                raise
            window.server.signals.subtract((rank, POST) for rank in ranks)
        fence()
        for rank in ranks:
            window.lane(rank).accessible = True

    async def Complete(self) -> None:
        """End the epoch that `Start` opened."""
        window = self._live("Complete")
        lanes = [window.lane(rank) for rank in window.started or []]
        if window.started is None or not all(lane.accessible for lane in lanes):
            raise window.out_of_turn("Complete", "Start has opened no epoch")
        window.started = None
        ends: list[Operation] = []
        for lane in lanes:
            lane.accessible = False
            ends.append(lane.start("Complete", lane.complete))
        await window.conclude("Complete", ends, [lane for lane in lanes if not lane.quiet])

    async def Wait(self) -> Literal[True]:
        """Wait until the ranks given to `Post` have completed. If cancelled, call it again.

        If one of them is gone it raises, and the epoch stays open for those still to complete.
        """
        window = self._live("Wait")
        ranks = _exposed_to(window, "Wait")
        try:
            await outcome_of(listen(window, "Wait", COMPLETE, ranks))
        except MPIError:
            _narrow_exposure(window, ranks)
            raise
        _end_exposure(window, ranks)
        return True

    def Test(self) -> bool:
        """Poll once. If `Wait` would not have to wait, do as it does and return True."""
        window = self._live("Test")
        ranks = _exposed_to(window, "Test")
        window.context.engine.poll_now()
        missing = [rank for rank in ranks if not window.server.signals[rank, COMPLETE]]
        for rank in missing:
            window.server.watch(rank)
            if _is_lost(window, rank):
                _narrow_exposure(window, ranks)
                window.lane(rank).check_present("Test")
                raise named(window.call("Test"), window.server.freed_by(rank))
        if not missing:
            _end_exposure(window, ranks)
        return not missing

    async def Lock(self, rank: int, lock_type: int = LOCK_EXCLUSIVE, assertion: int = 0) -> None:
        """Wait for the lock of a rank's window, and open an epoch on it.

        Ranks get it in the order in which they asked. A cancelled call leaves nothing held or
        queued. `ProcFailedError` means that the target died, or a rank that holds the lock.
        """
        window = self._live("Lock")
        modes = check_assertion(window, "Lock", assertion)
        kind = integer(lock_type, f"{window.call('Lock')}: lock_type", ErrorClass.LOCKTYPE)
        if kind not in (LOCK_EXCLUSIVE, LOCK_SHARED):
            raise ArgumentValueError(
                f"{window.call('Lock')}: lock_type is {kind}; give LOCK_EXCLUSIVE or LOCK_SHARED",
                ErrorClass.LOCKTYPE,
            )
        lane = window.lane_of("Lock", "rank", rank)
        check_closed(window, "Lock", "fence", "start", "lock_all")
        if lane is None:
            await window.rest()
            return
        if lane.lock is not None:
            raise _locked_twice(window, lane)
        await take_locks(window, "Lock", [lane], kind == LOCK_EXCLUSIVE, modes)

    async def Unlock(self, rank: int) -> None:
        """Complete the operations on ``rank``, and release its lock, also if one has failed."""
        window = self._live("Unlock")
        lane = window.lane_of("Unlock", "rank", rank)
        check_closed(window, "Unlock", "lock_all")
        if lane is None:
            await window.rest()
            return
        if lane.lock is None or not lane.accessible:
            raise window.out_of_turn("Unlock", f"rank {lane.rank} is not locked")
        await window.conclude("Unlock", [window.give_up_lock("Unlock", lane)], [lane])

    @asynccontextmanager
    async def locked(
        self, rank: int, lock_type: int = LOCK_EXCLUSIVE, assertion: int = 0
    ) -> AsyncIterator[Self]:
        """`Lock` for an ``async with`` block, which the tasks of this rank enter in turn.

        The lock is released however the block ends. After a cancellation that happens in the
        background, once the operations that the block started are complete.
        """
        window = self._live("locked")
        lane = window.lane_of("locked", "rank", rank)
        if lane is None:
            await window.rest()
            yield self
            return
        if lane.task is asyncio.current_task():
            raise _locked_twice(window, lane)
        if lane.turns is None:
            lane.turns = asyncio.Lock()
        async with lane.turns:
            await self.Lock(rank, lock_type, assertion)
            lane.task = asyncio.current_task()
            try:
                yield self
            except Exception:
                with suppress(MPIError):  # the block's own error says more
                    await self.Unlock(rank)
                raise
            except BaseException:
                if lane.lock is not None and window.context.engine.thread:
                    window.give_up_lock("Unlock", lane)
                raise
            else:
                await self.Unlock(rank)
            finally:
                lane.task = None

    async def Lock_all(self, assertion: int = 0) -> None:
        """Take the shared lock of every rank. If it fails or is cancelled, none is held."""
        window = self._live("Lock_all")
        modes = check_assertion(window, "Lock_all", assertion)
        check_closed(window, "Lock_all", "fence", "start", "lock")
        lanes = [window.lane(rank) for rank in range(window.context.size)]
        window.locked_all = True
        try:
            await take_locks(window, "Lock_all", lanes, False, modes)
        except BaseException:
            window.locked_all = False
            raise

    async def Unlock_all(self) -> None:
        """Complete all operations, and release what `Lock_all` took."""
        window = self._live("Unlock_all")
        if not (window.locked_all and window.lane(0).accessible):
            raise window.out_of_turn("Unlock_all", "Lock_all has opened no epoch")
        window.locked_all = False
        ends = [window.give_up_lock("Unlock_all", lane) for lane in window.lanes]
        await window.conclude("Unlock_all", ends, list(window.lanes))

    async def Flush_all(self) -> None:
        """`Flush` for every rank."""
        await _flush_all(self._live("Flush_all"), "Flush_all", True)

    async def Flush_local_all(self) -> None:
        """`Flush_local` for every rank."""
        await _flush_all(self._live("Flush_local_all"), "Flush_local_all", False)

    async def Sync(self) -> None:
        """Order this rank's own loads and stores, and serve requests, so that a loop on it ends."""
        window = self._live("Sync")
        fence()
        window.context.engine.poll_now()
        await window.rest()


def _next_fence(window: Window) -> Coroutine[Any, Any, Any]:
    return handle_on(window.context, CommBase)._collective("Fence", 0, False, barrier, ())


def _locked_twice(window: Window, lane: Lane) -> MPIError:
    return window.out_of_turn(
        "Lock",
        f"this rank has locked rank {lane.rank} already; tasks that share a window can take turns "
        "with `async with win.locked(rank)`",
    )


def _exposed_to(window: Window, name: str) -> list[int]:
    if window.posted is None:
        raise window.out_of_turn(name, "Post has opened no epoch")
    return window.posted


def _end_exposure(window: Window, ranks: list[int]) -> None:
    if window.posted is ranks:
        window.posted = None
        window.server.signals.subtract((rank, COMPLETE) for rank in ranks)
    fence()


def _is_lost(window: Window, rank: int) -> bool:
    return rank in window.server.departed or not window.server.is_present(rank)


def _narrow_exposure(window: Window, ranks: list[int]) -> None:
    """Keep only the ranks that may still complete, whose notices no later epoch must count."""
    if window.posted is ranks and not window.freed:
        signals = window.server.signals
        left = [rank for rank in ranks if not (signals[rank, COMPLETE] or _is_lost(window, rank))]
        signals.subtract([(rank, COMPLETE) for rank in ranks if signals[rank, COMPLETE]])
        window.posted = left or None


async def _flush_all(window: Window, name: str, remote: bool) -> None:
    if not (window.locks or window.fenced or window.started is not None):
        raise window.out_of_turn(name, "no rank is locked")
    # Another task may be waiting for a lock, and the holder of that for ours.
    lanes = [lane for lane in window.lanes if lane.lock is None or lane.accessible]
    busy = [lane for lane in lanes if not lane.quiet or lane.unconfirmed]
    await window.flush_lanes(name, busy, remote)
