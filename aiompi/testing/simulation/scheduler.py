"""The simulator's scheduler: decides which rank runs next, and keeps the virtual time.

Each rank has a `RunQueue` of callbacks, which keep their order as on an event loop of its own. One
turn runs every queue that has work, in a seeded order. When none has work, the clock jumps to the
next event.

A rank that polls without yielding must let the others run, from deep inside its own stack. So it is
parked: its thread waits, and another thread drives the scheduler. Only one thread drives at a time,
and the result does not depend on which.
"""

import asyncio
import contextvars
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from random import Random
from typing import Any, Protocol

from aiompi.core.progress import ProgressEngine
from aiompi.leaf import lock

THREAD_NAME = "aiompi simulation"
FREE_TURNS = 128
"""Consecutive turns that take no time. More mean a loop on ``sleep(0)``, and move the clock."""
SPINS_PER_STEP = 16
STEPS_PER_CHECK = 3000
"""Clock steps that a spinning rank gets between two checks for progress."""
UNKNOWN_THREAD_WAIT = 1.0
"""Real seconds for a thread that the program started to resolve an apparent deadlock."""

Event = list[Any]
"""Time, serial number, action and its argument. The action is None once it is not to run."""


def spin_step(steps: int) -> float:
    """The virtual time of the next polls. It grows, so that a long loop reaches distant timers."""
    return 1e-6 * (1 + (steps / 32) ** 2)


class RunQueue:
    """The callbacks of one rank that are ready to run, and its tasks."""

    def __init__(self, engine: ProgressEngine | None = None) -> None:
        self.engine = engine
        self.ready: deque[asyncio.Handle] = deque()
        self.tasks: list[asyncio.Task[Any]] = []
        self.prune_at = 16
        self.queued = False
        self.signalled = False
        self.on_signal: Callable[[], object] = lambda: None
        self.after_turn: Callable[[], None] | None = None
        self.parked: threading.Lock | None = None
        """A lock that is held while the rank is parked."""
        self.parks = 0
        self.progress = -1

    def add_task(self, task: asyncio.Task[Any]) -> None:
        """Remember a task. `asyncio.all_tasks` knows neither its rank nor a repeatable order."""
        if len(self.tasks) >= self.prune_at:
            self.tasks = [each for each in self.tasks if not each.done()]
            self.prune_at = 16 + 2 * len(self.tasks)
        self.tasks.append(task)


current_run_queue: contextvars.ContextVar[RunQueue] = contextvars.ContextVar("current_run_queue")


class SchedulerOwner(Protocol):
    """The callbacks of a scheduler. They are always called on the driving thread."""

    def enter_thread(self) -> None:
        """The current thread drives the scheduler from now on."""

    def progress(self) -> int:
        """A number that changes whenever the ranks communicate."""

    def on_deadlock(self) -> None:
        """No rank can make progress. Schedule more work, or set ``finished``."""

    def on_error(self, error: BaseException) -> None:
        """A callback raised something that asyncio lets through."""

    def on_finished(self) -> None:
        """Nothing more will run."""


