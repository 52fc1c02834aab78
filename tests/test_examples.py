"""The examples run as their docstrings say, and their checks of their answers are real."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def launch(script: Path, ranks: int, *options: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "aiompi.launch", "-n", str(ranks), *options, str(script)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def altered(name: str, directory: Path, changes: dict[str, str]) -> Path:
    source = (EXAMPLES / name).read_text()
    for old, new in changes.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    script = directory / name
    script.write_text(source)
    return script


@pytest.mark.parametrize(("ranks", "transport"), [(1, "self"), (3, "tcp")])
def test_each_rank_of_the_ring_hears_from_its_left(ranks: int, transport: str) -> None:
    job = launch(EXAMPLES / "ring.py", ranks, "--transport", "tcp")
    assert (job.returncode, job.stderr) == (0, "")
    notes = [
        f"rank {rank} of {ranks} got {{'from': {(rank - 1) % ranks}}} over {transport}"
        for rank in range(ranks)
    ]
    assert sorted(job.stdout.splitlines()) == [*notes, f"the ranks add up to {sum(range(ranks))}"]


@pytest.mark.parametrize("ranks", [1, 3])
def test_heat_is_right_alone_and_with_uneven_strips(tmp_path: Path, ranks: int) -> None:
    job = launch(altered("heat.py", tmp_path, {"STEPS = 3000": "STEPS = 100"}), ranks)
    assert job.returncode == 0, job.stderr
    assert f"Ranks: {ranks}. Transport: " in job.stdout
    assert "matches serial numpy" in job.stdout


def test_heat_fails_when_the_halos_are_wrong(tmp_path: Path) -> None:
    changes = {"STEPS = 3000": "STEPS = 100", "isend(strip[edge]": "isend(strip[halo]"}
    job = launch(altered("heat.py", tmp_path, changes), 2)
    assert job.returncode != 0
    assert "WRONG" in job.stderr
    assert "matches" not in job.stdout


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", ["conjugate_gradients.py", "training.py"])
def test_collectives_give_the_serial_answer_alone_and_with_uneven_shares(
    name: str, ranks: int
) -> None:
    job = launch(EXAMPLES / name, ranks)
    assert (job.returncode, job.stderr) == (0, "")
    assert f"Ranks: {ranks}." in job.stdout
    assert "matches serial numpy" in job.stdout


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("conjugate_gradients.py", {"np.concatenate(parts)": "np.concatenate(parts[::-1])"}),
        ("training.py", {"STEPS = 200": "STEPS = 5", "op=MPI.SUM": "op=MPI.MAX"}),
    ],
)
def test_an_example_fails_when_the_ranks_parts_are_combined_wrongly(
    tmp_path: Path, name: str, changes: dict[str, str]
) -> None:
    job = launch(altered(name, tmp_path, changes), 2)
    assert job.returncode != 0
    assert "WRONG" in job.stderr
    assert "matches" not in job.stdout
