"""Which launcher an environment shows."""

import pytest

from aiompi.bootstrap.environment import claim, find_job
from aiompi.errors import MPIError

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4"}
SRUN_PMIX = SRUN | {"PMIX_NAMESPACE": "slurm.pmix.7.0", "PMIX_RANK": "3"}
MPIRUN = {"PMIX_NAMESPACE": "prterun-a-1@1", "PMIX_RANK": "1", "OMPI_COMM_WORLD_SIZE": "8"}
PALS = {"PALS_APID": "9", "PALS_RANKID": "0", "PALS_LOCAL_SIZE": "1"}
CRAY_PMI = PALS | {"PMI_RANK": "0", "PMI_SIZE": "2"}
TORCH = {"RANK": "5", "WORLD_SIZE": "6", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
TORCHRUN = TORCH | {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_ERROR_FILE": "/tmp/5"}
PLAIN = {"AIOMPI_RANK": "2", "AIOMPI_SIZE": "3", "AIOMPI_RENDEZVOUS": "a:1", "AIOMPI_SECRET": "s"}


@pytest.mark.parametrize(
    ("environ", "place"),
    [
        (SRUN_PMIX, ("pmix", 3, 4)),
        (SRUN | MPIRUN, ("pmix", 1, 8)),
        (SRUN_PMIX | TORCHRUN, ("torch", 5, 6)),
        (MPIRUN | TORCH, ("pmix", 1, 8)),
        (SRUN | TORCH, ("torch", 5, 6)),
        (CRAY_PMI | {"PMIX_NAMESPACE": "9", "PMIX_RANK": "1"}, ("pmix", 1, 0)),
        (SRUN_PMIX | PLAIN, ("plain", 2, 3)),
    ],
)
def test_the_innermost_launcher_wins_and_its_ranks_children_are_strangers(environ, place):
    environ = dict(environ)
    assert find_job(environ)[:3] == place
    claim(environ)
    assert "AIOMPI_SECRET" not in environ
    assert find_job(environ) is None
    assert find_job(environ | TORCH) is None
    assert find_job(environ | MPIRUN | {"PMIX_NAMESPACE": "another"}).method == "pmix"


@pytest.mark.parametrize(
    "environ",
    [
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"},
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        SRUN | {"AIOMPI_SIZE": "1"},
        PALS,
        TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"},
        {"RANK": "captain", "AIOMPI_SECRET": "for later"},
    ],
)
def test_a_process_that_is_alone_is_a_job_of_one(environ):
    assert find_job(environ) is None


@pytest.mark.parametrize(
    ("environ", "remedy"),
    [
        (SRUN, "SLURM_STEP_NUM_TASKS=4 .* srun --mpi=pmi2 .* AIOMPI_SIZE=1"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "an Open MPI that has PMIx"),
        ({"PMI_FD": "999", "PMI_RANK": "1", "PMI_SIZE": "2"}, "keeps the descriptor"),
        (SRUN | {"PMI_FD": "999", "PMI_SIZE": "4"}, "keeps the descriptor"),
        (CRAY_PMI, "mpiexec --pmi=pmix"),
        (PALS | {"PALS_LOCAL_SIZE": "4"}, "mpiexec --pmi=pmix"),
        (PALS | {"PALS_RANKID": "1"}, "mpiexec --pmi=pmix"),
        (CRAY_PMI | SRUN, "srun --mpi=pmi2"),
        (CRAY_PMI | {"FLUX_JOB_SIZE": "2"}, "flux run"),
        ({"MV2_COMM_WORLD_SIZE": "2"}, "in place of mpirun_rsh"),
        ({"PMI_PORT": "a:1", "PMI_ID": "1"}, "without -pmi-port"),
        ({"AIOMPI_RANK": "1", "AIOMPI_SIZE": "2"}, "AIOMPI_RENDEZVOUS and AIOMPI_SECRET must"),
        (PLAIN | {"AIOMPI_RANK": "3"}, "AIOMPI_RANK=3: expected less than AIOMPI_SIZE=3"),
    ],
)
def test_one_of_several_that_cannot_meet_is_told_the_remedy(environ, remedy):
    with pytest.raises(MPIError, match=remedy):
        find_job(environ)
