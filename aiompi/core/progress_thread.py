"""`ProgressThread`: advances a rank while the program computes, or blocks its event loop.

It is in one of two states, and holds the GIL in neither. While calls or drivers advance the engine,
it looks at a counter once a `TICK`. If that stands still, it takes a turn. When there is no more
work it sleeps on the engine's descriptors, and the next entry to the engine lock wakes it.

The program's code never runs here: see `ProgressEngine.postpone`.
"""

import _thread
import gc
import math
import os
import signal
import sys

from aiompi.core.progress import ProgressEngine
from aiompi.leaf import lock

TICK = 2
"""Milliseconds. A program that computes for less than this between calls is never interrupted."""
FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
idents: set[int] = set()
"""Those of the running progress threads."""


class ProgressThread:
    """It is no `threading.Thread`, because programs join all of those before they end."""

    def __init__(self, engine: ProgressEngine) -> None:
        self.engine = engine
        self.pipe = os.pipe()
        self.running = _thread.allocate_lock()
        self.running.acquire()
        self.stopped = False
        self.threshold = 0
        """The collector's own, while a turn has set it to 0."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - FAULTS)
        try:
            self.ident = _thread.start_new_thread(self._run, ())
        except RuntimeError:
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
        idents.discard(self.ident)

    def close_pipe(self) -> None:
        """This is all that a forked child has to do, since it has no such thread."""
        self._resume_collector()
        self.stopped = True
        for end in self.pipe:
            os.close(end)

    def _run(self) -> None:
        engine, own = self.engine, (self.pipe[0],)
        descriptors: tuple[int, ...] = own
        timeout, worked = 0, False
        try:
            while not self.stopped and lock.wait_until_idle(descriptors, timeout, TICK, worked):
                descriptors, timeout, worked = own, 0, False
                if not lock.try_enter():
                    continue
                try:
                    if engine.blocked is not None and engine.blocked.leader is not None:
                        timeout = -1  # that thread does the work
                    else:
                        worked, delay = self._take_turn()
                        descriptors += engine.descriptors
                        timeout = -1 if delay is None else math.ceil(1000 * min(delay, 86400))
                    if not self.stopped:
                        lock.notify_on_entry(self.pipe[1])
                finally:
                    lock.leave()
        finally:
            self.running.release()

    def _take_turn(self) -> tuple[bool, float | None]:
        # The collector would run the program's finalizers. `gc.disable` would not do, since the
        # program may call that too while this thread waits for the GIL.
        self.threshold = gc.get_threshold()[0]
        gc.set_threshold(0)
        lock.set_mode(lock.BACKGROUND)
        try:
            return self.engine.take_background_turn()
        finally:
            lock.set_mode(lock.ON_LOOP)
            self._resume_collector()

    def _resume_collector(self) -> None:
        threshold, self.threshold = self.threshold, 0
        if threshold and gc.get_threshold()[0] == 0:
            gc.set_threshold(threshold)
