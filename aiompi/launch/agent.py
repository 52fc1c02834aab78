"""What the launcher runs on each host: it forks that host's ranks, and then relays for them.

It answers what it can by itself: most PMI requests, from a cache of keys, and every ``watch``.
"""

import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi._util.framing import (
    HEADER,
    FramingError,
    MessageDecoder,
    decode_body,
    decode_header,
    encode_message,
)
from aiompi.bootstrap.base import RankExit
from aiompi.bootstrap.pmi import LineDecoder, decode_pmi
from aiompi.launch import rank_main
from aiompi.launch.agent_channel import (
    MAX_MESSAGE_LENGTH,
    PMI_CHANNELS,
    READ_SIZE,
    WINDOW,
    AgentMessage,
    HostAssignment,
    ParentChannel,
    bad_message,
    greet,
    has_type,
    report_bad_input,
)
from aiompi.launch.apps import MOST_RANKS, App, RankSetup
from aiompi.launch.key_store import KeyCache
from aiompi.launch.notices import NoticeServer
from aiompi.launch.pmi_server import PUT_REPLY, fixed_replies, get_reply
from aiompi.launch.process import (
    ForkedRank,
    RankProcess,
    fork_ranks,
    prepare_descriptors,
    prepare_to_fork,
)
from aiompi.launch.reactor import Reactor, describe_bad_message

INPUTS = ("stdin", "control", "debugger", *PMI_CHANNELS)
OUTPUTS = ("stdout", "stderr")
# No pipe holds more, so one read empties it.
DRAIN_SIZE = 1 << 20


class RelayedStream:
    """One of a rank's descriptors, and what is on its way in either direction."""

    def __init__(self, rank: int, channel: str, fd: int) -> None:
        self.rank, self.channel, self.fd = rank, channel, fd
        self.unacknowledged = 0
        self.unsent = bytearray()
        self.ending = False
        """Whether to close it once nothing is unsent."""
        self.decoder = MessageDecoder() if channel == "control" else LineDecoder()
        os.set_blocking(fd, False)


