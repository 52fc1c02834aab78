"""The launcher's command line. Whatever can be checked before a rank starts is checked here.

As with ``python`` itself, the script or ``-m module`` ends the options, and all that follows
belongs to the program.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from aiompi import config
from aiompi.errors import ArgumentValueError
from aiompi.transports.selection import check_names

SYNOPSIS = "python -m aiompi.launch [options] (script.py | -m module) [args...]"


class LaunchOptions(NamedTuple):
    """A job, as it was asked for."""

    program: list[str]
    """``["-m", module, *args]`` or ``["--", script, *args]``."""
    environment: dict[str, str]
    """The ranks' environment, with the settings that flags gave."""
    grace: float
    ranks: int = 1
    tag_output: bool = False
    timeout: float | None = None
    signal_to: str = "all"
    on_failure: str = "abort"
    hosts: tuple[str, ...] = ()
    """The host of each rank. Empty if the launcher forks them itself."""
    rsh: tuple[str, ...] = ("ssh",)
    exported: tuple[str, ...] = ()
    """The variables that ``-x`` passes to other hosts."""
    stall_after: float = 0
    stats: bool = False
    trace: str | None = None


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("a number of ranks, 1 or more")
    return int(text)


def _limit(text: str) -> float:
    if config.seconds(text) == 0:
        raise ValueError("a number of seconds above 0")
    return float(text)


def _command(text: str) -> tuple[str, ...]:
    import shlex  # Imported late: only a job on several hosts needs it.

    try:
        if words := shlex.split(text):
            return tuple(words)
    except ValueError:
        pass
    raise ValueError("a command, such as 'ssh -p 2222', with its quotes closed")


def _variable(text: str) -> str:
    if not text.partition("=")[0].isidentifier():
        raise ValueError("NAME or NAME=value")
    return text


def _trace_file(text: str) -> str:
    # Probably the program, which the trace would overwrite.
    if not text or text.startswith("-") or text.endswith(".py"):
        raise ValueError("a file to write, such as trace.json, and then the program")
    return text


def _as_typed(check: Callable[[str], object]) -> Callable[[str], str]:
    """The type of a flag that sets a variable: its text is checked, and passed on unchanged."""

    def checked(text: str) -> str:
        check(text)
        return text

    return checked


def _one_of(*choices: str) -> Callable[[str], str]:
    def checked(text: str) -> str:
        if text not in choices:
            raise ValueError(" or ".join(choices))
        return text

    return checked


class _Flag(NamedTuple):
    names: str
    metavar: str
    """Empty for a flag that takes no value."""
    field: str
    """A field of `LaunchOptions`, a setting, or ``hostfile``."""
    meaning: str
    convert: Callable[[str], object] = str
    """Its `ValueError` says what it wants."""


_FLAGS = (
    _Flag("-n -np", "N", "ranks", "number of ranks (default 1, or one a slot)", _count),
    _Flag("--hosts", "A:N,B:N", "hosts", "hosts to run on, with their slots"),
    _Flag("--hostfile", "FILE", "hostfile", "the same, from a file with a host a line"),
    _Flag("--rsh", "COMMAND", "rsh", "what starts a command on a host (default ssh)", _command),
    _Flag("-x", "NAME[=VALUE]", "exported", "pass a variable to every rank", _variable),
    _Flag(
        "--transport",
        "NAMES",
        "AIOMPI_TRANSPORTS",
        "allowed transports, most preferred first (default shm, ofi on a fabric, tcp)",
        _as_typed(config.names),
    ),
    _Flag("--mpi4py", "", "AIOMPI_MPI4PY", "run an mpi4py program: `import mpi4py` gives aiompi's"),
    _Flag("--tag-output", "", "tag_output", "start each line of output with its rank"),
    _Flag(
        "--timeout",
        "S",
        "timeout",
        "after S seconds, print what each rank waits for and exit 124",
        _limit,
    ),
    _Flag(
        "--stall-after",
        "S",
        "AIOMPI_STALL_AFTER",
        "print the same, and go on, when an operation has waited S seconds",
        _as_typed(config.seconds),
    ),
    _Flag("--stats", "", "stats", "print the job's counters at its end"),
    _Flag("--trace", "FILE", "trace", "write a timeline, which Perfetto opens", _trace_file),
    _Flag(
        "--grace",
        "S",
        "AIOMPI_GRACE",
        "seconds from passing on a signal to killing (default 10)",
        _as_typed(config.seconds),
    ),
    _Flag(
        "--signal-to",
        "all|root",
        "signal_to",
        "who gets SIGINT and SIGTERM (default all)",
        _one_of("all", "root"),
    ),
    _Flag(
        "--on-failure",
        "abort|continue",
        "on_failure",
        "whether a failed rank ends the job (default abort)",
        _one_of("abort", "continue"),
    ),
)


