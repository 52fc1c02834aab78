"""Finds a deadlock from what each rank says that it has long been blocked in.

A rank that goes on does not say so at once, and may then compute for hours. So the ranks of a
suspected deadlock are asked again, and it counts only if all of them answer, and are still in it.
"""

from collections.abc import Callable
from typing import Any

from aiompi.bootstrap.launcher import encode_control
from aiompi.diagnostics.stall_report import Blocked, find_deadlock
from aiompi.launch.ranks import Ranks
from aiompi.launch.reactor import Reactor

GATHERING_TIME = 1.0
"""For the news or the answers of the other ranks."""


class DeadlockFinder:
    """Calls ``on_deadlock`` once for each deadlock, with the ranks that it holds up."""

    def __init__(
        self, reactor: Reactor, ranks: Ranks, on_deadlock: Callable[[set[int]], None]
    ) -> None:
        self._reactor = reactor
        self._ranks = ranks
        self._on_deadlock = on_deadlock
        self._blocked: dict[int, Blocked] = {}
        self._answered: set[int] = set()
        self._reported: set[tuple[int, int]] = set()
        """Each rank and key of the waits in the last deadlock."""
        self._due = False

    def take(self, rank: int, news: dict[str, Any]) -> None:
        """Take a rank's line."""
        self._blocked.pop(rank, None)
        if news["blocked"] is not None:
            self._blocked[rank] = Blocked.decode(news["blocked"])
            if news["asked"]:
                self._answered.add(rank)
            self.check_soon()

    def check_soon(self) -> None:
        """Something has changed."""
        if self._blocked and not self._due:
            self._due = True
            self._reactor.call_later(GATHERING_TIME, self._check)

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
