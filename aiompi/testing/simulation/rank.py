"""`SimulatedRank`: the real `Rank`, with the simulation in place of a launcher."""

import asyncio
import contextvars
from collections.abc import Callable
from functools import partial
from typing import NoReturn, Protocol

from aiompi.bootstrap.base import RankExit
from aiompi.collectives.unmatched import unnoticed_mismatch
from aiompi.comm.base import simulated_rank
from aiompi.core.leave import LeaveOperation
from aiompi.core.progress import ProgressEngine
from aiompi.core.rank import Rank
from aiompi.errors import ErrorClass, MPIError
from aiompi.launch.notices import ExitNotices
from aiompi.runtime.wiring import wire_rank
from aiompi.testing.simulation.loop import VirtualLoop
from aiompi.testing.simulation.network import SeededNetwork
from aiompi.testing.simulation.scenario import Scenario
from aiompi.testing.simulation.scheduler import RunQueue, Scheduler, current_run_queue
from aiompi.testing.simulation.transport import MemoryTransport
from aiompi.transports.self_transport import SelfTransport
from aiompi.transports.table import PeerId

JOB = 0
"""With this job number a process id is a rank in the world."""
in_engine = contextvars.ContextVar("in_engine", default=False)
"""True during the engine's own polls, which always end. A program's own polls may not."""


class SimulatedLauncher(Protocol):
    """The part of `job.Simulation` that a rank uses."""

    scenario: Scenario
    scheduler: Scheduler
    loop: VirtualLoop
    network: SeededNetwork
    hosts: tuple[int, ...]
    notices: ExitNotices
    base_context: contextvars.Context

    def card(self, number: int, /) -> bytes: ...

    def report_exit(self, rank_exit: RankExit, /) -> None: ...

    async def barrier(self) -> None: ...

    def fail(self, error: BaseException, number: int | None, /) -> None: ...

    def call_in_scheduler(self, callback: Callable[[], None]) -> None: ...


class SimulatedLeave(LeaveOperation):
    """Checks for completion after each turn of its rank. A timer would hide a deadlock."""

    def _check(self, interval: float) -> None:
        self.look()


class SimulatedRank(Rank):
    """``halted`` is set when its program is being cancelled. Its exceptions are then ignored."""

    def __init__(self, simulation: SimulatedLauncher, number: int) -> None:
        scheduler, scenario = simulation.scheduler, simulation.scenario
        super().__init__(
            PeerId(JOB, number),
            scenario.size,
            scenario.settings,
            ProgressEngine(scheduler.time, 0.0, False),
            allow_pickle=scenario.allow_pickle,
            fetch_card=simulation.card,
            fetch_secret=bytes,
            find_host=simulation.hosts.__getitem__,
        )
        self.simulation = simulation
        self.number = number
        self.halted = False
        self.world.rank_map.known_hosts = simulation.hosts
        self.run_queue = RunQueue(self.engine)
        self.notices = self
        wire_rank(self)
        self.transport = MemoryTransport(simulation.network)
        self.transport.on_arrival = partial(scheduler.signal, self.run_queue)
        self.transport.on_idle = self._on_idle
        self.connections.add_transport(SelfTransport("self"))
        self.connections.add_transport(self.transport)
        self.base_context = simulation.base_context.copy()
        self.base_context.run(simulated_rank.set, self)
        self.base_context.run(current_run_queue.set, self.run_queue)
        self.engine.context = self.base_context.copy()
        self.engine.context.run(in_engine.set, True)
        self.run_queue.on_signal = partial(self.engine.context.run, self.poll_thoroughly)
        self.engine.attach(simulation.loop)

    def new_context(self) -> contextvars.Context:
        """A context in which code runs as this rank."""
        return self.base_context.copy()

    def _on_idle(self) -> None:
        if in_engine.get():
            return
        self.simulation.scheduler.on_empty_poll(self.simulation.loop)
        if self.closed:  # while it was parked
            raise asyncio.CancelledError
        self.engine.thread = self.simulation.scheduler.driver

    def watch(self, ranks: list[int]) -> None:
        """See `aiompi.core.rank.NoticeSource`."""
        self.notify(self.simulation.notices.watch(self.number, ranks))

    def state_of(self, rank: int) -> str:
        """See `aiompi.core.rank.NoticeSource`."""
        self.notify(exits := self.simulation.notices.watch(self.number, [rank]))
        return exits[0].state if exits else ""

    def announce_leave(self) -> None:
        """See `aiompi.core.rank.NoticeSource`."""
        self.simulation.report_exit(RankExit(self.number, "leaving"))

    def notify(self, exits: list[RankExit]) -> None:
        """Take a notice from the launcher."""
        for each in exits:
            self._call_in_poll(partial(self.on_rank_exit, *each))

    def _call_in_poll(self, callback: Callable[[], None]) -> None:
        self.engine.call_later(0, callback)
        self.simulation.scheduler.signal(self.run_queue)

    def reattach(self) -> None:
        """For a checkpoint: the engine has other transports now."""
        self.engine.attach(self.simulation.loop)

    async def renew(self) -> None:
        """For a checkpoint: wait until every rank has started its transports again."""
        await self.simulation.barrier()

    def drop_out(self) -> None:
        """For a checkpoint that can't be completed."""
        self.close(str(self.failure))

    async def leave(self) -> None:
        """Flush and close, as at the end of `aiompi.run`."""
        if self.checkpoint is not None:
            await self.checkpoint.finish(None)
        operation = SimulatedLeave(self)
        operation.begin()
        if not operation.done:
            self.run_queue.after_turn = partial(self._check_leave, operation)
            await operation.wait()
            self.run_queue.after_turn = None
        operation.log_losses()
        error = unnoticed_mismatch(self)
        self.close("this rank left the job")
        if error is not None:
            raise error

    def _check_leave(self, operation: LeaveOperation) -> None:
        vcs = self.transport.vcs
        if not (vcs and all(vc.sent_end for vc in vcs)):  # otherwise only replies are missing
            operation.look()
            if not self.connections.transports["self"].arm():
                self.engine.wake()  # nothing arrives to say that this vc is ending

    def halt(self, why: str) -> None:
        """Cancel the rank's tasks and close it, without notifying any peer."""
        self.halted = self.peer_table.leaving = True
        self.run_queue.after_turn = None
        for task in self.run_queue.tasks:
            if task is not asyncio.current_task():  # which is already ending
                task.cancel()
        if not self.closed:
            for operation in list(self.pending()):
                # Otherwise each would be logged as an error that nobody retrieved.
                operation.cancel()
            self.close(why)
        self.simulation.scheduler.queue(self.run_queue)

    def abort(self, errorcode: int) -> NoReturn:
        """`Comm.Abort`: end the simulation, and not the process."""
        error = MPIError(f"rank {self.number} called Abort({errorcode})", ErrorClass.PROC_ABORTED)
        self.simulation.call_in_scheduler(partial(self.simulation.fail, error, self.number))
        raise asyncio.CancelledError
