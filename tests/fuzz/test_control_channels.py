"""A bad message to a relay, an agent or the rendezvous server ends at most its own connection.

No process is started or signalled, and every connection is a socket pair.
"""

import contextlib
import os
import socket
from types import SimpleNamespace

import pytest

from aiompi._util.framing import HEADER, FramingError, MessageDecoder, decode_body, encode_message
from aiompi.launch import agent, agent_tree, relay, rendezvous_server
from aiompi.launch.agent_channel import MAX_MESSAGE_LENGTH, HostAssignment
from aiompi.launch.apps import App, RankSetup
from aiompi.launch.process import RankChannels

from .fuzzing import allocating_at_most, covers, damaged, fuzz, mistyped, pieces, reshaped


def as_received(value):
    return decode_body(encode_message(value)[HEADER.size :])


APP = App(["-m", "json"], [], 4, "", {"NAME": "value"})
JOB = HostAssignment(RankSetup([APP]), [0, 1], 4, {"pmi": "a", "second_pmi": "b"}, False, 30.0)
START = as_received(["start", 0, *JOB])
TREE = agent_tree.TreeSetup(["no-shell"], 2, 30.0, ".", {}, ["-m", "aiompi.launch"])
SUBTREE = as_received(["subtree", TREE, {"a": [0, 1], "b": [2], "c": [3]}])
TO_AN_AGENT = [
    ["barrier", "pmi"],
    ["data", 0, "stdin", b"text"],
    ["data", 0, "control", b"text"],
    ["keys", "pmi", {"key": "value"}],
    ["ack", 0, "stdout", 4],
    ["exits", [[2, "left"], [3, "died"]]],
    ["signal", 0, 15, False],
    ["reap", 1],
    ["ping"],
]
WATCH = {"kind": "watch", "session": 1, "ranks": [2, 3]}


class Turns:
    """In place of a `Reactor`. Its timers never fire."""

    def __init__(self):
        self.readers = {}

    def watch(self, fd, callback, *, reading=True, writing=False):
        self.unwatch(fd)
        if reading:
            self.readers[fd] = callback

    def unwatch(self, fd):
        self.readers.pop(fd, None)

    def call_later(self, *_):
        pass

    on_signal = call_later

    def bring(self, sock, parts):
        """Send each of ``parts``, and have it handled."""
        for part in parts:
            with contextlib.suppress(ConnectionError):
                sock.sendall(part)
            for fd in list(self.readers):
                if fd in self.readers:
                    self.readers[fd]()


def forged(draw, messages):
    """The bytes of ``messages`` in pieces, with one message changed, repeated or left out."""
    encoded, place = [encode_message(each) for each in messages], draw.randrange(len(messages))
    kind = draw.random()
    if kind < 0.7:
        encoded[place] = encode_message(reshaped(draw, messages[place]))
    elif kind < 0.9:
        encoded[place] = damaged(draw, encoded[place])
    else:
        encoded[place] *= draw.choice([0, 2])
    data = b"".join(encoded)
    return pieces(draw, data) if len(data) < 80 or draw.random() < 0.1 else [data]


def open_pair(stack):
    """Our end of a new connection, and the descriptor of the other."""
    ours, theirs = socket.socketpair()
    return stack.enter_context(ours), theirs.detach()


def is_open(sock):
    """Read all that has come."""
    with contextlib.suppress(ConnectionError):
        try:
            while sock.recv(1 << 16, socket.MSG_DONTWAIT):
                pass
        except BlockingIOError:
            return True
    return False


@pytest.fixture
def run_relay(monkeypatch):
    """Returns whether the relay goes on after ``parts``, and the commands that it would run."""

    def shell(_reactor, command, *_, **__):
        commands.append(command)
        channel = SimpleNamespace(write=len, send=lambda *_: None, heartbeat=float)
        return SimpleNamespace(channel=channel, shorten_timeout=float)

    def run(parts):
        commands.clear()
        with contextlib.ExitStack() as stack:
            parent, fd = open_pair(stack)
            child = relay.Relay(fd, os.dup(fd))
            stack.callback(child._parent.end, "")
            child._reactor.bring(parent, parts)
            return is_open(parent), commands

    commands = []
    monkeypatch.setattr(agent_tree, "RemoteShell", shell)
    monkeypatch.setattr(relay, "Reactor", Turns)
    monkeypatch.setattr(relay, "prepare_descriptors", int)
    return run


def test_a_relay_passes_a_message_on_or_ends_and_says_why(run_relay, capsys):
    def check(draw):
        subtree = SUBTREE
        if draw.random() < 0.1:
            subtree = [*SUBTREE[:2], {"a": [0, 1], mistyped(draw, "b"): [2], "c": [3]}]
        goes_on, commands = run_relay(forged(draw, [subtree, START, *TO_AN_AGENT]))
        assert ("connection to the launcher brought" in capsys.readouterr().err) != goes_on
        for command in commands[1:]:  # the first starts the agent of its own host
            assert not command[-2].startswith("-")
            assert "\0" not in "".join(command)
        return goes_on

    goes_on, commands = run_relay(map(encode_message, [SUBTREE, START, *TO_AN_AGENT]))
    assert (goes_on, len(commands)) == (True, 3)
    assert covers(fuzz(600, check), False, True)


def test_an_agent_starts_only_ranks_of_the_job_that_it_is_given():
    def check(draw):
        with contextlib.ExitStack() as stack:
            parent, fd = open_pair(stack)
            stack.callback(os.close, fd)
            parent.sendall(b"".join(forged(draw, [START])))
            parent.close()
            try:
                job = agent.read_assignment(fd)
            except (FramingError, EOFError) as error:
                return type(error)
        for rank in job.ranks:
            assert type(job.setup.apps[job.setup.appnum(rank)].words[0]) is str
        assert job.timeout > 0
        return HostAssignment

    assert covers(fuzz(800, check), HostAssignment, FramingError, EOFError)


