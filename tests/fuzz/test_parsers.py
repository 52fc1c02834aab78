"""Damaged input to each parser ends in a result or in that parser's own error."""

import contextlib
import errno
import pickle
import socket

import msgpack
import numpy as np
import pytest

import aiompi as MPI
from aiompi._util.handshake import (
    CLAIM,
    GREETING,
    TLS_REQUIRED,
    VERDICT,
    ClientHandshake,
    HandshakeError,
    HandshakeSocket,
    ServerHandshake,
)
from aiompi.bootstrap import pmi
from aiompi.bootstrap.pmi import PmiClient
from aiompi.config import Settings
from aiompi.core.business_card import LONGEST_CARD
from aiompi.core.progress import ProgressEngine
from aiompi.core.rank import Rank
from aiompi.datatypes.buffers import place
from aiompi.datatypes.dataloop_encoding import rebuild
from aiompi.launch.pmi_server import PmiServer
from aiompi.leaf import plain_pickle
from aiompi.leaf.memory import Span
from aiompi.serialization import framing
from aiompi.serialization.codec import Codec
from aiompi.transports import selection
from aiompi.transports.connection_manager import PROTOCOL, PendingSocket
from aiompi.transports.table import PeerId

from ..transports.rig import needs_leaf
from .fuzzing import allocating_at_most, covers, damaged, fuzz, number, pieces, reshaped

ZERO, ONE = PeerId(7, 0), PeerId(7, 1)


def through_a_socket(draw, message, size):
    """What a handshake's reader makes of ``message`` in pieces, or None if it is cut short."""
    heard = []

    def script():
        heard.append((yield size))

    near, far = socket.socketpair()
    with near, far, contextlib.suppress(StopIteration):
        near.setblocking(False)
        handshake = PendingSocket(near, print)
        handshake.script = script()
        handshake.wanted = next(handshake.script)
        for piece in pieces(draw, message):
            far.sendall(piece)
            handshake.advance()
    return heard[0] if heard else None


def test_a_handshake_succeeds_only_if_no_message_was_altered():
    def check(draw):
        server = ServerHandshake(PROTOCOL, ZERO)
        client = ClientHandshake(PROTOCOL, b"secret", ONE, ZERO)
        steps = [
            (GREETING, client.claim),
            (CLAIM, lambda claim: server.check_claim(claim, b"secret") and server.verdict(True)),
            (VERDICT, client.check_verdict),
        ]
        target, altered, message = draw.randrange(4), False, server.greeting
        try:
            for step, (layout, answer) in enumerate(steps):
                sent = damaged(draw, message) if step == target else message
                heard = through_a_socket(draw, sent, layout.size)
                if heard is None:
                    return "cut short"
                altered |= layout.unpack(heard) != layout.unpack(message)
                message = answer(heard)
        except HandshakeError:
            assert altered
            return "refused"
        assert (message, altered) == (True, False)
        return "accepted"

    assert covers(fuzz(400, check), "accepted", "refused", "cut short")


def test_tls_gives_only_a_prefix_of_what_was_sent_whatever_is_altered():
    """One run of bytes is damaged, in the handshakes or after them. All come in pieces."""

    def server_side(pending):
        server = ServerHandshake(PROTOCOL, ZERO, TLS_REQUIRED)
        server.check_claim((yield from pending.greet(server)), b"secret")
        pending.send(server.verdict(True))

    def client_side(pending):
        client = ClientHandshake(PROTOCOL, b"secret", ONE, ZERO)
        yield from pending.prove(client, (yield from pending.read_greeting(client)))

    def check(draw):
        message, got, target = draw.randbytes(20_000), [b"", b""], draw.randrange(9)
        with contextlib.ExitStack() as stack:
            ends, wires = [], []
            for side in server_side, client_side:
                ends.append(end := HandshakeSocket(socket.create_connection(address)))
                stack.callback(lambda end=end: end.sock.close())
                wires.append(stack.enter_context(listener.accept()[0]))
                for sock in end.sock, wires[-1]:
                    sock.setblocking(False)
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                end.script = side(end)

            def advance(index):
                end = ends[index]
                if end.script is not None:
                    try:
                        return end.advance()
                    except StopIteration:
                        end.script = None
                        assert end.sock.send(message) == len(message)
                with contextlib.suppress(BlockingIOError):
                    while True:
                        got[index] += end.sock.recv(draw.choice([100, 1 << 16]))

            try:
                advance(0)
                for step in range(8):
                    data = b""
                    with contextlib.suppress(BlockingIOError):
                        data = wires[step % 2].recv(1 << 16)
                    for piece in pieces(draw, damaged(draw, data) if step == target else data):
                        wires[1 - step % 2].sendall(piece)
                        advance(1 - step % 2)
                outcome = "complete" if got == [message] * 2 else "cut short"
            except HandshakeError:
                outcome = "refused"
            except OSError as error:
                assert "TLS" in str(error)  # noqa: PT017
                outcome = "altered" if error.errno == errno.EBADMSG else "failed"
        assert all(map(message.startswith, got))
        return outcome

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        assert covers(fuzz(150, check), "complete", "cut short", "refused", "altered", "failed")


