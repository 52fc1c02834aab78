"""Decides what is said about failed ranks, and in which order. No I/O.

The cause comes first. A rank that fails because a peer is gone often gets its report in before
that peer does, so such a knock-on failure is held until a cause has been shown or the supervisor
stops waiting for one. Whatever would bury the cause is cut to a line at the end.
"""

from collections.abc import Callable
from typing import NamedTuple

from aiompi.bootstrap.exit import ExceptionReport, exit_status
from aiompi.launch.wording import name_ranks

MOST_TRACEBACKS = 3
MOST_SUMMARIES = 8


class Failure(NamedTuple):
    """Rank ``rank`` has failed, or is about to."""

    rank: int
    status: int
    what: str
    """What it did, as the end of a sentence: ``exited with status 3``."""
    account: ExceptionReport


class FailureReport:
    """Shows failures through ``say``. With ``in_full``, none is cut to a line for being late."""

    def __init__(self, say: Callable[[str], None], *, in_full: bool) -> None:
        self.first: Failure | None = None
        """The first failure that was shown."""
        self._say = say
        self._in_full = in_full
        self._held: list[Failure] = []
        self._departures: dict[int, ExceptionReport] = {}
        self._shown: list[ExceptionReport] = []
        self._summaries: dict[str, list[int]] = {}

    def begin_session(self) -> None:
        """Forget the last session's exceptions: every rank has survived them."""
        self._departures.clear()

    def note_departure(self, rank: int, account: ExceptionReport) -> None:
        """Note that ``rank`` left uncleanly. That is no failure, but it may explain one."""
        if not account.knock_on:
            self._departures[rank] = account

    def add(self, failure: Failure) -> None:
        """Show ``failure``, or hold it if its cause is still to come."""
        self._departures.pop(failure.rank, None)
        self._held.append(failure)
        if not failure.account.knock_on:
            self._show(self._held.pop())
        if self.first is not None:
            self.release()

    def add_abort(self, rank: int, status: int) -> None:
        """Show a call of ``Abort``, after any exception that led to it."""
        what = f"called Abort({status})"
        self._held.insert(0, Failure(rank, exit_status(status), what, ExceptionReport(what)))
        self.release()

    def release(self) -> None:
        """Stop waiting for a cause, and show the best that is known."""
        if self._held and self.first is None:
            for rank, account in list(self._departures.items())[:MOST_TRACEBACKS]:
                if account.summary:
                    self._say(f"aiompi: rank {rank} left the job with an exception")
                    self._say(account.text or account.summary)
                else:
                    self._say(f"aiompi: rank {rank} ended without leaving the job")
        while self._held:
            self._show(self._held.pop(0))

    def finish(self) -> None:
        """Show what is held, and a line for the failures that were cut short."""
        self.release()
        groups = list(self._summaries.items())
        for summary, ranks in groups[:MOST_SUMMARIES]:
            self._say(f"aiompi: {name_ranks(ranks)} also failed: {summary}")
        if others := [rank for _, ranks in groups[MOST_SUMMARIES:] for rank in ranks]:
            self._say(f"aiompi: {name_ranks(others)} also failed")

    def _show(self, failure: Failure) -> None:
        account = failure.account
        late = account.knock_on or account in self._shown or len(self._shown) >= MOST_TRACEBACKS
        if self.first is not None and late and not self._in_full:
            self._summaries.setdefault(account.summary or failure.what, []).append(failure.rank)
            return
        self.first = self.first or failure
        self._shown.append(account)
        self._say(f"aiompi: rank {failure.rank} {failure.what}\n{account.text}")
