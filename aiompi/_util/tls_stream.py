"""`TlsStream`: a `Stream` that encrypts. Each system call moves many TLS records."""

import errno
import socket

from aiompi.leaf.memory import Span
from aiompi.leaf.openssl import RecordLayer
from aiompi.leaf.stream import Stream

RECORD_SIZE = 16 * 1024
BATCH_SIZE = 122 * 1024
"""How much is encrypted for one write. It stays in the processor's cache, and the kernel passes it
on in two full buffers of under 64 KiB. A short third one would cost nearly as much as those."""
BUFFER_SIZE = BATCH_SIZE + 4096
"""A batch with the headers and tags of its records."""
WOULD_BLOCK = -errno.EAGAIN
NOT_AUTHENTIC = -errno.EBADMSG


class TlsStream(Stream):
    """It differs from a plain stream in three ways.

    - After a write that was cut short, the next write must go on with the same bytes.
    - While ``buffered`` is true, there may be more to read although the socket is not readable.
    - From the first record that is not authentic, every call returns `NOT_AUTHENTIC`.
    """

    def __init__(self, sock: socket.socket, records: RecordLayer) -> None:
        Stream.__init__(self, sock)
        self.records = records
        self.incoming, self.outgoing = Span(), Span()
        self.incoming.allocate(BUFFER_SIZE)
        self.outgoing.allocate(BUFFER_SIZE)
        self.sent = self.filled = 0
        """``outgoing[sent:filled]`` waits for room in the socket."""
        self.failed = False

    def write(self, head: Span, start: int, stop: int, body: Span, offset: int, nbytes: int) -> int:
        # While records wait for room, their last byte does not count as written. So the caller
        # comes back, and a complete write needs nothing more from this process.
        done = 1 if self.filled else 0
        head_size = stop - start
        total = head_size + nbytes
        while not self.failed:
            error = self._flush()
            if self.filled:
                return done - 1 if done > 1 else error
            if done == total:
                return total
            end = min(total, done + BATCH_SIZE)
            if done < head_size:
                self._encrypt(head, start + done, min(end, head_size) - done)
                done = min(end, head_size)
            self._encrypt(body, offset + done - head_size, end - done)
            done = end
        return NOT_AUTHENTIC

    def _encrypt(self, source: Span, offset: int, nbytes: int) -> None:
        # One record at a time, so that OpenSSL's own output buffer stays small and in the cache.
        stop = offset + nbytes
        while offset < stop:
            if not self.records.encrypt(source, offset, min(RECORD_SIZE, stop - offset)):
                self.failed = True
            self.filled += self.records.take_output(self.outgoing, self.filled)
            offset += RECORD_SIZE

    def _flush(self) -> int:
        """Write what waits, or a part of it. Return 0 or ``-errno``."""
        if self.filled == 0:
            return 0
        count = Stream.write(self, self.outgoing, self.sent, self.filled, self.outgoing, 0, 0)
        self.sent += max(0, count)
        if self.sent == self.filled:
            self.sent = self.filled = 0
        return min(0, count)

    def read(self, target: Span, offset: int, nbytes: int) -> int:
        if self.failed:
            return NOT_AUTHENTIC
        if not self.buffered:
            count = self.receive_records()
            if count <= 0:
                return count
        done = self.records.decrypt(target, offset, min(nbytes, 2 * BUFFER_SIZE))
        self.failed = done < nbytes and not self.records.wants_input()
        self.buffered = done == nbytes or self.failed
        return done or (NOT_AUTHENTIC if self.failed else WOULD_BLOCK)

    def receive_records(self) -> int:
        """Read from the socket, and give that to OpenSSL. Return what `Stream.read` does."""
        count = Stream.read(self, self.incoming, 0, BUFFER_SIZE)
        if count > 0:
            self.records.feed(self.incoming, count)
        return count
