"""The launcher's view of a rank on another host, which it reaches through the tree of agents."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi._util.framing import MessageDecoder
from aiompi.bootstrap.pmi import LineDecoder
from aiompi.launch.agent_tree import AgentTree
from aiompi.launch.process import without_our_frames


class RemoteRankSocket:
    """One of a rank's sockets, reached through its agent."""

    def __init__(
        self,
        process: "RemoteProcess",
        channel: str,
        decoder: LineDecoder | MessageDecoder,
        on_message: Callable[[Any], None],
    ) -> None:
        self.send = partial(process.send, channel)
        self._decoder = decoder
        self._on_message = on_message
        process.readers[channel] = self._on_data

    def receive(self) -> None:
        """Do nothing: the agent has already sent the rank's messages in the right order."""

    def _on_data(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            self._on_message(message)


class RemoteProcess:
    """A rank that an agent has started."""

    on_exit: Callable[[int], None]

    def __init__(self, tree: AgentTree, host: str, number: int) -> None:
        self._tree = tree
        self.host = host
        self.number = number
        self.returncode: int | None = None
        self.on_loss: Callable[[str], None] = lambda problem: None
        self._stacks = bytearray()
        self.readers: dict[str, Callable[[bytes], None]] = {"stacks": self._stacks.extend}
        """The callback for each channel's bytes."""

    def send(self, channel: str, data: bytes) -> None:
        """Write to one of the rank's channels."""
        self._tree.send("data", self.number, channel, data)

    def open_socket(
        self, channel: str, decoder: LineDecoder | MessageDecoder, on_message: Callable[[Any], None]
    ) -> RemoteRankSocket:
        """Pass each message on one of the rank's channels to ``on_message``."""
        return RemoteRankSocket(self, channel, decoder, on_message)

    def acknowledge(self, channel: str, count: int) -> None:
        """Let the agent read ``count`` more bytes of the rank's output."""
        self._tree.send("ack", self.number, channel, count)

    def signal(self, number: int, *, group: bool = False) -> None:
        """Signal the rank alone, if it still runs."""
        if self.returncode is None:
            self._tree.send("signal", self.number, number, group)

    def signal_group(self, number: int) -> None:
        """Signal the rank and its children, if it has not been reaped."""
        self.signal(number, group=True)

    def reap(self, code: int) -> None:
        """Have the rank collected, which has exited with ``code``."""
        self.returncode = code
        self._tree.send("reap", self.number)

    def read_stacks(self) -> str:
        """What the rank's fault handler has written since the last call, without our own frames."""
        text = self._stacks.decode(errors="replace")
        self._stacks.clear()
        return without_our_frames(text)
