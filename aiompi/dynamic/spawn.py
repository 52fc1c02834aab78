"""``Spawn``: the root starts a launcher, and accepts the new job on a private port.

The root holds the only write end of a pipe. When that closes, the kernel kills the launcher, and
with it the ranks. So a spawned job can't outlive the root, however the root ends.
"""

import asyncio
import contextlib
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiompi import bootstrap
from aiompi._util import syscalls
from aiompi._util.arguments import at_least, labelled, one_each
from aiompi._util.coroutine import locked
from aiompi._util.introspection import entry_point
from aiompi.bootstrap.environment import PARENT_VARIABLE, PLAIN
from aiompi.comm.communicator import Intercomm
from aiompi.comm.constructors import Pending, Tag
from aiompi.comm.info import Info, hints_of
from aiompi.config import PREFIX
from aiompi.core.context import Context
from aiompi.core.rank import Rank
from aiompi.dynamic.connect import ConnectCall, comm_connect, within
from aiompi.dynamic.port_connection import PortConnectionError
from aiompi.dynamic.ports import Port, call_on_loop, offered_addresses, timeout_hint
from aiompi.dynamic.remote_processes import LOOPBACK, RemoteProcesses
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
    for connection in filter(str.strip, hints.get("env", "").splitlines()):
        name, equals, value = connection.lstrip().partition("=")
        if not (name and equals) or "\0" in connection:
            raise _bad_hint(call, "env", connection, "give NAME=value, one on each line")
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
    if "hostfile" in hints and not os.path.exists(hints["hostfile"]):
        raise _bad_hint(call, "hostfile", hints["hostfile"], "there is no such file")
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


log = logging.getLogger("aiompi")

STOP_TIME = 3.0
"""A launcher that was told to stop kills its ranks well within this time."""


class SpawnedJob:
    """The launcher of a spawned job. It is reaped as soon as it ends."""

    def __init__(self, remote_processes: RemoteProcesses, apps: list[App], port_name: str) -> None:
        # Variables such as PYTHONPATH count only if the interpreter starts with them.
        common = set(apps[0].variables.items()).intersection(*(a.variables.items() for a in apps))
        request = json.dumps(
            {
                "port": port_name,
                "apps": [app._asdict() for app in apps],
                "exported": list(dict(common)),
            }
        )
        environment = {name: os.environ[name] for name in os.environ if not name.startswith(PREFIX)}
        environment |= remote_processes.owner.settings.variables()
        if remote_processes.addresses:  # the new job must reach the hosts that this one does
            environment[f"{PREFIX}INTERFACE"] = "all"
        for name in PLAIN:  # these describe the root's rank, not the new job
            environment.pop(name, None)
        theirs, self.kill_pipe = os.pipe()
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "aiompi.launch.spawned", str(theirs)],
                env={**environment, **dict(common), PARENT_VARIABLE: request},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs],
                process_group=0,  # an interrupt is for the parent to handle
            )
        except OSError as error:
            os.close(self.kill_pipe)
            raise PortConnectionError(f"its launcher can't be started: {error}") from None
        finally:
            os.close(theirs)
        self.owner = remote_processes.owner
        self.resources = remote_processes.resources
        self.resources[self] = self
        self.ended = asyncio.Event()
        self.warn_at: float | None = None
        self.loop = asyncio.get_running_loop()
        self.exit_watch = syscalls.ExitWatch(self.process.pid)
        self.loop.add_reader(self.exit_watch.fileno(), entry_point(self.close))

    def delays_leave(self) -> bool:
        """Whether it still runs."""
        if self.process.poll() is not None:
            return False
        now, grace = self.owner.engine.now(), self.owner.settings.grace
        if self.warn_at is None:
            self.warn_at = now + grace
        elif now > self.warn_at:
            self.warn_at = float("inf")
            log.warning(
                "rank %d is leaving, and waits for a job that it spawned (process %d)",
                *(self.owner.identity.rank, self.process.pid),
            )
        return True

    async def stop(self) -> None:
        """End the job, and wait until it is gone."""
        self.process.terminate()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ended.wait(), STOP_TIME)
        self.close()

    def close(self) -> None:
        """As `stop`, without the event loop."""
        if self.resources.pop(self, None) is None:
            return
        self.process.terminate()  # not a kill, so that it reaps its ranks
        try:
            self.process.wait(STOP_TIME)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if not call_on_loop(self.loop, self._stop_watching):
            self.close_in_child()

    def _stop_watching(self) -> None:
        self.loop.remove_reader(self.exit_watch.fileno())
        self.ended.set()
        self.close_in_child()

    def close_in_child(self) -> None:
        """Close the descriptors."""
        os.close(self.kill_pipe)
        self.exit_watch.close()

    async def fail_at_end(self) -> None:
        """Raise once the job has ended."""
        await self.ended.wait()
        code = self.process.returncode
        how = f"by {signal.strsignal(-code)}" if code < 0 else f"with status {code}"
        advice = "its standard error says why" if code else "each rank must call run, world or join"
        raise PortConnectionError(f"it ended {how} before it had joined; {advice}")


