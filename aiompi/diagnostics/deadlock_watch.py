"""Detects that the program has been blocked in the same calls for a while.

aiompi's launcher gets this from every rank, and looks for a cycle. Under another launcher, a rank
can only find that it waits for itself or for ranks that have left. The checks add no cost to a
message, and a rank in which nothing changes sets no timer.
"""

import asyncio
import gc
import logging
import threading
import time
from collections.abc import Iterable
from itertools import islice
from typing import Any

import uvloop

from aiompi import diagnostics
from aiompi.bootstrap.base import Bootstrap
from aiompi.core.blocked_threads import BlockedThread
from aiompi.core.constants import ANY_SOURCE
from aiompi.core.operation import Operation
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank
from aiompi.datatypes.device import sleeping_tasks
from aiompi.diagnostics.callers import is_users_task, other_threads, waiting_for
from aiompi.diagnostics.rank_report import (
    MAX_ITEMS,
    is_listener,
    key_of,
    need_of,
    outermost_operation,
    peer_waits,
    state_of,
    waiting_threads,
)
from aiompi.diagnostics.stall_report import Blocked, explain, find_deadlock
from aiompi.leaf import lock

log = logging.getLogger("aiompi")

COMPUTING = 0.02
"""The share of a core from which the program's other threads count as computing."""
MAX_CONNECTS = 16
"""The most ranks that one check connects to, to learn whether they have left."""
MAX_POLLS = 100
"""A rank in which this many polls in a row find work is busy."""


def _processor_times() -> tuple[int, float, float]:
    """This thread, its processor time, and that of the process."""
    return threading.get_ident(), time.thread_time(), time.process_time()


