"""`running_loop`, without the system call that Python 3.11's asyncio makes to notice a fork.

That version stores a new object in the thread's dictionary whenever a loop starts or stops. So while
that object stays the same, so does asyncio's answer. Later versions store none, and make no call.
"""

from cpython.object cimport PyObject

import os
from asyncio import _get_running_loop

cdef extern from "Python.h":
    PyObject *PyThreadState_GetDict()

cdef object last_holder = None, last_loop = None


cpdef object running_loop():
    global last_holder, last_loop
    holder = (<dict>PyThreadState_GetDict()).get("__asyncio_running_event_loop__")
    if holder is None or holder is not last_holder:
        loop = _get_running_loop()
        last_holder, last_loop = holder, loop
        return loop
    return last_loop


def _forget():
    global last_holder, last_loop
    last_holder = last_loop = None


os.register_at_fork(after_in_child=_forget)
