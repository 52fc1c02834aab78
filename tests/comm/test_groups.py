"""Groups and their algebra."""

import pickle

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate


@pytest.fixture
async def world():
    """The group of six simulated ranks, as rank 4 has it."""

    async def main(comm):
        return comm.Get_group()

    return (await simulate(main, ranks=6, seed=1))[4]


def ranks(group):
    return group.Translate_ranks()


def test_a_group_knows_its_size_and_this_rank(world):
    assert (world.size, world.rank) == (world.Get_size(), world.Get_rank()) == (6, 4)
    assert world.Incl([5, 4]).rank == 1
    assert world.Incl([5]).rank == MPI.UNDEFINED
    assert (MPI.GROUP_EMPTY.size, MPI.GROUP_EMPTY.rank) == (0, MPI.UNDEFINED)


def test_incl_keeps_the_given_order_and_excl_the_old_one(world):
    assert ranks(world.Incl(np.array([3, 0, 5]))) == [3, 0, 5]
    assert ranks(world.Excl([3, 0, 5])) == [1, 2, 4]
    assert ranks(world.Incl([5, 3, 1]).Incl([2, 0])) == [1, 5]


def test_ranges_include_their_last_rank_and_may_run_backwards(world):
    assert ranks(world.Range_incl([(5, 1, -2), (0, 0, 1)])) == [5, 3, 1, 0]
    assert ranks(world.Range_incl([(0, 7, 4)])) == [0, 4]
    assert ranks(world.Range_excl([(0, 5, 2)])) == [1, 3, 5]


def test_set_operations_follow_the_order_of_the_first_group(world):
    first, second = world.Incl([4, 2, 0]), world.Incl([0, 1, 4])
    assert ranks(MPI.Group.Union(first, second)) == [4, 2, 0, 1]
    assert ranks(MPI.Group.Intersection(first, second)) == [4, 0]
    assert ranks(MPI.Group.Intersect(second, first)) == [0, 4]
    assert ranks(MPI.Group.Difference(first, second)) == [2]
    assert MPI.Group.Union(MPI.GROUP_EMPTY, second).rank == 2


def test_every_empty_result_equals_group_empty(world):
    for group in (world.Incl([]), world.Excl(range(6)), MPI.Group.Difference(world, world)):
        assert group
        assert group == MPI.GROUP_EMPTY
        group.Free()
        assert group == MPI.GROUP_NULL
    MPI.GROUP_EMPTY.Free()
    assert MPI.GROUP_EMPTY


def test_translation_marks_strangers_and_keeps_proc_null(world):
    part = world.Incl([5, 2])
    assert world.Translate_ranks([2, MPI.PROC_NULL, 0], part) == [1, MPI.PROC_NULL, MPI.UNDEFINED]
    assert MPI.Group.Translate_ranks(part, [0], world) == [5]
    assert world.Translate_ranks(group=MPI.GROUP_EMPTY) == [MPI.UNDEFINED] * 6


def test_compare_looks_at_members_and_equality_at_handles(world):
    assert world.Compare(world.Dup()) == MPI.IDENT
    assert world.Compare(world.Range_incl([(5, 0, -1)])) == MPI.SIMILAR
    assert world.Compare(world.Excl([0])) == MPI.UNEQUAL
    assert world != world.Dup()
    assert world == MPI.Group(world)


def test_a_freed_group_is_null(world):
    world.Free()
    assert not world
    assert world == MPI.GROUP_NULL == MPI.Group()
    world.free()
    for call in (world.Free, world.Get_size, world.Dup):
        with pytest.raises(ValueError, match="GROUP_NULL") as caught:
            call()
        assert caught.value.Get_error_class() == MPI.ERR_GROUP


@pytest.mark.parametrize(
    ("method", "argument", "kind", "words"),
    [
        ("Incl", [0, 6], ValueError, r"ranks\[1\] is 6; give 0 to 5"),
        ("Incl", [1, 1], ValueError, "rank 1 is given twice"),
        ("Incl", 3, TypeError, "is 3; give a sequence"),
        ("Excl", [-1], ValueError, "is -1; give 0 to 5"),
        ("Excl", [1.5], TypeError, "is 1.5; give an int"),
        ("Range_incl", [(0, 3, 0)], ValueError, "leads from 0 to 3"),
        ("Range_incl", [(3, 0, 1)], ValueError, "leads from 3 to 0"),
        ("Range_incl", [(0, 2**60, 1)], ValueError, "give 0 to 5"),
        ("Range_excl", [(0, 1)], ValueError, "has 2 items; give 3"),
        ("Range_excl", [(0, 2, 1), (2, 3, 1)], ValueError, "rank 2 is given twice"),
        ("Translate_ranks", [9], ValueError, "is 9; give 0 to 5"),
        ("Compare", [0], TypeError, "give a Group"),
    ],
)
def test_a_bad_argument_is_named(world, method, argument, kind, words):
    with pytest.raises(kind, match=words) as caught:
        getattr(world, method)(argument)
    assert isinstance(caught.value, MPI.MPIError)


def test_only_predefined_groups_can_be_pickled(world):
    for group in (MPI.GROUP_NULL, MPI.GROUP_EMPTY):
        assert pickle.loads(pickle.dumps(group)) is group
        assert pickle.loads(pickle.dumps(MPI.Group(group))) == group
    with pytest.raises(ValueError, match="cannot serialize"):
        pickle.dumps(world)
