"""``import mpi4py`` gives ours where that is asked for, and the real one is not left alone."""

import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
ROOT = Path(__file__).parents[2]


def test_utilities(launcher):
    job = launcher.run("--mpi4py", "-n", "3", PROGRAMS / "utilities.py")
    assert (job.returncode, job.out, job.err) == (0, "passed\n", "")


def test_executors_that_spawn_without_a_launcher(launcher):
    command = (sys.executable, "-m", "aiompi.blocking", PROGRAMS / "executors.py")
    job = launcher.start_command(*command, env={"MPI4PY_FUTURES_USE_PKL5": "yes"}).finish()
    assert (job.returncode, job.out, job.err) == (0, "passed\n", "")


def test_executors_that_share_the_other_ranks(launcher):
    job = launcher.run("--mpi4py", "-n", "3", "-m", "mpi4py.futures", PROGRAMS / "executors.py")
    assert (job.returncode, job.out, job.err) == (0, "passed\n", "")


def test_a_dead_worker_breaks_the_executor(launcher):
    source = """
        from mpi4py.futures import BrokenExecutor, MPIPoolExecutor
        with MPIPoolExecutor(1, main=False) as executor:
            tasks = [executor.submit(os._exit, 3), executor.submit(abs, 1)]
            print([type(task.exception()) for task in tasks] == [BrokenExecutor] * 2)
    """
    job = launcher.run("--mpi4py", source=source)
    assert (job.returncode, job.out) == (0, "True\n")


def test_the_package_is_found_as_an_installed_one_also_by_children(launcher):
    source = """
        import importlib.metadata, importlib.util, pickle, subprocess
        assert importlib.util.find_spec("mpi4py.MPI")
        import mpi4py.rc
        assert importlib.metadata.version("mpi4py") == mpi4py.__version__
        assert "aiompi.blocking" not in sys.modules and "numpy" not in sys.modules
        child = [sys.executable, "-c", "import mpi4py; print(mpi4py.__file__, end='')"]
        assert subprocess.check_output(child, text=True) == mpi4py.__file__
        mpi4py.rc(initialize=False)
        from mpi4py import MPI, typing
        assert not MPI.Is_initialized()
        MPI.Init()
        assert pickle.loads(b"cmpi4py.MPI\\nSUM\\n.") is MPI.SUM
        print(MPI.get_vendor()[0], MPI.Datatype.__name__)
        try:
            MPI.__pyx_capi__
        except ImportError as error:
            print("C API" in str(error))
        MPI.Finalize()
    """
    job = launcher.run("--mpi4py", "--hosts", "localhost", source=source)
    assert (job.returncode, job.out, job.err) == (0, "aiompi Datatype\nTrue\n", "")


def test_the_runner_aborts_the_job_at_an_exception(launcher):
    code = (
        "import sys, mpi4py; from mpi4py import MPI; assert mpi4py.rc.threads is False; "
        "sys.exit(int(sys.argv[1])) if MPI.COMM_WORLD.rank else __import__('signal').pause()"
    )
    options = ("--mpi4py", "-n", "2", "--on-failure", "continue")
    job = launcher.run(*options, "-m", "mpi4py", "-rc", "threads=False", "-c", code, "5")
    assert job.returncode == 5


@pytest.mark.parametrize(("importers", "world"), [((0, 1), 2), ((1,), 1)])
def test_the_real_one_sees_the_job_if_all_ranks_import_it_or_else_warns(launcher, importers, world):
    python = ROOT / ".venv/peers/mpich/bin/python"
    program = launcher.write(f"""
        if rank in {importers}:
            from mpi4py import MPI
            print(MPI.get_vendor()[0], MPI.COMM_WORLD.allreduce(1))
        import aiompi
        aiompi.run(lambda comm: comm.Barrier())
    """)
    path = ":".join([str(ROOT), *filter(None, sys.path)])
    command = (python, "-m", "aiompi.launch", "-n", "2", program)
    job = launcher.start_command(*command, env={"PYTHONPATH": path}).finish()
    assert (job.returncode, job.lines) == (0, [f"MPICH {world}"] * len(importers))
    assert ("--mpi4py" in job.err) == (world == 1)
