"""What all communicator constructors share: the collective call, new contexts, and handles.

A constructor is a collective call with two callbacks. ``share`` checks this rank's arguments and
returns its contribution; if it raises, the call fails on every rank. ``build`` makes the result
from the contributions, and must succeed or fail alike on every rank. Both get a seed that is unique
to the call, from which every rank derives the same context id.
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
from aiompi.comm.subgroups import evict_old, release_subgroups, restore
from aiompi.core.context import Context, RankMap, derive_id
from aiompi.core.rank import Rank
from aiompi.core.scopes import current_scope
from aiompi.errors import ArgumentTypeError, ErrorClass, MismatchError, MPIError
from aiompi.recovery import control_messages
from aiompi.recovery.state import Recovery

log = logging.getLogger("aiompi")

T = TypeVar("T")
CommT = TypeVar("CommT", bound=CommBase)
Tag = int | str
Pending = Coroutine[Any, Any, T]


class CommSharedState:
    """Every handle on a communicator holds this. Once none does, the next constructor frees it.

    It holds the attributes while it lives. The rank holds the context, so an attribute in the
    context that referred to a handle would keep that handle alive for ever.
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
    has_new_handle = context.handles is not None and context.handles() is not None
    if context.freed or has_new_handle or (owner.contexts.parent is context):
        return
    handle = new_handle(context, kind)
    try:
        delete_attributes(handle, context)
    except Exception:
        log.exception("the delete callback of an attribute of a dropped communicator raised")
    # Last, since the callback of a communicator that was dropped with this one may use it.
    owner.contexts.dropped.append(partial(_release_unless_freed, handle))


def _release_unless_freed(handle: CommBase) -> None:
    if (context := handle._find()) is not None:
        release(context)


def bind_handle(handle: CommBase, context: Context | None) -> None:
    """Make ``handle`` refer to ``context``. A `Comm` also keeps the context from being freed."""
    handle._context = context
    if context is None or not isinstance(handle, CommAttributes):
        return
    shared = context.handles and context.handles()
    if shared is None and context not in (Rank.of(context).world, Rank.of(context).alone):
        shared = CommSharedState(context, type(handle))
        context.handles = weakref.ref(shared)
    handle._shared = shared


def new_handle(context: Context | None, kind: type[CommT]) -> CommT:
    """A handle of class ``kind``, null for None. A subclass's ``__init__`` is not run."""
    handle = kind.__new__(kind)
    CommBase.__init__(handle)
    bind_handle(handle, context)
    return handle


def call_name(name: str, context: Context) -> str:
    """The name of a call in error messages."""
    return f"{name} on rank {context.rank}"


def mismatch_error(name: str, text: str) -> MismatchError:
    """The error for ranks whose arguments don't match."""
    return MismatchError(f"{name}: {text}", ErrorClass.NOT_SAME)


def failed_here_alone(error: BaseException) -> bool:
    """Whether a constructor that raised ``error`` may have given the others a communicator."""
    return not isinstance(error, Exception) or is_late_mismatch(error)


def announce_cancelled(context: Context, origin: int, processes: Iterable[int] = ()) -> None:
    """Tell the other ranks, or these ``processes``, to revoke the result of a cancelled call.

    This rank does not have that communicator, so they would wait for it there for ever.
    """
    owner = context.owner
    if context.engine.thread:
        receivers = processes or (context.both or context).rank_map.members
        control_messages.post(
            [owner.peer(each) for each in receivers if each != owner.process],
            control_messages.CANCELLED,
            origin,
        )


def _constructor_call(
    context: Context, name: str, tag: Tag, plan: Plan, kind: str, share: Share, build: Build
) -> Pending[Any]:
    origins: list[int] = []

    def share_and_record_id(seed: int) -> Any:
        contribution = share(seed)
        origins.append(derive_id(seed))
        return contribution

    arguments = kind, share_and_record_id, build
    call = new_handle(context, CommBase)._collective(name, tag, False, plan, arguments)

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


