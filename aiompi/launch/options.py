"""The launcher's command line. Whatever can be checked before a rank starts is checked here.

As with ``python`` itself, the program ends the options, and all that follows belongs to it, up to a
``:`` that starts the next command. As with ``mpiexec``, a flag may have one dash or two.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from aiompi import __version__, config
from aiompi.errors import ArgumentValueError
from aiompi.launch.apps import PYTHON_KINDS, App, RankSetup, check_size, python_program
from aiompi.transports.selection import check_names

SYNOPSIS = "aiompirun [options] (script.py | -m module | -c code | command) [args...] [: ...]"
RSH_VARIABLE = "_AIOMPI_RSH"
"""The value of ``--rsh``, for the jobs that a rank spawns."""
DEFAULT_FANOUT = 32


class LaunchOptions(NamedTuple):
    """A job, as it was asked for."""

    setup: RankSetup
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
    fanout: int = 0
    """The most hosts that one process logs in to, or 0 for the default."""
    exported: tuple[str, ...] = ()
    """The variables that ``-x`` passes to other hosts."""
    stall_after: float = 0
    stats: bool = False
    trace: str | None = None
    outfile: str = ""
    """The file for each rank's standard output, as a pattern of MPICH's."""
    errfile: str = ""
    copy_output: bool = False
    """Whether output that goes to a file is also shown."""

    @property
    def program(self) -> list[str]:
        """The words of the first command."""
        return self.setup.apps[0].words

    def tag(self, rank: int) -> bytes:
        """What starts each line of the output of ``rank``."""
        return f"[{rank}] ".encode() if self.tag_output else b""


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("a number of ranks, 1 or more")
    return int(text)


def _fanout(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise ValueError("a number of hosts, 2 or more")
    return int(text)


def _limit(text: str) -> float:
    if config.seconds(text) == 0:
        raise ValueError("a number of seconds above 0")
    return float(text)


def split_command(text: str) -> tuple[str, ...]:
    """The words of ``--rsh``."""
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


def _assignment(text: str) -> str:
    if not text.partition("=")[0].isidentifier():
        raise ValueError("NAME VALUE or NAME=value")
    return text


def _stdin_rank(text: str) -> int:
    if not (text.isdecimal() or text == "none"):
        raise ValueError("a rank, or none")
    return -1 if text == "none" else int(text)


def _policy(text: str) -> str:
    from aiompi.launch.binding import parse_policy  # Imported late: most jobs are not bound.

    parse_policy(text)
    return text


def _path(text: str) -> str:
    if not text or text.startswith("-") or text.endswith(".py"):
        raise ValueError("a place to write, and then the program")
    return text


def _output(text: str) -> dict[str, object]:
    from aiompi.launch.output_files import parse_directives

    return parse_directives(text)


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
    """A field of `LaunchOptions` or `RankSetup`, a setting, or a key that `parse` knows."""
    meaning: str
    convert: Callable[[str], object] = str
    """Its `ValueError` says what it wants."""


_FLAGS = (
    _Flag("-n -np", "N", "ranks", "number of ranks (default 1, or one a slot)", _count),
    _Flag("--hosts -host -H", "A:N,B:N", "hosts", "hosts to run on, with their slots"),
    _Flag("--hostfile -machinefile -f", "FILE", "hostfile", "the same, with a host a line"),
    _Flag("-ppn --npernode -N", "N", "per_host", "give every host N slots", _count),
    _Flag(
        "--rsh", "COMMAND", "rsh", "what starts a command on a host (default ssh)", split_command
    ),
    _Flag(
        "--fanout",
        "N",
        "fanout",
        f"the most hosts that one host logs in to (default {DEFAULT_FANOUT})",
        _fanout,
    ),
    _Flag("-wdir -wd", "DIR", "directory", "working directory of this command"),
    _Flag("-x", "NAME[=VALUE]", "exported", "pass a variable to every rank", _variable),
    _Flag("-genv", "NAME VALUE", "genv", "set a variable for every rank", _assignment),
    _Flag("-env", "NAME VALUE", "env", "set a variable for this command", _assignment),
    _Flag(
        "--bind-to",
        "LEVEL",
        "bind_to",
        "bind each rank to a hwthread, core, l3cache, numa, socket or node (default none)",
        _policy,
    ),
    _Flag("--map-by", "LEVEL", "map_by", "deal the ranks out over that level", _policy),
    _Flag("--report-bindings", "", "report_bindings", "print the CPUs of each rank"),
    _Flag("--oversubscribe", "", "", "accepted; there may always be more ranks than cores"),
    _Flag("--use-hwthread-cpus", "", "", "accepted; --bind-to hwthread binds to them"),
    _Flag("--allow-run-as-root", "", "", "accepted; root may always run a job"),
    _Flag(
        "--transport",
        "NAMES",
        "AIOMPI_TRANSPORTS",
        "allowed transports, most preferred first (default shm, ofi on a fabric, tcp)",
        _as_typed(config.names),
    ),
    _Flag("--mpi4py", "", "AIOMPI_MPI4PY", "run an mpi4py program: `import mpi4py` gives aiompi's"),
    _Flag("--stdin", "RANK|none", "stdin", "who gets standard input (default 0)", _stdin_rank),
    _Flag("--tag-output -l -prepend-rank", "", "tag_output", "start each line with its rank"),
    _Flag(
        "-outfile-pattern", "FILE", "outfile", "write standard output there; %%r is the rank", _path
    ),
    _Flag("-errfile-pattern", "FILE", "errfile", "the same for standard error", _path),
    _Flag("--output", "dir=DIR", "output", "write both to files under DIR", _output),
    _Flag(
        "--output-filename",
        "NAME",
        "output",
        "write both to files whose names start with NAME",
        lambda text: _output(f"file={_path(text)}"),
    ),
    _Flag("--profile", "DIR", "profile", "write a cProfile file for each rank", _path),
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
    _Flag("--version -V", "", "version", "print aiompi's version and exit"),
)


_BY_NAME = {name.lstrip("-"): flag for flag in _FLAGS for name in flag.names.split()}
_BY_NAME["c"] = _BY_NAME["n"]  # Open MPI's `-c 4`
_OF_ONE_COMMAND = ("ranks", "hosts", "hostfile", "per_host", "directory")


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
    flag = _BY_NAME.get(name.removeprefix("-").removeprefix("-"))
    if flag is None and name not in ("-h", "-help", "--help"):
        import difflib  # Imported late: only an unknown flag needs it.

        known = [each for flag in _FLAGS for each in flag.names.split()]
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"use {', '.join(known)} or -m"
        if name.endswith("mca"):
            hint = "aiompi has --transport and AIOMPI_* settings in place of MCA parameters"
        elif name.lstrip("-") in ("rankfile", "rf"):
            hint = "aiompi has --hostfile, --map-by and --bind-to in place of a rankfile"
        raise ArgumentValueError(f"{name} is not an option; {hint}")
    if flag is None or not flag.metavar:
        if attached:
            raise ArgumentValueError(f"{name}={text}: expected {name} alone, without a value")
        if flag is None:
            _exit_with_help()
        if flag.field == "version":
            print(f"aiompirun (aiompi) {__version__}")
            raise SystemExit
        return flag.field, True
    if not attached:
        text = words.pop(0) if words else "--"
    if flag.metavar == "NAME VALUE" and "=" not in text:
        text = f"{text}={words.pop(0)}" if words else "--"
    if text == "--":
        raise ArgumentValueError(f"{name} needs a value: {name} {flag.metavar}")
    try:
        return flag.field, flag.convert(text)
    except ValueError as wanted:
        raise ArgumentValueError(f"{name} {text!r}: expected {wanted}") from None


def _starts_with_flag(words: list[str]) -> bool:
    if not words or words[0] == "--" or not words[0].startswith("-"):
        return False
    if words[0] == "-c":
        return len(words) > 1 and words[1].isdecimal()
    # `-mtool` is a module, but `-map-by` is not, and neither is Open MPI's `-mca`.
    name = words[0][1:].partition("=")[0]
    return not name.startswith("m") or name in _BY_NAME or name == "mca"


def parse(arguments: list[str], environ: Mapping[str, str]) -> LaunchOptions:
    """Read a command line. ``--help`` and ``--version`` print their text and exit.

    Raises:
        ArgumentValueError: A flag, a setting or a program is bad.
    """
    rest, environment = list(arguments), dict(environ)
    fields: dict[str, Any] = {}
    exported: list[str] = []
    commands: list[dict[str, Any]] = []
    while True:
        command: dict[str, Any] = {"variables": {}}
        while _starts_with_flag(rest):
            field, value = _take_flag(rest)
            if field == "env" or (field == "exported" and commands):
                own = environment.copy()
                name = _export(value, own)
                command["variables"][name] = own[name]
            elif field in ("exported", "genv"):
                exported.append(_export(value, environment))
            elif field.startswith(config.PREFIX):
                environment[field] = "1" if value is True else value
            elif field == "hosts":
                command[field] = f"{command[field]},{value}" if field in command else value
            elif field == "output":
                fields.update(value)
            elif field:
                (command if field in _OF_ONE_COMMAND else fields)[field] = value
        end = rest.index(":") if ":" in rest else len(rest)
        commands.append(command | {"words": rest[:end]})
        if end == len(rest):
            break
        del rest[: end + 1]
    hosts: tuple[str, ...] = ()
    if "map_by" in fields or any(
        each.keys() & {"hosts", "hostfile", "per_host"} for each in commands
    ):
        from aiompi.launch.hosts import place_ranks  # Imported late: most jobs don't need it.

        hosts = place_ranks(commands, fields.get("map_by", ""))
    apps = [_app(command, environment) for command in commands]
    of_ranks = {name: fields.pop(name) for name in RankSetup._fields if name in fields}
    fields.update(ranks=sum(app.ranks for app in apps), hosts=hosts, exported=tuple(exported))
    setup = _checked_setup(RankSetup(apps, **of_ranks), fields["ranks"])
    for app in apps:
        if app.variables:
            _check_settings(environment | app.variables)
    settings = _check_settings(environment)
    options = LaunchOptions(setup, environment, settings.grace, **fields)
    if "rsh" in fields:
        import shlex

        environment[RSH_VARIABLE] = shlex.join(options.rsh)
    return options._replace(stall_after=settings.stall_after)


def _check_settings(environment: Mapping[str, str]) -> config.Settings:
    settings = config.Settings.from_environment(environment)
    check_names(settings.transports)
    if settings.algorithms:
        from aiompi.collectives.selection import parse_forced  # It brings in numpy.

        parse_forced(settings.algorithms)
    return settings


def _app(command: dict[str, Any], environment: dict[str, str]) -> App:
    if command["words"] in ([], ["--"]):
        raise ArgumentValueError(f"no program to run; usage: {SYNOPSIS}")
    given, variables = command.get("directory"), command["variables"]
    if given is not None and not os.path.isdir(given):
        raise ArgumentValueError(f"-wdir {given!r}: no such directory")
    directory = os.path.abspath(given or ".")
    words = command["words"]
    python: list[str] = []
    if words[0].startswith(("-m", "-c")):
        words = python_program(words, directory)
    elif words[0].endswith(".py") and os.path.exists(os.path.join(directory, words[0])):
        words = ["--", *words]
    else:
        from aiompi.launch.commands import find_program  # Imported late, as the ranks inherit it.

        words, python = find_program(words, directory, environment | variables)
    return App(words, python, command.get("ranks", 1), directory if given else "", variables)


def _checked_setup(setup: RankSetup, ranks: int) -> RankSetup:
    check_size(ranks)
    if setup.stdin >= ranks:
        raise ArgumentValueError(f"--stdin {setup.stdin}: the job's last rank is {ranks - 1}")
    if not setup.profile:
        return setup
    for app in setup.apps:
        if app.words[0] not in PYTHON_KINDS:
            raise ArgumentValueError(f"--profile: {app.words[0]} is not a Python program")
    try:
        os.makedirs(setup.profile, exist_ok=True)
    except OSError as error:
        raise ArgumentValueError(f"--profile {setup.profile!r}: {error.strerror}") from None
    return setup._replace(profile=os.path.abspath(setup.profile))


def _export(text: str, environment: dict[str, str]) -> str:
    """Apply ``-x text``, and return the variable's name."""
    name, given, value = text.partition("=")
    if given:
        environment[name] = value
    elif name not in environment:
        raise ArgumentValueError(f"-x {name}: no such variable; export it, or give -x {name}=value")
    return name
