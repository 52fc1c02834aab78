"""The progress engine: one synchronous `poll`, and the drivers that call it while calls wait.

Each event loop that has waited is a driver, and so are the blocked threads together. After some
idle time a driver arms every transport and sleeps. Whoever then makes a call, or finds work in a
poll, wakes all sleeping drivers. So none depends on another, which may be blocked.

An awaited operation polls inline first, within a time budget that all tasks share and that each
loop turn renews. Every method needs the engine lock, `aiompi.leaf.lock`.
"""

import asyncio
import contextvars
import heapq
import itertools
import signal
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi._util.syscalls import leave_core
from aiompi.core.loop_driver import Check, LoopDriver
from aiompi.leaf import lock, system_clock, threads
from aiompi.leaf.lock import engines as attached
from aiompi.leaf.loops import running_loop
from aiompi.transports.table import POLL_CONTROL, POLL_IN, POLL_OUT, Transport

FINISHED_JOB, WORKED, IDLE, POSTPONED = 0, 1, 2, 3
Job = Callable[[], int]
"""Does one slice of long work, and answers with one of the values above. See `postpone`."""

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
BLOCKING_CONTROL_INTERVAL = 2e-3
"""The same for a series of blocking calls that never have to sleep."""
YIELD_AFTER = 20e-6
"""A wait this long may mean that the peer needs this core."""
LOST_CORE = 1.5e-3
"""After a ``sched_yield`` this long, another process has computed on our core. A rank that sleeps
gets the core back much sooner. See `ProgressEngine._note_lost_core`."""
SLEEP_COST = 100e-6
"""About what a wait saves if it ends while the rank polls."""
POLLING_CREDIT = 6e-3
NO_SPIN_FACTOR, NO_SPIN_TIME = 4, 0.05
YIELD_COST = 2e-6
"""Of a ``sched_yield`` that runs no other process."""
CORE_CHANGE_INTERVAL = 0.01
"""About as long as the kernel itself takes to separate two ranks that poll on one core."""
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


