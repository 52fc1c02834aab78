"""Only a rank that knows the job's secret gets a frame through; other clients do no harm."""

import errno
import os
import random
import signal
import socket

import pytest

from aiompi._util.handshake import (
    CLAIM,
    GREETING,
    VERDICT,
    ClientHandshake,
    HandshakeError,
    ServerHandshake,
)
from aiompi.transports import connection_manager
from aiompi.transports.connection_manager import PROTOCOL, SPARE_INCOMING
from aiompi.transports.table import WIRE_VERSION, PeerId

from .rig import BETWEEN_PROCESSES, LIMIT, SECRET, descriptors, frame, needs_leaf

between_ranks = pytest.mark.parametrize("name", BETWEEN_PROCESSES)
ZERO, ONE = PeerId(7, 0), PeerId(7, 1)


@pytest.fixture
def dial(rig):
    """Opens a bare socket to an end of the rig, and gives it with the greeting."""
    sockets = []

    def dial(end):
        family, address = end.transport.address(end.card)
        sockets.append(sock := socket.socket(family))
        sock.connect(address)
        sock.setblocking(False)
        return sock, hear(rig, sock)

    yield dial
    for sock in sockets:
        sock.close()


def hear(rig, sock):
    """What comes next on a bare socket: nothing if it was dropped."""
    heard = []

    def has_heard():
        try:
            heard.append(sock.recv(4096))
        except BlockingIOError:
            pass
        except ConnectionResetError:
            heard.append(b"")
        return heard

    rig.until(has_heard, also=[sock])
    return heard[0]


def assert_undisturbed(rig, caller, listener):
    assert not listener.links
    there, back = rig.connect(caller, listener)
    there.send(frame(1, 10))
    rig.until(lambda: back.frames)
    assert back.frames == [frame(1, 10)]


@between_ranks
@pytest.mark.parametrize(
    "junk",
    [b"GET / HTTP/1.1\r\n\r\n" * 9, bytes(4096), random.Random(1).randbytes(CLAIM.size)],
    ids=["http", "zeros", "noise"],
)
def test_a_client_that_sends_junk_is_dropped(rig, dial, junk):
    caller, listener = rig.two_ends()
    sock, _ = dial(listener)
    sock.sendall(junk)
    assert hear(rig, sock) == b""
    assert_undisturbed(rig, caller, listener)


@pytest.mark.parametrize("name", ["tcp"])
def test_a_listener_outlasts_an_error_of_one_new_connection(rig, monkeypatch):
    errors = [OSError(errno.EHOSTUNREACH, "No route to host")]
    real = socket.socket.accept

    def accept(sock):
        if errors:
            raise errors.pop()
        return real(sock)

    monkeypatch.setattr(socket.socket, "accept", accept)
    assert_undisturbed(rig, *rig.two_ends())
    assert not errors


@pytest.mark.parametrize("name", ["unix"])
def test_a_client_that_has_hung_up_raises_no_sigpipe(rig):
    caller, listener = rig.two_ends()
    family, address = listener.transport.address(listener.card)
    with socket.socket(family) as sock:
        sock.connect(address)
    signals = []
    before = signal.signal(signal.SIGPIPE, lambda number, frame: signals.append(number))
    try:
        assert_undisturbed(rig, caller, listener)
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not signals


@between_ranks
def test_a_wrong_secret_is_dropped_before_the_frame_behind_it(rig, dial):
    caller, listener = rig.two_ends()
    sock, greeting = dial(listener)
    claim = ClientHandshake(PROTOCOL, b"a guess", caller.identity, listener.identity).claim(
        greeting
    )
    sock.sendall(claim + bytes(64))
    assert hear(rig, sock) == b""
    assert_undisturbed(rig, caller, listener)


@between_ranks
def test_a_true_claim_is_no_use_on_another_connection(rig, dial):
    caller, listener = rig.two_ends()
    _, greeting = dial(listener)
    sock, _ = dial(listener)
    sock.sendall(
        ClientHandshake(PROTOCOL, SECRET, caller.identity, listener.identity).claim(greeting)
    )
    assert hear(rig, sock) == b""
    assert_undisturbed(rig, caller, listener)


@between_ranks
def test_a_client_that_the_host_does_not_expect_is_dropped(rig, dial):
    caller, listener = rig.two_ends()
    sock, greeting = dial(listener)
    sock.sendall(ClientHandshake(PROTOCOL, SECRET, PeerId(8, 0), listener.identity).claim(greeting))
    assert hear(rig, sock) == b""
    assert_undisturbed(rig, caller, listener)


