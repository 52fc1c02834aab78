"""Has the kernel say when the host at the other end of a TCP socket stops answering."""

import errno
import socket

NO_ANSWER = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)
"""What a socket reports of a host that is not there, as opposed to a process that is not."""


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
