"""The examples of distributed arrays give the serial answer, and notice a wrong one."""

import runpy

import pytest

import aiompi as MPI
from aiompi.testing import simulate

from ..test_examples import EXAMPLES, altered, launch

NAMES = ["pagerank.py", "finite_elements.py"]


@pytest.mark.parametrize("name", NAMES)
def test_the_answer_is_right(name):
    job = launch(EXAMPLES / name, 2)
    assert (job.returncode, job.stderr) == (0, "")
    assert "Ranks: 2." in job.stdout
    assert "matches serial numpy" in job.stdout


async def test_assembly_is_right_on_a_grid(capsys):
    await simulate(runpy.run_path(EXAMPLES / "finite_elements.py")["main"], ranks=6)
    output = capsys.readouterr().out
    assert "Grid: (3, 2)." in output
    assert "matches serial numpy" in output


@pytest.mark.parametrize("name", NAMES)
async def test_a_scatter_that_loses_duplicates_is_noticed(tmp_path, name):
    script = altered(name, tmp_path, {"shares, MPI.SUM": "shares, MPI.MAX"})
    with pytest.raises(MPI.MPIError) as caught:
        await simulate(runpy.run_path(script)["main"], ranks=1)
    assert "WRONG" in str(caught.value.__cause__)
