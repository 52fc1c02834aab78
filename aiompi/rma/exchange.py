"""`Exchange`: requests and their replies, as a window's origin and target sides both use them."""

import itertools
from collections.abc import Iterator

from aiompi.core.context import Context
from aiompi.core.progress import IDLE
from aiompi.core.receive import PostedReceive, Receive
from aiompi.core.send import Send
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.errors import ErrorClass, MPIError, PeerLeftError, ProcFailedError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import Control
from aiompi.rma.gateway import Gateway
from aiompi.rma.protocol import ANSWER, SERIAL_SHIFT, reply_tag

REASON_LIMIT = 800
"""A refusal must fit the smallest frame."""


def message_of(span: Span) -> Buffer:
    """All of a span, as a payload."""
    buffer = Buffer()
    buffer.cover(span, 0, span.nbytes, 0)
    return buffer


def new_span(nbytes: int) -> Span:
    """Private memory."""
    span = Span()
    span.allocate(nbytes)
    return span


def named(call: str, error: BaseException) -> BaseException:
    """``error``, whose message now begins with the call."""
    if not str(error).startswith(call):
        error.args = (f"{call}: {error}",)
    return error


class Exchange(Gateway):
    """The messages of one window."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.serials = itertools.count(1)

    def tell(
        self,
        name: str,
        rank: int,
        tag: int,
        detail: int = 0,
        count: int = 0,
        data: Buffer = NOTHING,
    ) -> Send:
        """Send a request that needs no answer, or a reply."""
        return self.send(name, rank, tag, detail, count, data, data.size == 0)

    def prepare(self, name: str, rank: int, tag: int, result: Buffer | None) -> tuple[int, Receive]:
        """The tag of a request that is to be answered, and the receive for the answer."""
        tag |= ANSWER | next(self.serials) << SERIAL_SHIFT
        return tag, self.expect(name, rank, reply_tag(tag), result)

    def refuse(self, rank: int, tag: int, error: BaseException, gone: int = -1) -> None:
        """Answer a request with an error."""
        error_class = error.error_code if isinstance(error, MPIError) else ErrorClass.OTHER
        if gone < 0 and isinstance(error, ProcFailedError):
            gone = error.ranks[0]
        reason = message_of(Span(str(error).encode()[:REASON_LIMIT]))
        self.send("refusal", rank, reply_tag(tag), gone, error_class, reason, True)

    def on_refusal(self, posting: PostedReceive, error_class: int, gone: int, why: bytes) -> None:
        text = f"{posting.describe()}: {why.decode(errors='replace')}"
        if error_class == ErrorClass.PROC_FAILED:
            posting.abandon(ProcFailedError(text, [gone]))
            self.context.rank_map.note_deaths([gone], posting.peer_rank)
        else:
            known = error_class if 0 < error_class <= max(ErrorClass) else ErrorClass.OTHER
            posting.abandon(PeerLeftError(text) if gone >= 0 else MPIError(text, known))

    def is_present(self, rank: int) -> bool:
        """Whether a rank is still there. A connection is opened, whose end will tell otherwise."""
        peer = self.context.rank_map.peer(rank)
        if peer.vc is None and peer.gone_error is None and rank != self.context.rank:
            peer.connect()
        return peer.gone_error is None

    def claim(self, control: Control) -> Iterator[int]:
        """Steps that end with the guard taken. It must be left before the next step."""
        while holder := control.claim(self.context.rank + 1):
            if self.context.peer_table.leaving:
                raise MPIError("this rank left the job", ErrorClass.PENDING)
            if 0 < holder <= self.context.size and self.is_present(holder - 1):
                yield IDLE  # it has lost its core, in the midst of one slice
            else:
                control.replace(0, holder, 0)
