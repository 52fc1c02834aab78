"""The constructors that join two groups into an intercommunicator, and that merge them."""

from collections.abc import Sequence
from typing import Any

from aiompi._util.arguments import below, brief, flag
from aiompi._util.coroutine import multiphase
from aiompi.comm.base import CommBase
from aiompi.comm.constructors import (
    CommT,
    Pending,
    Tag,
    allgather_call,
    announce_cancelled,
    call_name,
    configure,
    count_refused_group,
    mismatch_error,
    new_context,
    new_handle,
    processes_at,
    refused_groups,
    same_arguments_call,
    subgroup_context,
)
from aiompi.comm.info import hints_of
from aiompi.comm.jobs import DynamicLayer
from aiompi.comm.split import check_sides, ranks_in
from aiompi.core.context import Context
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError

NAME = "Create_intercomm"
Runs = list[list[int]]


def to_runs(processes: Sequence[int]) -> Runs:
    """Process ids, which are too wide for msgpack, as runs of job, first rank and length."""
    runs: Runs = []
    for process in processes:
        job, rank = divmod(process, 1 << 32)
        if runs and runs[-1][0] == job and runs[-1][1] + runs[-1][2] == rank:
            runs[-1][2] += 1
        else:
            runs.append([job, rank, 1])
    return runs


def from_runs(runs: Runs) -> list[int]:
    """The process ids that `to_runs` was given."""
    return [job << 32 | rank for job, first, count in runs for rank in range(first, first + count)]


def leaders_context(context: Context, peer_comm: Any, remote_leader: Any) -> Context:
    """The subgroup context of this leader and the other group's leader."""
    call = call_name(NAME, context)
    if not isinstance(peer_comm, CommBase):
        raise ArgumentTypeError(
            f"{call}: peer_comm is {peer_comm!r}; give a Comm that has both leaders",
            ErrorClass.COMM,
        )
    peer = peer_comm._find()
    if peer is None:
        raise ArgumentValueError(
            f"{call}: peer_comm is COMM_NULL, or was freed; give a Comm that has both leaders",
            ErrorClass.COMM,
        )
    other = peer.targets.members[below(peer.targets.size, remote_leader, f"{call}: remote_leader")]
    if other in context.rank_map.members:
        raise ArgumentValueError(
            f"{call}: remote_leader={remote_leader} is in the local group; give the other "
            "leader's rank in peer_comm",
            ErrorClass.RANK,
        )
    return subgroup_context(peer, NAME, [context.owner.process, other])


class CreateIntercommCall:
    """One rank's part in ``Create_intercomm``.

    The group agrees on its leader, the leaders exchange their groups, and each leader sends the
    result to its own group. A leader carries an error from one phase into the next, so that it
    reaches both groups. If the ranks belong to several jobs, the leaders also exchange credentials,
    since the groups may never have been connected.
    """

    def __init__(
        self, context: Context, local_leader: Any, peer_comm: Any, remote_leader: Any, tag: Tag
    ) -> None:
        self.context = context
        self.error: MPIError | None = None
        self.leader = -1
        self.result: list[Any] | None = None
        self.leaders: Context | None = None
        try:
            self.leader = below(
                context.size, local_leader, f"{call_name(NAME, context)}: local_leader"
            )
            if self.leader == context.rank:
                self.leaders = leaders_context(context, peer_comm, remote_leader)
        except MPIError as error:
            self.error = error
        self.phases: list[Pending[Any]] = [
            same_arguments_call(context, NAME, tag, self.check_leader, lambda seed, leader: None),
            allgather_call(context, NAME, tag, self.share_result, self.build),
        ]
        if self.leaders is not None:
            self.phases[1:1] = [
                allgather_call(self.leaders, NAME, tag, self.share_group, self.receive_group),
                allgather_call(
                    self.leaders, NAME, tag, self.share_credentials, self.receive_credentials
                ),
            ]

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error

    def check_leader(self) -> tuple[str, int]:
        self.raise_if_failed()
        return f"local_leader={self.leader}", self.leader

    def share_group(self, seed: int) -> Runs:
        self.raise_if_failed()
        return to_runs(self.context.rank_map.members)

    def receive_group(self, seed: int, groups: list[Runs]) -> None:
        assert self.leaders is not None
        remote = groups[1 - self.leaders.rank]
        shared = set(self.context.rank_map.members).intersection(from_runs(remote))
        if shared:
            ranks = brief(sorted(process & 0xFFFFFFFF for process in shared))
            raise mismatch_error(
                NAME, f"world ranks {ranks} are in both groups, which may share none"
            )
        self.result = [seed, remote]

    def share_credentials(self, seed: int) -> list[list[Any]]:
        self.raise_if_failed()
        assert self.result is not None
        members = self.context.rank_map.members
        if len({job for job, _, _ in to_runs(members) + self.result[1]}) == 1:
            return []
        return DynamicLayer.load().export_credentials(self.context, NAME)

    def receive_credentials(self, seed: int, credentials: list[list[Any]]) -> None:
        assert self.result is not None
        assert self.leaders is not None
        # If the leaders refuse pickle from each other, their groups refuse it too.
        allow_pickle = self.leaders.codec is self.context.owner.codec
        self.result += [credentials[0] + credentials[1], allow_pickle]

    def share_result(self, seed: int) -> list[Any] | None:
        self.raise_if_failed()
        return self.result

    def build(self, seed: int, result: list[Any]) -> Context:
        identifier, remote, credentials, allow_pickle = result[self.leader]
        if credentials:
            without_pickle = () if allow_pickle else from_runs(remote)
            DynamicLayer.load().import_credentials(self.context, NAME, credentials, without_pickle)
        return new_context(
            self.context, identifier, self.context.rank_map.members, from_runs(remote)
        )

    async def run(self) -> Context:
        for phase in self.phases[:-1]:
            try:
                await phase
            except MPIError as error:
                self.error = self.error or error
        try:
            made: Context = await self.phases[-1]
        except BaseException as error:
            if self.result is not None and self.leaders is not None:  # the other group may succeed
                announce_cancelled(self.leaders, self.result[0])
            if isinstance(error, MPIError):
                raise self.error or error from None
            raise
        return made


