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
from aiompi.leaf.memory import Span, Words

EAGER = 1
"""An envelope with its payload."""
RTS = 2
"""An envelope alone. The sender holds the payload under ``token``."""
CTS = 3
"""Receiver to sender: send the payload in DATA frames."""
SHARE = 4
"""Receiver to sender: the direct copy has begun, so help with it."""
DATA = 5
FIN = 6
"""Receiver to sender: the payload is no longer needed."""
CREDIT = 7
CLOSE = 8
"""The last envelope has been sent, and none will be received. Held payloads can still be pulled,
and a backlog asked for. The value is 1 if the rank has failed."""
PAUSE = 9
"""For a checkpoint. The first: no other frame follows. The second: all of yours have arrived."""
PAID_OFFER = 10
"""An OFFER that costs credit, because its sender has used up its free ones."""
BACKLOG = 11
"""A signal of `aiompi.core.backlog`, named by ``token``. Its value is in the place of the tag."""
CANCEL = 12
"""Sender to receiver: drop the synchronous message ``token``, if nothing has matched it."""
CANCEL_REPLY = 13
"""The value is 1 if the message was dropped, and 0 if it had been matched."""

SYNCHRONOUS = 1
SMALL = 2
"""An OFFER that would have been EAGER with credit: the receiver pulls it if its budget allows."""
COLLECTIVE = 4
NOTICE = 8
"""About a collective call and not part of it. It needs no credit."""
FAILED = 16
PEER_FAILED = 32
FINISHED = 64
RMA = 128

LAST_TOKEN = (1 << 31) - 1


class HeaderWriter(Words):
    """A header to send, rewritten for each frame."""

    def start(self, kind: int, layout: int, flags: int, handle: int, source: int) -> None:
        """Word 0."""
        self.w0 = kind | layout << 4 | flags << 8 | handle << 16 | source << 32

    def address(self, context: int, tag: int, detail: int, count: int) -> None:
        """Words 1, 2, 5 and 6, which only envelopes and BACKLOG frames use."""
        self.w1 = context
        self.w2 = tag
        self.w5 = detail
        self.w6 = count

    def measure(self, size: int, token: int, element: int) -> None:
        """Words 3 and 4."""
        self.w3 = size
        self.w4 = token | element << 32


class Header(Envelope):
    """A header that has arrived."""

    def decode(self, frame: Span, words: Words) -> None:
        """Read ``frame``, by way of ``words``. This takes the place of ``__init__``."""
        words.write(0, frame, 0, words.nbytes)
        self.kind = words.w0 & 15
        self.layout = words.w0 >> 4 & 15
        self.flags = words.w0 >> 8 & 255
        self.handle = words.w0 >> 16 & 65535
        self.source = words.w0 >> 32 & 0x7FFFFFFF
        self.context = words.w1
        self.tag = words.w2
        self.size = words.w3
        self.token = words.w4 & 0x7FFFFFFF
        self.element = words.w4 >> 32 & 0x7FFFFFFF
        self.detail = words.w5
        self.count = words.w6
        self.order = 0
        self.waiting = False


def token_of(frame: Span) -> int:
    """The token in a header."""
    return frame.word(32) & LAST_TOKEN
