"""The cache of PMI keys asks for each key once."""

from aiompi.launch.key_store import KeyCache


def test_misses_share_requests_and_a_missing_key_is_answered():
    requests, answers = [], []
    cache = KeyCache(requests.append)
    for key in ("a", "a", "b", "absent", "b"):
        cache.look_up([key], answers.append)
    cache.on_fetched({"a": "A"})
    cache.on_fetched({"b": "B"})
    cache.look_up(["a", "b"], answers.append)
    assert requests == [["a"], ["b", "absent"]]
    assert answers == [{"a": "A"}, {"a": "A"}, {"b": "B"}, {}, {"b": "B"}, {"a": "A", "b": "B"}]


def test_a_barrier_keeps_only_what_this_host_has_just_put():
    requests, answers = [], []
    cache = KeyCache(requests.append)
    cache.look_up(["theirs"], answers.append)
    cache.on_fetched({"theirs": "old"})
    cache.put("ours", "kept")
    cache.on_barrier()
    cache.look_up(["ours", "theirs"], answers.append)
    cache.on_fetched({"theirs": "new"})
    assert requests == [["theirs"]] * 2
    assert answers[-1] == {"ours": "kept", "theirs": "new"}
