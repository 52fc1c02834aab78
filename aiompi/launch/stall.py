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
"""How long to wait for the reports of the other ranks."""
ROUNDS, ROUND_INTERVAL = 4, 0.2
"""A rank reads all that has come before it answers, so each round moves a protocol one step on."""
BYSTANDER_TIME = 2.0
"""How long a round waits for a rank that has reported no long wait. It may be computing."""


class DeadlockFinder:
    """Calls ``on_deadlock`` once for each deadlock, with the ranks that are in it.

    Each rank reports what it has long been blocked in. That only raises a suspicion: a rank that
    goes on does not say so at once, and a slow one may not yet have read its message. So all ranks
    are then asked, in `ROUNDS` rounds. Only a rank that gives the same answer in each can be stuck.
    """

    def __init__(
        self, reactor: Reactor, ranks: RankTable, on_deadlock: Callable[[set[int]], None]
    ) -> None:
        self._reactor = reactor
        self._ranks = ranks
        self._on_deadlock = on_deadlock
        self._blocked: dict[int, Blocked] = {}
        self._reported: set[tuple[int, int]] = set()
        """Each rank and key of the waits in the last deadlock."""
        self._due = self._asking = False
        self._question = 0
        """The number of the latest round. An answer to an earlier one does not count."""
        self._answers: dict[int, Blocked | None] = {}

    def take(self, rank: int, message: dict[str, Any]) -> None:
        """Take a rank's ``blocked`` message."""
        blocked = None if message["blocked"] is None else Blocked.decode(message["blocked"])
        question = message["question"]
        if blocked != self._blocked.get(rank):
            self._blocked.pop(rank, None)
        if blocked is not None and not question:
            self._blocked[rank] = blocked
        if self._asking and question == self._question:
            self._answers[rank] = blocked
        elif rank in self._blocked:
            self.check_soon()

    def check_soon(self) -> None:
        """Look for a deadlock soon, since some rank's state has changed."""
        if self._blocked and not self._due:
            self._due = True
            self._reactor.call_later(COLLECT_TIME, self._check)

    def _check(self) -> None:
        self._due = False
        if self._asking:
            self.check_soon()
        elif self._is_new(self._stuck_among(self._blocked)):
            self._asking = True
            self._ask({rank.number for rank in self._ranks}, [])

    def _ask(self, numbers: set[int], earlier: list[dict[int, Blocked | None]]) -> None:
        self._question += 1
        self._answers, start = {}, time.monotonic()
        asked = [rank for rank in self._ranks if rank.inside and rank.number in numbers]
        for rank in asked:
            rank.control.send(encode_control("question", number=self._question))

        def is_awaited(rank: RankState) -> bool:
            limit = ANSWER_TIME if earlier or rank.number in self._blocked else BYSTANDER_TIME
            silent = rank.inside and rank.number not in self._answers
            return silent and time.monotonic() < start + limit

        def await_answers() -> None:
            if any(map(is_awaited, asked)):
                self._reactor.call_later(ROUND_INTERVAL, await_answers)
            else:
                self._end_round([*earlier, self._answers])

        self._reactor.call_later(ROUND_INTERVAL, await_answers)

    def _end_round(self, rounds: list[dict[int, Blocked | None]]) -> None:
        steady = {
            number: blocked
            for number, blocked in rounds[-1].items()
            if blocked is not None and blocked == rounds[0][number]
        }
        stuck = self._stuck_among(steady)
        long_waits = {number: each for number, each in stuck.items() if number in self._blocked}
        suspected = self._is_new(self._stuck_among(long_waits))
        if suspected and len(rounds) < ROUNDS:
            self._ask(set(stuck), rounds)
            return
        self._asking = False
        if suspected:
            self._reported = _waits_of(stuck)
            self._on_deadlock(set(stuck))

    def _is_new(self, stuck: dict[int, Blocked]) -> bool:
        return bool(stuck) and self._reported.isdisjoint(_waits_of(stuck))

    def _stuck_among(self, waits: dict[int, Blocked]) -> dict[int, Blocked]:
        gone = {rank.number for rank in self._ranks if not rank.inside}
        blocked = {number: each for number, each in waits.items() if number not in gone}
        stuck = find_deadlock(blocked, gone, len(list(self._ranks)))
        return {number: blocked[number] for number in stuck}


def _waits_of(stuck: dict[int, Blocked]) -> set[tuple[int, int]]:
    return {(number, need.key) for number, blocked in stuck.items() for need in blocked.needs}