class AgentRelay:
    """Relays between one host's ranks and the launcher. No rank outlives that connection."""

    def __init__(
        self,
        reading: int,
        writing: int,
        stdin: RelayedStream,
        ranks: dict[int, RankProcess],
        job: HostAssignment,
    ) -> None:
        self._reactor = Reactor()
        self._channel = ParentChannel(self._reactor, reading, writing, self._handle)
        self._caches = {
            channel: KeyCache(partial(self._channel.send, "get", channel))
            for channel in PMI_CHANNELS
        }
        self._fixed_replies = {
            channel: fixed_replies(name, job.size) for channel, name in job.pmi_names.items()
        }
        self._notices = NoticeServer(
            ranks, job.size, lambda rank, data: self._send(rank, "control", data)
        )
        self._ranks = ranks
        self._running = dict(ranks)
        self._streams = {(stdin.rank, "stdin"): stdin}
        for number, process in ranks.items():
            ends = process.channels._asdict()
            del ends["liveness_pipe"]
            if ends["stderr"] == ends["stdout"]:
                del ends["stderr"]
            for channel, fd in ends.items():
                self._streams[number, channel] = RelayedStream(number, channel, fd)
        for stream in self._streams.values():
            self._watch(stream)
        self._reactor.on_signal(signal.SIGCHLD, self._report_exits)

    def run(self, timeout: float) -> None:
        """Relay until the launcher disconnects or is lost, and then kill every rank."""
        self._channel.heartbeat(timeout)
        self._reactor.run_until(lambda: not self._channel.open)
        for process in self._ranks.values():
            process.signal_group(signal.SIGKILL)
            process.signal(signal.SIGKILL)
        for process in self._ranks.values():
            if process.returncode is None:
                process.reap()

    def _handle(self, message: AgentMessage) -> None:
        match message:
            case ["data", int(rank), channel, bytes(data)] if (
                rank in self._ranks and channel in INPUTS
            ):
                self._send(rank, channel, data)
            case ["keys", channel, found] if channel in PMI_CHANNELS and has_type(
                found, dict[str, str]
            ):
                self._caches[channel].on_fetched(found)
            case ["barrier", channel] if channel in PMI_CHANNELS:
                self._caches[channel].on_barrier()
                if channel == "pmi":
                    self._notices.begin_session()
            case ["exits", list(exits)] if all(map(_is_exit, exits)):
                self._notices.publish(map(RankExit._make, exits))
            case ["ack", int(rank), str(channel), int(count)] if rank in self._ranks and count >= 0:
                if stream := self._streams.get((rank, channel)):
                    stream.unacknowledged -= count
                    self._watch(stream)
            case ["signal", int(rank), int(number), bool(group)] if (
                rank in self._ranks and 0 < number < signal.NSIG
            ):
                # The launcher stops itself along with the ranks.
                self._channel.paused = number == signal.SIGSTOP
                process = self._ranks[rank]
                (process.signal_group if group else process.signal)(number)
            case ["reap", int(rank)] if rank in self._ranks and rank not in self._running:
                if self._ranks[rank].returncode is None:
                    self._ranks[rank].reap()
            case _:
                raise bad_message(message)

    def _send(self, rank: int, channel: str, data: bytes) -> None:
        if stream := self._streams.get((rank, channel)):
            stream.unsent += data
            stream.ending = not data
            self._write(stream)

    def _on_pmi(self, rank: int, channel: str, line: bytes) -> None:
        cache, reply = self._caches[channel], partial(self._send, rank, channel)
        match decode_pmi(line):
            case {"cmd": command} if command in self._fixed_replies[channel]:
                reply(self._fixed_replies[channel][command])
            case {"cmd": "put", "key": key, "value": value}:
                cache.put(key, value)
                self._channel.send("put", channel, key, value)
                reply(PUT_REPLY)
            case {"cmd": "get", "key": key}:
                cache.look_up([key], lambda found: reply(get_reply(found.get(key))))
            case _:
                self._channel.send("data", rank, channel, line + b"\n")

    def _on_control(self, rank: int, message: Any) -> None:
        match message:
            case {"kind": "watch"}:
                self._notices.on_watch(rank, message)
            case _:
                self._channel.send("data", rank, "control", encode_message(message))

    def _watch(self, stream: RelayedStream) -> None:
        reading = stream.channel != "stdin" and stream.unacknowledged < WINDOW
        ready: Callable[[], None] = partial(self._on_ready, stream)
        self._reactor.watch(stream.fd, ready, reading=reading, writing=bool(stream.unsent))

    def _on_ready(self, stream: RelayedStream) -> None:
        if stream.unsent:
            self._write(stream)
        if stream.channel != "stdin":
            self._read(stream.rank, stream.channel, READ_SIZE)

    def _write(self, stream: RelayedStream) -> None:
        try:
            count = os.write(stream.fd, stream.unsent)
        except BlockingIOError:
            count = 0
        except OSError:
            stream.unsent.clear()  # the rank has closed its end; input stops, for lack of "ack"
            count = 0
        del stream.unsent[:count]
        if count and stream.channel == "stdin":
            self._channel.send("ack", stream.rank, stream.channel, count)
        if stream.ending and not stream.unsent:
            self._close(stream)
        else:
            self._watch(stream)

    def _read(self, rank: int, channel: str, size: int) -> None:
        if (stream := self._streams.get((rank, channel))) is None:
            return
        try:
            data = os.read(stream.fd, size)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if channel == "control" or (channel.endswith("pmi") and data.startswith(b"cmd=abort")):
            # What the rank has printed must be shown before the launcher's message about it.
            for output in OUTPUTS:
                self._read(rank, output, DRAIN_SIZE)
        if channel == "pmi" and data:
            self._read(rank, "control", DRAIN_SIZE)  # the rank wrote its control messages first
        if channel == "control" or channel in PMI_CHANNELS:
            try:
                self._decode(stream, data)
            except FramingError as error:
                line = describe_bad_message(rank, error) + "\n"
                self._channel.send("data", rank, "stderr", line.encode())
                data = b""
        elif data or channel in OUTPUTS:
            self._channel.send("data", rank, channel, data)
        if not data:
            self._close(stream)
        elif channel in OUTPUTS:
            stream.unacknowledged += len(data)
            if stream.unacknowledged >= WINDOW:
                self._watch(stream)

    def _decode(self, stream: RelayedStream, data: bytes) -> None:
        if isinstance(stream.decoder, LineDecoder):
            for line in stream.decoder.feed(data):
                self._on_pmi(stream.rank, stream.channel, line)
        else:
            for message in stream.decoder.feed(data):
                self._on_control(stream.rank, message)

    def _close(self, stream: RelayedStream) -> None:
        del self._streams[stream.rank, stream.channel]
        self._reactor.unwatch(stream.fd)
        os.close(stream.fd)

    def _report_exits(self) -> None:
        for rank, process in list(self._running.items()):
            # Not reaped yet, so that the launcher can still have its process group killed.
            if child := os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                del self._running[rank]
                for channel in (*OUTPUTS, "stacks", "control", "pmi", "second_pmi"):
                    self._read(rank, channel, DRAIN_SIZE)
                exited = child.si_code == os.CLD_EXITED
                self._channel.send("exited", rank, child.si_status if exited else -child.si_status)


