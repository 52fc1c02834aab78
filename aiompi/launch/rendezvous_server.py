"""The server that rank 0 starts for a job without a launcher: PMI-1 and the control channel.

Its argument is the listener's descriptor, and the rest comes on standard input. It ends when that
has closed and no rank is connected. A rank whose connection ends has exited.

While the job forms, any rank may end and start again. The server forgets such a rank. If it is rank
0, the server ends, so that the next rank 0 can have its port, and the other ranks connect again.
"""

import json
import os
import resource
import signal
import socket
import sys
from functools import partial
from typing import Any

from aiompi._util.framing import MessageDecoder
from aiompi._util.handshake import (
    REJECTION,
    HandshakeError,
    HandshakeSocket,
    Script,
    ServerHandshake,
    TlsSettingError,
    tls_policy,
)
from aiompi._util.sockets import expect_answers
from aiompi._util.wording import name_ranks
from aiompi.bootstrap.base import RankExit
from aiompi.bootstrap.launcher import encode_control
from aiompi.bootstrap.pmi import LineDecoder
from aiompi.bootstrap.rendezvous_protocol import CHANNELS, RANK_TAKEN, handshake_protocol
from aiompi.launch.hosts import process_mapping
from aiompi.launch.notices import NoticeServer
from aiompi.launch.pmi_server import PmiServer
from aiompi.launch.reactor import RankSocket, Reactor

ACCEPT_PAUSE = 0.05
MAX_MESSAGE_LENGTH = 64 << 20
REPORT_DELAY = 0.25
"""The ranks that come or go within this time are reported in one message."""
SPARE_CLIENTS = 64
"""How many unproven clients are kept beyond one for each rank. Then the oldest is dropped."""


class RendezvousServer:
    """The sessions of one job."""

    def __init__(self, reactor: Reactor, size: int) -> None:
        self.size = size
        self.sockets: dict[tuple[int, str], RankSocket] = {}
        self.connected = 0
        self.forming = True
        """True until the first session begins, or the job is given up."""
        self._report_due = False
        self._reactor = reactor
        self._hosts: dict[int, str] = {}
        self._notices = NoticeServer(
            range(size), size, lambda rank, data: self.sockets[rank, "control"].send(data)
        )
        self._inside: set[int] = set()
        self._failed: set[int] = set()
        self._pmi = PmiServer(
            "aiompi",
            size,
            send=lambda rank, line: self.sockets[rank, "pmi"].send(line),
            on_barrier=self._begin_session,
            on_abort=self._abort,
        )

    def admit(self, sock: socket.socket, rank: int, channel: str, host: str) -> None:
        """Take over a connection whose handshake has succeeded."""
        on_close = partial(self._on_close, rank, channel)
        decoder = LineDecoder() if channel == "pmi" else MessageDecoder(MAX_MESSAGE_LENGTH)
        on_message = partial(self._pmi.handle if channel == "pmi" else self._on_control, rank)
        self.sockets[rank, channel] = RankSocket(
            self._reactor, rank, sock, decoder, on_message, on_close
        )
        self.connected += 1
        self._hosts[rank] = host
        self._report_soon()
        if len(self.sockets) == len(CHANNELS) * self.size:
            hosts = tuple(self._hosts[rank] for rank in range(self.size))
            self._pmi.publish_mapping(process_mapping(hosts))

    def stop_waiting(self) -> None:
        """Fail the barrier, if some rank has not arrived by now."""
        self.forming = False
        if absent := self._absent():
            self._pmi.give_up(absent)

    def _absent(self) -> list[int]:
        return [rank for rank in range(self.size) if (rank, "control") not in self.sockets]

    def _report_soon(self) -> None:
        if not self._report_due:
            self._report_due = True
            self._reactor.call_later(REPORT_DELAY, self._report_absent)

    def _report_absent(self) -> None:
        """Tell the ranks that wait for whom they do."""
        self._report_due = False
        if self.forming and (absent := self._absent()):
            report = encode_control("absent", session=0, ranks=name_ranks(absent))
            for (_, channel), sock in self.sockets.items():
                if channel == "control":
                    sock.send(report)

    def _begin_session(self) -> None:
        self.forming = False
        self._notices.begin_session()
        self._inside, self._failed = set(range(self.size)), set()

    def _on_control(self, rank: int, message: dict[str, Any]) -> None:
        match message:
            case {"kind": "leave", "session": self._notices.session, "clean": clean}:
                self._leave(rank, clean=clean)
            case {"kind": "leaving", "session": self._notices.session} if rank in self._inside:
                self._notices.publish([RankExit(rank, "leaving")])
            case {"kind": "watch"}:
                self._notices.on_watch(rank, message)

    def _leave(self, rank: int, *, clean: bool) -> None:
        if rank in self._inside:
            self._inside.remove(rank)
            if not clean:
                self._failed.add(rank)
            self._notices.publish([RankExit(rank, "left" if clean else "died")])

    def _on_close(self, rank: int, channel: str) -> None:
        self.connected -= 1
        if self.forming:
            del self.sockets[rank, channel]
            self._pmi.waiting.discard(rank)
            for other in CHANNELS:
                if (rank, other) in self.sockets:
                    self.sockets[rank, other].close()
            self._report_soon()
        elif channel == "control":
            self._leave(rank, clean=False)
            self._pmi.end(rank, died=rank in self._failed)

    def _abort(self, rank: int, status: int) -> None:
        self.forming = False
        for peer in self._inside - {rank}:
            self.sockets[peer, "control"].send(encode_control("abort", rank=rank, status=status))
        self.sockets[rank, "pmi"].close()


