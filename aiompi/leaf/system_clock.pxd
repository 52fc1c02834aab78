cdef extern from "time.h":
    """
    static inline double aiompi_monotonic(void) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        return now.tv_sec + now.tv_nsec * 1e-9;
    }
    """
    double monotonic "aiompi_monotonic"()
