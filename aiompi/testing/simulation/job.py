"""`Simulation`: one simulated job, from the start of its first rank to the end of its last task.

It does a launcher's work: it starts the ranks, tells them which ranks have left or died, and ends
them all at the first failure. Other threads may call only `start`, `stop`, `interrupt_blocked_rank`
and `call_in_scheduler`.
"""

import asyncio
import contextvars
import ctypes
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from random import Random
from types import FrameType
from typing import Any

from aiompi._util.call_site import format_site, innermost_user_site, stack_frames
from aiompi._util.wording import name_ranks
from aiompi.bootstrap.base import RankExit
from aiompi.comm.base import simulated_rank
from aiompi.comm.communicator import COMM_WORLD, Intracomm
from aiompi.diagnostics.rank_report import idle_waits, state_of, task_waits
from aiompi.diagnostics.stall_report import RankReport, WaitReport, explain
from aiompi.diagnostics.unawaited import explain_misplaced_await
from aiompi.errors import ArgumentTypeError, DeadlockError, MPIError, ProcFailedError
from aiompi.launch.notices import ExitNotices
from aiompi.testing.simulation.loop import VirtualLoop
from aiompi.testing.simulation.network import FixedNetwork, SeededNetwork, place
from aiompi.testing.simulation.rank import SimulatedRank
from aiompi.testing.simulation.scenario import Scenario
from aiompi.testing.simulation.scheduler import Scheduler, current_run_queue

NOTICE_DELAY = 0.01
"""Virtual seconds until the ranks are told that one has left or died. Notices are batched."""


class Simulation:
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
        self.base_context = contextvars.copy_context()
        self.base_context.run(simulated_rank.set, None)
        self.base_context.run(current_run_queue.set, self.scheduler.common)
        self.ranks: list[SimulatedRank] = []
        self.alive: dict[int, SimulatedRank] = {}
        self.notices = ExitNotices(range(scenario.size), self._notify)
        self.results: list[Any] = [None] * scenario.size
        self.failure: BaseException | None = None
        self._recent_exits: list[RankExit] = []
        self._barrier_waiters: list[asyncio.Future[None]] = []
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
        self.ranks = [SimulatedRank(self, number) for number in range(self.scenario.size)]
        self.alive = dict(enumerate(self.ranks))
        for rank in self.ranks:
            self.scheduler.at(self.network.local_delay(), self._start_rank, rank)

    def _start_rank(self, rank: SimulatedRank) -> None:
        if not rank.halted:
            self.loop.create_task(self._run_rank(rank), name="main", context=rank.new_context())

    async def _run_rank(self, rank: SimulatedRank) -> None:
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
            if rank.failure is not None:
                raise rank.failure
            if not rank.halted:
                self.results[rank.number] = result
                await rank.leave()
                self._on_left(rank)
        except BaseException as error:
            if isinstance(error, GeneratorExit):
                raise
            self.on_raised(rank, error)

    def on_raised(self, rank: SimulatedRank, error: BaseException) -> None:
        """Fail with a rank's exception, unless stopping the rank caused it."""
        explain_misplaced_await(error)
        if not (rank.halted or self._stopping or self.scheduler.finished):
            self.fail(error, rank.number)

    def card(self, number: int) -> bytes:
        """A rank's business card."""
        if number not in self._cards:
            self._cards[number] = self.ranks[number].connections.card()
        return self._cards[number]

    async def barrier(self) -> None:
        """The launcher's barrier. Raises `ProcFailedError` if a rank has been killed."""
        self._barrier_waiters.append(self.loop.create_future())
        arrival = self._barrier_waiters[-1]
        self._update_barrier()
        await arrival

    def _update_barrier(self) -> None:
        gone = (
            sorted(set(range(self.scenario.size)) - self.alive.keys())
            if self._barrier_waiters
            else []
        )
        if gone or len(self._barrier_waiters) == self.scenario.size:
            arrivals, self._barrier_waiters = self._barrier_waiters, []
            for arrival in (each for each in arrivals if not each.done()):
                if gone:
                    arrival.set_exception(ProcFailedError(f"{name_ranks(gone)} died", gone))
                else:
                    arrival.set_result(None)

    def _on_left(self, rank: SimulatedRank) -> None:
        for task in rank.run_queue.tasks:
            if task is not asyncio.current_task():
                task.cancel()
        self.report_exit(RankExit(rank.number, "left"))
        self._remove(rank)

    def _remove(self, rank: SimulatedRank) -> None:
        del self.alive[rank.number]
        self._update_barrier()
        if not self.alive:
            self._end()

    def report_exit(self, rank_exit: RankExit) -> None:
        """Notify the ranks that it concerns, after `NOTICE_DELAY`."""
        if not self._recent_exits:
            self.scheduler.at(self.scheduler.now + NOTICE_DELAY, self._publish_exits, None)
        self._recent_exits.append(rank_exit)

    def _publish_exits(self, _: None) -> None:
        exits, self._recent_exits = self._recent_exits, []
        self.notices.publish(exits)

    def _notify(self, number: int, exits: list[RankExit]) -> None:
        if number in self.alive:
            self.alive[number].notify(exits)

    def kill(self, number: int) -> None:
        """Kill a rank, unless it has already ended."""
        rank = self.alive.get(number)
        if rank is None:
            return
        if self.scenario.on_failure == "abort":
            message = (
                f"rank {number} was killed; give on_failure='continue' to let the others go on"
            )
            self.fail(ProcFailedError(message, [number]), None)
            return
        # As under the launcher, the notice arrives after everything that the rank had sent.
        sent = max([self.scheduler.now, *(vc.last_arrival for vc in rank.transport.vcs)])
        rank.halt("this rank was killed")
        self.results[number] = ProcFailedError(f"rank {number} was killed", [number])
        self.scheduler.at(sent + NOTICE_DELAY, self.notices.publish, [RankExit(number, "died")])
        self._remove(rank)

    def fail(self, error: BaseException, number: int | None) -> None:
        """End the run with ``error``, unless it has failed before."""
        if self.failure is None:
            if isinstance(error, asyncio.CancelledError | SystemExit):
                # Raised as they are, these would end the caller's task or its whole loop.
                cause, error = error, MPIError(f"rank {number} ended with {error!r}")
                error.__cause__ = cause
            if number is not None:
                error.add_note(f"on rank {number} of a simulation with {self.scenario}")
            elif not isinstance(error, DeadlockError | TimeoutError):
                error.add_note(f"in a simulation with {self.scenario}")
            self.failure = error
        self._end()

    def _end(self) -> None:
        if not self._ending:
            self._ending = True
            ranks, self.alive = self.alive, {}
            for rank in ranks.values():
                rank.halt("the simulation has ended")
            shutdown = self._shut_down(asyncio.current_task())
            self.loop.create_task(shutdown, context=self.base_context.copy())

    async def _shut_down(self, unwinding: asyncio.Task[Any] | None) -> None:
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
        # On Python 3.15 `all_tasks` misses the task of a rank that is parked in another thread.
        known = {task for rank in self.ranks for task in rank.run_queue.tasks if not task.done()}
        return known | asyncio.all_tasks()

    def call_in_scheduler(self, callback: Callable[[], None]) -> None:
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

    def interrupt_blocked_rank(self) -> None:
        """Raise `CancelledError` in a rank that has not yielded since `stop` or the last call."""
        scheduler = self.scheduler
        seen, self._turns_seen = self._turns_seen, scheduler.turns
        frame = sys._current_frames().get(scheduler.driver)
        for rank in self.ranks:
            if (
                seen == scheduler.turns
                and rank.run_queue is scheduler.running
                and frame is not None
            ):
                self._blocked.setdefault(rank.number, _running_site(frame))
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(scheduler.driver), ctypes.py_object(asyncio.CancelledError)
                )

    def _time_out(self) -> None:
        if not self._ending:
            self.fail(TimeoutError(self._report(self.timeout_message())), None)

    def timeout_message(self) -> str:
        """The start of the message of the `TimeoutError`."""
        return f"the simulation did not end within {self.scenario.timeout:g} s of real time"

    def _report(self, headline: str) -> str:
        lines = _describe_waits(self.ranks, self.alive, self._blocked)
        when = f"at {self.scheduler.now:.6g} s of virtual time"
        return "\n".join([f"{headline} ({self.scenario}, {when})", *lines])

    def enter_thread(self) -> None:
        self.loop.enter_thread()

    def progress(self) -> int:
        return len(self.alive) + sum(
            counters.headers
            for rank in self.ranks
            for kinds in rank.connections.counters.values()
            for counters in kinds
        )

    def on_deadlock(self) -> None:
        if not (self._ending or self._stopping):
            self.fail(DeadlockError(self._report("no rank can go on")), None)

    def on_error(self, error: BaseException) -> None:
        running = (each for each in self.ranks if each.run_queue is self.scheduler.running)
        if not self._stopping:
            self.fail(error, next((rank.number for rank in running), None))

    def on_finished(self) -> None:
        try:
            asyncio._set_running_loop(None)
            self.loop.close()
        finally:
            self.on_end()


