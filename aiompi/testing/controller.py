"""The parent's side of the pytest plugin: runs a test on the ranks, and reports it to pytest.

A marked test goes through pytest's usual three phases here, so that skip marks, ``-x``, JUnit and
other plugins see nothing unusual. But none of its fixtures or code runs in this process. The ranks
run all of it during the setup phase, and each phase then replays its part of their result.
"""

import builtins
import textwrap
import time
import unittest
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from aiompi.errors import MPIError
from aiompi.testing.cases import SerializedReport
from aiompi.testing.control import RankFailure
from aiompi.testing.job import RoundOutcome
from aiompi.testing.job_pool import JobPool
from aiompi.testing.marker import is_simulated, marker_of, options_of


@dataclass
class CombinedReport:
    """Either the reports of ``rank``, by phase, or a ``problem`` that no rank could report."""

    rank: int = 0
    reports: dict[str, SerializedReport] = field(default_factory=dict)
    problem: str | None = None
    other_failures: str = ""


def combine_reports(outcome: RoundOutcome) -> CombinedReport:
    """Choose what pytest shows for a test. The first of these that applies is used:

    1. a crash;
    2. the earliest failure that a rank caused itself;
    3. an expected failure;
    4. a timeout;
    5. a skip;
    6. a secondary failure, such as one caused by a peer that skipped;
    7. a pass.

    The reports of a single rank are used, so a failure reads as it would in one process.
    """
    if outcome.crash is not None:
        return CombinedReport(problem=outcome.crash, other_failures=outcome.other_failures(None))
    if own := [failure for failure in outcome.failures if not failure.secondary]:
        return _from_failure(outcome, min(own, key=lambda f: (_was_expected(f), f.when)))
    if outcome.stall is not None:
        return CombinedReport(problem=outcome.stall, other_failures=outcome.other_failures(None))
    secondary_ranks = {failure.rank for failure in outcome.failures}
    finished = [
        _from_reports(rank, record.reports)
        for rank, record in sorted(outcome.results.items())
        if rank not in secondary_ranks
    ]
    if skipped := next((combined for combined in finished if _has(combined, "skipped")), None):
        return skipped
    if cause := outcome.cause:
        return _from_failure(outcome, cause)
    # A report can fail without an exception, as a strict xfail that passes does.
    return next((combined for combined in finished if _has(combined, "failed")), finished[0])


def _from_failure(outcome: RoundOutcome, failure: RankFailure) -> CombinedReport:
    if failure.detail is None:
        combined = CombinedReport(
            problem=f"rank {failure.rank}:\n{textwrap.indent(failure.summary, '  ')}"
        )
    else:
        combined = _from_reports(failure.rank, failure.detail)
    combined.other_failures = outcome.other_failures(failure)
    return combined


def _from_reports(rank: int, reports: Sequence[SerializedReport]) -> CombinedReport:
    return CombinedReport(rank, {report["when"]: report for report in reports})


def _was_expected(failure: RankFailure) -> bool:
    return failure.detail is not None and failure.detail[-1]["outcome"] != "failed"


def _has(combined: CombinedReport, outcome: str) -> bool:
    return any(report["outcome"] == outcome for report in combined.reports.values())


@dataclass
class _FinishedTest:
    combined: CombinedReport
    sections: list[tuple[str, str]]
    duration: float


_FINISHED = pytest.StashKey[_FinishedTest]()


