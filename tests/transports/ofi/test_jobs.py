"""Whole jobs on libfabric: selection, bad settings, signals, and a peer's death."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import aiompi
from aiompi.config import Settings

from ..fabrics import (
    FULL,
    JOBS,
    LIBRARIES,
    LIBRARY,
    MINIMAL,
    RXM,
    SHRUNK,
    WIDE,
    environment,
    needs_libfabric,
)
from ..rig import needs_leaf
from ..test_selection import EACH_ITS_OWN

pytestmark = needs_libfabric
LARGE = 1 << 20
WAYS = JOBS | {
    "ofi-tagged": environment(ofi_disable="rma"),
    "ofi-minimal": environment(**MINIMAL),
}
if WIDE:
    for name, library in LIBRARIES.items():
        WAYS |= {f"ofi-{name}-{each}": environment(library, each) for each in ("shm", "sockets")}
WAYS_WITH_DEATHS = WAYS if FULL else JOBS
"""Fewer by default, because each test that kills a rank needs new processes."""


def each_of(ways, ranks, **options):
    shrunk = {f"AIOMPI_{name.upper()}": text for name, text in SHRUNK.items()}
    marks = {
        name: pytest.mark.ranks(ranks, transport="ofi", env=shrunk | env, timeout=30, **options)
        for name, env in ways.items()
    }
    return pytest.mark.parametrize("way", [pytest.param(n, marks=m) for n, m in marks.items()])


def remove_segments_of(pid):
    """The "shm" provider leaves its file behind when its process is killed."""
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "/dev/shm/aiompi-" in line:
            Path(line.split()[5]).unlink(missing_ok=True)


@each_of(WAYS, 3)
async def test_every_size_arrives(comm, way):
    right, left = (comm.rank + 1) % 3, (comm.rank - 1) % 3
    sizes = [0, 8, 5000, 16_384, 65_536, 65_537, LARGE + 1]
    for size in sizes:
        data, room = np.random.default_rng(size).integers(0, 250, size, "u1"), np.empty(size, "u1")
        await comm.Sendrecv(data + comm.rank, right, recvbuf=room, source=left)
        assert np.array_equal(room, data + left)
    direct = 0 if way == "ofi-minimal" else 2
    assert aiompi.stats()["ofi.p2p.single_copy_sends"] == direct


@pytest.mark.ranks(2, transport="ofi", env=environment(), timeout=30)
async def test_a_long_get_sees_the_short_put_from_before_a_fence(comm):
    """The put is a request, which the target serves. The provider serves the get."""
    memory, got, seen = np.zeros(LARGE, "u1"), np.zeros(LARGE, "u1"), []
    async with aiompi.Win.Create(memory, comm=comm) as win:
        await win.Fence()
        for value in range(1, 11):
            if comm.rank == 1:
                await asyncio.gather(win.Fence(), comm.send("in the fence", 0))
            else:
                await comm.recv(source=1)
                await win.Put(np.full(1, value, "u1"), 1)
                await win.Fence()
                await win.Get(got, 1)
            await win.Fence()
            seen.append(memory[0] if comm.rank == 1 else got[0])
    assert seen == list(range(1, 11))


@each_of(WAYS_WITH_DEATHS, 2, on_failure="continue")
async def test_a_death_fails_all_that_waits_for_it(comm, way):
    if comm.rank == 1:
        await comm.probe(0)
        remove_segments_of(os.getpid())
        os.kill(os.getpid(), signal.SIGKILL)
    waits = [comm.Recv(bytearray(8), 1), comm.Send(bytes(LARGE), 1)]
    for error in await asyncio.gather(*waits, return_exceptions=True):
        assert isinstance(error, aiompi.ProcFailedError)
    with pytest.raises(aiompi.ProcFailedError, match="rank 1 died"):
        await comm.send("too late", 1)


@needs_leaf
def test_one_job_uses_shm_ofi_and_tcp_at_once(launcher):
    lists = ["shm,ofi,tcp", "shm,tcp", "ofi,tcp", "tcp"]
    job = launcher.run("-n", 4, source=EACH_ITS_OWN.format(lists), env=environment())
    assert (job.returncode, job.err) == (0, "")
    assert job.lines[0] == "0 self shm ofi tcp"
    assert job.lines[2] == "2 ofi tcp self tcp"


@pytest.mark.ranks(2, env=environment())
async def test_a_job_on_one_host_does_not_load_ofi_unasked(comm):
    await comm.barrier()
    assert "libfabric" not in Path("/proc/self/maps").read_text()


SIGNALS = """
    import aiompi, asyncio, ctypes

    def handlers():
        action, found = ctypes.create_string_buffer(256), []
        for number in "INT", "TERM", "SEGV", "BUS", "ILL", "ABRT":
            ctypes.CDLL(None).sigaction(getattr(signal, "SIG" + number), None, action)
            found.append(action.raw[:8])
        return found

    async def main():
        signal.signal(signal.SIGTERM, lambda *_: print("heard"))
        before = handlers()
        async with aiompi.world():
            print(handlers() == before)
            signal.raise_signal(signal.SIGTERM)

    asyncio.run(main())
