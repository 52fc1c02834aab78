"""Which failure is shown first, in every order of arrival."""

import itertools

import pytest

from aiompi.bootstrap.exit import ExceptionReport
from aiompi.launch.failures import MOST_TRACEBACKS, FailedRank, FailureReporter, list_ranks

CAUSE = ExceptionReport("KeyError", "cause's traceback")
SECONDARY = ExceptionReport("ProcFailedError", "peer's traceback", secondary=True)


def shown(*failures, departure=None, in_full=False):
    said = []
    report = FailureReporter(said.append, in_full=in_full)
    if departure:
        report.note_departure(*departure)
    for rank, exception in failures:
        report.add(FailedRank(rank, 1, "failed", exception))
    report.finish()
    return "\n".join(said).splitlines()


@pytest.mark.parametrize(
    "order", list(itertools.permutations([(0, SECONDARY), (1, CAUSE), (2, SECONDARY)]))
)
def test_the_cause_comes_first_and_secondary_failures_take_one_line(order):
    assert shown(*order) == [
        "aiompi: rank 1 failed",
        "cause's traceback",
        "aiompi: ranks 0, 2 also failed: ProcFailedError",
    ]


def test_an_exception_that_was_caught_still_explains_a_secondary_failure():
    assert shown((0, SECONDARY), departure=(1, CAUSE)) == [
        "aiompi: rank 1 left the job with an exception",
        "cause's traceback",
        "aiompi: rank 0 failed",
        "peer's traceback",
    ]


def test_an_exception_that_was_caught_is_not_blamed_for_anything_else():
    assert shown((0, ExceptionReport("OSError", "own")), departure=(1, CAUSE))[1:] == ["own"]


def test_the_same_traceback_is_shown_once():
    lines = shown(*((rank, CAUSE) for rank in range(64)))
    assert lines[1:] == ["cause's traceback", "aiompi: ranks 1-63 also failed: KeyError"]


def test_many_different_failures_do_not_bury_the_first():
    lines = shown(*((rank, ExceptionReport(f"Error {rank}", "traceback")) for rank in range(64)))
    assert lines.count("traceback") == MOST_TRACEBACKS
    assert len(lines) < 20


def test_a_job_that_goes_on_shows_each_failure_in_full():
    lines = shown((0, SECONDARY), (1, CAUSE), in_full=True)
    assert lines[1::2] == ["cause's traceback", "peer's traceback"]


def test_runs_of_ranks_are_written_as_ranges():
    assert list_ranks([3]) == "rank 3"
    assert list_ranks([7, 0, 1, 3, 4, 5]) == "ranks 0, 1, 3-5, 7"
