"""`Member`: a simulated rank. It is the real `Rank`, with the simulation for its launcher.

A launcher tells every rank of each one that leaves, which here would cost ranks squared. So a
member hears only of those it has dealt with, and looks the others up when it first names them.
"""

import asyncio
import contextvars
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from aiompi.collectives.unmatched import unnoticed_mismatch
from aiompi.comm.base import simulated_rank
from aiompi.core.leave import LeaveOperation
from aiompi.core.peer import Peer
from aiompi.core.progress import ProgressEngine
from aiompi.core.rank import Rank
from aiompi.errors import ErrorClass, MPIError
from aiompi.testing.simulation.scheduler import Lane, current_lane
from aiompi.testing.simulation.transport import MemoryTransport
from aiompi.transports.loopback import SelfTransport
from aiompi.transports.table import PeerId

if TYPE_CHECKING:
    from aiompi.testing.simulation.run import Run

JOB = 0
"""With this job number a process id is a rank in the world."""
in_engine = contextvars.ContextVar("in_engine", default=False)
"""Tells the engine's own polls, which always come to an end, from those of the program."""


class PromptDeparture(LeaveOperation):
    """Looks after each turn of its rank, not on a timer, which would hide a deadlock."""

    def _check(self, interval: float) -> None:
        self.look()


class Member(Rank):
    """``halted`` once its program is being cancelled, and what that raises no longer counts."""

    def __init__(self, run: "Run", number: int) -> None:
        scheduler, scenario = run.scheduler, run.scenario
        super().__init__(
            PeerId(JOB, number),
            scenario.size,
            scenario.settings,
            ProgressEngine(scheduler.time, 0.0, False),
            allow_pickle=scenario.allow_pickle,
            fetch_card=run.card,
            fetch_secret=bytes,
            find_host=run.hosts.__getitem__,
        )
        self.run = run
        self.number = number
        self.halted = False
        self.world.rank_map.known_hosts = run.hosts
        self.lane = Lane(self.engine)
        self._catching_up = False
        self.transport = MemoryTransport(run.network)
        self.transport.on_arrival = partial(scheduler.signal, self.lane)
        self.transport.on_idle = self._on_idle
        self.add_transport(SelfTransport("self"))
        self.add_transport(self.transport)
        self.variables = run.variables.copy()
        self.variables.run(simulated_rank.set, self)
        self.variables.run(current_lane.set, self.lane)
        self.engine.context = self.variables.copy()
        self.engine.context.run(in_engine.set, True)
        self.lane.on_signal = partial(self.engine.context.run, self.poll_thoroughly)
        self.engine.attach(run.loop)

    def new_context(self) -> contextvars.Context:
        """A context in which code runs as this rank."""
        return self.variables.copy()

    def _on_idle(self) -> None:
        if in_engine.get():
            return
        self.run.scheduler.polled_in_vain(self.run.loop)
        if self.closed:  # during a nap
            raise asyncio.CancelledError
        self.engine.thread = self.run.scheduler.driver

    def peer(self, process: int) -> Peer:
        known = self.peers.get(process)
        if known is not None:
            return known
        peer = super().peer(process)
        if process in self.run.left:
            self._catching_up = True
            peer.on_notice(True)
            self._catching_up = False
        return peer

    def on_peer_gone(self, peer: Peer) -> None:
        if not self._catching_up:  # else whoever asked for the peer is about to look at it
            super().on_peer_gone(peer)

    def hear_of_leavers(self, ranks: Collection[int]) -> None:
        """Take the word that ``ranks`` have left. They are in the run's ``left`` already."""
        self.peer_table.anyone_gone = True
        met = [
            rank for rank, peer in self.peers.items() if rank in ranks and peer.gone_error is None
        ]
        all_queues = self.peer_table.queue_table.by_context.values()
        if met or any(each.posted.count or each.probes.count for each in all_queues):
            self._in_a_poll(partial(self._on_leavers, met))

    def _on_leavers(self, met: list[int]) -> None:
        for rank in met:
            self.on_notice(rank, True)
        for identifier, queues in list(self.peer_table.queue_table.by_context.items()):
            for posting in queues.waiting_receives():
                self.contexts[identifier & ~1].fail_if_unmatchable(posting)

    def hear_of_death(self, rank: int) -> None:
        """Take the word that ``rank`` has died."""
        self._in_a_poll(partial(self.on_notice, rank, False))

    def _in_a_poll(self, callback: Callable[[], None]) -> None:
        self.engine.call_later(0, callback)
        self.run.scheduler.signal(self.lane)

    def reattach(self) -> None:
        """For a checkpoint: the engine has other transports now."""
        self.engine.attach(self.run.loop)

    async def renew(self) -> None:
        """For a checkpoint: wait until every rank has started its transports again."""
        await self.run.meet()

    def drop_out(self) -> None:
        """For a checkpoint that can't be completed."""
        self.close(str(self.failure))

    async def leave(self) -> None:
        """Flush and close, as at the end of `aiompi.run`."""
        if self.checkpoint is not None:
            await self.checkpoint.finish(None)
        departure = PromptDeparture(self)
        departure.begin()
        if not departure.done:
            self.lane.after_turn = partial(self._look_at, departure)
            await departure.wait()
            self.lane.after_turn = None
        departure.log_losses()
        error = unnoticed_mismatch(self)
        self.close("this rank left the job")
        if error is not None:
            raise error

    def _look_at(self, departure: LeaveOperation) -> None:
        wires = self.transport.wires
        if not (wires and all(wire.said_end for wire in wires)):  # else only answers are due
            departure.look()
            if not self.transports["self"].arm():
                self.engine.wake()  # nothing arrives to say that this vc is ending

    def halt(self, why: str) -> None:
        """Cancel the rank's tasks and close it, without a word to any peer."""
        self.halted = self.peer_table.leaving = True
        self.lane.after_turn = None
        for task in self.lane.tasks:
            if task is not asyncio.current_task():  # which is on its way out
                task.cancel()
        if not self.closed:
            for operation in list(self.pending()):
                operation.cancel()  # or each would be logged as an error that nobody retrieved
            self.close(why)
        self.run.scheduler.queue(self.lane)

    def abort(self, errorcode: int) -> NoReturn:
        """`Comm.Abort`: end the simulation, and not the process."""
        error = MPIError(f"rank {self.number} called Abort({errorcode})", ErrorClass.PROC_ABORTED)
        self.run.on_driver(partial(self.run.fail, error, self.number))
        raise asyncio.CancelledError