def comm_spawn(
    context: Context, name: str, app: Sequence[Any], root: Any, errcodes: Any, tag: Tag
) -> Pending[Intercomm]:
    """``Spawn`` or ``Spawn_multiple``. ``app`` has the command, args, maxprocs and info."""
    jobs: list[SpawnedJob] = []

    async def meet(connect_call: ConnectCall) -> None:
        call = connect_call.call
        apps = [checked_app(call, *app)] if name == "Spawn" else checked_apps(call, *app)
        limits = [timeout_hint(each.hints, connect_call.call) for each in apps]
        limit = min((each for each in limits if each is not None), default=None)
        connect_call.extra = [each.ranks for each in apps]
        connect_call.subject = f"the job of {', '.join(repr(_title(each)) for each in apps)}"
        remote_processes, addresses = connect_call.remote_processes, [LOOPBACK]
        if any(map(_names_other_hosts, apps)):
            remote_processes.listen_on_network()
            addresses = offered_addresses(remote_processes.owner.settings.interface or ("all",))
        try:
            port = Port(remote_processes, addresses)
        except OSError as error:
            raise PortConnectionError(f"no port can be opened for it: {error}") from None
        with contextlib.closing(port):
            jobs.append(SpawnedJob(remote_processes, apps, port.name))
            await within(
                limit,
                _unless_job_ends(connect_call.accept_client(port), jobs[0]),
                "it did not join",
            )

    async def body() -> Intercomm:
        if errcodes is not None and not isinstance(errcodes, list):
            raise ArgumentTypeError(f"{connect_call.call}: errcodes is {errcodes!r}; give a list")
        try:
            made = await connect_call.run()
        except BaseException as error:
            if jobs and not isinstance(error, GeneratorExit):
                await jobs[0].stop()
            raise
        if errcodes is not None:
            codes = [[ErrorClass.SUCCESS.value] * ranks for ranks in connect_call.extra]
            errcodes[:] = codes[0] if name == "Spawn" else codes
        return made

    connect_call = ConnectCall(context, name, root, True, tag, meet)
    connect_call.error_class = ErrorClass.SPAWN
    return connect_call.start(body)


def _names_other_hosts(app: App) -> bool:
    here = ("localhost", os.uname().nodename)
    hosts = re.sub(r":\d+", "", app.hints.get("host", "")).replace(",", " ").split()
    return "hostfile" in app.hints or any(host not in here for host in hosts)


def _title(app: App) -> str:
    return app.words[app.words[0] in ("-m", "--")]


async def _unless_job_ends(accepting: Any, job: SpawnedJob) -> None:
    """Await ``accepting``, unless the job ends first."""
    tasks = [asyncio.ensure_future(locked(each)) for each in (accepting, job.fail_at_end())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for error in [task.exception() for task in done]:
        if error is not None:
            raise error


async def connect_to_parent(owner: Rank) -> None:
    """In a rank that has just joined its job: connect to the group that spawned it."""
    group, port_name = os.environ.pop(PARENT_VARIABLE).split()
    if int(group) != os.getpgrp() or isinstance(bootstrap.current(), bootstrap.SingletonBootstrap):
        return  # only a descendant of a spawned rank
    parent = await comm_connect(owner.world, "Connect", port_name, None, 0, True, "parent")
    owner.contexts.parent = parent._context
