"""The commands of a job, and what a rank does before it runs its own.

A rank that is to run Python code with the launcher's interpreter stays a fork of the launcher.
Any other rank calls ``exec``.
"""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aiompi.errors import ArgumentValueError

PYTHON_KINDS = ("--", "-m", "-c")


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


def find_program(
    command: list[str], directory: str, environ: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """The ``words`` and the ``python`` of an `App` that runs ``command`` in ``directory``.

    Raises:
        ArgumentValueError: There is no such script or executable.
    """
    if command[0].startswith(("-m", "-c")):
        return _python_program(command, directory), []
    name, *arguments = command[1:] if command[0] == "--" else command
    path = os.path.join(directory, name)
    if not (os.path.isfile(path) or os.path.isfile(os.path.join(path, "__main__.py"))):
        name = path = _on_path(name, environ) or name
        path = os.path.join(directory, path)
    if name.endswith(".py") or not (os.path.isfile(path) and os.access(path, os.X_OK)):
        return _python_program(["--", name, *arguments], directory), []
    if _is_python(name):
        return _with_interpreter([path, *arguments], directory)
    start = b"\x7fELF"  # only a binary can run without being read
    if os.access(path, os.R_OK):
        with open(path, "rb") as file:
            start = file.readline(4096)
    shebang = os.fsdecode(start[2:]).split() if start.startswith(b"#!") else []
    if shebang and _is_python(shebang[0]) and os.path.exists(shebang[0]):
        return _with_interpreter([*shebang, name, *arguments], directory)  # a console script
    if start.startswith(b"\x7fELF") or (shebang and not any(map(_is_python, shebang))):
        return [path, *arguments], []
    return ["--", name, *arguments], []


def _on_path(name: str, environ: Mapping[str, str]) -> str | None:
    """Our virtual environment comes first if it has not been activated."""
    folders, ours = os.get_exec_path(environ), os.path.dirname(sys.executable)
    for folder in [] if os.sep in name else folders if ours in folders else [ours, *folders]:
        path = os.path.abspath(os.path.join(folder, name))
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    return None


def _is_python(path: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*t?", os.path.basename(path)))


def _with_interpreter(command: Sequence[str], directory: str) -> tuple[list[str], list[str]]:
    """Split a command line of Python into the program, and the interpreter with its flags."""
    python, rest = [command[0]], list(command[1:])
    while rest and rest[0].startswith("-") and not rest[0].startswith(("-m", "-c")):
        if rest[0] == "--":
            break
        flags = re.fullmatch(r"-([bBdEIOPqRsSuv]*)(?:([cmWX])(.*))?", word := rest.pop(0), re.S)
        if flags is None or word == "-":
            return list(command), []  # such as --version or -i
        python += [f"-{flag}" for flag in flags[1] if flag != "u"]  # ranks are unbuffered anyway
        if flags[2] in ("c", "m"):
            rest.insert(0, f"-{flags[2]}{flags[3]}")
        elif flags[2]:
            python += [f"-{flags[2]}", flags[3] or (rest.pop(0) if rest else "")]
    if rest in ([], ["--"]):
        return list(command), []
    words = _python_program(rest if rest[0].startswith("-") else ["--", *rest], directory)
    # The same file in another directory is another virtual environment.
    folders = (os.path.dirname(python[0]), os.path.dirname(sys.executable))
    ours = os.path.samefile(*folders) and os.path.samefile(python[0], sys.executable)
    return words, [] if ours and len(python) == 1 else python


def _python_program(words: list[str], directory: str) -> list[str]:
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
