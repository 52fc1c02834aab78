"""Runs a job on several hosts. No rank starts until every host's agent has answered."""

import os
import signal
import sys
from functools import partial

from aiompi import config
from aiompi.bootstrap.base import RankExit
from aiompi.bootstrap.environment import PLAIN
from aiompi.launch.agent_channel import AgentMessage, HostAssignment
from aiompi.launch.agent_tree import AgentTree, Hosts, TreeSetup
from aiompi.launch.hosts import own_names, process_mapping
from aiompi.launch.options import DEFAULT_FANOUT, RSH_VARIABLE, LaunchOptions
from aiompi.launch.output_files import OutputFile
from aiompi.launch.process import prepare_descriptors
from aiompi.launch.reactor import Reactor
from aiompi.launch.remote import RemoteProcess
from aiompi.launch.supervisor import TIMED_OUT, Supervisor

ALWAYS_PASSED = (config.PREFIX, "PYTHON", "OMP_NUM_THREADS", RSH_VARIABLE)
EXITS_INTERVAL = 0.005
"""The shortest time between two ``exits`` messages, each of which goes to every agent."""


class StartFailure(Exception):
    """The job ends before any rank has started."""

    def __init__(self, status: int, message: str = "") -> None:
        super().__init__(message)
        self.status = status


