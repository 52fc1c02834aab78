"""The constructors that join two groups into an intercommunicator, and that merge them."""

from collections.abc import Sequence
from typing import Any

from aiompi._util.arguments import below, brief, flag
from aiompi._util.coroutine import CallCoroutine
from aiompi.collectives.call import Call
from aiompi.collectives.data import LIST, private_buffer
from aiompi.collectives.items import object_data
from aiompi.collectives.plans.constructors import Constructor, MessageData, mismatch_error
from aiompi.collectives.schedule import Step
from aiompi.collectives.schedule_cache import COLLECTIVES
from aiompi.comm.base import CommBase
from aiompi.comm.constructors import (
    CommT,
    Pending,
    Tag,
    announce_cancelled,
    call_name,
    new_context,
    new_handle,
    start,
)
from aiompi.comm.jobs import DynamicLayer
from aiompi.comm.split import check_sides
from aiompi.comm.subgroups import (
    CREATE_FROM_GROUPS,
    LEADERS,
    CreateGroup,
    checked_members,
    count_refused_group,
    digest_members,
    subgroup_context,
)
from aiompi.core.context import Context
from aiompi.core.context_table import child_id
from aiompi.datatypes.elements import UNTYPED
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf import ints
from aiompi.leaf.memory import Span

NAME = "Create_intercomm"
ALLGATHERV, BARRIER = COLLECTIVES.index("allgatherv"), COLLECTIVES.index("barrier")
WORD = 8
JOB_OFFSET = 1 << 63
"""A job's number is unsigned, and a word is signed."""
Runs = list[int]


def to_runs(processes: Sequence[int]) -> Runs:
    """Process ids, which are too wide for msgpack, as job, first rank and length of each run."""
    runs: Runs = []
    last = -2
    for process in processes:
        if process - last == 1:
            runs[len(runs) - 1] += 1
        else:
            runs += process >> 32, process & 0xFFFFFFFF, 1
        last = process
    return runs


def from_runs(runs: Runs) -> list[int]:
    """The process ids that `to_runs` was given."""
    processes = []
    for index in range(0, len(runs), 3):
        first, length = runs[index] << 32 | runs[index + 1], runs[index + 2]
        for offset in range(length):
            processes.append(first + offset)
    return processes


def _rank_below(size: int, value: Any, argument: str, context: Context | None) -> int:
    """`below`. With a ``context``, the error names ``Create_intercomm``."""
    rank = ints.small_int(value, -1)
    if 0 <= rank < size:
        return rank
    what = argument if context is None else f"{call_name(NAME, context)}: {argument}"
    return below(size, value, what)


def _leaders_context(context: Context, peer_comm: Any, remote_leader: Any) -> Context:
    """The subgroup context of this leader and the other group's leader."""
    if not isinstance(peer_comm, CommBase):
        raise ArgumentTypeError(
            f"{call_name(NAME, context)}: peer_comm is {peer_comm!r}; give a Comm that has both "
            "leaders",
            ErrorClass.COMM,
        )
    handle: CommBase = peer_comm
    peer = handle._context
    if peer is None or peer.freed or peer.owner is not context.owner:
        peer = handle._find()
    if peer is None:
        raise ArgumentValueError(
            f"{call_name(NAME, context)}: peer_comm is COMM_NULL, or was freed; give a Comm that "
            "has both leaders",
            ErrorClass.COMM,
        )
    rank = _rank_below(peer.targets.size, remote_leader, "remote_leader", context)
    other = peer.targets.members[rank]
    if other in context.rank_map.members:
        raise ArgumentValueError(
            f"{call_name(NAME, context)}: remote_leader={remote_leader} is in the local group; "
            "give the other leader's rank in peer_comm",
            ErrorClass.RANK,
        )
    return subgroup_context(peer, LEADERS, [context.owner.process, other])


class LocalGroup(Constructor):
    """The first phase of ``Create_intercomm``: a group agrees on its leader.

    It also holds what the later phases share. ``error`` is the first error of any phase. It fails
    the later ones, so that it reaches both groups.
    """

    leader: int
    error: MPIError | None
    handle_class: Any

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error

    def share(self, call: Call) -> None:
        self.raise_if_failed()
        self.compare(call, self.leader)

    def describe(self) -> Any:
        return f"local_leader={self.leader}"

    def make_handle(
        self, identifier: int, remote: list[int], credentials: list[Any], allow_pickle: bool
    ) -> Any:
        """The intercommunicator."""
        context = self.context
        if credentials:
            without_pickle = () if allow_pickle else remote
            DynamicLayer.load().import_credentials(context, NAME, credentials, without_pickle)
        made = new_context(context, identifier, context.rank_map.members, remote)
        return new_handle(made, self.handle_class)


