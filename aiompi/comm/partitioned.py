"""Partitioned sends and receives.

A `SendChannel` and a `ReceiveChannel` are what the two init calls make. They use a context of their
own beside the communicator's, so they match no other call:

- Each `SendChannel` sends one *announcement* with the program's tag, and each `ReceiveChannel`
  posts one receive for it. So ordinary matching pairs them in the order of the init calls. The
  announcement gives the buffer's size and type, and the channel's number.
- The partitions travel with the odd id of that context, and have the channel's number as their tag.
  Each message holds consecutive partitions, and its ``detail`` is their offset.

The messages of a channel keep their order. So a receive is over when it has counted as many bytes
as were announced, and later messages are for its next start. A send that is cancelled before all
of its messages have left ends with an empty one whose ``detail`` is CANCELLED.

An active receive always has one `Receive` posted, which notices a dead peer or a sender without
credit. Most small messages never reach it. They are copied from their frames: by a `FrameReader` if
a task waits for them, and else by `PartitionTable.admit`.
"""

import copy
import logging
from typing import Any

from aiompi._util.arguments import at_least, below, listed
from aiompi.comm.base import CommBase
from aiompi.comm.info import hints_of
from aiompi.comm.persistent import PersistentCall
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from aiompi.core.context import Context
from aiompi.core.context_table import RankExtension, derive_id
from aiompi.core.message import IncomingMessage
from aiompi.core.operation import Operation
from aiompi.core.rank import Rank
from aiompi.core.receive import InlineReceiver, MessageHandler, Receive, message_error
from aiompi.core.scopes import Scope, current_scope
from aiompi.core.send import Send
from aiompi.core.status import Status
from aiompi.core.wire import EAGER, NOT_NEEDED, RawHeader
from aiompi.datatypes.arrays import arranged
from aiompi.datatypes.block_specs import parse_equal
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.elements import FORTRAN, compatible, element_name
from aiompi.datatypes.specs import split_spec
from aiompi.errors import (
    ArgumentValueError,
    ErrorClass,
    MessageError,
    MismatchError,
    MPIError,
    TruncateError,
)
from aiompi.leaf import ints
from aiompi.leaf.memory import Span

log = logging.getLogger("aiompi")

MOST_PARTITIONS = (1 << 31) - 1
OFFSET_SHIFT = 6
"""The low bits of ``detail`` are 0, or `aiompi.collectives.unmatched` would read a kind there."""
CANCELLED = -64
NUMBER, SIZE, ELEMENT, LAYOUT, SHAPE, ANNOUNCEMENT_SIZE = range(0, 48, 8)
"""Where the words of an announcement are."""


class PartitionTable(MessageHandler):
    """The partitioned sends and receives of one communicator, and their context."""

    def __init__(self, parent: Context) -> None:
        identifier = derive_id(parent.id, "partitioned")
        self.context = Context(parent.owner, identifier, parent.rank_map, parent.rank)
        self.context.targets, self.context.on_wait = parent.targets, parent.on_wait
        parent.add_dependent(self.context)
        self.queues = self.context.peer_table.queue_table.get(identifier + 1)
        self.context.collectives = self.queues.handler = self  # that is, the odd id's handler
        self.late = None
        """For `aiompi.collectives.unmatched`: no message comes too late here."""
        self.channels_made = 0
        self.active: dict[Transfer, None] = {}
        self.reader = FrameReader()

    def admit(self, message: IncomingMessage) -> bool:
        if message.kind != EAGER or self.queues.backlogs:
            return True
        posted = self.queues.find_receive(message.source, message.tag)
        if posted is None:
            return True
        assert isinstance(posted.parent, PartitionedReceive)
        receive: PartitionedReceive = posted.parent
        if not receive.fits(message.detail, message.size):
            return True
        receive.take_message(message, message.frame, message.frame_offset)
        return False

    def pending(self) -> list[Any]:
        return list(self.active)

    def is_idle(self) -> bool:
        return not self.active

    def log_unreceived(self) -> None:
        """No receive will start any more."""
        if sources := {each.source for each in self.queues.unexpected.entries()}:
            log.warning(
                "rank %d never received some of the partitions from rank %s",
                *(Rank.of(self.context).identity.rank, ", ".join(map(str, sorted(sources)))),
            )


