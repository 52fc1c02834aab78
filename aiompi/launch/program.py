"""Loads a script or module as ``python`` would, except that it may use top-level ``await``."""

import builtins
import contextlib
import gc
import importlib
import importlib.machinery
import importlib.util
import itertools
import os
import sys
from collections.abc import Coroutine, Iterator
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

from aiompi._util.warning_traps import WarningTrap

# Fails a program for a forgotten ``await`` that no session sees: one outside it, or still held.
#
# The library is imported only once the program has done so itself.


def _forgotten() -> Any:
    return importlib.import_module("aiompi.runtime.forgotten")


def _is_in_use() -> bool:
    return "aiompi.comm.base" in sys.modules


def _is_our_warning(text: str) -> bool:
    return text.endswith("never awaited") and _is_in_use() and _forgotten().is_our_warning(text)


def _is_our_call(value: object) -> bool:
    possible = issubclass(type(value), Coroutine) and _is_in_use()
    return possible and _forgotten().name_of_call(value) is not None


def drop_kept_calls(namespace: dict[str, Any]) -> None:
    """Delete the globals that hold our coroutines, so that any that never started says so now."""
    for name in list(namespace):
        if _holds_our_call(namespace.get(name)):
            # The error names the code that drops the call, so that code is named for the global.
            deletion = compile("del namespace[name]", f"<the global {name!r}>", "exec")
            exec(deletion, {"namespace": namespace, "name": name})


def _holds_our_call(value: Any) -> bool:
    if type(value) is dict:
        value = list(value.values())
    if type(value) not in (list, tuple, set):
        return _is_our_call(value)
    # Looking at the types first keeps this quick for a long list of numbers.
    coroutines = any(issubclass(kind, Coroutine) for kind in set(map(type, value)))
    return coroutines and any(map(_is_our_call, value))


def _finalise_other_calls() -> None:
    """Do for calls that any other object holds what the interpreter's exit would do too late."""
    if not _is_in_use() or len(sys._current_frames()) > 1:  # a thread may be about to await one
        return
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Coroutine)}
    for call in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
        if getattr(call, "cr_await", None) is None and _is_our_call(call):
            try:
                exec(compile("call.__del__()", "<the program's end>", "exec"), {"call": call})
            except RuntimeWarning as warning:  # from an awaitable of our own
                call.close()
                raise _forgotten().error_for(str(warning), "the program's end") from None


@contextlib.contextmanager
def watching(namespace: dict[str, Any]) -> Iterator[None]:
    """Raise for the first forgotten call, if the block would otherwise end well."""
    errors: list[Exception] = []

    def catch(unraisable: Any) -> bool:
        error = _forgotten().forgotten_call(unraisable) if _is_in_use() else None
        if error is not None:
            errors.append(error)
        return error is not None

    def check() -> None:
        drop_kept_calls(namespace)
        if not errors:
            _finalise_other_calls()
        if errors:
            raise errors[0] from None

    trap = WarningTrap(_is_our_warning, catch)
    try:
        yield
    except SystemExit as ending:
        if ending.code in (0, None):
            check()
        raise
    except Exception as error:
        if _is_in_use():
            _forgotten().explain_misplaced_await(error)
        raise
    else:
        check()
    finally:
        trap.remove()


# `ast.PyCF_ALLOW_TOP_LEVEL_AWAIT` and `inspect.CO_COROUTINE`, without the cost of importing those.
ALLOW_TOP_LEVEL_AWAIT = 0x2000
COROUTINE = 0x80


class ProgramNotFound(Exception):
    """There is nothing to run under the name that was given."""


def load(kind: str, name: str, arguments: list[str]) -> tuple[CodeType, ModuleType]:
    """Set up ``sys.argv``, ``sys.path`` and ``__main__``; return the code to run in that module.

    ``kind`` is ``-m`` for a module, and ``--`` for a script, a directory or a zip file.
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
    if not code.co_flags & COROUTINE:
        with watching(vars(main)):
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
    with watching(vars(main)):
        importlib.import_module("aiompi").run(top_level)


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