def run(options: LaunchOptions, files: dict[tuple[int, str], OutputFile]) -> int:
    """Run the job and return its exit status. No remote shell is left when this returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, exit statuses would be lost
    cluster = Cluster(options)
    try:
        cluster.start_agents()
        return cluster.supervise(files)
    except StartFailure as failure:
        if str(failure):
            print(f"aiompi: {failure}", file=sys.stderr)
        return failure.status
    finally:
        cluster.tree.disconnect()


class Cluster:
    """The root of the tree of agents."""

    def __init__(self, options: LaunchOptions) -> None:
        self._options = options
        self._hosts: Hosts = {}
        for rank, name in enumerate(options.hosts):
            self._hosts.setdefault(name, []).append(rank)
        prepare_descriptors(len(self._hosts))
        self._reactor = Reactor()
        self._timeout = config.Settings.from_environment(options.environment).host_timeout
        # A relay's host takes its subtree with it, which a job that survives failures can't afford.
        fanout = len(self._hosts) if options.on_failure == "continue" else DEFAULT_FANOUT
        setup = TreeSetup(
            list(options.rsh),
            options.fanout or fanout,
            self._timeout,
            os.getcwd(),
            _passed_variables(options),
            _python_arguments(),
        )
        self.tree = AgentTree(self._reactor, setup, self._on_message)
        self._processes = [
            RemoteProcess(self.tree, name, rank) for rank, name in enumerate(options.hosts)
        ]
        self._ready: set[str] = set()
        self._failures: list[StartFailure] = []
        self._supervisor: Supervisor | None = None
        self._exits: list[RankExit] = []
        self._exits_are_held = False

    def start_agents(self) -> None:
        """Wait until every host has an agent. Raises `StartFailure`."""
        reactor, limit, failures = self._reactor, self._options.timeout, self._failures

        def waiting() -> str:
            late = ", ".join(name for name in self._hosts if name not in self._ready)
            return f"waiting for {late} to answer"

        def on_timeout() -> None:
            failures.append(StartFailure(TIMED_OUT, f"timed out after {limit:g} s, {waiting()}"))

        for number in (signal.SIGINT, signal.SIGTERM):
            reactor.on_signal(number, partial(failures.append, StartFailure(128 + number)))
        reactor.on_signal(signal.SIGUSR1, lambda: print(f"aiompi: {waiting()}", file=sys.stderr))
        timer = None if limit is None else reactor.call_later(limit, on_timeout)
        here = own_names()
        self.tree.start(self._hosts, local=[name for name in self._hosts if name in here])
        reactor.run_until(lambda: bool(failures) or len(self._ready) == len(self._hosts))
        reactor.cancel(timer)
        if failures:
            raise failures[0]

    def supervise(self, files: dict[tuple[int, str], OutputFile]) -> int:
        """Start the ranks, and return the job's exit status."""
        options, merged = self._options, not files and os.path.sameopenfile(1, 2)
        self._supervisor = Supervisor(options, self._reactor, files, merged=merged)
        table = self._supervisor.ranks
        table.agents = self
        table.pmi.publish_mapping(process_mapping(options.hosts))
        servers = {"pmi": table.pmi, "second_pmi": table.second_pmi}
        self.tree.stores = {channel: server.store for channel, server in servers.items()}
        names = {channel: server.name for channel, server in servers.items()}
        for process in self._processes:
            table.add_remote(process)
        for ranks in self._hosts.values():
            job = HostAssignment(options.setup, ranks, options.ranks, names, merged, self._timeout)
            self.tree.send("start", ranks[0], *job)
        if options.setup.stdin >= 0:
            table.terminal().forward(partial(self._processes[options.setup.stdin].send, "stdin"))
        return self._supervisor.run()

    def on_barrier(self, channel: str) -> None:
        """Tell the agents that all ranks are in a PMI barrier, before any rank is told."""
        self._send_exits()
        self.tree.broadcast("barrier", channel)

    def publish(self, exits: list[RankExit]) -> None:
        """Pass ``exits`` on to the agents, which know whom they concern."""
        self._exits += exits
        if not self._exits_are_held:
            self._send_exits_and_hold()

    def _send_exits_and_hold(self) -> None:
        self._exits_are_held = bool(self._exits)
        if self._exits_are_held:
            self._send_exits()
            self._reactor.call_later(EXITS_INTERVAL, self._send_exits_and_hold)

    def _send_exits(self) -> None:
        if self._exits:
            self.tree.broadcast("exits", self._exits)
            self._exits = []

    def _on_message(self, message: AgentMessage) -> None:
        match message:
            case ["data", rank, channel, data]:
                self._processes[rank].readers[channel](data)
            case ["exited", rank, code]:
                self._processes[rank].on_exit(code)
            case ["ack", _, _, count] if self._supervisor is not None:
                self._supervisor.ranks.terminal().on_ack(count)
            case ["ready", name]:
                self._ready.add(name)
            case ["lost", head, names, problem] if self._supervisor is None:
                self._on_failure_to_start(head, names, problem)
            case ["lost", head, names, problem]:
                for name in names:
                    why = problem if name == head else f"its relay on host {head} is lost"
                    for process in (self._processes[rank] for rank in self._hosts[name]):
                        if process.returncode is None:
                            process.on_loss(why)

    def _on_failure_to_start(self, head: str, names: list[str], problem: str) -> None:
        self._ready.difference_update(names)
        if head not in self.tree.heads and not self._failures:
            # On some clusters the hosts can't log in to one another.
            self.tree.start_subtree({name: self._hosts[name] for name in names})
        else:
            self._failures.append(StartFailure(1, _explain(head, problem)))


def _passed_variables(options: LaunchOptions) -> dict[str, str]:
    return {
        name: value
        for name, value in options.environment.items()
        if name in options.exported or (name.startswith(ALWAYS_PASSED) and name not in PLAIN)
    }


def _python_arguments() -> list[str]:
    """The interpreter's flags as they were typed, which end in ``-m`` and our package."""
    arguments = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    return arguments if arguments[-1].endswith("aiompi.launch") else ["-m", "aiompi.launch"]


def _explain(host: str, problem: str) -> str:
    if problem.startswith("can't run"):
        return f"{problem}; --rsh names the remote shell"
    message = f"can't start on host {host}: {problem}"
    if sys.executable in message:  # the remote shell or Python itself has complained
        message += f"\n  Every host needs {sys.executable}, with aiompi installed."
    return message