class PartitionTables(RankExtension):
    """A rank's tables. Each is freed with its communicator."""

    def __init__(self) -> None:
        self.by_parent: dict[Context, PartitionTable] = {}

    def on_free(self, context: Context) -> None:
        table = self.by_parent.pop(context, None)
        if table is not None:
            table.log_unreceived()
            for receive in table.context.queues.waiting_receives():
                if receive.watcher is None:  # its request is inactive, and can't be started now
                    receive.cancel()
            Rank.of(context).contexts.free(table.context)

    def before_leave(self) -> None:
        for table in self.by_parent.values():
            table.log_unreceived()


def _table_of(parent: Context) -> PartitionTable:
    owner = Rank.of(parent)
    tables = owner.extension(PartitionTables)
    if tables is None:
        tables = owner.extensions[PartitionTables] = PartitionTables()
    if parent not in tables.by_parent:
        tables.by_parent[parent] = PartitionTable(parent)
    return tables.by_parent[parent]


class Channel(PersistentCall):
    """The checked arguments of either init call."""

    def _check(
        self, comm: CommBase, role: str, buf: Any, partitions: Any, peer: Any, tag: Any, info: Any
    ) -> None:
        self.comm, self.role = comm, role
        self.parent = parent = comm._here()
        name, receives = self.name, role == "source"
        self.peer = parent.check_rank(name, role, peer, receives)
        self.tag = parent.check_tag(name, tag, receives)
        try:
            if self.peer == ANY_SOURCE or self.tag == ANY_TAG:
                raise ArgumentValueError(
                    "a partitioned receive takes no wildcard; give the source and the tag",
                    ErrorClass.RANK if self.peer == ANY_SOURCE else ErrorClass.TAG,
                )
            hints_of(info, "info")
            number = at_least(1, partitions, "partitions")
            self.partitions = below(MOST_PARTITIONS + 1, number, "partitions", ErrorClass.ARG)
            self.buffer = NOTHING if self.peer == PROC_NULL else _parse(buf, number, receives)
        except MPIError as error:
            error.args = (f"{name} on rank {parent.rank}: {error}",)
            raise
        if (refusal := parent.owner.checkpoint_error(self.describe())) is not None:
            raise refusal
        self.partition_size = self.buffer.size // self.partitions
        self.table = _table_of(parent)
        self.active = False
        self.progress = Span()
        """A word for each partition, which means something only while it is not below ``base``."""
        self.progress.hold(bytearray(8 * number))
        self.base = 1

    def arguments(self) -> str:
        """The arguments, as a message shows them."""
        return f"partitions={self.partitions}, {self.role}={self.peer}, tag={self.tag}"

    def describe(self) -> str:
        return f"{self.name}({self.arguments()}) on rank {self.parent.rank}"

    def _begin(self, transfer: "Transfer") -> bool:
        """Make ``transfer`` the active one. False means that it has failed already."""
        context = self.table.context
        if self.comm._here() is not self.parent or self.active:
            why = "is still active" if self.active else "belongs to a job that this rank has left"
            raise ArgumentValueError(f"Start: {self.describe()} {why}", ErrorClass.REQUEST)
        transfer.channel, transfer.failure, transfer.children = self, None, None
        transfer.stopped = transfer.busy = False
        transfer.setup(context.engine, self.name, context.rank, self.peer, self.tag)
        self.table.active[transfer] = None
        self.active = True
        if context.restricted and (error := context.start_error(transfer)) is not None:
            transfer.abandon(error)
        return not transfer.done

    def _index(self, name: str, partition: Any) -> int:
        """``partition`` as an int, or an argument error. It raises too if the rank has left."""
        if not self.parent.engine.thread:
            self.comm._here()  # only then, since a transfer goes on after `Comm.Free`
        index = ints.small_int(partition, -1)
        if 0 <= index < self.partitions:
            return index
        what = f"{name} of {self.describe()}: the partition"
        return below(self.partitions, partition, what, ErrorClass.ARG)


