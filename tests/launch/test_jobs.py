"""The launcher together with the library, as users meet them."""

import os
import signal
import textwrap

import pytest


def job_of(body):
    """A program that runs ``body`` as its ``main``."""
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return f"import asyncio\nimport aiompi as MPI\nasync def main(comm):\n{body}\nMPI.run(main)\n"


def test_a_flat_script_runs_in_the_job_and_its_children_neither_join_nor_harm_it(launcher):
    source = """
        import asyncio, multiprocessing, subprocess
        import aiompi as MPI
        class Note: ...
        comm = MPI.COMM_WORLD
        note = await comm.bcast(Note())
        if comm.rank == 1:
            code = "import aiompi; print('subprocess', aiompi.COMM_WORLD.size)"
            subprocess.run([sys.executable, "-c", code], check=True)
        method = ["spawn", "fork"][comm.rank]
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(method, pool.apply(bootstrap.identity))
        loop = type(asyncio.get_running_loop()).__module__
        print(__name__, loop, type(note) is Note, await comm.allreduce(comm.rank))
    """
    job = launcher.run("-n", 2, source=source, python=["-W", "ignore::DeprecationWarning"])
    assert (job.returncode, job.err) == (0, "")
    children = ["fork (0, 1)", "spawn (0, 1)", "subprocess 1"]
    assert job.lines == ["__main__ uvloop True 1"] * 2 + children


def test_a_module_with_top_level_await_fails_with_only_its_own_frames(launcher, tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool" / "words.py").write_text("BOOM = 'boom'")
    (tmp_path / "tool" / "flat.py").write_text(
        "import asyncio\nfrom . import words\nawait asyncio.sleep(0)\nraise KeyError(words.BOOM)"
    )
    job = launcher.run("-m", "tool.flat", python=["-W", "error"])
    assert job.returncode == 1
    assert job.err.endswith("KeyError: 'boom'\n")
    assert job.err.count("  File ") == 1


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_failed_ranks_traceback_comes_first_while_peers_wait_for_it(launcher, transport):
    body = """
        await comm.barrier()
        if comm.rank == 2:
            raise KeyError("boom")
        await comm.recv(source=2)
    """
    job = launcher.run("-n", 3, "--transport", transport, source=job_of(body))
    assert job.returncode == 1
    # A rank that is slow to exit is reported as having left with its exception.
    assert job.err.startswith("aiompi: rank 2 ")
    assert "ProcFailedError" not in job.err.partition("KeyError: 'boom'")[0]


def test_abort_ends_ranks_that_wait_even_under_continue(launcher):
    body = "comm.Abort(9) if comm.rank == 1 else await comm.recv()"
    job = launcher.run("-n", 2, "--on-failure", "continue", source=job_of(body))
    assert (job.returncode, job.err) == (9, "aiompi: rank 1 called Abort(9)\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_finally_blocks_await_and_runs_them_once(launcher, number):
    body = """
        try:
            print("ready")
            await comm.recv()
        finally:
            await comm.barrier()
            print("cleaned", comm.rank)
    """
    job = launcher.start("-n", 2, source=job_of(body))
    job.read_until("ready\n", 2)
    os.killpg(job.pid, number)
    job.finish()
    assert (job.returncode, job.lines, job.err) == (128 + number, ["cleaned 0", "cleaned 1"], "")


def test_the_stall_report_shows_pending_operations_and_a_blocked_loop(launcher):
    body = """
        def crunch():
            print("ready")
            forever()
        asyncio.get_running_loop().call_soon(print, "ready")
        await comm.recv(source=1, tag=77) if comm.rank == 0 else crunch()
    """
    job = launcher.start("-n", 2, "--grace", 0, source=job_of(body))
    job.read_until("ready\n", 2)
    job.send_signal(signal.SIGQUIT)
    job.finish()
    waiting, _, blocked = job.err.partition("rank 1: blocking its event loop\n")
    assert job.returncode == 131
    assert "rank 0:\n  recv(source=1, tag=77)" in waiting
    assert "in crunch" in blocked


def test_under_continue_the_survivors_keep_talking(launcher):
    body = """
        if comm.rank == 1:
            raise KeyError("boom")
        try:
            await comm.recv(source=1)
        except MPI.ProcFailedError as error:
            peer = 2 - comm.rank
            print(error.ranks, await comm.sendrecv(comm.rank, dest=peer, source=peer))
    """
    job = launcher.run("-n", 3, "--on-failure", "continue", source=job_of(body))
    assert (job.returncode, job.lines) == (0, ["[1] 0", "[1] 2"])
    assert job.err.startswith("aiompi: rank 1 failed\n")
