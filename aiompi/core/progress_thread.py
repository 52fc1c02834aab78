"""`ProgressThread`: advances a rank while the program computes, or blocks its event loop.

It is in one of two states, and holds the GIL in neither. While calls or drivers advance the engine,
it looks at a counter once a `TICK`. If that stands still, it takes a turn. When there is no more
work it sleeps on the engine's descriptors, and the next entry to the engine lock wakes it.

The program's code never runs here: see `ProgressEngine.postpone`. That includes the finalizers of
its buffers, and those that the garbage collector would call.
"""

import _thread
import gc
import math
import os
import signal
import sys
import time
from functools import partial
from itertools import compress
from weakref import getweakrefcount

from numpy import ndarray

from aiompi.core.progress import ProgressEngine
from aiompi.leaf import lock, memory

TICK = 2
"""Milliseconds. A program that computes for less than this between calls is never interrupted."""
LINGER = 0.02
"""After some work, it waits this long for more with the short `SWITCH_INTERVAL`."""
SWITCH_INTERVAL = 200e-6
"""Each system call gives up the GIL, and Python code would keep it for 5 ms each time."""
FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
EXIT_TIME = 1.0
"""The longest wait for the kernel to remove a thread that has returned."""
NO_FINALIZER = {bytes, bytearray, memoryview, ndarray, memory.Span, type(None)}
idents: set[int] = set()
"""Those of the running progress threads."""


def _with_finalizers(owners: list[object]) -> list[object]:
    """Those of ``owners``, and of the objects that they are views of, that may have a finalizer."""
    found = {}
    for owner in owners:
        while owner is not None:
            if type(owner) not in NO_FINALIZER or getweakrefcount(owner):
                found[id(owner)] = owner
                break
            try:
                owner = getattr(owner, "obj" if type(owner) is memoryview else "base", None)
            except ValueError:  # a memoryview that was released
                break
    return list(found.values())


def _drop_shared(objects: list[object]) -> None:
    """Keep only what nothing else refers to. It takes one bytecode, so no other thread runs."""
    is_only_here = (3).__eq__  # the list, `compress` and `map` have a reference each
    objects[:] = compress(objects, map(is_only_here, map(sys.getrefcount, objects)))


class ProgressThread:
    """It is no `threading.Thread`, because programs join all of those before they end."""

    def __init__(self, engine: ProgressEngine) -> None:
        self.engine = engine
        self.pipe = os.pipe()
        self.only_pipe = self.pipe[:1]
        self.descriptors: tuple[int, ...] = self.only_pipe
        self.timeout = 0
        """What the next sleep waits for, and for how many milliseconds."""
        self.running = _thread.allocate_lock()
        self.running.acquire()
        self.stopped = False
        self.native_id = 0
        self.threshold = 0
        """The collector's own, while a turn has set it to 0."""
        self.switch_interval = 0.0
        """The program's own, while it is shortened."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - FAULTS)
        try:
            self.ident = _thread.start_new_thread(self._run, ())
        except RuntimeError:
            self.ident = 0
            self.close_pipe()
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        idents.add(self.ident)

    def stop(self) -> None:
        """End the thread. The caller holds the engine lock."""
        if self.stopped:
            return
        self.stopped = True
        if self.ident != _thread.get_ident() and not sys.is_finalizing():
            os.write(self.pipe[1], lock.STOP)
            self.running.acquire()
        self.close_pipe()

    def join(self) -> None:
        """After `stop`: wait until the system no longer counts the thread."""
        end = time.monotonic() + EXIT_TIME
        while os.path.exists(f"/proc/self/task/{self.native_id}") and time.monotonic() < end:
            time.sleep(50e-6)

    def close_pipe(self) -> None:
        """This is all that a forked child has to do, since it has no such thread."""
        self._resume_collector()
        self._restore_switch_interval()
        self.stopped = True
        idents.discard(self.ident)
        for end in self.pipe:
            os.close(end)

    def _run(self) -> None:
        """Outside `_serve`, this makes no object that could start the garbage collector."""
        worked = False
        try:
            self.native_id = _thread.get_native_id()
            while not self.stopped and lock.wait_until_idle(
                self.descriptors, self.timeout, TICK, worked
            ):
                self._shorten_switch_interval()
                worked = self._serve()
                end = time.monotonic() + LINGER if worked else 0.0
                while self._comes_before(end):
                    if self._serve():
                        end = time.monotonic() + LINGER
                self._restore_switch_interval()
        finally:
            self.running.release()

    def _comes_before(self, end: float) -> bool:
        """Wait for more work. False if none comes in time, or if the program has made a call."""
        left = math.ceil(1000 * (end - time.monotonic()))
        if self.stopped or left <= 0 or self.descriptors is self.only_pipe:
            return False
        is_due = 0 <= self.timeout <= left
        first = lock.first_readable(self.descriptors, self.timeout if is_due else left)
        return first > 0 or (first < 0 and is_due)

    def _serve(self) -> bool:
        """Take a turn, unless another thread does the work. True if anything moved."""
        self.descriptors, self.timeout = self.only_pipe, 0
        lock.notify_on_entry(-1)
        if self.stopped or not lock.try_enter():
            return False
        try:
            self._pause_collector()
            lock.set_mode(lock.BACKGROUND)
            worked, delay = False, None
            if self.engine.blocked is None or self.engine.blocked.leader is None:
                worked, delay = self._take_turn()
                self.descriptors += self.engine.descriptors
            self.timeout = -1 if delay is None else math.ceil(1000 * min(delay, 86400))
            if not self.stopped:
                lock.notify_on_entry(self.pipe[1])
            return worked
        finally:
            lock.set_mode(lock.ON_LOOP)
            self._resume_collector()
            lock.leave()

    def _take_turn(self) -> tuple[bool, float | None]:
        """Leave the buffers that it would free, and that may have finalizers, to another thread."""
        owners: list[object] = []
        memory.collect_dropped_owners(owners)
        try:
            worked, delay = self.engine.take_background_turn()
            kept = []
            while owners:  # an owner that is a span has an owner too
                dropped = [owners.pop() for _ in range(len(owners))]
                kept += _with_finalizers(dropped)
                del dropped
        finally:
            memory.collect_dropped_owners(None)
        kept = _with_finalizers(kept + owners)
        owners.clear()
        _drop_shared(kept)
        if kept:
            lock.clear_in_main_thread(kept)
            self.engine.add_job(partial(self.engine.drop_outside_poll, kept))  # if that one sleeps
            delay = 0.0  # adding a job may disarm the transports
        return worked, delay

    def _pause_collector(self) -> None:
        """It would run the program's finalizers here.

        `gc.disable` would not do for a whole turn, during which the program may call it too.
        """
        if gc.isenabled():
            gc.disable()
            self.threshold = gc.get_threshold()[0]
            gc.set_threshold(0)
            gc.enable()

    def _shorten_switch_interval(self) -> None:
        if sys.getswitchinterval() > SWITCH_INTERVAL:
            self.switch_interval = sys.getswitchinterval()
            sys.setswitchinterval(SWITCH_INTERVAL)

    def _restore_switch_interval(self) -> None:
        own, self.switch_interval = self.switch_interval, 0.0
        if own and math.isclose(sys.getswitchinterval(), SWITCH_INTERVAL):
            sys.setswitchinterval(own + 1e-7)  # Python rounds it down to microseconds

    def _resume_collector(self) -> None:
        threshold, self.threshold = self.threshold, 0
        if threshold and gc.get_threshold()[0] == 0:
            gc.set_threshold(threshold)
