"""Turns a rank's exception into the `ExceptionReport` that the launcher prints."""

import sys
import traceback
from types import TracebackType

from aiompi.bootstrap.exit import ExceptionReport
from aiompi.errors import PeerLeftError, ProcFailedError


def account_of(error: BaseException | None) -> ExceptionReport:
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
    return ExceptionReport(summary, text, _is_knock_on(error))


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
