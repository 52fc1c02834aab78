"""The C code relies on the GIL. So a free-threaded Python gets it back, or refuses the import."""

import importlib.util
import os
import subprocess
import sys
import sysconfig

import pytest

pytestmark = pytest.mark.skipif(
    not (
        sysconfig.get_config_var("Py_GIL_DISABLED")
        and importlib.util.find_spec("aiompi.leaf.shared")
    ),
    reason="needs the C code on a free-threaded Python",
)


def after_import(*flags):
    code = "import sys; from aiompi import run; print(sys._is_gil_enabled())"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHON_GIL"}
    command = [sys.executable, *flags, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def test_the_import_enables_the_gil():
    assert after_import().stdout == "True\n"


def test_the_import_fails_if_the_gil_is_forbidden():
    job = after_import("-X", "gil=0")
    assert (job.returncode, job.stdout) == (1, "")
    assert "needs the GIL" in job.stderr
