"""`aiompi.blocking` beside the awaited form. Importing it joins a job, so no test here does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import aiompi

from ..differential.harness import ORACLE, assert_same, on_blocking, run_job

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def output_of(python, *arguments):
    return subprocess.run(
        [python, *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=60, check=True
    ).stdout


@pytest.mark.skipif(
    sys.version_info < (3, 12) and hasattr(aiompi.buffer, "__buffer__"),
    reason="without the C leaf, calls give a memoryview in place of a buffer",
)
def test_corners_are_as_in_mpi4py(tmp_path):
    assert_same("corners", 2, 0, tmp_path, ways=[on_blocking])


def test_a_blocking_rank_talks_to_an_awaiting_rank():
    launcher = [sys.executable, "-m", "aiompi.launch", "--timeout", "60", "-n", "2"]
    run_job([*launcher, str(HERE / "mixed.py")], {})


def test_the_programs_code_may_wait_for_another_thread_and_fork():
    launcher = [sys.executable, "-m", "aiompi.launch", "--timeout", "60", "-n", "2"]
    run_job([*launcher, str(HERE / "threads_and_forks.py")], {})


def test_the_names_and_parameters_are_mpi4pys():
    ours = json.loads(output_of(sys.executable, HERE / "surface.py", "aiompi.blocking"))
    theirs = json.loads(output_of(ORACLE / "bin" / "python", HERE / "surface.py", "mpi4py.MPI"))
    added = {name.rpartition(".")[2] for name in ours.keys() - theirs.keys()}
    assert added == {"aio", "wrap", "from_numpy_dtype", "to_numpy_dtype"}
    assert {name: each for name, each in theirs.items() if ours.get(name) != each} == {}


def test_the_stub_is_current():
    stub = (ROOT / "aiompi" / "blocking" / "__init__.pyi").read_text("utf-8")
    wanted = output_of(sys.executable, "-m", "tests.blocking.stub", "--print")
    assert stub == wanted, "run `python -m tests.blocking.stub`"
