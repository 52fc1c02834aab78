"""`Run`: one simulation, from its first rank to the end of its last task.

It does a launcher's work: it starts the ranks, tells them who is gone, and ends them all at the
first failure. Only `start`, `stop`, `insist` and `on_driver` are for other threads.
"""

import asyncio
import contextvars
import ctypes
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable
from random import Random
from typing import Any

from aiompi.comm.base import simulated_rank
from aiompi.comm.communicator import COMM_WORLD, Intracomm
from aiompi.diagnostics.stall_report import name_ranks
from aiompi.errors import ArgumentTypeError, DeadlockError, MPIError, ProcFailedError
from aiompi.runtime.forgotten import explain_misplaced_await
from aiompi.testing.simulation.deadlock import describe_waits, running_site
from aiompi.testing.simulation.loop import VirtualLoop
from aiompi.testing.simulation.member import Member
from aiompi.testing.simulation.network import FixedNetwork, SeededNetwork, place
from aiompi.testing.simulation.scenario import Scenario
from aiompi.testing.simulation.scheduler import Scheduler, current_lane

NOTICE_DELAY = 0.01
"""Virtual seconds until the ranks hear that one is gone. Those that leave meanwhile go with it."""


class Run:
    """Ends with ``results`` or a ``failure``, and then calls ``on_end`` from its own thread."""

    def __init__(
        self,
        program: Callable[[Intracomm], Awaitable[Any]],
        scenario: Scenario,
        on_end: Callable[[], object],
    ) -> None:
        self.program = program
        self.scenario = scenario
        self.on_end = on_end
        self.scheduler = Scheduler(Random(scenario.seed), self)
        hosts = scenario.hosts
        if not isinstance(hosts, tuple):
            hosts = place(scenario.size, hosts, self.scheduler.random)
        self.hosts = hosts
        self.network = (
            SeededNetwork(self.scheduler, hosts)
            if scenario.latency is None
            else FixedNetwork(self.scheduler, hosts, scenario.latency)
        )
        self.loop = VirtualLoop(self.scheduler, self.network.local_delay)
        self.variables = contextvars.copy_context()
        self.variables.run(simulated_rank.set, None)
        self.variables.run(current_lane.set, self.scheduler.common)
        self.members: list[Member] = []
        self.present: dict[int, Member] = {}
        self.left: set[int] = set()
        """The ranks that everyone may know to have left."""
        self.results: list[Any] = [None] * scenario.size
        self.failure: BaseException | None = None
        self._leavers: set[int] = set()
        self._meeting: list[asyncio.Future[None]] = []
        self._cards: dict[int, bytes] = {}
        self._ending = False
        self._stopping = False
        self._turns_seen = -1
        self._blocked: dict[int, str] = {}

    def start(self) -> None:
        """Begin, in a new thread."""
        self.scheduler.call_from_thread(self._start_ranks)
        self.scheduler.start_driver()

    def _start_ranks(self) -> None:
        self.members = [Member(self, number) for number in range(self.scenario.size)]
        self.present = dict(enumerate(self.members))
        for member in self.members:
            self.scheduler.at(self.network.local_delay(), self._start_rank, member)

    def _start_rank(self, member: Member) -> None:
        if not member.halted:
            self.loop.create_task(self._live(member), name="main", context=member.new_context())

    async def _live(self, member: Member) -> None:
        __tracebackhide__ = True
        try:
            try:
                call = self.program(COMM_WORLD)
                if not inspect.isawaitable(call):
                    raise ArgumentTypeError("simulate needs an `async def` function")
                result = await call
            except SystemExit as ending:
                if ending.code not in (0, None):
                    raise
                result = None
            if member.failure is not None:
                raise member.failure
            if not member.halted:
                self.results[member.number] = result
                await member.leave()
                self._on_left(member)
        except BaseException as error:
            if isinstance(error, GeneratorExit):
                raise
            self.on_raised(member, error)

    def on_raised(self, member: Member, error: BaseException) -> None:
        """Fail with what a rank has raised, unless we brought that about."""
        explain_misplaced_await(error)
        if not (member.halted or self._stopping or self.scheduler.finished):
            self.fail(error, member.number)

    def card(self, rank: int) -> bytes:
        """A rank's business card."""
        if rank not in self._cards:
            self._cards[rank] = self.members[rank].card()
        return self._cards[rank]

    async def meet(self) -> None:
        """The launcher's barrier. Raises `ProcFailedError` if a rank has been killed."""
        self._meeting.append(self.loop.create_future())
        arrival = self._meeting[-1]
        self._settle_meeting()
        await arrival

    def _settle_meeting(self) -> None:
        gone = sorted(set(range(self.scenario.size)) - self.present.keys()) if self._meeting else []
        if gone or len(self._meeting) == self.scenario.size:
            arrivals, self._meeting = self._meeting, []
            for arrival in (each for each in arrivals if not each.done()):
                if gone:
                    arrival.set_exception(ProcFailedError(f"{name_ranks(gone)} died", gone))
                else:
                    arrival.set_result(None)

    def _on_left(self, member: Member) -> None:
        for task in member.lane.tasks:
            if task is not asyncio.current_task():
                task.cancel()
        if not self._leavers:
            self.scheduler.at(self.scheduler.now + NOTICE_DELAY, self._tell_of_leavers, None)
        self._leavers.add(member.number)
        self._remove(member)

    def _remove(self, member: Member) -> None:
        del self.present[member.number]
        self._settle_meeting()
        if not self.present:
            self._end()

    def _tell_of_leavers(self, _: None) -> None:
        leavers, self._leavers = self._leavers, set()
        self.left |= leavers
        for member in self.present.values():
            member.hear_of_leavers(leavers)

    def kill(self, rank: int) -> None:
        """End a rank as a signal would, unless it is gone."""
        member = self.present.get(rank)
        if member is None:
            return
        if self.scenario.on_failure == "abort":
            message = f"rank {rank} was killed; give on_failure='continue' to let the others go on"
            self.fail(ProcFailedError(message, [rank]), None)
            return
        # As under the launcher, the word comes after everything that the rank had sent.
        sent = max([self.scheduler.now, *(wire.last_arrival for wire in member.transport.wires)])
        member.halt("this rank was killed")
        self.results[rank] = ProcFailedError(f"rank {rank} was killed", [rank])
        self.scheduler.at(sent + NOTICE_DELAY, self._tell_of_death, rank)
        self._remove(member)

    def _tell_of_death(self, rank: int) -> None:
        for member in self.present.values():
            member.hear_of_death(rank)

    def fail(self, error: BaseException, rank: int | None) -> None:
        """End the run with ``error``, unless it has failed before."""
        if self.failure is None:
            if isinstance(error, asyncio.CancelledError | SystemExit):
                # Raised as they are, these would end the caller's task or its whole loop.
                cause, error = error, MPIError(f"rank {rank} ended with {error!r}")
                error.__cause__ = cause
            if rank is not None:
                error.add_note(f"on rank {rank} of a simulation with {self.scenario}")
            elif not isinstance(error, DeadlockError | TimeoutError):
                error.add_note(f"in a simulation with {self.scenario}")
            self.failure = error
        self._end()

    def _end(self) -> None:
        if not self._ending:
            self._ending = True
            members, self.present = self.present, {}
            for member in members.values():
                member.halt("the simulation has ended")
            wind_up = self._wind_up(asyncio.current_task())
            self.loop.create_task(wind_up, context=self.variables.copy())

    async def _wind_up(self, unwinding: asyncio.Task[Any] | None) -> None:
        try:
            async with asyncio.timeout(self.scenario.settings.grace):
                while tasks := self._unfinished() - {asyncio.current_task()}:
                    for task in tasks:
                        if task is not unwinding and not task.cancelling():
                            task.cancel()
                    await asyncio.wait(tasks)
                await self.loop.shutdown_asyncgens()
        except TimeoutError:
            pass  # asyncio names the tasks that would not end, when it destroys them
        finally:
            self.scheduler.finished = True

    def _unfinished(self) -> set[asyncio.Task[Any]]:
        # On Python 3.15 `all_tasks` misses the task of a rank that naps in another thread.
        known = {task for member in self.members for task in member.lane.tasks if not task.done()}
        return known | asyncio.all_tasks()

    def on_driver(self, callback: Callable[[], None]) -> None:
        """Call back on the simulation's thread: at once, if this is it."""
        if threading.get_ident() == self.scheduler.driver:
            callback()
        else:
            self.scheduler.call_from_thread(callback)

    def stop(self, timed_out: bool) -> None:
        """Ask the run to end."""
        self._stopping = True
        self._turns_seen = self.scheduler.turns
        self.scheduler.call_from_thread(self._time_out if timed_out else self._end)

    def insist(self) -> None:
        """Some time after `stop`: interrupt a rank that never yields, which nothing else can."""
        scheduler = self.scheduler
        seen, self._turns_seen = self._turns_seen, scheduler.turns
        frame = sys._current_frames().get(scheduler.driver)
        for member in self.members:
            if seen == scheduler.turns and member.lane is scheduler.running and frame is not None:
                self._blocked.setdefault(member.number, running_site(frame))
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(scheduler.driver), ctypes.py_object(asyncio.CancelledError)
                )

    def _time_out(self) -> None:
        if not self._ending:
            self.fail(TimeoutError(self._report(self.overdue())), None)

    def overdue(self) -> str:
        """The first words of a timeout."""
        return f"the simulation did not end within {self.scenario.timeout:g} s of real time"

    def _report(self, headline: str) -> str:
        lines = describe_waits(self.members, self.present, self._blocked)
        when = f"at {self.scheduler.now:.6g} s of virtual time"
        return "\n".join([f"{headline} ({self.scenario}, {when})", *lines])

    def enter_thread(self) -> None:
        self.loop.enter_thread()

    def progress(self) -> int:
        return len(self.present) + sum(
            counters.headers
            for member in self.members
            for kinds in member.counters.values()
            for counters in kinds
        )

    def on_stuck(self) -> None:
        if not (self._ending or self._stopping):
            self.fail(DeadlockError(self._report("no rank can go on")), None)

    def on_error(self, error: BaseException) -> None:
        running = (each for each in self.members if each.lane is self.scheduler.running)
        if not self._stopping:
            self.fail(error, next((member.number for member in running), None))

    def on_finished(self) -> None:
        try:
            asyncio._set_running_loop(None)
            self.loop.close()
        finally:
            self.on_end()
