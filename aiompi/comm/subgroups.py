"""The constructors that only the members of a group call, and the contexts of those calls.

A subgroup context serves a call that only some ranks make, such as ``Create_group``. An idle one is
evicted, but its call counters must stay. A call may succeed on one member and be cancelled on
another, so the members can't know when all of them may forget the counters.

Eviction is local: the context that a rank makes again has the same id and the same counters. Until
then, messages wait as they do for any context that a rank has not made yet.
"""

import marshal
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from aiompi._util.arguments import brief
from aiompi.collectives.call import Call, CallTable
from aiompi.collectives.fingerprint import NUMBER_MASK, NUMBER_SHIFT
from aiompi.collectives.plans.constructors import Constructor
from aiompi.comm.attributes import Properties, properties_of
from aiompi.comm.base import CommBase, collective_context
from aiompi.comm.constructors import (
    CommT,
    Pending,
    Tag,
    call_name,
    checked_hints,
    new_context,
    new_handle,
    start,
)
from aiompi.comm.group import Group, positions
from aiompi.comm.split import ranks_in
from aiompi.core.context import Context
from aiompi.core.context_table import child_id
from aiompi.core.rank import Rank
from aiompi.core.scopes import current_scope
from aiompi.errors import ArgumentTypeError

REFUSALS, CREATE_GROUP, CREATE_FROM_GROUP, CREATE_FROM_GROUPS, LEADERS = -1, -2, -3, -4, -5
"""What a subgroup context is for. They are negative, so that none is the key of a tag."""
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


def _evict_old(parent: Context) -> None:
    """Evict up to two of the least recently used contexts, which is more than one call adds."""
    properties, owner = properties_of(parent), Rank.of(parent)
    subgroups = properties.subgroups
    excess = len(subgroups) - RECENT_SUBGROUPS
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


def _restore(context: Context, packed: bytes) -> None:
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


def subgroup_context(parent: Context, purpose: int, members: list[int]) -> Context:
    """A context for a call that only ``members`` make. They need not agree on their order.

    Make the call at once, because asking for another subgroup context may evict an idle one.
    """
    if parent.properties is not None and len(parent.properties.subgroups) > RECENT_SUBGROUPS:
        _evict_old(parent)
    digest = 0
    for process in members:
        digest ^= child_id(purpose, hash(process))  # the hash of an int is the same in all ranks
    return subgroup_context_with_id(parent, child_id(child_id(parent.id, purpose), digest), members)


def subgroup_context_with_id(parent: Context, identifier: int, members: Sequence[int]) -> Context:
    """As `subgroup_context`, when the id is known."""
    properties: Properties = parent.properties or properties_of(parent)
    subgroups = properties.subgroups
    context = subgroups.pop(identifier, None)
    if context is None:
        ordered = members if members is parent.rank_map.members else sorted(members)
        context = new_context(parent, identifier, ordered)
        parent.add_dependent(context)
        if identifier in properties.evicted:
            _restore(context, properties.evicted.pop(identifier))
    subgroups[identifier] = context
    if (scope := current_scope.get()) is not None and scope.number:
        scope.subgroups[identifier] = parent.id, list(members)
    return context


def count_refused_group(parent: Context) -> None:
    """Count a call that was refused for a bad group. Such a call has no context to number it."""
    # It counts as a refused tag in a separate context, which a pool can resynchronize.
    identifier = child_id(parent.id, REFUSALS)
    counter = subgroup_context_with_id(parent, identifier, parent.rank_map.members)
    with suppress(ArgumentTypeError):
        table: Any = collective_context(counter, "", None).collectives
        table.counter(None)


def _refusals(parent: Context) -> int:
    """The count of `count_refused_group`, for a parent that has a subgroup context."""
    counter = parent.properties.subgroups.get(child_id(parent.id, REFUSALS))
    table: Any = counter and counter.collectives
    return 0 if table is None else table.refusals


