"""Damaged host files, and damaged messages in the tree of agents, give an error that says so."""

from types import SimpleNamespace

import pytest

from aiompi.errors import ArgumentValueError
from aiompi.launch import agent_tree, binding, hosts, options
from aiompi.launch.key_store import KeyStore

from .fuzzing import allocating_at_most, covers, damaged, fuzz, mistyped, reshaped

HOST_FILE = """\
a slots=4  # a comment
b:4:mlx5_0
me@c slots=2 max_slots=8 port=2222
r[1-2]n[01-04,07] 8
^r1n03
[fd00::4]:2
d 2 all.q@d UNDEFINED
"""


def test_a_host_file_places_every_rank_or_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(hosts, "MOST_RANKS", 1000)
    path = tmp_path / "hosts"

    def check(draw):
        if draw.random() < 0.3:
            path.write_bytes(damaged(draw, HOST_FILE.encode()))
        else:
            path.write_text(mistyped(draw, HOST_FILE), errors="surrogateescape")
        try:
            entries = hosts.read_file(str(path))
        except ArgumentValueError as error:
            assert str(path) in str(error)  # noqa: PT017
            return "refused"
        placed = hosts.place(entries, 4, by_node=draw.random() < 0.5)
        assert len(placed) == 4
        for entry in entries:
            assert not hosts.login_command(["ssh"], entry.host)[-1].startswith("-")
        return "placed"

    assert covers(fuzz(400, check), "placed", "refused")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--hostfile", "/dev/zero"], "line 1: not UTF-8"),
        (["--hostfile", "long"], "line 1 .*longer than"),
        (["--hosts", ",".join(["n[1-900]"] * 500)], "more than 1000 hosts"),
        (["-n", "9" * 12], "starts at most"),
        (["-ppn", "9" * 12], "starts at most"),
        (["-n", "600000", "-m", "json", ":", "-n", "600000"], "starts at most"),
    ],
)
def test_a_job_past_a_limit_is_refused_at_once(monkeypatch, tmp_path, arguments, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long").write_text("a" * 2 * hosts.LONGEST_LINE)
    monkeypatch.setattr(hosts, "MOST_RANKS", 1000)
    with allocating_at_most(8 << 20), pytest.raises(ArgumentValueError, match=said):
        options.parse([*arguments, "-m", "json"], {})


def test_a_binding_gives_each_rank_some_allowed_cpus_or_is_refused():
    topology = binding.Topology({0, 1})

    def check(draw):
        texts, place = ["core:2", "ppr:2:socket:PE=2"], draw.randrange(2)
        texts[place] = mistyped(draw, texts[place])
        try:
            found = binding.bindings(topology, 3, *texts)
        except ValueError as error:
            assert "such as core:2" in str(error)  # noqa: PT017
            return "refused"
        assert all(cpus and cpus <= {0, 1} for cpus in found or ())
        return "bound"

    assert covers(fuzz(200, check), "bound", "refused")


FROM_A_RELAY = [
    ["ready", "a"],
    ["data", 0, "stdout", b"text"],
    ["ack", 1, "stdin", 4],
    ["put", "pmi", "key", "value"],
    ["get", "pmi", ["key"]],
    ["exited", 0, -9],
    ["ping"],
    ["lost", "b", ["b"], "why"],
]


def test_a_relay_is_heard_only_about_its_own_ranks_and_hosts(monkeypatch):
    """No remote shell is started."""

    def shell(*_, on_message, **__):
        def end(reason):
            channel.open, channel.reason = False, reason

        channel = SimpleNamespace(open=True, write=len, send=lambda *_: None, end=end)
        shells.append(SimpleNamespace(channel=channel, on_message=on_message))
        return shells[-1]

    def heard(messages):
        passed = []
        setup = agent_tree.TreeSetup(["ssh"], 2, 1, ".", {}, ["-m", "aiompi.launch"])
        tree = agent_tree.AgentTree(None, setup, passed.append)
        tree.stores = {"pmi": KeyStore()}
        tree.start({"a": [0], "b": [1], "c": [2], "d": [3]}, local=[])
        for message in messages:
            if shells[-2].channel.open:
                shells[-2].on_message(message)
        return passed, shells[-2].channel

    def check(draw):
        messages = FROM_A_RELAY.copy()
        place = draw.randrange(len(messages))
        messages[place] = reshaped(draw, messages[place])
        passed, channel = heard(messages)
        for kind, *fields in passed:
            sound = next(each[1:] for each in FROM_A_RELAY if each[0] == kind)
            assert all(isinstance(x, type(y)) for x, y in zip(fields, sound, strict=True))
            about = fields[1] if kind == "lost" else [] if kind == "put" else fields[:1]
            assert set(about) <= {0, 1, "a", "b"}
            assert kind != "data" or fields[1] == "stdout"
        return channel.open or channel.reason

    shells = []
    monkeypatch.setattr(agent_tree, "RemoteShell", shell)
    assert heard(FROM_A_RELAY)[0] == [x for x in FROM_A_RELAY if x[0] not in ("get", "ping")]
    assert covers(fuzz(500, check), True, "something other than the agent wrote to its output")
