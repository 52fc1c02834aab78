"""The examples of distributed arrays give the serial answer, and notice a wrong one."""

import pytest

from ..test_examples import EXAMPLES, altered, launch


@pytest.mark.parametrize(("name", "ranks"), [("pagerank.py", 3), ("finite_elements.py", 4)])
def test_the_answer_is_right(name, ranks):
    job = launch(EXAMPLES / name, ranks)
    assert (job.returncode, job.stderr) == (0, "")
    assert f"Ranks: {ranks}." in job.stdout
    assert "matches serial numpy" in job.stdout


@pytest.mark.parametrize("name", ["pagerank.py", "finite_elements.py"])
def test_a_scatter_that_loses_duplicates_is_noticed(tmp_path, name):
    job = launch(altered(name, tmp_path, {"shares, MPI.SUM": "shares, MPI.MAX"}), 1)
    assert job.returncode != 0
    assert "WRONG" in job.stderr
