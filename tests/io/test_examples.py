"""The heat solver stops on four ranks, restarts on three, and gets the serial answer."""

import runpy
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "restart.py"


def test_the_restarted_solver_gets_the_answer_of_an_unbroken_run(tmp_path):
    path = str(tmp_path / "plate.npy")
    for ranks, first, last, grid in ("4", "0", "20", "(2, 2)"), ("3", "20", "50", "(3, 1)"):
        command = [sys.executable, "-m", "aiompi.launch", "-n", ranks, EXAMPLE, path, first, last]
        job = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (job.returncode, job.stderr) == (0, "")
        assert f"grid of {grid} ranks" in job.stdout
    matches = runpy.run_path(str(EXAMPLE))["matches_serial_numpy"]
    assert (matches(path, 50), matches(path, 49)) == (True, False)
