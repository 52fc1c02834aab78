"""Calls on one OpenSSL connection, for use without a compiler. ``openssl.pyx`` shadows it.

Every call keeps the GIL. OpenSSL decrypts one record of 16 KiB a call, and a thread that gives up
the GIL can wait 5 ms to get it back.
"""

from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_int, c_long, c_void_p

import numpy as np

from aiompi.leaf.memory import Span


class RecordLayer:
    """Encrypts and decrypts between spans.

    Args:
        owner: Keeps the connection alive.
        ssl: The address of an ``SSL`` that writes to the memory ``BIO`` at ``output``.
        find: Gives the address of an OpenSSL function.
    """

    def __init__(self, owner: object, ssl: int, output: int, find: Callable[[str], int]) -> None:
        self._owner, self._ssl, self._output, self._input = owner, ssl, output, 0
        transfer = PYFUNCTYPE(c_int, c_void_p, c_void_p, c_int)
        self._ssl_read, self._ssl_write = transfer(find("SSL_read")), transfer(find("SSL_write"))
        self._bio_read = transfer(find("BIO_read"))
        self._new_bio = PYFUNCTYPE(c_void_p, c_void_p, c_int)(find("BIO_new_mem_buf"))
        self._set_eof = PYFUNCTYPE(c_long, c_void_p, c_int)(find("BIO_set_mem_eof_return"))
        self._set_bio = PYFUNCTYPE(None, c_void_p, c_void_p, c_void_p)(find("SSL_set_bio"))
        self._should_retry = PYFUNCTYPE(c_int, c_void_p)(find("BIO_should_retry"))
        self._clear_errors = PYFUNCTYPE(None)(find("ERR_clear_error"))
        self.feed(Span(bytearray(1)), 0)

    def encrypt(self, source: Span, offset: int, nbytes: int) -> bool:
        """Add the records of ``nbytes`` bytes, one or more, to the output. False on failure."""
        return bool(self._ssl_write(self._ssl, _address(source, offset, nbytes), nbytes) == nbytes)

    def take_output(self, target: Span, offset: int) -> int:
        """Move as much of the output as fits into ``target``, and return its length."""
        room = target.nbytes - offset
        return max(0, int(self._bio_read(self._output, _address(target, offset, room), room)))

    def feed(self, source: Span, nbytes: int) -> None:
        """Replace the input. ``source`` must not change until `wants_input`."""
        if not (bio := self._new_bio(_address(source, 0, nbytes), nbytes)):
            raise MemoryError
        self._set_eof(bio, -1)
        self._set_bio(self._ssl, bio, self._output)
        self._input, self._source = bio, source

    def decrypt(self, target: Span, offset: int, nbytes: int) -> int:
        """Decrypt at most ``nbytes``, and return the count.

        If it is less, either `wants_input`, or a record was not authentic.
        """
        start, done = _address(target, offset, nbytes), 0
        while done < nbytes:
            if (count := self._ssl_read(self._ssl, start + done, nbytes - done)) <= 0:
                if not self.wants_input():
                    self._clear_errors()  # or the thread's next user of OpenSSL would find them
                break
            done += count
        return done

    def wants_input(self) -> bool:
        """Whether OpenSSL has asked for more than the input."""
        return bool(self._should_retry(self._input))


def _address(span: Span, offset: int, nbytes: int) -> int:
    return np.frombuffer(span.view(offset, nbytes), np.uint8).ctypes.data
