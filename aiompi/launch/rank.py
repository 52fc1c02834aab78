"""The first code of every rank: ``python -m aiompi.launch.rank LIFELINE STACKS PROGRAM...``.

It claims the launcher's descriptors and variables before the program runs, so no child of the
program can inherit them. An uncaught exception goes to the launcher instead of standard error,
since only the launcher can tell which rank's traceback matters.
"""

import faulthandler
import os
import signal
import sys
from types import TracebackType

from aiompi import bootstrap
from aiompi.bootstrap.ending import exit_status, flush_output
from aiompi.bootstrap.supervised import Supervised
from aiompi.launch import linux, program


def main() -> None:
    """Become a rank, and run the program."""
    lifeline, stacks, kind, name, *arguments = sys.argv[1:]
    _attach(int(lifeline), int(stacks))
    link, pid, usual_hook = bootstrap.current(), os.getpid(), sys.excepthook
    assert isinstance(link, Supervised)
    try:
        program.execute(*program.load(kind, name, arguments))
    except program.ProgramNotFound as error:
        link.report_no_program(str(error))
        sys.exit(2)
    except BaseException as error:
        status = _status_of(error)
        if status == 0:
            raise
        error.__traceback__ = _without_launcher(error.__traceback__)
        forked = os.getpid() != pid
        if not forked:
            flush_output()
            link.report_failure(error, status)
        if isinstance(error, SystemExit):
            if forked:
                raise
        elif forked or sys.excepthook is not usual_hook:
            sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(status)


def _attach(lifeline: int, stacks: int) -> None:
    """Tie this process, and none of its children, to the launcher."""
    linux.die_with_launcher(lifeline)
    linux.leave_terminal()
    held = [lifeline, stacks]
    for fd in held:
        os.set_inheritable(fd, False)
    faulthandler.enable(stacks)
    faulthandler.register(linux.STACK_SIGNAL, stacks)

    def detach() -> None:
        if held:
            faulthandler.disable()
            faulthandler.unregister(linux.STACK_SIGNAL)
        while held:
            os.close(held.pop())

    os.register_at_fork(after_in_child=detach)


def _status_of(error: BaseException) -> int:
    match error:
        case SystemExit(code=None):
            return 0
        case SystemExit(code=int(code)):
            return exit_status(code)
        case KeyboardInterrupt():
            return 128 + signal.SIGINT
        case _:
            return 1


def _without_launcher(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_code.co_filename in (__file__, program.__file__):
        frames = frames.tb_next
    return frames


if __name__ == "__main__":
    main()
