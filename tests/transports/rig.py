"""Stands in for the core, so that several real transports can be driven in one thread.

`Rig.until` sleeps as the engine does, on the transports' descriptors and with no timer, so a lost
wake-up fails whichever test meets it. Alarms go off as soon as nothing else can happen;
on libfabric, whose providers may have threads of their own, not before their time.
"""

import importlib.util
import os
import random
import select
import time
from pathlib import Path
from unittest import mock

import pytest

from aiompi.config import Settings
from aiompi.leaf.memory import Span
from aiompi.testing.simulation.transport import MemoryNetwork, MemoryTransport
from aiompi.transports import rails, selection
from aiompi.transports.table import HEADER_SIZE, POLL_CONTROL, POLL_IN, POLL_OUT, Host, Link, PeerId

from .fabrics import FABRICS, RIGS, rig_settings

LIMIT = 20
EVERYTHING = POLL_IN | POLL_OUT | POLL_CONTROL
SECRET = b"the secret of this job"
PLUGIN = str(Path(__file__).with_name("plugin"))
SHRUNK = {"ring_size": 4096, "slice_size": 200_000}

needs_leaf = pytest.mark.skipif(
    not importlib.util.find_spec("aiompi.leaf.shared"), reason="the leaf is not compiled"
)
BETWEEN_PROCESSES = [pytest.param("shm", marks=needs_leaf), "tcp", "unix"]
STRIPED = ["tcp-striped", "tls-striped"]
BETWEEN_RANKS = [*BETWEEN_PROCESSES, "tls", *STRIPED, "sim", *FABRICS]
ALL = ["self", *BETWEEN_RANKS]


def frame(number, nbytes):
    """A header and a payload that no other frame has. The header's first word is the length."""
    generator = random.Random(number)
    return nbytes.to_bytes(8) + generator.randbytes(HEADER_SIZE - 8), generator.randbytes(nbytes)


def descriptors():
    return sorted(os.listdir("/proc/self/fd"))


class Recorder(Link):
    """Keeps what its transport tells it."""

    def __init__(self, end, peer):
        self.end = end
        self.identity, self.card, self.vc = peer.identity, peer.card, None
        self.calls, self.frames, self.pieces = [], [], []
        self.partial = b""
        self.blocked = False
        self.lands = False
        self.on_frame = lambda: None

    def note(self, call):
        assert self.end.polling, f"{call} was called from outside a poll"
        assert "closed" not in self.calls, f"{call} was called after closed"
        self.calls.append(call)

    def opened(self):
        self.note("opened")

    def writable(self):
        self.note("writable")
        self.blocked = False

    def closed(self, reason):
        self.note("closed")
        self.reason = reason

    def deliver(self, header, payload, offset, nbytes):
        self.note("deliver")
        self.take(header, payload.read(offset, nbytes))

    def landing(self, header, nbytes):
        self.note("landing")
        self.strip = bytearray(nbytes)
        return memoryview(self.strip) if self.lands else None

    def landed(self, header, nbytes):
        self.note("landed")
        self.take(header, bytes(self.strip[:nbytes]))

    def take(self, header, piece):
        assert self.calls[0] == "opened"
        self.pieces.append(len(piece))
        self.partial += piece
        if len(self.partial) == int.from_bytes(header.read(0, 8)):
            self.frames.append((header.read(0, HEADER_SIZE), self.partial))
            self.partial = b""
            self.on_frame()

    def offer(self, frame):
        """Offer a frame once, from memory that is overwritten at once."""
        header, payload = bytearray(frame[0]), bytearray(b"pad" + frame[1] + b"pad")
        taken = self.end.transport.send(self.vc, Span(header), Span(payload), 3, len(frame[1]))
        header[:], payload[:] = bytes(len(header)), bytes(len(payload))
        self.blocked = not taken
        return taken

    def send(self, *frames):
        for each in frames:
            while not self.offer(each):
                self.end.rig.until(lambda: not self.blocked)

    def flush(self):
        """Do the sender's polls that a frame on libfabric may need."""
        if self.end.rig.on_fabric:
            self.end.rig.until(lambda: not (self.vc.posted or self.vc.deferred), [self.end])

    def fill(self):
        """Send until there is no room. Returns the frames taken, and the one refused."""
        taken = []
        while self.offer(last := frame(len(taken), self.end.transport.max_payload - 1)):
            taken.append(last)
            assert len(taken) * len(last[1]) < 1 << 27, "there is no back-pressure"
        return taken, last


