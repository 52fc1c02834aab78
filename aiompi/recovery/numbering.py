"""Numbers the agreements of one context, and retires the counters of tags that are no longer used.

`aiompi.collectives.tags` does this for the other collectives, but gives up if rank 0 dies at the
wrong moment. Agreements must survive that, so here the ranks decide in an `AgreementRound`. A rank
that has many counters asks for that round in a vote, and all begin it when they get the result.

The result of that round names the tags that have a round running on some rank. With any other tag
all ranks have made the same number of calls, since a round ends only after all have begun it. Those
counters are dropped. A tag's numbers start from the epoch of its first use, so no key is used
twice.
"""

from collections.abc import Callable, Iterable

RETIRE_AFTER = 1024
CALLS_PER_EPOCH = 1 << 36
"""More than any one tag will see."""
OWN_TAG = "retire"
"""The tag of the retiring round. A user's tag is quoted by `ascii`, so it can't equal this."""


class Numbering:
    """The call numbers of the agreements in one context."""

    def __init__(self) -> None:
        self.following: dict[str, int] = {}
        """For each tag, the number of its next call."""
        self.refusals = 0
        """How many calls were refused because of an invalid tag."""
        self.epoch = self.agreed_epoch = 0
        self.limit = RETIRE_AFTER
        self.waiting: list[Callable[[], None]] | None = None
        """While the ranks decide which counters to drop: the new calls that wait for a number."""

    def take(self, tag: str) -> int:
        """The number of a new call."""
        number = self.following.get(tag, self.epoch * CALLS_PER_EPOCH)
        self.following[tag] = number + 1
        return number

    def wanted_epoch(self) -> int:
        """For a vote: the next epoch, if this rank has many counters."""
        return self.epoch + (len(self.following) >= self.limit)

    def retire_all_but(self, tags: Iterable[str]) -> None:
        """Begin the next epoch, and keep only the counters of ``tags``."""
        first = self.epoch * CALLS_PER_EPOCH
        self.following = {tag: self.following.get(tag, first) for tag in tags}
        self.epoch += 1
        self.limit = 2 * len(self.following) + RETIRE_AFTER