def _is_starved(thread: threading.Thread) -> bool:
    """Whether it could run. On a busy host it may get too little time to count as computing."""
    try:
        with open(f"/proc/self/task/{thread.native_id}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2].startswith(b"R")
    except OSError:
        return False


def _is_moving(peer: Peer) -> bool:
    """Whether a connection or a transfer is under way. It needs only processor time, no call."""
    return bool(peer.rendezvous.in_transfer()) or peer.send_queue.waits_for_transport()


def _runs_here(future: "asyncio.Future[Any]") -> bool:
    return future.get_loop() is asyncio._get_running_loop()


class DeadlockWatch:
    """Checks one rank, from the first `check` until it leaves. The drivers run the checks."""

    def __init__(self, rank: Rank, launcher: Bootstrap) -> None:
        self.rank = rank
        self.launcher = launcher
        self.seen: set[int] = set()
        """The keys of the sends and receives that the last check found."""
        self.started = 0
        self.times = _processor_times()
        self.computing = False
        self.reported: Blocked | None = None
        self.server: Any = None
        """An asyncio server of the program. It accepts connections without a task."""
        self.other_wait: asyncio.Future[Any] | None = None

    def _check_later(self) -> None:
        engine = self.rank.engine
        if engine.check is None and engine.thread:
            engine.set_check((engine.now() + diagnostics.DEADLOCK_CHECK_INTERVAL, self.check))
            self.times = _processor_times()

    def _watch_future(self, future: "asyncio.Future[Any] | None") -> None:
        if self.other_wait is not None and _runs_here(self.other_wait):
            self.other_wait.remove_done_callback(self._on_future)
        self.other_wait = future
        if future is not None:
            future.add_done_callback(self._on_future)

    def _on_future(self, future: "asyncio.Future[Any]") -> None:
        with lock.held:
            self._watch_future(None)
            self._check_later()

    def check(self) -> None:
        """Check now, and then whenever something may have changed."""
        engine = self.rank.engine
        if not engine.thread:
            return
        active, self.started = engine.started != self.started, engine.started
        # Going through very many operations would delay a rank that is clearly busy.
        found = list(islice(peer_waits(self.rank), MAX_ITEMS if active else None))
        if active and len(found) == MAX_ITEMS:
            self._check_later()
            return
        self.computing = self._is_computing()
        blocked = self._find_blocked(found, self.seen)
        keys = {key_of(part) for part, _ in found}
        changed, self.seen = keys != self.seen, keys
        if blocked != self.reported and self.launcher.finds_deadlocks:
            self.reported = blocked
            self.launcher.tell("blocked", blocked=blocked, question=0)
        elif blocked != self.reported:
            self._log_if_deadlocked(blocked)
        if not self.launcher.brings_notices:
            self._connect_to_awaited(found, blocked)
        if changed or self.computing or (blocked is not None and other_threads()):
            self._check_later()  # no event signals a thread's end
        else:
            engine.on_wakeup = self._check_later

    def _is_computing(self) -> bool:
        """Whether another thread of the program has wanted a core lately, or the GPU is busy."""
        if any(not task.done for task in sleeping_tasks):
            return True
        (checker, own, total), now = self.times, _processor_times()
        used = now[2] - total - (now[1] - own if checker == now[0] else 0)
        enough = COMPUTING * diagnostics.DEADLOCK_CHECK_INTERVAL
        threads = other_threads(waiting_threads(self.rank))
        return any(used > enough or _is_starved(thread) for thread in threads)

    def _find_blocked(
        self, found: list[tuple[Operation, int]], seen: set[int] | None
    ) -> Blocked | None:
        """The calls that tasks and threads wait in. With ``seen``, only those with these keys."""
        rank = self.rank
        if self.computing or any(map(_is_moving, rank.connections.peers.values())):
            return None
        wholes: dict[Operation, list[tuple[Operation, int]]] = {}
        for part, process in found:
            wholes.setdefault(outermost_operation(part), []).append((part, process))
        needs, held = [], set()
        for whole, own in wholes.items():
            if seen is not None and not all(key_of(part) in seen for part, _ in own):
                continue
            tasks = waiting_for(whole)
            if is_listener(whole):
                held |= tasks
            elif (tasks or rank.peer_table.leaving) and (need := need_of(rank, whole, own)):
                held |= tasks
                needs.append(need)
        if not needs:
            self._watch_future(None)
            return None
        return Blocked(sorted(needs), rank.peer_table.leaving or self._has_nothing_else(held))

    def _has_nothing_else(self, held: "set[asyncio.Task[Any] | BlockedThread]") -> bool:
        """Whether ``held`` are all the tasks and threads of the program, and it has no server."""
        engine = self.rank.engine
        if engine.blocked is not None and not held.issuperset(engine.blocked.waiting):
            return False
        blocked = {each.ident for each in held if isinstance(each, BlockedThread)}
        drivers = [engine.drivers[loop] for loop in engine.running_loops()]
        loops = [driver.loop for driver in drivers if driver.thread not in blocked]
        for task in {task for loop in loops for task in asyncio.all_tasks(loop)} - held:
            assert isinstance(task, asyncio.Task)
            if is_users_task(task):
                # It may end, or come to wait for another task, without a call that wakes us.
                waiter = task._fut_waiter  # type: ignore[attr-defined]
                if isinstance(waiter, asyncio.Future) and _runs_here(waiter):
                    self._watch_future(waiter)
                else:
                    self._check_later()
                return False
        if loops and self.server and self.server.is_serving():
            return False
        return not other_threads({*blocked, *(driver.thread for driver in drivers)})

    def _log_if_deadlocked(self, blocked: Blocked | None) -> None:
        if self._is_deadlocked(blocked) and self._is_deadlocked(self._check_again(self.seen)):
            self.reported, number = blocked, self.rank.identity.rank
            lines = explain({number: state_of(self.rank)})
            log.warning("deadlock: rank %d can't go on\n%s", number, "\n".join(lines))

    def _is_deadlocked(self, blocked: Blocked | None) -> bool:
        if blocked is None:
            return False
        for need in blocked.needs:
            if need.any_of:
                self._name_one_sender(need.ranks or range(self.rank.size))
        known = {self.rank.identity.rank: blocked}
        return bool(find_deadlock(known, self._gone(), self.rank.size))

    def _name_one_sender(self, senders: Iterable[int]) -> None:
        """Only the leave of a named peer is reported, so name them until one is still there."""
        rank = self.rank
        for number in senders:
            process = rank.identity.job << 32 | number
            if process != rank.process and rank.peer(process).gone_error is None:
                return

    def _gone(self) -> set[int]:
        peers = (
            peer for peer in self.rank.connections.peers.values() if peer.gone_error is not None
        )
        return {peer.identity.rank for peer in peers if peer.identity.job == self.rank.identity.job}

    def answer(self, question: int) -> None:
        """Tell the launcher what the rank waits for now."""
        if self.rank.engine.thread:
            blocked = self._check_again(None)
            if blocked != self.reported:  # the launcher forgets that report too
                self.reported = None
            self.launcher.tell("blocked", blocked=blocked, question=question)
            self._check_later()

    def _check_again(self, seen: set[int] | None) -> Blocked | None:
        """Read all that has come, and check. Only this searches all objects for a server."""
        if all(self.rank.poll_thoroughly() for _ in range(MAX_POLLS)):
            return None
        kinds = (asyncio.AbstractServer, uvloop.loop.Server)  # type: ignore[attr-defined]
        servers = (each for each in gc.get_objects() if issubclass(type(each), kinds))
        self.server = next((each for each in servers if each.is_serving()), None)
        return self._find_blocked(list(peer_waits(self.rank)), seen)

    def _connect_to_awaited(
        self, found: list[tuple[Operation, int]], blocked: Blocked | None
    ) -> None:
        """If the launcher reports no exits, only a connection shows that a rank has left."""
        rank, first = self.rank, self.rank.identity.job << 32
        for process in {process for _, process in found} - {ANY_SOURCE}:
            rank.peer_table.watch(rank.peer(process))
        for need in blocked.needs if blocked is not None else ():
            if need.any_of:
                senders = set(need.ranks or range(rank.size)) - {rank.identity.rank} - self._gone()
                known = (rank.connections.peers.get(first | number) for number in senders)
                if not any(peer is not None and peer.vc is not None for peer in known):
                    for number in sorted(senders)[:MAX_CONNECTS]:
                        rank.peer_table.watch(rank.peer(first | number))
