cimport cython

from aiompi.leaf cimport lock
from aiompi.leaf cimport system_clock
from aiompi.leaf cimport threads
from aiompi.leaf.loops cimport running_loop
from aiompi.transports.table cimport Transport

cdef int POLL_CONTROL, POLL_IN, POLL_OUT, QUICK_POLLS, BURST_CALLS, UNTIMED_CALLS
cdef double TURN_BUDGET, LONGEST_TURN, CONTROL_INTERVAL, YIELD_AFTER, LOST_CORE, NO_SPIN_TIME
cdef double SLEEP_COST, POLLING_CREDIT, NO_SPIN_FACTOR, YIELD_COST
cdef double BULK_TIME, SIMULATED_CALL_TIME, QUICK_CALL_TIME, BLOCKING_CONTROL_INTERVAL


cdef class Completable:
    cdef public bint done


@cython.final
cdef class ProgressEngine:
    cdef public object clock, on_error, context, tracer, blocked, check, on_wakeup
    cdef public dict drivers
    cdef readonly tuple descriptors
    cdef public list transports, control_callbacks, jobs, alarms
    cdef public unsigned long thread
    cdef public long long started, woken
    cdef object alarm_order
    cdef list sleepers, postponed
    cdef Completable wanted, any_operation
    cdef double max_spin, spin, turn_end, latest_turn_end, last_control, no_spin_until
    cdef public double last_work
    cdef double last_slice, last_timed_call, polling_credit
    cdef int quick_calls, untimed_calls, untimed_blocking_calls
    cdef public int host_cores
    cdef public object move_to_core
    cdef bint oversubscribed, awake, inline_pays
    cdef readonly bint polling
    cdef public bint just_resumed

    cpdef double now(self) except? -1
    cpdef object add_job(self, object job)
    cpdef bint poll(self, int what) except -1
    @cython.locals(transport=Transport)
    cdef bint _poll_until_work(self, int what, int tries) except -1
    cpdef bint run_jobs(self) except -1
    cdef bint _run_callbacks(self) except -1
    @cython.locals(now=double)
    cpdef object poll_now(self)
    cdef bint has_time(self, double now) except -1
    cpdef object drive_from_running_loop(self)
    cpdef bint postpone(self, object job) except -1
    @cython.locals(now=double)
    cdef object _note_blocking_call(self)
    cdef bint may_go_on(self) noexcept
    @cython.locals(now=double)
    cpdef bint must_yield(self) except -1
    cdef bint finish_inline(self, Completable operation) except -1
    @cython.locals(now=double, idle_since=double, start=double, end=double, yielded=double, tries=int)
    cdef bint poll_for(self, Completable operation) except -1
    @cython.locals(after=double)
    cdef double _yield_core(self, double now) except? -2
    cdef object _note_lost_core(self, double before, double after)
    @cython.locals(transport=Transport)
    cpdef object wake(self)
    @cython.locals(now=double, end=double)
    cpdef bint take_turn(self) except -1
    @cython.locals(transport=Transport)
    cdef bint _arm(self) except -1


cdef ProgressEngine control_poll_due

@cython.locals(engine=ProgressEngine)
cdef object run_due_control_poll()
