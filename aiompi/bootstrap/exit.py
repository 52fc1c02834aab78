"""How a rank ends: its exit status, its last output, and a report of its exception."""

import contextlib
import sys
import time
import traceback
from types import TracebackType
from typing import NamedTuple

from aiompi.errors import PeerLeftError, ProcFailedError

OUTPUT_TIME = 0.25
"""An abort makes Slurm drop the output that is still on its way, and nothing says when none is."""


class ExceptionReport(NamedTuple):
    """An exception, as the launcher needs to know it."""

    summary: str = ""
    text: str = ""
    secondary: bool = False
    """Whether it stems from another rank's end, which is then the real cause."""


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
    """Give a launcher that is not ours the time to pass on a rank's last output."""
    flush_output()
    time.sleep(OUTPUT_TIME)


def describe_exception(error: BaseException | None) -> ExceptionReport:
    """Describe ``error``, leaving out the frames that led to the program's first line."""
    if error is None:
        return ExceptionReport()
    # A syntax error starts with its indented source line, and notes may follow any error.
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    summary = next(line for line in lines if not line.startswith(" "))
    if isinstance(error, SystemExit):
        text = "" if isinstance(error.code, int | None) else f"{error.code}\n"
    else:
        frames = _from_main(error.__traceback__) or error.__traceback__
        text = "".join(traceback.format_exception(type(error), error, frames))
    return ExceptionReport(summary, text, _is_secondary(error))


def _from_main(frames: TracebackType | None) -> TracebackType | None:
    main = vars(sys.modules["__main__"])
    while frames is not None and frames.tb_frame.f_globals is not main:
        frames = frames.tb_next
    return frames


def _is_secondary(error: BaseException) -> bool:
    pending, seen = [error], set()
    while pending:
        link = pending.pop()
        if isinstance(link, ProcFailedError | PeerLeftError):
            return True
        if id(link) not in seen:
            seen.add(id(link))
            pending += [cause for cause in (link.__cause__, link.__context__) if cause is not None]
            if isinstance(link, BaseExceptionGroup):
                pending += link.exceptions
    return False
