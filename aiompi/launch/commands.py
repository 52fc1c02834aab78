"""Finds what a command runs: an interpreter's program, a console script or another executable."""

import os
import re
import sys
from collections.abc import Mapping, Sequence

from aiompi.launch.apps import python_program


def find_program(
    command: list[str], directory: str, environ: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """The ``words`` and the ``python`` of an `App` that runs ``command`` in ``directory``.

    Raises:
        ArgumentValueError: There is no such script or executable.
    """
    name, *arguments = command[1:] if command[0] == "--" else command
    path = os.path.join(directory, name)
    if not (os.path.isfile(path) or os.path.isfile(os.path.join(path, "__main__.py"))):
        name = path = _on_path(name, environ) or name
        path = os.path.join(directory, path)
    if name.endswith(".py") or not (os.path.isfile(path) and os.access(path, os.X_OK)):
        return python_program(["--", name, *arguments], directory), []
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
    words = python_program(rest if rest[0].startswith("-") else ["--", *rest], directory)
    # The same file in another directory is another virtual environment.
    folders = (os.path.dirname(python[0]), os.path.dirname(sys.executable))
    ours = os.path.samefile(*folders) and os.path.samefile(python[0], sys.executable)
    return words, [] if ours and len(python) == 1 else python
