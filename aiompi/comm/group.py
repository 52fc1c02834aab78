"""`Group`: an ordered set of processes. All of it is local."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

from aiompi._util.arguments import below, integer, labelled, one_each, ranks_below
from aiompi._util.handles import HandleMethods
from aiompi.core.constants import PROC_NULL, UNDEFINED
from aiompi.core.context import RankMap
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass

IDENT, CONGRUENT, SIMILAR, UNEQUAL = range(4)

NO_MEMBERS: Sequence[int] = ()
GroupOwner = tuple[int, Sequence[int], Any]
"""The process that holds a group, those of its ``COMM_WORLD``, and the state of its `Session`."""
NO_OWNER = -1, NO_MEMBERS, None


def compare(first: Sequence[int], second: Sequence[int]) -> int:
    """``IDENT``, ``SIMILAR`` or ``UNEQUAL``, for two lists of processes."""
    if first is second or list(first) == list(second):
        return IDENT
    return SIMILAR if set(first) == set(second) else UNEQUAL


def positions(processes: Iterable[int], members: Sequence[int]) -> list[int]:
    """Each process's rank among ``members``, or ``UNDEFINED``."""
    if isinstance(members, range):
        return [members.index(each) if each in members else UNDEFINED for each in processes]
    ranks = {process: rank for rank, process in enumerate(members)}
    return [ranks.get(each, UNDEFINED) for each in processes]


def members_of(group: Any, what: str) -> Sequence[int]:
    """The processes of ``group``, or an argument error."""
    if not isinstance(group, Group):
        raise ArgumentTypeError(
            f"{what} is {group!r}; give a Group, such as comm.group", ErrorClass.GROUP
        )
    if group._members is None:
        raise ArgumentValueError(
            f"{what} is GROUP_NULL, or was freed; the group of no ranks is GROUP_EMPTY",
            ErrorClass.GROUP,
        )
    return group._members


def group_of(rank_map: RankMap, session: Any = None) -> "Group":
    """The group of a communicator's members. It shares their list."""
    owner: Any = rank_map.owner
    group = Group.__new__(Group)
    group._members = rank_map.members
    group._owner = owner.process, owner.world.rank_map.members, session
    return group


