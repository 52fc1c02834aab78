"""Describes what a rank is waiting for, and where in the user's program."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from aiompi._util.call_site import format_site
from aiompi.core.constants import ANY_SOURCE, UNDEFINED
from aiompi.core.operation import Operation
from aiompi.core.rank import Rank
from aiompi.core.receive import PostedReceive
from aiompi.core.send import Send
from aiompi.core.wire import NOTICE
from aiompi.diagnostics.callers import origin_of, site_behind, suspended_site, thread_sites
from aiompi.diagnostics.stall_report import (
    CollectiveReport,
    EnvelopeReport,
    Need,
    RankReport,
    UnexpectedReport,
    WaitReport,
)
from aiompi.recovery.state import AgreementWait

MAX_ITEMS = 500
"""The most different waits, and kinds of unexpected message, in one report."""
MAX_SERIES = 50_000
"""With more tags of collectives than this, a rank can't say which calls it has made."""
LISTENER = "aiompi."
"""The prefix of the names of tasks that always have a receive pending. They explain no stall."""
OTHER_JOB = UNDEFINED
"""In place of a rank of the world: a process of another job."""
LOCKS = ("Lock", "Lock_all")
"""These wait for whoever holds the lock, which may be any rank."""
ROOTED = re.compile(r"i?(bcast|gatherv?|scatterv?|reduce)(_init)?", re.IGNORECASE)
"""The collectives in which a rank may wait for work or for results, as it does in a receive."""


def describe_rank(rank: Rank | None) -> RankReport:
    """`state_of`, plus where the threads are, and where the tasks are if no operation waits."""
    if rank is None:
        return RankReport()
    state, engine = state_of(rank), rank.engine
    tasks = [task for loop in engine.running_loops() for task in asyncio.all_tasks(loop)]
    shown = waiting_threads(rank)  # by their operations or their tasks
    texts = sorted(f"a thread is at {format_site(site)}" for site in thread_sites(shown))
    waits = [*sorted(idle_waits(state, tasks)), *state.waits, *(WaitReport(t, t) for t in texts)]
    return state._replace(waits=waits, status="" if waits else "no operation is pending")


def waiting_threads(rank: Rank) -> list[int]:
    """The threads that wait in a blocking call, or in an event loop that drives the engine."""
    engine = rank.engine
    blocked = [] if engine.blocked is None else [each.ident for each in engine.blocked.waiting]
    loops = [each.thread for each in engine.drivers.values() if _waits_for_events(each.loop)]
    return blocked + loops


def _waits_for_events(loop: asyncio.AbstractEventLoop) -> bool:
    return loop.is_running() and asyncio.current_task(loop) is None


def state_of(rank: Rank) -> RankReport:
    """A rank's pending operations, for `aiompi.diagnostics.stall_report.explain`."""
    needs: dict[Operation, set[int]] = {}
    for part, process in peer_waits(rank):
        if process != ANY_SOURCE:
            needs.setdefault(outermost_operation(part), set()).add(in_world(rank, process))
    waits = Counter(_wait_of(rank, each, needs.get(each, set())) for each in rank.pending())
    unexpected = Counter(
        EnvelopeReport(identifier, in_world(rank, message.inbound.writer.process), message.tag)
        for identifier, queues in rank.peer_table.queue_table.by_context.items()
        if identifier % 2 == 0
        for message in queues.unexpected.entries()
    )
    calls = [
        (identifier, series, count)
        for identifier, context in rank.contexts.items()
        if context.collectives is not None
        for series, count in context.collectives.calls_made()
    ]
    return RankReport(
        [wait._replace(times=times) for wait, times in islice(waits.items(), MAX_ITEMS)],
        [UnexpectedReport(*each) for each in islice(unexpected.items(), MAX_ITEMS)],
        calls if len(calls) <= MAX_SERIES else None,
    )


def in_world(rank: Rank, process: int) -> int:
    """The rank in the world of a process, or `OTHER_JOB`."""
    return process & 0xFFFFFFFF if process >> 32 == rank.identity.job else OTHER_JOB


def task_waits(verb: str, tasks: Iterable[asyncio.Task[Any]]) -> list[WaitReport]:
    """Where the program's own code has suspended ``tasks``."""
    sites = (suspended_site(task) for task in tasks if not (task.done() or _is_running(task)))
    texts = (f"{verb} at {format_site(site)}" for site in sites if site)
    return [WaitReport(text, text) for text in texts]


def _is_running(task: asyncio.Task[Any]) -> bool:
    return getattr(task.get_coro(), "cr_running", False)


def idle_waits(state: RankReport, tasks: Iterable[asyncio.Task[Any]]) -> list[WaitReport]:
    """Where ``tasks`` are suspended, unless the program has an operation pending."""
    if not all(wait.kind.startswith(LISTENER) for wait in state.waits):
        return []
    return task_waits("waits" if state.waits else "waits outside aiompi", tasks)


