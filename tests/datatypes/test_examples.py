"""The examples of derived datatypes give the serial answer, and notice when they don't."""

import pytest

from ..test_examples import EXAMPLES, altered, launch


@pytest.mark.parametrize(("name", "ranks"), [("halo.py", 4), ("transpose.py", 3)])
def test_an_example_matches_serial_numpy(name, ranks):
    job = launch(EXAMPLES / name, ranks)
    assert (job.returncode, job.stderr) == (0, "")
    assert f"Ranks: {ranks}." in job.stdout
    assert "matches serial numpy" in job.stdout


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("halo.py", {"(1, -2, 0)": "(1, -3, 0)"}),
        ("transpose.py", {"[0, part.start]": "[0, 0]"}),
    ],
)
def test_an_example_fails_with_a_wrong_datatype(tmp_path, name, changes):
    job = launch(altered(name, tmp_path, changes), 2)
    assert job.returncode != 0
    assert "WRONG" in job.stderr
    assert "matches" not in job.stdout
