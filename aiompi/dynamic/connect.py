"""Joins two groups whose roots meet at a port: ``Accept``, ``Connect``, and the end of ``Spawn``.

The ranks of each group agree on their root, and the accepting root offers its group's passes. The
calling root tells its group, which admits those guests, and answers with its own passes. If that
answer is chosen, the accepting group does the same, and its root says so. So no rank returns before
every rank of the other group would take its call, and once an ``Accept`` has chosen a caller it
waits for nothing more from it. A caller that was not chosen gets the offer of the next ``Accept``.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

import msgpack

from aiompi._util.arguments import below, flag
from aiompi._util.coroutine import multiphase
from aiompi.comm.communicator import Comm, Intercomm
from aiompi.comm.constructors import (
    Made,
    Tag,
    agreeing,
    announce_cancelled,
    call_on,
    gathering,
    handle_on,
    offspring,
)
from aiompi.comm.info import hints_of
from aiompi.core.context import Context, derive_id
from aiompi.core.operation import Operation
from aiompi.core.rank import Rank
from aiompi.dynamic import ports
from aiompi.dynamic.disconnect import await_partings
from aiompi.dynamic.port_connection import PortConnection, PortConnectionError
from aiompi.dynamic.remote_processes import Credentials, RemoteProcesses
from aiompi.dynamic.setup import be_reachable, time_limit
from aiompi.errors import ErrorClass, MPIError

T = TypeVar("T")
CHOSEN = True
Meet = Callable[["ConnectCall"], Coroutine[Any, Any, None]]
"""The root's part: it ends with `ConnectCall.take_caller` or `ConnectCall.call_port`."""


class RootWait(Operation):
    """A root's wait for the other root, as an operation: reports show it, and a leave ends it."""

    def arguments(self) -> str:
        return ""

    def describe_wait(self) -> str:
        return f"{self.describe()}, waiting for the other job"


