"""The launcher of a job that ``Spawn`` starts. Its ranks may run different commands.

Its one argument is the descriptor of a pipe that only the parent holds open. The request comes in
the environment, since it has a secret: the name of the parent's port.
"""

import json
import os
import signal
import sys
from functools import partial
from typing import Any

from aiompi.errors import ArgumentValueError
from aiompi.launch import process, rank_main
from aiompi.launch.__main__ import launch
from aiompi.launch.options import parse
from aiompi.launch.process import ForkedRank

PARENT_VARIABLE = "_AIOMPI_PARENT"
GRACE = 1.0
"""A parent stops its job only when it has no more use for it, and waits for that."""


def take_command(request: dict[str, Any], forked: ForkedRank) -> list[str]:
    """In a rank: become its command, or return the Python program that it is to run."""
    numbers = [number for number, app in enumerate(request["apps"]) for _ in range(app["ranks"])]
    app = request["apps"][numbers[forked.rank]]
    os.environ.update(app["variables"], PWD=app["directory"])
    os.environ[PARENT_VARIABLE] = f"{os.getpgrp()} {numbers[forked.rank]} {request['port']}"
    os.chdir(app["directory"])
    rank_main.provide_mpi4py()  # again, as the variables may have replaced PYTHONPATH
    words: list[str] = app["words"]
    if words[0] in ("-m", "--"):
        if not sys.flags.safe_path:
            sys.path[0] = app["directory"]
        return words
    for descriptor in (forked.channels.pmi, forked.channels.control, forked.channels.liveness_pipe):
        os.set_inheritable(descriptor, True)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execv(words[0], words)
    except OSError as error:
        print(f"aiompi: can't run {words[0]!r}: {error.strerror}", file=sys.stderr)
        os._exit(126)


def main(liveness_pipe: int) -> None:
    """Run the job. This returns only in a rank."""
    process.die_with_launcher(liveness_pipe)
    os.set_inheritable(liveness_pipe, False)
    request = json.loads(os.environ.pop(PARENT_VARIABLE))
    apps = request["apps"]
    goes_on = any(app["hints"].get("on_failure") == "continue" for app in apps)
    flags = ["-n", str(sum(app["ranks"] for app in apps))]
    flags += ["--on-failure", "continue" if goes_on else "abort"]
    try:
        options = parse([*flags, "-m", __name__], os.environ)
    except ArgumentValueError as error:
        sys.exit(f"aiompi: {error}")
    launch(options._replace(grace=GRACE), partial(take_command, request))


if __name__ == "__main__":
    main(int(sys.argv[1]))
