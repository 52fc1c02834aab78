# cython: binding=True
"""The probes of `Comm`, and `Message`, the handle that a matched probe gives."""

import logging
from collections.abc import Coroutine
from typing import Any

from aiompi._util.call_site import caller_site, format_site
from aiompi._util.handles import HandleMethods
from aiompi.comm import point_to_point
from aiompi.comm.base import SELF, CommBase
from aiompi.comm.point_to_point import CommCall
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from aiompi.core.context import Context
from aiompi.core.message import IncomingMessage
from aiompi.core.operation import NONBLOCKING, OBJECT, receive_arguments
from aiompi.core.receive import InlineReceive, PostedReceive, Probe
from aiompi.core.requests import Request
from aiompi.core.status import Status, check_status
from aiompi.datatypes.decoder import recycle_buffer
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.transports.table import POLL_IN

log = logging.getLogger("aiompi")

CLAIMS = 1
"""The mode of a matched probe."""


def look(context: Context, name: str, source: int, tag: int, status: Status | None) -> bool:
    """True if a matching message is waiting. It raises if none can come."""
    if source == PROC_NULL:
        if status is not None:
            status._reset(False)
            status.source = PROC_NULL
        return True
    message: IncomingMessage | None = context.queues.peek(source, tag)
    if message is not None:
        if status is not None:
            status._reset(False)
            status.source, status.tag, status.count = message.source, message.tag, message.size
        return True
    if context.on_wait is not None:
        context.on_wait(source)  # only a connection tells of a death in another job
    if source >= 0 and not context.peer_table.has_notices:
        context.peer_table.watch(context.targets.peer(source))
    if context.peer_table.anyone_gone:
        error = context.unmatchable_error(context.new_probe(Probe, name, source, tag))
        if error is not None:
            raise error
    return False


def probe_now(comm: CommBase, source: Any, tag: Any, status: Any, claims: bool) -> Any:
    """`Comm.Iprobe`, or if it ``claims``, `Comm.Improbe`."""
    context = comm._here()
    rank = context.check_rank("Iprobe", "source", source, True)
    number = context.check_tag("Iprobe", tag, True)
    checked = check_status(status)
    context.engine.started += 1
    if context.queues.unexpected.find(rank, number) is None:
        if rank >= 0 and not context.needs_operation(rank):
            polled = context.probe_frames(rank, number, claims, False)
            if polled.done and (polled.message is not None or not claims):
                return found_in_frame(comm, polled, "Improbe", context.rank, rank, number, checked)
        context.engine.poll_now()
    found = look(context, "Iprobe", rank, number, checked)
    if not claims:
        return found
    return claim(comm, context, "Improbe", rank, number) if found else None


def found_in_frame(
    comm: CommBase,
    polled: InlineReceive,
    name: str,
    rank: int,
    source: int,
    tag: int,
    status: Status | None,
) -> Any:
    """The result of a probe that has seen its message in a ring, or has claimed it from a frame."""
    if status is not None:
        polled.fill(status)
    message, polled.message = polled.message, None
    return True if message is None else handle_on(comm, message, name, rank, source, tag)


def run_probe(call: CommCall) -> Any:
    """The first step of `Comm.Probe` and of `Comm.Mprobe`."""
    status = None if call.status is None else check_status(call.status)
    context, name = call.comm._here(), "Mprobe" if call.mode else "Probe"
    source = context.check_rank(name, "source", call.source, True)
    tag = context.check_tag(name, call.recvtag, True)
    if context.needs_operation(source):
        arrived = source == PROC_NULL and not context.engine.must_yield()
    elif context.engine.must_yield():
        arrived = False
    else:
        context.engine.started += 1
        arrived = context.queues.unexpected.find(source, tag) is not None
        if not arrived:
            polled = context.probe_frames(source, tag, call.mode == CLAIMS, True)
            arrived = polled.done
            in_ring = arrived and context.queues.unexpected.find(source, tag) is None
            if polled.message is not None or (in_ring and not call.mode):
                return found_in_frame(call.comm, polled, name, context.rank, source, tag, status)
            if in_ring:
                context.engine.poll(POLL_IN)
    if arrived and look(context, name, source, tag, status):
        return claim(call.comm, context, name, source, tag) if call.mode else True
    later = claim_later if call.mode else probe_later
    call._inner = later(call.comm, source, tag, status)
    return None


async def probe_later(comm: CommBase, source: int, tag: int, status: Status | None) -> bool:
    """Yield at least once, until a matching message is waiting."""
    while True:  # another task may take the message before this one resumes
        context = comm._live()
        probe = context.new_probe(Probe, "Probe", source, tag)
        if look(context, "Probe", source, tag, None):
            probe.finish(None)
        else:
            context.post(context.queues, probe)
        (await probe.wait()).check(None)
        if look(comm._live(), "Probe", source, tag, status):
            return True


