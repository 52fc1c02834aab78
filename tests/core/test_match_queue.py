"""A `MatchQueue` answers as a sorted list that is searched from its start would."""

import itertools
import random
import sys
from bisect import insort
from operator import attrgetter

import pytest

from aiompi.core.constants import ANY_SOURCE, ANY_TAG, MAX_TAG
from aiompi.core.matching import Envelope, MatchQueue

SEEDS = range(40)
LENGTHS = (0, 3, 12, 40, 250)
"""From what a short scan covers, through the indexes, to what needs several sweeps to drain."""

both_kinds = pytest.mark.parametrize("wildcards", [True, False], ids=["posted", "unexpected"])


def fits(pattern, message):
    return pattern[0] in (ANY_SOURCE, message[0]) and pattern[1] in (ANY_TAG, message[1])


def envelope(source, tag, order):
    entry = Envelope(source, tag)
    entry.order = order
    return entry


class Trial:
    """A queue and its model, to which the same things are done."""

    def __init__(self, wildcards, seed):
        self.wildcards = wildcards
        self.random = random.Random(seed)
        self.sources = range(self.random.choice([1, 3, 12]))
        self.tags = [MAX_TAG, *range(self.random.choice([1, 4, 40]))]
        self.wildcard_share = self.random.choice([0, 0.03, 0.4])
        self.orders = itertools.count(self.random.choice([0, 1 << 40]))
        self.queue = MatchQueue(wildcards)
        self.model = []
        self.taken = []

    def draw(self, as_pattern):
        wild = [as_pattern and self.random.random() < self.wildcard_share for _ in range(2)]
        return (
            ANY_SOURCE if wild[0] else self.random.choice(self.sources),
            ANY_TAG if wild[1] else self.random.choice(self.tags),
        )

    def add_entry(self, entry):
        self.queue.add(entry)
        insort(self.model, entry, key=attrgetter("order"))
        assert entry.waiting

    def take(self, entry):
        self.queue.remove(entry)
        self.model.remove(entry)
        self.taken.append(entry)
        assert not entry.waiting

    def add(self):
        self.add_entry(envelope(*self.draw(self.wildcards), next(self.orders)))

    def put_back(self):
        # A recent one still lies dead in the queue; an old one has been swept.
        if among := min(len(self.taken), self.random.choice([3, 1000])):
            self.add_entry(self.taken.pop(-1 - self.random.randrange(among)))

    def withdraw(self):
        if self.model:
            self.take(self.random.choice(self.model))

    def probe(self):
        key = self.draw(not self.wildcards)

        def fitting(entry):
            own = entry.source, entry.tag
            return fits(own, key) if self.wildcards else fits(key, own)

        found = self.queue.find(*key)
        assert found is next(filter(fitting, self.model), None)
        return found

    def match(self):
        if (found := self.probe()) is not None:
            self.take(found)

    def list_all(self):
        assert self.queue.entries() == self.model
        if not self.wildcards:
            tag = self.random.choice(self.tags)
            assert self.queue.with_tag(tag) == [each for each in self.model if each.tag == tag]

    def wander_to(self, length):
        actions = self.add, self.put_back, self.match, self.withdraw, self.probe, self.list_all
        steps = 0
        while steps < 60 or len(self.model) != length:
            weights = (8, 3, 2, 1, 2, 1) if len(self.model) < length else (1, 2, 6, 6, 2, 1)
            self.random.choices(actions, weights)[0]()
            assert self.queue.count == len(self.model)
            steps += 1


@both_kinds
@pytest.mark.parametrize("seed", SEEDS)
def test_a_queue_agrees_with_a_list(wildcards, seed):
    trial = Trial(wildcards, seed)
    for length in [*trial.random.sample(LENGTHS * 2, 2 * len(LENGTHS)), 0]:
        trial.wander_to(length)
        trial.list_all()


@both_kinds
def test_an_entry_that_never_matches_does_not_keep_the_dead_behind_it(wildcards):
    freed = []

    class Watched(Envelope):
        def __del__(self):
            freed.append(None)

    queue = MatchQueue(wildcards)
    for order in range(20):
        queue.add(envelope(0, 0, order))
    for order in range(20, 5020):
        entry = Watched(1, order)
        entry.order = order
        queue.add(entry)
        assert queue.find(1, order) is entry
        queue.remove(entry)
    assert len(freed) > 4800


def test_a_long_queue_that_is_refilled_keeps_few_dead_entries():
    queue, entries = MatchQueue(False), [Envelope(0, 0) for _ in range(40_000)]
    for order, entry in enumerate(entries):
        entry.order = order
        queue.add(entry)
        if order >= 20_000:
            queue.remove(queue.find(0, 0))
    early, kept = sys.getrefcount(entries[0]), sys.getrefcount(entries[-2])
    assert early == kept - 1
    assert queue.entries() == entries[20_000:]
