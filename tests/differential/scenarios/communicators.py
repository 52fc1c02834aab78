"""Groups, constructors and topologies, and collectives on what they make. It needs four ranks."""

from collectives import RootRole, each_call
from game import NUMBERS
from reductions import BETWEEN_GROUPS, compose, reduce_buffers, reduce_objects
from specs import equal, mixed, vector

import aiompi as MPI

# The libraries give their constants different values.
LIKENESS = {getattr(MPI, name): name for name in ("IDENT", "CONGRUENT", "SIMILAR", "UNEQUAL")}


def named(ranks):
    return [{MPI.UNDEFINED: "UNDEFINED", MPI.PROC_NULL: "PROC_NULL"}.get(r, r) for r in ranks]


def members(group):
    return group.Translate_ranks(range(group.size), MPI.COMM_WORLD.group), named([group.rank])


def describe(comm, parent):
    if not comm:
        return None
    remote = members(comm.remote_group) if comm.is_inter else None
    return type(comm).__name__, members(comm.group), remote, LIKENESS[comm.Compare(parent)]


def some_ranks(game, size, least=0):
    return game.dice.sample(range(size), game.dice.randint(least, size))


def groups(comm, game):
    world = comm.group
    one, other = world.Incl(some_ranks(game, comm.size)), world.Excl(some_ranks(game, comm.size))
    first, last = game.dice.randrange(comm.size), game.dice.randrange(comm.size)
    ranges = [(first, last, game.dice.randint(1, 3) * (1 if first <= last else -1))]
    game.note(
        f"ranges {ranges}", members(world.Range_incl(ranges)), members(world.Range_excl(ranges))
    )
    for name in "Union", "Intersection", "Difference":
        game.note(name, members(one), members(other), members(getattr(MPI.Group, name)(one, other)))
    game.note("Compare", LIKENESS[one.Compare(other)], LIKENESS[one.Compare(world)])
    game.note("Translate_ranks", named(one.Translate_ranks(range(one.size), other)))


async def constructors(comm, game):
    color, key = (int(number) for number in game.own.integers(0, 3, 2))
    group = comm.group.Incl(some_ranks(game, comm.size))
    duplicate, request = await comm.Idup()
    await request.Wait()
    made = {
        "Idup": duplicate,
        "Dup": await comm.Dup(),
        "Split": await comm.Split(MPI.UNDEFINED if color == 2 else color, key),
        "Split_type": await comm.Split_type(MPI.COMM_TYPE_SHARED, key),
        "Create": await comm.Create(group),
        "Create_group": await comm.Create_group(group),
    }
    for name, new in made.items():
        game.note(name, describe(new, comm), await new.allgather(comm.rank) if new else None)
        new.free()


async def neighbours(comm, game):
    """Every neighbourhood collective. An edge's count and type follow from its two ends."""
    sources, destinations = comm.inoutedges
    game.note("edges", named(sources), named(destinations), comm.degrees)
    count, code = game.count(), game.dice.choice(NUMBERS)
    counts, codes = game.counts(7), game.dice.sample(NUMBERS, 7)
    gives = [(comm.rank + 2 * rank) % 7 if rank != MPI.PROC_NULL else 0 for rank in destinations]
    gets = [(rank + 2 * comm.rank) % 7 if rank != MPI.PROC_NULL else 0 for rank in sources]
    given, gotten = [counts[edge] for edge in gives], [counts[edge] for edge in gets]
    theirs = [counts[rank] if rank != MPI.PROC_NULL else 0 for rank in sources]
    calls = {
        "Neighbor_allgather": (
            equal(game, count, 1, code, True),
            equal(game, count, len(gets), code, False),
        ),
        "Neighbor_allgatherv": (
            equal(game, counts[comm.rank], 1, code, True),
            vector(game, theirs, code, False),
        ),
        "Neighbor_alltoall": (
            equal(game, count, len(gives), code, True),
            equal(game, count, len(gets), code, False),
        ),
        "Neighbor_alltoallv": (vector(game, given, code, True), vector(game, gotten, code, False)),
        "Neighbor_alltoallw": (
            mixed(game, given, [codes[edge] for edge in gives], True),
            mixed(game, gotten, [codes[edge] for edge in gets], False),
        ),
    }
    for name, ((sent, sending), (received, receiving)) in calls.items():
        await game.call(comm, name, sending, receiving)
        game.note(f"{name} {code}", sent, received)
    game.note("neighbor_allgather", await game.call(comm, "neighbor_allgather", game.value()))
    values = [game.value() for _ in gives]
    game.note("neighbor_alltoall", await game.call(comm, "neighbor_alltoall", values))


