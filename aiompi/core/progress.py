"""The progress engine: one synchronous `poll`, and the task that calls it when nobody else does.

The task exists only while the rank is awake. After some idle time it arms every transport and
ends; a descriptor, an alarm or a new operation starts the next one. An awaited operation polls
inline first, within a time budget that all tasks share and that each loop turn renews.
"""

import asyncio
import contextvars
import heapq
import itertools
from collections.abc import Callable
from typing import Any

from aiompi.leaf import system_clock, threads
from aiompi.transports.table import POLL_CONTROL, POLL_IN, POLL_OUT, Transport

FINISHED_JOB, WORKED, IDLE = 0, 1, 2
Job = Callable[[], int]
"""Does one slice of long work, and answers with one of the three values above."""

TURN_BUDGET = 500e-6
TURN_GRID = 1e-3
"""A turn of the loop costs some 15 µs, and a rank's peers wait for that too. So a budget lasts to
the next multiple of this on the host's clock, at which all ranks then take their turn at once."""
LONGEST_TURN = 2e-3
"""A turn's budget, with the time that was yielded to other ranks."""
SIMULATED_CALL_TIME = 3e-6
"""What a call takes from the budget in a simulation, whose clock stands still within a turn."""
CONTROL_INTERVAL = TURN_BUDGET
"""How often a loop on ``Test`` pays for the system calls that the event loop would have made."""
YIELD_AFTER = 20e-6
"""A wait this long may mean that the peer needs this core."""
LOST_CORE = 1.5e-3
"""After a ``sched_yield`` this long, another process has computed on our core. If that happens
again within `NO_SPIN_TIME`, the rank does not spin for that long: one that sleeps gets the core
back much sooner."""
NO_SPIN_TIME = 0.05
BULK_TIME = 0.02
"""This long after its own copying, an oversubscribed rank assumes that a long yield went to a
peer that copies."""
QUICK_POLLS = 8
"""Idle polls between two looks at the clock, which costs as much as one of them."""
QUICK_CALL_TIME = 20e-6
BURST_CALLS = 16
UNTIMED_CALLS = 7
"""A clock read is a large part of a small send. So after `BURST_CALLS` reads, each within
`QUICK_CALL_TIME` of the one before, this many calls go without a read after each read."""


def is_oversubscribed(ranks: int, cores: float) -> bool:
    """Whether these ranks of one host outnumber their ``cores``. 0 cores means unknown."""
    return 0 < cores < ranks


class Completable:
    """What the engine needs to know of an operation."""

    done: bool


