import gc

import pytest

from .rig import PLUGIN, Rig, descriptors


@pytest.fixture
def rig(name, monkeypatch):
    """A `Rig` of the transport ``name``. No test may leak a descriptor."""
    monkeypatch.syspath_prepend(PLUGIN)
    gc.collect(1)
    rig = Rig(name)
    rig.descriptors_before = descriptors()
    yield rig
    for end in rig.running():
        end.stop()
    for end in rig.ends:
        for link in end.links.values():
            link.vc = None
        end.alarms.clear()
    if len(descriptors()) > len(rig.descriptors_before):
        gc.collect()
    assert len(descriptors()) <= len(rig.descriptors_before)
