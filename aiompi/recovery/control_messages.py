"""Control messages: short msgpack lists that ranks exchange outside every communicator.

They need no credit. So they reach a rank whose communicator is revoked or freed, or whose budget is
used up. A message that is longer than the smallest frame is sent in parts, which arrive in order.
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
"""The first item of a message is its kind. The second is a context id.

PASS answers a REVOKE for a context that this rank does not have.
"""
ASK, USED, COUNTERS, ANSWER, DECLINE, RETIRE = range(6, 12)
"""The kinds by which ranks retire the counters of collective tags."""
CANCELLED = 12
"""The sender has cancelled a constructor. The second item is the ``origin`` of its contexts."""
WAITING, CLOSING = 13, 14
"""The kinds of `aiompi.recovery.closing`."""
PART_SIZE = 1000
MAX_LENGTH = 16 << 20


def post(peers: Sequence[Peer], *items: Any) -> None:
    """Send one control message to each of ``peers`` that is not gone."""
    packed = msgpack.packb(items)
    for peer in peers:
        for start in range(0, len(packed), PART_SIZE):
            if peer.gone_error is None and not peer.peer_table.leaving:
                part = packed[start : start + PART_SIZE]
                payload = Buffer()
                payload.hold(part)
                payload.cover(payload, 0, len(part), UNTYPED)
                more = int(start + PART_SIZE < len(packed))
                send = Send(peer.peer_table.engine, "notice", 0, peer.identity.rank, more)
                send.prepare(CONTROL_CONTEXT, payload, COLLECTIVE | NOTICE)
                peer.send_queue.submit(send)


class ControlMessageReader:
    """Reassembles control messages from their parts."""

    def __init__(self) -> None:
        self.incomplete: dict[Peer, bytearray] = {}

    def feed(self, peer: Peer, part: bytes, more: bool) -> Any:
        """The message that ``part`` completes, or None. Raises `ValueError` if it is malformed."""
        packed = self.incomplete.pop(peer, bytearray())
        if len(packed) + len(part) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH} bytes")
        packed += part
        if more:
            self.incomplete[peer] = packed
            return None
        return msgpack.unpackb(packed, use_list=False)
