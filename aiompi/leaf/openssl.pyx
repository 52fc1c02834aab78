"""Calls on one OpenSSL connection, with the GIL held. ``openssl.py`` documents them."""


cdef class RecordLayer:
    def __init__(self, owner, size_t ssl, size_t output, find):
        self.owner, self.ssl, self.output = owner, <void*>ssl, <void*>output
        self.ssl_read = <Transfer><size_t>find("SSL_read")
        self.ssl_write = <Transfer><size_t>find("SSL_write")
        self.bio_read = <Transfer><size_t>find("BIO_read")
        self.new_bio = <NewBio><size_t>find("BIO_new_mem_buf")
        self.set_eof = <SetEof><size_t>find("BIO_set_mem_eof_return")
        self.set_bio = <SetBio><size_t>find("SSL_set_bio")
        self.should_retry = <ShouldRetry><size_t>find("BIO_should_retry")
        self.clear_errors = <ClearErrors><size_t>find("ERR_clear_error")
        self.feed(Span(bytearray(1)), 0)

    cpdef bint encrypt(self, Span source, Py_ssize_t offset, int nbytes) except -1:
        return self.ssl_write(self.ssl, source.at(offset, nbytes), nbytes) == nbytes

    cpdef int take_output(self, Span target, Py_ssize_t offset) except -1:
        cdef int room = target.nbytes - offset
        return max(0, self.bio_read(self.output, target.writable_at(offset, room), room))

    cpdef object feed(self, Span source, int nbytes):
        cdef void* bio = self.new_bio(source.at(0, nbytes), nbytes)
        if bio == NULL:
            raise MemoryError
        self.set_eof(bio, -1)
        self.set_bio(self.ssl, bio, self.output)
        self.input, self.source = bio, source

    cpdef int decrypt(self, Span target, Py_ssize_t offset, int nbytes) except -1:
        cdef char* start = target.writable_at(offset, nbytes)
        cdef int done = 0, count
        while done < nbytes:
            count = self.ssl_read(self.ssl, start + done, nbytes - done)
            if count <= 0:
                if not self.wants_input():
                    self.clear_errors()
                break
            done += count
        return done

    cpdef bint wants_input(self) except -1:
        return self.should_retry(self.input) != 0
