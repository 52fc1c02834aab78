"""Asks the ranks for what ``--stats``, ``--trace`` and ``--stall-after`` need, and collects it."""

import os
import sys
from collections.abc import Callable
from typing import Any

from aiompi.bootstrap.environment import WANTED
from aiompi.diagnostics.trace_event import TraceEvent
from aiompi.launch.failures import Failure
from aiompi.launch.options import Options
from aiompi.launch.reactor import Reactor
from aiompi.launch.timeline import Timeline, complaint
from aiompi.launch.totals import Totals


def ask_for_news(options: Options) -> Options:
    """The options, with the request in the ranks' environment, less a trace that can't be kept."""
    if options.trace is not None:
        try:
            os.close(os.open(options.trace, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
        except OSError as error:
            print(complaint(options.trace, error), file=sys.stderr, flush=True)
            options = options._replace(trace=None)
    kinds = {"counts": options.stats, "span": options.trace, "stalled": options.stall_after}
    wanted = " ".join(kind for kind, option in kinds.items() if option)
    return options._replace(
        environment=options.environment | {WANTED: wanted}, exported=(*options.exported, WANTED)
    )


class News:
    """The job's counters and its trace."""

    def __init__(self, options: Options, reactor: Reactor, say: Callable[[str], None]) -> None:
        self._say = say
        self._totals = Totals(options.ranks) if options.stats else None
        self._timeline = None
        if options.trace is not None:
            self._timeline = Timeline(options.trace, options.hosts, reactor, say)

    def take(self, rank: int, news: dict[str, Any]) -> None:
        """Take a line of the control channel."""
        match news:
            case {"kind": "span", "span": span} if self._timeline is not None:
                self._timeline.add(rank, TraceEvent(*span))
            case {"kind": "clock", "offset": offset} if self._timeline is not None:
                self._timeline.on_join(rank, offset)
            case {"kind": "counts", "counts": counts} if self._totals is not None:
                self._totals.add(rank, counts)

    def on_failure(self, failure: Failure) -> None:
        """Mark the place in the trace."""
        if self._timeline is not None:
            self._timeline.mark(failure.rank, failure.what, failure.account.summary)

    def finish(self) -> None:
        """The last rank has ended."""
        if self._timeline is not None:
            self._timeline.close()
        if self._totals is not None:
            self._say(self._totals.table())
