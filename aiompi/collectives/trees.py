"""The shapes that rooted algorithms share."""

from typing import NamedTuple


class Child(NamedTuple):
    """A child's rank, how far it is after its parent, and how many ranks its subtree has."""

    rank: int
    distance: int
    span: int


def binomial_tree(rank: int, size: int, root: int) -> tuple[int | None, list[Child]]:
    """A rank's parent and its children, nearest first. A subtree's ranks follow its top one."""
    place = (rank - root) % size
    reach = place & -place or size
    children = []
    distance = 1
    while distance < reach and place + distance < size:
        span = min(distance, size - place - distance)
        children.append(Child((rank + distance) % size, distance, span))
        distance *= 2
    return (rank - reach) % size if place else None, children
