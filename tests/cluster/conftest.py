"""Tests under other people's programs. ``make test`` leaves them out.

``make test-hosts`` and ``make test-cluster`` set things up, and promise so in `PROMISE`. Other
suites use the fixtures too, and skip where something is lacking.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from .network import Network

PEERS = Path(__file__).parents[2] / ".venv" / "peers"
PROMISE = "CLUSTER_TESTS"
collect_ignore = [] if os.environ.get(PROMISE) == "schedulers" else ["schedulers"]
collect_ignore_glob = [] if os.environ.get(PROMISE) else ["test_*.py"]


def need(*programs, root=False):
    """Go on only as root, if asked, and with these programs."""
    lacking = [str(program) for program in programs if not shutil.which(program)]
    if root and os.geteuid() != 0:
        lacking.insert(0, "root")
    if lacking:
        lack(", ".join(lacking))


def lack(what):
    (pytest.fail if os.environ.get(PROMISE) else pytest.skip)(f"needs {what}: see make test-hosts")


@pytest.fixture
def network(tmp_path_factory):
    """Hosts ``a`` and ``b``. Nothing may be left running on them."""
    need("ip", "unshare", root=True)
    if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], timeout=30).returncode:
        lack("the right to make namespaces")
    network = Network(tmp_path_factory.mktemp("network"))
    try:
        network.build()
        yield network
    finally:
        survivors = network.remove()
    assert not survivors


@pytest.fixture
def ssh(network):
    """The flags by which a launcher reaches a real sshd on ``b``."""
    need("ssh", "ssh-keygen", "/usr/sbin/sshd")
    return "--rsh", network.start_sshd()