class Scheduler:
    """Runs the run queues and the timed events until ``finished`` is set."""

    def __init__(self, random: Random, owner: SchedulerOwner) -> None:
        self.random = random
        self.owner = owner
        self.now = 0.0
        self.finished = False
        self.common = self.running = RunQueue()
        self.driver = 0
        self.threads: list[threading.Thread] = []
        self.free_threads = 0
        """How many of the program's threads run beside the simulation."""
        self.turns = 0
        self.on_call: Callable[[], None] = lambda: None
        self._events: list[Event] = []
        self._dropped = 0
        self._serial = itertools.count()
        self._runnable: list[RunQueue] = []
        self._turn: list[RunQueue] = []
        self._busy_turns = 0
        self._working = False
        self._polls = 0
        self._calls: deque[Callable[[], object]] = deque()
        self._called = threading.Event()
        self._known_threads = set(threading.enumerate())

    def time(self) -> float:
        """Virtual seconds since the start."""
        return self.now

    def at(self, when: float, action: Callable[[Any], object], argument: Any) -> Event:
        """Call ``action(argument)`` between two turns, once it is ``when``."""
        event = [when, next(self._serial), action, argument]
        heappush(self._events, event)
        return event

    def drop(self, event: Event) -> None:
        """Undo `at`."""
        if event[2] is not None:
            event[2] = event[3] = None
            self._dropped += 1

    def queue(self, run_queue: RunQueue) -> None:
        """Run ``run_queue`` in the next turn."""
        if not run_queue.queued:
            run_queue.queued = True
            self._runnable.append(run_queue)

    def signal(self, run_queue: RunQueue) -> None:
        """Have ``run_queue`` call its ``on_signal``, as a loop does for a readable descriptor."""
        run_queue.signalled = True
        self.queue(run_queue)

    def call_from_thread(self, callback: Callable[[], object]) -> None:
        """From any thread: call back between two turns."""
        self._calls.append(callback)
        self._called.set()
        self.on_call()

    def start_driver(self) -> None:
        """Continue in a new thread."""
        thread = threading.Thread(target=self._drive, name=THREAD_NAME, daemon=True)
        self.threads = [*(each for each in self.threads if each.is_alive()), thread]
        thread.start()

    def _drive(self) -> None:
        self.driver = threading.get_ident()
        self.owner.enter_thread()
        while not self.finished:
            try:
                if not self._turn:
                    self._plan_turn()
                elif self._turn[-1].parked is None:
                    self._run(self._turn.pop())
                else:
                    self._unpark(self._turn.pop())
                    return
            except BaseException as error:
                self.owner.on_error(error)
        self.owner.on_finished()

    def _run(self, run_queue: RunQueue) -> None:
        self.running = run_queue
        run_queue.queued = False
        engine, ready = run_queue.engine, run_queue.ready
        if engine is not None and engine.thread:
            engine.thread = self.driver
        try:
            if run_queue.signalled:
                run_queue.signalled = False
                run_queue.on_signal()
            for _ in range(len(ready)):
                handle = ready.popleft()
                if not handle._cancelled:
                    self._polls = run_queue.parks = 0
                    handle._run()
            if run_queue.after_turn is not None:
                run_queue.after_turn()
        finally:
            if ready or run_queue.signalled:
                self.queue(run_queue)
        if engine is not None and engine.jobs:
            self._working = True

    def _plan_turn(self) -> None:
        self.turns += 1
        self.running = self.common
        while self._calls:
            self._calls.popleft()()
        if not self._runnable:
            self._busy_turns = 0
            self._idle()
        elif not self._working:
            self._busy_turns += 1
            if self._busy_turns > FREE_TURNS and self._busy_turns % SPINS_PER_STEP == 0:
                steps = (self._busy_turns - FREE_TURNS) // SPINS_PER_STEP
                self._pass_time(min(self._next_time(), self.now + spin_step(steps)))
                self._check_livelock(self.common, steps)
        self._working = False
        events = self._events
        while events and events[0][0] <= self.now:
            event = heappop(events)
            action, event[2] = event[2], None
            if action is None:
                self._dropped -= 1
            else:
                action(event[3])
        self._turn, self._runnable = self._runnable, self._turn
        if len(self._turn) > 1:
            self.random.shuffle(self._turn)

    def _next_time(self) -> float:
        events = self._events
        if self._dropped > 64 and 2 * self._dropped > len(events):
            events[:] = [event for event in events if event[2] is not None]
            heapify(events)
            self._dropped = 0
        while events and events[0][2] is None:
            heappop(events)
            self._dropped -= 1
        when: float = events[0][0] if events else float("inf")
        return when

    def _idle(self) -> None:
        when = self._next_time()
        if when < float("inf") or self.free_threads:
            self._pass_time(when)
        elif not self.finished and not (
            self._has_unknown_threads() and self._wait(UNKNOWN_THREAD_WAIT)
        ):
            self.owner.on_deadlock()

    def _pass_time(self, until: float) -> None:
        if self.free_threads and until > self.now:
            # A timeout must not overtake the thread that it waits for, so keep to the real clock.
            began, step = time.monotonic(), min(until - self.now, 3600.0)
            if self._wait(step) or step < until - self.now:
                until = min(until, self.now + time.monotonic() - began)
        self.now = max(self.now, until)

    def _wait(self, seconds: float) -> bool:
        self._called.clear()
        return bool(self._calls) or self._called.wait(seconds)

    def _has_unknown_threads(self) -> bool:
        new = set(threading.enumerate()) - self._known_threads
        return any(not thread.name.startswith(THREAD_NAME) for thread in new)

    def _check_livelock(self, run_queue: RunQueue, steps: int) -> None:
        if steps % STEPS_PER_CHECK or self.free_threads:
            return
        before, run_queue.progress = run_queue.progress, self.owner.progress()
        if steps > STEPS_PER_CHECK and before == run_queue.progress and not self._expects_events():
            self.owner.on_deadlock()

    def _expects_events(self) -> bool:
        ignored = (self.queue, None)
        return any(
            when < float("inf") and action not in ignored for when, _, action, _ in self._events
        )

    def on_empty_poll(self, loop: asyncio.AbstractEventLoop) -> None:
        """The running rank polled and found nothing. After many such polls, park it."""
        self._polls += 1
        if self._polls < SPINS_PER_STEP:
            return
        run_queue, task = self.running, asyncio.current_task(loop)
        if task is not None:
            asyncio._leave_task(loop, task)
        try:
            lock.call_released(self._park, run_queue)  # the other ranks go on in another thread
        finally:
            if task is not None:
                asyncio._enter_task(loop, task)

    def _park(self, run_queue: RunQueue) -> None:
        parked = run_queue.parked = threading.Lock()
        parked.acquire()
        run_queue.parks += 1
        wakeup = self.at(self.now + spin_step(run_queue.parks), self.queue, run_queue)
        self._check_livelock(run_queue, run_queue.parks)
        while not self._turn:
            self._plan_turn()
        if self._turn[-1].parked is None:
            self.start_driver()
        else:
            self._unpark(self._turn.pop())
        parked.acquire()
        self.driver = threading.get_ident()
        self.running = run_queue
        self._polls = 0
        self.drop(wakeup)

    def _unpark(self, run_queue: RunQueue) -> None:
        parked, run_queue.parked, run_queue.queued = run_queue.parked, None, False
        assert parked is not None
        parked.release()
