"""The libfabric libraries, providers and forced modes that the tests run over.

By default that is one library: the system's, else the copy in the mpich wheel. With
``TEST_FABRICS=all`` it is both, with more providers and modes, and nothing is skipped for a missing
library. A provider listens on the address of the "tcp" transport, which here is loopback.
"""

import os
import sysconfig
from pathlib import Path

import pytest

from aiompi.config import Settings

WIDE = os.environ.get("TEST_FABRICS") == "all"
SYSTEM = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "../lib64", "libfabric.so.1")
WHEEL = Path(__file__).parents[2] / ".venv/peers/mpich/lib/mpich/libfabric.so.1"
LIBRARY = SYSTEM if SYSTEM.exists() else WHEEL
LIBRARIES = {"system": SYSTEM, "wheel": WHEEL} if WIDE else {"default": LIBRARY}

needs_libfabric = pytest.mark.skipif(
    not (WIDE or LIBRARY.exists()), reason="libfabric is not installed"
)

RXM = "tcp;ofi_rxm"
SHRUNK = {"ofi_chunk_size": "4K", "ofi_buffers": "2", "ofi_buffer_size": "64K"}
"""Buffers are soon used up, and a message above 4 KiB is huge."""
EVERY_RULE = "local,virt_addr,allocated,prov_key,endpoint"
MODES = {
    "no-tagged": {"ofi_disable": "tagged"},
    "no-multi_recv": {"ofi_disable": "multi_recv"},
    "no-rma": {"ofi_disable": "rma"},
    "no-atomics": {"ofi_disable": "atomics"},
    "no-inject": {"ofi_disable": "inject"},
    "no-immediate": {"ofi_disable": "immediate"},
    "no-wait_fd": {"ofi_disable": "wait_fd"},
    "no-av_table": {"ofi_disable": "av_table"},
    "local": {"ofi_registration": "local"},
    "basic": {"ofi_registration": "virt_addr,allocated,prov_key"},
    "endpoint": {"ofi_registration": "endpoint"},
}
MINIMAL = {
    "ofi_disable": "tagged,multi_recv,rma,inject,immediate,wait_fd,av_table",
    "ofi_registration": EVERY_RULE,
}


def environment(library=LIBRARY, provider=RXM, **settings):
    """The variables for a job over ``provider``."""
    chosen = {"libfabric": str(library), "ofi_provider": provider} | settings
    return {f"AIOMPI_{name.upper()}": text for name, text in chosen.items()}


def settings_of(variables):
    """What ``variables`` change, as arguments for `Settings`."""
    parsed = Settings.from_environment(variables)
    names = [name.removeprefix("AIOMPI_").lower() for name in variables]
    return {name: getattr(parsed, name) for name in names}


JOBS = {"ofi": environment()}
"""What the suites above the transports run over. Plain "tcp" has datagrams only from 1.18 on."""
if WIDE:
    JOBS = {
        "ofi-system-rxm": environment(SYSTEM),
        "ofi-wheel-rxm": environment(WHEEL),
        "ofi-wheel-tcp": environment(WHEEL, "tcp"),
    }


def over_libfabric(ranks, env=None, suffix="", timeout=20):
    """Fixture parameters that run a test on ``ranks`` ranks over each of `JOBS`. Each is "ofi"."""
    return [
        pytest.param(
            "ofi",
            id=name + suffix,
            marks=[
                needs_libfabric,
                pytest.mark.ranks(ranks, transport="ofi", env=each | (env or {}), timeout=timeout),
            ],
        )
        for name, each in JOBS.items()
    ]
