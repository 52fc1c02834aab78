"""The wire format, and `FrameWriter`, which gives frames to the transport.

A frame is a header and a payload. The header is seven 64-bit words in the host's byte order:

====  ==========================================================================
word  holds
====  ==========================================================================
0     kind (4 bits), layout (4), flags (8), direct-copy handle (16), source (31)
1     context id
2     tag; for a collective, the id of the call
3     the length of the whole message, or a control frame's value
4     token (31 bits, from bit 0) and element code (31, from bit 32)
5     a bare array's shape hash, or a collective's fingerprint
6     a collective's count, or the scope number of a point-to-point message
====  ==========================================================================

An *envelope* is the frame that begins a message, and that a receive matches: EAGER or RTS.
"""

from collections import deque
from typing import Any

from aiompi.core.matching import Envelope
from aiompi.core.progress import ProgressEngine
from aiompi.counters import Counters
from aiompi.datatypes.buffers import NOTHING
from aiompi.leaf.memory import Span, Words
from aiompi.transports.table import HEADER_SIZE, Link, Transport

# The kinds of frame. `aiompi.core.rendezvous` explains RTS to FIN, CANCEL and CANCEL_REPLY.
EAGER = 1
"""An envelope with its payload. If its only flag is SYNCHRONOUS, a FIN answers it."""
RTS = 2
CTS = 3
SHARE = 4
DATA = 5
FIN = 6
CREDIT = 7
"""Grants, recalls or returns credit, as its token says. See `aiompi.core.credits`."""
CLOSE = 8
"""The last envelope has been sent, and no more will be received. The peer can still ask for
payloads and for messages in the backlog. The value is 1 if the rank has failed."""
PAUSE = 9
"""For a checkpoint. The first: no other frame follows. The second: all of yours have arrived."""
PAID_RTS = 10
"""An RTS that costs credit, because its sender has used up its free ones."""
BACKLOG = 11
"""A signal of `aiompi.core.backlog`, named by ``token``. Its value is in the place of the tag."""
CANCEL = 12
CANCEL_REPLY = 13
EARLY_DATA = 14
EAGER_RTS = 15
"""An RTS that costs the credit of an EAGER frame. Its DATA frames follow without a CTS."""

# The flags of an envelope.
SYNCHRONOUS = 1
SMALL = 2
"""An RTS that would have been EAGER with credit. The receiver fetches it if it has room."""
COLLECTIVE = 4
NOTICE = 8
"""A control message, for example that a collective call has failed. It needs no credit."""
FAILED = 16
PEER_FAILED = 32
FINISHED = 64
RMA = 128

NOT_NEEDED, COPIED, REVOKED = range(3)
"""The values of a FIN frame."""
LAST_TOKEN = (1 << 31) - 1
# C ints when compiled. Other modules could not import those.
_EAGER, _COLLECTIVE, _RMA = EAGER, COLLECTIVE, RMA


class RawHeader(Words):
    """The words of one header. The same object is rewritten for each frame."""

    def set_kind(self, kind: int, layout: int, flags: int, handle: int, source: int) -> None:
        """Write word 0."""
        self.w0 = kind | layout << 4 | flags << 8 | handle << 16 | source << 32

    def set_address(self, context: int, tag: int, detail: int, count: int) -> None:
        """Write words 1, 2, 5 and 6, which only envelopes and BACKLOG frames use."""
        self.w1 = context
        self.w2 = tag
        self.w5 = detail
        self.w6 = count

    def set_size(self, size: int, token: int, element: int) -> None:
        """Write words 3 and 4."""
        self.w3 = size
        self.w4 = token | element << 32

    def set_eager(
        self,
        context: int,
        tag: int,
        source: int,
        flags: int,
        layout: int,
        element: int,
        detail: int,
        count: int,
        size: int,
    ) -> None:
        """Write all the words of an EAGER frame that needs no token."""
        self.set_kind(_EAGER, layout, flags, 0, source)
        self.set_address(context, tag, detail, count)
        self.set_size(size, 0, element)

    def copy(self, other: "RawHeader") -> None:
        """Take the words of ``other``."""
        self.w0, self.w1, self.w2, self.w3 = other.w0, other.w1, other.w2, other.w3
        self.w4, self.w5, self.w6 = other.w4, other.w5, other.w6

    def load(self, frame: Span) -> int:
        """Copy the header of a frame that has arrived, and return its kind."""
        self.write(0, frame, 0, self.nbytes)
        kind: int = self.w0 & 15
        return kind


