"""What a rank does to be observed: it describes itself, notices long waits, and feeds the trace."""

import asyncio
import itertools
import logging
import threading
from functools import partial

from aiompi.bootstrap.base import Bootstrap
from aiompi.core.call_site import format_site
from aiompi.core.rank import Rank
from aiompi.diagnostics.callers import POOL_TASK, POOL_THREAD, runs_users_code, thread_sites
from aiompi.diagnostics.rank_report import idle_waits, is_listener, key_of, state_of
from aiompi.diagnostics.stall_report import RankReport, WaitReport, explain
from aiompi.diagnostics.trace_event import TraceEvent, wall_offset
from aiompi.diagnostics.tracer import Tracer

log = logging.getLogger("aiompi")

LOOKS = 4
"""Looks at the pending operations in each ``stall_after``. No message pays for a timestamp."""
SHORTEST_INTERVAL = 0.01
sessions = itertools.count()


def describe_rank(rank: Rank) -> RankReport:
    """Its pending operations, or if the program has none, where its tasks are; and its threads."""
    state, loop = state_of(rank), rank.engine.loop
    tasks = [] if loop is None else asyncio.all_tasks(loop)
    texts = sorted(f"a thread is at {format_site(site)}" for site in thread_sites())
    waits = [*sorted(idle_waits(state, tasks)), *state.waits, *(WaitReport(t, t) for t in texts)]
    return state._replace(waits=waits, status="" if waits else "no operation is pending")


def watch(rank: Rank, launcher: Bootstrap) -> None:
    """Begin what the settings and the launcher ask for."""

    def on_span(span: TraceEvent) -> None:
        launcher.tell("span", span=span)

    if "span" in launcher.wanted:
        launcher.tell("clock", offset=wall_offset())
        rank.engine.tracer = Tracer(rank, next(sessions), on_span).begin
    if rank.settings.stall_after:
        _look(rank, launcher, {})


def _look(rank: Rank, launcher: Bootstrap, due: dict[object, float]) -> None:
    """``due`` has the time at which each operation that the last look found is to be reported."""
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
    interval = max(limit / LOOKS, SHORTEST_INTERVAL)
    rank.engine.call_later(interval, partial(_look, rank, launcher, due))


def _runs_pool_task(rank: Rank) -> bool:
    """While a worker runs one, its wait for the next order stands for that task."""
    tasks = () if rank.engine.loop is None else asyncio.all_tasks(rank.engine.loop)
    threads = (thread for thread in threading.enumerate() if thread.name == POOL_THREAD)
    return any(task.get_name() == POOL_TASK for task in tasks) or any(map(runs_users_code, threads))
