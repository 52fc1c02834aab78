"""The commands of a job, and what a rank does before it runs its own.

A rank that is to run Python code with the launcher's interpreter stays a fork of the launcher.
Any other rank calls ``exec``.
"""

import os
from typing import NamedTuple

from aiompi.errors import ArgumentValueError

PYTHON_KINDS = ("--", "-m", "-c")
MOST_RANKS = 1 << 20


class App(NamedTuple):
    """One command of a job. Its place among the commands is its ranks' ``APPNUM``."""

    words: list[str]
    """``["--", script]``, ``["-m", module]``, ``["-c", code]`` or ``[path]``; then arguments."""
    python: list[str]
    """The interpreter and its flags, unless they are the launcher's."""
    ranks: int
    directory: str
    """Empty for the launcher's."""
    variables: dict[str, str]


class RankSetup(NamedTuple):
    """What the ranks need to know of the command line, on whichever host they run."""

    apps: list[App]
    stdin: int = 0
    """The rank that gets the launcher's standard input, or -1."""
    bind_to: str = ""
    map_by: str = ""
    report_bindings: bool = False
    profile: str = ""
    parent_port: str = ""
    """For a spawned job."""

    def appnum(self, rank: int) -> int:
        """The number of the command that ``rank`` runs."""
        for number, app in enumerate(self.apps):
            if (rank := rank - app.ranks) < 0:
                return number
        raise IndexError("no such rank")


def check_size(ranks: int) -> None:
    """Raise `ArgumentValueError` for a job that is too large."""
    if ranks > MOST_RANKS:
        raise ArgumentValueError(f"{ranks} ranks: the launcher starts at most {MOST_RANKS}")


def python_program(words: list[str], directory: str) -> list[str]:
    """Check ``words``, which start with one of `PYTHON_KINDS`, and give them as `App` has them."""
    kind, attached = words[0][:2], words[0][2:]
    words = [kind, *([attached] if attached else []), *words[1:]]
    if len(words) == 1:
        what = "module" if kind == "-m" else "code"
        raise ArgumentValueError(f"{kind} needs a value: {kind} {what}")
    # Finding a module runs its parent packages, so that is left to the ranks.
    if kind == "--" and not os.path.exists(os.path.join(directory, words[1])):
        raise ArgumentValueError(
            f"no script {words[1]!r} in {directory}; "
            "give a Python file, a command on the PATH, or -m module"
        )
    return words
