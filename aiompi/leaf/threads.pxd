cdef extern from "pythread.h":
    unsigned long get_ident "PyThread_get_thread_ident"()

cdef extern from "sched.h":
    int sched_yield()
