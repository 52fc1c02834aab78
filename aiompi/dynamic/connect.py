"""Connects two groups through a port: ``Accept``, ``Connect``, and the last step of ``Spawn``.

1. The ranks of each group check that they gave the same root.
2. The accepting root, the server, offers the `Credentials` of its group to the client.
3. The client announces them to its group, which stores them. It answers with its own group's.
4. If the server chooses that answer, its group stores those, and the server sends `CHOSEN`.

So no rank returns before every rank of the other group would accept its connections, and the server
waits for nothing more from a client once it has chosen it. A client that was not chosen gets the
offer of the next ``Accept``.
"""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

import msgpack

from aiompi._util.arguments import below, flag
from aiompi._util.coroutine import locked, multiphase
from aiompi.comm.communicator import Comm, Intercomm
from aiompi.comm.constructors import (
    Pending,
    Tag,
    allgather_call,
    announce_cancelled,
    call_name,
    new_context,
    new_handle,
    same_arguments_call,
)
from aiompi.comm.info import hints_of
from aiompi.core.context import Context
from aiompi.core.context_table import derive_id
from aiompi.core.futures import ignore_outcome
from aiompi.core.operation import Operation
from aiompi.core.rank import Rank
from aiompi.dynamic import ports
from aiompi.dynamic.disconnect import wait_for_disconnects
from aiompi.dynamic.own_port import SecondRank
from aiompi.dynamic.port_connection import PortConnection, PortConnectionError
from aiompi.dynamic.ports import timeout_hint
from aiompi.dynamic.remote_processes import Credentials, RemoteProcesses
from aiompi.errors import ErrorClass, MPIError
from aiompi.leaf import lock
from aiompi.transports import selection

log = logging.getLogger("aiompi")

T = TypeVar("T")
CHOSEN = True
WRONG_NAME = "the secret in the name is not that port's; give the name unchanged"
RootStep = Callable[["ConnectCall"], Coroutine[Any, Any, None]]
"""What only the root does. It ends with `accept_client` or `connect_to_server`."""


class RootWait(Operation):
    """A root's wait for the other root. Stall reports show it, and leaving the job ends it."""

    def arguments(self) -> str:
        return ""

    def describe_wait(self) -> str:
        return f"{self.describe()}, waiting for the other job"


