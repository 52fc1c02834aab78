"""The pytest plugin's entry point: the ``ranks`` marker and its fixtures.

pytest loads this module wherever aiompi is installed, so it stays light. The machinery is imported
only when a marked test is about to run: `conductor` in the parent, `rank_session` on the ranks.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pytest

from aiompi.testing import marker

if TYPE_CHECKING:
    from aiompi import Intracomm

FIXTURE_VALUES = pytest.StashKey[dict[str, Any]]()
"""On a rank, what this module's fixtures give to the running test."""


def pytest_configure(config: pytest.Config) -> None:
    """Declare the marker."""
    config.addinivalue_line("markers", marker.HELP)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Make a case for each size, transport and seed that a marker lists."""
    marker.expand_lists(metafunc)


def pytest_collection_finish(session: pytest.Session) -> None:
    """Bring in what the marked tests need. A rank has collected none by now."""
    manager = session.config.pluginmanager
    kinds = {marker.is_simulated(mark) for mark in map(marker.marker_of, session.items) if mark}
    if True in kinds and not manager.has_plugin("aiompi-simulator"):
        from aiompi.testing.simulation.hooks import SimulatedTests

        manager.register(SimulatedTests(), "aiompi-simulator")
    if False in kinds and not manager.has_plugin("aiompi-conductor"):
        from aiompi.testing.conductor import Conductor

        manager.register(Conductor(session.config), "aiompi-conductor")


@pytest.fixture
def comm(request: pytest.FixtureRequest) -> Intracomm:
    """The world of a test marked ``ranks``, new for each test."""
    return cast("Intracomm", _value(request))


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
