"""The engine lock. ``lock.py`` describes each function.

The GIL guards this state: nothing here lets go of it between a test and a store. Only a thread that
has to wait uses a lock of the system. The first time that it is woken it competes with the others,
so that two busy threads don't change places at every call. The second time it is handed the lock.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pythread cimport (
    NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_release_lock, PyThread_type_lock,
)
from libc.string cimport memchr
from posix.unistd cimport read, write

import _thread
import os
import sys
import time

# A free-threaded Python has enabled the GIL to load this module, unless it was told not to.
if hasattr(sys, "_is_gil_enabled") and not sys._is_gil_enabled():
    raise ImportError("aiompi's C code needs the GIL: run Python without PYTHON_GIL=0 or -X gil=0")

cdef extern from "Python.h":
    """
    #include <pthread.h>
    #if PY_VERSION_HEX < 0x030D0000
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    #if __GNUC__ >= 11 && (defined(__x86_64__) || defined(__aarch64__)) && defined(__linux__)
    #define this_thread() ((size_t)__builtin_thread_pointer())
    #else
    #define this_thread() ((size_t)pthread_self())
    #endif
    #define peek(word) __atomic_load_n(word, __ATOMIC_RELAXED)
    #define poke(word, value) __atomic_store_n(word, value, __ATOMIC_RELAXED)
    """
    size_t this_thread()
    size_t peek(size_t *word) nogil
    void poke(size_t *word, size_t value)
    bint unlikely(bint condition)
    bint Py_IsFinalizing()
    int PyGC_Disable()
    int PyGC_Enable()
    int Py_AddPendingCall(int (*function)(void *) except -1, void *argument)
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int) nogil

cdef extern from "poll.h" nogil:
    cdef struct pollfd:
        int fd
        short events, revents
    int poll(pollfd *entries, unsigned long count, int timeout)
    short POLLIN

cdef struct Queued:
    size_t thread
    PyThread_type_lock wakeup
    bint passed_over
    Queued *next

cdef size_t owner = 0, activity = 0  # the progress thread reads these two without the GIL
cdef long depth = 0
cdef int current_mode = ON_LOOP, notified_pipe = -1
cdef bint collector_paused = False
cdef Queued *queue = NULL
cdef dict deferred = {}
cdef size_t deferring_thread = 0  # the main thread, while `deferred` has no pending call
cdef size_t main_thread = 0
cdef list to_clear = []

LONG_WAIT, LONGEST_DEFERRAL = 10.0, 1.0
on_long_wait = []
globals().update(ON_LOOP=ON_LOOP, BLOCKED=BLOCKED, BACKGROUND=BACKGROUND, STOP=b"s")
engines = set()


cpdef void enter() noexcept:
    global depth
    cdef size_t thread = this_thread()
    if unlikely(owner != 0 and owner != thread):
        wait_for_owner(thread)
    poke(&owner, thread)
    depth += 1
    if unlikely(notified_pipe >= 0):
        notify()


cdef void notify() noexcept:
    global notified_pipe
    write(notified_pipe, b"e", 1)
    notified_pipe = -1


cdef void wait_for_owner(size_t thread) noexcept:
    cdef Queued entry
    cdef Queued **place
    cdef long long timeout = 1e6 * LONG_WAIT
    if Py_IsFinalizing():  # the owner will never run again
        forget_other_threads()
        return
    entry.thread, entry.passed_over, entry.wakeup = thread, False, PyThread_allocate_lock()
    PyThread_acquire_lock(entry.wakeup, WAIT_LOCK)
    while owner != 0 and owner != thread:
        place = &queue
        while place[0] != NULL and not entry.passed_over:
            place = &place[0].next
        entry.next, place[0] = place[0], &entry
        with nogil:
            woken = PyThread_acquire_lock_timed(entry.wakeup, timeout, 0)
        if not (woken or PyThread_acquire_lock(entry.wakeup, NOWAIT_LOCK)):
            unqueue(&entry)
            timeout = -1
            report_long_wait()
        entry.passed_over = True
    PyThread_free_lock(entry.wakeup)


cdef void unqueue(Queued *entry) noexcept:
    cdef Queued **place = &queue
    while place[0] != NULL and place[0] != entry:
        place = &place[0].next
    if place[0] != NULL:
        place[0] = entry.next


cdef void report_long_wait() noexcept:
    for callback in on_long_wait:
        _thread.start_new_thread(callback, ())


cpdef bint try_enter() noexcept:
    if owner != 0 and owner != this_thread():
        return False
    enter()
    return True


cpdef void leave() noexcept:
    global depth
    depth -= 1
    if depth == 0:
        poke(&owner, 0)
        if unlikely(queue != NULL):
            wake_first()
        if unlikely(deferring_thread != 0):
            schedule_deferred()


cdef void wake_first() noexcept:
    global queue
    cdef Queued *first = queue
    if Py_IsFinalizing():
        queue = NULL
        return
    queue = first.next
    if first.passed_over:
        poke(&owner, first.thread)
    PyThread_release_lock(first.wakeup)


def handle_signal(handler, number, frame):
    global deferring_thread, main_thread
    if owner == this_thread():
        since = deferred.setdefault(number, (handler, frame, time.monotonic()))[2]
        if time.monotonic() - since < LONGEST_DEFERRAL:
            deferring_thread = main_thread = owner
            return
    deferred.pop(number, None)
    handler(number, frame)


cdef void schedule_deferred() noexcept:
    """`leave` can't raise, so the interpreter calls the handlers, as it does for a signal."""
    global deferring_thread
    if deferring_thread == this_thread() and Py_AddPendingCall(on_pending_call, NULL) == 0:
        deferring_thread = 0


