"""How a rank ends: its exit status, its last output, and an account of its exception."""

import contextlib
import sys
import traceback
from types import TracebackType
from typing import NamedTuple

from aiompi.errors import PeerLeftError, ProcFailedError


class Account(NamedTuple):
    """An exception, as the launcher needs to know it."""

    summary: str = ""
    text: str = ""
    knock_on: bool = False
    """Whether it stems from another rank's end, so that the cause is to be found there."""


def account_of(error: BaseException | None) -> Account:
    """Describe ``error``, leaving out the frames that led to the program's first line."""
    if error is None:
        return Account()
    # A syntax error starts with its indented source line, and notes may follow any error.
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    summary = next(line for line in lines if not line.startswith(" "))
    if isinstance(error, SystemExit):
        text = "" if isinstance(error.code, int | None) else f"{error.code}\n"
    else:
        frames = _from_main(error.__traceback__) or error.__traceback__
        text = "".join(traceback.format_exception(type(error), error, frames))
    return Account(summary, text, _is_knock_on(error))


def exit_status(code: int) -> int:
    """``code`` as a process's exit status, which has eight bits. A failure stays a failure."""
    return code & 0xFF or int(code != 0)


def flush_output() -> None:
    """Write out what the program has printed, whatever it has done to its streams."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _from_main(frames: TracebackType | None) -> TracebackType | None:
    main = vars(sys.modules["__main__"])
    while frames is not None and frames.tb_frame.f_globals is not main:
        frames = frames.tb_next
    return frames


def _is_knock_on(error: BaseException) -> bool:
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