def _is_from_signal_handler(error: Exception) -> bool:
    """Such an exception, like Ctrl-C's, is for the program, and is no failure of the engine."""
    handlers: list[Any] = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool([frame for frame in frames if frame.f_code in codes])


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
        self.context = contextvars.copy_context()
        self.thread = 0
        """The thread that called `attach`. It is 0 after `detach`."""
        self.descriptors: tuple[int, ...] = ()
        self.drivers: dict[asyncio.AbstractEventLoop, LoopDriver] = {}
        self.blocked: Any = None
        """The `aiompi.core.blocked_threads.BlockedThreads`, once a thread has had to wait."""
        self.sleepers: list[Any] = []
        """The drivers that sleep. While there is one, the transports are armed."""
        self.awake = True
        """True if there are no ``sleepers``, so that `wake` would do nothing."""
        self.postponed: list[Job] = []
        self.check: Check | None = None
        self.on_wakeup: Callable[[], None] | None = None
        """Called once, when a driver is next woken or a thread next blocks."""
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
        self.quick_calls = self.untimed_calls = self.untimed_blocking_calls = 0
        self.last_control = 0.0
        self.last_work = 0.0
        self.last_slice = -BULK_TIME
        self.no_spin_until = -NO_SPIN_TIME
        self.polling_credit = POLLING_CREDIT
        """The seconds that polling has saved lately, less those that it has lost."""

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
        """Start to serve ``loop``, which runs in this thread, and any other that comes to wait."""
        self.thread = threads.get_ident()
        if self.clock is None:
            attached.add(self)
        for transport in self.transports:
            self.watch(transport.fileno())
        self.drive_from(loop)
        self.wake()

    def drive_from(self, loop: asyncio.AbstractEventLoop) -> None:
        """Have ``loop``, which runs in this thread, poll from now on."""
        if self.thread and loop not in self.drivers:
            driver = self.drivers[loop] = LoopDriver(self, loop)
            self._update_drivers()
            driver.wake()

    def watch(self, descriptor: int | None) -> None:
        """Poll whenever ``descriptor`` is readable, until `detach`."""
        if self.thread and descriptor is not None:
            self.descriptors = (*self.descriptors, descriptor)
            self._update_drivers()

    def detach(self) -> None:
        """Stop using the descriptors and the loops, which may be closed. `poll` still works."""
        attached.discard(self)
        self.descriptors = ()
        self.thread = 0
        self.turn_end = 0
        self._update_drivers()

    def close_in_child(self) -> None:
        """After a fork: forget the loops and threads, without changing what the parent shares."""
        for driver in self.drivers.values():
            driver.close_readers()
        attached.discard(self)
        self.thread, self.drivers, self.blocked, self.tracer = 0, {}, None, None
        self.jobs, self.postponed, self.control_callbacks = [], [], []

    def _update_drivers(self) -> None:
        for driver in list(self.drivers.values()):
            driver.update()
        if self.blocked is not None:
            self.blocked.update()

    def running_loops(self) -> list[asyncio.AbstractEventLoop]:
        """The loops that drive the engine and are running, the earliest first."""
        return [loop for loop in list(self.drivers) if loop.is_running()]

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The earliest open loop of the program among the drivers, if possible a running one."""
        for loop in [*self.running_loops(), *list(self.drivers)] if self.thread else ():
            if not (loop.is_closed() or hasattr(loop, "is_private")):
                return loop
        return None

    def set_check(self, check: Check | None) -> None:
        """Have a driver call back at that time, without a poll. It replaces any earlier check."""
        self.check = check
        self._update_drivers()

    def run_check(self, check: Check) -> None:
        """The time of ``check`` has come, in one of the drivers."""
        if check is self.check:
            self.check = None
            check[1]()

    def postpone(self, job: Job) -> bool:
        """Inside a poll or on the progress thread, keep ``job`` for `run_postponed`, and say so.

        Whatever is about to run the program's code from a poll asks this first.
        """
        if not (self.polling or lock.mode() == lock.BACKGROUND):
            return False
        self.postponed.append(job)
        return True

    def run_postponed(self) -> bool:
        """Do a slice of one postponed job, if this thread may. The job may give up the lock."""
        if not self.postponed or self.polling or lock.mode() == lock.BACKGROUND:
            return False
        if self.blocked is not None:
            self.blocked.step_aside()
        self.wake()
        job = self.postponed.pop(0)
        try:
            if job() in (WORKED, IDLE):
                self.add_job(job)
        except Exception as error:
            if self.on_error is None or _is_from_signal_handler(error):
                raise
            self.on_error(error)
        return True

    def drop_outside_poll(self, objects: list[Any]) -> int:
        """A job that empties ``objects``, whose finalizers may be the program's code."""
        if objects and self.postpone(partial(self.drop_outside_poll, objects)):
            return POSTPONED
        objects.clear()
        return FINISHED_JOB

    def call_from_finalizer(self, callback: Callable[[], Any]) -> None:
        """Call back with the engine lock: now, or from a later poll if another thread has it.

        A finalizer must not wait for that thread, which may need a lock that this one holds.
        """
        if not lock.try_enter():
            self.call_when_woken(callback)  # one push on a heap, which the GIL makes atomic
            return
        try:
            callback()
        finally:
            lock.leave()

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
        worked = self._poll_until_work(what, 1)
        return (len(self.postponed) > 0 and self.run_postponed()) or worked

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
            if self.on_error is None or _is_from_signal_handler(error):
                raise
            self.on_error(error)
        finally:
            self.polling = False
        if worked and not self.awake:
            self.wake()  # this poll may have used up the signal that a sleeper waits for
        return worked

    def run_jobs(self) -> bool:
        """Do one slice, of the next job that can work, however many jobs there are."""
        for _ in range(len(self.jobs)):
            job = self.jobs[0]
            del self.jobs[0]
            outcome = job()
            if outcome in (WORKED, IDLE):
                self.jobs.append(job)
            if outcome != IDLE and outcome != POSTPONED:
                if self.oversubscribed:
                    self.last_slice = self.now()
                return True
        return False

    def _run_callbacks(self) -> bool:
        for callback in self.control_callbacks:
            callback()
        now = self.now()
        if not self.alarms or self.alarms[0][0] > now:
            return False
        due = []
        while self.alarms and self.alarms[0][0] <= now:
            due.append(heapq.heappop(self.alarms))
        due.reverse()
        try:
            while due:
                due.pop()[2]()
        finally:
            for alarm in due:  # a signal handler has raised
                heapq.heappush(self.alarms, alarm)
        return True

    def poll_now(self) -> None:
        """Poll once for a caller that may never let the event loop run."""
        lock.note_activity()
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
            self.drive_from_running_loop()
        elif self.clock is not None:
            self.turn_end -= SIMULATED_CALL_TIME
        elif now > self.turn_end:
            self.drive_from_running_loop()  # the loop that began this turn may never end it
        return now <= self.turn_end

    def drive_from_running_loop(self) -> Any:
        """`wake`, and have this thread's running loop poll too. Returns that loop, or None."""
        loop = running_loop()
        if loop is not None and loop not in self.drivers:
            self.drive_from(loop)
        self.wake()
        return loop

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
        if lock.mode() != lock.ON_LOOP:
            self._note_blocking_call()
            return False
        lock.note_activity()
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

    def _note_blocking_call(self) -> None:
        """A blocking call has no loop to yield to, and so must make the control polls itself."""
        global control_poll_due
        if lock.mode() == lock.BACKGROUND:
            return
        lock.note_activity()
        if not self.awake:
            self.wake()
        if self.untimed_blocking_calls:
            self.untimed_blocking_calls -= 1
            return
        now = self.now()
        if now - self.last_timed_call < QUICK_CALL_TIME * UNTIMED_CALLS:
            self.untimed_blocking_calls = UNTIMED_CALLS
        self.last_timed_call = now
        if now - self.last_control > BLOCKING_CONTROL_INTERVAL:
            self.last_control = now
            control_poll_due = self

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
        idle_since = start = 0.0
        tries = 1 if self.oversubscribed else QUICK_POLLS
        while True:
            self.wanted = operation
            try:
                worked = self._poll_until_work(POLL_IN | POLL_OUT, tries)
            finally:
                self.wanted = None
            if operation.done:
                self.polling_credit = min(self.polling_credit + SLEEP_COST, POLLING_CREDIT)
                return True
            now = self.now()
            if idle_since == 0:
                start = now
            if worked or idle_since == 0:
                idle_since = now
            if now - self.last_timed_call > QUICK_CALL_TIME:
                self.untimed_calls = 0
            end = self.turn_end if lock.mode() == lock.ON_LOOP else start + LONGEST_TURN
            if now > end or now < self.no_spin_until or lock.is_wanted():
                return False
            if self.woken != woken or now - idle_since > self.spin or self.postponed:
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
            self._note_lost_core(now, after)
            return -1
        if not self.oversubscribed:
            if after - now > YIELD_AFTER and self.move_to_core is not None:
                _avoid_shared_core()
            return 0
        if self.turn_end:
            self.turn_end = min(self.turn_end + after - now, self.latest_turn_end)
        return max(0.0, after - now - YIELD_COST)

    def _note_lost_core(self, before: float, after: float) -> None:
        """Once polling has lost more than it has saved, stop it for a multiple of the difference.

        So a peer's short computation between two phases of many messages changes nothing.
        """
        if before - self.no_spin_until > NO_SPIN_TIME:
            self.polling_credit = POLLING_CREDIT
        most = NO_SPIN_TIME / NO_SPIN_FACTOR
        lost = min(after - before, POLLING_CREDIT / 2)  # it may have waited that long anyway
        self.polling_credit = max(self.polling_credit - lost, -most)
        self.no_spin_until = after + NO_SPIN_FACTOR * max(0.0, -self.polling_credit)

    def wake(self) -> None:
        """Have every driver that sleeps poll again."""
        if self.awake or not self.thread:
            return
        self.awake = True
        for transport in self.transports:
            transport.disarm()
        while self.sleepers:
            self.sleepers.pop().wake()
        if self.on_wakeup is not None:
            self.note_wakeup()

    def note_wakeup(self) -> None:
        """Call ``on_wakeup``, if it is set."""
        callback, self.on_wakeup = self.on_wakeup, None
        if callback is not None:
            callback()

    def add_sleeper(self, driver: Any) -> None:
        """``driver`` sleeps, after `take_turn` has said so. `wake` will call its ``wake``."""
        self.sleepers.append(driver)
        self.awake = False

    def time_to_alarm(self) -> float | None:
        """How long a driver may sleep."""
        return max(0.0, self.alarms[0][0] - self.now()) if self.alarms else None

    def on_readable(self, slept: bool) -> None:
        """A driver has found one of the descriptors readable."""
        self.last_control = now = self.now()
        if slept:
            # Polling for longer would have caught a signal that came this soon.
            soon = now - self.last_work < 4 * self.max_spin
            self.spin = self.max_spin if soon else max(self.spin / 2, self.max_spin / 8)
        self.poll(POLL_IN | POLL_OUT | POLL_CONTROL)
        self.wake()

    def take_turn(self) -> bool:
        """Poll for a driver. False means that the transports are armed, and that it is to sleep."""
        lock.note_activity()
        used_inline = False
        if lock.mode() == lock.ON_LOOP:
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
            if self.woken != woken or now > end or lock.is_wanted():
                break
        if worked or used_inline:
            self.last_work = now
            return True
        idle = now - self.last_work >= self.spin or now < self.no_spin_until
        if idle and self._arm():
            return False
        if self.spin and (self.oversubscribed or now - self.last_work > YIELD_AFTER):
            self.last_work += max(0.0, self._yield_core(now))
        return True

    def take_background_turn(self) -> tuple[bool, float | None]:
        """Poll for the progress thread. Return whether anything moved, and how long it may sleep.

        The turn is long, because the thread may get the GIL only every few milliseconds.
        """
        end = self.now() + LONGEST_TURN
        worked = more = self.poll(POLL_IN | POLL_OUT | POLL_CONTROL)
        while more and self.now() < end and not lock.is_wanted():
            more = self.poll(POLL_IN | POLL_OUT)
        if self.postponed:
            self.wake()
        delay = 0.0 if more else self.time_to_alarm() if self._arm() else TURN_BUDGET
        self.jobs += self.postponed
        self.postponed.clear()
        return worked, delay

    def _arm(self) -> bool:
        if self.jobs:
            return False
        for transport in self.transports:  # noqa: SIM110 (a generator compiles to much more)
            if not transport.arm():
                return False
        return True


next_core_change = 0.0


def _avoid_shared_core() -> None:
    """Move if a second yield is slow too: then a rank that polls has been woken on this core."""
    global next_core_change
    start = system_clock.monotonic()
    if start >= next_core_change:
        threads.sched_yield()
        if YIELD_AFTER < system_clock.monotonic() - start < LOST_CORE:
            next_core_change = start + CORE_CHANGE_INTERVAL
            leave_core()


control_poll_due: ProgressEngine | None = None


def run_due_control_poll() -> None:
    """Make the poll that an earlier blocking call has found due. Inside a call it is not safe."""
    global control_poll_due
    if control_poll_due is not None:
        engine, control_poll_due = control_poll_due, None
        engine.poll(POLL_IN | POLL_OUT | POLL_CONTROL)
