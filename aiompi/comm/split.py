"""The constructors that choose some ranks of a communicator: by colour, by host or by group."""

from collections.abc import Sequence
from typing import Any

from aiompi._util.arguments import brief, integer
from aiompi.collectives.call import Call
from aiompi.collectives.plans.constructors import Constructor, mismatch_error
from aiompi.comm.constructors import (
    CommT,
    Pending,
    Tag,
    checked_hints,
    new_context,
    new_handle,
    processes_at,
    start,
)
from aiompi.comm.group import members_of, positions
from aiompi.core.constants import (
    COMM_TYPE_HW_GUIDED,
    COMM_TYPE_HW_UNGUIDED,
    COMM_TYPE_RESOURCE_GUIDED,
    COMM_TYPE_SHARED,
    UNDEFINED,
)
from aiompi.core.context import Context
from aiompi.core.context_table import child_id, digest_of
from aiompi.errors import ArgumentValueError, ErrorClass
from aiompi.leaf import ints

SPLIT_TYPES = {
    COMM_TYPE_SHARED: "COMM_TYPE_SHARED",
    COMM_TYPE_HW_GUIDED: "COMM_TYPE_HW_GUIDED",
    COMM_TYPE_HW_UNGUIDED: "COMM_TYPE_HW_UNGUIDED",
    COMM_TYPE_RESOURCE_GUIDED: "COMM_TYPE_RESOURCE_GUIDED",
    UNDEFINED: "UNDEFINED",
}
RESOURCE_HINT, HOST_RESOURCE = "mpi_hw_resource_type", "mpi_shared_memory"
COLOUR, KEY, EXTRA = 0, 1, 2
"""The places of the integers that each rank gives."""


def _integer(value: Any, what: str) -> int:
    number = ints.small_int(value, -1)
    return integer(value, what) if number == -1 else number


class Split(Constructor):
    """``Comm.Split``. A subclass may give another integer first, and replace it by a colour."""

    handle_class: Any
    given: Any
    given_key: Any

    def check(self) -> None:
        self.colour, self.extra = _integer(self.given, "color"), 0
        if self.colour < 0 and self.colour != UNDEFINED:
            raise ArgumentValueError(f"color is {self.colour}; give 0 or more, or UNDEFINED")
        self.key = _integer(self.given_key, "key")

    def share(self, call: Call) -> None:
        self.whole = call.context
        """The context of all ranks that take part: of an intercommunicator, both groups."""
        self.allgather_integers(call, self.colour, self.key, self.extra)

    def build(self, objects: Any) -> Any:
        return new_handle(self._own_part(), self.handle_class)

    def _own_part(self) -> Context | None:
        whole, remote = self.whole, None
        colour = self.integer(whole.rank, COLOUR)
        if colour == UNDEFINED:
            return None
        if whole.between_groups:
            remote = self._members(whole.other_group, colour)
            if not remote:
                return None
        members = self._members(whole.own_group, colour)
        return new_context(self.context, child_id(self.seed, colour), members, remote)

    def _members(self, group: Any, colour: int) -> Sequence[int]:
        """The processes of ``group`` that have ``colour``, in the order of their keys."""
        ranks: list[int] = []
        first, end, in_order, last_key = group.start, group.stop, True, 0
        for rank in range(first, end):
            if self.integer(rank, COLOUR) == colour:
                key = self.integer(rank, KEY)
                in_order = in_order and (key >= last_key or not ranks)
                last_key = key
                ranks.append(rank)
        if not in_order:
            keyed = sorted([(self.integer(each, KEY), each) for each in ranks])
            ranks = [pair[1] for pair in keyed]
        return processes_at(self.whole, ranks)


def split(context: Context, color: Any, key: Any, tag: Tag, kind: type[CommT]) -> Pending[CommT]:
    """Start a `Split`."""
    made = Split.__new__(Split)
    made.setup(context, "Split", "Split")
    made.handle_class, made.given, made.given_key = kind, color, key
    call: Pending[CommT] = start(made, tag)
    return call


