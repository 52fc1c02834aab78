"""`TlsSocket`: TLS 1.3 on a connected socket. Only `handshake.load_tls` imports this module.

Each process makes one self-signed certificate, whose key never leaves its memory. No authority
vouches for it: the secret's handshake covers its hash, and so proves that nobody is in between.

OpenSSL does all of TLS. It is called through the binding that ``cryptography`` keeps for pyOpenSSL,
because Python's ``ssl`` gives up the GIL for every record that it reads.

No ``close_notify`` is sent. A forked child must close its copy of a socket in silence, and each of
our protocols says by itself when it ends.
"""

import datetime
import errno
import functools
import select
import socket
from collections.abc import Generator
from typing import Any

from cryptography import __version__, x509
from cryptography.hazmat.bindings._rust import _openssl
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from aiompi._util.sockets import TRANSIENT, EncryptedSocket, send_all, socket_error
from aiompi._util.tls_stream import TlsStream
from aiompi.leaf.memory import Span
from aiompi.leaf.openssl import RecordLayer

ffi: Any = _openssl.ffi
lib: Any = _openssl.lib
CIPHER = b"TLS_AES_128_GCM_SHA256"
"""The one that every implementation of TLS 1.3 must have, and the fastest."""
NEEDED = """
    BIO_free BIO_new BIO_new_mem_buf BIO_read BIO_s_mem BIO_set_mem_eof_return BIO_should_retry
    ERR_clear_error ERR_get_error ERR_reason_error_string EVP_PKEY_free EVP_get_digestbyname
    SSL_CTX_free SSL_CTX_new SSL_CTX_set_ciphersuites SSL_CTX_set_min_proto_version
    SSL_CTX_set_options SSL_CTX_set_session_cache_mode SSL_CTX_use_PrivateKey
    SSL_CTX_use_certificate SSL_OP_NO_TICKET SSL_SESS_CACHE_OFF SSL_do_handshake SSL_free
    SSL_get_certificate SSL_get_peer_certificate SSL_new SSL_read SSL_set_accept_state SSL_set_bio
    SSL_set_connect_state SSL_write TLS1_3_VERSION TLS_method X509_digest X509_free
    d2i_PrivateKey_bio d2i_X509_bio
"""
"""What this module and `RecordLayer` use. The binding is private, so a release may drop any."""

if missing := [name for name in NEEDED.split() if not hasattr(lib, name)]:
    raise ImportError(f"the OpenSSL binding of its version {__version__} lacks {missing[0]}")


def _checked(result: Any) -> Any:
    """The result of an OpenSSL call that returns 0 or NULL on failure."""
    if not result:
        reason = lib.ERR_reason_error_string(lib.ERR_get_error())
        lib.ERR_clear_error()
        raise ConnectionAbortedError(
            f"TLS failed: {ffi.string(reason).decode() if reason else 'no reason is known'}"
        )
    return result


def _parse(der: bytes, parser: Any, free: Any) -> Any:
    bio = ffi.gc(_checked(lib.BIO_new_mem_buf(der, len(der))), lib.BIO_free)
    return ffi.gc(_checked(parser(bio, ffi.NULL)), free)


