"""The method: runners take short turns, and only the times of neighbouring turns are divided.

A shared machine's speed can drift severalfold within seconds. Two turns a few tens of
milliseconds apart see nearly the same machine, and the median of their ratios ignores the pairs
that did not. Nothing here does I/O: a turn is any function that returns a time.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, quantiles

Turn = Callable[[], float]

MOST_GROWTH = 10
"""How much longer than the last a turn may be while its length is being found."""


@dataclass(frozen=True)
class Ratio:
    """aiompi's time as a share of one peer's: the median over the turns, and the quartiles."""

    peer: str
    median: float
    low: float
    high: float


class PacedTurn:
    """A turn that keeps its number of rounds at what lasts about `duration` seconds.

    `play` runs a number of rounds and returns the seconds for one operation.
    """

    def __init__(
        self, play: Callable[[int], float], operations_per_round: int, duration: float
    ) -> None:
        self.play = play
        self.operations_per_round = operations_per_round
        self.duration = duration
        self.rounds = 1
        self.best = math.inf

    def __call__(self) -> float:
        seconds = self.play(self.rounds)
        # Pacing by the best turn keeps one stall from shrinking the next to a few cold rounds.
        self.best = min(self.best, seconds)
        fitting = round(self.duration / (self.best * self.operations_per_round))
        self.rounds = max(1, min(fitting, self.rounds * MOST_GROWTH))
        return seconds

    def calibrate(self) -> None:
        """Take turns that don't count, until their length has settled."""
        self()  # The first pays for connections and page faults, and says little about the rest.
        before = 0
        while self.rounds > 2 * before:
            before = self.rounds
            self()


def alternate(own: str, turns: Mapping[str, Turn], count: int) -> dict[str, list[float]]:
    """Give each runner `count` turns, with `own` between the peers; return the times by runner.

    The order is reversed each time round, so that a steady drift favours nobody.
    """
    order = [name for name in turns if name != own]
    order.insert(len(order) // 2, own)
    times: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(count):
        for name in order:
            times[name].append(turns[name]())
        order.reverse()
    return times


def ratio_to_fastest(own: str, times: Mapping[str, Sequence[float]]) -> Ratio | None:
    """The ratio to the peer that `own` compares worst with, or `None` if there is no peer.

    One peer is chosen for the whole row. The faster of each round would be a third, luckier peer.
    """
    ratios = [ratio_to(name, times[own], times[name]) for name in times if name != own]
    return max(ratios, key=lambda ratio: ratio.median, default=None)


def ratio_to(peer: str, ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
    shares = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    low, _, high = quantiles(shares, method="inclusive") if len(shares) > 1 else shares * 3
    return Ratio(peer, median(shares), low, high)