def _is_exit(fields: Any) -> bool:
    """Quicker than `has_type`: every agent gets one of these for each rank of the job."""
    match fields:
        case [int(), "leaving" | "left" | "died"]:
            return True
    return False


def _read_exactly(fd: int, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (part := os.read(fd, count - len(data))):
            raise EOFError
        data += part
    return data


def read_assignment(fd: int) -> HostAssignment:
    """The parent's first message. Raises `FramingError` or `EOFError`."""
    length = decode_header(_read_exactly(fd, HEADER.size), MAX_MESSAGE_LENGTH)
    match message := decode_body(_read_exactly(fd, length)):
        case ["start", _, *fields] if has_type(fields, HostAssignment):
            (apps, *others), *rest = fields
            job = HostAssignment(RankSetup([App(*app) for app in apps], *others), *rest)
            if (
                job.size == sum(app.ranks for app in job.setup.apps) <= MOST_RANKS
                and all(app.words and app.ranks >= 0 for app in job.setup.apps)
                and all(0 <= rank < job.size for rank in job.ranks)
                and len(set(job.ranks)) == len(job.ranks) > 0
                and job.pmi_names.keys() == set(PMI_CHANNELS)
                and job.timeout > 0
            ):
                return job
    raise bad_message(message)


def main() -> None:
    """Serve the launcher on standard input and output. This returns only in a rank."""
    blocked = prepare_to_fork()
    reading, writing = greet()
    try:
        job = read_assignment(reading)
    except EOFError:
        return  # another host has failed to start
    except FramingError as error:
        report_bad_input(error)
        sys.exit(1)
    setup = job.setup
    cpus = rank_main.choose_cpus(setup, job.ranks)
    prepare_descriptors(len(job.ranks))
    their_input, our_input = os.pipe()
    os.dup2(their_input, 0)
    os.close(their_input)
    try:
        started = fork_ranks(job.ranks, job.merged)
    except OSError as error:
        sys.exit(str(error))
    if isinstance(started, ForkedRank):
        for fd in (reading, writing, our_input):
            os.close(fd)
        rank_main.become(started, setup, len(job.ranks), cpus, blocked)
        return

    os.dup2(2, 0)  # so that the input loses its last reader with its rank
    stdin = RelayedStream(setup.stdin, "stdin", our_input)
    relay = AgentRelay(reading, writing, stdin, dict(zip(job.ranks, started, strict=True)), job)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signal.valid_signals() - blocked)
    relay.run(job.timeout)
    os._exit(0)


if __name__ == "__main__":
    main()
