"""`Send`: one outgoing message and its state. `aiompi.core.send_queue` moves it.

=========  =========================================  ====================================
``state``  meaning                                    next
=========  =========================================  ====================================
NEW        Not started.                               QUEUED (`enqueue`), UNSENT (`end`)
QUEUED     Its envelope waits in this process.        IN_FLIGHT (`on_envelope_sent`),
                                                      UNSENT (`end`)
IN_FLIGHT  Its envelope was sent, and its payload is  DELIVERED or LOST (`end`),
           still needed, or an answer is.             UNSENT (`on_dropped`)
UNSENT     It will never be received.
DELIVERED  It needs nothing more from this process.
LOST       It failed after its envelope was sent.
=========  =========================================  ====================================

``state`` is about the message, and ``done`` about the caller. A send that is cancelled or buffered
while IN_FLIGHT is done as soon as it has a private copy of its payload, and is still delivered.
Only MPI's ``Cancel`` of a synchronous send asks the receiver to drop the message.
"""

import logging
from collections.abc import Callable
from typing import Any

from aiompi._util.free_list import FreeList
from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, IDLE, WORKED
from aiompi.core.wire import CANCEL, SYNCHRONOUS, FrameWriter
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.errors import PeerLeftError
from aiompi.leaf import objects
from aiompi.leaf.blocking import in_call
from aiompi.transports.table import DirectCopy

NEW, UNSENT, QUEUED, IN_FLIGHT, DELIVERED, LOST = range(6)
FREE_SENDS = FreeList()
STANDARD_SENDS = {"send", "Send", "isend", "Isend"}
LARGEST_EAGER = 1 << 16
log = logging.getLogger("aiompi")


class Send(Operation):
    """One message on its way to ``peer_rank``."""

    state: int
    writer: FrameWriter
    payload: Buffer
    context: int
    flags: int
    detail: int
    count: int
    token: int
    position: int
    """How many bytes of the payload the transport has taken."""
    prefers_frames: bool
    """True if DATA frames are faster for it than a direct copy on one host."""
    free_rts: bool
    """True if its RTS counts against `FREE_RTS`."""
    buffered: bool
    """True if its caller is told that it is complete before the message is delivered."""
    cancel_requested: bool
    """True once a CANCEL frame has been sent for it."""
    consumed: bool
    copy: DirectCopy | None
    payload_copy: "PayloadCopy | None"
    leave_backlog: "Callable[[Send], None] | None"
    """Set while it waits in a backlog."""

    def prepare(self, context: int, payload: Buffer, flags: int) -> None:
        """Say what to send. A collective then changes ``detail`` and ``count``."""
        self.state = NEW
        self.context = context
        self.payload = payload
        self.nbytes = payload.size
        self.flags = flags
        self.detail = payload.shape
        self.count = self.token = self.position = 0
        self.prefers_frames = self.free_rts = False
        self.buffered = self.cancel_requested = self.consumed = False
        self.copy = self.payload_copy = self.leave_backlog = None

    def arguments(self) -> str:
        return f"dest={self.peer_rank}, tag={self.tag}"

    def is_active(self) -> bool:
        """True while the payload is needed, even if the caller has cancelled the send."""
        return self.state in (QUEUED, IN_FLIGHT)

    def is_envelope_sent(self) -> bool:
        """True if the receiver has the envelope, or will get it."""
        return self.state >= IN_FLIGHT

    def is_delivered(self) -> bool:
        """True if the whole message has left this process."""
        return self.state == DELIVERED

    def enqueue(self, writer: FrameWriter) -> None:
        """A send queue has accepted it."""
        self.writer = writer
        self.state = QUEUED

    def on_envelope_sent(self) -> None:
        """The transport has taken its EAGER or RTS frame."""
        if self.state == QUEUED:
            self.state = IN_FLIGHT

    def on_dropped(self) -> None:
        """The receiver has dropped the message, as a CANCEL frame asked."""
        self.cancelled = True
        if self.state == IN_FLIGHT:
            self.state = QUEUED  # which `end` turns into UNSENT
        self.abort(None)

    def end(self, error: BaseException | None) -> None:
        """Enter a final state, and complete the operation."""
        if self.state < IN_FLIGHT:
            self.state = UNSENT
        else:
            self.state = DELIVERED if error is None else LOST
        self.payload = NOTHING
        if self.payload_copy is not None and not self.payload_copy.done:
            self.payload_copy.finish(error)
        if not self.done:
            self.finish(error)

    def abort(self, error: BaseException | None) -> None:
        """`end` it wherever it waits. The receiver must not be copying from it."""
        self.release_direct_copy()
        self.writer.copy_partial(self)
        if self.leave_backlog is not None:
            self.leave_backlog(self)
        if self.is_active():
            self.end(error)

    def release_direct_copy(self) -> None:
        """Let the receiver read the payload no more."""
        if self.copy is not None:
            self.copy.release()
            self.copy = None

    def withdraw(self) -> None:
        if isinstance(self.error, PeerLeftError) and not self.consumed:
            self.cancelled, self.error = True, None  # undelivered, and nobody has seen the error
        elif not self.is_envelope_sent():
            Operation.withdraw(self)
        elif not self.flags & SYNCHRONOUS:
            self.complete_from_copy()
        elif not (self.done or self.cancelled):
            # A synchronous send completes only if it is matched.
            self.cancel_requested = True
            self.writer.send_control(CANCEL, self.token, 0, None)

    def consume(self) -> None:
        self.consumed = True
        if self.error is None or not (isinstance(self.error, PeerLeftError) and in_call()):
            return
        # MPI libraries complete a short send that nobody receives, and mpi4py programs rely on it.
        if self.name in STANDARD_SENDS and self.nbytes <= LARGEST_EAGER:
            log.warning("%s, and so will not receive the message", self.error)
            self.error = None

    def recycle(self) -> None:
        plain = self.state == DELIVERED and self.payload_copy is None and self.copy is None
        if plain and type(self) is Send and objects.references(self) == 1:
            nothing: Any = None
            self.engine = self.writer = self.parent = self.site = self.error = nothing
            FREE_SENDS.put(self)

    def complete_from_copy(self) -> None:
        """Complete as a buffered send does, because MPI's wait after a Cancel must return."""
        if self.done or self.cancelled:
            return
        self.buffered = True
        copying = self.detach()
        if copying.done:
            self._complete()
        else:
            copying.watch(self._complete)

    def _complete(self) -> None:
        if not self.done:
            self.finish(None if self.payload_copy is None else self.payload_copy.error)

    def release(self) -> None:
        if not self.is_envelope_sent():
            self.abort(None)
        elif self.detach().done:
            self.finish(None)

    def detach(self) -> Operation:
        """Go on from a private copy. The result is done when the caller's memory is free."""
        if self.payload_copy is None:
            self.payload_copy = PayloadCopy.__new__(PayloadCopy)
            self.payload_copy.setup(self.engine, self.name, self.rank, self.peer_rank, self.tag)
            self.payload_copy.begin(self)
        return self.payload_copy

    def child_finished(self, child: Operation) -> None:
        if self.cancelled and not self.done:
            self.finish(None)


