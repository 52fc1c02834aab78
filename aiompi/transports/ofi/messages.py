"""Frames as active messages: the per-message path of the "ofi" netmod. This module is compiled.

A message is the receiver's token, a metadata word and a body. The token is random, and is given
only to a peer that has proved the job's secret. The metadata holds the source, a sequence number
and the kind. It travels as immediate data if the provider supports that. Otherwise it follows the
token, and the token is inverted to show this, because some providers flag immediate data on every
receive.

A frame that is too long for one message is sent as PART messages and a last FRAME. An empty poll
costs one call into libfabric, and so does a small frame. A control message that the peer needs only
with the next frame travels in front of it, in one CONTROL_AND_FRAME message.
"""

import ctypes
from collections import deque
from collections.abc import Callable
from typing import Any

from aiompi.leaf.function import address_of
from aiompi.leaf.memory import Span
from aiompi.transports.ofi import abi
from aiompi.transports.ofi.endpoint import Endpoint, random_bits
from aiompi.transports.ofi.library import FabricError
from aiompi.transports.ofi.operations import (
    CONTEXT_SIZE,
    CONTROL_LAYOUT,
    BounceBuffer,
    MemoryOperation,
    OfiOperation,
    ReceivePool,
)
from aiompi.transports.table import (
    HEADER_SIZE,
    POLL_CONTROL,
    WHOLE_FRAME,
    Connection,
    Link,
    Transport,
)

FRAME, PART, CONTROL, CONTROL_AND_FRAME = 0, 1, 2, 3
CONTROL_SIZE = CONTROL_LAYOUT.size
SEQUENCE_SHIFT, SOURCE_SHIFT = 2, 32
KIND_MASK, SEQUENCE_MASK = 3, (1 << 30) - 1
BATCH = 32
MAX_SEND_BUFFERS = 32
"""A vc with this many send buffers in use refuses further frames."""
MAX_FREE_SEND_BUFFERS = 128

NO_ROOM, ERROR_AVAILABLE = -abi.FI_EAGAIN, -abi.FI_EAVAIL
RELEASED = abi.FI_MULTI_RECV
ENTRY_SIZE = ctypes.sizeof(abi.fi_cq_data_entry)


def precedes(first: int, second: int) -> bool:
    """Whether one sequence number comes before another, allowing for wrap-around."""
    return 0 < (second - first) & SEQUENCE_MASK <= SEQUENCE_MASK >> 1


class MessageConnection(Connection):
    """A vc. ``number`` and ``token`` are what its peer's messages must carry."""

    def __init__(self, link: Link, number: int) -> None:
        Connection.__init__(self, link)
        self.number = number
        self.token = random_bits(63)
        self.their_number = self.their_token = self.next_out = self.next_in = 0
        self.address = self.message_size = self.inject_size = self.send_buffers = self.assembled = 0
        self.immediate = self.blocked = self.broken = self.ended = False
        self.posted = 0
        self.endpoint_name = b""
        """Set for as long as ``address`` is in the address vector."""
        self.inject: Any = None
        self.held_control: bytes | None = None
        """A control message that waits for the next frame."""
        self.held_operation: OfiOperation | None = None
        """What is submitted right after ``held_control``."""
        self.deferred: deque[OfiOperation] = deque()
        self.out_of_order: dict[int, tuple[int, Span]] = {}
        self.assembly: Span | None = None


