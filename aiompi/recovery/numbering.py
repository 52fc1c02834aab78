"""The numbers of one context's agreements, and how the ranks retire the counters of old tags.

`aiompi.collectives.tags` does this for other calls, but gives up if rank 0 dies at a bad moment.
Agreements must outlast that, so here the ranks decide by an `AgreementRound` of their own. A rank
with many counters asks for one in a vote, and all begin it when they get that verdict.

Its verdict names the tags that have a round running on some rank. All ranks have made the same
number of calls with any other tag, since a round ends only after all have begun it. Those counters
are dropped. A tag's numbers start from the epoch of its first use, so no key is used twice.
"""

from collections.abc import Callable, Iterable

RETIRE_AFTER = 1024
CALLS_AN_EPOCH = 1 << 36
"""More than any one tag will see."""
OWN_TAG = "retire"
"""A user's tags are written as by `ascii`, so none is this."""


class Numbering:
    """While ``held`` is not None, the ranks are deciding, and new calls wait there for a number."""

    def __init__(self) -> None:
        self.following: dict[str, int] = {}
        """For each tag, the number of its next call."""
        self.refusals = 0
        """How many calls were refused for their tags."""
        self.epoch = self.agreed_epoch = 0
        self.limit = RETIRE_AFTER
        self.held: list[Callable[[], None]] | None = None

    def take(self, tag: str) -> int:
        """The number of a new call."""
        number = self.following.get(tag, self.epoch * CALLS_AN_EPOCH)
        self.following[tag] = number + 1
        return number

    def wanted_epoch(self) -> int:
        """For a vote: the next epoch, if this rank has many counters."""
        return self.epoch + (len(self.following) >= self.limit)

    def retire_all_but(self, tags: Iterable[str]) -> None:
        """Begin the next epoch."""
        first = self.epoch * CALLS_AN_EPOCH
        self.following = {tag: self.following.get(tag, first) for tag in tags}
        self.epoch += 1
        self.limit = 2 * len(self.following) + RETIRE_AFTER
