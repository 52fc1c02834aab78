"""The example that loses a worker."""

from ..test_examples import EXAMPLES, altered, launch


def test_it_is_right_without_the_worker_that_died():
    job = launch(EXAMPLES / "task_farm.py", 4, "--on-failure", "continue")
    assert job.returncode == 0, job.stderr
    assert "rank 2 died" in job.stdout
    assert "3 of 4 ranks survived" in job.stdout
    assert "matches the known count" in job.stdout


def test_it_fails_if_the_dead_workers_task_is_forgotten(tmp_path):
    script = altered("task_farm.py", tmp_path, {"todo.append(start)": "pass"})
    job = launch(script, 3, "--on-failure", "continue")
    assert job.returncode != 0
    assert "WRONG" in job.stderr