def _new_context() -> Any:
    """An ``SSL_CTX`` for both clients and servers, with a new certificate."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "aiompi")])
    always = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *always)
    der = serialization.Encoding.DER
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(der)
    private = key.private_bytes(
        der, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    context = ffi.gc(_checked(lib.SSL_CTX_new(lib.TLS_method())), lib.SSL_CTX_free)
    _checked(lib.SSL_CTX_set_min_proto_version(context, lib.TLS1_3_VERSION))
    _checked(lib.SSL_CTX_set_ciphersuites(context, CIPHER))
    lib.SSL_CTX_set_options(context, lib.SSL_OP_NO_TICKET)
    lib.SSL_CTX_set_session_cache_mode(context, lib.SSL_SESS_CACHE_OFF)
    our_certificate = _parse(certificate, lib.d2i_X509_bio, lib.X509_free)
    _checked(lib.SSL_CTX_use_certificate(context, our_certificate))
    our_key = _parse(private, lib.d2i_PrivateKey_bio, lib.EVP_PKEY_free)
    _checked(lib.SSL_CTX_use_PrivateKey(context, our_key))
    return context


CONTEXT = _new_context()


def _hash(certificate: Any) -> bytes:
    digest = ffi.new("unsigned char[32]")
    _checked(lib.X509_digest(certificate, lib.EVP_get_digestbyname(b"SHA256"), digest, ffi.NULL))
    return bytes(digest)


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


@functools.cache
def _find_function(name: str) -> int:
    return _address(ffi.addressof(lib, name))


class TlsSocket(EncryptedSocket):
    """Takes over a socket. Of the methods that move data, it has only `send` and `recv`.

    What `TlsStream` says of its writes and reads holds for these too. So call `recv` until it would
    block, before waiting for the socket to be readable.
    """

    sendall = sendmsg = sendmsg_afalg = sendto = sendfile = None  # type: ignore[assignment]
    recv_into = recvmsg = recvmsg_into = recvfrom = recvfrom_into = None  # type: ignore[assignment]

    def __init__(self, sock: socket.socket) -> None:
        # Or a message that follows the handshake would wait for a delayed acknowledgement.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._ssl = ssl = ffi.gc(_checked(lib.SSL_new(CONTEXT)), lib.SSL_free)
        output = _checked(lib.BIO_new(lib.BIO_s_mem()))
        lib.SSL_set_bio(ssl, ffi.NULL, output)
        self._records = RecordLayer(ssl, _address(ssl), _address(output), _find_function)
        super().__init__(sock.family, sock.type, sock.proto, sock.detach())
        super().setblocking(False)  # always, since the stream's system calls keep the GIL
        self._timeout: float | None = 0
        plain: Any = super()
        self.stream = TlsStream(plain, self._records)

    def handshake(self, as_server: bool) -> Generator[int, bytes, bytes]:
        """Run the TLS handshake, and return the hash of the server's certificate.

        It yields 0 to wait until the socket is readable.
        """
        ssl, flight = self._ssl, Span(bytearray(16 * 1024))
        plain: Any = super()
        (lib.SSL_set_accept_state if as_server else lib.SSL_set_connect_state)(ssl)
        while True:
            done = lib.SSL_do_handshake(ssl) == 1
            _checked(done or self._records.wants_input())
            while count := self._records.take_output(flight, 0):
                send_all(plain, flight.read(0, count))  # a new socket has room
            if done:
                break
            while -(count := self.stream.receive_records()) in (errno.EAGAIN, *TRANSIENT):
                yield 0
            if count <= 0:
                raise socket_error(-count or errno.ECONNRESET)
        self.stream.buffered = True
        if as_server:
            return _hash(lib.SSL_get_certificate(ssl))
        return _hash(ffi.gc(_checked(lib.SSL_get_peer_certificate(ssl)), lib.X509_free))

    def setblocking(self, flag: bool) -> None:
        self._timeout = None if flag else 0

    def settimeout(self, value: float | None) -> None:
        self._timeout = value

    def send(self, data: Any, flags: int = 0) -> int:
        """As `socket.socket.send`, but it never blocks."""
        stream = self._open_stream()
        source = Span(data)
        count = stream.write(source, 0, 0, source, 0, source.nbytes)
        source.release()
        if count < 0:
            raise socket_error(-count)
        return count

    def recv(self, bufsize: int, flags: int = 0) -> bytes:
        """As `socket.socket.recv`. Of the flags it knows only ``MSG_DONTWAIT``."""
        target = Span()
        target.allocate(bufsize)
        while True:
            stream = self._open_stream()
            was_buffered = stream.buffered
            if (count := stream.read(target, 0, bufsize)) >= 0:
                return target.read(0, count)
            if count != -errno.EAGAIN:
                raise socket_error(-count)
            if not was_buffered:
                self._wait_readable(0 if flags & socket.MSG_DONTWAIT else self._timeout)

    def _wait_readable(self, timeout: float | None) -> None:
        readable = select.poll()
        readable.register(self, select.POLLIN)
        if not readable.poll(timeout and 1000 * timeout):
            raise socket_error(errno.ETIMEDOUT if timeout else errno.EAGAIN)

    def _open_stream(self) -> TlsStream:
        if self.fileno() < 0:
            raise socket_error(errno.EBADF)
        stream: TlsStream = self.stream
        return stream

    def close(self) -> None:
        super().close()
        vars(self).clear()  # frees the buffers, and a stream that may refer to this socket
