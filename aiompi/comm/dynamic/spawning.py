"""``Spawn``: the root starts a launcher of its own, and accepts the new job at a private port.

The root holds the only writing end of a pipe, at whose close the kernel kills that launcher, and
with it the ranks. So a spawned job can't outlive the root, however that ends.
"""

import asyncio
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from aiompi import bootstrap, syscalls
from aiompi.bootstrap.environment import PLAIN
from aiompi.comm.communicator import Intercomm
from aiompi.comm.dynamic.commands import App, checked_app, checked_apps
from aiompi.comm.dynamic.hosting import time_limit
from aiompi.comm.dynamic.joining import Joining, connect, within
from aiompi.comm.dynamic.lines import LineError
from aiompi.comm.dynamic.ports import Port
from aiompi.comm.jobs import PARENT_VARIABLE
from aiompi.comm.making import Made, Tag
from aiompi.config import PREFIX
from aiompi.core.context import Context
from aiompi.core.guests import Guests
from aiompi.core.rank import Rank
from aiompi.errors import ArgumentTypeError, ErrorClass

log = logging.getLogger("aiompi")

STOP_TIME = 3.0
"""A launcher that was told to stop kills its ranks well within this time."""


class SpawnedJob:
    """The launcher of a spawned job. It is reaped as soon as it ends."""

    def __init__(self, guests: Guests, apps: list[App], port_name: str) -> None:
        # Variables such as PYTHONPATH count only if the interpreter starts with them.
        common = set(apps[0].variables.items()).intersection(*(a.variables.items() for a in apps))
        order = json.dumps({"port": port_name, "apps": [app._asdict() for app in apps]})
        environment = {name: os.environ[name] for name in os.environ if not name.startswith(PREFIX)}
        environment |= guests.owner.settings.variables()
        for name in PLAIN:  # the root's place is not the job's
            environment.pop(name, None)
        theirs, self.lifeline = os.pipe()
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "aiompi.launch.spawned", str(theirs)],
                env={**environment, **dict(common), PARENT_VARIABLE: order},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs],
                process_group=0,  # an interrupt is for the parent to handle
            )
        except OSError as error:
            os.close(self.lifeline)
            raise LineError(f"its launcher can't be started: {error}") from None
        finally:
            os.close(theirs)
        self.owner = guests.owner
        self.ties = guests.ties
        self.ties[self] = self
        self.ended = asyncio.Event()
        self.complain_at: float | None = None
        self.loop = asyncio.get_running_loop()
        self.exit_watch = syscalls.ExitWatch(self.process.pid)
        self.loop.add_reader(self.exit_watch.fileno(), self.close)

    def holds_up_leave(self) -> bool:
        """Whether it still runs."""
        if self.process.poll() is not None:
            return False
        now, grace = self.owner.engine.now(), self.owner.settings.grace
        if self.complain_at is None:
            self.complain_at = now + grace
        elif now > self.complain_at:
            self.complain_at = float("inf")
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
        if self.ties.pop(self, None) is None:
            return
        self.process.terminate()  # not a kill, so that it reaps its ranks
        try:
            self.process.wait(STOP_TIME)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if not self.loop.is_closed():
            self.loop.remove_reader(self.exit_watch.fileno())
            self.ended.set()
        self.disown()

    def disown(self) -> None:
        """Close the descriptors."""
        os.close(self.lifeline)
        self.exit_watch.close()

    async def fail_at_end(self) -> None:
        """Raise once the job has ended."""
        await self.ended.wait()
        code = self.process.returncode
        how = f"by {signal.strsignal(-code)}" if code < 0 else f"with status {code}"
        advice = "its standard error says why" if code else "each rank must call run, world or join"
        raise LineError(f"it ended {how} before it had joined; {advice}")


def _spawning(
    context: Context,
    name: str,
    check: Callable[[str], list[App]],
    root: Any,
    errcodes: Any,
    tag: Tag,
) -> Made[Intercomm]:
    jobs: list[SpawnedJob] = []

    async def meet(joining: Joining) -> None:
        apps = check(joining.call)
        limits = [time_limit(app.hints, joining.call) for app in apps]
        limit = min((each for each in limits if each is not None), default=None)
        joining.extra = [app.ranks for app in apps]
        joining.subject = f"the job of {', '.join(repr(_title(app)) for app in apps)}"
        try:
            port = Port(joining.guests)
        except OSError as error:
            raise LineError(f"no port can be opened for it: {error}") from None
        with contextlib.closing(port):
            jobs.append(SpawnedJob(joining.guests, apps, port.name))
            await within(limit, _first(joining.take_caller(port), jobs[0]), "it did not join")

    async def body() -> Intercomm:
        if errcodes is not None and not isinstance(errcodes, list):
            raise ArgumentTypeError(f"{joining.call}: errcodes is {errcodes!r}; give a list")
        try:
            made = await joining.run()
        except BaseException as error:
            if jobs and not isinstance(error, GeneratorExit):
                await jobs[0].stop()
            raise
        if errcodes is not None:
            codes = [[ErrorClass.SUCCESS.value] * ranks for ranks in joining.extra]
            errcodes[:] = codes[0] if name == "Spawn" else codes
        return made

    joining = Joining(context, name, root, True, tag, meet)
    joining.error_class = ErrorClass.SPAWN
    return joining.start(body)


def _title(app: App) -> str:
    return app.words[app.words[0] in ("-m", "--")]


async def _first(meeting: Any, job: SpawnedJob) -> None:
    """Await ``meeting``, unless the job ends first."""
    tasks = [asyncio.ensure_future(each) for each in (meeting, job.fail_at_end())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    for error in [task.exception() for task in done]:
        if error is not None:
            raise error


def spawn(
    context: Context, arguments: tuple[Any, ...], root: Any, errcodes: Any, tag: Tag
) -> Made[Intercomm]:
    """``Intracomm.Spawn``."""
    return _spawning(
        context, "Spawn", lambda call: [checked_app(call, *arguments)], root, errcodes, tag
    )


def spawn_multiple(
    context: Context, arguments: tuple[Any, ...], root: Any, errcodes: Any, tag: Tag
) -> Made[Intercomm]:
    """``Intracomm.Spawn_multiple``."""
    return _spawning(
        context, "Spawn_multiple", lambda call: checked_apps(call, *arguments), root, errcodes, tag
    )


async def meet_parent(owner: Rank) -> None:
    """In a rank that has just joined its job: connect to the group that spawned it."""
    group, appnum, port_name = os.environ.pop(PARENT_VARIABLE).split()
    if int(group) != os.getpgrp() or isinstance(bootstrap.current(), bootstrap.Singleton):
        return  # only a descendant of a spawned rank
    owner.appnum = int(appnum)
    parent = await connect(owner.world, port_name, None, 0, True, "parent")
    assert owner.guests is not None
    owner.guests.parent = parent._context
