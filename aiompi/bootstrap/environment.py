"""Finds the launcher, the rank and the job's size from environment variables.

One launcher may run inside another, so the one that is likely to be innermost comes first.
"""

import os
import stat
from collections.abc import Mapping, MutableMapping
from typing import Literal, NamedTuple

from aiompi.errors import ArgumentValueError, MPIError

PMI_FD = "PMI_FD"
PMI_RANK = "PMI_RANK"
PMI_SIZE = "PMI_SIZE"
LOCAL_SIZE = "MPI_LOCALNRANKS"
LOCAL_RANK = "MPI_LOCALRANKID"
CONTROL_FD = "_AIOMPI_CONTROL_FD"
DEBUGGER_FD = "_AIOMPI_DEBUGGER_FD"
"""The descriptor on which a debugger asks our launcher for the terminal, and its inode."""
HOST_CPUS = "_AIOMPI_HOST_CPUS"
"""For a rank that our launcher has bound: the CPUs that the launcher may use."""
PARENT_VARIABLE = "_AIOMPI_PARENT"
"""Set for a spawned rank until it joins: its process group, and its parent's port."""
PLAIN = ("AIOMPI_RANK", "AIOMPI_SIZE", "AIOMPI_RENDEZVOUS", "AIOMPI_SECRET")
VARIABLES = (PMI_FD, PMI_RANK, PMI_SIZE, LOCAL_SIZE, CONTROL_FD, *PLAIN)
"""What a rank removes once it has read them."""
removed: dict[str, str] = {}
"""Their values."""
WANTED = "_AIOMPI_WANTED"
"""The kinds of optional message that our launcher asks for, with spaces between them."""
TORCH = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
CLAIMED = "_AIOMPI_CLAIMED"
"""Other libraries need the other variables. This tells a rank's children which are stale."""
BATCH_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PALS_APID")
JOB_NAMES = ("TORCHELASTIC_ERROR_FILE", "PMIX_NAMESPACE", *BATCH_NAMES)
"""What changes when a launcher of that kind starts another job."""
_KEEP_PMI_FD = "start Python directly, or through a wrapper that keeps the descriptor PMI_FD open"
_PALS = "under Cray PALS, use mpiexec --pmi=pmix or aprun --pmi=pmix"
TASK_COUNTS = {
    "OMPI_COMM_WORLD_SIZE": (2, "use an Open MPI that has PMIx (version 4 or later)"),
    "MV2_COMM_WORLD_SIZE": (2, "use MVAPICH's mpiexec in place of mpirun_rsh"),
    "SLURM_STEP_NUM_TASKS": (2, "use srun --mpi=pmi2 or srun --mpi=pmix"),
    "FLUX_JOB_SIZE": (2, "use flux run -o pmi=simple"),
    # On a Cray, Slurm and Flux set these too. PALS may not tell the job's size.
    "PALS_LOCAL_SIZE": (2, _PALS),
    "PALS_RANKID": (1, _PALS),
    "ALPS_APP_PE": (1, _PALS),
    PMI_SIZE: (2, _KEEP_PMI_FD),
}
"""For each variable: the least value that means several tasks, and how to get PMI or PMIx."""
_READ = (*VARIABLES, *TORCH, *JOB_NAMES, *TASK_COUNTS, CLAIMED)
_READ_TOO = ("TORCHELASTIC_RUN_ID", "LOCAL_WORLD_SIZE", "PMIX_RANK", "PMI_PORT")

_Variables = dict[str, str]


class JobEnvironment(NamedTuple):
    """A process's rank, and how it reaches its launcher. With a size of 0, ask the launcher."""

    method: Literal["ours", "pmi", "pmix", "torch", "plain"]
    rank: int
    size: int
    local_size: int = 0
    pmi_fd: int = -1
    control_fd: int = -1


