"""Socket helpers: blocking sends, keep-alive, address formats and listening on all addresses."""

import errno
import fcntl
import os
import select
import socket
import struct
import sys
import termios
import time
from typing import Any

NO_ANSWER = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)
"""What a socket reports of a host that is not there, as opposed to a process that is not."""
NO_ANSWER_REASON = "stopped answering; see AIOMPI_HOST_TIMEOUT"
LONG_PACKETS_REASON = "answers, but gets no long packet; check the MTU of the link"
TRANSIENT = (errno.ENOBUFS, errno.ENOMEM)
"""The kernel is short of memory for the moment. The socket is unharmed."""
RETRY_DELAY, RETRY_TIME = 0.002, 30.0
HANDSHAKE_DESCRIPTORS = 4
"""The most descriptors that one handshake holds at once."""
SHORTAGE_RETRY_DELAY = 0.05


class EncryptedSocket(socket.socket):
    """The base of `tls.TlsSocket`, for code that must not load that. All I/O uses ``stream``."""

    stream: Any


def socket_error(number: int) -> OSError:
    """The error for an ``errno`` from a `Stream`. Only an encrypted one gives ``EBADMSG``."""
    altered = number == errno.EBADMSG
    return OSError(
        number, "a TLS record was altered on the way" if altered else os.strerror(number)
    )


def send_all(sock: socket.socket, data: bytes) -> None:
    """Block until ``data`` is sent, whatever the socket's mode. Transient errors are waited out."""
    rest, deadline = memoryview(data), time.monotonic() + RETRY_TIME
    while rest:
        try:
            rest = rest[sock.send(rest, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            # The launcher always reads, so this wait is short.
            room = select.poll()
            room.register(sock, select.POLLOUT)
            room.poll()
        except OSError as error:
            if error.errno not in TRANSIENT or time.monotonic() > deadline:
                raise
            time.sleep(RETRY_DELAY)


def expect_answers(sock: socket.socket, timeout: float) -> None:
    """Fail ``sock`` if a connect, its data or its probes go unanswered for ``timeout`` seconds.

    That is only for a socket whose buffer never fills, since a live peer that does not read would
    fail it too. A listener passes it on to what it accepts.
    """
    interval = max(1, int(timeout / 6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, max(1, int(timeout / interval) - 1))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(timeout * 1000))


def allow_backlog(sock: socket.socket) -> None:
    """Let the peer leave data unread for any time. An idle socket is still probed."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)


def is_unanswered(sock: socket.socket, timeout: float) -> bool:
    """Whether the peer's kernel has left data or probes unacknowledged for ``timeout`` seconds.

    Keep-alive covers only an idle socket. This covers the others, and is False for a live peer that
    does not read.
    """
    fields = struct.Struct("3xB20xI28xI")  # of Linux's tcp_info
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, fields.size)
    probes, packets, milliseconds_since_ack = fields.unpack(info)
    return bool((packets or probes > 1) and milliseconds_since_ack > 1000 * timeout)


def send_position(sock: socket.socket) -> int | None:
    """How many bytes the peer has acknowledged, if more are due and it has room for them.

    A result that stays the same shows that packets are lost, and not that the peer does not read.
    """
    fields = struct.Struct("16xI100xQ100xI")  # of Linux's tcp_info
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, fields.size)
    segment_size, acknowledged, window = fields.unpack(info.ljust(fields.size, b"\0"))
    return acknowledged if window >= segment_size and unacknowledged(sock) else None


def unacknowledged(sock: socket.socket) -> int | None:
    """The bytes that the peer's kernel has not acknowledged. Only Linux reports this."""
    if sys.platform != "linux":
        return None
    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def name_address(address: Any) -> str:
    """``10.0.0.1:80`` or ``[::1]:80``; any other kind of address as Python writes it."""
    if not isinstance(address, tuple):
        return repr(address)
    host, port = address[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def leaves_host(sock: socket.socket) -> bool:
    """Whether the other end of a connected socket has an address of another host."""
    if sock.family == socket.AF_UNIX:
        return False
    ours, theirs = sock.getsockname()[0], sock.getpeername()[0]
    return bool(ours != theirs and not theirs.startswith(("127.", "::ffff:127.")))


def family_of(host: str) -> socket.AddressFamily:
    """The family of a numeric address."""
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def listen_everywhere(port: int = 0) -> socket.socket:
    """A listener on every address of this host, of both families if it has both."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("0.0.0.0", port))


def descriptor_shortage(descriptor: int) -> str | None:
    """Why this process has too few descriptors for a new connection, or None if it has enough.

    A handshake that ran out halfway would look like a death to the peer. ``descriptor`` is any
    open descriptor.
    """
    copies = []
    try:
        for _ in range(HANDSHAKE_DESCRIPTORS):
            copies.append(os.dup(descriptor))
    except OSError as error:
        return f"{error.strerror}; close some, or raise `ulimit -n`"
    finally:
        for copy in copies:
            os.close(copy)
    return None
