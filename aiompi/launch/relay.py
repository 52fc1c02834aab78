"""What the launcher runs on the first host of a subtree. It has no ranks of its own.

It starts that host's agent and the subtree's other hosts, relays their messages, and caches keys.
"""

import os
import signal
from functools import partial

from aiompi._util.framing import MessageDecoder
from aiompi.launch.agent_channel import PMI_CHANNELS, AgentChannel, AgentMessage, greet
from aiompi.launch.agent_tree import AgentTree, TreeSetup
from aiompi.launch.key_store import KeyCache
from aiompi.launch.process import prepare_descriptors
from aiompi.launch.reactor import Reactor


class Relay:
    """Relays between its parent and its children. None of them outlives that connection."""

    _tree: AgentTree

    def __init__(self, reading: int, writing: int) -> None:
        self._reactor = Reactor()
        self._parent = AgentChannel(self._reactor, reading, writing, self._on_data, lambda _: None)
        self._decoder = MessageDecoder()
        self._caches = {
            channel: KeyCache(partial(self._parent.send, "get", channel))
            for channel in PMI_CHANNELS
        }
        self._started = False

    def run(self) -> None:
        """Relay until the parent disconnects or is lost."""
        self._reactor.run_until(lambda: not self._parent.open)
        if self._started:
            self._tree.disconnect()

    def _on_data(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            self._handle(message)

    def _handle(self, message: AgentMessage) -> None:
        match message:
            case ["subtree", fields, hosts]:
                setup = TreeSetup(*fields)
                prepare_descriptors(setup.fanout)
                self._parent.heartbeat(setup.timeout)
                self._tree = AgentTree(self._reactor, setup, lambda each: self._parent.send(*each))
                self._tree.stores, self._started = self._caches, True
                self._tree.start(hosts, local=[next(iter(hosts))])
            case ["keys", channel, found]:
                self._caches[channel].on_fetched(found)
            case ["barrier", channel]:
                self._caches[channel].on_barrier()
                self._tree.broadcast(*message)
            case ["exits", _]:
                self._tree.broadcast(*message)
            case ["signal", _, number, _]:
                self._parent.paused = number == signal.SIGSTOP
                self._tree.send(*message)
            case [_, _, *_]:
                self._tree.send(*message)


def main() -> None:
    """Serve the parent on standard input and output."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, exit statuses would be lost
    Relay(*greet()).run()
    os._exit(0)


if __name__ == "__main__":
    main()
