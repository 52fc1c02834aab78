"""The launcher's command line. Whatever can be checked before a rank starts is checked here.

As with ``python`` itself, the script or ``-m module`` ends the options, and all that follows
belongs to the program.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aiompi import config
from aiompi.errors import ArgumentValueError
from aiompi.transports.selection import check_names

SYNOPSIS = "python -m aiompi.launch [options] (script.py | -m module) [args...]"


class HelpWanted(Exception):
    """The command line asks for the usage text."""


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


class Flag(NamedTuple):
    """One option. It fills the field ``target`` of `LaunchOptions`, or the setting of that name."""

    spellings: tuple[str, ...]
    value: str
    """What the usage text calls its value. Empty for a switch."""
    target: str
    parse: Callable[[str], object]
    meaning: str


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("a number of ranks, 1 or more")
    return int(text)


def _limit(text: str) -> float:
    if config.seconds(text) == 0:
        raise ValueError("a number of seconds above 0")
    return float(text)


def _command(text: str) -> tuple[str, ...]:
    import shlex  # Only a job on several hosts pays for it.

    try:
        if words := shlex.split(text):
            return tuple(words)
    except ValueError:
        pass
    raise ValueError("a command, such as 'ssh -p 2222', with its quotes closed")


def _variable(text: str) -> str:
    name = text.partition("=")[0]
    if not name.isidentifier():
        raise ValueError("NAME or NAME=value")
    return name


def _trace_file(text: str) -> str:
    if not text or text.startswith("-") or text.endswith(".py"):  # it would be overwritten
        raise ValueError("a file to write, such as trace.json, and then the program")
    return text


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(" or ".join(choices))
        return text

    return parse


FLAGS = (
    Flag(("-n", "-np"), "N", "ranks", _count, "number of ranks (default 1, or one a slot)"),
    Flag(("--hosts",), "A:N,B:N", "hosts", str, "hosts to run on, with their numbers of slots"),
    Flag(("--hostfile",), "FILE", "hostfile", str, "the same, from a file with a host a line"),
    Flag(("--rsh",), "COMMAND", "rsh", _command, "what starts a command on a host (default ssh)"),
    Flag(("-x",), "NAME[=VALUE]", "exported", _variable, "pass a variable to every rank"),
    Flag(
        ("--transport",),
        "NAMES",
        "AIOMPI_TRANSPORTS",
        config.names,
        "allowed transports, most preferred first (default shm, ofi on a fabric, tcp)",
    ),
    Flag(("--tag-output",), "", "tag_output", bool, "start each line of output with its rank"),
    Flag(
        ("--timeout",),
        "S",
        "timeout",
        _limit,
        "after S seconds, print what each rank waits for and exit 124",
    ),
    Flag(
        ("--stall-after",),
        "S",
        "AIOMPI_STALL_AFTER",
        config.seconds,
        "print the same, and go on, when an operation has waited S seconds",
    ),
    Flag(("--stats",), "", "stats", bool, "print the job's counters when it ends"),
    Flag(("--trace",), "FILE", "trace", _trace_file, "write a timeline, which Perfetto opens"),
    Flag(
        ("--grace",),
        "S",
        "AIOMPI_GRACE",
        config.seconds,
        "seconds from passing on a signal to killing (default 10)",
    ),
    Flag(
        ("--signal-to",),
        "all|root",
        "signal_to",
        _one_of("all", "root"),
        "who gets SIGINT and SIGTERM (default all)",
    ),
    Flag(
        ("--on-failure",),
        "abort|continue",
        "on_failure",
        _one_of("abort", "continue"),
        "whether a failed rank ends the job (default abort)",
    ),
)
_BY_SPELLING = {spelling: flag for flag in FLAGS for spelling in flag.spellings}


def usage() -> str:
    """The text that ``--help`` prints."""
    rows = [(f"{', '.join(flag.spellings)} {flag.value}", flag.meaning) for flag in FLAGS]
    rows.append(("-h, --help", "print this text"))
    table = "\n".join(f"  {left:<29}{meaning}" for left, meaning in rows)
    return f"usage: {SYNOPSIS}\n\nRun a Python program as the ranks of one job.\n\n{table}"


def parse(arguments: list[str], environ: Mapping[str, str]) -> LaunchOptions:
    """Read a command line. Raises `ArgumentValueError` for a bad flag, setting or script."""
    rest, environment = list(arguments), dict(environ)
    fields: dict[str, Any] = {}
    while rest and rest[0].startswith("-") and rest[0] != "--" and not rest[0].startswith("-m"):
        flag, text, value = _take_flag(rest)
        if flag.target.startswith(config.PREFIX):
            environment[flag.target] = text
        elif flag.target == "exported":
            _export(text, environment)
            fields["exported"] = (*fields.get("exported", ()), value)
        elif flag.target == "hosts" and "hosts" in fields:
            fields["hosts"] += f",{text}"
        else:
            fields[flag.target] = value
    program = _program(rest)
    if "hosts" in fields or "hostfile" in fields:
        _place_ranks(fields)
    settings = config.Settings.from_environment(environment)
    check_names(settings.transports)
    if settings.algorithms:
        from aiompi.collectives.selection import parse_forced  # It brings in numpy.

        parse_forced(settings.algorithms)
    return LaunchOptions(
        program, environment, settings.grace, stall_after=settings.stall_after, **fields
    )


def _export(text: str, environment: dict[str, str]) -> None:
    name, given, value = text.partition("=")
    if given:
        environment[name] = value
    elif name not in environment:
        raise ArgumentValueError(f"-x {name}: no such variable; export it, or give -x {name}=value")


def _place_ranks(fields: dict[str, Any]) -> None:
    from aiompi.launch import hosts  # Only a job on several hosts pays for it.

    if "hosts" in fields and "hostfile" in fields:
        raise ArgumentValueError("give either --hosts or --hostfile, not both")
    if "hosts" in fields:
        entries = hosts.parse_list(fields["hosts"])
    else:
        entries = hosts.read_file(fields.pop("hostfile"))
    fields["hosts"] = hosts.place(entries, fields.get("ranks"))
    fields["ranks"] = len(fields["hosts"])


def _take_flag(rest: list[str]) -> tuple[Flag, str, object]:
    """Remove one option from the front of ``rest``; give its value as typed and as parsed."""
    name, attached, text = rest.pop(0).partition("=")
    if name in ("-h", "--help"):
        raise HelpWanted
    if name.startswith("-n") and name[2:].isdecimal() and not attached:
        name, attached, text = "-n", "=", name[2:]
    if name not in _BY_SPELLING:
        import difflib  # Only a mistake pays for it.

        close = difflib.get_close_matches(name, _BY_SPELLING, n=1)
        hint = f"did you mean {close[0]}?" if close else f"use {', '.join(_BY_SPELLING)} or -m"
        raise ArgumentValueError(f"{name} is not an option; {hint}")
    flag = _BY_SPELLING[name]
    if not flag.value:
        if attached:
            raise ArgumentValueError(f"{name}={text}: expected {name} alone, without a value")
        return flag, "", True
    if not attached:
        if not rest:
            raise ArgumentValueError(f"{name} needs a value: {name} {flag.value}")
        text = rest.pop(0)
    try:
        return flag, text, flag.parse(text)
    except ValueError as wanted:
        raise ArgumentValueError(f"{name} {text!r}: expected {wanted}") from None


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
