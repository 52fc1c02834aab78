"""Jobs under a real torchrun, which ``make test-cluster`` installs beside the peers."""

import sys
from pathlib import Path

import pytest

import aiompi

from ..conftest import PEERS
from ..programs import ENDING, SURVEY

WITH_TORCH = """
    import torch, torch.distributed
    torch.distributed.init_process_group("gloo")
    torch.distributed.all_reduce(count := torch.ones(1))
    assert count.item() == size
    torch.distributed.destroy_process_group()
"""
ONE_NODE = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1"]


@pytest.fixture
def start(launcher, network):
    def start(host, *arguments, **env):
        path = f"{Path(aiompi.__file__).parents[1]}:{PEERS / 'torch'}"
        env |= {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "eth0"}
        return launcher.start_command(*network.on(host), sys.executable, *arguments, env=env)

    return start


def torchrun(*arguments):
    return "-m", "torch.distributed.run", *arguments


@pytest.mark.parametrize("flags", [ONE_NODE, ["--nproc-per-node", 2, "--standalone"]])
def test_a_job_runs_beside_torchs_own_process_group(launcher, start, flags):
    job = start("a", *torchrun(*flags, launcher.write(SURVEY + WITH_TORCH))).finish()
    assert (job.returncode, job.out) == (0, "0 0 self shm\n"), job.err


def test_a_job_runs_on_two_nodes(launcher, start):
    flags = ["--nnodes", 2, "--nproc-per-node", 2, "--master-addr", "a", launcher.write(SURVEY)]
    jobs = [start(host, *torchrun("--node-rank", n, *flags)) for n, host in enumerate("ab")]
    assert [job.finish().returncode for job in jobs] == [0, 0], jobs[0].err + jobs[1].err
    assert jobs[0].out == "0 0 2 2 self shm tcp tcp\n"


def test_torchs_variables_are_enough_without_its_agent(launcher, start):
    program = launcher.write(SURVEY + WITH_TORCH)
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "29500"}
    jobs = [start(host, program, RANK=str(n), **place) for n, host in enumerate("ab")]
    assert [job.finish().returncode for job in jobs] == [0, 0], jobs[0].err + jobs[1].err
    assert jobs[0].out == "0 1 self tcp\n"


def test_restarted_workers_meet_again(launcher, start):
    source = ENDING.replace("rank == 1:", "rank == 1 and not again:").replace(
        "await comm.recv(source=rank)", "await comm.barrier(); rank or print('met', again)"
    )
    source = "\n    again = int(os.environ['TORCHELASTIC_RESTART_COUNT'])" + source
    flags = [*ONE_NODE, "--max-restarts", 1, launcher.write(source), "raise"]
    job = start("a", *torchrun(*flags)).finish(limit=90)  # torch is imported three times in turn
    assert (job.returncode, job.out) == (0, "met 1\n"), job.err


def test_workers_meet_again_though_only_one_agent_counts_the_restart(launcher, start):
    program = launcher.write("""
        import aiompi
        again = os.path.exists("failed")
        async def main(comm):
            counts = await comm.allgather(os.environ["TORCHELASTIC_RESTART_COUNT"])
            again and print(sorted(counts), flush=True)
        aiompi.run(main)
        if not again:
            os.uname().nodename == "a" and forever()
            open("failed", "w").close()
            sys.exit(1)
    """)
    flags = ["--nnodes", 2, "--max-restarts", 1, "--rdzv-backend", "c10d", "--rdzv-endpoint", "a"]
    jobs = [start(host, *torchrun(*flags, "--local-addr", host, program)) for host in "ab"]
    assert [job.finish(limit=120).returncode for job in jobs] == [0, 0], jobs[0].err + jobs[1].err
    assert [job.out for job in jobs] == ["['0', '1']\n"] * 2
