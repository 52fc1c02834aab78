"""Letters: short msgpack lists between ranks, outside every communicator and the budget.

So they reach a rank whose communicator is revoked or freed, or whose budget a flood has used up.
One that is longer than the smallest frame goes in parts, which the vc keeps in order.
"""

from collections.abc import Sequence
from typing import Any

import msgpack

from aiompi.core.peer import CONTROL_CONTEXT, Peer
from aiompi.core.send import Send
from aiompi.core.wire import COLLECTIVE, NOTICE
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import UNTYPED

REVOKE, PASS, JOIN, PROPOSE, ACCEPT, COMMIT = range(6)
"""A letter's first item. The second is a context id."""
ASK, USED, COUNTERS, ANSWER, DECLINE, RETIRE = range(6, 12)
"""The same, for the letters by which ranks retire collective tags."""
CANCELLED = 12
"""The sender has cancelled a constructor. The second item is the ``origin`` of what that makes."""
PART_SIZE = 1000
LONGEST_LETTER = 16 << 20


def post(peers: Sequence[Peer], *items: Any) -> None:
    """Send one letter to each of ``peers`` that is still there."""
    text = msgpack.packb(items)
    for peer in peers:
        for start in range(0, len(text), PART_SIZE):
            if peer.gone_error is None and not peer.peer_table.leaving:
                part = text[start : start + PART_SIZE]
                payload = Buffer()
                payload.hold(part)
                payload.cover(payload, 0, len(part), UNTYPED)
                more = int(start + PART_SIZE < len(text))
                send = Send(peer.peer_table.engine, "notice", 0, peer.identity.rank, more)
                send.prepare(CONTROL_CONTEXT, payload, COLLECTIVE | NOTICE)
                peer.send_queue.submit(send)


class ControlMessageReader:
    """Joins the parts of letters."""

    def __init__(self) -> None:
        self.begun: dict[Peer, bytearray] = {}

    def feed(self, peer: Peer, part: bytes, more: bool) -> Any:
        """The letter that ``part`` completes, or None. Raises `ValueError` for a malformed one."""
        text = self.begun.pop(peer, bytearray())
        if len(text) + len(part) > LONGEST_LETTER:
            raise ValueError(f"it is longer than {LONGEST_LETTER} bytes")
        text += part
        if more:
            self.begun[peer] = text
            return None
        return msgpack.unpackb(text, use_list=False)
