"""The agent's work once its ranks run. It decides nothing, and no rank outlives its tether."""

import os
import signal
from collections.abc import Callable
from functools import partial

from aiompi._util.framing import MessageDecoder
from aiompi.launch.agent_channel import READ_SIZE, WINDOW, AgentChannel, Message
from aiompi.launch.process import RankProcess
from aiompi.launch.reactor import Reactor

OUTPUTS = ("stdout", "stderr")
# No pipe holds more, so one read empties it.
DRAIN_SIZE = 1 << 20


class Stream:
    """One of a rank's descriptors, and what is on its way in either direction."""

    def __init__(self, rank: int, channel: str, fd: int) -> None:
        self.rank, self.channel, self.fd = rank, channel, fd
        self.untaken = 0
        self.unsent = bytearray()
        self.ending = False
        """Whether to close it once nothing is unsent."""
        os.set_blocking(fd, False)


class Relay:
    """Carries the channels of one host's ranks over the tether."""

    def __init__(
        self, reading: int, writing: int, stdin: int, ranks: dict[int, RankProcess]
    ) -> None:
        self._reactor = Reactor()
        self._tether = AgentChannel(self._reactor, reading, writing, self._on_data, lambda _: None)
        self._decoder = MessageDecoder()
        self._ranks = ranks
        self._running = dict(ranks)
        self._streams = {(0, "stdin"): Stream(0, "stdin", stdin)}
        for number, process in ranks.items():
            ends = process.channels._asdict()
            del ends["lifeline"]
            if ends["stderr"] == ends["stdout"]:
                del ends["stderr"]
            for channel, fd in ends.items():
                self._streams[number, channel] = Stream(number, channel, fd)
        for stream in self._streams.values():
            self._watch(stream)
        self._reactor.on_signal(signal.SIGCHLD, self._report_exits)

    def run(self, timeout: float) -> None:
        """Relay until the launcher hangs up or is lost, and then leave no rank."""
        self._tether.beat(timeout)
        self._reactor.run_until(lambda: not self._tether.open)
        for process in self._ranks.values():
            process.signal_group(signal.SIGKILL)
            process.signal(signal.SIGKILL)
        for process in self._ranks.values():
            if process.returncode is None:
                process.reap()

    def _on_data(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            self._obey(message)

    def _obey(self, message: Message) -> None:
        match message:
            case ["data", rank, channel, data] if stream := self._streams.get((rank, channel)):
                stream.unsent += data
                stream.ending = not data
                self._write(stream)
            case ["taken", rank, channel, count] if stream := self._streams.get((rank, channel)):
                stream.untaken -= count
                self._watch(stream)
            case ["signal", rank, number, group]:
                # The launcher stops itself along with the ranks.
                self._tether.paused = number == signal.SIGSTOP
                process = self._ranks[rank]
                (process.signal_group if group else process.signal)(number)
            case ["reap", rank]:
                self._ranks[rank].reap()

    def _watch(self, stream: Stream) -> None:
        reading = stream.channel != "stdin" and stream.untaken < WINDOW
        ready: Callable[[], None] = partial(self._on_ready, stream)
        self._reactor.watch(stream.fd, ready, reading=reading, writing=bool(stream.unsent))

    def _on_ready(self, stream: Stream) -> None:
        if stream.unsent:
            self._write(stream)
        if stream.channel != "stdin":
            self._read(stream.rank, stream.channel, READ_SIZE)

    def _write(self, stream: Stream) -> None:
        try:
            count = os.write(stream.fd, stream.unsent)
        except BlockingIOError:
            count = 0
        except OSError:
            stream.unsent.clear()  # the rank has closed its end; input stops, for lack of "taken"
            count = 0
        del stream.unsent[:count]
        if count and stream.channel == "stdin":
            self._tether.send("taken", stream.rank, stream.channel, count)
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
        if channel == "control" or (channel == "pmi" and data.startswith(b"cmd=abort")):
            # What the rank has printed goes ahead of what the launcher may now say of it.
            for output in OUTPUTS:
                self._read(rank, output, DRAIN_SIZE)
        if channel == "pmi" and data:
            self._read(rank, "control", DRAIN_SIZE)  # it was written first
        self._tether.send("data", rank, channel, data)
        if not data:
            self._close(stream)
        elif channel in OUTPUTS:
            stream.untaken += len(data)
            if stream.untaken >= WINDOW:
                self._watch(stream)

    def _close(self, stream: Stream) -> None:
        del self._streams[stream.rank, stream.channel]
        self._reactor.unwatch(stream.fd)
        os.close(stream.fd)

    def _report_exits(self) -> None:
        for rank, process in list(self._running.items()):
            # Not reaped yet, so that the launcher can still have its process group killed.
            if child := os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                del self._running[rank]
                for channel in (*OUTPUTS, "stacks", "control", "pmi"):
                    self._read(rank, channel, DRAIN_SIZE)
                exited = child.si_code == os.CLD_EXITED
                self._tether.send("exited", rank, child.si_status if exited else -child.si_status)
