"""A real rank reads forged frames from a TCP socket: it may cut the peer off, but never breaks."""

import contextlib
import hashlib
import select
import socket
import struct
import threading

import msgpack
import numpy as np
import pytest

from aiompi.collectives.fingerprint import pack_cause
from aiompi.comm.communicator import Intracomm
from aiompi.comm.constructors import new_handle
from aiompi.config import Settings
from aiompi.core import wire
from aiompi.core.peer import CONTROL_CONTEXT
from aiompi.core.progress import ProgressEngine
from aiompi.core.rank import Rank
from aiompi.core.receive import public_receive
from aiompi.datatypes.elements import OBJECT
from aiompi.errors import ErrorClass, MPIError, ProcFailedError
from aiompi.recovery import control_messages
from aiompi.recovery.state import Recovery
from aiompi.runtime.wiring import wire_rank
from aiompi.transports.table import PeerId
from aiompi.transports.tcp.transport import TcpTransport

from .fuzzing import covers, damaged, fuzz, number, pieces, reshaped

GUARD = 0xEE
FIRST_CALL = int.from_bytes(hashlib.blake2b(b"0", digest_size=8).digest()) >> 2
"""The id of the first collective call with the default tag."""


def frame(kind, payload=b"", *, flags=0, context=0, tag=0, size=None, token=0, **rest):
    """The words of a frame from rank 1, its length first, and its payload."""
    size = len(payload) if size is None else size
    first, fourth = kind | flags << 8 | 1 << 32, token | rest.get("element", 0) << 32
    words = [first, context, tag, size, fourth, rest.get("detail", 0), rest.get("count", 0)]
    return [len(payload), *words], payload


def packed(frames):
    return b"".join(struct.pack("=8q", *words) + payload for words, payload in frames)


def posted(context, spec, tag):
    """A receive from rank 1 into ``spec``, or without one of an object."""
    buffer = None if spec is None else context.parse("Recv", spec, True)
    receive = public_receive(context.engine, "Recv" if buffer else "recv", 0, buffer, 1, tag)
    receive.codec = context.codec if spec is None else None
    context.post(context.queues, receive)
    return receive


class Victim:
    """Rank 0 of two, with operations of every kind pending. The test's socket is rank 1."""

    def __init__(self, listener):
        engine = ProgressEngine(lambda: 0.0, 0.0, False)
        self.rank = rank = Rank(
            *(PeerId(1, 0), 2, Settings(eager_limit=64, budget=1 << 16), engine),
            allow_pickle=False,
            fetch_card=lambda _: rank.connections.card(),
            fetch_secret=bytes,
        )
        wire_rank(rank)
        rank.connections.add_transport(transport := TcpTransport("tcp"))
        self.peer = peer = rank.peer(1 << 32 | 1)
        rank.connections.route(peer)
        self.sock = socket.create_connection(listener.getsockname())
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.near, _ = listener.accept()
        self.near.setblocking(False)
        transport.attach(transport.connection(peer), self.near, [])
        transport.open(peer.vc, self.near)
        world = rank.world
        self.memory = np.full((2, 3, 100), GUARD, "u1")
        self.operations = [
            posted(world, None, 1),
            posted(world, self.memory[0, 1], 2),
            posted(world, self.memory[1, 1].view("f4").reshape(5, 5).T, 3),
            posted(world, None, 4),
            world.start_send(world.new_send("Send", world.parse("", bytes(100), False), 1, 0, 0)),
            Recovery.of(rank).decide(world, "Agree", 0, lambda _, verdict: verdict, 3),
        ]
        engine.thread = threading.get_ident()
        with pytest.raises(StopIteration) as started:
            next(new_handle(world, Intracomm).Ibarrier())
        self.barrier = started.value.value

    def feed(self, data):
        """Have the rank read all of ``data``."""
        if self.peer.ended:
            return
        self.sock.sendall(data)
        assert select.select([self.near], [], [], 20)[0]
        while self.rank.poll_thoroughly():
            pass

    def finish(self):
        """Hang up, and return what became of each operation."""
        rank = self.rank
        outcome = "cut off" if self.peer.ended else "heard out"
        self.sock.close()
        while not (self.peer.ended or rank.closed):
            rank.poll_thoroughly()
        self.peer.cut("the test is over")
        rank.poll_thoroughly()
        assert rank.failure is None
        assert self.barrier.done()
        with contextlib.suppress(MPIError):
            self.barrier.Test()
        results = []
        for operation in self.operations:
            assert operation.done
            try:
                operation.result(None)
                results.append(None)
            except MPIError as error:
                results.append(error.Get_error_class())
        assert (self.memory[:, ::2] == GUARD).all()
        rank.close("the test is over")
        return outcome, results, self.memory.tobytes()