class ConnectCall:
    """One rank's part. The root raises its error in the next phase, so that all ranks get it."""

    def __init__(
        self,
        context: Context,
        name: str,
        root: Any,
        allow_pickle: Any,
        tag: Tag,
        root_step: RootStep,
    ) -> None:
        self.context, self.name, self.root_step = context, name, root_step
        self.owner = Rank.of(context)
        self.call = call_name(name, context)
        self.handle = new_handle(context, Comm)  # otherwise it could be freed between two phases
        self.remote_processes = RemoteProcesses.of(context, self.call)
        self.root, self.allow_pickle = root, allow_pickle
        self.error_class: int = ErrorClass.PORT
        self.subject = "the port"
        self.connection: PortConnection | None = None
        self.error: MPIError | None = None
        self.announcement: list[Any] | None = None
        """What the root tells its group next: the context id, both groups, and ``extra``."""
        self.extra: Any = None
        """For ``Spawn``, the number of ranks of each command."""
        self.offer: Any = None
        """In the client: the credentials that it last announced to its group."""
        self.groups_overlap = False
        self.limit: float | None = None
        self.started_at = 0.0
        self.agree = same_arguments_call(
            context, name, tag, self._check, lambda seed, nothing: None
        )
        self.announce = allgather_call(context, name, tag, self._contribute, self._from_root)
        self.added, self.confirm = self._new_round(tag)
        # The root starts this phase early, so that it learns at once if a rank cancels or fails.
        self.finish = same_arguments_call(context, name, f"{tag!r} finished", lambda: ("", 0), max)

    def _new_round(self, tag: Tag) -> tuple[Pending[Any], Pending[Any]]:
        """The two phases that follow the announcement of another group."""
        arguments = self.context, self.name, tag
        added = same_arguments_call(*arguments, self._check_added, max)
        return added, allgather_call(*arguments, self._contribute, self._from_root)

    def start(self, body: Callable[[], Coroutine[Any, Any, T]]) -> Pending[T]:
        """The coroutine of the call, whose ``body`` awaits `run`."""
        phases = self.agree, self.announce, self.added, self.confirm, self.finish
        return multiphase(body, *phases)

    def _check(self) -> tuple[str, None]:
        self.root = below(self.context.size, self.root, f"{self.call}: root", ErrorClass.ROOT)
        self.allow_pickle = flag(self.allow_pickle, f"{self.call}: allow_pickle")
        _start_transports(self.owner)
        return f"root={self.root}", None

    def _check_added(self) -> tuple[str, int]:
        if self.error is not None:
            raise self.error
        return "", 0

    def _contribute(self, seed: int) -> Any:
        if self.error is not None:
            raise self.error
        announcement, self.announcement = self.announcement, None
        return announcement

    def _from_root(self, seed: int, announcement: list[Any]) -> Any:
        return announcement[self.root]

    async def run(self) -> Intercomm:
        """Go through the phases."""
        await self.agree
        with contextlib.ExitStack() as stack:
            stack.callback(self._close_connection)
            finish: Awaitable[Any] = self.finish
            last_phase = None
            if self.context.rank == self.root:
                finish = last_phase = asyncio.ensure_future(finish)
                stack.callback(_cancel_quietly, last_phase)
                await self._run_root_step(self.root_step(self), last_phase)
            announcement = await self.announce
            if announcement is None:
                await finish  # it has failed, which is what ended the root's step
            this_round = stack.enter_context(contextlib.ExitStack())
            while announcement is not None:
                this_round.close()
                identifier, ours, theirs, self.extra = announcement
                remote = await self._add_remote_group(ours, theirs, this_round)
                await self.added
                this_round.push(partial(self._announce_failure, identifier, remote))
                if last_phase is not None:
                    await self._run_root_step(self._confirm_to_other_root(), last_phase)
                announcement = await self._confirm(identifier, stack)
            await finish
            made = new_context(self.context, identifier, self.context.rank_map.members, remote)
        self.remote_processes.closings.cover(made)
        return new_handle(made, Intercomm)

    def _announce_failure(self, identifier: int, remote: list[int], *details: Any) -> None:
        """Have the ranks that finished revoke their result. Unconnected ones learn by a refusal."""
        context, kind = self.context, details[0]
        if kind is not None and (context.rank == self.root or not issubclass(kind, Exception)):
            peers = self.owner.connections.peers
            known = [
                each
                for each in remote
                if not self.remote_processes.is_remote(each) or (each in peers and peers[each].vc)
            ]
            announce_cancelled(context, identifier, [*context.rank_map.members, *known])

    async def _confirm(self, identifier: int, stack: contextlib.ExitStack) -> Any:
        """None if the groups are connected. Otherwise the next announcement, with new phases."""
        announcement = (
            True  # after an error too, since other ranks may have gone on to those phases
        )
        try:
            announcement = await self.confirm
            return announcement
        finally:
            if announcement is not None and not self.context.freed and self.context.engine.thread:
                self.added, self.confirm = self._new_round(f"{self.name} {identifier}")
                stack.callback(self.confirm.close)
                stack.callback(self.added.close)

    def _close_connection(self) -> None:
        if self.connection is not None:
            self.connection.close()

    async def _add_remote_group(
        self, ours: list[Any], theirs: list[Any], stack: contextlib.ExitStack
    ) -> list[int]:
        remote_processes, owner = self.remote_processes, self.owner
        remote = [Credentials(*each).process for each in theirs]
        await wait_for_disconnects(remote_processes, remote, self.name)
        unknown = set(remote) - remote_processes.credentials.keys()
        try:
            remote_processes.add(ours + theirs, () if self.allow_pickle else remote)
        except MPIError as error:
            self.error = MPIError(f"{self.call}: {error}", self.error_class)
        remote_processes.expected.update(remote)

        def stop_expecting() -> None:
            remote_processes.expected -= Counter(remote)
            for process in filter(remote_processes.is_remote, unknown - remote_processes.needed()):
                remote_processes.forget(process)

        stack.callback(stop_expecting)
        try:
            owner.connections.route(owner.peer(remote[0]))
        except MPIError as error:
            self.error = MPIError(f"{self.call}: in the other job, {error}", self.error_class)
        return remote

    async def _run_root_step(
        self, work: Coroutine[Any, Any, None], last_phase: "asyncio.Future[Any]"
    ) -> None:
        """Run ``work``, unless ``last_phase`` fails or the rank leaves first."""
        owner = self.owner
        wait = RootWait(self.context.engine, self.name, self.context.rank, 0, 0)
        task = asyncio.ensure_future(locked(work))

        def on_done(future: "asyncio.Future[Any]") -> None:
            with lock.held:
                if not wait.done and (future is task or future.cancelled() or future.exception()):
                    wait.finish(None)

        for future in task, last_phase:
            future.add_done_callback(on_done)
        owner.waits[wait] = None
        try:
            (await wait.wait()).check(None)
        finally:
            del owner.waits[wait]
            finished = task.done()
            _cancel_quietly(task)
        try:
            if finished:
                task.result()
        except PortConnectionError as error:
            self.error = MPIError(f"{self.call}: {self.subject}: {error}", self.error_class)
        except MPIError as error:
            self.error = error

    def _our_credentials(self) -> list[list[Any]]:
        return self.remote_processes.export(self.context)

    def _set_announcement(
        self, connection: PortConnection, ours: list[list[Any]], theirs: Any
    ) -> None:
        """Check the other root's credentials, and prepare to announce them."""
        members = {Credentials(*each).process for each in _checked_credentials(theirs)}
        if len(members) < len(theirs) or not members.isdisjoint(self.context.rank_map.members):
            self.groups_overlap = True
            raise PortConnectionError("a process would be in both groups")
        first = Credentials(*ours[0]), Credentials(*theirs[0])
        if connection.spans_hosts and any(each.only_on_loopback() for each in first):
            raise PortConnectionError(
                "the jobs are on different hosts; set AIOMPI_INTERFACE=all in both"
            )
        self.announcement = [derive_id(connection.nonces.hex()), ours, theirs, self.extra]

    async def accept_client(self, port: ports.Port) -> None:
        """As the server, wait for the next client that answers."""
        ours = self._our_credentials()
        while self.announcement is None:
            self.connection, theirs = await port.next_client(ours)
            try:
                self._set_announcement(self.connection, ours, theirs)
            except PortConnectionError:
                self.connection.close()

    async def connect_to_server(
        self, port_name: Any, limit: float | None, given_secret: bytes | None = None
    ) -> None:
        """As the client, get an offer from the owner of a port."""
        hosts, number, in_name = ports.parse_port_name(port_name, self.call)
        secret = in_name or ports.find_secret(given_secret, f"{self.call}: info")
        wrong_secret = WRONG_NAME if in_name else ""
        self.subject, self.limit = ports.without_secret(port_name), limit
        self.started_at = asyncio.get_running_loop().time()

        async def call() -> None:
            self.connection = await ports.connect_to_port(
                hosts, number, secret, self.owner.settings, wrong_secret
            )
            self.offer = await self.connection.receive()
            self._set_announcement(self.connection, self._our_credentials(), self.offer)

        await within(limit, call(), "nobody accepted")

    async def _confirm_to_other_root(self) -> None:
        """Tell the other root that this group has stored its credentials."""
        assert self.connection is not None
        if self.offer is not None:
            await within(
                self.limit, self._answer_offers(self.connection), "nobody accepted", self.started_at
            )
        elif self.connection.is_dead():
            raise PortConnectionError("the other side gave up or died")
        else:
            self.connection.send(CHOSEN)

    async def _answer_offers(self, connection: PortConnection) -> None:
        """Answer offers, until an answer is chosen or an offer is of another group."""
        ours, message = self._our_credentials(), self.offer
        while message == self.offer:
            connection.send(ours)
            message = await connection.receive()
        if message is not CHOSEN:
            self.offer = message
            self._set_announcement(connection, ours, message)


