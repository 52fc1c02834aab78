"""The launcher of a job that ``Spawn`` starts.

Its one argument is the descriptor of a pipe that only the parent holds open. The request comes in
the environment, since it has a secret: the name of the parent's port.
"""

import json
import os
import sys
from typing import Any

from aiompi.bootstrap.environment import HOST_CPUS, PARENT_VARIABLE
from aiompi.errors import ArgumentValueError
from aiompi.launch import process
from aiompi.launch.__main__ import launch
from aiompi.launch.apps import App, RankSetup
from aiompi.launch.options import RSH_VARIABLE, LaunchOptions, parse

GRACE = 1.0
"""A parent stops its job only when it has no more use for it, and waits for that."""


def read_request(request: dict[str, Any]) -> LaunchOptions:
    """The job that `aiompi.dynamic.spawn` asks for."""
    apps = [
        App(app["words"], [], app["ranks"], app["directory"], app["variables"])
        for app in request["apps"]
    ]
    hints = [app["hints"] for app in request["apps"]]
    commands: list[dict[str, Any]] = [{"ranks": app.ranks} for app in apps]
    hosts: tuple[str, ...] = ()
    if any("host" in each or "hostfile" in each for each in hints):
        # Imported late, as the ranks inherit it.
        from aiompi.launch.hosts import own_names, place_ranks

        for command, each in zip(commands, hints, strict=True):
            if "hostfile" in each and "host" not in each:
                command["hostfile"] = each["hostfile"]
            else:
                command["hosts"] = each.get("host", "localhost")
        hosts = place_ranks(commands)
        if own_names().issuperset(hosts):
            hosts = ()
    goes_on = any(each.get("on_failure") == "continue" for each in hints)
    flags = ["--on-failure", "continue" if goes_on else "abort"]
    shells = [*(each.get("rsh") for each in hints), os.environ.get(RSH_VARIABLE)]
    if rsh := next(filter(None, shells), None):
        flags += ["--rsh", rsh]
    return parse([*flags, "-m", __name__], os.environ)._replace(
        setup=RankSetup(apps, parent_port=request["port"]),
        ranks=sum(app.ranks for app in apps),
        hosts=hosts,
        exported=tuple(request["exported"]),
        grace=GRACE,
    )


def main(liveness_pipe: int) -> None:
    """Run the job. This returns only in a rank."""
    process.die_with_launcher(liveness_pipe)
    os.set_inheritable(liveness_pipe, False)
    if cpus := os.environ.pop(HOST_CPUS, None):  # the new ranks don't share their parent's binding
        os.sched_setaffinity(0, map(int, cpus.split()))
    try:
        options = read_request(json.loads(os.environ.pop(PARENT_VARIABLE)))
    except ArgumentValueError as error:
        sys.exit(f"aiompi: {error}")
    launch(options)


if __name__ == "__main__":
    main(int(sys.argv[1]))
