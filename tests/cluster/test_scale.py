"""The counts of ``tests/test_scale.py``, for jobs that are too slow for ``make test``."""

import gc

from ..test_scale import check_simulated_job, check_tree_of_agents


async def test_4096_simulated_ranks_hear_only_of_their_partners(monkeypatch):
    gc.disable()  # collections would take a third of the time
    try:
        await check_simulated_job(4096, 16, monkeypatch)
    finally:
        gc.enable()


def test_64_agents_start_as_a_tree_and_cache_cards(launcher):
    check_tree_of_agents(launcher, 64, 8)
