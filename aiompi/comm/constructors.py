"""What all communicator constructors share: the collective call, new contexts, and handles.

A constructor is a collective call that a `Constructor` runs. Its seed is the id of the new context.
A call that makes several derives their ids from it.
"""

import logging
import marshal
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import ref

from aiompi._util.attributes import Attributes
from aiompi._util.coroutine import InlineCoroutine
from aiompi.collectives.call import Call
from aiompi.collectives.plans.constructors import Callbacks, Constructor, run_constructor
from aiompi.collectives.plans.constructors import mismatch_error as mismatch_error
from aiompi.collectives.unmatched import is_late_mismatch
from aiompi.comm.attributes import (
    CommAttributes,
    Properties,
    Topology,
    copy_attributes,
    delete_attributes,
    properties_of,
)
from aiompi.comm.base import ORDINARY, CommBase
from aiompi.comm.info import INFO_NULL, hints_of
from aiompi.core.context import Context, RankMap
from aiompi.core.context_table import ContextTable, derive_id
from aiompi.core.rank import SELF_CONTEXT, WORLD_CONTEXT, Rank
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

    def setup(self, context: Context, kind: type[CommBase]) -> None:
        """This takes the place of ``__init__``."""
        self.context, self.kind = context, kind
        self.attributes: Attributes = {}
        if (properties := context.properties) is not None:
            self.attributes, properties.attributes = properties.attributes, self.attributes

    def __del__(self) -> None:
        # Once the rank has left there is nothing to free, and at exit the globals may be gone.
        if not self.context.freed and self.context.engine.thread:
            if self.attributes:
                properties_of(self.context).attributes = self.attributes
                # They may revive this, and from Python 3.15 on its weak reference would then stay.
                if self.context.handles is not None and self.context.handles() is self:
                    self.context.handles = None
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
    shared = None if context.handles is None else context.handles()
    if shared is None and context.id != WORLD_CONTEXT and context.id != SELF_CONTEXT:
        shared = CommSharedState.__new__(CommSharedState)
        shared.setup(context, type(handle))
        context.handles = ref(shared)
    handle._shared = shared


def _has_attributes(context: Context) -> bool:
    shared = None if context.handles is None else context.handles()
    if shared is not None:
        return len(shared.attributes) > 0
    return context.properties is not None and len(context.properties.attributes) > 0


def free_handle(handle: CommBase) -> None:
    """``Comm.Free``, for a handle that is not predefined."""
    context = handle._context
    if context is None or context.freed:
        context = handle._known()  # raises
    if context.engine.thread:  # once the rank has left, any thread may free it
        handle._here()
    if _has_attributes(context):
        delete_attributes(handle, context)
    if not context.freed:
        release(context)


def new_handle(context: Context | None, kind: type[CommT]) -> CommT:
    """A handle of class ``kind``, null for None. A subclass's ``__init__`` is not run."""
    handle = kind.__new__(kind)
    handle._role = ORDINARY
    bind_handle(handle, context)
    return handle


def call_name(name: str, context: Context) -> str:
    """The name of a call in error messages."""
    return f"{name} on rank {context.rank}"


def checked_hints(info: Any) -> dict[str, str] | None:
    """The hints in an ``info`` argument, for `Constructor.check`."""
    return None if info is None or info is INFO_NULL else hints_of(info, "info")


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


class ConstructorCoroutine(InlineCoroutine):
    """Runs the coroutine of a constructor's collective call, and cleans up if that fails.

    ``_handle`` is the result of a ``Dup``, which exists before the call is complete.
    """

    def setup(self, constructor: Constructor, call: InlineCoroutine, as_request: bool) -> None:
        """This takes the place of ``__init__``."""
        self._setup(call._name)
        self._constructor = constructor
        self._call = call
        self._as_request = as_request
        self._handle: Any = None

    def _begin(self) -> Any:
        try:
            self._call._start()
            value = self._call._begin()
        except BaseException as error:
            self._on_failure(error)
            raise
        if self._call._inner is None:
            return self._on_success(value)
        self._inner = _finish(self, self._call._inner)
        return None

    def _on_success(self, value: Any) -> Any:
        self._constructor.contributed = False
        handle, self._handle = self._handle, None
        if self._as_request:
            return handle, value
        if isinstance(value, CommBase):
            made: CommBase = value
            _set_origin(made._context, self._constructor.seed)
        elif isinstance(value, Context):
            _set_origin(value, self._constructor.seed)
        return value

    def _on_failure(self, error: BaseException) -> None:
        constructor = self._constructor
        if constructor.contributed and failed_here_alone(error):
            announce_cancelled(constructor.context, constructor.seed)
        constructor.contributed = False
        handle, self._handle = self._handle, None
        if handle is not None:
            handle.free()

    def _cancel_unstarted(self) -> None:
        self._call.close()

    def _find_loop(self) -> Any:
        return self._constructor.context.engine.loop

    def _needs_close(self) -> bool:
        return not self._started or self._constructor.contributed


async def _finish(coroutine: ConstructorCoroutine, rest: Awaitable[Any]) -> Any:
    try:
        value = await rest
    except BaseException as error:
        coroutine._on_failure(error)
        raise
    return coroutine._on_success(value)