class ProgressEngine:
    """Drives one rank's transports, long jobs and alarms."""

    def __init__(
        self, clock: Callable[[], float] | None, spin: float, oversubscribed: bool
    ) -> None:
        self.clock = clock
        self.max_spin = self.spin = spin
        self.oversubscribed = oversubscribed
        """`is_oversubscribed`, by the cores that this process may use. It decides how to wait."""
        self.host_cores = 0
        """All of the host's cores. Unlike those that a process may use, this figure is the same on
        all its ranks, so collectives use it to choose their algorithms."""
        self.move_to_core: Callable[[int, int], None] | None = None
        self.transports: list[Transport] = []
        self.control_callbacks: list[Callable[[], None]] = []
        """Called from each poll that has ``POLL_CONTROL``."""
        self.jobs: list[Job] = []
        self.alarms: list[tuple[float, int, Callable[[], None]]] = []
        self.alarm_order = itertools.count()
        self.on_error: Callable[[Exception], None] | None = None
        self.tracer: Callable[[Any], None] | None = None
        """Called with each new operation. While it is set, no path may do without an operation."""
        self.loop: asyncio.AbstractEventLoop | None = None
        self.find_loop: Callable[[], None] | None = None
        """Set while the loop that it served has ended, and until the next `detach`."""
        self.context = contextvars.copy_context()
        self.thread = 0
        self.descriptors: list[int] = []
        self.task: asyncio.Task[None] | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.awake = False
        self.polling = False
        self.inline_pays = True
        self.just_resumed = False
        self.wanted: Completable | None = None
        """What is being polled for inline. A message left in its ring needs no private copy."""
        self.any_operation = Completable()
        """Every operation that finishes sets this done, so a wait for any of many polls for it."""
        self.started = 0
        self.woken = 0
        self.turn_end = self.latest_turn_end = 0.0
        self.last_timed_call = 0.0
        self.quick_calls = self.untimed_calls = 0
        self.last_control = 0.0
        self.last_work = 0.0
        self.last_slice = -BULK_TIME
        self.no_spin_until = -NO_SPIN_TIME

    def now(self) -> float:
        """The time by ``clock``, or without one by the system's monotonic clock."""
        return system_clock.monotonic() if self.clock is None else self.clock()

    def expect_heavy_work(self, rank: int, size: int) -> None:
        """``size`` oversubscribed ranks are about to copy or reduce much: spread over the cores.

        Ranks that wake each other gather on one core, and the kernel is slow to separate them.
        """
        if self.move_to_core is not None:
            self.move_to_core(rank, size)

    def attach(self, loop: asyncio.AbstractEventLoop) -> None:
        """Serve ``loop``, which runs in this thread."""
        self.loop = loop
        self.thread = threads.get_ident()
        for transport in self.transports:
            self.watch(transport.fileno())
        self.wake()

    def watch(self, descriptor: int | None) -> None:
        """Poll whenever ``descriptor`` is readable, until `detach`."""
        if self.loop is not None and descriptor is not None:
            self.loop.add_reader(descriptor, self._on_signal)
            self.descriptors.append(descriptor)

    def detach(self) -> None:
        """Stop using the loop, which may be closed by now. `poll` still works."""
        loop, self.loop, self.find_loop = self.loop, None, None
        if loop is not None and not loop.is_closed():
            for descriptor in self.descriptors:
                loop.remove_reader(descriptor)
            if self.timer is not None:
                self.timer.cancel()
            if self.task is not None:
                self.task.cancel()
        elif self.task is not None:
            # A message can start it after asyncio.run has cancelled every task. It holds no work.
            task: Any = self.task
            task._log_destroy_pending = False
            task.get_coro().close()
        self.descriptors = []
        self.task = self.timer = None
        self.awake = False
        self.thread = 0
        self.turn_end = 0

    def add_job(self, job: Job) -> None:
        """Call ``job`` from every poll until it has finished."""
        self.jobs.append(job)
        self.wake()

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        """Call back from a poll, no sooner than ``delay`` seconds from now."""
        heapq.heappush(self.alarms, (self.now() + delay, next(self.alarm_order), callback))
        self.wake()

    def call_when_woken(self, callback: Callable[[], None]) -> None:
        """Call back from the next poll that happens anyway. A rank that sleeps goes on sleeping."""
        heapq.heappush(self.alarms, (self.now(), next(self.alarm_order), callback))

    def poll(self, what: int) -> bool:
        """Advance everything by a bounded amount, and say whether anything moved."""
        return self._poll_until_work(what, 1)

    def _poll_until_work(self, what: int, tries: int) -> bool:
        if self.polling:
            return False
        self.polling = True
        worked = False
        try:
            while tries and not worked:
                tries -= 1
                for transport in self.transports:
                    if (what & POLL_CONTROL or not transport.resting) and transport.poll(what):
                        worked = True
                if self.jobs and self.run_jobs():
                    worked = True
            if what & POLL_CONTROL and self._run_callbacks():
                worked = True
        except Exception as error:
            if self.on_error is None:
                raise
            self.on_error(error)
        finally:
            self.polling = False
        return worked

    def run_jobs(self) -> bool:
        """Do one slice, of the next job that can work, however many jobs there are."""
        for _ in range(len(self.jobs)):
            job = self.jobs[0]
            del self.jobs[0]
            outcome = job()
            if outcome != FINISHED_JOB:
                self.jobs.append(job)
            if outcome != IDLE:
                if self.oversubscribed:
                    self.last_slice = self.now()
                return True
        return False

    def _run_callbacks(self) -> bool:
        for callback in self.control_callbacks:
            callback()
        due = []
        now = self.now()
        while self.alarms and self.alarms[0][0] <= now:
            due.append(heapq.heappop(self.alarms)[2])
        for callback in due:
            callback()
        return bool(due)

    def poll_now(self) -> None:
        """Poll once for a caller that may never let the event loop run."""
        now = self.now()
        what = POLL_IN | POLL_OUT
        if not 0 < now - self.last_control < CONTROL_INTERVAL:
            self.last_control = now
            what |= POLL_CONTROL
        if not self.poll(what) and self.oversubscribed:
            threads.sched_yield()
        self.wake()

    def has_time(self, now: float) -> bool:
        """True while this loop turn's budget lasts. After False the caller's task must yield."""
        if self.turn_end == 0:
            self.untimed_calls = 0
            self.turn_end = now + TURN_BUDGET
            if self.clock is None:
                self.turn_end += TURN_GRID - self.turn_end % TURN_GRID
            self.latest_turn_end = now + LONGEST_TURN
            self.wake()
        elif self.clock is not None:
            self.turn_end -= SIMULATED_CALL_TIME
        return now <= self.turn_end

    def may_go_on(self) -> bool:
        """Whether a task whose operation is done may go on past the budget.

        A task that has just waited may, once. Otherwise it would yield twice for each reply.
        """
        allowed, self.just_resumed = self.just_resumed, False
        return allowed

    def must_yield(self) -> bool:
        """Whether a call that has nothing to wait for must let the event loop run."""
        if self.untimed_calls and self.turn_end:
            self.untimed_calls -= 1
            return False
        now = self.now()
        if not self.has_time(now):
            return not self.may_go_on()
        if self.clock is not None or now - self.last_timed_call > QUICK_CALL_TIME:
            self.quick_calls = 0
        elif self.quick_calls < BURST_CALLS:
            self.quick_calls += 1
        else:
            self.untimed_calls = UNTIMED_CALLS
        self.last_timed_call = now
        return False

    async def yield_if_due(self) -> None:
        """Let the event loop run, if this turn's budget is used up."""
        if self.must_yield():
            await self.yield_now()

    async def yield_now(self) -> None:
        """Let the event loop run, after `must_yield` has said so."""
        await asyncio.sleep(0)
        self.just_resumed = True

    def finish_inline(self, operation: Completable) -> bool:
        """Poll for ``operation`` for a short time. False means that its task must yield."""
        return not self.must_yield() and (operation.done or self.poll_for(operation))

    def poll_for(self, operation: Completable) -> bool:
        """`finish_inline`, after `must_yield` has said no."""
        if self.spin == 0 or not self.inline_pays:
            return False
        woken = self.woken
        idle_since = 0.0
        tries = 1 if self.oversubscribed else QUICK_POLLS
        while True:
            self.wanted = operation
            try:
                worked = self._poll_until_work(POLL_IN | POLL_OUT, tries)
            finally:
                self.wanted = None
            if operation.done:
                return True
            now = self.now()
            if worked or idle_since == 0:
                idle_since = now
            if now - self.last_timed_call > QUICK_CALL_TIME:
                self.untimed_calls = 0
            if now > self.turn_end or now < self.no_spin_until:
                return False
            if self.woken != woken or now - idle_since > self.spin:
                return False
            should_yield = self.oversubscribed or now - idle_since > YIELD_AFTER
            if should_yield and not worked:
                yielded = self._yield_core(now)
                if yielded < 0:
                    return False
                idle_since += yielded

    def _yield_core(self, now: float) -> float:
        """Return the time that went to other ranks, and so was not ours; or -1 to stop polling."""
        threads.sched_yield()
        after = self.now()
        if after - now >= LOST_CORE and after - self.last_slice > BULK_TIME:
            again = now - self.no_spin_until < NO_SPIN_TIME
            self.no_spin_until = after + NO_SPIN_TIME if again else after
            return -1
        if not self.oversubscribed:
            return 0
        if self.turn_end:
            self.turn_end = min(self.turn_end + after - now, self.latest_turn_end)
        # A shorter time is only the system call's own cost.
        return after - now if after - now > YIELD_AFTER else 0

    def wake(self) -> None:
        """Make sure that the task is running."""
        if not self.awake:
            if self.loop is not None:
                self._start_task()
            elif self.find_loop is not None:
                self.find_loop()

    def _start_task(self) -> None:
        self.awake = True
        for transport in self.transports:
            transport.disarm()
        # Not create_task: an eager task factory would start polling inside our caller.
        self.task = asyncio.Task(
            self._run(), loop=self.loop, name="aiompi progress", context=self.context
        )
        self.task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: "asyncio.Task[None]") -> None:
        # A program that cancels all tasks to shut down still has sends to flush.
        if task is self.task and self.awake and not self._try_sleep():
            self.awake = False
            self.wake()

    def _on_signal(self) -> None:
        if not self.awake:
            # Polling for longer would have caught a signal that came this soon.
            soon = self.now() - self.last_work < 4 * self.max_spin
            self.spin = self.max_spin if soon else max(self.spin / 2, self.max_spin / 8)
        self.poll(POLL_IN | POLL_OUT | POLL_CONTROL)
        self.wake()

    async def _run(self) -> None:
        self.last_work = self.now()
        while self._take_turn():
            await asyncio.sleep(0)

    def _take_turn(self) -> bool:
        used_inline = self.turn_end != 0
        self.turn_end = 0
        self.just_resumed = False
        now = self.now()
        what = POLL_IN | POLL_OUT
        if self.alarms and self.alarms[0][0] <= now:
            what |= POLL_CONTROL
        end, woken = now + TURN_BUDGET, self.woken
        worked = False
        while self.poll(what):
            worked = True
            what = POLL_IN | POLL_OUT
            now = self.now()
            if self.woken != woken or now > end:
                break
        if worked or used_inline:
            self.last_work = now
            return True
        idle = now - self.last_work >= self.spin or now < self.no_spin_until
        if idle and self._try_sleep():
            return False
        if self.spin and (self.oversubscribed or now - self.last_work > YIELD_AFTER):
            self.last_work += max(0.0, self._yield_core(now))
        return True

    def _try_sleep(self) -> bool:
        if self.jobs or self.loop is None:
            return False
        for transport in self.transports:
            if not transport.arm():
                return False
        if self.timer is not None:
            self.timer.cancel()
            self.timer = None
        if self.alarms:
            delay = max(0.0, self.alarms[0][0] - self.now())
            self.timer = self.loop.call_later(delay, self.wake)
        self.awake = False
        self.turn_end = 0
        self.task = None
        return True
