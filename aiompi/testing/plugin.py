"""The pytest plugin's entry point: the ``ranks`` marker and its fixtures.

pytest loads this module wherever aiompi is installed, so it stays light. The machinery is imported
only when a marked test is about to run: `conductor` in the parent, `rank_session` on the ranks.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pytest

from aiompi.testing import marker

if TYPE_CHECKING:
    from aiompi import Intracomm

FIXTURE_VALUES = pytest.StashKey[dict[str, Any]]()
"""On a rank, what this module's fixtures give to the running test."""
MODULE_WORLD = pytest.StashKey[Callable[[], AbstractContextManager["Intracomm"]]]()
"""On a rank, what makes ``module_comm``."""
STALE_ERRORS = pytest.StashKey[list[str]]()
"""Errors in tearing down wider fixtures on ranks, which come too late for any test's verdict."""


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker."""
    config.addinivalue_line("markers", marker.HELP)
    errors = config.stash[STALE_ERRORS] = []
    # What an xdist worker hands to its controller at the end.
    getattr(config, "workeroutput", {})["aiompi_stale_errors"] = errors


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Make a case for each size, transport and seed that a marker lists."""
    marker.expand_lists(metafunc)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Bring in what the marked tests need. A rank has collected none by now."""
    manager = session.config.pluginmanager
    kinds = {marker.is_simulated(mark) for mark in map(marker.marker_of, session.items) if mark}
    if kinds:
        _check_versions(manager)
    if True in kinds and not manager.has_plugin("aiompi-simulator"):
        from aiompi.testing.simulation.hooks import SimulatedTests

        manager.register(SimulatedTests(), "aiompi-simulator")
    if False in kinds and not manager.has_plugin("aiompi-conductor"):
        from aiompi.testing.controller import Controller

        manager.register(Controller(session.config), "aiompi-conductor")


def _check_versions(manager: pytest.PytestPluginManager) -> None:
    from packaging.version import Version  # pytest depends on it

    needs = [("pytest", pytest.__version__, "8.4", "a forgotten await would pass")]
    if "pytest_asyncio.plugin" in {getattr(p, "__name__", None) for p in manager.get_plugins()}:
        version = sys.modules["pytest_asyncio"].__version__
        needs.append(("pytest-asyncio", version, "1.1", "async fixtures would run on another loop"))
    for name, found, least, reason in needs:
        if Version(found).release < Version(least).release:
            raise pytest.UsageError(
                f"tests marked `ranks` need {name} {least} or later, and this is {found}, in which "
                f"{reason}; run: pip install '{name}>={least}'"
            )


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Take over the late errors of an xdist worker."""
    output = getattr(node, "workeroutput", {})
    node.config.stash[STALE_ERRORS].extend(output.pop("aiompi_stale_errors", ()))


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Fail the session if the ranks' last teardowns did."""
    if session.config.stash[STALE_ERRORS] and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """Show the errors that belong to no test."""
    if errors := config.stash[STALE_ERRORS]:
        terminalreporter.section("errors in tearing down fixtures on ranks", red=True)
        terminalreporter.line("\n".join(errors))


@pytest.fixture
def comm(request: pytest.FixtureRequest) -> Intracomm:
    """The world of a test marked ``ranks``, new for each test."""
    return cast("Intracomm", _value(request))


@pytest.fixture(scope="module")
def module_comm(request: pytest.FixtureRequest) -> Iterator[Intracomm]:
    """All ranks of a test marked ``ranks``, for fixtures of class or module scope."""
    if MODULE_WORLD not in request.config.stash:
        pytest.fail(
            "the module_comm fixture needs real ranks: mark each test that uses it with "
            "@pytest.mark.ranks(n), without simulate=True",
            pytrace=False,
        )
    with request.config.stash[MODULE_WORLD]() as world:
        yield world


@pytest.fixture
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """A new directory that is the same on every rank of a test marked ``ranks``."""
    path: Path = _value(request)
    path.mkdir(exist_ok=True)
    return path


def _value(request: pytest.FixtureRequest) -> Any:
    if FIXTURE_VALUES not in request.node.stash:
        pytest.fail(
            f"the {request.fixturename} fixture needs ranks: "
            f"mark {request.node.name} with @pytest.mark.ranks(n)",
            pytrace=False,
        )
    return request.node.stash[FIXTURE_VALUES][request.fixturename]
