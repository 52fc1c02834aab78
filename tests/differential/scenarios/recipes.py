"""Random nested datatypes, as data. A recipe is a predefined type's name, or a constructor call."""

import math

CONSTRUCTORS = [
    *("contiguous", "vector", "hvector", "indexed", "hindexed", "indexed_block", "hindexed_block"),
    *("struct", "struct", "subarray", "darray", "resized", "dup"),
]


def draw(dice, basics, depth, least=0):
    """Counts are `least` or more."""
    if depth == 0:
        return dice.choice(basics)

    def numbers(low, high, length):
        return [dice.randint(low, high) for _ in range(length)]

    name, blocks, axes = dice.choice(CONSTRUCTORS), dice.randint(least, 4), dice.randint(1, 3)
    if name == "struct":
        olds = [draw(dice, basics, dice.randrange(depth), least) for _ in range(blocks)]
        return name, olds, [numbers(least, 3, blocks), numbers(-40, 90, blocks)]
    count, length = dice.choice([least, 1, 2, 3, 9]), dice.randint(least, 3)
    stride, distance = dice.randint(-5, 5), dice.randint(-40, 90)
    places, offsets = numbers(-6, 12, blocks), numbers(-40, 90, blocks)
    sizes, order = numbers(1, 6 - axes, axes), dice.choice("CF")
    subsizes = [dice.randint(least, size) for size in sizes]
    starts = [dice.randint(0, size - part) for size, part in zip(sizes, subsizes, strict=True)]
    arguments = {
        "contiguous": [count],
        "vector": [count, length, stride],
        "hvector": [count, length, distance],
        "indexed": [numbers(least, 3, blocks), places],
        "hindexed": [numbers(least, 3, blocks), offsets],
        "indexed_block": [length, places],
        "hindexed_block": [length, offsets],
        "subarray": [sizes, subsizes, starts, order],
        "darray": [*_dealing(dice, numbers(1, 9 // axes, axes), least), order],
        "resized": [dice.randint(-9, 9), dice.randint(least or -9, 60)],
        "dup": [],
    }
    return name, [draw(dice, basics, depth - 1, least)], arguments[name]


def _dealing(dice, sizes, least):
    ways = [dice.choice(["BLOCK", "CYCLIC", "NONE"]) for _ in sizes]
    grid = [1 if way == "NONE" else dice.randint(1, 3) for way in ways]
    blocks = [
        dice.choice([None, dice.randint(1, 3) + (size // ranks if way == "BLOCK" else 0)])
        for way, size, ranks in zip(ways, sizes, grid, strict=True)
    ]
    # Rank 0 always has a share.
    return (
        math.prod(grid),
        0 if least else dice.randrange(math.prod(grid)),
        sizes,
        ways,
        blocks,
        grid,
    )


def build(library, recipe):
    """The uncommitted datatype, made by aiompi or by mpi4py."""
    if isinstance(recipe, str):
        return getattr(library, recipe)
    name, inputs, arguments = recipe
    olds, arguments = [build(library, each) for each in inputs], list(arguments)
    if name == "struct":
        return library.Datatype.Create_struct(*arguments, olds)
    if name in ("subarray", "darray"):
        arguments[-1] = getattr(library, f"ORDER_{arguments[-1]}")
    if name == "darray":
        arguments[3] = [getattr(library, f"DISTRIBUTE_{way}") for way in arguments[3]]
        arguments[4] = [block or library.DISTRIBUTE_DFLT_DARG for block in arguments[4]]
    return getattr(olds[0], f"Create_{name}")(*arguments)