class GroupData(MessageData):
    """The one message that each leader sends the other in a barrier: the runs of its group."""

    remote: Runs

    def pack(self, runs: Runs) -> None:
        """This takes the place of ``__init__``."""
        self.clear()
        self.message = private_buffer(len(runs) * WORD, UNTYPED)
        for index in range(len(runs)):
            word = runs[index] if index % 3 else runs[index] - JOB_OFFSET
            self.message.set_word(index * WORD, word)

    def take(
        self, step: Step, frame: Span, at: int, nbytes: int, element: int, layout: int, shape: int
    ) -> bool:
        self.remote = []
        for index in range(nbytes // WORD):
            word = frame.word(at + index * WORD)
            self.remote.append(word if index % 3 else word + JOB_OFFSET)
        return True


class ExchangeGroups(Constructor):
    """The second phase: the leaders exchange their groups. Its seed is the new context's id.

    If the ranks belong to several jobs, a second round exchanges credentials, since the groups may
    never have been connected. A leader that is alone in its group ends the call here.
    """

    local: LocalGroup
    result: list[Any] | None
    """What the leader's group needs, once both leaders have it."""

    def share(self, call: Call) -> None:
        self.local.raise_if_failed()
        call.next_round = _after_groups
        self.ours = to_runs(self.local.context.rank_map.members)
        self.groups = GroupData.__new__(GroupData)
        self.groups.pack(self.ours)
        self.begin(call, call.short_schedule(BARRIER, -1, 0, True, False), self.groups)

    def after_exchange(self, call: Call) -> None:
        both = self.ours + self.groups.remote
        for index in range(3, len(both), 3):
            if both[index] != both[0]:
                ours = DynamicLayer.load().export_credentials(self.local.context, NAME)
                data = object_data(call.context, NAME, [ours], 2, LIST)
                call.executor.load(call.short_schedule(ALLGATHERV, -1, 0, True, True), data)
                return

    def build(self, objects: Any) -> Any:
        context, remote = self.local.context, from_runs(self.groups.remote)
        if shared := set(context.rank_map.members).intersection(remote):
            ranks = brief(sorted([process & 0xFFFFFFFF for process in shared]))
            raise mismatch_error(
                NAME, f"world ranks {ranks} are in both groups, which may share none"
            )
        credentials = [] if objects is None else objects[0] + objects[1]
        # If the leaders refuse pickle from each other, their groups refuse it too.
        allow_pickle = self.context.codec is context.owner.codec
        self.result = [self.seed, self.groups.remote, credentials, allow_pickle]
        if context.size > 1:
            return None
        try:
            return self.local.make_handle(self.seed, remote, credentials, allow_pickle)
        except Exception:
            announce_cancelled(self.context, self.seed)  # the other group may succeed
            raise


def _after_groups(call: Call) -> None:
    exchange: Any = call.make_result
    exchange.after_exchange(call)


class ShareResult(Constructor):
    """The last phase: the leader tells its group. All ranks take part, so all learn of an error."""

    local: LocalGroup
    exchange: ExchangeGroups | None

    def share(self, call: Call) -> None:
        self.local.raise_if_failed()
        self.allgather(call, None if self.exchange is None else self.exchange.result)

    def build(self, objects: Any) -> Any:
        identifier, runs, credentials, allow_pickle = objects[self.local.leader]
        return self.local.make_handle(identifier, from_runs(runs), credentials, allow_pickle)


class CreateIntercomm:
    """One rank's part in ``Create_intercomm``. ``phases`` are the calls that have yet to end."""

    local: LocalGroup
    exchange: ExchangeGroups | None
    phases: list[Any]

    async def run(self) -> Any:
        while len(self.phases) > 1:
            try:
                await self.phases[0]
            except MPIError as error:
                self.local.error = self.local.error or error
            del self.phases[0]
        try:
            made = await self.phases[0]
        except BaseException as error:
            if self.exchange is not None and self.exchange.result is not None:
                announce_cancelled(self.exchange.context, self.exchange.seed)  # they may succeed
            if isinstance(error, MPIError):
                raise self.local.error or error from None
            raise
        del self.phases[0]
        return made

    def close(self) -> None:
        """Cancel the phases that are left, so that no other rank waits in them."""
        for phase in self.phases:
            phase.close()


def create_intercomm(
    comm: CommBase,
    local_leader: Any,
    peer_comm: Any,
    remote_leader: Any,
    tag: Tag,
    kind: type[CommT],
) -> Pending[CommT]:
    """Start the phases in which this rank has another rank to talk to, or an error to raise."""
    context, leaders, exchange = comm._here(), None, None
    local = LocalGroup.__new__(LocalGroup)
    local.setup(context, NAME, NAME)
    local.handle_class, local.error = kind, None
    try:
        local.leader = _rank_below(context.size, local_leader, "local_leader", context)
        if local.leader == context.rank:
            leaders = _leaders_context(context, peer_comm, remote_leader)
    except MPIError as error:
        # A traceback would hold this frame, and so keep a forgotten call from being noticed.
        local.error, error.__context__ = error.with_traceback(None), None
    phases = []
    may_fail = leaders is None or context.restricted or not isinstance(tag, (int, str))
    if context.size > 1 or may_fail:
        phases.append(start(local, tag))
    if leaders is not None:
        exchange = ExchangeGroups.__new__(ExchangeGroups)
        exchange.setup(leaders, NAME, NAME)
        exchange.local, exchange.result = local, None
        phases.append(start(exchange, tag))
    if context.size > 1:
        last = ShareResult.__new__(ShareResult)
        last.setup(context, NAME, NAME)
        last.local, last.exchange = local, exchange
        phases.append(start(last, tag))
    coroutine: Any = phases[0]
    if len(phases) > 1:
        call = CreateIntercomm.__new__(CreateIntercomm)
        call.local, call.exchange, call.phases = local, exchange, phases
        coroutine = CallCoroutine(NAME, call.run, [call.close], None)
    pending: Pending[CommT] = coroutine
    return pending


class CreateFromGroups(CreateGroup):
    """``Intercomm.Create_from_groups``."""

    remote: list[int]
    leader: Any
    remote_leader: Any

    def check(self) -> None:
        if self.members is not None:
            self.leader = _rank_below(len(self.members), self.leader, "local_leader", None)
            size = len(self.remote)
            self.remote_leader = _rank_below(size, self.remote_leader, "remote_leader", None)
        CreateGroup.check(self)

    def share(self, call: Call) -> None:
        digest = 0
        if self.members is not None:  # the other group gives the same two, in the other order
            digest = digest_members(self.leader, self.members)
            digest ^= digest_members(self.remote_leader, self.remote)
        self.compare(call, child_id(digest, self.refusals))

    def describe(self) -> Any:
        ours = f"{self.show(self.members)} led by {self.leader}"
        theirs = f"{self.show(self.remote)} led by {self.remote_leader}"
        return f"the groups {' and '.join(sorted([ours, theirs]))}{self.show_refusals()}"

    def build(self, objects: Any) -> Any:
        return self.make_handle(self.remote)


def create_from_groups(
    comm: CommBase,
    local: tuple[Any, Any],
    remote: tuple[Any, Any],
    tag: Tag,
    info: Any,
    errhandler: Any,
    kind: type[CommT],
) -> Pending[CommT]:
    """Start a `CreateFromGroups`, for two pairs of a group and its leader."""
    name, world = "Create_from_groups", comm._here()
    ours = checked_members(world, local[0], name, "local_group")
    theirs = checked_members(world, remote[0], name, "remote_group")
    constructor = CreateFromGroups.__new__(CreateFromGroups)
    constructor.take(world, local[0], info, errhandler, kind)
    constructor.leader, constructor.remote_leader = local[1], remote[1]
    constructor.members, constructor.remote, callers = None, theirs, None
    if ours and theirs:
        constructor.members, callers = ours, ours + theirs
        if world.owner.process not in ours or len(set(callers)) != len(callers):
            count_refused_group(world)
            raise ArgumentValueError(
                f"{call_name(name, world)}: the groups have world ranks {constructor.show(ours)} "
                f"and {constructor.show(theirs)}; give two that share no rank, with the caller in "
                "the first",
                ErrorClass.GROUP,
            )
    call: Pending[CommT] = constructor.start_among(callers, CREATE_FROM_GROUPS, name, tag)
    return call


class Merge(Constructor):
    """``Intercomm.Merge``. In ``both``, the second group begins at rank ``middle``."""

    given: Any
    handle_class: Any

    def check(self) -> None:
        number = self.given if type(self.given) is bool else ints.small_int(self.given, -1)
        self.high = flag(self.given, "high") if number == -1 else number != 0

    def share(self, call: Call) -> None:
        self.both = call.context
        self.middle = self.both.own_group.start or self.both.other_group.start
        self.allgather_integers(call, self.high, 0, 0)

    def integers_match(self) -> bool:
        for rank in range(1, self.both.size):
            if rank != self.middle and self.integer(rank, 0) != self.integer(rank - 1, 0):
                return False
        return True

    def describe(self) -> Any:
        return self.high

    def raise_mismatch(self, descriptions: list[Any]) -> None:
        check_sides(self.context, "Merge", "high=", descriptions)

    def build(self, objects: Any) -> Any:
        members = self.both.rank_map.members
        if self.integer(0, 0) > self.integer(self.middle, 0):
            members = [*members[self.middle :], *members[: self.middle]]
        return new_handle(new_context(self.both, self.seed, members), self.handle_class)


def merge(comm: CommBase, high: Any, tag: Tag, kind: type[CommT]) -> Pending[CommT]:
    """Start a `Merge`."""
    constructor = Merge.__new__(Merge)
    constructor.setup(comm._here(), "Merge", "Merge")
    constructor.given, constructor.handle_class = high, kind
    call: Pending[CommT] = start(constructor, tag)
    return call
