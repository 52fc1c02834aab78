"""With default settings, what passes between two hosts is encrypted. Relays watch and change it."""

import json
import sys
from pathlib import Path

import pytest

from ..transports.fabrics import LIBRARY
from .conftest import lack
from .test_hosts import start_pair  # noqa: F401

COMMON = f"""
        import aiompi, asyncio, json
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from relay import Relay, TO_CLIENT, TO_SERVER
        PAYLOAD = b"nobody else may read this"
"""
ON_TCP = {"INTERFACE": "eth0", "TRANSPORTS": "tcp"}
# Each rank's card leads to a relay on its own host. Rank 1 has another for the rendezvous.
JOB = (
    COMMON
    + """
        from aiompi.bootstrap.rendezvous import EnvironmentBootstrap
        from aiompi.transports.tcp.multi_host import MultiHost
        relays, card = {}, MultiHost.card
        def relayed_card(self, port):
            host = card(self, port)["host"]
            if "ranks" not in relays:
                relays["ranks"] = Relay((host, port), host)
            return card(self, relays["ranks"].address[1])
        async def find_server(self):
            relays["rendezvous"] = Relay(self._given[:2])
            return self._given._replace(host="127.0.0.1", port=relays["rendezvous"].address[1])
        MultiHost.card = relayed_card
        if rank == 1:
            EnvironmentBootstrap.find_server = find_server
"""
)


@pytest.mark.parametrize("tls", ["", "off"], ids=["default", "off"])
def test_ranks_and_the_rendezvous_show_nothing_unless_tls_is_off(start_pair, tls):  # noqa: F811
    source = (
        JOB
        + """
        async def main(comm):
            for count in 1, 100_000:
                assert await comm.allgather(PAYLOAD * count) == [PAYLOAD * count] * 2
            shown = await comm.allreduce(relays["ranks"].shows(PAYLOAD), aiompi.LOR)
            assert await comm.allreduce(sum(map(len, relays["ranks"].seen))) > 5_000_000
            if rank == 1:
                assert len(relays["rendezvous"].seen[TO_SERVER]) > 500
                print(json.dumps([bool(shown), relays["rendezvous"].shows(b"cmd=")]))
        aiompi.run(main)
    """
    )
    jobs = [job.finish() for job in start_pair(source, TLS=tls, **ON_TCP)]
    assert [(job.returncode, job.err) for job in jobs] == [(0, "")] * 2
    assert json.loads(jobs[1].out) == [tls == "off"] * 2


def test_a_changed_byte_between_ranks_is_never_decoded(start_pair):  # noqa: F811
    source = (
        JOB
        + """
        class Decoded:
            def __reduce__(self):
                return print, ("decoded", PAYLOAD * 10)
        async def main(comm):
            await (comm.send(None, 1) if rank == 0 else comm.recv(source=0))
            if rank == 1:
                relays["ranks"].change_next(TO_SERVER, 200)
                await comm.send(None, 0)
            try:
                await comm.recv(source=1 - rank)
                await comm.ssend(Decoded(), 1)
            except aiompi.ProcFailedError as error:
                print(error)
        aiompi.run(main)
    """
    )
    jobs = [job.finish() for job in start_pair(source, **ON_TCP)]
    assert "a TLS record was altered on the way" in jobs[1].out, jobs[1].err
    assert "decoded" not in jobs[1].out


def test_the_out_of_band_connection_of_libfabric_is_encrypted(start_pair):  # noqa: F811
    if not LIBRARY.exists():
        lack("libfabric")
    source = (
        JOB
        + r"""
        from aiompi.comm.base import current_rank
        async def main(comm):
            await comm.barrier()
            (vc,) = current_rank().connections.transports["ofi"].connections.values()
            seen = b"".join(await comm.allgather(b"".join(relays["ranks"].seen)))
            print(b"\x17\x03\x03" in seen, vc.token.to_bytes(8, sys.byteorder) in seen)
        aiompi.run(main)
    """
    )
    for job in start_pair(source, INTERFACE="eth0", TRANSPORTS="ofi"):
        assert (job.finish().returncode, job.out) == (0, "True False\n"), job.err


def test_a_service_is_encrypted_and_refuses_a_client_without_tls(launcher, network):
    program = launcher.write(
        COMMON
        + """
        from aiompi.runtime.client_server import Rejected, connect, listen
        async def server():
            listener = await listen("10.77.0.2:7000", b"secret")
            print("listening")
            comm = (await listener.accept()).comm
            await comm.send(await comm.recv(), 0)
            try:
                print(await comm.recv(source=0))
            except aiompi.ProcFailedError as error:
                print(error)
        async def client():
            relay = Relay(("10.77.0.2", 7000))
            address = "127.0.0.1:%d" % relay.address[1]
            os.environ["AIOMPI_TLS"] = "off"
            try:
                await connect(address, b"secret")
            except Rejected as error:
                print(error)
            del os.environ["AIOMPI_TLS"]
            connection = await connect(address, b"secret")
            print(await connection.comm.sendrecv(PAYLOAD, 0) == PAYLOAD, relay.shows(PAYLOAD))
            relay.change_next(TO_SERVER, 30)
            await connection.comm.send(PAYLOAD, 0)
            await connection.close()
        asyncio.run(globals()[sys.argv[1]]())
    """
    )

    def start(host, side):
        return launcher.start_command(*network.on(host), sys.executable, "-u", program, side)

    server = start("b", "server")
    server.read_until("listening")
    client = start("a", "client").finish()
    assert client.returncode == 0, client.err
    refusal, outcome = client.out.splitlines()
    assert "this side has AIOMPI_TLS=off, and the other side requires TLS" in refusal
    assert outcome == "True False"
    assert "a TLS record was altered on the way" in server.finish().out
    assert "the other side has AIOMPI_TLS=off" in server.err
