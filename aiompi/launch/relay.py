"""What the launcher runs on the first host of a subtree. It has no ranks of its own.

It starts that host's agent and the subtree's other hosts, relays their messages, and caches keys.
"""

import os
import signal
from functools import partial
from typing import Any

from aiompi.launch.agent_channel import (
    PMI_CHANNELS,
    AgentMessage,
    ParentChannel,
    bad_message,
    greet,
    has_type,
)
from aiompi.launch.agent_tree import AgentTree, Hosts, TreeSetup
from aiompi.launch.key_store import KeyCache
from aiompi.launch.process import prepare_descriptors
from aiompi.launch.reactor import Reactor


class Relay:
    """Relays between its parent and its children. None of them outlives that connection."""

    _tree: AgentTree

    def __init__(self, reading: int, writing: int) -> None:
        self._reactor = Reactor()
        self._parent = ParentChannel(self._reactor, reading, writing, self._handle)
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

    def _handle(self, message: AgentMessage) -> None:
        """The agents check the rest of what is passed on to them."""
        match message:
            case ["subtree", fields, hosts] if not self._started and _is_subtree(fields, hosts):
                setup = TreeSetup(*fields)
                prepare_descriptors(min(setup.fanout, len(hosts)))
                self._parent.heartbeat(setup.timeout)
                self._tree = AgentTree(self._reactor, setup, lambda each: self._parent.send(*each))
                self._tree.stores, self._started = self._caches, True
                self._tree.start(hosts, local=[next(iter(hosts))])
            case _ if not self._started:
                raise bad_message(message)
            case ["keys", channel, found] if channel in PMI_CHANNELS and has_type(
                found, dict[str, str]
            ):
                self._caches[channel].on_fetched(found)
            case ["barrier", channel] if channel in PMI_CHANNELS:
                self._caches[channel].on_barrier()
                self._tree.broadcast(*message)
            case ["exits", _]:
                self._tree.broadcast(*message)
            case ["signal", int(rank), number, _] if self._tree.reaches(rank):
                self._parent.paused = number == signal.SIGSTOP
                self._tree.send(*message)
            case ["start" | "data" | "ack" | "reap", int(rank), *_] if self._tree.reaches(rank):
                self._tree.send(*message)
            case _:
                raise bad_message(message)


def _is_subtree(fields: Any, hosts: Any) -> bool:
    if not (has_type(fields, TreeSetup) and has_type(hosts, Hosts)):
        return False
    setup = TreeSetup(*fields)
    return (
        bool(setup.rsh and setup.arguments and hosts)
        and setup.fanout > 0
        and setup.timeout > 0
        # The remote shell would take such a name for an option.
        and not any(name.startswith("-") for name in hosts)
        and not any("\0" in word for word in [*setup.rsh, *hosts])
    )


def main() -> None:
    """Serve the parent on standard input and output."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, exit statuses would be lost
    Relay(*greet()).run()
    os._exit(0)


if __name__ == "__main__":
    main()
