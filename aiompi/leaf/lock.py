"""The engine lock. A thread holds it while it reads or changes the state of any rank.

It is re-entrant, and is never held across an ``await`` or a sleep. There is one for the process,
because free lists and other module-level state are shared by all ranks in it.

This is the version without a compiler. ``lock.pyx`` has the same functions, and a free lock costs
it only a compare.
"""

import _thread
import gc
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

ON_LOOP, BLOCKED, BACKGROUND = range(3)
"""The holder's mode: an ordinary call, a call that `block_on` steps, or the progress thread."""
ENTERED, STOP = b"e", b"s"
"""What is written to the pipe of `wait_until_idle`."""

LONG_WAIT = 10.0
on_long_wait: list[Callable[[], None]] = []
"""Each is called in a new thread, when a thread has waited `LONG_WAIT` seconds for the lock."""
LONGEST_DEFERRAL = 1.0
"""A signal that comes again this many seconds after it was deferred is handled at once."""

engines: set[Any] = set()
"""The progress engines that are attached, outside simulations."""

_lock = threading.RLock()
_depth = _activity = 0
_mode = ON_LOOP
_collector_paused = False
_pipe = -1
_deferred: dict[int, tuple[Callable[..., object], FrameType | None, float]] = {}


def enter() -> None:
    """Take the lock. While another thread has it, wait without the GIL."""
    if not _lock.acquire(timeout=LONG_WAIT):
        for callback in on_long_wait:
            _thread.start_new_thread(callback, ())
        _lock.acquire()
    _on_entry()


def try_enter() -> bool:
    """Take the lock, unless another thread has it."""
    if not _lock.acquire(blocking=False):
        return False
    _on_entry()
    return True


def _on_entry() -> None:
    global _depth, _pipe
    _depth += 1
    if _pipe >= 0:
        pipe, _pipe = _pipe, -1
        os.write(pipe, ENTERED)


def leave() -> None:
    """Undo one `enter`."""
    global _depth
    _depth -= 1
    _lock.release()
    if _deferred and not _must_defer(sys._getframe()):
        run_deferred_handlers()


