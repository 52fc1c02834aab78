"""The parent's side of the pytest plugin: have the ranks run a test, and report it as our own.

A marked test goes through pytest's usual three phases here, so that skip marks, ``-x``, JUnit and
other plugins see nothing unusual. But none of its fixtures or code runs in this process: the ranks
do all of it during the setup phase, and each phase then replays its part of the verdict.
"""

import builtins
import time
import unittest
import warnings
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import pytest

from aiompi.errors import MPIError
from aiompi.testing.marker import is_simulated, marker_of, options_of
from aiompi.testing.outcome import Outcome
from aiompi.testing.roster import Roster
from aiompi.testing.verdict import Verdict, judge


@dataclass
class _Run:
    verdict: Verdict
    sections: list[tuple[str, str]]
    duration: float


_RUN = pytest.StashKey[_Run]()


class Controller:
    """The hooks that hand marked tests to ranks."""

    def __init__(self, config: pytest.Config) -> None:
        self._roster = Roster(config)
        config.add_cleanup(self._roster.close)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Take the place of a marked test's own three phases."""
        with pytest.MonkeyPatch.context() as patch:
            if (mark := marker_of(item)) and not is_simulated(mark):
                patch.setitem(vars(item), "setup", lambda: self._run_on_ranks(item, mark))
                patch.setitem(vars(item), "runtest", lambda: _replay(item, "call"))
                patch.setitem(vars(item), "teardown", lambda: None)
            try:
                return (yield)
            finally:
                if _RUN in item.stash:
                    del item.stash[_RUN]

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
            outcome, output = self._roster.run(item, options)
        except MPIError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        verdict = judge(outcome)
        others = [("Failures on other ranks", verdict.other_failures)]
        sections = [*(others if verdict.other_failures else ()), *output, *_logs(outcome)]
        item.stash[_RUN] = _Run(verdict, sections, time.perf_counter() - started)
        for data in list(verdict.reports.values())[-1:]:
            item.user_properties += data["user_properties"]
        _pass_on_warnings(item, outcome)
        _replay(item, "setup")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Give a phase the outcome that it had on the ranks."""
        report = yield
        if (run := item.stash.get(_RUN, None)) is None:
            return report
        report.sections += run.sections
        if call.when == "call":
            report.duration = run.duration
        elif call.when == "setup" and report.passed:
            report.duration = max(report.duration - run.duration, 0.0)
        data = run.verdict.reports.get(call.when)
        # A teardown here may end wider fixtures of this process, whose errors must stand.
        if data is not None and not (call.when == "teardown" and report.failed):
            config = item.config
            remote = config.hook.pytest_report_from_serializable(config=config, data=data)
            _adopt(report, remote, run.verdict.rank)
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """End the ranks after the last test, before pytest-cov gathers what they measured."""
        try:
            return (yield)
        finally:
            self._roster.close()


def _replay(item: pytest.Item, phase: str) -> None:
    """Raise if ``phase`` failed, for the hooks that look at the call and not at the report."""
    __tracebackhide__ = True
    verdict = item.stash[_RUN].verdict
    if phase == "call" and verdict.problem is not None:
        pytest.fail(verdict.problem, pytrace=False)
    if verdict.reports.get(phase, {}).get("outcome") == "failed":
        pytest.fail(f"failed on rank {verdict.rank}", pytrace=False)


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


def _logs(outcome: Outcome) -> list[tuple[str, str]]:
    """What each rank's logging plugin captured. A test's last report has all its phases'."""
    reports = {rank: record.reports for rank, record in outcome.results.items()}
    reports |= {failure.rank: failure.detail for failure in outcome.failures}
    return [
        (f"{title} on rank {rank}", text)
        for rank in sorted(reports)
        if reports[rank]
        for title, text in reports[rank][-1]["sections"]
    ]


def _pass_on_warnings(item: pytest.Item, outcome: Outcome) -> None:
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