class End(Host):
    """One rank's transport."""

    def __init__(self, rig, rank, secret, settings):
        self.rig = rig
        self.identity, self.size = PeerId(7, rank), 4
        settings = {"tls": "always"} | settings if rig.name.startswith("tls") else settings
        settings = {"interface": ("lo",)} | settings if rig.name in STRIPED else settings
        self.settings = Settings(**SHRUNK | rig_settings(rig.name, rank) | settings)
        self.known_secret = secret
        self.alarms = []
        self.polling = False
        name = "ofi" if rig.on_fabric else "tcp" if rig.name in ("tls", *STRIPED) else rig.name
        self.transport = MemoryTransport(rig.network) if name == "sim" else selection.create(name)
        self.start(restart=False)

    def start(self, restart):
        self.links = {}
        with mock.patch.object(rails, "ip_nics", self.nics):
            self.transport.init(self, restart)
        self.card = self.transport.get_business_card()
        self.running = True

    def nics(self, *arguments, real=rails.ip_nics):
        """With ``AIOMPI_INTERFACE=lo``, each end is a host with three NICs, all on loopback."""
        if self.settings.interface != ("lo",):
            return real(*arguments)
        host = self.identity.rank + 1
        return [
            rails.Nic(f"lo{n}", f"127.0.{n}.{host}", f"127.0.{n}.0/24", 0, -1, True)
            for n in range(3)
        ]

    def stop(self, checkpoint=False):
        self.running = False
        (self.transport.ckpt_shutdown if checkpoint else self.transport.finalize)()

    def secret(self):
        return self.known_secret

    def link(self, peer, transport):
        return next((self.to(end) for end in self.rig.ends if end.identity == peer), None)

    def call_later(self, delay, callback):
        self.alarms.append((time.monotonic() + delay if self.rig.on_fabric else 0, callback))

    def to(self, peer):
        if peer not in self.links:
            self.links[peer] = Recorder(self, peer)
        return self.links[peer]

    def call(self, peer):
        link = self.to(peer)
        assert self.transport.vc_init(link) is link.vc
        return link

    def poll(self, what=EVERYTHING):
        self.polling = True
        worked = self.transport.poll(what)
        self.polling = False
        return worked

    def ring_alarms(self):
        now = time.monotonic()
        due = [callback for when, callback in self.alarms if when <= now]
        self.alarms = [alarm for alarm in self.alarms if alarm[0] > now]
        self.polling = True
        for callback in due:
            callback()
        self.polling = False
        return bool(due)

    def is_woken(self):
        """Whether an armed end's sleep comes to an end."""
        if self.transport.fileno() is None:
            return not self.transport.arm()
        return bool(select.select([self.transport.fileno()], [], [], LIMIT)[0])


class InstantNetwork(MemoryNetwork):
    """Packets of the "sim" transport arrive at once."""

    def transmit(self, vc, packet, nbytes):
        vc.remote.arrive(packet)


class Rig:
    """The ends of one test, all of one transport."""

    def __init__(self, name):
        self.name = name
        self.on_fabric = name in RIGS
        self.ends = []
        self.network = InstantNetwork()

    def end(self, secret=SECRET, **settings):
        self.ends.append(End(self, len(self.ends), secret, settings))
        return self.ends[-1]

    def two_ends(self, **settings):
        first = self.end(**settings)
        return first, first if self.name == "self" else self.end(**settings)

    def connect(self, caller, listener):
        there, back = caller.call(listener), listener.to(caller)
        self.until(lambda: there.calls and back.calls)
        assert there.calls == back.calls == ["opened"]
        for link in (there, back) if self.name in STRIPED else ():
            stripes = link.end.transport.stripes_of(link.vc)
            stripes.takes_frame(1 << 30)
            for rail in stripes.outgoing:
                self.until(rail.is_working, patient=True)
        return there, back

    def pair(self, **settings):
        """The two links of an open vc. On "self" they are one."""
        return self.connect(*self.two_ends(**settings))

    def running(self):
        return [end for end in self.ends if end.running]

    def settle(self):
        """Poll until nothing is left to do at once."""
        while sum(end.poll() for end in self.running()):
            pass

    def until(self, condition, ends=None, also=(), patient=False):
        """Drive ``ends`` until ``condition`` holds, which a socket in ``also`` may bring about.

        If ``patient``, it is one that a provider brings about in silence, and nobody sleeps.
        """
        ends = ends or self.running()
        deadline = time.monotonic() + LIMIT
        while not condition():
            assert time.monotonic() < deadline, "the transports are busy and get nowhere"
            if sum(end.poll() for end in ends) or sum(end.ring_alarms() for end in ends):
                continue
            if not patient and all(end.transport.arm() for end in ends):
                watched = [fd for end in ends if (fd := end.transport.fileno()) is not None]
                waits = [max(0, when - time.monotonic()) for end in ends for when, _ in end.alarms]
                woken = select.select([*watched, *also], [], [], min(waits, default=LIMIT))[0]
                assert woken or waits, "nobody was woken"
            for end in ends:
                end.transport.disarm()