class ConnectCall:
    """One rank's part. A root carries an error into the next phase, so that all ranks get it."""

    def __init__(
        self, context: Context, name: str, root: Any, allow_pickle: Any, tag: Tag, meet: Meet
    ) -> None:
        self.context, self.name, self.meet = context, name, meet
        self.owner = Rank.of(context)
        self.call = call_on(name, context)
        self.handle = handle_on(context, Comm)  # or it could be freed between two phases
        self.guests = RemoteProcesses.of(context, self.call)
        self.root, self.allow_pickle = root, allow_pickle
        self.error_class: int = ErrorClass.PORT
        self.subject = "the port"
        self.line: PortConnection | None = None
        self.error: MPIError | None = None
        self.news: list[Any] | None = None
        self.extra: Any = None
        """What the root tells its group besides."""
        self.offer: Any = None
        """In a calling root: the passes that its group has been told of."""
        self.limit: float | None = None
        self.called_at = 0.0
        self.agree = agreeing(context, name, tag, self._check, lambda seed, nothing: None)
        self.tell = gathering(context, name, tag, self._share, self._hear)
        self.admitted, self.confirm = self._admission(tag)
        # The root enters this one early, and so learns at once of a rank that gives up.
        self.finish = agreeing(context, name, f"{tag!r} finished", lambda: ("", 0), max)

    def _admission(self, tag: Tag) -> tuple[Made[Any], Made[Any]]:
        """The two phases that follow the news of another group."""
        arguments = self.context, self.name, tag
        admitted = agreeing(*arguments, self._check_admitted, max)
        return admitted, gathering(*arguments, self._share, self._hear)

    def start(self, body: Callable[[], Coroutine[Any, Any, T]]) -> Made[T]:
        """The coroutine of the call, whose ``body`` awaits `run`."""
        phases = self.agree, self.tell, self.admitted, self.confirm, self.finish
        return multiphase(body, *phases)

    def _check(self) -> tuple[str, None]:
        self.root = below(self.context.size, self.root, f"{self.call}: root", ErrorClass.ROOT)
        self.allow_pickle = flag(self.allow_pickle, f"{self.call}: allow_pickle")
        be_reachable(self.owner)
        return f"root={self.root}", None

    def _check_admitted(self) -> tuple[str, int]:
        if self.error is not None:
            raise self.error
        return "", 0

    def _share(self, seed: int) -> Any:
        if self.error is not None:
            raise self.error
        news, self.news = self.news, None
        return news

    def _hear(self, seed: int, news: list[Any]) -> Any:
        return news[self.root]

    async def run(self) -> Intercomm:
        """Go through the phases."""
        await self.agree
        with contextlib.ExitStack() as stack:
            stack.callback(self._hang_up)
            finish: Awaitable[Any] = self.finish
            vigil = None
            if self.context.rank == self.root:
                finish = vigil = asyncio.ensure_future(finish)
                stack.callback(_drop, vigil)
                await self._on_errand(self.meet(self), vigil)
            news = await self.tell
            if news is None:
                await finish  # which has failed, and so ended the root's errand
            admission = stack.enter_context(contextlib.ExitStack())
            while news is not None:
                admission.close()
                identifier, ours, theirs, self.extra = news
                remote = await self._admit(ours, theirs, admission)
                await self.admitted
                admission.push(partial(self._announce_failure, identifier, remote))
                if vigil is not None:
                    await self._on_errand(self._conclude(), vigil)
                news = await self._confirm(identifier, stack)
            await finish
            made = offspring(self.context, identifier, self.context.rank_map.members, remote)
        return handle_on(made, Intercomm)

    def _announce_failure(self, identifier: int, remote: list[int], *details: Any) -> None:
        """Others may have finished. A guest without a vc finds out when its call is refused."""
        context, kind = self.context, details[0]
        if kind is not None and (context.rank == self.root or not issubclass(kind, Exception)):
            peers = self.owner.connections.peers
            known = [
                each
                for each in remote
                if not self.guests.is_remote(each) or (each in peers and peers[each].vc)
            ]
            announce_cancelled(context, identifier, [*context.rank_map.members, *known])

    async def _confirm(self, identifier: int, stack: contextlib.ExitStack) -> Any:
        """None if the groups are joined. Or else the news of another group, with new phases."""
        news = True  # after an error too, since other ranks may have gone on to those phases
        try:
            news = await self.confirm
            return news
        finally:
            if news is not None and not self.context.freed and self.context.engine.thread:
                self.admitted, self.confirm = self._admission(f"{self.name} {identifier}")
                stack.callback(self.confirm.close)
                stack.callback(self.admitted.close)

    def _hang_up(self) -> None:
        if self.line is not None:
            self.line.close()

    async def _admit(
        self, ours: list[Any], theirs: list[Any], stack: contextlib.ExitStack
    ) -> list[int]:
        guests, owner = self.guests, self.owner
        remote = [Credentials(*each).process for each in theirs]
        await await_partings(guests, remote, self.name)
        strangers = set(remote) - guests.credentials.keys()
        guests.add(ours + theirs, () if self.allow_pickle else remote)
        guests.expected.update(remote)

        def expect_no_more() -> None:
            guests.expected -= Counter(remote)
            for process in filter(guests.is_remote, strangers - guests.needed()):
                guests.forget(process)

        stack.callback(expect_no_more)
        try:
            owner.connections.route(owner.peer(remote[0]))
        except MPIError as error:
            self.error = MPIError(f"{self.call}: in the other job, {error}", self.error_class)
        return remote

    async def _on_errand(
        self, work: Coroutine[Any, Any, None], vigil: "asyncio.Future[Any]"
    ) -> None:
        """Run ``work``, unless ``vigil`` fails or the rank leaves first."""
        owner = self.owner
        errand = RootWait(self.context.engine, self.name, self.context.rank, 0, 0)
        task = asyncio.ensure_future(work)

        def on_done(future: "asyncio.Future[Any]") -> None:
            if not errand.done and (future is task or future.cancelled() or future.exception()):
                errand.finish(None)

        for future in task, vigil:
            future.add_done_callback(on_done)
        owner.waits[errand] = None
        try:
            (await errand.wait()).check(None)
        finally:
            del owner.waits[errand]
            finished = task.done()
            _drop(task)
        try:
            if finished:
                task.result()
        except PortConnectionError as error:
            self.error = MPIError(f"{self.call}: {self.subject}: {error}", self.error_class)
        except MPIError as error:
            self.error = error

    def _our_passes(self) -> list[list[Any]]:
        return self.guests.export(self.context)

    def _note_group(self, line: PortConnection, ours: list[list[Any]], theirs: Any) -> None:
        """Make news of the other root's passes, or raise `PortConnectionError`."""
        members = {Credentials(*each).process for each in _checked(theirs)}
        if len(members) < len(theirs) or not members.isdisjoint(self.context.rank_map.members):
            raise PortConnectionError("a process would be in both groups")
        if line.spans_hosts() and any(map(_is_host_bound, (ours[0], theirs[0]))):
            raise PortConnectionError(
                "the jobs are on different hosts; set AIOMPI_INTERFACE=all in both"
            )
        self.news = [derive_id(line.nonces.hex()), ours, theirs, self.extra]

    async def take_caller(self, port: ports.Port) -> None:
        """As the root, meet the next caller that answers."""
        ours = self._our_passes()
        while self.news is None:
            self.line, theirs = await port.next_caller(ours)
            try:
                self._note_group(self.line, ours, theirs)
            except PortConnectionError:
                self.line.close()

    async def call_port(self, port_name: Any, limit: float | None) -> None:
        """As the root, get an offer from the owner of a port."""
        where = ports.parse(port_name, self.call)
        self.subject, self.limit = ports.shown(port_name), limit
        self.called_at = asyncio.get_running_loop().time()

        async def call() -> None:
            self.line = await ports.dial(*where, self.owner.settings.host_timeout)
            self.offer = await self.line.receive()
            self._note_group(self.line, self._our_passes(), self.offer)

        await within(limit, call(), "nobody accepted")

    async def _conclude(self) -> None:
        """As the root, tell the other one that this group has admitted its guests."""
        assert self.line is not None
        if self.offer is not None:
            await within(self.limit, self._be_chosen(self.line), "nobody accepted", self.called_at)
        elif self.line.is_dead():
            raise PortConnectionError("the other side gave up or died")
        else:
            self.line.send(CHOSEN)

    async def _be_chosen(self, line: PortConnection) -> None:
        """Answer offers, until an answer is chosen or an offer is of another group."""
        ours, letter = self._our_passes(), self.offer
        while letter == self.offer:
            line.send(ours)
            letter = await line.receive()
        if letter is not CHOSEN:
            self.offer = letter
            self._note_group(line, ours, letter)


