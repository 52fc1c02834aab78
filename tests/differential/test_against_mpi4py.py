"""The same seeded random calls give the same results on aiompi and on mpi4py.

Set DIFFERENTIAL_SEED to play other calls.
"""

import os

import pytest

from .harness import assert_same, differences

SEED = int(os.environ.get("DIFFERENTIAL_SEED", "0"))


@pytest.mark.parametrize(
    ("scenario", "ranks"),
    [
        ("collectives", 3),
        ("reductions", 3),
        ("communicators", 4),
        ("handles", 2),
        ("persistent", 4),
    ],
)
@pytest.mark.slow
def test_random_calls_give_what_mpi4py_gives(scenario, ranks, tmp_path):
    assert_same(scenario, ranks, SEED, tmp_path)


def test_a_different_or_missing_note_is_reported():
    assert differences([["a", "b"], ["c"]], [["a", "x"], ["c", "d"]]) == [
        "rank 0, note 1:\n  aiompi: b\n  mpi4py: x",
        "rank 1: 1 notes, but mpi4py 2",
    ]
