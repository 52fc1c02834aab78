"""What two ends of a vc tell each other beside frames: notes over the fabric, signals over TCP."""

import struct
from enum import IntEnum

LAYOUT = struct.Struct("5Q")


class Note(IntEnum):
    """Each comes with up to four numbers."""

    GREETING = 0
    """The first message. It makes the provider connect."""
    GOODBYE = 1
    """The last message."""
    SOURCE = 2
    """Handle, version, key, base: from now on, read this payload there."""
    MOVED = 3
    """Handle, version: no read of an earlier version is in flight."""
    FETCH = 4
    """Handle, offset, length, tag: a tagged receive waits for this chunk."""

    def pack(self, first: int = 0, second: int = 0, third: int = 0, fourth: int = 0) -> bytes:
        """The note as it is sent."""
        return LAYOUT.pack(self, first, second, third, fourth)


class Signal(IntEnum):
    """What goes over a lifeline. Each comes with up to three numbers."""

    TICKET = 0
    """The number and the ticket that the peer's messages must carry."""
    PING = 1
    PONG = 2
    """The next sequence numbers in and out, and how many transfers are deferred."""
    GOODBYE_HEARD = 3
