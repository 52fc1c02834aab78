"""Decides what is printed about failed ranks, and in which order. No I/O.

The cause comes first. A rank that fails because a peer is gone often reports before that peer
does. Such a secondary failure is held until a cause has been shown, or the supervisor stops
waiting for one. Failures that would hide the cause are summed up in a line at the end.
"""

import signal
from collections.abc import Callable, Iterable
from typing import NamedTuple

from aiompi.bootstrap.exit import ExceptionReport, exit_status


def list_ranks(ranks: Iterable[int]) -> str:
    """``rank 3``, or ``ranks 0, 2-5``. Unlike `name_ranks`, it leaves no rank out."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(parts)}"


def name_exit(returncode: int) -> str:
    """``exited with status 3``, or ``was killed by SIGSEGV``."""
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-returncode, f'signal {-returncode}')}"


MOST_TRACEBACKS = 3
MOST_SUMMARIES = 8


class FailedRank(NamedTuple):
    """Rank ``rank`` has failed, or is about to."""

    rank: int
    status: int
    what: str
    """What it did, as the end of a sentence: ``exited with status 3``."""
    report: ExceptionReport


class FailureReporter:
    """Shows failures through ``say``. With ``in_full``, each is shown with its traceback."""

    def __init__(self, say: Callable[[str], None], *, in_full: bool) -> None:
        self.first: FailedRank | None = None
        """The first failure that was shown."""
        self._say = say
        self._in_full = in_full
        self._held: list[FailedRank] = []
        self._departures: dict[int, ExceptionReport] = {}
        self._shown: list[ExceptionReport] = []
        self._summaries: dict[str, list[int]] = {}

    def begin_session(self) -> None:
        """Forget the last session's exceptions: every rank has survived them."""
        self._departures.clear()

    def note_departure(self, rank: int, report: ExceptionReport) -> None:
        """Note that ``rank`` left uncleanly. That is no failure, but it may explain one."""
        if not report.secondary:
            self._departures[rank] = report

    def add(self, failure: FailedRank) -> None:
        """Show ``failure``, or hold it if its cause is still to come."""
        self._departures.pop(failure.rank, None)
        self._held.append(failure)
        if not failure.report.secondary:
            self._show(self._held.pop())
        if self.first is not None:
            self.release()

    def add_abort(self, rank: int, status: int) -> None:
        """Show a call of ``Abort``, after any exception that led to it."""
        what = f"called Abort({status})"
        self._held.insert(0, FailedRank(rank, exit_status(status), what, ExceptionReport(what)))
        self.release()

    def release(self) -> None:
        """Stop waiting for a cause, and show the best that is known."""
        if self._held and self.first is None:
            for rank, report in list(self._departures.items())[:MOST_TRACEBACKS]:
                if report.summary:
                    self._say(f"aiompi: rank {rank} left the job with an exception")
                    self._say(report.text or report.summary)
                else:
                    self._say(f"aiompi: rank {rank} ended without leaving the job")
        while self._held:
            self._show(self._held.pop(0))

    def finish(self) -> None:
        """Show what is held, and a line for those that were not shown in full."""
        self.release()
        groups = list(self._summaries.items())
        for summary, ranks in groups[:MOST_SUMMARIES]:
            self._say(f"aiompi: {list_ranks(ranks)} also failed: {summary}")
        if others := [rank for _, ranks in groups[MOST_SUMMARIES:] for rank in ranks]:
            self._say(f"aiompi: {list_ranks(others)} also failed")

    def _show(self, failure: FailedRank) -> None:
        report = failure.report
        late = report.secondary or report in self._shown or len(self._shown) >= MOST_TRACEBACKS
        if self.first is not None and late and not self._in_full:
            self._summaries.setdefault(report.summary or failure.what, []).append(failure.rank)
            return
        self.first = self.first or failure
        self._shown.append(report)
        self._say(f"aiompi: rank {failure.rank} {failure.what}\n{report.text}")
