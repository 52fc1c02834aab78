"""The connection between a parent and a child in the tree of agents, over a remote shell.

The parent is the launcher or a relay, and the child is a relay or one host's agent. The parent
first writes one line of JSON for `BOOT`, and the child answers with `GREETING`, its version and a
newline. From then each message is a list in the framing of `aiompi._util.framing`, and starts with
its kind. One that names a rank is relayed to or from that rank's agent.

===========  ======  =========================================================================
Kind         From    Fields
===========  ======  =========================================================================
``subtree``  parent  to a relay: the fields of a ``TreeSetup``, and the ranks of each host
``ready``    relay   a host whose agent has answered
``lost``     relay   the host of a child that has ended, the hosts reached through it, and why
``start``    parent  the host's first rank, and the fields of `HostAssignment`
``data``     both    rank, channel, bytes; none at the end of an input or output
``ack``      both    rank, channel, how many of those bytes have been passed on
``put``      child   PMI channel, key, value
``get``      child   PMI channel, the keys that its cache lacks
``keys``     parent  PMI channel, those of the keys that exist, with their values
``barrier``  parent  to all: the PMI channel whose barrier all ranks have reached
``exits``    parent  to all: ranks that are leaving, have left or have died, each with its state
``signal``   parent  rank, signal, whether its children get it too
``exited``   child   rank, status or minus the signal; all that it wrote has come before
``reap``     parent  rank
``ping``     both    none: a heartbeat
===========  ======  =========================================================================

Input and output stop at `WINDOW` bytes that are not yet acknowledged, so they delay nothing else.
Neither side ever blocks, so here, unlike between ranks, silence means that a host is lost.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, get_args, get_origin

import aiompi
from aiompi._util.framing import FramingError, MessageDecoder, encode_message
from aiompi.launch.apps import RankSetup
from aiompi.launch.reactor import Reactor

# One line without a backslash or a single quote, which every shell passes on unchanged.
BOOT = (
    'import json,os,sys;j=json.loads(open(0,"rb",0,closefd=False).readline());'
    'os.path.isdir(j["directory"]) or sys.exit("no directory "+j["directory"]);'
    'os.chdir(j["directory"]);os.environ.update(j["environment"]);'
    'os.execv(sys.executable,[sys.executable]+j["arguments"])'
)
GREETING = b"aiompi agent "
WINDOW = 1 << 18
READ_SIZE = 1 << 16
MAX_MESSAGE_LENGTH = 64 << 20
"""Text that gets into the stream by mistake reads as a greater length."""
HEARTBEATS = 5
"""How many heartbeats each side sends within the time limit."""
PMI_CHANNELS = ("pmi", "second_pmi")

AgentMessage = list[Any]


class HostAssignment(NamedTuple):
    """One host's part of a job."""

    setup: RankSetup
    ranks: list[int]
    size: int
    pmi_names: dict[str, str]
    """The ``kvsname`` of each of the `PMI_CHANNELS`."""
    merged: bool
    """Whether the launcher's output and errors go to one file."""
    timeout: float


