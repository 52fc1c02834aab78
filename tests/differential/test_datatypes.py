"""Datatypes have the sizes, bounds, contents and packed bytes that MPICH gives them."""

from .harness import assert_same
from .test_against_mpi4py import SEED


def test_datatypes_agree_with_mpich(tmp_path):
    assert_same("datatypes", 1, SEED, tmp_path)
