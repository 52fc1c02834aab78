"""The entry point of the pytest plugin: the `marker` and the `fixtures`.

pytest loads this module wherever aiompi is installed, so it imports little. The rest is imported
only when a marked test has been collected: `controller` in the parent, `rank_session` on the ranks.
"""

import sys
from typing import Any

import pytest

from aiompi.testing import marker
from aiompi.testing.fixtures import comm, module_comm, shared_tmp_path

__all__ = ["comm", "module_comm", "shared_tmp_path"]

TEARDOWN_ERRORS = pytest.StashKey[list[str]]()
"""Errors in tearing down class or module fixtures on ranks. They belong to no single test."""


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker."""
    config.addinivalue_line("markers", marker.HELP)
    errors = config.stash[TEARDOWN_ERRORS] = []
    # What an xdist worker passes to the main pytest process when it exits.
    getattr(config, "workeroutput", {})["aiompi_teardown_errors"] = errors


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Make a case for each size, transport and seed that a marker lists."""
    marker.expand_lists(metafunc)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Register the hooks that the marked tests need. On a rank, none is collected yet."""
    manager = session.config.pluginmanager
    kinds = {marker.is_simulated(mark) for mark in map(marker.marker_of, session.items) if mark}
    if kinds:
        _check_versions(manager)
    if True in kinds and not manager.has_plugin("aiompi-simulator"):
        from aiompi.testing.simulation.pytest_hooks import SimulatedTests

        manager.register(SimulatedTests(), "aiompi-simulator")
    if False in kinds and not manager.has_plugin("aiompi-controller"):
        from aiompi.testing.controller import Controller

        controller = Controller(session.config, session.config.stash[TEARDOWN_ERRORS])
        manager.register(controller, "aiompi-controller")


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
    """Collect the teardown errors of an xdist worker."""
    output = getattr(node, "workeroutput", {})
    node.config.stash[TEARDOWN_ERRORS].extend(output.pop("aiompi_teardown_errors", ()))


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Fail the session if a fixture's teardown failed on a rank."""
    if session.config.stash[TEARDOWN_ERRORS] and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    """Show the errors that belong to no test."""
    if errors := config.stash[TEARDOWN_ERRORS]:
        terminalreporter.section("errors in tearing down fixtures on ranks", red=True)
        terminalreporter.line("\n".join(errors))
