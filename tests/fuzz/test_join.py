"""``Comm.Join`` goes on only with another port's name. No port is opened, and none is dialled."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

import aiompi as MPI
from aiompi.dynamic import join
from aiompi.dynamic.ports import parse_port_name

from .fuzzing import case, covers, damaged, mistyped, seeds

OURS = "aiompi://127.0.0.1:5000/" + "a" * 32


def greeting(name):
    data = name.encode(errors="surrogateescape")
    return join.GREETING + len(data).to_bytes(2) + data


@pytest.fixture
def answer(monkeypatch):
    """Gives the port that Join goes on with, once the other end has sent ``data``."""

    async def meet(name):
        return SimpleNamespace(name=name, Revoke=lambda: None)

    async def answer(data, *, closes):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            theirs.sendall(data)
            if closes:
                theirs.shutdown(socket.SHUT_WR)
            try:
                async with asyncio.timeout(30):
                    return (await join._join(ours.fileno())).name
            finally:
                assert not ports

    ports = []
    monkeypatch.setattr(join, "Open_port", lambda _: ports.append(OURS) or OURS)
    monkeypatch.setattr(join, "Close_port", ports.remove)
    monkeypatch.setattr(join, "COMM_SELF", SimpleNamespace(Accept=meet, Connect=meet))
    return answer


async def test_a_greeting_names_a_port_with_its_secret_or_is_refused(answer):
    outcomes = set()
    for seed in seeds(600):
        with case(seed) as draw:
            name = draw.choice(["aiompi://127.0.0.1:4000/", "aiompi://[::1],b:6000/"]) + "b" * 32
            if draw.random() < 0.5:
                data = damaged(draw, greeting(name))
            else:
                data = greeting(name := mistyped(draw, name))
            try:
                chosen = await answer(data + join.SUCCEEDED, closes=True)
            except MPI.MPIError as error:
                assert error.Get_error_class() == MPI.ERR_PORT  # noqa: PT017
                words = "closed", "other data", "malformed", "failed"
                outcomes.add(next(word for word in words if word in str(error)))
            else:
                theirs = data[len(join.GREETING) + 2 :][: int.from_bytes(data[12:14])].decode()
                assert parse_port_name(theirs, "")[2]
                assert chosen == max(OURS, theirs)
                outcomes.add("accepts" if chosen == OURS else "connects")
    assert covers(outcomes, "accepts", "connects", "closed", "other data", "malformed")


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"ok\n", "other data"),
        (greeting(""), "malformed"),
        (greeting("aiompi://127.0.0.1:6000"), "malformed"),
        (greeting(OURS), "sends back"),
    ],
)
async def test_a_wrong_greeting_is_refused_though_the_socket_stays_open(answer, data, said):
    with pytest.raises(MPI.MPIError, match=said):
        await answer(data, closes=False)
