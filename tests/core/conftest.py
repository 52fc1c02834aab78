"""Fixtures that run one test on two ranks over each transport, or over each protocol."""

import os

import pytest

from ..transports.fabrics import over_libfabric

STREAMED = {
    "AIOMPI_EAGER_LIMIT": "64",
    "AIOMPI_SLICE_SIZE": "1K",
    "AIOMPI_RING_SIZE": "4K",
    "AIOMPI_SINGLE_COPY": "0",
}
SINGLE_COPY = {"AIOMPI_EAGER_LIMIT": "64", "AIOMPI_SLICE_SIZE": "4K"}
CHUNKED = {"AIOMPI_EAGER_LIMIT": "64", "AIOMPI_OFI_CHUNK_SIZE": "32K"}
NO_CREDIT = {"AIOMPI_BUDGET": "0"}


def pair(name, transport, env=None):
    return pytest.param(name, marks=pytest.mark.ranks(2, transport=transport, env=env, timeout=20))


@pytest.fixture(params=[pair("shm", "shm"), pair("tcp", "tcp"), *over_libfabric(2)])
def each_transport(request):
    """Two ranks with the default settings. The value is the transport's name."""
    return request.param


PROTOCOLS = [
    pair("shm", "shm"),
    pair("shm-streamed", "shm", STREAMED),
    pair("shm-single-copy", "shm", SINGLE_COPY),
    pair("shm-no-credit", "shm", NO_CREDIT),
    pair("tcp", "tcp"),
    pair("tcp-streamed", "tcp", STREAMED),
    pair("tcp-no-credit", "tcp", NO_CREDIT),
]


@pytest.fixture(params=PROTOCOLS)
def each_shm_tcp_protocol(request):
    """As `each_protocol`, without libfabric, where a cancellation may need the peer's loop."""
    return request.param


@pytest.fixture(params=[*PROTOCOLS, *over_libfabric(2, CHUNKED, "-chunked")])
def each_protocol(request):
    """Two ranks. The test must not count on any send completing before its receive is posted."""
    return request.param


class RankBlocker:
    """Blocks one rank, and its event loop, until another rank releases it."""

    def __init__(self, path):
        self.descriptor = os.open(path, os.O_RDWR)

    def block(self):
        os.read(self.descriptor, 1)

    def release(self):
        os.write(self.descriptor, b"x")


@pytest.fixture
def blocker(shared_tmp_path):
    path = shared_tmp_path / "blocker"
    try:
        os.mkfifo(path)
    except FileExistsError:
        assert path.is_fifo()
    blocker = RankBlocker(path)
    yield blocker
    os.close(blocker.descriptor)
