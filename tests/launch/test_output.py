"""Merging output, on a clock that the test sets."""

import random

import pytest

from aiompi.launch.output import HOLD_LIMIT, LINGER, OWNER_TIMEOUT, LineMerger, LineSource


@pytest.fixture
def merger():
    return LineMerger()


def prompt(merger, source):
    merger.feed(source, b"name? ", 0)
    return merger.take(LINGER)


def test_an_unfinished_line_lets_whole_ones_pass(merger):
    slow, quick = LineSource(), LineSource()
    merger.feed(slow, b"one ", 0)
    merger.feed(quick, b"two\n", 0)
    assert merger.take(0) == b"two\n"
    merger.feed(slow, b"line\n", 0)
    assert merger.take(0) == b"one line\n"
    assert merger.next_due() is None


def test_a_prompt_shows_after_a_moment(merger):
    merger.feed(LineSource(), b"name? ", 0)
    assert (merger.take(0), merger.next_due()) == (b"", LINGER)
    assert merger.take(LINGER) == b"name? "


def test_others_wait_for_a_line_that_has_begun_to_show(merger):
    asker, other = LineSource(b"[0] "), LineSource(b"[1] ")
    assert prompt(merger, asker) == b"[0] name? "
    merger.feed(other, b"news\n", 0.1)
    assert merger.take(0.1) == b""
    merger.feed(asker, b"Ada\nhello\n", 0.2)
    assert merger.take(0.2) == b"Ada\n[0] hello\n[1] news\n"


def test_others_do_not_wait_for_ever(merger):
    prompt(merger, LineSource())
    merger.feed(LineSource(), b"news\n", 0.1)
    assert merger.next_due() == LINGER + OWNER_TIMEOUT
    assert merger.take(LINGER + OWNER_TIMEOUT) == b"\nnews\n"


def test_the_launcher_speaks_at_once_but_after_held_lines(merger):
    prompt(merger, LineSource())
    merger.feed(LineSource(), b"last words\n", 0.1)
    assert merger.insert(b"failed\n", 0.1) == b"\nlast words\nfailed\n"


def test_unfinished_last_lines_are_kept_apart(merger):
    for text in (b"a", b"b"):
        source = LineSource()
        merger.feed(source, text, 0)
        source.closed = True
    assert merger.take(0) == b"a\nb"


def test_an_endless_line_is_not_held_in_memory(merger):
    merger.feed(LineSource(), bytes(HOLD_LIMIT), 0)
    assert len(merger.take(0)) == HOLD_LIMIT


@pytest.mark.parametrize("seed", range(20))
def test_lines_stay_whole_and_in_order_however_they_are_cut(merger, seed):
    generator = random.Random(seed)
    lines = {
        LineSource(b"%d:" % n): [b"x" * generator.randrange(9) for _ in range(9)] for n in range(4)
    }
    unsent = {source: b"\n".join(own) + b"\n" for source, own in lines.items()}
    shown, now = b"", 0.0
    while busy := [source for source, text in unsent.items() if text]:
        source, cut = generator.choice(busy), generator.randrange(1, 12)
        merger.feed(source, unsent[source][:cut], now)
        unsent[source] = unsent[source][cut:]
        now += generator.random() * LINGER / 2
        shown += merger.take(now)
    for source, own in lines.items():
        assert [line[2:] for line in shown.splitlines() if line.startswith(source.tag)] == own