def _start_transports(owner: Rank) -> None:
    """Start the transports that a job of one rank did not need."""
    if owner.settings.transports or len(owner.connections.transports) > 1:
        return
    for name in ("shm", "tcp"):
        try:
            transport = selection.create(name)
            owner.connections.add_transport(transport)
        except (ImportError, OSError) as error:
            log.warning("transport %r is not available: %s", name, error)
        else:
            owner.engine.watch(transport.fileno())


def _cancel_quietly(task: "asyncio.Future[Any]") -> None:
    """Cancel a task whose outcome no longer matters."""
    task.cancel()
    ignore_outcome(task)


def _checked_credentials(message: Any) -> list[list[Any]]:
    def is_valid(each: Any) -> bool:
        fits = type(each) is list and [*map(type, each)] == [int, int, bytes, bytes, str]
        if not (fits and each[0] >= 0 and 0 <= each[1] < 1 << 31):
            return False
        return [*map(type, msgpack.unpackb(each[2]))] == [int, int, dict]

    with contextlib.suppress(ValueError, TypeError):
        if type(message) is list and message and all(map(is_valid, message)):
            return message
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
) -> Pending[Intercomm]:
    """``Accept`` or ``Connect``, as ``name`` says."""

    async def root_step(connect_call: ConnectCall) -> None:
        call = connect_call.call
        hints = hints_of(info, f"{call}: info")
        limit, secret = timeout_hint(hints, call), ports.secret_hint(hints, call)
        if name == "Connect":
            await connect_call.connect_to_server(port, limit, secret)
            return
        own = ports.find_port(connect_call.remote_processes, port, call)
        connect_call.subject = ports.without_secret(own.name)
        if secret not in (None, own.listener.secret):
            raise PortConnectionError("info has a secret that Open_port was not given")
        await within(limit, connect_call.accept_client(own), "nobody connected")

    async def body() -> Intercomm:
        try:
            return await connect_call.run()
        except MPIError:
            if not (connect_call.groups_overlap and name == "Connect" and context.size == 1):
                raise
        return await comm_connect(SecondRank.alone(context), name, port, info, root, pickle, tag)

    connect_call = ConnectCall(context, name, root, pickle, tag, root_step)
    return connect_call.start(body)
