"""Reads and writes at an offset, without the GIL. ``files.py`` documents the functions."""

from libc.string cimport memcpy

cdef extern from *:
    """
    #include <sys/syscall.h>
    #include <sys/uio.h>
    #include <unistd.h>

    /* By number, since an old C library has no preadv2. The offset's upper half is for 32 bits. */
    static inline ssize_t aiompi_read_at(int descriptor, char *data, size_t nbytes, int64_t offset,
                                         int flags) {
    #ifdef SYS_preadv2
        struct iovec piece = {data, nbytes};
        return syscall(SYS_preadv2, (long)descriptor, &piece, 1L, (long)offset,
                       (long)(offset >> 32), (long)flags);
    #else
        return flags ? -1 : pread(descriptor, data, nbytes, offset);
    #endif
    }
    """
    Py_ssize_t aiompi_read_at(int, char*, size_t, int64_t, int) nogil
    Py_ssize_t pwrite(int, const char*, size_t, int64_t) nogil


cdef inline Py_ssize_t system_call(int descriptor, bint writing, char* data, size_t nbytes,
                                   int64_t offset, int read_flags) noexcept nogil:
    if writing:
        return pwrite(descriptor, data, nbytes, offset)
    return aiompi_read_at(descriptor, data, nbytes, offset, read_flags)


cpdef Py_ssize_t transfer(int descriptor, bint writing, Span memory, int64_t offset,
                          int read_flags) except -2:
    cdef Py_ssize_t nbytes = memory.nbytes, count
    cdef char* data = memory.at(0, nbytes) if writing else memory.writable_at(0, nbytes)
    with nogil:
        count = system_call(descriptor, writing, data, nbytes, offset, read_flags)
    return count


def transfer_runs(int descriptor, bint writing, Span memory not None, Span runs not None,
                  int read_flags):
    cdef Py_ssize_t nbytes = memory.nbytes, done = 0
    cdef char* data = memory.at(0, nbytes) if writing else memory.writable_at(0, nbytes)
    cdef char* rows = runs.data
    cdef int64_t[3] run
    cdef Py_ssize_t count = runs.nbytes // sizeof(run)
    with nogil:
        while done < count:
            memcpy(run, rows + done * sizeof(run), sizeof(run))
            if run[1] < 0 or run[2] < 0 or run[2] > nbytes - run[1]:
                break
            if system_call(descriptor, writing, data + run[1], run[2], run[0], read_flags) != run[2]:
                break
            done += 1
    return done
