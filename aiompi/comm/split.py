"""The constructors that choose some ranks of a communicator: by colour, by host or by group."""

from collections.abc import Sequence
from typing import Any

from aiompi._util.arguments import brief, integer
from aiompi.comm.constructors import (
    CommT,
    Pending,
    Tag,
    allgather_call,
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
from aiompi.comm.group import members_of, positions
from aiompi.comm.info import hints_of
from aiompi.core.constants import (
    COMM_TYPE_HW_GUIDED,
    COMM_TYPE_HW_UNGUIDED,
    COMM_TYPE_RESOURCE_GUIDED,
    COMM_TYPE_SHARED,
    UNDEFINED,
)
from aiompi.core.context import Context
from aiompi.core.context_table import derive_id
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError

SPLIT_TYPES = {
    COMM_TYPE_SHARED: "COMM_TYPE_SHARED",
    COMM_TYPE_HW_GUIDED: "COMM_TYPE_HW_GUIDED",
    COMM_TYPE_HW_UNGUIDED: "COMM_TYPE_HW_UNGUIDED",
    COMM_TYPE_RESOURCE_GUIDED: "COMM_TYPE_RESOURCE_GUIDED",
    UNDEFINED: "UNDEFINED",
}
RESOURCE_HINT, HOST_RESOURCE = "mpi_hw_resource_type", "mpi_shared_memory"


def _members_of_colour(
    whole: Context, group: range, colour: int, colours_and_keys: list[Any]
) -> Sequence[int]:
    keyed = [
        (colours_and_keys[rank][1], rank) for rank in group if colours_and_keys[rank][0] == colour
    ]
    keyed.sort()
    return processes_at(whole, [pair[1] for pair in keyed])


def divide(context: Context, seed: int, colours_and_keys: list[Any]) -> Context | None:
    """This rank's part, given each contributor's colour and key."""
    whole = context.both or context
    colour = colours_and_keys[whole.rank][0]
    if colour == UNDEFINED:
        return None
    members = _members_of_colour(whole, whole.own_group, colour, colours_and_keys)
    remote = None
    if whole is not context:
        remote = _members_of_colour(whole, whole.other_group, colour, colours_and_keys)
        if not remote:
            return None
    return new_context(context, derive_id(seed, colour), members, remote)


def split(context: Context, color: Any, key: Any, tag: Tag, kind: type[CommT]) -> Pending[CommT]:
    """``Comm.Split``."""
    call = call_name("Split", context)

    def share(seed: int) -> list[int]:
        colour = integer(color, f"{call}: color")
        if colour < 0 and colour != UNDEFINED:
            raise ArgumentValueError(f"{call}: color is {colour}; give 0 or more, or UNDEFINED")
        return [colour, integer(key, f"{call}: key")]

    def build(seed: int, colours_and_keys: list[list[int]]) -> CommT:
        return new_handle(divide(context, seed, colours_and_keys), kind)

    return allgather_call(context, "Split", tag, share, build)


def split_type(
    context: Context, which: Any, key: Any, info: Any, tag: Tag, kind: type[CommT]
) -> Pending[CommT]:
    """``Comm.Split_type``. The host is the only hardware resource that it knows."""
    call = call_name("Split_type", context)

    def share(seed: int) -> list[Any]:
        number = integer(which, f"{call}: split_type")
        if number not in SPLIT_TYPES:
            raise ArgumentValueError(
                f"{call}: split_type is {number}; give one of {', '.join(SPLIT_TYPES.values())}"
            )
        resource = hints_of(info, f"{call}: info").get(RESOURCE_HINT)
        guided = number in (COMM_TYPE_HW_GUIDED, COMM_TYPE_RESOURCE_GUIDED)
        included = resource == HOST_RESOURCE if guided else number != UNDEFINED
        return [number, integer(key, f"{call}: key"), included]

    def build(seed: int, shares: list[list[Any]]) -> CommT:
        whole = context.both or context
        asked = {each[0]: rank for rank, each in enumerate(shares) if each[0] != UNDEFINED}
        if len(asked) > 1:
            given = [
                f"{rank_name(context, rank)} gave {SPLIT_TYPES[each]}"
                for each, rank in asked.items()
            ]
            raise mismatch_error("Split_type", ", but ".join(given))
        hosts = whole.rank_map.hosts()
        if COMM_TYPE_HW_UNGUIDED in asked and len(set(hosts)) == 1:
            return new_handle(None, kind)  # MPI requires the new group to be a strict subset
        first_on: dict[int, int] = {}
        colours_and_keys = []
        for rank, (_, order, included) in enumerate(shares):
            colour = first_on.setdefault(hosts[rank], rank)
            colours_and_keys.append((colour if included else UNDEFINED, order))
        return new_handle(divide(context, seed, colours_and_keys), kind)

    return allgather_call(context, "Split_type", tag, share, build)


def rank_name(context: Context, contributor: int) -> str:
    """The name, for errors, of the rank that made a contribution."""
    whole = context.both or context
    if contributor in whole.own_group:
        return f"rank {contributor - whole.own_group.start}"
    return f"remote rank {contributor - whole.other_group.start}"


def ranks_in(context: Context, group: Any, what: str) -> list[int]:
    """The ranks in ``context`` of the members of ``group``, which must all have one."""
    members = members_of(group, what)
    if members is context.rank_map.members:
        return list(range(context.size))
    ranks = positions(members, context.rank_map.members)
    if UNDEFINED in ranks:
        raise ArgumentValueError(
            f"{what} has a member (its rank {ranks.index(UNDEFINED)}) that is not in the "
            "communicator; give a part of comm.group",
            ErrorClass.GROUP,
        )
    return ranks


def create(context: Context, group: Any, tag: Tag, kind: type[CommT]) -> Pending[CommT]:
    """``Comm.Create``. A rank contributes its group as text, the size, and its rank in it."""

    def share(seed: int) -> list[Any]:
        ranks = ranks_in(context, group, f"{call_name('Create', context)}: group")
        place = ranks.index(context.rank) if context.rank in ranks else UNDEFINED
        return [brief(ranks), len(ranks), place]

    def build(seed: int, shares: list[list[Any]]) -> CommT:
        if context.both is None:
            check_groups(shares)
        else:
            check_sides(context, "Create", "the group ", [each[0] for each in shares])
        colours: dict[str, int] = {}
        colours_and_keys = []
        for text, _, place in shares:
            colour = 0 if context.both else colours.setdefault(text, len(colours))
            colours_and_keys.append((UNDEFINED if place == UNDEFINED else colour, place))
        return new_handle(divide(context, seed, colours_and_keys), kind)

    return allgather_call(context, "Create", tag, share, build)


def check_groups(shares: list[list[Any]]) -> None:
    """Raise unless every member of every group that was given to ``Create`` gave that group."""
    present: dict[str, int] = {}
    for text, _, place in shares:
        present[text] = present.get(text, 0) + (place != UNDEFINED)
    for rank, (text, size, _) in enumerate(shares):
        if present[text] != size:
            others = {each[0]: other for other, each in reversed(list(enumerate(shares)))}
            del others[text]
            examples = sorted([(other, group) for group, other in others.items()])[:3]
            raise mismatch_error(
                "Create",
                f"rank {rank} gave the group {text}, but only {present[text]} of its members "
                f"did ({'; '.join([f'rank {other} gave {group}' for other, group in examples])}); "
                "groups must be the same or share no rank",
            )


def check_sides(context: Context, name: str, label: str, arguments: list[Any]) -> None:
    """Raise unless, in each group of an intercommunicator, all ranks gave the same argument."""
    assert context.both is not None
    for side in (context.both.own_group, context.both.other_group):
        for rank in side:
            if arguments[rank] != arguments[side[0]]:
                raise mismatch_error(
                    name,
                    f"{rank_name(context, side[0])} gave {label}{arguments[side[0]]}, but "
                    f"{rank_name(context, rank)} gave {label}{arguments[rank]}",
                )


def create_group(
    context: Context, name: str, group: Any, tag: Tag, info: Any, errhandler: Any, kind: type[CommT]
) -> Pending[CommT]:
    """``Intracomm.Create_group``. Without a valid group there is nobody to tell of an error."""
    call = call_name(name, context)
    try:
        ranks = ranks_in(context, group, f"{call}: group")
    except MPIError:
        count_refused_group(context)
        raise
    members, refused = processes_at(context, ranks), refused_groups(context)
    belongs = context.rank in ranks

    def check() -> tuple[str, dict[str, str]]:
        return f"the group {brief(ranks)}{refused}", hints_of(info, f"{call}: info")

    def build(seed: int, hints: dict[str, str]) -> CommT:
        if not belongs:
            return new_handle(None, kind)
        made = new_context(context, seed, members, None, hints)
        configure(made, group, errhandler)
        return new_handle(made, kind)

    subgroup = subgroup_context(context, name, members if belongs else [context.owner.process])
    return same_arguments_call(subgroup, name, tag, check, build, "Create_group", context)