class RendezvousListener:
    """Accepts clients that prove the secret. A slow or wrong client delays no other."""

    def __init__(
        self,
        reactor: Reactor,
        listener: socket.socket,
        secret: str,
        tls: str,
        host_timeout: float,
        server: RendezvousServer,
    ) -> None:
        self._reactor = reactor
        self._listener = listener
        self._secret = os.fsencode(secret)
        self._server = server
        self._tls = tls
        self._host_timeout = host_timeout
        self._pending: dict[HandshakeSocket, None] = {}
        listener.setblocking(False)
        listener.listen(socket.SOMAXCONN)
        self._start_accepting()

    def _start_accepting(self) -> None:
        self._reactor.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # no descriptor is free, or Linux reports the new connection's own error
            self._reactor.unwatch(self._listener.fileno())
            self._reactor.call_later(ACCEPT_PAUSE, self._start_accepting)
            return
        if len(self._pending) >= self._server.size + SPARE_CLIENTS:
            self._drop(next(iter(self._pending)))
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Not on the listener, since a rank may have connected before this process started.
        expect_answers(sock, self._host_timeout)
        pending = HandshakeSocket(sock)
        pending.script = self._handshake(pending)
        self._pending[pending] = None
        self._reactor.watch(sock.fileno(), partial(self._advance, pending))
        self._advance(pending)

    def _advance(self, pending: HandshakeSocket) -> None:
        try:
            pending.advance()
        except StopIteration:
            pass
        except (OSError, HandshakeError) as error:
            if isinstance(error, TlsSettingError):
                print(f"aiompi: the rendezvous server dropped a rank: {error}", file=sys.stderr)
            self._drop(pending)

    def _handshake(self, pending: HandshakeSocket) -> Script[None]:
        policy = tls_policy(self._tls, pending.sock)
        handshake = ServerHandshake(handshake_protocol(), policy=policy)
        claim = yield from pending.greet(handshake)
        try:
            rank, size, host, channel = handshake.check_claim(claim, self._secret)
        except HandshakeError:
            pending.send(REJECTION)
            raise
        fits = rank < size == self._server.size and channel < len(CHANNELS)
        taken = fits and (rank, CHANNELS[channel]) in self._server.sockets
        pending.send(handshake.verdict(RANK_TAKEN if taken else self._server.size))
        if fits and not taken:
            self._release(pending)
            self._server.admit(pending.sock, rank, CHANNELS[channel], host.hex())
        else:
            self._drop(pending)

    def _release(self, pending: HandshakeSocket) -> None:
        self._reactor.unwatch(pending.sock.fileno())
        del self._pending[pending]

    def _drop(self, pending: HandshakeSocket) -> None:
        self._release(pending)
        pending.sock.close()


def main(descriptor: int) -> None:
    """Serve one job."""
    # Ranks that are told to stop still need this server. It ends when they do.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    size, secret, join_timeout, host_timeout, tls = json.loads(sys.stdin.readline())
    reactor, listener = Reactor(), socket.socket(fileno=descriptor)
    server = RendezvousServer(reactor, size)
    RendezvousListener(reactor, listener, secret, tls, host_timeout, server)
    reactor.call_later(join_timeout, server.stop_waiting)
    orphaned = False

    def on_orphaned() -> None:
        nonlocal orphaned
        orphaned = True
        reactor.unwatch(0)

    reactor.watch(0, on_orphaned)
    reactor.run_until(lambda: orphaned and (server.forming or not server.connected))


if __name__ == "__main__":
    main(int(sys.argv[1]))
