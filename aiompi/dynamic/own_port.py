"""`SecondRank`: how a process connects to a port at which it accepts itself.

The two groups of an intercommunicator can't have a member in common. So the process gets a second
rank, in a job of its own, which makes the ``Connect``. Both ranks use one progress engine.
"""

import os

from aiompi.core.context import Context
from aiompi.core.context_table import RankExtension
from aiompi.core.leave import LeaveOperation
from aiompi.core.rank import Rank
from aiompi.dynamic.remote_processes import RemoteProcesses
from aiompi.recovery.state import Recovery
from aiompi.transports import selection
from aiompi.transports.table import PeerId


class SecondRank(RankExtension):
    """It is made on first need, and leaves its job when the first rank does."""

    def __init__(self, first: Rank) -> None:
        engine, on_error, secret = first.engine, first.engine.on_error, os.urandom(32)
        self.rank: Rank = Rank(
            PeerId(int.from_bytes(os.urandom(8)), 0),
            1,
            first.settings,
            engine,
            allow_pickle=True,
            fetch_card=lambda rank: self.rank.connections.card(),
            fetch_secret=lambda: secret,
        )
        engine.on_error = on_error
        self.rank.codec = self.rank.world.codec = self.rank.alone.codec = first.codec
        self.rank.connections.peer_table.control_callback = Recovery.of(self.rank).on_part
        RemoteProcesses.of(self.rank.alone, "Connect").resources = {}  # the ports are the first's
        self.leaving: LeaveOperation | None = None
        for name in first.connections.transports:
            transport = selection.create(name)
            self.rank.connections.add_transport(transport)
            engine.watch(transport.fileno())

    @classmethod
    def alone(cls, context: Context) -> Context:
        """The context of ``COMM_SELF`` on the second rank of the owner of ``context``."""
        first = Rank.of(context)
        second = first.extension(cls)
        if second is None:
            second = first.extensions[cls] = cls(first)
            RemoteProcesses.of(context, "Connect").resources[cls, second] = second
        return second.rank.alone

    def on_leave(self) -> None:
        self.leaving = LeaveOperation(self.rank)
        self.leaving.begin()

    def delays_leave(self) -> bool:
        return not (self.rank.closed or (self.leaving is not None and self.leaving.done))

    def close(self) -> None:
        self.rank.close("this rank left the job")

    def close_in_child(self) -> None:
        """Close a forked child's copies of its sockets."""
        self.rank.connections.finalize()