async def grids(comm, game, dims):
    periods = [game.flip() for _ in dims]
    grid = await comm.Create_cart(dims, periods, reorder=False)
    game.note(f"Create_cart {dims} {periods}", describe(grid, comm), grid.topo, grid.ndim)
    for rank in range(grid.size):
        coords = grid.Get_coords(rank)
        wrapped = [at - 2 * n * wraps for at, n, wraps in zip(coords, dims, periods, strict=True)]
        game.note("coords", coords, grid.Get_cart_rank(wrapped))
    for axis in range(len(dims)):
        game.note("Shift", [named(grid.Shift(axis, step)) for step in range(-3, 6)])
    kept = [game.flip() for _ in dims]
    kept[game.dice.randrange(len(dims))] = True
    part = await grid.Sub(kept)
    game.note(f"Sub {kept}", describe(part, grid), part.topo)
    await neighbours(grid, game)


async def graphs(comm, game):
    ranks = range(comm.size)
    edges = [(a, b) for a in ranks for b in ranks if b == (a + 1) % comm.size or game.flip()]
    game.dice.shuffle(edges)
    sources = [a for a, b in edges if b == comm.rank]
    destinations = [b for a, b in edges if a == comm.rank]
    directed = await comm.Create_dist_graph_adjacent(sources, destinations, reorder=False)
    game.note("dist_graph", directed.Get_dist_neighbors(), directed.Get_dist_neighbors_count())
    await neighbours(directed, game)

    # Each rank gives the edges that end at it. MPI leaves the order of neighbours open.
    ends = [comm.rank] * len(sources)
    general = await comm.Create_dist_graph(sources, [1] * len(sources), ends, reorder=False)
    game.note("Create_dist_graph", [sorted(side) for side in general.inoutedges])

    lists = [[b for b in ranks if (a, b) in edges or (b, a) in edges] for a in ranks]
    index = [sum(map(len, lists[: rank + 1])) for rank in ranks]
    graph = await comm.Create_graph(index, [b for each in lists for b in each], reorder=False)
    game.note("graph", graph.topo, graph.dims, [graph.Get_neighbors(rank) for rank in ranks])
    await neighbours(graph, game)


async def between_groups(comm, game, first_size):
    order = game.dice.sample(range(comm.size), comm.size)
    side = int(order.index(comm.rank) >= first_size)
    local = await comm.Split(side, order.index(comm.rank))
    bridge = await local.Create_intercomm(0, comm, order[0 if side else first_size], 5)
    game.note("Create_intercomm", describe(bridge, bridge), describe(await bridge.Dup(), bridge))
    game.note("Merge", describe(await bridge.Merge(high=bool(side) == game.flip()), comm))
    game.note("Split", describe(await bridge.Split(bridge.rank % 2, -bridge.rank), bridge))
    await each_call(bridge, game, side)
    ordered = MPI.Op.Create(compose, commute=False)
    for name in BETWEEN_GROUPS[: 4 if bridge.size == bridge.remote_size else 2]:
        await reduce_buffers(game, RootRole(bridge, game, side), name, "SUM", MPI.SUM, "d")
        await reduce_buffers(game, RootRole(bridge, game, side), name, "compose", ordered, "l")
    for name in "reduce", "allreduce":
        await reduce_objects(game, RootRole(bridge, game, side), name, "SUM", MPI.SUM)
    ordered.Free()


async def play(comm, game):
    for _ in range(200):
        dims = [game.dice.choice([0, 0, 0, 1, 2, 3]) for _ in range(game.dice.randint(0, 3))] + [0]
        nodes = game.dice.randint(1, 400)
        for fixed in dims:
            nodes *= fixed or 1
        game.note(f"Compute_dims {nodes} {dims}", MPI.Compute_dims(nodes, dims))
    for _ in range(30):
        groups(comm, game)
    for _ in range(4):
        await constructors(comm, game)
    for dims in [4], [2, 2], [2, 1, 2]:
        await grids(comm, game, dims)
    await graphs(comm, game)
    for first_size in 1, 2, 3:
        await between_groups(comm, game, first_size)
    await each_call(comm, game)