class MessageTransport(Transport):
    """Sends and receives messages. A subclass manages the vcs and the control messages."""

    def on_control(self, vc: Any, control: bytes) -> None:
        """Handle what the peer passed to `send_control`."""

    def on_room(self, vc: Any) -> None:
        """Nothing is deferred for ``vc`` any more."""

    def on_failure(self, vc: Any, reason: str) -> None:
        """A message for ``vc`` was lost. This may be called from outside a poll."""

    def on_stall(self, vc: Any) -> None:
        """The provider has no room for ``vc``. This may be called from outside a poll."""

    def on_loss(self) -> None:
        """A message was lost, and the provider does not say on which vc."""

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        """As `Host.call_later`, but nothing is called once the endpoint has closed."""

    def wake(self) -> None:
        """Have the rank poll soon."""

    def poll_control(self) -> bool:
        """Do the work that ``POLL_CONTROL`` names."""
        return False

    def poll_rails(self) -> bool:
        """Poll the other endpoints, for the vcs in ``striping``."""
        return False

    def start(self, endpoint: Endpoint, pool: ReceivePool) -> None:
        """Begin to use ``endpoint``."""
        self.endpoint = endpoint
        self.pool = pool
        self.received, self.received_address = pool.span, pool.memory.address
        self.first_context, self.buffer_count = pool.first_context, pool.count
        self.buffer_size, self.multiple = pool.size, pool.multiple
        self.connections: dict[int, MessageConnection] = {}
        self.pending: dict[int, tuple[Any, MessageConnection]] = {}
        self.stalled: dict[MessageConnection, None] = {}
        self.postponed: deque[tuple[int, int, int, int, int, str | None]] = deque()
        self.free_send_buffers: list[BounceBuffer] = []
        self.striping: dict[Any, None] = {}
        """The `stripes.Stripes` of the vcs that need the other endpoints at the moment."""
        self.collecting = False
        self.asleep = False
        """True while the rank sleeps. Posting an operation then calls `wake`."""
        self.active = False
        """Set by any traffic. The subclass clears it, to measure idle time."""
        self.header = Span(bytearray(HEADER_SIZE))
        self.staging = Span(bytearray(endpoint.message_size))
        self.entries = Span(bytearray(BATCH * ENTRY_SIZE))
        self.fid, self.staging_address = endpoint.fid, address_of(self.staging)
        self.read_queue = abi.function(endpoint.queue, "fi_cq_read")
        self.read_arguments = (endpoint.queue, address_of(self.entries), BATCH)
        self._repost()

    def stop(self) -> None:
        """Release the memory that the endpoint used, now that it is closed."""
        self.connections, self.pending, self.stalled, self.free_send_buffers = {}, {}, {}, []
        self.striping.clear()
        self.postponed.clear()
        self.received.release()
        self.pool.memory.view.release()

    def set_address(
        self, vc: MessageConnection, name: bytes, message_size: int, immediate: bool
    ) -> None:
        """Prepare ``vc`` to send to the endpoint ``name``. Raises `FabricError`."""
        endpoint = self.endpoint
        vc.address = endpoint.insert(name)
        vc.endpoint_name = name
        vc.message_size = min(message_size, endpoint.message_size)
        vc.inject_size = min(vc.message_size, endpoint.capabilities.inject_size)
        vc.immediate = immediate
        vc.inject = abi.function(endpoint.fid, "fi_injectdata" if immediate else "fi_inject")

    def release_address(self, vc: MessageConnection) -> None:
        """Let the provider forget the peer, if ``vc`` has ended and nothing is posted for it."""
        if vc.ended and vc.endpoint_name and not vc.posted:
            name, vc.endpoint_name = vc.endpoint_name, b""
            self.endpoint.remove(name)

    def send(self, vc: Connection, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        assert isinstance(vc, MessageConnection)
        return self._send_frame(vc, header, payload, offset, nbytes)

    def _send_frame(
        self, vc: MessageConnection, header: Span, payload: Span, offset: int, nbytes: int
    ) -> bool:
        if vc.broken or vc.send_buffers >= MAX_SEND_BUFFERS or vc.deferred:
            vc.blocked = True
            self._send_held_control(vc)
            return False
        room = vc.message_size - (8 if vc.immediate else 16)
        header_size = HEADER_SIZE
        if vc.held_control is not None and CONTROL_SIZE + HEADER_SIZE + nbytes <= room:
            header = Span(vc.held_control + header.read(0, HEADER_SIZE))
            vc.held_control = None
            self._send_message(
                vc, CONTROL_AND_FRAME, header, header.nbytes, payload, offset, nbytes
            )
            self._submit_held_operation(vc)
            return True
        self._send_held_control(vc)
        while header_size + nbytes > room:
            self._send_message(vc, PART, header, header_size, payload, offset, room - header_size)
            offset += room - header_size
            nbytes -= room - header_size
            header_size = 0
        self._send_message(vc, FRAME, header, header_size, payload, offset, nbytes)
        return True

    def send_control(self, vc: MessageConnection, control: bytes) -> None:
        """Send a few bytes to the peer's `on_control`, in order with frames. Never refused."""
        self.hold_control(vc, control, None)
        self._send_held_control(vc)

    def hold_control(
        self, vc: MessageConnection, control: bytes, operation: OfiOperation | None
    ) -> None:
        """As `send_control`, but it waits for the next `send`. Then ``operation`` is submitted."""
        self._send_held_control(vc)
        if not vc.broken:
            vc.held_control, vc.held_operation = control, operation

    def _send_held_control(self, vc: MessageConnection) -> None:
        control, vc.held_control = vc.held_control, None
        if control is not None:
            self._send_message(vc, CONTROL, self.header, 0, Span(control), 0, len(control))
            self._submit_held_operation(vc)

    def _submit_held_operation(self, vc: MessageConnection) -> None:
        operation, vc.held_operation = vc.held_operation, None
        if operation is not None:
            self.submit(vc, operation)

    def _send_message(
        self,
        vc: MessageConnection,
        kind: int,
        header: Span,
        header_size: int,
        body: Span,
        offset: int,
        nbytes: int,
    ) -> None:
        metadata = vc.their_number << SOURCE_SHIFT | vc.next_out << SEQUENCE_SHIFT | kind
        self._mark_active()
        vc.next_out = (vc.next_out + 1) & SEQUENCE_MASK
        start = 8 if vc.immediate else 16
        token = vc.their_token if vc.immediate else ~vc.their_token
        total = start + header_size + nbytes
        if total <= vc.inject_size and not vc.deferred:
            message = self.staging
            message.set_word(0, token)
            message.set_word(8, metadata)
            message.write(start, header, 0, header_size)
            message.write(start + header_size, body, offset, nbytes)
            if vc.immediate:
                code = vc.inject(self.fid, self.staging_address, total, metadata, vc.address)
            else:
                code = vc.inject(self.fid, self.staging_address, total, vc.address)
            if code == 0:
                return
        try:
            send_buffer = (
                self.free_send_buffers.pop()
                if self.free_send_buffers
                else BounceBuffer(self.endpoint)
            )
        except FabricError as error:
            self.on_failure(vc, str(error))
            return
        message = send_buffer.span
        message.set_word(0, token)
        message.set_word(8, metadata)
        message.write(start, header, 0, header_size)
        message.write(start + header_size, body, offset, nbytes)
        send_buffer.nbytes, send_buffer.address = total, vc.address
        send_buffer.immediate = metadata if vc.immediate else None
        vc.send_buffers += 1
        self.submit(vc, send_buffer)

    def submit(self, vc: MessageConnection, operation: OfiOperation) -> None:
        """Post ``operation``, now or when there is room, after all that is deferred for ``vc``."""
        self._mark_active()
        if vc.deferred:
            vc.deferred.append(operation)
        elif not self._post(vc, operation):
            vc.deferred.append(operation)
            self.stalled[vc] = None
            self.on_stall(vc)

    def _mark_active(self) -> None:
        # A posted operation may need polling, and it invalidates the result of fi_trywait.
        self.active = True
        if self.asleep:
            self.asleep = False
            self.wake()

    def _post(self, vc: MessageConnection, operation: OfiOperation) -> bool:
        code = operation.post()
        if code == NO_ROOM:
            return False
        self.pending[operation.context] = (operation, vc)
        vc.posted += 1
        if code != 0:
            self.postponed.append((operation.context, 0, 0, 0, 0, self.endpoint.explain(code)))
        return True

    def poll(self, what: int) -> bool:
        worked = self.collect()
        if what & POLL_CONTROL and self.poll_control():
            worked = True
        if self.stalled and self._retry():
            worked = True
        if self.striping and self.poll_rails():
            worked = True
        return worked

    def _retry(self) -> bool:
        worked = False
        for vc in list(self.stalled):
            while vc.deferred and self._post(vc, vc.deferred[0]):
                vc.deferred.popleft()
                worked = True
            if not vc.deferred and vc in self.stalled:
                del self.stalled[vc]
                self.on_room(vc)
                self._unblock(vc)
        return worked

    def _unblock(self, vc: MessageConnection) -> None:
        if (
            vc.blocked
            and vc.send_buffers <= MAX_SEND_BUFFERS // 2
            and not (vc.deferred or vc.broken)
        ):
            vc.blocked = False
            vc.link.writable()

    def collect(self) -> bool:
        """Handle a batch of completions. Return True if there were any."""
        if self.needs_repost:
            self._repost()
        if self.postponed:
            for _ in range(len(self.postponed)):
                context, flags, nbytes, address, data, failure = self.postponed.popleft()
                self._complete(context, flags, nbytes, address, data, failure)
            return True
        return self._read_batch(False)

    def collect_outside_poll(self) -> None:
        """Make progress outside a poll. Completions that could call a link are postponed."""
        if not self.collecting and self._read_batch(True):
            self._mark_active()

    def _read_batch(self, outside_poll: bool) -> bool:
        count = self.read_queue(*self.read_arguments)
        if count in (NO_ROOM, 0):
            return False
        if count == ERROR_AVAILABLE:
            error, failure = self.endpoint.read_error()
            self._postpone(error.op_context, error.flags & RELEASED, 0, 0, 0, failure)
            return True
        if count < 0:
            self.endpoint.library.check("fi_cq_read", count)
        entries = self.entries
        self.collecting = self.active = True
        try:
            for index in range(count):
                at = index * ENTRY_SIZE
                context, flags = entries.word(at), entries.word(at + 8)
                nbytes, address = entries.word(at + 16), entries.word(at + 24)
                if outside_poll:
                    self._postpone(context, flags, nbytes, address, entries.word(at + 32), None)
                else:
                    self._complete(context, flags, nbytes, address, entries.word(at + 32), None)
        finally:
            self.collecting = False
        return True

    def _postpone(
        self, context: int, flags: int, nbytes: int, address: int, data: int, failure: str | None
    ) -> None:
        found = self.pending.get(context)
        if (
            found is not None
            and isinstance(found[0], MemoryOperation)
            and found[0].completes_outside_poll
        ):
            self._finish(context, failure)
        else:
            self.postponed.append((context, flags, nbytes, address, data, failure))

    def _complete(
        self, context: int, flags: int, nbytes: int, address: int, data: int, failure: str | None
    ) -> None:
        index = (context - self.first_context) // CONTEXT_SIZE
        if not 0 <= index < self.buffer_count:
            self._finish(context, failure)
            return
        if failure is not None:
            self.on_loss()
        elif flags != RELEASED and nbytes >= 16:  # with that flag alone, the rest means nothing
            start = address - self.received_address if self.multiple else index * self.buffer_size
            self._on_message(start, nbytes, data)
        if flags & RELEASED or not self.multiple:
            self.pool.unposted.append(index)
            self._repost()

    def _repost(self) -> None:
        self.pool.post()
        self.needs_repost = bool(self.pool.unposted)

    def _finish(self, context: int, failure: str | None) -> None:
        found = self.pending.pop(context, None)
        if found is None:
            self.on_loss()  # only an injection that failed has an entry and no context
            return
        operation, vc = found
        vc.posted -= 1
        if vc.ended:
            self.release_address(vc)
        if isinstance(operation, MemoryOperation):
            transfer: MemoryOperation = operation
            transfer.release()
            transfer.finish(failure)
            return
        if len(self.free_send_buffers) < MAX_FREE_SEND_BUFFERS:
            self.free_send_buffers.append(operation)
        else:
            operation.memory.close()
        vc.send_buffers -= 1
        if failure is None:
            self._unblock(vc)
        else:
            self.on_failure(vc, failure)

    def _on_message(self, start: int, nbytes: int, metadata: int) -> None:
        received, prefix = self.received, 8
        token = received.word(start)
        if token < 0:
            token, metadata, prefix = ~token, received.word(start + 8), 16
        vc = self.connections.get(metadata >> SOURCE_SHIFT)
        if vc is None or vc.token != token:
            return
        sequence = metadata >> SEQUENCE_SHIFT & SEQUENCE_MASK
        if sequence != vc.next_in:
            body = Span(received.read(start + prefix, nbytes - prefix))
            vc.out_of_order[sequence] = (metadata & KIND_MASK, body)
            return
        self._dispatch(vc, metadata & KIND_MASK, received, start + prefix, nbytes - prefix)
        while vc.out_of_order and vc.next_in in vc.out_of_order:
            kind, body = vc.out_of_order.pop(vc.next_in)
            self._dispatch(vc, kind, body, 0, body.nbytes)

    def _dispatch(
        self, vc: MessageConnection, kind: int, body: Span, start: int, nbytes: int
    ) -> None:
        vc.next_in = (vc.next_in + 1) & SEQUENCE_MASK
        if kind == CONTROL:
            self.on_control(vc, body.read(start, nbytes))
            return
        if kind == CONTROL_AND_FRAME:
            self.on_control(vc, body.read(start, CONTROL_SIZE))
            start, nbytes = start + CONTROL_SIZE, nbytes - CONTROL_SIZE
        elif kind == PART or vc.assembled:
            if vc.assembly is None:
                vc.assembly = Span(bytearray(HEADER_SIZE + WHOLE_FRAME))
            vc.assembly.write(vc.assembled, body, start, nbytes)
            vc.assembled += nbytes
            if kind == PART:
                return
            body, start, nbytes, vc.assembled = vc.assembly, 0, vc.assembled, 0
        self.header.write(0, body, start, HEADER_SIZE)
        vc.link.deliver(self.header, body, start + HEADER_SIZE, nbytes - HEADER_SIZE)