def peer_waits(rank: Rank) -> Iterator[tuple[Operation, int]]:
    """Each operation that waits for another process, with that process or ``ANY_SOURCE``."""
    for identifier, queues in rank.peer_table.queue_table.by_context.items():
        for receive in queues.waiting_receives():
            members = rank.contexts[identifier & ~1].targets.members
            yield receive, members[receive.peer_rank] if receive.peer_rank >= 0 else ANY_SOURCE
        if queues.handler is not None:
            locks = (each for each in queues.handler.pending() if each.name in LOCKS)
            yield from ((lock, ANY_SOURCE) for lock in locks)
    for wait in rank.waits:
        if isinstance(wait, AgreementWait):
            members = wait.round.context.rank_map.members
            yield from ((wait, members[each]) for each in wait.round.waits_for())
    for process, peer in rank.connections.peers.items():
        yield from (
            (send, process) for send in peer.send_queue.active_sends() if not send.flags & NOTICE
        )
        receivers = (message.receiver for message in peer.rendezvous.messages.values())
        yield from ((each, process) for each in receivers if each is not None)


def outermost_operation(operation: Operation) -> Operation:
    """The call that ``operation`` is a part of, or is."""
    while operation.parent is not None:
        operation = operation.parent
    return operation


def key_of(operation: Operation) -> int:
    """Identifies one wait. Operation objects are reused, so their ids alone do not."""
    number = operation.order if isinstance(operation, PostedReceive) else 0
    if isinstance(operation, Send):  # one that has not left has no token yet
        number = operation.token if operation.is_envelope_sent() else operation.engine.started
    return hash((id(operation), number, operation.tag))


def is_listener(operation: Operation) -> bool:
    """Whether this is a receive that aiompi always has pending."""
    origin = origin_of(operation)
    return isinstance(origin, asyncio.Task) and origin.get_name().startswith(LISTENER)


def need_of(rank: Rank, whole: Operation, own: list[tuple[Operation, int]]) -> Need | None:
    """What a call with these `peer_waits` waits for. None if another job could end it."""
    first, source = own[0]
    key = key_of(first)
    if whole.name in LOCKS:
        members = [process for each in rank.contexts.values() for process in each.targets.members]
        shared = any(in_world(rank, process) == OTHER_JOB for process in members)
        return None if shared else Need(key, (), True, False)
    posted = [part for part, _ in own if isinstance(part, PostedReceive)]
    processes: Sequence[int] = sorted({process for _, process in own})
    if source == ANY_SOURCE:
        processes = rank.contexts[_context_of(rank, posted[0]) & ~1].targets.members
        if processes == rank.world.rank_map.members:
            return Need(key, (), True, True)
        processes = sorted({*processes, rank.process})
    ranks = [in_world(rank, process) for process in processes]
    one_way = not hasattr(whole, "origin") or ROOTED.fullmatch(whole.name) is not None
    receives = one_way and len(posted) == len(own)
    return None if OTHER_JOB in ranks else Need(key, ranks, source == ANY_SOURCE, receives)


def _context_of(rank: Rank, receive: PostedReceive) -> int:
    all_queues = rank.peer_table.queue_table.by_context
    return next(key for key, queues in all_queues.items() if queues is receive.queues)


def _wait_of(rank: Rank, operation: Operation, needs: set[int]) -> WaitReport:
    if operation.name == "leave":
        return WaitReport("leave", "has returned, and waits for its sends to be taken")
    site = origin_of(operation)
    if isinstance(site, asyncio.Task):
        if (name := site.get_name()).startswith(LISTENER):
            return WaitReport(name, name)
        site = site_behind(site)
    where = f" at {format_site(site)}" if site else ""
    return WaitReport(
        operation.name + where,
        operation.describe_wait() + where,
        tuple(sorted(needs - {OTHER_JOB})),
        _envelope_wanted(rank, operation, needs),
        _collective_of(rank, operation),
    )


def _envelope_wanted(rank: Rank, operation: Operation, needs: set[int]) -> EnvelopeReport | None:
    if not (isinstance(operation, PostedReceive) and operation.waiting):
        return None
    return EnvelopeReport(
        _context_of(rank, operation), min(needs, default=ANY_SOURCE), operation.tag
    )


def _collective_of(rank: Rank, operation: Any) -> CollectiveReport | None:
    if not hasattr(operation, "origin"):  # collectives are a layer above this one
        return None
    members: Sequence[int] = range(rank.size)
    if operation.context.rank_map.members != rank.world.rank_map.members:
        members = tuple(in_world(rank, process) for process in operation.context.rank_map.members)
    context, series, serial = operation.origin()
    return CollectiveReport(context, series, serial, members)