def claim(comm: CommBase, context: Context, name: str, source: int, tag: int) -> "Message":
    """Take the message that `look` has just found out of its queue."""
    if context.needs_operation(source):
        probe: PostedReceive = context.new_probe(PostedReceive, name, source, tag)
        context.post(context.queues, probe)
        probe.check(None)
        return handle_on(comm, probe.message, name, probe.rank, source, tag)
    message: IncomingMessage = context.queues.peek(source, tag)
    context.queues.unexpected.remove(message)
    message.refund()
    return handle_on(comm, message, name, context.rank, source, tag)


async def claim_later(comm: CommBase, source: int, tag: int, status: Status | None) -> "Message":
    """Yield at least once, until a matching message has been claimed."""
    context = comm._live()
    probe = context.new_probe(PostedReceive, "Mprobe", source, tag)
    context.post(context.queues, probe)
    (await probe.wait()).check(status)
    return handle_on(comm, probe.message, "Mprobe", probe.rank, source, tag)


class CommProbes(CommBase):
    """The probes of `Comm`."""

    def Iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        """Poll once, and return True if a matching message has arrived.

        The arguments and errors are those of `Probe`. While this rank's budget for messages is
        full, a message may show only after several calls.
        """
        found: bool = probe_now(self, source, tag, status, False)
        return found

    def iprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> bool:
        """As `Iprobe`."""
        found: bool = probe_now(self, source, tag, status, False)
        return found

    def Probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Coroutine[Any, Any, bool]:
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
        call = point_to_point.comm_call(self, "Probe", run_probe, 0)
        return call.receiving(None, source, tag, status)

    def probe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Coroutine[Any, Any, bool]:
        """As `Probe`.

        If cancelled, the message stays where it is.
        """
        call = point_to_point.comm_call(self, "probe", run_probe, 0)
        return call.receiving(None, source, tag, status)

    def Mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Coroutine[Any, Any, "Message"]:
        """Wait for a matching message and claim it, so that no other receive can match it.

        The arguments and errors are those of `Probe`.

        Returns:
            The `Message`, which must then be received. For ``PROC_NULL`` it equals
            ``MESSAGE_NO_PROC``.

        If cancelled, it has claimed no message.
        """
        call = point_to_point.comm_call(self, "Mprobe", run_probe, CLAIMS)
        return call.receiving(None, source, tag, status)

    def mprobe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Coroutine[Any, Any, "Message"]:
        """As `Mprobe`.

        If cancelled, it has claimed no message.
        """
        call = point_to_point.comm_call(self, "mprobe", run_probe, CLAIMS)
        return call.receiving(None, source, tag, status)

    def Improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message | None":
        """Poll once, and claim a matching message if one has arrived.

        The arguments and errors are those of `Probe`.

        Returns:
            The `Message`, or None.
        """
        message: Message | None = probe_now(self, source, tag, status, True)
        return message

    def improbe(
        self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> "Message | None":
        """As `Improbe`."""
        message: Message | None = probe_now(self, source, tag, status, True)
        return message


class MessageBase:
    """The first base of a compiled class must be compiled too."""


class Message(MessageBase, HandleMethods):
    """A message that `Comm.Mprobe` or `Comm.Improbe` has claimed. It can be received once.

    ``Message(message)`` makes a second handle on the same message. After the receive, every handle
    is false and equals ``MESSAGE_NULL``. A message that is dropped without being received is logged
    to the ``aiompi`` logger.

    Two handles are equal if they are on the same message. ``MESSAGE_NULL`` and ``MESSAGE_NO_PROC``
    also equal every handle in their state, as in MPI.
    """

    _comm: CommBase | None
    _message: IncomingMessage | None
    """None in a copy, and once it has been received."""
    _original: "Message | None"
    """In a copy: the handle that holds the message."""
    _no_proc: bool
    # These describe the probe.
    _name: str
    _rank: int
    _source: int
    _tag: int
    _site: Any

    def __init__(self, message: "Message | None" = None) -> None:
        self._comm = self._message = self._original = None
        self._no_proc = False
        if message is not None:
            self._copy(message)

    def _copy(self, other: "Message") -> None:
        self._comm, self._original, self._no_proc = other._comm, other._holder(), other._no_proc

    def _holder(self) -> "Message":
        return self if self._original is None else self._original

    def __del__(self) -> None:
        if self._message is not None:
            log.warning(
                "the message that %s(%s) on rank %d claimed at %s was never received",
                *(self._name, receive_arguments(self._source, self._tag), self._rank),
                format_site(self._site),
            )

    def __bool__(self) -> bool:
        return self._holder()._message is not None or self._no_proc

    def __eq__(self, other: object) -> bool:
        return self._equals(other) if isinstance(other, Message) else NotImplemented

    def _equals(self, other: "Message") -> bool:
        if self._is_constant() or other._is_constant():
            return (self._no_proc and other._no_proc) or not (self or other)
        return self._holder() is other._holder()

    def __hash__(self) -> int:
        return id(self._holder()) >> 4

    def _is_constant(self) -> bool:
        return self is MESSAGE_NULL or self is MESSAGE_NO_PROC

    def free(self) -> None:
        """Do nothing, as in mpi4py: a claimed message can only be received."""

    def _call(self, name: str, mode: int, spec: Any, status: Any) -> CommCall:
        call = point_to_point.comm_call(NO_COMM, name, run_mrecv, mode)
        return call.receiving(spec, self, None, status)

    def Recv(self, buf: Any, status: Status | None = None) -> Coroutine[Any, Any, Status]:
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
        return self._call("Recv", 0, buf, status)

    def recv(self, status: Status | None = None) -> Coroutine[Any, Any, Any]:
        """Receive the message as an object, and return the object.

        `status` and the errors are those of `Recv`.

        If cancelled, the message goes back to its communicator, where any receive can match it.
        """
        return self._call("recv", OBJECT, None, status)

    def Irecv(self, buf: Any) -> Coroutine[Any, Any, Request]:
        """Start a `Recv` into `buf`, and return a `Request` whose result is the `Status`.

        If cancelled, the message goes back to its communicator, where any receive can match it.
        """
        return self._call("Irecv", NONBLOCKING, buf, None)

    def irecv(self) -> Coroutine[Any, Any, Request]:
        """Start a `recv`, and return a `Request` whose result is the object.

        If cancelled, the message goes back to its communicator, where any receive can match it.
        """
        return self._call("irecv", OBJECT | NONBLOCKING, None, None)

    @classmethod
    def Probe(
        cls,
        comm: CommProbes,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Coroutine[Any, Any, "Message"]:
        """Call `Comm.Mprobe` on `comm`, with `source`, `tag` and `status`.

        If cancelled, it has claimed no message.
        """
        return mprobe_on(comm, "Probe", source, tag, status)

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

    @classmethod
    def probe(
        cls,
        comm: CommProbes,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Coroutine[Any, Any, "Message"]:
        """Call `Comm.mprobe` on `comm`, with `source`, `tag` and `status`.

        If cancelled, it has claimed no message.
        """
        return mprobe_on(comm, "probe", source, tag, status)

    @classmethod
    def iprobe(
        cls,
        comm: CommProbes,
        source: int = ANY_SOURCE,
        tag: int = ANY_TAG,
        status: Status | None = None,
    ) -> "Message | None":
        """Call `Comm.improbe` on `comm`, with `source`, `tag` and `status`."""
        return comm.improbe(source, tag, status)


def mprobe_on(comm: Any, name: str, source: Any, tag: Any, status: Any) -> CommCall:
    """The coroutine of `Message.Probe`."""
    if not isinstance(comm, CommBase):
        raise ArgumentTypeError(f"Message.{name}: comm is {comm!r}; give a Comm", ErrorClass.COMM)
    call = point_to_point.comm_call(comm, name, run_probe, CLAIMS)
    return call.receiving(None, source, tag, status)


def handle_on(
    comm: CommBase, message: IncomingMessage | None, name: str, rank: int, source: int, tag: int
) -> Message:
    """The handle on what a probe has claimed. A probe of ``PROC_NULL`` has no ``message``."""
    handle = Message.__new__(Message)
    handle._comm, handle._message, handle._original = comm, message, None
    handle._no_proc = message is None
    if message is not None:
        handle._name, handle._rank, handle._source, handle._tag = name, rank, source, tag
        handle._site = caller_site()
    return handle


def run_mrecv(call: CommCall) -> Any:
    """The first step of every receive of a `Message`, which is the call's ``source``."""
    status = None if call.status is None else check_status(call.status)
    handle: Message = call.source
    call.source = None
    holder = handle._holder()
    name, message = MRECV_NAMES[call.mode >> 1], holder._message
    if handle._comm is None or (message is None and not handle._no_proc):
        raise ArgumentValueError(
            f"{name}: the message is MESSAGE_NULL, or was received already", ErrorClass.REQUEST
        )
    call.comm = handle._comm
    context = call.comm._here()
    source = PROC_NULL if message is None else message.source
    buffer = context.room(name, call.recvbuf, call.mode & OBJECT != 0, source)
    blocking = not call.mode & NONBLOCKING
    if message is not None and blocking and context.receive_claimed(message, buffer):
        holder._message = None
        tag = message.tag
        message.recycle()
        recycle_buffer(buffer)
        return call.received(context, name, source, tag, status)
    receive = context.new_receive(name, buffer, source, ANY_TAG if message is None else message.tag)
    if message is None:
        handle._no_proc = handle is MESSAGE_NO_PROC
        receive.finish(None)
    else:
        holder._message = None
        receive.queues = context.queues
        receive.bind(message)
        message = None  # so that it can be used again
    if not blocking:
        return call.request_of(receive)
    value = call.result_of(receive, status)
    receive.recycle()
    return value


MRECV_NAMES = ("Mrecv", "mrecv", "Imrecv", "imrecv")
"""MPI's names, for messages. The index is made of the bits OBJECT and NONBLOCKING."""
NO_COMM = CommBase()
MESSAGE_NULL = Message()
_alone = CommBase()
_alone._role = SELF
MESSAGE_NO_PROC = handle_on(_alone, None, "", 0, PROC_NULL, ANY_TAG)
