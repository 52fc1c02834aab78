"""How one round of a job ended, and the words for it. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from aiompi.diagnostics.stall_report import RankReport, explain
from aiompi.testing.messages import Failure


@dataclass
class Outcome:
    """What the ranks said, up to the moment the job interrupted them."""

    size: int
    results: dict[int, Any] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    dead: list[int] = field(default_factory=list)
    """Ranks that ended without finishing, the first to go first."""
    crash: str | None = None
    """Why the deaths fail the round, if they do."""
    stall: str | None = None
    """What each rank waited for, if time ran out."""

    @property
    def clean(self) -> bool:
        """Whether every rank finished and none failed, so that the job can do another round."""
        return len(self.results) == self.size and not self.failures and self.stall is None

    @property
    def unfinished(self) -> list[int]:
        """The ranks that are still at work."""
        over = {*self.results, *self.dead}
        return [rank for rank in range(self.size) if rank not in over]

    @property
    def cause(self) -> Failure | None:
        """The first failure that doesn't just blame a peer; failing that, the first."""
        return min(self.failures, key=lambda f: (f.secondary, f.when), default=None)

    def other_failures(self, shown: Failure | None) -> str:
        """A line for each failure but ``shown``."""
        ranks_by_summary: dict[str, list[int]] = {}
        for failure in self.failures:
            if failure is not shown:
                ranks_by_summary.setdefault(failure.summary, []).append(failure.rank)
        return "\n".join(f"{name_ranks(r)}: {summary}" for summary, r in ranks_by_summary.items())

    def describe_stall(self, headline: str, answers: dict[int, RankReport]) -> str:
        """``headline``, then the stall report."""
        silent = RankReport(status="does not answer; see its stderr for a stack")
        states = dict.fromkeys(range(self.size), silent) | answers
        states |= dict.fromkeys(self.dead, RankReport(status="died"))
        states |= dict.fromkeys(self.results, RankReport(status="finished"))
        return "\n".join([headline, *explain(states)])


def name_ranks(ranks: Iterable[int]) -> str:
    """``rank 1``, or ``rank 1, rank 2``: a search for one rank's name finds it either way."""
    return ", ".join(f"rank {rank}" for rank in sorted(ranks))
