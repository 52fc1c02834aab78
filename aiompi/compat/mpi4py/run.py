"""``python -m mpi4py``: run a program, and abort the job if it ends with an exception."""

import ast
import atexit
import contextlib
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import aiompi
from aiompi import bootstrap
from aiompi.launch import program

from . import __version__, rc

USAGE = "usage: python -m mpi4py [options] (script.py | -m module | -c command | -) [args...]"
OPTIONS = """\
options:
  --prefix             show the package's directory
  --version            show the version of mpi4py's interface
  --mpi-library        show aiompi's directory
  --mpi-std-version    show the version of the MPI standard
  --mpi-lib-version    show aiompi's version
  -h, --help           show this text
  -rc key=value,...    set mpi4py.rc.key"""


def run_command_line(args: Sequence[str] | None = None) -> None:
    """Run ``(script.py | -m module | -c command | -) [args...]``, by default from ``sys.argv``."""
    program.run_command_line(list(sys.argv[1:] if args is None else args), USAGE)


def set_abort_status(status: object) -> None:
    """Abort the job at exit, unless ``status`` means success. It may be an exception."""
    if isinstance(status, SystemExit):
        status = status.code
    elif isinstance(status, KeyboardInterrupt):
        status = 128 + signal.SIGINT
    atexit.unregister(_abort)
    MPI = sys.modules.get(f"{__package__}.MPI")
    if status not in (None, 0) and MPI and MPI.Is_initialized() and not MPI.Is_finalized():
        atexit.register(_abort, status if isinstance(status, int) else 1, os.getpid())


def _abort(status: int, pid: int) -> None:
    if os.getpid() == pid:
        bootstrap.current().abort(status)  # not `Abort`, since a failure may have ended the session


def _refuse(problem: str) -> NoReturn:
    print(problem, USAGE, sep="\n", file=sys.stderr)
    sys.exit(2)


def _set_options(text: str) -> None:
    for pair in text.split(","):
        name, _, written = (part.strip() for part in pair.partition("="))
        if not (name and written):
            _refuse(f"Cannot parse option: -rc {text}")
        value: Any = written
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(written)
        setattr(rc, name, value)


def _describe(option: str, word: str) -> str:
    """What ``option`` prints, which was typed as ``word``."""
    match option:
        case "-h" | "-help":
            return f"{USAGE}\n{OPTIONS}"
        case "-prefix":
            return os.path.dirname(__file__)
        case "-version":
            return f"mpi4py {__version__}"
        case "-mpi-library":
            return os.path.dirname(aiompi.__file__)
        case "-mpi-std-version" | "-mpi-lib-version":
            rc.initialize = False
            MPI = importlib.import_module(f"{__package__}.MPI")
            standard = "MPI {}.{}".format(*MPI.Get_version())
            return standard if "std" in option else str(MPI.Get_library_version())
    _refuse(f"Unknown option: {word}")


def main() -> None:
    """Act on ``sys.argv``."""
    words = sys.argv[1:]
    while words and words[0].startswith("-") and words[0] not in ("-m", "-c", "-"):
        word = words.pop(0)
        option, attached, text = word.removeprefix("-" * word.startswith("--")).partition("=")
        if option != "-rc":
            print(_describe(option, word))
            return
        if not (attached or words):
            _refuse("Argument expected for option: -rc")
        _set_options(text if attached else words.pop(0))
    try:
        run_command_line(words)
    except BaseException as error:
        set_abort_status(error)
        raise


if __name__ == "__main__":
    main()
