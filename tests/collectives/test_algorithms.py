"""Every algorithm gives numpy's answer: at each size and root, simulated and on real processes."""

import asyncio
import itertools

import numpy as np
import pytest

import aiompi as MPI
from aiompi.collectives.schedule_cache import ALGORITHMS_OF, COLLECTIVES
from aiompi.collectives.selection import TABLE
from aiompi.testing import simulate

from .checks import CHECKS, ROOTED, VARIANTS, Variant

NAMES = {name: [rule.algorithm.__name__ for rule in rules] for name, rules in TABLE.items()}
FAMILIES = {name: name.removeprefix("ex") for name in CHECKS}
FLAT = {family: [each for each in names if each != "two_level"] for family, names in NAMES.items()}
LINE_UPS = {
    "two_level": {family: "two_level" for family, names in NAMES.items() if "two_level" in names},
    **{
        f"flat{index}": {family: names[index] for family, names in FLAT.items() if names[index:]}
        for index in range(max(map(len, FLAT.values())))
    },
}
"""Algorithms that share a simulation, since connecting its ranks costs more than a check does."""
# Eight numbers a segment, and the longer messages wait for their receive.
SMALL = {"AIOMPI_SLICE_SIZE": "64", "AIOMPI_EAGER_LIMIT": "128"}


def placement(size, forced):
    """Two-level algorithms meet hosts that are uneven, and at every other size interleaved."""
    if "two_level" not in forced:
        return 1
    return [rank % 3 if size % 2 else max(0, (rank + 1) // 3) for rank in range(size)]


def test_the_checks_cover_the_table():
    assert {*FAMILIES.values(), "barrier"} == set(TABLE)
    assert [*TABLE, *ALGORITHMS_OF] == COLLECTIVES
    lined_up = [case for forced in LINE_UPS.values() for case in forced.items()]
    assert sorted(lined_up) == sorted((name, each) for name in NAMES for each in NAMES[name])


@pytest.mark.parametrize("size", range(1, 18))
@pytest.mark.parametrize("line_up", LINE_UPS)
@pytest.mark.slow
async def test_an_algorithm_is_right_at_every_size_and_root(line_up, size):
    forced = LINE_UPS[line_up]

    async def main(comm):
        for name in (name for name, family in FAMILIES.items() if family in forced):
            # The variants take turns, so that each meets many sizes and roots.
            for turn in range(size if name in ROOTED else 3):
                variant = VARIANTS[(turn + 3 * size + size // 2) % len(VARIANTS)]
                try:
                    await CHECKS[name](comm, variant, turn % size)
                except Exception as error:
                    error.add_note(f"{name} by {forced[FAMILIES[name]]}, turn {turn}, {variant}")
                    raise

    env = {**SMALL, "AIOMPI_ALGORITHMS": ",".join(map("=".join, forced.items()))}
    hosts = placement(size, line_up)
    await simulate(main, ranks=size, seed=size, hosts=hosts, env=env, strict=size % 3 == 0)


@pytest.mark.parametrize("hosts", [1, [0, 0, 0, 1, 1, 2, 3, 3, 3], [0, 1, 2, 0, 1, 2, 0]], ids=str)
async def test_one_schedule_serves_short_messages_of_many_lengths(hosts):
    async def main(comm):
        for turn, check in enumerate(CHECKS.values()):
            for length in 5, 8, 0, 7:
                await check(comm, Variant(length, in_place=length % 2 == 0), turn % comm.size)
        cache = comm._known().collectives.schedules.cache
        before = len(cache)
        for length in range(65, 129):
            await comm.Allreduce(np.ones(length), np.empty(length))
            await comm.Allgather(np.ones(length), np.empty(length * comm.size))
        return len(cache) - before

    ranks = 3 if hosts == 1 else len(hosts)
    assert await simulate(main, ranks=ranks, hosts=hosts) == [2] * ranks


@pytest.mark.parametrize("algorithm", NAMES["barrier"])
async def test_no_rank_leaves_a_barrier_before_the_last_has_entered(algorithm):
    async def main(comm):
        times = []
        for late in range(comm.size):
            await asyncio.sleep(1 if comm.rank == late else 0)
            entered = MPI.Wtime()
            await comm.Barrier()
            times.append((entered, MPI.Wtime()))
        return times

    for size in range(1, 18):
        env = {"AIOMPI_ALGORITHMS": f"barrier={algorithm}"}
        times = np.array(
            await simulate(main, ranks=size, hosts=placement(size, algorithm), env=env)
        )
        assert (times[:, :, 0].max(axis=0) <= times[:, :, 1].min(axis=0)).all()


def on_real_processes():
    """The n-th case of a size and transport forces the n-th algorithm of every collective."""
    for size, transport in itertools.product([2, 3, 5], ["shm", "tcp"]):
        for index in range(max(map(len, NAMES.values()))):
            forced = [f"{name}={names[index % len(names)]}" for name, names in NAMES.items()]
            env = {**SMALL, "AIOMPI_ALGORITHMS": ",".join(forced)}
            mark = pytest.mark.ranks(size, transport=transport, env=env)
            yield pytest.param(size, marks=mark, id=f"{size}-{transport}-{index}")


@pytest.mark.parametrize("size", list(on_real_processes()))
async def test_every_algorithm_is_right_on_real_processes(comm, size):
    assert comm.size == size
    await comm.Barrier()
    for check in CHECKS.values():
        for turn, variant in enumerate(VARIANTS):
            await check(comm, variant, turn % comm.size)


@pytest.mark.ranks([2, 5], transport=["shm", "tcp"])
@pytest.mark.slow
async def test_the_table_is_right_on_both_sides_of_its_thresholds(comm):
    for length in 600, 20_000, 300_000:
        for turn, check in enumerate(CHECKS.values()):
            await check(comm, Variant(length, in_place=turn % 2 == 0), turn % comm.size)


@pytest.mark.parametrize("size", [8, 11])
async def test_long_items_go_around_the_tree_that_carries_the_short_ones(size):
    async def main(comm):
        for name in "gatherv", "scatterv", "allgatherv":
            for variant in Variant(300), Variant(20_000, in_place=True):
                await CHECKS[name](comm, variant, 3)
        objects = [np.full(rank % 3 * 10_000, rank) for rank in range(size)]
        before = MPI.stats()
        gathered = await comm.gather(objects[comm.rank], 2)
        sent = sum(n - before[key] for key, n in MPI.stats().items() if key.endswith("coll.bytes"))
        assert sent < objects[comm.rank].nbytes + 4096
        assert np.array_equal(await comm.scatter(gathered, 2), objects[comm.rank])
        assert all(map(np.array_equal, await comm.allgather(objects[comm.rank]), objects))

    await simulate(main, ranks=size, strict=size == 11)


@pytest.mark.parametrize("algorithm", NAMES["allreduce"])
async def test_sums_of_floats_have_the_same_bits_on_every_rank_and_in_every_run(algorithm):
    async def main(comm):
        share = np.random.default_rng(comm.rank).lognormal(0, 8, 100)
        await comm.Allreduce(MPI.IN_PLACE, share)
        return share.tobytes()

    env = {**SMALL, "AIOMPI_ALGORITHMS": f"allreduce={algorithm}"}
    hosts = placement(11, algorithm)
    runs = [await simulate(main, ranks=11, seed=seed, hosts=hosts, env=env) for seed in range(3)]
    assert len({result for run in runs for result in run}) == 1
