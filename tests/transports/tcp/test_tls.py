"""Connections between ranks with TLS. The conformance tests also run on it, as "tls"."""

import contextlib
import errno
import os
import select
import socket

import pytest

from aiompi._util.handshake import (
    GREETING,
    MAGIC_SIZE,
    TLS_OPTIONAL,
    TLS_REQUIRED,
    VERSION_SIZE,
    tls_policy,
)
from aiompi._util.sockets import EncryptedSocket
from aiompi.config import Settings
from aiompi.transports import selection
from aiompi.transports.selection import RequiredTransportError

from ...relay import TO_CLIENT, TO_SERVER, Relay
from ..rig import frame

on_tcp = pytest.mark.parametrize("name", ["tcp"])


@pytest.fixture
def relayed(rig):
    """Makes a caller and a listener with these settings, and a relay between them."""
    with contextlib.ExitStack() as stack:

        def relayed(caller_tls="always", listener_tls="always"):
            caller, listener = rig.end(tls=caller_tls), rig.end(tls=listener_tls)
            relay = Relay((listener.card["host"], listener.card["port"]))
            listener.card = listener.card | {"port": relay.address[1]}
            return caller, listener, stack.enter_context(contextlib.closing(relay))

        yield relayed


@on_tcp
@pytest.mark.parametrize(
    ("settings", "encrypted"),
    [
        (("always", "always"), True),
        (("always", "auto"), True),
        (("auto", "always"), True),
        (("auto", "auto"), False),
        (("off", "auto"), False),
    ],
)
def test_a_payload_shows_unless_either_side_requires_tls(rig, relayed, settings, encrypted):
    caller, listener, relay = relayed(*settings)
    there, back = rig.connect(caller, listener)
    frames = [frame(number, size) for number, size in enumerate([40, 5000, 300_000])]
    for sender, receiver in (there, back), (back, there):
        sender.send(*frames)
        rig.until(lambda receiver=receiver: len(receiver.frames) == len(frames))
        assert receiver.frames == frames
    for header, payload in frames:
        for part in header, payload[:16], payload[-16:]:
            assert [part in seen for seen in relay.seen] == [not encrypted] * 2


@on_tcp
@pytest.mark.parametrize("direction", [TO_SERVER, TO_CLIENT])
@pytest.mark.parametrize("offset", [0, 1, 5, 50, 10_000, 40_000])
def test_a_changed_byte_ends_the_connection_before_its_frame_is_seen(
    rig, relayed, direction, offset
):
    caller, listener, relay = relayed()
    sender, receiver = rig.connect(caller, listener)[:: -1 if direction == TO_CLIENT else 1]
    sender.send(frame(0, 10))
    rig.until(lambda: receiver.frames)
    relay.change_next(direction, offset)
    sender.send(frame(1, 50_000), frame(2, 10))
    rig.until(lambda: "closed" in receiver.calls and "closed" in sender.calls)
    assert (receiver.frames, receiver.partial) == ([frame(0, 10)], b"")
    assert receiver.reason == "its connection broke: a TLS record was altered on the way"


@on_tcp
@pytest.mark.parametrize("settings", [("always", "off"), ("off", "always")])
def test_settings_that_conflict_are_named_on_both_sides(rig, relayed, settings, caplog):
    caller, listener, _ = relayed(*settings)
    link = caller.call(listener)
    rig.until(lambda: link.calls and caplog.text)
    assert (link.calls, listener.links) == (["closed"], {})
    texts = (link.reason, caplog.text)[:: 1 if settings[0] == "off" else -1]
    assert "this side has AIOMPI_TLS=off, and the other side requires TLS" in texts[0]
    assert "the other side has AIOMPI_TLS=off, and this side requires TLS" in texts[1]