class SplitType(Split):
    """``Comm.Split_type``. The host is the only hardware resource that it knows.

    A rank gives the type, its key, and whether it is to be in a new communicator.
    """

    info: Any

    def check(self) -> None:
        which = self.colour = _integer(self.given, "split_type")
        if which not in SPLIT_TYPES:
            raise ArgumentValueError(
                f"split_type is {which}; give one of {', '.join(SPLIT_TYPES.values())}"
            )
        hints = checked_hints(self.info)
        if which in (COMM_TYPE_HW_GUIDED, COMM_TYPE_RESOURCE_GUIDED):
            self.extra = hints is not None and hints.get(RESOURCE_HINT) == HOST_RESOURCE
        else:
            self.extra = which != UNDEFINED
        self.key = _integer(self.given_key, "key")

    def build(self, objects: Any) -> Any:
        asked: dict[int, int] = {}
        for rank in range(self.whole.size):
            if (which := self.integer(rank, COLOUR)) != UNDEFINED:
                asked[which] = rank
        if len(asked) > 1:
            given = [
                f"{rank_name(self.context, asked[each])} gave {SPLIT_TYPES[each]}" for each in asked
            ]
            raise mismatch_error("Split_type", ", but ".join(given))
        hosts = self.whole.rank_map.hosts()
        if COMM_TYPE_HW_UNGUIDED in asked and len(set(hosts)) == 1:
            return new_handle(None, self.handle_class)  # MPI requires a strict subset
        first_on: dict[int, int] = {}
        for rank in range(self.whole.size):
            colour = first_on.setdefault(hosts[rank], rank)
            self.set_integer(rank, COLOUR, colour if self.integer(rank, EXTRA) else UNDEFINED)
        return Split.build(self, objects)


def split_type(
    context: Context, which: Any, key: Any, info: Any, tag: Tag, kind: type[CommT]
) -> Pending[CommT]:
    """Start a `SplitType`."""
    made = SplitType.__new__(SplitType)
    made.setup(context, "Split_type", "Split_type")
    made.handle_class, made.given, made.given_key, made.info = kind, which, key, info
    call: Pending[CommT] = start(made, tag)
    return call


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


class Create(Split):
    """``Comm.Create``. A rank gives a digest of its group, its rank in it, and the group's size."""

    def check(self) -> None:
        ranks = self.ranks = ranks_in(self.context, self.given, "group")
        self.colour, self.key, self.extra = digest_of(0, ranks), UNDEFINED, len(ranks)
        for place, rank in enumerate(ranks):
            if rank == self.context.rank:
                self.key = place

    def integers_match(self) -> bool:
        whole = self.whole
        if whole.between_groups:
            sides = whole.own_group, whole.other_group
            return [len({self.integer(each, COLOUR) for each in side}) for side in sides] == [1, 1]
        present: dict[int, int] = {}
        for rank in range(whole.size):
            if self.integer(rank, KEY) != UNDEFINED:
                digest = self.integer(rank, COLOUR)
                present[digest] = present.get(digest, 0) + 1
        for rank in range(whole.size):
            if present.get(self.integer(rank, COLOUR), 0) != self.integer(rank, EXTRA):
                return False
        return True

    def describe(self) -> Any:
        return [brief(self.ranks), self.extra, self.key]

    def raise_mismatch(self, descriptions: list[Any]) -> None:
        if self.whole.between_groups:
            check_sides(self.context, "Create", "the group ", [each[0] for each in descriptions])
        else:
            check_groups(descriptions)

    def build(self, objects: Any) -> Any:
        for rank in range(self.whole.size):
            if self.integer(rank, KEY) == UNDEFINED:
                self.set_integer(rank, COLOUR, UNDEFINED)
            elif self.whole.between_groups:
                self.set_integer(rank, COLOUR, 0)
        return Split.build(self, objects)


def create(context: Context, group: Any, tag: Tag, kind: type[CommT]) -> Pending[CommT]:
    """Start a `Create`."""
    made = Create.__new__(Create)
    made.setup(context, "Create", "Create")
    made.handle_class, made.given = kind, group
    call: Pending[CommT] = start(made, tag)
    return call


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
