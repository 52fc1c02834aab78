"""Stall reports, which say what each rank is waiting for, and deadlock detection.

A rank in a session is asked, and answers from its event loop. One that can't answer, because it
blocks its loop or is in no session, is signalled, and its fault handler writes its Python stack
with no help from the interpreter. The job goes on meanwhile.
"""

import re
import time
from collections.abc import Callable
from typing import Any

from aiompi._util.wording import name_ranks
from aiompi.bootstrap.launcher import encode_control
from aiompi.diagnostics.stall_report import Blocked, RankReport, explain, find_deadlock
from aiompi.launch.failures import name_exit
from aiompi.launch.process import STACK_SIGNAL
from aiompi.launch.rank_table import RankState, RankTable
from aiompi.launch.reactor import Reactor

ACK_TIME = 0.5
"""A rank that does not acknowledge ``describe`` in this time is blocking its event loop."""
ANSWER_TIME = 10.0
"""For a rank that has acknowledged. Its answer needs imports, which a file system may delay."""
POLL_INTERVAL = 0.02
# A stack has no end mark, so it is given this long to arrive.
STACK_TIME = 0.3
THREAD_ADDRESS = re.compile(r"(?<=hread) 0x[0-9a-f]+")
"""Removed from stacks, so that ranks at the same line have equal ones."""


def report_stall(reactor: Reactor, ranks: RankTable, on_report: Callable[[str], None]) -> None:
    """Ask the ranks, and call ``on_report`` with the text, mostly within a second."""
    asked = time.monotonic()

    def is_awaited(rank: RankState) -> bool:
        limit = ANSWER_TIME if rank.heard else ACK_TIME
        return rank.inside and rank.waits is None and time.monotonic() < asked + limit

    def await_answers() -> None:
        if any(map(is_awaited, ranks)):
            reactor.call_later(POLL_INTERVAL, await_answers)
            return
        silent = [
            rank
            for rank in ranks
            if rank.running and rank.waits is None and rank.number not in ranks.pmi.waiting
        ]
        for rank in silent:
            rank.process.signal(STACK_SIGNAL)
        reactor.call_later(STACK_TIME if silent else 0, compose)

    def compose() -> None:
        late = name_ranks(rank.number for rank in ranks if rank.number not in ranks.pmi.waiting)
        on_report("\n".join(explain({rank.number: _state(rank, ranks, late) for rank in ranks})))

    for rank in ranks:
        rank.heard, rank.waits = False, None
        if rank.inside:
            rank.control.send(encode_control("describe"))
    reactor.call_later(0, await_answers)


def _state(rank: RankState, ranks: RankTable, late: str) -> RankReport:
    if rank.process.returncode is not None:
        return RankReport(status=name_exit(rank.process.returncode))
    if rank.number in ranks.pmi.waiting:
        return RankReport(status=f"waiting for {late} to join")
    # Read in any case, or a rank that answered late would show this stack the next time.
    stacks = THREAD_ADDRESS.sub("", rank.process.read_stacks())
    stacks = "\n".join(each for each in stacks.split("\n\n") if "progress_thread.py" not in each)
    if rank.waits is not None:
        return RankReport.decode(rank.waits)
    outside = "has left the job" if ranks.session else "has not joined the job"
    status = "blocking its event loop" if rank.inside else outside
    return RankReport(
        status=status, details=[line for line in stacks.splitlines() if _is_informative(line)]
    )


def _is_informative(line: str) -> bool:
    return bool(line) and "<frozen importlib" not in line


COLLECT_TIME = 1.0
"""How long to wait for the reports or the answers of the other ranks."""


class DeadlockFinder:
    """Calls ``on_deadlock`` once for each deadlock, with the ranks that are in it.

    Each rank reports what it has long been blocked in. A rank that goes on does not say so at once,
    and may then compute for hours. So the ranks of a suspected deadlock are asked again, and it
    counts only if all of them answer and are still blocked.
    """

    def __init__(
        self, reactor: Reactor, ranks: RankTable, on_deadlock: Callable[[set[int]], None]
    ) -> None:
        self._reactor = reactor
        self._ranks = ranks
        self._on_deadlock = on_deadlock
        self._blocked: dict[int, Blocked] = {}
        self._answered: set[int] = set()
        self._reported: set[tuple[int, int]] = set()
        """Each rank and key of the waits in the last deadlock."""
        self._due = False

    def take(self, rank: int, message: dict[str, Any]) -> None:
        """Take a rank's ``blocked`` message."""
        self._blocked.pop(rank, None)
        if message["blocked"] is not None:
            self._blocked[rank] = Blocked.decode(message["blocked"])
            if message["asked"]:
                self._answered.add(rank)
            self.check_soon()

    def check_soon(self) -> None:
        """Look for a deadlock soon, since some rank's state has changed."""
        if self._blocked and not self._due:
            self._due = True
            self._reactor.call_later(COLLECT_TIME, self._check)

    def _check(self) -> None:
        self._due = False
        answered, self._answered = self._answered, set()
        stuck = self._stuck_among(set(self._blocked))
        if not self._reported.isdisjoint(self._waits_of(stuck)):
            return
        if self._stuck_among(answered):
            self._reported = self._waits_of(stuck)
            self._on_deadlock(self._stuck_among(answered))
            return
        for rank in self._ranks:
            if rank.number in stuck:
                del self._blocked[rank.number]
                rank.control.send(encode_control("question"))

    def _stuck_among(self, numbers: set[int]) -> set[int]:
        gone = {rank.number for rank in self._ranks if not rank.inside}
        blocked = {
            number: self._blocked[number] for number in numbers & self._blocked.keys() - gone
        }
        return find_deadlock(blocked, gone, len(list(self._ranks)))

    def _waits_of(self, numbers: set[int]) -> set[tuple[int, int]]:
        return {(number, need.key) for number in numbers for need in self._blocked[number].needs}
