"""Says what a rank is waiting for, and where in the user's program."""

from collections import Counter
from functools import partial
from typing import Any

from aiompi.core.operation import Operation, Waiter
from aiompi.core.rank import Rank
from aiompi.core.sites import Site, awaiting_site, format_site

SHOWN = 20


def describe_pending(rank: Rank) -> list[str]:
    """A line for each pending operation, alike ones together, and one for unmatched messages."""
    calls = Counter(describe_operation(operation) for operation in rank.pending())
    lines = [line if count == 1 else f"{line} ({count} times)" for line, count in calls.items()]
    if len(lines) > SHOWN:
        lines[SHOWN:] = [f"and {len(lines) - SHOWN} more"]
    if unmatched := rank.unmatched():
        lines.append(f"unmatched: {summarise(unmatched)}")
    return lines


def summarise(messages: Counter[str]) -> str:
    """Counts of messages, by description."""
    kinds = [f"{count} {kind}" for kind, count in messages.most_common(SHOWN)]
    total = messages.total()
    more = ", ..." if len(messages) > SHOWN else ""
    return f"{total} message{'' if total == 1 else 's'}: {', '.join(kinds)}{more}"


def describe_operation(operation: Operation) -> str:
    """The call, what holds it up, and its line."""
    site = site_of(operation)
    return operation.describe_wait() + (f" at {format_site(site)}" if site else "")


def site_of(operation: Operation) -> Site | None:
    """Where it was started, or where a task awaits it or a larger one that it is a part of."""
    started: Site | None = operation.site
    if started is not None:
        return started
    for watcher in operation.watchers or []:
        owner: Any = getattr(
            watcher.func if isinstance(watcher, partial) else watcher, "__self__", None
        )
        if isinstance(owner, Operation):
            return site_of(owner)
        task = getattr(owner.callback, "__self__", None) if isinstance(owner, Waiter) else None
        if task is not None:
            return awaiting_site(task.get_coro())
    return None
