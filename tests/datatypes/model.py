"""A naive type map: every basic element with its displacement, and no cleverness."""

import itertools
from typing import NamedTuple

import numpy as np

BASICS = {
    "CHAR": "S1",
    "SHORT": "i2",
    "INT": "i4",
    "FLOAT": "f4",
    "DOUBLE": "f8",
    "C_DOUBLE_COMPLEX": "c16",
}


class Model(NamedTuple):
    """`marked` bounds count even without entries."""

    entries: list[tuple[str, int]]
    lb: int = 0
    ub: int = 0
    marked: bool = False

    @property
    def extent(self):
        return self.ub - self.lb

    def items(self, count):
        return placed([(index * self.extent, self) for index in range(count)])

    def places(self):
        """The displacement of each packed byte."""
        return np.array(
            [at + byte for name, at in self.entries for byte in range(width(name))], int
        )

    def external_places(self):
        """The same for external32, from a little-endian host."""
        order = []
        for name, at in self.entries:
            word = width(name) // (2 if "COMPLEX" in name else 1)
            for start in range(at, at + width(name), word):
                order += reversed(range(start, start + word))
        return np.array(order, int)


def width(name):
    return np.dtype(BASICS[name]).itemsize


def placed(copies):
    entries = [(name, shift + at) for shift, old in copies for name, at in old.entries]
    bounding = [(shift, old) for shift, old in copies if old.entries or old.marked]
    lb = min((shift + old.lb for shift, old in bounding), default=0)
    ub = max((shift + old.ub for shift, old in bounding), default=0)
    return Model(entries, lb, ub, any(old.marked for _, old in copies))


def model_of(recipe):
    if isinstance(recipe, str):
        return Model([(recipe, 0)], 0, width(recipe))
    name, inputs, arguments = recipe
    olds = [model_of(each) for each in inputs]
    if name == "struct":
        made = blocks(
            [old._replace(marked=old.marked or not old.entries) for old in olds], *arguments
        )
        alignment = max((np.dtype(BASICS[each]).alignment for each, _ in made.entries), default=1)
        alike = len(inputs) < 2 or all(
            basic_of(each) == basic_of(inputs[0]) != "" for each in inputs
        )
        return made if alike else made._replace(ub=made.ub + -made.extent % alignment)
    (old,) = olds
    if name == "dup":
        return old
    if name == "contiguous":
        return old.items(*arguments)
    if name == "resized":
        return Model(old.entries, arguments[0], sum(arguments), True)
    if name == "subarray":
        sizes, subsizes, starts, order = arguments
        chosen = [range(at, at + length) for at, length in zip(starts, subsizes, strict=True)]
        return part_of_array(old, sizes, chosen, order)
    if name == "darray":
        return share_of_array(old, *arguments[1:])
    if name.endswith("vector"):
        count, length, stride = arguments
        lengths, starts = [length] * count, [index * stride for index in range(count)]
    else:
        lengths, starts = arguments
        lengths = [lengths] * len(starts) if name.endswith("block") else lengths
    scale = 1 if name.startswith("h") else old.extent
    return blocks([old] * len(starts), lengths, [start * scale for start in starts])


def basic_of(recipe):
    """The predefined type that this is, or is a duplicate of."""
    if isinstance(recipe, str):
        return recipe
    return basic_of(recipe[1][0]) if recipe[0] == "dup" else ""


def blocks(olds, lengths, starts):
    each = zip(olds, lengths, starts, strict=True)
    return placed([(at + i * old.extent, old) for old, length, at in each for i in range(length)])


def part_of_array(old, sizes, chosen, order):
    flat = [np.ravel_multi_index(index, sizes, order=order) for index in itertools.product(*chosen)]
    entries = placed([(int(index) * old.extent, old) for index in sorted(flat)]).entries
    return Model(entries, 0, int(np.prod(sizes)) * old.extent, True)


def share_of_array(old, rank, sizes, ways, lengths, grid, order):
    chosen = []
    axes = zip(sizes, ways, lengths, grid, np.unravel_index(rank, grid), strict=True)
    for size, way, length, ranks, own in axes:
        length = length or (1 if way == "CYCLIC" else -(-size // ranks))
        chosen.append([index for index in range(size) if index // length % ranks == own])
    return part_of_array(old, sizes, chosen, order)