"""


def test_ofi_keeps_pythons_signal_handlers(launcher):
    """Debian's library takes them as it loads, and the "shm" provider as it opens."""
    job = launcher.run(
        "-n", 1, "--transport", "ofi", source=SIGNALS, env=environment(provider="shm")
    )
    assert (job.returncode, job.lines) == (0, ["True", "heard"])


async def which_transport(comm):
    return comm.transport(0)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LIBFABRIC": "/no/such.so"}, "can't load '/no/such.so'.*set AIOMPI_LIBFABRIC"),
        ({"LIBFABRIC": "libm.so.6"}, "can't load 'libm.so.6'.*fi_version"),
        ({"OFI_PROVIDER": "pigeon"}, rf"tried pigeon \(not in this library.* lists .*{RXM}"),
        ({"OFI_PROVIDER": "udp"}, r"tried udp \(it has no reliable-datagram endpoint"),
        ({"OFI_DISABLE": "rdma"}, "expected any of tagged, multi_recv, rma"),
        ({"OFI_BUFFERS": "1"}, "expected a whole number from 2"),
    ],
)
def test_what_ofi_is_asked_for_by_name_and_lacks_is_an_error(monkeypatch, variables, expected):
    for name, text in ({"TRANSPORTS": "ofi,tcp", "LIBFABRIC": str(LIBRARY)} | variables).items():
        monkeypatch.setenv(f"AIOMPI_{name}", text)
    with pytest.raises(aiompi.MPIError, match=expected):
        aiompi.run(which_transport)


@pytest.mark.parametrize("named", ["ofi", "ofi,tcp"])
def test_without_a_library_the_transport_after_ofi_is_used(monkeypatch, caplog, named):
    from aiompi.transports.ofi import library

    monkeypatch.setattr(library, "SONAME", "libfabric.so.0.0")
    monkeypatch.setattr("aiompi.transports.ofi.endpoint.load", library.load.__wrapped__)
    monkeypatch.delenv("AIOMPI_LIBFABRIC", raising=False)
    monkeypatch.setenv("AIOMPI_TRANSPORTS", named)
    if named == "ofi":
        with pytest.raises(aiompi.MPIError, match=r"'ofi' is not available: can't load 'libfabric"):
            aiompi.run(which_transport)
    else:
        assert aiompi.run(which_transport) == "self"
        assert "using the other transports" in caplog.text


def info(**variables):
    command = [sys.executable, "-m", "aiompi.info"]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=30
    )


def test_info_shows_ofi_providers_and_every_setting_but_no_secret():
    shown = info(AIOMPI_LIBFABRIC=str(LIBRARY), AIOMPI_BUDGET="1K", AIOMPI_SECRET="hunter2" * 4)
    assert (shown.returncode, shown.stderr) == (0, "")
    text = " ".join(shown.stdout.split())
    assert text.startswith(f"aiompi {aiompi.__version__}, Python ")
    assert f"Compiled path: {'in' if aiompi.runtime.is_compiled() else 'not in'} use" in text
    assert "tcp usable ofi usable, with the provider" in text
    assert f"{RXM} usable offers: tagged, multi_recv, rma, atomics" in text
    assert "udp unusable: it has no reliable-datagram endpoint" in text
    assert "AIOMPI_BUDGET = 1024 (default: 67108864)" in text
    assert all(f"AIOMPI_{name.upper()} = " in text for name in Settings._fields)
    assert "hunter2" not in text


def test_info_says_why_ofi_is_unusable_and_names_a_bad_setting():
    shown = info(AIOMPI_LIBFABRIC="/no/such.so", AIOMPI_INTERFACE="lo")
    assert shown.returncode == 0
    assert "to other hosts: lo 127.0.0.1, unknown speed" in " ".join(shown.stdout.split())
    assert "ofi unusable: can't load '/no/such.so'" in " ".join(shown.stdout.split())
    refused = info(AIOMPI_BUDGET="lots")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.startswith("aiompi: AIOMPI_BUDGET='lots': expected a size")
