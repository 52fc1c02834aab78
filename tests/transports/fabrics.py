"""The libfabric libraries, providers and forced modes that the tests run over.

By default that is one library: the system's, else the copy in the mpich wheel. With
``TEST_FABRICS=all`` it is both, with more providers and modes; each case of the `SUITES` that runs
over "tcp" is repeated over libfabric; and a skip is a failure. ``-k ofi`` selects all of these.
``TEST_FABRICS=rest`` is that without most of what the default runs, and without `costly` cases.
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

WIDE = os.environ.get("TEST_FABRICS") in ("all", "rest")
FULL = os.environ.get("TEST_FABRICS") == "all"
SYSTEM = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "../lib64", "libfabric.so.1")
WHEEL = Path(__file__).parents[2] / ".venv/peers/mpich/lib/mpich/libfabric.so.1"
LIBRARY = SYSTEM if SYSTEM.exists() else WHEEL
LIBRARIES = {"system": SYSTEM, "wheel": WHEEL} if WIDE else {"default": LIBRARY}
SUITES = {"comm", "collectives", "rma"}
if LIBRARY == WHEEL and WHEEL.exists():
    os.environ.setdefault("AIOMPI_LIBFABRIC", str(WHEEL))
# Copies of libfabric in one process would share the wheel's plug-ins, and each free them at exit.
os.environ.setdefault("FI_PROVIDER_PATH", os.devnull)
# Most of what an endpoint of "ofi_rxm" costs is clearing its buffers.
for queue in "RX", "TX":
    os.environ.setdefault(f"FI_OFI_RXM_MSG_{queue}_SIZE", "128")

needs_libfabric = pytest.mark.skipif(
    not (WIDE or LIBRARY.exists()), reason="libfabric is not installed"
)

RXM = "tcp;ofi_rxm"
SHRUNK = {"ofi_chunk_size": "4K", "ofi_buffers": "2", "ofi_buffer_size": "64K"}
"""Buffers are soon used up, and a message above 4 KiB is huge."""
EVERY_RULE = "local,virt_addr,allocated,prov_key,endpoint"
MODES = {
    "tagged-local": {"ofi_disable": "rma", "ofi_registration": "local"},
    "plain-basic": {
        "ofi_disable": "multi_recv,av_table",
        "ofi_registration": "virt_addr,allocated,prov_key",
    },
    "stamped-endpoint": {"ofi_disable": "immediate,tagged", "ofi_registration": "local,endpoint"},
    "polled": {"ofi_disable": "inject,wait_fd"},
    "no-atomics": {"ofi_disable": "atomics", "provider": "shm"},
}
"""Every forced mode, over "tcp" unless that lacks the feature. Unrelated ones share a run."""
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
REPEATS = {"ofi-system-rxm": environment(SYSTEM), "ofi-wheel-tcp": environment(WHEEL, "tcp")}
if FULL:
    JOBS = REPEATS = REPEATS | {"ofi-wheel-rxm": environment(WHEEL)}
elif WIDE:
    JOBS = {"ofi-wheel-tcp": REPEATS["ofi-wheel-tcp"]}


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
        found = {"ofi-wheel-tcp": environment(WHEEL, "tcp"), "ofi-wheel-rxm": environment(WHEEL)}
        if FULL:
            found["ofi-system-rxm"] = environment(SYSTEM)
            found["ofi-system-minimal"] = environment(SYSTEM, **MINIMAL)
        for name, library in LIBRARIES.items():
            found[f"ofi-{name}-shm"] = environment(library, "shm")
            # Its own thread sends an injection, and no test could tell when that has happened.
            found[f"ofi-{name}-sockets"] = environment(library, "sockets", ofi_disable="inject")
        for name, mode in MODES.items():
            found[f"ofi-wheel-{name}"] = environment(WHEEL, **{"provider": "tcp"} | mode)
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


def costly(mark):
    """Whether a ``ranks`` marker is for many processes, for ones that die, or for a long run."""
    options = marker.options_of(mark)
    return options.size > 3 or options.on_failure == "continue" or options.timeout > 60


def repeated_over_libfabric(mark):
    """The cases that a ``ranks`` marker gives rise to, if it is for "tcp"."""
    if mark is None or mark.kwargs.get("transport") != "tcp" or (costly(mark) and not FULL):
        return []
    env = mark.kwargs.get("env") or {}
    if env.get("AIOMPI_SINGLE_COPY") == "0":
        env = env | {"AIOMPI_OFI_DISABLE": "rma,tagged"}
    changes = {name: {"transport": "ofi", "env": each | env} for name, each in REPEATS.items()}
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
        report.longrepr = f"with TEST_FABRICS set, no libfabric test may skip: {report.longrepr}"
    return report