def start(constructor: Constructor, tag: Tag, as_request: bool = False) -> Any:
    """Number the call of a constructor that has been set up, and return its coroutine."""
    parent = CommBase.__new__(CommBase)
    parent._context, parent._role = constructor.context, ORDINARY
    arguments = (constructor,)
    call: Any = parent._call(
        constructor.name, 0, tag, as_request, run_constructor, arguments, None, None
    )
    coroutine = ConstructorCoroutine.__new__(ConstructorCoroutine)
    coroutine.setup(constructor, call, as_request)
    return coroutine


def _set_origin(context: Context | None, origin: int) -> None:
    if context is not None:
        context.origin = origin
        owner: Any = context.owner
        if (recovery := owner.extensions.get(Recovery)) is not None:
            recovery.revoke_if_cancelled(context)


class Duplicate(Constructor):
    """``Comm.Dup`` and its other forms. The ranks exchange nothing."""

    comm: CommBase
    handle: CommBase
    info: Any

    def check(self) -> None:
        self.hints = checked_hints(self.info)

    def share(self, call: Call) -> None:
        copy = _duplicate_context(self.context, self.seed, self.hints)
        bind_handle(self.handle, copy)
        if _has_attributes(self.context):
            copy_attributes(self.comm, self.context, copy)
        self.returns_handle = not call.as_request
        Constructor.share(self, call)

    def build(self, objects: Any) -> Any:
        return self.handle if self.returns_handle else None


def duplicate(comm: CommBase, name: str, info: Any, tag: Tag, as_request: bool) -> Pending[Any]:
    """Start a `Duplicate`."""
    constructor = Duplicate.__new__(Duplicate)
    constructor.setup(comm._here(), name, "Dup")
    constructor.comm, constructor.info = comm, info
    constructor.handle = new_handle(None, type(comm))
    coroutine: ConstructorCoroutine = start(constructor, tag, as_request)
    coroutine._handle = constructor.handle
    return coroutine


def _duplicate_context(context: Context, identifier: int, hints: dict[str, str] | None) -> Context:
    both, properties = context.both, context.properties
    remote = None if both is None else context.targets.members
    topology = None if properties is None else properties.topology
    copy = new_context(context, identifier, context.rank_map.members, remote, hints, topology)
    if both is not None and copy.both is not None:
        copy.both.rank_map = copy.both.targets = both.rank_map
    return copy


def allgather_call(
    context: Context,
    name: str,
    tag: Tag,
    share: Callable[[int], Any],
    build: Callable[[int, list[Any]], T],
) -> Pending[T]:
    """A constructor call in which ``build`` gets a contribution from every rank."""
    constructor = Callbacks(share, build)
    constructor.setup(context, name, name)
    call: Pending[T] = start(constructor, tag)
    return call


class SameArguments(Constructor):
    """The constructor of `same_arguments_call`."""

    def __init__(self, check: Any, build: Any, rank: int) -> None:
        self.on_check, self.on_build, self.rank = check, build, rank

    def share(self, call: Call) -> None:
        self.text, self.arguments = self.on_check()
        self.compare(call, derive_id(self.text))

    def describe(self) -> Any:
        return self.text

    def shown_rank(self) -> int:
        return self.rank

    def build(self, objects: Any) -> Any:
        return self.on_build(self.seed, self.arguments)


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
    constructor = SameArguments(check, build, (parent or context).rank)
    constructor.setup(context, name, kind or name)
    call: Pending[Any] = start(constructor, tag)
    return call


def processes_at(context: Context, ranks: list[int]) -> Sequence[int]:
    """The process ids of some ranks. For all ranks in order, it is the context's own list."""
    members = context.rank_map.members
    if len(ranks) == context.size:
        for place, rank in enumerate(ranks):
            if rank != place:
                break
        else:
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
    owner: Any = parent.owner
    table: ContextTable = owner.contexts
    table.free_dropped()
    context = Context.__new__(Context)
    if members is parent.rank_map.members:
        context.setup(owner, identifier, parent.rank_map, parent.rank, None)
    else:
        rank = members.index(owner.process)
        context.setup(owner, identifier, RankMap(owner, members), rank, None)
    if remote is not None:
        context.set_remote_group(
            parent.targets if remote is parent.targets.members else RankMap(owner, remote)
        )
    table.on_create(context)
    session = None if parent.properties is None else parent.properties.session
    if hints or topology is not None or session is not None:
        context.properties = Properties(hints or {}, topology, session)
    return context


def _release_subgroups(parent: Context) -> None:
    """Free all subgroup contexts of ``parent``, evicted or not. See `aiompi.comm.subgroups`."""
    properties = properties_of(parent)
    for context in properties.subgroups.values():
        Rank.of(parent).contexts.free(context)
    while properties.evicted:
        identifier, packed = properties.evicted.popitem()
        parent.peer_table.queue_table.close(identifier + 1, marshal.loads(packed)[0])


def release(context: Context) -> None:
    """Free a context and its subgroup contexts."""
    properties = context.properties
    if properties is not None and (properties.subgroups or properties.evicted):
        _release_subgroups(context)
    owner: Any = context.owner
    table: ContextTable = owner.contexts
    table.free(context)
