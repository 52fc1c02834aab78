"""The shapes that algorithms share."""

from typing import NamedTuple

from aiompi.collectives.schedule import Problem


class Branch(NamedTuple):
    """A subtree: the rank at its top, and the ``span`` ranks from ``first`` on that it holds."""

    rank: int
    first: int
    span: int


class Node(NamedTuple):
    """A rank's place in a tree. The largest of its ``children`` is the first."""

    parent: int | None
    own: Branch
    children: list[Branch]


def binomial_tree(rank: int, size: int, root: int) -> Node:
    """A tree of depth ceil(log2(size)), made by halving the ranks again and again.

    For any root, every subtree is a run of ranks, so it can be folded in order or sent as one
    block. Taken smallest first, each child adjoins the ranks that came before it.
    """
    parent, own, children = None, Branch(root, 0, size), []
    top, first, span = own
    while span > 1:
        half = 1 << (span - 1).bit_length() - 1
        kept, given = (first, half), (first + half, span - half)
        if top >= first + half:
            kept, given = given, kept
        child = Branch(given[0], *given)
        if rank == top:
            children.append(child)
        elif rank == child.rank:
            parent, own = top, child
        top, first, span = child if 0 <= rank - child.first < child.span else (top, *kept)
    return Node(parent, own, children)


class Cube:
    """A power of two of places. The first ranks pair up, and one of a pair acts for both.

    That one is the higher, or ``root``.
    """

    def __init__(self, rank: int, size: int, root: int = -1) -> None:
        self.root = root
        self.dimensions = size.bit_length() - 1
        self.pairs = size - (1 << self.dimensions)
        self.mate = rank ^ 1 if rank < 2 * self.pairs else None
        self.place = self.place_of(rank)
        self.acts = self.rank_at(self.place) == rank

    def place_of(self, rank: int) -> int:
        """The place that stands for ``rank``."""
        return rank // 2 if rank < 2 * self.pairs else rank - self.pairs

    def first_rank(self, place: int) -> int:
        """The lowest rank that ``place`` stands for."""
        return place + min(place, self.pairs)

    def rank_at(self, place: int) -> int:
        """The rank that acts at ``place``."""
        first = self.first_rank(place)
        return first + 1 if place < self.pairs and first != self.root else first

    def across(self, dimension: int) -> tuple[int, bool]:
        """The partner in one dimension, and whether it stands for lower ranks."""
        place = self.place ^ 1 << dimension
        return self.rank_at(place), place < self.place


class Hosts:
    """A problem in two levels. A host's leader is its lowest rank, or ``root``."""

    def __init__(self, problem: Problem, root: int) -> None:
        hosts = problem.hosts
        leaders: dict[int, int] = {}
        for rank, host in enumerate(hosts):
            leaders.setdefault(host, rank)
        leaders[hosts[root]] = root
        here = hosts[problem.rank]
        self.leaders = list(leaders.values())
        self.neighbours = [rank for rank, host in enumerate(hosts) if host == here]
        self.local = problem.among(self.neighbours, leaders[here])
        self.top = problem.among(self.leaders, root) if leaders[here] == problem.rank else None
        """The problem among the leaders, if this rank is one."""