def allgather_call(
    context: Context,
    name: str,
    tag: Tag,
    share: Callable[[int], Any],
    build: Callable[[int, list[Any]], T],
) -> Pending[T]:
    """A constructor call in which ``build`` gets every rank's contribution."""
    return _constructor_call(context, name, tag, construct, name, share, build)


def same_arguments_call(
    context: Context,
    name: str,
    tag: Tag,
    check: Callable[[], tuple[str, T]],
    build: Callable[[int, T], Any],
    kind: str | None = None,
    parent: Context | None = None,
) -> Pending[Any]:
    """A constructor call whose arguments must be the same on all ranks. It takes O(log size).

    ``check`` returns a line of text that shows the arguments, and the value that ``build`` needs.
    If ``context`` is a subgroup context, errors use the rank numbers of its ``parent``.
    """
    checked: list[T] = []

    def share(seed: int) -> str:
        text, arguments = check()
        checked.append(arguments)
        return f"{text}\n{(parent or context).rank}"

    def compare(seed: int, extremes: list[str]) -> Any:
        (one, rank), (other, other_rank) = (each.rsplit("\n", 1) for each in extremes)
        if one != other:
            raise mismatch_error(
                name, f"rank {rank} gave {one}, but rank {other_rank} gave {other}"
            )
        return build(seed, checked[0])

    return _constructor_call(context, name, tag, construct_agreed, kind or name, share, compare)


def processes_at(context: Context, ranks: Sequence[int]) -> Sequence[int]:
    """The process ids of some ranks. For all ranks in order, it is the context's own list."""
    members = context.rank_map.members
    if len(ranks) == context.size and all(rank == place for place, rank in enumerate(ranks)):
        return members
    return [members[rank] for rank in ranks]


def new_context(
    parent: Context,
    identifier: int,
    members: Sequence[int],
    remote: Sequence[int] | None = None,
    hints: dict[str, str] | None = None,
    topology: Topology | None = None,
) -> Context:
    """A new context of ``members``, which include this process, and of any ``remote`` group."""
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


def subgroup_context(parent: Context, purpose: str, members: Sequence[int]) -> Context:
    """A context for a call that only ``members`` make. They need not agree on their order.

    Make the call at once, because asking for another subgroup context may evict an idle one.
    """
    evict_old(parent)
    ordered = sorted(members)
    return subgroup_context_with_id(parent, derive_id(parent.id, purpose, tuple(ordered)), ordered)


def subgroup_context_with_id(parent: Context, identifier: int, ordered: Sequence[int]) -> Context:
    """As `subgroup_context`, when the id and the order of the members are known."""
    properties = properties_of(parent)
    context = properties.subgroups.pop(identifier, None)
    if context is None:
        context = new_context(parent, identifier, ordered)
        parent.add_dependent(context)
        if identifier in properties.evicted:
            restore(context, properties.evicted.pop(identifier))
    properties.subgroups[identifier] = context
    if (scope := current_scope.get()) is not None and scope.number:
        scope.subgroups[identifier] = parent.id, list(ordered)
    return context


@contextmanager
def checking_groups(parent: Context) -> Iterator[None]:
    """Count the calls whose group the block refuses. Such a call has no context to number it."""
    try:
        yield
    except MPIError:
        # It counts as a refused tag in a separate context, which a pool can resynchronize.
        counter = subgroup_context_with_id(
            parent, derive_id(parent.id, "refused"), parent.rank_map.members
        )
        with suppress(ArgumentTypeError):
            new_handle(counter, CommBase)._collective("", None, False, construct, ()).close()
        raise


def refused_groups(parent: Context) -> str:
    """The count of `checking_groups` as text, for the members of a subgroup to compare."""
    counter = properties_of(parent).subgroups.get(derive_id(parent.id, "refused"))
    table: Any = counter and counter.collectives
    return f" (with {table.refusals} refused for a bad group before it)" if table else ""


def release(context: Context) -> None:
    """Free a context and its subgroup contexts."""
    if context.properties is not None:
        release_subgroups(context)
    Rank.of(context).contexts.free(context)