def _describe_waits(
    ranks: Sequence[SimulatedRank], alive: Mapping[int, SimulatedRank], blocked: Mapping[int, str]
) -> list[str]:
    """The lines of a stall report. ``blocked`` has the source line of each rank that blocks."""
    states = {
        rank.number: _rank_report(rank, blocked.get(rank.number))
        if rank.number in alive
        else RankReport(status="killed" if rank.halted else "already left")
        for rank in ranks
    }
    return explain(states)


def _rank_report(rank: SimulatedRank, blocked_at: str | None) -> RankReport:
    state, run_queue = state_of(rank), rank.run_queue
    if blocked_at is not None:
        doing = _wait_report(f"blocks its event loop at {blocked_at}")
    elif run_queue.parked is not None:
        frame = sys._current_frames().get(rank.engine.thread)
        doing = _wait_report(f"polls in a loop at {_running_site(frame)}")
    elif not run_queue.tasks:
        doing = _wait_report("has not started")
    else:
        verb = "keeps yielding" if run_queue.ready else "waits outside aiompi"
        doing = (
            task_waits(verb, run_queue.tasks)
            if run_queue.ready
            else idle_waits(state, run_queue.tasks)
        )
        doing = doing or ([] if state.waits else _wait_report(verb))
    return state._replace(waits=[*doing, *state.waits])


def _wait_report(text: str) -> list[WaitReport]:
    return [WaitReport(text, text)]


def _running_site(frame: FrameType | None) -> str:
    """The innermost line of user code in a thread's stack."""
    return format_site(innermost_user_site(stack_frames(frame)))