@on_tcp
@pytest.mark.parametrize("settings", [("always", "auto"), ("auto", "always")])
def test_a_relay_that_hides_the_need_for_tls_gets_no_plain_connection(rig, relayed, settings):
    caller, listener, relay = relayed(*settings)
    mask = TLS_REQUIRED ^ TLS_OPTIONAL
    if settings[0] == "always":
        relay.masks[TO_SERVER][0] = mask
    else:
        relay.masks[TO_CLIENT][MAGIC_SIZE + VERSION_SIZE] = mask
    link = caller.call(listener)
    rig.until(lambda: link.calls)
    # The first attempt fails, and the relay leaves the second alone.
    assert relay.seen[TO_CLIENT].count(relay.seen[TO_CLIENT][:MAGIC_SIZE]) == 2
    assert len(relay.seen[TO_CLIENT]) > 2 * GREETING.size
    assert isinstance(link.vc.sock, EncryptedSocket)


@pytest.mark.parametrize("name", ["tls"])
def test_no_frame_stays_inside_tls_when_the_socket_is_empty(rig):
    """Neither those that follow the verdict, nor those behind a long frame."""
    caller, listener = rig.two_ends()
    there, back = caller.call(listener), listener.to(caller)
    while not back.calls:
        rig.until(lambda: back.calls or caller.poll(), [listener], [caller.transport.fileno()])
    for frames in [frame(0, 8)], [frame(1, 66_000), frame(2, 8), frame(3, 8)]:
        there.frames.clear()
        back.send(*frames)
        rig.until(lambda frames=frames: len(there.frames) == len(frames), [caller])
    assert caller.transport.arm()
    assert not select.select([caller.transport.fileno()], [], [], 0)[0]


@pytest.mark.parametrize("name", ["tls"])
def test_a_frame_counts_as_sent_only_once_the_kernel_has_all_of_it(rig):
    there, back = rig.pair()
    there.vc.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    taken = []
    while there.offer(last := frame(len(taken), 1000)):
        taken.append(last)
    assert there.vc.partly_sent
    rig.until(lambda: len(back.frames) == len(taken), [back.end])
    there.send(last, frame(0, 8))
    rig.until(lambda: len(back.frames) == len(taken) + 2)
    assert back.frames == [*taken, last, frame(0, 8)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", ["tls"])
def test_a_forked_child_closes_its_copy_in_silence(rig):
    there, back = rig.pair()
    if (child := os.fork()) == 0:
        there.end.transport.finalize()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    there.send(frame(0, 8))
    rig.until(lambda: back.frames)
    assert back.frames == [frame(0, 8)]


@pytest.mark.parametrize("name", ["tls"])
def test_a_tls_socket_has_no_method_that_would_bypass_tls(rig):
    sock = rig.pair()[0].vc.sock
    methods = [name for name in dir(sock) if name.startswith(("send", "recv"))]
    assert [name for name in methods if getattr(sock, name)] == ["recv", "send"]
    with pytest.raises(BlockingIOError):
        sock.recv(1)
    sock.settimeout(0.001)
    with pytest.raises(TimeoutError) as raised:
        sock.recv(1)
    assert raised.value.errno == errno.ETIMEDOUT


@pytest.mark.parametrize(
    ("ours", "theirs", "policy"),
    [
        ("127.0.0.1", "127.0.1.1", TLS_OPTIONAL),
        ("::ffff:10.0.0.1", "::ffff:127.0.0.1", TLS_OPTIONAL),
        ("::1", "::1", TLS_OPTIONAL),
        ("10.0.0.1", "10.0.0.1", TLS_OPTIONAL),
        ("10.0.0.1", "10.0.0.2", TLS_REQUIRED),
        ("127.0.0.1", "10.0.0.2", TLS_REQUIRED),
        ("fd00::1", "fd00::2", TLS_REQUIRED),
    ],
)
def test_auto_requires_tls_for_an_address_of_another_host(ours, theirs, policy):
    class Addresses:
        """Nothing is connected."""

        family = socket.AF_INET

        def getsockname(self):
            return ours, 1

        def getpeername(self):
            return theirs, 2

    assert tls_policy("auto", Addresses()) == policy


def test_always_refuses_libfabric():
    with pytest.raises(OSError, match="AIOMPI_TLS=always") as raised:
        selection.create("ofi").preparation(Settings(tls="always"))
    assert not isinstance(raised.value, RequiredTransportError)
    with pytest.raises(RequiredTransportError, match="AIOMPI_TLS=always"):
        selection.create("ofi").preparation(Settings(tls="always", transports=("ofi", "tcp")))
