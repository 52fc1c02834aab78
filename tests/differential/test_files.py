"""Files are byte for byte those that MPICH writes, so each library reads what the other wrote."""

from .harness import assert_same
from .test_against_mpi4py import SEED


def test_every_kind_of_access_agrees_with_mpi4py(tmp_path):
    assert_same("files", 3, SEED, tmp_path)
