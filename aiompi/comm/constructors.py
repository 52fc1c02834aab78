"""What all communicator constructors share.

A constructor is a collective call with two halves. ``share`` checks this rank's arguments and
gives its contribution; what it raises fails the call on every rank. ``build`` makes the result from
the contributions, and must reach the same verdict on every rank. Both get a seed that is unique to
the call, from which every rank derives the same context id.
"""

import logging
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from aiompi._util.attributes import Attributes
from aiompi._util.coroutine import multiphase
from aiompi.collectives.call import Plan
from aiompi.collectives.plans.constructors import Build, Share, construct, construct_agreed
from aiompi.collectives.unmatched import is_late_mismatch
from aiompi.comm.attributes import CommAttributes, Topology, delete_attributes, properties_of
from aiompi.comm.base import CommBase
from aiompi.comm.subgroups import evict_old, release_meetings, restore
from aiompi.core.context import Context, RankMap, derive_id
from aiompi.core.rank import Rank
from aiompi.core.scopes import current_scope
from aiompi.errors import ArgumentTypeError, ErrorClass, MismatchError, MPIError
from aiompi.recovery import control_messages
from aiompi.recovery.state import Recovery

log = logging.getLogger("aiompi")

T = TypeVar("T")
Handle = TypeVar("Handle", bound=CommBase)
Tag = int | str
Made = Coroutine[Any, Any, T]


class Shared:
    """Held by every handle on a communicator. Without any, the next constructor frees it.

    It holds the attributes while it lives. The rank holds the context, so a value that was kept
    there and referred to a handle would never let that be dropped.
    """

    def __init__(self, context: Context, kind: type[CommBase]) -> None:
        self.context, self.kind = context, kind
        self.attributes: Attributes = {}
        if (properties := context.properties) is not None:
            self.attributes, properties.attributes = properties.attributes, {}

    def __del__(self) -> None:
        if not self.context.freed:
            if self.attributes:
                properties_of(self.context).attributes = self.attributes
            Rank.of(self.context).contexts.dropped.append(
                partial(_free_dropped, self.context, self.kind)
            )


def _free_dropped(context: Context, kind: type[CommBase]) -> None:
    owner = Rank.of(context)
    found_again = context.handles is not None and context.handles() is not None
    if context.freed or found_again or (owner.contexts.parent is context):
        return
    handle = handle_on(context, kind)
    try:
        delete_attributes(handle, context)
    except Exception:
        log.exception("the delete callback of an attribute of a dropped communicator raised")
    # Last, since the callback of a communicator that was dropped with this one may use it.
    owner.contexts.dropped.append(partial(_release_unless_freed, handle))


def _release_unless_freed(handle: CommBase) -> None:
    if (context := handle._find()) is not None:
        release(context)


def refer(handle: CommBase, context: Context | None) -> None:
    """Make ``handle`` stand for ``context``. A `Comm` also keeps it from being freed."""
    handle._context = context
    if context is None or not isinstance(handle, CommAttributes):
        return
    shared = context.handles and context.handles()
    if shared is None and context not in (Rank.of(context).world, Rank.of(context).alone):
        shared = Shared(context, type(handle))
        context.handles = weakref.ref(shared)
    handle._shared = shared


def handle_on(context: Context | None, kind: type[Handle]) -> Handle:
    """A handle of class ``kind``, null for None. A subclass's ``__init__`` is not run."""
    handle = kind.__new__(kind)
    CommBase.__init__(handle)
    refer(handle, context)
    return handle


def call_on(name: str, context: Context) -> str:
    """How an error names a call."""
    return f"{name} on rank {context.rank}"


def disagreement(name: str, text: str) -> MismatchError:
    """The error of ranks whose arguments don't fit together."""
    return MismatchError(f"{name}: {text}", ErrorClass.NOT_SAME)


def failed_here_alone(error: BaseException) -> bool:
    """Whether a constructor that raised ``error`` may have given the others a communicator."""
    return not isinstance(error, Exception) or is_late_mismatch(error)


def announce_cancelled(context: Context, origin: int, processes: Iterable[int] = ()) -> None:
    """Have the other ranks, or these ``processes``, revoke what they got from a cancelled call.

    This rank lacks that communicator, so they would wait for it there for ever.
    """
    owner = context.owner
    if context.engine.thread:
        told = processes or (context.both or context).rank_map.members
        control_messages.post(
            [owner.peer(each) for each in told if each != owner.process],
            control_messages.CANCELLED,
            origin,
        )


def _constructing(
    context: Context, name: str, tag: Tag, plan: Plan, kind: str, share: Share, build: Build
) -> Made[Any]:
    origins: list[int] = []

    def share_and_note(seed: int) -> Any:
        contribution = share(seed)
        origins.append(derive_id(seed))
        return contribution

    arguments = kind, share_and_note, build
    call = handle_on(context, CommBase)._collective(name, tag, False, plan, arguments)

    async def body() -> Any:
        try:
            result = await call
        except BaseException as error:
            if origins and failed_here_alone(error):
                announce_cancelled(context, origins[0])
            raise
        made = result._context if isinstance(result, CommBase) else result
        if isinstance(made, Context):
            made.origin = origins[0]
            if (recovery := Rank.of(context).extension(Recovery)) is not None:
                recovery.revoke_if_cancelled(made)
        return result

    return multiphase(body, call)