def has_type(value: Any, kind: Any) -> bool:
    """Whether ``value`` is what a ``kind`` decodes to. A named tuple arrives as a list."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is list:
        return type(value) is list and all(has_type(each, parts[0]) for each in value)
    if origin is dict:
        return type(value) is dict and all(
            has_type(key, parts[0]) and has_type(each, parts[1]) for key, each in value.items()
        )
    if issubclass(kind, tuple):
        fields = kind.__annotations__.values()
        return (
            type(value) is list and len(value) == len(fields) and all(map(has_type, value, fields))
        )
    return type(value) is kind


def bad_message(message: Any) -> FramingError:
    """The error for a message from the parent. It omits the fields, which may hold secrets."""
    match message:
        case [str(kind), *_]:
            return FramingError(f"a malformed or unexpected {kind[:20]!r} message")
    return FramingError("a message of no known kind")


def report_bad_input(error: FramingError) -> None:
    """In a child that is about to end: say why. The parent shows this."""
    print(f"aiompi: this host's connection to the launcher brought {error}", file=sys.stderr)


def greet() -> tuple[int, int]:
    """In a child: answer the parent, and return the descriptors to read from and to write to."""
    reading, writing = os.dup(0), os.dup(1)
    os.dup2(2, 1)  # nothing else may write to the parent
    os.write(writing, b"\n" + GREETING + aiompi.__version__.encode() + b"\n")
    return reading, writing


class AgentChannel:
    """One end. It takes over both descriptors, and calls ``on_end`` once, with a reason."""

    def __init__(
        self,
        reactor: Reactor,
        reading: int,
        writing: int,
        on_data: Callable[[bytes], None],
        on_end: Callable[[str], None],
    ) -> None:
        self.open = True
        self.missed_heartbeats = 0
        self.paused = False
        """While the other end is stopped on purpose, its silence does not count."""
        self._reactor = reactor
        self._reading, self._writing = reading, writing
        self._on_data, self._on_end = on_data, on_end
        self._unsent = bytearray()
        self._closing = False
        os.set_blocking(reading, False)
        os.set_blocking(writing, False)
        reactor.watch(reading, self._read)

    def send(self, *message: object) -> None:
        """Send a message, unless the channel has ended."""
        self.write(encode_message(message))

    def write(self, data: bytes) -> None:
        """Send bytes."""
        if self.open and not self._closing:
            waiting = bool(self._unsent)
            self._unsent += data
            if not waiting:
                self._flush()

    def heartbeat(self, timeout: float) -> None:
        """From now on, send heartbeats, and end if nothing arrives for ``timeout`` seconds.

        Heartbeats are counted, not timed, so a side that was itself stopped does not time out.
        """
        self.missed_heartbeats += not self.paused
        if self.missed_heartbeats >= HEARTBEATS:
            self.end(f"no answer for {timeout:g} s (AIOMPI_HOST_TIMEOUT)")
        elif self.open:
            if not self._unsent:
                self.send("ping")
            self._reactor.call_later(timeout / HEARTBEATS, lambda: self.heartbeat(timeout))

    def finish(self) -> None:
        """Close our direction once all has been sent."""
        if self.open and not self._closing:
            self._closing = True
            self._flush()

    def end(self, reason: str) -> None:
        """Close both directions at once."""
        if self.open:
            self.open = False
            self._stop_writing()
            self._reactor.unwatch(self._reading)
            os.close(self._reading)
            self._on_end(reason)

    def _read(self) -> None:
        try:
            data = os.read(self._reading, READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self.missed_heartbeats = 0
            self._on_data(data)
        else:
            self.end("")

    def _flush(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                del self._unsent[: os.write(self._writing, self._unsent)]
        except OSError:
            self._unsent.clear()  # reading finds the end, after what was sent before it
        if self._unsent:
            self._reactor.watch(self._writing, self._flush, reading=False, writing=True)
        elif self._closing:
            self._stop_writing()
        else:
            self._reactor.unwatch(self._writing)

    def _stop_writing(self) -> None:
        if self._writing >= 0:
            self._reactor.unwatch(self._writing)
            os.close(self._writing)
            self._writing = -1


class ParentChannel(AgentChannel):
    """A child's end. It ends at the first message for which ``handle`` raises `FramingError`."""

    def __init__(
        self, reactor: Reactor, reading: int, writing: int, handle: Callable[[Any], None]
    ) -> None:
        super().__init__(reactor, reading, writing, self._decode, lambda _: None)
        self._decoder = MessageDecoder(MAX_MESSAGE_LENGTH)
        self._handle = handle

    def _decode(self, data: bytes) -> None:
        try:
            for message in self._decoder.feed(data):
                if message != ["ping"]:
                    self._handle(message)
        except FramingError as error:
            report_bad_input(error)
            self.end(str(error))
