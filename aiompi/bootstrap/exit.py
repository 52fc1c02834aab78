"""How a rank ends: its exit status, its last output, and an account of its exception."""

import contextlib
import sys
import time
from typing import NamedTuple

OUTPUT_TIME = 0.25
"""An abort makes Slurm drop the output that is still on its way, and nothing says when none is."""


class ExceptionReport(NamedTuple):
    """An exception, as the launcher needs to know it."""

    summary: str = ""
    text: str = ""
    knock_on: bool = False
    """Whether it stems from another rank's end, so that the cause is to be found there."""


def exit_status(code: int) -> int:
    """``code`` as a process's exit status, which has eight bits. A failure stays a failure."""
    return code & 0xFF or int(code != 0)


def status_under_way() -> int:
    """The status of the ``sys.exit`` that is unwinding the stack, or 0."""
    error = sys.exception()
    if not isinstance(error, SystemExit) or error.code is None:
        return 0
    return exit_status(error.code) if isinstance(error.code, int) else 1


def ends_in_exception() -> bool:
    """At exit: whether an uncaught exception, other than at a prompt, ended the program."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def flush_output() -> None:
    """Write out what the program has printed, whatever it has done to its streams."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def let_output_arrive() -> None:
    """Give a launcher that is not ours the time to pass on a rank's last words."""
    flush_output()
    time.sleep(OUTPUT_TIME)
