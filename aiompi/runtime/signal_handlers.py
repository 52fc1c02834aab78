"""Keeps the program's signal handlers from running in the middle of a call.

Python runs a handler between any two bytecodes of the main thread. One that raised inside a poll
could lose the bytes just read from a socket, or leave a connection half made. Blocking the signals
would cost two system calls in every call. So each handler is wrapped in `lock.handle_signal`, which
`signal.signal` and `signal.getsignal` hide from the program.
"""

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import functools
from typing import Any

from aiompi._util.syscalls import libc
from aiompi.leaf import lock

SIGACTION_SIZE = 256
"""At least that of a ``struct sigaction``."""


def _wrap(handler: Any) -> Any:
    return functools.partial(lock.handle_signal, handler) if callable(handler) else handler


def _unwrap(handler: Any) -> Any:
    is_ours = type(handler) is functools.partial and handler.func is lock.handle_signal
    return handler.args[0] if is_ours else handler


@functools.cache
def defer_signal_handlers() -> None:
    """Wrap the handlers that the program sets from now on, and those that it has set."""
    set_handler, get_handler = _signal.signal, _signal.getsignal
    _signal.signal = lambda number, handler: _unwrap(set_handler(number, _wrap(handler)))
    _signal.getsignal = lambda number: _unwrap(get_handler(number))
    action = ctypes.create_string_buffer(SIGACTION_SIZE)
    with contextlib.suppress(ValueError):  # only the main thread can set a handler
        for number in _signal.valid_signals():
            if callable(handler := get_handler(number)):
                libc.sigaction(number, None, action)  # a library may have changed it
                set_handler(number, _wrap(handler))
                libc.sigaction(number, action, None)