def _parse(spec: Any, partitions: int, writable: bool) -> Buffer:
    has_count = isinstance(spec, list | tuple) and split_spec(spec)[1] is not None
    buffer = parse_equal(spec, partitions if has_count else 1, writable)
    count = buffer.size // max(1, buffer.datatype._size)
    if count % partitions:
        raise ArgumentValueError(
            f"the buffer has {count} elements, which are not {partitions} equal partitions",
            ErrorClass.COUNT,
        )
    return buffer


class Transfer(Operation):
    """One start of a channel. It is done when it has ``stopped``, and has no ``children`` left."""

    channel: Channel
    children: dict[Operation, None] | None
    """Its sends, or its receives that have matched a message, until they are done."""
    failure: BaseException | None
    stopped: bool
    """True once it will begin no further message."""
    busy: bool
    """True in a loop that starts or cancels children. It must not finish before the loop does."""

    def arguments(self) -> str:
        return self.channel.arguments()

    def withdraw(self) -> None:
        """MPI lets no partitioned call be cancelled."""

    def abandon(self, error: BaseException) -> None:
        if self.failure is None and not (self.cancelled or self.done):
            self.failure = error
            self.release()

    def release(self) -> None:
        busy, self.busy = self.busy, True
        self.stopped = True
        for child in list(self.children or ()):
            child.cancel()
        self.busy = busy
        self._finish_if_over()

    def _add_child(self, child: Operation) -> None:
        if self.children is None:
            self.children = {}
        self.children[child] = None

    def child_finished(self, child: Operation) -> None:
        child.parent = None
        if self.children is not None:
            self.children.pop(child, None)
        if child.error is not None:
            self.abandon(child.error)
        self._finish_if_over()

    def _finish_if_over(self) -> None:
        if self.stopped and not (self.children or self.busy or self.done):
            del self.channel.table.active[self]
            self.channel.active = False
            self.finish(self.failure)


# Sending


