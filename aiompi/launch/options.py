"""The launcher's command line. Whatever can be checked before a rank starts is checked here.

As with ``python`` itself, the script or ``-m module`` ends the options, and all that follows
belongs to the program.
"""

import argparse
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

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


class _Parser(argparse.ArgumentParser):
    """Each flag's ``dest`` is a field of `LaunchOptions`, a setting, or ``hostfile``."""

    def __init__(self) -> None:
        self.flags: dict[str, argparse.Action] = {}
        """Each flag, by each of its spellings."""
        super().__init__(
            usage=SYNOPSIS,
            description="Run a Python program as the ranks of one job.",
            argument_default=argparse.SUPPRESS,
            # Without a width argparse imports shutil, and every rank would inherit that.
            formatter_class=partial(argparse.HelpFormatter, max_help_position=32, width=100),
            exit_on_error=False,
        )

    def add_argument(self, *names: str, **details: Any) -> argparse.Action:
        action = super().add_argument(*names, **details)
        self.flags |= dict.fromkeys(names, action)
        return action

    def take_flag(self, words: list[str], found: argparse.Namespace) -> None:
        """Move the first flag of ``words``, with its value, to ``found``.

        argparse gets one flag at a time. So it never sees the program's own arguments, and an
        error can quote the spelling that was typed.
        """
        name, attached, text = words.pop(0).partition("=")
        if name.startswith("-n") and name[2:].isdecimal() and not attached:
            name, attached, text = "-n", "=", name[2:]
        if name not in self.flags:
            import difflib  # Imported late: only an unknown flag needs it.

            known = [each for each in self.flags if each not in ("-h", "--help")]
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"use {', '.join(known)} or -m"
            raise ArgumentValueError(f"{name} is not an option; {hint}")
        flag = self.flags[name]
        if flag.nargs == 0:
            if attached:
                raise ArgumentValueError(f"{name}={text}: expected {name} alone, without a value")
            self.parse_args([name], found)
            return
        if not attached:
            text = words.pop(0) if words else "--"
        if text == "--":
            raise ArgumentValueError(f"{name} needs a value: {name} {flag.metavar}")
        try:
            self.parse_args([f"{name}={text}"], found)
        except argparse.ArgumentError as error:
            # The `ValueError` of a flag's type says what it wants.
            wanted = " or ".join(flag.choices) if flag.choices else error.__context__
            raise ArgumentValueError(f"{name} {text!r}: expected {wanted}") from None


def _new_parser() -> _Parser:
    parser = _Parser()

    def flag(names: str, metavar: str, dest: str, meaning: str, **details: Any) -> None:
        parser.add_argument(*names.split(), metavar=metavar, dest=dest, help=meaning, **details)

    seconds = _as_typed(config.seconds)
    flag("-n -np", "N", "ranks", "number of ranks (default 1, or one a slot)", type=_count)
    flag("--hosts", "A:N,B:N", "hosts", "hosts to run on, with their slots", action="append")
    flag("--hostfile", "FILE", "hostfile", "the same, from a file with a host a line")
    flag("--rsh", "COMMAND", "rsh", "what starts a command on a host (default ssh)", type=_command)
    flag("-x", "NAME[=VALUE]", "exported", "pass a variable to every rank", type=_variable)
    flag(
        "--transport",
        "NAMES",
        "AIOMPI_TRANSPORTS",
        "allowed transports, most preferred first (default shm, ofi on a fabric, tcp)",
        type=_as_typed(config.names),
    )
    parser.add_argument(
        "--tag-output", action="store_true", help="start each line of output with its rank"
    )
    flag(
        "--timeout",
        "S",
        "timeout",
        "after S seconds, print what each rank waits for and exit 124",
        type=_limit,
    )
    flag(
        "--stall-after",
        "S",
        "AIOMPI_STALL_AFTER",
        "print the same, and go on, when an operation has waited S seconds",
        type=seconds,
    )
    parser.add_argument("--stats", action="store_true", help="print the job's counters at its end")
    flag("--trace", "FILE", "trace", "write a timeline, which Perfetto opens", type=_trace_file)
    flag(
        "--grace",
        "S",
        "AIOMPI_GRACE",
        "seconds from passing on a signal to killing (default 10)",
        type=seconds,
    )
    flag(
        "--signal-to",
        "all|root",
        "signal_to",
        "who gets SIGINT and SIGTERM (default all)",
        choices=("all", "root"),
    )
    flag(
        "--on-failure",
        "abort|continue",
        "on_failure",
        "whether a failed rank ends the job (default abort)",
        choices=("abort", "continue"),
    )
    return parser


def parse(arguments: list[str], environ: Mapping[str, str]) -> LaunchOptions:
    """Read a command line. ``--help`` prints the usage text and exits.

    Raises:
        ArgumentValueError: A flag, a setting or the script is bad.
    """
    parser, found = _new_parser(), argparse.Namespace()
    rest, environment, fields = list(arguments), dict(environ), vars(found)
    exported = []
    while rest and rest[0].startswith("-") and rest[0] != "--" and not rest[0].startswith("-m"):
        parser.take_flag(rest, found)
        # Applied at once, so that the last flag to set a variable wins.
        if "exported" in fields:
            exported.append(_export(fields.pop("exported"), environment))
        for name in [name for name in fields if name.startswith(config.PREFIX)]:
            environment[name] = fields.pop(name)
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
