"""What a rank records only on request: a trace of its operations, and reports of long waits."""

import asyncio
import itertools
import logging
import threading
import time
from collections.abc import Callable
from functools import lru_cache, partial

from aiompi._util.call_site import Site, format_site
from aiompi.bootstrap.base import Bootstrap
from aiompi.core.operation import Operation, WaitSet
from aiompi.core.rank import Rank
from aiompi.core.receive import Receive
from aiompi.core.send import PayloadCopy, Send
from aiompi.core.wire import COLLECTIVE, NOTICE, RMA
from aiompi.diagnostics.callers import (
    POOL_TASK,
    POOL_THREAD,
    running_site,
    runs_users_code,
)
from aiompi.diagnostics.rank_report import (
    OTHER_JOB,
    in_world,
    is_listener,
    key_of,
    state_of,
)
from aiompi.diagnostics.stall_report import explain
from aiompi.diagnostics.trace_event import TraceEvent, wall_offset

log = logging.getLogger("aiompi")

CHECKS_PER_PERIOD = 4
"""Checks of the pending operations in each ``stall_after``. Messages need no timestamps."""
SHORTEST_INTERVAL = 0.01
sessions = itertools.count()


def start_monitoring(rank: Rank, launcher: Bootstrap) -> None:
    """Start the trace and the reports of long waits, if they were asked for."""

    def on_event(span: TraceEvent) -> None:
        launcher.tell("span", span=span)

    if "span" in launcher.wanted:
        launcher.tell("clock", offset=wall_offset())
        rank.engine.tracer = Tracer(rank, next(sessions), on_event).begin
    if rank.settings.stall_after:
        _check(rank, launcher, {})


def _check(rank: Rank, launcher: Bootstrap, due: dict[object, float]) -> None:
    """``due`` has the time at which to report each operation that the last check found."""
    limit, now = rank.settings.stall_after, rank.engine.now()
    busy = _runs_pool_task(rank)
    keys = [key_of(each) for each in rank.pending() if busy or not is_listener(each)]
    due = {key: due.get(key, now + limit) for key in keys}
    if overdue := [key for key, time in due.items() if time <= now]:
        due |= dict.fromkeys(overdue, float("inf"))
        if "stalled" in launcher.wanted:
            launcher.tell("stalled")
        else:
            lines = explain({rank.identity.rank: state_of(rank)})
            log.warning("an operation has waited for %g s\n%s", limit, "\n".join(lines))
    interval = max(limit / CHECKS_PER_PERIOD, SHORTEST_INTERVAL)
    rank.engine.call_later(interval, partial(_check, rank, launcher, due))


def _runs_pool_task(rank: Rank) -> bool:
    """While a pool worker runs a task, its wait for the next order stands for that task."""
    tasks = (task for loop in rank.engine.running_loops() for task in asyncio.all_tasks(loop))
    threads = (thread for thread in threading.enumerate() if thread.name == POOL_THREAD)
    return any(task.get_name() == POOL_TASK for task in tasks) or any(map(runs_users_code, threads))


class Tracer:
    """``session`` counts this process's joins, which are the same on every rank."""

    def __init__(self, rank: Rank, session: int, on_event: Callable[[TraceEvent], None]) -> None:
        self.rank = rank
        self.session = session
        self.on_event = on_event

    def begin(self, operation: Operation) -> None:
        """An operation has been set up. Only the fields of `Operation` itself can be read yet."""
        operation.watch(partial(self._end, operation, running_site(), time.monotonic_ns()))

    def _end(self, operation: Operation, site: Site | None, start: int) -> None:
        end = time.monotonic_ns()
        if type(operation) in (Operation, PayloadCopy):
            return  # these only make a task wait
        name, step = operation.name, operation.parent is not None
        facts: dict[str, int | str] = {}
        sent = received = None
        if isinstance(operation, Send):
            if operation.flags & NOTICE:
                return
            if operation.flags & (COLLECTIVE | RMA):
                name, step = f"{name}: send", True
            if operation.is_envelope_sent():
                peer: int = operation.writer.process
                facts = {"to": self._name(peer), "bytes": operation.nbytes}
                sent = self._message_id(self.rank.process, peer, operation.token)
        elif isinstance(operation, Receive) and (message := operation.message) is not None:
            peer = message.inbound.writer.process
            facts = {"from": self._name(peer), "bytes": message.size}
            if message.flags & (COLLECTIVE | RMA):
                name, step = f"{name}: receive", True
            else:
                facts["tag"] = str(message.tag)  # a viewer's numbers have only 53 bits
            if not message.flags & NOTICE:
                received = self._message_id(peer, self.rank.process, message.token)
        if not step:
            arguments = "" if isinstance(operation, WaitSet) else operation.arguments()
            facts["call"] = f"{name}({arguments})"
            if site is not None:
                facts["line"] = _line(site, site[0].co_filename)
        if operation.cancelled or operation.error is not None:
            facts["outcome"] = "cancelled" if operation.cancelled else repr(operation.error)
        self.on_event(TraceEvent(name, step, start, end, facts, sent, received))

    def _name(self, process: int) -> int | str:
        rank = in_world(self.rank, process)
        return "another job" if rank == OTHER_JOB else rank

    def _message_id(self, sender: int, receiver: int, token: int) -> int:
        # A tuple of ints has the same hash in every process.
        return hash((self.session, sender, receiver, token)) & (1 << 63) - 1


@lru_cache(maxsize=1024)
def _line(site: Site, file: str) -> str:
    """``file`` is part of the key because equal code objects may come from different files."""
    return format_site(site)
