"""Connects the core to the layers above it, which it must not import."""

from aiompi.comm.jobs import DynamicLayer, DynamicProcessCalls
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank

# Not on first use: a revocation may arrive when this process can't open any more files.
from aiompi.recovery.state import Recovery


def wire_rank(rank: Rank) -> None:
    """Prepare a new rank, real or simulated, for use through communicators."""

    def on_control_message(peer: Peer, part: bytes, more: bool) -> None:
        Recovery.of(rank).on_part(peer, part, more)

    rank.connections.peer_table.control_callback = on_control_message
    DynamicLayer.load = _load_dynamic


def _load_dynamic() -> DynamicProcessCalls:
    from aiompi import dynamic

    return dynamic
