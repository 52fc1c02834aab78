"""TLS on ports and in a rendezvous, over loopback. ``tests/cluster`` has it between two hosts."""

import asyncio
import contextlib
import datetime
import re
import ssl
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

import aiompi as MPI
from aiompi._util import tls
from aiompi._util.handshake import CLAIM, GREETING, REJECTION, load_tls
from aiompi.bootstrap.rendezvous import RendezvousAddress, RendezvousClient
from aiompi.config import Settings
from aiompi.dynamic import ports
from aiompi.dynamic.port_connection import PortConnectionError, PortRejected
from aiompi.runtime.client_server import connect, listen

from ..bootstrap.test_rendezvous import SECRET as JOB_SECRET
from ..bootstrap.test_rendezvous import port, start  # noqa: F401
from ..relay import TO_CLIENT, TO_SERVER, Relay, TerminatingRelay

SECRET = b"a secret for the tests"
ALWAYS = Settings(tls="always")
PAYLOAD = "nobody else may read this"


@contextlib.asynccontextmanager
async def open_port(make_relay=Relay):
    """A port that requires TLS, a relay to it, and the queue of the port's clients."""
    sock, clients = ports.listen_on(["127.0.0.1"], 0)[0], asyncio.Queue()
    with (
        contextlib.closing(ports.PortListener(sock, "test", SECRET, ALWAYS, clients.put_nowait)),
        contextlib.closing(make_relay(sock.getsockname())) as relay,
    ):
        async with asyncio.timeout(30):
            yield relay, clients


def call(relay, settings=ALWAYS):
    return ports.connect_to_port([relay.address[0]], relay.address[1], SECRET, settings)


async def test_a_port_hides_its_messages_and_notices_a_changed_byte():
    async with open_port() as (relay, clients):
        with (
            contextlib.closing(await call(relay)) as client,
            contextlib.closing(await clients.get()) as server,
        ):
            messages = [PAYLOAD, [PAYLOAD] * 300_000, None]  # more than the sockets hold
            for message in messages:
                client.send(message)
            assert [await server.receive() for _ in messages] == messages
            relay.change_next(TO_CLIENT, 10)
            server.send(PAYLOAD)
            with pytest.raises(PortConnectionError, match="a TLS record was altered"):
                await client.receive()
        assert not relay.shows(PAYLOAD.encode())


def test_a_binding_that_lacks_a_name_is_reported_when_tls_loads(monkeypatch):
    sources = [Path(MPI.__file__).with_name(each) for each in ("_util", "leaf")]
    text = (sources[0] / "tls.py").read_text() + (sources[1] / "openssl.py").read_text()
    used = set(re.findall(r'(?:\blib\.|find\(")(\w+)', text))
    assert used == set(tls.NEEDED.split())
    older = SimpleNamespace(**dict.fromkeys(used - {"SSL_read"}))
    monkeypatch.setattr(tls._openssl, "lib", older)
    monkeypatch.delitem(sys.modules, tls.__name__)
    with pytest.raises(ImportError, match=r"cryptography .* lacks SSL_read.* AIOMPI_TLS=off"):
        load_tls.__wrapped__()


async def test_a_port_names_the_setting_that_conflicts(caplog):
    async with open_port() as (relay, clients):
        with pytest.raises(PortRejected, match="this side has AIOMPI_TLS=off"):
            await call(relay, Settings(tls="off"))
        (await call(relay)).close()
        (await clients.get()).close()
        assert "dropped a client: the other side has AIOMPI_TLS=off" in caplog.text


async def test_a_relay_with_a_certificate_of_its_own_is_refused(tmp_path):
    key, name = ed25519.Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=aiompi")
    dates = datetime.datetime(2000, 1, 1), datetime.datetime(2999, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(key, None)
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    (tmp_path / "relay.pem").write_bytes(certificate.public_bytes(pem) + private)
    contexts = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    contexts[0].load_cert_chain(tmp_path / "relay.pem")
    contexts[1].check_hostname, contexts[1].verify_mode = False, ssl.CERT_NONE

    async with open_port(lambda to: TerminatingRelay(to, *contexts, GREETING.size)) as opened:
        relay, clients = opened
        with pytest.raises(PortRejected, match="the secret is not that port's"):
            await call(relay)
        assert clients.empty()
    assert relay.versions == ["TLSv1.3", "TLSv1.3"]
    assert (len(relay.seen[TO_SERVER]), relay.seen[TO_CLIENT]) == (CLAIM.size - 1, REJECTION)


async def test_a_connection_to_a_listener_goes_on_with_the_ports_tls(monkeypatch):
    monkeypatch.setenv("AIOMPI_TLS", "always")
    monkeypatch.setenv("AIOMPI_TRANSPORTS", "tcp")
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(contextlib.closing(await listen("127.0.0.1:0", SECRET)))
        relay = Relay(("127.0.0.1", int(listener.address.partition(":")[2])))
        stack.callback(relay.close)
        async with asyncio.timeout(30):
            client = await connect(f"127.0.0.1:{relay.address[1]}", SECRET)
            stack.callback(client.abort)
            server = await listener.accept()
            stack.callback(server.abort)
            await client.comm.send(PAYLOAD, 0)
            assert await server.comm.recv() == PAYLOAD
            relay.change_next(TO_SERVER, 20)
            await client.comm.send(PAYLOAD, 0)
            with pytest.raises(MPI.ProcFailedError, match="a TLS record was altered"):
                await server.comm.recv(source=0)
    assert not relay.shows(PAYLOAD.encode())
    assert not relay.shows(b"aiompi-vc")


async def test_a_job_forms_and_restarts_its_transports_with_tls(launcher, start, port):  # noqa: F811
    launcher.write("""
        import aiompi, numpy
        from aiompi.comm.base import current_rank
        async def main(comm):
            for _ in range(2):
                async with aiompi.checkpoint():
                    pass
                assert (await comm.allreduce(numpy.ones(100_000)) == 2).all()
                (vc,) = current_rank().connections.transports["tcp"].connections
            channels = aiompi.bootstrap.current()._channels
            print(*(type(sock).__name__ for sock in [vc.sock, *channels]))
            await comm.barrier()
        aiompi.run(main)
    """)
    first = start(0, 2, TLS="always", TRANSPORTS="tcp")
    address = RendezvousAddress("127.0.0.1", port, JOB_SECRET)
    with pytest.raises(MPI.MPIError, match="this side has AIOMPI_TLS=off"):
        await RendezvousClient(address, 1, 2, Settings(join_timeout=30, tls="off")).open("pmi")
    for job in start(1, 2, TLS="always", TRANSPORTS="tcp"), first:
        assert (job.finish().returncode, job.out) == (0, "TlsSocket TlsSocket TlsSocket\n"), job.err
    assert "dropped a rank: the other side has AIOMPI_TLS=off" in first.err


def test_a_job_on_one_host_loads_no_tls(launcher):
    source = """
        import aiompi
        await aiompi.COMM_WORLD.barrier()
        print([name for name in sys.modules if "tls" in name or "cryptography" in name])
    """
    job = launcher.run("-n", "2", "--transport", "tcp", source=source, env={"AIOMPI_TLS": "auto"})
    assert (job.returncode, job.out) == (0, "[]\n[]\n"), job.err
