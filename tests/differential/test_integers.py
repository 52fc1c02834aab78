"""A numpy bool, a whole float and the like serve as integers wherever mpi4py takes them."""

from .harness import assert_same
from .test_against_mpi4py import SEED


def test_every_spelling_of_an_integer_gives_what_mpi4py_gives(tmp_path):
    assert_same("integers", 3, SEED, tmp_path)