class SendChannel(Channel):
    """A ``Psend_init``. A partition's word in ``progress`` is ``base`` if it is ready."""

    def __init__(
        self, comm: CommBase, buf: Any, partitions: Any, dest: Any, tag: Any, info: Any
    ) -> None:
        self.name = "Psend_init"
        self._check(comm, "dest", buf, partitions, dest, tag, info)
        self.number = self.table.channels_made
        self.table.channels_made += 1
        context, buffer = self.table.context, self.buffer
        words = context.parse(self.name, bytearray(ANNOUNCEMENT_SIZE), True)
        words.set_word(NUMBER, self.number)
        words.set_word(SIZE, buffer.size)
        words.set_word(ELEMENT, buffer.element)
        words.set_word(LAYOUT, buffer.layout)
        words.set_word(SHAPE, buffer.shape)
        # If this fails, so does every later send to that rank.
        context.start_send(context.new_send(self.name, words, self.peer, self.tag, 0))

    def start(self) -> Operation:
        send = PartitionedSend.__new__(PartitionedSend)
        send.sender, send.unready, send.is_expected = self, self.partitions, False
        send.is_expected = self._begin(send)
        self.base += 1
        return send

    def on_free(self, operation: Operation | None) -> None:
        if operation is not None and self._active_send("Free", operation).unready:
            operation.cancel()

    def ready_range(self, name: str, operation: Operation | None, low: Any, high: Any) -> None:
        first = self._index(name, low)
        last = first if high is low else self._index(name, high)
        send = self._active_send(name, operation)
        if first > last:
            raise ArgumentValueError(
                f"{name} of {self.describe()}: the range from {first} to {last} is reversed"
            )
        for index in range(first, last + 1):
            if self.progress.word(8 * index) == self.base:
                raise self._marked_twice(name, index)
        for index in range(first, last + 1):
            self.progress.set_word(8 * index, self.base)
        send.send_partitions(first, last + 1)

    def ready_list(self, operation: Operation | None, partitions: Any) -> None:
        indices = listed(partitions, "Pready_list: partitions")
        for place in range(len(indices)):
            indices[place] = self._index("Pready_list", indices[place])
        send = self._active_send("Pready_list", operation)
        for place in range(len(indices)):
            index = indices[place]
            if self.progress.word(8 * index) == self.base:
                for index in indices[:place]:
                    self.progress.set_word(8 * index, 0)
                raise self._marked_twice("Pready_list", indices[place])
            self.progress.set_word(8 * index, self.base)
        first = stop = 0
        for index in indices:
            if index != stop:
                send.send_partitions(first, stop)
                first = index
            stop = index + 1
        send.send_partitions(first, stop)

    def _active_send(self, name: str, operation: Operation | None) -> "PartitionedSend":
        if operation is None:
            raise ArgumentValueError(
                f"{name}: {self.describe()} is not active; call Start first", ErrorClass.REQUEST
            )
        assert isinstance(operation, PartitionedSend)
        if self.table.context.restricted and name != "Free":
            refusal = self.parent.owner.checkpoint_error(f"{name} of {self.describe()}")
            if refusal is not None:
                raise refusal
        send: PartitionedSend = operation
        return send

    def _marked_twice(self, name: str, index: int) -> MPIError:
        return ArgumentValueError(
            f"{name} of {self.describe()}: partition {index} is marked ready twice in one start"
        )


class PartitionedSend(Transfer):
    """One start of a `SendChannel`."""

    sender: SendChannel
    unready: int
    is_expected: bool
    """False if it failed at its start, or has told the receiver that it is cancelled."""

    def send_partitions(self, first: int, stop: int) -> None:
        """Send the partitions from ``first`` to before ``stop``, which have just become ready."""
        if self.stopped or first == stop:
            return
        size = self.sender.partition_size
        self.unready -= stop - first
        self.busy = True
        try:
            if size or (self.unready == 0 and self.peer_rank != PROC_NULL):
                self._send(first * size, (stop - first) * size)
        finally:
            self.busy = False
        if self.unready == 0:
            self.stopped = True
        self._finish_if_over()

    def _send(self, offset: int, nbytes: int) -> None:
        channel, context = self.sender, self.sender.table.context
        buffer, detail = channel.buffer, offset << OFFSET_SHIFT
        queue = context.targets.peer(self.peer_rank).send_queue
        if buffer.nbytes == buffer.size and queue.send_eager(
            context.id + 1,
            channel.number,
            self.rank,
            context.send_flags,
            0,
            buffer.element,
            detail,
            context._scope_number(),
            buffer,
            offset,
            nbytes,
        ):
            return
        send = self._new_send(buffer.window(offset, nbytes, buffer.element), detail)
        send.flags, send.parent = context.send_flags, self
        self._add_child(send)
        queue.submit(send)

    def _new_send(self, payload: Buffer, detail: int) -> Send:
        context = self.sender.table.context
        send = context.new_send(self.name, payload, self.peer_rank, self.sender.number, 0)
        send.context, send.detail = context.id + 1, detail
        return send

    def release(self) -> None:
        children: Any = self.children or ()
        is_whole = self.unready == 0 and all(map(Send.is_envelope_sent, children))
        context = self.sender.table.context
        busy, self.busy = self.busy, True
        Transfer.release(self)
        can_tell = self.peer_rank != PROC_NULL and not (
            context.revoked or context.peer_table.leaving
        )
        if self.is_expected and can_tell and not is_whole:
            self.is_expected = False
            context.targets.peer(self.peer_rank).send_queue.submit(
                self._new_send(NOTHING, CANCELLED)
            )
        self.busy = busy
        self._finish_if_over()

    def describe_wait(self) -> str:
        if self.unready == 0:
            return f"{self.describe()}, waiting for rank {self.peer_rank} to receive"
        first = 0
        while self.sender.progress.word(8 * first) == self.sender.base:
            first += 1
        others = f" and {self.unready - 1} more" if self.unready > 1 else ""
        return f"{self.describe()}, waiting for Pready of partition {first}{others}"


