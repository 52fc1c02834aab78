"""`Stream` on Python's socket methods, for use without a compiler. ``stream.pyx`` shadows it."""

import errno
import socket

from aiompi.leaf.memory import Span


class Stream:
    """Reads and writes spans on a non-blocking socket. A failure returns ``-errno``."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.descriptor = sock.fileno()
        """The owner sets it to -1 when it closes the socket."""
        self.buffered = False
        """Whether a subclass may hold input that it has read from the socket already."""

    def write(self, head: Span, start: int, stop: int, body: Span, offset: int, nbytes: int) -> int:
        """Write ``head[start:stop]``, then a part of ``body``. Return how many bytes were taken."""
        parts = [head.view(start, stop - start), body.view(offset, nbytes)]
        try:
            return self.sock.sendmsg(parts, (), socket.MSG_NOSIGNAL)
        except OSError as error:
            return -(error.errno or errno.EIO)

    def read(self, target: Span, offset: int, nbytes: int) -> int:
        """Read at most ``nbytes``. Return how many there were; 0 is the end of the stream."""
        try:
            return self.sock.recv_into(target.view(offset, nbytes))
        except OSError as error:
            return -(error.errno or errno.EIO)


def find_ready(selector: int, found: Span) -> int:
    """Store the ready descriptors of an epoll set in ``found`` as words, and return their number.

    -1 means that the caller must ask its selector.
    """
    return -1
