from libc.stdint cimport int64_t

from aiompi.leaf.memory cimport Span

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


cdef inline Py_ssize_t transfer(int descriptor, bint writing, Span memory, int64_t offset,
                                int read_flags) except -2:
    cdef Py_ssize_t nbytes = memory.nbytes, count
    cdef char* data = memory.at(0, nbytes) if writing else memory.writable_at(0, nbytes)
    with nogil:
        if writing:
            count = pwrite(descriptor, data, nbytes, offset)
        else:
            count = aiompi_read_at(descriptor, data, nbytes, offset, read_flags)
    return count
