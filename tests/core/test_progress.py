"""A rank stops polling while that keeps losing its core, and not for a short computation."""

from aiompi.core.progress import ProgressEngine
from aiompi.leaf import lock


class Clock:
    """Each reading is ``step`` later than the last, so that is how long a yield takes."""

    def __init__(self, step):
        self.time, self.step = 100.0, step

    def __call__(self):
        self.time += self.step
        return self.time


def keeps_polling(engine, turns):
    with lock.held:
        return all(engine.take_turn() for _ in range(turns))


def test_a_few_long_yields_change_nothing():
    clock = Clock(2e-3)
    engine = ProgressEngine(clock, 1e9, True)
    assert keeps_polling(engine, 2)
    clock.step = 1e-6
    assert keeps_polling(engine, 100)


def test_many_long_yields_make_a_rank_sleep_for_a_while():
    clock = Clock(2e-3)
    engine = ProgressEngine(clock, 1e9, True)
    assert not keeps_polling(engine, 10)
    clock.time, clock.step = clock.time + 0.05, 1e-6
    assert keeps_polling(engine, 100)
