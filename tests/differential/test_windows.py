"""One-sided calls give what mpi4py gives, on the direct path and as requests."""

import pytest

from .harness import differences, on_aiompi, on_blocking, on_mpi4py
from .test_against_mpi4py import SEED


def test_every_synchronisation_mode_agrees_with_mpi4py(tmp_path):
    theirs = on_mpi4py("windows", 3, SEED, tmp_path)
    assert all(theirs)
    assert differences(on_blocking("windows", 3, SEED, tmp_path), theirs) == []
    for transport in "shm", "tcp":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AIOMPI_TRANSPORTS", transport)
            (tmp_path / transport).mkdir()
            found = differences(on_aiompi("windows", 3, SEED, tmp_path / transport), theirs)
        assert not found, "\n".join([f"{len(found)} differences over {transport}", *found[:10]])
