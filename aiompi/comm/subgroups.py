"""Reduces an idle meeting, the context of a call that only some ranks make, to its counters.

The counters must stay. A call may succeed on one member and be cancelled on another, so no member
knows that the others would forget them too, and the next calls would not match.

A rank does this alone: the context that it makes again has the same id and the same counters.
Until then, messages wait as they do for any context that a rank has yet to make.
"""

import marshal
from itertools import islice
from typing import Any

from aiompi.collectives.call import CallTable
from aiompi.collectives.fingerprint import NUMBER_MASK, NUMBER_SHIFT
from aiompi.comm.attributes import properties_of
from aiompi.core.context import Context
from aiompi.core.rank import Rank

RECENT_MEETINGS = 16
"""How many of a parent's meetings keep their contexts, for reuse and to drop late messages."""
MOST_TAGS = 64
"""A meeting with more keeps its context, in which the members can agree to retire them."""


def _has_only_counters(context: Context) -> bool:
    queues = context.peer_table.queue_table.get(context.id + 1)
    if not context.is_idle() or queues.unexpected.entries() or queues.backlogs:
        return False
    table: Any = context.collectives
    if table is None:
        return True
    if table.refusals or table.broken or (table.late and table.late.errors):
        return False  # it has errors to report
    tags = table.tag_table()
    return not tags.epoch and len(tags.by_tag) <= MOST_TAGS


def _pack(context: Context) -> bytes:
    table: Any = context.collectives
    by_tag = {} if table is None else {0: table.counter(0), **table.tag_table().by_tag}
    counters = [(tag, each.calls, each.failed) for tag, each in by_tag.items() if each.calls]
    return marshal.dumps((context.rank, counters))


def evict_old(parent: Context) -> None:
    """Reduce the least recently used meetings. Two a call, which is more than a call adds."""
    properties, owner = properties_of(parent), Rank.of(parent)
    meetings = properties.subgroups
    excess = max(0, len(meetings) - RECENT_MEETINGS)
    for identifier in list(islice(meetings, min(2, excess))):
        context = meetings.pop(identifier)
        if not _has_only_counters(context):
            meetings[identifier] = context
            continue
        properties.evicted[identifier] = _pack(context)
        parent.dependents.remove(context)
        owner.contexts.forget(context)
        owner.peer_table.queue_table.forget(identifier)
        owner.peer_table.queue_table.forget(identifier + 1)


def restore(context: Context, packed: bytes) -> None:
    """Give a new context its counters, and drop the messages that came late for its past calls."""
    table = context.collectives = CallTable(context)
    for tag, calls, failed in marshal.loads(packed)[1]:
        series = table.counter(tag)
        series.calls, series.failed = calls, failed
    unexpected = context.peer_table.queue_table.get(context.id + 1).unexpected
    late = []
    for message in unexpected.entries():
        number = message.detail >> NUMBER_SHIFT
        known = table.by_key.get(message.tag - number)
        if known is not None and (known.calls - 1 - number) & NUMBER_MASK <= NUMBER_MASK // 2:
            unexpected.remove(message)
            late.append(message)
    for message in late:  # only now, or the budget that one frees would pull the next
        message.drop()


def release_meetings(parent: Context) -> None:
    """Free all meetings of ``parent``, reduced or not."""
    properties = properties_of(parent)
    for context in properties.subgroups.values():
        Rank.of(parent).contexts.free(context)
    while properties.evicted:
        identifier, packed = properties.evicted.popitem()
        parent.peer_table.queue_table.close(identifier + 1, marshal.loads(packed)[0])