@between_ranks
def test_a_claim_may_come_byte_by_byte(rig, dial):
    caller, listener = rig.two_ends()
    sock, greeting = dial(listener)
    calling = ClientHandshake(PROTOCOL, SECRET, caller.identity, listener.identity)
    for byte in calling.claim(greeting):
        sock.sendall(bytes([byte]))
        listener.poll()
    assert calling.check_verdict(hear(rig, sock))


@between_ranks
def test_silent_clients_hold_up_nobody_and_the_oldest_is_dropped(rig, dial):
    caller, listener = rig.two_ends()
    oldest, *_ = [dial(listener)[0] for _ in range(listener.size + SPARE_INCOMING + 1)]
    assert hear(rig, oldest) == b""
    assert_undisturbed(rig, caller, listener)


@pytest.mark.parametrize("name", [pytest.param("shm", marks=needs_leaf)])
def test_an_unauthenticated_clients_descriptors_are_not_kept(rig, dial):
    sock, _ = dial(rig.end())
    with open(os.devnull) as gift:
        before = descriptors()
        for _ in range(20):
            socket.send_fds(sock, [b"x"], [gift.fileno()])
        rig.settle()
        assert len(descriptors()) <= len(before)


@between_ranks
def test_a_rank_with_another_secret_gives_up_and_says_why(rig):
    listener, stranger = rig.end(), rig.end(secret=b"another job's")
    link = stranger.call(listener)
    rig.until(lambda: link.calls)
    assert link.calls == ["closed"]
    assert "can't connect" in link.reason
    assert not listener.links


@between_ranks
def test_a_dropped_handshake_is_tried_again(rig):
    caller, listener = rig.two_ends()
    there = caller.call(listener)
    for _ in range(3):
        door = listener.transport.connection_manager.listener
        door.settimeout(LIMIT)
        door.accept()[0].close()
        door.setblocking(False)
        rig.until(lambda: caller.alarms, [caller])
        caller.ring_alarms()
    rig.until(lambda: there.calls)
    assert there.calls == ["opened"]


@between_ranks
def test_a_retry_that_was_due_dies_with_its_transport(rig):
    caller, listener = rig.two_ends()
    link = caller.call(listener)
    listener.stop()
    rig.until(lambda: caller.alarms)
    caller.stop(checkpoint=True)
    caller.ring_alarms()
    assert not link.calls
    assert not caller.alarms


@between_ranks
def test_another_wire_version_is_refused_by_name(rig, monkeypatch):
    caller, listener = rig.two_ends()
    link = caller.call(listener)
    with monkeypatch.context() as patch:
        newer = PROTOCOL._replace(version=str(WIRE_VERSION + 1))
        patch.setattr(connection_manager, "PROTOCOL", newer)
        assert listener.is_woken()
        listener.poll()
    rig.until(lambda: link.calls)
    assert link.calls == ["closed"]
    assert f"wire version {WIRE_VERSION + 1}, and we {WIRE_VERSION}" in link.reason


@pytest.mark.parametrize("name", ["tcp"])
def test_tcp_listens_on_loopback_only(rig):
    assert rig.end().transport.connection_manager.listener.getsockname()[0] == "127.0.0.1"


@pytest.mark.parametrize("name", ["tcp"])
def test_a_negative_length_ends_the_vc(rig):
    there, back = rig.pair()
    there.vc.sock.sendall(b"\xff" * 64)
    rig.until(lambda: "closed" in back.calls)
    assert back.calls == ["opened", "closed"]


def test_a_client_does_not_talk_to_another_protocol():
    with pytest.raises(HandshakeError, match="not aiompi"):
        ClientHandshake(PROTOCOL, SECRET, ZERO, ONE).claim(b"x" * GREETING.size)


def test_a_claim_holds_only_for_the_listener_that_was_meant():
    listening = ServerHandshake(PROTOCOL, PeerId(7, 2))
    with pytest.raises(HandshakeError):
        listening.check_claim(
            ClientHandshake(PROTOCOL, SECRET, ZERO, ONE).claim(listening.greeting), SECRET
        )


@pytest.mark.parametrize("accepted", [True, False])
def test_a_listener_must_prove_its_verdict(accepted):
    listening, calling = (
        ServerHandshake(PROTOCOL, ONE),
        ClientHandshake(PROTOCOL, SECRET, ZERO, ONE),
    )
    claim = calling.claim(listening.greeting)
    assert listening.check_claim(claim, SECRET) == ZERO
    verdict = listening.verdict(accepted)
    assert calling.check_verdict(verdict) == accepted
    assert SECRET not in listening.greeting + claim + verdict
    flipped = VERDICT.pack(not accepted, VERDICT.unpack(verdict)[1])
    reflected = VERDICT.pack(accepted, CLAIM.unpack(claim)[2])
    for forgery in flipped, reflected:
        with pytest.raises(HandshakeError, match="did not prove"):
            calling.check_verdict(forgery)
