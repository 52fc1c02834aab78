"""The shapes that algorithms share."""

from collections.abc import Iterable, Sequence
from itertools import chain, groupby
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
        by_host: dict[int, list[int]] = {}
        for rank, host in enumerate(problem.hosts):
            by_host.setdefault(host, []).append(rank)
        self.groups = list(by_host.values())
        """The ranks of each host."""
        self.leaders = [root if root in group else group[0] for group in self.groups]
        self.index = list(by_host).index(problem.hosts[problem.rank])
        self.neighbours, self.leader = self.groups[self.index], self.leaders[self.index]
        self.local = problem.among(self.neighbours, self.leader)
        self.top = problem.among(self.leaders, root) if self.leader == problem.rank else None
        """The problem among the leaders, if this rank is one."""

    def ranks(self, first: int, count: int) -> list[int]:
        """The ranks of ``count`` hosts from ``first`` on, in order. The last host wraps around."""
        groups = (self.groups[(first + index) % len(self.groups)] for index in range(count))
        return sorted(chain.from_iterable(groups))


def runs(some: Iterable[int], among: Sequence[int]) -> list[tuple[int, int]]:
    """Where ``some`` ranks lie in the list ``among``, as the start and length of each run."""
    place = {rank: index for index, rank in enumerate(among)}
    together = groupby(enumerate(some), lambda pair: place[pair[1]] - pair[0])
    return [(place[run[0][1]], len(run)) for run in (list(pairs) for _, pairs in together)]


class HostTree:
    """A rank's place in a binomial tree of leaders, each of which has its neighbours as leaves.

    A rank holds the blocks of ``ranks``, its subtree, in rank order. Unless hosts have consecutive
    ranks, a child's blocks are several runs of its parent's, and each run is one message.
    """

    def __init__(self, problem: Problem) -> None:
        hosts = Hosts(problem, problem.root)
        self.parent: int | None = hosts.leader
        self.ranks = [problem.rank]
        self.to_parent = [(0, 1)]
        """The start and length of each message to or from the parent."""
        self.to_children: list[tuple[int, int, int]] = []
        """The same for the children, each after its rank."""
        if hosts.top is None:
            return
        count, top = hosts.top.size, hosts.top.root
        above, own, below = binomial_tree(hosts.index, count, top)
        self.ranks = hosts.ranks(own.first, own.span)
        children = [(hosts.leaders[each.rank], hosts.ranks(*each[1:])) for each in below]
        children += [(rank, [rank]) for rank in hosts.neighbours if rank != problem.rank]
        self.to_children = [
            (child, *run) for child, ranks in children for run in runs(ranks, self.ranks)
        ]
        self.parent, self.to_parent = None, []
        if above is not None:
            self.parent, start = hosts.leaders[above], 0
            theirs = hosts.ranks(*binomial_tree(above, count, top).own[1:])
            for _, length in runs(self.ranks, theirs):
                self.to_parent.append((start, length))
                start += length
