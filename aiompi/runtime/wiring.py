"""Connects a rank to the layers above the core.

The layers that few programs need are imported on first use.
"""

import importlib
import os

from aiompi import diagnostics
from aiompi.bootstrap.base import Bootstrap
from aiompi.comm.jobs import DynamicLayer, DynamicProcessCalls
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank
from aiompi.leaf import library

# Not on first use: a revocation may arrive when this process can't open any more files.
from aiompi.recovery.state import Recovery


def wire_rank(rank: Rank) -> None:
    """Prepare a new rank, real or simulated, for use through communicators."""

    def on_control_message(peer: Peer, part: bytes, more: bool) -> None:
        Recovery.of(rank).on_part(peer, part, more)

    rank.connections.peer_table.control_callback = on_control_message
    DynamicLayer.load = _load_dynamic
    if not os.path.exists(library.PATH):  # then these need a file each, so they can't wait either
        for name in sorted(library.ON_FIRST_USE):
            importlib.import_module(name)


def _load_dynamic() -> DynamicProcessCalls:
    from aiompi import dynamic

    return dynamic


def watch_for_deadlocks(rank: Rank, launcher: Bootstrap) -> None:
    """Load and start the `DeadlockWatch` when its first check is due. Short jobs end before."""

    def load() -> None:
        try:
            from aiompi.diagnostics.deadlock_watch import DeadlockWatch
        except OSError:  # the process is out of file descriptors for now
            watch_for_deadlocks(rank, launcher)
        else:
            DeadlockWatch(rank, launcher).start()

    rank.engine.set_check((rank.engine.now() + diagnostics.DEADLOCK_CHECK_INTERVAL, load))