class Header(Envelope):
    """The fields of a header that has arrived."""

    def decode(self, raw: RawHeader) -> None:
        """Set every field. This takes the place of ``__init__``."""
        self.kind = raw.w0 & 15
        self.layout = raw.w0 >> 4 & 15
        self.flags = raw.w0 >> 8 & 255
        self.handle = raw.w0 >> 16 & 65535
        self.source = raw.w0 >> 32 & 0x7FFFFFFF
        self.context = raw.w1
        self.tag = raw.w2
        self.size = raw.w3
        self.token = raw.w4 & 0x7FFFFFFF
        self.element = raw.w4 >> 32 & 0x7FFFFFFF
        self.detail = raw.w5
        self.count = raw.w6
        self.order = 0
        self.waiting = False


def token_of(frame: Span) -> int:
    """The token in a header."""
    return frame.word(32) & LAST_TOKEN


class FrameWriter:
    """Writes frames to one peer, and keeps the control frames that the transport has no room for.

    ``transport`` and the counters are set when the peer's transport has been chosen.
    """

    transport: Transport
    point_to_point: Counters
    collective: Counters
    one_sided: Counters
    inbound: Any
    """The `aiompi.core.message.Inbound` of the same peer."""

    def __init__(self, link: Link, process: int, engine: ProgressEngine, slice_size: int) -> None:
        self.link = link
        self.process = process
        self.engine = engine
        self.slice_size = slice_size
        self.header = RawHeader()
        self.blocked = True
        """True while the connection is not open, or the transport has no room."""
        self.control: deque[tuple[int, int, int, int, int, Counters | None]] = deque()
        """Kind, token, value, context, tag, and the counters that count the frame."""
        self.partial: tuple[Span, Span] | None = None
        """The header and payload of a frame that the transport has taken only in part."""
        self.partial_owner: object = None
        """The send that the payload of ``partial`` belongs to."""

    def counters_for(self, flags: int) -> Counters:
        """The counters of a message with these flags."""
        if flags & _COLLECTIVE:
            return self.collective
        return self.one_sided if flags & _RMA else self.point_to_point

    def put(self, payload: Span, nbytes: int, owner: object) -> bool:
        """Give the transport a frame with ``header``. True means that it will go out."""
        vc = self.link.vc
        assert vc is not None
        if self.transport.send(vc, self.header, payload, 0, nbytes):
            return True
        self.blocked = True
        if vc.partly_sent:
            part = Span()
            part.narrow(payload, 0, nbytes)
            self.partial = Span(self.header.read(0, HEADER_SIZE)), part
            self.partial_owner = owner
        return vc.partly_sent

    def finish_partial(self) -> object:
        """Go on with ``partial``. Return its owner if the transport now has the whole frame."""
        assert self.link.vc is not None
        assert self.partial is not None
        header, payload = self.partial
        if not self.transport.send(self.link.vc, header, payload, 0, payload.nbytes):
            self.blocked = True
            return None
        owner, self.partial, self.partial_owner = self.partial_owner, None, None
        return owner

    def copy_partial(self, owner: object) -> None:
        """Copy the payload of ``partial`` if it is ``owner``'s, whose buffer is about to go."""
        if self.partial is not None and self.partial_owner is owner:
            header, payload = self.partial
            self.partial = header, Span(payload.read(0, payload.nbytes))

    def send_control(self, kind: int, token: int, value: int, counters: Counters | None) -> None:
        """Send a frame without payload, ahead of all waiting messages."""
        if self.control or not self._put_control(kind, token, value, 0, 0, counters):
            self.control.append((kind, token, value, 0, 0, counters))
            self.flush_control()
        if not self.engine.awake:
            self.engine.wake()

    def send_signal(self, signal: int, context: int, value: int) -> None:
        """As `send_control`, for a BACKLOG frame."""
        self.control.append((BACKLOG, signal, 0, context, value, None))
        self.flush_control()
        self.engine.wake()

    def flush_control(self) -> None:
        """Send the waiting control frames that the transport has room for."""
        while self.control:
            kind, token, value, context, tag, counters = self.control[0]
            if not self._put_control(kind, token, value, context, tag, counters):
                break
            self.control.popleft()

    def _put_control(
        self, kind: int, token: int, value: int, context: int, tag: int, counters: Counters | None
    ) -> bool:
        if self.blocked or self.partial is not None:
            return False
        self.header.set_kind(kind, 0, 0, 0, 0)
        self.header.set_address(context, tag, 0, 0)
        self.header.set_size(value, token, 0)
        taken = self.put(NOTHING, 0, None)
        if taken and counters is not None:
            counters.headers += 1
        return taken
