"""Checks the commands of a ``Spawn``, so that a mistake is raised before any process starts."""

import os
import shutil
import socket
import sys
from typing import Any, NamedTuple

from aiompi._util.arguments import at_least, labelled, one_each
from aiompi.comm.info import Info, hints_of
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError


class App(NamedTuple):
    """One command of a spawned job, as `aiompi.launch.spawned` takes it."""

    words: list[str]
    """A path and its arguments; or, for this Python, ``["-m" or "--", name, *arguments]``."""
    ranks: int
    directory: str
    variables: dict[str, str]
    hints: dict[str, str]


def _word(value: Any, what: str) -> str:
    try:
        word = os.fsdecode(value)
    except TypeError:
        raise ArgumentTypeError(f"{what} is {value!r}; give a str or a path") from None
    if "\0" in word:
        raise ArgumentValueError(f"{what} is {value!r}; a command line can't have a NUL")
    return word


def _not_one_word(values: Any, what: str) -> Any:
    if isinstance(values, str | bytes | os.PathLike):
        raise ArgumentTypeError(f"{what} is {values!r}; give a list, such as [{values!r}]")
    return values


def _bad_hint(call: str, key: str, value: str, remedy: str) -> MPIError:
    return ArgumentValueError(f"{call}: info has {key}={value!r}; {remedy}", ErrorClass.INFO_VALUE)


def _variables(hints: dict[str, str], call: str) -> dict[str, str]:
    variables = {}
    for line in filter(str.strip, hints.get("env", "").splitlines()):
        name, equals, value = line.lstrip().partition("=")
        if not (name and equals) or "\0" in line:
            raise _bad_hint(call, "env", line, "give NAME=value, one on each line")
        variables[name] = value
    return variables


def _is_this_python(path: str) -> bool:
    """The same file from another directory is another virtual environment."""
    beside = os.path.samefile(os.path.dirname(path), os.path.dirname(sys.executable))
    return beside and os.path.samefile(path, sys.executable)


def _find(command: str, directory: str, path: str | None, call: str) -> str:
    folders = [*(path.split(os.pathsep) if path else ()), *os.get_exec_path(), "."]
    for folder in ["."] if os.sep in command else folders:
        found = os.path.normpath(os.path.join(directory, folder, command))
        if shutil.which(found) or (found.endswith(".py") and os.path.isfile(found)):
            return found
    hint = "put its arguments in args" if " " in command else "give an executable or a .py file"
    raise MPIError(
        f"{call}: no command {command!r} on the PATH or in {directory}; {hint}", ErrorClass.SPAWN
    )


def _words(program: str, arguments: list[str], directory: str, call: str) -> list[str]:
    if program.endswith(".py"):
        return ["--", program, *arguments]
    if not (arguments and _is_this_python(program)):
        return [program, *arguments]
    if arguments[0] == "-m" and len(arguments) > 1:
        return arguments
    if arguments[0].startswith("-"):  # only a new interpreter can take its own options
        return [program, *arguments]
    if not os.path.exists(os.path.join(directory, arguments[0])):
        raise MPIError(f"{call}: no script {arguments[0]!r} in {directory}", ErrorClass.SPAWN)
    return ["--", *arguments]


def checked_app(call: str, command: Any, args: Any, maxprocs: Any, info: Any) -> App:
    """The arguments of ``Spawn``."""
    name = _word(command, f"{call}: command")
    given = labelled(() if args is None else _not_one_word(args, f"{call}: args"), f"{call}: args")
    arguments = [_word(*each) for each in given]
    ranks = at_least(1, maxprocs, f"{call}: maxprocs")
    hints = hints_of(info, f"{call}: info")
    if hints.get("host", "localhost") not in ("localhost", socket.gethostname()):
        raise _bad_hint(call, "host", hints["host"], "a job is spawned on its root's host")
    if hints.get("on_failure", "abort") not in ("abort", "continue"):
        raise _bad_hint(call, "on_failure", hints["on_failure"], "give abort or continue")
    directory = os.path.abspath(hints.get("wdir", "."))
    if not os.path.isdir(directory):
        raise _bad_hint(call, "wdir", hints["wdir"], "there is no such directory")
    words = _words(_find(name, directory, hints.get("path"), call), arguments, directory, call)
    return App(words, ranks, directory, _variables(hints, call), hints)


def checked_apps(call: str, command: Any, args: Any, maxprocs: Any, info: Any) -> list[App]:
    """The arguments of ``Spawn_multiple``."""
    commands = labelled(_not_one_word(command, f"{call}: command"), f"{call}: command")
    if not commands:
        raise ArgumentValueError(f"{call}: command is empty; give at least one")

    def for_each(values: Any, name: str, for_all: bool) -> list[Any]:
        if for_all:
            return [values] * len(commands)
        return [value for value, _ in one_each(values, len(commands), f"{call}: {name}", "command")]

    maxprocs = 1 if maxprocs is None else maxprocs
    columns = (
        [value for value, _ in commands],
        for_each(_not_one_word(args, f"{call}: args"), "args", args is None),
        for_each(maxprocs, "maxprocs", not hasattr(maxprocs, "__iter__")),
        for_each(info, "info", info is None or isinstance(info, Info)),
    )
    return [checked_app(call, *row) for row in zip(*columns, strict=True)]