class Controller:
    """The pytest hooks that run marked tests on the ranks."""

    def __init__(self, config: pytest.Config, teardown_errors: list[str]) -> None:
        self._pool = JobPool(config, teardown_errors)
        config.add_cleanup(self._pool.close)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Replace the three phases of a marked test."""
        with pytest.MonkeyPatch.context() as patch:
            if (mark := marker_of(item)) and not is_simulated(mark):
                patch.setitem(vars(item), "setup", lambda: self._run_on_ranks(item, mark))
                patch.setitem(vars(item), "runtest", lambda: _replay(item, "call"))
                patch.setitem(vars(item), "teardown", lambda: None)
            try:
                return (yield)
            finally:
                if _FINISHED in item.stash:
                    del item.stash[_FINISHED]

    def _run_on_ranks(self, item: pytest.Item, mark: pytest.Mark) -> None:
        __tracebackhide__ = True
        try:
            options = options_of(mark)
        except MPIError as error:
            raise pytest.fail.Exception(f"@pytest.mark.ranks: {error}", pytrace=False) from None
        if isinstance(getattr(item, "instance", None), unittest.IsolatedAsyncioTestCase):
            pytest.fail(
                "@pytest.mark.ranks: an IsolatedAsyncioTestCase runs on a loop of its own, which "
                "is not the rank's; use a plain class with async methods",
                pytrace=False,
            )
        if item.config.getoption("setuponly", False):
            return
        started = time.perf_counter()
        try:
            outcome, output = self._pool.run(item, options)
        except MPIError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        combined = combine_reports(outcome)
        others = [("Failures on other ranks", combined.other_failures)]
        sections = [*(others if combined.other_failures else ()), *output, *_logs(outcome)]
        item.stash[_FINISHED] = _FinishedTest(combined, sections, time.perf_counter() - started)
        for data in list(combined.reports.values())[-1:]:
            item.user_properties += data["user_properties"]
        _pass_on_warnings(item, outcome)
        _replay(item, "setup")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Give a phase the outcome that it had on the ranks."""
        report = yield
        if (run := item.stash.get(_FINISHED, None)) is None:
            return report
        report.sections += run.sections
        if call.when == "call":
            report.duration = run.duration
        elif call.when == "setup" and report.passed:
            report.duration = max(report.duration - run.duration, 0.0)
        data = run.combined.reports.get(call.when)
        # A teardown here may end wider fixtures of this process, whose errors must be kept.
        if data is not None and not (call.when == "teardown" and report.failed):
            config = item.config
            remote = config.hook.pytest_report_from_serializable(config=config, data=data)
            _adopt(report, remote, run.combined.rank)
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """End the ranks after the last test, before pytest-cov gathers what they measured."""
        try:
            return (yield)
        finally:
            self._pool.close()


def _replay(item: pytest.Item, phase: str) -> None:
    """Raise if ``phase`` failed, for the hooks that look at the call and not at the report."""
    __tracebackhide__ = True
    combined = item.stash[_FINISHED].combined
    if phase == "call" and combined.problem is not None:
        pytest.fail(combined.problem, pytrace=False)
    if combined.reports.get(phase, {}).get("outcome") == "failed":
        pytest.fail(f"failed on rank {combined.rank}", pytrace=False)


def _adopt(report: pytest.TestReport, remote: Any, rank: int) -> None:
    report.outcome, report.longrepr = remote.outcome, remote.longrepr
    vars(report).pop("wasxfail", None)
    if hasattr(remote, "wasxfail"):
        report.wasxfail = remote.wasxfail
    if remote.failed and hasattr(remote.longrepr, "addsection"):
        remote.longrepr.addsection(f"failed on rank {rank}", "")
        if crash := remote.longrepr.reprcrash:
            crash.message = f"rank {rank}: {crash.message}"
    elif remote.failed:
        report.longrepr = f"rank {rank}: {remote.longrepr}"


def _logs(outcome: RoundOutcome) -> list[tuple[str, str]]:
    """The logs that pytest captured on each rank. A test's last report covers all its phases."""
    reports = {rank: record.reports for rank, record in outcome.results.items()}
    reports |= {failure.rank: failure.detail for failure in outcome.failures}
    return [
        (f"{title} on rank {rank}", text)
        for rank in sorted(reports)
        if reports[rank]
        for title, text in reports[rank][-1]["sections"]
    ]


def _pass_on_warnings(item: pytest.Item, outcome: RoundOutcome) -> None:
    distinct = dict.fromkeys(w for record in outcome.results.values() for w in record.warnings)
    for name, text, filename, lineno in distinct:
        # xdist must be able to import the class.
        category = getattr(builtins, name, None) or getattr(pytest, name, None)
        if category is None:
            category, text = Warning, f"{name}: {text}"
        message = warnings.WarningMessage(text, category, filename, lineno)
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "nodeid": item.nodeid,
                "when": "runtest",
                "location": None,
            }
        )
