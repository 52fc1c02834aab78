"""The probes of `Comm`, and `Message`, the handle that a matched probe gives."""

import logging
from typing import Any

from aiompi._util.call_site import caller_site, format_site
from aiompi.comm.base import SELF, CommBase
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from aiompi.core.context import Context
from aiompi.core.operation import Operation
from aiompi.core.receive import PostedReceive, Probe, Receive
from aiompi.core.requests import Request, request_of
from aiompi.core.status import Status, check_status
from aiompi.errors import ArgumentValueError, ErrorClass

log = logging.getLogger("aiompi")


class CommProbes(CommBase):
    """The probes of `Comm`."""

    def _look(
        self, name: str, source: int, tag: int, status: Status | None
    ) -> tuple[PostedReceive, bool]:
        """Return a probe that is not posted, and True if a matching message is waiting."""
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
        """Poll once, and return True if a matching message has arrived.

        The arguments and errors are those of `Probe`. While this rank's budget for messages is
        full, a message may show only after several calls.
        """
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
        """Wait until a matching message has arrived, without receiving it.

        Another task may receive the message before this one does. `Mprobe` rules that out.

        Args:
            source: The rank that sent the message, or ``ANY_SOURCE``.
            tag: The tag that the message must have, or ``ANY_TAG``.
            status: A `Status` to fill with the message's source, tag and length.

        Returns:
            True.

        Raises:
            PeerLeftError: `source` has left the job, and none of its messages matches. A receive
                from ``ANY_SOURCE`` goes on waiting.
            ProcFailedError: `source` has died. With ``ANY_SOURCE``: some rank has died, and
                `Ack_failed` has not acknowledged that.
            RevokedError: The communicator was revoked.

        If cancelled, the message stays where it is.
        """
        probe, found = self._look("Probe", source, tag, status)
        if found:  # it must still yield at times, or a loop on it would starve the receiving task
            # Otherwise a cancellation would put back a message that is still queued.
            probe.message = None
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
        """As `Probe`.

        If cancelled, the message stays where it is.
        """
        return await self.Probe(source, tag, status)

    def _claim(self, name: str, source: int, tag: int) -> PostedReceive:
        context = self._live()
        claim = context.new_probe(PostedReceive, name, source, tag)
        context.post(context.queues, claim)
        return claim

    async def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message":
        """Wait for a matching message and claim it, so that no other receive can match it.

        The arguments and errors are those of `Probe`.

        Returns:
            The `Message`, which must then be received. For ``PROC_NULL`` it equals
            ``MESSAGE_NO_PROC``.

        If cancelled, it has claimed no message.
        """
        check_status(status)
        claim = self._claim("Mprobe", source, tag)
        (claim if claim.ready() else await claim.wait()).check(status)
        return Message(self, claim)

    async def mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message":
        """As `Mprobe`.

        If cancelled, it has claimed no message.
        """
        return await self.Mprobe(source, tag, status)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message | None":
        """Poll once, and claim a matching message if one has arrived.

        The arguments and errors are those of `Probe`.

        Returns:
            The `Message`, or None.
        """
        if not self.Iprobe(source, tag, status):
            return None
        return Message(self, self._claim("Improbe", source, tag))

    def improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message | None":
        """As `Improbe`."""
        return self.Improbe(source, tag, status)


class MessageClaim:
    """What the copies of a `Message` share. ``probe`` is None once one of them has received."""

    def __init__(self, probe: PostedReceive | None) -> None:
        self.probe = probe
        self.site = caller_site()

    def __del__(self) -> None:
        if self.probe is not None:
            log.warning(
                "the message that %s claimed at %s was never received",
                *(self.probe.describe(), format_site(self.site)),
            )


