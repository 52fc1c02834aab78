"""The statistics, on made-up times."""

from functools import partial
from itertools import count

import pytest

from aiompi.bench.measure import PacedTurn, Ratio, alternate, ratio_to_fastest


def test_our_turn_is_always_between_those_of_two_peers() -> None:
    clock = count()
    turns = dict.fromkeys(["ours", "a", "b"], partial(next, clock))
    assert alternate("ours", turns, 3) == {"a": [0, 5, 6], "ours": [1, 4, 7], "b": [2, 3, 8]}


def test_drift_and_a_stray_turn_leave_the_ratio_alone() -> None:
    slowness = [1.0, 3.0, 2.0, 1.0, 3.0, 2.0, 1.0]
    ours = [0.5 * factor for factor in slowness]
    ours[0] = 0.01
    assert ratio_to_fastest("ours", {"ours": ours, "a": slowness}) == Ratio("a", 0.5, 0.5, 0.5)


def test_one_peer_is_the_faster_for_the_whole_row() -> None:
    times = {"ours": [1.0] * 5, "a": [2.0, 2.0, 2.0, 8.0, 0.5], "b": [0.5, 0.5, 4.0, 4.0, 4.0]}
    ratio = ratio_to_fastest("ours", times)
    assert ratio is not None
    assert (ratio.peer, ratio.median) == ("a", 0.5)


def test_a_single_turn_has_a_ratio() -> None:
    assert ratio_to_fastest("ours", {"ours": [3.0], "a": [2.0]}) == Ratio("a", 1.5, 1.5, 1.5)


def test_there_is_no_ratio_without_a_peer() -> None:
    assert ratio_to_fastest("ours", {"ours": [1.0]}) is None


@pytest.mark.parametrize(("seconds", "rounds"), [(1e-6, 10_000), (1e-3, 10), (1.0, 1)])
def test_a_turn_settles_at_its_duration_despite_a_cold_start(seconds: float, rounds: int) -> None:
    played: list[int] = []

    def run_rounds(rounds: int) -> float:
        played.append(rounds)
        return seconds + (0.05 if len(played) == 1 else 0)

    turn = PacedTurn(run_rounds, operations_per_round=2, duration=0.02)
    turn.calibrate()
    assert turn() == seconds
    assert played[-1] == rounds