def handle_signal(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
    """Call the program's ``handler``: now, or once this thread has given up the lock.

    It may raise or make calls, and must not find the state of a rank half changed.
    """
    if _must_defer(frame):
        since = _deferred.setdefault(number, (handler, frame, time.monotonic()))[2]
        if time.monotonic() - since < LONGEST_DEFERRAL:
            return
    _deferred.pop(number, None)
    handler(number, frame)


def _must_defer(frame: FrameType | None) -> bool:
    """Also while the lock is being given up for a while, or taken back."""
    while frame is not None and frame.f_globals is globals() and frame.f_code is not _call.__code__:
        if frame.f_code.co_name in ("call_released", "call_user_code", "release_all", "reacquire"):
            return True
        frame = frame.f_back
    return bool(_lock._is_owned())  # type: ignore[attr-defined]


def clear_in_main_thread(objects: list[object]) -> None:
    """Have the main thread empty ``objects`` when it next runs outside the lock. Only C can."""


def run_deferred_handlers() -> None:
    """Call the handlers that `handle_signal` has deferred, if this is the main thread."""
    if _deferred and threading.get_ident() == threading.main_thread().ident:
        try:
            number, (handler, frame, _) = _deferred.popitem()
        except KeyError:  # the signal has just come again
            return
        try:
            handler(number, frame)
        finally:
            run_deferred_handlers()


class _Held:
    def __enter__(self) -> None:
        enter()

    def __exit__(self, *details: object) -> None:
        leave()


held = _Held()
"""Holds the lock for a ``with`` block."""


def is_free() -> bool:
    """Whether no thread holds the lock, not even this one."""
    return _depth == 0


def is_wanted() -> bool:
    """Whether another thread is known to wait for the lock."""
    return False


def mode() -> int:
    """The mode of this thread. It is `ON_LOOP` unless the thread holds the lock."""
    return _mode if _mode and _lock._is_owned() else ON_LOOP  # type: ignore[attr-defined]


def set_mode(wanted: int) -> int:
    """Return the mode before, which the holder must set again before it leaves.

    `BLOCKED` pauses the garbage collector. A finalizer of a blocking program may communicate, and
    so must not run in the middle of another call.
    """
    global _mode, _collector_paused
    old, _mode = _mode, wanted
    if wanted == BLOCKED and old != BLOCKED:
        _collector_paused = gc.isenabled()
        gc.disable()
    elif wanted != BLOCKED and _collector_paused:
        _collector_paused = False
        gc.enable()
    return old


def release_all() -> int:
    """Give up the lock, however often this thread has entered. Returns a token for `reacquire`."""
    # At shutdown, a thread that waits would take the lock and then never run again.
    if not _lock._is_owned() or sys.is_finalizing():  # type: ignore[attr-defined]
        return 0
    token = _depth << 2 | set_mode(ON_LOOP)
    for _ in range(token >> 2):
        leave()
    return token


def reacquire(token: int) -> None:
    """Undo `release_all`."""
    for _ in range(token >> 2):
        enter()
    if token:
        set_mode(token & 3)


def call_released(function: Callable[..., T], *arguments: object) -> T:
    """Call ``function`` while other threads may take the lock."""
    token = release_all()
    try:
        return _call(function, arguments)
    finally:
        reacquire(token)


def _call(function: Callable[..., T], arguments: tuple[object, ...]) -> T:
    run_deferred_handlers()
    return function(*arguments)


def release_unless_polling() -> int:
    """`release_all`, unless this thread is inside a poll, whose state no other thread may see.

    Call it before the program's code runs. That may wait for a thread which is about to make a
    call, for example at a lock of `logging` or of an import.
    """
    if not _lock._is_owned() or any(each.polling for each in engines):  # type: ignore[attr-defined]
        return 0
    return release_all()


def call_user_code(function: Callable[..., T], *arguments: object) -> T:
    """Call the program's ``function`` after `release_unless_polling`."""
    token = release_unless_polling()
    try:
        return _call(function, arguments) if token else function(*arguments)
    finally:
        reacquire(token)


def note_activity() -> None:
    """A call or a driver advances the engine, so the progress thread is not needed."""
    global _activity
    _activity += 1


def notify_on_entry(pipe: int) -> None:
    """Have the next entry write `ENTERED` to ``pipe``. -1 undoes that."""
    global _pipe
    _pipe = pipe


def wait_until_idle(descriptors: Sequence[int], timeout: int, tick: int, at_once: bool) -> bool:
    """Sleep until a descriptor is readable, and then until a ``tick`` passes without activity.

    Times are milliseconds. With ``at_once`` the tick is left out if there was no activity during
    the sleep. The first descriptor is a pipe, which is read. False means that it brought `STOP`.
    """
    seen, wait = _activity, 0
    first_readable(descriptors, timeout)
    while True:
        if first_readable(descriptors[:1], wait) == 0 and STOP in os.read(descriptors[0], 64):
            return False
        if (at_once or wait) and seen == _activity and _depth == 0:
            return True
        seen, wait = _activity, tick


def first_readable(descriptors: Sequence[int], timeout: int) -> int:
    """Sleep until a descriptor is readable. Returns its index, or -1 after ``timeout`` ms."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return min((descriptors.index(each) for each, _ in poller.poll(timeout)), default=-1)


def _reset_in_child() -> None:
    global _lock, _depth, _pipe
    _pipe = -1
    _deferred.clear()
    if not _lock._is_owned():  # type: ignore[attr-defined]
        _lock, _depth = threading.RLock(), 0
        set_mode(ON_LOOP)


os.register_at_fork(after_in_child=_reset_in_child)