def _drop(task: "asyncio.Future[Any]") -> None:
    """Cancel a task whose outcome no longer matters."""
    task.cancel()
    task.add_done_callback(lambda task: task.cancelled() or task.exception())


def _is_host_bound(fields: list[Any]) -> bool:
    """Whether the owner of a pass listens only on loopback."""
    tcp = msgpack.unpackb(Credentials(*fields).card)[2].get("tcp")
    return tcp is not None and tcp["host"] == ports.LOOPBACK


def _checked(letter: Any) -> list[list[Any]]:
    def is_pass(each: Any) -> bool:
        fits = type(each) is list and [*map(type, each)] == [int, int, bytes, bytes, str]
        if not (fits and each[0] >= 0 and 0 <= each[1] < 1 << 31):
            return False
        return [*map(type, msgpack.unpackb(each[2]))] == [int, int, dict]

    with contextlib.suppress(ValueError, TypeError):
        if type(letter) is list and letter and all(map(is_pass, letter)):
            return letter
    raise PortConnectionError("the other side sent something other than its group")


async def within(
    seconds: float | None, work: Awaitable[None], otherwise: str, since: float | None = None
) -> None:
    """Await ``work``, or raise a `PortConnectionError` that says ``otherwise``."""
    start = asyncio.get_running_loop().time() if since is None else since
    try:
        async with asyncio.timeout_at(None if seconds is None else start + seconds):
            await work
    except TimeoutError:
        raise PortConnectionError(f"{otherwise} within {seconds:g} s") from None


def comm_connect(
    context: Context, name: str, port: Any, info: Any, root: Any, pickle: Any, tag: Tag
) -> Made[Intercomm]:
    """``Accept`` or ``Connect``, as ``name`` says."""

    async def meet(joining: ConnectCall) -> None:
        limit = time_limit(hints_of(info, f"{joining.call}: info"), joining.call)
        if name == "Connect":
            await joining.call_port(port, limit)
        else:
            own = ports.own_port(joining.guests, port, joining.call)
            joining.subject = ports.shown(own.name)
            await within(limit, joining.take_caller(own), "nobody connected")

    joining = ConnectCall(context, name, root, pickle, tag, meet)
    return joining.start(joining.run)