@pytest.mark.parametrize("name", [pytest.param("shm", marks=needs_leaf), "tcp"])
def test_a_card_gives_a_route_or_an_error(name):
    """Nothing is dialled."""
    cards = []
    rank = Rank(
        *(ZERO, 2, Settings(single_copy=False), ProgressEngine(None, 0, False)),
        allow_pickle=False,
        fetch_card=lambda _: cards.pop(),
        fetch_secret=bytes,
    )
    rank.connections.add_transport(selection.create(name))

    def route(card):
        cards.append(card)
        rank.connections.peers.clear()
        rank.connections.route(peer := rank.peer(ONE.job << 32 | 1))
        assert peer.send_queue.credit >= 0
        assert peer.transport.addresses(peer.card)

    def check(draw):
        card = msgpack.packb(reshaped(draw, msgpack.unpackb(rank.connections.card())))
        try:
            route(card if draw.random() < 0.5 else damaged(draw, rank.connections.card()))
        except MPI.MPIError as error:
            return next(word for word in ("malformed", "version", "reaches") if word in str(error))
        return "routed"

    with contextlib.ExitStack() as stack:
        stack.callback(rank.close, "the test is over")
        assert covers(fuzz(1000, check), "routed", "malformed", "version", "reaches")
        with pytest.raises(MPI.MPIError, match="longer than"):
            route(rank.connections.card() + bytes(LONGEST_CARD))


OBJECTS = [
    {"text": "x" * 40, "list": [1, -(1 << 40), 2.5, None, [b"bytes"]], 3: {}},
    (1 << 70, 2j, {1, (2, 3)}, frozenset("ab"), bytearray(b"mutable"), {(1, 2): np.float32(1)}),
    [np.arange(6.0).reshape(2, 3).T, np.zeros(2, [("a", "i2"), ("b", "f8", 2)]), np.array("u")],
    [{"shared": ({1},)}] * 3,
]
TUPLE, PART, SHARED = (msgpack.ExtType(code, b"") for code in (0, 5, 8))
REFERENCE = 9


def encoded(value):
    buffer = Codec(False).encode(value)
    return buffer.piece(0, buffer.size).read(0, buffer.size)


def decodes(data, fixed_cost=200_000):
    """Whether it does, in memory that its length justifies. A receive names any error."""
    codec = Codec(False)
    with allocating_at_most(fixed_cost + 500 * len(data)):
        try:
            codec.decode(Span(bytearray(data)))
        except (MemoryError, SystemError):
            raise
        except Exception:
            return False
    return True


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # numpy's, on old names of dtypes
def test_an_object_is_decoded_or_refused_in_bounded_memory():
    messages = [encoded(value) for value in OBJECTS]
    assert all(map(decodes, messages))
    assert covers(fuzz(1500, lambda draw: decodes(damaged(draw, draw.choice(messages)))), 0, 1)


@needs_leaf
def test_a_plain_pickle_is_read_as_pickle_reads_it_or_left_to_it():
    shared = ["shared"]
    value = {"a": [1, -(1 << 40), (0.5, shared)], (1, 2, 3, b"x"): [shared, None, "\u00e9" * 200]}
    sound = pickle.dumps(value, 5)

    def check(draw):
        data = sound[:2] + damaged(draw, sound[11:])  # without the frame, which checks the length
        if (found := plain_pickle.loads(Span(data))) is NotImplemented:
            return "left"
        assert repr(found) == repr(pickle.loads(data))
        return "read"

    assert covers(fuzz(3000, check), "read", "left")


