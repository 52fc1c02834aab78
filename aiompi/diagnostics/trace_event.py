"""`TraceEvent`: what a rank tells its launcher of one operation, for the trace."""

import time
from typing import NamedTuple


class TraceEvent(NamedTuple):
    """A finished operation. Times are nanoseconds on its host's monotonic clock."""

    name: str
    step: bool
    """Whether it is a part of a larger operation, and no call of the program's."""
    start: int
    end: int
    facts: dict[str, int | str]
    sent: int | None = None
    """The id of the message that it sent. The event that received it has that in ``received``."""
    received: int | None = None


def wall_offset() -> int:
    """What turns this host's monotonic time into the time of day, which hosts share."""
    # Being descheduled between the two readings only makes the difference smaller.
    return max(time.time_ns() - time.monotonic_ns() for _ in range(5))
