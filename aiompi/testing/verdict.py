"""Make one verdict out of what all ranks said about a test. No I/O.

The verdict is one rank's own reports, so a failure reads as it would in a single process. From
the strongest claim to be shown to the weakest:

1. a crash;
2. a rank's own failure, the earliest;
3. an expected failure;
4. a hang;
5. a skip;
6. a failure that only blames a peer, such as one that skipped;
7. a pass.
"""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiompi.testing.cases import SerializedReport
from aiompi.testing.messages import Failure
from aiompi.testing.outcome import Outcome


@dataclass
class Verdict:
    """Either the reports of ``rank``, by phase, or a ``problem`` that no rank could report."""

    rank: int = 0
    reports: dict[str, SerializedReport] = field(default_factory=dict)
    problem: str | None = None
    other_failures: str = ""


def judge(outcome: Outcome) -> Verdict:
    """The verdict on a test that ended as ``outcome``."""
    if outcome.crash is not None:
        return Verdict(problem=outcome.crash, other_failures=outcome.other_failures(None))
    if own := [failure for failure in outcome.failures if not failure.secondary]:
        return _from_failure(outcome, min(own, key=lambda f: (_was_expected(f), f.when)))
    if outcome.stall is not None:
        return Verdict(problem=outcome.stall, other_failures=outcome.other_failures(None))
    blamers = {failure.rank for failure in outcome.failures}
    finished = [
        _from_reports(rank, record.reports)
        for rank, record in sorted(outcome.results.items())
        if rank not in blamers
    ]
    if skipped := next((verdict for verdict in finished if _has(verdict, "skipped")), None):
        return skipped
    if cause := outcome.cause:
        return _from_failure(outcome, cause)
    # A report can fail without an exception, as a strict xfail that passes does.
    return next((verdict for verdict in finished if _has(verdict, "failed")), finished[0])


def _from_failure(outcome: Outcome, failure: Failure) -> Verdict:
    if failure.detail is None:
        verdict = Verdict(problem=f"rank {failure.rank}:\n{textwrap.indent(failure.summary, '  ')}")
    else:
        verdict = _from_reports(failure.rank, failure.detail)
    verdict.other_failures = outcome.other_failures(failure)
    return verdict


def _from_reports(rank: int, reports: Sequence[SerializedReport]) -> Verdict:
    return Verdict(rank, {report["when"]: report for report in reports})


def _was_expected(failure: Failure) -> bool:
    return failure.detail is not None and failure.detail[-1]["outcome"] != "failed"


def _has(verdict: Verdict, outcome: str) -> bool:
    return any(report["outcome"] == outcome for report in verdict.reports.values())
