"""The PMI-1 server, without sockets."""

import pytest

from aiompi.bootstrap.pmi import decode_pmi
from aiompi.launch.pmi_server import PmiServer


class Harness:
    def __init__(self):
        self.replies, self.events = {}, []
        self.server = PmiServer(
            "job",
            2,
            send=lambda rank, line: self.replies.update({rank: decode_pmi(line)}),
            on_barrier=lambda: self.events.append("barrier"),
            on_abort=lambda rank, status: self.events.append((rank, status)),
        )

    def ask(self, rank, line):
        self.server.handle(rank, line.encode())
        return self.replies.pop(rank, None)


@pytest.fixture
def pmi():
    return Harness()


def test_a_value_that_was_put_can_be_got(pmi):
    assert pmi.ask(0, "cmd=put kvsname=job key=k value=a=b")["rc"] == "0"
    assert pmi.ask(1, "cmd=get kvsname=job key=k")["value"] == "a=b"


@pytest.mark.parametrize("line", ["cmd=get key=absent", "cmd=put", "cmd=abort exitcode=x", "", "?"])
def test_a_bad_request_is_refused_at_once(pmi, line):
    assert pmi.ask(0, line)["rc"] == "1"


def test_the_barrier_opens_when_all_are_in(pmi):
    assert pmi.ask(0, "cmd=barrier_in") is None
    assert pmi.ask(1, "cmd=barrier_in") == pmi.replies[0] == {"cmd": "barrier_out", "rc": "0"}
    assert pmi.events == ["barrier"]


def test_a_cancelled_barrier_is_answered_once_and_no_longer_counts(pmi):
    pmi.ask(0, "cmd=barrier_in")
    assert pmi.ask(0, "cmd=barrier_cancel")["rc"] == "1"
    assert pmi.ask(0, "cmd=barrier_cancel") is None
    assert pmi.ask(1, "cmd=barrier_in") is None


def test_an_ended_rank_fails_this_barrier_and_all_later_ones(pmi):
    pmi.ask(0, "cmd=barrier_in")
    pmi.server.end(1, died=True)
    assert pmi.replies.pop(0)["died"] == pmi.ask(0, "cmd=barrier_in")["died"] == "1"


def test_abort_has_no_reply(pmi):
    assert pmi.ask(1, "cmd=abort exitcode=7 message=why") is None
    assert pmi.events == [(1, 7)]
