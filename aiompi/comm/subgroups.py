"""Evicts idle subgroup contexts, and keeps only their call counters.

A subgroup context serves a call that only some ranks make, such as ``Create_group``. Its counters
must stay. A call may succeed on one member and be cancelled on another, so the members can't know
when all of them may forget the counters, and their next calls would not match.

Eviction is local: the context that a rank makes again has the same id and the same counters. Until
then, messages wait as they do for any context that a rank has not made yet.
"""

import marshal
from itertools import islice
from typing import Any

from aiompi.collectives.call import CallTable
from aiompi.collectives.fingerprint import NUMBER_MASK, NUMBER_SHIFT
from aiompi.comm.attributes import properties_of
from aiompi.core.context import Context
from aiompi.core.rank import Rank

RECENT_SUBGROUPS = 16
"""How many of a parent's subgroup contexts are kept, for reuse and to drop late messages."""
MOST_TAGS = 64
"""A context with more tags is kept, so that its members can agree to retire them."""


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
    """Evict up to two of the least recently used contexts, which is more than one call adds."""
    properties = properties_of(parent)
    subgroups = properties.subgroups
    excess = len(subgroups) - RECENT_SUBGROUPS
    if excess <= 0:
        return
    owner = Rank.of(parent)
    for identifier in list(islice(subgroups, min(2, excess))):
        context = subgroups.pop(identifier)
        if not _has_only_counters(context):
            subgroups[identifier] = context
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
        counter = table.counter(tag)
        counter.calls, counter.failed = calls, failed
    unexpected = context.peer_table.queue_table.get(context.id + 1).unexpected
    late = []
    for message in unexpected.entries():
        number = message.detail >> NUMBER_SHIFT
        known = table.by_key.get(message.tag - number)
        if known is not None and (known.calls - 1 - number) & NUMBER_MASK <= NUMBER_MASK // 2:
            unexpected.remove(message)
            late.append(message)
    for message in late:  # only now, or the credit that one frees would let the next one in
        message.drop()


def release_subgroups(parent: Context) -> None:
    """Free all subgroup contexts of ``parent``, evicted or not."""
    properties = properties_of(parent)
    for context in properties.subgroups.values():
        Rank.of(parent).contexts.free(context)
    while properties.evicted:
        identifier, packed = properties.evicted.popitem()
        parent.peer_table.queue_table.close(identifier + 1, marshal.loads(packed)[0])