class Process:
    """In place of a `RankProcess`. It fails where the system call would, or would block."""

    def __init__(self, channels, *, exited):
        self.channels, self.exited, self.returncode = channels, exited, None

    def signal(self, number):
        assert 0 < number <= 64

    signal_group = signal

    def reap(self):
        assert self.exited
        assert self.returncode is None
        self.returncode = 0


@pytest.fixture
def start_agent(monkeypatch):
    """An agent of ranks 0 and 1, of which 1 has exited. It gives our ends of their channels."""

    @contextlib.contextmanager
    def start():
        with contextlib.ExitStack() as stack:
            ends, ranks = [], {}
            for rank in JOB.ranks:
                pairs = [open_pair(stack) for _ in RankChannels._fields]
                ours, theirs = (RankChannels(*each) for each in zip(*pairs, strict=True))
                stack.callback(os.close, theirs.liveness_pipe)
                ends.append(ours)
                ranks[rank] = Process(theirs, exited=rank == 1)
            parent, fd = open_pair(stack)
            stdin = agent.RelayedStream(0, "stdin", open_pair(stack)[1])
            child = agent.AgentRelay(fd, os.dup(fd), stdin, ranks, JOB)
            del child._running[1]
            stack.callback(child._channel.end, "")
            stack.callback(lambda: [os.close(each.fd) for each in child._streams.values()])
            yield child._reactor, parent, ends

    monkeypatch.setattr(agent, "Reactor", Turns)
    return start


def test_an_agent_obeys_a_message_or_ends_and_says_why(start_agent, capsys):
    def goes_on_after(parts):
        with start_agent() as (reactor, parent, _):
            reactor.bring(parent, parts)
            goes_on = is_open(parent)
        assert ("connection to the launcher brought" in capsys.readouterr().err) != goes_on
        return goes_on

    assert goes_on_after(map(encode_message, TO_AN_AGENT))
    assert not goes_on_after([encode_message(["reap", 0])])
    assert covers(fuzz(400, lambda draw: goes_on_after(forged(draw, TO_AN_AGENT))), False, True)


def test_a_bad_watch_to_an_agent_ends_only_that_ranks_control_channel(start_agent):
    def check(draw):
        with start_agent() as (reactor, parent, ends):
            reactor.bring(parent, [encode_message(["barrier", "pmi"])])
            reactor.bring(ends[0].control, forged(draw, [WATCH]))
            goes_on = is_open(ends[0].control)
            assert goes_on or b"closed the control channel of rank 0" in parent.recv(1 << 16)
            assert all(map(is_open, [parent, ends[0].pmi, ends[1].control]))
        return goes_on

    assert covers(fuzz(100, check), False, True)


@contextlib.contextmanager
def rendezvous():
    """A server whose four ranks are in their first session. It gives their control channels."""
    with contextlib.ExitStack() as stack:
        server, ends = rendezvous_server.RendezvousServer(reactor := Turns(), 4), {}
        for rank in range(4):
            for channel in "pmi", "control":
                ends[rank, channel], theirs = map(stack.enter_context, socket.socketpair())
                server.admit(theirs, rank, channel, "host")
            ends[rank, "pmi"].sendall(b"cmd=barrier_in\n")
        reactor.bring(ends[0, "pmi"], [b""])
        yield reactor, [ends[rank, "control"] for rank in range(4)]


def test_a_bad_watch_to_the_rendezvous_server_counts_as_that_ranks_death(capsys):
    def check(draw):
        with rendezvous() as (reactor, controls):
            reactor.bring(controls[0], forged(draw, [WATCH]))
            goes_on = is_open(controls[0])
            assert ("closed the control channel of rank 0" in capsys.readouterr().err) != goes_on
            reactor.bring(controls[1], [encode_message(WATCH | {"ranks": [0]})])
            answer = MessageDecoder().feed(controls[1].recv(1 << 16))[-1]
            assert (answer["answer"], answer["exits"]) == (True, [] if goes_on else [[0, "died"]])
        return goes_on

    assert covers(fuzz(400, check), False, True)


def test_a_rank_that_is_watched_again_and_again_is_reported_once():
    with rendezvous() as (reactor, controls):
        leave = encode_message({"kind": "leave", "session": 1, "clean": True})
        reactor.bring(controls[1], [leave])  # every rank hears of the first
        reactor.bring(controls[0], [encode_message(WATCH)] * 3)
        reactor.bring(controls[2], [leave])
        assert MessageDecoder().feed(controls[0].recv(1 << 16))[-1]["exits"] == [[2, "left"]]


def test_messages_past_the_limits_are_refused_at_once(run_relay, start_agent, capsys):
    too_long = HEADER.pack(MAX_MESSAGE_LENGTH + 1)
    with allocating_at_most(1 << 20):
        assert not run_relay([too_long])[0]
        with start_agent() as (reactor, parent, _):
            reactor.bring(parent, [too_long])
            assert not is_open(parent)
        with rendezvous() as (reactor, controls):
            reactor.bring(controls[0], [HEADER.pack(rendezvous_server.MAX_MESSAGE_LENGTH + 1)])
            reactor.bring(controls[1], [encode_message(WATCH | {"ranks": [0] * 5})])
            reactor.bring(controls[2], [encode_message(WATCH | {"ranks": [4]})])
            assert list(map(is_open, controls)) == [False, False, False, True]
    assert capsys.readouterr().err.count("which is too long") == 3