class Group(HandleMethods):
    """An ordered set of processes, such as ``comm.group``. All methods are local.

    ``Group()`` equals ``GROUP_NULL``, and ``Group(group)`` is another handle on ``group``. A null
    group raises `ValueError` when it is used. An empty result equals ``GROUP_EMPTY``. ``==``
    compares handles; use `Compare` for members. Only null and empty groups can be pickled.
    """

    __module__ = "aiompi"

    def __init__(self, group: "Group | None" = None) -> None:
        if group is not None and not isinstance(group, Group):
            raise ArgumentTypeError(f"Group: group is {group!r}; give a Group or nothing")
        self._members: Sequence[int] | None = None if group is None else group._members
        self._owner: GroupOwner = NO_OWNER if group is None else group._owner

    @classmethod
    def _of(cls, members: Sequence[int], owner: GroupOwner) -> Self:
        group = cls.__new__(cls)
        group._members, group._owner = members or NO_MEMBERS, owner
        return group

    def _checked_members(self, call: str) -> Sequence[int]:
        return members_of(self, f"{call}: the group") if self._members is None else self._members

    def _id_key(self) -> int:
        return id(self._members)

    def __bool__(self) -> bool:
        return self._members is not None

    def __eq__(self, other: object) -> bool:
        return self._members is other._members if isinstance(other, Group) else NotImplemented

    def __repr__(self) -> str:
        return f"<aiompi.Group {f'of {self.size}' if self else 'null'}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self is GROUP_NULL or self is GROUP_EMPTY:
            return "GROUP_EMPTY" if self else "GROUP_NULL"
        if self._members:
            raise ArgumentValueError(
                "cannot serialize a Group: send group.Translate_ranks(), and Incl those ranks",
                ErrorClass.GROUP,
            )
        return type(self), (GROUP_EMPTY if self else None,)

    @classmethod
    def Create_from_session_pset(cls, session: Any, pset_name: str) -> Self:
        """Return the group of the process set ``pset_name`` of ``session``, a `Session`."""
        if not hasattr(session, "_process_set"):
            raise ArgumentTypeError(
                f"Create_from_session_pset: session is {session!r}; give a Session",
                ErrorClass.SESSION,
            )
        group = session.Create_group(pset_name)
        return cls._of(group._members, group._owner)

    def Get_size(self) -> int:
        """Return the number of members."""
        return len(self._checked_members("Get_size"))

    def Get_rank(self) -> int:
        """Return this process's rank in the group, or ``UNDEFINED`` if it is not a member."""
        members, process = self._checked_members("Get_rank"), self._owner[0]
        return members.index(process) if process in members else UNDEFINED

    @property
    def size(self) -> int:
        """As `Get_size`."""
        return self.Get_size()

    @property
    def rank(self) -> int:
        """As `Get_rank`."""
        return self.Get_rank()

    def Translate_ranks(
        self, ranks: Iterable[int] | None = None, group: "Group | None" = None
    ) -> list[int]:
        """Return the ranks that some members of this group have in another group.

        Args:
            ranks: Ranks in this group. The default is all of them.
            group: The other group. The default is the group of ``COMM_WORLD``.

        Returns:
            One rank for each of ``ranks``. It is ``UNDEFINED`` for a process that is not in
            ``group``, and ``PROC_NULL`` for ``PROC_NULL``.

        Raises:
            ValueError: A rank is not in this group.
        """
        members = self._checked_members("Translate_ranks")
        others = self._owner[1] if group is None else members_of(group, "Translate_ranks: group")
        if ranks is None:
            return positions(members, others)
        asked = [
            PROC_NULL if integer(*item) == PROC_NULL else below(len(members), *item)
            for item in labelled(ranks, "Translate_ranks: ranks")
        ]
        found = iter(positions([members[rank] for rank in asked if rank != PROC_NULL], others))
        return [rank if rank == PROC_NULL else next(found) for rank in asked]

    def Compare(self, group: "Group") -> int:
        """Compare the members of this group and ``group``.

        Returns:
            ``IDENT`` for the same members in the same order, ``SIMILAR`` if the order differs, or
            else ``UNEQUAL``.
        """
        return compare(self._checked_members("Compare"), members_of(group, "Compare: group"))

    def Dup(self) -> Self:
        """Return a new group with the same members."""
        return self._of(list(self._checked_members("Dup")), self._owner)

    @classmethod
    def Union(cls, group1: "Group", group2: "Group") -> Self:
        """Return a group of the members of ``group1``, then those that only ``group2`` has."""
        first, second = members_of(group1, "Union: group1"), members_of(group2, "Union: group2")
        return cls._of(list(dict.fromkeys([*first, *second])), (group1 if first else group2)._owner)

    @classmethod
    def Intersection(cls, group1: "Group", group2: "Group") -> Self:
        """Return the members of ``group1`` that are in ``group2``, in their order."""
        first = members_of(group1, "Intersection: group1")
        second = set(members_of(group2, "Intersection: group2"))
        return cls._of([process for process in first if process in second], group1._owner)

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: "Group", group2: "Group") -> Self:
        """Return the members of ``group1`` that are not in ``group2``, in their order."""
        first = members_of(group1, "Difference: group1")
        second = set(members_of(group2, "Difference: group2"))
        return cls._of([process for process in first if process not in second], group1._owner)

    def Incl(self, ranks: Iterable[int]) -> Self:
        """Return a group of the members with these ``ranks``, in the order given.

        Raises:
            ValueError: A rank is not in this group, or is given twice.
        """
        return self._select(
            "Incl", ranks_below(len(self._checked_members("Incl")), ranks, "Incl: ranks"), True
        )

    def Excl(self, ranks: Iterable[int]) -> Self:
        """Return a group without the members with these ``ranks``. The rest keep their order.

        Raises:
            ValueError: A rank is not in this group, or is given twice.
        """
        chosen = ranks_below(len(self._checked_members("Excl")), ranks, "Excl: ranks")
        return self._select("Excl", chosen, False)

    def Range_incl(self, ranks: Iterable[Sequence[int]]) -> Self:
        """As `Incl`, for ranges of ranks.

        Args:
            ranks: Triples ``(first, last, stride)``. Unlike in a `range`, ``last`` is included.

        Raises:
            ValueError: A stride does not lead from ``first`` to ``last``, or as for `Incl`.
        """
        return self._select("Range_incl", self._expand("Range_incl", ranks), True)

    def Range_excl(self, ranks: Iterable[Sequence[int]]) -> Self:
        """As `Excl`, with ``ranks`` as the triples of `Range_incl`."""
        return self._select("Range_excl", self._expand("Range_excl", ranks), False)

    def _expand(self, call: str, triples: Any) -> list[int]:
        size = len(self._checked_members(call))
        ranks: list[int] = []
        for triple, what in labelled(triples, f"{call}: ranks"):
            items = one_each(triple, 3, what, "of first, last and stride")
            first, last, stride = (integer(*item) for item in items)
            if stride == 0 or (last - first) * stride < 0:
                raise ArgumentValueError(
                    f"{what} is {triple!r}; give a stride that leads from {first} to {last}"
                )
            run = range(first, last + (1 if stride > 0 else -1), stride)
            for end in (run[0], run[-1]):
                below(size, end, f"{what} is {triple!r}, and one of its ranks")
            ranks += run
        return ranks

    def _select(self, call: str, ranks: list[int], keep: bool) -> Self:
        members = self._checked_members(call)
        chosen = set(ranks)
        if len(chosen) != len(ranks):
            twice = next(rank for rank, count in Counter(ranks).items() if count > 1)
            raise ArgumentValueError(
                f"{call}: rank {twice} is given twice; give each rank once", ErrorClass.RANK
            )
        kept = ranks if keep else [rank for rank in range(len(members)) if rank not in chosen]
        return self._of([members[rank] for rank in kept], self._owner)

    def Free(self) -> None:
        """Make this handle null. Communicators made from the group are not affected."""
        if self._members is None:
            self._checked_members("Free")  # raises
        if self is not GROUP_EMPTY:
            self._members = None

    def free(self) -> None:
        """As `Free`, but a null handle is no error. ``GROUP_EMPTY`` itself stays as it is."""
        if self is not GROUP_EMPTY:
            self._members = None


GROUP_NULL = Group()
GROUP_EMPTY = Group._of(NO_MEMBERS, NO_OWNER)