# Receiving


class ReceiveChannel(Channel):
    """A ``Precv_init``. A partition's word in ``progress`` is ``base`` plus its arrived bytes."""

    def __init__(
        self, comm: CommBase, buf: Any, partitions: Any, source: Any, tag: Any, info: Any
    ) -> None:
        self.name = "Precv_init"
        self._check(comm, "source", buf, partitions, source, tag, info)
        context = self.table.context
        self.words = context.parse(self.name, bytearray(ANNOUNCEMENT_SIZE), True)
        self.announcement: Receive | None = context.receive(
            self.name, self.words, self.peer, self.tag
        )
        """The receive for the announcement, until its result has been read."""
        self.number = self.size = self.counted = 0
        """From the announcement; and how many bytes of the current message have been matched."""
        self.mismatch: MPIError | None = None
        self.in_order = True
        """False if the bytes arrive in another order than that of this buffer's partitions."""
        self.is_lost = False
        """True if a cancelled start has taken a part of the message that the next one is for."""
        self.spare: Receive | None = None

    def read_announcement(self) -> None:
        """The ``announcement`` has succeeded."""
        words, buffer = self.words, self.buffer
        assert self.announcement is not None
        self.announcement.consume()
        self.announcement = None
        self.number, self.size = words.word(NUMBER), words.word(SIZE)
        element, layout, shape = words.word(ELEMENT), words.word(LAYOUT), words.word(SHAPE)
        if self.size and not compatible(element, buffer.element):
            expected = element_name(buffer.element)
            self.mismatch = self.error(
                MismatchError, f"is {element_name(element)}, but the receive expects {expected}"
            )
        elif self.size != buffer.size:
            self.mismatch = self.error(
                TruncateError if self.size > buffer.size else MismatchError,
                f"has {self.size} bytes, but the partitions of the receive have {buffer.size}",
            )
        elif self.size and layout | buffer.layout:
            self.in_order = not ((layout ^ buffer.layout) & FORTRAN and shape == buffer.shape != 0)
            self.buffer = arranged(buffer, element, layout, shape)

    def error(self, kind: type[MessageError], complaint: str) -> MPIError:
        """The error for a message that this channel can't receive."""
        return message_error(kind, self.describe(), self.peer, self.tag, complaint)

    def start(self) -> Operation:
        receive = PartitionedReceive.__new__(PartitionedReceive)
        receive.receiver, receive.posted, receive.problem, receive.outcome = self, None, None, None
        receive.scope = current_scope.get() if self.parent.peer_table.scoped else None
        began = self._begin(receive)
        self.base += self.partition_size + 1
        if began:
            receive.begin()
        return receive

    def note_arrival(self, offset: int, nbytes: int) -> None:
        """These bytes are in the buffer now."""
        size, end = self.partition_size, offset + nbytes
        index = offset // size if nbytes else 0
        while offset < end:
            stop = min(end, (index + 1) * size)
            before = max(self.base, self.progress.word(8 * index))
            self.progress.set_word(8 * index, before + stop - offset)
            offset, index = stop, index + 1

    def _is_whole(self, index: int) -> bool:
        return self.in_order and self.progress.word(8 * index) == self.base + self.partition_size

    def has_arrived(self, operation: Operation | None, partition: Any) -> bool:
        index = self._index("Parrived", partition)
        if operation is None or self._is_whole(index):
            return True
        if not operation.done:
            operation.engine.poll_now()
        if self._is_whole(index) or not operation.done:
            return self._is_whole(index)
        if operation.cancelled:
            raise MPIError(f"Parrived: {self.describe()} was cancelled", ErrorClass.REQUEST)
        operation.check(None)
        return True


