"""How a rank ends: its exit status, its last output, and an account of its exception."""

import contextlib
import sys
from typing import NamedTuple


class Account(NamedTuple):
    """An exception, as the launcher needs to know it."""

    summary: str = ""
    text: str = ""
    knock_on: bool = False
    """Whether it stems from another rank's end, so that the cause is to be found there."""


def exit_status(code: int) -> int:
    """``code`` as a process's exit status, which has eight bits. A failure stays a failure."""
    return code & 0xFF or int(code != 0)


def ends_in_exception() -> bool:
    """At exit: whether an uncaught exception, other than at a prompt, ended the program."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def flush_output() -> None:
    """Write out what the program has printed, whatever it has done to its streams."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