def create_intercomm(
    context: Context,
    local_leader: Any,
    peer_comm: Any,
    remote_leader: Any,
    tag: Tag,
    kind: type[CommT],
) -> Pending[CommT]:
    """``Intracomm.Create_intercomm``."""
    call = CreateIntercommCall(context, local_leader, peer_comm, remote_leader, tag)

    async def body() -> CommT:
        return new_handle(await call.run(), kind)

    return multiphase(body, *call.phases)


def create_from_groups(
    world: Context,
    local: tuple[Any, Any],
    remote: tuple[Any, Any],
    tag: Tag,
    info: Any,
    errhandler: Any,
    kind: type[CommT],
) -> Pending[CommT]:
    """``Intercomm.Create_from_groups``, for two pairs of a group and its leader."""
    name = "Create_from_groups"
    call = call_name(name, world)
    try:
        ours = ranks_in(world, local[0], f"{call}: local_group")
        theirs = ranks_in(world, remote[0], f"{call}: remote_group")
        joins = bool(ours and theirs)
        if joins and (world.rank not in ours or not set(ours).isdisjoint(theirs)):
            raise ArgumentValueError(
                f"{call}: the groups have world ranks {brief(ours)} and {brief(theirs)}; give two "
                "that share no rank, with the caller in the first",
                ErrorClass.GROUP,
            )
    except MPIError:
        count_refused_group(world)
        raise
    refused = refused_groups(world)

    def check() -> tuple[str, dict[str, str]]:
        sides = [
            f"{brief(ranks)} led by {below(len(ranks), leader, f'{call}: {side}_leader')}"
            for side, ranks, leader in (("local", ours, local[1]), ("remote", theirs, remote[1]))
            if joins
        ]
        return f"the groups {' and '.join(sorted(sides))}{refused}", hints_of(info, f"{call}: info")

    def build(seed: int, hints: dict[str, str]) -> CommT:
        if not joins:
            return new_handle(None, kind)
        members, others = processes_at(world, ours), processes_at(world, theirs)
        made = new_context(world, seed, members, others, hints)
        configure(made, local[0], errhandler)
        return new_handle(made, kind)

    subgroup = subgroup_context(
        world, name, processes_at(world, ours + theirs if joins else [world.rank])
    )
    return same_arguments_call(subgroup, name, tag, check, build, NAME, world)


def merge(context: Context, high: Any, tag: Tag, kind: type[CommT]) -> Pending[CommT]:
    """``Intercomm.Merge``."""
    both = context.both
    assert both is not None

    def share(seed: int) -> bool:
        return flag(high, f"{call_name('Merge', context)}: high")

    def build(seed: int, highs: list[bool]) -> CommT:
        check_sides(context, "Merge", "high=", highs)
        members = processes_at(both, sorted(range(both.size), key=highs.__getitem__))
        return new_handle(new_context(both, seed, members), kind)

    return allgather_call(context, "Merge", tag, share, build)
