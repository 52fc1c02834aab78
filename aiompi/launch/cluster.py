"""Runs a job on several hosts. No rank starts until every host's agent has answered."""

import json
import os
import shlex
import signal
import sys
from functools import partial

from aiompi import config
from aiompi.bootstrap.environment import PLAIN
from aiompi.launch.agent_channel import BOOT, HostAssignment
from aiompi.launch.hosts import login_command, process_mapping
from aiompi.launch.options import RSH_VARIABLE, LaunchOptions
from aiompi.launch.output_files import OutputFile
from aiompi.launch.process import prepare_descriptors
from aiompi.launch.reactor import Reactor
from aiompi.launch.remote import RemoteHost
from aiompi.launch.supervisor import TIMED_OUT, Supervisor

ALWAYS_PASSED = (config.PREFIX, "PYTHON", "OMP_NUM_THREADS", RSH_VARIABLE)
DISCONNECT_TIME = 2.0
"""How long the agents get to disconnect once the job is over."""


class StartFailure(Exception):
    """The job ends before any rank has started."""

    def __init__(self, status: int, message: str = "") -> None:
        super().__init__(message)
        self.status = status


def run(options: LaunchOptions, files: dict[tuple[int, str], OutputFile]) -> int:
    """Run the job and return its exit status. No remote shell is left when this returns."""
    ranks_by_host: dict[str, list[int]] = {}
    for rank, name in enumerate(options.hosts):
        ranks_by_host.setdefault(name, []).append(rank)
    prepare_descriptors(len(ranks_by_host))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, exit statuses would be lost
    reactor = Reactor()
    timeout = config.Settings.from_environment(options.environment).host_timeout
    hosts: list[RemoteHost] = []
    try:
        for name, ranks in ranks_by_host.items():
            hosts.append(_start_agent(reactor, options, name, ranks))
        _await_agents(reactor, options, hosts, timeout)
        return _supervise(reactor, options, files, hosts, timeout)
    except StartFailure as failure:
        if str(failure):
            print(f"aiompi: {failure}", file=sys.stderr)
        return failure.status
    finally:
        _disconnect(reactor, hosts)


def _start_agent(
    reactor: Reactor, options: LaunchOptions, name: str, ranks: list[int]
) -> RemoteHost:
    command = [sys.executable, "-c", BOOT]
    if name not in ("localhost", os.uname().nodename):
        command = [*login_command(options.rsh, name), "exec " + shlex.join(command)]
    try:
        host = RemoteHost(reactor, name, command, ranks)
    except OSError as error:
        problem = f"can't run {command[0]!r} to reach host {name}: {error.strerror}"
        raise StartFailure(1, f"{problem}; --rsh names the remote shell") from None
    # On its input, since every user of either host can read a command line.
    setup = {
        "directory": os.getcwd(),
        "environment": _passed_variables(options),
        "arguments": _agent_arguments(),
    }
    host.channel.write(json.dumps(setup).encode() + b"\n")
    return host


def _passed_variables(options: LaunchOptions) -> dict[str, str]:
    return {
        name: value
        for name, value in options.environment.items()
        if name in options.exported or (name.startswith(ALWAYS_PASSED) and name not in PLAIN)
    }


def _agent_arguments() -> list[str]:
    """The interpreter's flags as they were typed, which end in ``-m`` and our module."""
    *flags, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if module.endswith("aiompi.launch"):
        return [*flags, f"{module}.agent"]
    return ["-m", "aiompi.launch.agent"]


def _await_agents(
    reactor: Reactor, options: LaunchOptions, hosts: list[RemoteHost], timeout: float
) -> None:
    failures: list[StartFailure] = []

    def on_late() -> None:
        for host in hosts:
            if not host.greeted:
                host.channel.end(f"no answer in {timeout:g} s (AIOMPI_HOST_TIMEOUT)")

    def waiting() -> str:
        late = ", ".join(host.name for host in hosts if not host.greeted)
        return f"waiting for {late} to answer"

    def on_timeout() -> None:
        message = f"timed out after {options.timeout:g} s, {waiting()}"
        failures.append(StartFailure(TIMED_OUT, message))

    def show_waiting() -> None:
        print(f"aiompi: {waiting()}", file=sys.stderr)

    for number in (signal.SIGINT, signal.SIGTERM):
        reactor.on_signal(number, partial(failures.append, StartFailure(128 + number)))
    reactor.on_signal(signal.SIGUSR1, show_waiting)
    timers = [reactor.call_later(timeout, on_late)]
    if options.timeout is not None:
        timers.append(reactor.call_later(options.timeout, on_timeout))
    reactor.run_until(
        lambda: (
            bool(failures)
            or any(host.problem for host in hosts)
            or all(host.greeted and host.channel.open for host in hosts)
        )
    )
    for timer in timers:
        reactor.cancel(timer)
    if failures:
        raise failures[0]
    for host in hosts:
        if host.problem:
            raise StartFailure(1, _explain(host))


def _explain(host: RemoteHost) -> str:
    message = f"can't start on host {host.name}: {host.problem}"
    if sys.executable in message:  # the remote shell or Python itself has complained
        message += f"\n  Every host needs {sys.executable}, with aiompi installed."
    return message


def _supervise(
    reactor: Reactor,
    options: LaunchOptions,
    files: dict[tuple[int, str], OutputFile],
    hosts: list[RemoteHost],
    timeout: float,
) -> int:
    merged = not files and os.path.sameopenfile(1, 2)
    supervisor = Supervisor(options, reactor, files, merged=merged)
    supervisor.ranks.pmi.publish_mapping(process_mapping(options.hosts))
    processes = [process for host in hosts for process in host.processes.values()]
    processes.sort(key=lambda process: process.number)
    for process in processes:
        supervisor.ranks.add_remote(process)
    for host in hosts:
        assignment = HostAssignment(list(options.setup), list(host.processes), merged, timeout)
        host.channel.send("start", *assignment)
        host.channel.heartbeat(timeout)
    if options.setup.stdin >= 0:
        reader, terminal = processes[options.setup.stdin], supervisor.ranks.terminal()
        reader.host.on_input_ack = terminal.on_ack
        terminal.forward(partial(reader.send, "stdin"))
    return supervisor.run()


def _disconnect(reactor: Reactor, hosts: list[RemoteHost]) -> None:
    def give_up() -> None:
        for host in hosts:
            host.channel.end("the job is over")

    for host in hosts:
        if host.greeted:
            host.channel.finish()
        else:
            host.channel.end("the job is over")
    reactor.call_later(DISCONNECT_TIME, give_up)
    reactor.run_until(lambda: all(host.problem for host in hosts))
