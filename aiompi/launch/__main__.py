"""``python -m aiompi.launch``: check the command line and the settings, then run the job."""

# ruff: noqa: E402
import gc

gc.disable()  # imports make no garbage, and looking for some is a tenth of their time

import importlib
import os
import signal
import sys

from aiompi.bootstrap.ending import flush_output
from aiompi.errors import ArgumentValueError
from aiompi.launch import rank
from aiompi.launch.options import HelpWanted, Options, parse, usage
from aiompi.launch.process import Place, fork_ranks

SHARED_IMPORTS = ("asyncio", "hmac", "msgpack", "uvloop")
"""Every rank needs these. Not numpy: a program may set its variables before importing it."""


def main(arguments: list[str]) -> None:
    """Run the job that ``arguments`` describe. This returns only in a rank."""
    try:
        options = parse(arguments, os.environ)
    except HelpWanted:
        print(usage())
        sys.exit(0)
    except ArgumentValueError as error:
        print(f"aiompi: {error}", file=sys.stderr)
        sys.exit(2)
    launch(options)


def launch(options: Options) -> None:
    """Fork the ranks; then be one of them, or their supervisor."""
    for name in SHARED_IMPORTS:
        importlib.import_module(name)
    gc.freeze()  # or each rank's first collection would copy every page that it shares
    gc.enable()
    # Each side unblocks them once it has its handlers.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, exit statuses would be lost
    try:
        started = fork_ranks(options.ranks)
    except OSError as error:
        sys.exit(f"aiompi: {error}")
    if isinstance(started, Place):
        rank.become(started, options, blocked)
        return
    from aiompi.launch.supervisor import Supervisor  # only now, so that no rank holds it

    supervisor = Supervisor(options, started)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signal.valid_signals() - blocked)
    status = supervisor.run()
    flush_output()
    # Nothing is left to clean up, and the user would wait for the interpreter's own teardown.
    os._exit(status)


if __name__ == "__main__":
    main(sys.argv[1:])
