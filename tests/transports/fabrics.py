"""The libfabric libraries, providers and forced modes that the tests run over.

By default that is one library: the system's, else the copy in the mpich wheel. With
``TEST_FABRICS=all`` it is both, with more providers and modes; each case of the `SUITES` that runs
over "tcp" is repeated over libfabric; and a skip is a failure. ``-k ofi`` selects all of these.
A provider listens on the address of the "tcp" transport, which here is loopback.
"""

import functools
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

import pytest

from aiompi.config import Settings
from aiompi.testing import marker
from aiompi.transports.ofi.library import load

WIDE = os.environ.get("TEST_FABRICS") == "all"
SYSTEM = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "../lib64", "libfabric.so.1")
WHEEL = Path(__file__).parents[2] / ".venv/peers/mpich/lib/mpich/libfabric.so.1"
LIBRARY = SYSTEM if SYSTEM.exists() else WHEEL
LIBRARIES = {"system": SYSTEM, "wheel": WHEEL} if WIDE else {"default": LIBRARY}
SUITES = {"comm", "collectives", "rma"}
if LIBRARY == WHEEL and WHEEL.exists():
    os.environ.setdefault("AIOMPI_LIBFABRIC", str(WHEEL))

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
    return environment_of({"libfabric": str(library), "ofi_provider": provider} | settings)


def environment_of(settings):
    return {f"AIOMPI_{name.upper()}": text for name, text in settings.items()}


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


@functools.cache
def private_copy(library, rank):
    """A library for one end alone. Within one copy, "shm" takes short cuts that crash it."""
    with tempfile.NamedTemporaryFile(suffix=".so") as copy:
        shutil.copy(library, copy.name)
        load(copy.name)
        return copy.name


def rig_settings(name, rank):
    """What the end ``rank`` of a rig of this name is set up with."""
    settings = RIGS.get(name, {})
    if settings.get("ofi_provider") == "shm":
        return settings | {"libfabric": private_copy(settings["libfabric"], rank)}
    return settings


def rigs():
    """The settings for each run of the conformance suite."""
    found = {"ofi-rxm": environment(), "ofi-minimal": environment(**MINIMAL)}
    if WIDE:
        found = {"ofi-wheel-tcp": environment(WHEEL, "tcp")}
        for name, library in LIBRARIES.items():
            found[f"ofi-{name}-rxm"] = environment(library)
            found[f"ofi-{name}-shm"] = environment(library, "shm")
            # Its own thread sends an injection, and no test could tell when that has happened.
            found[f"ofi-{name}-sockets"] = environment(library, "sockets", ofi_disable="inject")
        found["ofi-system-minimal"] = environment(SYSTEM, **MINIMAL)
        for name, mode in MODES.items():
            found[f"ofi-wheel-{name}"] = environment(WHEEL, "tcp", **mode)
    return {name: settings_of(environment_of(SHRUNK) | each) for name, each in found.items()}


RIGS = rigs()
FABRICS = [pytest.param(name, marks=needs_libfabric) for name in RIGS]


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


def repeated_over_libfabric(mark):
    """The cases that a ``ranks`` marker gives rise to, if it is for "tcp"."""
    if mark is None or mark.kwargs.get("transport") != "tcp":
        return []
    changes = {
        name: {"transport": "ofi", "env": each | (mark.kwargs.get("env") or {})}
        for name, each in JOBS.items()
    }
    return [
        pytest.param(id=name, marks=pytest.mark.ranks(*mark.args, **mark.kwargs | change))
        for name, change in changes.items()
    ]


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc):
    yield
    if not WIDE or metafunc.definition.path.parent.name not in SUITES:
        return
    calls, repeats = metafunc._calls, []
    for call in calls:
        # A case that is told its transport's name lists libfabric itself.
        told = any(isinstance(each, str) and "tcp" in each for each in call.params.values())
        if not told and (cases := repeated_over_libfabric(marker._last(call.marks))):
            metafunc._calls = [call]
            metafunc.parametrize((), cases)
            repeats += metafunc._calls
    metafunc._calls = calls + repeats


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if WIDE and report.skipped and "ofi" in item.nodeid:
        report.outcome = "failed"
        report.longrepr = f"with TEST_FABRICS=all no libfabric test may skip: {report.longrepr}"
    return report