class Message:
    """A message that `Comm.Mprobe` or `Comm.Improbe` has claimed. It can be received once.

    ``Message(message)`` makes a second handle on the same message. After the receive, every handle
    is false and equals ``MESSAGE_NULL``. A message that is dropped without being received is logged
    to the ``aiompi`` logger.

    Two handles are equal if they are on the same message. ``MESSAGE_NULL`` and ``MESSAGE_NO_PROC``
    also equal every handle in their state, as in MPI.
    """

    def __init__(
        self, comm: "CommBase | Message | None" = None, claim: PostedReceive | None = None
    ) -> None:
        self._comm: CommBase | None
        self._claim: MessageClaim
        self._no_proc: bool
        if isinstance(comm, Message):
            self._comm, self._claim, self._no_proc = comm._comm, comm._claim, comm._no_proc
        else:
            self._no_proc = claim is not None and claim.peer_rank == PROC_NULL
            self._comm, self._claim = comm, MessageClaim(None if self._no_proc else claim)

    def __bool__(self) -> bool:
        return self._claim.probe is not None or self._no_proc

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Message):
            return NotImplemented
        if self._is_constant() or other._is_constant():
            return (self._no_proc and other._no_proc) or not (self or other)
        return self._claim is other._claim

    def __hash__(self) -> int:
        return id(self._claim) >> 4

    def _is_constant(self) -> bool:
        return self is MESSAGE_NULL or self is MESSAGE_NO_PROC

    def free(self) -> None:
        """Do nothing, as in mpi4py: a claimed message can only be received."""

    def _receive(self, name: str, spec: Any, as_object: bool) -> Operation:
        context: Context = self._live_context(name)
        message = None if self._claim.probe is None else self._claim.probe.message
        source, tag = (PROC_NULL, ANY_TAG) if message is None else (message.source, message.tag)
        receive: Receive = context.new_receive(name, spec, as_object, source, tag)
        if self is not MESSAGE_NO_PROC:
            self._claim.probe, self._no_proc = None, False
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
        """Receive the message into a buffer.

        Args:
            buf: A writable buffer spec; see `Comm`.
            status: A `Status` to fill with the message's source, tag and length.

        Returns:
            The message's `Status`.

        Raises:
            ValueError: The message is ``MESSAGE_NULL``, or was received already.
            MPIError: As for `Comm.Recv`.

        If cancelled, the message goes back to its communicator, where any receive can match it.
        """
        check_status(status)
        receive = self._receive("Mrecv", buf, False)
        found: Status = (receive if receive.ready() else await receive.wait()).result(status)
        return found

    async def recv(self, status: Status | None = None) -> Any:
        """Receive the message as an object, and return the object.

        `status` and the errors are those of `Recv`.

        If cancelled, the message goes back to its communicator, where any receive can match it.
        """
        check_status(status)
        receive = self._receive("mrecv", None, True)
        return (receive if receive.ready() else await receive.wait()).result(status)

    async def Irecv(self, buf: Any) -> Request:
        """Start a `Recv` into `buf`, and return a `Request` whose result is the `Status`.

        If cancelled, the message goes back to its communicator, where any receive can match it.
        """
        return await request_of(self._receive("Imrecv", buf, False))

    async def irecv(self) -> Request:
        """Start a `recv`, and return a `Request` whose result is the object.

        If cancelled, the message goes back to its communicator, where any receive can match it.
        """
        return await request_of(self._receive("imrecv", None, True))

    @classmethod
    async def Probe(
        cls,
        comm: CommProbes,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> "Message":
        """Call `Comm.Mprobe` on `comm`, with `source`, `tag` and `status`.

        If cancelled, it has claimed no message.
        """
        return await comm.Mprobe(source, tag, status)

    @classmethod
    def Iprobe(
        cls,
        comm: CommProbes,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> "Message | None":
        """Call `Comm.Improbe` on `comm`, with `source`, `tag` and `status`."""
        return comm.Improbe(source, tag, status)

    probe = Probe
    iprobe = Iprobe


MESSAGE_NULL = Message()
_alone = CommBase()
_alone._role = SELF
MESSAGE_NO_PROC = Message(_alone)
MESSAGE_NO_PROC._no_proc = True