def test_objects_past_the_limits_are_refused_before_they_are_built():
    assert decodes(b"\x91" * 200 + b"\x00")
    # Most of this is the traceback of 1,024 levels, whose frames are larger in Python 3.15.
    assert not decodes(b"\x91" * 2000 + b"\x00", fixed_cost=400_000)
    assert not decodes(b"\xdd\x7f\xff\xff\xff")  # a list of two billion
    assert not decodes(framing.PREFIX.pack(framing.FRAMED, framing.MARKED, (1 << 32) - 1))
    stream = msgpack.packb([[PART, 1]] * 2000)
    bomb = framing.frame(framing.MARKED, [stream, bytes(20_000)])
    assert decodes(bomb.read(0, bomb.size))  # and copies the part once, not 2,000 times
    links = [[SHARED, [TUPLE]]]
    for link in range(2000):
        earlier = msgpack.ExtType(REFERENCE, link.to_bytes(2))
        links.append([SHARED, [TUPLE, earlier]])
    for count, allowed in (1000, True), (2000, False):  # hashing a deep tuple overflows the stack
        nest = framing.frame(framing.MARKED, [msgpack.packb(links[:count])])
        assert decodes(nest.read(0, nest.size)) == allowed


def test_a_type_description_is_refused_or_stays_inside_its_memory():
    row = MPI.INT.Create_vector(3, 2, 4)
    types = [row, MPI.Datatype.Create_struct([1, 2, 1], [0, 48, 200], [row, row, MPI.DOUBLE])]
    descriptions = [each.Commit()._describe() for each in types]

    def check(draw):
        description = draw.choice(descriptions)
        if draw.random() < 0.7:
            description = msgpack.packb(reshaped(draw, msgpack.unpackb(description)))
        else:
            description = damaged(draw, description)
        memory = np.zeros((3, 1024), "u1")
        try:
            with allocating_at_most(1 << 20):
                tile = rebuild(description)
                buffer = place(Span(memory[1]), draw.choice([0, 64, number(draw)]), 2, tile)
        except MPI.MPIError:
            return "refused"
        nbytes = min(buffer.size, 4096)
        buffer.write(buffer.size - nbytes, Span(b"\1" * nbytes), 0, nbytes)
        assert not memory[::2].any()
        return "placed"

    assert covers(fuzz(1000, check), "refused", "placed")


REQUESTS = b"""cmd=init pmi_version=1 pmi_subversion=1
cmd=put kvsname=job key=card-0 value=00ff.
cmd=get kvsname=job key=card-0
cmd=barrier_in
cmd=barrier_cancel
cmd=abort exitcode=-3
cmd=finalize
"""


def test_the_pmi_server_answers_any_lines_the_same_whole_and_split():
    def serve(parts):
        said, lines = [], pmi.LineDecoder()
        server = PmiServer("job", 2, lambda *reply: said.append(reply), print, lambda *_: None)
        for part in parts:
            for line in lines.feed(part):
                server.handle(0, line)
        assert all(reply.startswith(b"cmd=") and reply.count(b"\n") == 1 for _, reply in said)
        return said

    def check(draw):
        data = damaged(draw, REQUESTS)
        replies = serve([data])
        assert serve(pieces(draw, data)) == replies
        return any(b"bad_request" in reply for _, reply in replies)

    assert covers(fuzz(1000, check), False, True)
    assert b"bad_request" in serve([b"cmd=abort exitcode=" + b"9" * 5000 + b"\n"])[0][1]


REPLIES = b"""cmd=response_to_init rc=0
cmd=maxes rc=0 vallen_max=1024
cmd=my_kvsname rc=0 kvsname=job
cmd=put_result rc=0
cmd=get_result rc=0 value=00ff+
cmd=get_result rc=0 value=ab.
"""


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_pmi_client_gives_a_value_or_an_mpi_error():
    def check(draw):
        near, far = socket.socketpair()
        with near, far:
            far.sendall(damaged(draw, REPLIES))
            far.shutdown(socket.SHUT_WR)
            try:
                with contextlib.closing(PmiClient(near.dup().detach())) as client:
                    client.put("key", b"value")
                    return type(client.get("key"))
            except MPI.MPIError:
                return MPI.MPIError

    assert covers(fuzz(500, check), bytes, MPI.MPIError)


def test_an_endless_line_is_kept_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(pmi, "LONGEST_LINE", 10)
    lines = pmi.LineDecoder()
    with allocating_at_most(50_000):
        assert not any(lines.feed(b"x" * 1000) for _ in range(1000))
    assert lines.feed(b"y\nnext\n") == [b"x" * 10, b"next"]