cdef int on_pending_call(void *unused) except -1:
    global deferring_thread
    if owner == this_thread():
        deferring_thread = owner
    else:
        while to_clear:
            to_clear.pop().clear()
        run_deferred_handlers()
    return 0


def clear_in_main_thread(list objects):
    while to_clear and not to_clear[-1]:
        to_clear.pop()
    to_clear.append(objects)
    Py_AddPendingCall(on_pending_call, NULL)  # it fails only if many calls are pending already


def run_deferred_handlers():
    if deferred and this_thread() == main_thread:
        number = next(iter(deferred))
        handler, frame, _ = deferred.pop(number)
        try:
            handler(number, frame)
        finally:
            run_deferred_handlers()


cdef class Held:
    def __enter__(self):
        enter()

    def __exit__(self, kind, error, traceback):
        leave()


held = Held()


cpdef bint is_wanted() noexcept:
    return queue != NULL


cpdef int mode() noexcept:
    return ON_LOOP if current_mode == ON_LOOP or owner != this_thread() else current_mode


cpdef int set_mode(int wanted) noexcept:
    global current_mode, collector_paused
    cdef int old = current_mode
    current_mode = wanted
    if wanted == BLOCKED and old != BLOCKED:
        collector_paused = PyGC_Disable()
    elif wanted != BLOCKED and collector_paused:
        collector_paused = False
        PyGC_Enable()
    return old


cpdef long release_all() noexcept:
    global depth
    if owner != this_thread():
        return 0
    cdef long token = depth << 2 | set_mode(ON_LOOP)
    depth = 1
    leave()
    return token


cpdef void reacquire(long token) noexcept:
    global depth
    if token:
        enter()
        depth = token >> 2
        set_mode(token & 3)


def call_released(function, *arguments):
    cdef long token = release_all()
    try:
        if deferred:
            run_deferred_handlers()
        return function(*arguments)
    finally:
        reacquire(token)


def release_unless_polling():
    if owner != this_thread():
        return 0
    for engine in <set>engines:
        if engine.polling:
            return 0
    return release_all()


def call_user_code(function, *arguments):
    cdef long token = release_unless_polling()
    try:
        return function(*arguments)
    finally:
        reacquire(token)


cpdef void note_activity() noexcept:
    poke(&activity, activity + 1)


def notify_on_entry(int pipe):
    global notified_pipe
    notified_pipe = pipe


def is_free():
    return owner == 0


cdef pollfd *new_entries(tuple descriptors) except NULL:
    cdef pollfd *entries = <pollfd *>PyMem_Malloc(len(descriptors) * sizeof(pollfd))
    if entries == NULL:
        raise MemoryError
    for index in range(len(descriptors)):
        entries[index] = pollfd(descriptors[index], POLLIN, 0)
    return entries


def first_readable(tuple descriptors, int timeout):
    cdef pollfd *entries = new_entries(descriptors)
    cdef Py_ssize_t count = len(descriptors), index = 0
    with nogil:
        poll(entries, count, timeout)
    while index < count and entries[index].revents == 0:
        index += 1
    PyMem_Free(entries)
    return index if index < count else -1


def wait_until_idle(tuple descriptors, int timeout, int tick, bint at_once):
    cdef pollfd *entries = new_entries(descriptors)
    cdef size_t count = len(descriptors)
    with nogil:
        is_idle = sleep_until_idle(entries, count, timeout, tick, at_once)
    PyMem_Free(entries)
    return is_idle


cdef bint sleep_until_idle(
    pollfd *entries, size_t count, int timeout, int tick, bint at_once
) noexcept nogil:
    cdef char data[64]
    cdef size_t seen = peek(&activity)
    cdef Py_ssize_t length
    cdef int wait = 0
    poll(entries, count, timeout)
    while True:
        if poll(entries, 1, wait) > 0:
            length = read(entries[0].fd, data, sizeof(data))
            if length <= 0 or memchr(data, c"s", length) != NULL:
                return False
        if (at_once or wait) and seen == peek(&activity) and peek(&owner) == 0:
            return True
        seen, wait = peek(&activity), tick


cdef void forget_other_threads() noexcept:
    global queue, depth, notified_pipe
    queue, notified_pipe = NULL, -1
    if owner != this_thread():
        poke(&owner, 0)
        depth = 0
        set_mode(ON_LOOP)


def _reset_in_child():
    deferred.clear()
    forget_other_threads()


os.register_at_fork(after_in_child=_reset_in_child)
