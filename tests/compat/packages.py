"""Packages from PyPI that use mpi4py give the same results on ours as on the real one.

The CI stage ``mpi4py`` installs those of packages.txt, and puts them on ``PYTHONPATH``.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from ..differential.harness import ORACLE

HERE = Path(__file__).parent
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


def on_real_mpi4py(launcher, ranks, *arguments):
    """What it prints. It has our environment's numpy and pytest."""
    path = os.pathsep.join([os.environ["PYTHONPATH"], *(p for p in sys.path if "-packages" in p)])
    command = (ORACLE / "bin/mpiexec", "-n", ranks, ORACLE / "bin/python", *arguments)
    job = launcher.start_command(*command, env=ENVIRONMENT | {"PYTHONPATH": path}).finish(limit=90)
    assert job.returncode == 0, job.err
    return job.out


@pytest.mark.parametrize("program", sorted(HERE.glob("users/*.py")), ids=lambda path: path.stem)
def test_a_package_gives_the_same_results(launcher, program):
    ranks = "3" if program.stem in ("dask_cluster", "pool_in_threads", "work_queue") else "2"
    job = launcher.start("--mpi4py", "-n", ranks, program, env=ENVIRONMENT).finish(limit=90)
    assert job.returncode == 0, job.err
    assert job.out == on_real_mpi4py(launcher, ranks, program) != ""


@pytest.mark.parametrize(
    ("runner", "name"), [("mpi4py", "utilities"), ("mpi4py.futures", "executors")]
)
def test_our_own_checks_pass_on_the_real_one(launcher, runner, name):
    assert on_real_mpi4py(launcher, 3, "-m", runner, HERE / f"programs/{name}.py") == "passed\n"


EXTENSIONS = {
    "by_cimport.pyx": """
cimport mpi4py.MPI as MPI
def is_comm(MPI.Comm comm): return True
""",
    "by_header.c": """
#include <mpi4py/mpi4py.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "by_header", NULL, -1};
PyMODINIT_FUNC PyInit_by_header(void) {
    return import_mpi4py() < 0 ? NULL : PyModule_Create(&definition);
}
""",
    "by_import.pyx": """
from mpi4py.MPI import Datatype
""",
}


def test_only_an_extension_that_needs_the_c_api_is_refused(launcher):
    (packages,) = ORACLE.glob("lib/*/site-packages")
    headers = [sysconfig.get_path("include"), ORACLE / "include", packages / "mpi4py/include"]
    for name, source in EXTENSIONS.items():
        (path := launcher.directory / name).write_text(source)
        if path.suffix == ".pyx":
            subprocess.run([sys.executable, "-m", "cython", "-3", "-I", packages, path], check=True)
        command = ["gcc", "-shared", "-fPIC", *(f"-I{each}" for each in headers)]
        subprocess.run(
            [*command, path.with_suffix(".c"), "-o", path.with_suffix(".so")], check=True
        )
    (launcher.directory / "load.py").write_text("""
for name in ("by_cimport", "by_header", "by_import"):
    try:
        print(__import__(name).__name__)
    except ImportError as error:
        print("refused" if "needs mpi4py's C API" in str(error) else error)
""")
    assert on_real_mpi4py(launcher, 1, "load.py").split() == [
        "by_cimport",
        "by_header",
        "by_import",
    ]
    assert launcher.run("--mpi4py", "load.py").out.split() == ["refused", "refused", "by_import"]
