"""Accounts of exceptions."""

from aiompi.bootstrap.exit import describe_exception, exit_status
from aiompi.errors import PeerLeftError, ProcFailedError


def test_an_error_that_stems_from_a_peer_is_secondary_however_it_is_wrapped():
    wrapped, exiting = RuntimeError("step 3"), SystemExit(1)
    wrapped.__cause__ = ExceptionGroup("tasks", [KeyError(), ProcFailedError("died", [1])])
    exiting.__context__ = PeerLeftError("left")
    assert describe_exception(wrapped).secondary
    assert describe_exception(exiting).secondary


def test_an_error_of_the_ranks_own_is_not_even_if_its_chain_is_a_cycle():
    first, second = KeyError(), ValueError()
    first.__cause__, second.__cause__ = second, first
    assert not describe_exception(first).secondary


def test_the_summary_is_the_first_line_of_the_message():
    error = ValueError("first\nsecond")
    error.add_note("a note")
    assert describe_exception(error).summary == "ValueError: first"


def test_no_failure_becomes_status_0():
    assert [exit_status(code) for code in (0, 3, 256, 259, -1)] == [0, 3, 1, 3, 255]
