"""The children of the launcher or of a relay, in the tree that reaches a job's hosts.

Up to ``fanout`` hosts each get an agent directly. More are divided into that many subtrees, and the
first host of each gets a relay (`aiompi.launch.relay`), which does the same with the others.
"""

import json
import shlex
import signal
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from aiompi._util.framing import encode_message
from aiompi.launch.agent_channel import BOOT, AgentMessage
from aiompi.launch.hosts import login_command
from aiompi.launch.key_store import KeyStore
from aiompi.launch.process import RankChannels
from aiompi.launch.reactor import Reactor
from aiompi.launch.remote_shell import KILL_TIME, RemoteShell

DISCONNECT_TIME = 2.0
"""How long the children get to disconnect once the job is over."""

Hosts = dict[str, list[int]]
"""The ranks of each host."""


class TreeSetup(NamedTuple):
    """How the agents and relays of a job are started."""

    rsh: list[str]
    fanout: int
    timeout: float
    directory: str
    environment: dict[str, str]
    arguments: list[str]
    """Python's, of which the last ends in the name of the package ``aiompi.launch``."""


class Subtree:
    """One child, on host ``head``, and the ``hosts`` that are reached through it."""

    shell: RemoteShell

    def __init__(self, hosts: Hosts) -> None:
        self.head = next(iter(hosts))
        self.hosts = hosts
        self.has_relay = len(hosts) > 1


def _are_texts(items: list[object]) -> bool:
    return all(type(each) is str for each in items)


class AgentTree:
    """Starts the children, routes messages to them, and stores and looks up their keys.

    Their messages, except ``get``, go to ``on_message``, as do ``ready`` and ``lost`` for the
    children themselves.
    """

    def __init__(
        self, reactor: Reactor, setup: TreeSetup, on_message: Callable[[AgentMessage], None]
    ) -> None:
        self.stores: Mapping[str, KeyStore] = {}
        """For each PMI channel."""
        self.heads: set[str] = set()
        """The hosts on which this process has started a child, or tried to."""
        self._reactor = reactor
        self._setup = setup
        self._on_message = on_message
        self._children: list[Subtree] = []
        self._routes: dict[int, Subtree] = {}

    def start(self, hosts: Hosts, local: list[str]) -> None:
        """Start an agent on each of ``hosts``. The names in ``local`` stand for this one."""
        others = [name for name in hosts if name not in local]
        for name in local:
            self.start_subtree({name: hosts[name]}, login=False)
        count = min(self._setup.fanout, len(others))
        for index in range(count):
            names = others[index * len(others) // count : (index + 1) * len(others) // count]
            self.start_subtree({name: hosts[name] for name in names})

    def start_subtree(self, hosts: Hosts, *, login: bool = True) -> None:
        """Start one child, on the first of ``hosts``."""
        child, setup = Subtree(hosts), self._setup
        self.heads.add(child.head)
        command = [sys.executable, "-c", BOOT]
        if login:
            command = [*login_command(setup.rsh, child.head), "exec " + shlex.join(command)]
        try:
            child.shell = RemoteShell(
                self._reactor,
                command,
                setup.timeout,
                on_greeting=partial(self._on_greeting, child),
                on_message=partial(self._on_child_message, child),
                on_end=partial(self._on_end, child),
            )
        except OSError as error:
            problem = f"can't run {command[0]!r} to reach host {child.head}: {error.strerror}"
            self._on_end(child, problem)
            return
        self._children.append(child)
        self._routes.update({rank: child for ranks in hosts.values() for rank in ranks})
        *flags, package = setup.arguments
        # On its input, since every user of either host can read a command line.
        boot = {
            "directory": setup.directory,
            "environment": setup.environment,
            "arguments": [*flags, package + (".relay" if child.has_relay else ".agent")],
        }
        child.shell.channel.write(json.dumps(boot).encode() + b"\n")

    def reaches(self, rank: int) -> bool:
        """Whether ``rank`` is on a host of this tree."""
        return rank in self._routes

    def send(self, kind: str, rank: int, *fields: object) -> None:
        """Send a message to the agent of ``rank``."""
        child = self._routes[rank]
        child.shell.channel.send(kind, rank, *fields)
        if kind == "start" and not child.has_relay:
            child.shell.channel.heartbeat(self._setup.timeout)
        elif kind == "signal" and fields == (signal.SIGKILL, False):
            # A relay gets longer, so that it can say which of its hosts is silent.
            child.shell.shorten_timeout(2 * KILL_TIME if child.has_relay else KILL_TIME)

    def broadcast(self, *message: object) -> None:
        """Send a message to every agent."""
        data = encode_message(message)
        for child in self._children:
            child.shell.channel.write(data)

    def disconnect(self) -> None:
        """End every child, and wait until no remote shell is left."""
        self._on_message = lambda message: None
        shells = [child.shell for child in self._children]

        def give_up() -> None:
            for shell in shells:
                shell.channel.end("the job is over")

        for shell in shells:
            if shell.greeted:
                shell.channel.finish()
            else:
                shell.channel.end("the job is over")
        self._reactor.call_later(DISCONNECT_TIME, give_up)
        self._reactor.run_until(lambda: all(shell.ended for shell in shells))

    def _on_greeting(self, child: Subtree) -> None:
        if child.has_relay:
            child.shell.channel.send("subtree", self._setup, child.hosts)
            child.shell.channel.heartbeat(self._setup.timeout)
        else:
            self._on_message(["ready", child.head])

    def _on_child_message(self, child: Subtree, message: AgentMessage) -> None:
        match message:
            case ["data", int(rank), str(channel), bytes()] if (
                self._routes.get(rank) is child and channel in RankChannels._fields
            ):
                self._on_message(message)
            case ["ack", int(rank), str(), int()] | ["exited", int(rank), int()] if (
                self._routes.get(rank) is child
            ):
                self._on_message(message)
            case ["ready", str(name)] if name in child.hosts:
                self._on_message(message)
            case ["get", str(channel), list(keys)] if channel in self.stores and _are_texts(keys):
                answer = partial(child.shell.channel.send, "keys", channel)
                self.stores[channel].look_up(keys, answer)
            case ["put", str(channel), str(key), str(value)] if channel in self.stores:
                self.stores[channel].put(key, value)
                self._on_message(message)
            case ["lost", str(), list(names), str()] if _are_texts(
                names
            ) and child.hosts.keys() >= set(names):
                for name in set(names):
                    del child.hosts[name]
                self._on_message(message)
            case ["ping"]:
                pass
            case _:
                child.shell.channel.end("something other than the agent wrote to its output")

    def _on_end(self, child: Subtree, problem: str) -> None:
        if child.hosts:
            self._on_message(["lost", child.head, list(child.hosts), problem])
