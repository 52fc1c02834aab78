"""The probes of `Comm`, and `Message`, the handle that a matched probe gives."""

import logging
from typing import Any

from aiompi.comm.base import SELF, CommBase
from aiompi.core.call_site import caller_site, format_site
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from aiompi.core.context import Context
from aiompi.core.operation import Operation
from aiompi.core.receive import PostedReceive, Probe, Receive
from aiompi.core.requests import Request, request_of
from aiompi.core.status import Status, check_status
from aiompi.errors import ArgumentValueError, ErrorClass

log = logging.getLogger("aiompi")


class CommProbes(CommBase):
    """A probe for a rank that is gone, and has nothing waiting, raises as a receive would."""

    def _look(
        self, name: str, source: int, tag: int, status: Status | None
    ) -> tuple[PostedReceive, bool]:
        """A probe that is not posted, and whether a message for it waits already."""
        check_status(status)
        context = self._live()
        probe = context.new_probe(Probe, name, source, tag)
        probe.message = context.peek(probe)
        if probe.message is None and probe.peer_rank != PROC_NULL:
            if context.on_wait is not None:
                context.on_wait(
                    probe.peer_rank
                )  # only a connection tells of a death in another job
            if probe.peer_rank >= 0 and not context.peer_table.has_notices:
                context.peer_table.watch(context.targets.peer(probe.peer_rank))
            if (error := context.unmatchable_error(probe)) is not None:
                raise error
            return probe, False
        if status is not None:
            probe.fill(status)
        return probe, True

    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        """Poll once, and say whether a matching message waits."""
        self._live().engine.poll_now()
        return self._look("Iprobe", source, tag, status)[1]

    def iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        """As `Iprobe`."""
        return self.Iprobe(source, tag, status)

    async def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        """Wait until a matching message waits, and return True. Cancelling it loses nothing."""
        probe, found = self._look("Probe", source, tag, status)
        if found:  # it still yields when its turn is over, or a loop on it would starve the taker
            probe.message = None  # which a cancellation would put back, though it was never taken
            probe.finish(None)
        while True:  # another task may take the message before this one resumes
            if not found:
                context = self._live()
                context.post(context.queues, probe)
            (probe if probe.ready() else await probe.wait()).check(None)
            probe, found = self._look("Probe", source, tag, status)
            if found:
                return True

    async def probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        """As `Probe`."""
        return await self.Probe(source, tag, status)

    def _claim(self, name: str, source: int, tag: int) -> PostedReceive:
        context = self._live()
        claim = context.new_probe(PostedReceive, name, source, tag)
        context.post(context.queues, claim)
        return claim

    async def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message":
        """Wait for a matching message and claim it. Cancelled, it has claimed nothing."""
        check_status(status)
        claim = self._claim("Mprobe", source, tag)
        (claim if claim.ready() else await claim.wait()).check(status)
        return Message(self, claim)

    async def mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message":
        """As `Mprobe`."""
        return await self.Mprobe(source, tag, status)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message | None":
        """Poll once, and claim a matching message if one waits."""
        if not self.Iprobe(source, tag, status):
            return None
        return Message(self, self._claim("Improbe", source, tag))

    def improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message | None":
        """As `Improbe`."""
        return self.Improbe(source, tag, status)


class Claim:
    """What the copies of a `Message` share. ``posting`` is None once one of them has received."""

    def __init__(self, posting: PostedReceive | None) -> None:
        self.posting = posting
        self.site = caller_site()

    def __del__(self) -> None:
        if self.posting is not None:
            log.warning(
                "the message that %s claimed at %s was never received",
                *(self.posting.describe(), format_site(self.site)),
            )


class Message:
    """A claimed message, which only this handle or a copy of it can receive, once.

    If that receive is cancelled, the message returns to its communicator, as any receive's does.
    """

    def __init__(
        self, comm: "CommBase | Message | None" = None, claim: PostedReceive | None = None
    ) -> None:
        self._comm: CommBase | None
        self._claim: Claim
        self._no_proc: bool
        if isinstance(comm, Message):
            self._comm, self._claim, self._no_proc = comm._comm, comm._claim, comm._no_proc
        else:
            self._no_proc = claim is not None and claim.peer_rank == PROC_NULL
            self._comm, self._claim = comm, Claim(None if self._no_proc else claim)

    def __bool__(self) -> bool:
        return self._claim.posting is not None or self._no_proc

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message):
            return NotImplemented
        same = self._claim is other._claim and self._claim.posting is not None
        return same or (self._no_proc and other._no_proc) or not (self or other)

    def __hash__(self) -> int:
        return id(self._claim) >> 4

    def free(self) -> None:
        """Do nothing, as in mpi4py: a claimed message can only be received."""

    def _receive(self, name: str, spec: Any, as_object: bool) -> Operation:
        context: Context = self._live_context(name)
        message = None if self._claim.posting is None else self._claim.posting.message
        source, tag = (PROC_NULL, ANY_TAG) if message is None else (message.source, message.tag)
        receive: Receive = context.new_receive(name, spec, as_object, source, tag)
        if self is not MESSAGE_NO_PROC:
            self._claim.posting, self._no_proc = None, False
        if message is None:
            receive.finish(None)
        else:
            receive.queues = context.queues
            receive.bind(message)
        return receive

    def _live_context(self, name: str) -> Context:
        if not self or self._comm is None:
            raise ArgumentValueError(
                f"{name}: the message is MESSAGE_NULL, or was received already", ErrorClass.REQUEST
            )
        return self._comm._live()

    async def Recv(self, buf: Any, status: Status | None = None) -> Status:
        """Receive the message into a buffer, and return its `Status`."""
        check_status(status)
        receive = self._receive("Mrecv", buf, False)
        found: Status = (receive if receive.ready() else await receive.wait()).result(status)
        return found

    async def recv(self, status: Status | None = None) -> Any:
        """Receive the message as an object."""
        check_status(status)
        receive = self._receive("mrecv", None, True)
        return (receive if receive.ready() else await receive.wait()).result(status)

    async def Irecv(self, buf: Any) -> Request:
        """Start to receive the message into a buffer."""
        return await request_of(self._receive("Imrecv", buf, False))

    async def irecv(self) -> Request:
        """Start to receive the message as an object."""
        return await request_of(self._receive("imrecv", None, True))

    @classmethod
    async def Probe(
        cls,
        comm: CommProbes,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> "Message":
        """``comm.Mprobe(...)``."""
        return await comm.Mprobe(source, tag, status)

    @classmethod
    def Iprobe(
        cls,
        comm: CommProbes,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> "Message | None":
        """``comm.Improbe(...)``."""
        return comm.Improbe(source, tag, status)

    probe = Probe
    iprobe = Iprobe


MESSAGE_NULL = Message()
_alone = CommBase()
_alone._role = SELF
MESSAGE_NO_PROC = Message(_alone)
MESSAGE_NO_PROC._no_proc = True
