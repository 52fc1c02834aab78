"""The cache of PMI keys asks for each host's keys once."""

from aiompi.launch.key_store import KeyCache, KeyStore


class Cached:
    """A cache whose requests wait until `answer`."""

    def __init__(self):
        self.store, self.requests, self.found = KeyStore(), [], {}
        self.cache = KeyCache(self.requests.append)

    def get(self, key):
        self.cache.look_up([key], lambda _: self.found.update({key: self.cache.get(key)}))

    def answer(self):
        self.store.look_up(self.requests[-1], lambda groups: [self.add(each) for each in groups])
        self.cache.on_fetched()

    def add(self, group):
        self.cache.add(dict(group))


def test_misses_share_requests_and_a_missing_key_is_answered():
    cached = Cached()
    for key in ("a1", "a2", "b1", "b2", "c1"):
        cached.store.put(key, key.upper(), host=key[0])
    for key in ("a1", "a2", "b1", "absent", "b1"):
        cached.get(key)
    cached.answer()
    cached.answer()
    cached.get("b2")
    assert cached.requests == [["a1"], ["b1", "absent"]]
    assert cached.found == {"a1": "A1", "a2": "A2", "b1": "B1", "b2": "B2", "absent": None}


def test_a_key_that_another_host_puts_again_has_its_new_value_after_the_barrier():
    cached = Cached()
    cached.store.put("key", "old", host="a")
    cached.store.put("other", "", host="a")
    cached.get("key")
    cached.answer()
    cached.store.put("key", "new", host="b")
    cached.store.on_barrier()
    cached.cache.on_barrier()
    for key in ("other", "key"):
        cached.get(key)
        cached.answer()
    assert cached.found["key"] == "new"
