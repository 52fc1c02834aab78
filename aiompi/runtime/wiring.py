"""Connects a rank to the layers above the core.

The layers that few programs need are imported on first use.
"""

import functools
import importlib
import os
from typing import TYPE_CHECKING

from aiompi import diagnostics
from aiompi.bootstrap.base import Bootstrap
from aiompi.comm.jobs import DynamicLayer, DynamicProcessCalls
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank
from aiompi.leaf import library

# Not on first use: a revocation may arrive when this process can't open any more files.
from aiompi.recovery.state import Recovery

if TYPE_CHECKING:
    from aiompi.diagnostics.deadlock_watch import DeadlockWatch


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
    """Load the `DeadlockWatch` for its first check or question. Short jobs end before."""
    engine = rank.engine

    @functools.cache
    def watch() -> "DeadlockWatch":
        from aiompi.diagnostics.deadlock_watch import DeadlockWatch

        return DeadlockWatch(rank, launcher)

    def check(question: int) -> None:
        try:
            loaded = watch()
        except OSError:  # the process is out of file descriptors for now
            check_in(diagnostics.DEADLOCK_CHECK_INTERVAL, 0)
            return
        if question:
            loaded.answer(question)
        else:
            loaded.check()

    def check_in(delay: float, question: int) -> None:
        engine.set_check((engine.now() + delay, functools.partial(check, question)))

    launcher.on_question = functools.partial(check_in, 0)
    check_in(diagnostics.DEADLOCK_CHECK_INTERVAL, 0)
