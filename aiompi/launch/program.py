"""Loads a script or module as ``python`` would, except that it may use top-level ``await``."""

import atexit
import builtins
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from aiompi.diagnostics.unawaited import check_program, drop_kept_calls

# `ast.PyCF_ALLOW_TOP_LEVEL_AWAIT` and `inspect.CO_COROUTINE`, without the cost of importing those.
ALLOW_TOP_LEVEL_AWAIT = 0x2000
COROUTINE = 0x80


class ProgramNotFound(Exception):
    """There is nothing to run under the name that was given."""


def load(kind: str, name: str, arguments: list[str]) -> tuple[CodeType, ModuleType]:
    """Set up ``sys.argv``, ``sys.path`` and ``__main__``; return the code to run in that module.

    ``kind`` is ``-m`` for a module, ``--`` for a script, a directory or a zip file, and ``-c`` or
    ``-`` for source code.
    """
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        vars(main).update(__annotations__={})
    if sys.version_info < (3, 15):
        vars(main).update(__cached__=None)
    if kind == "-m":
        sys.argv[:] = ["-m", *arguments]
        spec = _find_module(name)
        sys.argv[0] = spec.origin or name
        return _load_spec(spec, main), main

    if kind in ("-c", "-"):
        sys.argv[:] = [kind, *arguments]
        if not sys.flags.safe_path:
            sys.path[0] = ""
        return _compile(name, "<string>" if kind == "-c" else "<stdin>"), main

    sys.argv[:] = [name, *arguments]
    path = os.path.abspath(name)
    if not sys.flags.safe_path:
        del sys.path[0]
    if bundled := importlib.machinery.PathFinder.find_spec("__main__", [path]):
        sys.path.insert(0, path)
        return _load_spec(bundled, main), main
    if not sys.flags.safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    return _load_file(path, main), main


def execute(code: CodeType, main: ModuleType) -> None:
    """Run the program. One with top-level ``await`` runs inside the job, on an event loop."""
    # Preloaded modules are never freed, and may refer to the program's globals, as a log handler
    # does. With this cycle the module then lives on too, so Python clears it and closes its files.
    atexit.register(setattr, main, "__module_object__", main)
    if not code.co_flags & COROUTINE:
        with check_program(vars(main)):
            exec(code, vars(main))
        return

    # Plain Python can't compile this program, so a child that `multiprocessing` spawns must not
    # import it again. It doesn't if the name is that of a package's main module.
    name = f"{main.__package__ or ''}.__main__".lstrip(".")
    main.__spec__ = ModuleSpec(name, vars(main)["__loader__"])

    async def top_level(comm: object) -> None:
        try:
            await eval(code, vars(main))
        finally:
            drop_kept_calls(vars(main))

    # Found only now, since it brings in numpy and the whole library.
    with check_program(vars(main)):
        importlib.import_module("aiompi").run(top_level)


# CPython keeps frames in 16 KiB chunks, and maps and unmaps one for each call that crosses the end
# of the last. That takes 10 µs, and happens hundreds of times while a rank imports. A frame of
# just over 64 KiB gets a chunk of 128 KiB, which leaves room for some 400 of the program's frames.
execute.__code__ = execute.__code__.replace(co_stacksize=8192)


def run_command_line(words: list[str], usage: str) -> None:
    """Run the program that ``python`` would run for ``words``, which have none of its options."""
    try:
        match words:
            case ["-h" | "--help", *_]:
                print(usage)
            case ["-m" | "-c" | "--" as kind, name, *arguments]:
                execute(*load(kind, name, arguments))
            case ["-", *arguments]:
                execute(*load("-", sys.stdin.read(), arguments))
            case [script, *arguments] if not script.startswith("-"):
                execute(*load("--", script, arguments))
            case _:
                problem = f"can't run {' '.join(words)!r}" if words else "no program to run"
                raise ProgramNotFound(f"{problem}\n{usage}")
    except ProgramNotFound as error:
        print(f"aiompi: {error}", file=sys.stderr)
        sys.exit(2)


def _find_module(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name) if name and not name.startswith(".") else None
    except ModuleNotFoundError as error:
        # A parent package that exists, and fails to import something, deserves its traceback.
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        hint = "drop the -m, or the .py" if name.endswith(".py") else "check the name"
        raise ProgramNotFound(f"no module {name!r} for {sys.executable} in {os.getcwd()}; {hint}")
    if spec.submodule_search_locations is None:
        return spec
    if inner := importlib.util.find_spec(f"{name}.__main__"):
        return inner
    raise ProgramNotFound(f"package {name!r} has no __main__.py; name a module inside it")


def _load_spec(spec: ModuleSpec, main: ModuleType) -> CodeType:
    loader: Any = spec.loader
    vars(main).update(
        __spec__=spec,
        __loader__=loader,
        __package__=spec.parent,
        __file__=spec.origin,
    )
    if "__cached__" in vars(main):
        vars(main).update(__cached__=spec.cached)
    if spec.origin and spec.origin.endswith(".py"):
        return _compile(loader.get_source(spec.name), spec.origin)
    code: CodeType | None = loader.get_code(spec.name)
    if code is None:
        raise ProgramNotFound(f"module {spec.name!r} has no Python code; name one that has")
    return code


def _load_file(path: str, main: ModuleType) -> CodeType:
    main.__file__ = path
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
    try:
        with open(path, "rb") as file:
            source = file.read()
    except IsADirectoryError:
        raise ProgramNotFound(f"{path!r} has no __main__.py; give a Python file") from None
    except OSError as error:
        raise ProgramNotFound(f"can't read the script {path!r}: {error.strerror}") from None
    return _compile(source, path)


def _compile(source: str | bytes, path: str) -> CodeType:
    code: CodeType = compile(source, path, "exec", ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return code