def find_job(environ: Mapping[str, str]) -> JobEnvironment | None:
    """The job that ``environ`` describes, if it is meant for this process.

    Raises `MPIError` if the process is one of several that can't reach each other.
    """
    # One look at each variable, since another thread may be removing them.
    found = {name: text for name in (*_READ, *_READ_TOO) if (text := environ.get(name))}
    # A rank's subprocess may have the variables, but it lacks the descriptor.
    has_pmi = PMI_FD in found and _is_socket(_number(found, PMI_FD))
    if has_pmi and CONTROL_FD in found:
        return _pmi_job(found)._replace(method="ours", control_fd=_number(found, CONTROL_FD))
    if found.keys() & PLAIN[:3]:
        return _plain_job(found)
    if "TORCHELASTIC_RUN_ID" in found and _is_new(found, "TORCHELASTIC_ERROR_FILE"):
        return _torch_job(found)
    if has_pmi:
        return _pmi_job(found)
    if "PMIX_NAMESPACE" in found and _is_new(found, "PMIX_NAMESPACE"):
        by_slurm = found["PMIX_NAMESPACE"].startswith("slurm")
        size = "SLURM_STEP_NUM_TASKS" if by_slurm else "OMPI_COMM_WORLD_SIZE"
        return JobEnvironment("pmix", _number(found, "PMIX_RANK"), _number(found, size, 0))
    # A rank may have set these itself, for torch.distributed.
    if found.keys() >= set(TORCH) and CLAIMED not in found:
        return _torch_job(found)
    if any(_is_new(found, name) for name in BATCH_NAMES):
        _check_single_task(found)
    return None


def claim(environ: MutableMapping[str, str]) -> None:
    """Make sure that no child of this process mistakes itself for this rank."""
    environ[CLAIMED] = "|".join(f"{name}={environ.get(name, '')}" for name in JOB_NAMES)
    is_jobs_secret = bool(environ.get("AIOMPI_RENDEZVOUS"))  # otherwise it is a service's
    for variable in VARIABLES:
        if variable in environ and (is_jobs_secret or variable != "AIOMPI_SECRET"):
            removed[variable] = environ.pop(variable)


def _is_new(found: _Variables, name: str) -> bool:
    """Whether no ancestor has joined a job while the variable had this value."""
    return f"|{name}={found.get(name, '')}|" not in f"|{found.get(CLAIMED, '')}|"


def _number(found: _Variables, name: str, default: int | None = None) -> int:
    text = found.get(name)
    if text is None and default is not None:
        return default
    if text is None or not text.strip().isdecimal():
        raise ArgumentValueError(f"{name}={text!r}: expected a number from the launcher")
    return int(text)


def _rank_and_size(found: _Variables, rank_name: str, size_name: str) -> tuple[int, int]:
    rank, size = _number(found, rank_name), _number(found, size_name)
    if rank >= size:
        raise ArgumentValueError(f"{rank_name}={rank}: expected less than {size_name}={size}")
    return rank, size


def _pmi_job(found: _Variables) -> JobEnvironment:
    rank, size = _rank_and_size(found, PMI_RANK, PMI_SIZE)
    return JobEnvironment("pmi", rank, size, _number(found, LOCAL_SIZE, 0), _number(found, PMI_FD))


def _torch_job(found: _Variables) -> JobEnvironment | None:
    rank, size = _rank_and_size(found, "RANK", "WORLD_SIZE")
    return (
        JobEnvironment("torch", rank, size, _number(found, "LOCAL_WORLD_SIZE", 1))
        if size > 1
        else None
    )


def _plain_job(found: _Variables) -> JobEnvironment | None:
    if _number(found, "AIOMPI_SIZE", 0) == 1 and _number(found, "AIOMPI_RANK", 0) == 0:
        return None
    if missing := [name for name in PLAIN if name not in found]:
        raise ArgumentValueError(
            f"{' and '.join(missing)} must be set too: without a launcher, a rank needs all of "
            + ", ".join(PLAIN)
        )
    return JobEnvironment("plain", *_rank_and_size(found, "AIOMPI_RANK", "AIOMPI_SIZE"))


def _check_single_task(found: _Variables) -> None:
    """Raise if a batch system has started several tasks, which would each run as rank 0."""
    signs = [
        (name, remedy)
        for name, (least, remedy) in TASK_COUNTS.items()
        if found.get(name, "").isdecimal() and int(found[name]) >= least
    ]
    if "PMI_PORT" in found:
        signs.append(("PMI_PORT", "run mpiexec without -pmi-port"))
    for name, remedy in signs:
        if PMI_FD in found:
            remedy = _KEEP_PMI_FD
        elif name == PMI_SIZE and "PALS_APID" in found:
            remedy = _PALS
        raise MPIError(
            f"{name}={found[name]} shows that this process is one of several, but its launcher "
            f"offers no way to meet the others: {remedy}. To run it as a job of its own, set "
            "AIOMPI_SIZE=1"
        )


def _is_socket(fd: int) -> bool:
    try:
        return stat.S_ISSOCK(os.fstat(fd).st_mode)
    except OSError:
        return False
