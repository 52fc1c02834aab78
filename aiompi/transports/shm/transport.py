"""The "shm" transport: two rings for each pair of ranks, in a memfd passed over a UNIX socket.

The socket stays open. It is the doorbell that wakes a sleeping peer, and it closes when the peer's
process ends. A rank that is about to sleep sets its flag and checks the rings again. A rank that
has pushed or popped checks the other's flag. Both steps are fenced, so at least one of the two sees
the other's write.
"""

import mmap
import os
import socket
import struct
from typing import Any

from aiompi._util import syscalls
from aiompi.leaf.memory import Span
from aiompi.leaf.shared import Ring, Word, allow_copies
from aiompi.transports.shm.direct import SLOTS_SIZE, CopySlots
from aiompi.transports.sockets import SocketConnection, SocketTransport
from aiompi.transports.table import (
    HEADER_SIZE,
    POLL_CONTROL,
    POLL_IN,
    POLL_OUT,
    WHOLE_FRAME,
    Card,
    Connection,
    DirectCopy,
    Host,
    Link,
)

# One direction: a page of words, each on cache lines of its own; the slots; the ring.
TAIL, READER_ASLEEP, WRITER_ASLEEP = 0, 128, 256
SLOTS_START = 4096
RING_START = SLOTS_START + SLOTS_SIZE
FRAMES_PER_POLL = 128


class ShmDirection:
    """One direction of a pair's shared memory."""

    def __init__(self, memory: Span, index: int) -> None:
        size = memory.nbytes // 2
        start = index * size
        self.slots = Span()
        self.slots.narrow(memory, start + SLOTS_START, SLOTS_SIZE)
        self.data = Span()
        self.data.narrow(memory, start + RING_START, size - RING_START)
        self.ring = Ring(self.data, Word(memory, start + TAIL), HEADER_SIZE)
        self.reader_asleep = Word(memory, start + READER_ASLEEP)
        self.writer_asleep = Word(memory, start + WRITER_ASLEEP)


class ShmConnection(SocketConnection):
    """``refused`` is the payload length of the frame that found no room, or -1."""

    outgoing: ShmDirection
    incoming: ShmDirection
    slots: CopySlots

    def __init__(self, link: Link, transport: SocketTransport) -> None:
        SocketConnection.__init__(self, link)
        self.transport = transport
        self.refused = -1

    def wake(self, asleep: Word) -> None:
        """Ring the doorbell if the peer has set the flag ``asleep``."""
        if asleep.load() and asleep.exchange(0):
            self.ring_doorbell()

    def ring_doorbell(self) -> None:
        """Make the peer's socket readable."""
        try:
            self.sock.send(b"!", socket.MSG_NOSIGNAL)
        except (BlockingIOError, ConnectionError):
            pass  # a full socket is readable anyway, and reading detects a dead peer
        except OSError as error:
            self.transport.retry(self, error, self.ring_doorbell)


