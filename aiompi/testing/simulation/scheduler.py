"""Who runs next, and what time it is.

Each rank has a `Lane` of callbacks, which keep their order as on a loop of its own. A turn runs
the lanes that have work in a seeded order. When none has any, the clock jumps to the next event.

A rank that polls without yielding must let the others run, from deep inside its own stack. So it
naps: its thread waits, and another drives the scheduler. Only one thread at a time ever does, and
which one makes no difference to the run.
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

THREAD_NAME = "aiompi simulation"
STILL_TURNS = 128
"""Turns that take no time. Any more in a row are a loop on ``sleep(0)``, and move the clock."""
SPINS_PER_STEP = 16
STEPS_PER_CHECK = 3000
"""Steps of the clock that a spinning rank gets between two looks at whether anything moves."""
STRANGER_WAIT = 1.0
"""Real seconds for a thread that the program started by itself to end what looks a deadlock."""

Event = list[Any]
"""Time, serial number, action and its argument. The action is None once it is not to run."""


def spin_step(steps: int) -> float:
    """How long the next spins take: short loops cost little, and long ones reach far timers."""
    return 1e-6 * (1 + (steps / 32) ** 2)


class Lane:
    """What one rank has ready to run."""

    def __init__(self, engine: ProgressEngine | None = None) -> None:
        self.engine = engine
        self.ready: deque[asyncio.Handle] = deque()
        self.tasks: list[asyncio.Task[Any]] = []
        self.prune_at = 16
        self.queued = False
        self.signalled = False
        self.on_signal: Callable[[], object] = lambda: None
        self.after_turn: Callable[[], None] | None = None
        self.gate: threading.Lock | None = None
        """Held while the rank naps."""
        self.naps = 0
        self.progress = -1

    def adopt(self, task: asyncio.Task[Any]) -> None:
        """Remember a task. `asyncio.all_tasks` knows neither its rank nor a repeatable order."""
        if len(self.tasks) >= self.prune_at:
            self.tasks = [each for each in self.tasks if not each.done()]
            self.prune_at = 16 + 2 * len(self.tasks)
        self.tasks.append(task)


current_lane: contextvars.ContextVar[Lane] = contextvars.ContextVar("current_lane")


class Director(Protocol):
    """What a scheduler tells and asks its owner, always on the driving thread."""

    def enter_thread(self) -> None:
        """This thread drives from now on."""

    def progress(self) -> int:
        """A number that changes whenever the ranks communicate."""

    def on_stuck(self) -> None:
        """Nothing will ever happen. Make work, or set ``finished``."""

    def on_error(self, error: BaseException) -> None:
        """A callback raised something that asyncio lets through."""

    def on_finished(self) -> None:
        """Nothing more will run."""


class Scheduler:
    """Runs lanes and events until ``finished``."""

    def __init__(self, random: Random, director: Director) -> None:
        self.random = random
        self.director = director
        self.now = 0.0
        self.finished = False
        self.common = self.running = Lane()
        self.driver = 0
        self.threads: list[threading.Thread] = []
        self.free_threads = 0
        """How many of the program's threads run beside the simulation."""
        self.turns = 0
        self.on_call: Callable[[], None] = lambda: None
        self._events: list[Event] = []
        self._dropped = 0
        self._serial = itertools.count()
        self._runnable: list[Lane] = []
        self._turn: list[Lane] = []
        self._still = 0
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

    def queue(self, lane: Lane) -> None:
        """Give ``lane`` a part in the next turn."""
        if not lane.queued:
            lane.queued = True
            self._runnable.append(lane)

    def signal(self, lane: Lane) -> None:
        """Have ``lane`` call its ``on_signal``, as a loop does for a readable descriptor."""
        lane.signalled = True
        self.queue(lane)

    def call_from_thread(self, callback: Callable[[], object]) -> None:
        """From any thread: call back between two turns."""
        self._calls.append(callback)
        self._called.set()
        self.on_call()

    def start_driver(self) -> None:
        """Go on in a new thread."""
        thread = threading.Thread(target=self._drive, name=THREAD_NAME, daemon=True)
        self.threads = [*(each for each in self.threads if each.is_alive()), thread]
        thread.start()

    def _drive(self) -> None:
        self.driver = threading.get_ident()
        self.director.enter_thread()
        while not self.finished:
            try:
                if not self._turn:
                    self._plan_turn()
                elif self._turn[-1].gate is None:
                    self._run(self._turn.pop())
                else:
                    self._end_nap(self._turn.pop())
                    return
            except BaseException as error:
                self.director.on_error(error)
        self.director.on_finished()

    def _run(self, lane: Lane) -> None:
        self.running = lane
        lane.queued = False
        engine, ready = lane.engine, lane.ready
        if engine is not None and engine.thread:
            engine.thread = self.driver
        try:
            if lane.signalled:
                lane.signalled = False
                lane.on_signal()
            for _ in range(len(ready)):
                handle = ready.popleft()
                if not handle._cancelled:
                    self._polls = lane.naps = 0
                    handle._run()
            if lane.after_turn is not None:
                lane.after_turn()
        finally:
            if ready or lane.signalled:
                self.queue(lane)
        if engine is not None and engine.jobs:
            self._working = True

    def _plan_turn(self) -> None:
        self.turns += 1
        self.running = self.common
        while self._calls:
            self._calls.popleft()()
        if not self._runnable:
            self._still = 0
            self._idle()
        elif not self._working:
            self._still += 1
            if self._still > STILL_TURNS and self._still % SPINS_PER_STEP == 0:
                steps = (self._still - STILL_TURNS) // SPINS_PER_STEP
                self._pass_time(min(self._next_time(), self.now + spin_step(steps)))
                self._check_spinner(self.common, steps)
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
        elif not self.finished and not (self._has_strangers() and self._wait(STRANGER_WAIT)):
            self.director.on_stuck()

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

    def _has_strangers(self) -> bool:
        new = set(threading.enumerate()) - self._known_threads
        return any(not thread.name.startswith(THREAD_NAME) for thread in new)

    def _check_spinner(self, lane: Lane, steps: int) -> None:
        if steps % STEPS_PER_CHECK or self.free_threads:
            return
        before, lane.progress = lane.progress, self.director.progress()
        if steps > STEPS_PER_CHECK and before == lane.progress and not self._expects_events():
            self.director.on_stuck()

    def _expects_events(self) -> bool:
        naps_or_dropped = (self.queue, None)
        return any(
            when < float("inf") and action not in naps_or_dropped
            for when, _, action, _ in self._events
        )

    def polled_in_vain(self, loop: asyncio.AbstractEventLoop) -> None:
        """The running rank found nothing. If it keeps at it, let time pass and the others run."""
        self._polls += 1
        if self._polls < SPINS_PER_STEP:
            return
        lane, task = self.running, asyncio.current_task(loop)
        if task is not None:
            asyncio._leave_task(loop, task)
        try:
            self._nap(lane)
        finally:
            if task is not None:
                asyncio._enter_task(loop, task)

    def _nap(self, lane: Lane) -> None:
        gate = lane.gate = threading.Lock()
        gate.acquire()
        lane.naps += 1
        alarm = self.at(self.now + spin_step(lane.naps), self.queue, lane)
        self._check_spinner(lane, lane.naps)
        while not self._turn:
            self._plan_turn()
        if self._turn[-1].gate is None:
            self.start_driver()
        else:
            self._end_nap(self._turn.pop())
        gate.acquire()
        self.driver = threading.get_ident()
        self.running = lane
        self._polls = 0
        self.drop(alarm)

    def _end_nap(self, lane: Lane) -> None:
        gate, lane.gate, lane.queued = lane.gate, None, False
        assert gate is not None
        gate.release()