class FrameReader(InlineReceiver):
    """Gives ``receive`` the next frames of its sender, while its task polls for them."""

    receive: "PartitionedReceive | None"

    def take(self, header: RawHeader, frame: Span, offset: int, nbytes: int) -> bool:
        receive, source = self.receive, header.w0 >> 32 & 0x7FFFFFFF
        assert receive is not None
        if header.w2 != receive.receiver.number or source != receive.peer_rank:
            return False
        if receive.stopped or not receive.fits(header.w5, nbytes):
            return False
        receive.write(header.w5, frame, offset, nbytes)
        self.done = receive.stopped
        return True


class PartitionedReceive(Transfer):
    """One start of a `ReceiveChannel`."""

    receiver: ReceiveChannel
    posted: Receive | None
    """The receive that waits for the next message."""
    problem: MPIError | None
    """If set, it drops its messages, and then fails with this."""
    scope: Scope | None
    outcome: Status | None

    def begin(self) -> None:
        """Take the messages that are here, and wait for the others."""
        channel = self.receiver
        if self.peer_rank == PROC_NULL:
            self.stopped = True
            self._finish_if_over()
            return
        if channel.announcement is not None:
            if not channel.announcement.done:
                channel.announcement.watch(self)
                return
            if channel.announcement.error is not None:
                self.abandon(copy.copy(channel.announcement.error))
                return
            channel.read_announcement()
        if channel.mismatch is not None:
            self.problem = copy.copy(channel.mismatch)
        if channel.is_lost or channel.counted:
            channel.is_lost = False
            self.problem = channel.error(
                MessageError, "is lost, since its receive was cancelled after a part had arrived"
            )
            if channel.counted == 0:  # nothing of it is left to drop
                self.abandon(self.problem)
        self._receive_next()

    def ready(self) -> bool:
        if self.engine.must_yield():
            return False
        if self.posted is not None and not self.receiver.table.queues.backlogs:
            self._read_ring()
        return self.done or self.engine.poll_for(self)

    def _read_ring(self) -> None:
        table = self.receiver.table
        self._unpost()
        table.reader.receive, table.reader.done = self, False
        table.queues.polling = table.reader
        try:
            sender = table.context.targets.peer(self.peer_rank).inbound
            table.queues.read_ring(sender, table.reader, True)
        finally:
            table.queues.polling = table.reader.receive = None
            self._receive_next()

    def _receive_next(self) -> None:
        if self.busy:
            return
        queues, number = self.receiver.table.queues, self.receiver.number
        self.busy = True
        while self.posted is None and not self.stopped:
            found = queues.unexpected.find(self.peer_rank, number)
            if found is not None:
                assert isinstance(found, IncomingMessage)
                message: IncomingMessage = found
                if message.kind == EAGER and self.fits(message.detail, message.size):
                    assert message.target is not None
                    queues.unexpected.remove(message)
                    self.take_message(message, message.target, 0)
                    message.recycle()
                    continue
            self._post()
        self.busy = False
        self._finish_if_over()

    def _post(self) -> None:
        channel, table = self.receiver, self.receiver.table
        if self.scope is not None and self.scope.aborted:
            self.abandon(self.scope.refusal(self.describe()))
            return
        receive, channel.spare = channel.spare, None
        if receive is None:
            receive = table.queues.new_receive()
            receive.expect(None, None)
        receive.setup(self.engine, self.name, self.rank, self.peer_rank, channel.number)
        receive.parent, self.posted = self, receive
        table.context.post(table.queues, receive)
        if self.scope is not None and self.posted is receive:
            self.scope.add(receive)

    def _unpost(self) -> None:
        posted, self.posted = self.posted, None
        if posted is not None:
            posted.unpost()
            posted.parent = None
            self.receiver.spare = posted

    def fits(self, detail: int, nbytes: int) -> bool:
        """Whether an eager message needs no `Receive`. In a trace, each one does."""
        if self.problem is not None or self.engine.tracer is not None:
            return False
        return self._is_inside(detail, nbytes)

    def _is_inside(self, detail: int, nbytes: int) -> bool:
        return 0 <= detail >> OFFSET_SHIFT <= self.receiver.size - nbytes

    def write(self, detail: int, frame: Span, at: int, nbytes: int) -> None:
        """Copy the payload of a message that `fits`."""
        self.receiver.buffer.write(detail >> OFFSET_SHIFT, frame, at, nbytes)
        self.receiver.note_arrival(detail >> OFFSET_SHIFT, nbytes)
        self._count(nbytes)

    def take_message(self, message: IncomingMessage, frame: Span, at: int) -> None:
        """`write` a message that is in no queue, and be done with it."""
        self.write(message.detail, frame, at, message.size)
        message.count_received()
        message.refund()
        if message.flags:
            message.answer(NOT_NEEDED)
        self._finish_if_over()

    def _count(self, nbytes: int) -> None:
        channel = self.receiver
        channel.counted += nbytes
        if channel.counted >= channel.size:
            channel.counted, self.stopped = 0, True
            self.failure = self.problem
            self._unpost()

    def child_matched(self, child: Operation) -> None:
        assert isinstance(child, Receive)
        receive: Receive = child
        channel, message = self.receiver, receive.message
        assert message is not None
        self.posted = None
        self._add_child(receive)
        if not self._is_inside(message.detail, message.size):
            self.problem = self.problem or channel.error(
                MessageError, "was cancelled by its sender"
            )
            self._count(channel.size)
            return
        if self.problem is None:
            offset = message.detail >> OFFSET_SHIFT
            receive.buffer = channel.buffer.window(offset, message.size, message.element)
        self._count(message.size)
        self._receive_next()

    def child_finished(self, child: Operation) -> None:
        assert isinstance(child, Receive)
        receive: Receive = child
        if receive is self.receiver.announcement:
            self.begin()
            return
        if receive is self.posted:
            self.posted = None
        elif receive.buffer is not None and receive.message is not None and receive.error is None:
            self.receiver.note_arrival(receive.message.detail >> OFFSET_SHIFT, receive.buffer.size)
        receive.consume()
        Transfer.child_finished(self, receive)

    def release(self) -> None:
        channel = self.receiver
        if channel.announcement is not None:
            channel.announcement.unwatch(self)
        self._unpost()
        if self.cancelled and (self.stopped or channel.counted):
            channel.is_lost = True
        Transfer.release(self)

    def must_be_observed(self) -> bool:
        return self.peer_rank != PROC_NULL

    def fill(self, status: Status) -> None:
        status._reset(self.cancelled)
        if self.peer_rank == PROC_NULL:
            status.source = PROC_NULL
        elif not self.cancelled:
            status.source, status.tag, status.count = self.peer_rank, self.tag, self.receiver.size
        if isinstance(self.error, MPIError):
            status.error = self.error.error_code

    def value(self) -> Any:
        if self.outcome is None:
            self.outcome = Status()
            self.fill(self.outcome)
        return self.outcome

    def object_result(self, status: Status | None) -> Any:
        self.check(status)

    def describe_wait(self) -> str:
        channel = self.receiver
        if channel.announcement is not None:
            return f"{self.describe()}, waiting for rank {self.peer_rank} to call Psend_init"
        arrived = 0
        for index in range(channel.partitions):
            arrived += channel._is_whole(index)
        return f"{self.describe()}, with {arrived} of {channel.partitions} partitions arrived"