class ShmTransport(SocketTransport):
    """Reaches ranks with the same boot id and network namespace."""

    def init(self, host: Host, restart: bool) -> None:
        with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
            boot = file.read().strip()
        self.place = f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
        self.ring_size = 1 << (host.settings.ring_size - 1).bit_length()
        self.max_payload = min(WHOLE_FRAME, self.ring_size // 4)
        self.copies_directly = self.shares_memory = True
        self.header = Span(bytearray(HEADER_SIZE))
        if host.settings.single_copy and host.size > 1:
            allow_copies(os.getppid())
        SocketTransport.init(self, host, restart)

    def listen(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(b"\0aiompi-" + os.urandom(12).hex().encode())  # abstract: no file is left
        return listener

    def get_business_card(self) -> Card:
        address = self.connection_manager.listener.getsockname()
        return {"place": self.place, "address": address, "ring": self.ring_size}

    def reaches(self, card: Card) -> bool:
        return bool(card["place"] == self.place)

    def address(self, card: Card) -> tuple[int, Any]:
        return socket.AF_UNIX, card["address"]

    def new_connection(self, link: Link) -> SocketConnection:
        return ShmConnection(link, self)

    def grant(self, vc: SocketConnection) -> list[int]:
        descriptor = syscalls.memfd_create("aiompi")
        os.ftruncate(descriptor, 2 * (RING_START + max(self.ring_size, vc.link.card["ring"])))
        return [descriptor]

    def attach(self, vc: SocketConnection, sock: socket.socket, descriptors: list[int]) -> None:
        assert isinstance(vc, ShmConnection)
        if not descriptors:
            raise OSError("the rings' descriptor did not arrive; is `ulimit -n` too low?")
        memory = Span(mmap.mmap(descriptors[0], 0))
        this_end, other_end = self.host.identities(vc.link.identity)
        ours = 0 if this_end < other_end else 1
        vc.outgoing, vc.incoming = ShmDirection(memory, ours), ShmDirection(memory, 1 - ours)
        vc.payload = vc.incoming.data
        # The kernel gives the pid as this namespace sees it, or 0 if it does not.
        pid, _, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        vc.slots = CopySlots(vc.outgoing.slots, vc.incoming.slots, pid, self.host.settings)

    def detach(self, vc: Any) -> None:
        # The mapping, and its descriptor, go with them.
        vc.outgoing = vc.incoming = vc.slots = vc.payload = None

    def send(self, vc: Connection, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        pair: Any = vc
        if not (vc.open and pair.outgoing.ring.push(header, payload, offset, nbytes)):
            pair.refused = nbytes
            return False
        # The fence in `load` waits for our record's cache line. The peer's can travel meanwhile.
        pair.incoming.ring.prefetch()
        if pair.outgoing.reader_asleep.load():
            pair.wake(pair.outgoing.reader_asleep)
        return True

    def poll(self, what: int) -> bool:
        worked = what & POLL_CONTROL != 0 and self.select()
        vc: ShmConnection
        for vc in self.connections:
            if what & POLL_IN and self._drain(vc):
                worked = True
            if what & POLL_OUT and vc.open and self._unblocked(vc):
                vc.refused = -1
                vc.link.writable()
                worked = True
        return worked

    def peek(self, vc: Connection, header: Span, tries: int) -> int:
        if not vc.open:
            return -1
        pair: Any = vc
        nbytes: int = pair.incoming.ring.peek(header, tries)
        vc.payload_offset = pair.incoming.ring.payload_offset
        return nbytes

    def pop(self, vc: Connection) -> bool:
        pair: Any = vc
        if not (vc.open and pair.incoming.ring.pop()):
            return False
        pair.wake(pair.incoming.writer_asleep)
        return True

    def _unblocked(self, vc: ShmConnection) -> bool:
        return vc.refused >= 0 and vc.outgoing.ring.has_room(vc.refused)

    def _drain(self, vc: ShmConnection) -> bool:
        nbytes = vc.incoming.ring.peek(self.header) if vc.open else -1
        if nbytes < 0:
            return False
        direction = vc.incoming
        frames = 0
        room = direction.data.nbytes
        made_room = False
        while nbytes >= 0:
            try:
                enough = vc.link.deliver(
                    self.header, direction.data, direction.ring.payload_offset, nbytes
                )
            finally:
                made_room = direction.ring.pop() or made_room
            frames += 1
            room -= nbytes
            if enough or not vc.open or frames == FRAMES_PER_POLL or room <= 0:
                break
            nbytes = direction.ring.peek(self.header)
        if made_room and vc.open:
            vc.wake(direction.writer_asleep)
        return True

    def ready(self, vc: Any, events: int) -> None:
        try:
            if vc.sock.recv(4096):
                return
        except BlockingIOError:
            return
        except OSError as error:
            if self.survives(vc, error):
                return
        while self._drain(vc):
            pass
        self.end(vc, "its connection closed")

    def arm(self) -> bool:
        vc: ShmConnection
        for vc in self.connections:
            vc.incoming.reader_asleep.exchange(1)
            if vc.refused >= 0:
                vc.outgoing.writer_asleep.exchange(1)
            if vc.incoming.ring.peek(self.header) >= 0 or self._unblocked(vc):
                return False
        return True

    def disarm(self) -> None:
        vc: ShmConnection
        for vc in self.connections:
            vc.incoming.reader_asleep.exchange(0)
            vc.outgoing.writer_asleep.exchange(0)

    def offer_copy(self, vc: Connection, source: Span) -> DirectCopy | None:
        return _slots_of(vc).offer(source) if vc.open else None

    def accept_copy(self, vc: Connection, handle: int, nbytes: int) -> DirectCopy | None:
        return _slots_of(vc).accept(handle, nbytes) if vc.open else None


def _slots_of(vc: Any) -> CopySlots:
    slots: CopySlots = vc.slots
    return slots