def _is_part(members: list[int], whole: Any) -> bool:
    if type(whole) is not range:
        return set(whole).issuperset(members)
    first, end = whole.start, whole.stop
    for process in members:  # noqa: SIM110 (a generator is slow)
        if not first <= process < end:
            return False
    return True


def checked_members(parent: Context, group: Any, name: str, argument: str) -> list[int]:
    """The processes of ``group``, in a list that must not be changed. It refuses a bad group."""
    given = group._members if isinstance(group, Group) else None
    members: Any = given if given is None or type(given) is list else list(given)
    whole = parent.rank_map.members
    if members is None or not (given is whole or _is_part(members, whole)):
        count_refused_group(parent)
        ranks_in(parent, group, f"{call_name(name, parent)}: {argument}")  # raises
    listed: list[int] = members
    return listed


def digest_members(digest: int, members: list[int]) -> int:
    """A hash of ``digest``, and of some processes in their order."""
    for process in members:
        digest = child_id(digest, hash(process))
    return digest


class CreateGroup(Constructor):
    """``Create_group`` and ``Create_from_group``. ``members`` is None if the result is null."""

    parent: Context
    members: list[int] | None
    info: Any
    errhandler: Any
    handle_class: Any

    def start_among(self, callers: list[int] | None, purpose: int, name: str, tag: Tag) -> Any:
        """Start the call in the subgroup context of ``callers``, or else of this rank alone."""
        parent = self.parent
        context = subgroup_context(parent, purpose, callers or [parent.owner.process])
        kind = "Create_intercomm" if purpose == CREATE_FROM_GROUPS else "Create_group"
        self.setup(context, name, kind)
        self.refusals = _refusals(parent)
        return start(self, tag)

    def check(self) -> None:
        self.hints = checked_hints(self.info)

    def share(self, call: Call) -> None:
        self.compare(call, digest_members(self.refusals, self.members or []))

    def shown_rank(self) -> int:
        return self.parent.rank

    def describe(self) -> Any:
        return f"the group {self.show(self.members)}{self.show_refusals()}"

    def show(self, members: list[int] | None) -> str:
        """Some members as text, by their ranks in the parent."""
        return brief(positions(members or (), self.parent.rank_map.members))

    def show_refusals(self) -> str:
        """The end of `describe`."""
        return f" (with {self.refusals} refused for a bad group before it)" if self.refusals else ""

    def build(self, objects: Any) -> Any:
        return self.make_handle(None)

    def make_handle(self, remote: list[int] | None) -> Any:
        """The new communicator, with the group's session and the error handler."""
        if self.members is None:
            return new_handle(None, self.handle_class)
        members = self.parent.rank_map.members if self.is_whole else self.members
        made = new_context(self.parent, self.seed, members, remote, self.hints)
        if self.session is not None or self.errhandler is not None:
            properties = properties_of(made)
            properties.session, properties.errhandler = self.session, self.errhandler
        return new_handle(made, self.handle_class)

    def take(self, parent: Context, group: Any, info: Any, errhandler: Any, kind: Any) -> None:
        """Keep the arguments. ``group`` has been checked, and may be freed before the call ends."""
        self.parent, self.session = parent, group._owner[2]
        self.is_whole = group._members is parent.rank_map.members
        self.info, self.errhandler, self.handle_class = info, errhandler, kind


def create_group(
    comm: CommBase, name: str, group: Any, tag: Tag, info: Any, errhandler: Any, kind: type[CommT]
) -> Pending[CommT]:
    """Start a `CreateGroup`. Without a valid group there is nobody to tell of an error."""
    parent = comm._here()
    members = checked_members(parent, group, name, "group")
    constructor = CreateGroup.__new__(CreateGroup)
    constructor.take(parent, group, info, errhandler, kind)
    constructor.members = members if parent.owner.process in members else None
    purpose = CREATE_GROUP if name == "Create_group" else CREATE_FROM_GROUP
    call: Pending[CommT] = constructor.start_among(constructor.members, purpose, name, tag)
    return call
