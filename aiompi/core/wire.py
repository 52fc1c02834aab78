"""The frame header: seven 64-bit words in the host's byte order.

====  ==========================================================================
word  holds
====  ==========================================================================
0     kind (4 bits), layout (4), flags (8), direct-copy handle (16), source (31)
1     context id
2     tag; for a collective, the id of the call
3     the length of the whole message, or a control frame's value
4     token (31 bits, from bit 0) and element code (31, from bit 32)
5     a bare array's shape hash, or a collective's fingerprint
6     a collective's count
====  ==========================================================================
"""

from aiompi.core.matching import Envelope
from aiompi.leaf.memory import Span
from aiompi.transports.table import HEADER_SIZE

EAGER = 1
"""An envelope with its payload."""
OFFER = 2
"""An envelope alone. The sender holds the payload under ``token``."""
PULL = 3
"""Receiver to sender: send the payload in DATA frames."""
SHARE = 4
"""Receiver to sender: the direct copy has begun, so help with it."""
DATA = 5
TAKEN = 6
"""Receiver to sender: the payload is no longer needed."""
CREDIT = 7
FAREWELL = 8
"""The last envelope has been sent, and none will be received. Held payloads can still be pulled."""

SYNCHRONOUS = 1
SMALL = 2
"""An OFFER that would have been EAGER with credit: the receiver pulls it if its budget allows."""
COLLECTIVE = 4
NOTICE = 8
"""About a collective call and not part of it. It needs no credit."""
FAILED = 16
PEER_FAILED = 32
FINISHED = 64

LAST_TOKEN = (1 << 31) - 1


class HeaderWriter(Span):
    """A header to send, rewritten for each frame."""

    def __init__(self) -> None:
        self.hold(bytearray(HEADER_SIZE))

    def start(self, kind: int, layout: int, flags: int, handle: int, source: int) -> None:
        """Word 0."""
        self.set_word(0, kind | layout << 4 | flags << 8 | handle << 16 | source << 32)

    def address(self, context: int, tag: int, detail: int, count: int) -> None:
        """Words 1, 2, 5 and 6, which only envelopes use."""
        self.set_word(8, context)
        self.set_word(16, tag)
        self.set_word(40, detail)
        self.set_word(48, count)

    def measure(self, size: int, token: int, element: int) -> None:
        """Words 3 and 4."""
        self.set_word(24, size)
        self.set_word(32, token | element << 32)


class Header(Envelope):
    """A header that has arrived."""

    def __init__(self, frame: Span) -> None:
        self.decode(frame)

    def decode(self, frame: Span) -> None:
        """What ``__init__`` does, callable without its overhead."""
        word = frame.word(0)
        self.kind = word & 15
        self.layout = word >> 4 & 15
        self.flags = word >> 8 & 255
        self.handle = word >> 16 & 65535
        self.source = word >> 32 & 0x7FFFFFFF
        self.context = frame.word(8)
        self.tag = frame.word(16)
        self.size = frame.word(24)
        word = frame.word(32)
        self.token = word & 0x7FFFFFFF
        self.element = word >> 32 & 0x7FFFFFFF
        self.detail = frame.word(40)
        self.count = frame.word(48)
        self.order = 0
        self.waiting = False