def blank_send() -> Send:
    """A send on which the caller calls ``setup`` and ``prepare``."""
    send: Send | None = FREE_SENDS.take()
    return Send.__new__(Send) if send is None else send


def wait_for_device(send: Send, position: int, job: Callable[[], int]) -> None:
    """The payload has given an empty piece. Run ``job`` when it is worth asking again."""
    from aiompi.core.device_task import when_readable

    when_readable(send, position, job)


class PayloadCopy(Operation):
    """Copies a send's payload to private memory, in slices, while the transfer goes on."""

    def begin(self, send: Send) -> None:
        """Start, and finish at once if there is little or nothing to copy."""
        self.send = send
        self.private = Buffer()
        self.position = 0
        if not (send.is_active() and send.payload.borrowed):
            self.finish(send.error)
            return
        self.private.allocate(send.payload.size)
        self.private.cover(self.private, 0, send.payload.size, send.payload.element)
        self.private.layout = send.payload.layout
        if self.step() != FINISHED_JOB:
            self.engine.add_job(self.step)
        if not self.done:
            self.parent = send

    def arguments(self) -> str:
        return self.send.arguments()

    def release(self) -> None:
        self.send.cancel()

    def withdraw(self) -> None:
        if not self.send.is_envelope_sent():
            Operation.withdraw(self)

    def step(self) -> int:
        """A job: copy a slice. After the last one, make the send use the copy."""
        send, private = self.send, self.private
        if self.done:
            self.private = NOTHING
            return FINISHED_JOB
        self.position = max(self.position, send.position)
        if self.position < private.size:
            piece = send.payload.piece(self.position, send.writer.slice_size)
            if piece.nbytes == 0:
                wait_for_device(send, self.position, self.step)
                return FINISHED_JOB
            private.write(self.position, piece, 0, piece.nbytes)
            self.position += piece.nbytes
            if self.position < private.size:
                return WORKED
        if send.payload is not private:
            self.original = send.payload  # the receiver may still be reading it
            send.payload = private
            send.writer.copy_partial(send)
            if send.copy is not None:
                send.copy.aim(private)
        if send.copy is not None and send.copy.in_flight():
            return IDLE
        self.private = self.original = NOTHING
        self.finish(None)
        return FINISHED_JOB
