"""The command itself, without peers. No test here asserts a speed."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from aiompi.bench import report
from aiompi.bench.options import parse
from aiompi.bench.probes import Reading
from aiompi.bench.rows import ROWS, ProbeRow, SpeedRow

pytestmark = pytest.mark.slow
BENCH = [sys.executable, "-m", "aiompi.bench", "--timeout", "30"]


def labels(*arguments: str) -> list[str]:
    return [row.label for row in parse(arguments).chosen]


def test_labels_are_distinct_and_all_are_chosen_by_default() -> None:
    assert len(set(labels())) == len(ROWS)


def test_rows_are_chosen_by_text_and_transport() -> None:
    assert labels("-k", "Ping-Pong 8 B") == [
        f"{transport} ping-pong 8 B" for transport in ("shm", "tcp", "ofi")
    ]
    assert labels("-k", "small", "-k", "pong 8", "--transport", "tcp") == [
        "tcp ping-pong 8 B",
        "tcp small dict",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-k", "pigeon"], "no row's label contains 'pigeon'"),
        (["--transport", "pigeon"], "invalid choice: 'pigeon'"),
        (["--turns", "0"], "'0': expected a whole number"),
        (["--turn-ms", "nan"], "'nan': expected a number above 0"),
        (["--plot", "speed.txt"], "ends in .svg or .png"),
        (["--plot", "/nonexistent/speed.svg"], "there is no directory /nonexistent"),
        (["--plot", "speed.svg", "-k", "dict"], "fewer than two of them are chosen"),
        (["--peer", "mpich"], "expected NAME=DIRECTORY"),
        (["--peer", "mpich=/nonexistent"], "/nonexistent has no bin/python"),
    ],
)
def test_a_bad_option_is_named(
    arguments: list[str], message: str, capsys: pytest.CaptureFixture[str]
) -> None:
    with pytest.raises(SystemExit, match="2"):
        parse(arguments)
    assert message in capsys.readouterr().err


def test_a_line_gives_times_ratio_target_and_verdict() -> None:
    (row,) = parse(["-k", "shm ping-pong 1 MiB"]).chosen
    assert isinstance(row, SpeedRow)
    line = report.speed_line(row, ["aiompi", "a", "b"], {"aiompi": [1.8e-3], "b": [2e-3]})
    cells = ["1,800", "-", "2,000", "0.90", "0.90-0.90", "0.80", "MISSED", "b"]
    assert line.removeprefix(row.label).split() == cells


@pytest.mark.parametrize(("text", "verdict"), [("shm CPU", "ok"), ("shm message rate", "MISSED")])
def test_a_limit_may_be_a_ceiling_or_a_floor(text: str, verdict: str) -> None:
    (row,) = parse(["-k", text]).chosen
    assert isinstance(row, ProbeRow)
    assert report.probe_line(row, Reading(0.25)).endswith(verdict)


def test_without_peers_it_prints_our_figures_alone() -> None:
    rows = ["tcp ping-pong 8 B", "tcp burst"]
    command = [*BENCH, "--turns", "2", "--turn-ms", "1", *(f"--rows={row}" for row in rows)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr) == (0, "")
    assert re.match(r"aiompi: aiompi \S+, (compiled|NOT COMPILED), Python 3\.", run.stdout)
    assert "ratio" not in run.stdout
    for row in rows:
        assert re.search(rf"^{row}.*  \d", run.stdout, re.MULTILINE)


def test_a_row_on_the_wrong_transport_fails_and_the_next_still_runs() -> None:
    command = [*BENCH, "--turns", "1", "-k", "shm small dict", "-k", "tcp memory of an idle rank"]
    environment = {**os.environ, "AIOMPI_TRANSPORTS": "tcp"}
    run = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)
    assert run.returncode == 1
    assert re.search(r"shm small dict +FAILED\n(.*\n)*tcp memory of an idle rank.*  \d", run.stdout)
    assert "about shm, but the ranks would use tcp" in run.stderr


def descendants(pid: int) -> list[int]:
    children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return [each for child in children for each in (child, *descendants(child))]


def test_ctrl_c_leaves_no_process_behind() -> None:
    command = [*BENCH, "--turns", "10", "--transport", "tcp", "-k", "8 B", "-k", "small dict"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        assert driver.stdout is not None
        next(line for line in driver.stdout if line.startswith("tcp"))
        processes = descendants(driver.pid)
        driver.send_signal(signal.SIGINT)
        assert driver.wait(timeout=30) == 130
    assert len(processes) >= 3
    assert not [pid for pid in processes if Path(f"/proc/{pid}").exists()]