def gathering(
    context: Context,
    name: str,
    tag: Tag,
    share: Callable[[int], Any],
    build: Callable[[int, list[Any]], T],
) -> Made[T]:
    """A call in which ``build`` gets every rank's contribution."""
    return _constructing(context, name, tag, construct, name, share, build)


def agreeing(
    context: Context,
    name: str,
    tag: Tag,
    check: Callable[[], tuple[str, T]],
    build: Callable[[int, T], Any],
    kind: str | None = None,
    parent: Context | None = None,
) -> Made[Any]:
    """A call whose arguments must be the same on all ranks, in O(log size).

    ``check`` gives a line that shows them, and what ``build`` needs of them. If ``context`` is
    a meeting, errors name ranks as its ``parent`` does.
    """
    checked: list[T] = []

    def share(seed: int) -> str:
        text, arguments = check()
        checked.append(arguments)
        return f"{text}\n{(parent or context).rank}"

    def compare(seed: int, extremes: list[str]) -> Any:
        (one, rank), (other, other_rank) = (each.rsplit("\n", 1) for each in extremes)
        if one != other:
            raise disagreement(name, f"rank {rank} gave {one}, but rank {other_rank} gave {other}")
        return build(seed, checked[0])

    return _constructing(context, name, tag, construct_agreed, kind or name, share, compare)


def processes_at(context: Context, ranks: Sequence[int]) -> Sequence[int]:
    """The process ids of some ranks. For all ranks in order, it is the context's own list."""
    members = context.rank_map.members
    if len(ranks) == context.size and all(rank == place for place, rank in enumerate(ranks)):
        return members
    return [members[rank] for rank in ranks]


def offspring(
    parent: Context,
    identifier: int,
    members: Sequence[int],
    remote: Sequence[int] | None = None,
    hints: dict[str, str] | None = None,
    topology: Topology | None = None,
) -> Context:
    """A new context of ``members``, which include this process, facing any ``remote`` group."""
    owner = Rank.of(parent)
    owner.contexts.free_dropped()
    if members is parent.rank_map.members:
        context = Context(owner, identifier, parent.rank_map, parent.rank)
    else:
        context = Context(owner, identifier, RankMap(owner, members), members.index(owner.process))
    if remote is not None:
        context.set_remote_group(
            parent.targets if remote is parent.targets.members else RankMap(owner, remote)
        )
    owner.contexts.on_create(context)
    if hints or topology is not None:
        properties = properties_of(context)
        properties.hints, properties.topology = hints or {}, topology
    return context


def meeting(parent: Context, purpose: str, members: Sequence[int]) -> Context:
    """A context for a call that only ``members`` make. They need not agree on their order.

    Make the call at once: a later meeting may reduce an idle one to its counters.
    """
    evict_old(parent)
    ordered = sorted(members)
    return meeting_with_id(parent, derive_id(parent.id, purpose, tuple(ordered)), ordered)


def meeting_with_id(parent: Context, identifier: int, ordered: Sequence[int]) -> Context:
    """`meeting`, where its id and the order of its members are known."""
    properties = properties_of(parent)
    context = properties.subgroups.pop(identifier, None)
    if context is None:
        context = offspring(parent, identifier, ordered)
        parent.adopt(context)
        if identifier in properties.evicted:
            restore(context, properties.evicted.pop(identifier))
    properties.subgroups[identifier] = context
    if (scope := current_scope.get()) is not None and scope.number:
        scope.meetings[identifier] = parent.id, list(ordered)
    return context


@contextmanager
def checking_groups(parent: Context) -> Iterator[None]:
    """Count it if the block refuses a group: the call then has no meeting, and so no number."""
    try:
        yield
    except MPIError:
        # As a refused tag in a context of its own, which a pool knows how to bring back in step.
        counter = meeting_with_id(parent, derive_id(parent.id, "refused"), parent.rank_map.members)
        with suppress(ArgumentTypeError):
            handle_on(counter, CommBase)._collective("", None, False, construct, ()).close()
        raise


def refused_groups(parent: Context) -> str:
    """Words for the count of `checking_groups`, which the members of a meeting must compare."""
    counter = properties_of(parent).subgroups.get(derive_id(parent.id, "refused"))
    table: Any = counter and counter.collectives
    return f" (with {table.refusals} refused for a bad group before it)" if table else ""


def release(context: Context) -> None:
    """Free a context and its meetings."""
    if context.properties is not None:
        release_meetings(context)
    Rank.of(context).contexts.free(context)
