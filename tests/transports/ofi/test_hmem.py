"""What ``aiompi.info`` says of ``FI_HMEM``."""

import re

from aiompi import info
from aiompi.config import Settings
from aiompi.transports.ofi import abi
from aiompi.transports.ofi.library import load

from ..fabrics import LIBRARY, RXM, needs_libfabric

pytestmark = needs_libfabric


def answer():
    text = "\n".join(info._providers(load(str(LIBRARY)), Settings()))
    return re.search(rf"{RXM} +usable.*?FI_HMEM \(device memory\): ([^\n]*)", text, re.S)[1]


def test_info_says_what_the_provider_answers(monkeypatch):
    monkeypatch.setattr(abi, "FI_HMEM", abi.FI_MULTI_RECV)  # no provider here has a GPU to offer
    assert answer() == "granted, not used"
    monkeypatch.setattr(abi, "FI_HMEM", 1 << 5)  # FI_MULTICAST
    assert answer() == "not granted"
