"""What ``make soak`` runs does work, and can fail."""

import random
from collections import Counter

import numpy as np
import pytest

from aiompi.testing import simulate

from . import soak


async def one_round(comm):
    tally = Counter()
    await soak.one_round(comm, random.Random(comm.rank), tally, True)
    return tally


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    monkeypatch.setattr(soak, "MESSAGES", 12)


async def test_a_round_cancels_some_of_everything_and_loses_nothing():
    tally = sum(await simulate(one_round, ranks=soak.RANKS, seed=1, latency=1e-4), Counter())
    for kind in ("sends", "receives", "collectives", "locks"):
        assert min(tally[kind], tally[f"cancelled {kind}"]) > 0, tally


async def test_a_round_notices_a_lost_message(monkeypatch):
    async def forgetful(*arguments):
        return (await receive(*arguments))[3:]

    receive = soak.Traffic.receive
    monkeypatch.setattr(soak.Traffic, "receive", forgetful)
    with pytest.raises(ExceptionGroup) as caught:
        await simulate(one_round, ranks=soak.RANKS, seed=1)
    assert caught.group_contains(AssertionError, match="lost from rank")


def test_growth_is_measured_after_the_warm_up():
    samples = np.array([[0 if number < 2 else 50, 10 * number, 7] for number in range(8)])
    assert list(soak.growth(samples).values()) == [(50, 50), (30, 70), (7, 7)]