def control_frame(items):
    return frame(
        wire.EAGER,
        msgpack.packb(items),
        flags=wire.COLLECTIVE | wire.NOTICE,
        context=CONTROL_CONTEXT,
    )


def conversation(draw=None):
    """Valid frames from rank 1. With ``draw``, one of its control messages is reshaped."""
    notice = {"context": 1, "tag": FIRST_CALL}
    messages = [
        [control_messages.JOIN, 0, "0", 0, ["Agree", 1, [], [], "", 0, []], False],
        [control_messages.ACCEPT, 0, "0", 0],
        [control_messages.PROPOSE, 0, "0", 7, [[1, 1], [], [], [], "", 0, []]],
        [control_messages.REVOKE, 8],
        [control_messages.PASS, 8],
        [control_messages.CANCELLED, 12],
        [control_messages.WAITING, 0],
        [control_messages.CLOSING, 0, 1],
        [control_messages.COUNTERS, 0, struct.pack("=2q", 5, 1)],
        [control_messages.ASK, 16, b""],
    ]
    if draw is not None:
        place = draw.randrange(len(messages))
        messages[place] = reshaped(draw, messages[place])
    value = msgpack.packb(list(range(90)))
    cause = pack_cause(ProcFailedError("it died", [1]))
    return [
        frame(wire.EAGER, msgpack.packb({"a": 1}), tag=1, element=OBJECT),
        frame(wire.RTS, tag=2, size=100, token=5),
        frame(wire.DATA, bytes(range(60)), token=5),
        frame(wire.RTS, tag=9, size=10, token=6, flags=wire.SMALL),
        frame(wire.DATA, bytes(range(40)), token=5),
        frame(wire.EAGER, bytes(range(48)), tag=3),
        frame(wire.RTS, tag=4, size=len(value), token=7, element=OBJECT),
        frame(wire.DATA, value, token=7),
        frame(wire.SHARE),
        frame(wire.CTS),
        frame(wire.CREDIT, size=1000),
        frame(wire.FIN, token=1),
        *map(control_frame, messages),
        frame(wire.EAGER, cause, flags=wire.COLLECTIVE | wire.NOTICE | wire.FAILED, **notice),
        frame(wire.EAGER, flags=wire.COLLECTIVE | wire.NOTICE, **notice),
        frame(wire.CLOSE),
    ]


def forged(draw):
    frames = conversation(draw if draw.random() < 0.3 else None)
    for _ in range(draw.randint(1, 4)):
        place = draw.randrange(len(frames))
        words, payload = frames[place]
        kind = draw.randrange(6)
        if kind == 0:
            words[draw.randrange(2, 8)] = number(draw)
        elif kind == 1:  # kind, layout, flags, handle, source, token or element
            words[draw.choice([1, 1, 1, 5])] ^= 1 << draw.randrange(draw.choice([16, 63]))
        elif kind == 2:
            frames.insert(draw.randrange(len(frames)), (words.copy(), payload))
        elif kind == 3:
            del frames[place]
        elif kind == 4:
            words[4] = number(draw)
        else:
            payload = damaged(draw, payload)
            words[0] = words[4] = len(payload)
            frames[place] = words, payload
    data = packed(frames)
    return damaged(draw, data) if draw.random() < 0.1 else data


@pytest.fixture
def play():
    def play(parts):
        victim = Victim(listener)
        for part in parts:
            victim.feed(part)
        return victim.finish()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield play


def test_the_sound_conversation_is_understood_byte_by_byte(play):
    data = packed(conversation())
    outcome, results, memory = play([bytes([byte]) for byte in data])
    assert (outcome, results) == ("heard out", [None] * 6)
    assert bytes(range(60)) + bytes(range(40)) in memory


def test_forged_frames_give_the_same_outcome_whole_and_split(play):
    def check(draw):
        data = forged(draw)
        whole = play([data])
        assert play(pieces(draw, data)) == whole
        return whole[0]

    assert covers(fuzz(300, check), "cut off", "heard out")


@pytest.mark.parametrize(
    ("size", "outcome", "error"),
    [(1 << 62, "cut off", ErrorClass.PROC_FAILED), ((1 << 62) - 1, "heard out", ErrorClass.NO_MEM)],
)
def test_a_message_too_large_for_memory_fails_its_receive_alone(play, size, outcome, error):
    found, results, _ = play([packed([frame(wire.RTS, tag=1, size=size, element=OBJECT)])])
    assert (found, results[0]) == (outcome, error)
