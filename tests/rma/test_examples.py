"""The one-sided examples give the serial answer, and notice a wrong one."""

import pytest

from ..test_examples import EXAMPLES, altered, launch


@pytest.mark.parametrize(("ranks", "transport"), [(1, "shm"), (3, "shm"), (3, "tcp")])
@pytest.mark.parametrize("name", ["work_counter.py", "hash_table.py"])
@pytest.mark.slow
def test_the_answer_is_right(name, ranks, transport):
    job = launch(EXAMPLES / name, ranks, "--transport", transport)
    assert (job.returncode, job.stderr) == (0, "")
    assert f"Ranks: {ranks}." in job.stdout
    assert "matches serial numpy" in job.stdout


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("work_counter.py", {"np.ones(1, np.int64)": "np.full(1, 2)"}),
        ("hash_table.py", {"at + 1, MPI.SUM": "at + 1, MPI.REPLACE"}),
    ],
)
def test_a_wrong_update_is_noticed(tmp_path, name, changes):
    job = launch(altered(name, tmp_path, changes), 2)
    assert job.returncode != 0
    assert "WRONG" in job.stderr
