"""What ``aiompi.info`` says of ``FI_HMEM``."""

import re
from pathlib import Path

import pytest

from aiompi import info
from aiompi.config import Settings
from aiompi.transports.ofi import abi, hmem
from aiompi.transports.ofi.library import load

from ..fabrics import LIBRARY, RXM, needs_libfabric

pytestmark = needs_libfabric
HEADER = Path("/usr/include/rdma/fabric.h")


def answer():
    text = "\n".join(info._providers(load(str(LIBRARY)), Settings()))
    return re.search(rf"{RXM} +usable.*?FI_HMEM \(device memory\): ([^\n]*)", text, re.S)[1]


def test_info_says_what_the_provider_answers(monkeypatch):
    monkeypatch.setattr(hmem, "FI_HMEM", abi.FI_MULTI_RECV)  # no provider here has a GPU to offer
    assert answer() == "granted, not used"
    monkeypatch.setattr(hmem, "FI_HMEM", 1 << 5)  # FI_MULTICAST
    assert answer() == "not granted"


@pytest.mark.skipif(not HEADER.exists(), reason="libfabric's headers are not installed")
def test_the_constants_are_those_of_the_header():
    for name in "FI_HMEM", "FI_MR_HMEM":
        shift = re.search(rf"#define {name}\s+\(1\w* << (\d+)\)", HEADER.read_text())[1]
        assert getattr(hmem, name) == 1 << int(shift)
