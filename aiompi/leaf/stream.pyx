"""Socket calls on spans, with no Python object. ``stream.py`` documents them."""

from libc.errno cimport errno

cdef extern from *:
    """
    #include <string.h>
    #include <sys/socket.h>
    #ifdef __linux__
    #include <sys/epoll.h>
    #endif

    static ssize_t send_two(int descriptor, char *head, size_t head_size, char *body, size_t size) {
        if (!size) return send(descriptor, head, head_size, MSG_NOSIGNAL);
        struct iovec parts[2] = {{head, head_size}, {body, size}};
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
        return sendmsg(descriptor, &message, MSG_NOSIGNAL);
    }

    static int ready_descriptors(int selector, char *found, Py_ssize_t room) {
    #ifdef __linux__
        struct epoll_event events[64];
        int count = epoll_wait(selector, events, room < 64 ? room : 64, 0);
        for (int index = 0; index < count; index++)
            memcpy(found + 8 * index, &(int64_t){events[index].data.fd}, 8);
        return count;
    #else
        return -1;
    #endif
    }
    """
    Py_ssize_t send_two(int descriptor, char* head, size_t head_size, char* body, size_t size)
    Py_ssize_t recv(int descriptor, char* target, size_t nbytes, int flags)
    int ready_descriptors(int selector, char* found, Py_ssize_t room)


cdef class Stream:
    def __init__(self, sock):
        self.descriptor = sock.fileno()

    cpdef Py_ssize_t write(self, Span head, Py_ssize_t start, Py_ssize_t stop, Span body,
                           Py_ssize_t offset, Py_ssize_t nbytes) except? -1:
        cdef Py_ssize_t count = send_two(self.descriptor, head.at(start, stop - start),
                                         stop - start, body.at(offset, nbytes), nbytes)
        return -errno if count < 0 else count

    cpdef Py_ssize_t read(self, Span target, Py_ssize_t offset, Py_ssize_t nbytes) except? -1:
        cdef Py_ssize_t count = recv(self.descriptor, target.writable_at(offset, nbytes), nbytes, 0)
        return -errno if count < 0 else count


cpdef int find_ready(int selector, Span found) except -2:
    return ready_descriptors(selector, found.writable_at(0, found.nbytes), found.nbytes // 8)
