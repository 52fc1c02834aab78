"""Jobs under a real Slurm, whose two nodes are network namespaces."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from ..conftest import need
from ..network import LIMIT, Network, run
from ..programs import ENDING, SURVEY

SETTINGS = """\
ClusterName=test
SlurmctldHost=a(10.77.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
TmpFS={folder}/tmp-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName=a NodeAddr=10.77.0.1 CPUs=4
NodeName=b NodeAddr=10.77.0.2 CPUs=4
PartitionName=all Nodes=a,b Default=YES
"""
methods = pytest.mark.parametrize("method", ["pmi2", "pmix"])


def wait_for(condition):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def srun():
    """The words that start ``srun`` on node ``a``."""
    need("ip", "munged", "slurmctld", "slurmd", "srun", root=True)
    # Not pytest's folder, whose name is too long for Slurm's sockets.
    with tempfile.TemporaryDirectory() as name:
        network = Network(Path(name))
        try:
            network.build()
            yield [*start_slurm(network, Path(name)), "srun"]
        finally:
            survivors = network.remove()
    assert not survivors


def start_slurm(network, folder):
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "key").write_bytes(os.urandom(64))
    (folder / "key").chmod(0o600)
    files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "log", "seed")]
    network.start_daemon("a", "munged", "-F", "--force", f"--socket={folder}/munge", *files)
    wait_for((folder / "munge").exists)
    env = ["env", f"SLURM_CONF={folder}/slurm.conf"]
    network.start_daemon("a", *env, "slurmctld", "-D", "-c")
    for host in "ab":
        (folder / f"tmp-{host}").mkdir()
        network.start_daemon(host, *env, "slurmd", "-D", "-N", host)
    words = [*network.on("a"), *env]
    ask = ["sinfo", "--noheader", "--states=idle", "--format=%D"]
    wait_for(lambda: run(*words, *ask, stdout=subprocess.PIPE).stdout.strip() == "2")
    return words


@methods
@pytest.mark.parametrize(
    ("layout", "survey"),
    [
        (["-N1", "-n2"], "0 0 self shm"),
        (["-N2", "--ntasks-per-node=2"], "0 0 2 2 self shm tcp tcp"),
        (["-N2", "-n3", "-mcyclic"], "0 1 0 self tcp shm"),
    ],
)
def test_a_job_runs_on_one_node_and_on_two(launcher, srun, method, layout, survey):
    command = [*srun, f"--mpi={method}", *layout, sys.executable, launcher.write(SURVEY)]
    job = launcher.start_command(*command).finish()
    assert (job.returncode, job.out) == (0, f"{survey}\n"), job.err


@methods
@pytest.mark.parametrize("ending", ["abort", "exit", "raise"])
def test_a_failure_ends_the_step(launcher, srun, method, ending):
    command = [*srun, f"--mpi={method}", "-N2", sys.executable, launcher.write(ENDING), ending]
    job = launcher.start_command(*command).finish()
    assert job.returncode != 0
    assert ("KeyError: 'raise'" in job.err) == (ending == "raise")


def test_without_a_method_no_copy_of_rank_0_runs(launcher, srun):
    command = [*srun, "--mpi=none", "-n2", sys.executable, launcher.write("print(rank)")]
    job = launcher.start_command(*command).finish()
    assert (job.returncode, job.out, job.err.count("use srun --mpi=pmi2")) == (1, "", 2)