def _exit_with_help() -> NoReturn:
    import argparse  # Only here: every rank is a fork of this process, and would inherit it.

    parser = argparse.ArgumentParser(
        usage=SYNOPSIS,
        description="Run a Python program as the ranks of one job.",
        formatter_class=lambda prog: argparse.HelpFormatter(prog, max_help_position=32, width=100),
    )
    for flag in _FLAGS:
        kind: Any = {"metavar": flag.metavar} if flag.metavar else {"action": "store_true"}
        parser.add_argument(*flag.names.split(), help=flag.meaning, **kind)
    parser.print_help()
    parser.exit()


def _take_flag(words: list[str]) -> tuple[str, Any]:
    """Remove the first flag of ``words``, and return its field and its value."""
    name, attached, text = words.pop(0).partition("=")
    if name.startswith("-n") and name[2:].isdecimal() and not attached:
        name, attached, text = "-n", "=", name[2:]
    known = {each: flag for flag in _FLAGS for each in flag.names.split()}
    flag = known.get(name)
    if flag is None and name not in ("-h", "--help"):
        import difflib  # Imported late: only an unknown flag needs it.

        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"use {', '.join(known)} or -m"
        raise ArgumentValueError(f"{name} is not an option; {hint}")
    if flag is None or not flag.metavar:
        if attached:
            raise ArgumentValueError(f"{name}={text}: expected {name} alone, without a value")
        if flag is None:
            _exit_with_help()
        return flag.field, True
    if not attached:
        text = words.pop(0) if words else "--"
    if text == "--":
        raise ArgumentValueError(f"{name} needs a value: {name} {flag.metavar}")
    try:
        return flag.field, flag.convert(text)
    except ValueError as wanted:
        raise ArgumentValueError(f"{name} {text!r}: expected {wanted}") from None


def parse(arguments: list[str], environ: Mapping[str, str]) -> LaunchOptions:
    """Read a command line. ``--help`` prints the usage text and exits.

    Raises:
        ArgumentValueError: A flag, a setting or the script is bad.
    """
    rest, environment = list(arguments), dict(environ)
    fields: dict[str, Any] = {}
    exported = []
    while rest and rest[0].startswith("-") and rest[0] != "--" and not rest[0].startswith("-m"):
        field, value = _take_flag(rest)
        if field == "exported":
            exported.append(_export(value, environment))
        elif field.startswith(config.PREFIX):
            environment[field] = "1" if value is True else value
        elif field == "hosts":
            fields.setdefault(field, []).append(value)
        else:
            fields[field] = value
    program = _program(rest)
    if "hosts" in fields or "hostfile" in fields:
        _place_ranks(fields)
    settings = config.Settings.from_environment(environment)
    check_names(settings.transports)
    if settings.algorithms:
        from aiompi.collectives.selection import parse_forced  # It brings in numpy.

        parse_forced(settings.algorithms)
    fields.update(stall_after=settings.stall_after, exported=tuple(exported))
    return LaunchOptions(program, environment, settings.grace, **fields)


def _export(text: str, environment: dict[str, str]) -> str:
    """Apply ``-x text``, and return the variable's name."""
    name, given, value = text.partition("=")
    if given:
        environment[name] = value
    elif name not in environment:
        raise ArgumentValueError(f"-x {name}: no such variable; export it, or give -x {name}=value")
    return name


def _place_ranks(fields: dict[str, Any]) -> None:
    from aiompi.launch import hosts  # Imported late: only a job on several hosts needs it.

    if "hosts" in fields and "hostfile" in fields:
        raise ArgumentValueError("give either --hosts or --hostfile, not both")
    if "hosts" in fields:
        entries = hosts.parse_list(",".join(fields["hosts"]))
    else:
        entries = hosts.read_file(fields.pop("hostfile"))
    fields["hosts"] = hosts.place(entries, fields.get("ranks"))
    fields["ranks"] = len(fields["hosts"])


def _program(rest: list[str]) -> list[str]:
    if rest and rest[0].startswith("-m"):
        # Finding a module runs its parent packages, so that is left to the ranks.
        words = rest[1:] if rest[0] == "-m" else [rest[0][2:], *rest[1:]]
        if not words:
            raise ArgumentValueError("-m needs a value: -m module")
        return ["-m", *words]
    words = rest[1:] if rest[:1] == ["--"] else rest
    if not words:
        raise ArgumentValueError(f"no program to run; usage: {SYNOPSIS}")
    if not os.path.exists(words[0]):
        interpreter = os.path.basename(words[0]).startswith("python") and len(words) > 1
        hint = "leave the interpreter out" if interpreter else "give a Python file, or -m module"
        raise ArgumentValueError(f"no script {words[0]!r} in {os.getcwd()}; {hint}")
    return ["--", *words]
